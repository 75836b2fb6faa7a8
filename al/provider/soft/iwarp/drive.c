/*
 * Moves bytes between the buffers and the socket. The dispatcher, a post and a poll all do this, a
 * bounded amount at a time. The socket's watch is level-triggered, so the dispatcher picks up
 * whatever they leave.
 */
#include <sys/epoll.h>

#include "al/provider/soft/iwarp/conn.h"
#include "al/provider/soft/iwarp/tcp.h"

#define WRITES_PER_TURN 4
#define NUDGE_MS 250

static void transmit(struct iwarp_conn *conn)
{
	struct iwarp_tx *tx = &conn->tx;

	tx->unfinished = false;
	for (int i = 0; i < WRITES_PER_TURN && !tx->error; i++) {
		bool more = ibal__iwarp_frame(conn);

		if (conn->phase == IWARP_ENDED || !iwarp_buffer_count(&tx->buffer))
			return;
		if (!ibal__iwarp_write(conn))
			break;
		ibal__iwarp_retire_taken(conn);
		/*
		 * Go round again if a request is still unframed: one that must fail does so only
		 * after the earlier ones have completed.
		 */
		if (!more && !tx->error && tx->framed == conn->qp->sq.tail)
			return;
	}
	/* Also set after an error, because a local send error need not make the socket readable. */
	tx->unfinished = true;
}

static void receive(struct iwarp_conn *conn)
{
	struct iwarp_buffer *buffer = &conn->rx.buffer;
	ssize_t got;

	if (unlikely(!iwarp_buffer_borrow(buffer, conn->qp->dev))) {
		ibal__iwarp_lost(conn, -ENOMEM);
		return;
	}
	iwarp_buffer_make_room(buffer);
	got = tcp_recv(conn->fd, buffer->block + buffer->end, IWARP_BUFFER_SIZE - buffer->end);
	if (got > 0) {
		buffer->end += (size_t)got;
		if (unlikely(conn->phase == IWARP_AWAIT_REPLY))
			ibal__iwarp_take_reply(conn);
		if (likely(conn->phase != IWARP_AWAIT_REPLY))
			ibal__iwarp_deliver(conn);
	} else if (unlikely(conn->tx.error)) {
		/* A socket reports an error only once, and send() has already consumed it. */
		ibal__iwarp_lost(conn, conn->tx.error);
	} else if (got != -EAGAIN) {
		ibal__iwarp_lost(conn, (int)got);
	}
	if (!iwarp_buffer_count(buffer) || conn->phase == IWARP_ENDED)
		iwarp_buffer_return(buffer, conn->qp->dev);
}

/* An unfinished Send occupies a receive, which on an SRQ no other connection can then use. */
static bool is_mid_message(const struct iwarp_conn *conn)
{
	return conn->qp->taken || conn->rx.writing || conn->rx.has_immediate;
}

/* Whether we are waiting for bytes from the peer. The handshake has its own deadline. */
static bool awaits_input(const struct iwarp_conn *conn)
{
	if (conn->phase == IWARP_AWAIT_REPLY)
		return false;
	return iwarp_buffer_count(&conn->rx.buffer) || conn->tx.fetches || is_mid_message(conn) ||
	       (conn->phase == IWARP_AWAIT_FIRST && soft_ring_count(&conn->qp->sq));
}

static bool awaits_room(const struct iwarp_conn *conn)
{
	return conn->phase != IWARP_AWAIT_REPLY && conn->tx.unfinished;
}

static void start_ticking(struct iwarp_conn *conn)
{
	uint64_t stall_ms = conn->qp->dev->config.stall_ms;
	int delay_ms = (int)((stall_ms + IWARP_TICKS_PER_STALL - 1) / IWARP_TICKS_PER_STALL);

	if (conn->peer_silent && (!delay_ms || delay_ms > NUDGE_MS))
		delay_ms = NUDGE_MS;
	if (!delay_ms)
		return;
	conn->stall.ticking = true;
	/* Allow an extra millisecond, since timers are rounded to whole ones. */
	conn->stall.late_at = ibal_now() + (2 * (uint64_t)delay_ms + 1) * NS_PER_MS;
	ibal_task_set_timer(&conn->cm->task, delay_ms);
}

