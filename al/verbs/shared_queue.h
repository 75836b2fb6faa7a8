/* Tracks an SRQ's buffers, from their post until they are returned to the user. */
#ifndef AL_VERBS_SHARED_QUEUE_H
#define AL_VERBS_SHARED_QUEUE_H

#include "al/request/free_list.h"
#include "al/verbs/queue.h"

#define SRQ_MAX_DEPTH ((int)FREE_LIST_MAX - BATCH)

struct shared_queue {
	struct poster poster;
	struct poster_cold cold;
	struct biased_lock post_lock;
	/* Under the post lock. */
	struct list stash;	    /* free records that a post may write without the lock below */
	_Atomic uint64_t published; /* the sequence number after the last buffer that was posted */

	/* The rest changes only under this lock. A poster reads the atomics without it. */
	struct biased_lock lock;
	struct free_list records;
	struct list orphans;	   /* finished, and for on_reclaim */
	struct list reclaiming;	   /* with on_reclaim */
	_Atomic uint64_t released; /* "published", less the buffers that take up room */
	uint32_t wanted;	   /* the room that a refused post needs, or 0 */
	bool writable;		   /* IBAL_EVENT_WRITABLE is due */

	/* For a device that can lose a buffer with a QP: see ibal__shared_find_lost(). */
	bool loses_buffers; /* constant */
	struct list posted; /* in the order of their posting */
	struct heap members;
	struct list doubtful;
	_Atomic uint32_t in_doubt;
	atomic_bool replaces_doubtful; /* every CQ has room for the completions of replacements */
	uint64_t taken;		       /* the device has taken every buffer below this one */
	uint64_t doubted;	       /* buffers below this one may be lost; 0: none */
	bool search_is_due;

	/* deferred for orphans and for room; its timer runs ibal__shared_find_lost() */
	struct ibal_task *task;
};

/* How many buffers take up room. Any thread may ask. */
static ALWAYS_INLINE uint32_t shared_outstanding(const struct shared_queue *shared)
{
	const uint64_t released = load_acquire(&shared->released);

	return (uint32_t)(load_relaxed(&shared->published) - released);
}

/* How many more buffers may be posted. Any thread may ask. */
static ALWAYS_INLINE uint32_t shared_room(const struct shared_queue *shared)
{
	/* In this order, or a buffer that is flushed meanwhile would give its room twice. */
	const uint32_t outstanding = shared_outstanding(shared);
	const uint32_t depth = shared->cold.depth, in_doubt = load_relaxed(&shared->in_doubt);
	uint32_t limit = depth;

	/* A buffer in doubt has left the device's queue, so another can take its place there. */
	if (unlikely(in_doubt) && load_relaxed(&shared->replaces_doubtful))
		limit += min_u32(in_doubt, depth);
	return limit - min_u32(limit, outstanding);
}

/* The poster is set up already. -ENOMEM; ibal__free_list_free() follows in any case. */
int ibal__shared_init(struct shared_queue *shared, struct ibal_task *task);
key_await_fn ibal__shared_await_key;

/* For the poster, under the post lock. */

/* Adds at least one record to the end of the stash. -ENOMEM. */
int ibal__shared_restock(struct shared_queue *shared);
/* The post is refused after all, and has written the first count records of the stash. */
void ibal__shared_undo(struct shared_queue *shared, uint32_t count);
/* The device has refused this chain: forgets it, or passes it to on_reclaim as flushed. */
void ibal__shared_withdraw(struct shared_queue *shared, const struct ibv_recv_wr *copies,
			   bool flushed);
/* Returns false if there is room for count buffers now. Otherwise the event will be due. */
bool ibal__shared_await_room(struct shared_queue *shared, uint32_t count);

/* For a QP's receive queue. */

/*
 * A QP joins before it can receive, and leaves once it is destroyed. Its undelivered buffers then
 * go to on_reclaim.
 */
void ibal__shared_join(struct queue *queue);
void ibal__shared_leave(struct queue *queue, bool could_receive);
/* Under the CQ's lock: as ibal__ring_void(). */
void ibal__shared_void(struct queue *queue);

/* For the SRQ's task and teardown. */

/* Flushes the buffers that were provably lost with a destroyed QP, and counts those in doubt. */
void ibal__shared_find_lost(struct shared_queue *shared);
/* Flushes every buffer that is still posted, once the native SRQ has gone. */
void ibal__shared_flush_all(struct shared_queue *shared);
/* Passes a batch of orphans to on_reclaim, which may be NULL. Returns whether there were any. */
bool ibal__shared_reclaim(struct shared_queue *shared, ibal_reclaim_fn *on_reclaim, void *context);
/* Returns whether IBAL_EVENT_WRITABLE is due, and clears that. */
bool ibal__shared_take_writable(struct shared_queue *shared);

/* ---- The data path, which is inlined, and the rare steps that it leaves to shared_queue.c ---- */

/* Under the post lock: shared_publish() for a device that loses buffers. */
void ibal__shared_publish_in_order(struct shared_queue *shared, struct list *last, uint64_t end);
/* Under the CQ's lock: as ibal__ring_complete(). */
int ibal__shared_complete(struct queue *queue, const struct ibv_wc *wc);
/* Under the SRQ's lock: raises IBAL_EVENT_WRITABLE if a refused post would now fit. */
void ibal__shared_check_room(struct shared_queue *shared);

