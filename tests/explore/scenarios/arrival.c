/* A device arrives while a watch starts, or while it is destroyed. */
#include "tests/explore/scenarios/stage.h"

#include <ibal/soft.h>
#include <string.h>

static struct actor watch;
static unsigned arrivals;

static void on_change(ibal_obj_t obj, const struct ibal_dev_info *info, bool present, void *context)
{
	require_eq(obj, watch.obj);
	actor_enter(context);
	require(present);
	if (!strcmp(info->name, "soft:unit=1"))
		explore_post(&arrivals);
	actor_leave(context);
}

static void dispatch(void)
{
	while (ibal_progress(stage.al, 0) > 0)
		continue;
}

static void start(void)
{
	const struct ibal_dev_watch_attr attr = { actor_attr(&watch, NULL), on_change };

	require_ok(ibal_dev_watch(stage.al, &attr, &watch.obj));
	dispatch();
}

static void stop(void)
{
	require(actor_destroy(&watch));
	dispatch();
}

static void plug(void)
{
	require_ok(ibal_soft_replug(1));
}

SCENARIO(an_arrival_is_heard_once_by_a_new_watch_and_never_by_a_dead_one, .preemptions = 1)
{
	const bool stops = explore_choose(2);

	stage_open(0, false);
	if (stops)
		start();
	explore_race(plug, stops ? stop : start);
	explore_calm();
	stage_await(stops ? &watch.destroyed : &arrivals, 1);
	stage_close();
	require_le(arrivals, 1);
}
