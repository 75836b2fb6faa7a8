/* ibal_timer_start(). */
#include "tests/unit/core_kit.h"

struct ticks {
	ibal_obj_t obj;
	unsigned wanted;
	atomic_uint count, release, closing;
	uint64_t last_at;
};

static void note_closing(void *context)
{
	struct ticks *ticks = context;

	ticks->closing = 1;
}

static ibal_obj_t create(ibal_t al, struct ticks *ticks)
{
	const struct ibal_obj_attr attr = { .context = ticks, .on_closing = note_closing };

	require_ok(ibal_obj_create(al.obj, &attr, &ticks->obj));
	return ticks->obj;
}

static int tick(ibal_obj_t obj, void *context)
{
	struct ticks *ticks = context;

	require_eq(obj, ticks->obj);
	require_ge(ibal_now() - ticks->last_at, 2 * NS_PER_MS);
	ticks->last_at = ibal_now();
	return ++ticks->count < ticks->wanted ? 2 : -1;
}

static int never(ibal_obj_t obj, void *context)
{
	(void)obj;
	(void)context;
	test_fail("the timer has fired");
}

TEST(a_timer_repeats_for_as_long_as_it_asks_and_then_destroys_itself)
{
	struct ticks ticks = { .wanted = 3, .last_at = ibal_now() };
	struct probe end = { 0 };
	ibal_t al = kit_open_threads(0);
	ibal_obj_t timer;

	require_ok(ibal_timer_start(create(al, &ticks), 2, tick, &timer));
	probe_create(&end, timer);
	kit_await(al, &end.destroyed, 1);
	require_eq(ticks.count, 3);
	require_eq(ticks.closing, 0);
	kit_close(al);
}

TEST(an_expired_timer_is_not_called_once_it_or_its_object_is_destroyed)
{
	struct ticks doomed = { 0 }, kept = { .wanted = 1 };
	ibal_t al = kit_open_threads(0);
	ibal_obj_t cancelled, orphan;

	require_ok(ibal_timer_start(create(al, &doomed), 0, never, &orphan));
	require_ok(ibal_timer_start(create(al, &kept), 0, never, &cancelled));
	require_ok(ibal_timer_start(kept.obj, 2, tick, NULL));
	require_ok(ibal_timer_start(al.obj, INT32_MAX, never, NULL));
	require_ok(ibal_destroy(doomed.obj));
	require_ok(ibal_destroy(cancelled));
	require_eq(ibal_destroy(orphan), -ESTALE);
	kit_await(al, &kept.count, 1);
	kit_close(al);
}

static int block(ibal_obj_t obj, void *context)
{
	struct ticks *ticks = context;
	ibal_t al;

	ticks->count++;
	kit_wait(&ticks->release, 1);
	require_ok(ibal_obj_get_instance(obj, &al));
	return 0;
}

TEST(a_timers_callback_keeps_its_object_pinned)
{
	struct ticks ticks = { 0 };
	ibal_t al = kit_open_threads(2);

	require_ok(ibal_timer_start(create(al, &ticks), 0, block, NULL));
	kit_wait(&ticks.count, 1);
	require_eq(ibal_destroy_wait(ticks.obj, 10), -ETIMEDOUT);
	require_eq(ticks.closing, 0);
	ticks.release = 1;
	require_ok(ibal_destroy_wait(ticks.obj, -1));
	require_eq(ticks.count, 1);
	kit_close(al);
}

TEST(a_timer_on_an_object_that_is_being_created_waits_for_the_commit)
{
	static const struct ibal_class cls = { .name = "slow" };
	struct ticks ticks = { .wanted = 1 };
	ibal_t al = kit_open();
	void *state;

	require_ok(ibal_obj_new(&cls, &al.obj, 1, &(struct ibal_obj_attr){ .context = &ticks },
				&state));
	require_ok(ibal_timer_start(ibal_obj_handle(state), 0, tick, NULL));
	kit_settle(al);
	require_eq(ticks.count, 0);
	require_ok(ibal_obj_commit(state, &ticks.obj));
	kit_await(al, &ticks.count, 1);
	kit_close(al);
}

TEST(a_timer_with_bad_arguments_is_refused_and_leaves_nothing)
{
	struct ticks ticks = { 0 };
	ibal_t al = kit_open();
	ibal_obj_t timer = 0;

	require_ok(ibal_destroy(create(al, &ticks)));
	require_eq(ibal_timer_start(ticks.obj, 0, never, &timer), -ESTALE);
	require_eq(ibal_timer_start(0, 0, never, &timer), -EBADF);
	require_eq(ibal_timer_start(al.obj, 0, NULL, &timer), -EINVAL);
	require_eq(ibal_timer_start(al.obj, -1, never, &timer), -EINVAL);
	require_contains(ibal_last_error(), "-1 ms");
	require_eq(timer, 0);
	require_eq(kit_counters(al).created, 2);
	kit_close(al);
}
