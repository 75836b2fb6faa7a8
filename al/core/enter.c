/* Looks up a handle's object. To "enter" an instance is to lock it and keep it from being freed. */
#include <stdlib.h>

#include "al/core/instance.h"

struct object *ibal__object_find(const struct instance *instance, ibal_obj_t handle)
{
	const struct slot *slot = slot_of(handle);

	/* No slot joins or leaves this instance while we hold its mutex. */
	if (!slot || load_relaxed(&slot->instance) != instance || !slot_state(slot, handle))
		return NULL;
	return object_of(slot->state);
}

struct instance *ibal__instance_keep(const struct slot *slot)
{
	struct instance *instance = load_relaxed(&slot->instance);

	atomic_fetch_add(&instance->keep, 1);
	return instance;
}

struct object *ibal__object_enter_kept(struct instance *instance, ibal_obj_t handle)
{
	struct object *object;

	instance_lock(instance);
	object = ibal__object_find(instance, handle);
	if (!object)
		ibal__instance_leave(instance);
	return object;
}

struct object *ibal__object_enter(ibal_obj_t handle)
{
	const struct slot *slot = slot_of(handle);
	struct instance *instance;

	if (!slot || !slot_state(slot, handle))
		return NULL;
	ibal__slots_lock();
	instance = slot_state(slot, handle) ? ibal__instance_keep(slot) : NULL;
	ibal__slots_unlock();
	return instance ? ibal__object_enter_kept(instance, handle) : NULL;
}

void ibal__instance_leave(struct instance *instance)
{
	instance_unlock(instance);
	if (atomic_fetch_sub(&instance->keep, 1) != 1)
		return;
	pthread_cond_destroy(&instance->phase_moved);
	pthread_mutex_destroy(&instance->mutex);
	free(instance);
}
