/*
 * One shape of traffic on the mlx5 model, through the library or through libibverbs alone. Every QP
 * is connected to itself. The adapter runs only when it is called, between the posts and the polls,
 * so that its work can be left out of the time and of the instruction count.
 */
#ifndef TESTS_BENCH_TRIAL_H
#define TESTS_BENCH_TRIAL_H

#include "tests/bench/station.h"

enum traffic {
	WRITES,
	READS,
	RECEIVES,
	TARGET_ROUNDS /* a receive from an SRQ, then a write and an inline send in one chain */
};

struct shape {
	const char *name;
	enum traffic traffic;
	unsigned batch; /* requests between polls; it divides CHAIN_MAX */
	unsigned qps;
	unsigned mrs; /* a power of two */
	bool chained, inlined;
	bool selective; /* only the last request of a batch is signaled */
	bool polled;	/* the CQ is IBAL_CQ_POLL, not IBAL_CQ_MANUAL */
	double margin;	/* the share of the usual target that it has to reach */
};

/* The first is one write at a time, and the last has no name. */
extern const struct shape shapes[];

struct trial_attr {
	const struct shape *shape;
	bool raw; /* libibverbs alone; the rest then has no effect */
	bool single_threaded, counted_pins;
	unsigned handle_gap; /* objects to create between the CQ and the QPs */
};

/* Call it once, before any trial. It ends the program if the model is not there. */
void trial_prepare(void);

struct trial *trial_open(const struct trial_attr *attr);

/*
 * Posts and completes so many requests, a multiple of CHAIN_MAX, and returns the host's nanoseconds
 * for each. An idle round runs the same loop without posts or polls, to be subtracted.
 */
double trial_round(struct trial *trial, unsigned requests, bool idle);

/* Ends the program unless every request completed and moved its bytes. */
void trial_close(struct trial *trial);

/* The library's objects, for a neighbour to work beside. */
struct station *trial_station(const struct trial *trial);
ibal_cq_t trial_cq(const struct trial *trial);

#endif
