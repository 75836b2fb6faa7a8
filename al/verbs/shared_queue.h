/* Tracks an SRQ's buffers, from their post until they are returned to the user. */
#ifndef AL_VERBS_SHARED_QUEUE_H
#define AL_VERBS_SHARED_QUEUE_H

#include "al/request/free_list.h"
#include "al/verbs/queue.h"

#define SRQ_MAX_DEPTH ((int)FREE_LIST_MAX - BATCH)

struct shared_queue {
	struct poster poster;
	/* Under the post lock. */
	struct list stash; /* free records that a post may write without the lock below */
	uint64_t next_seq;

	struct biased_lock lock;
	struct free_list records;
	struct list posted;	/* in the order of their posting */
	struct list orphans;	/* finished, and for on_reclaim */
	struct list reclaiming; /* with on_reclaim */
	uint64_t published;	/* next_seq, as of the last post that is in the lists */
	_Atomic uint32_t outstanding;
	uint32_t wanted; /* the room that a refused post needs, or 0 */
	bool writable;	 /* IBAL_EVENT_WRITABLE is due */

	/* For a device that can lose a buffer with a QP: see ibal__shared_find_lost(). */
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

/* How many more buffers may be posted. Any thread may ask. */
static ALWAYS_INLINE uint32_t shared_room(const struct shared_queue *shared)
{
	const uint32_t depth = shared->poster.depth, in_doubt = load_relaxed(&shared->in_doubt);
	uint32_t limit = depth;

	/* A buffer in doubt has left the device's queue, so another can take its place there. */
	if (unlikely(in_doubt) && load_relaxed(&shared->replaces_doubtful))
		limit += min_u32(in_doubt, depth);
	return limit - min_u32(limit, load_relaxed(&shared->outstanding));
}

/* The poster is set up already. -ENOMEM; ibal__free_list_free() follows in any case. */
int ibal__shared_init(struct shared_queue *shared, struct ibal_task *task);
key_await_fn ibal__shared_await_key;

/* For the poster, under the post lock. */

/* Adds at least one record to the end of the stash. -ENOMEM. */
int ibal__shared_restock(struct shared_queue *shared);
/* The device is about to get the first count records of the stash, which end with last. */
void ibal__shared_publish(struct shared_queue *shared, struct list *last, uint32_t count);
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
/* Under the CQ's lock, these three do as ring_complete(), ibal__ring_void() and a retirement. */
int ibal__shared_complete(struct queue *queue, const struct ibv_wc *wc);
void ibal__shared_void(struct queue *queue);
void ibal__shared_retire(struct queue *queue);
/* As ring_take(). */
int ibal__shared_take(struct queue *queue, struct ibv_wc *wc, uint64_t *addrs, int room);

/* For the SRQ's task and teardown. */

/* Flushes the buffers that were provably lost with a destroyed QP, and counts those in doubt. */
void ibal__shared_find_lost(struct shared_queue *shared);
/* Flushes every buffer that is still posted, once the native SRQ has gone. */
void ibal__shared_flush_all(struct shared_queue *shared);
/* Passes a batch of orphans to on_reclaim, which may be NULL. Returns whether there were any. */
bool ibal__shared_reclaim(struct shared_queue *shared, ibal_reclaim_fn *on_reclaim, void *context);
/* Returns whether IBAL_EVENT_WRITABLE is due, and clears that. */
bool ibal__shared_take_writable(struct shared_queue *shared);

#endif
