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
 * With many queues, most have one send outstanding at a time, and walking round each one's array
 * would miss the cache on every post. So a single send that finds the ring empty has its record in
 * the struct itself. It is the ring's "lone" request, and is the oldest for as long as it is there.
 *
 * The ring has no lock. One thread at a time may post, while one other at a time does all the rest.
 */
#ifndef AL_REQUEST_RING_H
#define AL_REQUEST_RING_H

#include "al/request/record.h"
#include "complib/slab.h"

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
	_Atomic uint64_t lone; /* the sequence number of the last request to have lone_record */
	struct ibv_wc *records;
	uint32_t mask, depth;
	uint32_t tag;	      /* the low bits of its device wr_ids */
	uint32_t early_count; /* requests that have finished while an earlier one has not */
	struct ibv_wc lone_record;
	bool ordered; /* the device finishes requests in the order of their posting */
	struct ring_note *_Atomic notes; /* for each record, once a post has been traced */
	_Atomic uint64_t errors;
};

/* The record of any request but the lone one. */
static ALWAYS_INLINE struct ibv_wc *ring_place(const struct ring *ring, uint64_t seq)
{
	return &ring->records[seq & ring->mask];
}

/* How many records there are from that one to the end of the array. */
static ALWAYS_INLINE uint64_t ring_until_wrap(const struct ring *ring, uint64_t seq)
{
	return (~seq & ring->mask) + 1;
}

