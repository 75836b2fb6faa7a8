/*
 * The path of a completion from the device to the user.
 *
 * Any thread may reap, under the CQ's lock: see reap.h. One thread at a time delivers: it pins the
 * object of the first ready queue, takes a batch of completions, drops the lock and calls the
 * handler. So posting, reaping and the teardown of other QPs can continue during a handler. With
 * IBAL_CQ_POLL there is no delivery, and ibal_cq_poll() copies the completions out under the lock.
 */
#include "al/verbs/cq.h"

#include <stdlib.h>
#include <string.h>

#include "al/verbs/reap.h"
#include "al/verbs/shortcut.h"
#include "complib/usdt.h"

/*
 * The most completions that one run of the task delivers before other CQs and teardown get a turn.
 */
#define TASK_BUDGET 128
#define EVENTS_PER_PASS 64
#define ARM_RETRY_MS 10
#define FIRST_INDEXES 4

_Static_assert(offsetof(struct cq, target) == 0, "see struct target");

static const char *const mode_names[] = {
	[IBAL_CQ_DISPATCH] = "IBAL_CQ_DISPATCH",
	[IBAL_CQ_MANUAL] = "IBAL_CQ_MANUAL",
	[IBAL_CQ_POLL] = "IBAL_CQ_POLL",
};

static lock_guard lock_briefly(struct cq *cq)
{
	return ibal__biased_lock_briefly(&cq->lock);
}

static ALWAYS_INLINE bool has_events(const struct cq *cq)
{
	return load_relaxed(&cq->deferred) & DEFERRED_EVENTS;
}

static bool has_fd(const struct cq *cq)
{
	return load_acquire(&cq->deferred) & DEFERRED_FD;
}

/* Wakes whoever runs this CQ's handlers: the waiter on its descriptor, or the dispatcher. */
static void wake(struct cq *cq)
{
	if (has_fd(cq))
		ibal__cq_fd_signal(&cq->fd);
	else if (cq->mode != IBAL_CQ_MANUAL)
		ibal_task_defer(&cq->task);
}

/* Wakes the CQ's consumer if any queue is ready. */
static void kick(struct cq *cq)
{
	if (!list_empty(&cq->ready) && (cq->mode != IBAL_CQ_POLL || cq->notice != NOTICE_NONE))
		wake(cq);
}

/* ---- Arming ---- */

/* If arming fails, a timer runs the task in place of the event. */
static void arm_device(struct cq *cq, bool solicited_only)
{
	if (solicited_only && (cq->dev->adapter.traits & ADAPTER_NO_SOLICITED))
		solicited_only = false;
	/*
	 * Set it before the call, since the event can come at once. The exchange synchronizes with
	 * the thread that read the last event: mlx5 counts events as they are read, and ignores an
	 * arming with an older count.
	 */
	atomic_exchange(&cq->armed, true);
	if (likely(!ibv_req_notify_cq(cq->native, solicited_only)) || cq->dev->lost)
		return;
	cq->armed = false;
	ibal_task_set_timer(&cq->task, ARM_RETRY_MS);
}

static void note_completion_event(struct cq *cq)
{
	test_hook(HOOK_CQ_EVENT, ibal_obj_handle(cq));
	atomic_fetch_add_explicit(&cq->notifications, 1, memory_order_relaxed);
	store_release(&cq->armed, false);
}

static void on_completion_event(void *cq)
{
	note_completion_event(cq);
	wake(cq);
}

/* ---- For the objects that have queues here ---- */

