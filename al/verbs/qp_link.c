/* Joining two QPs that have swapped addresses. */
#include <netinet/in.h>
#include <string.h>

#include "al/verbs/qp.h"
#include "al/verbs/qp_addr.h"

#define HOP_LIMIT 64
#define BEST_GID 3

struct local_end {
	struct qp_address address;
	uint8_t gid_index;
	bool needs_grh;
};

/* Most fabrics route RoCE v2 over IPv4, and none routes a link-local address. */
static int merit_of(const struct ibv_gid_entry *entry)
{
	struct in6_addr address;

	memcpy(&address, entry->gid.raw, sizeof(address));
	if (entry->gid_type == IBV_GID_TYPE_IB)
		return BEST_GID;
	if (entry->gid_type != IBV_GID_TYPE_ROCE_V2)
		return 0;
	if (IN6_IS_ADDR_V4MAPPED(&address))
		return BEST_GID;
	return IN6_IS_ADDR_LINKLOCAL(&address) ? 1 : 2;
}

static int choose_gid(struct qp *qp, int table_size, uint8_t *index, struct ibv_gid_entry *chosen)
{
	const bool named = qp->path.set & IBAL_PATH_GID_INDEX;
	const int last = named ? qp->path.gid_index : UINT8_MAX;
	struct dev *dev = qp->dev;
	int best = -1;

	for (int i = qp->path.gid_index; i <= last && i < table_size && best < BEST_GID; i++) {
		struct ibv_gid_entry entry;
		int err = dev_provider(dev)->query_gid(&dev->adapter, qp->port, (uint8_t)i, &entry);

		if (err && err != -ENODATA)
			return ibal__dev_result(dev, err, "read the GID table");
		if (!err && merit_of(&entry) > best) {
			best = merit_of(&entry);
			*index = (uint8_t)i;
			*chosen = entry;
		}
	}
	if (best >= 0)
		return 0;
	if (named)
		return ibal_set_error(-EADDRNOTAVAIL,
				      "port %u of %s has no GID at index %u: see ibv_devinfo -v",
				      qp->port, dev_name(dev), qp->path.gid_index);
	return ibal_set_error(-EADDRNOTAVAIL, "port %u of %s has no GID: give it an IP address",
			      qp->port, dev_name(dev));
}

static enum fabric fabric_of(const struct dev *dev, const struct ibv_gid_entry *gid)
{
	if (dev->adapter.own_fabric)
		return FABRIC_SOFT;
	if (gid->gid_type == IBV_GID_TYPE_IB)
		return FABRIC_INFINIBAND;
	return gid->gid_type == IBV_GID_TYPE_ROCE_V2 ? FABRIC_ROCE_V2 : FABRIC_ROCE_V1;
}

static int describe(struct qp *qp, struct local_end *local)
{
	struct ibv_gid_entry gid = { .gid_type = 0 };
	struct ibv_port_attr port;
	int err = ibal__dev_check(qp->dev);

	if (!err && !(qp->dev->adapter.info.features & IBAL_DEV_LINK))
		return ibal_set_error(-EOPNOTSUPP, "%s cannot link QPs: use ibal_qp_connect",
				      dev_name(qp->dev));
	if (!err)
		err = ibal__dev_query_port(qp->dev, qp->port, &port);
	if (!err)
		err = choose_gid(qp, port.gid_tbl_len, &local->gid_index, &gid);
	if (err)
		return err;
	local->needs_grh =
		port.link_layer == IBV_LINK_LAYER_ETHERNET || (port.flags & IBV_QPF_GRH_REQUIRED);
	local->address = (struct qp_address){
		.fabric = fabric_of(qp->dev, &gid),
		.qp_num = qp->sq.qp_num,
		/* Far from that of any earlier QP of this number, whose packets may be about. */
		.psn = (uint32_t)hash_mix(qp->sq.handle ^ (uintptr_t)qp) & QP_24_BITS,
		.lid = port.lid,
		.mtu = qp->path.mtu < port.active_mtu ? qp->path.mtu : port.active_mtu,
		.responder_resources = qp->path.responder_resources,
		.takes_writes = !qp->refuses_writes,
		.gid = gid.gid,
	};
	return 0;
}

static int fill_addr(void *state, void *to)
{
	struct local_end local = { .gid_index = 0 };
	int err = describe(state, &local);

	if (!err)
		ibal__qp_addr_write(&local.address, to);
	return err;
}

int ibal_qp_get_addr(ibal_qp_t qp, struct ibal_qp_addr *addr)
{
	return ibal__get(qp.obj, &ibal__qp_class, fill_addr, addr, "ibal_qp_get_addr", "addr");
}

static struct qp_link plan_link(const struct qp *qp, const struct local_end *local,
				const struct qp_address *peer)
{
	const struct qp_address *own = &local->address;
	const struct ibv_ah_attr route = {
		.grh = { .dgid = peer->gid,
			 .sgid_index = local->gid_index,
			 .hop_limit = HOP_LIMIT,
			 .traffic_class = qp->path.traffic_class },
		.dlid = peer->lid,
		.sl = qp->path.service_level,
		.is_global = local->needs_grh ||
			     own->gid.global.subnet_prefix != peer->gid.global.subnet_prefix,
		.port_num = qp->port,
	};

	return (struct qp_link){
		.rtr = { .qp_state = IBV_QPS_RTR,
			 .path_mtu = own->mtu < peer->mtu ? own->mtu : peer->mtu,
			 .dest_qp_num = peer->qp_num,
			 .rq_psn = peer->psn,
			 .max_dest_rd_atomic = qp->path.responder_resources,
			 .min_rnr_timer = QP_MIN_RNR_TIMER,
			 .ah_attr = route },
		.rtr_mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
			    IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		.rts = { .qp_state = IBV_QPS_RTS,
			 .sq_psn = own->psn,
			 .timeout = qp->path.timeout,
			 .retry_cnt = qp->path.retry_count,
			 .rnr_retry = qp->path.rnr_retry,
			 .max_rd_atomic = (uint8_t)min_u32(qp->path.initiator_depth,
							   peer->responder_resources) },
		.rts_mask = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
			    IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
		.peer_takes_writes = peer->takes_writes,
	};
}

static int link_to(struct qp *qp, const struct ibal_qp_addr *addr)
{
	struct local_end local = { .gid_index = 0 };
	struct qp_address peer;
	struct qp_link link;
	int err = describe(qp, &local);

	if (!err)
		err = ibal__qp_check_fresh(qp);
	if (!err)
		err = ibal__qp_addr_read(addr, &peer);
	if (err)
		return err;
	if (peer.fabric != local.address.fabric)
		return ibal_set_error(-EXDEV, "cannot link %s, which is on %s, to a peer on %s",
				      ibal_obj_name(qp), ibal__fabric_name(local.address.fabric),
				      ibal__fabric_name(peer.fabric));
	link = plan_link(qp, &local, &peer);
	return ibal__qp_link(qp, &link);
}

int ibal_qp_link(ibal_qp_t qp, const struct ibal_qp_addr *peer)
{
	void *state;
	int err = ibal_pin_as(qp.obj, &ibal__qp_class, &state);

	if (err)
		return err;
	err = peer ? link_to(state, peer) : ibal__fail_null("ibal_qp_link", "peer");
	ibal_unpin(qp.obj);
	return err;
}
