/*
 * A record moves through these lists:
 *
 *	free -> stash -> (the device) -> a QP's arrived -> free
 *	                       |               |
 *	                       \---------------+-> orphans -> reclaiming -> free
 *
 * While the device has a buffer, its record is on no list, unless the device can lose buffers.
 * Then it is on "posted", and perhaps later on "doubtful".
 *
 * A buffer's room is free once its result is handed to the user, so that a handler can post it
 * again. Its record, and with it its MRs, are free only when the callback has returned.
 */
#include "al/verbs/shared_queue.h"

#include "al/verbs/dev.h"

#define SEARCH_DELAY_MS 10

static lock_guard lock_briefly(struct shared_queue *shared)
{
	return ibal__biased_lock_briefly(&shared->lock);
}

int ibal__shared_init(struct shared_queue *shared, struct ibal_task *task)
{
	const void *object = shared->cold.keys.object;

	shared->task = task;
	list_init(&shared->stash);
	list_init(&shared->posted);
	list_init(&shared->orphans);
	list_init(&shared->reclaiming);
	list_init(&shared->doubtful);
	shared->replaces_doubtful = true;
	/* Each SRQ starts at a different number, so that one's wr_id matches nothing in another. */
	shared->released = shared->published = hash_mix(ibal_obj_handle(object)) + 1;
	shared->loses_buffers = shared->cold.dev->adapter.traits & ADAPTER_SRQ_IN_ORDER;
	ibal__biased_lock_init(&shared->lock, object, false);
	ibal__free_list_init(&shared->records, shared->cold.max_sge);
	return ibal__free_list_grow(&shared->records, shared->cold.depth + BATCH);
}

bool ibal__shared_await_key(struct key_use *use, struct waiter *waiter)
{
	struct shared_queue *shared = container_of(use->cache, struct shared_queue, cold.keys);
	/*
	 * Read this before "last", or a later buffer's return could be mistaken for an earlier
	 * one's.
	 */
	const uint64_t returned = load_acquire(&use->returned);
	uint64_t named;
	lock_guard guard;
	bool waits;

	if (returned >= load_relaxed(&use->last))
		return false;
	guard = lock_briefly(shared);
	named = load_relaxed(&use->last);
	waits = load_relaxed(&use->returned) < named;
	if (waits)
		ibal__heap_add(&use->waiters, &waiter->node, named);
	biased_unlock(guard);
	return waits;
}

void ibal__shared_check_room(struct shared_queue *shared)
{
	if (shared->wanted && shared_room(shared) >= shared->wanted) {
		shared->wanted = 0;
		shared->writable = true;
		ibal_task_defer(shared->task);
	}
}

bool ibal__shared_await_room(struct shared_queue *shared, uint32_t count)
{
	lock_guard guard = lock_briefly(shared);
	const bool full = shared_room(shared) < count;

	if (full && (!shared->wanted || count < shared->wanted))
		shared->wanted = count;
	biased_unlock(guard);
	return full;
}

bool ibal__shared_take_writable(struct shared_queue *shared)
{
	lock_guard guard = lock_briefly(shared);
	const bool due = shared->writable;

	shared->writable = false;
	biased_unlock(guard);
	return due;
}

int ibal__shared_restock(struct shared_queue *shared)
{
	lock_guard guard = biased_lock(&shared->lock);
	int err = 0;

	/*
	 * Concurrent handlers, or buffers in doubt, can need more records than were allocated at
	 * first.
	 */
	if (unlikely(list_empty(&shared->records.free)))
		err = ibal__free_list_grow(&shared->records, BATCH);
	list_splice(&shared->stash, &shared->records.free);
	biased_unlock(guard);
	return err;
}

void ibal__shared_publish_in_order(struct shared_queue *shared, struct list *last, uint64_t end)
{
	lock_guard guard = biased_lock(&shared->lock);

	list_move_front(&shared->posted, &shared->stash, last);
	store_relaxed(&shared->published, end);
	biased_unlock(guard);
}

