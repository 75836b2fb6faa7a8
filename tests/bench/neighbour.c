#include "tests/bench/neighbour.h"

#include <errno.h>

static void *repeat(void *arg)
{
	struct neighbour *neighbour = arg;

	bench_bind(NEIGHBOUR_CORE);
	neighbour->loop(neighbour->arg, 1);
	neighbour->started = true;
	while (!neighbour->stop)
		neighbour->loop(neighbour->arg, 1);
	return NULL;
}

void neighbour_start(struct neighbour *neighbour)
{
	if (!neighbour->loop)
		return;
	errno = pthread_create(&neighbour->thread, NULL, repeat, neighbour);
	bench_need(!errno, "start a thread");
	while (!neighbour->started)
		sched_yield();
}

void neighbour_stop(struct neighbour *neighbour)
{
	neighbour->stop = true;
	if (neighbour->loop)
		pthread_join(neighbour->thread, NULL);
}
