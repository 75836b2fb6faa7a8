/*
 * Only its owner processes a single_threaded CQ and posts to its QPs. Every thread goes on
 * creating, ending and destroying QPs, MRs and CQs, whoever owns them.
 */
#include "tools/stress/fabric.h"

#define STEPS_PER_OWNER 256

static void begin(void)
{
	groups_reset();
	mix.single_threaded = true;
	mix.modes = 1U << IBAL_CQ_MANUAL | 1U << IBAL_CQ_POLL;
	mix.shared = world.limits.max_srq && one_in(2) ? 2 : 0;
	mix.regions = one_in(2) ? 8 : 0;
}

/* The owner polls nothing while it waits, so a teardown that needs its polls is a hang. */
static void wait_for_a_teardown(unsigned group)
{
	struct qp *qp = node_get(table_pick(&qps));
	ibal_obj_t victim = 0;

	if (!qp)
		return;
	if (qp->send_cq->group == group) {
		post_send(qp, OP_SEND);
		victim = one_in(4) ? qp->plan.send_cq : qp->node.handle.obj;
	}
	node_put(&qp->node);
	if (victim)
		expect(ibal_destroy_wait(victim, -1), 0, "ibal_destroy_wait");
}

static void change_owners(void)
{
	const unsigned group = group_pick();

	if (!group_is_mine(group)) {
		group_claim(group);
		return;
	}
	if (!one_in(STEPS_PER_OWNER))
		return;
	if (one_in(4))
		wait_for_a_teardown(group);
	else if (one_in(4))
		idle();
	else
		group_release(group);
}

SCENARIO(.name = "single-threaded",
	 .summary = "CQs with one owner at a time, while any thread creates and destroys",
	 .flags = NEEDS_PAIRS, .actions = traffic_actions, .begin = begin,
	 .between_actions = change_owners);
