/*
 * Memory windows, of type 2B: only the QP that has bound a window can reach or invalidate it.
 * ibal-sim changes a new window's type to 1, and then every QP of its PD can reach and rebind it.
 *
 * A window names its MR by key, so an access through it is checked twice. The MR counts its
 * windows, and stays registered while it has any. Windows are found and freed by the rules of
 * mem.c.
 */
#include <stdlib.h>

#include "al/provider/soft/parts.h"

#define WINDOW_ACCESS                                                                  \
	(IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC | \
	 IBV_ACCESS_ZERO_BASED)

struct soft_mw {
	struct ibv_mw ibv;
	uint32_t index; /* the upper bits of its keys */
	/*
	 * The QP that stores its number here owns the fields below, under its own lock. 0: unbound.
	 */
	_Atomic uint32_t qp_num;
	uint32_t rkey;
	uint64_t addr; /* of its first byte, in the MR */
	struct soft_bind bind;
	struct lock lock; /* takes the place of the QP's for type 1; innermost */
};

static bool overlaps_an_mr(const struct soft_dev *dev, uint32_t index)
{
	for (uint32_t variant = 0; variant < 1U << SOFT_VARIANT_BITS; variant++)
		if (soft_find_mr(dev, index << SOFT_VARIANT_BITS | variant))
			return true;
	return false;
}

static int publish(struct soft_dev *dev, struct soft_mw *mw)
{
	int err = dev->windows.count < SOFT_MAX_MW ? soft_reserve_key(dev, &dev->windows) : -ENOMEM;

	while (!err) {
		err = ibal__soft_random(&mw->ibv.rkey, sizeof(mw->ibv.rkey));
		mw->index = mw->ibv.rkey >> SOFT_VARIANT_BITS;
		if (!err && !overlaps_an_mr(dev, mw->index) &&
		    soft_table_insert(&dev->windows, &mw->index))
			break;
	}
	return err;
}

int ibal__soft_alloc_mw(struct ibv_pd *pd, struct ibv_mw **native)
{
	struct soft_dev *dev = soft_dev_of(pd->context);
	struct soft_mw *mw;
	int err = soft_fault(dev, IBAL_SOFT_CREATE, NULL);

	if (err)
		return err;
	mw = ibal__soft_alloc(sizeof(*mw));
	if (!mw)
		return -ENOMEM;
	mw->ibv = (struct ibv_mw){ .context = pd->context, .pd = pd, .type = IBV_MW_TYPE_2 };
	pthread_mutex_lock(&dev->lock);
	err = publish(dev, mw);
	pthread_mutex_unlock(&dev->lock);
	if (err) {
		free(mw);
		return err;
	}
	*native = &mw->ibv;
	return 0;
}

static void unbind(const struct soft_dev *dev, struct soft_mw *mw)
{
	struct soft_mr *mr = soft_find_mr(dev, mw->bind.lkey);

	if (mr)
		mr->windows--;
	store_release(&mw->qp_num, 0);
}

int ibal__soft_dealloc_mw(struct ibv_mw *native)
{
	struct soft_mw *mw = container_of(native, struct soft_mw, ibv);
	struct soft_dev *dev = soft_dev_of(native->context);
	int err = soft_begin_destroy(dev);

	if (err)
		return err;
	pthread_mutex_lock(&dev->lock);
	soft_table_remove(&dev->windows, &mw->index);
	soft_wait_for_readers(dev);
	if (mw->qp_num)
		unbind(dev, mw);
	pthread_mutex_unlock(&dev->lock);
	free(mw);
	return soft_destroyed(dev);
}

/* Any variant of the key finds the window, in the QP's own PD. */
static struct soft_mw *find(struct soft_qp *qp, uint32_t rkey)
{
	const uint32_t *found;
	struct soft_mw *mw;

	soft_qp_list_add(&qp->dev->readers, &qp->on_readers, qp);
	found = soft_table_find(&qp->dev->windows, rkey >> SOFT_VARIANT_BITS);
	mw = found ? container_of(found, struct soft_mw, index) : NULL;
	return mw && mw->ibv.pd == qp->ibv.pd ? mw : NULL;
}

static struct soft_mw *find_bound(struct soft_qp *qp, uint32_t rkey)
{
	struct soft_mw *mw = find(qp, rkey);

	if (!mw || mw->ibv.type != IBV_MW_TYPE_2)
		return NULL;
	return load_acquire(&mw->qp_num) == qp->ibv.qp_num && mw->rkey == rkey ? mw : NULL;
}

