/* A QP's events, which run as handlers of its receive CQ. */
#include "al/core/class_ext.h"
#include "al/verbs/qp.h"

void ibal__qp_raise(struct qp *qp, enum qp_event event)
{
	struct cq *cq = qp->rq.cq;

	lock_acquire(&cq->event_lock);
	qp->events |= event;
	if (!list_linked(&qp->eventful))
		list_append(&cq->eventful, &qp->eventful);
	store_relaxed(&cq->has_events, true);
	lock_release(&cq->event_lock);
	if (cq->mode != IBAL_CQ_MANUAL)
		ibal_task_defer(&cq->task);
}

/* Under the event lock. */
static unsigned take_events(struct qp *qp)
{
	struct cq *cq = qp->rq.cq;
	unsigned events = qp->events;

	qp->events = 0;
	list_remove(&qp->eventful);
	store_relaxed(&cq->has_events, !list_empty(&cq->eventful));
	return events;
}

void ibal__qp_forget_events(struct qp *qp)
{
	lock_acquire(&qp->rq.cq->event_lock);
	take_events(qp);
	lock_release(&qp->rq.cq->event_lock);
}

static void hold_queue(struct wq *wq, bool held)
{
	lock_acquire(&wq->cq->lock);
	wq->held = held;
	ibal__wq_settle(wq);
	if (list_linked(&wq->ready)) {
		wq->cq->urgent = true;
		ibal__cq_kick(wq->cq);
	}
	lock_release(&wq->cq->lock);
}

void ibal__qp_hold_completions(struct qp *qp, bool held)
{
	hold_queue(&qp->sq, held);
	hold_queue(&qp->rq, held);
}

static void tell_connected(struct qp *qp)
{
	const struct ibal_event event = {
		.type = IBAL_EVENT_CONNECTED,
		.port = qp->port,
		.private_data = qp->data.length ? qp->data.bytes : NULL,
		.private_data_len = qp->data.length,
	};

	ibal_log(qp, IBAL_LOG_INFO, "connected");
	ibal__event_deliver(qp, qp->on_event, &event);
	ibal__qp_hold_completions(qp, false);
}

static void tell_disconnected(struct qp *qp)
{
	const size_t length = qp->connected ? 0 : qp->data.length;
	const struct ibal_event event = {
		.type = IBAL_EVENT_DISCONNECTED,
		.status = qp->end.status,
		.wc_status = qp->end.status == -EIO ? qp->end.wc_status : IBV_WC_SUCCESS,
		.port = qp->port,
		.reject_reason = qp->end.reject_reason,
		.private_data = length ? qp->data.bytes : NULL,
		.private_data_len = length,
	};

	qp->end_told = true;
	if (event.wc_status)
		ibal_log(qp, IBAL_LOG_INFO, "ended: %s", ibv_wc_status_str(event.wc_status));
	else
		ibal_log(qp, IBAL_LOG_INFO, "ended: %s",
			 event.status ? ibal__strerror(event.status) : "in good order");
	ibal__event_deliver(qp, qp->on_event, &event);
}

static void tell(struct qp *qp, unsigned events)
{
	static const struct ibal_event writable = { .type = IBAL_EVENT_WRITABLE };

	if (events & QP_CONNECTED)
		tell_connected(qp);
	if (events & QP_VERBS)
		ibal__inbox_deliver(&qp->inbox, qp, qp->on_event);
	if ((events & QP_WRITABLE) && !qp->end_told)
		ibal__event_deliver(qp, qp->on_event, &writable);
	if (events & QP_DISCONNECTED)
		tell_disconnected(qp);
}

static struct qp *first_eventful(const struct cq *cq)
{
	return list_empty(&cq->eventful) ? NULL
					 : container_of(cq->eventful.next, struct qp, eventful);
}

bool ibal__qp_deliver_next(struct cq *cq)
{
	ibal_obj_t handle;
	unsigned events = 0;
	struct qp *qp;
	bool admitted;

	lock_acquire(&cq->event_lock);
	qp = first_eventful(cq);
	handle = qp ? qp->rq.handle : 0;
	lock_release(&cq->event_lock);
	if (!handle)
		return false;
	admitted = gate_admit(handle);
	/* There was no memory for the pin. */
	if (!admitted && gate_is_open(handle))
		return false;
	lock_acquire(&cq->event_lock);
	/* If it was not admitted, its teardown may have taken it off the list, and freed it. */
	qp = first_eventful(cq);
	if (qp && qp->rq.handle == handle)
		events = take_events(qp);
	lock_release(&cq->event_lock);
	if (admitted) {
		if (events)
			tell(qp, events);
		gate_unpin(handle);
	}
	return true;
}
