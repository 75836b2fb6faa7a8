/* A timer is a small object of its own, and a dependent of the object that its callback gets. */
#include "al/core/error.h"
#include "al/core/object.h"
#include "complib/util.h"

#define RETRY_MS 1

struct timer {
	struct ibal_task task;
	ibal_obj_t obj;
	ibal_timer_fn *fn;
};

static const struct ibal_class timer_class = { .name = "timer", .size = sizeof(struct timer) };

struct call {
	struct timer *timer;
	int next_ms;
};

/* If the callback throws, next_ms is still -1, so the timer ends. */
static void end_call(const struct call *call)
{
	if (call->next_ms < 0)
		ibal_destroy(ibal_obj_handle(call->timer));
	else
		ibal_task_set_timer(&call->timer->task, call->next_ms);
	ibal_callback_end(call->timer->obj);
}

static void call_user(struct timer *timer)
{
	struct call call ON_EXIT(end_call) = { .timer = timer, .next_ms = -1 };
	const struct object *parent = object_of(timer)->edges[0].parent;

	call.next_ms = timer->fn(timer->obj, parent->slot->context);
}

static void expire(void *arg, unsigned reasons)
{
	struct timer *timer = arg;

	(void)reasons;
	/* This fails only before the object's commit, so try again. (Closing stops this task.) */
	if (ibal_callback_begin(timer->obj))
		call_user(timer);
	else
		ibal_task_set_timer(&timer->task, RETRY_MS);
}

int ibal_timer_start(ibal_obj_t obj, int delay_ms, ibal_timer_fn *fn, ibal_obj_t *timer)
{
	ibal_obj_t unwanted;
	struct timer *made;
	void *state;
	int err;

	if (!fn)
		return ibal__fail_null("ibal_timer_start", "fn");
	if (delay_ms < 0)
		return ibal_set_error(-EINVAL, "cannot start a timer of %d ms: give 0 or more",
				      delay_ms);
	err = ibal_obj_new(&timer_class, &obj, 1, NULL, &state);
	if (err)
		return err;
	made = state;
	made->obj = obj;
	made->fn = fn;
	ibal_task_init(&made->task, made, 0, expire, made);
	ibal_task_set_timer(&made->task, delay_ms);
	return ibal_obj_commit(made, timer ? timer : &unwanted);
}
