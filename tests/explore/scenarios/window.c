/* A bind against the destroy of its window, of the window's MR or of its QP. */
#include "tests/explore/scenarios/fabric.h"

static struct actor memory, window, owner;
static struct actor *victim;
static struct ibv_send_wr bind_wr;
static unsigned accepted, returned;

static void on_reclaim(const struct ibv_wc *wc, int count, void *context)
{
	actor_use(context);
	require_eq(count, 1);
	require_msg(wc->status == IBV_WC_SUCCESS, "the bind met a window or an MR that had gone");
	returned++;
}

static void on_completion(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context)
{
	(void)qp;
	require_msg(!window.destroyed || owner.asked, "the window goes before its bind is back");
	on_reclaim(wc, count, context);
}

static void set_up(void)
{
	struct ibal_mr_attr mr_attr = { .obj = actor_attr(&memory, NULL),
					.addr = calloc(1, MESSAGE_SIZE),
					.length = MESSAGE_SIZE,
					.access = IBV_ACCESS_MW_BIND };
	const struct ibal_qp_attr qp_attr = { .obj = actor_attr(&owner, NULL),
					      .send_cq = fabric.queue.cq,
					      .cap = { 1, 1, 1, 1, 0 },
					      .on_completion = on_completion,
					      .on_reclaim = on_reclaim };
	const struct ibal_obj_attr attr = actor_attr(&window, NULL);
	struct ibal_qp_addr addr;
	ibal_qp_t qp;
	ibal_mr_t mr;
	ibal_mw_t mw;

	memory.memory = mr_attr.addr;
	require_ok(ibal_mr_create(fabric.pd, &mr_attr, &mr));
	require_ok(ibal_qp_create(fabric.pd, &qp_attr, &qp));
	require_ok(ibal_qp_get_addr(qp, &addr));
	require_ok(ibal_qp_link(qp, &addr));
	require_ok(ibal_mw_create(qp, mr, &attr, &mw));
	memory.obj = mr.obj;
	owner.obj = qp.obj;
	window.obj = mw.obj;
	window.parents[0] = &memory;
	window.parents[1] = &owner;
	bind_wr.opcode = IBV_WR_BIND_MW;
	bind_wr.bind_mw.mw = ibal_mw_native(mw);
	bind_wr.bind_mw.rkey = ibv_inc_rkey(bind_wr.bind_mw.mw->rkey);
	bind_wr.bind_mw.bind_info =
		(struct ibv_mw_bind_info){ ibal_mr_native(mr), (uintptr_t)mr_attr.addr,
					   MESSAGE_SIZE, IBV_ACCESS_REMOTE_READ };
}

/* It holds no reference, so its pointers may be dangling. */
static void post_bind(void)
{
	const int err = ibal_qp_post_send((ibal_qp_t){ owner.obj }, &bind_wr);

	require(!err || err == -ESTALE || err == -EINVAL);
	accepted = !err;
}

static void destroy_and_dispatch(void)
{
	require(actor_destroy(victim));
	while (ibal_progress(stage.al, 0) > 0)
		continue;
}

SCENARIO(a_bind_is_refused_or_keeps_its_window_whatever_is_destroyed, .preemptions = 1)
{
	struct actor *const victims[] = { &window, &memory, &owner };

	fabric_open(0, "soft", IBAL_CQ_DISPATCH);
	set_up();
	victim = victims[explore_choose(ARRAY_SIZE(victims))];
	explore_race(post_bind, destroy_and_dispatch);
	explore_calm();
	stage_await(&victim->destroyed, 1);
	require_eq(returned, accepted);
	fabric_close();
}
