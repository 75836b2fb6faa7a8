/*
 * The pump posts the work requests that the stream's state calls for. Only one thread pumps at a
 * time, which keeps messages in order although it posts without the lock. That thread rechecks the
 * state after each step, so any other thread can just return.
 */
#include <stdarg.h>

#include "al/stream/stream.h"

#define CHAIN 16
/* A longer chain would make the post allocate, and a failed post ends the stream. */
#define RECV_CHAIN 32
/* Send queue entries that DATA must leave free, for control messages and RDMA reads. */
#define SEND_RESERVE 16

struct chain {
	unsigned count;
	struct ibv_send_wr wrs[CHAIN];
	struct ibv_sge sges[CHAIN];
};

void ibal__stream_end(struct stream *stream, int status, const char *format, ...)
{
	va_list args;

	if (stream->phase == PHASE_ENDED)
		return;
	va_start(args, format);
	(void)vsnprintf(stream->why, sizeof(stream->why), format, args);
	va_end(args);
	/* Process any answer that arrived just before the end. */
	ibal__stream_handle_offers(stream);
	stream->phase = PHASE_ENDED;
	stream->ops.ended = true;
	stream->ending.type = IBAL_EVENT_DISCONNECTED;
	stream->ending.status = status;
	stream->disconnected_due = true;
	/*
	 * This also destroys the zero-copy MRs. Their operations are reported only once they are
	 * gone.
	 */
	if (stream->cq.obj)
		ibal_destroy(stream->cq.obj);
	for (struct op *op; (op = op_first(&stream->ops.writes.waiting));)
		ibal__op_finish(&stream->ops, op, status ? status : -EPIPE);
	ibal__stream_serve_reads(stream);
}

static unsigned send_room(const struct stream *stream)
{
	return STREAM_SENDS - (unsigned)(stream->sends_posted - stream->sends_returned);
}

/*
 * The wr_id is the count of requests posted so far, so a completion also accounts for the
 * unsignaled requests before it.
 */
static struct ibv_send_wr *append(struct stream *stream, struct chain *chain, const void *bytes,
				  uint32_t length)
{
	unsigned i = chain->count++;

	chain->sges[i] = (struct ibv_sge){ (uintptr_t)bytes, length, stream->outbox_key };
	chain->wrs[i] = (struct ibv_send_wr){
		.wr_id = ++stream->sends_posted,
		.sg_list = &chain->sges[i],
		.num_sge = 1,
	};
	if (i)
		chain->wrs[i - 1].next = &chain->wrs[i];
	return &chain->wrs[i];
}

static void append_message(struct stream *stream, struct chain *chain,
			   const struct wire_message *message)
{
	struct ibv_send_wr *wr;
	uint8_t *slot;

	if (message->type == WIRE_DATA) {
		uint32_t index = protocol_index(&stream->protocol, message->position);

		wr = append(stream, chain, stream->outbox->ring + index, message->length);
		wr->opcode = IBV_WR_RDMA_WRITE;
		wr->wr.rdma.remote_addr = stream->peer.ring_address + index;
		wr->wr.rdma.rkey = stream->peer.ring_key;
		stream->counters.data_messages++;
	} else {
		stream->counters.control_messages++;
	}
	slot = stream->outbox->sends[stream->sends_posted % STREAM_SENDS];
	ibal__wire_put_message(slot, message);
	wr = append(stream, chain, slot, WIRE_MESSAGE_SIZE);
	wr->opcode = IBV_WR_SEND;
	wr->send_flags = stream->message_flags;
}

static int post_recv_chain(const struct stream *stream, uint64_t first, unsigned count)
{
	struct ibv_recv_wr wrs[RECV_CHAIN];
	struct ibv_sge sges[RECV_CHAIN];

	for (unsigned i = 0; i < count; i++) {
		uint64_t slot = (first + i) % STREAM_RECVS;

		sges[i] = (struct ibv_sge){ (uintptr_t)stream->outbox->recvs[slot],
					    WIRE_MESSAGE_SIZE, stream->outbox_key };
		wrs[i] = (struct ibv_recv_wr){ slot, i + 1 < count ? &wrs[i + 1] : NULL, &sges[i],
					       1 };
	}
	return ibal_qp_post_recv(stream->qp, wrs);
}

int ibal__stream_post_recvs(const struct stream *stream, uint64_t first, unsigned count)
{
	int err = 0;

	for (unsigned done = 0; done < count && !err; done += RECV_CHAIN)
		err = post_recv_chain(stream, first + done, min_u32(count - done, RECV_CHAIN));
	return err;
}

