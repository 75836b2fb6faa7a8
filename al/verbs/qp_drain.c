/*
 * Getting every request back from a QP that has ended or is being torn down. No signal that a
 * queue has drained can be relied on, so the device gets a bounded time, and nothing here sleeps.
 */
#include "al/core/class_ext.h"
#include "al/verbs/qp.h"
#include "complib/clock.h"

/* A teardown can wait less, since destroying the native QP is what makes its buffers safe. */
#define FLUSH_MS 500
#define TEARDOWN_FLUSH_MS 100
#define MOST_DELAY_MS 64
/* No more counts between two looks: if the whole machine was paused, so was the device. */
#define LONGEST_GAP_NS (2 * NS_PER_MS * MOST_DELAY_MS)
#define DONE (-1)

static void reap(const struct qp *qp)
{
	ibal__cq_reap_all(qp->sq.cq);
	if (qp->rq.cq != qp->sq.cq)
		ibal__cq_reap_all(qp->rq.cq);
}

static bool ask(struct wq *wq, bool (*question)(const struct wq *wq))
{
	bool answer;

	lock_acquire(&wq->cq->lock);
	answer = question(wq);
	lock_release(&wq->cq->lock);
	return answer;
}

static bool device_has_requests(struct qp *qp)
{
	/* Only this event says that the QP is not filling one of the SRQ's buffers. */
	if (qp->rq.srq && qp->claimed && !qp->last_wqe &&
	    !(qp->dev->adapter.traits & ADAPTER_NO_LAST_WQE))
		return true;
	return ask(&qp->sq, wq_is_pending) || ask(&qp->rq, wq_is_pending);
}

static void hang_up(struct qp *qp)
{
	if (qp->connection && !qp->hung_up)
		qp->connection->hang_up(qp->connection, qp->end.status);
	qp->hung_up = true;
}

/* Each step below returns the milliseconds until it wants another look, or DONE. */

static int settle(struct qp *qp)
{
	int wait_ms;

	/* An entry that is waiting may tell the cause best. */
	reap(qp);
	wait_ms = ibal__qp_settle_cause(qp, !qp->hung_up);
	if (wait_ms)
		return wait_ms;
	/*
	 * Let posts that found the queues open finish: one in the error state may never complete.
	 */
	lock_acquire(&qp->sq.post_lock);
	lock_release(&qp->sq.post_lock);
	lock_acquire(&qp->rq.post_lock);
	lock_release(&qp->rq.post_lock);
	hang_up(qp);
	return DONE;
}

static int stop(struct qp *qp)
{
	static const struct ibv_qp_attr attr = { .qp_state = IBV_QPS_ERR };
	int err = dev_provider(qp->dev)->modify_qp(qp->native, &attr, IBV_QP_STATE);

	if (!err) {
		qp->looked_at = clock_now();
		return DONE;
	}
	/* A device that has gone flushes nothing and touches nothing, so its time is up. */
	if (ibal__dev_has_gone(qp->dev, err))
		return DONE;
	return 1 << min_u32(qp->stop_failures++, 10);
}

/* How long the device has had since it was stopped. */
static uint64_t flushing_ms(struct qp *qp)
{
	const uint64_t now = clock_now(), gap = now - qp->looked_at;

	qp->looked_at = now;
	qp->flushing_ns += gap < LONGEST_GAP_NS ? gap : LONGEST_GAP_NS;
	return qp->flushing_ns / NS_PER_MS;
}

static int await_flush(struct qp *qp, uint64_t limit_ms)
{
	/* Asked before the reap, since the last-WQE event vouches only for what came before it. */
	bool waiting = device_has_requests(qp);
	uint64_t spent_ms = qp->looked_at ? flushing_ms(qp) : limit_ms;

	reap(qp);
	if (waiting && !device_has_requests(qp)) {
		if (qp->rq.srq)
			reap(qp);
		return DONE;
	}
	if (!waiting || spent_ms >= limit_ms)
		return DONE;
	return (int)min_u32((uint32_t)spent_ms / 2 + 1, MOST_DELAY_MS);
}

static void flush_the_rest(struct wq *wq)
{
	lock_acquire(&wq->cq->lock);
	wq->sealed = true;
	ibal__wq_flush(wq, wq->done);
	ibal__cq_kick(wq->cq);
	lock_release(&wq->cq->lock);
}

/* A device can receive before we hear that it is connected, but to the user it never was. */
static void abandon_handshake(struct qp *qp)
{
	lock_acquire(&qp->rq.cq->lock);
	ibal__wq_void(&qp->rq);
	lock_release(&qp->rq.cq->lock);
	ibal__qp_hold_completions(qp, false);
}

/* If not, the task runs when it is. */
static bool is_back(struct wq *wq)
{
	bool back;

	lock_acquire(&wq->cq->lock);
	back = ibal__wq_is_back(wq);
	wq->draining = !back;
	lock_release(&wq->cq->lock);
	return back;
}

