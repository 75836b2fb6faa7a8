/* What the soft device's files call in each other. A transport needs only soft.h. */
#ifndef AL_PROVIDER_SOFT_PARTS_H
#define AL_PROVIDER_SOFT_PARTS_H

#include <errno.h>
#include <stdlib.h>

#include "al/provider/soft/soft.h"

#define SOFT_DEFER_MS 1
/* The MR is being deregistered, and takes no more windows. */
#define SOFT_MR_LEAVING UINT32_MAX

struct soft_mr {
	struct ibv_mr ibv;
	uint64_t iova;
	unsigned access;
	atomic_uint windows; /* that are bound to it, or SOFT_MR_LEAVING */
};

/* words.c. It sets the error text. */
int ibal__soft_parse_name(const char *name, struct soft_config *config);

/* registry.c. Registering a unit that is unplugged gives -ENODEV. */
int ibal__soft_register(struct soft_dev *dev);
void ibal__soft_unregister(struct soft_dev *dev);
void ibal__soft_registry_lock(void);
void ibal__soft_registry_unlock(void);
struct soft_dev *ibal__soft_registry_find(const union ibv_gid *gid);
/* Whether the GID could be that of a soft device in another process. It takes no lock. */
bool ibal__soft_is_remote(const struct soft_dev *dev, const union ibv_gid *gid);
void ibal__soft_dev_lose(struct soft_dev *dev);
void ibal__soft_unplug(struct soft_dev *dev);
/* Stores each unit's id, or 0 if it is absent. Unit 0 stands for all opens that name none. */
void ibal__soft_list_units(uint64_t ids[IBAL_SOFT_MAX_UNIT + 1]);
int ibal__soft_watch(struct provider_watch *watch);
void ibal__soft_unwatch(struct provider_watch *watch);

/* fault.c */
uint64_t ibal__soft_rng_next(uint64_t *rng);
int ibal__soft_draw_fault(struct soft_dev *dev, enum ibal_soft_call call, uint64_t *rng);
enum ibv_wc_status ibal__soft_draw_status(struct soft_qp *qp, enum soft_queue queue);
/*
 * Sleeps for the time set by the word "slow". Call it with no lock held, so that the data path goes
 * on.
 */
void ibal__soft_slow_call(const struct soft_dev *dev);

/* mem.c */
int ibal__soft_alloc_pd(struct adapter *adapter, struct ibv_pd **pd);
int ibal__soft_dealloc_pd(struct ibv_pd *pd);
int ibal__soft_reg_mr(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned access,
		      struct ibv_mr **native);
int ibal__soft_dereg_mr(struct ibv_mr *native);

/* window.c */
int ibal__soft_alloc_mw(struct ibv_pd *pd, struct ibv_mw **native);
int ibal__soft_dealloc_mw(struct ibv_mw *native);
/* Checks a peer's access to a window, and replaces the key and the address by those of its MR. */
enum soft_denial ibal__soft_resolve_window(struct soft_qp *qp, uint32_t *key, uint64_t *addr,
					   uint64_t length, unsigned access);

/* cq.c */
int ibal__soft_create_cq(struct adapter *adapter, int size, int comp_vector,
			 struct ibv_comp_channel *channel, void *cq_context,
			 struct ibv_cq **native);
int ibal__soft_resize_cq(struct ibv_cq *native, int size);
int ibal__soft_destroy_cq(struct ibv_cq *native);
int ibal__soft_poll_cq(struct ibv_cq *native, int count, struct ibv_wc *wc);
int ibal__soft_req_notify_cq(struct ibv_cq *native, int solicited_only);
void ibal__soft_cq_push(struct soft_cq *cq, const struct soft_entry *entry);
/* At a QP's destroy: erases its entries, or only their pointers to it. */
void ibal__soft_cq_forget_entries(struct soft_cq *cq, const struct soft_qp *qp);
/* As ibal_soft_hold_cq() and ibal_soft_release_cq(). */
void ibal__soft_cq_hold(struct soft_cq *cq);
uint32_t ibal__soft_cq_release(struct soft_cq *cq);

