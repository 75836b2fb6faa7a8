/* Completion queues, and what quirks do to the entries that wait in one. */
#include <errno.h>
#include <stdlib.h>

#include "al/provider/soft/parts.h"

/* How many earlier entries are searched for reads to overtake. */
#define REORDER_WINDOW 64

static inline struct soft_entry *entry_at(const struct soft_cq *cq, uint32_t index)
{
	return &cq->ring[(cq->head + index) & cq->mask];
}

/* Whether an entry that becomes visible raises an event. If so, this disarms the CQ. */
static inline bool raises_event(struct soft_cq *cq, const struct soft_entry *entry)
{
	if (cq->armed != SOFT_ARMED && (cq->armed != SOFT_ARMED_SOLICITED || !entry->urgent))
		return false;
	cq->armed = SOFT_UNARMED;
	store_relaxed(&cq->follows_events, true);
	return true;
}

/* Moves the entries to a ring of the new size. */
static int set_size(struct soft_cq *cq, int asked)
{
	struct soft_entry *ring, *unused;
	uint32_t size, slots, count;

	if (asked < 1 || asked > SOFT_MAX_CQE)
		return -EINVAL;
	size = min_u32(soft_granted(cq->dev, (uint32_t)asked), SOFT_MAX_CQE);
	slots = round_up_pow2(size);
	ring = aligned_alloc(CACHE_LINE, slots * sizeof(*ring));
	if (!ring)
		return -ENOMEM;

	lock_acquire(&cq->lock);
	count = load_relaxed(&cq->count) + cq->hidden;
	unused = ring;
	if (count <= size) {
		for (uint32_t i = 0; i < count; i++)
			ring[i] = *entry_at(cq, i);
		unused = cq->ring;
		cq->ring = ring;
		cq->mask = slots - 1;
		cq->head = 0;
		cq->ibv.cqe = (int)size;
	}
	lock_release(&cq->lock);
	free(unused);
	return count <= size ? 0 : -EINVAL;
}

int ibal__soft_resize_cq(struct ibv_cq *native, int size)
{
	struct soft_cq *cq = soft_cq_of(native);

	return soft_has(cq->dev, IBAL_SOFT_NO_RESIZE) ? -EOPNOTSUPP : set_size(cq, size);
}

static void free_cq(struct soft_cq *cq)
{
	pthread_mutex_destroy(&cq->progress_lock);
	free(cq->ring);
	free(cq);
}

int ibal__soft_create_cq(struct adapter *adapter, int size, int comp_vector,
			 struct ibv_comp_channel *channel, void *cq_context, struct ibv_cq **native)
{
	struct soft_dev *dev = soft_dev_of(adapter->context);
	struct soft_cq *cq;
	int err = soft_fault(dev, IBAL_SOFT_CREATE, NULL);

	(void)channel;
	if (err)
		return err;
	if (comp_vector < 0 || comp_vector >= SOFT_COMP_VECTORS)
		return -EINVAL;
	cq = ibal__soft_alloc(sizeof(*cq));
	if (!cq)
		return -ENOMEM;
	cq->dev = dev;
	cq->ibv.context = adapter->context;
	cq->ibv.cq_context = cq_context;
	pthread_mutex_init(&cq->progress_lock, NULL);
	list_init(&cq->polled);
	err = set_size(cq, size);
	if (err) {
		free_cq(cq);
		return err;
	}
	*native = &cq->ibv;
	return 0;
}

int ibal__soft_destroy_cq(struct ibv_cq *native)
{
	struct soft_dev *dev = soft_dev_of(native->context);
	int err = soft_begin_destroy(dev);

	if (err)
		return err;
	free_cq(soft_cq_of(native));
	return soft_destroyed(dev);
}

/*
 * Raises an event, if the CQ is armed, for entries that have just become visible. The CQ is locked.
 */
static void announce(struct soft_cq *cq, uint32_t from)
{
	for (uint32_t i = from; i < load_relaxed(&cq->count); i++) {
		if (raises_event(cq, entry_at(cq, i))) {
			adapter_cq_event(cq->dev->adapter, &cq->ibv);
			return;
		}
	}
}

/* Moves the entry at index ahead of the reads of its QP that come just before it. */
static NOINLINE void overtake_reads(struct soft_cq *cq, uint32_t index)
{
	struct soft_entry newest = *entry_at(cq, index);
	uint32_t first = cq->held ? load_relaxed(&cq->count) : 0;

	if (index - first > REORDER_WINDOW)
		first = index - REORDER_WINDOW;
	for (uint32_t i = index; i > first; i--) {
		struct soft_entry *earlier = entry_at(cq, i - 1);

		if (earlier->qp != newest.qp || !earlier->sent)
			continue;
		if (earlier->wc.opcode != IBV_WC_RDMA_READ)
			return;
		earlier->overtaken = true;
		*entry_at(cq, index) = *earlier;
		*earlier = newest;
		index = i - 1;
	}
}

/*
 * Returns how many of the first count entries the poll gets. An entry that was overtaken is
 * withheld from the poll that returns those ahead of it.
 */
