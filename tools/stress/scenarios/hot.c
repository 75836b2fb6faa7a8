/*
 * Handlers keep several CQs busy without a pause, and register and destroy an MR for each request.
 * The dispatcher that runs them must tear the MRs down just as fast: growth.c checks that it does.
 */
#include <sys/resource.h>
#include <unistd.h>

#include "tools/stress/fabric.h"

#define DEPTH 16
/* Past this, requests share an MR, so that a backlog is reported before memory runs out. */
#define MOST_REGIONS (2 * BACKLOG)

static bool may_pin_a_backlog(void)
{
	struct rlimit limit;

	/* A buffer can straddle two pages. */
	return (world.info.features & IBAL_DEV_SOFT) ||
	       (!getrlimit(RLIMIT_MEMLOCK, &limit) &&
		limit.rlim_cur / 3 >= (rlim_t)sysconf(_SC_PAGESIZE) * (rlim_t)MOST_REGIONS);
}

static void begin(void)
{
	mix.regions = 1;
	mix.lifespan = 200000;
	if (may_pin_a_backlog())
		regions.limit = MOST_REGIONS;
}

/* Writes need no receives, so no pair ever waits for its other end. */
static void fill(struct qp *qp)
{
	for (unsigned i = 0; i < DEPTH && !world.over && qp->sends.outstanding + 2 <= DEPTH; i++)
		if (post_send(qp, one_in(16) ? OP_WRITE_AND_READ_BACK : OP_WRITE))
			break;
}

static void on_batch(struct qp *qp, unsigned messages)
{
	(void)messages;
	fill(qp);
	if (qp->returned >= qp->lifespan)
		node_destroy(&qp->node);
}

static void on_event(struct qp *qp, const struct ibal_event *event)
{
	if (event->type == IBAL_EVENT_DISCONNECTED)
		node_destroy(&qp->node);
}

/* Destroying the CQ destroys the other QP too. */
static void on_finish(struct qp *qp)
{
	ibal_destroy(qp->plan.send_cq);
}

static struct qp *create_end(const struct cq *cq)
{
	static const struct role role = { on_batch, on_event, on_finish };
	const struct qp_plan plan = {
		.pd = pd_pick(),
		.send_cq = cq->node.handle.obj,
		.recv_cq = cq->node.handle.obj,
		.send_depth = DEPTH,
		/*
		 * Too shallow for refill(), whose receives would block the teardown of their MRs
		 * for ever.
		 */
		.recv_depth = 1,
		.role = &role,
	};

	return qp_create(&plan);
}

static void create_a_busy_cq(void)
{
	struct cq *cq = cq_create(IBAL_CQ_DISPATCH);
	struct qp *active, *passive;
	bool joined;

	if (!cq)
		return;
	active = create_end(cq);
	passive = create_end(cq);
	joined = active && passive && pair_join(active, passive);
	qp_let_go(active, joined);
	qp_let_go(passive, joined);
	node_put(&cq->node);
}

static void start(struct node *node)
{
	struct qp *qp = (struct qp *)node;

	/* On iWARP the end that connected must send first. */
	if (!qp->sends.outstanding && qp->by_address == qp->connected && qp->is_active)
		fill(qp);
}

/*
 * Workers only start the handlers. Teardown is not promised to keep up with MRs that other threads
 * create.
 */
static void start_handlers(void)
{
	if (table_reserve(&qps)) {
		create_a_busy_cq();
		table_unreserve(&qps);
	}
	table_with(&qps, start);
	idle();
}

static const struct action actions[] = { { 1, start_handlers }, { 0, NULL } };

SCENARIO(.name = "hot", .summary = "an MR for each request, made by the handlers of busy CQs",
	 .flags = NEEDS_PAIRS | UNDISTURBED | LONG_ROUNDS, .actions = actions, .begin = begin);