void ibal__cq_reap_without_waiting(struct cq *cq)
{
	bool more = true;

	for (uint32_t left = load_relaxed(&cq->most_polls); more && left; left--) {
		lock_guard guard = lock_briefly(cq);

		more = ibal__reap(cq) != 0;
		if (more)
			kick(cq);
		biased_unlock(guard);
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

static void set_method(struct cq *cq, enum poll_method method)
{
	lock_guard guard = lock_briefly(cq);

	cq->method = method;
	biased_unlock(guard);
}

static enum poll_method usual_method(const struct cq *cq)
{
	if (cq->domain && !cq->has_datagrams)
		return POLL_EXTENDED;
	return cq->dev->adapter.info.transport == IBV_TRANSPORT_IWARP ? POLL_IWARP : POLL_ARRAY;
}

void ibal__cq_suspend(struct cq *cq)
{
	if (!cq->needs_suspending)
		return;
	pthread_mutex_lock(&cq->suspend);
	set_method(cq, POLL_SUSPENDED);
}

void ibal__cq_resume(struct cq *cq)
{
	if (!cq->needs_suspending)
		return;
	set_method(cq, usual_method(cq));
	/*
	 * A thread that polled meanwhile saw an empty CQ, and may have armed it and gone to sleep.
	 */
	ibal__cq_reap_without_waiting(cq);
	pthread_mutex_unlock(&cq->suspend);
}

/*
 * An extended poll costs a call for each field, so it skips the UD fields. Use ibv_poll_cq()
 * instead.
 */
void ibal__cq_expect_datagrams(struct cq *cq)
{
	if (!cq->domain)
		return;
	ibal__cq_suspend(cq);
	cq->has_datagrams = true;
	ibal__cq_resume(cq);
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
	struct cq *cq = cold(queue)->cq;
	lock_guard guard = lock_briefly(cq);
	const int err = cq->first_free ? 0 : add_indexes(cq);

	if (!err) {
		const uint32_t index = cq->first_free;

		cq->first_free = cq->indexes[index].next_free;
		cq->queues[index] = queue;
		ibal__ring_start(&queue->ring, kind, index, cq->indexes[index].next_seq);
		cold(queue)->first = queue->ring.done;
		set_paused(queue, false);
	}
	biased_unlock(guard);
	if (err == -ENOSPC)
		return ibal_set_error(err, "cannot create the QP: a CQ can serve %u queues",
				      RING_MAX_QUEUES - 1);
	return err ? ibal_set_error(err, "cannot create the QP: out of memory") : 0;
}

void ibal__cq_map(struct queue *queue)
{
	struct cq *cq = cold(queue)->cq;
	lock_guard guard = lock_briefly(cq);
	struct queue *earlier = queue_by_qp_num(cq, queue->poster.cold->qp_num);

	if (earlier) {
		/*
		 * The device has reused the number of a QP whose last completions are still unread.
		 */
		biased_unlock(guard);
		ibal__cq_reap(cq);
		guard = lock_briefly(cq);
		earlier = queue_by_qp_num(cq, queue->poster.cold->qp_num);
	}
	if (earlier)
		ibal__hash_remove(&cq->by_qp_num, &earlier->member->by_qp_num);
	ibal__hash_add(&cq->by_qp_num, &queue->member->by_qp_num, queue->poster.cold->qp_num);
	biased_unlock(guard);
}

/* Under the event lock. */
static void unannounce(struct cq *cq, struct queue *queue)
{
	list_remove(&cold(queue)->with_events);
	if (list_empty(&cq->with_events))
		cq->deferred &= (uint8_t)~DEFERRED_EVENTS;
}

void ibal__cq_detach(struct queue *queue)
{
	struct cq *cq = cold(queue)->cq;
	const uint32_t index = (uint32_t)queue->ring.tag >> WR_ID_KIND_BITS;
	lock_guard guard = lock_briefly(cq);

	if (index) {
		cq->queues[index] = NULL;
		cq->indexes[index] = (struct cq_index){ queue->ring.done, cq->first_free };
		cq->first_free = index;
	}
	if (queue->shared)
		ibal__hash_remove(&cq->by_qp_num, &queue->member->by_qp_num);
	biased_unlock(guard);
	lock_acquire(&cq->event_lock);
	unannounce(cq, queue);
	lock_release(&cq->event_lock);
}

void ibal__cq_announce(struct queue *queue)
{
	struct cq *cq = cold(queue)->cq;

	lock_acquire(&cq->event_lock);
	if (!list_linked(&cold(queue)->with_events))
		list_append(&cq->with_events, &cold(queue)->with_events);
	cq->deferred |= DEFERRED_EVENTS;
	lock_release(&cq->event_lock);
	wake(cq);
}

/* Ends a change that may have made completions ready without any event from the device. */
static void show_and_unlock(struct queue *queue, lock_guard guard)
{
	struct cq *cq = cold(queue)->cq;

	advance(cq, queue);
	if (list_linked(&queue->ready)) {
		cq->urgent = true;
		kick(cq);
	}
	biased_unlock(guard);
}

void ibal__cq_pause(struct queue *queue, bool paused)
{
	lock_guard guard = lock_briefly(cold(queue)->cq);

	set_paused(queue, paused);
	show_and_unlock(queue, guard);
}

void ibal__cq_flush(struct queue *queue, uint64_t seq)
{
	lock_guard guard = lock_briefly(cold(queue)->cq);

	ibal__ring_flush(&queue->ring, seq);
	show_and_unlock(queue, guard);
}

void ibal__cq_flush_all(struct queue *queue)
{
	lock_guard guard = lock_briefly(cold(queue)->cq);

	if (queue->shared)
		queue->member->sealed = true;
	ibal__ring_flush(&queue->ring, 0);
	show_and_unlock(queue, guard);
}

void ibal__cq_void(struct queue *queue)
{
	lock_guard guard = lock_briefly(cold(queue)->cq);

	if (queue->shared)
		ibal__shared_void(queue);
	else
		ibal__ring_void(&queue->ring);
	biased_unlock(guard);
}

void ibal__cq_retract(struct queue *queue, uint64_t seq)
{
	lock_guard guard = lock_briefly(cold(queue)->cq);

	ibal__ring_retract(&queue->ring, seq);
	/* An MR may be waiting for one of those requests, so make every waiter recheck. */
	ibal__waiters_wake(&queue->waiters, UINT64_MAX);
	biased_unlock(guard);
}

/*
 * Under the lock: queues the waiter, to be woken once the requests below seq have retired. Returns
 * false if they already have.
 */
static bool await(struct queue *queue, struct waiter *waiter, uint64_t seq)
{
	ibal__heap_remove(&queue->waiters, &waiter->node);
	if (load_relaxed(&queue->ring.retired) >= seq)
		return false;
	ibal__heap_add(&queue->waiters, &waiter->node, seq);
	if (seq > load_relaxed(&cold(queue)->awaited))
		store_relaxed(&cold(queue)->awaited, seq);
	ibal__queue_serve_waiters(queue);
	return true;
}

bool ibal__cq_await_all(struct queue *queue)
{
	lock_guard guard = lock_briefly(cold(queue)->cq);
	const bool waits = await(queue, &cold(queue)->returned, load_acquire(&queue->ring.tail));

	biased_unlock(guard);
	return waits;
}

bool ibal__cq_await_room(struct queue *queue, uint64_t head)
{
	lock_guard guard = lock_briefly(cold(queue)->cq);
	const struct heap_node *queued = &cold(queue)->room.node;
	const bool waits = load_acquire(&queue->ring.head) < head;

	/*
	 * One event serves all the refused posts, and is raised when the first of them would fit.
	 */
	if (waits && (!heap_has(&queue->waiters, queued) || head < queued->key))
		await(queue, &cold(queue)->room, head);
	biased_unlock(guard);
	return waits;
}

bool ibal__cq_await_key(struct key_use *use, struct waiter *waiter)
{
	struct queue *queue = container_of(use->cache, struct queue_cold, poster.keys)->queue;
	lock_guard guard;
	bool waits;

	if (load_acquire(&use->last) <= load_acquire(&queue->ring.retired))
		return false;
	guard = lock_briefly(cold(queue)->cq);
	waits = await(queue, waiter, key_use_last_posted(use, load_acquire(&queue->ring.tail)));
	biased_unlock(guard);
	return waits;
}

bool ibal__cq_await(struct queue *queue, struct waiter *waiter, uint64_t seq)
{
	lock_guard guard = lock_briefly(cold(queue)->cq);
	const bool waits = !cold(queue)->closed && await(queue, waiter, seq);

	biased_unlock(guard);
	return waits;
}

void ibal__cq_close_queue(struct queue *queue)
{
	lock_guard guard = lock_briefly(cold(queue)->cq);

	cold(queue)->closed = true;
	ibal__waiters_wake(&queue->waiters, UINT64_MAX);
	biased_unlock(guard);
}

bool ibal__cq_is_pending(struct queue *queue)
{
	lock_guard guard = lock_briefly(cold(queue)->cq);
	const bool pending = ring_is_pending(&queue->ring);

	biased_unlock(guard);
	return pending;
}

bool ibal__cq_needs_reaping(struct queue *queue)
{
	lock_guard guard = lock_briefly(cold(queue)->cq);
	const bool needs = queue_needs_reaping(queue);

	biased_unlock(guard);
	return needs;
}

/* ---- Under the lock: handing completions to the user ---- */

static ALWAYS_INLINE struct queue *first_ready(const struct cq *cq)
{
	return container_of(cq->ready.next, struct queue, ready);
}

static ALWAYS_INLINE struct queue *pop_ready(struct cq *cq)
{
	return container_of(list_pop(&cq->ready), struct queue, ready);
}

/*
 * If the queue has more completions, puts it at the back of the ready list, so that queues take
 * turns.
 */
static ALWAYS_INLINE void list_the_rest(struct cq *cq, struct queue *queue)
{
	if (unlikely(has_results(queue)))
		list_append(&cq->ready, &queue->ready);
}

/* Copies out up to room results. addrs may be NULL. */
static ALWAYS_INLINE int take(struct queue *queue, struct ibv_wc *wc, uint64_t *addrs, int room)
{
	if (queue->shared)
		return shared_take(queue, wc, addrs, room);
	return ring_take(&queue->ring, wc, addrs, room);
}

/* Completions that have been copied out for a callback. */
struct batch {
	struct ibv_wc wc[BATCH];
	uint64_t addrs[BATCH]; /* if it is traced */
	bool traced;
};

static ALWAYS_INLINE int take_batch(struct queue *queue, struct batch *batch, int room)
{
	batch->traced = load_relaxed(&queue->poster.traced);
	if (unlikely(batch->traced))
		return take(queue, batch->wc, batch->addrs, room);
	return take(queue, batch->wc, NULL, room);
}

/* Without the lock, since it calls the user. */
static ALWAYS_INLINE void trace_batch(const struct queue *queue, const struct batch *batch,
				      int count)
{
	if (unlikely(batch->traced))
		ibal__trace_completions(queue->poster.cold->keys.object, batch->wc, batch->addrs,
					count);
}

/* Call after take(), once the callback, if any, has returned. */
static ALWAYS_INLINE void finish_batch(struct queue *queue)
{
	if (queue->shared)
		shared_retire(queue);
	queue->fussy |= queue->poster.selective && has_results(queue);
	retire(queue);
}

static void end_reclaim(struct queue *const *queue)
{
	lock_guard guard = lock_briefly(cold(*queue)->cq);

	finish_batch(*queue);
	biased_unlock(guard);
}

void ibal__cq_reclaim(struct queue *queue, ibal_reclaim_fn *on_reclaim, void *context)
{
	for (;;) {
		struct batch batch;
		lock_guard guard = lock_briefly(cold(queue)->cq);
		const int count = has_results(queue) ? take_batch(queue, &batch, BATCH) : 0;

		biased_unlock(guard);
		if (!count)
			return;

		struct queue *const in_handler ON_EXIT(end_reclaim) = queue;

		trace_batch(in_handler, &batch, count);
		USDT(completion, in_handler->handle, &batch.wc[0], count);
		if (on_reclaim)
			on_reclaim(batch.wc, count, context);
	}
}

/* ---- Delivering to handlers ---- */

/* Under the lock, which it releases: lets another thread deliver. If "more" is set, wakes one. */
static ALWAYS_INLINE void end_delivery(struct cq *cq, lock_guard guard, bool more)
{
	cq->delivering = false;
	if (unlikely(load_relaxed(&cq->deferred) & DEFERRED_TASK)) {
		cq->deferred &= (uint8_t)~DEFERRED_TASK;
		ibal_task_defer(&cq->task);
	}
	biased_unlock(guard);
	if (unlikely(more))
		wake(cq);
}

/* What the thread that delivers has got. Each implies those above it. */
enum footing {
	CQ_PINNED,
	CQ_IN_ENTRY, /* the pin is in ENTRY_FOR_PROCESS, which allows reserved_pin_nested() */
	LOCK_BIASED, /* it has taken the lock by its bias */
};

/* What must be cleaned up if a callback throws. Clear cq once the callback has returned. */
struct callback {
	struct cq *cq;
	struct queue *queue; /* pinned, and its completions are with the callback; may be NULL */
	enum footing footing;
};

/* Until its object is pinned, only the CQ's lock keeps a queue from being freed. */
static ALWAYS_INLINE bool pin_queue(struct pin_record *record, const struct queue *queue,
				    enum footing footing)
{
	const struct pin_ctx ctx = { record, queue->handle };

	return likely(footing == CQ_PINNED ? ctx_pin_live(ctx)
					   : reserved_pin_nested(ctx, queue->slot));
}

static ALWAYS_INLINE void unpin_queue(struct pin_record *record, const struct queue *queue,
				      enum footing footing)
{
	const struct pin_ctx ctx = { record, queue->handle };

	if (footing == CQ_PINNED)
		ctx_unpin(ctx);
	else
		reserved_unpin(ctx, ENTRY_FOR_CALLBACK, queue->slot);
}

static COLD void recover_from_throw(struct cq *cq, struct queue *queue, enum footing footing)
{
	lock_guard guard = lock_briefly(cq);

	if (queue) {
		finish_batch(queue);
		unpin_queue(own_record(), queue, footing);
	}
	cq->deferred |= DEFERRED_TASK;
	end_delivery(cq, guard, true);
}

static ALWAYS_INLINE void end_callback(const struct callback *callback)
{
	if (unlikely(callback->cq))
		recover_from_throw(callback->cq, callback->queue, callback->footing);
}

/* One thread's turn at running a CQ's handlers. It holds the lock, except during a callback. */
struct turn {
	lock_guard guard;
	int left; /* of its budget */
	bool dry; /* its last poll has emptied the device */
};

/* Skips a queue whose object could not be pinned. Returns false if that was for lack of memory. */
static COLD bool skip_queue(struct queue *queue)
{
	/* A closing QP's completions are returned by its teardown, so pause its queue. */
	set_paused(queue, !gate_is_open(queue->handle));
	list_if_ready(cold(queue)->cq, queue);
	return queue->paused;
}

/*
 * Drops the lock for a queue's handler, then retires what that has had, and unpins the queue's
 * object. "copies" is the batch that wc is in, or NULL if the handler reads in place: from an
 * SRQ's record if "is_shared" is set, and otherwise from the ring.
 */
static ALWAYS_INLINE lock_guard call_handler(struct cq *cq, struct queue *queue, lock_guard guard,
					     struct pin_record *record, const enum footing footing,
					     const struct ibv_wc *wc, int count,
					     const struct batch *copies, const bool is_shared)
{
	biased_unlock(guard);
	{
		struct callback callback ON_EXIT(end_callback) = { cq, queue, footing };

		if (copies)
			trace_batch(queue, copies, count);
		USDT(completion, queue->handle, wc, count);
		test_hook(HOOK_BATCH_TAKEN, queue->handle);
		queue->on_completion((ibal_qp_t){ queue->handle }, wc, count, queue->context);
		callback.cq = NULL;
	}
	guard = biased_lock_again(&cq->lock, guard, footing == LOCK_BIASED);
	hide_origin(record);
	hide_origin(queue);
	if (copies || is_shared)
		finish_batch(queue);
	else
		retire(queue);
	unpin_queue(record, queue, footing);
	return guard;
}

/* Delivers a queue's only completion in place. The queue is not traced; its object is pinned. */
static ALWAYS_INLINE lock_guard deliver_one(struct cq *cq, struct queue *queue, lock_guard guard,
					    struct pin_record *record, const enum footing footing,
					    const bool is_shared)
{
	const struct ibv_wc *wc = is_shared ? shared_take_one(queue) : ring_take_one(&queue->ring);

	return call_handler(cq, queue, guard, record, footing, wc, 1, NULL, is_shared);
}

/* Delivers one batch of a queue that is off the ready list, and whose object is pinned. */
static ALWAYS_INLINE struct turn deliver_batch(struct cq *cq, struct queue *queue, struct turn turn,
					       struct pin_record *record,
					       const enum footing footing, const bool in_place)
{
	struct batch batch;
	const struct ibv_wc *wc = batch.wc;
	int count;

	if (in_place)
		wc = ring_take_in_place(&queue->ring, turn.left, &count);
	else
		count = take_batch(queue, &batch, turn.left < BATCH ? turn.left : BATCH);
	list_the_rest(cq, queue);
	counter_add(&cq->delivered, (uint64_t)count);
	turn.guard = call_handler(cq, queue, turn.guard, record, footing, wc, count,
				  in_place ? NULL : &batch, false);
	turn.left -= count;
	return turn;
}

static HOT NOINLINE struct turn deliver_any_batch(struct cq *cq, struct queue *queue,
						  struct turn turn, struct pin_record *record,
						  enum footing footing)
{
	if (queue_is_plain(queue))
		return deliver_batch(cq, queue, turn, record, footing, true);
	return deliver_batch(cq, queue, turn, record, footing, false);
}

/*
 * Delivers what is ready, within the budget. Among many queues most have a single completion, and
 * the first of a ready queue is never silent.
 */
static ALWAYS_INLINE struct turn deliver_ready(struct cq *cq, struct turn turn,
					       struct pin_record *record,
					       const enum footing footing)
{
	while (!list_empty(&cq->ready) && likely(turn.left)) {
		struct queue *queue = pop_ready(cq);

		if (!pin_queue(record, queue, footing)) {
			if (!skip_queue(queue))
				break;
		} else if (unlikely(ring_finished(&queue->ring) != 1) ||
			   unlikely(load_relaxed(&queue->poster.traced))) {
			turn = deliver_any_batch(cq, queue, turn, record, footing);
		} else {
			counter_add(&cq->delivered, 1);
			turn.guard =
				likely(!queue->shared)
					? deliver_one(cq, queue, turn.guard, record, footing, false)
					: deliver_one(cq, queue, turn.guard, record, footing, true);
			turn.left--;
		}
	}
	return turn;
}

/* Reaps and delivers within the budget. On return, "dry" also means that no queue is ready. */
static NOINLINE struct turn deliver_unnested(struct cq *cq, struct turn turn)
{
	struct pin_record *const record = own_record();

	/* Completions of unsignaled sends use none of the budget, so limit the polls too. */
	for (uint32_t polls = load_relaxed(&cq->most_polls);; polls--) {
		turn = deliver_ready(cq, turn, record, CQ_PINNED);
		if (!list_empty(&cq->ready))
			return (struct turn){ turn.guard, turn.left, false };
		if (turn.dry || !turn.left || !polls)
			return turn;
		turn.dry = ibal__reap(cq) < cq->full_poll;
	}
}

/* Without the lock: delivers one event. Returns false if there is none, or no memory for a pin. */
static bool deliver_event(struct cq *cq)
{
	struct queue *queue = NULL;
	ibal_obj_t handle = 0;
	bool admitted = false, over;

	lock_acquire(&cq->event_lock);
	if (!list_empty(&cq->with_events)) {
		queue = container_of(cq->with_events.next, struct queue_cold, with_events)->queue;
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
		cold(queue)->ops->deliver_event(queue);
	}
	return !over;
}

/* Drops the lock for the callbacks, and takes it again. */
static NOINLINE lock_guard deliver_events(struct cq *cq, lock_guard guard)
{
	struct callback callback ON_EXIT(end_callback) = { .cq = cq };

	biased_unlock(guard);
	for (int i = 0; i < EVENTS_PER_PASS && deliver_event(cq); i++)
		;
	callback.cq = NULL;
	return lock_briefly(cq);
}

static ALWAYS_INLINE lock_guard deliver_any_events(struct cq *cq, lock_guard guard)
{
	return unlikely(has_events(cq)) ? deliver_events(cq, guard) : guard;
}

static ALWAYS_INLINE bool has_backlog(const struct cq *cq)
{
	return !list_empty(&cq->ready) || has_events(cq);
}

/*
 * Delivers for a caller that sleeps afterwards: the dispatcher, or the user of the CQ's descriptor.
 * It either leaves the CQ armed or requests another wake-up. Releases the lock, and returns the
 * rest of the budget.
 */
static int deliver_and_arm(struct cq *cq, lock_guard guard, int budget)
{
	struct turn turn = { deliver_any_events(cq, guard), budget, false };
	const bool clears = has_fd(cq);
	int before;

	/*
	 * Poll again after handlers have run: they may have posted, and a poll costs far less than
	 * arming.
	 */
	do {
		before = turn.left;
		turn = deliver_unnested(cq, (struct turn){ turn.guard, turn.left, false });
	} while (turn.dry && turn.left != before);
	if (turn.dry && (clears || !load_relaxed(&cq->armed))) {
		biased_unlock(turn.guard);
		if (clears && ibal__cq_fd_clear(&cq->fd, cq->dev))
			note_completion_event(cq);
		test_hook(HOOK_CQ_ARMING, ibal_obj_handle(cq));
		if (!load_acquire(&cq->armed))
			arm_device(cq, false);
		/* A completion from before the arming raises no event. */
		turn = deliver_unnested(cq, (struct turn){ lock_briefly(cq), turn.left, false });
	}
	guard = deliver_any_events(cq, turn.guard);
	end_delivery(cq, guard, !turn.dry || has_backlog(cq));
	return turn.left;
}

static COLD int refuse(const struct cq *cq, const char *call, int count)
{
	if (count < 0)
		return ibal_set_error(-EINVAL, "%s cannot take %d completions", call, count);
	return ibal_set_error(-EINVAL, "%s is not for %s, whose mode is %s: use %s", call,
			      ibal_obj_name(cq), mode_names[cq->mode],
			      cq->mode == IBAL_CQ_POLL ? "ibal_cq_poll" : "ibal_cq_process");
}

/* The slow path of ibal_cq_process(). Releases the lock, and returns the rest of the budget. */
static NOINLINE int finish_turn(struct cq *cq, lock_guard guard, int left, bool dry)
{
	struct turn turn;

	if (has_fd(cq))
		return deliver_and_arm(cq, guard, left);
	turn = deliver_unnested(cq, (struct turn){ deliver_any_events(cq, guard), left, dry });
	turn.guard = deliver_any_events(cq, turn.guard);
	/* Completions that are still in the device have raised their own event. */
	end_delivery(cq, turn.guard, has_backlog(cq));
	return turn.left;
}

/* The same after a poll that found "polled" completions, but faster if nothing is left to do. */
static ALWAYS_INLINE int end_turn(struct cq *cq, lock_guard guard, int left, int polled)
{
	hide_origin(cq);
	if (unlikely(polled == REAP_BATCH) || unlikely(!list_empty(&cq->ready)) ||
	    unlikely(load_relaxed(&cq->deferred)))
		return finish_turn(cq, guard, left, polled < cq->full_poll);
	cq->delivering = false;
	biased_unlock(guard);
	return left;
}

/* Takes a turn on from its first poll. The CQ is pinned in ENTRY_FOR_PROCESS. */
static HOT NOINLINE int deliver_poll(struct cq *cq, lock_guard guard, int budget, struct poll *poll,
				     struct pin_record *record)
{
	const int polled = ibal__reap_finish(cq, poll);
	const struct turn turn =
		deliver_ready(cq, (struct turn){ guard, budget, false }, record, CQ_IN_ENTRY);

	return end_turn(cq, turn.guard, turn.left, polled);
}

/* If another thread is delivering, releases the lock and returns false. */
static ALWAYS_INLINE bool begin_turn(struct cq *cq, lock_guard guard)
{
	if (unlikely(cq->delivering)) {
		biased_unlock(guard);
		return false;
	}
	cq->delivering = true;
	return true;
}

/*
 * The fast path of ibal_cq_process(), with the CQ pinned in ENTRY_FOR_PROCESS. Releases the lock.
 * It handles the commonest cases itself: no completions, or a single batch.
 */
static ALWAYS_INLINE int process(const struct pin_memo *memo, struct pin_record *record, int budget,
				 const enum footing footing)
{
	struct cq *const cq = memo->part;
	struct turn turn = { memo->guard, budget, false };
	struct queue *queue = NULL;
	struct poll poll;
	enum found found;

	if (!begin_turn(cq, turn.guard))
		return 0;
	if (unlikely(!list_empty(&cq->ready)) || unlikely(has_events(cq)))
		return budget - finish_turn(cq, turn.guard, budget, false);
	found = reap_begin(cq, memo->native, &poll, &queue);
	if (unlikely(found == FOUND_NONE))
		return budget - end_turn(cq, turn.guard, budget, 0);
	if (unlikely(found == FOUND_MORE))
		return budget - deliver_poll(cq, turn.guard, budget, &poll, record);
	if (!pin_queue(record, queue, footing)) {
		ibal__reap_list(cq, found, queue);
		skip_queue(queue);
		return budget - finish_turn(cq, turn.guard, budget, false);
	}
	if (unlikely(found == FOUND_RUN)) {
		turn = deliver_batch(cq, queue, turn, record, footing, true);
		return budget - end_turn(cq, turn.guard, turn.left, 1);
	}
	counter_add(&cq->direct, 1);
	turn.guard = deliver_one(cq, queue, turn.guard, record, footing, false);
	return budget - end_turn(cq, turn.guard, budget - 1, 1);
}

static NOINLINE int pin_and_process(ibal_cq_t cq, int budget)
{
	const struct pin_ctx ctx = pin_ctx_for(cq.obj);
	int err;
	struct cq *state = ctx_pin_as(ctx, &ibal__cq_class, &err);

	if (!state)
		return err;

	const struct pin_ctx pinned ON_EXIT(leave_on_exit) = ctx;

	if (state->mode == IBAL_CQ_POLL || budget < 0)
		return refuse(state, "ibal_cq_process", budget);

	struct cq *const occupied ON_EXIT(cq_leave) = cq_enter(state);

	lock_guard guard = biased_lock(&state->lock);

	if (!begin_turn(state, guard))
		return 0;
	return budget - finish_turn(state, guard, budget, false);
}

static void *cq_of(const struct slot *slot)
{
	return slot->state;
}

static void *native_of(const void *cq)
{
	return ((const struct cq *)cq)->native;
}

#define CQ_CALL .cls = &ibal__cq_class, .part_of = cq_of, .native_of = native_of

static struct biased_lock *lock_for_process(void *state)
{
	struct cq *cq = state;

	return cq->mode != IBAL_CQ_POLL ? &cq->lock : NULL;
}

struct process_pin {
	struct pin_record *record;
	const struct cq *cq;
};

static ALWAYS_INLINE void end_process_pin(const struct process_pin *pin)
{
	reserved_unpin((struct pin_ctx){ pin->record, pin->cq->handle }, ENTRY_FOR_PROCESS,
		       pin->cq->slot);
}

/* Without may_search it needs a memo, and so has the bias. Returns false if it has done nothing. */
static ALWAYS_INLINE bool process_by_shortcut(ibal_cq_t cq, int budget, const bool may_search,
					      int *count)
{
	static const struct call call = { CQ_CALL, .lock_of = lock_for_process,
					  .entry = ENTRY_FOR_PROCESS, MEMOS_OF_PROCESS };
	const struct pin_ctx ctx = pin_ctx_for(cq.obj);
	const struct pin_memo *memo =
		likely(budget > 0) ? shortcut_enter(&call, ctx, may_search) : NULL;

	if (unlikely(!memo))
		return false;

	const struct process_pin pinned ON_EXIT(end_process_pin) = { ctx.record, memo->part };
	struct cq *occupied ON_EXIT(cq_leave) = NULL;

	if (!cq_try_enter(memo->part, &occupied)) {
		biased_unlock(memo->guard);
		return false;
	}
	*count = process(memo, ctx.record, budget, may_search ? CQ_IN_ENTRY : LOCK_BIASED);
	return true;
}

static HOT NOINLINE int find_and_process(ibal_cq_t cq, int budget)
{
	int count;

	return process_by_shortcut(cq, budget, true, &count) ? count : pin_and_process(cq, budget);
}

HOT int ibal_cq_process(ibal_cq_t cq, int budget)
{
	int count;

	return likely(process_by_shortcut(cq, budget, false, &count))
		       ? count
		       : find_and_process(cq, budget);
}

static int open_fd(struct cq *cq)
{
	int err = 0;

	lock_acquire(&cq->event_lock);
	if (!has_fd(cq))
		err = ibal__cq_fd_open(&cq->fd);
	if (err || atomic_fetch_or(&cq->deferred, DEFERRED_FD) & DEFERRED_FD) {
		lock_release(&cq->event_lock);
		return err;
	}
	lock_release(&cq->event_lock);
	arm_device(cq, false);
	ibal__cq_reap_without_waiting(cq);

	lock_guard guard = lock_briefly(cq);

	if (has_backlog(cq))
		wake(cq);
	biased_unlock(guard);
	return 0;
}

int ibal_cq_fd(ibal_cq_t cq)
{
	int result;
	struct cq *state = gate_enter(cq.obj, &ibal__cq_class, &result);

	if (!state)
		return result;
	if (state->mode == IBAL_CQ_MANUAL)
		result = open_fd(state);
	else
		result = ibal_set_error(
			-EINVAL,
			"ibal_cq_fd is not for %s, whose mode is %s: create it with IBAL_CQ_MANUAL, or wait for ibal_fd",
			ibal_obj_name(state), mode_names[state->mode]);
	if (!result)
		result = state->fd.epoll_fd;
	gate_unpin(cq.obj);
	return result;
}

/* ---- IBAL_CQ_POLL ---- */

/*
 * How many on_notify calls this thread is inside, and the queues that it has polled in them. Each
 * of those queues is pinned.
 */
static _Thread_local struct notices {
	unsigned depth;
	struct queue *pinned;
} notices;

/* Under the lock. Skips closing QPs, whose completions are returned by their teardown. */
static ALWAYS_INLINE bool has_ready(struct cq *cq)
{
	while (!list_empty(&cq->ready)) {
		struct queue *queue = first_ready(cq);

		if (likely(slot_is_open(queue->slot, queue->handle)))
			return true;
		set_paused(queue, true);
	}
	return false;
}

/*
 * Pins a queue for this thread's on_notify. Until that returns, other threads' on_notify calls skip
 * the queue.
 */
static NOINLINE bool pin_for_notify(struct queue *queue)
{
	if (queue->in_notify)
		return cold(queue)->notify_thread == &notices;
	if (!gate_admit(queue->handle))
		return false;
	queue->in_notify = true;
	cold(queue)->notify_thread = &notices;
	cold(queue)->next_pinned = notices.pinned;
	notices.pinned = queue;
	return true;
}

/* Copies out up to room completions of a queue that is off the ready list. addrs may be NULL. */
static ALWAYS_INLINE int poll_queue(struct cq *cq, struct queue *queue, struct ibv_wc *wc,
				    uint64_t *addrs, int room, const bool plain)
{
	const int count =
		plain ? ring_take(&queue->ring, wc, NULL, room) : take(queue, wc, addrs, room);

	USDT(completion, queue->handle, wc, count);
	list_the_rest(cq, queue);
	if (plain && likely(!queue->in_notify))
		retire(queue);
	else if (!queue->in_notify)
		finish_batch(queue);
	counter_add(&cq->delivered, (uint64_t)count);
	return count;
}

/* The state of a poll. It stops after a batch that is to be traced, with that batch's QP pinned. */
struct polled {
	struct ibv_wc *wc;
	int count, room;
	bool may_trace, stopped;
	const struct queue *traced;
	uint64_t addrs[BATCH];
};

/* Returns false if the poll must stop here. */
static bool poll_first(struct cq *cq, struct polled *polled, struct list *skipped)
{
	struct queue *queue = first_ready(cq);
	const bool traced = load_relaxed(&queue->poster.traced);
	/* A batch at a time, so that queues take turns. */
	const int room =
		polled->room - polled->count < BATCH ? polled->room - polled->count : BATCH;

	if (unlikely(traced) && (polled->count || !polled->may_trace))
		return false;
	list_remove(&queue->ready);
	if (unlikely(notices.depth) && !pin_for_notify(queue)) {
		list_append(skipped, &queue->ready);
		return true;
	}
	if (unlikely(traced) && gate_admit(queue->handle))
		polled->traced = queue;
	polled->count += poll_queue(cq, queue, polled->wc + polled->count,
				    polled->traced ? polled->addrs : NULL, room, false);
	return !polled->traced;
}

/* Releases the lock. "dry" says that the caller has just emptied the device's CQ. */
static NOINLINE void poll_results(struct cq *cq, lock_guard guard, struct polled *polled, bool dry)
{
	struct list skipped;

	list_init(&skipped);
	for (uint32_t polls = load_relaxed(&cq->most_polls);; polls--) {
		while (polled->count < polled->room && !polled->stopped && has_ready(cq))
			polled->stopped = !poll_first(cq, polled, &skipped);
		if (dry || polled->stopped || polled->count == polled->room || !polls)
			break;
		dry = ibal__reap(cq) < cq->full_poll;
	}
	list_splice(&cq->ready, &skipped);
	biased_unlock(guard);
}

static void begin_polling(struct polled *polled, struct ibv_wc *wc, int count, int room,
			  bool may_trace)
{
	polled->wc = wc;
	polled->count = count;
	polled->room = room;
	polled->may_trace = may_trace;
	polled->stopped = false;
	polled->traced = NULL;
}

static int poll_and_trace(struct cq *cq, int room, struct ibv_wc *wc)
{
	struct polled polled;
	int count = 0;

	do {
		begin_polling(&polled, wc + count, 0, room - count, true);
		poll_results(cq, biased_lock(&cq->lock), &polled, false);
		if (polled.traced) {
			const ibal_obj_t pinned ON_EXIT(unpin_on_exit) = polled.traced->handle;

			ibal__trace_completions(polled.traced->poster.cold->keys.object, polled.wc,
						polled.addrs, polled.count);
		}
		count += polled.count;
	} while (polled.stopped);
	return count;
}

static NOINLINE int pin_and_poll(ibal_cq_t cq, int count, struct ibv_wc *wc)
{
	const struct pin_ctx ctx = pin_ctx_for(cq.obj);
	int err;
	struct cq *state = ctx_pin_as(ctx, &ibal__cq_class, &err);

	if (unlikely(!state))
		return err;

	const struct pin_ctx pinned ON_EXIT(leave_on_exit) = ctx;
	struct cq *const occupied ON_EXIT(cq_leave) = cq_enter(state);

	(void)pinned;
	(void)occupied;
	if (unlikely(state->mode != IBAL_CQ_POLL || count < 0))
		return refuse(state, "ibal_cq_poll", count);
	if (unlikely(!wc))
		return count ? ibal__fail_null("ibal_cq_poll", "wc") : 0;
	return poll_and_trace(state, count, wc);
}

/* Returns the complement of the count if it has stopped at a traced queue. */
static NOINLINE int finish_quiet_poll(struct cq *cq, lock_guard guard, struct ibv_wc *wc, int count,
				      int room, bool dry)
{
	struct polled polled;

	begin_polling(&polled, wc, count, room, false);
	poll_results(cq, guard, &polled, dry);
	return polled.stopped ? ~polled.count : polled.count;
}

/*
 * The fast path of ibal_cq_poll(), for a thread that is not inside on_notify. It makes no callback.
 */
static ALWAYS_INLINE int poll_quietly(const struct pin_memo *memo, int room, struct ibv_wc *wc)
{
	struct cq *const cq = memo->part;
	lock_guard guard = memo->guard;
	struct queue *queue = NULL;
	struct poll poll;
	enum found found;
	int count;

	if (unlikely(!list_empty(&cq->ready)))
		return finish_quiet_poll(cq, guard, wc, 0, room, false);
	found = reap_begin(cq, memo->native, &poll, &queue);
	if (unlikely(found == FOUND_MORE))
		return finish_quiet_poll(cq, guard, wc, 0, room,
					 ibal__reap_finish(cq, &poll) < cq->full_poll);
	if (found == FOUND_NONE) {
		count = 0;
	} else if (unlikely(!slot_is_open(queue->slot, queue->handle)) ||
		   unlikely(cq->full_poll == 1)) {
		ibal__reap_list(cq, found, queue);
		return finish_quiet_poll(cq, guard, wc, 0, room, false);
	} else if (likely(found == FOUND_ONE)) {
		counter_add(&cq->entries, 1);
		count = poll_queue(cq, queue, wc, NULL, 1, true);
	} else {
		count = poll_queue(cq, queue, wc, NULL, room, true);
	}
	biased_unlock(guard);
	return count;
}

/* Continues a poll. If it already has completions, it returns those rather than an error. */
static NOINLINE int poll_the_rest(ibal_cq_t cq, int room, struct ibv_wc *wc, int count)
{
	const int more =
		count ? pin_and_poll(cq, room - count, wc + count) : pin_and_poll(cq, room, wc);

	return more < 0 && count ? count : count + more;
}

static struct biased_lock *lock_for_poll(void *state)
{
	struct cq *cq = state;

	return cq->mode == IBAL_CQ_POLL ? &cq->lock : NULL;
}

HOT int ibal_cq_poll(ibal_cq_t cq, int count, struct ibv_wc *wc)
{
	static const struct call call = { CQ_CALL, .lock_of = lock_for_poll,
					  .entry = ENTRY_FOR_LEAF, MEMOS_OF_POLL };
	const struct pin_ctx ctx = pin_ctx_for(cq.obj);
	const struct pin_memo *memo =
		likely(count > 0 && wc && !notices.depth) ? shortcut_enter(&call, ctx, true) : NULL;
	int result = -1;

	if (likely(memo)) {
		struct cq *state = memo->part, *occupied = NULL;

		if (cq_try_enter(state, &occupied))
			result = poll_quietly(memo, count, wc);
		else
			biased_unlock(memo->guard);
		cq_leave(&occupied);
		reserved_unpin((struct pin_ctx){ ctx.record, state->handle }, ENTRY_FOR_LEAF,
			       state->slot);
	}
	return likely(result >= 0) ? result : poll_the_rest(cq, count, wc, ~result);
}

/* Under the lock. */
static void reap_until_ready(struct cq *cq)
{
	for (uint32_t polls = load_relaxed(&cq->most_polls);
	     polls && !has_ready(cq) && ibal__reap(cq);)
		polls--;
}

/*
 * Completions that arrived before the arming raise no event, and do not say whether they were
 * solicited. So treat them all as solicited.
 */
static void look_after_arming(struct cq *cq)
{
	lock_guard guard = lock_briefly(cq);

	reap_until_ready(cq);
	/* If polling is suspended, ibal__cq_resume() will find them. */
	cq->urgent = has_ready(cq) || cq->method == POLL_SUSPENDED;
	kick(cq);
	biased_unlock(guard);
}

static void arm_for_notice(struct cq *cq, enum cq_notice notice)
{
	lock_guard guard;

	test_hook(HOOK_CQ_ARMING, ibal_obj_handle(cq));
	/*
	 * Arm under the lock, because on some devices a solicited-only arming replaces a wider one.
	 */
	guard = lock_briefly(cq);
	if (notice > cq->notice)
		cq->notice = notice;
	arm_device(cq, cq->notice == NOTICE_SOLICITED);
	biased_unlock(guard);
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

/*
 * Calls of on_notify can nest, or interleave on fibers. The last to end retires and unpins the
 * queues.
 */
static void end_notice(const ibal_obj_t *handle)
{
	notices.depth--;
	while (!notices.depth && notices.pinned) {
		struct queue *queue = notices.pinned;
		lock_guard guard = lock_briefly(cold(queue)->cq);

		notices.pinned = cold(queue)->next_pinned;
		queue->in_notify = false;
		finish_batch(queue);
		kick(cold(queue)->cq);
		biased_unlock(guard);
		gate_unpin(queue->handle);
	}
	gate_unpin(*handle);
}

static void notify_if_due(struct cq *cq)
{
	lock_guard guard = lock_briefly(cq);
	const bool fired = cq->notice != NOTICE_NONE && !load_relaxed(&cq->armed);
	bool due;

	if (fired)
		reap_until_ready(cq);
	due = cq->notice != NOTICE_NONE && has_ready(cq) &&
	      (cq->notice == NOTICE_ANY || fired || cq->urgent);
	if (due)
		cq->notice = NOTICE_NONE;
	biased_unlock(guard);
	if (!due && fired) {
		/*
		 * The event was for a send that the library signaled, or for a completion that has
		 * been polled since.
		 */
		arm_for_notice(cq, NOTICE_NONE);
	} else if (due && cq->on_notify && gate_admit(ibal_obj_handle(cq))) {
		const ibal_obj_t pinned ON_EXIT(end_notice) = ibal_obj_handle(cq);

		notices.depth++;
		cq->on_notify((ibal_cq_t){ pinned }, ibal_obj_context(cq));
	}
}

/* ---- The object ---- */

/* The CQ's own callbacks. It drops the lock for them, and takes it again. */
static lock_guard call_for_cq(struct cq *cq, lock_guard guard)
{
	struct callback callback ON_EXIT(end_callback) = { .cq = cq };

	biased_unlock(guard);
	ibal__inbox_deliver(&cq->inbox, INBOX_SIZE, cq, cq->on_event);
	if (cq->mode == IBAL_CQ_POLL)
		notify_if_due(cq);
	callback.cq = NULL;
	return lock_briefly(cq);
}

static void run(void *arg, unsigned reasons)
{
	struct cq *cq = arg;
	lock_guard guard = lock_briefly(cq);

	if (reasons & IBAL_TASK_TIMER && has_fd(cq))
		wake(cq);
	if (unlikely(cq->broken) && !cq->breakage_seen) {
		cq->breakage_seen = true;
		ibal__reap_fail_all(cq);
	}
	if (cq->delivering) {
		cq->deferred |= DEFERRED_TASK;
		biased_unlock(guard);
		return;
	}
	cq->delivering = true;
	if (cq->mode == IBAL_CQ_POLL && has_events(cq))
		guard = deliver_events(cq, guard);
	if (cq->mode == IBAL_CQ_POLL || load_relaxed(&cq->inbox.count))
		guard = call_for_cq(cq, guard);
	if (cq->mode == IBAL_CQ_DISPATCH)
		deliver_and_arm(cq, guard, TASK_BUDGET);
	else
		end_delivery(cq, guard, cq->mode == IBAL_CQ_POLL && has_events(cq));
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

/*
 * A child that is forked inside on_notify is not inside a callback of any instance that it opens.
 */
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

	cq->handle = ibal_obj_handle(cq);
	cq->slot = slot_of(cq->handle);
	pthread_mutex_init(&cq->suspend, NULL);
	pthread_mutex_init(&cq->room, NULL);
	ibal__biased_lock_init(&cq->lock, cq, cq->single_threaded);
	ibal__biased_lock_init(&cq->doorbell, cq, true);
	list_init(&cq->ready);
	list_init(&cq->with_events);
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

	cq->method = usual_method(cq);
	cq->full_poll = traits & ADAPTER_SHORT_POLLS ? 1 : REAP_BATCH;
	if (traits & ADAPTER_SHORT_POLLS)
		cq->deferred |= DEFERRED_POLL;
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

void ibal__cq_report_second_thread(const struct cq *cq)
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
	err = ibal__dev_destroyed(cq->dev, err, "free the thread domain");
	if (!err)
		ibal__cq_fd_close(&cq->fd, cq->dev, has_fd(cq));
	return err;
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
	ibal_dump_number(dumper, "delivered", cq->delivered + cq->direct);
}

const struct ibal_class ibal__cq_class = {
	.name = "cq",
	.size = sizeof(struct cq),
	.teardown = teardown,
	.release = release,
	.dump = dump,
};
