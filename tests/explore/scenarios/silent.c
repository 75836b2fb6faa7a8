/* Under signal_every a queue can end in sends that no completion will cover, until someone waits.
 */
#include "tests/explore/scenarios/fabric.h"

#define DEPTH 4
/* The library polls a CQ that nobody else does by a timer, which is at most this long. */
#define REAP_MS 64

static struct end *const near = &fabric.near, *const far = &fabric.far;
static const struct wish silent = { .silent = true };
static struct region spare;
static unsigned sent;

static void set_up(const char *device, enum ibal_cq_mode mode)
{
	fabric.signal_every = 4 * DEPTH;
	fabric_open(1, device, mode);
	fabric_link(DEPTH);
}

static int try_send(const struct wish *wishes, size_t count)
{
	const int err = end_send_chain(near, wishes, count);

	sent += err ? 0 : (unsigned)count;
	return err;
}

/* A send that has not come back must have arrived. */
static void finish(void)
{
	fabric_close();
	require_ge(far->succeeded, sent - near->returned);
}

static void send_one(void)
{
	require_ok(try_send(&silent, 1));
}

static void stock_far(void)
{
	end_stock(far, 2);
}

static void close_spare(void)
{
	require(actor_destroy(&spare.actor));
	stage_await(&spare.actor.destroyed, 1);
}

static void send_from_spare(void)
{
	region_create(&spare);
	require_ok(try_send(CHAIN({ .region = &spare, .silent = true })));
}

SCENARIO(an_mr_under_a_silent_tail_gets_its_answer_while_the_tail_grows, .preemptions = 1)
{
	set_up("soft", explore_choose(2) ? IBAL_CQ_DISPATCH : IBAL_CQ_MANUAL);
	stock_far();
	send_from_spare();
	explore_race(send_one, close_spare);
	require_eq(near->returned, 0);
	finish();
}

/* The send waits for a receive, and would fail if its MR went first. */
SCENARIO(an_mr_waits_for_a_silent_send_that_nobody_polls_for, .preemptions = 1, .idle_ms = REAP_MS)
{
	set_up("soft", IBAL_CQ_MANUAL);
	send_from_spare();
	explore_race(stock_far, close_spare);
	finish();
	require_eq(far->succeeded, 1);
}

static void close_spare_unpolled(void)
{
	close_spare();
	require_eq(near->returned, 0);
}

/* The only completion is that of the second send, which stays with the CQ. */
SCENARIO(an_mr_waits_for_a_silent_send_and_not_for_the_send_that_confirms_it, .preemptions = 1,
	 .idle_ms = REAP_MS)
{
	set_up("soft", IBAL_CQ_MANUAL);
	send_from_spare();
	require_ok(try_send(CHAIN({ 0 })));
	explore_race(stock_far, close_spare_unpolled);
	finish();
	require_eq(far->succeeded, 2);
}

static void send_more_than_fits(void)
{
	int err = try_send(CHAIN(silent, silent));

	if (err == -EAGAIN) {
		stage_await(&near->events[IBAL_EVENT_WRITABLE], 1);
		err = try_send(CHAIN(silent, silent));
	}
	require_ok(err);
}

static void stock_far_fully(void)
{
	end_stock(far, DEPTH + 1);
}

SCENARIO(a_chain_that_a_silent_tail_keeps_out_gets_its_room, .preemptions = 1)
{
	set_up("soft", IBAL_CQ_DISPATCH);
	require_ok(try_send(CHAIN(silent, silent, silent)));
	explore_race(send_more_than_fits, stock_far_fully);
	finish();
	require_eq(far->succeeded, DEPTH + 1);
}

static void send_two(void)
{
	send_one();
	send_one();
}

/* The send that fills the queue is signaled, so its room comes back with no refusal. */
SCENARIO(a_queue_that_silent_sends_have_filled_empties_by_itself, .preemptions = 1)
{
	set_up("soft", IBAL_CQ_DISPATCH);
	stock_far_fully();
	explore_race(send_two, send_two);
	explore_calm();
	explore_settle();
	require_msg(!try_send(&silent, 1), "a queue whose sends are over has no room");
	finish();
}

static void send_unless_over(void)
{
	const int err = try_send(&silent, 1);

	require(!err || err == -ENOTCONN);
}

static void disconnect(void)
{
	require_ok(ibal_qp_disconnect(near->qp));
}

/* The first send arrives, and the second cannot. The end needs no timer, whatever is flushed. */
SCENARIO(a_silent_send_against_a_disconnect_arrives_or_comes_back_flushed, .preemptions = 1)
{
	set_up(explore_choose(2) ? "soft" : "soft:quiet-flush", IBAL_CQ_DISPATCH);
	end_stock(far, 1);
	send_one();
	explore_race(send_unless_over, disconnect);
	stage_await(&near->events[IBAL_EVENT_DISCONNECTED], 1);
	finish();
}
