/*
 * The way of a completion from the device to the user.
 *
 * Any thread may reap: it polls the device, under the CQ's lock, and enters each completion in the
 * record of its request. A queue that has results joins the ready list. One thread at a time
 * delivers: it pins the first ready queue's object, drops the lock, copies results out and calls
 * the handler. So posting, reaping and the teardown of other QPs go on during a handler. With
 * IBAL_CQ_POLL there is no delivery, and ibal_cq_poll() copies the results out under the lock.
 */
#include "al/verbs/cq.h"

#include <stdlib.h>
#include <string.h>

#include "al/verbs/shared_queue.h"
#include "al/verbs/shortcut.h"

/* What one run of the task does, before other CQs and teardown have their turn. */
#define TASK_BUDGET 128
#define EVENTS_PER_PASS 64
#define ARM_RETRY_MS 10
#define FIRST_INDEXES 4

_Static_assert(WR_ID_RECV == ADAPTER_WR_ID_RECV && (WR_ID_SHARED & ADAPTER_WR_ID_RECV) &&
		       !(WR_ID_PROBE & ADAPTER_WR_ID_RECV),
	       "providers know a receive by this bit");
_Static_assert(offsetof(struct cq, target) == 0, "see struct target");

static const char *const mode_names[] = {
	[IBAL_CQ_DISPATCH] = "IBAL_CQ_DISPATCH",
	[IBAL_CQ_MANUAL] = "IBAL_CQ_MANUAL",
	[IBAL_CQ_POLL] = "IBAL_CQ_POLL",
};

static lock_hold lock_briefly(struct cq *cq)
{
	return ibal__biased_lock_briefly(&cq->lock);
}

/* ---- Under the lock: what follows from a change in a queue ---- */

static bool needs_reaping(const struct queue *queue)
{
	const struct ring *ring = &queue->ring;

	return queue->waiters.top && queue->cq->mode != IBAL_CQ_DISPATCH && !queue->lent &&
	       load_relaxed(&ring->head) == ring->done && ring_is_pending(ring) &&
	       ring_record(ring, ring->done)->status == RECORD_SILENT;
}

static NOINLINE void serve_waiters(struct queue *queue)
{
	waiters_wake(&queue->waiters, load_relaxed(&queue->ring.retired));
	if (queue->poster.selective && queue->waiters.top &&
	    (needs_reaping(queue) || queue_needs_probe(queue)))
		queue->ops->stalled(queue);
}

/* For a queue that has no results out with a callback. */
static ALWAYS_INLINE void retire(struct queue *queue)
{
	if (queue->poster.selective)
		ring_skip_silent(&queue->ring);
	store_release(&queue->ring.retired, load_relaxed(&queue->ring.head));
	if (unlikely(queue->waiters.top))
		serve_waiters(queue);
}

static ALWAYS_INLINE bool has_results(const struct queue *queue)
{
	return load_relaxed(&queue->ring.head) != queue->ring.done;
}

static ALWAYS_INLINE void list_if_ready(struct cq *cq, struct queue *queue)
{
	if (!has_results(queue) || list_linked(&queue->ready))
		return;
	if (likely(!queue->paused))
		list_append(&cq->ready, &queue->ready);
	else
		queue->ops->kept_back(queue);
}

/* After requests have finished. */
static ALWAYS_INLINE void advance(struct cq *cq, struct queue *queue)
{
	if (unlikely(queue->poster.selective) && !queue->lent)
		retire(queue);
	list_if_ready(cq, queue);
}

/* After results have been copied out, and their callback, if they have one, has returned. */
static ALWAYS_INLINE void give_back(struct cq *cq, struct queue *queue)
{
	queue->lent = false;
	if (unlikely(queue->member.shared))
		ibal__shared_retire(queue);
	retire(queue);
	/* A reaper may have listed it for results that have since been taken. */
	if (unlikely(list_linked(&queue->ready)))
		list_remove(&queue->ready);
	list_if_ready(cq, queue);
}

/* Has the dispatcher come for what is ready, if that is its job. */
static void kick(struct cq *cq)
{
	if (!list_empty(&cq->ready) && (cq->mode == IBAL_CQ_DISPATCH || cq->notice != NOTICE_NONE))
		ibal_task_defer(&cq->task);
}

/* ---- Under the lock: reaping ---- */

/* Completions have been lost, so no QP of the CQ can go on. */
static COLD void fail_all(struct cq *cq)
{
	for (uint32_t i = 1; i < cq->index_count; i++) {
		if (cq->queues[i])
			cq->queues[i]->ops->failed(cq->queues[i], IBV_WC_GENERAL_ERR);
	}
}

static ALWAYS_INLINE struct queue *queue_by_index(const struct cq *cq, uint64_t wr_id)
{
	return cq->queues[wr_id >> WR_ID_KIND_BITS & cq->index_mask];
}

/* Only the completion's QP number says whose an SRQ's buffer has become. */
static ALWAYS_INLINE struct queue *queue_by_qp_num(const struct cq *cq, uint32_t qp_num)
{
	struct hash_node *node = hash_find(&cq->by_qp_num, qp_num);

	return node ? container_of(node, struct queue, by_qp_num) : NULL;
}

/* A probe stands for the send before it, which its success proves and its failure does not. */
static NOINLINE int complete_probe(struct queue *queue, const struct ibv_wc *wc)
{
	const struct ibv_wc proxy = {
		.wr_id = wc->wr_id - WR_ID_PROBE,
		.status = wc->status == IBV_WC_SUCCESS ? IBV_WC_SUCCESS : IBV_WC_WR_FLUSH_ERR,
	};

	return ibal__ring_complete(&queue->ring, &proxy) == RING_STALE ? RING_STALE
								       : (int)wc->status;
}

