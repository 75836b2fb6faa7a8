/* IBAL_CQ_POLL: polling, arming and on_notify. */
#include "al/core/class_ext.h"
#include "al/verbs/qp.h"

/* A call of on_notify, and the queues that it has polled. Each has its QP pinned. */
struct notice_frame {
	struct wq *borrowed;
};

static _Thread_local struct notice_frame *current_frame;

static struct wq *first_ready(const struct cq *cq)
{
	return container_of(cq->ready.next, struct wq, ready);
}

/* The entries of a closing QP are for its teardown to hand back. */
static bool has_ready(struct cq *cq)
{
	while (!list_empty(&cq->ready) && unlikely(!gate_is_open(first_ready(cq)->handle))) {
		first_ready(cq)->held = true;
		list_pop(&cq->ready);
	}
	return !list_empty(&cq->ready);
}

/* A queue is lent to one on_notify at a time, and any other passes it over until then. */
static bool borrow(struct notice_frame *frame, struct wq *wq)
{
	if (wq->borrower)
		return wq->borrower == frame;
	if (!gate_admit(wq->handle))
		return false;
	wq->lent = true;
	wq->borrower = frame;
	wq->next_borrowed = frame->borrowed;
	frame->borrowed = wq;
	return true;
}

static void return_borrowed(struct notice_frame *frame)
{
	while (frame->borrowed) {
		struct wq *wq = frame->borrowed;

		frame->borrowed = wq->next_borrowed;
		lock_acquire(&wq->cq->lock);
		wq->lent = false;
		wq->borrower = NULL;
		ibal__wq_settle(wq);
		ibal__cq_kick(wq->cq);
		lock_release(&wq->cq->lock);
		gate_unpin(wq->handle);
	}
}

static int take_from(struct wq *wq, int room, struct ibv_wc *wc, uint64_t *addrs)
{
	const uint64_t head = load_relaxed(&wq->head), most = room < BATCH ? (uint64_t)room : BATCH;
	int count = ibal__wq_take(wq, wq->done - head < most ? wq->done : head + most, wc, addrs);

	ibal__wq_settle(wq);
	return count;
}

static int poll_entries(struct cq *cq, int room, struct ibv_wc *wc, uint64_t *addrs)
{
	struct notice_frame *frame = current_frame;
	uint32_t polls = cq_reap_limit(cq);
	struct list passed_over;
	int count = 0;

	list_init(&passed_over);
	lock_acquire(&cq->lock);
	while (count < room) {
		struct wq *wq;

		if (!has_ready(cq)) {
			if (!polls)
				break;
			polls = ibal__cq_reap(cq) < REAP_BATCH ? 0 : polls - 1;
			continue;
		}
		wq = container_of(list_pop(&cq->ready), struct wq, ready);
		if (frame && !borrow(frame, wq))
			list_append(&passed_over, &wq->ready);
		else
			count += take_from(wq, room - count, wc + count,
					   addrs ? addrs + count : NULL);
	}
	list_splice(&cq->ready, &passed_over);
	counter_add(&cq->delivered, (uint64_t)count);
	lock_release(&cq->lock);
	return count;
}

static COLD int poll_and_trace(struct cq *cq, int room, struct ibv_wc *wc)
{
	int count = 0, taken;

	do {
		uint64_t addrs[BATCH];

		taken = poll_entries(cq, room - count < BATCH ? room - count : BATCH, wc + count,
				     addrs);
		ibal__trace_completions(cq, wc + count, addrs, taken);
		count += taken;
	} while (taken == BATCH);
	return count;
}

int ibal_cq_poll(ibal_cq_t cq, int count, struct ibv_wc *wc)
{
	int result;
	struct cq *state = gate_enter(cq.obj, &ibal__cq_class, &result);

	if (unlikely(!state))
		return result;
	if (unlikely(state->mode != IBAL_CQ_POLL || count < 0))
		result = ibal__cq_refuse(state, "ibal_cq_poll", count);
	else if (unlikely(!wc))
		result = count ? ibal__fail_null("ibal_cq_poll", "wc") : 0;
	else if (unlikely(state->tracing))
		result = poll_and_trace(state, count, wc);
	else
		result = poll_entries(state, count, wc, NULL);
	gate_unpin(cq.obj);
	return result;
}

/* No entry says whether it was solicited, so whatever no event can vouch for counts as such. */
static void look(struct cq *cq)
{
	ibal__cq_reap_all(cq);
	lock_acquire(&cq->lock);
	cq->urgent = has_ready(cq);
	ibal__cq_kick(cq);
	lock_release(&cq->lock);
}

/* Under the lock, because some devices let a solicited arming replace a wider one. */
static void arm_and_look(struct cq *cq, enum cq_notice notice)
{
	test_hook(HOOK_CQ_ARMING, ibal_obj_handle(cq));
	lock_acquire(&cq->lock);
	if (notice > cq->notice)
		cq->notice = notice;
	ibal__cq_arm_device(cq, cq->notice == NOTICE_SOLICITED);
	lock_release(&cq->lock);
	look(cq);
}

int ibal_cq_arm(ibal_cq_t cq, bool solicited_only)
{
	int err;
	struct cq *state = gate_enter(cq.obj, &ibal__cq_class, &err);

	if (!state)
		return err;
	if (state->mode == IBAL_CQ_POLL)
		arm_and_look(state, solicited_only ? NOTICE_SOLICITED : NOTICE_ANY);
	else
		err = ibal__cq_refuse(state, "ibal_cq_arm", 0);
	gate_unpin(cq.obj);
	return err;
}

static void call_on_notify(struct cq *cq)
{
	struct notice_frame frame = { NULL }, *outer = current_frame;
	ibal_obj_t handle = ibal_obj_handle(cq);

	if (!cq->on_notify || !gate_admit(handle))
		return;
	/* Inside another instance's on_notify, that one's frame serves. */
	current_frame = outer ? outer : &frame;
	cq->on_notify((ibal_cq_t){ handle }, ibal_obj_context(cq));
	current_frame = outer;
	return_borrowed(&frame);
	gate_unpin(handle);
}

void ibal__cq_notify(struct cq *cq)
{
	bool fired, due;

	lock_acquire(&cq->lock);
	fired = cq->notice != NOTICE_NONE && !load_relaxed(&cq->armed);
	for (uint32_t polls = fired ? cq_reap_limit(cq) : 0; polls && !has_ready(cq); polls--) {
		if (!ibal__cq_reap(cq))
			break;
	}
	due = cq->notice != NOTICE_NONE && has_ready(cq) &&
	      (cq->notice == NOTICE_ANY || fired || cq->urgent);
	if (due)
		cq->notice = NOTICE_NONE;
	lock_release(&cq->lock);
	if (due)
		call_on_notify(cq);
	else if (fired)
		/* The event was for a signal of the library's own, or for an entry since polled. */
		arm_and_look(cq, NOTICE_NONE);
}
