/*
 * Running a CQ's handlers. One thread at a time has the token to do so. It lets go of the CQ's lock
 * for each callback, so that posting, reaping and the teardown of other QPs go on meanwhile.
 * A QP is admitted before that, since until it is, only the lock keeps its queues in memory.
 */
#include "al/core/class_ext.h"
#include "al/verbs/qp.h"

/* What one run of the task does, before other CQs and teardown have their turn. */
#define TASK_BUDGET 128
#define EVENTS_PER_PASS 64

/* One holding of the token. */
struct turn {
	int budget, delivered;
	uint32_t polls; /* that it may still make */
	bool dry;	/* the last poll emptied the device */
	bool arms;	/* it is the dispatcher's, and must leave the CQ armed */
	bool cut_short;
};

/* If the QP is closing, its teardown hands the entries back. Else there was no memory for a pin. */
static COLD void turn_away(struct turn *turn, struct wq *wq)
{
	if (gate_is_open(wq->handle))
		turn->budget = 0;
	else
		wq->held = true;
	ibal__wq_settle(wq);
}

static ALWAYS_INLINE void call_handler(const struct wq *wq, const struct ibv_wc *wc, int count)
{
	const struct qp *qp = wq->qp;

	if (likely(qp->on_completion))
		qp->on_completion((ibal_qp_t){ wq->handle }, wc, count, qp->context);
}

/* Under the lock again, once the handler has returned. */
static ALWAYS_INLINE void end_loan(struct cq *cq, struct wq *wq, struct pass pass, int count)
{
	wq->lent = false;
	wq_settle(wq);
	pass_leave(pass);
	counter_add(&cq->delivered, (uint64_t)count);
}

static inline void spend(struct turn *turn, int count)
{
	turn->budget -= count;
	turn->delivered += count;
	/* A handler may have posted, and a poll costs far less than an arming and its event. */
	if (turn->arms && count)
		turn->dry = false;
}

static inline size_t batch_of(int budget, uint64_t at_hand)
{
	return min_size(at_hand, min_u32(BATCH, (uint32_t)budget));
}

/* Serves the first of the queues that are ready. */
static void deliver_batch(struct cq *cq, struct turn *turn)
{
	struct wq *wq = container_of(list_pop(&cq->ready), struct wq, ready);
	const uint64_t head = load_relaxed(&wq->head);
	const uint64_t end = head + batch_of(turn->budget, wq->done - head);
	const struct pass pass = pass_for(wq->handle);
	struct ibv_wc wc[BATCH];
	uint64_t addrs[BATCH];
	int count;

	if (unlikely(!pass_admit(pass))) {
		turn_away(turn, wq);
		return;
	}
	wq->lent = true;
	lock_release(&cq->lock);
	test_hook(HOOK_BATCH_ADMITTED, wq->handle);
	count = ibal__wq_take(wq, end, wc, unlikely(wq->qp->tracing) ? addrs : NULL);
	test_hook(HOOK_BATCH_TAKEN, wq->handle);
	if (unlikely(wq->qp->tracing))
		ibal__trace_completions(wq->qp, wc, addrs, count);
	call_handler(wq, wc, count);
	lock_acquire(&cq->lock);
	end_loan(cq, wq, pass, count);
	spend(turn, count);
}

/*
 * With nothing ready: enters what a poll gave in the queues. A run at the front that needs only its
 * wr_ids put back goes straight to its handler. Returns the length of that run.
 */
static ALWAYS_INLINE int deliver_fresh(struct cq *cq, int budget, struct ibv_wc *wc, int count)
{
	const uint64_t place = wc->wr_id >> TOKEN_SEQ_BITS;
	struct wq *wq = likely(place < cq->place_count) ? cq->places[place].wq : NULL;
	struct pass pass;
	int run;

	if (unlikely(!wq || !wq_is_clear(wq) || !pass_admit(pass = pass_for(wq->handle)))) {
		ibal__wq_accept(cq, wc, count);
		return 0;
	}
	run = (int)wq_take_run(wq, wc, batch_of(budget, (uint64_t)count));
	wq->lent = true;
	if (unlikely(run < count))
		ibal__wq_accept(cq, wc + run, count - run);
	if (likely(run)) {
		lock_release(&cq->lock);
		test_hook(HOOK_BATCH_TAKEN, wq->handle);
		call_handler(wq, wc, run);
		lock_acquire(&cq->lock);
	}
	end_loan(cq, wq, pass, run);
	return run;
}

/* Whether a poll with that result has emptied the device. */
static ALWAYS_INLINE bool is_dry(struct cq *cq, int count)
{
	return (unlikely(count < 0) ? ibal__cq_poll_failed(cq) : count) < REAP_BATCH;
}

