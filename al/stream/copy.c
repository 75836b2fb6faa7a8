/* Moving bytes between operations and the rings, and finishing operations. */
#include <string.h>

#include "al/stream/stream.h"

/*
 * memcpy() uses "rep movsb" for more than 2 KiB. On AMD's Zen that is 20 times slower if the
 * target's page offset is 1 to 31 bytes greater than the source's. A stream that reuses its buffers
 * would hit that case in every copy.
 */
static void copy(void *to, const void *from, size_t length)
{
	const size_t lead = ((uintptr_t)to - (uintptr_t)from) % 4096;
	const size_t piece = unlikely(lead && lead < 32) ? 2048 : length;

	for (size_t done = 0; done < length; done += piece)
		memcpy((char *)to + done, (const char *)from + done,
		       min_size(piece, length - done));
}

/*
 * Each copy is limited by the rest of the operation's buffer, by the peer's credit, and by the end
 * of the ring.
 */
static void copy_out(struct stream *stream, struct op *op)
{
	struct protocol *protocol = &stream->protocol;

	while (op->io.bytes < op->length && protocol_room(protocol) &&
	       !stream_would_offer(stream, op, op->at)) {
		struct iovec piece = op_piece(op);
		uint64_t offset = protocol->out.written;
		size_t bytes = protocol_run(protocol, offset,
					    min_size(piece.iov_len, protocol_room(protocol)));

		copy(stream->outbox->ring + protocol_index(protocol, offset), piece.iov_base,
		     bytes);
		protocol->out.written += bytes;
		stream->counters.written += bytes;
		op_advance(op, bytes);
	}
}

static void copy_in(struct stream *stream, struct op *op)
{
	struct protocol *protocol = &stream->protocol;

	while (op->io.bytes < op->length && protocol_unread(protocol)) {
		struct iovec piece = op_piece(op);
		uint64_t offset = protocol->in.consumed;
		size_t bytes = protocol_run(protocol, offset,
					    min_size(piece.iov_len, protocol_unread(protocol)));

		copy(piece.iov_base, stream->inbox + protocol_index(protocol, offset), bytes);
		protocol->in.consumed += bytes;
		stream->counters.read += bytes;
		op_advance(op, bytes);
	}
}

/*
 * Copies only bytes for which the peer has given credit, so the data of a completed write never has
 * to wait for the peer to read.
 */
void ibal__stream_serve_writes(struct stream *stream)
{
	struct outgoing *out = &stream->protocol.out;
	struct op_queue *queue = &stream->ops.writes;

	if (stream->phase != PHASE_OPEN)
		return;
	if (out->unwanted)
		ibal__stream_stop_all(stream, queue, -EPIPE);
	for (struct op *op; (op = op_first(&queue->waiting));) {
		if (protocol_open_offers(&stream->protocol))
			return;
		copy_out(stream, op);
		if (op->io.bytes < op->length)
			return;
		ibal__op_finish(&stream->ops, op, 0);
	}
	out->ending = stream->shut || out->unwanted;
}

void ibal__stream_serve_reads(struct stream *stream)
{
	const struct protocol *protocol = &stream->protocol;

	for (struct op *op; (op = op_first(&stream->ops.reads.waiting));) {
		int status = 0;

		if (protocol_unread(protocol))
			copy_in(stream, op);
		else if (protocol->in.ended)
			status = 0;
		else if (stream->phase == PHASE_ENDED)
			status = stream->ending.status;
		else
			return;
		ibal__op_finish(&stream->ops, op, status);
	}
}

void ibal__stream_stop(struct stream *stream, struct op *op, int status)
{
	if (!op->transfers) {
		ibal__op_finish(&stream->ops, op, status);
	} else if (!op->stop) {
		op->stop = status;
		stream->protocol.out.withdrawing |= op->io.is_write;
		stream_start_timer(stream, op->io.is_write ? TIMER_WRITE_CANCEL : TIMER_READ_CANCEL,
				   stream->attr.close_timeout_ms);
	}
}

void ibal__stream_stop_all(struct stream *stream, struct op_queue *queue, int status)
{
	for (struct list *at = queue->waiting.next, *next; at != &queue->waiting; at = next) {
		next = at->next;
		ibal__stream_stop(stream, container_of(at, struct op, link), status);
	}
}