/* Any one completion that is not part of a run. */
static NOINLINE void enter_one(struct cq *cq, const struct ibv_wc *wc)
{
	const enum wr_id_kind kind = wc->wr_id & WR_ID_KIND_MASK;
	struct queue *queue = kind == WR_ID_SHARED ? queue_by_qp_num(cq, wc->qp_num)
						   : queue_by_index(cq, wc->wr_id);
	int outcome = RING_STALE;

	if (likely(queue) && kind == WR_ID_SHARED)
		outcome = ibal__shared_complete(queue, wc);
	else if (queue)
		outcome = kind == WR_ID_PROBE ? complete_probe(queue, wc)
					      : ibal__ring_complete(&queue->ring, wc);
	if (unlikely(outcome == RING_STALE)) {
		counter_add(&cq->stale_entries, 1);
		return;
	}
	if (unlikely(outcome != IBV_WC_SUCCESS)) {
		cq->urgent = true;
		queue->ops->failed(queue, (enum ibv_wc_status)outcome);
	}
	advance(cq, queue);
}

/* Enters the successes of one ring that come next, and returns that queue; or NULL if none do. */
static ALWAYS_INLINE struct queue *enter_run(struct cq *cq, const struct ibv_wc **next,
					     const struct ibv_wc *end)
{
	const struct ibv_wc *const wc = *next;
	struct queue *queue = queue_by_index(cq, wc->wr_id);

	if (unlikely(!queue))
		return NULL;
	*next = wc->wr_id & WR_ID_RECV ? ring_complete_run(&queue->ring, wc, end, true)
				       : ring_complete_run(&queue->ring, wc, end, false);
	return likely(*next != wc) ? queue : NULL;
}

static NOINLINE void enter_all(struct cq *cq, const struct ibv_wc *wc, const struct ibv_wc *end)
{
	while (wc != end) {
		struct queue *queue = enter_run(cq, &wc, end);

		if (likely(queue))
			advance(cq, queue);
		else
			enter_one(cq, wc++);
	}
}

/* A poll that fails loses its batch. One that keeps failing must not keep its caller busy. */
static COLD int fail_poll(struct cq *cq)
{
	const bool again = cq->poll_failed;

	cq->poll_failed = true;
	fail_all(cq);
	return again ? 0 : REAP_BATCH;
}

/* Returns how many completions the device gave, or a negative number for fail_poll(). */
static ALWAYS_INLINE int poll_device(struct cq *cq, struct ibv_wc wc[REAP_BATCH])
{
	const int count = cq->poll ? cq->poll(cq->native, REAP_BATCH, wc)
				   : ibv_poll_cq(cq->native, REAP_BATCH, wc);

	if (likely(count >= 0)) {
		cq->poll_failed = false;
		counter_add(&cq->entries, (uint64_t)count);
	}
	return count;
}

/* Polls the device once, and returns how many completions it gave. */
static ALWAYS_INLINE int reap(struct cq *cq)
{
	struct ibv_wc wc[REAP_BATCH];
	const int count = poll_device(cq, wc);

	if (unlikely(count < 0))
		return fail_poll(cq);
	if (count)
		enter_all(cq, wc, wc + count);
	return count;
}

/* ---- Arming ---- */

/* If the device refuses, the task is run by a timer in place of the event. */
static void arm_device(struct cq *cq, bool solicited_only)
{
	if (solicited_only && (cq->dev->adapter.traits & ADAPTER_NO_SOLICITED))
		solicited_only = false;
	/*
	 * Before the call, since the event can come at once. An exchange, so as to see all that the
	 * reading of the last event did: mlx5 counts it, and ignores an arming with an older count.
	 */
	atomic_exchange(&cq->armed, true);
	if (likely(!ibv_req_notify_cq(cq->native, solicited_only)) || cq->dev->lost)
		return;
	cq->armed = false;
	ibal_task_set_timer(&cq->task, ARM_RETRY_MS);
}

static void on_completion_event(void *state)
{
	struct cq *cq = state;

	test_hook(HOOK_CQ_EVENT, ibal_obj_handle(cq));
	atomic_fetch_add_explicit(&cq->notifications, 1, memory_order_relaxed);
	store_release(&cq->armed, false);
	ibal_task_defer(&cq->task);
}

/* ---- For the objects that have queues here ---- */

void ibal__cq_reap_without_waiting(struct cq *cq)
{
	bool more = true;

	for (uint32_t left = load_relaxed(&cq->most_polls); more && left; left--) {
		lock_hold hold = lock_briefly(cq);

		more = reap(cq) != 0;
		if (more)
			kick(cq);
		biased_unlock(hold);
	}
}

void ibal__cq_reap(struct cq *cq)
{
	if (cq->needs_suspending)
		pthread_mutex_lock(&cq->suspend);
	ibal__cq_reap_without_waiting(cq);
	if (cq->needs_suspending)
		pthread_mutex_unlock(&cq->suspend);
}

static int poll_nothing(struct ibv_cq *native, int room, struct ibv_wc *wc)
{
	(void)native;
	(void)room;
	(void)wc;
	return 0;
}

/* iWARP has no source QP, LIDs or partitions, and its drivers leave those fields unwritten. */
static int poll_iwarp(struct ibv_cq *native, int room, struct ibv_wc *wc)
{
	const int count = ibv_poll_cq(native, room, wc);

	for (int i = 0; i < count; i++) {
		wc[i].src_qp = wc[i].pkey_index = wc[i].slid = 0;
		wc[i].sl = wc[i].dlid_path_bits = 0;
	}
	return count;
}

static void set_poll(struct cq *cq, adapter_poll_fn *poll)
{
	lock_hold hold = lock_briefly(cq);

	cq->poll = poll;
	biased_unlock(hold);
}

static adapter_poll_fn *usual_poll(const struct cq *cq)
{
	if (cq->domain)
		return dev_provider(cq->dev)->poll_unlocked_cq;
	return cq->dev->adapter.info.transport == IBV_TRANSPORT_IWARP ? poll_iwarp : NULL;
}

void ibal__cq_suspend(struct cq *cq)
{
	if (!cq->needs_suspending)
		return;
	pthread_mutex_lock(&cq->suspend);
	set_poll(cq, poll_nothing);
}

