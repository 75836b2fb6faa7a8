#include "al/request/ring.h"

#include <errno.h>
#include <stdlib.h>

_Static_assert(sizeof(struct record) == CACHE_LINE, "a record should be one cache line");

int ibal__ring_init(struct ring *ring, uint32_t depth, bool ordered)
{
	const size_t count = round_up_pow2(depth);

	ring->depth = depth;
	ring->mask = (uint32_t)count - 1;
	ring->ordered = ordered;
	/* calloc() leaves the pages of a deep ring untouched. The extra record is for alignment. */
	ring->memory = calloc(count + 1, sizeof(struct record));
	ring->records = (struct record *)round_up_to_line((uintptr_t)ring->memory);
	return ring->memory ? 0 : -ENOMEM;
}

/* Only a send's success says anything of the requests before it, and only if they keep order. */
static bool success_covers_earlier(const struct ring *ring)
{
	return ring->ordered && (ring->tag & WR_ID_KIND_MASK) == WR_ID_SEND;
}

/* Moves done over the requests that had finished early. */
static void catch_up(struct ring *ring)
{
	for (; ring->early && ring_record(ring, ring->done)->early; ring->early--)
		ring_record(ring, ring->done++)->early = false;
	if (ring->early)
		ring->reach = 0;
	else
		ring->reach = success_covers_earlier(ring) ? ring->depth : 1;
}

void ibal__ring_start(struct ring *ring, enum wr_id_kind kind, uint32_t index, uint64_t first)
{
	ring->tag = index << WR_ID_KIND_BITS | (uint32_t)kind;
	ring->first = ring->done = first;
	store_relaxed(&ring->tail, first);
	store_relaxed(&ring->head, first);
	store_relaxed(&ring->retired, first);
	catch_up(ring);
}

void ibal__ring_free(struct ring *ring)
{
	free(ring->memory);
}

static void finish(struct ring *ring, struct record *record)
{
	record->early = true;
	ring->early++;
	if (record->wc.status != IBV_WC_SUCCESS)
		counter_add(&ring->errors, 1);
}

/* For requests that will get no completion of their own. */
static void finish_range(struct ring *ring, uint64_t from, uint64_t to, bool succeeded)
{
	for (uint64_t seq = from; seq != to; seq++) {
		struct record *record = ring_record(ring, seq);

		if (record->early)
			continue;
		if (!succeeded)
			record_fail(record, IBV_WC_WR_FLUSH_ERR, 0);
		finish(ring, record);
	}
}

int ibal__ring_complete_unusual(struct ring *ring, uint64_t seq, const struct ibv_wc *wc)
{
	struct record *record = ring_record(ring, seq);
	enum ibv_wc_status outcome = wc->status;

	if (record->early)
		return RING_STALE;
	if (ring->ordered && seq != ring->done) {
		/* The earlier requests are over. A failure can have cut any of them short. */
		const bool proven = outcome == IBV_WC_SUCCESS && success_covers_earlier(ring);

		finish_range(ring, ring->done, seq, proven);
		/* The device has lost a receive's completion, and so a message. */
		if (outcome == IBV_WC_SUCCESS && !proven)
			outcome = IBV_WC_GENERAL_ERR;
	}
	record_complete(record, wc);
	finish(ring, record);
	catch_up(ring);
	return (int)outcome;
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
		struct record *record = ring_record(ring, seq);

		if (record->wc.status == IBV_WC_SUCCESS) {
			record_fail(record, IBV_WC_WR_FLUSH_ERR, 0);
			counter_add(&ring->errors, 1);
		}
	}
}
