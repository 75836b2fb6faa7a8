/* Pins, references and handles, against destroy. */
#include "al/core/pin.h"
#include "tests/explore/inline_pin.h"
#include "tests/explore/scenarios/stage.h"

static struct actor target, heir;
static unsigned finished;
static bool inlined;

static void set_up(unsigned threads)
{
	stage_open_any(threads);
	actor_create(&target, &stage.root, NULL);
}

static void destroy(void)
{
	require(actor_destroy(&target));
	stage_await(&target.destroyed, 1);
}

/* The thread outlasts the object, since its exit could make up for a wake-up that it had lost. */
static void stay(void)
{
	explore_await(&target.destroyed, 1);
}

static bool pin(struct actor *actor)
{
	bool too_late = actor->doomed;
	void *context;

	if (!unless_stale((inlined ? inline_pin : ibal_pin)(actor->obj, &context)))
		return false;
	require(!too_late && context == actor);
	actor_enter(actor);
	return true;
}

static void unpin(struct actor *actor)
{
	actor_leave(actor);
	require_ok((inlined ? inline_unpin : ibal_unpin)(actor->obj));
}

static bool tryget(struct actor *actor)
{
	bool too_late = actor->doomed;
	void *context;

	if (!unless_stale(ibal_tryget(actor->obj, &context)))
		return false;
	require(!too_late && context == actor);
	actor_use(actor);
	return true;
}

static void pin_once(void)
{
	if (pin(&target))
		unpin(&target);
	stay();
}

static void get_once(void)
{
	if (tryget(&target))
		require_ok(ibal_put(target.obj));
	stay();
}

SCENARIO(a_pin_holds_or_fails_against_a_destroy, .preemptions = 2)
{
	set_up(explore_choose(2));
	explore_race(pin_once, destroy);
	stage_close();
}

SCENARIO(a_pin_holds_against_a_destroy_while_its_record_is_still_buffered, .preemptions = 2)
{
	set_up(explore_choose(2));
	explore_buffer_stores();
	explore_race(pin_once, destroy);
	stage_close();
}

static void pin_with_a_full_record(void)
{
	for (unsigned i = 0; i < PIN_ENTRIES; i++)
		require_ok(ibal_pin(stage.al.obj, NULL));
	explore_post(&finished);
	pin_once();
}

static void destroy_when_ready(void)
{
	explore_await(&finished, 1);
	destroy();
}

SCENARIO(a_counted_pin_holds_or_fails_against_a_destroy, .preemptions = 1)
{
	set_up(0);
	explore_race(pin_with_a_full_record, destroy_when_ready);
	stage_close();
}

static void survey(void)
{
	ibal_obj_t obj;

	require_ok(ibal_obj_create(stage.al.obj, NULL, &obj));
	require_ok(ibal_destroy_wait(obj, -1));
}

static void pin_after_a_rest(void)
{
	require_ok(ibal_pin(target.obj, NULL));
	require_ok(ibal_unpin(target.obj));
	explore_post(&finished);
	explore_await(&finished, 2);
	pin_once();
}

static void destroy_after_the_rest(void)
{
	explore_await(&finished, 1);
	explore_post(&finished);
	destroy();
}

SCENARIO(an_inline_pin_holds_or_fails_against_a_destroy, .preemptions = 2)
{
	set_up(0);
	inlined = true;
	explore_buffer_stores();
	explore_race(pin_after_a_rest, destroy_after_the_rest);
	stage_close();
}

static void sweep_and_destroy(void)
{
	explore_await(&finished, 1);
	explore_post(&finished);
	survey();
	destroy();
}

SCENARIO(a_pin_holds_against_the_sweep_that_drops_its_threads_record, .preemptions = 1)
{
	set_up(0);
	inlined = explore_choose(2);
	for (unsigned i = 1; i < SURVEYS_PER_SWEEP; i++)
		survey();
	explore_buffer_stores();
	explore_race(pin_after_a_rest, sweep_and_destroy);
	stage_close();
}

SCENARIO(a_tryget_holds_or_fails_against_a_destroy, .preemptions = 2)
{
	set_up(explore_choose(2));
	explore_race(get_once, destroy);
	stage_close();
}

static void trade_a_pin_for_a_reference(void)
{
	if (pin(&target)) {
		bool too_late = target.doomed, got;

		require_ok(ibal_pin(target.obj, NULL));
		require_ok(ibal_unpin(target.obj));
		if (ibal_callback_begin(target.obj)) {
			require(!too_late);
			ibal_callback_end(target.obj);
		}
		got = tryget(&target);
		unpin(&target);
		if (got) {
			actor_use(&target);
			require_ok(ibal_put(target.obj));
		}
	}
	stay();
}

SCENARIO(nested_pins_and_a_reference_taken_under_them_hold_against_a_destroy, .preemptions = 2)
{
	set_up(1);
	explore_race(trade_a_pin_for_a_reference, destroy);
	stage_close();
}

SCENARIO(two_pinners_and_a_getter_hold_against_two_dispatchers, .preemptions = 0)
{
	set_up(2);
	explore_race(pin_once, pin_once, get_once, destroy);
	stage_close();
}

/* A free slot is the first to be taken again, so the heir has the target's. */
static void destroy_and_replace(void)
{
	require_ok(ibal_destroy_wait(target.obj, -1));
	actor_create(&heir, &stage.root, NULL);
	require_ok(ibal_tryget(heir.obj, NULL));
	require(actor_destroy(&heir));
	stage_await(&heir.closed, 1);
	actor_use(&heir);
	require_ok(ibal_put(heir.obj));
	stage_await(&heir.destroyed, 1);
}

static void use_the_old_handle(void)
{
	if (pin(&target))
		unpin(&target);
	if (tryget(&target))
		require_ok(ibal_put(target.obj));
	else
		require_lt(ibal_put(target.obj), 0);
	actor_destroy(&target);
	explore_await(&heir.destroyed, 1);
}

SCENARIO(a_stale_handle_never_reaches_the_next_object_in_its_slot, .preemptions = 2)
{
	set_up(0);
	explore_race(use_the_old_handle, destroy_and_replace);
	stage_close();
}

static void exit_with_a_pin(void)
{
	if (pin(&target))
		actor_leave(&target);
}

static void close_instance(void)
{
	require_ok(ibal_close(stage.al, -1));
	require_eq(stage.root.destroyed, 1);
}

SCENARIO(a_close_outlasts_a_thread_that_exits_with_a_pin, .preemptions = 2)
{
	set_up(explore_choose(2));
	explore_race(exit_with_a_pin, close_instance);
}

static void wait_briefly(void)
{
	int err = ibal_destroy_wait(target.obj, 10);

	require(err ? err == -ETIMEDOUT : target.destroyed == 1);
	explore_post(&finished);
	require_ok(ibal_destroy_wait(target.obj, -1));
	require_eq(target.destroyed, 1);
}

static void put(void)
{
	if (explore_choose(2))
		explore_await(&finished, 1);
	actor_use(&target);
	require_ok(ibal_put(target.obj));
}

SCENARIO(a_timeout_against_the_last_put_frees_nothing, .preemptions = 1, .timers_race = true,
	 .idle_ms = 10)
{
	set_up(explore_choose(2));
	require_ok(ibal_tryget(target.obj, NULL));
	explore_race(wait_briefly, put);
	stage_close();
}
