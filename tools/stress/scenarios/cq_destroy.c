/* QPs live for a few requests, and mostly die with a CQ that has entries and events on the way. */
#include "tools/stress/fabric.h"

static void begin(void)
{
	mix.lifespan = 16;
	mix.cascade = 1;
}

SCENARIO(.name = "cq-destroy", .summary = "CQs and PDs destroyed while completions arrive",
	 .flags = NEEDS_PAIRS, .actions = traffic_actions, .begin = begin);
