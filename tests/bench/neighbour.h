/* A thread on the second core that repeats a loop, beside what is being measured on the first. */
#ifndef TESTS_BENCH_NEIGHBOUR_H
#define TESTS_BENCH_NEIGHBOUR_H

#include <pthread.h>
#include <stdatomic.h>

#include "tests/bench/bench.h"

enum {
	NEIGHBOUR_CORE = 1
};

struct neighbour {
	bench_loop_fn *loop; /* NULL: there is no thread */
	void *arg;
	pthread_t thread;
	_Alignas(BENCH_APART) atomic_bool started, stop;
};

/* Returns once the loop has run for the first time. */
void neighbour_start(struct neighbour *neighbour);
void neighbour_stop(struct neighbour *neighbour);

#endif
