/*
 * Every connection is cut at once, repeatedly, and each client reconnects from its
 * IBAL_EVENT_DISCONNECTED handler, while the old QPs are still being torn down.
 */
#include "tools/stress/connections.h"

static atomic_uint connections_since_storm;

static void begin(void)
{
	mix.modes = 1U << IBAL_CQ_DISPATCH | 1U << IBAL_CQ_POLL;
	mix.shared = world.limits.max_srq ? 8 : 0;
	mix.lifespan = UINT16_MAX;
	create_a_listener();
}

static void connect_a_client(void);

static void on_event(struct qp *qp, const struct ibal_event *event)
{
	if (event->type == IBAL_EVENT_CONNECTED) {
		connections_since_storm++;
		post_send(qp, OP_SEND);
	} else if (event->type == IBAL_EVENT_DISCONNECTED) {
		node_destroy(&qp->node);
		table_remove(&qps, qp->node.handle.obj);
		connect_a_client();
	}
}

static void connect_a_client(void)
{
	static const struct role client = { .on_batch = busy_on_batch, .on_event = on_event };

	connect_as(&client, WISH_ACCEPT, 0);
}

/* A client's QP is disconnected and not destroyed, because its handler must get the event. */
static void cut(struct node *node)
{
	const struct qp *qp = (struct qp *)node;

	if (qp->is_active || one_in(2))
		succeeded(ibal_qp_disconnect(node->handle.qp), "ibal_qp_disconnect");
	else
		node_destroy(node);
}

/* By count rather than by time, so that a slow device gets its clients connected in between. */
static void storm(void)
{
	unsigned count = connections_since_storm;

	if (count < qps.table_size / 3 || !one_in(4) ||
	    !atomic_compare_exchange_strong(&connections_since_storm, &count, 0))
		return;
	for (unsigned slot = 0; slot < qps.table_size; slot++)
		node_with(qps.table[slot], cut);
}

static const struct action actions[] = {
	{ 1, create_a_listener },
	{ 2, connect_a_client },
	{ 1, storm },
	{ 32, move_traffic },
	{ 0, NULL },
};

SCENARIO(.name = "reconnect", .summary = "all connections cut at once, and remade from handlers",
	 .flags = NEEDS_ADDRESS | LONG_ROUNDS, .actions = actions, .begin = begin);
