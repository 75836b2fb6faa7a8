/*
 * A CQ or a QP is destroyed while a completion is on its way to the user. At each step of that
 * way, the callback runs on a whole object or does not run.
 */
#include "tests/races/trap.h"

/* b receives on a CQ of its own. */
struct scene {
	struct rig *rig;
	struct queue *queue;
	struct end *a, *b;
	atomic_uint calls;
};

static void use_everything(struct scene *scene)
{
	struct ibal_qp_info info;

	require_ok(ibal_qp_get_info(scene->b->qp, &info));
	require_gt(ibal_qp_native(scene->b->qp)->send_cq->cqe, 0);
	require_ok(end_recv(scene->b, 64));
	scene->calls++;
}

static void use_qp(struct end *end, const struct ibv_wc *wc, int count)
{
	require_eq(count, 1);
	require_eq(wc->status, IBV_WC_SUCCESS);
	use_everything(end->watch.user);
}

static void use_cq(struct queue *queue)
{
	struct scene *scene = queue->watch.user;
	struct ibal_cq_info info;

	require_ok(ibal_cq_get_info(queue->cq, &info));
	scene->calls++;
}

static void open_scene(struct scene *scene, enum ibal_cq_mode mode, const struct ibal_attr *attr)
{
	struct rig *rig = rig_open(attr);

	scene->rig = rig;
	scene->calls = 0;
	scene->queue = rig_cq(rig, &(struct ibal_cq_attr){ .mode = mode });
	scene->a = rig_qp(rig, NULL);
	scene->b = rig_qp(rig, &(struct ibal_qp_attr){ .recv_cq = scene->queue->cq });
	rig_join(scene->a, scene->b);
	scene->queue->by_hand = true;
	scene->queue->watch.user = scene->b->watch.user = scene;
	scene->queue->on_notify = use_cq;
	scene->b->on_completion = use_qp;
	require_ok(end_recv(scene->b, 64));
	if (mode == IBAL_CQ_POLL)
		require_ok(ibal_cq_arm(scene->queue->cq, false));
	rig_settle();
}

static void send_and_dispatch(void *argument)
{
	struct scene *scene = argument;

	require_ok(end_send(scene->a, 8));
	dispatch_into_trap(scene->rig);
}

enum subject {
	THE_CQ,
	THE_QP
};

static ibal_obj_t handle_of(const struct scene *scene, enum subject subject)
{
	return subject == THE_CQ ? scene->queue->cq.obj : scene->b->qp.obj;
}

/* Stops the dispatcher at a point of one object, and destroys the same or the other. */
static void race_once(enum ibal_cq_mode mode, const struct ibal_attr *attr, enum hook_point point,
		      enum subject stopped, enum subject destroyed, unsigned calls)
{
	struct scene scene;

	open_scene(&scene, mode, attr);
	trap(point, handle_of(&scene, stopped), send_and_dispatch, &scene);
	require_ok(ibal_destroy(handle_of(&scene, destroyed)));
	/*
	 * Teardown goes as far as it can, unless the stopped thread has a lock that it needs: the
	 * provider's at the event's hook, or the CQ's while a QP is being admitted.
	 */
	if (point != HOOK_CQ_EVENT && (stopped == THE_CQ || calls))
		rig_settle();
	if (calls)
		require(!scene.b->watch.closing && !scene.queue->watch.closing);
	trap_release();

	require_ok(ibal_destroy_wait(scene.queue->cq.obj, -1));
	require_eq(scene.calls, calls);
	require_eq(scene.b->recvs.returned - scene.b->recvs.reclaimed, calls);
	rig_close(scene.rig);
}

static void race(enum ibal_cq_mode mode, enum hook_point point, enum subject stopped,
		 enum subject destroyed, unsigned calls)
{
	for (int traced = 0; traced < 2; traced++) {
		struct ibal_attr attr = { .log_level = traced ? IBAL_LOG_TRACE : IBAL_LOG_ERROR };

		race_once(mode, &attr, point, stopped, destroyed, calls);
		/* A counted pin that has been recorded has succeeded. */
		attr.counted_pins = true;
		if (point != HOOK_PIN_RECORDED)
			race_once(mode, &attr, point, stopped, destroyed, calls);
	}
}

