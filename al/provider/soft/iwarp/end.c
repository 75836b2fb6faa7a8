/*
 * How a connection ends. An orderly close or a Terminate sends what has been framed, and then a
 * FIN. Every other end is a TCP reset, and so is the death of the process: see ibal__tcp_tune().
 */
#include <stdio.h>
#include <stdlib.h>

#include "al/core/class_ext.h"
#include "al/provider/soft/iwarp/conn.h"
#include "al/provider/soft/iwarp/tcp.h"

#define WHY_SIZE 160
#define FAULT_TYPE(fault) ((fault) >> 8) /* the layer and type, without the code */

/*
 * Continues an orderly close. Returns true once the socket can be closed safely: closing earlier
 * could cause a reset, which drops unsent data.
 */
static bool linger(struct iwarp_conn *conn)
{
	if (!conn->fin_sent && (!iwarp_buffer_count(&conn->tx.buffer) || ibal__iwarp_write(conn))) {
		shutdown(conn->fd, SHUT_WR);
		conn->fin_sent = true;
	}
	return ibal__tcp_discard(conn->fd) || (conn->fin_sent && ibal__tcp_is_delivered(conn->fd));
}

/* end is NULL if al/cm ended the connection; it then flushes the QP itself. */
static void stop(struct iwarp_conn *conn, const struct cm_end *end, bool orderly)
{
	conn->phase = IWARP_ENDED;
	ibal_task_watch(&conn->cm->task, conn->fd, 0);
	ibal__soft_qp_await(conn->qp, conn->fd, 0);
	if (!orderly) {
		ibal__tcp_reset(conn->fd);
		conn->fd = -1;
	} else if (linger(conn)) {
		ibal__tcp_close(conn->fd);
		conn->fd = -1;
	}
	if (end) {
		cm_ended(conn->cm, end);
		ibal__soft_qp_fail(conn->qp);
	}
}

void ibal__iwarp_finish(struct iwarp_conn *conn, const struct cm_end *end)
{
	stop(conn, end, true);
}

void ibal__iwarp_abort(struct iwarp_conn *conn, int cause, const char *why)
{
	stop(conn, &(struct cm_end){ .cause = cause, .why = why }, false);
}

static int cause_of(const struct iwarp_conn *conn, int err)
{
	bool connecting = conn->phase == IWARP_AWAIT_REPLY;

	switch (-err) {
	case ETIMEDOUT:
		return err;
	case 0:
	case EPIPE:
	case ECONNRESET:
	case ECONNREFUSED:
		return connecting ? -ECONNREFUSED : -ECONNRESET;
	case ENOMEM:
	case ENOSPC:
		return -ECONNRESET;
	default:
		return connecting || err == -EHOSTUNREACH || err == -ENETUNREACH ? -EHOSTUNREACH
										 : -ECONNRESET;
	}
}

void ibal__iwarp_lost(struct iwarp_conn *conn, int err)
{
	/* EPIPE is how Linux reports a reset that has come after the peer's FIN. */
	if (err && err != -EPIPE)
		ibal__iwarp_abort(conn, cause_of(conn, err), ibal__strerror(err));
	else if (conn->phase < IWARP_AWAIT_FIRST)
		ibal__iwarp_abort(conn, cause_of(conn, err),
				  "the peer closed during the handshake");
	else if (iwarp_buffer_count(&conn->rx.buffer))
		ibal__iwarp_abort(conn, -ECONNRESET, "the peer closed in the middle of a frame");
	else
		ibal__iwarp_finish(conn, &(struct cm_end){ .why = "the peer closed" });
}

void ibal__iwarp_terminate(struct iwarp_conn *conn, int cause, enum iwarp_fault fault,
			   const uint8_t *culprit)
{
	struct iwarp_buffer *buffer = &conn->tx.buffer;
	bool can_tell = iwarp_buffer_borrow(buffer, conn->qp->dev);
	char why[WHY_SIZE];

	if (can_tell)
		buffer->end += ibal__rdmap_build_terminate(iwarp_tx_end(conn), fault, culprit);
	(void)snprintf(why, sizeof(why), "sent Terminate (%s)", ibal__iwarp_fault_text(fault));
	stop(conn, &(struct cm_end){ .cause = cause, .why = why }, can_tell);
}

static void blame(struct iwarp_conn *conn, uint32_t index, enum ibv_wc_status status)
{
	while (conn->qp->sq.head != index)
		ibal__iwarp_retire(conn, IBV_WC_WR_FLUSH_ERR);
	ibal__iwarp_retire(conn, status);
}

void ibal__iwarp_fail_request(struct iwarp_conn *conn, uint32_t index, enum ibv_wc_status status)
{
	blame(conn, index, status);
	ibal__iwarp_terminate(conn, -EIO, RDMAP_FAULT_LOCAL, NULL);
}

static bool is_protection(enum iwarp_fault fault)
{
	return FAULT_TYPE(fault) == FAULT_TYPE(RDMAP_FAULT_STAG) ||
	       FAULT_TYPE(fault) == FAULT_TYPE(DDP_FAULT_STAG);
}

