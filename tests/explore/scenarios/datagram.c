/* A post to a UD QP against the destroy of its AH, its group, or the failure of an earlier send. */
#include "tests/explore/scenarios/fabric.h"

#define QKEY 7

static struct actor route, member;
static struct ibv_send_wr wr = { .opcode = IBV_WR_SEND };
static ibal_qp_t qp;
static unsigned accepted, returned, failed;

static void note(const struct ibv_wc *wc, int count, void *context)
{
	(void)context;
	require_msg(!route.destroyed, "the AH goes before a send that names it");
	for (int i = 0; i < count; i++) {
		failed += wc[i].status != IBV_WC_SUCCESS;
		explore_post(&returned);
	}
}

static void on_completion(ibal_qp_t handle, const struct ibv_wc *wc, int count, void *context)
{
	(void)handle;
	note(wc, count, context);
}

/* The QP is a member of the group that it sends to. */
static void set_up(enum ibal_cq_mode mode)
{
	struct ibal_qp_attr attr = { .cap = { 2, 2, 1, 1, 0 },
				     .on_completion = on_completion,
				     .on_reclaim = note,
				     .type = IBV_QPT_UD,
				     .qkey = QKEY };
	const struct ibal_mcast_attr group = { .obj = actor_attr(&member, NULL),
					       .gid.raw = { 0xff } };
	const struct ibal_obj_attr of_route = actor_attr(&route, NULL);
	struct ibal_qp_addr addr;
	ibal_mcast_t mcast;
	ibal_ah_t ah;

	fabric_open(0, "soft", mode);
	attr.send_cq = fabric.queue.cq;
	require_ok(ibal_qp_create(fabric.pd, &attr, &qp));
	require_ok(ibal_mcast_join(qp, &group, &mcast));
	require_ok(ibal_mcast_get_addr(mcast, &addr));
	require_ok(ibal_ah_create_from_addr(qp, &addr, &of_route, &ah));
	member.obj = mcast.obj;
	route.obj = ah.obj;
	wr.wr.ud.ah = ibal_ah_native(ah);
	wr.wr.ud.remote_qpn = 0xffffff;
	wr.wr.ud.remote_qkey = QKEY;
}

static void post(void)
{
	accepted += unless_stale(ibal_qp_post_send(qp, &wr));
}

static void dispatch(void)
{
	while (ibal_progress(stage.al, 0) > 0)
		continue;
}

static void destroy_route_and_member(void)
{
	require(actor_destroy(&route));
	require(actor_destroy(&member));
	dispatch();
}

SCENARIO(a_post_is_refused_or_else_holds_its_closing_ah, .preemptions = 1)
{
	set_up(IBAL_CQ_DISPATCH);
	explore_race(post, destroy_route_and_member);
	explore_calm();
	stage_await(&route.destroyed, 1);
	require_eq(returned, accepted);
	require_eq(failed, 0);
	fabric_close();
}

static void see_the_failure_and_post(void)
{
	require_eq(ibal_cq_process(fabric.queue.cq, 1), 1);
	post();
}

SCENARIO(a_send_that_follows_a_failed_one_finds_the_qp_recovered, .preemptions = 1)
{
	set_up(IBAL_CQ_MANUAL);
	require_ok(ibal_soft_fail_send(qp, 1, IBV_WC_LOC_PROT_ERR));
	post();
	explore_race(see_the_failure_and_post, dispatch);
	explore_calm();
	require_eq(ibal_cq_process(fabric.queue.cq, 1), 1);
	require_eq(failed, 1);
	fabric_close();
}
