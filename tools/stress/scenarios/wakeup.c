/* Nothing but exchanges, so that no other work makes up for a lost wake-up. */
#include "tools/stress/fabric.h"

static const struct action actions[] = { { 1, exchange_messages }, { 0, NULL } };

SCENARIO(.name = "wakeup", .summary = "exchanges that stall if a single wake-up is lost",
	 .flags = NEEDS_PAIRS | UNDISTURBED, .actions = actions);
