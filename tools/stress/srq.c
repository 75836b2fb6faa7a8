/* Shared receive queues. */
#include <stdlib.h>

#include "tools/stress/fabric.h"

static void finish(struct node *node)
{
	struct srq *srq = (struct srq *)node;

	queue_finish(&srq->receives);
	free(srq->memory);
}

struct kind srqs = {
	.name = "srq",
	.size = sizeof(struct srq),
	.table_size = 2,
	.limit = 8,
	.finish = finish,
};

/* It also runs while the SRQ is live, for each closing QP, so calls may overlap. */
static void on_reclaim(const struct ibv_wc *wc, int count, void *context)
{
	struct srq *srq = node_check(context);

	for (int i = 0; i < count; i++) {
		struct request *request = request_find(&wc[i]);

		if (request->lane->queue != &srq->receives)
			fail("an SRQ's on_reclaim got another queue's request");
		complete(NULL, request, &wc[i]);
	}
	tally(TALLY_RECLAIMED, (uint64_t)count);
}

static void on_event(ibal_obj_t obj, const struct ibal_event *event, void *context)
{
	struct srq *srq = callback_enter(context, obj);

	if (event->type == IBAL_EVENT_VERBS && event->verbs == IBV_EVENT_SRQ_LIMIT_REACHED &&
	    srq->ready)
		post_shared_receives(srq);
	inject_action();
	callback_leave(&srq->node);
}

static void create(void)
{
	struct ibal_srq_attr attr = { .on_reclaim = on_reclaim, .on_event = on_event };
	struct srq *srq = node_new(&srqs, &attr.obj);
	struct node *node = &srq->node;

	srq->pd.obj = pd_pick();
	srq->depth = 8 + random_below(LANES * LANE_DEPTH - 8);
	srq->memory = allocate(QUEUE_BYTES);
	queue_init(&srq->receives, node, srq->memory, false);
	attr.cap = (struct ibv_srq_attr){ .max_wr = srq->depth, .max_sge = 2 };
	if (!node_needs(node, srq->pd.obj)) {
		node_abandon(node);
		return;
	}
	if (!node_born(node, ibal_srq_create(srq->pd, &attr, &node->handle.srq), "ibal_srq_create"))
		return;
	if (memory_register(node, srq->pd, srq->memory, QUEUE_BYTES, &srq->lkey, NULL)) {
		srq->ready = true;
		table_add(node);
	} else {
		node_destroy(node);
	}
	node_put(node);
}

ibal_obj_t srq_pick(void)
{
	if (table_has_room(&srqs))
		create();
	return table_pick(&srqs);
}

static void work(struct node *node)
{
	struct srq *srq = (struct srq *)node;

	post_shared_receives(srq);
	if (one_in(16))
		succeeded(ibal_srq_arm(node->handle.srq, random_below(srq->depth)), "ibal_srq_arm");
}

void work_an_srq(void)
{
	table_with(&srqs, work);
}
