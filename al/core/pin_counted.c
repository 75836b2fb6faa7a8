/*
 * Counted pins: a count in the slot, and a note in the thread's own hash table. They are used where
 * the thread's record cannot be: when it is full, when the thread is exiting, and for a nested pin
 * on an object that is closing.
 */
#include <stdlib.h>
#include <string.h>

#include "al/core/pin.h"
#include "complib/hash.h"

#define BUILT_IN_NOTES 64

struct pin_note {
	ibal_obj_t handle;
	struct slot *slot;
	uint64_t nested; /* pins beyond the first */
};

/* Open addressing, kept half empty. The other half is a reserve for the library's own pins. */
struct notes {
	struct pin_note *grown;
	size_t grown_size, count;
	struct pin_note built_in[BUILT_IN_NOTES];
};

static _Thread_local struct notes notes;

static struct pin_note *table(void)
{
	return notes.grown ? notes.grown : notes.built_in;
}

static size_t table_size(void)
{
	return notes.grown ? notes.grown_size : BUILT_IN_NOTES;
}

/* The handle's note, or the empty bucket where it would go. */
static struct pin_note *place_of(ibal_obj_t handle)
{
	struct pin_note *all = table();
	size_t mask = table_size() - 1, at = hash_mix(handle) & mask;

	while (all[at].handle && all[at].handle != handle)
		at = (at + 1) & mask;
	return &all[at];
}

static bool grow(void)
{
	struct pin_note *old = table();
	size_t old_size = table_size();
	struct pin_note *grown = calloc(2 * old_size, sizeof(*grown));

	if (!grown)
		return false;
	notes.grown = grown;
	notes.grown_size = 2 * old_size;
	for (size_t i = 0; i < old_size; i++) {
		if (old[i].handle)
			*place_of(old[i].handle) = old[i];
	}
	if (old == notes.built_in)
		memset(notes.built_in, 0, sizeof(notes.built_in));
	else
		free(old);
	return true;
}

static void shrink(void)
{
	free(notes.grown);
	notes.grown = NULL;
}

static void remove_note(struct pin_note *note)
{
	struct pin_note *all = table();
	size_t mask = table_size() - 1;

	note->handle = 0;
	/*
	 * Reinsert the notes that follow, whose probe sequences may have passed through this one.
	 */
	for (size_t at = (size_t)(note - all + 1) & mask; all[at].handle; at = (at + 1) & mask) {
		struct pin_note moved = all[at];

		all[at].handle = 0;
		*place_of(moved.handle) = moved;
	}
	if (--notes.count == 0 && notes.grown)
		shrink();
}

static void uncount(struct slot *slot)
{
	ibal_obj_t closing;

	if (atomic_fetch_sub(&slot->pins, 1) != 1)
		return;
	/*
	 * Do not use the caller's handle: if it was stale, its count delayed the slot's next
	 * object.
	 */
	closing = ibal__slot_closing_handle(slot);
	if (closing)
		ibal__wake(closing);
}

static struct pin_note *find_note(ibal_obj_t handle)
{
	struct pin_note *note = notes.count ? place_of(handle) : NULL;

	return note && note->handle ? note : NULL;
}

int ibal__counted_pin(struct slot *slot, ibal_obj_t handle, enum pin_kind kind, bool pinned)
{
	struct pin_note *note = find_note(handle);

	if (note) {
		note->nested++;
		return 0;
	}
	if (notes.count >= table_size() / 2 && !grow() &&
	    (kind == PIN_USER || notes.count == table_size() - 1))
		return -ENOMEM;
	test_hook(HOOK_PIN_CHECKED, handle);
	/*
	 * Count, then read the state; the destroyer marks, then reads the count. One sees the
	 * other.
	 */
	atomic_fetch_add(&slot->pins, 1);
	test_hook(HOOK_PIN_RECORDED, handle);
	if (!pinned && !slot_is_live(slot, handle)) {
		uncount(slot);
		return -ESTALE;
	}
	*place_of(handle) = (struct pin_note){ .handle = handle, .slot = slot };
	notes.count++;
	return 0;
}

bool ibal__counted_unpin(ibal_obj_t handle)
{
	struct pin_note *note = find_note(handle);
	struct slot *slot;

	if (!note)
		return false;
	if (note->nested) {
		note->nested--;
		return true;
	}
	slot = note->slot;
	remove_note(note);
	uncount(slot);
	return true;
}

bool ibal__counted_has(ibal_obj_t handle)
{
	return find_note(handle) != NULL;
}

bool ibal__counted_any(void)
{
	return notes.count != 0;
}

void ibal__counted_drop_all(bool release)
{
	struct pin_note *all = table();

	for (size_t i = 0; i < table_size(); i++) {
		if (all[i].handle && release)
			uncount(all[i].slot);
		all[i].handle = 0;
	}
	notes.count = 0;
	shrink();
}
