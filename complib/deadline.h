/*
 * A timeout for a peer's reply that a stalled event loop cannot use up. The peer may be served by
 * the same loop, in which case it had no chance to reply during the stall.
 *
 * So the last second of the timeout, or all of a shorter one, is divided into four steps, and the
 * loop must call deadline_expired() once for each. A step that the loop reaches late counts as only
 * a quarter of a step. If the loop is punctual, the deadline expires on time. After a stall, it
 * expires within a second, or within 16 calls if the loop stays late.
 */
#ifndef COMPLIB_DEADLINE_H
#define COMPLIB_DEADLINE_H

#include <stdbool.h>

#include "complib/clock.h"

#define DEADLINE_STEPS 4
#define DEADLINE_LATE_STEPS_PER_STEP 4

/* With only "due" set, it is a plain timer. */
struct deadline {
	uint64_t due; /* of the next step; NEVER: no limit */
	uint32_t step_ns;
	int credit; /* what is left, in quarters of a step */
};

/* A negative limit never expires. */
static inline struct deadline deadline_after(int limit_ms)
{
	uint64_t step_ns;

	if (limit_ms < 0)
		return (struct deadline){ .due = NEVER };
	step_ns = min_u32((uint32_t)limit_ms, 1000) * NS_PER_MS / DEADLINE_STEPS;
	return (struct deadline){
		.due = clock_after(limit_ms) - (DEADLINE_STEPS - 1) * step_ns,
		.step_ns = (uint32_t)step_ns,
		.credit = DEADLINE_STEPS * DEADLINE_LATE_STEPS_PER_STEP,
	};
}

/* Takes the step that is due, if any. After false, call it again in deadline_next_ms(). */
static inline bool deadline_expired(struct deadline *deadline)
{
	const uint64_t now = clock_now();
	bool late;

	if (now < deadline->due)
		return false;
	/* Allow an extra millisecond, since timers are rounded to whole ones. */
	late = now - deadline->due > deadline->step_ns + NS_PER_MS;
	deadline->credit -= late ? 1 : DEADLINE_LATE_STEPS_PER_STEP;
	if (deadline->credit <= 0) {
		deadline->credit = 0;
		return true;
	}
	deadline->due = (late ? now : deadline->due) + deadline->step_ns;
	return false;
}

/* -1 if there is no limit. */
static inline int deadline_next_ms(const struct deadline *deadline)
{
	return clock_ms_until(deadline->due);
}

#endif