TEST(a_cq_destroyed_after_its_event_was_read_calls_nobody)
{
	race(IBAL_CQ_POLL, HOOK_CQ_EVENT, THE_CQ, THE_CQ, 0);
	race(IBAL_CQ_DISPATCH, HOOK_CQ_EVENT, THE_CQ, THE_CQ, 0);
}

TEST(a_cq_destroyed_just_before_the_dispatcher_takes_hold_calls_nobody)
{
	race(IBAL_CQ_POLL, HOOK_TASK_TAKEN, THE_CQ, THE_CQ, 0);
	race(IBAL_CQ_DISPATCH, HOOK_TASK_TAKEN, THE_CQ, THE_CQ, 0);
}

TEST(a_cq_destroyed_while_the_dispatcher_takes_hold_calls_nobody)
{
	race(IBAL_CQ_POLL, HOOK_PIN_CHECKED, THE_CQ, THE_CQ, 0);
	race(IBAL_CQ_POLL, HOOK_PIN_RECORDED, THE_CQ, THE_CQ, 0);
	race(IBAL_CQ_DISPATCH, HOOK_PIN_CHECKED, THE_CQ, THE_CQ, 0);
	race(IBAL_CQ_DISPATCH, HOOK_PIN_RECORDED, THE_CQ, THE_CQ, 0);
}

TEST(a_qp_destroyed_before_it_is_admitted_gets_its_completion_by_reclaim)
{
	for (enum subject destroyed = THE_CQ; destroyed <= THE_QP; destroyed++) {
		race(IBAL_CQ_DISPATCH, HOOK_PIN_CHECKED, THE_QP, destroyed, 0);
		race(IBAL_CQ_DISPATCH, HOOK_PIN_RECORDED, THE_QP, destroyed, 0);
	}
}

TEST(a_handler_that_was_admitted_runs_on_a_whole_qp)
{
	for (enum subject destroyed = THE_CQ; destroyed <= THE_QP; destroyed++)
		race(IBAL_CQ_DISPATCH, HOOK_BATCH_TAKEN, THE_QP, destroyed, 1);
}

static void destroy_neighbour(struct end *end, const struct ibv_wc *wc, int count)
{
	struct end *neighbour = end->watch.user;

	(void)wc;
	(void)count;
	require_ok(ibal_destroy(end->qp.obj));
	require_ok(ibal_destroy(neighbour->qp.obj));
}

TEST(destroy_in_a_handler_returns_the_rest_of_the_batch)
{
	struct rig *rig = rig_open(NULL);
	struct queue *queue = rig_cq(rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_MANUAL });
	struct ibal_qp_attr attr = { .recv_cq = queue->cq };
	struct end *senders[2], *receivers[2];
	int delivered;

	for (int i = 0; i < 2; i++) {
		senders[i] = rig_qp(rig, NULL);
		receivers[i] = rig_qp(rig, &attr);
		rig_join(senders[i], receivers[i]);
	}
	queue->by_hand = true;
	/* The entries of the two QPs alternate in the CQ. */
	for (size_t i = 0; i < 8; i++) {
		receivers[i % 2]->watch.user = receivers[1 - i % 2];
		receivers[i % 2]->on_completion = destroy_neighbour;
		require_ok(end_recv(receivers[i % 2], 64));
		require_ok(end_send(senders[i % 2], 8));
		await_send(senders[i % 2], i / 2);
	}
	delivered = ibal_cq_process(queue->cq, 100);
	require_ge(delivered, 1);
	require_le(delivered, 4);
	await_destroyed(&receivers[0]->watch);
	await_destroyed(&receivers[1]->watch);
	require_eq(receivers[0]->recvs.reclaimed + receivers[1]->recvs.reclaimed, 8 - delivered);
	for (size_t i = 0; i < 8; i++)
		require_eq(await_recv(receivers[i % 2], i / 2)->wc.status, IBV_WC_SUCCESS);
	rig_close(rig);
}
