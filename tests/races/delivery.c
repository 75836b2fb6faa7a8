/* A deliverer stalls, and other threads post, process, arm and destroy round it. */
#include "tests/races/trap.h"

#define DEPTH 16

static struct queue *queue_in(struct rig *rig, enum ibal_cq_mode mode)
{
	return rig_cq(rig, &(struct ibal_cq_attr){ .mode = mode });
}

static struct pair pair_on(struct rig *rig, const struct queue *of_a, const struct queue *of_b)
{
	struct ibal_qp_attr attr = { .send_cq = of_a->cq, .cap.max_send_wr = DEPTH };
	struct pair pair = { rig_qp(rig, &attr),
			     rig_qp(rig, &(struct ibal_qp_attr){ .send_cq = of_b->cq }) };

	rig_join(pair.a, pair.b);
	return pair;
}

static void process(void *queue)
{
	process_into_trap(queue);
}

static void dispatch(void *rig)
{
	dispatch_into_trap(rig);
}

/* The rig's ledger fails the test if an id comes twice, early or never. */
static void stall_and_wrap(enum ibal_log_level level)
{
	struct rig *rig = rig_open(&(struct ibal_attr){ .log_level = level });
	struct queue *queue = queue_in(rig, IBAL_CQ_MANUAL);
	struct pair pair = pair_on(rig, queue, rig->queue);
	const size_t room = DEPTH + 1;

	queue->by_hand = true;
	for (int i = 0; i < 3 * DEPTH; i++)
		require_ok(end_recv(pair.b, 64));
	for (int i = 0; i < 3; i++)
		require_ok(end_send(pair.a, 8));
	await_recv(pair.b, 2);

	trap(HOOK_BATCH_TAKEN, pair.a->qp.obj, process, queue);
	/* Once the first entry has been handed out, its room is used again. */
	while (pair.a->sends.posted < room) {
		require_eq(ibal_cq_process(queue->cq, DEPTH), 0);
		require_ok(end_send(pair.a, 8));
		await_recv(pair.b, pair.a->sends.posted - 1);
	}
	require_fails(end_send(pair.a, 8), EAGAIN);
	require_eq(ibal_cq_process(queue->cq, DEPTH), 0);
	require_eq(pair.a->sends.returned, 0);
	trap_release();

	queue->by_hand = false;
	for (size_t i = 0; i < room; i++)
		require_eq(await_send(pair.a, i)->wc.wr_id, i);
	rig_settle();
	require_eq(pair.a->sends.returned, room);
	rig_close(rig);
}

TEST(a_ring_that_wraps_round_a_stalled_deliverer_reports_each_send_once)
{
	/* A traced QP's results are copied out. Others stay where they lie. */
	stall_and_wrap(IBAL_LOG_TRACE);
	stall_and_wrap(IBAL_LOG_ERROR);
}

static void send_and_dispatch(void *argument)
{
	struct end *end = argument;

	require_ok(end_send(end, 8));
	dispatch_into_trap(end->watch.rig);
}

/* Only a's CQ is processed meanwhile, and only as far as the device needs. */
static void send_unseen(struct pair pair)
{
	size_t index = pair.a->sends.posted;

	require_ok(end_send(pair.a, 8));
	await_send(pair.a, index);
}

TEST(a_completion_between_the_last_poll_and_the_arming_is_not_lost)
{
	struct rig *rig = rig_open(NULL);
	struct queue *queue = queue_in(rig, IBAL_CQ_DISPATCH);
	struct pair pair = pair_on(rig, queue_in(rig, IBAL_CQ_MANUAL), queue);

	require_ok(end_recv(pair.b, 64));
	require_ok(end_recv(pair.b, 64));
	rig_settle();
	trap(HOOK_CQ_ARMING, queue->cq.obj, send_and_dispatch, pair.a);
	require_eq(pair.b->recvs.returned, 1);
	send_unseen(pair);
	trap_release();
	await_recv(pair.b, 1);
	rig_close(rig);
}

static void arm(void *argument)
{
	struct queue *queue = argument;

	require_ok(ibal_cq_arm(queue->cq, false));
	dispatch_into_trap(queue->watch.rig);
}

TEST(a_completion_that_races_with_the_users_arming_raises_the_notice)
{
	struct rig *rig = rig_open(NULL);
	struct queue *queue = queue_in(rig, IBAL_CQ_POLL);
	struct pair pair = pair_on(rig, queue_in(rig, IBAL_CQ_MANUAL), queue);

	queue->by_hand = true;
	require_ok(end_recv(pair.b, 64));
	rig_settle();
	trap(HOOK_CQ_ARMING, queue->cq.obj, arm, queue);
	send_unseen(pair);
	trap_release();
	while (!queue->notified)
		rig_step();
	rig_settle();
	require_eq(queue->notified, 1);
	rig_close(rig);
}

static void process_all(void *argument)
{
	struct queue *queue = argument;

	while (ibal_cq_process(queue->cq, 1) == 0)
		;
}

/* The dispatcher finds the CQ taken, and must not forget the entry that woke it. */
TEST(a_completion_that_comes_while_another_thread_delivers_is_not_lost)
{
	struct rig *rig = rig_open(NULL);
	struct queue *queue = queue_in(rig, IBAL_CQ_DISPATCH);
	struct pair pair = pair_on(rig, queue_in(rig, IBAL_CQ_MANUAL), queue);

	require_ok(end_recv(pair.b, 64));
	require_ok(end_recv(pair.b, 64));
	rig_settle();
	require_ok(end_send(pair.a, 8));
	trap(HOOK_BATCH_TAKEN, pair.b->qp.obj, process_all, queue);
	send_unseen(pair);
	rig_settle();
	trap_release();
	await_recv(pair.b, 1);
	rig_close(rig);
}

TEST(an_mr_outlasts_a_request_that_has_left_the_queue_but_not_its_handler)
{
	struct rig *rig = rig_open(NULL);
	struct pair pair = pair_on(rig, queue_in(rig, IBAL_CQ_MANUAL), rig->queue);
	struct buffer *buffer = rig_buffer(rig, 64);
	struct ibv_sge sge = buffer_sge(buffer, 0, 64);

	require_ok(end_post_recv(pair.b, &(struct ibv_recv_wr){ .sg_list = &sge, .num_sge = 1 }));
	require_ok(end_send(pair.a, 8));
	trap(HOOK_BATCH_TAKEN, pair.b->qp.obj, dispatch, rig);
	/* The record that named the MR is free, and may be written over. */
	for (int i = 0; i < 128; i++)
		require_ok(end_recv(pair.b, 64));
	require_fails(ibal_destroy_wait(buffer->mr.obj, 20), ETIMEDOUT);
	trap_release();
	await_destroyed(&buffer->watch);
	rig_close(rig);
}
