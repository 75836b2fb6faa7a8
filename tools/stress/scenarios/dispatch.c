/* The library arms and polls, and workers compete with it through ibal_cq_process(). */
#include "tools/stress/fabric.h"

static void begin(void)
{
	mix.modes = 1U << IBAL_CQ_DISPATCH;
}

SCENARIO(.name = "dispatch", .summary = "traffic on CQs that the library dispatches",
	 .flags = NEEDS_PAIRS, .actions = traffic_actions, .begin = begin);