static NOINLINE uint32_t poll_with_quirks(struct soft_cq *cq, uint32_t count)
{
	bool lazy = soft_has(cq->dev, IBAL_SOFT_LAZY_SLOTS);

	for (uint32_t i = 0; i < count; i++) {
		struct soft_entry *entry = entry_at(cq, i);

		if (entry->overtaken && i > 0) {
			announce(cq, i);
			return i;
		}
		if (lazy && entry->sent && entry->qp &&
		    (int32_t)(entry->sq_head - load_relaxed(&entry->qp->sq_polled)) > 0)
			store_relaxed(&entry->qp->sq_polled, entry->sq_head);
	}
	return count;
}

/* The entry is lost, and the QP carries on. */
static COLD void overrun(struct soft_cq *cq)
{
	struct ibv_async_event event = { .element.cq = &cq->ibv, .event_type = IBV_EVENT_CQ_ERR };

	if (cq->overrun)
		return;
	cq->overrun = true;
	adapter_async_event(cq->dev->adapter, &event);
}

/* Returns whether to raise an event. */
static bool append(struct soft_cq *cq, const struct soft_entry *entry)
{
	uint32_t index = load_relaxed(&cq->count) + cq->hidden;

	if (unlikely(index == (uint32_t)cq->ibv.cqe)) {
		overrun(cq);
		return false;
	}
	*entry_at(cq, index) = *entry;
	if (unlikely(entry->overtakes))
		overtake_reads(cq, index);
	if (unlikely(cq->held)) {
		cq->hidden++;
		return false;
	}
	store_relaxed(&cq->count, index + 1);
	return raises_event(cq, entry);
}

void ibal__soft_cq_push(struct soft_cq *cq, const struct soft_entry *entry)
{
	bool notify;

	lock_acquire(&cq->lock);
	notify = append(cq, entry);
	lock_release(&cq->lock);
	if (notify)
		adapter_cq_event(cq->dev->adapter, &cq->ibv);
}

int ibal__soft_poll_cq(struct ibv_cq *native, int count, struct ibv_wc *wc)
{
	struct soft_cq *cq = soft_cq_of(native);
	uint32_t waiting, taken;
	int err;

	if (!load_relaxed(&cq->count) && load_relaxed(&cq->polled_count))
		ibal__soft_cq_progress(cq);
	/* Arming takes the lock, so a poll that follows it cannot miss an entry here. */
	if (!load_relaxed(&cq->count) || count <= 0)
		return 0;

	lock_acquire(&cq->lock);
	waiting = load_relaxed(&cq->count);
	taken = min_u32(waiting, (uint32_t)count);
	if (soft_is_injecting(cq->dev))
		taken = poll_with_quirks(cq, taken);
	for (uint32_t i = 0; i < taken; i++)
		wc[i] = entry_at(cq, i)->wc;
	/*
	 * Restart at index 0 whenever the CQ is empty, so that little of a large ring occupies
	 * cache.
	 */
	cq->head = taken == waiting + cq->hidden ? 0 : cq->head + taken;
	store_relaxed(&cq->count, waiting - taken);
	lock_release(&cq->lock);
	err = taken ? soft_fault(cq->dev, IBAL_SOFT_POLL, NULL) : 0;
	return err ? err : (int)taken;
}

int ibal__soft_req_notify_cq(struct ibv_cq *native, int solicited_only)
{
	struct soft_cq *cq = soft_cq_of(native);

	lock_acquire(&cq->lock);
	if (cq->armed != SOFT_ARMED)
		cq->armed = solicited_only ? SOFT_ARMED_SOLICITED : SOFT_ARMED;
	store_relaxed(&cq->follows_events, true);
	lock_release(&cq->lock);
	return 0;
}

void ibal__soft_cq_forget_entries(struct soft_cq *cq, const struct soft_qp *qp)
{
	bool erase = soft_has(cq->dev, IBAL_SOFT_ERASED);
	uint32_t count, kept = 0, visible = 0;

	lock_acquire(&cq->lock);
	count = load_relaxed(&cq->count);
	for (uint32_t i = 0; i < count + cq->hidden; i++) {
		struct soft_entry entry = *entry_at(cq, i);

		if (entry.qp == qp && erase)
			continue;
		if (entry.qp == qp)
			entry.qp = NULL;
		/* After a destroy, one poll finds all that the QP has left. */
		entry.overtaken = false;
		*entry_at(cq, kept++) = entry;
		visible += i < count;
	}
	cq->hidden = kept - visible;
	store_relaxed(&cq->count, visible);
	lock_release(&cq->lock);
}

void ibal__soft_cq_hold(struct soft_cq *cq)
{
	lock_acquire(&cq->lock);
	cq->held = true;
	lock_release(&cq->lock);
}

uint32_t ibal__soft_cq_release(struct soft_cq *cq)
{
	uint32_t count, hidden;

	lock_acquire(&cq->lock);
	count = load_relaxed(&cq->count);
	hidden = cq->hidden;
	cq->held = false;
	cq->hidden = 0;
	store_relaxed(&cq->count, count + hidden);
	announce(cq, count);
	lock_release(&cq->lock);
	return hidden;
}
