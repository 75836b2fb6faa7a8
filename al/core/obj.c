/* Making objects, and linking them into the graph. */
#include <stdlib.h>
#include <string.h>

#include "al/core/class_ext.h"
#include "al/core/error.h"
#include "al/core/instance.h"
#include "al/core/pin.h"
#include "complib/clock.h"

#define MAX_STATE_SIZE (SIZE_MAX / 4)

static const struct ibal_class plain_class = { .name = "object" };

struct family {
	struct object *parents[IBAL_MAX_PARENTS + 1];
	uint8_t count;
	bool owned; /* the last parent is only an owner */
};

static bool takes_dependents(const struct object *object)
{
	return object->step <= STEP_LIVE && !object->doomed;
}

static int add_parent(const struct instance *instance, struct family *family, ibal_obj_t handle)
{
	struct object *parent = ibal__object_find(instance, handle);

	if (!parent && gate_is_open(handle))
		return ibal_set_error(
			-EXDEV,
			"%#jx belongs to another instance: an object's parents and owner must share one",
			(uintmax_t)handle);
	if (!parent || !takes_dependents(parent))
		return ibal__fail_handle(handle);
	for (unsigned i = 0; i < family->count; i++) {
		if (family->parents[i] == parent)
			return 0;
	}
	family->parents[family->count++] = parent;
	return 0;
}

static int gather(const struct instance *instance, const ibal_obj_t *parents, unsigned count,
		  ibal_obj_t owner, struct family *family)
{
	uint8_t made_from;
	int err = 0;

	for (unsigned i = 0; i < count && !err; i++)
		err = add_parent(instance, family, parents[i]);
	made_from = family->count;
	if (!err && owner)
		err = add_parent(instance, family, owner);
	family->owned = family->count > made_from;
	return err;
}

static struct object *allocate(const struct ibal_class *cls, uint8_t edge_count, const char *name,
			       struct slabs *slabs)
{
	size_t state_size = (cls->size + sizeof(void *) * 2 - 1) & ~(sizeof(void *) * 2 - 1);
	size_t edges_at =
		sizeof(struct object) + state_size + (cls->teardown ? sizeof(struct retry) : 0);
	size_t name_at = edges_at + edge_count * sizeof(struct edge);
	size_t name_size = name ? strlen(name) + 1 : 0;
	char *memory = slabs ? ibal__slab_alloc(slabs, 0, name_at + name_size)
			     : calloc(1, name_at + name_size);
	struct object *object = (void *)memory;

	if (!object)
		return NULL;
	object->edges = (void *)(memory + edges_at);
	object->edge_count = edge_count;
	object->packed = slabs != NULL;
	object->named = name != NULL;
	if (name)
		memcpy(memory + name_at, name, name_size);
	list_init(&object->dependents);
	list_init(&object->tasks);
	list_init(&object->queue);
	if (cls->teardown)
		object_retry(object)->timer.object = object;
	return object;
}

/* Links the object before it is live, so that its parents stay valid until the commit or abort. */
static void link_edges(struct object *object, const struct family *family)
{
	object->owned = family->owned;
	object->counted_edges = (uint8_t)(family->count - family->owned);
	for (unsigned i = 0; i < family->count; i++) {
		struct edge *edge = &object->edges[i];

		edge->parent = family->parents[i];
		edge->child = object;
		list_append(&edge->parent->dependents, &edge->link);
		edge->parent->made += i < object->counted_edges;
	}
}

int ibal__object_make(struct instance *instance, const struct ibal_class *cls,
		      const ibal_obj_t *parents, unsigned count, const struct ibal_obj_attr *attr,
		      bool packed, struct object **made)
{
	struct family family = { .count = 0 };
	struct object *object;
	int err = gather(instance, parents, count, attr->owner, &family);

	if (err)
		return err;
	object = allocate(cls, family.count, attr->name, packed ? &instance->slabs : NULL);
	err = object ? ibal__slot_take(instance, &object->slot, &object->handle) : -ENOMEM;
	if (err) {
		object_free(object);
		if (err == -ENOSPC)
			ibal_set_error(
				err, "cannot create the %s: a process can have at most %u objects",
				cls->name, SLOT_LIMIT);
		else
			ibal_set_error(err, "cannot create the %s: out of memory", cls->name);
		return err;
	}
	object->slot->state = object_state(object);
	object->slot->context = attr->context;
	object->slot->cls = cls;
	object->instance = instance;
	object->on_closing = attr->on_closing;
	object->on_destroyed = attr->on_destroyed;
	object->born = clock_now();
	link_edges(object, &family);
	instance->counters.created++;
	instance->backlog.created += instance->backlog.behind && ibal__called_from(instance);
	USDT_STATE(new, object);
	*made = object;
	return 0;
}

void ibal__object_publish(struct object *object, ibal_obj_t *handle)
{
	*handle = object->handle;
	object->step = STEP_LIVE;
	USDT_STATE(live, object);
	ibal__slot_open(object->slot, object->handle, object->instance->pin_mode);
	ibal__tasks_start(object);
}

