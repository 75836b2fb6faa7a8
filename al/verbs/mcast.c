/* Memberships of multicast groups. Each depends on its QP, so it leaves before the QP goes. */
#include <arpa/inet.h>
#include <unistd.h>

#include "al/provider/address.h"
#include "al/verbs/qp_link.h"

#define FIRST_MULTICAST_LID 0xc000

struct mcast {
	struct qp *qp;
	struct qp_address group;
	int ip_socket; /* see join_ip_group(); or -1 */
	bool attached;
	struct hash_node in_qp;
};

static uint64_t key_of(const struct qp_address *group)
{
	return hash_mix(group->gid.global.subnet_prefix) ^ group->gid.global.interface_id;
}

/* A device does not count attachments, so only a QP's last membership of a group detaches it. */
static bool has_twin(const struct mcast *mcast)
{
	const struct qp_address *group = &mcast->group;
	const struct hash_node *node = hash_find(&mcast->qp->groups, key_of(group));

	for (; node; node = node->next) {
		const struct mcast *other = container_of(node, struct mcast, in_qp);

		if (other != mcast && other->group.lid == group->lid &&
		    !memcmp(&other->group.gid, &group->gid, sizeof(group->gid)))
			return true;
	}
	return false;
}

/* It sets error text. */
static int set_attached(struct mcast *mcast, bool attached)
{
	const struct qp_address *group = &mcast->group;
	struct qp *qp = mcast->qp;
	const struct provider *provider = dev_provider(qp->dev);
	int err = 0;

	pthread_mutex_lock(&qp->groups_mutex);
	if (!has_twin(mcast))
		err = (attached ? provider->attach_mcast
				: provider->detach_mcast)(qp->native, &group->gid, group->lid);
	err = attached ? ibal__dev_result(qp->dev, err, "join the multicast group")
		       : ibal__dev_destroyed(qp->dev, err, "leave the multicast group");
	if (!err && attached)
		ibal__hash_add(&qp->groups, &mcast->in_qp, key_of(group));
	else if (!err)
		ibal__hash_remove(&qp->groups, &mcast->in_qp);
	pthread_mutex_unlock(&qp->groups_mutex);
	if (!err)
		mcast->attached = attached;
	return err;
}

static int teardown(void *state)
{
	struct mcast *mcast = state;
	const int err = mcast->attached ? set_attached(mcast, false) : 0;

	if (!err && mcast->ip_socket >= 0)
		close(mcast->ip_socket);
	return err;
}

struct gid_text {
	char text[INET6_ADDRSTRLEN];
};

static struct gid_text gid_text(const union ibv_gid *gid)
{
	struct gid_text result;

	inet_ntop(AF_INET6, gid, result.text, sizeof(result.text));
	return result;
}

static void dump(void *state, struct ibal_dumper *dumper)
{
	ibal_dump_string(dumper, "gid", gid_text(&((const struct mcast *)state)->group.gid).text);
}

static const struct ibal_class mcast_class = {
	.name = "mcast",
	.size = sizeof(struct mcast),
	.teardown = teardown,
	.dump = dump,
};

/* The same mapping as rdma_cm's, so that its users and ours join the same group. */
static int map_address(const struct sockaddr *given, struct qp_address *group)
{
	union cm_address address;
	const int err = ibal__address_import(given, "the address of a multicast group", &address);

	if (err)
		return err;
	if (group->fabric == FABRIC_INFINIBAND)
		return ibal_set_error(
			-EOPNOTSUPP,
			"cannot join by IP address on InfiniBand, where the subnet manager assigns the group's LID: join through rdma_cm, and give its GID and LID");
	if (address.any.sa_family == AF_INET6) {
		memcpy(group->gid.raw, &address.v6.sin6_addr, sizeof(group->gid.raw));
	} else {
		group->gid = (union ibv_gid){ .raw = { [10] = 0xff, 0xff } };
		memcpy(&group->gid.raw[12], &address.v4.sin_addr, sizeof(address.v4.sin_addr));
	}
	if (group->fabric == FABRIC_ROCE_V1 && gid_is_ipv4(&group->gid) &&
	    gid_is_multicast(&group->gid))
		memcpy(group->gid.raw, (const uint8_t[]){ 0xff, 0x0e }, 2);
	return 0;
}

