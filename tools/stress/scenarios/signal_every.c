/* The library signals lazily, so MRs close and QPs end with silent sends unaccounted for. */
#include "tools/stress/fabric.h"

static void begin(void)
{
	mix.selective = 1;
	mix.lazy = 1;
	mix.regions = one_in(2) ? 4 : 0;
	mix.lifespan = 100;
}

SCENARIO(.name = "signal-every", .summary = "lazily signaled sends, with closing MRs and ends",
	 .flags = NEEDS_PAIRS, .actions = traffic_actions, .begin = begin);
