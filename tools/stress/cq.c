/* Completion queues, in their three modes. */
#include "tools/stress/fabric.h"

#define MAX_POLL 8

/* Read-locked from a poll outside on_notify until the ledger has recorded its completions. */
static pthread_rwlock_t bare_polls = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;

void await_bare_polls(void)
{
	pthread_rwlock_wrlock(&bare_polls);
	pthread_rwlock_unlock(&bare_polls);
}

static void finish(struct node *node)
{
	pthread_mutex_destroy(&((struct cq *)node)->poll_lock);
}

struct kind cqs = {
	.name = "cq",
	.size = sizeof(struct cq),
	.table_size = 4,
	.limit = 32,
	.finish = finish,
};

void cq_handler_enter(struct cq *cq)
{
	if (atomic_exchange_explicit(&cq->in_handler, true, memory_order_relaxed))
		fail("two handlers of cq %#llx overlap", (unsigned long long)cq->node.handle.obj);
}

void cq_handler_leave(struct cq *cq)
{
	atomic_store_explicit(&cq->in_handler, false, memory_order_relaxed);
}

static bool replace_member(struct cq *cq, ibal_obj_t from, ibal_obj_t to)
{
	unsigned i = 0;

	pthread_mutex_lock(&cq->poll_lock);
	while (i < MAX_CQ_MEMBERS && cq->members[i] != from)
		i++;
	if (i < MAX_CQ_MEMBERS)
		cq->members[i] = to;
	pthread_mutex_unlock(&cq->poll_lock);
	return i < MAX_CQ_MEMBERS;
}

bool cq_join(struct cq *cq, ibal_obj_t qp)
{
	return replace_member(cq, 0, qp);
}

void cq_leave(struct cq *cq, ibal_obj_t qp)
{
	replace_member(cq, qp, 0);
}

/* Unlocks before calling the QPs' on_batch, which may poll this CQ or add a QP to it. */
static void poll_and_unlock(struct cq *cq, bool bare)
{
	int room = 1 + (int)random_below(MAX_POLL), count;
	struct ibv_wc wc[MAX_POLL];
	struct qp *owners[MAX_POLL];
	bool messages[MAX_POLL];

	if (bare)
		pthread_rwlock_rdlock(&bare_polls);
	count = ibal_cq_poll(cq->node.handle.cq, room, wc);
	if (!succeeded(count, "ibal_cq_poll"))
		count = 0;
	if (count > room)
		fail("ibal_cq_poll() gave %d entries where %d fit", count, room);
	for (int i = 0; i < count; i++)
		owners[i] = complete_polled(&wc[i], &messages[i]);
	if (bare)
		pthread_rwlock_unlock(&bare_polls);
	pthread_mutex_unlock(&cq->poll_lock);
	for (int i = 0; i < count; i++)
		if (owners[i] && owners[i]->plan.role->on_batch)
			owners[i]->plan.role->on_batch(node_check(owners[i]), messages[i]);
}

/* Deliberately leaves completions in the CQ: arming must then raise another notification. */
static void on_notify(ibal_cq_t handle, void *context)
{
	struct cq *cq = callback_enter(context, handle.obj);

	cq_handler_enter(cq);
	if (group_is_mine(cq->group)) {
		pthread_mutex_lock(&cq->poll_lock);
		poll_and_unlock(cq, false);
		inject_action();
		if (!succeeded(ibal_cq_arm(handle, false), "ibal_cq_arm") && !options.faults)
			fail("arming a CQ in its own on_notify was refused: %s", ibal_last_error());
	}
	cq_handler_leave(cq);
	callback_leave(&cq->node);
}

static void on_event(ibal_obj_t obj, const struct ibal_event *event, void *context)
{
	struct node *node = callback_enter(context, obj);

	if (!options.faults && event->type == IBAL_EVENT_VERBS && event->verbs == IBV_EVENT_CQ_ERR)
		fail("cq %#llx overran", (unsigned long long)obj);
	inject_action();
	callback_leave(node);
}

struct cq *cq_create(enum ibal_cq_mode mode)
{
	struct ibal_cq_attr attr = {
		.mode = mode,
		.size = one_in(4) ? 64 : 512,
		.on_notify = mode == IBAL_CQ_POLL ? on_notify : NULL,
		.on_event = on_event,
		.single_threaded = mix.single_threaded && !one_in(8),
	};
	struct cq *cq = node_new(&cqs, &attr.obj);
	struct node *node = &cq->node;

	cq->mode = mode;
	cq->group = attr.single_threaded ? group_pick() : 0;
	pthread_mutex_init(&cq->poll_lock, NULL);
	if (!node_needs(node, world.dev.obj)) {
		node_abandon(node);
		return NULL;
	}
	if (!node_born(node, ibal_cq_create(world.dev, &attr, &node->handle.cq), "ibal_cq_create"))
		return NULL;
	if (mode == IBAL_CQ_POLL)
		succeeded(ibal_cq_arm(node->handle.cq, false), "ibal_cq_arm");
	return cq;
}

void cq_destroy_and_wait(struct cq *cq)
{
	const ibal_obj_t handle = cq->node.handle.obj;

	node_put(&cq->node);
	expect(ibal_destroy_wait(handle, -1), 0, "ibal_destroy_wait");
}

ibal_obj_t cq_pick(void)
{
	enum ibal_cq_mode mode;
	struct cq *cq;

	do
		mode = random_below(IBAL_CQ_POLL + 1);
	while (!(mix.modes & 1U << mode));
	cq = table_has_room(&cqs) ? cq_create(mode) : NULL;
	if (cq) {
		table_add(&cq->node);
		node_put(&cq->node);
	}
	return table_pick(&cqs);
}

/*
 * Outside on_notify the poller must have a reference to each QP. A QP that is closing refuses one,
 * but then yields no completions either.
 */
static void poll_with_references(struct cq *cq)
{
	struct node *held[MAX_CQ_MEMBERS];

	if (pthread_mutex_trylock(&cq->poll_lock))
		return;
	for (unsigned i = 0; i < MAX_CQ_MEMBERS; i++)
		held[i] = node_get(cq->members[i]);
	poll_and_unlock(cq, true);
	for (unsigned i = 0; i < MAX_CQ_MEMBERS; i++)
		if (held[i])
			node_put(held[i]);
}

static void process(ibal_cq_t cq)
{
	int budget = 1 + (int)random_below(16), count = ibal_cq_process(cq, budget);

	if (succeeded(count, "ibal_cq_process") && count > budget)
		fail("ibal_cq_process() delivered %d on a budget of %d", count, budget);
}

static void work(struct node *node)
{
	struct cq *cq = (struct cq *)node;

	if (!group_is_mine(cq->group))
		return;
	if (cq->mode != IBAL_CQ_POLL)
		process(node->handle.cq);
	else if (one_in(4))
		succeeded(ibal_cq_arm(node->handle.cq, one_in(4)), "ibal_cq_arm");
	else
		poll_with_references(cq);
}

void work_a_cq(void)
{
	struct ibal_cq_info info;
	ibal_cq_t cq;

	/* Only a CQ's context says which thread owns it. */
	if (mix.single_threaded || one_in(2)) {
		table_with(&cqs, work);
		return;
	}
	/* Take no pin or reference, so that only the call's own pin protects it from a destroy. */
	cq.obj = table_pick(&cqs);
	if (cq.obj && succeeded(ibal_cq_get_info(cq, &info), "ibal_cq_get_info") &&
	    info.mode != IBAL_CQ_POLL)
		process(cq);
}
