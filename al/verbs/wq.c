#include "al/verbs/wq.h"

#include <errno.h>
#include <stdlib.h>

#include "al/verbs/qp.h"

int ibal__wq_init(struct wq *wq)
{
	size_t records = round_up_pow2(wq->depth), rows = round_up_pow2(wq->depth + BATCH), size;

	wq->record_mask = (uint32_t)records - 1;
	wq->keys_mask = (uint32_t)rows - 1;
	wq->last_key = NO_KEY;
	wq->keys_stride = wq->max_sge + 1;
	size = records * sizeof(*wq->records) + rows * wq->keys_stride * sizeof(*wq->keys);
	/* Whole cache lines, so that no other thread's queue shares one. */
	wq->records = aligned_alloc(CACHE_LINE, round_up_to_line(size));
	if (!wq->records)
		return -ENOMEM;
	wq->keys = (uint32_t *)(void *)(wq->records + records);
	return 0;
}

void ibal__wq_free(struct wq *wq)
{
	free(wq->records);
}

/* Moves done over the records that had finished early. */
static void catch_up(struct wq *wq)
{
	while (wq->early && (wq_record(wq, wq->done)->flags & RECORD_EARLY)) {
		wq->done++;
		wq->early--;
	}
}

static void finish(struct wq *wq, struct record *record)
{
	record->flags |= RECORD_EARLY;
	wq->early++;
}

static void fail(struct wq *wq, struct record *record, enum ibv_wc_status status,
		 uint32_t vendor_err)
{
	record_fail(record, status, vendor_err);
	finish(wq, record);
	atomic_fetch_add_explicit(&wq->qp->errors, 1, memory_order_relaxed);
	wq->cq->urgent = true;
}

static void flush_range(struct wq *wq, uint64_t from, uint64_t to)
{
	for (uint64_t seq = from; seq != to; seq++) {
		struct record *record = wq_record(wq, seq);

		if (!(record->flags & RECORD_EARLY))
			fail(wq, record, IBV_WC_WR_FLUSH_ERR, 0);
	}
}

void ibal__wq_flush(struct wq *wq, uint64_t seq)
{
	if (wq_is_pending(wq)) {
		flush_range(wq, seq, load_acquire(&wq->tail));
		catch_up(wq);
	}
	ibal__wq_settle(wq);
}

static void void_record(struct wq *wq, struct record *record)
{
	if (record->status != IBV_WC_SUCCESS)
		return;
	record_fail(record, IBV_WC_WR_FLUSH_ERR, 0);
	atomic_fetch_add_explicit(&wq->qp->errors, 1, memory_order_relaxed);
}

void ibal__wq_void(struct wq *wq)
{
	if (!wq->srq) {
		for (uint64_t seq = load_relaxed(&wq->head); seq != wq->done; seq++)
			void_record(wq, wq_record(wq, seq));
		return;
	}
	lock_acquire(&wq->srq->lock);
	for (struct srq_record *each = wq->arrived.first; each; each = each->next)
		void_record(wq, &each->record);
	lock_release(&wq->srq->lock);
}

/*
 * Where requests finish in order, a completion also ends the earlier requests that have had none.
 * Only a send's success proves that they succeeded: an error can cut an earlier read short.
 */
static void finish_elders(struct wq *wq, uint64_t seq, enum ibv_wc_status status)
{
	if (wq->is_send && status == IBV_WC_SUCCESS) {
		for (; wq->done != seq; wq->done++)
			wq->early -= (wq_record(wq, wq->done)->flags & RECORD_EARLY) != 0;
		return;
	}
	flush_range(wq, wq->done, seq);
	if (status == IBV_WC_SUCCESS)
		ibal__qp_fail(wq->qp, IBV_WC_GENERAL_ERR);
}

/* Returns false for an entry that has been seen before. */
static NOINLINE bool accept_unusual(struct wq *wq, uint64_t seq, const struct ibv_wc *wc)
{
	struct record *record = wq_record(wq, seq);

	if (record->flags & RECORD_EARLY)
		return false;
	if (wq->ordered && seq != wq->done)
		finish_elders(wq, seq, wc->status);
	if (wc->status != IBV_WC_SUCCESS) {
		fail(wq, record, wc->status, wc->vendor_err);
		ibal__qp_fail(wq->qp, wc->status);
	} else {
		if (!wq->is_send)
			record_receive(record, wc);
		finish(wq, record);
	}
	catch_up(wq);
	return true;
}

/* Returns the queue that the entry was for, or NULL if it is stale. */
static struct wq *accept_one(struct cq *cq, struct wq *wq, const struct ibv_wc *wc)
{
	uint64_t ahead;

	if (wc->wr_id & TOKEN_SHARED)
		return ibal__srq_accept(cq, wc);
	if (!wq)
		return NULL;
	ahead = (wc->wr_id - wq->done) & TOKEN_SEQ_MASK;
	if (ahead >= load_acquire(&wq->tail) - wq->done)
		return NULL;
	return accept_unusual(wq, wq->done + ahead, wc) ? wq : NULL;
}

