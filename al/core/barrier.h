/*
 * Ways to make the process's other threads execute a full fence. Each returns 0 or -errno. The last
 * two are fallbacks, for a sandbox that starts refusing membarrier() after the open.
 */
#ifndef AL_CORE_BARRIER_H
#define AL_CORE_BARRIER_H

#include <sched.h>

int ibal__barrier_register(void);
int ibal__barrier_by_membarrier(void);
/* One thread at a time may call it. */
int ibal__barrier_by_page(void);
/* Covers only threads whose affinity is within those CPUs. */
int ibal__barrier_by_visits(const cpu_set_t *cpus);

#endif
