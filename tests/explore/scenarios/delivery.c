/* Completions on their way from a CQ to a handler or a poller. */
#include <poll.h>

#include "tests/explore/scenarios/fabric.h"

static struct end *const near = &fabric.near, *const far = &fabric.far;
static struct queue *const queue = &fabric.queue;

static void set_up(unsigned threads, enum ibal_cq_mode mode, uint32_t depth)
{
	fabric_open(threads, "soft", mode);
	fabric_link(depth);
	end_stock(far, 4);
}

static int poll_once(void)
{
	struct ibv_wc wc;
	int count = ibal_cq_poll(queue->cq, 1, &wc);

	require_ge(count, 0);
	if (count)
		request_return(near, &wc, count, false);
	return count;
}

static void poll_dry(void)
{
	while (poll_once())
		continue;
}

static void send_unless_stale(void)
{
	unless_stale(end_send(near));
}

static void destroy_cq(void)
{
	require(actor_destroy(&queue->actor));
	stage_await(&queue->actor.destroyed, 1);
}

/* One dispatcher can then tear the CQ down while the other is on its way to the callback. */
SCENARIO(a_handler_against_its_cqs_destroy_runs_whole_or_not_at_all, .preemptions = 1)
{
	set_up(2, IBAL_CQ_DISPATCH, 2);
	explore_race(send_unless_stale, destroy_cq);
	fabric_close();
}

SCENARIO(a_notice_against_its_cqs_destroy_runs_whole_or_not_at_all, .preemptions = 1)
{
	set_up(2, IBAL_CQ_POLL, 2);
	queue->when_notified = poll_dry;
	require_ok(ibal_cq_arm(queue->cq, false));
	explore_race(send_unless_stale, destroy_cq);
	fabric_close();
}

static void take(void)
{
	if (queue->mode == IBAL_CQ_POLL)
		poll_once();
	else
		require_ge(ibal_cq_process(queue->cq, 1), 0);
}

/* Its posts wrap round a ring of two, into the place that the other thread may be taking from. */
static void take_and_refill(void)
{
	for (unsigned i = 0; i < 2; i++) {
		int err;

		take();
		err = end_send(near);
		require(!err || err == -EAGAIN);
	}
}

SCENARIO(two_pollers_and_a_wrapping_ring_give_each_request_back_once, .preemptions = 2)
{
	set_up(0, explore_choose(2) ? IBAL_CQ_MANUAL : IBAL_CQ_POLL, 2);
	require_ok(end_send(near));
	require_ok(end_send(near));
	explore_race(take, take_and_refill);
	fabric_close();
}

static void send_twice(void)
{
	require_ok(end_send(near));
	require_ok(end_send(near));
}

static void await_both(void)
{
	stage_await(&near->returned, 2);
}

SCENARIO(no_completion_is_missed_while_the_library_arms, .preemptions = 2)
{
	set_up(explore_choose(2), IBAL_CQ_DISPATCH, 2);
	explore_race(send_twice, await_both);
	fabric_close();
}

static void send_and_disconnect(void)
{
	require_ok(end_send(near));
	require_ok(ibal_qp_disconnect(near->qp));
}

static void sleep_on_the_descriptor(void)
{
	struct pollfd ready = { .fd = ibal_cq_fd(queue->cq), .events = POLLIN };

	while (!near->events[IBAL_EVENT_DISCONNECTED]) {
		require_eq(poll(&ready, 1, -1), 1);
		require_ge(ibal_cq_process(queue->cq, 1), 0);
	}
}

static void sleep_for_two(void)
{
	struct pollfd ready = { .fd = ibal_cq_fd(queue->cq), .events = POLLIN };

	while (near->returned < 2) {
		require_eq(poll(&ready, 1, -1), 1);
		require_ge(ibal_cq_process(queue->cq, 4), 0);
	}
}

SCENARIO(a_cqs_descriptor_misses_no_completion, .preemptions = 2)
{
	set_up(0, IBAL_CQ_MANUAL, 2);
	explore_race(send_twice, sleep_for_two);
	fabric_close();
}