/* Under the control mutex: takes a live QP that has ended as far as it can go now. */
static void drain(struct qp *qp)
{
	int delay_ms = DONE;

	if (qp->stage == QP_RUNNING && (delay_ms = settle(qp)) == DONE)
		qp->stage = QP_STOPPING;
	if (qp->stage == QP_STOPPING && (delay_ms = stop(qp)) == DONE)
		qp->stage = QP_FLUSHING;
	if (qp->stage == QP_FLUSHING && (delay_ms = await_flush(qp, FLUSH_MS)) == DONE) {
		flush_the_rest(&qp->sq);
		flush_the_rest(&qp->rq);
		if (qp->connection && !qp->connected)
			abandon_handshake(qp);
		qp->stage = QP_RETURNING;
	}
	if (qp->stage == QP_RETURNING && is_back(&qp->sq) && is_back(&qp->rq)) {
		ibal__qp_raise(qp, QP_DISCONNECTED);
		qp->stage = QP_OVER;
	}
	ibal_task_set_timer(&qp->task, delay_ms);
}

/* Polls for silent sends, ever more slowly, for as long as someone waits for them. */
static void reap_for_waiters(struct qp *qp, unsigned reasons)
{
	if (ask(&qp->sq, ibal__wq_needs_reaping))
		ibal__cq_reap_all(qp->sq.cq);
	if (!(reasons & IBAL_TASK_TIMER))
		qp->reap_delay_ms = 1;
	else if (qp->reap_delay_ms < MOST_DELAY_MS)
		qp->reap_delay_ms *= 2;
	if (ask(&qp->sq, ibal__wq_needs_reaping))
		ibal_task_set_timer(&qp->task, qp->reap_delay_ms);
}

void ibal__qp_run(void *arg, unsigned reasons)
{
	struct qp *qp = arg;
	unsigned failures;

	pthread_mutex_lock(&qp->control);
	if (qp->ended)
		drain(qp);
	else
		reap_for_waiters(qp, reasons);
	failures = qp->stage == QP_STOPPING ? qp->stop_failures : 0;
	pthread_mutex_unlock(&qp->control);
	if (failures > 1 && !(failures & (failures - 1)))
		ibal_log(qp, IBAL_LOG_ERROR,
			 "its requests cannot come back yet: %s has refused %u times to stop it",
			 dev_name(qp->dev), failures);
}

static void end_by_user(struct qp *qp)
{
	ibal__qp_end(qp, &(struct qp_end){ .witness = QP_END_USER });
}

void ibal__qp_disconnect(struct qp *qp)
{
	/* A failure that is waiting in a CQ came first. */
	if (!qp->ended)
		reap(qp);
	end_by_user(qp);
	pthread_mutex_lock(&qp->control);
	drain(qp);
	pthread_mutex_unlock(&qp->control);
}

void ibal__qp_hang_up(struct qp *qp)
{
	end_by_user(qp);
	pthread_mutex_lock(&qp->control);
	ibal__qp_settle_cause(qp, false);
	hang_up(qp);
	pthread_mutex_unlock(&qp->control);
}

/* From here on the entries are the teardown's. */
static void take_over(struct wq *wq)
{
	lock_acquire(&wq->cq->lock);
	wq->held = true;
	ibal__wq_settle(wq);
	lock_release(&wq->cq->lock);
}

static void reclaim(struct qp *qp, struct wq *wq)
{
	lock_acquire(&wq->cq->lock);
	while (load_relaxed(&wq->head) != wq->done) {
		const uint64_t head = load_relaxed(&wq->head);
		struct ibv_wc wc[BATCH];
		uint64_t addrs[BATCH];
		int count = ibal__wq_take(wq, wq->done - head < BATCH ? wq->done : head + BATCH, wc,
					  addrs);

		wq->lent = true;
		lock_release(&wq->cq->lock);
		if (qp->tracing)
			ibal__trace_completions(qp, wc, addrs, count);
		if (qp->on_reclaim)
			qp->on_reclaim(wc, count, qp->context);
		lock_acquire(&wq->cq->lock);
		wq->lent = false;
		ibal__wq_settle(wq);
	}
	lock_release(&wq->cq->lock);
}

/* Some devices erase a QP's entries as they destroy it, so get what can be had before that. */
static int destroy_native(struct qp *qp)
{
	int err;

	ibal__qp_hang_up(qp);
	/* A QP that never left INIT has received nothing, so there is no completion to wait for. */
	if (!qp->claimed)
		qp->stage = QP_OVER;
	if (qp->stage < QP_FLUSHING) {
		/* If it cannot be stopped, destroying it will do as well. */
		if (device_has_requests(qp) || qp->rq.srq)
			stop(qp);
		qp->stage = QP_FLUSHING;
	}
	if (qp->stage == QP_FLUSHING) {
		int delay_ms = await_flush(qp, TEARDOWN_FLUSH_MS);

		if (delay_ms != DONE)
			return ibal_obj_wait(qp, delay_ms, "the device to flush its requests");
		qp->stage = QP_OVER;
	}
	err = dev_provider(qp->dev)->destroy_qp(qp->native);
	return ibal__dev_destroyed(qp->dev, err, "destroy the QP");
}

static void dissolve(struct qp *qp, struct wq *wq)
{
	flush_the_rest(wq);
	if (!wq->srq)
		reclaim(qp, wq);
	ibal__cq_detach(wq);
	if (wq->srq)
		ibal__srq_leave(wq, qp->claimed);
	ibal__hold_leave(wq);
}

int ibal__qp_teardown(void *state)
{
	struct qp *qp = state;

	take_over(&qp->sq);
	take_over(&qp->rq);
	if (qp->native) {
		int err = destroy_native(qp);

		if (err)
			return err;
		reap(qp);
	}
	ibal__target_remove(qp->dev, &qp->target);
	dissolve(qp, &qp->sq);
	dissolve(qp, &qp->rq);
	ibal__qp_forget_events(qp);
	return 0;
}
