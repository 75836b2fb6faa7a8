/* A closing MR reads a queue's use of its key without the post lock, against all that changes it.
 */
#include "tests/explore/scenarios/fabric.h"

/* As in al/verbs/keys.c. */
#define KEPT_USES 64
#define UNISSUED_KEY 0x7fff0000
#define DEPTH 4

static struct end *const near = &fabric.near, *const far = &fabric.far;
static struct region spare;
/* Accepted requests that name it. */
static unsigned naming;

static void require_all_back(void)
{
	require_msg(near->returned >= naming, "the MR goes before a request that names it");
}

static void set_up(bool shared, uint32_t depth)
{
	fabric_open(0, "soft", IBAL_CQ_DISPATCH);
	if (shared)
		shared_create(depth);
	fabric_link(depth);
	region_create(&spare);
	spare.actor.when_destroyed = require_all_back;
}

static struct end *receiver(void)
{
	return fabric.srq.obj ? NULL : near;
}

static void receive_into_spare(void)
{
	require_ok(end_recv_chain(receiver(), CHAIN({ .region = &spare })));
	naming++;
}

static void destroy_and_dispatch(struct actor *actor)
{
	require(actor_destroy(actor));
	while (ibal_progress(stage.al, 0) > 0)
		continue;
}

static void close_spare(void)
{
	destroy_and_dispatch(&spare.actor);
}

/* The MR must go once its own requests are back, although others are still posted. */
static void finish(void)
{
	explore_calm();
	if (near->returned < naming)
		require_ok(end_send(far));
	stage_await(&spare.actor.destroyed, 1);
	fabric_close();
}

/* In each of these, the receive that follows gets the number that the refused one had. */

static void post_malformed(void)
{
	require_eq(end_recv_chain(receiver(), CHAIN({ .region = &spare }, { .malformed = true })),
		   -EINVAL);
	require_ok(end_recv(receiver()));
}

static void post_too_many(void)
{
	const struct wish wish = { .region = &spare };

	require_eq(end_recv_chain(receiver(), CHAIN(wish, wish, wish, wish, wish)), -EMSGSIZE);
	require_ok(end_recv(receiver()));
}

static void post_what_the_device_refuses(void)
{
	require_ok(ibal_soft_fail(fabric.dev, IBAL_SOFT_POST_RECV, 1, 1, -EIO));
	require_eq(end_recv_chain(receiver(), CHAIN({ .region = &spare })), -EIO);
	require_ok(end_recv(receiver()));
}

SCENARIO(a_refused_chain_neither_holds_a_closing_mr_nor_lets_it_go, .preemptions = 1)
{
	static void (*const posts[])(void) = { post_malformed, post_too_many,
					       post_what_the_device_refuses };

	set_up(explore_choose(2), DEPTH);
	if (explore_choose(2))
		receive_into_spare();
	explore_race(posts[explore_choose(ARRAY_SIZE(posts))], close_spare);
	finish();
}

/* A refused chain leaves an idle use for each key that it has named. */
static void name_other_keys(uint32_t first, uint32_t count)
{
	struct ibv_recv_wr wrs[KEPT_USES / 4 + 1];
	struct ibv_sge sges[KEPT_USES / 4];

	for (uint32_t i = 0; i < count; i++) {
		sges[i] = (struct ibv_sge){ .length = 1, .lkey = first + i };
		wrs[i] = (struct ibv_recv_wr){ .next = &wrs[i + 1],
					       .sg_list = &sges[i],
					       .num_sge = 1 };
	}
	wrs[count] = (struct ibv_recv_wr){ .num_sge = -1 };
	require_eq(receiver() ? ibal_qp_post_recv(near->qp, wrs)
			      : ibal_srq_post_recv(fabric.srq, wrs),
		   -EINVAL);
}

static void name_a_new_key(void)
{
	require_ok(end_recv(receiver()));
}

/* The spare MR's use is the oldest, so it is the first that a new key looks at. */
SCENARIO(a_keys_use_is_recycled_only_when_no_closing_mr_needs_it, .preemptions = 1)
{
	set_up(explore_choose(2), KEPT_USES / 4 + 2);
	receive_into_spare();
	for (uint32_t uses = 1; uses < KEPT_USES; uses += KEPT_USES / 4)
		name_other_keys(UNISSUED_KEY + uses, min_u32(KEPT_USES / 4, KEPT_USES - uses));
	if (explore_choose(2)) {
		require_ok(end_send(far));
		stage_await(&near->returned, 1);
	}
	explore_race(name_a_new_key, close_spare);
	finish();
}

static void require_spare_whole(void)
{
	actor_use(&spare.actor);
}

static void fill_and_process(void)
{
	require_ok(end_send(far));
	require_ge(ibal_cq_process(fabric.queue.cq, 1), 0);
}

static void destroy_srq(void)
{
	destroy_and_dispatch(&fabric.shared);
}

static void close_spare_and_wait(void)
{
	require(actor_destroy(&spare.actor));
	stage_await(&spare.actor.destroyed, 1);
}

SCENARIO(a_closing_mr_waits_for_the_handler_of_its_srq_buffer, .preemptions = 1)
{
	set_up(true, DEPTH);
	receive_into_spare();
	near->when_completed = require_spare_whole;
	explore_race(fill_and_process, close_spare_and_wait);
	fabric_close();
}

/* on_reclaim writes to the buffer, and the MR's on_destroyed frees it. */
SCENARIO(a_closing_mr_waits_for_an_srq_to_hand_its_buffer_back, .preemptions = 1)
{
	fabric_open(0, "soft", IBAL_CQ_DISPATCH);
	shared_create(DEPTH);
	region_create(&spare);
	receive_into_spare();
	explore_race(destroy_srq, close_spare);
	stage_await(&spare.actor.destroyed, 1);
	fabric_close();
}
