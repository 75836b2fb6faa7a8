/* Most sends are unsignaled: silent if they succeed, and returned if they fail. */
#include "tools/stress/fabric.h"

static void begin(void)
{
	mix.selective = 1;
}

SCENARIO(.name = "selective", .summary = "unsignaled sends on queues that fill up",
	 .flags = NEEDS_PAIRS, .actions = traffic_actions, .begin = begin);