void ibal__cq_resume(struct cq *cq)
{
	if (!cq->needs_suspending)
		return;
	set_poll(cq, usual_poll(cq));
	/*
	 * Whoever polled meanwhile took the CQ for empty, and may have armed it and gone to
	 * sleep.
	 */
	ibal__cq_reap_without_waiting(cq);
	pthread_mutex_unlock(&cq->suspend);
}

static int add_indexes(struct cq *cq)
{
	const uint32_t old = cq->index_count, count = max_u32(2 * old, FIRST_INDEXES);
	struct cq_index *indexes;
	struct queue **queues;

	if (count > RING_MAX_QUEUES)
		return -ENOSPC;
	queues = realloc(cq->queues, count * sizeof(*queues));
	if (!queues)
		return -ENOMEM;
	cq->queues = queues;
	indexes = realloc(cq->indexes, count * sizeof(*indexes));
	if (!indexes)
		return -ENOMEM;
	cq->indexes = indexes;
	for (uint32_t i = old; i < count; i++) {
		queues[i] = NULL;
		indexes[i] = (struct cq_index){ .next_free = (i + 1) % count };
	}
	cq->first_free = max_u32(old, 1);
	cq->index_count = count;
	cq->index_mask = count - 1;
	return 0;
}

int ibal__cq_attach(struct queue *queue, enum wr_id_kind kind)
{
	struct cq *cq = queue->cq;
	lock_hold hold = lock_briefly(cq);
	const int err = cq->first_free ? 0 : add_indexes(cq);

	if (!err) {
		const uint32_t index = cq->first_free;

		cq->first_free = cq->indexes[index].next_free;
		cq->queues[index] = queue;
		ibal__ring_start(&queue->ring, kind, index, cq->indexes[index].next_seq);
	}
	biased_unlock(hold);
	if (err == -ENOSPC)
		return ibal_set_error(err, "cannot create the QP: a CQ can serve %u queues",
				      RING_MAX_QUEUES - 1);
	return err ? ibal_set_error(err, "cannot create the QP: out of memory") : 0;
}

void ibal__cq_map(struct queue *queue)
{
	struct cq *cq = queue->cq;
	lock_hold hold = lock_briefly(cq);
	struct queue *earlier = queue_by_qp_num(cq, queue->poster.qp_num);

	if (earlier) {
		/*
		 * The device has issued again the number of a QP whose last completions are
		 * unread.
		 */
		biased_unlock(hold);
		ibal__cq_reap(cq);
		hold = lock_briefly(cq);
		earlier = queue_by_qp_num(cq, queue->poster.qp_num);
	}
	if (earlier)
		ibal__hash_remove(&cq->by_qp_num, &earlier->by_qp_num);
	ibal__hash_add(&cq->by_qp_num, &queue->by_qp_num, queue->poster.qp_num);
	biased_unlock(hold);
}

/* Under the event lock. */
static void unannounce(struct cq *cq, struct queue *queue)
{
	list_remove(&queue->eventful);
	store_relaxed(&cq->has_events, !list_empty(&cq->eventful));
}

void ibal__cq_detach(struct queue *queue)
{
	struct cq *cq = queue->cq;
	const uint32_t index = (uint32_t)queue->ring.tag >> WR_ID_KIND_BITS;
	lock_hold hold = lock_briefly(cq);

	if (index) {
		cq->queues[index] = NULL;
		cq->indexes[index] = (struct cq_index){ queue->ring.done, cq->first_free };
		cq->first_free = index;
	}
	if (queue->member.shared)
		ibal__hash_remove(&cq->by_qp_num, &queue->by_qp_num);
	biased_unlock(hold);
	lock_acquire(&cq->event_lock);
	unannounce(cq, queue);
	lock_release(&cq->event_lock);
}

void ibal__cq_announce(struct queue *queue)
{
	struct cq *cq = queue->cq;

	lock_acquire(&cq->event_lock);
	if (!list_linked(&queue->eventful))
		list_append(&cq->eventful, &queue->eventful);
	store_relaxed(&cq->has_events, true);
	lock_release(&cq->event_lock);
	if (cq->mode != IBAL_CQ_MANUAL)
		ibal_task_defer(&cq->task);
}

/* Ends a change from outside that may have made results ready, of which no event will tell. */
static void show_and_unlock(struct queue *queue, lock_hold hold)
{
	struct cq *cq = queue->cq;

	advance(cq, queue);
	if (list_linked(&queue->ready)) {
		cq->urgent = true;
		kick(cq);
	}
	biased_unlock(hold);
}

void ibal__cq_pause(struct queue *queue, bool paused)
{
	lock_hold hold = lock_briefly(queue->cq);

	queue->paused = paused;
	if (paused)
		list_remove(&queue->ready);
	show_and_unlock(queue, hold);
}

void ibal__cq_flush(struct queue *queue, uint64_t seq)
{
	lock_hold hold = lock_briefly(queue->cq);

	ibal__ring_flush(&queue->ring, seq);
	show_and_unlock(queue, hold);
}

void ibal__cq_flush_all(struct queue *queue)
{
	lock_hold hold = lock_briefly(queue->cq);

	queue->member.sealed = true;
	ibal__ring_flush(&queue->ring, 0);
	show_and_unlock(queue, hold);
}

void ibal__cq_void(struct queue *queue)
{
	lock_hold hold = lock_briefly(queue->cq);

	if (queue->member.shared)
		ibal__shared_void(queue);
	else
		ibal__ring_void(&queue->ring);
	biased_unlock(hold);
}

void ibal__cq_retract(struct queue *queue, uint64_t seq)
{
	lock_hold hold = lock_briefly(queue->cq);

	store_relaxed(&queue->ring.tail, seq);
	/* An MR may be waiting for one of those requests. Every waiter looks again. */
	waiters_wake(&queue->waiters, UINT64_MAX);
	biased_unlock(hold);
}

