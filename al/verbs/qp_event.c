/* A QP's events, which run as handlers of its receive CQ. */
#include "al/verbs/qp.h"

void ibal__qp_raise(struct qp *qp, enum qp_event event)
{
	atomic_fetch_or(&qp->events, (unsigned)event);
	ibal__cq_announce(&qp->rq);
}

void ibal__qp_pause(struct qp *qp, bool paused)
{
	ibal__cq_pause(&qp->sq, paused);
	ibal__cq_pause(&qp->rq, paused);
}

static void release_results(struct qp *const *qp)
{
	ibal__qp_pause(*qp, false);
}

static void tell_connected(struct qp *state)
{
	struct qp *const qp ON_EXIT(release_results) = state;
	const struct ibal_event event = {
		.type = IBAL_EVENT_CONNECTED,
		.port = qp->port,
		.private_data = qp->data.length ? qp->data.bytes : NULL,
		.private_data_len = qp->data.length,
	};

	ibal_log(qp, IBAL_LOG_INFO, "connected");
	ibal__event_deliver(qp, qp->on_event, &event);
}

static void tell_disconnected(struct qp *qp)
{
	const size_t length = qp->was_connected ? 0 : qp->data.length;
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

/* One event to a turn, with the next turn asked for first, so that a throw loses no other event. */
void ibal__qp_deliver_event(struct queue *queue)
{
	static const struct ibal_event writable = { .type = IBAL_EVENT_WRITABLE };
	struct qp *qp = qp_of(queue);
	const unsigned due = qp->events, event = due & -due;

	if (atomic_fetch_and(&qp->events, ~event) & ~event)
		ibal__cq_announce(queue);
	switch (event) {
	case QP_EVENT_CONNECTED:
		tell_connected(qp);
		break;
	case QP_EVENT_VERBS:
		if (qp->inbox.count > 1)
			ibal__qp_raise(qp, QP_EVENT_VERBS);
		ibal__inbox_deliver(&qp->inbox, 1, qp, qp->on_event);
		break;
	case QP_EVENT_WRITABLE:
		if (!qp->end_told)
			ibal__event_deliver(qp, qp->on_event, &writable);
		break;
	case QP_EVENT_DISCONNECTED:
		tell_disconnected(qp);
		break;
	default:
		break;
	}
}
