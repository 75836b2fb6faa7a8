/* Applying a struct ibal_path to what the connection manager has worked out. */
#include <errno.h>

#include "al/provider/rdmacm/rdmacm.h"
#include "complib/util.h"

union cm_address ibal__rdmacm_gid_address(const struct cm_conn *conn)
{
	struct adapter *adapter = conn->adapter;
	struct ibv_gid_entry entry;

	if (!(conn->path.set & IBAL_PATH_GID_INDEX) ||
	    adapter->provider->query_gid(adapter, conn->port, conn->path.gid_index, &entry) ||
	    entry.gid_type == IBV_GID_TYPE_IB)
		return (union cm_address){ .v6 = { 0 } };
	return ibal__address_of_gid(&entry);
}

struct rdma_conn_param ibal__rdmacm_conn_param(const struct cm_conn *conn)
{
	return (struct rdma_conn_param){
		.private_data = conn->data.bytes,
		.private_data_len = (uint8_t)conn->data.length,
		.responder_resources = conn->path.responder_resources,
		.initiator_depth = conn->path.initiator_depth,
		.flow_control = 1,
		.retry_count = conn->path.retry_count,
		.rnr_retry_count = conn->path.rnr_retry,
		.srq = conn->qp->srq != NULL,
		.qp_num = conn->qp->qp_num,
	};
}

void ibal__rdmacm_learn_read_depth(struct cm_conn *conn, const struct rdmacm_event *established)
{
	const unsigned traits = conn->adapter->traits;
	uint8_t *depth = &conn->path.initiator_depth;

	if (traits & ADAPTER_ORD_AS_INITIATOR_DEPTH)
		*depth = (uint8_t)min_u32(*depth, established->initiator_depth);
	if (traits & ADAPTER_ORD_AS_RESPONDER_RESOURCES)
		*depth = (uint8_t)min_u32(*depth, established->responder_resources);
}

struct cm_depths ibal__rdmacm_read_depths(const struct cm_request *request,
					  const struct adapter *adapter)
{
	const struct rdmacm_request *event = request->private;

	if (adapter->info.transport == IBV_TRANSPORT_IWARP &&
	    (adapter->traits & ADAPTER_NO_REQUEST_DEPTHS))
		return (struct cm_depths){ CM_DEPTH_UNSAID, CM_DEPTH_UNSAID };
	return (struct cm_depths){ event->initiator_depth, event->responder_resources };
}

static void adjust_rtr(struct ibv_qp_attr *attr, const struct ibal_path *path)
{
	if (path->set & IBAL_PATH_SERVICE_LEVEL)
		attr->ah_attr.sl = path->service_level;
	if (path->set & IBAL_PATH_TRAFFIC_CLASS)
		attr->ah_attr.grh.traffic_class = path->traffic_class;
	if ((path->set & IBAL_PATH_MTU) && path->mtu < attr->path_mtu)
		attr->path_mtu = path->mtu;
	attr->max_dest_rd_atomic =
		(uint8_t)min_u32(attr->max_dest_rd_atomic, path->responder_resources);
	attr->min_rnr_timer = QP_MIN_RNR_TIMER;
}

/* The handshake would make each end use its peer's retry counts. Use the QP's own instead. */
static void adjust_rts(struct ibv_qp_attr *attr, const struct ibal_path *path)
{
	if (path->set & IBAL_PATH_TIMEOUT)
		attr->timeout = path->timeout;
	attr->retry_cnt = path->retry_count;
	attr->rnr_retry = path->rnr_retry;
	attr->max_rd_atomic = (uint8_t)min_u32(attr->max_rd_atomic, path->initiator_depth);
}

static int move_qp(struct cm_conn *conn, struct rdma_cm_id *id, enum ibv_qp_state state)
{
	struct ibv_qp_attr attr = { .qp_state = state };
	int mask;

	if (rdma_init_qp_attr(id, &attr, &mask))
		return -errno;
	if ((mask & IBV_QP_PKEY_INDEX) && (conn->path.set & IBAL_PATH_PKEY_INDEX) &&
	    attr.pkey_index != conn->path.pkey_index)
		return -EXDEV;
	if (state == IBV_QPS_RTR)
		adjust_rtr(&attr, &conn->path);
	if (state == IBV_QPS_RTS)
		adjust_rts(&attr, &conn->path);
	return cm_modify_qp(conn, &attr, mask);
}

int ibal__rdmacm_ready_qp(struct cm_conn *conn, struct rdma_cm_id *id)
{
	/* INIT again: the partition and the remote rights are known only after the exchange. */
	int err = move_qp(conn, id, IBV_QPS_INIT);

	if (!err)
		err = move_qp(conn, id, IBV_QPS_RTR);
	if (!err)
		err = move_qp(conn, id, IBV_QPS_RTS);
	return err;
}