void ibal__shared_undo(struct shared_queue *shared, uint32_t count)
{
	lock_guard guard = lock_briefly(shared);

	for (const struct list *at = shared->stash.next; count--; at = at->next) {
		store_relaxed(&shared_record_at(at)->wr_id, 0);
		shared_return_keys(shared_record_at(at));
	}
	biased_unlock(guard);
}

/* The device does not have the buffer any more. */
static void unpost(struct shared_queue *shared, struct shared_record *record)
{
	store_relaxed(&record->wr_id, 0);
	if (shared->loses_buffers)
		list_remove(&record->link);
	if (record->in_doubt) {
		record->in_doubt = false;
		store_relaxed(&shared->in_doubt, load_relaxed(&shared->in_doubt) - 1);
	}
}

static void orphan(struct shared_queue *shared, struct shared_record *record)
{
	if (list_empty(&shared->orphans))
		ibal_task_defer(shared->task);
	list_append(&shared->orphans, &record->link);
}

static void flush(struct shared_queue *shared, struct shared_record *record)
{
	unpost(shared, record);
	record_fail(&record->record, IBV_WC_WR_FLUSH_ERR, 0);
	orphan(shared, record);
}

void ibal__shared_withdraw(struct shared_queue *shared, const struct ibv_recv_wr *copies,
			   bool flushed)
{
	lock_guard guard = lock_briefly(shared);

	for (const struct ibv_recv_wr *wr = copies; wr; wr = wr->next) {
		struct shared_record *record = free_list_find(&shared->records, wr->wr_id);

		if (record && flushed) {
			flush(shared, record);
		} else if (record) {
			unpost(shared, record);
			shared_return_keys(record);
			list_append(&shared->records.free, &record->link);
			shared_make_room(shared, 1);
		}
	}
	biased_unlock(guard);
}

static void ask_for_search(struct shared_queue *shared)
{
	if (shared->doubted && !shared->search_is_due) {
		shared->search_is_due = true;
		ibal_task_set_timer(shared->task, SEARCH_DELAY_MS);
	}
}

static void arrive(struct queue *queue, struct shared_record *record)
{
	struct srq_member *member = queue->member;
	struct shared_queue *shared = queue->shared;

	unpost(shared, record);
	member->floor = record->seq + 1;
	if (member->floor > shared->taken)
		shared->taken = member->floor;
	ask_for_search(shared);
	if (member->sealed)
		orphan(shared, record);
	else
		shared_enqueue(queue, record);
}

int ibal__shared_complete(struct queue *queue, const struct ibv_wc *wc)
{
	lock_guard guard = lock_briefly(queue->shared);
	struct shared_record *record = free_list_find(&queue->shared->records, wc->wr_id);

	if (record) {
		record->record.qp_num = wc->qp_num;
		record_complete(&record->record, wc, true);
		counter_add(&queue->ring.errors, wc->status != IBV_WC_SUCCESS);
		arrive(queue, record);
	}
	biased_unlock(guard);
	return record ? (int)wc->status : RING_STALE;
}

void ibal__shared_void(struct queue *queue)
{
	const struct list *arrived = &queue->member->arrived;
	lock_guard guard = lock_briefly(queue->shared);

	for (const struct list *at = queue->member->taken->next; at != arrived; at = at->next) {
		struct ibv_wc *record = &shared_record_at(at)->record;

		if (record->status == IBV_WC_SUCCESS) {
			record_fail(record, IBV_WC_WR_FLUSH_ERR, 0);
			counter_add(&queue->ring.errors, 1);
		}
	}
	biased_unlock(guard);
}

void ibal__shared_join(struct queue *queue)
{
	struct srq_member *member = queue->member;
	lock_guard guard = lock_briefly(queue->shared);

	member->floor = queue->shared->taken;
	ibal__heap_add(&queue->shared->members, &member->by_floor, member->floor);
	biased_unlock(guard);
}

void ibal__shared_leave(struct queue *queue, bool could_receive)
{
	struct srq_member *member = queue->member;
	struct shared_queue *shared = queue->shared;
	lock_guard guard = lock_briefly(shared);

	ibal__heap_remove(&shared->members, &member->by_floor);
	while (!list_empty(&member->arrived))
		orphan(shared, shared_record_at(list_pop(&member->arrived)));
	if (could_receive && shared->loses_buffers)
		shared->doubted = shared->published;
	ask_for_search(shared);
	biased_unlock(guard);
}

