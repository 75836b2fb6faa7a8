#include "complib/lock.h"

#include <sched.h>
#include <time.h>

enum {
	SPINS = 64,
	YIELDS = 16,
	NAP_NS = 50000
};

#if defined(__x86_64__) || defined(__i386__)
#define RELAX "pause"
#elif defined(__aarch64__)
#define RELAX "yield"
#else
#define RELAX ""
#endif

void ibal__give_way(unsigned tries)
{
	static const struct timespec nap = { 0, NAP_NS };

	/* Sleep in the end, because sched_yield() does not let a lower-priority thread run. */
	if (tries < YIELDS)
		sched_yield();
	else
		nanosleep(&nap, NULL);
}

COLD void ibal__lock_contended(struct lock *lock)
{
	for (unsigned tries = 0; load_relaxed(&lock->held) || !lock_try(lock); tries++) {
		if (tries < SPINS)
			__asm__ volatile(RELAX);
		else
			ibal__give_way(tries - SPINS);
	}
}
