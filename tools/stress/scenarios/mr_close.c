/*
 * Each such request has its own MR, which is destroyed while the request is outstanding, and frees
 * the buffer in on_destroyed.
 */
#include "tools/stress/fabric.h"

static void begin(void)
{
	mix.regions = 2;
	mix.selective = 2;
}

SCENARIO(.name = "mr-close", .summary = "MRs destroyed under the requests that name them",
	 .flags = NEEDS_PAIRS, .actions = traffic_actions, .begin = begin);