/* Under the lock: has the waiter woken once the ring has retired the requests below seq. */
static bool await(struct queue *queue, struct waiter *waiter, uint64_t seq)
{
	ibal__heap_remove(&queue->waiters, &waiter->node);
	if (load_relaxed(&queue->ring.retired) >= seq)
		return false;
	ibal__heap_add(&queue->waiters, &waiter->node, seq);
	if (seq > load_relaxed(&queue->awaited))
		store_relaxed(&queue->awaited, seq);
	serve_waiters(queue);
	return true;
}

bool ibal__cq_await_all(struct queue *queue)
{
	lock_hold hold = lock_briefly(queue->cq);
	const bool waits = await(queue, &queue->returned, load_acquire(&queue->ring.tail));

	biased_unlock(hold);
	return waits;
}

bool ibal__cq_await_room(struct queue *queue, uint64_t head)
{
	lock_hold hold = lock_briefly(queue->cq);
	const struct heap_node *queued = &queue->room.node;
	const bool waits = load_acquire(&queue->ring.head) < head;

	/* One event serves all the posts that have been refused, and comes for the first to fit. */
	if (waits && (!heap_has(&queue->waiters, queued) || head < queued->key))
		await(queue, &queue->room, head);
	biased_unlock(hold);
	return waits;
}

bool ibal__cq_await_key(struct key_use *use, struct waiter *waiter)
{
	struct queue *queue = container_of(use->cache, struct queue, poster.keys);
	lock_hold hold;
	bool waits;

	if (load_acquire(&use->last) <= load_acquire(&queue->ring.retired))
		return false;
	hold = lock_briefly(queue->cq);
	waits = await(queue, waiter, key_use_last_posted(use, load_acquire(&queue->ring.tail)));
	biased_unlock(hold);
	return waits;
}

bool ibal__cq_is_pending(struct queue *queue)
{
	lock_hold hold = lock_briefly(queue->cq);
	const bool pending = ring_is_pending(&queue->ring);

	biased_unlock(hold);
	return pending;
}

bool ibal__cq_needs_reaping(struct queue *queue)
{
	lock_hold hold = lock_briefly(queue->cq);
	const bool needs = needs_reaping(queue);

	biased_unlock(hold);
	return needs;
}

/* ---- Handing results out ---- */

static ALWAYS_INLINE struct queue *pop_ready(struct cq *cq)
{
	return container_of(list_pop(&cq->ready), struct queue, ready);
}

/* Copies out up to room results, of the requests below end. addrs may be NULL. */
static NOINLINE int take_any(struct queue *queue, uint64_t end, struct ibv_wc *wc, uint64_t *addrs,
			     int room)
{
	if (queue->member.shared)
		return ibal__shared_take(queue, end, wc, addrs, room);
	return ring_take(&queue->ring, end, wc, addrs, room);
}

static COLD int take_and_trace(struct queue *queue, uint64_t end, struct ibv_wc *wc, int room)
{
	uint64_t addrs[BATCH];
	const int count = take_any(queue, end, wc, addrs, room);

	ibal__trace_completions(queue->poster.keys.object, wc, addrs, count);
	return count;
}

/* For whoever has borrowed the queue, and holds no lock. room is at most BATCH. */
static ALWAYS_INLINE int take(struct queue *queue, uint64_t end, struct ibv_wc *wc, int room)
{
	if (unlikely(queue->poster.traced))
		return take_and_trace(queue, end, wc, room);
	if (queue->member.shared)
		return ibal__shared_take(queue, end, wc, NULL, room);
	return ring_take(&queue->ring, end, wc, NULL, room);
}

static void end_reclaim(struct queue *const *queue)
{
	lock_hold hold = lock_briefly((*queue)->cq);

	give_back((*queue)->cq, *queue);
	biased_unlock(hold);
}

void ibal__cq_reclaim(struct queue *queue, ibal_reclaim_fn *on_reclaim)
{
	for (;;) {
		lock_hold hold = lock_briefly(queue->cq);
		const uint64_t end = queue->ring.done;
		const bool any = queue->lent = has_results(queue);

		biased_unlock(hold);
		if (!any)
			return;

		struct queue *const lent ON_EXIT(end_reclaim) = queue;
		struct ibv_wc wc[BATCH];
		const int count = take(lent, end, wc, BATCH);

		if (on_reclaim)
			on_reclaim(wc, count, queue->context);
	}
}

/* ---- Delivering to handlers ---- */

/* Under the lock: lets another thread deliver. With more, the dispatcher is to come. */
static ALWAYS_INLINE void end_delivery(struct cq *cq, lock_hold hold, bool more)
{
	cq->delivering = false;
	if (unlikely(cq->missed)) {
		cq->missed = false;
		more = true;
	}
	biased_unlock(hold);
	if (unlikely(more))
		ibal_task_defer(&cq->task);
}

/* What a callback has been given, in case it throws. Clear cq once it has returned. */
struct callback {
	struct cq *cq;
	struct queue *queue; /* lent and pinned; may be NULL */
};

static COLD void recover_from_throw(struct cq *cq, struct queue *queue)
{
	lock_hold hold = lock_briefly(cq);

	if (queue) {
		give_back(cq, queue);
		gate_unpin(queue->handle);
	}
	end_delivery(cq, hold, true);
}

static ALWAYS_INLINE void end_callback(const struct callback *callback)
{
	if (unlikely(callback->cq))
		recover_from_throw(callback->cq, callback->queue);
}

/*
 * Gives one batch of a queue's results to its handler, and returns how many. The queue is off the
 * ready list, and its object is pinned. It is called and returns under the lock.
 */
