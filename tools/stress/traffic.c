/*
 * Traffic among the QPs in the table. A QP is destroyed after a number of requests, not after some
 * time, so the same actions suit a fast device and a slow one.
 */
#include "tools/stress/fabric.h"

static void send_on(struct node *node)
{
	post_send((struct qp *)node, random_below(OP_ADD + 1));
}

static bool is_due_to_end(const struct qp *qp)
{
	struct ibal_qp_counters counters;
	ibal_qp_t partner = { qp->partner };

	if (qp->ended || atomic_load_explicit(&qp->returned, memory_order_relaxed) >= qp->lifespan)
		return true;
	return partner.obj && one_in(8) && ibal_qp_get_counters(partner, &counters) == -ESTALE;
}

static void end(struct qp *qp)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_ERR };

	if (qp->by_address && one_in(2))
		succeeded(ibal_qp_disconnect(qp->node.handle.qp), "ibal_qp_disconnect");
	else
		succeeded(ibal_qp_modify(qp->node.handle.qp, &attr, IBV_QP_STATE),
			  "ibal_qp_modify");
}

static void retire(struct node *node)
{
	struct qp *qp = (struct qp *)node;

	if (!qp->ready || !is_due_to_end(qp))
		return;
	if (one_in(4))
		end(qp);
	else if (one_in(mix.cascade))
		node_destroy_ancestor(node);
	else if (one_in(2))
		node_destroy(node);
	else
		destroy_handle(node->handle.obj);
	/* It may be accepted or refused, but the ledger must balance either way. */
	send_on(node);
}

void busy_on_batch(struct qp *qp, unsigned messages)
{
	if (world.over)
		return;
	refill(qp);
	if (messages && one_in(2))
		post_send(qp, OP_SEND);
	if (one_in(8))
		retire(&qp->node);
	inject_action();
}

void busy_on_event(struct qp *qp, const struct ibal_event *event)
{
	if (world.over)
		return;
	if (event->type == IBAL_EVENT_DISCONNECTED && one_in(2))
		node_destroy(&qp->node);
	send_on(&qp->node);
	inject_action();
}

const struct role busy_role = { .on_batch = busy_on_batch, .on_event = busy_on_event };

static struct qp *create_busy_qp(void)
{
	struct qp_plan plan = qp_plan_at_random(&busy_role);

	return qp_create(&plan);
}

void qp_let_go(struct qp *qp, bool to_the_table)
{
	if (!qp)
		return;
	if (to_the_table)
		table_add(&qp->node);
	else
		node_destroy(&qp->node);
	node_put(&qp->node);
}

void create_a_pair(void)
{
	struct qp *active, *passive;
	bool joined;

	if (!table_reserve(&qps))
		return;
	active = create_busy_qp();
	passive = active ? create_busy_qp() : NULL;
	joined = passive && pair_join(active, passive);
	qp_let_go(active, joined);
	qp_let_go(passive, joined);
	table_unreserve(&qps);
}

void send_something(void)
{
	table_with(&qps, send_on);
}

static void receive_on(struct node *node)
{
	post_receives((struct qp *)node);
}

void post_a_receive(void)
{
	table_with(&qps, receive_on);
}

void retire_a_qp(void)
{
	table_with(&qps, retire);
}

void ask_questions(void)
{
	ibal_qp_t qp = { table_pick(&qps) };
	struct ibal_qp_info info;
	struct ibal_cq_info cq;
	struct ibv_qp_attr attr;

	if (one_in(64))
		dump_the_tree();
	if (!qp.obj || !succeeded(ibal_qp_get_info(qp, &info), "ibal_qp_get_info"))
		return;
	succeeded(ibal_qp_query(qp, &attr), "ibal_qp_query");
	if (succeeded(ibal_cq_get_info(info.recv_cq, &cq), "ibal_cq_get_info") &&
	    cq.reserved > cq.size)
		fail("a CQ of %u entries has promised %u", cq.size, cq.reserved);
}

const struct action traffic_actions[] = {
	{ 8, create_a_pair }, { 40, send_something }, { 8, post_a_receive },
	{ 24, work_a_cq },    { 4, work_an_srq },     { 4, destroy_an_mr },
	{ 4, retire_a_qp },   { 1, ask_questions },   { 1, try_a_dead_handle },
	{ 0, NULL },
};
