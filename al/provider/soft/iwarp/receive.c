/*
 * Handles the peer's frames. No byte is placed until the whole frame is in private memory and has
 * passed its CRC and every other check.
 */
#include <arpa/inet.h>
#include <string.h>

#include "al/provider/soft/iwarp/conn.h"

static enum iwarp_fault on_write(struct iwarp_conn *conn, const struct rdmap_segment *segment)
{
	static const enum iwarp_fault faults[] = {
		[SOFT_NO_SUCH_KEY] = DDP_FAULT_STAG,
		[SOFT_OTHER_PD] = DDP_FAULT_WRONG_STREAM,
		[SOFT_OUT_OF_BOUNDS] = DDP_FAULT_BOUNDS,
		[SOFT_NO_RIGHT] = RDMAP_FAULT_RIGHTS,
	};
	struct iwarp_rx *rx = &conn->rx;
	void *memory = NULL;
	enum soft_denial denial = iwarp_map(conn->qp, segment->ddp.stag, segment->ddp.offset,
					    segment->payload_len, IBV_ACCESS_REMOTE_WRITE, &memory);

	if (memory)
		memcpy(memory, segment->payload, segment->payload_len);
	rx->written = (rx->writing ? rx->written : 0) + (uint32_t)segment->payload_len;
	rx->writing = !segment->ddp.last;
	return faults[denial];
}

static bool invalidates(const struct rdmap_segment *segment)
{
	return segment->opcode == RDMAP_SEND_INVALIDATE ||
	       segment->opcode == RDMAP_SEND_SOLICITED_INVALIDATE;
}

static void complete_recv(struct iwarp_conn *conn, enum ibv_wc_opcode opcode, uint32_t length,
			  const struct rdmap_segment *last)
{
	const bool solicited = last->opcode == RDMAP_SEND_SOLICITED ||
			       last->opcode == RDMAP_SEND_SOLICITED_INVALIDATE ||
			       last->opcode == RDMAP_IMMEDIATE_SOLICITED;
	struct iwarp_rx *rx = &conn->rx;
	struct ibv_wc wc = { .opcode = opcode, .byte_len = length };

	if (unlikely(invalidates(last))) {
		ibal__soft_invalidate(conn->qp, last->ddp.stag);
		wc.wc_flags = IBV_WC_WITH_INV;
		wc.invalidated_rkey = last->ddp.stag;
	} else if (rx->has_immediate) {
		wc.wc_flags = IBV_WC_WITH_IMM;
		wc.imm_data = rx->immediate;
	}
	rx->has_immediate = false;
	rx->written = 0;
	ibal__soft_recv_complete(conn->qp, &wc, solicited);
}

static COLD void fail_recv(struct iwarp_conn *conn, enum ibv_wc_status status,
			   enum iwarp_fault fault, const uint8_t *frame)
{
	const struct ibv_wc wc = { .status = status, .opcode = IBV_WC_RECV };

	ibal__soft_recv_complete(conn->qp, &wc, false);
	ibal__iwarp_terminate(conn, -EIO, fault, frame);
}

static enum iwarp_fault on_send(struct iwarp_conn *conn, const struct rdmap_segment *segment,
				const uint8_t *frame)
{
	uint64_t offset = segment->ddp.offset, end = offset + segment->payload_len;
	const struct soft_recv *recv;
	struct soft_span span;

	/* A completion has room for immediate data or for a key, and not for both. */
	if (unlikely(invalidates(segment)) &&
	    (conn->rx.has_immediate || !ibal__soft_is_bound(conn->qp, segment->ddp.stag)))
		return RDMAP_FAULT_INVALIDATE;
	recv = ibal__soft_recv_take(conn->qp);
	if (unlikely(!recv))
		return DDP_FAULT_NO_BUFFER;
	if (unlikely(end > recv->length)) {
		fail_recv(conn, IBV_WC_LOC_LEN_ERR, DDP_FAULT_TOO_LONG, frame);
	} else if (unlikely(!ibal__soft_map_recv(conn->qp, recv, offset, end - offset, &span))) {
		fail_recv(conn, IBV_WC_LOC_PROT_ERR, RDMAP_FAULT_STREAM, frame);
	} else {
		soft_scatter(&span, segment->payload);
		if (segment->ddp.last)
			complete_recv(conn, IBV_WC_RECV, (uint32_t)end, segment);
	}
	return IWARP_OK;
}

