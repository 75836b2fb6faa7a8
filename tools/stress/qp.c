/* Queue pairs, and the checks that each of their callbacks makes. */
#include <stdlib.h>
#include <string.h>

#include "tools/stress/fabric.h"

#define QP_BYTES (2 * QUEUE_BYTES + WINDOW_BYTES)

static void finish(struct node *node)
{
	struct qp *qp = (struct qp *)node;

	queue_finish(&qp->sends);
	queue_finish(&qp->receives);
	if (qp->recv_cq && node->handle.obj) {
		cq_leave(qp->send_cq, node->handle.obj);
		cq_leave(qp->recv_cq, node->handle.obj);
	}
	if (qp->plan.role->on_finish)
		qp->plan.role->on_finish(qp);
	free(qp->memory);
}

/* The limit keeps the registered memory under the usual 8 MiB. */
struct kind qps = {
	.name = "qp",
	.size = sizeof(struct qp),
	.table_size = 12,
	.limit = 32,
	.finish = finish,
};

void qp_require(const struct qp *qp, bool holds, const char *otherwise)
{
	if (!holds)
		fail("qp %#llx: %s", (unsigned long long)qp->node.handle.obj, otherwise);
}

static void on_completion(ibal_qp_t handle, const struct ibv_wc *wc, int count, void *context)
{
	struct qp *qp = callback_enter(context, handle.obj);
	unsigned messages = 0;
	struct cq *cq;

	qp_require(qp, count > 0, "on_completion came with no entries");
	qp_require(qp, !qp->ended, "a completion came after IBAL_EVENT_DISCONNECTED");
	cq = wc->opcode & IBV_WC_RECV ? qp->recv_cq : qp->send_cq;
	cq_handler_enter(cq);
	for (int i = 0; i < count; i++) {
		qp_require(qp, wc[i].status != IBV_WC_SUCCESS || !qp->by_address || qp->connected,
			   "a request succeeded before IBAL_EVENT_CONNECTED");
		messages += complete(qp, request_find(&wc[i]), &wc[i]);
	}
	if (qp->plan.role->on_batch)
		qp->plan.role->on_batch(qp, messages);
	cq_handler_leave(cq);
	callback_leave(&qp->node);
}

static void on_reclaim(const struct ibv_wc *wc, int count, void *context)
{
	struct qp *qp = teardown_enter(context);

	for (int i = 0; i < count; i++) {
		struct request *request = request_find(&wc[i]);

		qp_require(qp, request->lane->queue->owner == &qp->node,
			   "its on_reclaim got another queue's request");
		complete(qp, request, &wc[i]);
	}
	tally(TALLY_RECLAIMED, (uint64_t)count);
	inject_action();
	teardown_leave(&qp->node);
}

static void check_connected(struct qp *qp, const struct ibal_event *event)
{
	struct greeting greeting;

	qp_require(qp, qp->by_address, "IBAL_EVENT_CONNECTED came with no connect or accept");
	qp_require(qp, !qp->ended, "IBAL_EVENT_CONNECTED came after IBAL_EVENT_DISCONNECTED");
	qp_require(qp, !atomic_exchange(&qp->connected, true), "IBAL_EVENT_CONNECTED came twice");
	if (!qp->knows_peer) {
		qp_require(qp,
			   greeting_read(&greeting, event->private_data, event->private_data_len),
			   "the accept's private data did not arrive intact");
		qp_meet(qp, &greeting.card);
	}
	node_drop_kept(&qp->node);
	tally(TALLY_CONNECTIONS, 1);
}

static void check_ended(struct qp *qp, const struct ibal_event *event)
{
	static const int causes[] = { 0,	  ECONNREFUSED, ETIMEDOUT, EHOSTUNREACH,
				      ECONNRESET, ENODEV,	EIO };
	size_t i = 0;

	while (i < COUNT_OF(causes) && causes[i] != -event->status)
		i++;
	if (i == COUNT_OF(causes))
		fail("a QP ended with \"%s\", which is no known cause", strerror(-event->status));
	qp_require(qp, !atomic_exchange(&qp->ended, true), "IBAL_EVENT_DISCONNECTED came twice");
	node_drop_kept(&qp->node);
}

static void on_event(ibal_obj_t obj, const struct ibal_event *event, void *context)
{
	struct qp *qp = callback_enter(context, obj);
	bool as_handler = qp->recv_cq->mode != IBAL_CQ_POLL;

	if (as_handler)
		cq_handler_enter(qp->recv_cq);
	if (event->type == IBAL_EVENT_CONNECTED)
		check_connected(qp, event);
	else if (event->type == IBAL_EVENT_DISCONNECTED)
		check_ended(qp, event);
	if (qp->plan.role->on_event)
		qp->plan.role->on_event(qp, event);
	if (as_handler)
		cq_handler_leave(qp->recv_cq);
	callback_leave(&qp->node);
}

