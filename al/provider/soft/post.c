/* Posting to a QP: queue the requests, then have its transport carry them out, or flush them. */
#include <errno.h>
#include <string.h>

#include "al/provider/soft/parts.h"

static int copy_inline(struct soft_send *send, const struct ibv_send_wr *wr, uint32_t room)
{
	for (int i = 0; i < wr->num_sge; i++) {
		const struct ibv_sge *sge = &wr->sg_list[i];

		if (sge->length > room - send->length)
			return -EINVAL;
		if (sge->length)
			memcpy((char *)send->sge + send->length, (const void *)(uintptr_t)sge->addr,
			       sge->length);
		send->length += sge->length;
	}
	return 0;
}

/* As on an adapter, a bind chooses only the low byte of the window's key. */
static void copy_bind(struct soft_send *send, const struct ibv_send_wr *wr)
{
	const struct ibv_mw_bind_info *info = &wr->bind_mw.bind_info;
	const uint32_t variant = (1U << SOFT_VARIANT_BITS) - 1;

	send->rkey = (wr->bind_mw.mw->rkey & ~variant) | (wr->bind_mw.rkey & variant);
	send->remote_addr = info->addr;
	send->bind = (struct soft_bind){ info->length, info->mr ? info->mr->lkey : 0,
					 info->mw_access_flags };
}

static void copy_target(struct soft_send *send, const struct ibv_send_wr *wr)
{
	if (wr->opcode == IBV_WR_BIND_MW) {
		copy_bind(send, wr);
	} else if (wr->opcode == IBV_WR_LOCAL_INV || wr->opcode == IBV_WR_SEND_WITH_INV) {
		send->remote_addr = 0;
		send->rkey = wr->invalidate_rkey;
	} else if (soft_is_atomic(wr->opcode)) {
		send->remote_addr = wr->wr.atomic.remote_addr;
		send->rkey = wr->wr.atomic.rkey;
		send->compare_add = wr->wr.atomic.compare_add;
		send->swap = wr->wr.atomic.swap;
	} else {
		send->remote_addr = wr->wr.rdma.remote_addr;
		send->rkey = wr->wr.rdma.rkey;
	}
}

static void copy_destination(struct soft_send *send, const struct ibv_send_wr *wr)
{
	send->ud.ah = (const struct soft_ah *)wr->wr.ud.ah;
	send->ud.qp_num = wr->wr.ud.remote_qpn;
	send->ud.qkey = wr->wr.ud.remote_qkey;
}

static int enqueue(struct soft_qp *qp, const struct ibv_send_wr *wr)
{
	struct soft_send *send = soft_ring_at(&qp->sq, qp->sq.tail);

	if (unlikely((unsigned)wr->opcode > SOFT_LAST_OPCODE ||
		     (uint32_t)wr->num_sge > qp->attr.cap.max_send_sge))
		return -EINVAL;
	if (unlikely(soft_ring_count(&qp->sq) == qp->sq.depth))
		return -ENOMEM;
	send->wr_id = wr->wr_id;
	send->opcode = wr->opcode;
	send->flags = (uint16_t)wr->send_flags;
	send->imm_data = wr->imm_data;
	send->num_sge = (uint16_t)wr->num_sge;
	send->length = 0;
	copy_target(send, wr);
	if (unlikely(qp->ibv.qp_type == IBV_QPT_UD))
		copy_destination(send, wr);
	if (wr->send_flags & IBV_SEND_INLINE) {
		if (soft_fetches(wr->opcode) || copy_inline(send, wr, qp->attr.cap.max_inline_data))
			return -EINVAL;
	} else {
		for (int i = 0; i < wr->num_sge; i++) {
			send->sge[i] = wr->sg_list[i];
			send->length += send->sge[i].length;
		}
	}
	qp->sq.tail++;
	return 0;
}

static bool is_basic(enum ibv_wr_opcode opcode)
{
	return opcode == IBV_WR_SEND || opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_RDMA_READ;
}

static COLD int inject_refusal(struct soft_qp *qp, const struct ibv_send_wr *wr)
{
	if (soft_has(qp->dev, IBAL_SOFT_FEW_OPCODES) && !is_basic(wr->opcode))
		return -EINVAL;
	if (soft_has(qp->dev, IBAL_SOFT_LAZY_SLOTS) &&
	    qp->sq.tail - load_relaxed(&qp->sq_polled) >= qp->sq.depth)
		return -ENOMEM;
	return ibal__soft_draw_fault(qp->dev, IBAL_SOFT_POST_SEND, &qp->rng);
}

static int check_postable(struct soft_qp *qp, const struct ibv_send_wr *wr)
{
	if (unlikely(qp->state < IBV_QPS_RTS))
		return -EINVAL;
	return soft_is_injecting(qp->dev) ? inject_refusal(qp, wr) : 0;
}

/* Returns what the post is to return. */
static COLD int refuse(struct soft_qp *qp, struct ibv_send_wr *wr, bool first, int err,
		       struct ibv_send_wr **bad)
{
	if (first && soft_has(qp->dev, IBAL_SOFT_QUEUED_REFUSAL) && !enqueue(qp, wr))
		return soft_post_result(qp->dev, err);
	*bad = wr;
	if (!first && soft_has(qp->dev, IBAL_SOFT_SILENT_REFUSAL))
		return 0;
	return soft_post_result(qp->dev, err);
}

int ibal__soft_post_send(struct ibv_qp *native, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	struct soft_qp *qp = soft_qp_of(native);
	int err = 0;

	soft_qp_lock(qp);
	soft_ring_rewind(&qp->sq);
	for (struct ibv_send_wr *next = wr; next; next = next->next) {
		err = check_postable(qp, next);
		if (likely(!err))
			err = enqueue(qp, next);
		if (unlikely(err)) {
			err = refuse(qp, next, next == wr, err, bad);
			break;
		}
	}
	if (likely(qp->state == IBV_QPS_RTS) || qp->state == IBV_QPS_SQE)
		qp->transport->kick(qp);
	else if (qp->state == IBV_QPS_ERR)
		ibal__soft_qp_flush_again(qp);
	soft_qp_unlock(qp);
	return err;
}

int ibal__soft_post_recv(struct ibv_qp *native, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	struct soft_qp *qp = soft_qp_of(native);
	int err;

	soft_qp_lock(qp);
	if (unlikely(native->srq || qp->state == IBV_QPS_RESET)) {
		*bad = wr;
		err = -EINVAL;
	} else {
		err = ibal__soft_ring_post_recvs(qp->dev, &qp->rng, &qp->rq,
						 qp->attr.cap.max_recv_sge, wr, bad);
	}
	if (unlikely(qp->state == IBV_QPS_ERR) && !soft_has(qp->dev, IBAL_SOFT_STUCK_RECVS))
		ibal__soft_qp_flush_again(qp);
	else if (qp->starved)
		soft_qp_refilled(qp);
	soft_qp_unlock(qp);
	return soft_post_result(qp->dev, err);
}
