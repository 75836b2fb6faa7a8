/*
 * A QP's states, from INIT to the destroy of the native QP. move() makes every transition.
 *
 * A QP can be ended from anywhere, under any lock, so ending it only records the cause. advance()
 * does the rest, both for the QP's task and for its teardown. No device can be relied on to say
 * when a queue has drained, so the device gets a bounded time. Nothing here sleeps.
 */
#include <arpa/inet.h>
#include <string.h>

#include "al/verbs/post.h"
#include "al/verbs/qp.h"
#include "complib/clock.h"

/* After a flushed completion, how long to wait for the connection manager to report the cause. */
#define CAUSE_WAIT_MS 500
/* A teardown can wait less, since destroying the native QP is what makes its buffers safe. */
#define FLUSH_MS 500
#define TEARDOWN_FLUSH_MS 100
#define MOST_DELAY_MS 64
/*
 * A longer gap between two checks counts as only this: if the whole machine was paused, so was the
 * device.
 */
#define LONGEST_GAP_NS (2 * NS_PER_MS * MOST_DELAY_MS)
#define NO_TIMER (-1)
#define ENDLESS_RETRIES 7

#define TO(state) (1U << (state))

static const unsigned transitions[] = {
	[QP_INIT] = TO(QP_RTR) | TO(QP_CONNECTING) | TO(QP_ENDING),
	[QP_RTR] = TO(QP_INIT) | TO(QP_RTS) | TO(QP_ENDING),
	[QP_CONNECTING] = TO(QP_INIT) | TO(QP_RTS) | TO(QP_ENDING),
	[QP_RTS] = TO(QP_ENDING),
	[QP_ENDING] = TO(QP_STOPPING),
	[QP_STOPPING] = TO(QP_FLUSHING),
	[QP_FLUSHING] = TO(QP_RETURNING) | TO(QP_DESTROYING),
	[QP_RETURNING] = TO(QP_ENDED) | TO(QP_DESTROYING),
	[QP_ENDED] = TO(QP_DESTROYING),
	[QP_DESTROYING] = TO(QP_DESTROYED),
	[QP_DESTROYED] = 0,
};

/* Under the state lock. Returns false, and does nothing, if there is no such transition. */
static bool move(struct qp *qp, enum qp_state to)
{
	const enum qp_state from = load_relaxed(&qp->state);

	if (!(transitions[from] & TO(to)))
		return false;
	store_release(&qp->state, to);
	if (to == QP_RTS)
		ibal__poster_set_gate(&qp->sq->poster, POSTS_OPEN);
	if (to == QP_ENDING) {
		qp->ended_in = from;
		ibal__poster_set_gate(&qp->sq->poster, POSTS_ENDED);
		ibal__poster_set_gate(&qp->rq->poster, POSTS_ENDED);
	}
	return true;
}

static bool lock_and_move(struct qp *qp, enum qp_state to)
{
	bool moved;

	lock_acquire(&qp->state_lock);
	moved = move(qp, to);
	lock_release(&qp->state_lock);
	return moved;
}

static enum qp_state state_of(const struct qp *qp)
{
	return load_acquire(&qp->state);
}

static bool is_iwarp(const struct qp *qp)
{
	return qp->dev->adapter.info.transport == IBV_TRANSPORT_IWARP;
}

static void keep_data(struct qp *qp, const void *data, size_t length)
{
	qp->data.length = data ? min_size(length, sizeof(qp->data.bytes)) : 0;
	if (qp->data.length)
		memcpy(qp->data.bytes, data, qp->data.length);
}

/* ---- Ending. These only record the cause, so they are safe under any lock. ---- */

/*
 * One failure is often reported by several sources, in any order. A flush is only ever an effect,
 * and a report of a broken connection says less than the completion of the request that broke it.
 * siw even reports a connection that it broke itself as closed gracefully.
 */
static bool is_better_cause(const struct qp_end *later, const struct qp_end *first)
{
	if (first->source == QP_END_FLUSH)
		return later->source == QP_END_REPORT || later->source == QP_END_FAILURE;
	return first->source == QP_END_REPORT && later->source == QP_END_FAILURE &&
	       (!first->status || first->status == -EIO || first->status == -ECONNRESET);
}