/* With nothing ready. Returns false if the turn is over. */
static ALWAYS_INLINE bool refill(struct cq *cq, struct turn *turn)
{
	struct ibv_wc wc[REAP_BATCH];
	int count;

	if (turn->dry) {
		if (!turn->arms || load_relaxed(&cq->armed))
			return false;
		lock_release(&cq->lock);
		test_hook(HOOK_CQ_ARMING, ibal_obj_handle(cq));
		ibal__cq_arm_device(cq, false);
		lock_acquire(&cq->lock);
		/* Poll again: an entry from before the arming raises no event. */
		turn->arms = false;
	}
	if (unlikely(!turn->polls--)) {
		turn->cut_short = true;
		return false;
	}
	count = cq_poll_device(cq, wc);
	turn->dry = is_dry(cq, count);
	if (count > 0)
		spend(turn, deliver_fresh(cq, turn->budget, wc, count));
	return true;
}

static ALWAYS_INLINE void deliver_qp_events(struct cq *cq)
{
	if (likely(!load_relaxed(&cq->has_events)))
		return;
	lock_release(&cq->lock);
	for (int i = 0; i < EVENTS_PER_PASS && ibal__qp_deliver_next(cq); i++)
		;
	lock_acquire(&cq->lock);
}

static ALWAYS_INLINE bool has_backlog(const struct cq *cq)
{
	return unlikely(!list_empty(&cq->ready)) || unlikely(load_relaxed(&cq->has_events));
}

/* Under the lock, with the token. Returns whether work is left. */
static bool deliver(struct cq *cq, struct turn *turn)
{
	turn->polls = cq_reap_limit(cq);
	deliver_qp_events(cq);
	while (turn->budget > 0) {
		if (!list_empty(&cq->ready))
			deliver_batch(cq, turn);
		else if (!refill(cq, turn))
			break;
	}
	deliver_qp_events(cq);
	return has_backlog(cq);
}

/* Under the lock, with the token: goes on with a turn of ibal_cq_process(), and gives up both. */
static NOINLINE int process_the_rest(struct cq *cq, int budget, int delivered, bool dry)
{
	struct turn turn = { .budget = budget - delivered, .delivered = delivered, .dry = dry };
	bool more = deliver(cq, &turn);

	/* What is still in the device has raised an event of its own. */
	more = (more && cq->mode == IBAL_CQ_DISPATCH) || cq->missed;
	cq->missed = false;
	cq->delivering = false;
	lock_release(&cq->lock);
	if (unlikely(more))
		ibal_task_defer(&cq->task);
	return turn.delivered;
}

/* Most turns are one poll, and at most one handler. */
static ALWAYS_INLINE int process(struct cq *cq, int budget)
{
	struct ibv_wc wc[REAP_BATCH];
	int count, delivered = 0;

	lock_acquire(&cq->lock);
	if (unlikely(cq->delivering)) {
		lock_release(&cq->lock);
		return 0;
	}
	cq->delivering = true;
	if (unlikely(!budget || has_backlog(cq)))
		return process_the_rest(cq, budget, 0, false);
	count = cq_poll_device(cq, wc);
	if (count > 0)
		delivered = deliver_fresh(cq, budget, wc, count);
	if (unlikely(count < 0 || count == REAP_BATCH || has_backlog(cq) || cq->missed))
		return process_the_rest(cq, budget, delivered, is_dry(cq, count));
	cq->delivering = false;
	lock_release(&cq->lock);
	return delivered;
}

int ibal_cq_process(ibal_cq_t cq, int budget)
{
	const struct pass pass = pass_for(cq.obj);
	int result;
	struct cq *state = pass_enter(pass, &ibal__cq_class, &result);

	if (unlikely(!state))
		return result;
	if (unlikely(state->mode == IBAL_CQ_POLL || budget < 0))
		result = ibal__cq_refuse(state, "ibal_cq_process", budget);
	else
		result = process(state, budget);
	pass_leave(pass);
	return result;
}

/* Under the lock, with the token. Returns whether to run again. */
static bool serve(struct cq *cq)
{
	struct turn turn = { .budget = TASK_BUDGET, .arms = true };

	if (load_relaxed(&cq->inbox.count)) {
		lock_release(&cq->lock);
		ibal__inbox_deliver(&cq->inbox, cq, cq->on_event);
		lock_acquire(&cq->lock);
	}
	if (cq->mode == IBAL_CQ_DISPATCH)
		return deliver(cq, &turn) || turn.budget <= 0 || turn.cut_short;
	if (cq->mode == IBAL_CQ_MANUAL)
		return false;
	deliver_qp_events(cq);
	lock_release(&cq->lock);
	ibal__cq_notify(cq);
	lock_acquire(&cq->lock);
	return load_relaxed(&cq->has_events);
}

void ibal__cq_run(void *arg, unsigned reasons)
{
	struct cq *cq = arg;
	bool more = false;

	(void)reasons;
	lock_acquire(&cq->lock);
	if (unlikely(cq->broken) && !cq->breakage_seen) {
		cq->breakage_seen = true;
		ibal__cq_fail_qps(cq);
	}
	if (cq->delivering) {
		cq->missed = true;
	} else {
		cq->delivering = true;
		more = serve(cq);
		cq->delivering = false;
	}
	lock_release(&cq->lock);
	if (more)
		ibal_task_defer(&cq->task);
}
