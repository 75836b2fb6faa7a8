#include "tools/sim/object.h"

#include <stdlib.h>

static struct object *_Atomic by_handle[SIM_MAX_OBJECTS];
static uint32_t last_handle, count;
static unsigned forks;

void *object_new(struct file *context, enum object_kind kind, size_t size)
{
	struct object *object = count < SIM_MAX_OBJECTS - 1 ? calloc(1, size) : NULL;

	if (!object)
		return NULL;
	count++;
	object->kind = kind;
	object->forks = forks;
	object->context = context;
	object->target.async = context->async;
	list_init(&object->target.async_events.unread);
	list_init(&object->target.cq_events.unread);
	list_append(&context->contents, &object->on_context);
	pthread_mutex_init(&object->lock, NULL);
	return object;
}

void object_depend(struct object *object, struct object *parent)
{
	struct object **place = object->parents;

	while (*place)
		place++;
	*place = parent;
	parent->dependents++;
}

/* The driver takes the number 0 of an address handle for "none". */
int object_finish(struct object *object, int err)
{
	if (err) {
		object_free(object);
		return err;
	}
	do
		last_handle = (last_handle + 1) % SIM_MAX_OBJECTS;
	while (!last_handle || by_handle[last_handle]);
	object->handle = last_handle;
	by_handle[last_handle] = object;
	return 0;
}

void *object_find(const struct file *context, enum object_kind kind, uint32_t handle)
{
	struct object *object = handle < SIM_MAX_OBJECTS ? load_acquire(&by_handle[handle]) : NULL;

	if (!object || object->kind != kind || object->forks != forks)
		return NULL;
	return !context || object->context == context ? object : NULL;
}

void object_free(struct object *object)
{
	struct event_target *target = &object->target;

	file_withdraw(target->async, &target->async_events, NULL);
	file_withdraw(target->channel, &target->cq_events, NULL);
	file_put(target->channel);
	for (size_t i = 0; i < MAX_PARENTS && object->parents[i]; i++)
		object->parents[i]->dependents--;
	by_handle[object->handle] = NULL;
	list_remove(&object->on_context);
	pthread_mutex_destroy(&object->lock);
	count--;
	free(object);
}

void objects_forget_parent(void)
{
	forks++;
}