/* For the poster: the record for a single buffer. NULL if the SRQ is full or the stash is empty. */
static ALWAYS_INLINE struct ibv_wc *shared_claim(struct shared_queue *shared)
{
	if (unlikely(!shared_room(shared)) || unlikely(list_empty(&shared->stash)))
		return NULL;
	return shared_record_begin(shared_record_at(shared->stash.next));
}

/*
 * The device is about to get the stash's records up to last, whose number is the one before end. A
 * reaper touches a record only after its completion, so the device orders the two threads.
 */
static ALWAYS_INLINE void shared_publish(struct shared_queue *shared, struct list *last,
					 uint64_t end)
{
	if (unlikely(shared->loses_buffers)) {
		ibal__shared_publish_in_order(shared, last, end);
		return;
	}
	list_drop_front(&shared->stash, last);
	store_relaxed(&shared->published, end);
}

static ALWAYS_INLINE void shared_make_room(struct shared_queue *shared, uint32_t count)
{
	store_release(&shared->released, load_relaxed(&shared->released) + count);
	if (unlikely(shared->wanted))
		ibal__shared_check_room(shared);
}

static ALWAYS_INLINE void shared_return_keys(const struct shared_record *record)
{
	for (uint32_t i = record->key_count; i--;) {
		struct key_use *use = record->keys[i];
		const uint64_t returned = load_relaxed(&use->returned) + 1;

		store_release(&use->returned, returned);
		if (unlikely(use->waiters.top))
			ibal__waiters_wake(&use->waiters, returned);
	}
}

/* Frees the records of a list, up to and including last. */
static ALWAYS_INLINE void shared_free(struct shared_queue *shared, struct list *records,
				      struct list *last)
{
	const struct list *at = records;

	do {
		at = at->next;
		shared_return_keys(shared_record_at(at));
	} while (at != last);
	list_move_front(&shared->records.free, records, last);
}

static ALWAYS_INLINE void shared_enqueue(struct queue *queue, struct shared_record *record)
{
	list_append(&queue->member->arrived, &record->link);
	store_relaxed(&queue->ring.tail, ++queue->ring.done);
}

/* Copies out the count records that follow "at" in a list, and returns the last of them. */
static ALWAYS_INLINE struct list *shared_copy_out(struct list *at, struct ibv_wc *wc,
						  uint64_t *addrs, int count)
{
	for (int i = 0; i < count; i++) {
		at = at->next;
		wc[i] = shared_record_at(at)->record;
		if (addrs)
			addrs[i] = shared_record_at(at)->addr;
	}
	return at;
}

/*
 * The rest are called under the CQ's lock. This is ibal__shared_complete() for a success on a QP
 * that is delivering, except that the caller fills in the record. It returns NULL in any other
 * case.
 */
static ALWAYS_INLINE struct ibv_wc *shared_accept(struct queue *queue, uint64_t wr_id,
						  uint32_t qp_num)
{
	struct shared_queue *shared = queue->shared;
	struct shared_record *record;
	lock_guard guard;

	if (unlikely(shared->loses_buffers) || unlikely(queue->member->sealed) ||
	    unlikely(queue->paused))
		return NULL;
	/* Do not seek the bias: any thread may reap, even one that is only doing a teardown. */
	guard = biased_lock_as(&shared->lock, false);
	record = free_list_find(&shared->records, wr_id);
	if (likely(record))
		store_relaxed(&record->wr_id, 0);
	biased_unlock(guard);
	if (unlikely(!record))
		return NULL;
	record->record.qp_num = qp_num;
	shared_enqueue(queue, record);
	return &record->record;
}

/* Counts that many finished buffers as handed to the user, which frees their room. */
static ALWAYS_INLINE void shared_hand_over(struct queue *queue, uint32_t count)
{
	lock_guard guard = biased_lock(&queue->shared->lock);

	shared_make_room(queue->shared, count);
	biased_unlock(guard);
	store_release(&queue->ring.head, load_relaxed(&queue->ring.head) + count);
}

/* As ring_take_one(). */
static ALWAYS_INLINE const struct ibv_wc *shared_take_one(struct queue *queue)
{
	shared_hand_over(queue, 1);
	queue->member->taken = queue->member->taken->next;
	return &shared_record_at(queue->member->taken)->record;
}

/* As ring_take(). */
static ALWAYS_INLINE int shared_take(struct queue *queue, struct ibv_wc *wc, uint64_t *addrs,
				     int room)
{
	const int count = (int)min_size(ring_finished(&queue->ring), (size_t)room);

	shared_hand_over(queue, (uint32_t)count);
	queue->member->taken = shared_copy_out(queue->member->taken, wc, addrs, count);
	return count;
}

/* Frees the records that the user has, if any. */
static ALWAYS_INLINE void shared_retire(struct queue *queue)
{
	struct srq_member *member = queue->member;
	lock_guard guard;

	if (unlikely(member->taken == &member->arrived))
		return;
	guard = biased_lock_as(&queue->shared->lock, false);
	shared_free(queue->shared, &member->arrived, member->taken);
	biased_unlock(guard);
	member->taken = &member->arrived;
}

#endif