static ALWAYS_INLINE int call_handler(struct cq *cq, lock_hold *hold, struct queue *queue,
				      uintptr_t thread, int room, const bool plain)
{
	const uint64_t end = queue->ring.done;
	const int most = room < BATCH ? room : BATCH;
	struct ibv_wc copies[BATCH];
	const struct ibv_wc *wc = copies;
	int count;

	queue->lent = true;
	if (plain)
		wc = ring_lend(&queue->ring, (uint64_t)most, &count);
	biased_unlock(*hold);
	{
		struct callback callback ON_EXIT(end_callback) = { cq, queue };

		test_hook(HOOK_BATCH_ADMITTED, queue->handle);
		if (!plain)
			count = take(queue, end, copies, most);
		test_hook(HOOK_BATCH_TAKEN, queue->handle);
		if (likely(queue->on_completion))
			queue->on_completion((ibal_qp_t){ queue->handle }, wc, count,
					     queue->context);
		callback.cq = NULL;
	}
	*hold = biased_lock_for(&cq->lock, thread);
	counter_add(&cq->delivered, (uint64_t)count);
	give_back(cq, queue);
	return count;
}

/* As deliver_batch(), for any queue and any way of pinning. */
static NOINLINE int deliver_any_batch(struct cq *cq, lock_hold *hold, struct queue *queue, int room)
{
	const struct pass pass = pass_for(queue->handle);
	int count;

	if (unlikely(!pass_admit(pass))) {
		/* A closing QP's results are for its teardown to hand back. */
		queue->paused = !gate_is_open(pass.handle);
		list_if_ready(cq, queue);
		return queue->paused ? 0 : -1;
	}
	count = call_handler(cq, hold, queue, (uintptr_t)pass.record, room, false);
	pass_leave(pass);
	return count;
}

/* Whether its results lie side by side in the ring. The one at the head is never silent. */
static ALWAYS_INLINE bool can_lend(const struct queue *queue)
{
	return likely(queue->plain) || (queue->poster.selective && !queue->poster.traced &&
					queue->ring.done - load_relaxed(&queue->ring.head) == 1);
}

/*
 * Pins the object of a queue that has results, and calls its handler. Returns the number of
 * results, or -1 if there is no memory for a pin. Until the pin, only the lock keeps the queue in
 * memory.
 */
static ALWAYS_INLINE int deliver_batch(struct cq *cq, lock_hold *hold, struct queue *queue,
				       struct pin_record *record, int room)
{
	const struct pass pass = { record, queue->handle };
	int count;

	assume(queue->slot);
	if (likely(can_lend(queue)) && pass_try(pass, PASS_FOR_CALLBACK, queue->slot)) {
		count = call_handler(cq, hold, queue, (uintptr_t)record, room, true);
		pass_end((struct pass){ record, queue->handle }, PASS_FOR_CALLBACK);
	} else {
		/* Through a local, so that the caller's can stay in a register. */
		lock_hold held = *hold;

		count = deliver_any_batch(cq, &held, queue, room);
		*hold = held;
	}
	return count;
}

/* Without the lock: delivers one event. Returns false if there is none, or no memory for a pin. */
static bool deliver_event(struct cq *cq)
{
	struct queue *queue = NULL;
	ibal_obj_t handle = 0;
	bool admitted = false, over;

	lock_acquire(&cq->event_lock);
	if (!list_empty(&cq->eventful)) {
		queue = container_of(cq->eventful.next, struct queue, eventful);
		handle = queue->handle;
		admitted = gate_admit(handle);
	}
	over = !admitted && (!queue || gate_is_open(handle));
	if (!over)
		unannounce(cq, queue);
	lock_release(&cq->event_lock);
	if (admitted) {
		const ibal_obj_t pinned ON_EXIT(unpin_on_exit) = handle;

		(void)pinned;
		queue->ops->deliver_event(queue);
	}
	return !over;
}

/* Drops the lock for the callbacks, and takes it again. */
static NOINLINE lock_hold deliver_events(struct cq *cq, lock_hold hold)
{
	struct callback callback ON_EXIT(end_callback) = { cq, NULL };

	biased_unlock(hold);
	for (int i = 0; i < EVENTS_PER_PASS && deliver_event(cq); i++)
		;
	callback.cq = NULL;
	return lock_briefly(cq);
}

static ALWAYS_INLINE bool has_backlog(const struct cq *cq)
{
	return !list_empty(&cq->ready) || load_relaxed(&cq->has_events);
}

/* Drops the lock for the device's call, and takes it again. */
static lock_hold arm_for_task(struct cq *cq, lock_hold hold)
{
	biased_unlock(hold);
	test_hook(HOOK_CQ_ARMING, ibal_obj_handle(cq));
	arm_device(cq, false);
	return lock_briefly(cq);
}

/*
 * Runs the handlers of up to "left" results, and returns how much of that is left. The caller holds
 * the lock and has set "delivering", and gives up both. dry says that it has just found the device
 * empty. The dispatcher's turn must leave the CQ armed.
 */
static ALWAYS_INLINE int deliver(struct cq *cq, lock_hold hold, int left, bool dry,
				 const bool for_task)
{
	struct pin_record *const record = own_record();
	uint32_t polls = dry ? 0 : load_relaxed(&cq->most_polls);
	bool must_arm = for_task, more = true;

	if (unlikely(load_relaxed(&cq->has_events)))
		hold = deliver_events(cq, hold);
	while (likely(left > 0)) {
		if (!list_empty(&cq->ready)) {
			const int count = deliver_batch(cq, &hold, pop_ready(cq), record, left);

			if (unlikely(count < 0))
				break;
			left -= count;
			/* A handler may have posted, and a poll costs far less than an arming. */
			if (must_arm && !polls && count)
				polls = load_relaxed(&cq->most_polls);
		} else if (polls) {
			if (reap(cq) < cq->full_poll)
				polls = 0;
			else if (unlikely(!--polls))
				break;
		} else if (must_arm && !load_relaxed(&cq->armed)) {
			hold = arm_for_task(cq, hold);
			must_arm = false;
			/* A completion from before the arming raises no event. */
			polls = load_relaxed(&cq->most_polls);
		} else {
			more = false;
			break;
		}
	}
	if (unlikely(load_relaxed(&cq->has_events)))
		hold = deliver_events(cq, hold);
	/* After a user's turn, what is still in the device has raised an event of its own. */
	end_delivery(cq, hold,
		     (for_task && more) || (cq->mode == IBAL_CQ_DISPATCH && has_backlog(cq)));
	return left;
}

