/* Completing a request, and what quirks and faults do to its completion on the way to the CQ. */
#include "al/provider/soft/parts.h"

/*
 * The transport may be in the middle of any operation here, so only mark the QP. It fails when the
 * transport or the device's task next checks. Requests that finish meanwhile are flushed.
 */
static void inject_status(struct soft_qp *qp, struct soft_entry *entry)
{
	enum soft_queue queue = entry->sent ? SOFT_SENDS : SOFT_RECVS;

	if (qp->must_fail) {
		entry->wc.status = IBV_WC_WR_FLUSH_ERR;
		return;
	}
	entry->wc.status = ibal__soft_draw_status(qp, queue);
	if (entry->wc.status != IBV_WC_SUCCESS) {
		qp->must_fail = true;
		soft_qp_defer(qp);
	}
}

static void misname_status(unsigned quirks, struct soft_entry *entry)
{
	if (quirks & IBAL_SOFT_RXE_STATUS)
		entry->wc.status = entry->sent ? IBV_WC_WR_FLUSH_ERR : IBV_WC_LOC_QP_OP_ERR;
	else if (quirks & IBAL_SOFT_SIW_STATUS)
		entry->wc.status = entry->sent ? IBV_WC_LOC_QP_OP_ERR : IBV_WC_GENERAL_ERR;
}

static void fill_with_junk(struct ibv_wc *wc, uint64_t *rng)
{
	uint64_t junk = ibal__soft_rng_next(rng), more = ibal__soft_rng_next(rng);

	wc->opcode = (enum ibv_wc_opcode)(junk & UINT8_MAX);
	wc->wc_flags = junk >> 8 & UINT8_MAX;
	wc->byte_len = (uint32_t)(junk >> 32);
	wc->imm_data = (__be32)more;
	wc->src_qp = (uint32_t)(more >> 32);
}

static void push_error(struct soft_qp *qp, struct soft_cq *cq, struct soft_entry *entry)
{
	unsigned quirks = qp->dev->config.quirks;
	bool flushed = entry->wc.status == IBV_WC_WR_FLUSH_ERR;

	if (flushed && (quirks & IBAL_SOFT_DROPPED) && qp->state != IBV_QPS_SQE &&
	    ibal__soft_rng_next(&qp->rng) % 2)
		return;
	if (quirks & IBAL_SOFT_JUNK)
		fill_with_junk(&entry->wc, &qp->rng);
	entry->urgent = !(quirks & IBAL_SOFT_QUIET_FLUSH);
	ibal__soft_cq_push(cq, entry);
	if (flushed && entry->sent && (quirks & IBAL_SOFT_DOUBLED))
		ibal__soft_cq_push(cq, entry);
}

static NOINLINE void emit_with_quirks(struct soft_qp *qp, struct soft_cq *cq,
				      struct soft_entry *entry, bool signaled)
{
	if (entry->wc.status == IBV_WC_SUCCESS)
		inject_status(qp, entry);
	else if (entry->wc.status == IBV_WC_LOC_PROT_ERR)
		misname_status(qp->dev->config.quirks, entry);

	if (entry->wc.status != IBV_WC_SUCCESS)
		push_error(qp, cq, entry);
	else if (signaled)
		ibal__soft_cq_push(cq, entry);
}

static inline void emit(struct soft_qp *qp, struct ibv_cq *cq, struct soft_entry *entry,
			bool signaled)
{
	if (soft_is_injecting(qp->dev) || unlikely(entry->wc.status != IBV_WC_SUCCESS))
		emit_with_quirks(qp, soft_cq_of(cq), entry, signaled);
	else if (signaled)
		ibal__soft_cq_push(soft_cq_of(cq), entry);
}

void ibal__soft_send_complete(struct soft_qp *qp, enum ibv_wc_status status)
{
	const struct soft_send *send = soft_send_at(qp, qp->sq.head++);
	struct soft_entry entry = {
		.wc.wr_id = send->wr_id,
		.wc.status = status,
		.wc.opcode = (enum ibv_wc_opcode)wc_opcodes[send->opcode],
		.wc.byte_len = status == IBV_WC_SUCCESS ? (uint32_t)send->length : 0,
		.wc.qp_num = qp->ibv.qp_num,
		.qp = qp,
		.sq_head = qp->sq.head,
		.sent = true,
	};

	if (soft_has(qp->dev, IBAL_SOFT_REORDERED))
		entry.overtakes = status == IBV_WC_SUCCESS && !soft_fetches(send->opcode) &&
				  !(send->flags & IBV_SEND_FENCE);
	emit(qp, qp->ibv.send_cq, &entry, send->flags & IBV_SEND_SIGNALED);
}

void ibal__soft_recv_complete(struct soft_qp *qp, const struct ibv_wc *wc, bool solicited)
{
	struct soft_entry entry = { .wc = *wc, .qp = qp, .urgent = solicited };

	entry.wc.wr_id = qp->taken->wr_id;
	entry.wc.qp_num = qp->ibv.qp_num;
	if (likely(!wc->src_qp))
		entry.wc.src_qp = qp->attr.dest_qp_num;
	qp->taken = NULL;
	qp->has_received = true;
	if (!qp->ibv.srq)
		qp->rq.head++;
	emit(qp, qp->ibv.recv_cq, &entry, true);
}
