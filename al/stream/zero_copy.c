/*
 * Zero-copy. A writer registers its buffer and offers it; the reader registers its own, fetches by
 * RDMA read, and answers with the bytes that it took. That one answer also serves to decline and
 * to confirm a cancel. An operation is held until its MRs are destroyed. Both ends work a few
 * buffers ahead, so that registering and round trips overlap the transfer.
 *
 * siw goes on answering a read after its MR has gone, and leaves the pages themselves in TCP's
 * queue. So there an unanswered offer holds its write until the QP has gone, and the reader
 * believes fetched bytes only once a probe, one more read, has shown that the QP outlived their
 * arrival.
 */
#include "al/stream/stream.h"

/* siw can fail a read of no bytes, and answers one of up to 32 by a path that has a race. */
#define PROBE_BYTES 64

static void on_deregistered(void *context)
{
	struct op *op = context;
	struct stream *stream = op->stream;

	stream_lock(stream);
	ibal__op_release(&stream->ops, op);
	ibal__stream_leave(stream);
}

static void *address_of(const struct loan *loan)
{
	return (char *)loan->op->iov[loan->piece].iov_base + loan->offset;
}

typedef bool plan_fn(struct stream *stream, struct loan *loan);

/*
 * Registers the loan that plan() has given. Unlocks, so the loan is made only if plan() then still
 * gives the same. If the memory cannot be registered, the operation is copied.
 */
static bool borrow(struct stream *stream, plan_fn *plan, struct loan *loan, uint32_t *lkey,
		   uint32_t *rkey)
{
	struct op *op = loan->op;
	const struct ibal_mr_attr attr = {
		.obj = { .context = op,
			 .name = op->io.is_write ? "stream write" : "stream read",
			 .owner = stream->cq.obj,
			 .on_destroyed = on_deregistered },
		.addr = address_of(loan),
		.length = loan->length,
		.access = op->io.is_write ? stream->source_access : stream->sink_access,
	};
	struct loan now;
	bool made;
	int err;

	/* One for the MR, which can be gone before this thread has the lock again. */
	op->holds += 2;
	stream_unlock(stream);
	err = ibal_mr_create(stream->pd, &attr, &loan->mr);
	if (!err)
		err = ibal_mr_keys(loan->mr, lkey, rkey);
	if (err && err != -ESTALE)
		ibal_log(stream, IBAL_LOG_INFO, "copying instead: %s", ibal_last_error());
	stream_lock(stream);

	made = !err && stream->phase == PHASE_OPEN && plan(stream, &now) && now.op == op &&
	       now.piece == loan->piece && now.offset == loan->offset && now.length == loan->length;
	if (made)
		op->loans++;
	else if (loan->mr.obj)
		ibal_destroy(loan->mr.obj);
	else
		op->holds--;
	if (err) {
		op->copy_only = true;
		stream->counters.failed_registrations++;
	}
	ibal__op_release(&stream->ops, op);
	return made;
}

static struct op *repay(const struct loan *loan, uint32_t moved)
{
	ibal_destroy(loan->mr.obj);
	loan->op->loans--;
	op_advance(loan->op, moved);
	return loan->op;
}

/* The waiting operation after this one, or the first if it is NULL. */
static struct op *next_op(const struct lane *lane, const struct op *op)
{
	const struct list *next = op ? op->link.next : lane->waiting.next;

	return next == &lane->waiting ? NULL : container_of(next, struct op, link);
}

bool ibal__stream_would_lend(const struct stream *stream, const struct op *write, int piece)
{
	return piece < write->count &&
	       write->iov[piece].iov_len >= stream->attr.zero_copy_threshold &&
	       stream->peer.takes_offers && !write->copy_only;
}

/* The bytes that follow the newest offer, or with none, the next to be written. */
static bool plan_offer(struct stream *stream, struct loan *loan)
{
	const struct protocol *protocol = &stream->protocol;

	if (!protocol_may_offer(protocol))
		return false;
	*loan = (struct loan){ .op = NULL };
	if (protocol_lent(protocol)) {
		const struct loan *last =
			&stream->lent[(protocol->out.offers.made - 1) % WIRE_MAX_OFFERS];

		*loan = (struct loan){ .op = last->op,
				       .piece = last->piece,
				       .offset = last->offset + last->length };
		if (loan->offset == last->op->iov[last->piece].iov_len)
			*loan = (struct loan){ .op = last->op, .piece = last->piece + 1 };
	}
	if (!loan->op || loan->piece == loan->op->count) {
		struct op *op = next_op(&stream->ops.writes, loan->op);

		if (!op)
			return false;
		*loan = (struct loan){ .op = op, .piece = op->at, .offset = op->offset };
	}
	if (!ibal__stream_would_lend(stream, loan->op, loan->piece))
		return false;
	loan->length = (uint32_t)min_size(loan->op->iov[loan->piece].iov_len - loan->offset,
					  WIRE_MAX_OFFER);
	return true;
}

bool ibal__stream_lend(struct stream *stream)
{
	struct loan loan;
	uint32_t key = 0;

	if (!plan_offer(stream, &loan))
		return false;
	if (borrow(stream, plan_offer, &loan, NULL, &key)) {
		loan.op->holds += stream->lends_loosely;
		stream->lent[stream->protocol.out.offers.made % WIRE_MAX_OFFERS] = loan;
		ibal__protocol_offer(&stream->protocol, (uintptr_t)address_of(&loan), loan.length,
				     key);
	}
	return true;
}

