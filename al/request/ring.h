/*
 * The records of a send or receive queue: a ring, and four sequence numbers that only grow.
 *
 *	retired <= head <= done <= tail
 *
 * Requests below tail have been posted, and those below done have finished. Those below head
 * have been handed to the user, which makes room for new posts. For those below retired the
 * callback has returned, which releases their MRs. The ring is one BATCH longer than the depth, so
 * a callback can read its completions in place while it posts again.
 *
 * The ring has no lock. One thread at a time may post, while one other at a time does all the rest.
 */
#ifndef AL_REQUEST_RING_H
#define AL_REQUEST_RING_H

#include "al/request/record.h"

#define RING_SEQ_SHIFT 25
#define RING_WR_ID_STEP (UINT64_C(1) << RING_SEQ_SHIFT)
#define RING_MAX_QUEUES (UINT32_C(1) << (RING_SEQ_SHIFT - WR_ID_KIND_BITS))
/* From ibal__ring_complete(): the completion is a duplicate or stale, and has been ignored. */
#define RING_STALE (-1)

/*
 * For tracing a completion: the address of a request's first SGE, and its sequence number plus 1.
 */
struct ring_note {
	uint64_t seq, addr;
};

struct ring {
	uint64_t done;
	_Atomic uint64_t head, retired, tail;
	struct ibv_wc *records;
	uint32_t mask, depth;
	uint64_t tag;	      /* the low bits of its device wr_ids */
	uint32_t early_count; /* requests that have finished while an earlier one has not */
	bool ordered;	      /* the device finishes requests in the order of their posting */

	bool *early;			 /* for each record */
	struct ring_note *_Atomic notes; /* for each record, once a post has been traced */
	uint64_t first;			 /* its first sequence number */
	_Atomic uint64_t errors;
};

static ALWAYS_INLINE struct ibv_wc *ring_record(const struct ring *ring, uint64_t seq)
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

/* Whether completions have been handed to a callback that has not yet returned. */
static ALWAYS_INLINE bool ring_is_in_callback(const struct ring *ring)
{
	return load_relaxed(&ring->retired) != load_relaxed(&ring->head);
}

/* -ENOMEM. A depth of 0 gives a ring that only counts. */
int ibal__ring_init(struct ring *ring, uint32_t depth, bool ordered);
/*
 * Call before the first post. Sequence numbers continue from those of the last queue that had this
 * index, so that its stale completions match nothing.
 */
void ibal__ring_start(struct ring *ring, enum wr_id_kind kind, uint32_t index, uint64_t first);
/* Also before the first post: fills in what all of the records have in common. */
void ibal__ring_label(struct ring *ring, uint32_t qp_num);
void ibal__ring_free(struct ring *ring);

/* For the posting thread: saves the address for tracing. If out of memory, it is not saved. */
void ibal__ring_note(struct ring *ring, uint64_t seq, uint64_t addr);
/* For a request that has finished and has not retired; 0 if none was noted. */
uint64_t ibal__ring_noted(const struct ring *ring, uint64_t seq);

/* Finishes as flushed every unfinished request from seq onwards. The device must not have them. */
void ibal__ring_flush(struct ring *ring, uint64_t seq);
/* Changes the successes that have not been handed to the user into flush errors. */
void ibal__ring_void(struct ring *ring);
/*
 * Records any one completion from the device. Returns RING_STALE, IBV_WC_SUCCESS, or the status
 * with which the queue has failed.
 */
int ibal__ring_complete(struct ring *ring, const struct ibv_wc *wc);

/* How many requests one wr_id is beyond another; huge if their tags differ. */
static ALWAYS_INLINE uint64_t ring_distance(uint64_t wr_id, uint64_t from)
{
	const uint64_t difference = wr_id - from;

	return difference >> RING_SEQ_SHIFT | difference << (64 - RING_SEQ_SHIFT);
}

/*
 * The fast path: records completions from wc onwards for as long as they are successes of this
 * ring, in order. Returns the first one that it did not record, which is for ibal__ring_complete()
 * or for another ring; or end.
 */
static ALWAYS_INLINE const struct ibv_wc *ring_complete_run(struct ring *ring,
							    const struct ibv_wc *wc,
							    const struct ibv_wc *end,
							    const bool is_receive)
{
	const uint64_t tail = load_acquire(&ring->tail);
	uint64_t done = ring->done, wr_id = ring_wr_id(ring, done);

	if (unlikely(wc->status != IBV_WC_SUCCESS) || unlikely(done == tail) ||
	    unlikely(ring->early_count))
		return wc;
	if (unlikely(wc->wr_id != wr_id)) {
		/* A send's success implies that the unsignaled sends before it succeeded too. */
		if (is_receive || ring_distance(wc->wr_id, wr_id) >= tail - done || !ring->ordered)
			return wc;
		done += ring_distance(wc->wr_id, wr_id);
		wr_id = wc->wr_id;
	}
	do {
		if (is_receive)
			record_receive(ring_record(ring, done), wc);
		done++;
		wr_id += RING_WR_ID_STEP;
	} while (++wc != end && wc->wr_id == wr_id && likely(wc->status == IBV_WC_SUCCESS) &&
		 likely(done != tail));
	ring->done = done;
	return wc;
}

/* Moves the head over silent requests that have finished. */
static ALWAYS_INLINE void ring_skip_silent(struct ring *ring)
{
	const uint64_t done = ring->done;
	uint64_t seq = load_relaxed(&ring->head);

	while (seq != done) {
		const struct ibv_wc *const from = ring_record(ring, seq);
		const struct ibv_wc *const end =
			from + min_size(done - seq, ring->mask + 1 - (seq & ring->mask));
		const struct ibv_wc *record = from;

		while (record->status == RECORD_SILENT && ++record != end)
			;
		seq += (uint64_t)(record - from);
		if (record != end)
			break;
	}
	store_release(&ring->head, seq);
}

/*
 * Returns the next completions in place, at most "room" and at most a BATCH. They stay valid until
 * the head moves again. At least one must be ready, and none may be silent.
 */
static ALWAYS_INLINE const struct ibv_wc *ring_take_in_place(struct ring *ring, int room,
							     int *count)
{
	const uint64_t head = load_relaxed(&ring->head), index = head & ring->mask;
	uint64_t taken = ring->done - head;

	if (unlikely(taken > 1))
		taken = min_size(min_size(taken, min_u32((uint32_t)room, BATCH)),
				 ring->mask + 1 - index);
	store_release(&ring->head, head + taken);
	*count = (int)taken;
	return &ring->records[index];
}

/*
 * Copies out up to room results that are not silent, and returns how many. Some request must have
 * finished, and room is at least 1. addrs may be NULL.
 */
static ALWAYS_INLINE int ring_take(struct ring *ring, struct ibv_wc *wc, uint64_t *addrs, int room)
{
	const struct ibv_wc *const records = ring->records;
	const uint64_t mask = ring->mask, end = ring->done;
	uint64_t seq = load_relaxed(&ring->head);
	int count = 0;

	do {
		const uint64_t index = seq++ & mask;

		if (unlikely(records[index].status == RECORD_SILENT))
			continue;
		if (addrs)
			addrs[count] = ibal__ring_noted(ring, seq - 1);
		wc[count++] = records[index];
	} while (seq != end && count != room);
	/* Only after this store may a post overwrite the records. */
	store_release(&ring->head, seq);
	return count;
}

#endif