void ibal__qp_end(struct qp *qp, const struct qp_end *end)
{
	bool counts;

	lock_acquire(&qp->state_lock);
	counts = move(qp, QP_ENDING) ||
		 (load_relaxed(&qp->state) == QP_ENDING && is_better_cause(end, &qp->end));
	if (counts) {
		qp->end = *end;
		if (end->source == QP_END_FLUSH && qp->unchecked_error &&
		    qp->unchecked_error != IBV_WC_WR_FLUSH_ERR) {
			qp->end.source = QP_END_FAILURE;
			qp->end.wc_status = qp->unchecked_error;
		}
		/* A connection manager may know that a request failed, but not with what status. */
		if (end->status == -EIO && !end->wc_status)
			qp->end.wc_status = IBV_WC_GENERAL_ERR;
		if (!qp->was_connected)
			keep_data(qp, end->data, end->length);
	}
	/* A user who asks for the end does not wait for a better cause. */
	if (end->source == QP_END_USER)
		qp->cause_due = clock_now();
	lock_release(&qp->state_lock);
	if (counts)
		ibal_task_defer(&qp->task);
}

static void fail(struct qp *qp, enum ibv_wc_status status)
{
	const struct qp_end end = {
		.source = status == IBV_WC_WR_FLUSH_ERR ? QP_END_FLUSH : QP_END_FAILURE,
		.status = -EIO,
		.wc_status = status,
	};

	ibal__qp_end(qp, &end);
}

/*
 * Whether a UC or UD QP survives a failed request depends on the device, and only a query can tell.
 * Until then sends take the slow path, so that the next post can recover the QP first. Returns
 * false if the failure ends the QP in any case. That includes IBV_WC_GENERAL_ERR, which the library
 * also uses for requests that it has lost track of.
 */
static bool note_error(struct qp *qp, const struct queue *queue, enum ibv_wc_status status)
{
	bool noted;

	if (qp->type == IBV_QPT_RC || status == IBV_WC_GENERAL_ERR)
		return false;
	lock_acquire(&qp->state_lock);
	noted = load_relaxed(&qp->state) < QP_ENDING;
	if (noted && (!qp->unchecked_error || qp->unchecked_error == IBV_WC_WR_FLUSH_ERR))
		qp->unchecked_error = status;
	if (noted && queue == qp->sq)
		ibal__poster_set_suspect(&qp->sq->poster, true);
	lock_release(&qp->state_lock);
	if (noted)
		ibal_task_defer(&qp->task);
	return noted;
}

static void end_by_destroy(struct qp *qp)
{
	ibal__qp_end(qp, &(struct qp_end){ .source = QP_END_USER, .by_destroy = true });
}

/* Data proves that the peer is ready, even if the last message of its handshake was lost. */
static void hear_peer(struct qp *qp)
{
	if (state_of(qp) == QP_CONNECTING && !atomic_exchange(&qp->heard_peer, true))
		ibal_task_defer(&qp->task);
}

void ibal__qp_async_event(void *state, enum ibv_event_type type)
{
	struct qp_end end = { .source = QP_END_REPORT, .status = -EIO };
	struct qp *qp = state;

	switch (type) {
	case IBV_EVENT_DEVICE_FATAL:
		ibal__qp_end(qp, &(struct qp_end){ .source = QP_END_FAILURE, .status = -ENODEV });
		return;
	case IBV_EVENT_QP_LAST_WQE_REACHED:
		/*
		 * With an SRQ there may be nothing to flush, so this can be the only sign of an
		 * error.
		 */
		qp->last_wqe = true;
		fail(qp, IBV_WC_WR_FLUSH_ERR);
		ibal_task_defer(&qp->task);
		ibal_obj_resume(qp);
		return;
	case IBV_EVENT_COMM_EST:
		hear_peer(qp);
		break;
	case IBV_EVENT_QP_FATAL:
		end.wc_status = IBV_WC_FATAL_ERR;
		break;
	case IBV_EVENT_QP_REQ_ERR:
		end.wc_status = IBV_WC_REM_INV_REQ_ERR;
		break;
	case IBV_EVENT_QP_ACCESS_ERR:
		end.wc_status = IBV_WC_LOC_ACCESS_ERR;
		break;
	default:
		break;
	}
	ibal__inbox_add(&qp->inbox, type, 0);
	ibal__qp_raise(qp, QP_EVENT_VERBS);
	if (end.wc_status)
		ibal__qp_end(qp, &end);
}

/* ---- From the end to the last request. Under the control mutex. ---- */

static void reap(const struct qp *qp)
{
	ibal__cq_reap(cold(qp->sq)->cq);
	if (cold(qp->rq)->cq != cold(qp->sq)->cq)
		ibal__cq_reap(cold(qp->rq)->cq);
}