/* On success the caller must call ibal__instance_leave() on the new object's instance. */
static int enter_and_make(const struct ibal_class *cls, const ibal_obj_t *parents, unsigned count,
			  const struct ibal_obj_attr *attr, bool packed, struct object **object)
{
	static const struct ibal_obj_attr defaults;
	const struct object *first = ibal__object_enter(parents[0]);
	int err;

	if (!first)
		return ibal__fail_handle(parents[0]);
	err = ibal__object_make(first->instance, cls, parents, count, attr ? attr : &defaults,
				packed, object);
	if (err)
		ibal__instance_leave(first->instance);
	return err;
}

static int make_state(const struct ibal_class *cls, const ibal_obj_t *parents, unsigned count,
		      const struct ibal_obj_attr *attr, bool packed, void **state)
{
	struct object *object;
	const int err = enter_and_make(cls, parents, count, attr, packed, &object);

	if (err)
		return err;
	*state = object_state(object);
	ibal__instance_leave(object->instance);
	return 0;
}

int ibal_obj_new(const struct ibal_class *cls, const ibal_obj_t *parents, unsigned count,
		 const struct ibal_obj_attr *attr, void **state)
{
	if (!cls || !cls->name)
		return ibal__fail_null("ibal_obj_new", cls ? "cls->name" : "cls");
	if (!parents || !state)
		return ibal__fail_null("ibal_obj_new", parents ? "state" : "parents");
	if (count < 1 || count > IBAL_MAX_PARENTS)
		return ibal_set_error(-EINVAL, "cannot create the %s with %u parents: give 1 to %d",
				      cls->name, count, IBAL_MAX_PARENTS);
	if (cls->size > MAX_STATE_SIZE)
		return ibal_set_error(-ENOMEM,
				      "cannot create the %s: no room for %zu bytes of state",
				      cls->name, cls->size);
	return make_state(cls, parents, count, attr, false, state);
}

int ibal__obj_new_packed(const struct ibal_class *cls, const ibal_obj_t *parents, unsigned count,
			 const struct ibal_obj_attr *attr, void **state)
{
	return make_state(cls, parents, count, attr, true, state);
}

struct slabs *ibal__slabs_of(const void *state)
{
	return &object_of(state)->instance->slabs;
}

void ibal__obj_set_part(const void *state, void *part)
{
	object_of(state)->slot->part = part;
}

int ibal_obj_commit(void *state, ibal_obj_t *obj)
{
	struct object *object = object_of(state);
	struct instance *instance = object->instance;
	int err = obj ? 0 : ibal__fail_null("ibal_obj_commit", "obj");

	test_hook(HOOK_COMMIT, object->handle);
	instance_lock(instance);
	for (unsigned i = 0; i < object->edge_count && !err; i++) {
		struct object *parent = object->edges[i].parent;

		if (!takes_dependents(parent))
			err = ibal_set_error(-ESTALE, "cannot create the %s: %s is being destroyed",
					     object->slot->cls->name,
					     ibal_obj_name(object_state(parent)));
	}
	if (obj && !err)
		ibal__object_publish(object, obj);
	instance_unlock(instance);
	if (err)
		ibal_obj_abort(state);
	return err;
}

int ibal_obj_create(ibal_obj_t parent, const struct ibal_obj_attr *attr, ibal_obj_t *obj)
{
	struct object *object;
	int err;

	if (!obj)
		return ibal__fail_null("ibal_obj_create", "obj");
	err = enter_and_make(&plain_class, &parent, 1, attr, false, &object);
	if (err)
		return err;
	ibal__object_publish(object, obj);
	ibal__instance_leave(object->instance);
	return 0;
}

ibal_obj_t ibal_obj_handle(const void *state)
{
	return object_of(state)->handle;
}

void *ibal_obj_context(const void *state)
{
	return object_of(state)->slot->context;
}

int ibal_obj_get_instance(ibal_obj_t obj, ibal_t *al)
{
	struct slot *slot;
	int err;

	if (!al)
		return ibal__fail_null("ibal_obj_get_instance", "al");
	err = gate_pin(obj, PIN_CALL, &slot);
	if (err)
		return err;
	al->obj = object_of(slot->state)->instance->root->handle;
	gate_unpin(obj);
	return 0;
}

int ibal_obj_list(ibal_obj_t parent, const struct ibal_class *cls, ibal_obj_t *list, int room)
{
	const struct object *object;
	int count = 0;

	if (!cls || (!list && room > 0))
		return ibal__fail_null("ibal_obj_list", cls ? "list" : "cls");
	if (room < 0)
		return ibal_set_error(-EINVAL, "cannot list objects: room is %d, which is negative",
				      room);
	object = ibal__object_enter(parent);
	if (!object)
		return ibal__fail_handle(parent);
	for (const struct list *at = object->dependents.next; at != &object->dependents;
	     at = at->next) {
		const struct object *child = edge_of(at)->child;

		if (child->slot->cls != cls || child->step != STEP_LIVE)
			continue;
		if (count < room)
			list[count] = child->handle;
		count++;
	}
	if (object->step > STEP_LIVE && !ibal__pinned_here(parent))
		count = ibal__fail_handle(parent);
	ibal__instance_leave(object->instance);
	return count;
}
