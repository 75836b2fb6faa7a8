/* What quirks and faults do to the entries that wait in a CQ. */
#include "al/provider/soft/parts.h"

/* How far back an entry looks for reads to overtake. */
#define REORDER_WINDOW 64

/* Tells an armed CQ of entries that have just come into sight. The CQ is locked. */
static void announce(struct soft_cq *cq, uint32_t from)
{
	for (uint32_t i = from; i < load_relaxed(&cq->count); i++) {
		if (soft_cq_fires(cq, soft_cq_at(cq, i))) {
			adapter_cq_event(cq->dev->adapter, &cq->ibv);
			return;
		}
	}
}

/* Moves the entry at index ahead of the reads of its QP that come just before it. */
void ibal__soft_cq_overtake(struct soft_cq *cq, uint32_t index)
{
	struct soft_entry newest = *soft_cq_at(cq, index);
	uint32_t first = cq->held ? load_relaxed(&cq->count) : 0;

	if (index - first > REORDER_WINDOW)
		first = index - REORDER_WINDOW;
	for (uint32_t i = index; i > first; i--) {
		struct soft_entry *elder = soft_cq_at(cq, i - 1);

		if (elder->qp != newest.qp || !elder->sent)
			continue;
		if (elder->wc.opcode != IBV_WC_RDMA_READ)
			return;
		elder->overtaken = true;
		*soft_cq_at(cq, index) = *elder;
		*elder = newest;
		index = i - 1;
	}
}

/* An overtaken entry arrives just too late for the poll that takes those ahead of it. */
uint32_t ibal__soft_cq_meddle(struct soft_cq *cq, uint32_t count)
{
	bool lazy = soft_has(cq->dev, IBAL_SOFT_LAZY_SLOTS);

	for (uint32_t i = 0; i < count; i++) {
		struct soft_entry *entry = soft_cq_at(cq, i);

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

void ibal__soft_cq_disown(struct soft_cq *cq, const struct soft_qp *qp)
{
	bool erase = soft_has(cq->dev, IBAL_SOFT_ERASED);
	uint32_t count, kept = 0, visible = 0;

	lock_acquire(&cq->lock);
	count = load_relaxed(&cq->count);
	for (uint32_t i = 0; i < count + cq->hidden; i++) {
		struct soft_entry entry = *soft_cq_at(cq, i);

		if (entry.qp == qp && erase)
			continue;
		if (entry.qp == qp)
			entry.qp = NULL;
		/* After a destroy, one poll finds all that the QP has left. */
		entry.overtaken = false;
		*soft_cq_at(cq, kept++) = entry;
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