static bool device_has_requests(struct qp *qp)
{
	/* Only the last-WQE event proves that the QP is not filling one of the SRQ's buffers. */
	if (qp->srq && qp->ended_in != QP_INIT && !qp->last_wqe &&
	    !(qp->dev->adapter.traits & ADAPTER_NO_LAST_WQE))
		return true;
	return ibal__cq_is_pending(qp->sq) || ibal__cq_is_pending(qp->rq);
}

/*
 * Each step below either advances the QP's state, or returns the milliseconds after which to call
 * it again. NO_TIMER means that it has advanced, or that something else will trigger the next call.
 * "closed" says that the QP has been destroyed and is not pinned, so that nobody can post to it.
 */

/*
 * A flushed completion does not say why the QP ended, so wait for the connection manager's report.
 */
static int fix_cause(struct qp *qp)
{
	int wait_ms = 0;

	lock_acquire(&qp->state_lock);
	if (qp->end.source == QP_END_FLUSH) {
		/*
		 * Count from now, since the connection's events are read only while the dispatcher
		 * runs.
		 */
		if (!qp->cause_due)
			qp->cause_due = clock_after(CAUSE_WAIT_MS);
		if (qp->connection)
			wait_ms = clock_ms_until(qp->cause_due);
		/* An iWARP device flushes a QP by itself when its connection goes. */
		if (is_iwarp(qp))
			qp->end.status = -ECONNRESET;
	}
	if (!wait_ms)
		move(qp, QP_STOPPING);
	lock_release(&qp->state_lock);
	return wait_ms;
}

static int hang_up(struct qp *qp, bool closed)
{
	int wait_ms;

	/* An unread completion may give the best cause. */
	if (!closed)
		reap(qp);
	wait_ms = fix_cause(qp);
	if (wait_ms)
		return wait_ms;
	/* A request that is posted in the error state may never complete. */
	if (!closed || poster_can_probe(&qp->sq->poster)) {
		ibal__post_finish(qp->sq);
		ibal__post_finish(qp->rq);
	}
	if (!qp->connection)
		return NO_TIMER;
	/* Set first, since the close can be over before the call has returned. */
	qp->awaits_close = true;
	if (!qp->connection->hang_up(qp->connection, qp->end.status))
		qp->awaits_close = false;
	return NO_TIMER;
}

static int stop(struct qp *qp, bool closed)
{
	static const struct ibv_qp_attr attr = { .qp_state = IBV_QPS_ERR };

	if (qp->awaits_close && !closed)
		return NO_TIMER;
	/* A QP that never left INIT has received nothing, so its teardown needs no flush. */
	if (!closed || (qp->ended_in != QP_INIT && (qp->srq || device_has_requests(qp)))) {
		const int err = dev_provider(qp->dev)->modify_qp(qp->native, &attr, IBV_QP_STATE);
		const bool gone = ibal__dev_has_gone(qp->dev, err);

		/*
		 * If checked_at stays 0, await_flush() does not wait. A removed device flushes
		 * nothing and touches nothing, and in a teardown the destroy stops the QP instead.
		 */
		if (!err)
			qp->checked_at = clock_now();
		else if (gone && !qp->dev->removed)
			return MOST_DELAY_MS;
		else if (!gone && !closed)
			return 1 << min_u32(qp->stop_failures++, 10);
	}
	lock_and_move(qp, QP_FLUSHING);
	return NO_TIMER;
}

/* How long the device has had to flush since the QP went to the error state. */
static uint64_t flushing_ms(struct qp *qp)
{
	const uint64_t now = clock_now(), gap = now - qp->checked_at;

	qp->checked_at = now;
	qp->flushing_ns += gap < LONGEST_GAP_NS ? gap : LONGEST_GAP_NS;
	return qp->flushing_ns / NS_PER_MS;
}

/* Some devices erase a QP's completions when they destroy it, so collect them first. */
static int await_flush(struct qp *qp, bool closed)
{
	const uint64_t limit_ms = closed ? TEARDOWN_FLUSH_MS : FLUSH_MS;
	const uint64_t spent_ms = qp->checked_at ? flushing_ms(qp) : limit_ms;
	/*
	 * Check before reaping: the last-WQE event covers only the completions that came before it.
	 */
	const bool waiting = device_has_requests(qp);

	reap(qp);
	if (waiting && device_has_requests(qp) && spent_ms < limit_ms)
		return (int)min_u32((uint32_t)spent_ms / 2 + 1, MOST_DELAY_MS);
	if (waiting && qp->srq)
		reap(qp);
	if (closed) {
		lock_and_move(qp, QP_DESTROYING);
		return NO_TIMER;
	}
	ibal__cq_flush_all(qp->sq);
	ibal__cq_flush_all(qp->rq);
	/*
	 * A device can receive before we learn that it is connected. The user never saw a
	 * connection, so flush those receives.
	 */
	if (qp->connection && !qp->was_connected) {
		ibal__cq_void(qp->rq);
		ibal__qp_pause(qp, false);
	}
	lock_and_move(qp, QP_RETURNING);
	return NO_TIMER;
}

