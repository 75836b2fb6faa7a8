/*
 * Builds frames from the send queue and from the responses owed to the peer. Payload is copied and
 * checksummed in one pass, so the CRC is right even if the application is writing to it.
 */
#include <arpa/inet.h>

#include "al/provider/soft/iwarp/conn.h"

/* A segment may need an Immediate message with it, and a Terminate must always fit after that. */
#define SPARE_ROOM ((size_t)2 * RDMAP_CONTROL_FRAME_MAX)

enum step {
	FRAMED,
	NOTHING_DUE,
	NO_ROOM,
};

/* If out of memory, ends the connection and returns false. */
static bool has_room(struct iwarp_conn *conn, size_t payload_len)
{
	struct iwarp_buffer *buffer = &conn->tx.buffer;

	if (unlikely(!iwarp_buffer_borrow(buffer, conn->qp->dev))) {
		ibal__iwarp_lost(conn, -ENOMEM);
		return false;
	}
	return buffer->end + RDMAP_CONTROL_FRAME_MAX + payload_len + SPARE_ROOM <=
	       IWARP_BUFFER_SIZE;
}

static void append(struct iwarp_conn *conn, struct rdmap_segment *segment)
{
	ibal__rdmap_number(&conn->tx.sequence, segment);
	conn->tx.buffer.end += ibal__rdmap_build(iwarp_tx_end(conn), segment);
}

static void append_span(struct iwarp_conn *conn, struct rdmap_segment *segment,
			const struct soft_span *span)
{
	struct mpa_builder builder;

	ibal__rdmap_number(&conn->tx.sequence, segment);
	ibal__rdmap_begin(&builder, iwarp_tx_end(conn), segment);
	for (unsigned i = 0; i < span->count; i++)
		ibal__mpa_frame_add(&builder, span->iov[i].iov_base, span->iov[i].iov_len);
	conn->tx.buffer.end += ibal__mpa_frame_end(&builder);
}

/* The key of a zero-length Write is not checked, but some adapters refuse a key of 0 even so. */
void ibal__iwarp_frame_empty(struct iwarp_conn *conn)
{
	struct rdmap_segment segment = { .opcode = RDMAP_WRITE,
					 .ddp = { .last = true, .stag = 1 } };

	if (has_room(conn, 0))
		append(conn, &segment);
}

static void append_immediate(struct iwarp_conn *conn, const struct soft_send *send)
{
	struct rdmap_segment segment = {
		.opcode = RDMAP_IMMEDIATE,
		.immediate = (uint64_t)ntohl(send->imm_data) << 32,
	};

	if (send->opcode == IBV_WR_SEND_WITH_IMM)
		segment.immediate |= IWARP_IMMEDIATE_FOR_SEND;
	else if (send->flags & IBV_SEND_SOLICITED)
		segment.opcode = RDMAP_IMMEDIATE_SOLICITED;
	append(conn, &segment);
}

static void append_fetch(struct iwarp_conn *conn, const struct soft_send *send)
{
	struct rdmap_segment segment = { .opcode = RDMAP_READ_REQUEST };
	bool adds = send->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;

	if (send->opcode == IBV_WR_RDMA_READ) {
		segment.read = (struct rdmap_read){
			.sink_stag = iwarp_sink_stag(conn->tx.framed),
			.source_stag = send->rkey,
			.source_offset = send->remote_addr,
			.size = (uint32_t)send->length,
		};
	} else {
		segment.opcode = RDMAP_ATOMIC_REQUEST;
		segment.atomic = (struct rdmap_atomic){
			.op = adds ? RDMAP_FETCH_ADD : RDMAP_COMPARE_SWAP,
			.id = conn->tx.framed,
			.stag = send->rkey,
			.offset = send->remote_addr,
			.data = adds ? send->compare_add : send->swap,
			.data_mask = adds ? 0 : UINT64_MAX,
			.compare = adds ? 0 : send->compare_add,
			.compare_mask = UINT64_MAX,
		};
	}
	append(conn, &segment);
	conn->tx.fetches++;
}

