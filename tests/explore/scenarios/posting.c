/* Posts, against everything that can end a QP or take its memory away. */
#include "tests/explore/scenarios/fabric.h"

/* A drain may wait this long for entries that the device drops. */
#define DRAIN_MS 60000

static struct end *const near = &fabric.near, *const far = &fabric.far;

static void set_up(const char *device)
{
	fabric_open(1, device, IBAL_CQ_DISPATCH);
	fabric_link(2);
	end_stock(far, 2);
}

static void require_ok_or_over(int err)
{
	require_msg(!err || err == -ESTALE || err == -ENOTCONN, "a post gave %d: %s", err,
		    ibal_last_error());
}

static void post_both_kinds(void)
{
	require_ok_or_over(end_recv(near));
	require_ok_or_over(end_send(near));
}

static void destroy_near(void)
{
	actor_destroy(&near->actor);
	stage_await(&near->actor.destroyed, 1);
}

SCENARIO(a_post_against_a_teardown_is_refused_or_comes_back_once, .preemptions = 1)
{
	set_up("soft");
	explore_race(post_both_kinds, destroy_near);
	fabric_close();
}

static void fail_near(void)
{
	int err = ibal_qp_modify(near->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR },
				 IBV_QP_STATE);

	require_ok_or_over(err);
}

static void fail_and_destroy_near(void)
{
	fail_near();
	destroy_near();
}

SCENARIO(a_post_against_a_teardown_comes_back_once_whatever_the_device_does, .idle_ms = DRAIN_MS)
{
	static const char *const devices[] = { "soft:mlx5", "soft:rxe", "soft:siw",
					       "soft:dropped,dead-posts" };

	set_up(devices[explore_choose(ARRAY_SIZE(devices))]);
	explore_race(post_both_kinds, fail_and_destroy_near);
	fabric_close();
}

static void send_from_far(void)
{
	require_ok_or_over(end_send(far));
}

static void destroy_far(void)
{
	actor_destroy(&far->actor);
}

static void send_and_destroy_near(void)
{
	require_ok_or_over(end_send(near));
	actor_destroy(&near->actor);
}

static void send_and_destroy_far(void)
{
	send_from_far();
	destroy_far();
}

SCENARIO(two_linked_qps_may_send_and_go_at_once, .idle_ms = DRAIN_MS)
{
	fabric_open(2, "soft", IBAL_CQ_DISPATCH);
	fabric_link(2);
	end_stock(near, 1);
	explore_race(send_and_destroy_near, send_and_destroy_far);
	stage_await(&near->actor.destroyed, 1);
	stage_await(&far->actor.destroyed, 1);
	fabric_close();
}

SCENARIO(a_traced_post_touches_nothing_that_its_completion_has_freed, .preemptions = 1)
{
	stage.log_level = IBAL_LOG_TRACE;
	set_up("soft");
	/* It waits for the receive, which therefore completes inside its post. */
	require_ok(end_send(far));
	explore_race(post_both_kinds);
	stage_await(&near->returned, 2);
	fabric_close();
}

static struct region spare;

static void send_from_spare(void)
{
	require_ok(end_send_from(near, &spare));
}

static void destroy_spare(void)
{
	require(actor_destroy(&spare.actor));
	stage_await(&spare.actor.destroyed, 1);
}

SCENARIO(an_mr_that_closes_under_a_post_is_not_touched_once_it_has_gone, .preemptions = 1)
{
	set_up("soft");
	region_create(&spare);
	explore_race(send_from_spare, destroy_spare);
	stage_await(&near->returned, 1);
	fabric_close();
}

static void stock_far(void)
{
	end_stock(far, 1);
}

static void require_spare_whole(void)
{
	actor_use(&spare.actor);
}

SCENARIO(an_mr_waits_for_the_handler_of_a_request_that_names_it, .preemptions = 1)
{
	fabric_open(2, "soft", IBAL_CQ_DISPATCH);
	fabric_link(2);
	region_create(&spare);
	send_from_spare();
	near->when_completed = require_spare_whole;
	explore_race(stock_far, destroy_spare);
	require_eq(near->succeeded, 1);
	fabric_close();
}

static void raise_fatal(void)
{
	require_ok(ibal_soft_raise(near->qp.obj, IBV_EVENT_QP_FATAL));
}

SCENARIO(a_qp_that_fails_in_two_ways_under_a_post_ends_once, .preemptions = 0)
{
	set_up("soft");
	explore_race(post_both_kinds, fail_near, raise_fatal);
	stage_await(&near->events[IBAL_EVENT_DISCONNECTED], 1);
	requests_check(near);
	fabric_close();
}

