/* The error state of a QP, and the work that quirks and faults defer. */
#include "al/provider/soft/parts.h"

#define LAST_WQE_DELAY_NS (20 * NS_PER_MS)

void ibal__soft_qp_raise(struct soft_qp *qp, enum ibv_event_type type)
{
	struct ibv_async_event event = { .element.qp = &qp->ibv, .event_type = type };

	adapter_async_event(qp->dev->adapter, &event);
}

/* From here on no transport touches the QP's requests or its memory. */
void ibal__soft_qp_stop(struct soft_qp *qp)
{
	if (qp->state == IBV_QPS_ERR)
		return;
	qp->state = IBV_QPS_ERR;
	qp->transport->shutdown(qp);
}

void ibal__soft_qp_flush_now(struct soft_qp *qp)
{
	while (soft_ring_count(&qp->sq))
		ibal__soft_send_complete(qp, IBV_WC_WR_FLUSH_ERR);
	while (qp->taken || (!qp->ibv.srq && ibal__soft_recv_take(qp))) {
		struct ibv_wc wc = { .status = IBV_WC_WR_FLUSH_ERR, .opcode = IBV_WC_RECV };

		ibal__soft_recv_complete(qp, &wc, false);
	}
}

static void finish_flush(struct soft_qp *qp)
{
	qp->owes_flush = false;
	ibal__soft_qp_flush_now(qp);
	if (!qp->ibv.srq || soft_has(qp->dev, IBAL_SOFT_NO_LAST_WQE))
		return;
	if (qp->flushed && !soft_has(qp->dev, IBAL_SOFT_REPEATED_LAST_WQE))
		return;
	qp->flushed = true;
	if (soft_has(qp->dev, IBAL_SOFT_LATE_LAST_WQE)) {
		qp->last_wqe_due = ibal_now() + LAST_WQE_DELAY_NS;
		soft_qp_defer(qp);
	} else {
		ibal__soft_qp_raise(qp, IBV_EVENT_QP_LAST_WQE_REACHED);
	}
}

static void start_flush(struct soft_qp *qp)
{
	if (soft_has(qp->dev, IBAL_SOFT_ASYNC_FLUSH)) {
		qp->owes_flush = true;
		soft_qp_defer(qp);
	} else {
		finish_flush(qp);
	}
}

void ibal__soft_qp_flush_again(struct soft_qp *qp)
{
	if (!soft_has(qp->dev, IBAL_SOFT_DEAD_POSTS) && !soft_is_inert(qp->dev))
		start_flush(qp);
}

/* A linked message arrives all at once, so pretend that the next one had begun to arrive. */
static void lose_srq_buffer(struct soft_qp *qp)
{
	if (qp->has_received)
		ibal__soft_recv_take(qp);
	qp->taken = NULL;
}

void ibal__soft_qp_fail(struct soft_qp *qp)
{
	if (qp->state == IBV_QPS_ERR)
		return;
	ibal__soft_qp_stop(qp);
	if (soft_is_inert(qp->dev))
		return;
	if (qp->ibv.srq && soft_has(qp->dev, IBAL_SOFT_LOST_SRQ_BUFFER))
		lose_srq_buffer(qp);
	start_flush(qp);
}

static void run_deferred_of(struct soft_qp *qp)
{
	if (qp->dying)
		return;
	if (qp->must_fail)
		ibal__soft_qp_fail(qp);
	if (qp->owes_flush)
		finish_flush(qp);
	if (qp->last_wqe_due > ibal_now()) {
		soft_qp_defer(qp);
	} else if (qp->last_wqe_due) {
		qp->last_wqe_due = 0;
		ibal__soft_qp_raise(qp, IBV_EVENT_QP_LAST_WQE_REACHED);
	}
}

/* A task of the device, because a QP's own tasks have stopped by the time that it is drained. */
void ibal__soft_run_deferred(void *arg, unsigned reasons)
{
	struct soft_dev *dev = arg;

	(void)reasons;
	dev->deferred_due = false;
	pthread_mutex_lock(&dev->lock);
	ibal__soft_qp_list_visit(&dev->deferred, run_deferred_of);
	pthread_mutex_unlock(&dev->lock);
}
