/*
 * What a close costs as the queues round it grow, and beside a thread that polls. These use the
 * soft device, because the stand-in has no SRQs or connections.
 */
#include <arpa/inet.h>
#include <ibal/cm.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "tests/bench/neighbour.h"
#include "tests/bench/station.h"

enum {
	MRS_PER_QP = 64,
	MR_CLOSES = 1000,
	SRQS = 8, /* so that the cost of each wake-up is shared */
	SRQ_ROUNDS = 8,
	DEFERRED_US = 25 * 1000, /* longer than any work that a close puts off */
	TEARDOWNS = 15
};

static double cpu_us(void)
{
	struct timespec now;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
	return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static void do_pending_work(const struct station *station)
{
	int work;

	do
		bench_check(work = ibal_progress(station->al, 0));
	while (work);
}

static uint64_t objects_closing(const struct station *station)
{
	struct ibal_counters counters;

	bench_check(ibal_get_counters(station->al, &counters));
	return counters.closing;
}

static void finish_closes(const struct station *station)
{
	while (objects_closing(station))
		bench_check(ibal_progress(station->al, 1));
}

static void ignore(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context)
{
	(void)qp;
	(void)wc;
	(void)count;
	(void)context;
}

static ibal_qp_t open_qp(const struct station *station, struct ibal_qp_attr attr)
{
	ibal_qp_t qp;

	attr.on_completion = ignore;
	bench_check(ibal_qp_create(station->pd, &attr, &qp));
	return qp;
}

static ibal_srq_t open_srq(const struct station *station, unsigned depth)
{
	ibal_srq_t srq;

	bench_check(
		ibal_srq_create(station->pd, &(struct ibal_srq_attr){ .cap.max_wr = depth }, &srq));
	return srq;
}

static struct ibv_sge sge_in(const struct station *station, ibal_mr_t mr)
{
	struct ibv_sge sge = { (uintptr_t)station->memory, MESSAGE_SIZE, 0 };

	bench_check(ibal_mr_keys(mr, &sge.lkey, NULL));
	return sge;
}

/* Each MR is named by one posted buffer, and so waits until the SRQ goes too. */
static double close_mrs_of_an_srq(struct station *station, unsigned buffers)
{
	ibal_mr_t *mrs = bench_alloc(buffers * sizeof(*mrs));
	ibal_srq_t srq = open_srq(station, buffers);
	double start;

	for (unsigned i = 0; i < buffers; i++) {
		struct ibv_sge sge = sge_in(station, mrs[i] = station_mr(station, station->pd));

		bench_check(ibal_srq_post_recv(srq, &(struct ibv_recv_wr){ i, NULL, &sge, 1 }));
	}
	start = cpu_us();
	for (unsigned i = 0; i < buffers; i++)
		bench_check(ibal_destroy(mrs[i].obj));
	do_pending_work(station);
	if (objects_closing(station) != buffers)
		bench_die("an MR did not wait for its buffer");
	bench_check(ibal_destroy(srq.obj));
	finish_closes(station);
	free(mrs);
	return (cpu_us() - start) / buffers;
}

/* Every QP has a receive in each of many MRs. The MRs that close are others, which nothing names.
 */
static double close_mrs_beside_qps(struct station *station, unsigned qps)
{
	const struct ibal_qp_attr attr = { .send_cq = station_cq(station, IBAL_CQ_DISPATCH),
					   .cap = { 1, MRS_PER_QP, 1, 1, 0 } };
	struct ibv_sge sges[MRS_PER_QP];
	double start;

	for (unsigned i = 0; i < MRS_PER_QP; i++)
		sges[i] = sge_in(station, station_mr(station, station->pd));
	while (qps--) {
		ibal_qp_t qp = open_qp(station, attr);

		for (unsigned i = 0; i < MRS_PER_QP; i++)
			bench_check(ibal_qp_post_recv(
				qp, &(struct ibv_recv_wr){ i, NULL, &sges[i], 1 }));
	}
	start = cpu_us();
	for (unsigned i = 0; i < MR_CLOSES; i++)
		bench_check(ibal_destroy_wait(station_mr(station, station->pd).obj, -1));
	return (cpu_us() - start) / MR_CLOSES;
}

/* Closes one linked QP of each SRQ, and returns what that cost, with the work that follows it. */
static double close_one_qp_each(const struct station *station, ibal_cq_t cq, const ibal_srq_t *srqs)
{
	ibal_qp_t qps[SRQS];
	double start;

	for (unsigned i = 0; i < SRQS; i++)
		qps[i] = open_qp(station, (struct ibal_qp_attr){ .send_cq = cq,
								 .srq = srqs[i],
								 .cap.max_send_wr = 1 });
	for (unsigned i = 0; i < SRQS; i++)
		station_link(qps[i], qps[i ^ 1]);
	start = cpu_us();
	for (unsigned i = 0; i < SRQS; i++)
		bench_check(ibal_destroy(qps[i].obj));
	finish_closes(station);
	usleep(DEFERRED_US);
	do_pending_work(station);
	return cpu_us() - start;
}

static double close_qps_of_srqs(struct station *station, unsigned depth)
{
	struct ibv_sge sge = { (uintptr_t)station->memory, MESSAGE_SIZE, station->lkey };
	const struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 };
	ibal_cq_t cq = station_cq(station, IBAL_CQ_DISPATCH);
	ibal_srq_t srqs[SRQS];
	double us = 0;

	for (unsigned i = 0; i < SRQS; i++) {
		srqs[i] = open_srq(station, depth);
		for (unsigned posted = 0; posted < depth; posted++)
			bench_check(ibal_srq_post_recv(srqs[i], &wr));
		/* A QP that stays, so that the CQ keeps the room that it has for this SRQ. */
		open_qp(station, (struct ibal_qp_attr){ .send_cq = cq, .srq = srqs[i] });
	}
	close_one_qp_each(station, cq, srqs);
	for (unsigned round = 0; round < SRQ_ROUNDS; round++)
		us += close_one_qp_each(station, cq, srqs);
	return us / (SRQ_ROUNDS * SRQS);
}

