/*
 * Takes an object through the destroy states, from closing its gate to the return of on_destroyed.
 */
#include <stdlib.h>

#include "al/core/error.h"
#include "al/core/instance.h"
#include "al/core/pin.h"

#define FIRST_RETRY_MS 2
#define MOST_RETRY_DOUBLINGS 9U

static void mark(struct object *object, enum slot_state from)
{
	struct backlog *backlog = &object->instance->backlog;

	ibal__slot_advance(object->slot, from, SLOT_CLOSING);
	object->step = STEP_PINS;
	USDT_STATE(closing, object);
	object->instance->counters.closing++;
	if (backlog->created) {
		backlog->created--;
		backlog->owed++;
	}
}

static void mark_dependents(const struct object *object, struct list *marked)
{
	for (const struct list *at = object->dependents.next; at != &object->dependents;
	     at = at->next) {
		struct object *child = edge_of(at)->child;

		if (child->step == STEP_LIVE) {
			mark(child, SLOT_LIVE);
			list_append(marked, &child->queue);
		} else if (child->step == STEP_NEW && !child->doomed) {
			/*
			 * Its creator will abort it, but it may already have live dependents to
			 * mark.
			 */
			child->doomed = true;
			list_append(marked, &child->queue);
		}
	}
}

/* Breadth first, with the list as its own work queue: any depth, and no allocation. */
static void cascade(struct instance *instance, struct list *marked)
{
	if (list_empty(marked))
		return;
	for (struct list *at = marked->next; at != marked;) {
		struct object *object = container_of(at, struct object, queue);

		mark_dependents(object, marked);
		at = at->next;
		if (object->step == STEP_NEW)
			list_remove(&object->queue);
	}
	list_splice(&instance->fencing.waiting, marked);
	ibal__dispatch_wake(instance);
}

void ibal__object_close(struct object *object)
{
	struct list marked;

	list_init(&marked);
	mark(object, SLOT_LIVE);
	list_append(&marked, &object->queue);
	cascade(object->instance, &marked);
}

static void call_unlocked(struct instance *instance, void (*fn)(void *arg), void *arg)
{
	UNLOCKED(instance);

	fn(arg);
}

/*
 * Counts the call before making it. If it throws, it is not repeated, and the later calls are still
 * made.
 */
static void call_once(struct object *object, enum once call, void (*fn)(void *arg), void *arg)
{
	if (object->calls_made != call || object->instance->phase == INSTANCE_INHERITED)
		return;
	object->calls_made++;
	if (fn)
		call_unlocked(object->instance, fn, arg);
}

/* Each pass_*() function tries one step, and returns whether the object completed it. */

static bool is_pinned(const struct object *object)
{
	/*
	 * Read the records before the count: a thread can add a counted pin and then erase its
	 * record's entry, and the other order could miss both.
	 */
	if (object->seen_pinned && ibal__records_count(object->instance->pin_mode, object->handle))
		return true;
	/*
	 * An aborted object was never pinnable, though a stale handle may raise its slot's count.
	 */
	return !object->aborted && atomic_load(&object->slot->pins);
}

static bool pass_pins(struct object *object)
{
	if (is_pinned(object) || pins_of_starting_threads(object))
		return false;
	ibal__tasks_stop(object);
	object->step = STEP_HOLDERS;
	return true;
}

static bool pass_holders(struct object *object)
{
	const struct slot *slot = object->slot;

	call_once(object, ONCE_CLOSING_HOOK, slot->cls->closing, slot->state);
	call_once(object, ONCE_ON_CLOSING, object->on_closing, slot->context);
	if (object->made || !ibal__slot_begin_teardown(object->slot))
		return false;
	object->step = STEP_TASKS;
	USDT_STATE(teardown, object);
	ibal__tasks_stop(object);
	return true;
}

static bool pass_tasks(struct object *object)
{
	if (object->running)
		return false;
	object->step = STEP_HOOK;
	return true;
}

