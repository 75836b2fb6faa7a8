/* The two ends of a busy connection close before either has heard from the other. */
#include "tools/stress/connections.h"

static void begin(void)
{
	pairs_meet_by_address();
}

static void close_end(struct node *node)
{
	if (one_in(3))
		node_destroy(node);
	else
		succeeded(ibal_qp_disconnect(node->handle.qp), "ibal_qp_disconnect");
}

static void close_ends(struct node *node)
{
	struct qp *qp = (struct qp *)node;

	if (!qp->connected || qp->returned < qp->lifespan / 8)
		return;
	post_send(qp, OP_SEND);
	close_end(node);
	node_with(qp->partner, close_end);
}

static void close_a_pair(void)
{
	table_with(&qps, close_ends);
}

static const struct action actions[] = {
	{ 2, create_a_pair },
	{ 1, close_a_pair },
	{ 16, move_traffic },
	{ 0, NULL },
};

SCENARIO(.name = "close-both", .summary = "both ends of a connection closing at once",
	 .flags = NEEDS_ADDRESS, .actions = actions, .begin = begin);
