/* Counters and random numbers. Neither orders threads, which would hide races from a sanitizer. */
#include "tools/stress/stress.h"

#define GOLDEN UINT64_C(0x9e3779b97f4a7c15)

static struct shard {
	_Alignas(128) _Atomic uint64_t counts[TALLY_KINDS];
} shards[32];

static _Thread_local struct shard *shard;
static _Thread_local uint64_t state;

static unsigned next_thread(void)
{
	static atomic_uint threads;

	return atomic_fetch_add_explicit(&threads, 1, memory_order_relaxed);
}

void tally(enum tally which, uint64_t amount)
{
	if (!shard)
		shard = &shards[next_thread() % COUNT_OF(shards)];
	atomic_fetch_add_explicit(&shard->counts[which], amount, memory_order_relaxed);
}

uint64_t tally_total(enum tally which)
{
	uint64_t total = 0;

	for (size_t i = 0; i < COUNT_OF(shards); i++)
		total += atomic_load_explicit(&shards[i].counts[which], memory_order_relaxed);
	return total;
}

/* The output function of SplitMix64. */
uint64_t scramble(uint64_t value)
{
	value = (value ^ (value >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
	value = (value ^ (value >> 27)) * UINT64_C(0x94d049bb133111eb);
	return value ^ (value >> 31);
}

void random_seed(uint64_t stream)
{
	state = scramble(scramble(options.seed + GOLDEN) + stream);
}

uint64_t random_next(void)
{
	/* The library's own threads have no seed yet when they first get here. */
	if (!state)
		random_seed(~(uint64_t)next_thread());
	state += GOLDEN;
	return scramble(state);
}

unsigned random_below(unsigned bound)
{
	return (unsigned)(((random_next() >> 32) * bound) >> 32);
}

bool one_in(unsigned odds)
{
	return random_below(odds) == 0;
}
