/* Receive queues, a QP's own and shared ones. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "al/provider/soft/parts.h"

int ibal__soft_ring_init(struct soft_ring *ring, uint32_t depth, size_t entry_size)
{
	ring->stride = (uint32_t)((entry_size + 7) / 8 * 8);
	ring->depth = depth;
	ring->mask = round_up_pow2(depth) - 1;
	ring->entries = malloc(((size_t)ring->mask + 1) * ring->stride);
	return ring->entries ? 0 : -ENOMEM;
}

static int enqueue(struct soft_ring *ring, uint32_t max_sge, const struct ibv_recv_wr *wr)
{
	struct soft_recv *recv = soft_ring_at(ring, ring->tail);

	if (unlikely((uint32_t)wr->num_sge > max_sge))
		return -EINVAL;
	if (unlikely(soft_ring_count(ring) == ring->depth))
		return -ENOMEM;
	recv->wr_id = wr->wr_id;
	recv->num_sge = (uint32_t)wr->num_sge;
	recv->length = 0;
	for (uint32_t i = 0; i < recv->num_sge; i++) {
		recv->sge[i] = wr->sg_list[i];
		recv->length += recv->sge[i].length;
	}
	ring->tail++;
	return 0;
}

int ibal__soft_ring_post_recvs(struct soft_dev *dev, uint64_t *rng, struct soft_ring *ring,
			       uint32_t max_sge, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	soft_ring_rewind(ring);
	for (; wr; wr = wr->next) {
		int err = soft_fault(dev, IBAL_SOFT_POST_RECV, rng);

		if (likely(!err))
			err = enqueue(ring, max_sge, wr);
		if (unlikely(err)) {
			*bad = wr;
			return err;
		}
	}
	return 0;
}

static void check_limit(struct soft_srq *srq)
{
	struct ibv_async_event event = {
		.element.srq = &srq->ibv,
		.event_type = IBV_EVENT_SRQ_LIMIT_REACHED,
	};

	if (likely(soft_ring_count(&srq->ring) >= srq->limit))
		return;
	srq->limit = 0;
	adapter_async_event(soft_dev_of(srq->ibv.context)->adapter, &event);
}

/* QPs finish their receives in any order, so each takes a copy, and the ring never has holes. */
static struct soft_recv *take_shared(struct soft_srq *srq, struct soft_qp *qp)
{
	struct soft_recv *recv = NULL;

	pthread_mutex_lock(&srq->lock);
	if (soft_ring_count(&srq->ring)) {
		const struct soft_recv *oldest = soft_ring_at(&srq->ring, srq->ring.head++);

		recv = memcpy(qp->srq_copy, oldest,
			      sizeof(*oldest) + oldest->num_sge * sizeof(oldest->sge[0]));
		check_limit(srq);
	} else if (!list_linked(&qp->on_srq)) {
		list_append(&srq->starved, &qp->on_srq);
	}
	pthread_mutex_unlock(&srq->lock);
	return recv;
}

const struct soft_recv *ibal__soft_recv_take(struct soft_qp *qp)
{
	if (qp->taken)
		return qp->taken;
	if (qp->ibv.srq)
		qp->taken = take_shared(soft_srq_of(qp->ibv.srq), qp);
	else if (soft_ring_count(&qp->rq))
		qp->taken = soft_ring_at(&qp->rq, qp->rq.head);
	else
		qp->starved = true;
	return qp->taken;
}

static struct soft_qp *next_starved(struct soft_srq *srq)
{
	struct list *node;

	pthread_mutex_lock(&srq->lock);
	node = soft_ring_count(&srq->ring) ? list_pop(&srq->starved) : NULL;
	pthread_mutex_unlock(&srq->lock);
	return node ? container_of(node, struct soft_qp, on_srq) : NULL;
}

static void wake_starved(struct soft_srq *srq)
{
	pthread_mutex_lock(&srq->wake_lock);
	for (struct soft_qp *qp = next_starved(srq); qp; qp = next_starved(srq)) {
		soft_qp_lock(qp);
		soft_qp_refilled(qp);
		soft_qp_unlock(qp);
	}
	pthread_mutex_unlock(&srq->wake_lock);
}

int ibal__soft_post_srq_recv(struct ibv_srq *native, struct ibv_recv_wr *wr,
			     struct ibv_recv_wr **bad)
{
	struct soft_srq *srq = soft_srq_of(native);
	struct soft_dev *dev = soft_dev_of(native->context);
	bool awaited;
	int err;

	pthread_mutex_lock(&srq->lock);
	err = ibal__soft_ring_post_recvs(dev, NULL, &srq->ring, srq->max_sge, wr, bad);
	awaited = !list_empty(&srq->starved);
	pthread_mutex_unlock(&srq->lock);
	if (awaited)
		wake_starved(srq);
	return soft_post_result(dev, err);
}

void ibal__soft_srq_forget(struct soft_srq *srq, struct soft_qp *qp)
{
	pthread_mutex_lock(&srq->wake_lock);
	pthread_mutex_lock(&srq->lock);
	list_remove(&qp->on_srq);
	pthread_mutex_unlock(&srq->lock);
	pthread_mutex_unlock(&srq->wake_lock);
}

int ibal__soft_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr,
			  struct ibv_srq **native)
{
	struct soft_dev *dev = soft_dev_of(pd->context);
	struct ibv_srq_attr *cap = &attr->attr;
	struct soft_srq *srq;
	int err = soft_fault(dev, IBAL_SOFT_CREATE, NULL);

	if (err)
		return err;
	if (!cap->max_wr || cap->max_wr > SOFT_MAX_WR || cap->max_sge > SOFT_MAX_SGE)
		return -EINVAL;
	cap->max_wr = soft_granted(dev, cap->max_wr);
	srq = ibal__soft_alloc(sizeof(*srq));
	if (!srq)
		return -ENOMEM;
	if (ibal__soft_ring_init(&srq->ring, cap->max_wr,
				 sizeof(struct soft_recv) +
					 cap->max_sge * sizeof(struct ibv_sge))) {
		free(srq);
		return -ENOMEM;
	}
	srq->ibv.context = pd->context;
	srq->ibv.srq_context = attr->srq_context;
	srq->ibv.pd = pd;
	srq->max_sge = cap->max_sge;
	pthread_mutex_init(&srq->lock, NULL);
	pthread_mutex_init(&srq->wake_lock, NULL);
	list_init(&srq->starved);
	*native = &srq->ibv;
	return 0;
}

/* As on an adapter, the limit is looked at when a buffer is taken, and not here. */
int ibal__soft_arm_srq(struct ibv_srq *native, uint32_t limit)
{
	struct soft_srq *srq = soft_srq_of(native);

	if (limit > srq->ring.depth)
		return -EINVAL;
	pthread_mutex_lock(&srq->lock);
	srq->limit = limit;
	pthread_mutex_unlock(&srq->lock);
	return 0;
}

int ibal__soft_destroy_srq(struct ibv_srq *native)
{
	struct soft_srq *srq = soft_srq_of(native);
	struct soft_dev *dev = soft_dev_of(native->context);
	int err = soft_begin_destroy(dev);

	if (err)
		return err;
	pthread_mutex_destroy(&srq->lock);
	pthread_mutex_destroy(&srq->wake_lock);
	free(srq->ring.entries);
	free(srq);
	return soft_destroyed(dev);
}