/* The status that InfiniBand would give for the same fault. */
static enum ibv_wc_status status_of(enum iwarp_fault fault, const struct soft_send *send)
{
	bool fetches = soft_fetches(send->opcode);

	if (is_protection(fault))
		return IBV_WC_REM_ACCESS_ERR;
	if (fault == DDP_FAULT_NO_BUFFER && !fetches)
		return IBV_WC_RNR_RETRY_EXC_ERR;
	if (FAULT_TYPE(fault) == FAULT_TYPE(DDP_FAULT_QUEUE) || fault == RDMAP_FAULT_OPCODE ||
	    fault == RDMAP_FAULT_VERSION || (fault == RDMAP_FAULT_STREAM && fetches))
		return IBV_WC_REM_INV_REQ_ERR;
	return IBV_WC_REM_OP_ERR;
}

/*
 * Whether the Terminate refers to this request. "before" is the number of messages sent ahead of
 * the request on the same DDP queue.
 */
static bool is_culprit(const struct rdmap_terminate *terminate, const struct soft_send *send,
		       uint32_t before)
{
	const struct ddp_header *culprit = &terminate->culprit;

	/* A responder that fails in the middle of a response no longer has the request to quote. */
	if (!terminate->has_culprit)
		return FAULT_TYPE(terminate->fault) == FAULT_TYPE(RDMAP_FAULT_STAG) &&
		       soft_fetches(send->opcode);
	if (terminate->culprit_opcode == RDMAP_WRITE)
		return (send->opcode == IBV_WR_RDMA_WRITE ||
			send->opcode == IBV_WR_RDMA_WRITE_WITH_IMM) &&
		       send->rkey == culprit->stag &&
		       culprit->offset - send->remote_addr < send->length;
	return !culprit->tagged && culprit->queue <= RDMAP_QUEUE_REQUEST &&
	       culprit->msn - before - 1 < iwarp_messages(send->opcode, culprit->queue);
}

/*
 * Fails the request that the Terminate refers to. There is often none, because a Send or a Write
 * completes as soon as it is written to the socket.
 */
static bool blame_culprit(struct iwarp_conn *conn, const struct rdmap_terminate *terminate)
{
	const struct iwarp_tx *tx = &conn->tx;
	enum rdmap_queue queue = terminate->culprit.queue == RDMAP_QUEUE_REQUEST
					 ? RDMAP_QUEUE_REQUEST
					 : RDMAP_QUEUE_SEND;
	uint32_t before = tx->retired[queue], end = tx->framed + (tx->offset != 0);

	for (uint32_t index = conn->qp->sq.head; index != end; index++) {
		const struct soft_send *send = soft_send_at(conn->qp, index);

		if (is_culprit(terminate, send, before)) {
			blame(conn, index, status_of(terminate->fault, send));
			return true;
		}
		before += iwarp_messages(send->opcode, queue);
	}
	return false;
}

void ibal__iwarp_terminated(struct iwarp_conn *conn, const struct rdmap_terminate *terminate)
{
	int cause = blame_culprit(conn, terminate) ? -EIO : -ECONNRESET;
	char why[WHY_SIZE];

	(void)snprintf(why, sizeof(why), "the peer sent Terminate (%s)",
		       ibal__iwarp_fault_text(terminate->fault));
	ibal__iwarp_abort(conn, cause, why);
}

/* The device itself has failed the QP: an injected fault, a cut link or an unplug. */
void ibal__iwarp_shutdown(struct soft_qp *qp)
{
	struct iwarp_conn *conn = qp->transport_state;

	if (conn->phase == IWARP_ENDED)
		return;
	if (qp->dev->gone)
		ibal__iwarp_abort(conn, -ENODEV, "the device was unplugged");
	else if (qp->must_fail)
		ibal__iwarp_terminate(conn, -EIO, RDMAP_FAULT_LOCAL, NULL);
	else
		ibal__iwarp_abort(conn, -ECONNRESET, "the connection was cut");
}

void ibal__iwarp_hang_up(struct cm_conn *cm, int cause)
{
	struct iwarp_conn *conn = cm->private;

	soft_qp_lock(conn->qp);
	if (conn->phase != IWARP_ENDED)
		stop(conn, NULL, !cause && conn->phase != IWARP_AWAIT_REPLY);
	soft_qp_unlock(conn->qp);
}

/* Needs no lock: once the connection has ended, no other thread touches its socket or buffers. */
int ibal__iwarp_close(struct cm_conn *cm, bool force)
{
	struct iwarp_conn *conn = cm->private;

	if (conn->fd >= 0) {
		if (!linger(conn) && !force)
			return -EAGAIN;
		/*
		 * Even if forced, do not reset: the kernel must still send the data of completed
		 * requests.
		 */
		ibal__tcp_close(conn->fd);
	}
	ibal__soft_qp_detach(conn->qp);
	iwarp_buffer_return(&conn->tx.buffer, conn->qp->dev);
	iwarp_buffer_return(&conn->rx.buffer, conn->qp->dev);
	free(conn);
	return 0;
}
