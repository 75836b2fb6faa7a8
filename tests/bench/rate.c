/* The host's time for each request on libmlx5, through the library and through libibverbs alone. */
#include <alloca.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/bench/neighbour.h"
#include "tests/bench/trial.h"

enum {
	REQUESTS = 4096, /* in a round: about half a millisecond */
	ROUNDS = 8,
	HANDLE_GAPS = 64,
	HANDLE_PASSES = 3,
	PAGE = 4096
};

struct sample {
	struct trial_attr attr;
	bench_loop_fn *storm; /* what the other core does with the trial, or NULL */
	bool mean;	      /* of the rounds, not the best: the disturbance is what is measured */
};

static __attribute__((noinline)) double time_trial(const struct sample *sample)
{
	struct trial *trial = trial_open(&sample->attr);
	struct neighbour neighbour = { .loop = sample->storm, .arg = trial };
	double busy = INFINITY, idle = INFINITY, sum = 0;

	trial_round(trial, REQUESTS, false);
	neighbour_start(&neighbour);
	for (unsigned round = 0; round < ROUNDS; round++) {
		double with = trial_round(trial, REQUESTS, false);
		double without = trial_round(trial, REQUESTS, true);

		busy = with < busy ? with : busy;
		idle = without < idle ? without : idle;
		sum += with - without;
	}
	neighbour_stop(&neighbour);
	trial_close(trial);
	return sample->mean ? sum / ROUNDS : busy - idle;
}

/* Where the stack and the heap lie within a page can change a time by a tenth, so both move. */
static double time_shifted(void *sample)
{
	uint64_t noise = bench_now_ns();

	bench_use(alloca(1 + noise % PAGE));
	bench_use(malloc(1 + noise / PAGE % PAGE));
	return time_trial(sample);
}

/* In a new process, so that each sample gets the same handles and doorbell registers. */
static double measure(void *sample)
{
	static bool prepared;

	if (!prepared)
		trial_prepare();
	prepared = true;
	return bench_in_child(time_shifted, sample);
}

/*
 * The addresses of the program and its libraries can also change a time by a tenth, and a fork
 * keeps them. So this starts the program again for each sample, which answer_if_asked() takes.
 */
static double measure_anew(void *sample)
{
	const struct trial_attr *attr = &((struct sample *)sample)->attr;
	char text[64];
	FILE *answer;

	snprintf(text, sizeof(text), "RATE_SAMPLE=%d%d%td /proc/%d/exe --list", attr->raw,
		 attr->single_threaded, attr->shape - shapes, getpid());
	answer = popen(text, "r");
	bench_need(answer && fgets(text, sizeof(text), answer) && !pclose(answer), "take a sample");
	return strtod(text, NULL);
}

static void answer_if_asked(void)
{
	const char *asked = getenv("RATE_SAMPLE");
	struct sample sample = { 0 };

	if (!asked)
		return;
	sample.attr.raw = asked[0] == '1';
	sample.attr.single_threaded = asked[1] == '1';
	sample.attr.shape = shapes + strtoul(asked + 2, NULL, 10);
	printf("%f\n", measure(&sample));
	exit(EXIT_SUCCESS);
}

static const char *mode_name(bool single_threaded)
{
	return single_threaded ? "single-threaded" : "default";
}

static void run_shape(const struct shape *shape, bool single_threaded)
{
	struct sample ours = { .attr = { .shape = shape, .single_threaded = single_threaded } };
	struct sample raw = { .attr = { .shape = shape, .raw = true } };
	char name[64];

	snprintf(name, sizeof(name), "rate/%s/%s", shape->name, mode_name(single_threaded));
	bench_run(&(struct bench_row){
		.name = name,
		.unit = "ns",
		.sides = {
			{ "ibal", measure_anew, &ours, 0 },
			{ "libibverbs", measure_anew, &raw, shape->margin * (single_threaded ? 0.9 : 0.8) },
		},
	});
}

/* The two pairs of handles are picked first and timed afresh, so that no lucky sample counts. */
struct pairs {
	struct sample worst, best;
	bool picked;
};