/* A completion raises a QP's floor without updating the heap, so stale keys are corrected here. */
static uint64_t lowest_floor(struct shared_queue *shared)
{
	while (shared->members.top) {
		struct srq_member *member =
			container_of(shared->members.top, struct srq_member, by_floor);

		if (member->floor <= member->by_floor.key)
			return member->floor;
		ibal__heap_remove(&shared->members, &member->by_floor);
		ibal__heap_add(&shared->members, &member->by_floor, member->floor);
	}
	return shared->taken;
}

/* The first record of a list, if it was posted before limit. */
static struct shared_record *first_below(const struct list *records, uint64_t limit)
{
	if (list_empty(records) || shared_record_at(records->next)->seq >= limit)
		return NULL;
	return shared_record_at(records->next);
}

static void flush_below(struct shared_queue *shared, struct list *records, uint64_t limit)
{
	for (struct shared_record *record; (record = first_below(records, limit));)
		flush(shared, record);
}

/*
 * rxe drops the buffer that a QP was filling when it failed. It hands buffers out in order, so once
 * a later buffer has completed, an earlier one has left the SRQ. It is then "in doubt": either
 * lost, or being filled by another QP. A QP also fills its buffers in order, so it has none below
 * its floor. A buffer below every QP's floor is therefore lost.
 */
void ibal__shared_find_lost(struct shared_queue *shared)
{
	lock_guard guard = lock_briefly(shared);
	const uint64_t limit = shared->taken < shared->doubted ? shared->taken : shared->doubted;

	shared->search_is_due = false;
	for (struct shared_record *record; (record = first_below(&shared->posted, limit));) {
		record->in_doubt = true;
		store_relaxed(&shared->in_doubt, load_relaxed(&shared->in_doubt) + 1);
		list_move_front(&shared->doubtful, &shared->posted, &record->link);
	}
	flush_below(shared, &shared->doubtful, lowest_floor(shared));
	if (list_empty(&shared->doubtful) && !first_below(&shared->posted, shared->doubted))
		shared->doubted = 0;
	ibal__shared_check_room(shared);
	biased_unlock(guard);
}

void ibal__shared_flush_all(struct shared_queue *shared)
{
	lock_guard guard = lock_briefly(shared);

	flush_below(shared, &shared->doubtful, UINT64_MAX);
	flush_below(shared, &shared->posted, UINT64_MAX);
	for (uint32_t i = 0; i < shared->records.count; i++) {
		if (load_relaxed(&shared->records.by_index[i]->wr_id))
			flush(shared, shared->records.by_index[i]);
	}
	biased_unlock(guard);
}

static void end_reclaim(struct shared_queue *const *shared)
{
	lock_guard guard = lock_briefly(*shared);

	shared_free(*shared, &(*shared)->reclaiming, (*shared)->reclaiming.prev);
	biased_unlock(guard);
}

bool ibal__shared_reclaim(struct shared_queue *shared, ibal_reclaim_fn *on_reclaim, void *context)
{
	const void *object = shared->cold.keys.object;
	struct ibv_wc wc[BATCH];
	uint64_t addrs[BATCH];
	lock_guard guard = lock_briefly(shared);
	int count = 0;

	for (; count < BATCH && !list_empty(&shared->orphans); count++) {
		shared_copy_out(&shared->orphans, &wc[count], &addrs[count], 1);
		list_append(&shared->reclaiming, list_pop(&shared->orphans));
	}
	shared_make_room(shared, (uint32_t)count);
	biased_unlock(guard);
	if (count) {
		struct shared_queue *const reclaiming ON_EXIT(end_reclaim) = shared;

		if (reclaiming->poster.traced)
			ibal__trace_completions(object, wc, addrs, count);
		if (on_reclaim)
			on_reclaim(wc, count, context);
	}
	return count != 0;
}