SCENARIO(a_cqs_descriptor_misses_no_event, .preemptions = 0)
{
	set_up(1, IBAL_CQ_MANUAL, 2);
	explore_race(send_and_disconnect, sleep_on_the_descriptor);
	fabric_close();
}

static void poll_arm_and_sleep(void)
{
	for (poll_dry(); near->returned < 2; poll_dry()) {
		unsigned seen = queue->notified;

		require_ok(ibal_cq_arm(queue->cq, false));
		stage_await(&queue->notified, seen + 1);
	}
}

SCENARIO(an_arm_against_a_completion_loses_no_notice, .preemptions = 2)
{
	set_up(0, IBAL_CQ_POLL, 2);
	explore_race(send_twice, poll_arm_and_sleep);
	fabric_close();
}

static void send_and_process(void)
{
	require_ok(end_send(near));
	take();
	require_ok(end_send(near));
}

SCENARIO(a_dispatcher_that_finds_a_process_call_delivering_comes_back_to_arm, .preemptions = 2)
{
	set_up(1, IBAL_CQ_DISPATCH, 2);
	explore_race(send_and_process, await_both);
	fabric_close();
}

static void send_until_accepted(void)
{
	int err = end_send(near);

	if (err == -EAGAIN) {
		stage_await(&near->events[IBAL_EVENT_WRITABLE], 1);
		err = end_send(near);
	}
	require_ok(err);
}

static void send_one_more_than_fits(void)
{
	require_ok(end_send(near));
	send_until_accepted();
}

SCENARIO(a_full_queue_against_a_completion_becomes_writable, .preemptions = 2)
{
	set_up(1, IBAL_CQ_DISPATCH, 1);
	explore_race(send_one_more_than_fits);
	await_both();
	fabric_close();
}

static struct actor *victim;

static void destroy_victim(void)
{
	actor_destroy(victim);
}

static void choose_victim(void)
{
	struct actor *const victims[] = { &near->actor, &queue->actor, &fabric.device };

	victim = victims[explore_choose(ARRAY_SIZE(victims))];
}

static void send_two_unless_stale(void)
{
	send_unless_stale();
	send_unless_stale();
}

SCENARIO(on_completion_and_on_notify_may_destroy_what_they_run_on, .preemptions = 1)
{
	bool polled = explore_choose(2);

	set_up(1, polled ? IBAL_CQ_POLL : IBAL_CQ_DISPATCH, 2);
	choose_victim();
	near->when_completed = queue->when_notified = destroy_victim;
	if (polled)
		require_ok(ibal_cq_arm(queue->cq, false));
	explore_race(send_two_unless_stale);
	stage_await(&victim->destroyed, 1);
	fabric_close();
}

static void cut(void)
{
	unless_stale(ibal_soft_cut(near->qp));
}

static void destroy_near(void)
{
	actor_destroy(&near->actor);
}

SCENARIO(on_event_and_on_reclaim_may_destroy_what_they_run_on, .preemptions = 1)
{
	set_up(1, IBAL_CQ_DISPATCH, 2);
	choose_victim();
	end_stock(near, 1);
	near->when_told = near->when_reclaimed = near->actor.when_destroyed = destroy_victim;
	explore_race(cut, destroy_near);
	stage_await(&victim->destroyed, 1);
	fabric_close();
}

static void destroy_near_and_wait(void)
{
	destroy_near();
	stage_await(&near->actor.destroyed, 1);
}

SCENARIO(a_poller_against_a_qps_teardown_touches_nothing_of_it, .preemptions = 2)
{
	set_up(0, explore_choose(2) ? IBAL_CQ_MANUAL : IBAL_CQ_POLL, 2);
	send_twice();
	/* The first comes straight from the device, and the second waits in its queue. */
	if (explore_choose(2))
		take();
	explore_race(take, destroy_near_and_wait);
	fabric_close();
}
