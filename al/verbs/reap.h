/*
 * Reaping: polling a CQ's device, and storing each completion in the record of its work request. A
 * queue that has completions joins the CQ's ready list. All of this is called under the CQ's lock,
 * and calls no user.
 */
#ifndef AL_VERBS_REAP_H
#define AL_VERBS_REAP_H

#include "al/verbs/cq.h"
#include "al/verbs/shared_queue.h"

/* ---- Updating waiters and the ready list after a queue has changed ---- */

/* Wakes the waiters whose requests have retired. If the rest are stuck, tells the object. */
void ibal__queue_serve_waiters(struct queue *queue);
/* retire(), for a queue that is fussy. */
void ibal__queue_retire(struct queue *queue);

/* See ibal__cq_needs_reaping(). */
static inline bool queue_needs_reaping(struct queue *queue)
{
	struct ring *ring = &queue->ring;

	return queue->waiters.top && cold(queue)->cq->mode != IBAL_CQ_DISPATCH &&
	       load_relaxed(&ring->retired) == ring->done && ring_is_pending(ring) &&
	       ring_record(ring, ring->done)->status == RECORD_SILENT;
}

static ALWAYS_INLINE bool has_results(const struct queue *queue)
{
	return ring_finished(&queue->ring) != 0;
}

/* Retires every request that has been handed to the user. */
static ALWAYS_INLINE void retire(struct queue *queue)
{
	if (unlikely(queue->fussy))
		ibal__queue_retire(queue);
	else
		ring_retire(&queue->ring);
}

static ALWAYS_INLINE void list_if_ready(struct cq *cq, struct queue *queue)
{
	if (!has_results(queue) || list_linked(&queue->ready))
		return;
	if (likely(!queue->paused))
		list_append(&cq->ready, &queue->ready);
	else
		cold(queue)->ops->ready_while_paused(queue);
}

/*
 * Call after some of the queue's requests have finished. Successful unsignaled sends need no
 * callback, so they retire as soon as they reach the head.
 */
static ALWAYS_INLINE void advance(struct cq *cq, struct queue *queue)
{
	if (queue->poster.selective && unlikely(ring_is_in_callback(&queue->ring))) {
		queue->fussy = true;
	} else if (queue->poster.selective) {
		ring_skip_silent(&queue->ring);
		retire(queue);
	}
	list_if_ready(cq, queue);
}

static inline void set_paused(struct queue *queue, bool paused)
{
	queue->paused = paused;
	queue->simple = !paused && !queue->poster.selective && !queue->shared;
	if (paused)
		list_remove(&queue->ready);
}

/* ---- Polling ---- */

/* Polls the device once, and returns the number of completions. */
int ibal__reap(struct cq *cq);
/* Completions have been lost, so no QP of the CQ can go on. */
void ibal__reap_fail_all(struct cq *cq);

static ALWAYS_INLINE struct queue *queue_by_index(const struct cq *cq, uint64_t wr_id)
{
	return cq->queues[wr_id >> WR_ID_KIND_BITS & cq->index_mask];
}

/* Only the completion's QP number says which QP has consumed an SRQ's buffer. */
static ALWAYS_INLINE struct queue *queue_by_qp_num(const struct cq *cq, uint32_t qp_num)
{
	struct hash_node *node = hash_find(&cq->by_qp_num, qp_num);

	return node ? container_of(node, struct queue, member[0].by_qp_num) : NULL;
}

/*
 * ibal__reap() in two steps. Most polls find nothing, or else only successes of one queue, and
 * often just one. reap_begin() deals with those cases, and gives its caller that queue, which
 * can then bypass the ready list.
 */
enum found {
	FOUND_NONE,
	FOUND_ONE,  /* the completion is recorded, but not yet counted in cq->entries */
	FOUND_RUN,  /* several are recorded and counted there, and fewer than REAP_BATCH */
	FOUND_MORE, /* ibal__reap_finish() must follow */
};

/* What the first step leaves to the second. */
struct poll {
	int result;	     /* of ibv_poll_cq(), or else of the last step of the extended poll */
	int recorded;	     /* how many completions are in a ring already */
	struct queue *first; /* if any are, their queue */
	struct ibv_wc wc[REAP_BATCH];
};

