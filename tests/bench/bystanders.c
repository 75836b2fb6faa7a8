/* What idle threads, a large dump and slow native calls cost work that has nothing to do with them.
 */
#include <errno.h>
#include <semaphore.h>
#include <time.h>

#include "tests/bench/neighbour.h"
#include "tests/bench/station.h"

enum {
	SMALL_STACK = 256 << 10,
	SLOW_QPS = 40,
	SLOW_CALL_MS = 5
};

static ibal_t al;
static sem_t pinned, never;

static void *pin_once_and_sleep(void *unused)
{
	bench_check(ibal_pin(al.obj, NULL));
	ibal_unpin(al.obj);
	sem_post(&pinned);
	sem_wait(&never);
	return unused;
}

static void create_and_destroy(void *unused, size_t count)
{
	ibal_obj_t obj;

	(void)unused;
	while (count--) {
		bench_check(ibal_obj_create(al.obj, NULL, &obj));
		bench_check(ibal_destroy_wait(obj, -1));
	}
}

static double beside_idle_threads(void *count)
{
	pthread_attr_t attr;
	pthread_t thread;

	bench_check(ibal_open(NULL, &al));
	sem_init(&pinned, 0, 0);
	sem_init(&never, 0, 0);
	pthread_attr_init(&attr);
	pthread_attr_setstacksize(&attr, SMALL_STACK);
	for (unsigned i = 0; i < *(unsigned *)count; i++) {
		errno = pthread_create(&thread, &attr, pin_once_and_sleep, NULL);
		bench_need(!errno, "start a thread");
		sem_wait(&pinned);
	}
	create_and_destroy(NULL, 1000);
	return bench_time_busy_loop(create_and_destroy, NULL);
}

static clockid_t dumper_clock;
static _Atomic double longest_stall_us;

/* In the dumping thread's processor time, which other programs cannot stretch. */
static double dumper_us(void)
{
	struct timespec now;

	clock_gettime(dumper_clock, &now);
	return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static void time_a_create(void *unused, size_t count)
{
	while (count--) {
		double start = dumper_us(), stall;

		create_and_destroy(unused, 1);
		stall = dumper_us() - start;
		if (stall > longest_stall_us)
			longest_stall_us = stall;
	}
}

static double beside_a_dump(void *count)
{
	struct neighbour creator = { .loop = time_a_create };
	FILE *sink = fopen("/dev/null", "w");
	ibal_obj_t obj;

	bench_need(sink, "open /dev/null");
	pthread_getcpuclockid(pthread_self(), &dumper_clock);
	bench_check(ibal_open(NULL, &al));
	for (unsigned i = 0; i < *(unsigned *)count; i++)
		bench_check(ibal_obj_create(al.obj, NULL, &obj));
	neighbour_start(&creator);
	bench_check(ibal_dump(al.obj, IBAL_DUMP_TEXT, sink));
	neighbour_stop(&creator);
	fclose(sink);
	return longest_stall_us;
}

static struct ibv_recv_wr ping_recv;
static struct ibv_send_wr ping_send = { .opcode = IBV_WR_SEND };
static _Atomic uint64_t last_call, longest_gap;

static void ping(ibal_qp_t qp)
{
	bench_check(ibal_qp_post_recv(qp, &ping_recv));
	bench_check(ibal_qp_post_send(qp, &ping_send));
}

static void ping_again(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *unused)
{
	const uint64_t now = bench_now_ns();

	(void)unused;
	if (last_call && now - last_call > longest_gap)
		longest_gap = now - last_call;
	last_call = now;
	for (int i = 0; i < count; i++) {
		if (wc[i].opcode == IBV_WC_RECV)
			ping(qp);
	}
}

/* The longest wait of a busy CQ's handler while QPs with a receive posted are torn down. */
static double beside_slow_destroys(void *threads)
{
	const struct ibal_attr attr = { .threads = *(unsigned *)threads };
	struct station *station = station_open("soft:slow=5000", &attr);
	struct ibal_qp_attr busy = { .on_completion = ping_again }, idle = { 0 };
	ibal_qp_t qp;

	bench_check(ibal_obj_create(station->al.obj, NULL, &idle.obj.owner));
	idle.send_cq = station_cq(station, IBAL_CQ_DISPATCH);
	for (unsigned i = 0; i < SLOW_QPS; i++)
		station_idle_qp(station, station->pd, station->lkey, idle);
	busy.send_cq = station_cq(station, IBAL_CQ_DISPATCH);
	bench_check(ibal_qp_create(station->pd, &busy, &qp));
	station_link(qp, qp);
	ping(qp);
	bench_check(ibal_destroy_wait(idle.obj.owner, -1));
	return (double)longest_gap / 1e6;
}

struct sample {
	double (*measure)(void *count);
	unsigned count;
};

static double in_child(void *arg)
{
	struct sample *sample = arg;

	return bench_in_child(sample->measure, &sample->count);
}

static void run_slow_row(const char *name, unsigned threads, double most_calls)
{
	bench_run(&(struct bench_row){
		.name = name,
		.unit = "ms",
		.rounds = 3,
		.limit = most_calls * SLOW_CALL_MS,
		.sides = { { "ibal", in_child, &(struct sample){ beside_slow_destroys, threads },
			     0 } },
	});
}

BENCH_GROUP(bystanders)
{
	bench_run(&(struct bench_row){
		.name = "bystanders/threads",
		.unit = "ns",
		.rounds = 5,
		.sides = {
			{ "2,000 idle threads", in_child, &(struct sample){ beside_idle_threads, 2000 }, 0 },
			{ "200 idle threads", in_child, &(struct sample){ beside_idle_threads, 200 }, 0.8 },
		},
	});
	bench_run(&(struct bench_row){
		.name = "bystanders/dump",
		.unit = "us",
		.rounds = 5,
		.cores = 2,
		.sides = {
			{ "500,000 objects", in_child, &(struct sample){ beside_a_dump, 500000 }, 0 },
			{ "50,000 objects", in_child, &(struct sample){ beside_a_dump, 50000 }, 0.33 },
		},
	});
	run_slow_row("bystanders/slow-destroys/1-thread", 1, 1.5);
	run_slow_row("bystanders/slow-destroys/2-threads", 2, 0.9);
}