/* Finishes the entries at the front that simply succeed in order, and returns how many. */
static int accept_run(struct wq *wq, const struct ibv_wc *wc, int count)
{
	const size_t most = likely(!wq->early) ? wq_longest_run(wq, (size_t)count) : 0;
	const uint64_t done = wq->done, token = wq_token(wq, done), mask = wq->record_mask;
	struct record *const records = wq->records;
	const bool is_send = wq->is_send;
	size_t run = 0;

	for (; run < most && is_success_of(&wc[run], token + run); run++) {
		if (!is_send)
			record_receive(&records[(done + run) & mask], &wc[run]);
	}
	wq->done = done + run;
	return (int)run;
}

void ibal__wq_accept(struct cq *cq, const struct ibv_wc *wc, int count)
{
	while (count) {
		uint64_t place = wc->wr_id >> TOKEN_SEQ_BITS;
		struct wq *wq = place < cq->place_count ? cq->places[place].wq : NULL;
		int taken;

		if (wq && unlikely(wq->srq))
			wq = NULL;
		taken = likely(wq) ? accept_run(wq, wc, count) : 0;
		if (!taken) {
			wq = accept_one(cq, wq, wc);
			taken = 1;
		}
		if (likely(wq))
			ibal__wq_settle(wq);
		else
			counter_add(&cq->stale_entries, 1);
		wc += taken;
		count -= taken;
	}
}

bool ibal__wq_is_back(const struct wq *wq)
{
	return !wq_is_pending(wq) && (wq->cq->mode == IBAL_CQ_POLL || wq->released == wq->done);
}

bool ibal__wq_needs_reaping(const struct wq *wq)
{
	return wq->selective && wq->cq->mode != IBAL_CQ_DISPATCH &&
	       (wq->wanted || !list_empty(&wq->waiters)) && !wq->lent &&
	       load_relaxed(&wq->head) == wq->done && wq_is_pending(wq) &&
	       (wq_record(wq, wq->done)->flags & RECORD_QUIET);
}

static void wake_waiters(struct wq *wq, uint64_t below)
{
	while (!list_empty(&wq->waiters)) {
		struct hold *hold = container_of(wq->waiters.next, struct hold, link);

		if (hold->awaited >= below)
			return;
		ibal__hold_wake(hold);
	}
}

static COLD void tell_those_who_wait(struct wq *wq, uint64_t head)
{
	if (wq->wanted && head >= wq->wanted) {
		wq->wanted = 0;
		ibal__qp_raise(wq->qp, QP_WRITABLE);
	}
	wake_waiters(wq, wq->released);
	if (wq->draining && ibal__wq_is_back(wq)) {
		wq->draining = false;
		ibal_task_defer(&wq->qp->task);
	}
	if (ibal__wq_needs_reaping(wq))
		ibal_task_defer(&wq->qp->task);
}

void ibal__wq_settle(struct wq *wq)
{
	uint64_t head = load_relaxed(&wq->head);

	if (!wq->lent) {
		if (wq->selective) {
			while (head != wq->done && (wq_record(wq, head)->flags & RECORD_QUIET))
				head++;
			store_release(&wq->head, head);
		}
		wq->released = head;
	}
	if (head == wq->done || unlikely(wq->held)) {
		if (list_linked(&wq->ready))
			list_remove(&wq->ready);
	} else if (!list_linked(&wq->ready)) {
		list_append(&wq->cq->ready, &wq->ready);
	}
	if (unlikely(wq->wanted || wq->draining || !list_empty(&wq->waiters)))
		tell_those_who_wait(wq, head);
}

void ibal__wq_retract(struct wq *wq, uint64_t seq)
{
	store_relaxed(&wq->tail, seq);
	wake_waiters(wq, UINT64_MAX);
}

int ibal__wq_take(struct wq *wq, uint64_t end, struct ibv_wc *wc, uint64_t *addrs)
{
	const struct record *const records = wq->records;
	const uint32_t mask = wq->record_mask, qp_num = wq->qp_num;
	int count = 0;

	if (wq->srq)
		return ibal__srq_take(wq, end, wc, addrs);
	for (uint64_t seq = load_relaxed(&wq->head); seq != end; seq++) {
		const struct record *record = &records[seq & mask];

		if (record->flags & RECORD_QUIET)
			continue;
		if (unlikely(addrs))
			addrs[count] = record->addr;
		record_to_wc(record, qp_num, &wc[count++]);
	}
	/* Only now may a poster write over the records. */
	store_release(&wq->head, end);
	return count;
}

/* One past the last request that names the key, or "released" if there is none. */
static uint64_t last_to_name(const struct wq *wq, uint32_t key)
{
	uint64_t head = load_relaxed(&wq->head), seq = load_acquire(&wq->tail);
	/* One on_notify can poll so many that their keys are gone. Then any may have named it. */
	uint64_t oldest = head - wq->released > BATCH ? head : wq->released;

	while (seq > oldest && !keys_have(wq_keys(wq, seq - 1), key))
		seq--;
	return seq;
}

bool ibal__wq_hold(struct wq *wq, struct hold *hold, uint32_t key)
{
	uint64_t end;
	bool named;

	lock_acquire(&wq->cq->lock);
	end = last_to_name(wq, key);
	named = end != wq->released;
	if (named) {
		ibal__hold_link(hold, &wq->waiters, &wq->cq->lock, end - 1);
		if (ibal__wq_needs_reaping(wq))
			ibal_task_defer(&wq->qp->task);
	}
	lock_release(&wq->cq->lock);
	return named;
}