/* With IBAL_CQ_POLL it is enough that the results are ready to poll. */
static bool awaits_handlers(struct queue *queue)
{
	return cold(queue)->cq->mode != IBAL_CQ_POLL && ibal__cq_await_all(queue);
}

static int step(struct qp *qp, bool closed)
{
	switch (state_of(qp)) {
	case QP_ENDING:
		return hang_up(qp, closed);
	case QP_STOPPING:
		return stop(qp, closed);
	case QP_FLUSHING:
		return await_flush(qp, closed);
	case QP_RETURNING:
	case QP_ENDED:
		if (closed)
			lock_and_move(qp, QP_DESTROYING);
		else if (!awaits_handlers(qp->sq) && !awaits_handlers(qp->rq) &&
			 lock_and_move(qp, QP_ENDED))
			ibal__qp_raise(qp, QP_EVENT_DISCONNECTED);
		return NO_TIMER;
	default:
		return NO_TIMER;
	}
}

/* Advances a QP that has ended as far towards the goal as is possible now. */
static int advance(struct qp *qp, enum qp_state goal, bool closed)
{
	int delay_ms = NO_TIMER;

	for (enum qp_state last = QP_INIT; state_of(qp) != last && state_of(qp) < goal;) {
		last = state_of(qp);
		delay_ms = step(qp, closed);
	}
	return delay_ms;
}

/*
 * While something waits for unsignaled sends, posts a probe and polls the CQ, at growing intervals.
 */
static void push_silent_sends(struct qp *qp, unsigned reasons)
{
	ibal__post_probe(qp->sq);
	if (ibal__cq_needs_reaping(qp->sq))
		ibal__cq_reap(cold(qp->sq)->cq);
	if (!(reasons & IBAL_TASK_TIMER))
		qp->reap_delay_ms = 1;
	else if (qp->reap_delay_ms < MOST_DELAY_MS)
		qp->reap_delay_ms *= 2;
	if (ibal__cq_needs_reaping(qp->sq))
		ibal_task_set_timer(&qp->task, qp->reap_delay_ms);
}

/*
 * Under the control mutex. A failure that arrives meanwhile is recorded anew, and checked next
 * time.
 */
static void recover(struct qp *qp)
{
	static const struct ibv_qp_attr ready = { .qp_state = IBV_QPS_RTS };
	const struct provider *provider = dev_provider(qp->dev);
	struct ibv_qp_attr attr;
	enum ibv_wc_status unchecked_error;
	int err;

	lock_acquire(&qp->state_lock);
	unchecked_error = qp->unchecked_error;
	qp->unchecked_error = IBV_WC_SUCCESS;
	lock_release(&qp->state_lock);
	if (!unchecked_error || state_of(qp) >= QP_ENDING)
		return;
	err = provider->query_qp(qp->native, &attr);
	if (!err && attr.qp_state == IBV_QPS_SQE)
		err = provider->modify_qp(qp->native, &ready, IBV_QP_STATE);
	if (!ibal__dev_has_gone(qp->dev, err) && (err || attr.qp_state == IBV_QPS_ERR))
		fail(qp, unchecked_error);
	lock_acquire(&qp->state_lock);
	if (!qp->unchecked_error)
		ibal__poster_set_suspect(&qp->sq->poster, false);
	lock_release(&qp->state_lock);
}

void ibal__qp_recover(struct qp *qp)
{
	pthread_mutex_lock(&qp->control);
	recover(qp);
	pthread_mutex_unlock(&qp->control);
}

static void run(void *arg, unsigned reasons)
{
	struct qp *qp = arg;
	unsigned failures;

	pthread_mutex_lock(&qp->control);
	if (qp->type != IBV_QPT_RC)
		recover(qp);
	if (state_of(qp) >= QP_ENDING)
		ibal_task_set_timer(&qp->task, advance(qp, QP_ENDED, false));
	else if (state_of(qp) == QP_CONNECTING && qp->heard_peer)
		qp->connection->heard_peer(qp->connection);
	else
		push_silent_sends(qp, reasons);
	failures = state_of(qp) == QP_STOPPING ? qp->stop_failures : 0;
	pthread_mutex_unlock(&qp->control);
	if (failures > 1 && !(failures & (failures - 1)))
		ibal_log(
			qp, IBAL_LOG_ERROR,
			"its requests cannot be returned yet: %s has refused %u times to move it to the error state",
			dev_name(qp->dev), failures);
}

