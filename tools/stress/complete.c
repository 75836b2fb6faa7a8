/*
 * Checks the data of requests that have succeeded, signaled or not. A failed request is not
 * checked: the device may have executed it anyway, or half filled its buffer.
 */
#include <endian.h>
#include <string.h>

#include "tools/stress/fabric.h"

static void check_message(struct qp *qp, const struct request *request, const struct ibv_wc *wc)
{
	struct label label = payload_check(request->buffer, wc->byte_len);

	if ((wc->wc_flags & IBV_WC_WITH_IMM) && be32toh(wc->imm_data) != label.salt)
		fail("a message came with another's immediate data");
	if (!qp)
		return;
	qp_require(qp, !qp->knows_peer || label.sender == qp->peer.id,
		   "a message came from a QP that is not its peer");
	/* A receive that failed may have used up a message. */
	if (qp->receive_failed ? label.number < qp->next_message[label.lane]
			       : label.number != qp->next_message[label.lane])
		fail("qp %#llx: message %u arrived where %u was due",
		     (unsigned long long)qp->node.handle.obj, label.number,
		     qp->next_message[label.lane]);
	qp->next_message[label.lane] = label.number + 1;
}

static void check_result(struct qp *qp, const struct request *request, const struct ibv_wc *wc)
{
	uint64_t old;

	switch (request->opcode) {
	case IBV_WC_RECV:
		check_message(qp, request, wc);
		break;
	case IBV_WC_RDMA_READ:
		qp_require(qp,
			   payload_check(request->buffer, request->length).salt ==
				   request->expected,
			   "a read did not see the write that was posted before it");
		break;
	case IBV_WC_FETCH_ADD:
		memcpy(&old, request->buffer, sizeof(old));
		/* Some adapters give the old value in the wire's byte order. */
		qp_require(qp, old == request->expected || be64toh(old) == request->expected,
			   "an atomic addition was lost or done twice");
		break;
	default:
		break;
	}
}

/* A later request of the lane has completed, so the unsignaled ones before it have succeeded. */
static void check_silent_results(struct qp *qp, const struct request *request,
				 const struct ibv_wc *wc)
{
	const struct lane *lane = request->lane;

	for (uint32_t i = lane->returned;; i++) {
		const struct request *earlier = &lane->requests[i % LANE_DEPTH];

		if (earlier == request || !earlier->id || !earlier->silent)
			return;
		check_result(qp, earlier, wc);
	}
}

bool complete(struct qp *qp, struct request *request, const struct ibv_wc *wc)
{
	const struct node *owner = request->lane->queue->owner;
	bool receive = request->opcode == IBV_WC_RECV, success = wc->status == IBV_WC_SUCCESS;

	if (qp) {
		qp_require(qp, owner == &qp->node || (qp->srq && owner == &qp->srq->node),
			   "it got another queue's request");
		qp_require(qp, wc->qp_num == qp->qp_num, "a completion has another qp_num");
		atomic_fetch_add_explicit(&qp->returned, 1, memory_order_relaxed);
	}
	if (!receive)
		check_silent_results(qp, request, wc);
	request_returned(request, wc);
	if (success)
		check_result(qp, request, wc);
	else if (qp && receive)
		qp->receive_failed = true;
	request_release(request);
	return receive && success;
}

struct qp *complete_polled(const struct ibv_wc *wc, bool *message)
{
	struct request *request = request_find(wc);
	struct node *owner = request->lane->queue->owner;
	struct qp *qp = owner->kind == &qps ? (struct qp *)owner : NULL;

	*message = complete(qp, request, wc);
	return qp;
}