static bool may_bind(const struct soft_mr *mr, uint64_t addr, const struct soft_bind *bind)
{
	const bool writes = bind->access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC);
	const unsigned needs = IBV_ACCESS_MW_BIND | (writes ? IBV_ACCESS_LOCAL_WRITE : 0);

	return !(bind->access & ~(unsigned)WINDOW_ACCESS) && !(needs & ~mr->access) &&
	       bind->length && soft_is_within(addr - mr->iova, bind->length, mr->ibv.length);
}

static bool count_window(struct soft_mr *mr)
{
	unsigned count = mr->windows;

	while (count != SOFT_MR_LEAVING) {
		if (atomic_compare_exchange_weak(&mr->windows, &count, count + 1))
			return true;
	}
	return false;
}

static bool bind_free(struct soft_qp *qp, struct soft_mw *mw, const struct soft_send *send)
{
	struct soft_mr *mr = soft_find_mr(qp->dev, send->bind.lkey);
	uint32_t unbound = 0;

	if (!mr || mr->ibv.pd != qp->ibv.pd || !may_bind(mr, send->remote_addr, &send->bind) ||
	    !count_window(mr))
		return false;
	if (!atomic_compare_exchange_strong(&mw->qp_num, &unbound, qp->ibv.qp_num)) {
		mr->windows--;
		return false;
	}
	mw->rkey = send->rkey;
	mw->addr = send->remote_addr;
	mw->bind = send->bind;
	return true;
}

/* For type 1, a bind replaces the last, and one of no bytes only invalidates. */
static bool bind_window(struct soft_qp *qp, const struct soft_send *send)
{
	struct soft_mw *mw = find(qp, send->rkey);
	bool done;

	if (!mw || mw->ibv.type == IBV_MW_TYPE_2)
		return mw && bind_free(qp, mw, send);
	lock_acquire(&mw->lock);
	if (mw->qp_num)
		unbind(qp->dev, mw);
	done = !send->bind.length || bind_free(qp, mw, send);
	lock_release(&mw->lock);
	return done;
}

bool ibal__soft_is_bound(struct soft_qp *qp, uint32_t rkey)
{
	return find_bound(qp, rkey) != NULL;
}

bool ibal__soft_invalidate(struct soft_qp *qp, uint32_t rkey)
{
	struct soft_mw *mw = find_bound(qp, rkey);

	if (mw)
		unbind(qp->dev, mw);
	return mw != NULL;
}

/*
 * A local invalidate of an unbound window succeeds, since the peer may have invalidated it first.
 */
static bool invalidate_locally(struct soft_qp *qp, uint32_t rkey)
{
	const struct soft_mw *mw = find(qp, rkey);

	return mw && (!mw->qp_num || ibal__soft_invalidate(qp, rkey));
}

enum ibv_wc_status ibal__soft_execute_local(struct soft_qp *qp, const struct soft_send *send)
{
	const bool done = send->opcode == IBV_WR_BIND_MW ? bind_window(qp, send)
							 : invalidate_locally(qp, send->rkey);

	return done ? IBV_WC_SUCCESS : IBV_WC_MW_BIND_ERR;
}

static enum soft_denial translate(const struct soft_mw *mw, uint32_t *key, uint64_t *addr,
				  uint64_t length, unsigned access)
{
	uint64_t offset;

	if (access & ~mw->bind.access)
		return SOFT_NO_RIGHT;
	offset = mw->bind.access & IBV_ACCESS_ZERO_BASED ? *addr : *addr - mw->addr;
	/* The atomic's own address is aligned, but a zero-based window need not be. */
	if (!soft_is_within(offset, length, mw->bind.length) ||
	    (access == IBV_ACCESS_REMOTE_ATOMIC && (mw->addr + offset) % sizeof(uint64_t)))
		return SOFT_OUT_OF_BOUNDS;
	*key = mw->bind.lkey;
	*addr = mw->addr + offset;
	return SOFT_GRANTED;
}

enum soft_denial ibal__soft_resolve_window(struct soft_qp *qp, uint32_t *key, uint64_t *addr,
					   uint64_t length, unsigned access)
{
	enum soft_denial denial = SOFT_NO_SUCH_KEY;
	struct soft_mw *mw = find_bound(qp, *key);

	if (mw)
		return translate(mw, key, addr, length, access);
	mw = find(qp, *key);
	if (!mw || mw->ibv.type == IBV_MW_TYPE_2)
		return denial;
	lock_acquire(&mw->lock);
	if (mw->qp_num && mw->rkey == *key)
		denial = translate(mw, key, addr, length, access);
	lock_release(&mw->lock);
	return denial;
}