void ibal__qp_disconnect(struct qp *qp)
{
	/* Reap first: a failure that is already in a CQ happened before this disconnect. */
	if (state_of(qp) < QP_ENDING)
		reap(qp);
	if (qp->type != IBV_QPT_RC)
		ibal__qp_recover(qp);
	ibal__qp_end(qp, &(struct qp_end){ .source = QP_END_USER });
	pthread_mutex_lock(&qp->control);
	ibal_task_set_timer(&qp->task, advance(qp, QP_ENDED, false));
	pthread_mutex_unlock(&qp->control);
}

void ibal__qp_closing(struct qp *qp)
{
	end_by_destroy(qp);
	pthread_mutex_lock(&qp->control);
	advance(qp, QP_STOPPING, true);
	pthread_mutex_unlock(&qp->control);
}

int ibal__qp_await_sends(struct qp *qp, uint64_t seq, struct waiter *waiter, void *state)
{
	int delay_ms = 1;
	bool stopped;

	if (ibal__cq_await(qp->sq, waiter, seq))
		return ibal_obj_wait(state, NO_TIMER, "a request that names it");
	if (load_acquire(&qp->sq->ring.retired) >= seq)
		return 0;
	/* The QP is closing, so take the first steps of its teardown now. */
	end_by_destroy(qp);
	pthread_mutex_lock(&qp->control);
	if (!qp->awaits_close)
		delay_ms = advance(qp, QP_FLUSHING, true);
	stopped = state_of(qp) >= QP_FLUSHING;
	pthread_mutex_unlock(&qp->control);
	return stopped ? 0 : ibal_obj_wait(state, delay_ms, "its QP to stop");
}

static int call_destroy(const struct qp *qp)
{
	struct cq *const sends = cold(qp->sq)->cq, *const recvs = cold(qp->rq)->cq;
	struct cq *first = sends < recvs ? sends : recvs;
	struct cq *second = first == sends ? recvs : sends;
	int err;

	ibal__cq_suspend(first);
	if (second != first)
		ibal__cq_suspend(second);
	err = dev_provider(qp->dev)->destroy_qp(qp->native);
	if (second != first)
		ibal__cq_resume(second);
	ibal__cq_resume(first);
	return err;
}

static int destroy_native(struct qp *qp)
{
	int err = qp->abandoned ? 0 : call_destroy(qp);

	if (err && !ibal__dev_destroyed(qp->dev, err, "destroy the QP"))
		qp->abandoned = true;
	if (qp->abandoned)
		err = ibal__dev_await_removal(qp->dev, qp);
	if (!err) {
		reap(qp);
		lock_and_move(qp, QP_DESTROYED);
	}
	return err;
}

int ibal__qp_destroy_native(struct qp *qp)
{
	int delay_ms, err = 0;
	bool was_stopped;

	if (!qp->native)
		return 0;
	end_by_destroy(qp);
	pthread_mutex_lock(&qp->control);
	was_stopped = qp->checked_at != 0;
	delay_ms = advance(qp, QP_DESTROYING, true);
	if (state_of(qp) == QP_DESTROYING && qp->checked_at && !was_stopped) {
		/*
		 * The modify may have been slow, so let the dispatcher deliver completions before
		 * the destroy.
		 */
		ibal_obj_resume(qp);
		err = ibal_obj_wait(qp, NO_TIMER, "its turn in the dispatcher");
	} else if (state_of(qp) == QP_DESTROYING) {
		err = destroy_native(qp);
	} else if (state_of(qp) == QP_STOPPING) {
		err = ibal_obj_wait(qp, delay_ms, DEV_REMOVAL_WAIT);
	} else if (state_of(qp) != QP_DESTROYED) {
		err = ibal_obj_wait(qp, delay_ms, "the device to flush its requests");
	}
	pthread_mutex_unlock(&qp->control);
	return err;
}

/* ---- What the queues tell the QP ---- */

static void on_failure(struct queue *queue, enum ibv_wc_status status)
{
	if (!note_error(qp_of(queue), queue, status))
		fail(qp_of(queue), status);
}

static void run_soon(struct queue *queue)
{
	ibal_task_defer(&qp_of(queue)->task);
}