static void append_data(struct iwarp_conn *conn, const struct soft_send *send,
			const struct soft_span *span, size_t length)
{
	uint32_t offset = conn->tx.offset;
	struct rdmap_segment segment = {
		.opcode = send->flags & IBV_SEND_SOLICITED ? RDMAP_SEND_SOLICITED : RDMAP_SEND,
		.ddp.last = offset + length == send->length,
		.payload_len = length,
	};

	if (send->opcode == IBV_WR_RDMA_WRITE || send->opcode == IBV_WR_RDMA_WRITE_WITH_IMM) {
		segment.opcode = RDMAP_WRITE;
		segment.ddp.stag = send->rkey;
		segment.ddp.offset = send->remote_addr + offset;
	} else if (send->opcode == IBV_WR_SEND_WITH_INV) {
		segment.opcode = send->flags & IBV_SEND_SOLICITED ? RDMAP_SEND_SOLICITED_INVALIDATE
								  : RDMAP_SEND_INVALIDATE;
		segment.ddp.stag = send->rkey;
	}
	if (send->opcode == IBV_WR_SEND_WITH_IMM && !offset)
		append_immediate(conn, send);
	append_span(conn, &segment, span);
	if (send->opcode == IBV_WR_RDMA_WRITE_WITH_IMM && segment.ddp.last)
		append_immediate(conn, send);
}

/* Validates a whole request before any of it is sent, and maps all of its buffers. */
static enum ibv_wc_status check_request(const struct iwarp_conn *conn, const struct soft_send *send,
					struct soft_span *span)
{
	if (unlikely(send->length > SOFT_MAX_MESSAGE))
		return IBV_WC_LOC_LEN_ERR;
	if (soft_fetches(send->opcode)) {
		if (!conn->terms.ord)
			return IBV_WC_LOC_QP_OP_ERR;
		if (send->opcode != IBV_WR_RDMA_READ && send->length != sizeof(uint64_t))
			return IBV_WC_LOC_LEN_ERR;
	}
	return ibal__soft_map_send(conn->qp, send, 0, send->length, span) ? IBV_WC_SUCCESS
									  : IBV_WC_LOC_PROT_ERR;
}

/*
 * A request that must fail, even by ibal_soft_fail_send(), first waits for the earlier ones to
 * finish.
 */
static bool may_start(struct iwarp_conn *conn, const struct soft_send *send, struct soft_span *span)
{
	const struct iwarp_tx *tx = &conn->tx;
	const struct soft_qp *qp = conn->qp;
	uint32_t fetches = tx->fetches, earlier = tx->framed - qp->sq.head;
	enum ibv_wc_status status;

	if (fetches && ((send->flags & IBV_SEND_FENCE) ||
			(soft_fetches(send->opcode) && fetches >= conn->terms.ord)))
		return false;
	status = check_request(conn, send, span);
	if (likely(status == IBV_WC_SUCCESS && qp->planned_errors[SOFT_SENDS].nth != earlier + 1))
		return true;
	if (!earlier)
		ibal__iwarp_fail_request(conn, tx->framed, status);
	return false;
}

/*
 * A local operation waits for the earlier requests. It then completes as soon as it is executed, so
 * it cannot take effect and still be reported as flushed.
 */
static enum step execute_local(struct iwarp_conn *conn, const struct soft_send *send)
{
	struct iwarp_tx *tx = &conn->tx;
	enum ibv_wc_status status;

	if (tx->framed != conn->qp->sq.head)
		return NOTHING_DUE;
	status = ibal__soft_execute_local(conn->qp, send);
	if (status != IBV_WC_SUCCESS) {
		ibal__iwarp_fail_request(conn, tx->framed, status);
		return NOTHING_DUE;
	}
	tx->framed++;
	ibal__iwarp_retire(conn, status);
	return FRAMED;
}

static enum step frame_request(struct iwarp_conn *conn)
{
	struct iwarp_tx *tx = &conn->tx;
	const struct soft_send *send = soft_send_at(conn->qp, tx->framed);
	struct soft_span span;
	size_t length;

