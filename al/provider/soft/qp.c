/* Making and freeing QPs. */
#include <errno.h>
#include <stdlib.h>

#include "al/provider/soft/parts.h"

/* 0 and 1 are the management QPs of a real port. */
#define FIRST_QP_NUM 2
/* Under these quirks, destroying a QP scans the entries in its CQs, as libmlx5 does. */
#define QUIRKS_THAT_TRACE_ENTRIES (IBAL_SOFT_ERASED | IBAL_SOFT_LAZY_SLOTS | IBAL_SOFT_REORDERED)

static bool fits(const struct ibv_qp_init_attr *attr)
{
	const struct ibv_qp_cap *cap = &attr->cap;

	if (!attr->srq && (cap->max_recv_wr > SOFT_MAX_WR || cap->max_recv_sge > SOFT_MAX_SGE))
		return false;
	return cap->max_send_wr <= SOFT_MAX_WR && cap->max_send_sge <= SOFT_MAX_SGE &&
	       cap->max_inline_data <= SOFT_MAX_INLINE;
}

static int alloc_queues(struct soft_qp *qp)
{
	const struct ibv_qp_cap *cap = &qp->attr.cap;
	const uint32_t sge_size = sizeof(struct ibv_sge);
	uint32_t data_size = max_u32(cap->max_send_sge * sge_size, cap->max_inline_data);

	if (ibal__soft_ring_init(&qp->sq, cap->max_send_wr, sizeof(struct soft_send) + data_size))
		return -ENOMEM;
	if (!qp->ibv.srq)
		return ibal__soft_ring_init(&qp->rq, cap->max_recv_wr,
					    sizeof(struct soft_recv) +
						    (size_t)cap->max_recv_sge * sge_size);
	qp->srq_copy = malloc(soft_srq_of(qp->ibv.srq)->ring.stride);
	return qp->srq_copy ? 0 : -ENOMEM;
}

static int alloc_lock(struct soft_qp *qp)
{
	qp->own_lock = ibal__soft_alloc(sizeof(*qp->own_lock));
	if (!qp->own_lock)
		return -ENOMEM;
	pthread_mutex_init(&qp->own_lock->mutex, NULL);
	atomic_init(&qp->own_lock->users, 1);
	atomic_init(&qp->lock, qp->own_lock);
	return 0;
}

static void put_lock(struct soft_lock *lock)
{
	if (!lock || --lock->users)
		return;
	pthread_mutex_destroy(&lock->mutex);
	free(lock);
}

static void free_qp(struct soft_qp *qp)
{
	if (qp->lock != qp->own_lock)
		put_lock(qp->lock);
	put_lock(qp->own_lock);
	free(qp->sq.entries);
	free(qp->rq.entries);
	free(qp->srq_copy);
	free(qp->link.remote);
	if (soft_is_unreliable(qp))
		free(qp->transport_state);
	free(qp);
}

/* Under reused-qpn, the lowest of a few that have been freed. */
static uint32_t next_number(struct soft_dev *dev)
{
	uint32_t *lowest = dev->freed_qp_nums, number;

	if (!dev->freed_qp_count)
		return ++dev->last_qp_num & SOFT_24_BITS;
	for (uint32_t i = 1; i < dev->freed_qp_count; i++) {
		if (dev->freed_qp_nums[i] < *lowest)
			lowest = &dev->freed_qp_nums[i];
	}
	number = *lowest;
	*lowest = dev->freed_qp_nums[--dev->freed_qp_count];
	return number;
}

/* The caller holds the device's lock. */
static int assign_number(struct soft_dev *dev, struct soft_qp *qp)
{
	struct soft_slots *outgrown;

	if (dev->gone)
		return -EIO;
	if (dev->numbers.count == SOFT_MAX_QP || ibal__soft_table_reserve(&dev->numbers, &outgrown))
		return -ENOMEM;
	free(outgrown);
	do
		qp->ibv.qp_num = next_number(dev);
	while (qp->ibv.qp_num < FIRST_QP_NUM || !soft_table_insert(&dev->numbers, &qp->ibv.qp_num));
	qp->rng = dev->config.seed + (++dev->qps_made << 32);
	list_append(&dev->qps, &qp->on_dev);
	return 0;
}

static void release_number(struct soft_dev *dev, struct soft_qp *qp)
{
	pthread_mutex_lock(&dev->lock);
	soft_table_remove(&dev->numbers, &qp->ibv.qp_num);
	list_remove(&qp->on_dev);
	ibal__soft_qp_list_remove(&dev->readers, &qp->on_readers);
	ibal__soft_qp_list_remove(&dev->deferred, &qp->on_deferred);
	if (soft_has(dev, IBAL_SOFT_REUSED_QPN) &&
	    dev->freed_qp_count < ARRAY_SIZE(dev->freed_qp_nums))
		dev->freed_qp_nums[dev->freed_qp_count++] = qp->ibv.qp_num;
	pthread_mutex_unlock(&dev->lock);
}

