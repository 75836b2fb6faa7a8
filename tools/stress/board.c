/*
 * Each kind of object has a table of handles that all threads share. It has no lock, so any handle
 * taken from it may be closing.
 */
#include "tools/stress/node.h"

#define MAX_MAKERS 4

static ibal_obj_t seated(struct kind *kind, unsigned seat)
{
	return atomic_load_explicit(&kind->board[seat], memory_order_acquire);
}

void board_add(struct node *node)
{
	struct kind *kind = node->kind;

	for (unsigned seat = 0; seat < kind->seats; seat++) {
		ibal_obj_t none = 0;

		if (atomic_compare_exchange_strong(&kind->board[seat], &none, node->handle.obj))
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
	node = node_get(atomic_exchange(&kind->board[random_below(kind->seats)], node->handle.obj));
	if (node) {
		node_destroy(node);
		node_put(node);
	}
}

void board_remove(struct kind *kind, ibal_obj_t obj)
{
	for (unsigned seat = 0; seat < kind->seats; seat++) {
		ibal_obj_t expected = obj;

		if (seated(kind, seat) == obj)
			atomic_compare_exchange_strong(&kind->board[seat], &expected, 0);
	}
}

ibal_obj_t board_pick(struct kind *kind)
{
	unsigned first = random_below(kind->seats);
	ibal_obj_t obj = 0;

	for (unsigned i = 0; i < kind->seats && !obj; i++)
		obj = seated(kind, (first + i) % kind->seats);
	return obj;
}

void board_with(struct kind *kind, void (*use)(struct node *node))
{
	ibal_obj_t obj = board_pick(kind);

	if (!obj || node_with(obj, use))
		return;
	/* on_destroyed clears the slot, so this object was in the middle of its teardown. */
	tally(TALLY_REFUSED_GETS, 1);
	board_remove(kind, obj);
}

bool kind_has_room(struct kind *kind)
{
	return !world.over &&
	       atomic_load_explicit(&kind->population, memory_order_relaxed) < kind->limit;
}

bool board_has_room(struct kind *kind)
{
	for (unsigned seat = 0; seat < kind->seats; seat++)
		if (!seated(kind, seat))
			return kind_has_room(kind);
	return false;
}

bool board_reserve(struct kind *kind)
{
	if (!board_has_room(kind))
		return false;
	if (atomic_fetch_add_explicit(&kind->makers, 1, memory_order_relaxed) < MAX_MAKERS)
		return true;
	board_unreserve(kind);
	return false;
}

void board_unreserve(struct kind *kind)
{
	atomic_fetch_sub_explicit(&kind->makers, 1, memory_order_relaxed);
}
