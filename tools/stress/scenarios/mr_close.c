/* A request has an MR to itself, which is destroyed under it and frees the buffer when it goes. */
#include "tools/stress/fabric.h"

static void begin(void)
{
	mix.regions = 2;
	mix.selective = 2;
}

SCENARIO(.name = "mr-close", .summary = "MRs destroyed under the requests that name them",
	 .flags = NEEDS_PAIRS, .actions = traffic_actions, .begin = begin);