static void post_until_lost(void)
{
	int err = end_recv(near);

	require(!err || err == -ENODEV);
	err = end_send(near);
	require(!err || err == -ENODEV);
}

static void unplug(void)
{
	require_ok(ibal_soft_unplug(fabric.dev));
}

SCENARIO(a_post_against_an_unplug_is_refused_or_comes_back_once, .preemptions = 1,
	 .idle_ms = DRAIN_MS)
{
	set_up("soft");
	stage.expects_trouble = true;
	explore_race(post_until_lost, unplug);
	stage_await(&near->events[IBAL_EVENT_DISCONNECTED], 1);
	require_eq(near->cause, -ENODEV);
	requests_check(near);
	fabric_close();
}

static void stock_srq_and_send(void)
{
	require_ok(end_recv(NULL));
	send_from_far();
}

SCENARIO(a_buffer_that_a_closing_qp_takes_from_an_srq_comes_back_once, .preemptions = 1,
	 .idle_ms = DRAIN_MS)
{
	fabric_open(1, "soft", IBAL_CQ_DISPATCH);
	shared_create(2);
	fabric_link(2);
	explore_race(stock_srq_and_send, destroy_near);
	fabric_close();
}

static void refill_srq(void)
{
	int err = end_recv(NULL);

	if (err == -EAGAIN) {
		stage_await(&fabric.srq_writable, 1);
		err = end_recv(NULL);
	}
	require_ok(err);
}

SCENARIO(a_full_srq_against_a_completion_takes_a_post_or_becomes_writable, .preemptions = 1)
{
	fabric_open(1, "soft", IBAL_CQ_DISPATCH);
	shared_create(1);
	fabric_link(2);
	require_ok(end_recv(NULL));
	explore_race(refill_srq, send_from_far);
	send_from_far();
	stage_await(&near->succeeded, 2);
	fabric_close();
}

static struct end idle;

static struct ibal_srq_info srq_info(void)
{
	struct ibal_srq_info info;

	require_ok(ibal_srq_get_info(fabric.srq, &info));
	return info;
}

/* The device loses a buffer with "victim". As long as "idle" lives, it might be filling that one.
 */
static void put_a_buffer_in_doubt(void)
{
	static struct end victim, peer;

	end_create(&idle, &fabric.queue, 1);
	end_create(&victim, &fabric.queue, 1);
	end_create(&peer, &fabric.far_queue, 1);
	ends_link(&victim, &peer);
	end_stock(NULL, 1);
	require_ok(end_send(&peer));
	stage_await(&victim.returned, 1);
	end_stock(NULL, 2);
	require_ok(ibal_qp_disconnect(victim.qp));
	require(actor_destroy(&victim.actor));
	stage_await(&victim.actor.destroyed, 1);
	send_from_far();
	while (!srq_info().in_doubt)
		require_ge(ibal_progress(stage.al, DRAIN_MS), 0);
}

static void post_more_than_the_depth(void)
{
	require_eq(end_recv_chain(NULL, CHAIN({ 0 }, { 0 }, { 0 })), -EMSGSIZE);
}

static void settle_the_doubt(void)
{
	require(actor_destroy(&idle.actor));
	while (srq_info().outstanding)
		require_ge(ibal_progress(stage.al, DRAIN_MS), 0);
}

SCENARIO(a_buffer_in_doubt_gives_its_room_only_once, .preemptions = 2, .timers_race = true,
	 .idle_ms = DRAIN_MS)
{
	fabric.loses_buffers = true;
	fabric_open(0, "soft:lost-srq-buffer", IBAL_CQ_DISPATCH);
	shared_create(2);
	fabric_link(2);
	put_a_buffer_in_doubt();
	explore_race(post_more_than_the_depth, settle_the_doubt);
	fabric_close();
}

static void create_near(void)
{
	end_try_create(near, &fabric.queue, 2);
}

static void destroy_cq(void)
{
	require(actor_destroy(&fabric.queue.actor));
	stage_await(&fabric.queue.actor.destroyed, 1);
}

SCENARIO(a_qp_made_against_its_cqs_destroy_fails_or_is_destroyed_too, .preemptions = 1)
{
	fabric_open(1, "soft", IBAL_CQ_DISPATCH);
	explore_race(create_near, destroy_cq);
	require_eq(near->actor.destroyed, near->qp.obj != 0);
	fabric_close();
}
