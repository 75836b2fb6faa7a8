#include "tests/explore/scenarios/fabric.h"

#include "tests/explore/scenarios/srq_mode.h"

struct fabric fabric;

static void on_notify(ibal_cq_t cq, void *context)
{
	struct queue *queue = context;
	struct ibal_cq_info info;

	actor_enter(&queue->actor);
	require_eq(queue->handlers++, 0);
	require_ok(ibal_cq_get_info(cq, &info));
	if (queue->when_notified)
		queue->when_notified();
	queue->handlers--;
	explore_post(&queue->notified);
	actor_leave(&queue->actor);
}

static void queue_create(struct queue *queue, enum ibal_cq_mode mode)
{
	struct ibal_cq_attr attr = { .obj = actor_attr(&queue->actor, NULL),
				     .mode = mode,
				     .size = 64,
				     .on_notify = mode == IBAL_CQ_POLL ? on_notify : NULL };

	attr.single_threaded = fabric.single_threaded && queue == &fabric.queue;
	queue->actor.parents[0] = &fabric.device;
	queue->mode = mode;
	require_ok(ibal_cq_create(fabric.dev, &attr, &queue->cq));
	queue->actor.obj = queue->cq.obj;
}

void fabric_open(unsigned threads, const char *device, enum ibal_cq_mode mode)
{
	struct ibal_dev_attr attr = { .obj = actor_attr(&fabric.device, NULL) };

	stage_open(threads, fabric.counted_pins);
	require_ok(ibal_dev_open(stage.al, device, &attr, &fabric.dev));
	fabric.device.obj = fabric.dev.obj;
	require_ok(ibal_pd_create(fabric.dev, NULL, &fabric.pd));
	region_create(&fabric.region);
	queue_create(&fabric.queue, mode);
	queue_create(&fabric.far_queue, IBAL_CQ_MANUAL);
}

/* Every call on the handle must work, whatever other threads do meanwhile. */
static void begin_handler(struct end *end, ibal_obj_t obj)
{
	struct ibal_qp_info info;

	if (end->queue->mode != IBAL_CQ_POLL)
		require_msg(!end->queue->handlers++, "two handlers of one CQ overlap");
	require_eq(obj, end->qp.obj);
	actor_enter(&end->actor);
	require_ok(ibal_qp_get_info(end->qp, &info));
}

static void end_handler(struct end *end, void (*action)(void))
{
	if (action)
		action();
	actor_leave(&end->actor);
	end->queue->handlers -= end->queue->mode != IBAL_CQ_POLL;
}

static void on_completion(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context)
{
	struct end *end = context;

	begin_handler(end, qp.obj);
	require_eq(end->events[IBAL_EVENT_DISCONNECTED], 0);
	request_return(end, wc, count, true);
	end_handler(end, end->when_completed);
}

static void on_event(ibal_obj_t obj, const struct ibal_event *event, void *context)
{
	struct end *end = context;

	begin_handler(end, obj);
	if (event->type <= IBAL_EVENT_DISCONNECTED)
		require(!end->events[event->type] && !end->events[IBAL_EVENT_DISCONNECTED]);
	if (event->type == IBAL_EVENT_DISCONNECTED)
		end->cause = event->status;
	explore_post(&end->events[event->type]);
	end_handler(end, end->when_told);
}

static void on_reclaim(const struct ibv_wc *wc, int count, void *context)
{
	struct end *end = context;

	require_eq(end->actor.closed, 1);
	actor_use(&end->actor);
	/* A poller may have entries in hand that it has yet to enter. */
	request_return(end, wc, count, end->queue->mode != IBAL_CQ_POLL);
	if (end->when_reclaimed)
		end->when_reclaimed();
}

static void on_shared_reclaim(const struct ibv_wc *wc, int count, void *context)
{
	actor_use(context);
	request_return(NULL, wc, count, true);
}

static void on_shared_event(ibal_obj_t obj, const struct ibal_event *event, void *context)
{
	actor_use(context);
	require_eq(obj, fabric.srq.obj);
	if (event->type == IBAL_EVENT_WRITABLE)
		explore_post(&fabric.srq_writable);
}

void shared_create(uint32_t depth)
{
	struct ibal_srq_attr attr = { .obj = actor_attr(&fabric.shared, NULL),
				      .cap.max_wr = depth,
				      .on_reclaim = on_shared_reclaim,
				      .on_event = on_shared_event };

	require_ok(ibal_srq_create(fabric.pd, &attr, &fabric.srq));
	fabric.shared.obj = fabric.srq.obj;
	if (!fabric.loses_buffers && explore_choose(2))
		srq_post_as_on_adapters(fabric.srq);
}

bool end_try_create(struct end *end, struct queue *queue, uint32_t depth)
{
	struct ibal_qp_attr attr = { .obj = actor_attr(&end->actor, NULL),
				     .send_cq = queue->cq,
				     .cap = { depth, depth, 1, 1, 0 },
				     .on_completion = on_completion,
				     .on_reclaim = on_reclaim,
				     .on_event = on_event };

	if (queue == &fabric.queue) {
		attr.srq = fabric.srq;
		attr.selective_signaling = fabric.signal_every;
		attr.signal_every = fabric.signal_every;
	}
	end->queue = queue;
	end->actor.parents[0] = &queue->actor;
	if (unless_stale(ibal_qp_create(fabric.pd, &attr, &end->qp)))
		return true;
	actor_unborn(&end->actor);
	return false;
}

void end_create(struct end *end, struct queue *queue, uint32_t depth)
{
	require(end_try_create(end, queue, depth));
}

void ends_link(struct end *a, struct end *b)
{
	struct ibal_qp_addr addr_a, addr_b;

	require_ok(ibal_qp_get_addr(a->qp, &addr_a));
	require_ok(ibal_qp_get_addr(b->qp, &addr_b));
	require_ok(ibal_qp_link(a->qp, &addr_b));
	require_ok(ibal_qp_link(b->qp, &addr_a));
}

void fabric_link(uint32_t depth)
{
	end_create(&fabric.near, &fabric.queue, depth);
	end_create(&fabric.far, &fabric.far_queue, 8);
	ends_link(&fabric.near, &fabric.far);
}

void fabric_close(void)
{
	stage_close();
	requests_check(NULL);
}
