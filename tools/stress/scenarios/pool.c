/*
 * Receive pools. A message is sent only when the pool's own counter shows a posted receive, so a
 * missed refill stalls the exchange for ever. Handlers set buffers aside, and any worker releases
 * them.
 */
#include <stdlib.h>

#include "tools/stress/fabric.h"

#define MAX_SET_ASIDE 64
#define MAX_DEPTH 12

struct pool {
	struct node node;
	uint32_t depth;
	ibal_srq_t srq;
	atomic_uint held, received;
};

struct taken {
	struct pool *pool;
	struct ibal_buffer buffer;
	uint32_t salt;
};

static struct taken *_Atomic set_aside[MAX_SET_ASIDE];

static void finish(struct node *node)
{
	if (((struct pool *)node)->held)
		fail("a pool was destroyed while one of its buffers was held");
}

static struct kind pools = { .name = "pool", .size = sizeof(struct pool), .finish = finish };

static ibal_pool_t handle_of(struct pool *pool)
{
	return (ibal_pool_t){ ((struct node *)node_check(pool))->handle.obj };
}

static void release(struct taken *taken)
{
	ibal_pool_t handle;

	if (!taken)
		return;
	handle = handle_of(taken->pool);
	if (payload_check(taken->buffer.data, taken->buffer.length).salt != taken->salt)
		fail("a buffer that was held got another message");
	taken->pool->held--;
	expect(ibal_pool_release(handle, taken->buffer.id), 0, "ibal_pool_release");
	if (one_in(16) && !ibal_pool_release(handle, taken->buffer.id))
		fail("a pool accepted a second release of a buffer");
	free(taken);
}

static void release_set_aside(unsigned count)
{
	for (unsigned at = random_below(MAX_SET_ASIDE); count--; at++)
		release(atomic_exchange(&set_aside[at % MAX_SET_ASIDE], NULL));
}

static void receive(struct pool *pool, const struct ibv_wc *wc)
{
	struct ibal_buffer buffer;
	struct taken *taken;
	int err = ibal_pool_take(handle_of(pool), wc, &buffer);

	if (err != -ESTALE)
		expect(err, wc->status == IBV_WC_SUCCESS ? 0 : -EIO, "ibal_pool_take");
	if (err)
		return;
	pool->held++;
	taken = allocate(sizeof(*taken));
	*taken = (struct taken){ pool, buffer, payload_check(buffer.data, buffer.length).salt };
	release(one_in(2) ? taken
			  : atomic_exchange(&set_aside[random_below(MAX_SET_ASIDE)], taken));
	pool->received++;
}

static void on_completion(ibal_qp_t handle, const struct ibv_wc *wc, int count, void *context)
{
	struct qp *qp = callback_enter(context, handle.obj);

	for (int i = 0; i < count; i++)
		receive(qp->plan.user, &wc[i]);
	tally(TALLY_REQUESTS, (uint64_t)count);
	callback_leave(&qp->node);
}

static void reclaim(const struct ibv_wc *wc, int count, void *pool)
{
	int result = ibal_pool_reclaim(handle_of(pool), wc, count);

	if (result != -ESTALE)
		expect(result, count, "ibal_pool_reclaim");
	tally(TALLY_RECLAIMED, (uint64_t)count);
}

static void on_reclaim(const struct ibv_wc *wc, int count, void *context)
{
	struct qp *qp = teardown_enter(context);

	reclaim(wc, count, qp->plan.user);
	teardown_leave(&qp->node);
}

static void on_event(ibal_obj_t obj, const struct ibal_event *event, void *context)
{
	struct qp *qp = callback_enter(context, obj);

	if (event->type == IBAL_EVENT_DISCONNECTED)
		qp->ended = true;
	callback_leave(&qp->node);
}

static void on_dry(ibal_pool_t handle, void *context)
{
	struct node *node = callback_enter(context, handle.obj);

	release_set_aside(MAX_SET_ASIDE / 4);
	callback_leave(node);
}

static struct pool *create_pool(ibal_obj_t pd)
{
	struct ibal_pool_attr attr = {
		.buffer_size = SLOT_SIZE,
		.buffers = 1 + random_below(2 * MAX_DEPTH),
		.batch = random_below(MAX_DEPTH),
		.on_dry = on_dry,
	};
	struct pool *pool = node_new(&pools, &attr.obj);
	ibal_pool_t handle = { 0 };
	int err = -ESTALE;

	pool->depth = 1 + random_below(MAX_DEPTH);
	if (node_needs(&pool->node, pd))
		err = ibal_pool_create((ibal_pd_t){ pd }, &attr, &handle);
	pool->node.handle.obj = handle.obj;
	if (err != -ESTALE)
		return node_born(&pool->node, err, "ibal_pool_create") ? pool : NULL;
	node_abandon(&pool->node);
	return NULL;
}