static void accept_into(ibal_connreq_t request, const struct ibal_peer *peer, void *qp)
{
	(void)peer;
	bench_check(ibal_qp_accept(*(const ibal_qp_t *)qp, request, NULL));
}

static void note_connected(ibal_obj_t qp, const struct ibal_event *event, void *connected)
{
	(void)qp;
	if (event->type != IBAL_EVENT_CONNECTED)
		bench_die("a connection ended with status %d", event->status);
	*(bool *)connected = true;
}

/* With an idle connection on a CQ, each poll of the soft device makes a system call. */
static ibal_cq_t open_connected_cq(const struct station *station)
{
	static bool connected;
	const struct sockaddr_in loopback = { .sin_family = AF_INET,
					      .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	ibal_cq_t cq = station_cq(station, IBAL_CQ_MANUAL);
	ibal_qp_t passive = open_qp(
		station, (struct ibal_qp_attr){ .send_cq = station_cq(station, IBAL_CQ_DISPATCH) });
	ibal_qp_t active = open_qp(station, (struct ibal_qp_attr){ .obj.context = &connected,
								   .send_cq = cq,
								   .on_event = note_connected });
	const struct ibal_listener_attr attr = { .obj.context = &passive,
						 .address = (const struct sockaddr *)&loopback,
						 .on_request = accept_into };
	struct sockaddr_storage address;
	ibal_listener_t listener;

	bench_check(ibal_listener_create(station->dev.obj, &attr, &listener));
	bench_check(ibal_listener_get_addr(listener, &address));
	bench_check(ibal_qp_connect(active, (const struct sockaddr *)&address, NULL));
	for (connected = false; !connected;) {
		bench_check(ibal_progress(station->al, 1));
		bench_check(ibal_cq_process(cq, CHAIN_MAX));
	}
	bench_check(ibal_destroy_wait(listener.obj, -1));
	return cq;
}

static void spin_on(void *cq, size_t count)
{
	while (count--)
		bench_check(ibal_cq_process(*(const ibal_cq_t *)cq, CHAIN_MAX));
}

static void note_destroyed(void *destroyed)
{
	*(bool *)destroyed = true;
}

/* The longest ibal_progress(al, 0) in the teardown of a QP, in microseconds. */
static double longest_call(const struct station *station, ibal_cq_t cq, ibal_cq_t spun)
{
	bool destroyed = false;
	const struct ibal_qp_attr attr = {
		.obj = { .context = &destroyed, .on_destroyed = note_destroyed },
		.send_cq = cq,
	};
	ibal_qp_t qp = open_qp(station, attr);
	struct neighbour spinner = { .loop = spin_on, .arg = &spun };
	uint64_t longest = 0;

	neighbour_start(&spinner);
	bench_check(ibal_destroy(qp.obj));
	while (!destroyed) {
		uint64_t start = bench_now_ns(), took;

		bench_check(ibal_progress(station->al, 0));
		took = bench_now_ns() - start;
		longest = took > longest ? took : longest;
	}
	neighbour_stop(&spinner);
	return (double)longest / 1000;
}

/* A thread spins in both cases, so that they differ only in whether it shares the QP's CQ. */
static double tear_down_beside_spinner(struct station *station, unsigned shared)
{
	ibal_cq_t cq = open_connected_cq(station), other = open_connected_cq(station);
	double us[TEARDOWNS];

	for (unsigned i = 0; i < TEARDOWNS; i++)
		us[i] = longest_call(station, cq, shared ? cq : other);
	bench_sort(us, TEARDOWNS);
	return us[TEARDOWNS / 2];
}

struct job {
	double (*measure)(struct station *station, unsigned size);
	unsigned size;
	const char *name;
};

static double measure_here(void *arg)
{
	const struct job *job = arg;

	return job->measure(station_open("soft", NULL), job->size);
}

static double measure(void *job)
{
	return bench_in_child(measure_here, job);
}

static void run_row(const char *name, struct job hard, struct job easy, double target,
		    unsigned cores)
{
	bench_run(&(struct bench_row){
		.name = name,
		.unit = "us",
		.rounds = 5,
		.cores = cores,
		.sides = {
			{ hard.name, measure, &hard, 0 },
			{ easy.name, measure, &easy, target },
		},
	});
}

BENCH_GROUP(closing)
{
	run_row("close/mrs-of-an-srq", (struct job){ close_mrs_of_an_srq, 40000, "40,000 buffers" },
		(struct job){ close_mrs_of_an_srq, 4000, "4,000 buffers" }, 1.0 / 3, 1);
	run_row("close/mr-beside-qps", (struct job){ close_mrs_beside_qps, 1000, "1,000 QPs" },
		(struct job){ close_mrs_beside_qps, 100, "100 QPs" }, 1.0 / 3, 1);
	run_row("close/qp-of-an-srq", (struct job){ close_qps_of_srqs, 65000, "65,000 buffers" },
		(struct job){ close_qps_of_srqs, 6500, "6,500 buffers" }, 1.0 / 3, 1);
	run_row("close/qp-beside-a-poller",
		(struct job){ tear_down_beside_spinner, true, "on its CQ" },
		(struct job){ tear_down_beside_spinner, false, "on another CQ" }, 1.0 / 20, 2);
}
