/* Entries are polled both in on_notify and by workers that hold references. */
#include "tools/stress/fabric.h"

static void begin(void)
{
	mix.modes = 1U << IBAL_CQ_POLL;
}

SCENARIO(.name = "poll", .summary = "traffic on CQs that are polled and rearmed",
	 .flags = NEEDS_PAIRS, .actions = traffic_actions, .begin = begin);
