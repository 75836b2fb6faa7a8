/*
 * The benchmark's frame. A group of rows is one file, listed in local.mk:
 *
 *	BENCH_GROUP(sorting)
 *	{
 *		bench_run(&(struct bench_row){
 *			.name = "sort/1000",
 *			.unit = "ns",
 *			.sides = { { "ibal", measure_ours, &input },
 *				   { "qsort", measure_qsort, &input, .target = 1.5 } },
 *		});
 *	}
 *
 * The sides of a row take turns, round after round, so that all meet the same noise.
 *
 * There are three programs. tests/bench/rate needs the mlx5 model, tests/bench/bench no device, and
 * tests/bench/guest one of the kernel's. docs/performance.md has their command lines.
 */
#ifndef TESTS_BENCH_BENCH_H
#define TESTS_BENCH_BENCH_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
	BENCH_MAX_SIDES = 6,
	BENCH_MAX_THREADS = 8,
	BENCH_APART = 128 /* processors fetch cache lines in pairs */
};

struct bench_side {
	const char *name;
	double (*measure)(void *arg); /* one sample of a cost, so that less is better */
	void *arg;
	double target; /* the least that this side's cost over the first side's should be, or 0 */
};

struct bench_row {
	const char *name;
	const char *unit;
	unsigned rounds; /* 0: the default */
	unsigned cores;	 /* with fewer than this, the row is skipped */
	double limit;	 /* the most that the first side should cost, or 0 */
	struct bench_side sides[BENCH_MAX_SIDES]; /* ours first */
};

/* Measures and reports a row, if the command line selects it. */
void bench_run(const struct bench_row *row);

typedef void bench_loop_fn(void *arg, size_t count);

/* Runs a loop for some milliseconds on that many cores at once. Returns ns per iteration of one. */
double bench_time_loop(bench_loop_fn *loop, void *arg, unsigned threads);

/* The same, but each thread has an argument of its own. */
double bench_time_loops(bench_loop_fn *loop, void *const *args, unsigned threads);

/* The same, but one thread after the other, so that a slow core counts in both figures. */
double bench_time_in_turn(bench_loop_fn *loop, void *const *args, unsigned threads);

/*
 * One thread, by its own processor time. For a loop that never sleeps, this leaves out only noise.
 */
double bench_time_busy_loop(bench_loop_fn *loop, void *arg);

/* Has each loop run just so many times, with no warming up, for a profiler that counts. */
void bench_fix_iterations(size_t count);

/* Takes a sample in a process of its own, on a fixed core, so that earlier ones leave no trace. */
double bench_in_child(double (*measure)(void *arg), void *arg);

/* Two processes, each on a core of its own. link is a stream socket between them. */
struct bench_pair {
	double (*measure)(void *arg, int link);
	void (*serve)(void *arg, int link);
	void *arg;
};

/*
 * Takes a sample with a struct bench_pair, so it can be a side's measure. It returns when both
 * processes have; if either fails or hangs, it ends the other and the benchmark.
 */
double bench_in_pair(void *arg);

/* Pass exactly size bytes over a link, such as an address. */
void bench_tell(int link, const void *bytes, size_t size);
void bench_hear(int link, void *bytes, size_t size);

/* Returns once the other process has called it too. */
void bench_meet(int link);

/* The kernel's device that --device names, and the IPv4 address on it that --address gives. */
const char *bench_device(void);
const char *bench_address(void);

/* How many cores the benchmark may use, and binding the calling thread to the nth of them. */
unsigned bench_cores(void);
void bench_bind(unsigned nth);

uint64_t bench_now_ns(void);

/* In ascending order. */
void bench_sort(double *values, size_t count);

__attribute__((noreturn, format(printf, 1, 2))) void bench_die(const char *format, ...);

/* Ends the benchmark with ibal_last_error() if a call of the library failed. */
__attribute__((noreturn)) void bench_die_of_ibal(void);

static inline void bench_check(int result)
{
	if (__builtin_expect(result < 0, 0))
		bench_die_of_ibal();
}

/* Ends the benchmark with "cannot WHAT" and errno, unless ok. */
void bench_need(bool ok, const char *what);

/* Zeroed memory that starts a cache line, to be freed with free(). */
void *bench_alloc(size_t size);

/* Makes the compiler believe that a pointer, and all memory, is used. */
static inline void bench_use(const void *pointer)
{
	__asm__ volatile("" : : "r"(pointer) : "memory");
}

#define BENCH_GROUP(name)                                              \
	static void name(void);                                        \
	__attribute__((constructor)) static void register_##name(void) \
	{                                                              \
		static struct bench_group group = { name, NULL };      \
		bench_register(&group);                                \
	}                                                              \
	static void name(void)

struct bench_group {
	void (*run)(void);
	struct bench_group *next;
};

void bench_register(struct bench_group *group);

#ifdef __cplusplus
}
#endif

#endif