static enum iwarp_fault on_immediate(struct iwarp_conn *conn, const struct rdmap_segment *segment)
{
	struct iwarp_rx *rx = &conn->rx;

	/* If a receive is already taken, a Send is in progress whose segments so far were empty. */
	if (rx->has_immediate || conn->qp->taken)
		return RDMAP_FAULT_STREAM;
	rx->has_immediate = true;
	rx->immediate = htonl((uint32_t)(segment->immediate >> 32));
	if ((uint32_t)segment->immediate == IWARP_IMMEDIATE_FOR_SEND)
		return IWARP_OK;
	if (!ibal__soft_recv_take(conn->qp))
		return DDP_FAULT_NO_BUFFER;
	complete_recv(conn, IBV_WC_RECV_RDMA_WITH_IMM, rx->written, segment);
	return IWARP_OK;
}

static uint64_t apply(const struct rdmap_atomic *atomic, _Atomic uint64_t *word)
{
	uint64_t original = *word;

	while (!atomic_compare_exchange_weak(word, &original,
					     ibal__rdmap_atomic_result(atomic, original)))
		;
	return original;
}

static enum iwarp_fault on_request(struct iwarp_conn *conn, const struct rdmap_segment *segment)
{
	struct iwarp_response *owed = &conn->responses[conn->response_tail & conn->response_mask];
	const struct rdmap_atomic *atomic = &segment->atomic;
	const struct rdmap_read *read = &segment->read;
	bool is_atomic = segment->opcode == RDMAP_ATOMIC_REQUEST;
	enum iwarp_fault fault;
	void *memory = NULL;

	/* An empty Read may be the RTR message, which is allowed even with an IRD of 0. */
	if (conn->response_tail - conn->response_head > conn->response_mask ||
	    (!conn->terms.ird && (is_atomic || read->size)))
		return DDP_FAULT_NO_BUFFER;
	fault = is_atomic ? iwarp_map_source(conn, atomic->stag, atomic->offset, sizeof(uint64_t),
					     IBV_ACCESS_REMOTE_ATOMIC, &memory)
			  : iwarp_map_source(conn, read->source_stag, read->source_offset,
					     read->size, IBV_ACCESS_REMOTE_READ, &memory);
	if (fault)
		return fault;
	owed->atomic = is_atomic;
	if (is_atomic)
		owed->result = (struct rdmap_atomic_response){ atomic->id, apply(atomic, memory) };
	else
		owed->read = *read;
	conn->response_tail++;
	/* Respond at once, so that a Read seldom sees the effect of Writes that follow it. */
	ibal__iwarp_frame(conn);
	return IWARP_OK;
}

/*
 * Returns the oldest outstanding Read or atomic, or NULL. Responses arrive in order and prove that
 * the earlier requests were received, so this completes those first.
 */
static const struct soft_send *oldest_fetch(struct iwarp_conn *conn)
{
	const struct soft_qp *qp = conn->qp;

	if (!conn->tx.fetches)
		return NULL;
	while (!soft_fetches(soft_send_at(qp, qp->sq.head)->opcode))
		ibal__iwarp_retire(conn, IBV_WC_SUCCESS);
	return soft_send_at(qp, qp->sq.head);
}

static void place_answer(struct iwarp_conn *conn, const struct soft_send *send, const void *bytes,
			 size_t length, bool last)
{
	struct soft_span span;

	if (unlikely(!ibal__soft_map_send(conn->qp, send, conn->rx.fetched, length, &span))) {
		ibal__iwarp_fail_request(conn, conn->qp->sq.head, IBV_WC_LOC_PROT_ERR);
		return;
	}
	soft_scatter(&span, bytes);
	conn->rx.fetched = last ? 0 : conn->rx.fetched + length;
	if (last) {
		conn->tx.fetches--;
		ibal__iwarp_retire(conn, IBV_WC_SUCCESS);
		ibal__iwarp_retire_taken(conn);
	}
}

