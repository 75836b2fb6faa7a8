/*
 * ibal_pin() and ibal_unpin(). Position-independent code must treat a TLS lookup as a call, and the
 * stack frame for that is a fifth of their cost. In a main program the record is at a fixed offset
 * from the thread pointer, so there they use that offset instead. <ibal/internal/pin.h> inlines the
 * commonest case in the same way.
 */
#include <link.h>
#include <sys/auxv.h>

#include "al/core/gate.h"

#define SAME_PLACE(ours, field, theirs, its_field)                                         \
	_Static_assert(offsetof(struct ours, field) == offsetof(struct theirs, its_field), \
		       "<ibal/internal/pin.h> is out of date")

SAME_PLACE(slot, gate, ibal__slot_head, gate);
SAME_PLACE(slot, context, ibal__slot_head, context);
SAME_PLACE(pin_record, standing[PIN_ASYMMETRIC], ibal__record_head, standing);
SAME_PLACE(pin_record, entries[0].handle, ibal__record_head, handle);
SAME_PLACE(pin_record, entries[0].slot, ibal__record_head, slot);
_Static_assert(PIN_FREE == IBAL__PIN_FREE && (int)RECORD_LISTED == IBAL__RECORD_LISTED &&
		       SLOT_LIMIT == IBAL__LEAST_HANDLE,
	       "<ibal/internal/pin.h> is out of date");

ptrdiff_t ibal__record_offset;

#ifdef HAVE_THREAD_POINTER

static ALWAYS_INLINE char *thread_pointer(void)
{
	return __builtin_thread_pointer();
}

/* The linker's name for the start of the program or shared object that this code is in. */
extern const ElfW(Ehdr) __ehdr_start __attribute__((weak, visibility("hidden")));

__attribute__((constructor(101))) static void find_record(void)
{
	const ElfW(Ehdr) *module = &__ehdr_start;

	if (module && (uintptr_t)module + module->e_phoff == getauxval(AT_PHDR))
		ibal__record_offset =
			(ptrdiff_t)((uintptr_t)&ibal__pins - (uintptr_t)thread_pointer());
}

#else

static ALWAYS_INLINE char *thread_pointer(void)
{
	return NULL;
}

#endif

static ALWAYS_INLINE struct pin_record *record_by_offset(void)
{
	return (struct pin_record *)((uintptr_t)thread_pointer() + (uintptr_t)ibal__record_offset);
}

static NOINLINE int pin_slowly(ibal_obj_t obj, void **context, struct pin_entry *late)
{
	int err = ibal__pin_slow(obj, PIN_USER, late);

	if (!err && context)
		*context = slot_of(obj)->context;
	return err;
}

/*
 * pin_in_record(), with its only call in tail position, so that the fast path needs no stack frame.
 */
static ALWAYS_INLINE int pin_in(struct pin_record *record, ibal_obj_t obj, void **context)
{
	struct pin_entry *entry = entry_with(record, PIN_FREE);
	const struct slot *slot = slot_of(obj);
	enum pin_outcome outcome = pin_fast(record, entry, slot, obj);

	if (unlikely(outcome != PIN_HELD))
		return pin_slowly(obj, context, outcome == PIN_TOO_LATE ? entry : NULL);
	if (context)
		*context = slot->context;
	return 0;
}

static NOINLINE int pin_in_any_module(ibal_obj_t obj, void **context)
{
	return pin_in(own_record(), obj, context);
}

static NOINLINE int unpin_in_any_module(ibal_obj_t obj)
{
	return gate_unpin(obj);
}

__attribute__((aligned(CACHE_LINE))) int ibal__pin_call(ibal_obj_t obj, void **context)
{
	if (unlikely(!ibal__record_offset))
		return pin_in_any_module(obj, context);
	return pin_in(record_by_offset(), obj, context);
}

__attribute__((aligned(CACHE_LINE))) int ibal__unpin_call(ibal_obj_t obj)
{
	if (unlikely(!ibal__record_offset))
		return unpin_in_any_module(obj);
	return unpin_in_record(record_by_offset(), obj);
}

int ibal__pin_again(ibal_obj_t obj, void **context)
{
	return pin_slowly(obj, context, own_record()->entries);
}

void ibal__unpin_look(ibal_obj_t obj)
{
	pin_erase(own_record()->entries, obj);
}

/* For callers that do not inline them. */
int ibal_pin(ibal_obj_t obj, void **context)
{
	return ibal__pin_call(obj, context);
}

int ibal_unpin(ibal_obj_t obj)
{
	return ibal__unpin_call(obj);
}