/*
 * Reposts receives before the sends, because the messages tell the peer that those receives are
 * posted. Drops the lock.
 */
static void post(struct stream *stream, const struct ibv_send_wr *wr)
{
	uint64_t first = stream->recvs_posted;
	unsigned count = (unsigned)(stream->protocol.received + STREAM_RECVS - first);
	int err;

	stream->recvs_posted += count;
	stream_unlock(stream);
	err = ibal__stream_post_recvs(stream, first, count);
	if (!err && wr)
		err = ibal_qp_post_send(stream->qp, wr);
	stream_lock(stream);
	/*
	 * If the QP has ended or is closing, its own callback will report that, after delivering
	 * the messages that it has received.
	 */
	if (err && err != -ENOTCONN && err != -ENODEV && err != -ESTALE)
		ibal__stream_end(stream, -EIO, "%s", ibal_last_error());
}

static bool send_messages(struct stream *stream)
{
	struct wire_message message;
	struct chain chain;

	chain.count = 0;
	while (chain.count + 2 <= CHAIN && send_room(stream) &&
	       ibal__protocol_next(&stream->protocol, send_room(stream) >= SEND_RESERVE + 2,
				   &message))
		append_message(stream, &chain, &message);
	if (chain.count)
		post(stream, chain.wrs);
	return chain.count != 0;
}

static bool fetch(struct stream *stream)
{
	struct ibv_send_wr wr = { .sg_list = NULL };
	struct ibv_sge sge;

	if (!send_room(stream) || !ibal__stream_fetch(stream, &wr, &sge))
		return false;
	if (wr.sg_list) {
		wr.wr_id = ++stream->sends_posted;
		post(stream, &wr);
	}
	return true;
}

static bool probe(struct stream *stream)
{
	struct ibv_send_wr wr;
	struct ibv_sge sge;

	if (!send_room(stream) || !ibal__stream_probe(stream, &wr, &sge))
		return false;
	stream->probe_id = wr.wr_id = ++stream->sends_posted;
	post(stream, &wr);
	return true;
}

/* Disconnects after the BYEs, but only once every send has completed: others could be lost. */
static bool hang_up(struct stream *stream)
{
	const struct protocol *protocol = &stream->protocol;

	if (!protocol->bye_sent || !protocol->bye_received || stream->hung_up ||
	    send_room(stream) < STREAM_SENDS)
		return false;
	stream->hung_up = true;
	stream_unlock(stream);
	ibal_qp_disconnect(stream->qp);
	stream_lock(stream);
	return true;
}

static bool repost_recvs(struct stream *stream)
{
	if (stream->recvs_posted == stream->protocol.received + STREAM_RECVS)
		return false;
	post(stream, NULL);
	return true;
}

static void serve(struct stream *stream)
{
	const struct protocol *protocol = &stream->protocol;

	ibal__stream_serve_reads(stream);
	if (stream->phase != PHASE_OPEN)
		return;
	ibal__stream_handle_offers(stream);
	ibal__stream_serve_writes(stream);
	ibal__stream_check_memory(stream);
	if (protocol->in.ended && protocol->out.ending)
		stream_start_timer(stream, TIMER_CLOSE, stream->attr.close_timeout_ms);
}

static bool step(struct stream *stream)
{
	return stream->phase == PHASE_OPEN &&
	       (send_messages(stream) || ibal__stream_offer(stream) || probe(stream) ||
		fetch(stream) || hang_up(stream) || repost_recvs(stream));
}

/*
 * Cleans up if on_log throws in the middle of a step. That step's messages count as sent but may
 * not have been, so the stream cannot continue.
 */
static void abandon_pumping(struct stream *const *pumping)
{
	struct stream *stream = *pumping;

	if (likely(!stream))
		return;
	stream_lock(stream);
	stream->pumping = false;
	ibal__stream_end(stream, -ECONNABORTED,
			 "on_log threw an exception while the stream posted");
	stream_schedule_delivery(stream);
	stream_unlock(stream);
}

void ibal__stream_pump(struct stream *stream)
{
	serve(stream);
	if (stream->pumping)
		return;
	struct stream *pumping ON_EXIT(abandon_pumping) = stream;

	stream->pumping = true;
	while (step(pumping))
		serve(stream);
	stream->pumping = false;
	pumping = NULL; /* NOLINT(clang-analyzer-deadcode.DeadStores): the cleanup reads it */
}
