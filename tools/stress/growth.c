/* What must stay bounded while an instance is busy, and the peaks that show whether it did. */
#include <malloc.h>
#include <stdlib.h>
#include <unistd.h>

#include "tools/stress/stress.h"

/*
 * A backlog alone is not a failure, since the thread that tears objects down may have been
 * preempted. It is one if it lasts for this many teardowns, or this many samples, without a break.
 */
#define TEARDOWNS_TO_CATCH_UP (UINT64_C(8) * BACKLOG)
#define SAMPLES_TO_CATCH_UP 5000

/* Each scenario limits its objects, and all of them together take a fraction of this. */
#define MOST_HEAP ((size_t)128 << 20)
/* Measuring the heap locks and walks it. */
#define SAMPLES_PER_MEASUREMENT 32

static _Atomic uint64_t peaks[QUARTERS][GAUGE_KINDS];
static uint64_t run_start, destroyed_before_backlog;
static unsigned samples, samples_in_backlog;
static size_t heap_before_round;

size_t heap_in_use(void)
{
	struct mallinfo2 info = mallinfo2();

	return info.uordblks + info.hblkhd;
}

static uint64_t resident_bytes(void)
{
	FILE *file = fopen("/proc/self/statm", "re");
	char line[128], *second;

	if (!file || !fgets(line, sizeof(line), file))
		fail("cannot read /proc/self/statm (errno %d)", errno);
	(void)fclose(file);
	(void)strtoull(line, &second, 10);
	return strtoull(second, NULL, 10) * (uint64_t)sysconf(_SC_PAGESIZE);
}

static void record(enum gauge gauge, uint64_t value)
{
	const double part = (double)(ibal_now() - run_start) / (options.seconds * (double)SECOND);
	const unsigned quarter = part < 1 ? (unsigned)(part * QUARTERS) : QUARTERS - 1;

	if (value > peaks[quarter][gauge])
		peaks[quarter][gauge] = value;
}

uint64_t growth_peak(unsigned quarter, enum gauge gauge)
{
	return peaks[quarter][gauge];
}

void growth_begin_round(void)
{
	if (!run_start)
		run_start = ibal_now();
	samples = samples_in_backlog = 0;
	destroyed_before_backlog = 0;
	heap_before_round = heap_in_use();
	record(GAUGE_IDLE_HEAP, heap_before_round >> 10);
}

static void check_backlog(void)
{
	struct ibal_counters counters;

	expect(ibal_get_counters(world.al, &counters), 0, "ibal_get_counters");
	record(GAUGE_CLOSING, counters.closing);
	if (counters.closing < BACKLOG)
		samples_in_backlog = 0;
	else if (!samples_in_backlog++)
		destroyed_before_backlog = counters.destroyed;
	else if (counters.destroyed - destroyed_before_backlog > TEARDOWNS_TO_CATCH_UP ||
		 samples_in_backlog > SAMPLES_TO_CATCH_UP)
		fail("teardown does not keep up: %llu objects are closing, and there have been "
		     "over %d throughout the last %llu teardowns",
		     (unsigned long long)counters.closing, BACKLOG,
		     (unsigned long long)(counters.destroyed - destroyed_before_backlog));
}

static void check_memory(void)
{
	const size_t heap = heap_in_use();

	record(GAUGE_HEAP, heap >> 10);
	record(GAUGE_RESIDENT, resident_bytes() >> 10);
	if (heap > heap_before_round + MOST_HEAP)
		fail("memory grows without bound: the heap has gained %zu MiB in this round",
		     (heap - heap_before_round) >> 20);
}

bool growth_in_backlog(void)
{
	return samples_in_backlog;
}

void growth_sample(void)
{
	check_backlog();
	if (samples++ % SAMPLES_PER_MEASUREMENT == 0)
		check_memory();
}
