/* A QP's events, which run as handlers of its receive CQ. */
#include "al/verbs/qp.h"

void ibal__qp_raise(struct qp *qp, enum qp_event event)
{
	atomic_fetch_or(&qp->events, (unsigned)event);
	ibal__cq_announce(qp->rq);
}

void ibal__qp_addr_changed(struct qp *qp)
{
	ibal__qp_raise(qp, QP_EVENT_ADDR_CHANGE);
}

void ibal__qp_pause(struct qp *qp, bool paused)
{
	ibal__cq_pause(qp->sq, paused);
	ibal__cq_pause(qp->rq, paused);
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

	ibal_log(qp, IBAL_LOG_INFO, "connected to %s", qp->peer.text);
	ibal__event_deliver(qp, qp->on_event, &event);
}

static void tell_addr_change(struct qp *qp)
{
	const struct ibal_event event = { .type = IBAL_EVENT_ADDR_CHANGE, .port = qp->port };

	ibal_log(qp, IBAL_LOG_INFO, "its local address has moved to another port");
	if (qp->addr_change_events)
		ibal__event_deliver(qp, qp->on_event, &event);
}

static const char *cause_text(const struct qp_end *end)
{
	if (end->source == QP_END_USER)
		return end->by_destroy ? "destroyed by this end" : "disconnected by this end";
	if (end->status == -EIO)
		return ibv_wc_status_str(end->wc_status);
	return end->status ? ibal__strerror(end->status) : "disconnected by the peer";
}

void ibal__qp_log_end(struct qp *qp)
{
	qp->end_told = true;
	ibal_log(qp, IBAL_LOG_INFO, "ended: %s (peer: %s)", cause_text(&qp->end),
		 qp->peer.text[0] ? qp->peer.text : "unknown");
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

	ibal__qp_log_end(qp);
	ibal__event_deliver(qp, qp->on_event, &event);
}

/* Delivers one event, and schedules the next call first, so that a throw loses no other event. */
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
	case QP_EVENT_ADDR_CHANGE:
		if (!qp->end_told)
			tell_addr_change(qp);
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
