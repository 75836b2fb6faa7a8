/*
 * Part of <ibal/obj.h>, and no part of the API: the commonest case of ibal_pin() and ibal_unpin(),
 * inlined into a main program. That is a thread's only pin, on the object that it pinned last, in
 * an instance that uses membarrier(). The protocol is that of the library's al/core/gate.h.
 */
#ifndef IBAL_INTERNAL_PIN_H
#define IBAL_INTERNAL_PIN_H

/* The starts of a slot and of a thread's pin record. The library checks that they agree. */
struct __attribute__((may_alias)) ibal__slot_head {
	uint64_t word, gate;
	uint32_t pins, index;
	void *state, *context;
};

struct __attribute__((may_alias)) ibal__record_head {
	uint8_t standing;
	ibal_obj_t handle;
	const struct ibal__slot_head *slot;
};

enum {
	IBAL__PIN_FREE = 1,
	IBAL__RECORD_LISTED = 2,
	/* A closed gate's value is below this, and a fenced gate's has its top bit set. */
	IBAL__LEAST_HANDLE = 1 << 25
};

/* From the thread pointer to the thread's record, or 0 if that can differ between threads. */
extern ptrdiff_t ibal__record_offset __attribute__((visibility("hidden")));

/* The whole calls, out of line. */
int ibal__pin_call(ibal_obj_t obj, void **context);
int ibal__unpin_call(ibal_obj_t obj);
/* These finish what the inline code has begun, in the record's first entry. */
int ibal__pin_again(ibal_obj_t obj, void **context);
void ibal__unpin_look(ibal_obj_t obj);

#define IBAL__INLINE extern __inline __attribute__((gnu_inline, always_inline))
#define IBAL__RARELY(condition) __builtin_expect(condition, 0)

IBAL__INLINE int ibal__pin_first(struct ibal__record_head *record, ibal_obj_t obj, void **context)
{
	const struct ibal__slot_head *slot = record->slot;

	if (IBAL__RARELY(__atomic_load_n(&record->handle, __ATOMIC_RELAXED) != IBAL__PIN_FREE) ||
	    IBAL__RARELY(__atomic_load_n(&slot->gate, __ATOMIC_ACQUIRE) != obj) ||
	    IBAL__RARELY(obj - IBAL__LEAST_HANDLE > UINT64_MAX / 2 - IBAL__LEAST_HANDLE))
		return ibal__pin_call(obj, context);
	__atomic_store_n(&record->handle, obj, __ATOMIC_RELEASE);
	__atomic_signal_fence(__ATOMIC_SEQ_CST);
	if (IBAL__RARELY(__atomic_load_n(&record->standing, __ATOMIC_RELAXED) !=
			 IBAL__RECORD_LISTED) ||
	    IBAL__RARELY(__atomic_load_n(&slot->gate, __ATOMIC_RELAXED) != obj))
		return ibal__pin_again(obj, context);
	if (context)
		*context = slot->context;
	return 0;
}

IBAL__INLINE int ibal__unpin_first(struct ibal__record_head *record, ibal_obj_t obj)
{
	const struct ibal__slot_head *slot = record->slot;

	if (IBAL__RARELY(__atomic_load_n(&record->handle, __ATOMIC_RELAXED) != obj) ||
	    IBAL__RARELY(obj <= IBAL__PIN_FREE))
		return ibal__unpin_call(obj);
	__atomic_store_n(&record->handle, IBAL__PIN_FREE, __ATOMIC_RELEASE);
	__atomic_signal_fence(__ATOMIC_SEQ_CST);
	if (IBAL__RARELY(__atomic_load_n(&slot->gate, __ATOMIC_RELAXED) != obj))
		ibal__unpin_look(obj);
	return 0;
}

#if defined(__OPTIMIZE__) && defined(__LP64__) && (defined(__x86_64__) || defined(__aarch64__)) && \
	!defined(IBAL_TEST_HOOKS)

/* Volatile, so that it is read afresh: the caller may be a fiber that has changed threads. */
IBAL__INLINE struct ibal__record_head *ibal__record_at(ptrdiff_t offset)
{
	struct ibal__record_head *record;

#ifdef __x86_64__
	__asm__ __volatile__("add {%%fs:0, %0|%0, QWORD PTR fs:0}" : "=r"(record) : "0"(offset));
#else
	__asm__ __volatile__("mrs %0, tpidr_el0\n\tadd %0, %0, %1" : "=&r"(record) : "r"(offset));
#endif
	return record;
}

IBAL__INLINE int ibal_pin(ibal_obj_t obj, void **context)
{
	if (IBAL__RARELY(!ibal__record_offset))
		return ibal__pin_call(obj, context);
	return ibal__pin_first(ibal__record_at(ibal__record_offset), obj, context);
}

IBAL__INLINE int ibal_unpin(ibal_obj_t obj)
{
	if (IBAL__RARELY(!ibal__record_offset))
		return ibal__unpin_call(obj);
	return ibal__unpin_first(ibal__record_at(ibal__record_offset), obj);
}

#endif

#undef IBAL__RARELY
#undef IBAL__INLINE

#endif
