/* Completion queues. */
#include <errno.h>
#include <stdlib.h>

#include "al/provider/soft/parts.h"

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
			ring[i] = *soft_cq_at(cq, i);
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

int ibal__soft_create_cq(struct adapter *adapter, int size, int comp_vector, bool notify,
			 void *cq_context, struct ibv_cq **native)
{
	struct soft_dev *dev = soft_dev_of(adapter->context);
	struct soft_cq *cq;
	int err = soft_fault(dev, IBAL_SOFT_CREATE, NULL);

	(void)notify;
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
	int err = soft_fault(dev, IBAL_SOFT_DESTROY, NULL);

	if (err)
		return err;
	free_cq(soft_cq_of(native));
	return soft_destroyed(dev);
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
	*soft_cq_at(cq, index) = *entry;
	if (unlikely(entry->overtakes))
		ibal__soft_cq_overtake(cq, index);
	if (unlikely(cq->held)) {
		cq->hidden++;
		return false;
	}
	store_relaxed(&cq->count, index + 1);
	return soft_cq_fires(cq, entry);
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
	if (soft_is_troubled(cq->dev))
		taken = ibal__soft_cq_meddle(cq, taken);
	for (uint32_t i = 0; i < taken; i++)
		wc[i] = soft_cq_at(cq, i)->wc;
	/* Starting again whenever it runs dry keeps a large ring out of the processor's cache. */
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
