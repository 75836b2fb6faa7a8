/* All that a pool uses beyond the public API: getting back its receives without on_reclaim. */
#ifndef AL_VERBS_SUPPLIER_H
#define AL_VERBS_SUPPLIER_H

#include <ibal/class.h>
#include <ibal/verbs.h>
#include <stdatomic.h>

#define MAX_SUPPLIERS 4

/* It must ignore the receives that are not its own. */
typedef void supplier_fn(ibal_obj_t supplier, const struct ibv_wc *wc, int count);

/*
 * The objects that post a queue's receives: usually one, but another can join whenever the queue is
 * empty. They are of one class, and may be destroyed at any time.
 */
struct supplier {
	_Atomic ibal_obj_t handles[MAX_SUPPLIERS]; /* filled from the start; 0: never used */
	supplier_fn *_Atomic reclaim;
};

/*
 * From now on, if the queue has no on_reclaim, its receives are offered to reclaim. These do
 * nothing for a closing queue, and call no user, so they are safe under a lock.
 */
void ibal__qp_set_supplier(ibal_qp_t qp, ibal_obj_t handle, supplier_fn *reclaim);
void ibal__srq_set_supplier(ibal_srq_t srq, ibal_obj_t handle, supplier_fn *reclaim);

static inline bool supplier_is_live(ibal_obj_t handle)
{
	if (!handle || !ibal_callback_begin(handle))
		return false;
	ibal_callback_end(handle);
	return true;
}

/* A closing supplier needs nothing back, so its place is free. If none is, it takes the last. */
static inline void supplier_set(struct supplier *supplier, ibal_obj_t handle, supplier_fn *reclaim)
{
	supplier->reclaim = reclaim;
	for (int i = 0; i < MAX_SUPPLIERS; i++) {
		ibal_obj_t old = supplier->handles[i];

		if (old == handle)
			return;
		if (!supplier_is_live(old) &&
		    atomic_compare_exchange_strong(&supplier->handles[i], &old, handle))
			return;
	}
	supplier->handles[MAX_SUPPLIERS - 1] = handle;
}

/* An ibal_reclaim_fn whose context is a struct supplier. */
static inline void supplier_reclaim(const struct ibv_wc *wc, int count, void *context)
{
	const struct supplier *supplier = context;

	for (int i = 0; i < MAX_SUPPLIERS && supplier->handles[i]; i++)
		supplier->reclaim(supplier->handles[i], wc, count);
}

#endif
