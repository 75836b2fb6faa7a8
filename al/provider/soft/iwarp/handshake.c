/* The MPA handshake, from the request up to the frame that lets both ends send. */
#include "al/provider/soft/iwarp/conn.h"
#include "al/provider/soft/iwarp/tcp.h"

/*
 * Never asks for peer-to-peer mode. siw would then delay reporting the connection until the RTR
 * message, and a close in that state hits a BUG() in the kernel's connection manager. We send an
 * empty Write anyway, which has the same effect as an RTR.
 */
struct mpa_hello ibal__iwarp_request(const struct iwarp_conn *conn)
{
	bool enhanced = conn->qp->dev->config.mpa != 1;

	return (struct mpa_hello){
		.kind = MPA_REQUEST,
		.revision = enhanced ? 2 : 1,
		.crc = true,
		.enhanced = enhanced,
		.ird = conn->terms.ird,
		.ord = conn->terms.ord,
	};
}

void ibal__iwarp_establish(struct iwarp_conn *conn, const void *data, size_t length)
{
	const union cm_address local = ibal__tcp_local_address(conn->fd);
	struct soft_qp *qp = conn->qp;

	conn->cm->path.initiator_depth = (uint8_t)conn->terms.ord;
	qp->attr.max_rd_atomic = (uint8_t)conn->terms.ord;
	qp->attr.max_dest_rd_atomic = (uint8_t)conn->terms.ird;
	qp->state = IBV_QPS_RTS;
	cm_established(conn->cm, &local, data, length);
}

static void refused(struct iwarp_conn *conn, const struct mpa_hello *reply)
{
	const struct cm_end end = {
		.cause = -ECONNREFUSED,
		.why = "the peer rejected the request",
		.data = reply->private_data,
		.length = reply->private_data_len,
	};

	ibal__iwarp_finish(conn, &end);
}

void ibal__iwarp_take_reply(struct iwarp_conn *conn)
{
	struct iwarp_buffer *buffer = &conn->rx.buffer;
	const struct mpa_hello request = ibal__iwarp_request(conn);
	struct mpa_hello reply;
	enum iwarp_fault fault;
	size_t missing;

	fault = ibal__mpa_hello_parse(buffer->block, buffer->end, MPA_REPLY, &reply, &missing);
	if (!fault && missing)
		return;
	if (!fault && reply.reject) {
		refused(conn, &reply);
		return;
	}
	if (!fault)
		fault = ibal__mpa_agree(&request, &reply, &conn->terms);
	if (fault == MPA_FAULT_HANDSHAKE) {
		ibal__iwarp_abort(conn, -ECONNREFUSED, ibal__iwarp_fault_text(fault));
	} else if (fault) {
		ibal__iwarp_terminate(conn, -ECONNREFUSED, fault, NULL);
	} else {
		buffer->start = (size_t)((const uint8_t *)reply.private_data - buffer->block) +
				reply.private_data_len;
		conn->phase = IWARP_OPEN;
		ibal__iwarp_establish(conn, reply.private_data, reply.private_data_len);
		conn->peer_silent = true;
		ibal__iwarp_frame_empty(conn);
	}
}

/* Only an RTR that is an empty Send must be consumed here. An empty Write or Read is harmless. */
bool ibal__iwarp_take_first(struct iwarp_conn *conn, const struct rdmap_segment *segment)
{
	if (conn->phase == IWARP_AWAIT_RTR)
		ibal__iwarp_establish(conn, NULL, 0);
	conn->phase = IWARP_OPEN;
	return conn->terms.rtr == MPA_RTR_SEND && segment->opcode == RDMAP_SEND &&
	       !segment->payload_len && segment->ddp.last;
}
