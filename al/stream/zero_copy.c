/*
 * Zero-copy transfers. The writer registers its buffer and sends an OFFER. The reader registers its
 * own buffer, fetches the data with an RDMA read, and sends an ANSWER with the number of bytes that
 * it took. A short ANSWER also serves to decline an offer and to confirm a cancel. An operation is
 * reported only after its MRs are destroyed. Both ends work a few buffers ahead, so that
 * registration and round trips overlap the transfer.
 *
 * siw keeps responding to an RDMA read after the MR is deregistered, and queues the pages
 * themselves in TCP, not a copy. So on siw a write with an unanswered offer is reported only after
 * the QP is destroyed. The reader, in turn, trusts fetched bytes only after a probe, which is one
 * more RDMA read, has shown that the writer's QP still existed when they arrived.
 */
#include "al/stream/stream.h"

/* siw can fail a zero-length read, and its path for reads of up to 32 bytes has a race. */
#define PROBE_BYTES 64

static void on_deregistered(void *context)
{
	struct op *op = context;
	struct stream *stream = op->stream;

	stream_lock(stream);
	ibal__op_put(&stream->ops, op);
	stream_schedule_delivery(stream);
	stream_unlock(stream);
}

static void *address_of(const struct transfer *transfer)
{
	return (char *)transfer->op->iov[transfer->piece].iov_base + transfer->offset;
}

typedef bool plan_fn(struct stream *stream, struct transfer *transfer);

/*
 * Registers the buffer of a transfer that plan() has chosen. It drops the lock to do so, and
 * therefore returns true only if plan() still chooses the same transfer afterwards. If the
 * registration fails, the operation falls back to copying.
 */
static bool register_transfer(struct stream *stream, plan_fn *plan, struct transfer *transfer,
			      uint32_t *lkey, uint32_t *rkey)
{
	struct op *op = transfer->op;
	const struct ibal_mr_attr attr = {
		.obj = { .context = op,
			 .name = op->io.is_write ? "stream write" : "stream read",
			 .owner = stream->cq.obj,
			 .on_destroyed = on_deregistered },
		.addr = address_of(transfer),
		.length = transfer->length,
		.access = op->io.is_write ? stream->source_access : stream->sink_access,
	};
	struct transfer now;
	bool made;
	int err;

	/*
	 * One reference for this thread, and one for the MR, which can be destroyed before this
	 * thread has the lock again.
	 */
	op->refs += 2;
	stream_unlock(stream);
	err = ibal_mr_create(stream->pd, &attr, &transfer->mr);
	if (!err)
		err = ibal_mr_keys(transfer->mr, lkey, rkey);
	stream_lock(stream);

	made = !err && stream->phase == PHASE_OPEN && plan(stream, &now) && now.op == op &&
	       now.piece == transfer->piece && now.offset == transfer->offset &&
	       now.length == transfer->length;
	if (made)
		op->transfers++;
	else if (transfer->mr.obj)
		ibal_destroy(transfer->mr.obj);
	else
		op->refs--;
	if (err) {
		op->copy_only = true;
		stream->counters.failed_registrations++;
	}
	ibal__op_put(&stream->ops, op);
	if (err && err != -ESTALE) {
		stream_unlock(stream);
		ibal_log(stream, IBAL_LOG_INFO, "zero-copy failed, so it is copying instead: %s",
			 ibal_last_error());
		stream_lock(stream);
	}
	return made;
}

static struct op *end_transfer(const struct transfer *transfer, uint32_t moved)
{
	ibal_destroy(transfer->mr.obj);
	transfer->op->transfers--;
	op_advance(transfer->op, moved);
	return transfer->op;
}

/* The waiting operation after this one, or the first if it is NULL. */
static struct op *next_op(const struct op_queue *queue, const struct op *op)
{
	const struct list *next = op ? op->link.next : queue->waiting.next;

	return next == &queue->waiting ? NULL : container_of(next, struct op, link);
}

