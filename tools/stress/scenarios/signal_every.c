/* Under signal_every, MRs close and QPs end while unsignaled sends have no completion to follow. */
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
