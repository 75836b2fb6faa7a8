/*
 * Ways to make the process's other threads execute a full fence. Each gives 0 or -errno. The last
 * two stand in for the first in a sandbox that begins to refuse it.
 */
#ifndef AL_CORE_BARRIER_H
#define AL_CORE_BARRIER_H

#include <sched.h>

int ibal__barrier_register(void);
int ibal__barrier_by_membarrier(void);
/* One thread at a time may call it. */
int ibal__barrier_by_page(void);
/* Serves the threads that can run only on those CPUs. */
int ibal__barrier_by_visits(const cpu_set_t *cpus);

#endif
