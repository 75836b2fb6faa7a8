/* Handlers run only on the workers, several of which process each CQ at once. */
#include "tools/stress/fabric.h"

static void begin(void)
{
	mix.modes = 1U << IBAL_CQ_MANUAL;
}

SCENARIO(.name = "manual", .summary = "traffic on CQs that the workers process",
	 .flags = NEEDS_PAIRS, .actions = traffic_actions, .begin = begin);