/* cq_progress.c */
void ibal__soft_cq_progress(struct soft_cq *cq);
/* Whether polls of its CQs drive the QP. Call these with no lock held. */
void ibal__soft_qp_start_driving(struct soft_qp *qp);
void ibal__soft_qp_stop_driving(struct soft_qp *qp);

/* rq.c */
int ibal__soft_ring_init(struct soft_ring *ring, uint32_t depth, size_t entry_size);
/* Queues receives until one is refused. rng is as for soft_fault(). */
int ibal__soft_ring_post_recvs(struct soft_dev *dev, uint64_t *rng, struct soft_ring *ring,
			       uint32_t max_sge, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
int ibal__soft_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr,
			  struct ibv_srq **native);
int ibal__soft_arm_srq(struct ibv_srq *native, uint32_t limit);
int ibal__soft_destroy_srq(struct ibv_srq *native);
int ibal__soft_post_srq_recv(struct ibv_srq *native, struct ibv_recv_wr *wr,
			     struct ibv_recv_wr **bad);
void ibal__soft_srq_forget(struct soft_srq *srq, struct soft_qp *qp);

/* post.c */
int ibal__soft_post_recv(struct ibv_qp *native, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
int ibal__soft_post_send(struct ibv_qp *native, struct ibv_send_wr *wr, struct ibv_send_wr **bad);

/* flush.c. The QP is locked. */
void ibal__soft_qp_stop(struct soft_qp *qp);
void ibal__soft_qp_flush_now(struct soft_qp *qp);
/* After a post or a modify in the error state. */
void ibal__soft_qp_flush_again(struct soft_qp *qp);
ibal_task_fn ibal__soft_run_deferred;

/* qp.c and qp_modify.c */
int ibal__soft_create_qp(struct adapter *adapter, struct ibv_pd *pd, struct ibv_qp_init_attr *attr,
			 struct ibv_qp **native);
int ibal__soft_destroy_qp(struct ibv_qp *native);
int ibal__soft_modify_qp(struct ibv_qp *native, const struct ibv_qp_attr *attr, int mask);
int ibal__soft_query_qp(struct ibv_qp *native, struct ibv_qp_attr *attr);

/* link.c and link_execute.c */
extern const struct soft_transport ibal__soft_link_transport;
void ibal__soft_link_init(struct soft_qp *qp);
/* After the move to RTR, with no lock held. */
void ibal__soft_link_join(struct soft_qp *qp, const union ibv_gid *gid, uint32_t qp_num);
/* Fails a QP of any transport, and its linked peer. */
void ibal__soft_link_cut(struct soft_qp *qp);
/*
 * Whether the oldest send, which got this status, may wait for a retry. If so, sets the link's
 * timer.
 */
bool ibal__soft_link_may_retry(struct soft_qp *qp, enum ibv_wc_status status, uint8_t rnr_timer);
/* Completes the oldest send with this status, and fails the QP. */
void ibal__soft_link_give_up(struct soft_qp *qp, enum ibv_wc_status status);
/* Carries out a send on qp->link.peer. IBV_WC_RNR_RETRY_EXC_ERR: no receive, and nothing done. */
enum ibv_wc_status ibal__soft_link_execute(struct soft_qp *qp, const struct soft_send *send);

/* unreliable.c. A UD or UC QP is initialised before it has a number, and opened after. */
int ibal__soft_unreliable_init(struct soft_qp *qp);
int ibal__soft_unreliable_open(struct soft_qp *qp);
bool ibal__soft_unreliable_has_groups(const struct soft_qp *qp);
void ibal__soft_unreliable_close(struct soft_qp *qp);
int ibal__soft_attach_mcast(struct ibv_qp *native, const union ibv_gid *gid, uint16_t lid);
int ibal__soft_detach_mcast(struct ibv_qp *native, const union ibv_gid *gid, uint16_t lid);
int ibal__soft_create_ah(struct ibv_pd *pd, const struct ibv_ah_attr *path, struct ibv_ah **native);
int ibal__soft_destroy_ah(struct ibv_ah *native);

/* remote/drive.c. For a locked QP that is about to take these attributes, and move to RTR. */
int ibal__remote_link(struct soft_qp *qp, const struct ibv_qp_attr *attr);

static inline struct soft_mr *soft_find_mr(const struct soft_dev *dev, uint32_t key)
{
	const uint32_t *found = soft_table_find(&dev->keys, key);

	return found ? container_of(found, struct soft_mr, ibv.lkey) : NULL;
}

/* An address below a region wraps round to an offset beyond it. */
static inline bool soft_is_within(uint64_t offset, uint64_t length, uint64_t size)
{
	return offset <= size && length <= size - offset;
}

/*
 * The caller holds the device's lock, and has changed a table of keys. A QP that joins the list too
 * late to be waited for will see that change, because it takes the list's lock.
 */
static inline void soft_wait_for_readers(struct soft_dev *dev)
{
	ibal__soft_qp_list_visit(&dev->readers, NULL);
}

/* Makes room in one of those tables, under the device's lock. */
static inline int soft_reserve_key(struct soft_dev *dev, struct soft_table *table)
{
	struct soft_slots *outgrown;
	const int err = ibal__soft_table_reserve(table, &outgrown);

	if (outgrown) {
		soft_wait_for_readers(dev);
		free(outgrown);
	}
	return err;
}

static inline void soft_stop_waiting(struct soft_qp *qp)
{
	if (likely(!qp->link.deadline))
		return;
	qp->link.deadline = 0;
	ibal_task_set_timer(&qp->link.task, -1);
}

static inline bool soft_is_injecting(const struct soft_dev *dev)
{
	return unlikely(load_relaxed(&dev->injecting));
}

/* The error that a call is to fail with, or 0. rng: a locked QP's, or NULL for the device's. */
static inline int soft_fault(struct soft_dev *dev, enum ibal_soft_call call, uint64_t *rng)
{
	return soft_is_injecting(dev) ? ibal__soft_draw_fault(dev, call, rng) : 0;
}

/* How every destroy starts. It returns the error to fail with, or 0. */
static inline int soft_begin_destroy(struct soft_dev *dev)
{
	ibal__soft_slow_call(dev);
	return soft_fault(dev, IBAL_SOFT_DESTROY, NULL);
}

/* Whether the device has gone, and produces no more completions or events. */
static inline bool soft_is_inert(const struct soft_dev *dev)
{
	return soft_has(dev, IBAL_SOFT_EIO_UNPLUG) && dev->gone;
}

/*
 * What a destroy returns after freeing the object. A real device leaks it when it gives EIO, but
 * that would fail a user's leak checks.
 */
static inline int soft_destroyed(const struct soft_dev *dev)
{
	return soft_is_inert(dev) ? -EIO : 0;
}

/* A post's -errno in the convention of the data path. */
static inline int soft_post_result(const struct soft_dev *dev, int err)
{
	if (!soft_has(dev, IBAL_SOFT_NEGATIVE_ERRNO))
		return -err;
	/* -EPERM is -1, which callers take to mean "see errno". */
	if (err)
		errno = -err;
	return err;
}

/* The size that a queue gets when so many entries are asked for. */
static inline uint32_t soft_granted(const struct soft_dev *dev, uint32_t size)
{
	return soft_has(dev, IBAL_SOFT_ROUNDED) ? round_up_pow2(size + 1) - 1 : size;
}

/* Has the device's task visit a locked QP soon, to do what a quirk or a fault has put off. */
static inline void soft_qp_defer(struct soft_qp *qp)
{
	struct soft_dev *dev = qp->dev;

	soft_qp_list_add(&dev->deferred, &qp->on_deferred, qp);
	/* Do not restart a running timer: it would never fire if QPs kept failing. */
	if (!atomic_exchange(&dev->deferred_due, true))
		ibal_task_set_timer(&dev->deferred_task, SOFT_DEFER_MS);
}

/* Tells the transport of a QP that had run out of receives that one has been posted. */
static inline void soft_qp_refilled(struct soft_qp *qp)
{
	qp->starved = false;
	if (qp->state != IBV_QPS_ERR && qp->transport->refilled)
		qp->transport->refilled(qp);
}

#endif
