/* What traffic does to teardown. Each has a core of its own. */
#include <stdlib.h>

#include "tests/bench/neighbour.h"
#include "tests/bench/standin.h"
#include "tests/bench/station.h"

enum {
	DESTROYS = 1000
};

static void note_time(void *context)
{
	*(uint64_t *)context = bench_now_ns();
}

static int compare(const void *left, const void *right)
{
	uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;

	return (a > b) - (a < b);
}

static double destroy_percentile(struct station *station, ibal_cq_t cq)
{
	uint64_t times[DESTROYS], gone;
	const struct ibal_qp_attr attr = {
		.obj = { .context = &gone, .on_destroyed = note_time },
		.send_cq = cq,
	};
	const size_t rank = DESTROYS * 99 / 100 - 1;

	for (size_t i = 0; i < DESTROYS; i++) {
		ibal_qp_t qp = station_idle_qp(station, station->pd, station->lkey, attr);
		uint64_t called = bench_now_ns();

		bench_check(ibal_destroy_wait(qp.obj, -1));
		times[i] = gone - called;
	}
	qsort(times, DESTROYS, sizeof(*times), compare);
	return (double)times[rank] / 1000;
}

static double destroy_beside(bench_loop_fn *traffic)
{
	struct station *station = station_open(STANDIN_NAME, &(struct ibal_attr){ .threads = 1 });
	struct lane *lane = lane_open_alone(station, CHAIN_MAX);
	struct neighbour poller = { .loop = traffic, .arg = lane };
	double us;

	neighbour_start(&poller);
	us = destroy_percentile(station, lane->cq);
	neighbour_stop(&poller);
	station_close(station);
	return us;
}

static double destroy_beside_poller(void *unused)
{
	(void)unused;
	return destroy_beside(lane_send);
}

static double destroy_in_quiet(void *unused)
{
	(void)unused;
	return destroy_beside(NULL);
}

/* The dispatcher itself carries the traffic, on a CQ that is never empty. */
static double destroy_beside_handlers(void *unused)
{
	struct station *station;
	double us;

	(void)unused;
	bench_bind(NEIGHBOUR_CORE); /* for the dispatcher to inherit */
	station = station_open(STANDIN_NAME, &(struct ibal_attr){ .threads = 1 });
	bench_bind(0);
	us = destroy_percentile(station, lane_open_endless(station)->cq);
	station_close(station);
	return us;
}

static double in_child(void *measure)
{
	return bench_in_child(*(double (**)(void *))measure, NULL);
}

BENCH_GROUP(teardown)
{
	double (*measures[])(void *) = { destroy_in_quiet, destroy_beside_poller,
					 destroy_beside_handlers };

	bench_run(&(struct bench_row){
		.name = "destroy/99th-percentile",
		.unit = "us",
		.rounds = 11,
		.cores = 2,
		.sides = {
			{ "no traffic", in_child, &measures[0], 0 },
			{ "a polling thread", in_child, &measures[1], 0 },
			{ "a busy dispatcher", in_child, &measures[2], 0 },
		},
	});
}