static void on_ready_while_paused(struct queue *queue)
{
	hear_peer(qp_of(queue));
}

static void on_room(struct waiter *waiter)
{
	ibal__qp_raise(qp_of(container_of(waiter, struct queue_cold, room)->queue),
		       QP_EVENT_WRITABLE);
}

static void on_returned(struct waiter *waiter)
{
	run_soon(container_of(waiter, struct queue_cold, returned)->queue);
}

void ibal__qp_init_state(struct qp *qp)
{
	static const struct queue_ops ops = {
		.failed = on_failure,
		.stalled = run_soon,
		.ready_while_paused = on_ready_while_paused,
		.deliver_event = ibal__qp_deliver_event,
	};

	cold(qp->sq)->ops = cold(qp->rq)->ops = &ops;
	cold(qp->sq)->room.wake = cold(qp->rq)->room.wake = on_room;
	cold(qp->sq)->returned.wake = cold(qp->rq)->returned.wake = on_returned;
	pthread_mutex_init(&qp->control, NULL);
	ibal_task_init(&qp->task, qp, TASK_SLOW, run, qp);
}

/* ---- From INIT to RTS ---- */

/* Under the control mutex, or before the QP has a handle. */
static int modify_native(struct qp *qp, const struct ibv_qp_attr *attr, int mask)
{
	struct ibv_qp_attr bounded = *attr;
	int err;

	if ((qp->dev->adapter.traits & ADAPTER_ENDLESS_RETRIES) && (mask & IBV_QP_RETRY_CNT) &&
	    attr->retry_cnt == ENDLESS_RETRIES)
		bounded.retry_cnt--;
	err = dev_provider(qp->dev)->modify_qp(qp->native, &bounded, mask);
	if (!err && (mask & IBV_QP_MAX_QP_RD_ATOMIC)) {
		lock_acquire(&qp->state_lock);
		ibal__poster_allow_reads(&qp->sq->poster, attr->max_rd_atomic);
		lock_release(&qp->state_lock);
	}
	if (!err && (mask & IBV_QP_ACCESS_FLAGS))
		qp->refuses_writes = !(attr->qp_access_flags & IBV_ACCESS_REMOTE_WRITE);
	if (!err && (mask & IBV_QP_QKEY))
		qp->qkey = attr->qkey;
	return err;
}

/*
 * A UD QP has no peer to wait for. Nobody has its number yet, so its state moves last, and the
 * teardown after a failure waits for no flush.
 */
static int start_datagrams(struct qp *qp)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT,
		.port_num = qp->port,
		.pkey_index = qp->path.pkey_index,
		.qkey = qp->qkey,
	};
	int err = modify_native(qp, &attr,
				IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_QKEY);

	if (err == -EPERM)
		return ibal_set_error(err, "the qkey %#x needs CAP_NET_RAW: clear its top bit",
				      attr.qkey);
	attr.qp_state = IBV_QPS_RTR;
	if (!err)
		err = modify_native(qp, &attr, IBV_QP_STATE);
	attr.qp_state = IBV_QPS_RTS;
	if (!err)
		err = modify_native(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN);
	if (!err && lock_and_move(qp, QP_RTR))
		lock_and_move(qp, QP_RTS);
	return ibal__dev_result(qp->dev, err, "move the QP to RTS");
}

int ibal__qp_init_native(struct qp *qp)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT,
		.port_num = qp->port,
		.pkey_index = qp->path.pkey_index,
		.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
	};
	int mask = IBV_QP_STATE | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;

	if (qp->type == IBV_QPT_UD)
		return start_datagrams(qp);
	if (qp->type == IBV_QPT_UC)
		attr.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
	else if (qp->dev->adapter.info.features & IBAL_DEV_ATOMICS)
		attr.qp_access_flags |= IBV_ACCESS_REMOTE_ATOMIC;
	if (!is_iwarp(qp))
		mask |= IBV_QP_PKEY_INDEX;
	return ibal__dev_result(qp->dev, modify_native(qp, &attr, mask), "move the QP to INIT");
}

/* Under the state lock. A post may end with unsignaled sends only if a probe can follow them. */
static bool enable_sends(struct qp *qp, bool peer_takes_writes)
{
	if (transitions[load_relaxed(&qp->state)] & TO(QP_RTS) && peer_takes_writes &&
	    cold(qp->sq)->probe_slots)
		qp->sq->poster.signal_last = qp->sq->poster.signal_every;
	return move(qp, QP_RTS);
}

static void lock_and_enable_sends(struct qp *qp, bool peer_takes_writes)
{
	lock_acquire(&qp->state_lock);
	enable_sends(qp, peer_takes_writes);
	lock_release(&qp->state_lock);
}

