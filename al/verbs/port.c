#include "al/verbs/port.h"

#include <arpa/inet.h>
#include <net/if.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "al/provider/address.h"

/* Why the port can carry nothing, or NULL. */
static const char *trouble_of(const struct ibv_port_attr *attr)
{
	if (attr->state == IBV_PORT_INIT || attr->state == IBV_PORT_ARMED)
		return "is not active yet (is a subnet manager running?)";
	if (attr->state != IBV_PORT_ACTIVE && attr->state != IBV_PORT_ACTIVE_DEFER)
		return "is down";
	if (attr->link_layer == IBV_LINK_LAYER_INFINIBAND && !attr->lid &&
	    !(attr->flags & IBV_QPF_GRH_REQUIRED))
		return "has no LID (is a subnet manager running?)";
	return NULL;
}

int ibal__port_query(struct port *port, struct dev *dev, uint8_t number)
{
	const struct provider *provider = dev_provider(dev);
	const int err = ibal__dev_query_port(dev, number, &port->attr);
	const char *trouble = err ? NULL : trouble_of(&port->attr);
	char name[IBAL_DEV_NAME_MAX];
	uint8_t active = 0;

	port->dev = dev;
	port->number = number;
	if (!trouble)
		return err;
	/* The ports of a lost device are down too. */
	if (dev->lost)
		return ibal__dev_check(dev);
	if (provider->find_active_port)
		active = provider->find_active_port(&dev->adapter, number, name);
	if (active)
		return ibal_set_error(-ENETDOWN, "port %u of %s %s, but port %u of %s is active",
				      number, dev_name(dev), trouble, active, name);
	return ibal_set_error(-ENETDOWN, "port %u of %s %s, and no other port is active", number,
			      dev_name(dev), trouble);
}

/* How far packets from a RoCE GID can travel. */
enum reach {
	REACH_ROCE_V1,
	REACH_LINK_LOCAL_IPV6,
	REACH_LINK_LOCAL_IPV4,
	REACH_IPV6,
	REACH_IPV4, /* which most fabrics route */
};

/* A GID's score has these fields, from the least significant. */
enum {
	MERIT_OWN_ADDRESS = 1 << 0,
	MERIT_REACH_SHIFT = 1,
	MERIT_INTERFACE_UP = 1 << 4,
	BEST_MERIT = MERIT_INTERFACE_UP | REACH_IPV4 << MERIT_REACH_SHIFT | MERIT_OWN_ADDRESS,
};

static enum reach reach_of(const struct ibv_gid_entry *gid, const union cm_address *address)
{
	if (gid->gid_type != IBV_GID_TYPE_ROCE_V2)
		return REACH_ROCE_V1;
	if (address->any.sa_family == AF_INET6)
		return IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr) ? REACH_LINK_LOCAL_IPV6
								     : REACH_IPV6;
	return ntohl(address->v4.sin_addr.s_addr) >> 16 == (169 << 8 | 254) ? REACH_LINK_LOCAL_IPV4
									    : REACH_IPV4;
}

/*
 * The table has the addresses of every network namespace, and interfaces in two namespaces can have
 * the same index. Binding to the address tells those apart. It is only a tie-breaker, since it also
 * fails for an interface of ours that is in a VRF.
 */
