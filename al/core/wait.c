/* The calls that wait for a teardown. */
#include "al/core/error.h"
#include "al/core/instance.h"
#include "al/core/pin.h"
#include "complib/clock.h"

static int time_out(struct object *object, int timeout_ms)
{
	const struct object *holder = object;
	char reason[ERROR_SIZE / 2];

	for (const struct object *next = object; next;) {
		holder = next;
		next = ibal__object_explain(holder, reason, sizeof(reason));
	}
	return ibal_set_error(-ETIMEDOUT, "%s is not destroyed after %d ms: %s waits for %s",
			      ibal_obj_name(object_state(object)), timeout_ms,
			      holder == object ? "it" : ibal_obj_name(holder + 1), reason);
}

static int await(struct instance *instance, ibal_obj_t handle, int timeout_ms)
{
	uint64_t deadline = clock_after(timeout_ms);

	for (bool first = true;; first = false) {
		struct object *object = ibal__object_find(instance, handle);

		if (instance->phase == INSTANCE_INHERITED)
			return ibal__fail_handle(handle);
		if (!object)
			return 0;
		if (instance->phase != INSTANCE_OPEN) {
			ibal__instance_reap(instance);
			return 0;
		}
		if (!first && clock_now() >= deadline)
			return time_out(object, timeout_ms);
		object->awaited = true;
		if (instance->thread_count)
			ibal__instance_sleep(instance, deadline, handle, false);
		else
			ibal__dispatch_pass(instance, deadline, handle);
	}
}

static int check(struct object *object, const struct ibal_class *cls)
{
	if (object->step == STEP_NEW)
		return ibal__fail_handle(object->handle);
	if (cls && object->slot->cls != cls)
		return ibal__fail_class(object_state(object), cls);
	if (ibal__in_any_callback() || ibal__any_pin_here())
		return ibal_set_error(
			-EDEADLK,
			"cannot wait for %s from a callback or under a pin: use ibal_destroy and on_destroyed (" CALLBACK_LEFT_OPEN
			")",
			ibal_obj_name(object_state(object)));
	return 0;
}

/* Ends with ibal__instance_leave() on the object's instance. */
static int close_and_await(struct object *object, const struct ibal_class *cls, int timeout_ms)
{
	struct instance *instance ON_EXIT(instance_leave_at_exit) = object->instance;
	int err = check(object, cls);

	if (err)
		return err;
	if (object->step == STEP_LIVE)
		ibal__object_close(object);
	return await(instance, object->handle, timeout_ms);
}

static int destroy_and_wait(ibal_obj_t handle, const struct ibal_class *cls, int timeout_ms)
{
	struct object *object = ibal__object_enter(handle);

	if (!object)
		return ibal__slot_outlived(handle) ? 0 : ibal__fail_handle(handle);
	return close_and_await(object, cls, timeout_ms);
}

int ibal_destroy_wait(ibal_obj_t obj, int timeout_ms)
{
	return destroy_and_wait(obj, NULL, timeout_ms);
}

int ibal_close(ibal_t al, int timeout_ms)
{
	return destroy_and_wait(al.obj, &ibal__instance_class, timeout_ms);
}
