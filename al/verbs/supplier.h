/* All that a pool uses beyond the public API: getting back its receives without on_reclaim. */
#ifndef AL_VERBS_SUPPLIER_H
#define AL_VERBS_SUPPLIER_H

#include <ibal/verbs.h>

typedef void supplier_fn(ibal_obj_t supplier, const struct ibv_wc *wc, int count);

/* The object that posts a queue's receives. It may be destroyed at any time. */
struct supplier {
	_Atomic ibal_obj_t handle;
	supplier_fn *_Atomic reclaim; /* NULL: there is none */
};

/*
 * From now on, if the queue has no on_reclaim, its receives go to reclaim. These do nothing for a
 * closing queue, and call no user, so they are safe under a lock.
 */
void ibal__qp_set_supplier(ibal_qp_t qp, ibal_obj_t handle, supplier_fn *reclaim);
void ibal__srq_set_supplier(ibal_srq_t srq, ibal_obj_t handle, supplier_fn *reclaim);

static inline void supplier_set(struct supplier *supplier, ibal_obj_t handle, supplier_fn *reclaim)
{
	supplier->handle = handle;
	supplier->reclaim = reclaim;
}

/* An ibal_reclaim_fn whose context is a struct supplier. */
static inline void supplier_reclaim(const struct ibv_wc *wc, int count, void *context)
{
	const struct supplier *supplier = context;
	supplier_fn *const reclaim = supplier->reclaim;

	if (reclaim)
		reclaim(supplier->handle, wc, count);
}

#endif