static int merit_here(uint32_t ifindex, const union cm_address *address)
{
	const int fd = socket(address->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	struct ifreq interface = { .ifr_ifindex = (int)ifindex };
	int merit = 0;

	/*
	 * Fail on a temporary shortage, which must not decide the GID for good. A sandbox's refusal
	 * is permanent, so it just scores 0.
	 */
	if (fd < 0)
		return errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS
			       ? -errno
			       : 0;
	if (!ioctl(fd, SIOCGIFNAME, &interface) && !ioctl(fd, SIOCGIFFLAGS, &interface) &&
	    (interface.ifr_flags & IFF_UP))
		merit |= MERIT_INTERFACE_UP;
	if (!bind(fd, &address->any, cm_address_size(address)))
		merit |= MERIT_OWN_ADDRESS;
	close(fd);
	return merit;
}

/* Returns the score, or -errno. */
static int merit_of(const struct ibv_gid_entry *gid)
{
	union cm_address address;
	int here;

	if (gid->gid_type == IBV_GID_TYPE_IB)
		return BEST_MERIT;
	address = ibal__address_of_gid(gid);
	here = gid->ndev_ifindex ? merit_here(gid->ndev_ifindex, &address) : 0;
	return here < 0 ? here : (int)reach_of(gid, &address) << MERIT_REACH_SHIFT | here;
}

static bool is_same(const struct ibv_gid_entry *a, const struct ibv_gid_entry *b)
{
	return !memcmp(&a->gid, &b->gid, sizeof(a->gid)) && a->gid_type == b->gid_type &&
	       a->ndev_ifindex == b->ndev_ifindex;
}

/* Stores the best GID in a range of the table, or the one that is wanted. -ENODATA if none is. */
static int search(const struct port *port, uint32_t first, uint32_t last,
		  const struct ibv_gid_entry *wanted, struct ibv_gid_entry *found)
{
	struct dev *dev = port->dev;
	int best = -1;

	for (uint32_t i = first; i <= last && (int)i < port->attr.gid_tbl_len; i++) {
		struct ibv_gid_entry gid;
		const int err = dev_provider(dev)->query_gid(&dev->adapter, port->number, i, &gid);
		int merit;

		if (err && err != -ENODATA)
			return ibal__dev_result(dev, err, "read the GID table");
		if (err || (wanted && !is_same(&gid, wanted)))
			continue;
		merit = wanted || first == last ? BEST_MERIT : merit_of(&gid);
		if (merit < 0)
			return ibal_set_error(
				merit, "cannot open a socket to choose among the GIDs of %s: %s",
				dev_name(dev), ibal__strerror(merit));
		if (merit > best) {
			best = merit;
			*found = gid;
			found->gid_index = i;
		}
		if (best == BEST_MERIT)
			break;
	}
	return best < 0 ? -ENODATA : 0;
}

int ibal__port_choose_gid(const struct port *port, const struct ibal_path *path,
			  struct ibv_gid_entry *gid)
{
	const bool named = path->set & IBAL_PATH_GID_INDEX;
	const int err =
		search(port, path->gid_index, named ? path->gid_index : UINT8_MAX, NULL, gid);

	if (err != -ENODATA)
		return err;
	if (named)
		return ibal_set_error(-EADDRNOTAVAIL,
				      "port %u of %s has no GID at index %u: see ibv_devinfo -v",
				      port->number, dev_name(port->dev), path->gid_index);
	return ibal_set_error(-EADDRNOTAVAIL, "port %u of %s has no GID: give it an IP address",
			      port->number, dev_name(port->dev));
}

int ibal__port_find_gid(const struct port *port, const struct ibal_path *path,
			struct ibv_gid_entry *gid)
{
	const struct ibv_gid_entry wanted = *gid;
	int err = search(port, wanted.gid_index, wanted.gid_index, &wanted, gid);

	if (err == -ENODATA && !(path->set & IBAL_PATH_GID_INDEX))
		err = search(port, 0, UINT8_MAX, &wanted, gid);
	if (err != -ENODATA)
		return err;
	return ibal_set_error(
		-EADDRNOTAVAIL,
		"port %u of %s has lost the GID that the QP gave out: swap addresses again",
		port->number, dev_name(port->dev));
}

static bool has_at(const struct port *port, uint32_t index, const union ibv_gid *gid,
		   bool is_roce_v2)
{
	struct dev *dev = port->dev;
	struct ibv_gid_entry entry;

	return !dev_provider(dev)->query_gid(&dev->adapter, port->number, index, &entry) &&
	       !memcmp(&entry.gid, gid, sizeof(*gid)) &&
	       (entry.gid_type == IBV_GID_TYPE_ROCE_V2) == is_roce_v2;
}

int ibal__port_index_of(const struct port *port, const union ibv_gid *gid, bool is_roce_v2,
			uint8_t *index)
{
	char text[INET6_ADDRSTRLEN];

	if (has_at(port, *index, gid, is_roce_v2))
		return 0;
	for (uint32_t i = 0; i <= UINT8_MAX && (int)i < port->attr.gid_tbl_len; i++) {
		if (has_at(port, i, gid, is_roce_v2)) {
			*index = (uint8_t)i;
			return 0;
		}
	}
	return ibal_set_error(-EADDRNOTAVAIL, "port %u of %s does not have the GID %s",
			      port->number, dev_name(port->dev),
			      inet_ntop(AF_INET6, gid, text, sizeof(text)));
}

static int query_gid(struct dev *dev, uint8_t port, uint32_t index, struct ibv_gid_entry *entry)
{
	struct ibv_port_attr attr;
	int err = ibal__dev_query_port(dev, port, &attr);

	if (err)
		return err;
	if (index >= (uint32_t)attr.gid_tbl_len)
		return ibal_set_error(-EINVAL,
				      "port %u of %s has no GID index %u: its gid_tbl_len is %d",
				      port, dev_name(dev), index, attr.gid_tbl_len);
	err = dev_provider(dev)->query_gid(&dev->adapter, port, index, entry);
	if (err == -ENODATA)
		return ibal_set_error(err, "entry %u in the GID table of port %u of %s is empty",
				      index, port, dev_name(dev));
	return ibal__dev_result(dev, err, "read the GID table");
}

int ibal_dev_query_gid(ibal_dev_t dev, uint8_t port, uint32_t index, struct ibv_gid_entry *entry)
{
	void *state;
	int err = ibal_pin_as(dev.obj, &ibal__dev_class, &state);

	if (err)
		return err;
	err = entry ? query_gid(state, port, index, entry)
		    : ibal__fail_null("ibal_dev_query_gid", "entry");
	ibal_unpin(dev.obj);
	return err;
}