static void init_qp(struct soft_qp *qp, struct ibv_pd *pd, const struct ibv_qp_init_attr *attr)
{
	qp->ibv.context = pd->context;
	qp->ibv.qp_context = attr->qp_context;
	qp->ibv.pd = pd;
	qp->ibv.send_cq = attr->send_cq;
	qp->ibv.recv_cq = attr->recv_cq;
	qp->ibv.srq = attr->srq;
	qp->ibv.qp_type = attr->qp_type;
	qp->dev = soft_dev_of(pd->context);
	qp->attr.cap = attr->cap;
	list_init(&qp->on_srq);
	for (size_t i = 0; i < ARRAY_SIZE(qp->polled); i++) {
		list_init(&qp->polled[i].node);
		qp->polled[i].qp = qp;
	}
	ibal__soft_link_init(qp);
}

int ibal__soft_create_qp(struct adapter *adapter, struct ibv_pd *pd, struct ibv_qp_init_attr *attr,
			 struct ibv_qp **native)
{
	struct soft_dev *dev = soft_dev_of(adapter->context);
	struct soft_qp *qp;
	int err = soft_fault(dev, IBAL_SOFT_CREATE, NULL);

	if (err)
		return err;
	if (attr->qp_type < IBV_QPT_RC || attr->qp_type > IBV_QPT_UD)
		return -EOPNOTSUPP;
	if (!fits(attr))
		return -EINVAL;
	attr->cap.max_send_wr = soft_granted(dev, attr->cap.max_send_wr);
	if (!attr->srq)
		attr->cap.max_recv_wr = soft_granted(dev, attr->cap.max_recv_wr);
	qp = ibal__soft_alloc(sizeof(*qp));
	if (!qp)
		return -ENOMEM;
	init_qp(qp, pd, attr);
	err = soft_is_unreliable(qp) ? ibal__soft_unreliable_init(qp) : alloc_lock(qp);
	if (err)
		goto free;
	err = alloc_queues(qp);
	if (err)
		goto free;
	pthread_mutex_lock(&dev->lock);
	err = assign_number(dev, qp);
	pthread_mutex_unlock(&dev->lock);
	if (err)
		goto free;
	err = soft_is_unreliable(qp) ? ibal__soft_unreliable_open(qp) : 0;
	if (err)
		goto release;
	*native = &qp->ibv;
	return 0;

release:
	release_number(dev, qp);
free:
	free_qp(qp);
	return err;
}

int ibal__soft_qp_attach(struct soft_qp *qp, const struct soft_transport *transport, void *state)
{
	bool fresh;

	soft_qp_lock(qp);
	fresh = qp->state == IBV_QPS_INIT && qp->transport == &ibal__soft_link_transport;
	if (fresh) {
		qp->transport = transport;
		qp->transport_state = state;
		qp->dev->connections++;
	}
	soft_qp_unlock(qp);
	if (!fresh)
		return -EINVAL;
	if (transport->progress)
		ibal__soft_qp_start_driving(qp);
	return 0;
}

void ibal__soft_qp_detach(struct soft_qp *qp)
{
	ibal__soft_qp_stop_driving(qp);
	soft_qp_lock(qp);
	ibal__soft_qp_fail(qp);
	qp->transport = &ibal__soft_link_transport;
	qp->dev->connections--;
	soft_qp_unlock(qp);
}

/* Requests that are still queued get no completion. Existing completions stay in their CQs. */
int ibal__soft_destroy_qp(struct ibv_qp *native)
{
	struct soft_qp *qp = soft_qp_of(native);
	struct soft_dev *dev = qp->dev;
	int err = soft_begin_destroy(dev);

	if (err)
		return err;
	if (soft_is_unreliable(qp) && ibal__soft_unreliable_has_groups(qp))
		return -EBUSY;
	/* Stop first: once it is off the device's list of readers, deregistering does not wait for
	 * it. */
	soft_qp_lock(qp);
	qp->dying = true;
	ibal__soft_qp_stop(qp);
	if (soft_has(dev, IBAL_SOFT_DESTROY_FLUSH) && !soft_is_inert(dev))
		ibal__soft_qp_flush_now(qp);
	soft_qp_unlock(qp);
	if (dev->config.quirks & QUIRKS_THAT_TRACE_ENTRIES) {
		ibal__soft_cq_forget_entries(soft_cq_of(native->send_cq), qp);
		ibal__soft_cq_forget_entries(soft_cq_of(native->recv_cq), qp);
	}

	ibal__soft_qp_stop_driving(qp);
	if (soft_is_unreliable(qp))
		ibal__soft_unreliable_close(qp);
	if (native->srq)
		ibal__soft_srq_forget(soft_srq_of(native->srq), qp);

	release_number(dev, qp);
	free_qp(qp);
	return soft_destroyed(dev);
}
