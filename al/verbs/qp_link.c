/* Joining two QPs that have swapped addresses. */
#include "al/verbs/qp_link.h"

#include "al/provider/address.h"
#include "al/verbs/port.h"

#define RELIABLE_RTR (IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
#define RELIABLE_RTS \
	(IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC)

static enum fabric fabric_of(const struct dev *dev, const struct ibv_gid_entry *gid)
{
	if (dev->adapter.own_fabric)
		return FABRIC_SOFT;
	if (gid->gid_type == IBV_GID_TYPE_IB)
		return FABRIC_INFINIBAND;
	return gid->gid_type == IBV_GID_TYPE_ROCE_V2 ? FABRIC_ROCE_V2 : FABRIC_ROCE_V1;
}

static int check_source(struct qp *qp, const struct port *port)
{
	struct qp_source *source = &qp->source;

	if (source->lid != port->attr.lid || source->mtu > port->attr.active_mtu)
		return ibal_set_error(
			-EADDRNOTAVAIL,
			"port %u of %s has changed its LID or MTU since the QP gave them out: swap addresses again",
			qp->port, dev_name(qp->dev));
	return ibal__port_find_gid(port, &qp->path, &source->gid);
}

static int choose_source(struct qp *qp, const struct port *port)
{
	struct qp_source source = {
		.lid = port->attr.lid,
		.mtu = qp->path.mtu < port->attr.active_mtu ? qp->path.mtu : port->attr.active_mtu,
		.chosen = true,
	};
	const int err = ibal__port_choose_gid(port, &qp->path, &source.gid);

	if (!err)
		qp->source = source;
	return err;
}

/*
 * The peer may already have the source address, so only a caller that will send it again may change
 * it.
 */
static int keep_source(struct qp *qp, const struct port *port, bool may_change,
		       struct qp_source *source)
{
	int err;

	pthread_mutex_lock(&qp->source_mutex);
	err = qp->source.chosen ? check_source(qp, port) : 0;
	if (!qp->source.chosen || (err == -EADDRNOTAVAIL && may_change))
		err = choose_source(qp, port);
	*source = qp->source;
	pthread_mutex_unlock(&qp->source_mutex);
	return err;
}

static int describe(struct qp *qp, bool may_change, struct local_end *local)
{
	struct qp_source source;
	struct port port;
	int err = ibal__dev_check(qp->dev);

	if (!err && !(qp->dev->adapter.info.features & IBAL_DEV_LINK))
		return ibal_set_error(-EOPNOTSUPP, "%s cannot link QPs: use ibal_qp_connect",
				      dev_name(qp->dev));
	if (!err)
		err = ibal__port_query(&port, qp->dev, qp->port);
	if (!err)
		err = keep_source(qp, &port, may_change, &source);
	if (err)
		return err;
	local->gid_index = (uint8_t)source.gid.gid_index;
	local->ifindex = source.gid.ndev_ifindex;
	local->needs_grh = port.attr.link_layer == IBV_LINK_LAYER_ETHERNET ||
			   (port.attr.flags & IBV_QPF_GRH_REQUIRED);
	local->address = (struct qp_address){
		.fabric = fabric_of(qp->dev, &source.gid),
		.type = qp->type,
		.qkey = qp->qkey,
		.qp_num = qp->sq->poster.cold->qp_num,
		/*
		 * Far from that of any earlier QP with this number, whose packets may still be in
		 * flight.
		 */
		.psn = (uint32_t)hash_mix(qp->sq->handle ^ (uintptr_t)qp) & QP_24_BITS,
		.lid = source.lid,
		.mtu = source.mtu,
		.responder_resources = qp->path.responder_resources,
		.takes_writes = !qp->refuses_writes,
		.gid = source.gid.gid,
	};
	return 0;
}

int ibal__qp_local_end(struct qp *qp, struct local_end *local)
{
	*local = (struct local_end){ .gid_index = 0 };
	return describe(qp, false, local);
}

static int fill_addr(void *state, void *to)
{
	struct local_end local = { .gid_index = 0 };
	int err = describe(state, true, &local);

	if (!err)
		ibal__qp_addr_write(&local.address, to);
	return err;
}