static bool attached(int err)
{
	return !(options.faults && err == -ENOTCONN) && succeeded(err, "attaching a pool");
}

static bool share(struct pool *pool, ibal_obj_t pd)
{
	struct ibal_srq_attr attr = {
		.obj = { .context = pool, .owner = pool->node.handle.obj },
		.cap.max_wr = pool->depth,
		.on_reclaim = reclaim,
	};

	return succeeded(ibal_srq_create((ibal_pd_t){ pd }, &attr, &pool->srq),
			 "ibal_srq_create") &&
	       attached(ibal_pool_attach_srq(handle_of(pool), pool->srq));
}

/* Only what pair_join() needs of a struct qp: the pool takes the place of the ledger. */
static struct qp *create_receiver(struct pool *pool, const struct qp_plan *plan)
{
	struct ibal_qp_attr attr = {
		.obj.owner = pool->node.handle.obj,
		.recv_cq.obj = plan->recv_cq,
		.srq = pool->srq,
		.cap.max_send_wr = 1,
		.cap.max_recv_wr = pool->srq.obj ? 0 : pool->depth,
		.port = (uint8_t)options.port,
		.path = chosen_path(),
		.on_completion = on_completion,
		.on_reclaim = on_reclaim,
		.on_event = on_event,
	};
	struct qp *qp = node_new(&qps, &attr.obj);
	int err;

	qp->plan = (struct qp_plan){ .role = plan->role, .user = pool };
	node_needs(&qp->node, pool->node.handle.obj);
	err = ibal_qp_create((ibal_pd_t){ plan->pd }, &attr, &qp->node.handle.qp);
	return node_born(&qp->node, err, "ibal_qp_create") ? qp : NULL;
}

static uint64_t credit(struct pool *pool)
{
	struct ibal_pool_counters counters;
	struct ibal_pool_info info;

	expect(ibal_pool_get_info(handle_of(pool), &info), 0, "ibal_pool_get_info");
	expect(ibal_pool_get_counters(handle_of(pool), &counters), 0, "ibal_pool_get_counters");
	if (info.posted > pool->depth || (counters.refused && !options.faults))
		fail("a pool overfilled its queue of %u", pool->depth);
	if (info.free + info.posted + info.held != info.buffers)
		fail("a pool of %u buffers has %u free, %u posted and %u held", info.buffers,
		     info.free, info.posted, info.held);
	return counters.posted;
}

static void run_traffic(struct pool *pool, struct qp *sender, struct qp *receiver)
{
	unsigned sent = 0, total = random_below(200), awaited = one_in(2) ? total : 0;

	if (!pool->srq.obj &&
	    !attached(ibal_pool_attach_qp(handle_of(pool), receiver->node.handle.qp)))
		return;
	if (!pair_join(sender, receiver))
		return;
	while ((sent < total || pool->received < awaited) && !sender->ended && !receiver->ended) {
		if (sent < total && sent < credit(pool) && !post_send(sender, OP_SEND)) {
			sent++;
			continue;
		}
		release_set_aside(MAX_SET_ASIDE / 4);
		idle();
	}
}

static void use_pool(struct pool *pool, const struct qp_plan *plan)
{
	struct qp *sender = qp_create(plan), *receiver = NULL;

	if (sender && (!world.limits.max_srq || one_in(2) || share(pool, plan->pd)))
		receiver = create_receiver(pool, plan);
	if (receiver)
		run_traffic(pool, sender, receiver);
	/* Destroy the queue either through its pool, or before it. */
	if (one_in(2))
		node_destroy(&pool->node);
	qp_let_go(receiver, false);
	qp_let_go(sender, false);
	release_set_aside(MAX_SET_ASIDE / 4);
}

static void run_an_exchange(void)
{
	static const struct role role;
	struct qp_plan plan = { .send_depth = LANE_DEPTH, .recv_depth = 1, .role = &role };
	struct cq *cq = kind_has_room(&qps) ? cq_create(IBAL_CQ_DISPATCH) : NULL;
	struct pool *pool;

	if (!cq) {
		idle();
		return;
	}
	plan.pd = pd_pick();
	plan.send_cq = cq->node.handle.obj;
	plan.recv_cq = cq->node.handle.obj;
	pool = create_pool(plan.pd);
	if (pool) {
		ibal_obj_t handle = pool->node.handle.obj;
		int err;

		use_pool(pool, &plan);
		node_put(&pool->node);
		while ((err = ibal_destroy_wait(handle, 1)) == -ETIMEDOUT)
			release_set_aside(MAX_SET_ASIDE);
		expect(err, 0, "ibal_destroy_wait");
	}
	node_destroy(&cq->node);
	node_put(&cq->node);
}

static const struct action actions[] = { { 1, run_an_exchange }, { 0, NULL } };

SCENARIO(.name = "pool", .summary = "receive pools refilled by handlers and by other threads",
	 .flags = NEEDS_PAIRS | UNDISTURBED, .actions = actions);
