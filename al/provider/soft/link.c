/*
 * The transport that joins two QPs of one process: finding the peer, and waiting for it. The
 * transport in remote/ uses the same waits, and ends a QP in the same ways.
 *
 * A send runs to its end inside the post, or inside the peer's call that lets it proceed. No send
 * is ever in progress when the next one starts, which satisfies every fence.
 */
#include <limits.h>
#include <string.h>

#include "al/provider/soft/parts.h"
#include "al/provider/soft/request.h"

#define RNR_RETRY_FOREVER 7
#define ACK_TIMEOUT_UNIT_NS UINT64_C(4096)
#define RNR_TIMER_UNIT_NS UINT64_C(10000)

/* InfiniBand's code for this timer: 1, 2, 3, 4, 6, 8, 12, 16 units and so on, with 0 the last. */
static uint64_t rnr_delay_ns(uint8_t code)
{
	unsigned step = code ? code : 32;

	if (step == 1)
		return RNR_TIMER_UNIT_NS;
	return (RNR_TIMER_UNIT_NS * (2 + step % 2)) << (step / 2 - 1);
}

/* Whether the oldest send may keep waiting. Its time limit starts at the first call. */
static bool may_wait(struct soft_qp *qp, uint64_t limit_ns)
{
	uint64_t now = ibal_now();
	uint64_t left_ms;

	if (!qp->link.deadline)
		qp->link.deadline = now + limit_ns;
	if (now >= qp->link.deadline)
		return false;
	left_ms = (qp->link.deadline - now + NS_PER_MS - 1) / NS_PER_MS;
	ibal_task_set_timer(&qp->link.task, left_ms < INT_MAX ? (int)left_ms : INT_MAX);
	return true;
}

bool ibal__soft_link_may_retry(struct soft_qp *qp, enum ibv_wc_status status, uint8_t rnr_timer)
{
	const struct ibv_qp_attr *attr = &qp->attr;

	if (status == IBV_WC_RNR_RETRY_EXC_ERR)
		return !soft_has(qp->dev, IBAL_SOFT_NO_RNR) &&
		       (attr->rnr_retry == RNR_RETRY_FOREVER ||
			may_wait(qp, attr->rnr_retry * rnr_delay_ns(rnr_timer)));
	if (status != IBV_WC_RETRY_EXC_ERR || qp->link.peer || qp->link.unreachable)
		return false;
	return !attr->timeout ||
	       may_wait(qp, (attr->retry_cnt + 1u) * (ACK_TIMEOUT_UNIT_NS << attr->timeout));
}

static void unlink_qp(struct soft_qp *qp)
{
	qp->link.peer = NULL;
	qp->link.unreachable = true;
	soft_stop_waiting(qp);
}

/* Unlink them first, so that what each has queued is flushed, and not tried on the other. */
static void fail_both(struct soft_qp *qp, struct soft_qp *peer)
{
	unlink_qp(qp);
	unlink_qp(peer);
	ibal__soft_qp_fail(peer);
	ibal__soft_qp_fail(qp);
}

void ibal__soft_link_cut(struct soft_qp *qp)
{
	struct soft_qp *peer = qp->link.peer;

	if (qp->state == IBV_QPS_ERR)
		return;
	ibal__soft_qp_raise(qp, IBV_EVENT_QP_FATAL);
	if (!peer) {
		qp->link.cut = true;
		ibal__soft_qp_fail(qp);
		return;
	}
	if (peer != qp)
		ibal__soft_qp_raise(peer, IBV_EVENT_QP_FATAL);
	fail_both(qp, peer);
}

/* Over TCP a send or a write is complete before the peer has seen it. */
static bool succeeds_blindly(const struct soft_qp *qp, enum ibv_wc_status status)
{
	if (status == IBV_WC_RNR_RETRY_EXC_ERR)
		return soft_has(qp->dev, IBAL_SOFT_NO_RNR);
	return soft_has(qp->dev, IBAL_SOFT_EARLY_SUCCESS) && soft_is_refusal(status) &&
	       !soft_fetches(soft_send_at(qp, qp->sq.head)->opcode);
}

void ibal__soft_link_give_up(struct soft_qp *qp, enum ibv_wc_status status)
{
	struct soft_qp *peer = qp->link.peer;

	if (succeeds_blindly(qp, status)) {
		ibal__soft_send_complete(qp, IBV_WC_SUCCESS);
		ibal__soft_link_cut(qp);
		return;
	}
	ibal__soft_send_complete(qp, status);
	if (peer && soft_is_refusal(status))
		fail_both(qp, peer);
	else
		ibal__soft_qp_fail(qp);
}

/* Returns false if the oldest send is to wait. */
static COLD bool handle_failure(struct soft_qp *qp, enum ibv_wc_status status)
{
	const struct soft_qp *peer = qp->link.peer;

	if (ibal__soft_link_may_retry(qp, status, peer ? peer->attr.min_rnr_timer : 0))
		return false;
	ibal__soft_link_give_up(qp, status);
	return true;
}