static NOINLINE int deliver_for_user(struct cq *cq, lock_hold hold, int left, bool dry)
{
	return deliver(cq, hold, left, dry, false);
}

static COLD int refuse(const struct cq *cq, const char *call, int count)
{
	if (count < 0)
		return ibal_set_error(-EINVAL, "%s cannot take %d completions", call, count);
	return ibal_set_error(-EINVAL, "%s is not for %s, whose mode is %s: use %s", call,
			      ibal_obj_name(cq), mode_names[cq->mode],
			      cq->mode == IBAL_CQ_POLL ? "ibal_cq_poll" : "ibal_cq_process");
}

/*
 * It is called under the lock, and gives that up. Most turns are one poll that gives one queue's
 * results, and that queue need not join the ready list.
 */
static ALWAYS_INLINE int process(struct cq *cq, lock_hold hold, int budget,
				 struct pin_record *record)
{
	struct ibv_wc wc[REAP_BATCH];
	int count, delivered = 0;

	if (unlikely(cq->delivering)) {
		biased_unlock(hold);
		return 0;
	}
	cq->delivering = true;
	if (unlikely(has_backlog(cq)) || unlikely(!budget))
		return budget - deliver_for_user(cq, hold, budget, false);
	count = poll_device(cq, wc);
	if (count > 0) {
		const struct ibv_wc *next = wc, *const end = wc + count;
		struct queue *queue = enter_run(cq, &next, end);

		if (likely(next == end) && unlikely(queue->poster.selective))
			retire(queue);
		if (likely(next == end) && likely(has_results(queue)) && likely(!queue->paused)) {
			delivered = deliver_batch(cq, &hold, queue, record, budget);
			delivered = delivered < 0 ? 0 : delivered;
		} else {
			if (queue)
				advance(cq, queue);
			enter_all(cq, next, end);
		}
	} else if (unlikely(count < 0)) {
		count = fail_poll(cq);
	}
	if (unlikely(has_backlog(cq)) || unlikely(count >= cq->full_poll))
		return budget -
		       deliver_for_user(cq, hold, budget - delivered, count < cq->full_poll);
	end_delivery(cq, hold, false);
	return delivered;
}

static ALWAYS_INLINE void end_process_pass(const struct pass *pass)
{
	pass_end(*pass, PASS_FOR_PROCESS);
}

static NOINLINE int pin_and_process(ibal_cq_t cq, int budget)
{
	const struct pass pass = pass_for(cq.obj);
	int err;
	struct cq *state = pass_enter(pass, &ibal__cq_class, &err);

	if (!state)
		return err;

	const struct pass pinned ON_EXIT(leave_on_exit) = pass;

	if (state->mode == IBAL_CQ_POLL || budget < 0)
		return refuse(state, "ibal_cq_process", budget);

	struct cq *const occupied ON_EXIT(cq_leave) = cq_enter(state);

	(void)occupied;
	return process(state, biased_lock(&state->lock), budget, pinned.record);
}

static ALWAYS_INLINE struct biased_lock *lock_of_cq(void *cq)
{
	return &((struct cq *)cq)->lock;
}

static ALWAYS_INLINE bool has_handlers(const void *state)
{
	const struct cq *cq = state;

	return cq->mode != IBAL_CQ_POLL;
}

int ibal_cq_process(ibal_cq_t cq, int budget)
{
	const struct call call = { &ibal__cq_class, 0, has_handlers, lock_of_cq, PASS_FOR_PROCESS,
				   MEMOS_OF_PROCESS };
	const struct pass pass = pass_for(cq.obj);
	lock_hold hold;
	struct cq *state = likely(budget > 0) ? shortcut_enter(call, pass, &hold) : NULL;

	if (likely(state)) {
		const struct pass pinned ON_EXIT(end_process_pass) = pass;
		struct cq *occupied ON_EXIT(cq_leave) = NULL;

		if (cq_try_enter(state, &occupied))
			return process(state, hold, budget, pinned.record);
		biased_unlock(hold);
	}
	return pin_and_process(cq, budget);
}

/* ---- IBAL_CQ_POLL ---- */

/* This thread's calls of on_notify, and the queues that it has polled in them. Each is pinned. */
static _Thread_local struct notices {
	unsigned depth;
	struct queue *borrowed;
} notices;

/* Under the lock. The results of a closing QP are for its teardown to hand back. */
static ALWAYS_INLINE bool has_ready(struct cq *cq)
{
	while (!list_empty(&cq->ready)) {
		struct queue *queue = container_of(cq->ready.next, struct queue, ready);

		if (likely(slot_is_live(queue->slot, queue->handle)))
			return true;
		pop_ready(cq)->paused = true;
	}
	return false;
}

/* A queue is lent to one thread's on_notify at a time, and any other passes it over until then. */
static NOINLINE bool borrow(struct queue *queue)
{
	if (queue->borrower)
		return queue->borrower == &notices;
	if (!gate_admit(queue->handle))
		return false;
	queue->lent = true;
	queue->borrower = &notices;
	queue->next_borrowed = notices.borrowed;
	notices.borrowed = queue;
	return true;
}

