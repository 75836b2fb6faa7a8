/* The active side of a run across two hosts, and the child process that killed-peer kills. */
#include "tools/stress/connections.h"

static void connect_mostly_to_stay(void)
{
	/* The parent in killed-peer accepts every request. */
	connect_wishing(!options.parent && one_in(4) ? random_below(WISH_DESTROY + 1) : WISH_ACCEPT,
			0);
}

static const struct action actions[] = {
	{ 1, connect_mostly_to_stay },
	{ 16, move_traffic },
	{ 0, NULL },
};

SCENARIO(.name = "connect",
	 .summary = "with --connect: connections and traffic to a remote --listen",
	 .flags = NEEDS_ADDRESS | FOR_CONNECT, .actions = actions);