	if (tx->framed == conn->qp->sq.tail || (!tx->offset && !may_start(conn, send, &span)))
		return NOTHING_DUE;
	if (unlikely(soft_is_local(send->opcode)))
		return execute_local(conn, send);
	length = soft_fetches(send->opcode)
			 ? 0
			 : min_size(send->length - tx->offset, RDMAP_PAYLOAD_MAX);
	if (!has_room(conn, length))
		return NO_ROOM;

	if (soft_fetches(send->opcode)) {
		append_fetch(conn, send);
	} else if (length == send->length ||
		   ibal__soft_map_send(conn->qp, send, tx->offset, length, &span)) {
		append_data(conn, send, &span, length);
		tx->offset = tx->offset + length < send->length ? tx->offset + (uint32_t)length : 0;
	} else {
		ibal__iwarp_fail_request(conn, tx->framed, IBV_WC_LOC_PROT_ERR);
		return NOTHING_DUE;
	}
	tx->framed += !tx->offset;
	tx->turn = tx->offset ? IWARP_REQUESTER : IWARP_ANYONE;
	tx->responded = false;
	return FRAMED;
}

/* The region is looked up for each segment, because it may have been deregistered meanwhile. */
static enum iwarp_fault take_piece(const struct iwarp_conn *conn, struct rdmap_read *read,
				   struct rdmap_segment *segment)
{
	uint32_t length = min_u32(read->size, RDMAP_PAYLOAD_MAX);
	void *memory = NULL;
	enum iwarp_fault fault = iwarp_map_source(conn, read->source_stag, read->source_offset,
						  length, IBV_ACCESS_REMOTE_READ, &memory);

	segment->opcode = RDMAP_READ_RESPONSE;
	segment->ddp.stag = read->sink_stag;
	segment->ddp.offset = read->sink_offset;
	segment->ddp.last = length == read->size;
	segment->payload = memory;
	segment->payload_len = length;
	read->source_offset += length;
	read->sink_offset += length;
	read->size -= length;
	return fault;
}

static enum step frame_response(struct iwarp_conn *conn)
{
	struct iwarp_response *owed = &conn->responses[conn->response_head & conn->response_mask];
	struct rdmap_segment segment;
	enum iwarp_fault fault = IWARP_OK;

	if (conn->response_head == conn->response_tail)
		return NOTHING_DUE;
	if (!has_room(conn, owed->atomic ? 0 : min_u32(owed->read.size, RDMAP_PAYLOAD_MAX)))
		return NO_ROOM;
	segment = (struct rdmap_segment){ .opcode = RDMAP_ATOMIC_RESPONSE };
	if (owed->atomic)
		segment.atomic_response = owed->result;
	else
		fault = take_piece(conn, &owed->read, &segment);
	if (unlikely(fault)) {
		ibal__iwarp_terminate(conn, -ECONNRESET, fault, NULL);
		return NOTHING_DUE;
	}
	append(conn, &segment);
	conn->response_head += segment.ddp.last;
	conn->tx.turn = segment.ddp.last ? IWARP_ANYONE : IWARP_RESPONDER;
	conn->tx.responded = true;
	return FRAMED;
}

/* Requests and responses alternate, a message at a time, so that neither starves the other. */
static enum step frame_next(struct iwarp_conn *conn)
{
	const struct iwarp_tx *tx = &conn->tx;
	bool request = tx->turn == IWARP_ANYONE ? tx->responded : tx->turn == IWARP_REQUESTER;
	enum step step = request ? frame_request(conn) : frame_response(conn);

	if (step != NOTHING_DUE || conn->phase != IWARP_OPEN)
		return step;
	return request ? frame_response(conn) : frame_request(conn);
}

bool ibal__iwarp_frame(struct iwarp_conn *conn)
{
	enum step step = FRAMED;

	while (step == FRAMED && conn->phase == IWARP_OPEN && !conn->qp->must_fail)
		step = frame_next(conn);
	return step == NO_ROOM;
}