/* It is called under the lock, and gives that up. */
static ALWAYS_INLINE int poll_results(struct cq *cq, lock_hold hold, int room, struct ibv_wc *wc,
				      uint64_t *addrs)
{
	const bool in_notice = notices.depth;
	uint32_t polls = load_relaxed(&cq->most_polls);
	struct list passed_over;
	int count = 0;

	list_init(&passed_over);
	while (count < room) {
		struct queue *queue;

		if (!has_ready(cq)) {
			if (!polls)
				break;
			polls = reap(cq) < cq->full_poll ? 0 : polls - 1;
			continue;
		}
		queue = pop_ready(cq);
		if (unlikely(in_notice) && !borrow(queue)) {
			list_append(&passed_over, &queue->ready);
			continue;
		}
		/* A batch at a time, so that queues take turns. */
		const int most = room - count < BATCH ? room - count : BATCH;

		if (likely(!queue->member.shared) && !addrs)
			count += ring_take(&queue->ring, queue->ring.done, wc + count, NULL, most);
		else
			count += take_any(queue, queue->ring.done, wc + count,
					  addrs ? addrs + count : NULL, most);
		if (unlikely(queue->lent))
			list_if_ready(cq, queue);
		else
			give_back(cq, queue);
	}
	list_splice(&cq->ready, &passed_over);
	counter_add(&cq->delivered, (uint64_t)count);
	biased_unlock(hold);
	return count;
}

static COLD int poll_and_trace(struct cq *cq, int room, struct ibv_wc *wc)
{
	int count = 0, taken;

	do {
		uint64_t addrs[BATCH];

		taken = poll_results(cq, biased_lock(&cq->lock),
				     room - count < BATCH ? room - count : BATCH, wc + count,
				     addrs);
		ibal__trace_completions(cq, wc + count, addrs, taken);
		count += taken;
	} while (taken == BATCH);
	return count;
}

static NOINLINE int pin_and_poll(ibal_cq_t cq, int count, struct ibv_wc *wc)
{
	const struct pass pass = pass_for(cq.obj);
	int err;
	struct cq *state = pass_enter(pass, &ibal__cq_class, &err);

	if (unlikely(!state))
		return err;

	const struct pass pinned ON_EXIT(leave_on_exit) = pass;
	struct cq *const occupied ON_EXIT(cq_leave) = cq_enter(state);

	(void)pinned;
	(void)occupied;
	if (unlikely(state->mode != IBAL_CQ_POLL || count < 0))
		return refuse(state, "ibal_cq_poll", count);
	if (unlikely(!wc))
		return count ? ibal__fail_null("ibal_cq_poll", "wc") : 0;
	if (unlikely(state->traced))
		return poll_and_trace(state, count, wc);
	return poll_results(state, biased_lock(&state->lock), count, wc, NULL);
}

static ALWAYS_INLINE bool is_polled_quietly(const void *state)
{
	const struct cq *cq = state;

	return cq->mode == IBAL_CQ_POLL && !cq->traced;
}

int ibal_cq_poll(ibal_cq_t cq, int count, struct ibv_wc *wc)
{
	const struct call call = { &ibal__cq_class, 0, is_polled_quietly, lock_of_cq, PASS_FOR_LEAF,
				   MEMOS_OF_POLL };
	const struct pass pass = pass_for(cq.obj);
	lock_hold hold;
	struct cq *state = likely(count > 0 && wc) ? shortcut_enter(call, pass, &hold) : NULL;
	struct cq *occupied = NULL;
	int result = -1;

	if (likely(state)) {
		if (cq_try_enter(state, &occupied))
			result = poll_results(state, hold, count, wc, NULL);
		else
			biased_unlock(hold);
		cq_leave(&occupied);
		pass_end_at_once(pass, call.entry);
	}
	return likely(result >= 0) ? result : pin_and_poll(cq, count, wc);
}

/* Under the lock. */
static void reap_until_ready(struct cq *cq)
{
	for (uint32_t polls = load_relaxed(&cq->most_polls); polls && !has_ready(cq) && reap(cq);)
		polls--;
}

/* No completion says whether it was solicited, so any that no event vouches for counts as such. */
static void look_after_arming(struct cq *cq)
{
	const lock_hold hold = lock_briefly(cq);

	reap_until_ready(cq);
	/* If polling is suspended, it is ibal__cq_resume() that finds them. */
	cq->urgent = has_ready(cq) || cq->poll == poll_nothing;
	kick(cq);
	biased_unlock(hold);
}

static void arm_for_notice(struct cq *cq, enum cq_notice notice)
{
	lock_hold hold;

	test_hook(HOOK_CQ_ARMING, ibal_obj_handle(cq));
	/* Under the lock, because some devices let a solicited arming replace a wider one. */
	hold = lock_briefly(cq);
	if (notice > cq->notice)
		cq->notice = notice;
	arm_device(cq, cq->notice == NOTICE_SOLICITED);
	biased_unlock(hold);
	look_after_arming(cq);
}

int ibal_cq_arm(ibal_cq_t cq, bool solicited_only)
{
	int err;
	struct cq *state = gate_enter(cq.obj, &ibal__cq_class, &err);

	if (!state)
		return err;
	if (state->mode == IBAL_CQ_POLL)
		arm_for_notice(state, solicited_only ? NOTICE_SOLICITED : NOTICE_ANY);
	else
		err = refuse(state, "ibal_cq_arm", 0);
	gate_unpin(cq.obj);
	return err;
}

/* Calls of on_notify can nest, or interleave on fibers. The last to end returns the queues. */
static void end_notice(const ibal_obj_t *handle)
{
	notices.depth--;
	while (!notices.depth && notices.borrowed) {
		struct queue *queue = notices.borrowed;
		lock_hold hold = lock_briefly(queue->cq);

		notices.borrowed = queue->next_borrowed;
		queue->borrower = NULL;
		give_back(queue->cq, queue);
		kick(queue->cq);
		biased_unlock(hold);
		gate_unpin(queue->handle);
	}
	gate_unpin(*handle);
}

static void notify_if_due(struct cq *cq)
{
	lock_hold hold = lock_briefly(cq);
	const bool fired = cq->notice != NOTICE_NONE && !load_relaxed(&cq->armed);
	bool due;

	if (fired)
		reap_until_ready(cq);
	due = cq->notice != NOTICE_NONE && has_ready(cq) &&
	      (cq->notice == NOTICE_ANY || fired || cq->urgent);
	if (due)
		cq->notice = NOTICE_NONE;
	biased_unlock(hold);
	if (!due && fired) {
		/* The event was for a signal of the library's own, or for a result since polled. */
		arm_for_notice(cq, NOTICE_NONE);
	} else if (due && cq->on_notify && gate_admit(ibal_obj_handle(cq))) {
		const ibal_obj_t pinned ON_EXIT(end_notice) = ibal_obj_handle(cq);

		notices.depth++;
		cq->on_notify((ibal_cq_t){ pinned }, ibal_obj_context(cq));
	}
}

