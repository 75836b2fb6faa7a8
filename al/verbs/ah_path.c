/* Address handles whose path the library finds: to a QP's address, or back to a sender. */
#include "al/provider/address.h"
#include "al/verbs/ah.h"
#include "al/verbs/port.h"
#include "al/verbs/qp_link.h"

#define FLOW_LABEL_MASK UINT32_C(0xfffff)

/* RoCE v2 over IPv4 puts this in the second half of the GRH, and leaves the first undefined. */
struct ipv4_header {
	uint8_t version_and_size, tos, unused[10], source[4], destination[4];
};

/* The addresses of a received datagram. */
struct route {
	union ibv_gid source, destination;
	uint32_t flow_label;
	uint8_t traffic_class;
	bool is_roce_v2;
};

static bool has_good_checksum(const uint8_t header[sizeof(struct ipv4_header)])
{
	uint32_t sum = 0;

	for (size_t i = 0; i < sizeof(struct ipv4_header); i += 2)
		sum += (uint32_t)header[i] << 8 | header[i + 1];
	return sum % UINT16_MAX == 0;
}

static union ibv_gid gid_of_ipv4(const uint8_t address[4])
{
	union ibv_gid gid = { .raw = { [10] = 0xff, 0xff } };

	memcpy(&gid.raw[12], address, 4);
	return gid;
}

/* Where the bytes could be either kind of header, the IPv4 checksum decides, as in the kernel. */
static struct route read_route(const uint8_t *bytes, bool on_ethernet)
{
	const uint8_t *half = bytes + sizeof(struct ibv_grh) - sizeof(struct ipv4_header);
	struct ipv4_header v4;
	struct ibv_grh grh;

	if (on_ethernet && half[0] == 0x45 && (bytes[0] >> 4 != 6 || has_good_checksum(half))) {
		memcpy(&v4, half, sizeof(v4));
		return (struct route){ .source = gid_of_ipv4(v4.source),
				       .destination = gid_of_ipv4(v4.destination),
				       .traffic_class = v4.tos,
				       .is_roce_v2 = true };
	}
	memcpy(&grh, bytes, sizeof(grh));
	return (struct route){ .source = grh.sgid,
			       .destination = grh.dgid,
			       .flow_label = ntohl(grh.version_tclass_flow) & FLOW_LABEL_MASK,
			       .traffic_class = (uint8_t)(ntohl(grh.version_tclass_flow) >> 20),
			       .is_roce_v2 = on_ethernet && grh.next_hdr == IPPROTO_UDP };
}

/*
 * A reply is sent from the GID that the datagram was sent to, or for a multicast from the QP's own.
 */
static int find_source(struct qp *qp, const struct port *port, const struct route *route,
		       uint8_t *index)
{
	struct local_end local;
	const int err = ibal__qp_local_end(qp, &local);

	if (err)
		return err;
	*index = local.gid_index;
	if (gid_is_multicast(&route->destination))
		return 0;
	return ibal__port_index_of(port, &route->destination, route->is_roce_v2, index);
}

static int aim_at_sender(struct qp *qp, const struct ibv_wc *wc, const void *grh,
			 struct ibal_ah_info *info)
{
	struct route route;
	struct port port;
	int err;

	if (wc->status != IBV_WC_SUCCESS || wc->opcode != IBV_WC_RECV ||
	    wc->qp_num != qp->sq->poster.cold->qp_num)
		return ibal_set_error(
			-EINVAL,
			"cannot create the AH: the completion is not a successful receive of %s",
			ibal_obj_name(qp));
	*info = (struct ibal_ah_info){
		.path = { .dlid = wc->slid,
			  .sl = wc->sl,
			  .src_path_bits = wc->dlid_path_bits,
			  .port_num = qp->port },
		.remote_qpn = wc->src_qp,
		.remote_qkey = qp->qkey,
	};
	if (!(wc->wc_flags & IBV_WC_GRH))
		return 0;
	if (!grh)
		return ibal__fail_null("ibal_ah_create_from_wc", "grh");
	err = ibal__port_query(&port, qp->dev, qp->port);
	if (err)
		return err;
	route = read_route(grh, port.attr.link_layer == IBV_LINK_LAYER_ETHERNET);
	info->path.is_global = 1;
	info->path.grh = (struct ibv_global_route){ .dgid = route.source,
						    .flow_label = route.flow_label,
						    .hop_limit = HOP_LIMIT,
						    .traffic_class = route.traffic_class };
	return find_source(qp, &port, &route, &info->path.grh.sgid_index);
}

static int aim_at_address(struct qp *qp, const struct ibal_qp_addr *addr, struct ibal_ah_info *info)
{
	struct local_end local;
	struct qp_address peer;
	int err = ibal__qp_local_end(qp, &local);

	if (!err)
		err = ibal__qp_read_peer(qp, &local, addr, &peer);
	if (!err)
		*info = (struct ibal_ah_info){ .path = ibal__qp_path_to(qp, &local, &peer),
					       .remote_qpn = peer.qp_num,
					       .remote_qkey = peer.qkey };
	return err;
}

/* Uses addr if it is not NULL, and otherwise the completion. */
static int create(ibal_qp_t handle, const struct ibal_qp_addr *addr, const struct ibv_wc *wc,
		  const void *grh, const struct ibal_obj_attr *attr, ibal_ah_t *ah)
{
	struct ibal_ah_info info;
	struct qp *qp;
	void *state;
	int err = ibal_pin_as(handle.obj, &ibal__qp_class, &state);

	if (err)
		return err;
	qp = state;
	err = ibal__qp_check_type(qp, IBV_QPT_UD, "use an AH");
	if (!err)
		err = addr ? aim_at_address(qp, addr, &info) : aim_at_sender(qp, wc, grh, &info);
	if (!err)
		err = ibal__ah_create((ibal_pd_t){ ibal_obj_handle(qp->pd) }, attr, &info, ah);
	ibal_unpin(handle.obj);
	return err;
}

int ibal_ah_create_from_addr(ibal_qp_t qp, const struct ibal_qp_addr *peer,
			     const struct ibal_obj_attr *attr, ibal_ah_t *ah)
{
	if (!peer || !ah)
		return ibal__fail_null("ibal_ah_create_from_addr", peer ? "ah" : "peer");
	return create(qp, peer, NULL, NULL, attr, ah);
}

int ibal_ah_create_from_wc(ibal_qp_t qp, const struct ibv_wc *wc, const void *grh,
			   const struct ibal_obj_attr *attr, ibal_ah_t *ah)
{
	if (!wc || !ah)
		return ibal__fail_null("ibal_ah_create_from_wc", wc ? "ah" : "wc");
	return create(qp, NULL, wc, grh, attr, ah);
}