static void settle_own_offer(struct stream *stream)
{
	struct outgoing *out = &stream->protocol.out;
	const struct loan *loan = &stream->lent[out->offers_settled % WIRE_MAX_OFFERS];
	uint32_t taken = offer_at(&out->offers, out->offers_settled++)->taken;
	struct op *op = repay(loan, taken);

	if (stream->lends_loosely)
		ibal__op_release(&stream->ops, op);
	stream->counters.written += taken;
	stream->counters.zero_copy_written += taken;
	/* A write further back has only lost its turn, and has not been declined. */
	if (taken < loan->length && !out->withdrawing &&
	    op == op_first(&stream->ops.writes.waiting))
		op->copy_only = true;
	if (op->io.bytes == op->length)
		ibal__op_finish(&stream->ops, op, 0);
	else if (op->stop && !op->loans)
		ibal__op_finish(&stream->ops, op, op->stop);
	if (!protocol_lent(&stream->protocol))
		stream->alarms[ALARM_WRITE_CANCEL] = 0;
}

void ibal__stream_write_off_offers(struct stream *stream)
{
	const struct outgoing *out = &stream->protocol.out;

	for (uint32_t i = out->offers_settled; stream->lends_loosely && i != out->offers.made; i++)
		ibal__op_release(&stream->ops, stream->lent[i % WIRE_MAX_OFFERS].op);
}

/* The next read and the next offered bytes, once all that came before the offers has been read. */
static bool plan_fetch(struct stream *stream, struct loan *loan)
{
	const struct offer *offer = ibal__protocol_unclaimed(&stream->protocol);
	uint32_t under_way = stream->fetches_posted - stream->fetches_done;
	const struct loan *last = &stream->fetches[(stream->fetches_posted - 1) % STREAM_FETCHES];
	struct op *op;

	if (!offer || under_way == STREAM_FETCHES || protocol_unread(&stream->protocol))
		return false;
	op = next_op(&stream->ops.reads, under_way ? last->op : NULL);
	if (op)
		*loan = (struct loan){
			.op = op,
			.length = (uint32_t)min_size(op->iov[0].iov_len,
						     offer->length - offer->claimed),
		};
	return op != NULL;
}

/* A fetch costs a registration and a round trip, which a small read does not repay. */
static bool should_decline(struct stream *stream)
{
	size_t threshold = stream->attr.zero_copy_threshold;
	const struct offer *offer = ibal__protocol_unclaimed(&stream->protocol);
	struct loan loan;

	if (stream->closing || threshold == IBAL_STREAM_ALWAYS_COPY)
		return true;
	return offer && plan_fetch(stream, &loan) &&
	       (loan.op->copy_only ||
		loan.op->iov[0].iov_len < min_size(threshold, offer->length - offer->claimed));
}

void ibal__stream_settle_offers(struct stream *stream)
{
	struct protocol *protocol = &stream->protocol;

	while (protocol->out.offers_settled != protocol->out.offers.answered)
		settle_own_offer(stream);
	if (protocol->in.offers.answered != protocol->in.offers.made && should_decline(stream))
		protocol->in.offers.stopped = true;
}

/* A read of a fetch's first bytes. */
static void describe_read(const struct loan *fetch, uint32_t length, struct ibv_send_wr *wr,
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
	struct loan loan;

	if (!plan_fetch(stream, &loan))
		return false;
	if (!borrow(stream, plan_fetch, &loan, &loan.lkey, NULL))
		return true;
	offer = ibal__protocol_unclaimed(&stream->protocol);
	loan.source = offer->address + offer->claimed;
	loan.rkey = offer->key;
	describe_read(&loan, loan.length, wr, sge);
	offer->claimed += loan.length;
	stream->fetches[stream->fetches_posted++ % STREAM_FETCHES] = loan;
	return true;
}

/* It reads the start of the newest again. */
bool ibal__stream_probe(struct stream *stream, struct ibv_send_wr *wr, struct ibv_sge *sge)
{
	const struct loan *newest =
		&stream->fetches[(stream->fetches_arrived - 1) % STREAM_FETCHES];

	if (stream->probe_id || stream->fetches_probed == stream->fetches_arrived)
		return false;
	stream->fetches_probed = stream->fetches_arrived;
	describe_read(newest, min_u32(newest->length, PROBE_BYTES), wr, sge);
	return true;
}

static void finish_fetch(struct stream *stream)
{
	const struct loan *loan = &stream->fetches[stream->fetches_done++ % STREAM_FETCHES];

	ibal__protocol_fetched(&stream->protocol, loan->length);
	stream->counters.read += loan->length;
	stream->counters.zero_copy_read += loan->length;
	ibal__op_finish(&stream->ops, repay(loan, loan->length), 0);
	for (uint32_t i = stream->fetches_done; i != stream->fetches_posted; i++) {
		if (stream->fetches[i % STREAM_FETCHES].op->stop)
			return;
	}
	stream->alarms[ALARM_READ_CANCEL] = 0;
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
