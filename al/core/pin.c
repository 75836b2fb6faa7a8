/* The slow paths of the gate, and the pin calls of <ibal/class.h>. */
#include "al/core/pin.h"

#include "al/core/error.h"

/*
 * The record was not listed, or the object is not live. Returns whether it is now pinned in an
 * entry.
 */
static bool list_and_pin(const struct slot *slot, ibal_obj_t handle)
{
	struct pin_record *record = own_record();
	struct pin_entry *entry = entry_with(record, PIN_FREE);
	uint64_t gate = load_relaxed(&slot->gate);
	enum pin_mode mode = gate == gate_key(handle, PIN_FENCED) ? PIN_FENCED : PIN_ASYMMETRIC;
	enum pin_outcome outcome;

	if (!entry || gate != gate_key(handle, mode))
		return false;
	ibal__record_list(mode);
	outcome = pin_fast(record, entry, slot, handle);
	if (outcome == PIN_TOO_LATE)
		pin_erase(entry, handle);
	return outcome == PIN_HELD;
}

static int pin_live(struct slot *slot, ibal_obj_t handle, enum pin_kind kind)
{
	if (!slot || !slot_is_live(slot, handle))
		return -ESTALE;
	ibal__record_register();
	return list_and_pin(slot, handle) ? 0 : ibal__counted_pin(slot, handle, kind, false);
}

int ibal__pin_slow(ibal_obj_t handle, enum pin_kind kind, struct pin_entry *late)
{
	struct slot *slot = slot_of(handle);
	int err;

	if (late)
		pin_erase(late, handle);
	err = pin_live(slot, handle, kind);
	if (!err || kind == PIN_CALLBACK)
		return err;
	/*
	 * Use a counted pin: a scan in progress could miss both a new entry and, once erased, the
	 * earlier pin's.
	 */
	if (slot && err == -ESTALE && ibal__pinned_here(handle))
		err = ibal__counted_pin(slot, handle, kind, true);
	if (err == -ENOMEM)
		return ibal__fail_with(err, "no memory to pin %#jx: release some pins", handle, 0);
	return err ? ibal__fail_handle(handle) : 0;
}

COLD void ibal__memo_forget(enum reserved_entry index, struct pin_memo *memo)
{
	const ibal_obj_t handle = memo->handle;

	memo->handle = ~handle;
	if (handle)
		reserved_unpin(pin_ctx_for(handle), index, memo->slot);
}

void ibal__reserved_erase_fenced(enum reserved_entry index, const struct slot *slot,
				 ibal_obj_t handle)
{
	ibal__pin_erase_fenced(&ibal__pins.entries[index], slot, handle);
}

bool ibal__pin_nested_fenced(struct pin_ctx ctx, const struct slot *slot)
{
	struct pin_entry *entry = &ctx.record->entries[ENTRY_FOR_CALLBACK];

	atomic_store(&entry->handle, ctx.handle);
	if (likely(atomic_load(&slot->gate) == gate_key(ctx.handle, PIN_FENCED)))
		return true;
	atomic_store(&entry->handle, PIN_FREE);
	ibal__wake(ctx.handle);
	return false;
}

int ibal__unpin_slow(ibal_obj_t handle)
{
	if (!handle)
		return ibal__fail_handle(handle);
	if (!ibal__counted_unpin(handle))
		return ibal__fail_with(
			-EINVAL,
			"cannot unpin %#jx: this thread has no pin on it (unpin once, on the thread that pinned)",
			handle, 0);
	return 0;
}

COLD int ibal__pin_wrong_class(const struct slot *slot, ibal_obj_t handle,
			       const struct ibal_class *cls)
{
	int err = ibal__fail_class(slot->state, cls);

	gate_unpin(handle);
	return err;
}

bool ibal__pinned_here(ibal_obj_t handle)
{
	if (handle <= PIN_FREE)
		return false;
	for (size_t i = 0; i < PIN_ENTRIES; i++) {
		if (load_relaxed(&ibal__pins.entries[i].handle) == handle)
			return true;
	}
	return ibal__counted_has(handle);
}

bool ibal__any_pin_here(void)
{
	for (size_t i = 0; i < PIN_ENTRIES; i++) {
		if (load_relaxed(&ibal__pins.entries[i].handle) > PIN_FREE)
			return true;
	}
	return ibal__counted_any();
}

int ibal_pin_as(ibal_obj_t obj, const struct ibal_class *cls, void **state)
{
	void *found;
	int err;

	if (!cls || !state)
		return ibal__fail_null("ibal_pin_as", cls ? "state" : "cls");
	found = gate_enter(obj, cls, &err);
	if (found)
		*state = found;
	return err;
}

bool ibal_callback_begin(ibal_obj_t obj)
{
	return gate_admit(obj);
}

void ibal_callback_end(ibal_obj_t obj)
{
	gate_unpin(obj);
}