/* Chooses the bytes that follow the newest offer, or if none is open, the next to be written. */
static bool plan_offer(struct stream *stream, struct transfer *transfer)
{
	const struct protocol *protocol = &stream->protocol;

	if (!protocol_may_offer(protocol))
		return false;
	*transfer = (struct transfer){ .op = NULL };
	if (protocol_open_offers(protocol)) {
		const struct transfer *last =
			&stream->offered[(protocol->out.offers.made - 1) % WIRE_MAX_OFFERS];

		*transfer = (struct transfer){ .op = last->op,
					       .piece = last->piece,
					       .offset = last->offset + last->length };
		if (transfer->offset == last->op->iov[last->piece].iov_len)
			*transfer = (struct transfer){ .op = last->op, .piece = last->piece + 1 };
	}
	if (!transfer->op || transfer->piece == transfer->op->count) {
		struct op *op = next_op(&stream->ops.writes, transfer->op);

		if (!op)
			return false;
		*transfer = (struct transfer){ .op = op, .piece = op->at, .offset = op->offset };
	}
	if (!stream_would_offer(stream, transfer->op, transfer->piece))
		return false;
	transfer->length = (uint32_t)min_size(
		transfer->op->iov[transfer->piece].iov_len - transfer->offset, WIRE_MAX_OFFER);
	return true;
}

bool ibal__stream_offer(struct stream *stream)
{
	struct transfer transfer;
	uint32_t key = 0;

	if (!plan_offer(stream, &transfer))
		return false;
	if (register_transfer(stream, plan_offer, &transfer, NULL, &key)) {
		transfer.op->refs += stream->sends_after_dereg;
		stream->offered[stream->protocol.out.offers.made % WIRE_MAX_OFFERS] = transfer;
		ibal__protocol_offer(&stream->protocol, (uintptr_t)address_of(&transfer),
				     transfer.length, key);
	}
	return true;
}

static void retire_offer(struct stream *stream)
{
	struct outgoing *out = &stream->protocol.out;
	const struct transfer *transfer = &stream->offered[out->offers_retired % WIRE_MAX_OFFERS];
	uint32_t taken = offer_at(&out->offers, out->offers_retired++)->taken;
	struct op *op = end_transfer(transfer, taken);

	if (stream->sends_after_dereg)
		ibal__op_put(&stream->ops, op);
	stream->counters.written += taken;
	stream->counters.zero_copy_written += taken;
	/*
	 * Only the first waiting write was declined. A later one was skipped, and can be offered
	 * again.
	 */
	if (taken < transfer->length && !out->withdrawing &&
	    op == op_first(&stream->ops.writes.waiting))
		op->copy_only = true;
	if (op->io.bytes == op->length)
		ibal__op_finish(&stream->ops, op, 0);
	else if (op->stop && !op->transfers)
		ibal__op_finish(&stream->ops, op, op->stop);
	if (!protocol_open_offers(&stream->protocol))
		stream_stop_timer(stream, TIMER_WRITE_CANCEL);
}

void ibal__stream_abandon_offers(struct stream *stream)
{
	const struct outgoing *out = &stream->protocol.out;

	for (uint32_t i = out->offers_retired; stream->sends_after_dereg && i != out->offers.made;
	     i++)
		ibal__op_put(&stream->ops, stream->offered[i % WIRE_MAX_OFFERS].op);
}

/* Pairs the next waiting read with the next offered bytes, once the ring has no unread data. */
static bool plan_fetch(struct stream *stream, struct transfer *transfer)
{
	const struct offer *offer = ibal__protocol_unclaimed(&stream->protocol);
	uint32_t under_way = stream->fetches_posted - stream->fetches_done;
	const struct transfer *last =
		&stream->fetches[(stream->fetches_posted - 1) % STREAM_FETCHES];
	struct op *op;

	if (!offer || under_way == STREAM_FETCHES || protocol_unread(&stream->protocol))
		return false;
	op = next_op(&stream->ops.reads, under_way ? last->op : NULL);
	if (op)
		*transfer = (struct transfer){
			.op = op,
			.length = (uint32_t)min_size(op->iov[0].iov_len,
						     offer->length - offer->claimed),
		};
	return op != NULL;
}

