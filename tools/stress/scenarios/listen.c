/* The passive side of a run across two hosts. It has one instance, so that its port stays open. */
#include "tools/stress/connections.h"

static void begin(void)
{
	struct listener *listener = listener_create(grant_wish);
	char address[ADDRESS_TEXT];

	address_format(&listener->address, address);
	(void)fprintf(stderr, "ibal-stress: listening on %s\n", address);
	node_put(&listener->node);
}

static const struct action actions[] = { { 1, answer_a_request },
					 { 16, move_traffic },
					 { 0, NULL } };

SCENARIO(.name = "listen", .summary = "with --listen: answers a remote --connect",
	 .flags = NEEDS_ADDRESS | FOR_LISTEN | KEEPS_ITS_DEVICE, .actions = actions,
	 .begin = begin);
