/* Monotonic time and deadlines, in nanoseconds. */
#ifndef COMPLIB_CLOCK_H
#define COMPLIB_CLOCK_H

#include <time.h>

#include "complib/util.h"

#define NEVER UINT64_MAX

static inline uint64_t clock_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * NS_PER_S + (uint64_t)now.tv_nsec;
}

static inline uint64_t clock_earlier(uint64_t a, uint64_t b)
{
	return a < b ? a : b;
}

static inline uint64_t clock_later(uint64_t a, uint64_t b)
{
	return a > b ? a : b;
}

/* A negative delay gives NEVER. */
static inline uint64_t clock_after(int delay_ms)
{
	return delay_ms < 0 ? NEVER : clock_now() + (uint64_t)delay_ms * NS_PER_MS;
}

/* Milliseconds until a deadline from clock_after(), rounded up; -1 for NEVER. */
static inline int clock_ms_until(uint64_t deadline)
{
	uint64_t now;

	if (deadline == NEVER)
		return -1;
	now = clock_now();
	return deadline <= now ? 0 : (int)((deadline - now + NS_PER_MS - 1) / NS_PER_MS);
}

static inline struct timespec clock_timespec(uint64_t time)
{
	return (struct timespec){ (time_t)(time / NS_PER_S), (long)(time % NS_PER_S) };
}

#endif
