/*
 * The thread that has the bias of a CQ's and a QP's locks, and goes in by its memos, against
 * threads that revoke it. On a single_threaded CQ the first use earns the bias, and the second the
 * memo.
 */
#include "tests/explore/scenarios/fabric.h"

/* After one revocation. */
#define USES_FOR_BIAS 8

static struct end *const near = &fabric.near, *const far = &fabric.far;
static struct queue *const queue = &fabric.queue;
static unsigned biased;

static void set_up(unsigned threads, enum ibal_cq_mode mode)
{
	fabric.single_threaded = true;
	fabric_open(threads, "soft", mode);
	fabric_link(4);
	end_stock(far, 4);
}

static enum ibal_cq_mode any_polled_mode(void)
{
	return explore_choose(2) ? IBAL_CQ_MANUAL : IBAL_CQ_POLL;
}

static void take(void)
{
	const bool too_late = queue->actor.doomed;
	struct ibv_wc wc;
	const int count = queue->mode == IBAL_CQ_POLL ? ibal_cq_poll(queue->cq, 1, &wc)
						      : ibal_cq_process(queue->cq, 1);

	require_msg(count == -ESTALE ? queue->actor.asked : count >= 0 && !too_late,
		    "taking a completion gave %d", count);
	if (count > 0 && queue->mode == IBAL_CQ_POLL)
		request_return(near, &wc, count, false);
}

static void send_one(void)
{
	const bool too_late = near->actor.doomed || queue->actor.doomed;
	const int err = end_send(near);

	require_msg(err == -ESTALE || (!too_late && (!err || err == -ENOTCONN)), "a post gave %d",
		    err);
}

/* What a turn finds. Each takes it down another path. */
static enum backlog {
	ONE_IN_ITS_QUEUE,
	ONE_IN_THE_DEVICE,
	A_RUN_IN_THE_DEVICE,
	BACKLOGS
} backlog;

static void earn_bias(void)
{
	take();
	require_ok(end_send(near));
	if (backlog != ONE_IN_ITS_QUEUE)
		take();
	require_ok(end_send(near));
	if (backlog == ONE_IN_ITS_QUEUE)
		take();
	if (backlog == A_RUN_IN_THE_DEVICE)
		require_ok(end_send(near));
	explore_post(&biased);
}

static void own_and_send(void)
{
	earn_bias();
	send_one();
}

static void own_and_take(void)
{
	earn_bias();
	take();
}

static void own_send_and_take(void)
{
	own_and_send();
	take();
}

static void disconnect(void)
{
	explore_await(&biased, 1);
	require_ok(ibal_qp_disconnect(near->qp));
}

SCENARIO(a_locks_owner_and_its_revoker_are_never_both_inside, .preemptions = 1)
{
	set_up(0, IBAL_CQ_MANUAL);
	explore_race(own_send_and_take, disconnect);
	fabric_close();
}

SCENARIO(a_revoker_sees_an_owner_whose_flag_is_still_buffered, .preemptions = 1)
{
	set_up(0, any_polled_mode());
	explore_buffer_stores();
	explore_race(own_send_and_take, disconnect);
	fabric_close();
}

static void own_and_arm(void)
{
	take();
	explore_post(&biased);
	require_ok(ibal_cq_arm(queue->cq, false));
}

static void take_over_and_arm(void)
{
	explore_await(&biased, 1);
	for (unsigned i = 0; i < USES_FOR_BIAS; i++)
		take();
	require_ok(ibal_cq_arm(queue->cq, false));
}

/* The first thread can find that it is the owner, and enter its seat only when the second is. */
SCENARIO(a_former_owner_does_not_disturb_the_thread_that_has_the_bias_now, .preemptions = 2)
{
	set_up(0, IBAL_CQ_POLL);
	explore_buffer_stores();
	explore_race(own_and_arm, take_over_and_arm);
	fabric_close();
}

static void destroy(struct actor *actor)
{
	explore_await(&biased, 1);
	require(actor_destroy(actor));
	stage_await(&actor->destroyed, 1);
}

static void destroy_near(void)
{
	destroy(&near->actor);
}

static void destroy_cq(void)
{
	destroy(&queue->actor);
}

SCENARIO(a_post_by_memo_against_a_destroy_is_refused_or_comes_back_once, .preemptions = 1)
{
	set_up(0, IBAL_CQ_MANUAL);
	explore_buffer_stores();
	explore_race(own_and_send, destroy_near);
	fabric_close();
}

SCENARIO(a_poll_by_memo_against_a_destroy_runs_whole_or_not_at_all, .preemptions = 1)
{
	set_up(0, any_polled_mode());
	backlog = explore_choose(BACKLOGS);
	explore_buffer_stores();
	explore_race(own_and_take, explore_choose(2) ? destroy_cq : destroy_near);
	fabric_close();
}

SCENARIO(a_handlers_fenced_pin_holds_or_fails_against_a_destroy, .preemptions = 1)
{
	fabric.counted_pins = true;
	fabric_open(0, "soft", IBAL_CQ_MANUAL);
	fabric_link(4);
	end_stock(far, 4);
	backlog = explore_choose(BACKLOGS);
	explore_buffer_stores();
	explore_race(own_and_take, destroy_near);
	fabric_close();
}

static void own_and_leave(void)
{
	end_stock(near, 2);
	own_and_send();
}

static void own_and_idle(void)
{
	own_and_leave();
	explore_await(&near->actor.destroyed, 1);
	send_one();
}

SCENARIO(a_teardown_needs_nothing_of_an_owner_that_has_stopped_polling, .preemptions = 1)
{
	set_up(1, IBAL_CQ_MANUAL);
	explore_race(explore_choose(2) ? own_and_idle : own_and_leave, destroy_near);
	requests_check(near);
	fabric_close();
}
