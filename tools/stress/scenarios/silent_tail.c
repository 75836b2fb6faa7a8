/*
 * A worker posts unsignaled writes under signal_every, then stops posting and waits: for room, for
 * an MR to close, or for the QP to end. It hangs unless the library finds out that those last
 * writes have finished.
 */
#include "tools/stress/fabric.h"

#define MAX_DEPTH 6
#define MAX_TAILS 8
#define MAX_TAIL_LENGTH 12

static void on_event(struct qp *qp, const struct ibal_event *event)
{
	atomic_bool *writable = qp->plan.user;

	if (event->type == IBAL_EVENT_WRITABLE)
		*writable = true;
}

static struct qp *create_end(const struct cq *cq, atomic_bool *writable)
{
	static const struct role role = { .on_event = on_event };
	const struct qp_plan plan = {
		.pd = pd_pick(),
		.send_cq = cq->node.handle.obj,
		.recv_cq = cq->node.handle.obj,
		.send_depth = 2 + random_below(MAX_DEPTH - 1),
		.recv_depth = LANE_DEPTH,
		.selective = true,
		.signal_every = random_signal_interval(),
		.role = &role,
		.user = writable,
	};

	return qp_create(&plan);
}

/* Posts one write, or a write and a read that checks it. False if the QP takes no more. */
static bool post_patiently(struct qp *qp, bool read_back, ibal_obj_t *mr)
{
	atomic_bool *writable = qp->plan.user;

	while (!qp->ended && !world.over) {
		int err;

		*writable = false;
		err = read_back ? post_send(qp, OP_WRITE_AND_READ_BACK) : post_silent_write(qp, mr);
		if (err != -EAGAIN && err != -ENOBUFS)
			return !err;
		/* The ledger has no room for a read behind so many silent writes. */
		read_back = read_back && err == -EAGAIN;
		do
			idle();
		while (err == -EAGAIN && !*writable && !qp->ended);
	}
	return false;
}

static bool leave_a_tail(struct qp *qp)
{
	ibal_obj_t mr = 0;

	for (unsigned i = random_below(MAX_TAIL_LENGTH); i; i--)
		if (!post_patiently(qp, false, NULL))
			return false;
	if (!post_patiently(qp, one_in(3), one_in(2) ? &mr : NULL))
		return false;
	if (mr)
		expect(ibal_destroy_wait(mr, -1), 0, "ibal_destroy_wait");
	return true;
}

static void end_and_count(struct qp *qp)
{
	const struct ibv_qp_attr attr = { .qp_state = IBV_QPS_ERR };
	struct ibal_qp_counters counters;

	if (!succeeded(ibal_qp_modify(qp->node.handle.qp, &attr, IBV_QP_STATE), "ibal_qp_modify"))
		return;
	while (!qp->ended)
		idle();
	expect(ibal_qp_get_counters(qp->node.handle.qp, &counters), 0, "ibal_qp_get_counters");
	qp_require(qp, counters.sends_returned == counters.sends_posted,
		   "it ended with silent sends still outstanding");
}

static void use_pair(struct qp *active, struct qp *passive)
{
	if (!pair_join(active, passive))
		return;
	while (!active->knows_peer && !active->ended)
		idle();
	for (unsigned i = 1 + random_below(MAX_TAILS); i && leave_a_tail(active); i--)
		continue;
	qp_require(active, !active->ended || !nothing_may_end(),
		   "it ended although nothing disturbed it");
	if (one_in(2))
		end_and_count(active);
}

static void run_a_pair(void)
{
	struct cq *cq = kind_has_room(&qps) ? cq_create(IBAL_CQ_DISPATCH) : NULL;
	atomic_bool writable[2] = { false, false };
	struct qp *active, *passive;

	if (!cq) {
		idle();
		return;
	}
	active = create_end(cq, &writable[0]);
	passive = create_end(cq, &writable[1]);
	if (active && passive)
		use_pair(active, passive);
	qp_let_go(active, false);
	qp_let_go(passive, false);
	cq_destroy_and_wait(cq);
}

static const struct action actions[] = { { 1, run_a_pair }, { 0, NULL } };

SCENARIO(.name = "silent-tail", .summary = "waits that hang if a silent tail is left unresolved",
	 .flags = NEEDS_PAIRS | UNDISTURBED, .actions = actions);
