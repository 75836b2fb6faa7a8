/*
 * Each kind of object has a table of handles that all threads share. It has no lock, so any handle
 * taken from it may be closing.
 */
#include "tools/stress/node.h"

#define MAX_MAKERS 4

static ibal_obj_t handle_at(struct kind *kind, unsigned slot)
{
	return atomic_load_explicit(&kind->table[slot], memory_order_acquire);
}

void table_add(struct node *node)
{
	struct kind *kind = node->kind;

	for (unsigned slot = 0; slot < kind->table_size; slot++) {
		ibal_obj_t none = 0;

		if (atomic_compare_exchange_strong(&kind->table[slot], &none, node->handle.obj))
			return;
	}
	/*
	 * Several threads saw the last free slot, and this one lost. Do not evict the winner's
	 * object: a worker may be waiting on it.
	 */
	if (world.scenario->flags & UNDISTURBED) {
		node_destroy(node);
		return;
	}
	node = node_get(
		atomic_exchange(&kind->table[random_below(kind->table_size)], node->handle.obj));
	if (node) {
		node_destroy(node);
		node_put(node);
	}
}

void table_remove(struct kind *kind, ibal_obj_t obj)
{
	for (unsigned slot = 0; slot < kind->table_size; slot++) {
		ibal_obj_t expected = obj;

		if (handle_at(kind, slot) == obj)
			atomic_compare_exchange_strong(&kind->table[slot], &expected, 0);
	}
}

ibal_obj_t table_pick(struct kind *kind)
{
	unsigned first = random_below(kind->table_size);
	ibal_obj_t obj = 0;

	for (unsigned i = 0; i < kind->table_size && !obj; i++)
		obj = handle_at(kind, (first + i) % kind->table_size);
	return obj;
}

void table_with(struct kind *kind, void (*use)(struct node *node))
{
	ibal_obj_t obj = table_pick(kind);

	if (!obj || node_with(obj, use))
		return;
	/* on_destroyed clears the slot, so this object was in the middle of its teardown. */
	tally(TALLY_REFUSED_GETS, 1);
	table_remove(kind, obj);
}

bool kind_has_room(struct kind *kind)
{
	return !world.over &&
	       atomic_load_explicit(&kind->population, memory_order_relaxed) < kind->limit;
}

bool table_has_room(struct kind *kind)
{
	for (unsigned slot = 0; slot < kind->table_size; slot++)
		if (!handle_at(kind, slot))
			return kind_has_room(kind);
	return false;
}

bool table_reserve(struct kind *kind)
{
	if (!table_has_room(kind))
		return false;
	if (atomic_fetch_add_explicit(&kind->makers, 1, memory_order_relaxed) < MAX_MAKERS)
		return true;
	table_unreserve(kind);
	return false;
}

void table_unreserve(struct kind *kind)
{
	atomic_fetch_sub_explicit(&kind->makers, 1, memory_order_relaxed);
}