static int check_group(const struct qp_address *group, const struct qp_address *own)
{
	if (!gid_is_multicast(&group->gid))
		return ibal_set_error(-EINVAL, "cannot join %s: it is not a multicast address",
				      gid_text(&group->gid).text);
	if (group->fabric == FABRIC_INFINIBAND && group->lid < FIRST_MULTICAST_LID)
		return ibal_set_error(-EINVAL, "cannot join %s: %#x is not a multicast LID",
				      gid_text(&group->gid).text, group->lid);
	if (group->fabric == FABRIC_ROCE_V2 && gid_is_ipv4(&group->gid) != gid_is_ipv4(&own->gid))
		return ibal_set_error(
			-EAFNOSUPPORT,
			"cannot join %s from %s: give the QP a path.gid_index of the group's IP version",
			gid_text(&group->gid).text, gid_text(&own->gid).text);
	return 0;
}

/*
 * RoCE v2 is routed as IP, so switches and the host's own stack pass on only the groups that have
 * been joined by IGMP or MLD. The socket is bound to no port, and receives nothing.
 */
static int join_ip_group(struct mcast *mcast, uint32_t ifindex)
{
	const union cm_address address =
		ibal__address_of_gid(&(struct ibv_gid_entry){ .gid = mcast->group.gid });
	const int family = address.any.sa_family;
	struct group_req request = { .gr_interface = ifindex };
	int err;

	ibal__address_export(&address, &request.gr_group);
	mcast->ip_socket = socket(family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	if (mcast->ip_socket >= 0 &&
	    !setsockopt(mcast->ip_socket, family == AF_INET ? IPPROTO_IP : IPPROTO_IPV6,
			MCAST_JOIN_GROUP, &request, sizeof(request)))
		return 0;
	/* Callers take -ENODEV to mean a lost device. */
	err = errno == ENODEV ? -EADDRNOTAVAIL : -errno;
	return ibal_set_error(err, "cannot join %s on network interface %u: %s",
			      gid_text(&mcast->group.gid).text, ifindex, ibal__strerror(err));
}

static int join(struct mcast *mcast, const struct ibal_mcast_attr *attr)
{
	struct qp_address *group = &mcast->group;
	struct local_end local;
	int err = ibal__qp_check_type(mcast->qp, IBV_QPT_UD, "join a multicast group");

	if (!err)
		err = ibal__qp_local_end(mcast->qp, &local);
	if (err)
		return err;
	*group = local.address;
	group->qp_num = MULTICAST_QP_NUM;
	group->psn = 0;
	group->gid = attr->gid;
	group->lid = group->fabric == FABRIC_INFINIBAND ? attr->lid : 0;
	if (attr->address)
		err = map_address(attr->address, group);
	if (!err)
		err = check_group(group, &local.address);
	if (!err && group->fabric == FABRIC_ROCE_V2 && local.ifindex)
		err = join_ip_group(mcast, local.ifindex);
	return err ? err : set_attached(mcast, true);
}

int ibal_mcast_join(ibal_qp_t qp, const struct ibal_mcast_attr *attr, ibal_mcast_t *mcast)
{
	void *state, *parent;
	struct mcast *made;
	int err;

	if (!attr || !mcast)
		return ibal__fail_null("ibal_mcast_join", attr ? "mcast" : "attr");
	err = ibal__child_new(&mcast_class, qp.obj, &ibal__qp_class, &attr->obj, &state, &parent);
	if (err)
		return err;
	made = state;
	made->qp = parent;
	made->ip_socket = -1;
	return ibal__child_finish(made, join(made, attr), &mcast->obj);
}

static int fill_addr(void *state, void *to)
{
	ibal__qp_addr_write(&((const struct mcast *)state)->group, to);
	return 0;
}

int ibal_mcast_get_addr(ibal_mcast_t mcast, struct ibal_qp_addr *addr)
{
	return ibal__get(mcast.obj, &mcast_class, fill_addr, addr, "ibal_mcast_get_addr", "addr");
}