uint32_t random_signal_interval(void)
{
	static const uint32_t intervals[] = { 1, 2, 3, 7, 16, 1000, UINT32_MAX };

	return intervals[random_below(COUNT_OF(intervals))];
}

/* A poster must own both of a QP's CQs. */
static bool can_have_one_owner(ibal_obj_t send_cq, ibal_obj_t recv_cq)
{
	struct cq *first = node_get(send_cq), *second = node_get(recv_cq);
	const bool can = first && second &&
			 (first->group == second->group || !first->group || !second->group);

	if (first)
		node_put(&first->node);
	if (second)
		node_put(&second->node);
	return can;
}

struct qp_plan qp_plan_at_random(const struct role *role)
{
	struct qp_plan plan = { .role = role };
	struct srq *srq = mix.shared && one_in(mix.shared) ? node_get(srq_pick()) : NULL;

	plan.send_depth = MAX_CHAIN + random_below(14);
	plan.recv_depth = 8 + random_below(12);
	plan.selective = mix.selective && one_in(mix.selective);
	/* Without selective signaling the library must ignore it. */
	plan.signal_every = one_in(mix.lazy) ? random_signal_interval() : 0;
	plan.send_cq = cq_pick();
	plan.recv_cq = one_in(2) ? cq_pick() : plan.send_cq;
	if (mix.single_threaded && !can_have_one_owner(plan.send_cq, plan.recv_cq))
		plan.recv_cq = plan.send_cq;
	plan.pd = srq ? srq->pd.obj : pd_pick();
	if (srq) {
		plan.srq = srq->node.handle.obj;
		node_put(&srq->node);
	}
	return plan;
}

static bool gather_parents(struct qp *qp)
{
	const struct qp_plan *plan = &qp->plan;

	if (!node_needs(&qp->node, plan->pd))
		return false;
	qp->srq = node_needs(&qp->node, plan->srq);
	qp->send_cq = node_needs(&qp->node, plan->send_cq);
	qp->recv_cq = qp->send_cq ? node_needs(&qp->node, plan->recv_cq) : NULL;
	return qp->recv_cq && (qp->srq || !plan->srq);
}

static bool finish_setup(struct qp *qp)
{
	struct ibal_qp_info info;

	if (!succeeded(ibal_qp_get_info(qp->node.handle.qp, &info), "ibal_qp_get_info") ||
	    !memory_register(&qp->node, info.pd, qp->memory, QP_BYTES, &qp->lkey, &qp->own.rkey))
		return false;
	qp_require(qp, info.cap.max_send_wr == qp->plan.send_depth,
		   "the depth enforced is not the depth asked for");
	qp->qp_num = info.qp_num;
	qp->max_inline = info.cap.max_inline_data;
	return cq_join(qp->send_cq, qp->node.handle.obj) &&
	       cq_join(qp->recv_cq, qp->node.handle.obj);
}

struct qp *qp_create(const struct qp_plan *plan)
{
	struct ibal_qp_attr attr = {
		.send_cq.obj = plan->send_cq,
		.recv_cq.obj = plan->recv_cq,
		.srq.obj = plan->srq,
		.cap.max_send_wr = plan->send_depth,
		.cap.max_recv_wr = plan->srq ? 0 : plan->recv_depth,
		.port = plan->port ? plan->port : (uint8_t)options.port,
		.path = chosen_path(),
		.selective_signaling = plan->selective,
		.on_completion = on_completion,
		.on_reclaim = on_reclaim,
		.on_event = on_event,
		.signal_every = plan->signal_every,
	};
	struct qp *qp = node_new(&qps, &attr.obj);
	int err = -ESTALE;

	qp->plan = *plan;
	qp->memory = allocate(QP_BYTES);
	qp->lifespan = one_in(4) ? 0 : random_below(mix.lifespan);
	qp->own.window = (uintptr_t)(qp->memory + 2 * QUEUE_BYTES);
	qp->own.id = (uint32_t)random_next();
	qp->own.features = world.info.features;
	queue_init(&qp->sends, &qp->node, qp->memory, true);
	queue_init(&qp->receives, &qp->node, qp->memory + QUEUE_BYTES, true);
	if (gather_parents(qp))
		err = ibal_qp_create((ibal_pd_t){ plan->pd }, &attr, &qp->node.handle.qp);
	/* A full CQ that the device cannot grow is a legal refusal. */
	if (err == -ESTALE || err == -ENOSPC) {
		node_abandon(&qp->node);
		return NULL;
	}
	if (!node_born(&qp->node, err, "ibal_qp_create"))
		return NULL;
	if (!finish_setup(qp)) {
		node_destroy(&qp->node);
		node_put(&qp->node);
		return NULL;
	}
	qp->ready = true;
	refill(qp);
	return qp;
}

void qp_meet(struct qp *qp, const struct card *peer)
{
	qp->peer = *peer;
	qp->knows_peer = true;
}