/* The record of a request that has been posted. */
static ALWAYS_INLINE struct ibv_wc *ring_record(struct ring *ring, uint64_t seq)
{
	return seq == load_relaxed(&ring->lone) ? &ring->lone_record : ring_place(ring, seq);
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

/*
 * For the poster: the record for a single request, whose number is the tail; or NULL if there is no
 * room. The request must then be posted, since only ibal__ring_retract() can take the lone record
 * back.
 */
static ALWAYS_INLINE struct ibv_wc *ring_claim(struct ring *ring, uint64_t tail, const bool is_send)
{
	if (is_send && tail == load_acquire(&ring->retired)) {
		store_relaxed(&ring->lone, tail);
		return &ring->lone_record;
	}
	if (unlikely(!ring_room(ring, tail)))
		return NULL;
	assume(ring_place(ring, tail));
	return ring_place(ring, tail);
}

/* Whether the device still has some of the requests. */
static inline bool ring_is_pending(const struct ring *ring)
{
	return ring->done != load_acquire(&ring->tail);
}

/* How many requests have finished, and are yet to be handed to the user. */
static ALWAYS_INLINE uint64_t ring_finished(const struct ring *ring)
{
	return ring->done - load_relaxed(&ring->head);
}

/* Whether completions have been handed to a callback that has not yet returned. */
static ALWAYS_INLINE bool ring_is_in_callback(const struct ring *ring)
{
	return load_relaxed(&ring->retired) != load_relaxed(&ring->head);
}

/* Retires every request that has been handed to the user. */
static ALWAYS_INLINE void ring_retire(struct ring *ring)
{
	store_release(&ring->retired, load_relaxed(&ring->head));
}

/* -ENOMEM. A depth of 0 gives a ring that only counts. */
int ibal__ring_init(struct ring *ring, uint32_t depth, bool ordered, struct slabs *slabs);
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

/* Takes back the requests from seq onwards. The caller excludes both the poster and the rest. */
void ibal__ring_retract(struct ring *ring, uint64_t seq);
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
 * Whether a success with this wr_id would finish the oldest unfinished request and no other. Moving
 * "done" then records it.
 */
static ALWAYS_INLINE bool ring_is_next(const struct ring *ring, uint64_t wr_id)
{
	const uint64_t tail = load_acquire(&ring->tail);

	return likely(wr_id == ring_wr_id(ring, ring->done)) && likely(ring->done != tail) &&
	       likely(!ring->early_count);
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
	uint64_t done = ring->done, wr_id = wc->wr_id;

	if (unlikely(wc->status | ring->early_count) || unlikely(done == tail))
		return wc;
	if (unlikely(wr_id != ring_wr_id(ring, done))) {
		const uint64_t ahead = ring_distance(wr_id, ring_wr_id(ring, done));

		/* A send's success implies that the sends before it succeeded too. */
		if (is_receive || ahead >= tail - done || !ring->ordered)
			return wc;
		done += ahead;
	}
	do {
		if (is_receive)
			record_receive(ring_place(ring, done), wc);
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

	if (seq == done || ring_record(ring, seq)->status != RECORD_SILENT)
		return;
	for (seq++; seq != done;) {
		const struct ibv_wc *const from = ring_place(ring, seq);
		const struct ibv_wc *const end =
			from + min_size(done - seq, ring_until_wrap(ring, seq));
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
 * For the success of a send that is not silent: retires the silent sends before it, so that
 * ring_is_next() holds. It returns false, and changes nothing, unless all that are yet to retire
 * before it are silent and unfinished, and the array does not wrap among them.
 */
static ALWAYS_INLINE bool ring_skip_to(struct ring *ring, uint64_t wr_id)
{
	const uint64_t first = ring->done, ahead = ring_distance(wr_id, ring_wr_id(ring, first));
	const struct ibv_wc *const from = ring_place(ring, first), *record = from;

	if (unlikely(ahead >= load_acquire(&ring->tail) - first) ||
	    unlikely(ahead >= ring_until_wrap(ring, first)) ||
	    unlikely(load_relaxed(&ring->retired) != first) || unlikely(!ring->ordered) ||
	    unlikely(ring->early_count))
		return false;
	if (ring_record(ring, first)->status != RECORD_SILENT)
		return !ahead;
	if (unlikely(!ahead) || unlikely(from[ahead].status == RECORD_SILENT))
		return false;
	while ((++record)->status == RECORD_SILENT)
		;
	if (unlikely(record != from + ahead))
		return false;
	ring->done = first + ahead;
	store_release(&ring->head, first + ahead);
	ring_retire(ring);
	return true;
}

/*
 * These two return the next completions in place, where they stay valid until they retire. At least
 * one must be ready, and none may be silent.
 */
static ALWAYS_INLINE const struct ibv_wc *ring_take_one(struct ring *ring)
{
	const uint64_t head = load_relaxed(&ring->head);
	const struct ibv_wc *record = ring_record(ring, head);

	store_release(&ring->head, head + 1);
	return record;
}

/* At most "room", and at most a BATCH. */
static ALWAYS_INLINE const struct ibv_wc *ring_take_in_place(struct ring *ring, int room,
							     int *count)
{
	const uint64_t head = load_relaxed(&ring->head);
	const uint64_t taken = min_size(min_size(ring->done - head, min_u32((uint32_t)room, BATCH)),
					ring_until_wrap(ring, head));
	struct ibv_wc *first = ring_place(ring, head);

	/* A batch is an array, so the lone record moves to its place beside the others. */
	if (head == load_relaxed(&ring->lone))
		*first = ring->lone_record;
	store_release(&ring->head, head + taken);
	*count = (int)taken;
	return first;
}

/*
 * Copies out up to room results that are not silent, and returns how many. Some request must have
 * finished, and room is at least 1. addrs may be NULL.
 */
static ALWAYS_INLINE int ring_take(struct ring *ring, struct ibv_wc *wc, uint64_t *addrs, int room)
{
	const uint64_t end = ring->done;
	uint64_t seq = load_relaxed(&ring->head);
	const struct ibv_wc *record = ring_record(ring, seq);
	int count = 0;

	do {
		if (likely(record->status != RECORD_SILENT)) {
			if (addrs)
				addrs[count] = ibal__ring_noted(ring, seq);
			wc[count++] = *record;
		}
		record = ring_place(ring, ++seq);
	} while (count != room && seq != end);
	/* Only after this store may a post overwrite the records. */
	store_release(&ring->head, seq);
	return count;
}

#endif