static void arrange_next_turn(struct iwarp_conn *conn)
{
	unsigned wanted = IBAL_TASK_READABLE | (conn->tx.unfinished ? IBAL_TASK_WRITABLE : 0);
	int err;

	if (!conn->stall.ticking && (awaits_input(conn) || awaits_room(conn) || conn->peer_silent))
		start_ticking(conn);
	if (likely(wanted == conn->watching))
		return;
	conn->watching = wanted;
	ibal__soft_qp_await(conn->qp, conn->fd, conn->tx.unfinished ? EPOLLIN | EPOLLOUT : EPOLLIN);
	err = ibal_task_watch(&conn->cm->task, conn->fd, wanted);
	if (err)
		ibal__iwarp_lost(conn, err);
}

void ibal__iwarp_push(struct iwarp_conn *conn)
{
	if (conn->phase != IWARP_ENDED)
		transmit(conn);
	if (unlikely(conn->qp->must_fail))
		ibal__soft_qp_fail(conn->qp);
	if (conn->phase != IWARP_ENDED)
		arrange_next_turn(conn);
}

/*
 * siw sends its MPA reply before it starts receiving, and does not notice frames that arrive in
 * between until more bytes follow. So if the peer has been silent since its reply, send it an empty
 * Write.
 */
static void nudge(struct iwarp_conn *conn)
{
	conn->peer_silent = false;
	if (!iwarp_buffer_count(&conn->tx.buffer) && conn->tx.turn == IWARP_ANYONE)
		ibal__iwarp_frame_empty(conn);
}

static void tick(struct iwarp_conn *conn)
{
	struct iwarp_stall *stall = &conn->stall;
	const uint8_t limit = IWARP_TICKS_PER_STALL * IWARP_LATE_TICKS_PER_TICK;
	const uint8_t passed = ibal_now() > stall->late_at ? 1 : IWARP_LATE_TICKS_PER_TICK;

	stall->ticking = false;
	if (conn->peer_silent) {
		nudge(conn);
		return;
	}
	if (!conn->qp->dev->config.stall_ms)
		return;
	stall->tx = awaits_room(conn) ? (uint8_t)(stall->tx + passed) : 0;
	stall->rx = awaits_input(conn) ? (uint8_t)(stall->rx + passed) : 0;
	if (stall->tx > limit)
		ibal__iwarp_abort(conn, -ETIMEDOUT, "the peer has stopped reading");
	else if (stall->rx > limit)
		ibal__iwarp_abort(
			conn, -ETIMEDOUT,
			iwarp_buffer_count(&conn->rx.buffer)
				? "the rest of a frame never came"
				: "the peer has stopped sending, although a frame is due");
}

void ibal__iwarp_run(void *arg, unsigned reasons)
{
	struct iwarp_conn *conn = arg;

	soft_qp_lock(conn->qp);
	/*
	 * A timer can fire before a ready socket is reported, so try both directions before a tick.
	 */
	if (conn->phase != IWARP_ENDED &&
	    ((reasons & (IBAL_TASK_READABLE | IBAL_TASK_TIMER)) || conn->tx.error))
		receive(conn);
	ibal__iwarp_push(conn);
	if (conn->phase != IWARP_ENDED && (reasons & IBAL_TASK_TIMER)) {
		tick(conn);
		ibal__iwarp_push(conn);
	}
	soft_qp_unlock(conn->qp);
}

static void kick(struct soft_qp *qp)
{
	ibal__iwarp_push(qp->transport_state);
}

static void progress(struct soft_qp *qp)
{
	struct iwarp_conn *conn = qp->transport_state;

	/* Until its first push, the connection is still being set up by another thread. */
	if (conn->phase == IWARP_ENDED || !conn->watching)
		return;
	receive(conn);
	ibal__iwarp_push(conn);
}

const struct soft_transport ibal__iwarp_transport = {
	.kick = kick,
	.progress = progress,
	.shutdown = ibal__iwarp_shutdown,
};
