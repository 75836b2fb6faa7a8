/* Each party to a handshake is destroyed, disconnected or timed out at any point of it. */
#include "tools/stress/connections.h"

static atomic_uint connects;

static void begin(void)
{
	mix.lifespan = 8;
}

static void connect_in_haste(void)
{
	if (!table_has_room(&qps))
		return;
	connect_wishing(one_in(2) ? WISH_ACCEPT : WISH_ACCEPT_LATER,
			one_in(4) ? 1 + (int)random_below(4) : 0);
	/* By count rather than by chance, so that a slow device gets some handshakes through. */
	if (++connects % 32 == 0)
		table_with(&listeners, node_destroy);
}

static void abandon(struct node *node)
{
	const struct qp *qp = (struct qp *)node;

	if (qp->connected || qp->own.id % 2)
		return;
	if (one_in(2))
		node_destroy(node);
	else
		succeeded(ibal_qp_disconnect(node->handle.qp), "ibal_qp_disconnect");
}

static void interrupt(void)
{
	if (one_in(4))
		destroy_a_request();
	else
		table_with(&qps, abandon);
}

static const struct action actions[] = {
	{ 2, create_a_listener }, { 8, connect_in_haste }, { 8, answer_a_request },
	{ 1, interrupt },	  { 32, move_traffic },	   { 0, NULL },
};

SCENARIO(.name = "handshake", .summary = "QPs, requests and listeners destroyed mid-handshake",
	 .flags = NEEDS_ADDRESS, .actions = actions, .begin = begin);