static int call_teardown(struct object *object)
{
	UNLOCKED(object->instance);
	const struct retry *retry = object_retry(object);
	void *state = object_state(object);
	int err = object->slot->cls->teardown(state);

	/* Log the 1st, 2nd, 4th, 8th... failure. */
	if (err && !retry->asked && !(retry->failures & (retry->failures + 1)))
		ibal_log(state, IBAL_LOG_ERROR, "teardown will be retried after failure %u: %s",
			 retry->failures + 1, ibal_last_error());
	return err;
}

static bool pass_hook(struct object *object)
{
	struct retry *retry = object_retry(object);
	int err = 0;

	if (object->slot->cls->teardown) {
		ibal__task_set_timer(&retry->timer, -1);
		retry->asked = false;
		retry->resumed = false;
		err = call_teardown(object);
	}
	if (!err) {
		object->step = STEP_DEPENDENTS;
		return true;
	}
	retry->error = retry->asked ? 0 : err;
	if (retry->error)
		retry->delay_ms = FIRST_RETRY_MS
				  << min_u32(retry->failures++, MOST_RETRY_DOUBLINGS);
	/*
	 * Requeue rather than loop, so that a hook that keeps resuming itself cannot starve others.
	 */
	if (retry->resumed)
		ibal__object_enqueue(object);
	else
		ibal__task_set_timer(&retry->timer, retry->delay_ms);
	return false;
}

static void release_parents(struct object *object)
{
	for (unsigned i = 0; i < object->counted_edges; i++) {
		struct object *parent = object->edges[i].parent;

		if (--parent->made == 0)
			ibal__object_kick(parent);
	}
	object->counted_edges = 0;
}

static bool pass_dependents(struct object *object)
{
	if (!list_empty(&object->dependents)) {
		/*
		 * Let the parents be torn down now, because an object that this one owns may be
		 * waiting for that. For example, an MR that a QP owns waits for the buffers in that
		 * QP's SRQ.
		 */
		release_parents(object);
		return false;
	}
	if (object->dumps)
		return false;
	object->step = STEP_DEAD;
	USDT_STATE(dead, object);
	ibal__slot_advance(object->slot, SLOT_TEARDOWN, SLOT_DEAD);
	return true;
}

static bool pass_dead(struct object *object)
{
	const struct slot *slot = object->slot;

	call_once(object, ONCE_RELEASE_HOOK, slot->cls->release, slot->state);
	call_once(object, ONCE_ON_DESTROYED, object->on_destroyed, slot->context);
	return true;
}

static void finish(struct object *object)
{
	struct instance *instance = object->instance;

	release_parents(object);
	for (unsigned i = 0; i < object->edge_count; i++) {
		list_remove(&object->edges[i].link);
		if (list_empty(&object->edges[i].parent->dependents))
			ibal__object_kick(object->edges[i].parent);
	}
	instance->counters.closing--;
	instance->counters.destroyed++;
	instance->backlog.owed -= instance->backlog.owed > 0;
	if (object->awaited || object == instance->root)
		ibal__dispatch_wake_waiters(object);
	/* An instance keeps its handle until a thread waits for it; that wait joins its threads. */
	if (object == instance->root) {
		instance->phase = INSTANCE_FINISHED;
		return;
	}
	ibal__slot_free(object->slot);
	object_free(object);
}

/* Returns whether the object got past its last step. */
static bool take_steps(struct object *object, unsigned hooks)
{
	static bool (*const pass[])(struct object *) = {
		[STEP_PINS] = pass_pins,
		[STEP_HOLDERS] = pass_holders,
		[STEP_TASKS] = pass_tasks,
		[STEP_HOOK] = pass_hook,
		[STEP_DEPENDENTS] = pass_dependents,
		[STEP_DEAD] = pass_dead,
	};
	struct instance *instance = object->instance;
	enum step step;

	do {
		if (hook_is_next(object) && hooks-- == 0) {
			ibal__object_enqueue(object);
			return false;
		}
		step = object->step;
		if (!pass[step](object) || instance->phase == INSTANCE_INHERITED)
			return false;
		instance->lanes.steps++;
	} while (step != STEP_DEAD);
	return true;
}

