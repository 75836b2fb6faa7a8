/* QPs come and go on SRQs that outlast them, and now and then the SRQ goes too. */
#include "tools/stress/fabric.h"

static void begin(void)
{
	mix.shared = 1;
	mix.regions = one_in(2) ? 16 : 0;
}

SCENARIO(.name = "srq", .summary = "QPs that share receive queues",
	 .flags = NEEDS_PAIRS | NEEDS_SRQ, .actions = traffic_actions, .begin = begin);
