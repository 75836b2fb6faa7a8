/* The destroy states: from the mark that closes the gate to the return of on_destroyed. */
#include <stdlib.h>

#include "al/core/error.h"
#include "al/core/instance.h"
#include "al/core/pin.h"

#define FIRST_RETRY_MS 2
#define MOST_RETRY_DOUBLINGS 9U

static void mark(struct object *object, enum slot_state from)
{
	ibal__slot_advance(object->slot, from, SLOT_CLOSING);
	object->step = STEP_PINS;
	object->instance->counters.closing++;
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
			/* Its creator will abort it, but it may have live dependents already. */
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
	list_splice(instance->counted_pins ? &instance->ready : &instance->unfenced, marked);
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

/* Each step below returns whether the object got past it. */

static bool pass_pins(struct object *object)
{
	const struct slot *slot = object->slot;

	/* Nobody could pin an aborted object, and it has had no fence. */
	if (!object->aborted && ibal__records_count(slot, object->handle))
		return false;
	ibal__tasks_stop(object);
	object->step = STEP_HOLDERS;
	if (!slot->cls->closing && !object->on_closing)
		return true;
	instance_unlock(object->instance);
	if (slot->cls->closing)
		slot->cls->closing(slot->state);
	if (object->on_closing)
		object->on_closing(slot->context);
	instance_lock(object->instance);
	return true;
}

static bool pass_holders(struct object *object)
{
	if (object->made || !ibal__slot_begin_teardown(object->slot))
		return false;
	object->step = STEP_TASKS;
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

static int call_teardown(struct object *object, struct retry *retry)
{
	void *state = object_state(object);
	int err;

	retry->asked = false;
	retry->resumed = false;
	instance_unlock(object->instance);
	err = object->slot->cls->teardown(state);
	/* Reported at the first failure, and then ever more rarely. */
	if (err && !retry->asked && !(retry->failures & (retry->failures + 1)))
		ibal_log(state, IBAL_LOG_ERROR, "teardown will be retried after failure %u: %s",
			 retry->failures + 1, ibal_last_error());
	instance_lock(object->instance);
	return err;
}

static bool pass_hook(struct object *object)
{
	struct retry *retry = object_retry(object);
	int err = 0;

	if (object->slot->cls->teardown) {
		ibal__task_set_timer(&retry->timer, -1);
		err = call_teardown(object, retry);
	}
	if (!err) {
		object->step = STEP_DEPENDENTS;
		return true;
	}
	retry->error = retry->asked ? 0 : err;
	if (retry->error)
		retry->delay_ms = FIRST_RETRY_MS
				  << min_u32(retry->failures++, MOST_RETRY_DOUBLINGS);
	if (retry->resumed) {
		/* By way of the queue, so that a hook that resumes itself starves nobody. */
		list_append(&object->instance->ready, &object->queue);
		ibal__dispatch_wake(object->instance);
	} else {
		ibal__task_set_timer(&retry->timer, retry->delay_ms);
	}
	return false;
}

static void release_parents(struct object *object)
{
	for (unsigned i = 0; i < object->holding; i++) {
		struct object *parent = object->edges[i].parent;

		if (--parent->made == 0)
			ibal__object_kick(parent);
	}
	object->holding = 0;
}

static bool pass_dependents(struct object *object)
{
	if (!list_empty(&object->dependents)) {
		/*
		 * What it owns may be waiting for the teardown of what it was made from, as an MR
		 * that a QP owns waits for the buffers in that QP's SRQ.
		 */
		release_parents(object);
		return false;
	}
	if (object->dumps)
		return false;
	object->step = STEP_DEAD;
	ibal__slot_advance(object->slot, SLOT_TEARDOWN, SLOT_DEAD);
	return true;
}

static void finish(struct object *object)
{
	struct instance *instance = object->instance;
	const struct slot *slot = object->slot;

	if (slot->cls->release || object->on_destroyed) {
		instance_unlock(instance);
		if (slot->cls->release)
			slot->cls->release(slot->state);
		if (object->on_destroyed)
			object->on_destroyed(slot->context);
		instance_lock(instance);
	}
	release_parents(object);
	for (unsigned i = 0; i < object->edge_count; i++) {
		list_remove(&object->edges[i].link);
		if (list_empty(&object->edges[i].parent->dependents))
			ibal__object_kick(object->edges[i].parent);
	}
	instance->counters.closing--;
	instance->counters.destroyed++;
	if (object->awaited || object == instance->root)
		ibal__dispatch_wake_all(instance);
	/* An instance keeps its handle until someone waits for it, and so ends its threads. */
	if (object == instance->root) {
		instance->phase = INSTANCE_FINISHED;
		return;
	}
	ibal__slot_free(object->slot);
	free(object);
}

void ibal__object_advance(struct object *object)
{
	static bool (*const pass[])(struct object *) = {
		[STEP_PINS] = pass_pins,
		[STEP_HOLDERS] = pass_holders,
		[STEP_TASKS] = pass_tasks,
		[STEP_HOOK] = pass_hook,
		[STEP_DEPENDENTS] = pass_dependents,
	};

	object->busy = true;
	while (object->step != STEP_DEAD) {
		if (!pass[object->step](object)) {
			object->busy = false;
			return;
		}
	}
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

/* It is busy during its own barrier, so no other thread queues it or moves it. */
static void advance_unfenced(struct object *object)
{
	struct instance *instance = object->instance;
	int err;

	list_remove(&object->queue);
	object->busy = true;
	instance_unlock(instance);
	err = ibal__fence_all_threads(object_state(object));
	instance_lock(instance);
	object->busy = false;
	if (!err) {
		ibal__object_advance(object);
		return;
	}
	list_append(&instance->unfenced, &object->queue);
	ibal__dispatch_wake(instance);
}

void ibal_obj_discard(ibal_obj_t obj)
{
	struct object *object = ibal__object_enter(obj);
	struct instance *instance;
	struct callback_frame frame;
	char error[ERROR_SIZE];

	if (!object)
		return;
	instance = object->instance;
	snprintf(error, sizeof(error), "%s", ibal_last_error());
	ibal__frame_push(&frame, instance, false);
	if (object->step == STEP_LIVE) {
		ibal__object_close(object);
		if (object != instance->root)
			advance_unfenced(object);
	}
	ibal__instance_leave(instance);
	ibal__frame_pop(&frame);
	ibal_set_error(0, "%s", error);
}

void ibal_obj_abort(void *state)
{
	struct object *object = object_of(state);
	struct instance *instance = object->instance;
	struct callback_frame frame;
	char error[ERROR_SIZE];
	struct list marked;

	snprintf(error, sizeof(error), "%s", ibal_last_error());
	list_init(&marked);
	ibal__frame_push(&frame, instance, false);
	instance_lock(instance);
	object->aborted = true;
	object->on_closing = NULL;
	object->on_destroyed = NULL;
	mark(object, SLOT_NEW);
	mark_dependents(object, &marked);
	cascade(instance, &marked);
	ibal__object_advance(object);
	instance_unlock(instance);
	ibal__frame_pop(&frame);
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
