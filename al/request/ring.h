/*
 * The records of a send or receive queue: a ring, and four sequence numbers that only grow.
 *
 *	retired <= head <= done <= tail
 *
 * Requests below tail have been posted, and those below done have finished. Below head their
 * results have been copied out, which frees their records. Below retired their handlers have
 * returned, which frees their MRs.
 *
 * The ring has no lock. One thread at a time may post, and beside it one at a time may do the rest.
 */
#ifndef AL_REQUEST_RING_H
#define AL_REQUEST_RING_H

#include "al/request/record.h"

#define RING_SEQ_SHIFT 25
#define RING_MAX_QUEUES (UINT32_C(1) << (RING_SEQ_SHIFT - WR_ID_KIND_BITS))
/* From ring_complete(): the completion is doubled or late, and has been ignored. */
#define RING_STALE (-1)

struct ring {
	struct record *records;
	uint32_t mask, depth;
	uint32_t tag; /* the low bits of its device wr_ids */
	/* How many requests one success may finish on the inline path; 0 while any is early. */
	uint32_t reach;
	_Atomic uint64_t tail, head, retired;
	uint64_t done;

	uint32_t early; /* records with that flag */
	bool ordered;	/* the device finishes requests in the order of their posting */
	uint64_t first; /* the number at which it began */
	_Atomic uint64_t errors;
	void *memory;
};

static ALWAYS_INLINE struct record *ring_record(const struct ring *ring, uint64_t seq)
{
	return &ring->records[seq & ring->mask];
}

static ALWAYS_INLINE uint64_t ring_wr_id(const struct ring *ring, uint64_t seq)
{
	return (seq << RING_SEQ_SHIFT) + ring->tag;
}

/* For the poster: how many more requests the depth allows. */
static ALWAYS_INLINE uint64_t ring_room(const struct ring *ring, uint64_t tail)
{
	return load_acquire(&ring->head) + ring->depth - tail;
}

/* Whether the device still has some of the requests. */
static inline bool ring_is_pending(const struct ring *ring)
{
	return ring->done != load_acquire(&ring->tail);
}

/* -ENOMEM. A depth of 0 gives a ring that only counts. */
int ibal__ring_init(struct ring *ring, uint32_t depth, bool ordered);
/* Before the first post. Numbers go on from those of the last queue to have had that index. */
void ibal__ring_start(struct ring *ring, enum wr_id_kind kind, uint32_t index, uint64_t first);
void ibal__ring_free(struct ring *ring);

/* Finishes as flushed every unfinished request from seq onwards. The device must not have them. */
void ibal__ring_flush(struct ring *ring, uint64_t seq);
/* Turns the successes that have not been copied out into flushes. */
void ibal__ring_void(struct ring *ring);
/* The rest of ring_complete(): failures, and completions that come out of order. */
int ibal__ring_complete_unusual(struct ring *ring, uint64_t seq, const struct ibv_wc *wc);

/*
 * Enters one of the device's completions. Returns RING_STALE, IBV_WC_SUCCESS, or the status with
 * which the queue has failed.
 */
static ALWAYS_INLINE int ring_complete(struct ring *ring, const struct ibv_wc *wc)
{
	const uint64_t done = ring->done, difference = wc->wr_id - ring_wr_id(ring, done);
	/* The rotation makes a huge number of any difference in the tag. */
	const uint64_t ahead = difference >> RING_SEQ_SHIFT | difference << (64 - RING_SEQ_SHIFT);

	if (unlikely(ahead >= load_acquire(&ring->tail) - done))
		return RING_STALE;
	if (unlikely(wc->status != IBV_WC_SUCCESS) || unlikely(ahead >= ring->reach))
		return ibal__ring_complete_unusual(ring, done + ahead, wc);
	record_complete(ring_record(ring, done), wc);
	ring->done = done + ahead + 1;
	return IBV_WC_SUCCESS;
}

/* Moves the head over silent requests that have finished. */
static ALWAYS_INLINE void ring_skip_silent(struct ring *ring)
{
	const struct record *const records = ring->records;
	const uint64_t done = ring->done, mask = ring->mask;
	uint64_t seq = load_relaxed(&ring->head);

	while (seq != done && records[seq & mask].silent)
		seq++;
	store_release(&ring->head, seq);
}

/*
 * Copies out up to room results, of requests below end, and returns how many. end is past the head
 * and at most done, and room is at least 1. addrs may be NULL.
 */
static ALWAYS_INLINE int ring_take(struct ring *ring, uint64_t end, uint32_t qp_num,
				   struct ibv_wc *wc, uint64_t *addrs, int room)
{
	const struct record *const records = ring->records;
	const uint64_t mask = ring->mask;
	uint64_t seq = load_relaxed(&ring->head);
	int count = 0;

	do {
		const struct record *record = &records[seq++ & mask];

		if (unlikely(record->silent))
			continue;
		if (addrs)
			addrs[count] = record->addr;
		record_copy_out(record, qp_num, wc++);
		count++;
	} while (seq != end && count != room);
	/* Only now may a poster write over the records. */
	store_release(&ring->head, seq);
	return count;
}

#endif