/* A send that is to get a chosen status is not carried out, and a QP that must fail does so at
 * once. */
static COLD void inject_faults(struct soft_qp *qp)
{
	struct soft_qp *peer = qp->link.peer;

	if (qp->state == IBV_QPS_RTS && soft_ring_count(&qp->sq) &&
	    qp->planned_errors[SOFT_SENDS].nth == 1)
		ibal__soft_send_complete(qp, IBV_WC_SUCCESS);
	if (qp->must_fail)
		ibal__soft_qp_fail(qp);
	if (peer && peer->must_fail)
		ibal__soft_qp_fail(peer);
}

static bool has_work(struct soft_qp *qp)
{
	struct soft_qp *peer = qp->link.peer;

	if (soft_is_injecting(qp->dev) || (peer && unlikely(peer->must_fail)))
		inject_faults(qp);
	return qp->state == IBV_QPS_RTS && soft_ring_count(&qp->sq);
}

static void kick(struct soft_qp *qp)
{
	while (has_work(qp)) {
		enum ibv_wc_status status;

		status = ibal__soft_link_execute(qp, soft_send_at(qp, qp->sq.head));
		if (likely(status == IBV_WC_SUCCESS)) {
			soft_stop_waiting(qp);
			ibal__soft_send_complete(qp, status);
		} else if (!handle_failure(qp, status)) {
			return;
		}
	}
}

static void refilled(struct soft_qp *qp)
{
	if (qp->link.peer)
		kick(qp->link.peer);
}

/* As on a real fabric, the peer finds out only when it has something to send. */
static void shutdown_link(struct soft_qp *qp)
{
	struct soft_qp *peer = qp->link.peer;

	unlink_qp(qp);
	if (peer) {
		peer->link.spent = qp->sq.head || peer->sq.head;
		unlink_qp(peer);
		kick(peer);
	}
}

const struct soft_transport ibal__soft_link_transport = {
	.kick = kick,
	.refilled = refilled,
	.shutdown = shutdown_link,
};

static void run(void *arg, unsigned reasons)
{
	struct soft_qp *qp = arg;

	(void)reasons;
	soft_qp_lock(qp);
	if (qp->link.remote)
		qp->transport->progress(qp);
	else
		kick(qp);
	soft_qp_unlock(qp);
}

void ibal__soft_link_init(struct soft_qp *qp)
{
	qp->transport = &ibal__soft_link_transport;
	ibal_task_init(&qp->link.task, qp->ibv.qp_context, IBAL_TASK_WHILE_CLOSING, run, qp);
}

static bool is_addressed_to(const struct soft_qp *qp, const struct soft_qp *other)
{
	return (qp->state == IBV_QPS_RTR || qp->state == IBV_QPS_RTS) && !qp->link.spent &&
	       !soft_is_unreliable(qp) && soft_names_as_peer(qp, other);
}

/* Both are locked. */
static void pair(struct soft_qp *qp, struct soft_qp *peer)
{
	struct soft_lock *shared = peer->lock;

	if (qp->link.peer || peer->state < IBV_QPS_RTR)
		return;
	if (!is_addressed_to(qp, peer) || !is_addressed_to(peer, qp)) {
		unlink_qp(qp);
		kick(qp);
		return;
	}
	if (qp->lock != shared) {
		shared->users++;
		qp->lock = shared;
	}
	qp->link.peer = peer;
	peer->link.peer = qp;
	soft_stop_waiting(qp);
	soft_stop_waiting(peer);
	kick(peer);
	kick(qp);
}

/* The registry's lock keeps either QP's lock from being replaced meanwhile. */
static void lock_and_pair(struct soft_qp *qp, struct soft_qp *peer)
{
	struct soft_lock *own = qp->lock, *other = peer->lock;
	struct soft_lock *first = (uintptr_t)own < (uintptr_t)other ? own : other;
	struct soft_lock *second = first == own ? other : own;

	pthread_mutex_lock(&first->mutex);
	if (second != first)
		pthread_mutex_lock(&second->mutex);
	pair(qp, peer);
	if (second != first)
		pthread_mutex_unlock(&second->mutex);
	pthread_mutex_unlock(&first->mutex);
}

/* Whichever of the two reaches RTR second makes the pair. */
void ibal__soft_link_join(struct soft_qp *qp, const union ibv_gid *gid, uint32_t qp_num)
{
	const uint32_t *found = NULL;
	struct soft_dev *dev;

	ibal__soft_registry_lock();
	dev = ibal__soft_registry_find(gid);
	if (dev) {
		pthread_mutex_lock(&dev->lock);
		found = soft_table_find(&dev->numbers, qp_num);
		if (found)
			lock_and_pair(qp, container_of(found, struct soft_qp, ibv.qp_num));
		pthread_mutex_unlock(&dev->lock);
	}
	ibal__soft_registry_unlock();
	if (found)
		return;
	soft_qp_lock(qp);
	unlink_qp(qp);
	kick(qp);
	soft_qp_unlock(qp);
}