int ibal_qp_get_addr(ibal_qp_t qp, struct ibal_qp_addr *addr)
{
	return ibal__get(qp.obj, &ibal__qp_class, fill_addr, addr, "ibal_qp_get_addr", "addr");
}

int ibal__qp_read_peer(const struct qp *qp, const struct local_end *local,
		       const struct ibal_qp_addr *addr, struct qp_address *peer)
{
	const int err = ibal__qp_addr_read(addr, peer);

	if (err)
		return err;
	if (peer->fabric != local->address.fabric)
		return ibal_set_error(-EXDEV, "cannot link %s, which is on %s, to a peer on %s",
				      ibal_obj_name(qp), ibal__fabric_name(local->address.fabric),
				      ibal__fabric_name(peer->fabric));
	if (peer->type != qp->type)
		return ibal_set_error(-EINVAL, "%s is %s, and cannot reach a peer that is %s",
				      ibal_obj_name(qp), qp_type_name(qp->type),
				      qp_type_name(peer->type));
	return 0;
}

struct ibv_ah_attr ibal__qp_path_to(const struct qp *qp, const struct local_end *local,
				    const struct qp_address *peer)
{
	const struct qp_address *own = &local->address;

	return (struct ibv_ah_attr){
		.grh = { .dgid = peer->gid,
			 .sgid_index = local->gid_index,
			 .hop_limit = HOP_LIMIT,
			 .traffic_class = qp->path.traffic_class },
		.dlid = peer->lid,
		.sl = qp->path.service_level,
		.is_global = local->needs_grh || peer->qp_num == MULTICAST_QP_NUM ||
			     own->gid.global.subnet_prefix != peer->gid.global.subnet_prefix,
		.port_num = qp->port,
	};
}

static struct qp_link plan_link(const struct qp *qp, const struct local_end *local,
				const struct qp_address *peer)
{
	const struct qp_address *own = &local->address;
	const bool reliable = qp->type == IBV_QPT_RC;

	return (struct qp_link){
		.rtr = { .qp_state = IBV_QPS_RTR,
			 .path_mtu = own->mtu < peer->mtu ? own->mtu : peer->mtu,
			 .dest_qp_num = peer->qp_num,
			 .rq_psn = peer->psn,
			 .max_dest_rd_atomic = qp->path.responder_resources,
			 .min_rnr_timer = QP_MIN_RNR_TIMER,
			 .ah_attr = ibal__qp_path_to(qp, local, peer) },
		.rtr_mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
			    IBV_QP_RQ_PSN | (reliable ? RELIABLE_RTR : 0),
		.rts = { .qp_state = IBV_QPS_RTS,
			 .sq_psn = own->psn,
			 .timeout = qp->path.timeout,
			 .retry_cnt = qp->path.retry_count,
			 .rnr_retry = qp->path.rnr_retry,
			 .max_rd_atomic = (uint8_t)min_u32(qp->path.initiator_depth,
							   peer->responder_resources) },
		.rts_mask = IBV_QP_STATE | IBV_QP_SQ_PSN | (reliable ? RELIABLE_RTS : 0),
		.peer_takes_writes = peer->takes_writes,
	};
}

static int link_to(struct qp *qp, const struct ibal_qp_addr *addr)
{
	struct local_end local;
	struct qp_address peer;
	struct qp_link link;
	int err;

	if (qp->type == IBV_QPT_UD)
		return ibal_set_error(-EOPNOTSUPP,
				      "cannot link %s, which is UD: use ibal_ah_create_from_addr",
				      ibal_obj_name(qp));
	err = ibal__qp_local_end(qp, &local);
	if (!err)
		err = ibal__qp_check_fresh(qp);
	if (!err)
		err = ibal__qp_read_peer(qp, &local, addr, &peer);
	if (err)
		return err;
	link = plan_link(qp, &local, &peer);
	return ibal__qp_link(qp, &link);
}

int ibal_qp_link(ibal_qp_t qp, const struct ibal_qp_addr *peer)
{
	void *state;
	int err = ibal_pin_as(qp.obj, &ibal__qp_class, &state);

	if (err)
		return err;
	const ibal_obj_t pinned ON_EXIT(unpin_on_exit) = qp.obj;

	return peer ? link_to(state, peer) : ibal__fail_null("ibal_qp_link", "peer");
}