/* If a callback throws, a later pass continues from the step that was interrupted. */
static void requeue_if_thrown(struct object *const *object)
{
	if (!*object)
		return;
	(*object)->busy = false;
	ibal__object_enqueue(*object);
}

void ibal__object_advance(struct object *object, unsigned hooks)
{
	struct object *under_way ON_EXIT(requeue_if_thrown) = object;
	bool ended;

	under_way->busy = true;
	ended = take_steps(under_way, hooks);
	under_way = NULL;
	object->busy = false;
	if (ended)
		finish(object);
}

int ibal_destroy(ibal_obj_t obj)
{
	struct object *object = ibal__object_enter(obj);
	bool live;

	if (!object)
		return ibal__fail_handle(obj);
	live = object->step == STEP_LIVE;
	if (live)
		ibal__object_close(object);
	ibal__instance_leave(object->instance);
	return live ? 0 : ibal__fail_handle(obj);
}

/*
 * Runs a barrier for this object alone, then advances it. The object is marked busy during the
 * barrier, so that no other thread queues or advances it.
 */
static void advance_unfenced(struct object *object)
{
	struct instance *instance = object->instance;
	struct survey survey;
	int err;

	list_remove(&object->queue);
	object->busy = true;
	instance_unlock(instance);
	err = ibal__survey_begin(&survey, instance->pin_mode);
	instance_lock(instance);
	object->busy = false;
	if (err) {
		list_append(&instance->fencing.waiting, &object->queue);
		ibal__dispatch_wake(instance);
		return;
	}
	object->seen_pinned = true;
	ibal__object_advance(object, ALL_HOOKS);
}

/* Ends with ibal__instance_leave() on the object's instance. */
static void discard(struct object *object)
{
	struct instance *instance ON_EXIT(instance_leave_at_exit) = object->instance;
	struct callback_frame frame ON_EXIT(ibal__frame_leave) = ibal__frame_enter(instance, false);

	if (object->step != STEP_LIVE)
		return;
	ibal__object_close(object);
	if (object != instance->root)
		advance_unfenced(object);
}

void ibal_obj_discard(ibal_obj_t obj)
{
	struct object *object = ibal__object_enter(obj);
	char error[ERROR_SIZE];

	if (!object)
		return;
	snprintf(error, sizeof(error), "%s", ibal_last_error());
	discard(object);
	ibal_set_error(0, "%s", error);
}

static void abort_object(struct object *object)
{
	struct instance *instance ON_EXIT(instance_leave_at_exit) =
		ibal__instance_keep(object->slot);
	struct callback_frame frame ON_EXIT(ibal__frame_leave) = ibal__frame_enter(instance, false);
	struct list marked;

	list_init(&marked);
	instance_lock(instance);
	object->aborted = true;
	object->on_closing = NULL;
	object->on_destroyed = NULL;
	mark(object, SLOT_NEW);
	mark_dependents(object, &marked);
	cascade(instance, &marked);
	ibal__object_advance(object, ALL_HOOKS);
}

void ibal_obj_abort(void *state)
{
	char error[ERROR_SIZE];

	snprintf(error, sizeof(error), "%s", ibal_last_error());
	abort_object(object_of(state));
	ibal_set_error(0, "%s", error);
}

int ibal_obj_wait(void *state, int delay_ms, const char *what)
{
	const struct object *object = object_of(state);
	struct retry *retry = object_retry(object);

	instance_lock(object->instance);
	retry->asked = true;
	retry->what = what;
	retry->delay_ms = delay_ms;
	instance_unlock(object->instance);
	return -EAGAIN;
}

void ibal_obj_resume(void *state)
{
	struct object *object = object_of(state);
	struct instance *instance = object->instance;

	instance_lock(instance);
	if (object->step == STEP_HOOK && object->slot->cls->teardown) {
		object_retry(object)->resumed = true;
		ibal__object_kick(object);
	}
	instance_unlock(instance);
}
