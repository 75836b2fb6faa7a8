/* The one place that says that a QP can send, that it has ended, and why. */
#include <string.h>

#include "al/core/class_ext.h"
#include "al/verbs/qp.h"
#include "complib/clock.h"

/* How long a flush waits for the connection to say what caused it. */
#define CAUSE_WAIT_MS 500

static void keep_data(struct qp *qp, const void *data, size_t length)
{
	qp->data.length = data ? min_size(length, sizeof(qp->data.bytes)) : 0;
	if (qp->data.length)
		memcpy(qp->data.bytes, data, qp->data.length);
}

/*
 * One mishap often has several witnesses, who come in any order. A flush is only ever an effect,
 * and a report of a broken connection says less than the entry of the request that broke it.
 * siw even reports a connection that it broke itself as closed in good order.
 */
static bool knows_better(const struct qp_end *later, const struct qp_end *first)
{
	if (first->witness == QP_END_FLUSH)
		return later->witness == QP_END_REPORT || later->witness == QP_END_ENTRY;
	return first->witness == QP_END_REPORT && later->witness == QP_END_ENTRY &&
	       (!first->status || first->status == -EIO || first->status == -ECONNRESET);
}

void ibal__qp_end(struct qp *qp, const struct qp_end *end)
{
	bool first, counts;

	lock_acquire(&qp->end_lock);
	first = !load_relaxed(&qp->ended);
	counts = first || (!qp->settled && knows_better(end, &qp->end));
	if (counts) {
		qp->end = *end;
		/* A connection can know that a request failed, and not how. */
		if (end->status == -EIO && !end->wc_status)
			qp->end.wc_status = IBV_WC_GENERAL_ERR;
		if (!qp->connected)
			keep_data(qp, end->data, end->length);
	}
	if (first) {
		qp->ended = true;
		qp->sq.open = false;
		qp->rq.open = false;
	}
	qp->hurried |= end->witness == QP_END_USER;
	lock_release(&qp->end_lock);
	if (counts)
		ibal_task_defer(&qp->task);
}

void ibal__qp_fail(struct qp *qp, enum ibv_wc_status status)
{
	const struct qp_end end = {
		.witness = status == IBV_WC_WR_FLUSH_ERR ? QP_END_FLUSH : QP_END_ENTRY,
		.status = -EIO,
		.wc_status = status,
	};

	ibal__qp_end(qp, &end);
}

int ibal__qp_settle_cause(struct qp *qp, bool may_wait)
{
	int wait_ms = 0;

	lock_acquire(&qp->end_lock);
	if (qp->end.witness == QP_END_FLUSH && !qp->settled) {
		/* From here, since the connection is heard only while the dispatcher runs. */
		if (!qp->cause_due)
			qp->cause_due = clock_after(CAUSE_WAIT_MS);
		if (may_wait && qp->connection && !qp->hurried)
			wait_ms = clock_ms_until(qp->cause_due);
		/* An iWARP device flushes a QP by itself when its connection goes. */
		if (qp->dev->adapter.info.transport == IBV_TRANSPORT_IWARP)
			qp->end.status = -ECONNRESET;
	}
	qp->settled = !wait_ms;
	lock_release(&qp->end_lock);
	return wait_ms;
}

void ibal__qp_open_sends(struct qp *qp)
{
	lock_acquire(&qp->end_lock);
	qp->sq.open = !qp->ended;
	lock_release(&qp->end_lock);
}

/* A peer can connect, send and leave before we hear of any of it, so a mere end is no bar. */
void ibal__qp_connected(struct qp *qp, const void *data, size_t length)
{
	lock_acquire(&qp->end_lock);
	if (!qp->connected && !qp->settled && (!qp->ended || qp->end.witness != QP_END_REPORT)) {
		qp->connected = true;
		qp->sq.open = !qp->ended;
		keep_data(qp, data, length);
		ibal__qp_raise(qp, QP_CONNECTED);
	}
	lock_release(&qp->end_lock);
}

void ibal__qp_async_event(void *state, enum ibv_event_type type)
{
	struct qp_end end = { .witness = QP_END_REPORT, .status = -EIO };
	struct qp *qp = state;

	switch (type) {
	case IBV_EVENT_DEVICE_FATAL:
		ibal__qp_end(qp, &(struct qp_end){ .witness = QP_END_ENTRY, .status = -ENODEV });
		return;
	case IBV_EVENT_QP_LAST_WQE_REACHED:
		/* On an SRQ nothing need be flushed, so this may be the only sign of an error. */
		qp->last_wqe = true;
		ibal__qp_fail(qp, IBV_WC_WR_FLUSH_ERR);
		ibal_task_defer(&qp->task);
		ibal_obj_resume(qp);
		return;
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
	ibal__qp_raise(qp, QP_VERBS);
	if (end.wc_status)
		ibal__qp_end(qp, &end);
}

int ibal__qp_check_not_ended(const struct qp *qp)
{
	int err = ibal__dev_check(qp->dev);

	if (err || !qp->ended)
		return err;
	return ibal_set_error(-ENOTCONN, "%s has ended, and a QP never reconnects: make another",
			      ibal_obj_name(qp));
}
