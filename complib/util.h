/* Small macros and helpers that C lacks. */
#ifndef COMPLIB_UTIL_H
#define COMPLIB_UTIL_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#define container_of(pointer, type, member) \
	((type *)(void *)((char *)(pointer)-offsetof(type, member)))
#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))

#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)
#define assume(condition) ((condition) ? (void)0 : __builtin_unreachable())
#define NOINLINE __attribute__((noinline))
#define COLD __attribute__((cold, noinline))
/* The time of a short function varies by several percent with its offset in a cache line. */
#define HOT __attribute__((aligned(64)))
#define ALWAYS_INLINE inline __attribute__((always_inline))

/*
 * Calls fn with the variable's address when its scope ends, also when a C++ exception from a
 * callback unwinds it. The unwinder's two symbols are weak, so that a C program needs no libgcc_s:
 * a program that can throw has them already.
 */
#define ON_EXIT(fn) __attribute__((cleanup(fn), unused))
__asm__(".weak __gcc_personality_v0, _Unwind_Resume");

/*
 * Hides where a variable's value came from. The compiler then neither recomputes it for each use,
 * nor keeps what it has derived from it in memory across a call.
 */
#define hide_origin(variable) __asm__("" : "+r"(variable))

#define CACHE_LINE 64
#define NS_PER_MS UINT64_C(1000000)
#define NS_PER_S UINT64_C(1000000000)

#define load_relaxed(pointer) atomic_load_explicit(pointer, memory_order_relaxed)
#define load_acquire(pointer) atomic_load_explicit(pointer, memory_order_acquire)
#define store_relaxed(pointer, value) atomic_store_explicit(pointer, value, memory_order_relaxed)
#define store_release(pointer, value) atomic_store_explicit(pointer, value, memory_order_release)

/* Adds to a counter that anyone may read but only one thread at a time writes. */
static inline void counter_add(_Atomic uint64_t *counter, uint64_t amount)
{
	store_relaxed(counter, load_relaxed(counter) + amount);
}

static inline uint32_t min_u32(uint32_t a, uint32_t b)
{
	return a < b ? a : b;
}

static inline uint32_t max_u32(uint32_t a, uint32_t b)
{
	return a > b ? a : b;
}

static inline size_t min_size(size_t a, size_t b)
{
	return a < b ? a : b;
}

static inline size_t round_up_to_line(size_t size)
{
	return (size + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
}

/* The least power of two that is at least value, which is at most 2^31. */
static inline uint32_t round_up_pow2(uint32_t value)
{
	return value <= 1 ? 1 : UINT32_C(1) << (32 - __builtin_clz(value - 1));
}

#endif