/* Returns the number of completions. */
int ibal__reap_finish(struct cq *cq, struct poll *poll);
/*
 * For reap_begin(), when a poll has more than its first completion, which is the queue's. Each
 * returns whether the rest were the queue's too. In an extended poll, the first is recorded
 * already. Only a simple queue has runs, since another's next completion may be a silent send's.
 */
bool ibal__reap_extended_run(struct cq *cq, struct poll *poll, struct queue *queue, int result);
bool ibal__reap_array_run(struct cq *cq, struct poll *poll, struct queue *queue, int result);

/* ring_skip_to(), if the queue is selective, is not paused, and has no waiter to wake. */
bool ibal__queue_skip_to(struct queue *queue, uint64_t wr_id);

/*
 * Whether a success with this wr_id needs no more than moving ring.done. With may_skip, it first
 * retires the silent sends before that request.
 */
static ALWAYS_INLINE bool queue_expects(struct queue *queue, uint64_t wr_id, bool may_skip)
{
	if (unlikely(!queue->simple))
		return may_skip && ibal__queue_skip_to(queue, wr_id);
	return ring_is_next(&queue->ring, wr_id);
}

/* The queue of a completion, if this is the success that its handler can read next, in place. */
static ALWAYS_INLINE struct queue *expecting_queue(const struct cq *cq, uint64_t wr_id,
						   enum ibv_wc_status status)
{
	struct queue *queue = queue_by_index(cq, wr_id);

	if (unlikely(status != IBV_WC_SUCCESS) || unlikely(!queue) ||
	    unlikely(load_relaxed(&queue->poster.traced)))
		return NULL;
	return queue_expects(queue, wr_id, true) ? queue : NULL;
}

static ALWAYS_INLINE enum found leave_poll(struct poll *poll, int result)
{
	poll->result = result;
	poll->recorded = 0;
	return FOUND_MORE;
}

static ALWAYS_INLINE enum found begin_extended(struct cq *cq, struct ibv_cq_ex *native,
					       struct poll *poll, struct queue **found)
{
	int result = poll_start(native);
	struct queue *queue;

	if (unlikely(result))
		return likely(result == ENOENT) ? FOUND_NONE : leave_poll(poll, result);
	*found = queue = expecting_queue(cq, native->wr_id, native->status);
	if (unlikely(!queue))
		return leave_poll(poll, 0);
	if (native->wr_id & WR_ID_RECV)
		poll_receive(native, ring_place(&queue->ring, queue->ring.done++));
	else
		queue->ring.done++;
	result = ibv_next_poll(native);
	if (unlikely(result != ENOENT))
		return ibal__reap_extended_run(cq, poll, queue, result) ? FOUND_RUN : FOUND_MORE;
	ibv_end_poll(native);
	return FOUND_ONE;
}

static ALWAYS_INLINE enum found begin_array(struct cq *cq, struct ibv_cq *native, struct poll *poll,
					    struct queue **found)
{
	const int result = poll_array(cq->method, native, poll->wc);
	const struct ibv_wc *const wc = poll->wc;
	struct queue *queue;

	if (!result)
		return FOUND_NONE;
	*found = queue = likely(result > 0) ? expecting_queue(cq, wc->wr_id, wc->status) : NULL;
	if (unlikely(!queue))
		return leave_poll(poll, result);
	if (unlikely(result > 1))
		return ibal__reap_array_run(cq, poll, queue, result) ? FOUND_RUN : FOUND_MORE;
	if (wc->wr_id & WR_ID_RECV)
		record_receive(ring_place(&queue->ring, queue->ring.done), wc);
	queue->ring.done++;
	return FOUND_ONE;
}

/*
 * native is the CQ's; a caller with a memo gets it from there, a load sooner. With FOUND_ONE and
 * FOUND_RUN it sets *found.
 */
static ALWAYS_INLINE enum found reap_begin(struct cq *cq, struct ibv_cq *native, struct poll *poll,
					   struct queue **found)
{
	if (likely(cq->method == POLL_EXTENDED))
		return begin_extended(cq, (struct ibv_cq_ex *)native, poll, found);
	return begin_array(cq, native, poll, found);
}

/* For a caller of reap_begin() that does not hand the queue's completions over at once. */
void ibal__reap_list(struct cq *cq, enum found found, struct queue *queue);

#endif