static int check_not_ended(const struct qp *qp)
{
	const int err = ibal__dev_check(qp->dev);

	if (err || state_of(qp) < QP_ENDING)
		return err;
	return ibal_set_error(-ENOTCONN, "%s has ended, and a QP never reconnects: make another",
			      ibal_obj_name(qp));
}

int ibal__qp_check_type(const struct qp *qp, enum ibv_qp_type type, const char *action)
{
	if (qp->type == type)
		return 0;
	return ibal_set_error(-EOPNOTSUPP, "%s is %s, and only %s QPs can %s", ibal_obj_name(qp),
			      qp_type_name(qp->type), qp_type_name(type), action);
}

int ibal__qp_check_fresh(const struct qp *qp)
{
	const enum qp_state state = state_of(qp);
	const int err = check_not_ended(qp);

	if (err || state == QP_INIT)
		return err;
	return ibal_set_error(-EISCONN, "%s has been linked or connected already: make another",
			      ibal_obj_name(qp));
}

/*
 * Change our state before the native QP's, so that if the QP ends meanwhile, ended_in shows that it
 * could receive.
 */
static int leave_init(struct qp *qp, enum qp_state to)
{
	const int err = ibal__dev_check(qp->dev);

	return err || lock_and_move(qp, to) ? err : ibal__qp_check_fresh(qp);
}

/* Under the control mutex, once the native QP has taken these attributes for RTR. */
static void name_peer(struct qp *qp, const struct ibv_qp_attr *rtr)
{
	char gid[INET6_ADDRSTRLEN];

	if (rtr->ah_attr.is_global)
		snprintf(qp->peer.text, sizeof(qp->peer.text), "QP %u at GID %s", rtr->dest_qp_num,
			 inet_ntop(AF_INET6, &rtr->ah_attr.grh.dgid, gid, sizeof(gid)));
	else
		snprintf(qp->peer.text, sizeof(qp->peer.text), "QP %u at LID %u", rtr->dest_qp_num,
			 rtr->ah_attr.dlid);
}

static void log_link(const struct qp *qp)
{
	ibal_log(qp, IBAL_LOG_INFO, "linked to %s", qp->peer.text);
}

static int link_native(struct qp *qp, const struct qp_link *link)
{
	int err = leave_init(qp, QP_RTR);

	if (err)
		return err;
	err = modify_native(qp, &link->rtr, link->rtr_mask);
	if (err) {
		lock_and_move(qp, QP_INIT);
		return ibal__dev_result(qp->dev, err, "find a path to the peer");
	}
	name_peer(qp, &link->rtr);
	err = modify_native(qp, &link->rts, link->rts_mask);
	/* The native QP cannot go back from RTR. */
	if (err)
		fail(qp, IBV_WC_GENERAL_ERR);
	else
		lock_and_enable_sends(qp, link->peer_takes_writes);
	return ibal__dev_result(qp->dev, err, "move the QP to RTS");
}

int ibal__qp_link(struct qp *qp, const struct qp_link *link)
{
	int err;

	pthread_mutex_lock(&qp->control);
	err = link_native(qp, link);
	pthread_mutex_unlock(&qp->control);
	if (!err)
		log_link(qp);
	return err;
}

static int modify_for_user(struct qp *qp, const struct ibv_qp_attr *attr, int mask, bool *linked)
{
	/* On iWARP, rdma_init_qp_attr() gives RTS with an empty mask. */
	const bool moves =
		(mask & IBV_QP_STATE) || (!mask && is_iwarp(qp) && attr->qp_state == IBV_QPS_RTS);
	const bool to_rts = moves && attr->qp_state == IBV_QPS_RTS;
	bool left_init;
	int err = check_not_ended(qp);

	if (err)
		return err;
	if (moves && qp->connection && state_of(qp) != QP_RTS)
		return ibal__qp_check_fresh(qp);
	left_init = moves && attr->qp_state != IBV_QPS_INIT && lock_and_move(qp, QP_RTR);
	/* On iWARP, the kernel moves the QP to RTS as it connects, and nobody else may. */
	if (!to_rts || !is_iwarp(qp))
		err = modify_native(qp, attr, mask);
	if (err && left_init)
		lock_and_move(qp, QP_INIT);
	if (err == -EINVAL)
		return ibal_set_error(
			err,
			"%s refuses to modify %s with the mask %#x: see ibv_modify_qp(3) for what each step needs",
			dev_name(qp->dev), ibal_obj_name(qp), (unsigned)mask);
	*linked = !err && left_init && (mask & IBV_QP_AV) && (mask & IBV_QP_DEST_QPN);
	if (*linked)
		name_peer(qp, attr);
	/* A peer that the user has set up by hand may not accept writes, so allow no probes. */
	if (!err && to_rts)
		lock_and_enable_sends(qp, false);
	return ibal__dev_result(qp->dev, err, "modify the QP");
}

