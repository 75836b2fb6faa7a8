/* Connections that carry a few messages each, made as fast as they end. */
#include "tools/stress/connections.h"

static void begin(void)
{
	mix.lifespan = 24;
	mix.shared = world.limits.max_srq ? 8 : 0;
}

static const struct action actions[] = {
	{ 1, create_a_listener },
	{ 4, connect_plainly },
	{ 16, move_traffic },
	{ 0, NULL },
};

SCENARIO(.name = "connect-storm", .summary = "many short connections at once",
	 .flags = NEEDS_ADDRESS, .actions = actions, .begin = begin);
