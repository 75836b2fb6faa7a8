/* An instance's index: a short list of the children that must be found without walking them all. */
#include "al/core/instance.h"

void ibal__index_add(struct index_entry *entry, void *state)
{
	struct instance *instance = object_of(state)->instance;

	entry->state = state;
	instance_lock(instance);
	list_append(&instance->index, &entry->link);
	instance_unlock(instance);
}

void ibal__index_remove(struct index_entry *entry)
{
	struct instance *instance = object_of(entry->state)->instance;

	instance_lock(instance);
	list_remove(&entry->link);
	instance_unlock(instance);
}

void ibal__index_follow(struct index_follower *follower, void *state, struct ibal_task *task)
{
	struct instance *instance = object_of(state)->instance;

	follower->entry.state = state;
	follower->task = task;
	instance_lock(instance);
	list_append(&instance->index_followers, &follower->entry.link);
	instance_unlock(instance);
}

void ibal__index_announce(ibal_t al)
{
	struct instance *instance;
	void *state;

	if (ibal_pin_as(al.obj, &ibal__instance_class, &state))
		return;
	instance = object_of(state)->instance;
	instance_lock(instance);
	for (const struct list *at = instance->index_followers.next;
	     at != &instance->index_followers; at = at->next) {
		struct index_follower *follower =
			container_of(at, struct index_follower, entry.link);

		follower->news = true;
		ibal__task_defer((struct task *)follower->task);
	}
	instance_unlock(instance);
	ibal_unpin(al.obj);
}

int ibal__index_list(const void *state, const struct ibal_class *cls, ibal_obj_t *list, int room)
{
	struct instance *instance = object_of(state)->instance;
	int count = 0;

	instance_lock(instance);
	for (const struct list *at = instance->index.next; at != &instance->index && count < room;
	     at = at->next) {
		const struct object *object =
			object_of(container_of(at, struct index_entry, link)->state);

		if (object->slot->cls == cls && object->step == STEP_LIVE)
			list[count++] = object->handle;
	}
	instance_unlock(instance);
	return count;
}
