#include "al/request/ring.h"

#include <errno.h>
#include <stdlib.h>

int ibal__ring_init(struct ring *ring, uint32_t depth, bool ordered, struct slabs *slabs)
{
	const size_t count = depth ? round_up_pow2(depth + BATCH) : 1;

	ring->depth = depth;
	ring->mask = (uint32_t)count - 1;
	ring->ordered = ordered;
	ring->records = ibal__slab_alloc(slabs, 0, count * (sizeof(*ring->records) + sizeof(bool)));
	return ring->records ? 0 : -ENOMEM;
}

void ibal__ring_start(struct ring *ring, enum wr_id_kind kind, uint32_t index, uint64_t first)
{
	ring->tag = index << WR_ID_KIND_BITS | (uint32_t)kind;
	ring->done = first;
	store_relaxed(&ring->lone, first - 1);
	store_relaxed(&ring->tail, first);
	store_relaxed(&ring->head, first);
	store_relaxed(&ring->retired, first);
}

void ibal__ring_label(struct ring *ring, uint32_t qp_num)
{
	const struct ibv_wc label = { .opcode = ring->tag & WR_ID_RECV ? IBV_WC_RECV : IBV_WC_SEND,
				      .qp_num = qp_num };

	for (uint64_t i = 0; i <= ring->mask; i++)
		ring->records[i] = label;
	ring->lone_record = label;
}

void ibal__ring_free(struct ring *ring)
{
	ibal__slab_free(ring->records);
	free(ring->notes);
}

void ibal__ring_note(struct ring *ring, uint64_t seq, uint64_t addr)
{
	if (!ring->notes)
		ring->notes = calloc((size_t)ring->mask + 1, sizeof(struct ring_note));
	if (ring->notes)
		ring->notes[seq & ring->mask] = (struct ring_note){ seq + 1, addr };
}

uint64_t ibal__ring_noted(const struct ring *ring, uint64_t seq)
{
	const struct ring_note *notes = ring->notes;

	return notes && notes[seq & ring->mask].seq == seq + 1 ? notes[seq & ring->mask].addr : 0;
}

/* The flags follow the records. */
static bool *early_flag(const struct ring *ring, uint64_t seq)
{
	return (bool *)(ring->records + ring->mask + 1) + (seq & ring->mask);
}

/* Advances "done" over the requests that finished out of order. */
static void catch_up(struct ring *ring)
{
	for (; ring->early_count && *early_flag(ring, ring->done); ring->early_count--)
		*early_flag(ring, ring->done++) = false;
}

static void finish(struct ring *ring, uint64_t seq, bool failed)
{
	*early_flag(ring, seq) = true;
	ring->early_count++;
	counter_add(&ring->errors, failed);
}

/* For requests that will get no completion of their own. */
static void finish_range(struct ring *ring, uint64_t from, uint64_t to, bool succeeded)
{
	for (uint64_t seq = from; seq != to; seq++) {
		if (*early_flag(ring, seq))
			continue;
		if (!succeeded)
			record_fail(ring_record(ring, seq), IBV_WC_WR_FLUSH_ERR, 0);
		finish(ring, seq, !succeeded);
	}
}

int ibal__ring_complete(struct ring *ring, const struct ibv_wc *wc)
{
	const uint64_t ahead = ring_distance(wc->wr_id, ring_wr_id(ring, ring->done));
	const uint64_t seq = ring->done + ahead;
	const bool is_receive = ring->tag & WR_ID_RECV, succeeded = wc->status == IBV_WC_SUCCESS;
	const bool overtakes = ring->ordered && ahead;

	if (ahead >= load_acquire(&ring->tail) - ring->done || *early_flag(ring, seq))
		return RING_STALE;
	/*
	 * The earlier requests will get no completion. If this one failed, any of them may have
	 * too.
	 */
	if (overtakes)
		finish_range(ring, ring->done, seq, succeeded && !is_receive);
	record_complete(ring_record(ring, seq), wc, is_receive);
	finish(ring, seq, !succeeded);
	catch_up(ring);
	/* If the device skipped a receive, a message has been lost, so fail the queue. */
	return (int)(succeeded && overtakes && is_receive ? IBV_WC_GENERAL_ERR : wc->status);
}

void ibal__ring_retract(struct ring *ring, uint64_t seq)
{
	if (load_relaxed(&ring->lone) == seq)
		store_relaxed(&ring->lone, seq - 1);
	store_relaxed(&ring->tail, seq);
}

void ibal__ring_flush(struct ring *ring, uint64_t seq)
{
	/* A failure of a later request may have finished some of them. */
	finish_range(ring, seq > ring->done ? seq : ring->done, load_acquire(&ring->tail), false);
	catch_up(ring);
}

void ibal__ring_void(struct ring *ring)
{
	for (uint64_t seq = load_relaxed(&ring->head); seq != ring->done; seq++) {
		struct ibv_wc *record = ring_record(ring, seq);

		if (record->status == IBV_WC_SUCCESS) {
			record_fail(record, IBV_WC_WR_FLUSH_ERR, 0);
			counter_add(&ring->errors, 1);
		}
	}
}
