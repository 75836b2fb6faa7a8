/*
 * Message exchanges that are driven only by callbacks. No thread polls, so a single lost wake-up,
 * completion or IBAL_EVENT_WRITABLE stalls an exchange for ever, and the watchdog reports it.
 */
#include "tools/stress/fabric.h"

/* Well under LANE_DEPTH, so that the queue is full before the ledger is. */
#define MAX_DEPTH 3

struct side {
	pthread_mutex_t lock;
	unsigned writes_due;
	bool message_due;
	struct exchange *exchange;
};

struct exchange {
	struct side sides[2];
	atomic_int turns_left;
	atomic_bool broken;
};

/* A turn is some writes, which need no receives at the peer, and then a message. */
static void advance(struct qp *qp, bool new_turn)
{
	struct side *side = qp->plan.user;
	int err = 0;

	pthread_mutex_lock(&side->lock);
	if (new_turn) {
		side->writes_due = one_in(2) ? random_below(3 * MAX_DEPTH) : 0;
		side->message_due = true;
	}
	while (side->message_due && !err) {
		err = post_send(qp, side->writes_due ? OP_WRITE : OP_SEND);
		if (!err && side->writes_due)
			side->writes_due--;
		else if (!err)
			side->message_due = false;
	}
	pthread_mutex_unlock(&side->lock);
	qp_require(qp, err != -ENOBUFS, "it accepted more sends than its depth");
	if (err && err != -EAGAIN)
		side->exchange->broken = true;
}

static void on_batch(struct qp *qp, unsigned messages)
{
	struct side *side = qp->plan.user;

	if (mix.stalls && one_in(mix.stalls))
		stall();
	if (!messages)
		return;
	refill(qp);
	/* Only an injected fault leaves the queue empty. */
	if (!qp->receives.outstanding)
		side->exchange->broken = true;
	if (atomic_fetch_sub(&side->exchange->turns_left, 1) > 1)
		advance(qp, true);
}

static void on_event(struct qp *qp, const struct ibal_event *event)
{
	struct side *side = qp->plan.user;

	if (event->type == IBAL_EVENT_DISCONNECTED) {
		qp_require(qp, !nothing_may_end() || side->exchange->turns_left <= 0,
			   "it ended in the middle of an exchange that nothing disturbed");
		side->exchange->broken = true;
	} else if (event->type != IBAL_EVENT_VERBS) {
		advance(qp, false);
	}
}

static const struct role role = { .on_batch = on_batch, .on_event = on_event };

static struct qp *create_end(struct side *side, const struct cq *cq)
{
	struct qp_plan plan = {
		.pd = pd_pick(),
		.send_cq = cq->node.handle.obj,
		.recv_cq = cq->node.handle.obj,
		.send_depth = 1 + random_below(MAX_DEPTH),
		.recv_depth = LANE_DEPTH,
		.role = &role,
		.user = side,
	};

	pthread_mutex_init(&side->lock, NULL);
	return qp_create(&plan);
}

static void run_traffic(struct exchange *exchange, struct qp *active, struct qp *passive)
{
	if (!active->receives.outstanding || !passive->receives.outstanding ||
	    !pair_join(active, passive))
		return;
	while (active->by_address && !active->knows_peer && !exchange->broken)
		idle();
	advance(active, true);
	while (exchange->turns_left > 0 && !exchange->broken)
		idle();
}

void exchange_messages(void)
{
	struct exchange exchange = { .turns_left = 1 + (int)random_below(32) };
	struct qp *ends[2] = { NULL, NULL };
	struct cq *cq;

	cq = kind_has_room(&qps) ? cq_create(one_in(2) ? IBAL_CQ_DISPATCH : IBAL_CQ_POLL) : NULL;
	if (!cq) {
		idle();
		return;
	}
	for (unsigned i = 0; i < 2; i++) {
		exchange.sides[i].exchange = &exchange;
		ends[i] = create_end(&exchange.sides[i], cq);
	}
	if (ends[0] && ends[1])
		run_traffic(&exchange, ends[0], ends[1]);
	exchange.turns_left = 0;
	qp_let_go(ends[0], false);
	qp_let_go(ends[1], false);
	/*
	 * Wait, because the exchange is on this stack. That also tests for a waiter's lost wake-up.
	 */
	cq_destroy_and_wait(cq);
}
