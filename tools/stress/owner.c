/*
 * Enforces what single_threaded requires of its user. Such CQs are divided into groups. At most one
 * worker owns a group at a time, and only that worker processes its CQs and posts to their QPs.
 */
#include "tools/stress/fabric.h"

#define GROUPS 3

/* Its address identifies the thread. */
static _Thread_local char self;
static const char *_Atomic owners[GROUPS];

void groups_reset(void)
{
	for (unsigned i = 0; i < GROUPS; i++)
		owners[i] = NULL;
}

unsigned group_pick(void)
{
	return 1 + random_below(GROUPS);
}

/*
 * Relaxed, so that the check adds no ordering between threads. A thread always sees its own claim.
 */
bool group_is_mine(unsigned group)
{
	return !group || atomic_load_explicit(&owners[group - 1], memory_order_relaxed) == &self;
}

void group_claim(unsigned group)
{
	const char *nobody = NULL;

	atomic_compare_exchange_strong_explicit(&owners[group - 1], &nobody, &self,
						memory_order_acquire, memory_order_relaxed);
}

void group_release(unsigned group)
{
	atomic_store_explicit(&owners[group - 1], NULL, memory_order_release);
}