static enum iwarp_fault check_read_response(const struct iwarp_conn *conn,
					    const struct soft_send *send,
					    const struct rdmap_segment *segment)
{
	uint64_t left = send->length - conn->rx.fetched;

	if (send->opcode != IBV_WR_RDMA_READ)
		return RDMAP_FAULT_OPCODE;
	if (segment->ddp.last && !segment->payload_len && !left)
		return IWARP_OK;
	if (segment->ddp.stag != iwarp_sink_stag(conn->qp->sq.head))
		return DDP_FAULT_STAG;
	if (segment->ddp.offset != conn->rx.fetched || segment->payload_len > left ||
	    (segment->ddp.last && segment->payload_len != left))
		return DDP_FAULT_BOUNDS;
	return IWARP_OK;
}

static enum iwarp_fault on_response(struct iwarp_conn *conn, const struct rdmap_segment *segment,
				    const uint8_t *frame)
{
	const struct rdmap_atomic_response *result = &segment->atomic_response;
	bool is_read = segment->opcode == RDMAP_READ_RESPONSE;
	const struct soft_send *send;
	enum iwarp_fault fault = IWARP_OK;

	send = oldest_fetch(conn);
	if (!send)
		return RDMAP_FAULT_OPCODE;
	if (is_read)
		fault = check_read_response(conn, send, segment);
	else if (send->opcode == IBV_WR_RDMA_READ)
		fault = RDMAP_FAULT_OPCODE;
	else if (result->id != conn->qp->sq.head)
		fault = RDMAP_FAULT_STREAM;

	if (unlikely(fault)) {
		ibal__iwarp_retire(conn, IBV_WC_BAD_RESP_ERR);
		ibal__iwarp_terminate(conn, -EIO, fault, frame);
	} else if (is_read) {
		place_answer(conn, send, segment->payload, segment->payload_len, segment->ddp.last);
	} else {
		place_answer(conn, send, &result->original, sizeof(result->original), true);
	}
	return IWARP_OK;
}

/*
 * Returns a fault for the caller to send in a Terminate. If the fault also fails a work request,
 * this function ends the connection itself and returns IWARP_OK.
 */
static enum iwarp_fault act_on(struct iwarp_conn *conn, const struct rdmap_segment *segment,
			       const uint8_t *frame)
{
	if (unlikely(segment->opcode == RDMAP_TERMINATE)) {
		ibal__iwarp_terminated(conn, &segment->terminate);
		return IWARP_OK;
	}
	if (unlikely(conn->phase != IWARP_OPEN) && ibal__iwarp_take_first(conn, segment))
		return IWARP_OK;

	switch (segment->opcode) {
	case RDMAP_WRITE:
		return on_write(conn, segment);
	case RDMAP_IMMEDIATE:
	case RDMAP_IMMEDIATE_SOLICITED:
		return on_immediate(conn, segment);
	case RDMAP_READ_REQUEST:
	case RDMAP_ATOMIC_REQUEST:
		return on_request(conn, segment);
	case RDMAP_READ_RESPONSE:
	case RDMAP_ATOMIC_RESPONSE:
		return on_response(conn, segment, frame);
	default:
		/* One of the four kinds of Send. */
		return on_send(conn, segment, frame);
	}
}

/*
 * The peer has sent a frame, so it needs no nudge. The next push restarts the timer if necessary.
 */
static void cancel_nudge(struct iwarp_conn *conn)
{
	conn->peer_silent = false;
	conn->stall.ticking = false;
	ibal_task_set_timer(&conn->cm->task, -1);
}

void ibal__iwarp_deliver(struct iwarp_conn *conn)
{
	struct iwarp_buffer *buffer = &conn->rx.buffer;

	while (conn->phase != IWARP_ENDED && !conn->qp->must_fail) {
		const uint8_t *frame = buffer->block + buffer->start;
		size_t size = ibal__mpa_frame_needs(frame, iwarp_buffer_count(buffer));
		struct rdmap_segment segment;
		enum iwarp_fault fault;

		if (size > iwarp_buffer_count(buffer))
			return;
		buffer->start += size;
		conn->stall.rx = 0;
		if (unlikely(conn->peer_silent))
			cancel_nudge(conn);
		fault = ibal__rdmap_receive(&conn->rx.sequence, frame, &segment);
		if (likely(!fault))
			fault = act_on(conn, &segment, frame);
		if (unlikely(fault))
			ibal__iwarp_terminate(conn, -ECONNRESET, fault, frame);
	}
}