/* ---- The object ---- */

/* The CQ's own callbacks. It drops the lock for them, and takes it again. */
static lock_hold call_for_cq(struct cq *cq, lock_hold hold)
{
	struct callback callback ON_EXIT(end_callback) = { cq, NULL };

	biased_unlock(hold);
	ibal__inbox_deliver(&cq->inbox, INBOX_SIZE, cq, cq->on_event);
	if (cq->mode == IBAL_CQ_POLL)
		notify_if_due(cq);
	callback.cq = NULL;
	return lock_briefly(cq);
}

static void run(void *arg, unsigned reasons)
{
	struct cq *cq = arg;
	lock_hold hold = lock_briefly(cq);

	(void)reasons;
	if (unlikely(cq->broken) && !cq->breakage_seen) {
		cq->breakage_seen = true;
		fail_all(cq);
	}
	if (cq->delivering) {
		cq->missed = true;
		biased_unlock(hold);
		return;
	}
	cq->delivering = true;
	if (cq->mode == IBAL_CQ_POLL && load_relaxed(&cq->has_events))
		hold = deliver_events(cq, hold);
	if (cq->mode == IBAL_CQ_POLL || load_relaxed(&cq->inbox.count))
		hold = call_for_cq(cq, hold);
	if (cq->mode == IBAL_CQ_DISPATCH)
		deliver(cq, hold, TASK_BUDGET, false, true);
	else
		end_delivery(cq, hold, cq->mode == IBAL_CQ_POLL && load_relaxed(&cq->has_events));
}

static void on_async_event(void *state, enum ibv_event_type type)
{
	struct cq *cq = state;

	if (type != IBV_EVENT_CQ_ERR)
		return;
	cq->broken = true;
	ibal__inbox_add(&cq->inbox, type, 0);
	ibal_task_defer(&cq->task);
}

/* A child that is forked inside on_notify is in no callback of its own instances. */
static void forget_notices(void)
{
	notices = (struct notices){ 0 };
}

static int atfork_error;

static void register_atfork(void)
{
	atfork_error = -pthread_atfork(NULL, NULL, forget_notices);
}

int ibal__cq_init(struct cq *cq)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_mutex_init(&cq->suspend, NULL);
	pthread_mutex_init(&cq->room, NULL);
	ibal__biased_lock_init(&cq->lock, cq, cq->single_threaded);
	ibal__biased_lock_init(&cq->doorbell, cq, true);
	list_init(&cq->ready);
	list_init(&cq->eventful);
	ibal_task_init(&cq->task, cq, 0, run, cq);
	cq->target.notify = on_completion_event;
	pthread_once(&once, register_atfork);
	if (atfork_error || add_indexes(cq))
		return ibal_set_error(-ENOMEM, "cannot create the CQ: out of memory");
	return ibal__target_add(cq->dev, &cq->target, cq, on_async_event);
}

void ibal__cq_start(struct cq *cq)
{
	const unsigned traits = cq->dev->adapter.traits;

	cq->poll = usual_poll(cq);
	cq->full_poll = traits & ADAPTER_SHORT_POLLS ? 1 : REAP_BATCH;
	cq->needs_suspending = cq->domain || (traits & ADAPTER_DESTROY_EXCLUDES_POLL);
	if (cq->mode == IBAL_CQ_DISPATCH)
		arm_device(cq, false);
}

bool ibal__cq_occupy(struct cq *cq, struct cq **occupied)
{
	uintptr_t occupant = 0;

	if (ibal__refilling)
		return true;
	/* Relaxed, so that this hides no race from ThreadSanitizer. */
	if (!atomic_compare_exchange_strong_explicit(&cq->occupant, &occupant, this_thread(),
						     memory_order_relaxed, memory_order_relaxed))
		return occupant == this_thread();
	*occupied = cq;
	return true;
}

void ibal__cq_report_intruder(const struct cq *cq)
{
	static const char complaint[] =
		"two threads are inside this single_threaded CQ or its QPs at once";

	if (ibal_log_enabled(cq, IBAL_LOG_ERROR))
		ibal_log(cq, IBAL_LOG_ERROR, "%s", complaint);
	else if (SANITIZING)
		fprintf(stderr, "libibal: %s: %s\n", ibal_obj_name(cq), complaint);
}

static int teardown(void *state)
{
	struct cq *cq = state;
	const struct provider *provider = dev_provider(cq->dev);
	int err = cq->native ? provider->destroy_cq(cq->native) : 0;

	err = ibal__dev_destroyed(cq->dev, err, "destroy the CQ");
	if (err)
		return err;
	cq->native = NULL;
	ibal__target_remove(cq->dev, &cq->target);
	err = cq->domain ? provider->dealloc_td(cq->domain) : 0;
	return ibal__dev_destroyed(cq->dev, err, "free the thread domain");
}

static void release(void *state)
{
	struct cq *cq = state;

	pthread_mutex_destroy(&cq->suspend);
	pthread_mutex_destroy(&cq->room);
	free(cq->queues);
	free(cq->indexes);
}

static void dump(void *state, struct ibal_dumper *dumper)
{
	const struct cq *cq = state;

	ibal_dump_string(dumper, "mode", mode_names[cq->mode]);
	ibal_dump_number(dumper, "size", cq->size);
	ibal_dump_number(dumper, "reserved", cq->reserved);
	ibal_dump_number(dumper, "delivered", cq->delivered);
}

const struct ibal_class ibal__cq_class = {
	.name = "cq",
	.size = sizeof(struct cq),
	.teardown = teardown,
	.release = release,
	.dump = dump,
};
