/* Requests that are rejected or dropped, at once or later, among others that are accepted. */
#include "tools/stress/connections.h"

static void begin(void)
{
	mix.lifespan = 24;
}

static void connect_with_any_wish(void)
{
	connect_wishing(random_below(WISH_DESTROY + 1), 0);
}

static const struct action actions[] = {
	{ 1, create_a_listener },
	{ 4, connect_with_any_wish },
	{ 4, answer_a_request },
	{ 16, move_traffic },
	{ 0, NULL },
};

SCENARIO(.name = "reject", .summary = "requests rejected, dropped and answered by other threads",
	 .flags = NEEDS_ADDRESS, .actions = actions, .begin = begin);