static struct pairs *picked(struct pairs *pairs)
{
	struct sample sample = pairs->worst;
	unsigned *worst = &pairs->worst.attr.handle_gap, *best = &pairs->best.attr.handle_gap;
	double ns[HANDLE_GAPS];

	if (pairs->picked)
		return pairs;
	/* Noise only adds time, and comes in spells, so each gap keeps its best of some passes. */
	for (unsigned i = 0; i < HANDLE_PASSES * HANDLE_GAPS; i++) {
		unsigned gap = sample.attr.handle_gap = i % HANDLE_GAPS;
		double again = measure(&sample);

		if (i == gap || again < ns[gap])
			ns[gap] = again;
	}
	pairs->best = pairs->worst;
	for (unsigned gap = 0; gap < HANDLE_GAPS; gap++) {
		*worst = ns[gap] > ns[*worst] ? gap : *worst;
		*best = ns[gap] < ns[*best] ? gap : *best;
	}
	pairs->picked = true;
	return pairs;
}

static double measure_worst(void *pairs)
{
	return measure(&picked(pairs)->worst);
}

static double measure_best(void *pairs)
{
	return measure(&picked(pairs)->best);
}

static void run_handles(bool single_threaded)
{
	struct pairs pairs = { .worst.attr = { shapes, .single_threaded = single_threaded } };
	char name[64];

	snprintf(name, sizeof(name), "handles/%s", mode_name(single_threaded));
	bench_run(&(struct bench_row){
		.name = name,
		.unit = "ns",
		.sides = {
			{ "worst pair", measure_worst, &pairs, 0 },
			{ "best pair", measure_best, &pairs, 0.95 },
		},
	});
}

/* Waiting for each destroy denies the dispatcher a batch, so each costs a barrier of its own. */
static void destroy_objects(void *trial, size_t count)
{
	ibal_obj_t obj;

	while (count--) {
		bench_check(ibal_obj_create(trial_station(trial)->al.obj, NULL, &obj));
		bench_check(ibal_destroy_wait(obj, -1));
	}
}

static void destroy_qps(void *trial, size_t count)
{
	const struct ibal_qp_attr attr = { .send_cq = trial_cq(trial) };
	struct station *station = trial_station(trial);

	while (count--) {
		ibal_qp_t qp = station_idle_qp(station, station->pd, station->lkey, attr);

		bench_check(ibal_destroy_wait(qp.obj, -1));
	}
}

static void run_storm(const char *name, struct trial_attr attr, bench_loop_fn *storm, double target)
{
	struct sample stormy = { attr, storm, true }, calm = { attr, NULL, true };

	bench_run(&(struct bench_row){
		.name = name,
		.unit = "ns",
		.cores = 2,
		.sides = {
			{ "beside destroys", measure, &stormy, 0 },
			{ "no destroys", measure, &calm, target },
		},
	});
}

BENCH_GROUP(rates)
{
	struct sample plain = { .attr = { .shape = shapes } };
	struct sample counted = { .attr = { .shape = shapes, .counted_pins = true } };
	const struct trial_attr alone = { .shape = shapes, .single_threaded = true };

	answer_if_asked();
	for (const struct shape *shape = shapes; shape->name; shape++) {
		run_shape(shape, false);
		run_shape(shape, true);
	}
	run_handles(false);
	run_handles(true);
	run_storm("storm/objects/default", plain.attr, destroy_objects, 1 / 1.3);
	run_storm("storm/objects/single-threaded", alone, destroy_objects, 1 / 1.3);
	run_storm("storm/objects/counted-pins", counted.attr, destroy_objects, 1 / 1.3);
	run_storm("storm/qps-of-its-cq", plain.attr, destroy_qps, 0);
	bench_run(&(struct bench_row){
		.name = "counted-pins",
		.unit = "ns",
		.sides = {
			{ "counted_pins", measure, &counted, 0 },
			{ "default", measure, &plain, 1 / 1.5 },
		},
	});
}