int ibal__qp_modify(struct qp *qp, const struct ibv_qp_attr *attr, int mask)
{
	bool linked = false;
	int err;

	if (mask & IBV_QP_CAP)
		return ibal_set_error(-EINVAL, "cannot change the sizes of %s: make another QP",
				      ibal_obj_name(qp));
	if ((mask & IBV_QP_STATE) && attr->qp_state == IBV_QPS_RESET)
		return ibal_set_error(-EINVAL,
				      "cannot reset %s, which would lose requests: make another QP",
				      ibal_obj_name(qp));
	if ((mask & IBV_QP_STATE) && attr->qp_state == IBV_QPS_ERR) {
		ibal__qp_disconnect(qp);
		return 0;
	}
	pthread_mutex_lock(&qp->control);
	err = modify_for_user(qp, attr, mask, &linked);
	pthread_mutex_unlock(&qp->control);
	if (linked)
		log_link(qp);
	return err;
}

int ibal__qp_query(struct qp *qp, struct ibv_qp_attr *attr)
{
	int err;

	/* libibverbs writes the state into the native QP, in a query as in a modify. */
	pthread_mutex_lock(&qp->control);
	err = dev_provider(qp->dev)->query_qp(qp->native, attr);
	pthread_mutex_unlock(&qp->control);
	return ibal__dev_result(qp->dev, err, "query the QP");
}

/* ---- For a connection manager ---- */

void ibal__qp_describe(const struct qp *qp, struct qp_description *description)
{
	*description = (struct qp_description){ qp->dev, qp->native, qp->port, qp->path };
}

int ibal__qp_attach(struct qp *qp, struct qp_connection *connection, const char *peer)
{
	int err = ibal__qp_check_type(qp, IBV_QPT_RC, "connect by address");

	if (err)
		return err;
	pthread_mutex_lock(&qp->control);
	err = leave_init(qp, QP_CONNECTING);
	if (err) {
		pthread_mutex_unlock(&qp->control);
		return err;
	}
	qp->connection = connection;
	snprintf(qp->peer.text, sizeof(qp->peer.text), "%s", peer);
	ibal__qp_pause(qp, true);
	return 0;
}

void ibal__qp_attached(struct qp *qp)
{
	pthread_mutex_unlock(&qp->control);
}

void ibal__qp_detach(struct qp *qp)
{
	lock_and_move(qp, QP_INIT);
	qp->connection = NULL;
	qp->peer.text[0] = '\0';
	ibal__qp_pause(qp, false);
	pthread_mutex_unlock(&qp->control);
}

struct qp_connection *ibal__qp_connection(struct qp *qp)
{
	struct qp_connection *connection;

	pthread_mutex_lock(&qp->control);
	connection = qp->connection;
	pthread_mutex_unlock(&qp->control);
	return connection;
}

int ibal__qp_modify_native(struct qp *qp, const struct ibv_qp_attr *attr, int mask)
{
	int err = -ENOTCONN;

	pthread_mutex_lock(&qp->control);
	if (state_of(qp) < QP_STOPPING)
		err = modify_native(qp, attr, mask);
	pthread_mutex_unlock(&qp->control);
	return err;
}

void ibal__qp_connection_closed(struct qp *qp)
{
	if (atomic_exchange(&qp->awaits_close, false))
		ibal_task_defer(&qp->task);
}

void ibal__qp_connected(struct qp *qp, uint8_t read_depth, const void *data, size_t length)
{
	lock_acquire(&qp->state_lock);
	if (!read_depth)
		ibal__poster_allow_reads(&qp->sq->poster, false);
	/*
	 * Every connection manager lets the peer write. A peer can connect, send and disconnect
	 * before we learn of any of it, so raise the event even if the QP is already ending.
	 */
	if (enable_sends(qp, true) || (load_relaxed(&qp->state) == QP_ENDING &&
				       !qp->was_connected && qp->end.source != QP_END_REPORT)) {
		qp->was_connected = true;
		keep_data(qp, data, length);
		ibal__qp_raise(qp, QP_EVENT_CONNECTED);
	}
	lock_release(&qp->state_lock);
}
