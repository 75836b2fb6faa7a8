/* The commands for QPs and SRQs: where libmlx5 keeps their rings, and the rules of a modify. */
#include "tests/mlx5/model/model.h"

int create_srq(const struct call *call)
{
	const struct ib_uverbs_create_srq *in = call->in;
	const struct mlx5_ib_create_srq *driver = call->driver_in;
	struct ib_uverbs_create_srq_resp *out = call->out;
	struct mlx5_ib_create_srq_resp *driver_out = call->driver_out;
	struct object *pd = object_find(call->context, PD, in->pd_handle);
	struct srq *srq;

	if (!pd || driver->flags)
		return EINVAL;
	srq = object_create(SRQ, sizeof(*srq), call->context, in->user_handle);
	srq->rq = (struct rq){ .pd = object_use(&srq->obj, pd),
			       .ring = POINTER(driver->buf_addr),
			       .doorbell = POINTER(driver->db_addr),
			       .size = in->max_wr + 1,
			       .stride = 2 * SEGMENT };
	/* The stride is not passed: both sides work it out. */
	while (srq->rq.stride < (in->max_sge + 1) * SEGMENT)
		srq->rq.stride *= 2;
	if (!object_pin(&srq->obj, driver->buf_addr, srq->rq.size * srq->rq.stride))
		return ENOMEM;
	out->srq_handle = driver_out->srqn = srq->obj.id;
	out->max_wr = in->max_wr;
	out->max_sge = in->max_sge;
	return 0;
}

int modify_srq(const struct call *call)
{
	const struct ib_uverbs_modify_srq *in = call->in;
	struct srq *srq = object_find(call->context, SRQ, in->srq_handle);

	if (!srq || in->attr_mask != IBV_SRQ_LIMIT || in->srq_limit >= srq->rq.size)
		return EINVAL;
	srq->limit = in->srq_limit;
	return 0;
}

int destroy_srq(const struct call *call)
{
	const struct ib_uverbs_destroy_srq *in = call->in;
	struct ib_uverbs_destroy_srq_resp *out = call->out;

	return object_destroy_unused(object_find(call->context, SRQ, in->srq_handle),
				     &out->events_reported);
}

/*
 * The doorbell register decides what a post costs. As on a real system, four QPs of a context get
 * one each, which needs no lock, and the rest share. Register 0 would turn BlueFlame off.
 */
static uint32_t choose_bfreg(struct qp *qp)
{
	static const uint32_t unlocked[] = { 24, 25, 28, 29 };
	struct context *context = qp->obj.context;

	for (unsigned i = 0; i < sizeof(unlocked) / sizeof(*unlocked); i++) {
		if (!(context->private_bfregs & 1U << i)) {
			qp->private_bfreg = 1U << i;
			context->private_bfregs |= qp->private_bfreg;
			return unlocked[i];
		}
	}
	return 1;
}

/* One buffer holds both rings, the receive ring first. */
static bool attach_rings(struct qp *qp, const struct mlx5_ib_create_qp *driver)
{
	_Atomic uint32_t *doorbell = POINTER(driver->db_addr);

	qp->rq = (struct rq){ .pd = qp->pd,
			      .ring = POINTER(driver->buf_addr),
			      .doorbell = &doorbell[MLX5_RCV_DBR],
			      .size = driver->rq_wqe_count,
			      .stride = 1U << driver->rq_wqe_shift };
	qp->sq = qp->rq.ring + qp->rq.size * qp->rq.stride;
	qp->sq_doorbell = &doorbell[MLX5_SND_DBR];
	qp->sq_size = driver->sq_wqe_count;
	return object_pin(&qp->obj, driver->buf_addr,
			  qp->rq.size * qp->rq.stride + qp->sq_size * MLX5_SEND_WQE_BB);
}

int create_qp(const struct call *call)
{
	const struct ib_uverbs_create_qp *in = call->in;
	const struct mlx5_ib_create_qp *driver = call->driver_in;
	struct ib_uverbs_create_qp_resp *out = call->out;
	struct mlx5_ib_create_qp_resp *driver_out = call->driver_out;
	struct object *pd = object_find(call->context, PD, in->pd_handle);
	struct cq *send_cq = object_find(call->context, CQ, in->send_cq_handle);
	struct cq *recv_cq = object_find(call->context, CQ, in->recv_cq_handle);
	struct srq *srq = in->is_srq ? object_find(call->context, SRQ, in->srq_handle) : NULL;
	struct qp *qp;

	if (in->qp_type != IBV_QPT_RC || driver->flags & MLX5_QP_FLAG_SIGNATURE)
		return EOPNOTSUPP;
	if (!pd || !send_cq || !recv_cq || (in->is_srq && !srq))
		return EINVAL;
	qp = object_create(QP, sizeof(*qp), call->context, in->user_handle);
	qp->pd = object_use(&qp->obj, pd);
	qp->send_cq = object_use(&qp->obj, send_cq);
	qp->recv_cq = object_use(&qp->obj, recv_cq);
	qp->srq = object_use(&qp->obj, srq);
	if (!attach_rings(qp, driver))
		return ENOMEM;
	qp->user_index = driver->uidx;
	qp->scatter_to_cqe = driver->flags & MLX5_QP_FLAG_SCATTER_CQE;
	qp->attr.sq_sig_all = in->sq_sig_all;
	out->qp_handle = out->qpn = qp->obj.id;
	out->max_send_wr = in->max_send_wr;
	out->max_send_sge = in->max_send_sge;
	out->max_inline_data = in->max_inline_data;
	out->max_recv_wr = qp->attr.max_recv_wr = in->max_recv_wr;
	out->max_recv_sge = qp->attr.max_recv_sge = in->max_recv_sge;
	if (!(driver->flags & MLX5_QP_FLAG_BFREG_INDEX)) /* a thread domain brings its own */
		driver_out->bfreg_index = choose_bfreg(qp);
	return 0;
}