/* A fetch costs a registration and a round trip, which is not worthwhile for a small read. */
static bool should_decline(struct stream *stream)
{
	size_t threshold = stream->attr.zero_copy_threshold;
	const struct offer *offer = ibal__protocol_unclaimed(&stream->protocol);
	struct transfer transfer;

	if (stream->closing || threshold == IBAL_STREAM_ALWAYS_COPY)
		return true;
	return offer && plan_fetch(stream, &transfer) &&
	       (transfer.op->copy_only ||
		transfer.op->iov[0].iov_len < min_size(threshold, offer->length - offer->claimed));
}

void ibal__stream_handle_offers(struct stream *stream)
{
	struct protocol *protocol = &stream->protocol;

	while (protocol->out.offers_retired != protocol->out.offers.answered)
		retire_offer(stream);
	if (protocol->in.offers.answered != protocol->in.offers.made && should_decline(stream))
		protocol->in.offers.stopped = true;
}

/* Builds an RDMA read of the first "length" bytes of a fetch. */
static void describe_read(const struct transfer *fetch, uint32_t length, struct ibv_send_wr *wr,
			  struct ibv_sge *sge)
{
	*sge = (struct ibv_sge){ (uintptr_t)address_of(fetch), length, fetch->lkey };
	*wr = (struct ibv_send_wr){
		.sg_list = sge,
		.num_sge = 1,
		.opcode = IBV_WR_RDMA_READ,
		.send_flags = IBV_SEND_SIGNALED,
		.wr.rdma = { .remote_addr = fetch->source, .rkey = fetch->rkey },
	};
}

/* If it has filled in wr, the caller posts that. */
bool ibal__stream_fetch(struct stream *stream, struct ibv_send_wr *wr, struct ibv_sge *sge)
{
	struct offer *offer;
	struct transfer transfer;

	if (!plan_fetch(stream, &transfer))
		return false;
	if (!register_transfer(stream, plan_fetch, &transfer, &transfer.lkey, NULL))
		return true;
	offer = ibal__protocol_unclaimed(&stream->protocol);
	transfer.source = offer->address + offer->claimed;
	transfer.rkey = offer->key;
	describe_read(&transfer, transfer.length, wr, sge);
	offer->claimed += transfer.length;
	stream->fetches[stream->fetches_posted++ % STREAM_FETCHES] = transfer;
	return true;
}

/* The probe rereads the start of the newest fetch that has arrived. */
bool ibal__stream_probe(struct stream *stream, struct ibv_send_wr *wr, struct ibv_sge *sge)
{
	const struct transfer *newest =
		&stream->fetches[(stream->fetches_arrived - 1) % STREAM_FETCHES];

	if (stream->probe_id || stream->fetches_probed == stream->fetches_arrived)
		return false;
	stream->fetches_probed = stream->fetches_arrived;
	describe_read(newest, min_u32(newest->length, PROBE_BYTES), wr, sge);
	return true;
}

static void finish_fetch(struct stream *stream)
{
	const struct transfer *transfer = &stream->fetches[stream->fetches_done++ % STREAM_FETCHES];

	ibal__protocol_fetched(&stream->protocol, transfer->length);
	stream->counters.read += transfer->length;
	stream->counters.zero_copy_read += transfer->length;
	ibal__op_finish(&stream->ops, end_transfer(transfer, transfer->length), 0);
	for (uint32_t i = stream->fetches_done; i != stream->fetches_posted; i++) {
		if (stream->fetches[i % STREAM_FETCHES].op->stop)
			return;
	}
	stream_stop_timer(stream, TIMER_READ_CANCEL);
}

void ibal__stream_fetched(struct stream *stream, uint64_t id)
{
	if (id == stream->probe_id) {
		stream->probe_id = 0;
	} else {
		stream->fetches_arrived++;
		if (stream->peer.wants_probes)
			return;
		stream->fetches_probed++;
	}
	while (stream->fetches_done != stream->fetches_probed)
		finish_fetch(stream);
}