enum {
	FOR_INIT = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
	FOR_RTR = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
		  IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
	FOR_RTS = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
		  IBV_QP_MAX_QP_RD_ATOMIC,
	WITH_RTR = IBV_QP_ALT_PATH | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX,
	WITH_RTS = IBV_QP_CUR_STATE | IBV_QP_ALT_PATH | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER |
		   IBV_QP_PATH_MIG_STATE
};

/* The attributes that each transition of an RC QP requires and allows, as the kernel checks them.
 */
static bool may_move(enum ibv_qp_state from, enum ibv_qp_state to, uint32_t mask)
{
	static const struct transition {
		enum ibv_qp_state from, to;
		uint32_t required, optional;
	} transitions[] = {
		{ IBV_QPS_RESET, IBV_QPS_INIT, FOR_INIT, 0 },
		{ IBV_QPS_INIT, IBV_QPS_INIT, 0, FOR_INIT },
		{ IBV_QPS_INIT, IBV_QPS_RTR, FOR_RTR, WITH_RTR },
		{ IBV_QPS_RTR, IBV_QPS_RTS, FOR_RTS, WITH_RTS },
		{ IBV_QPS_RTS, IBV_QPS_RTS, 0, WITH_RTS },
	};

	mask &= ~(uint32_t)IBV_QP_STATE;
	if (to == IBV_QPS_RESET || to == IBV_QPS_ERR)
		return !mask && (to == IBV_QPS_RESET || from != IBV_QPS_RESET);
	for (size_t i = 0; i < sizeof(transitions) / sizeof(*transitions); i++) {
		const struct transition *rule = &transitions[i];

		if (rule->from == from && rule->to == to)
			return (mask & ~rule->optional) == rule->required;
	}
	return false;
}

static bool within_limits(const struct ib_uverbs_modify_qp *in)
{
	uint32_t mask = in->attr_mask;

	return !(mask & IBV_QP_PORT && in->port_num != 1) &&
	       !(mask & IBV_QP_PKEY_INDEX && in->pkey_index != 0) &&
	       !(mask & IBV_QP_MAX_QP_RD_ATOMIC && in->max_rd_atomic > MAX_READS) &&
	       !(mask & IBV_QP_MAX_DEST_RD_ATOMIC && in->max_dest_rd_atomic > MAX_READS);
}

int modify_qp(const struct call *call)
{
	const struct ib_uverbs_modify_qp *in = call->in;
	struct qp *qp = object_find(call->context, QP, in->qp_handle);
	uint8_t state;

	if (!qp || !within_limits(in))
		return EINVAL;
	state = in->attr_mask & IBV_QP_STATE ? in->qp_state : qp->attr.qp_state;
	if (!may_move(qp->attr.qp_state, state, in->attr_mask))
		return EINVAL;
#define TAKE(bit, name) (qp->attr.name = in->attr_mask & IBV_QP_##bit ? in->name : qp->attr.name)
	TAKE(ACCESS_FLAGS, qp_access_flags);
	TAKE(PORT, port_num);
	TAKE(AV, dest);
	TAKE(PATH_MTU, path_mtu);
	TAKE(DEST_QPN, dest_qp_num);
	TAKE(RQ_PSN, rq_psn);
	TAKE(SQ_PSN, sq_psn);
	TAKE(TIMEOUT, timeout);
	TAKE(RETRY_CNT, retry_cnt);
	TAKE(RNR_RETRY, rnr_retry);
	TAKE(MIN_RNR_TIMER, min_rnr_timer);
	TAKE(MAX_QP_RD_ATOMIC, max_rd_atomic);
	TAKE(MAX_DEST_RD_ATOMIC, max_dest_rd_atomic);
#undef TAKE
	if (state == IBV_QPS_RESET) {
		qp->sq_taken = qp->rq.taken = 0;
		qp->stall_reason = 0;
	}
	/* Flush at once: a stepped program cannot step while it waits in a teardown. */
	if (state == IBV_QPS_ERR) {
		qp_fail(qp);
		qp_run(qp);
	}
	qp->attr.qp_state = state;
	return 0;
}

int query_qp(const struct call *call)
{
	const struct ib_uverbs_query_qp *in = call->in;
	struct ib_uverbs_query_qp_resp *out = call->out;
	const struct qp *qp = object_find(call->context, QP, in->qp_handle);

	if (!qp)
		return EINVAL;
	*out = qp->attr;
	out->cur_qp_state = out->qp_state;
	return 0;
}

int destroy_qp(const struct call *call)
{
	const struct ib_uverbs_destroy_qp *in = call->in;
	struct ib_uverbs_destroy_qp_resp *out = call->out;
	struct qp *qp = object_find(call->context, QP, in->qp_handle);

	if (qp)
		call->context->private_bfregs &= ~qp->private_bfreg;
	return object_destroy_unused(qp, &out->events_reported);
}
