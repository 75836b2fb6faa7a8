/* The word "slow", and what a dispatcher does between native calls that take time. */
#include <sched.h>
#include <time.h>

#include "tests/soft/bare.h"
#include "tests/support/rig.h"

#include <ibal/class.h>

#define SLOW_US 1000
#define SLOW_DEVICE "soft:slow=1000"

static atomic_uint slow_calls, calls_in_progress, overlapping_calls, handler_runs;
static atomic_bool calls_await_the_handler;
static void (*amid_next_call)(void);

/* The linker sends the library's calls here: see local.mk. */
/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
int __real_clock_nanosleep(clockid_t clock, int flags, const struct timespec *time,
			   struct timespec *left);
int __wrap_clock_nanosleep(clockid_t clock, int flags, const struct timespec *time,
			   struct timespec *left);

int __wrap_clock_nanosleep(clockid_t clock, int flags, const struct timespec *time,
			   struct timespec *left)
{
	const struct timespec moment = { .tv_nsec = 50000 };
	const unsigned runs = handler_runs;
	void (*const intruder)(void) = amid_next_call;
	int err;

	if (intruder) {
		amid_next_call = NULL;
		intruder();
	}
	slow_calls++;
	overlapping_calls += calls_in_progress++ > 0;
	while (calls_await_the_handler && handler_runs == runs && calls_in_progress == 1)
		__real_clock_nanosleep(CLOCK_MONOTONIC, 0, &moment, NULL);
	err = __real_clock_nanosleep(clock, flags, time, left);
	calls_in_progress--;
	return err;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static void require_one_slow_destroy(struct watch *watch)
{
	const unsigned before = slow_calls;
	const uint64_t start = ibal_now();

	rig_destroy(watch);
	require_eq(slow_calls, before + 1);
	require_ge(ibal_now() - start, SLOW_US * 1000);
}

TEST(slow_makes_each_destroy_and_modify_take_its_time_and_no_other_call)
{
	struct rig *rig = rig_open_device(SLOW_DEVICE, NULL);
	struct shared *shared = rig_srq(rig, NULL);
	struct end *a, *b;
	unsigned before;

	require_eq(slow_calls, 0);
	a = rig_qp(rig, NULL);
	require_eq(slow_calls, 1);
	b = rig_qp(rig, NULL);
	rig->connects = false;
	rig_join(a, b);
	rig_exchange(a, b);
	require_eq(slow_calls, 2 * 3);
	before = slow_calls;
	rig_destroy(&a->watch);
	require_gt(slow_calls, before);
	rig_destroy(&b->watch);
	require_one_slow_destroy(&shared->watch);
	require_one_slow_destroy(&rig->mem->watch);
	require_one_slow_destroy(&rig->queue->watch);
	require_one_slow_destroy(rig->pd_watch);
	rig_close(rig);
}

TEST(no_call_is_slow_unasked)
{
	struct rig *rig = rig_open_device("soft", NULL);

	rig_pair(rig, NULL);
	rig_close(rig);
	require_eq(slow_calls, 0);
}

#define CLOSING_QPS 50

static size_t closing_qps(void)
{
	return test_slowdown() > 1 ? CLOSING_QPS / 5 : CLOSING_QPS;
}

/* A QP whose handler posts again, so that its CQ always has work. */
struct busy {
	struct end *end;
	unsigned calls_at_last_run, most_calls_between;
	atomic_bool stop, stopped;
};

static void post_empty_write(struct end *end)
{
	const struct ibv_send_wr wr = { .wr_id = end->sends.posted, .opcode = IBV_WR_RDMA_WRITE };

	require_ok(end_post_send(end, &wr));
}

static void keep_busy(struct end *end, const struct ibv_wc *wc, int count)
{
	struct busy *busy = end->watch.user;
	const unsigned calls = slow_calls;

	require_eq(wc[count - 1].status, IBV_WC_SUCCESS);
	busy->most_calls_between =
		max_u32(busy->most_calls_between, calls - busy->calls_at_last_run);
	busy->calls_at_last_run = calls;
	handler_runs++;
	if (busy->stop)
		busy->stopped = true;
	else
		post_empty_write(end);
}

/* Returns the most slow calls that came between two runs of the busy CQ's handler. */
static unsigned tear_down_beside_a_busy_cq(unsigned threads,
					   void (*end_them)(struct queue *, struct end **))
{
	const struct ibal_qp_attr small = { .cap = { .max_send_wr = 1, .max_recv_wr = 1 } };
	struct rig *rig = rig_open_device(SLOW_DEVICE, &(struct ibal_attr){ .threads = threads });
	struct queue *queue = rig_cq(rig, NULL);
	struct end *ends[CLOSING_QPS];
	struct busy busy = { 0 };

	rig->connects = false;
	for (size_t i = 0; i < closing_qps(); i++) {
		struct ibal_qp_attr attr = small;

		attr.send_cq = queue->cq;
		ends[i] = rig_qp(rig, &attr);
		require_ok(end_recv(ends[i], 8));
		if (i % 2)
			rig_join(ends[i - 1], ends[i]);
	}
	busy.end = rig_pair(rig, NULL).a;
	busy.end->watch.user = &busy;
	busy.end->on_completion = keep_busy;
	busy.calls_at_last_run = slow_calls;
	post_empty_write(busy.end);
	calls_await_the_handler = threads > 1;
	end_them(queue, ends);
	for (size_t i = 0; i < closing_qps(); i++)
		await_destroyed(&ends[i]->watch);
	calls_await_the_handler = false;
	busy.stop = true;
	while (!busy.stopped)
		rig_step();
	rig_close(rig);
	return busy.most_calls_between;
}

static void destroy_each(struct queue *queue, struct end **ends)
{
	(void)queue;
	for (size_t i = 0; i < closing_qps(); i++)
		require_ok(ibal_destroy(ends[i]->qp.obj));
}

static void destroy_their_cq(struct queue *queue, struct end **ends)
{
	(void)ends;
	require_ok(ibal_destroy(queue->cq.obj));
}

/* One step of a QP's teardown may make both of its calls: the modify, and the destroy. */
TEST(a_busy_cq_is_served_between_the_slow_calls_that_tear_down_many_qps)
{
	require_le(tear_down_beside_a_busy_cq(0, destroy_each), 2);
	require_le(tear_down_beside_a_busy_cq(0, destroy_their_cq), 2);
}

/*
 * Here a slow call returns only once the handler has run during it, so one that blocks the handler
 * hangs. The dispatcher gives the second thread a slow call too only if the first seems stuck,
 * which takes a pause of the whole process.
 */
TEST(with_two_threads_a_busy_cq_is_served_during_each_slow_call)
{
	tear_down_beside_a_busy_cq(2, destroy_each);
	tear_down_beside_a_busy_cq(2, destroy_their_cq);
	require_lt(overlapping_calls, CLOSING_QPS / 10);
}

/* The library never lets a bind race a deregistration, but a program under ibal-sim can. */
static struct {
	struct bare *bare;
	struct ibv_mr *mr;
	struct ibv_mw *mw;
	enum ibv_wc_status status;
} binding;

static void prepare_binding(void)
{
	struct bare *bare = binding.bare = bare_open(SLOW_DEVICE, 0);

	require_eq(soft->reg_mr(bare->pd, bare->bytes, BARE_SIZE, (uintptr_t)bare->bytes,
				BARE_ACCESS | IBV_ACCESS_MW_BIND, &binding.mr),
		   0);
	require_eq(soft->alloc_mw(bare->pd, &binding.mw), 0);
}

static void bind_window(void)
{
	const struct ibv_mw_bind_info whole = { binding.mr, (uintptr_t)binding.bare->bytes,
						BARE_SIZE, IBV_ACCESS_REMOTE_WRITE };
	struct ibv_send_wr *bad, wr = { .opcode = IBV_WR_BIND_MW,
					.send_flags = IBV_SEND_SIGNALED,
					.bind_mw = { binding.mw, binding.mw->rkey, whole } };
	struct ibv_wc wc;

	require_eq(ibv_post_send(binding.bare->a, &wr, &bad), 0);
	require_eq(ibv_poll_cq(binding.bare->cq_a, 1, &wc), 1);
	binding.status = wc.status;
}

TEST(a_deregistration_that_a_bind_overtakes_is_refused)
{
	prepare_binding();
	amid_next_call = bind_window;
	require_eq(soft->dereg_mr(binding.mr), -EBUSY);
	require_eq(binding.status, IBV_WC_SUCCESS);
	require_eq(soft->dealloc_mw(binding.mw), 0);
	require_eq(soft->dereg_mr(binding.mr), 0);
	bare_close(binding.bare);
}

static void *deregister(void *mr)
{
	require_eq(soft->dereg_mr(mr), 0);
	return NULL;
}

TEST(a_bind_that_a_deregistration_overtakes_fails_though_the_key_is_still_known)
{
	pthread_t thread;

	prepare_binding();
	/* The deregistration stops at this lock, before it removes the key. */
	pthread_mutex_lock(&binding.bare->dev->lock);
	require_eq(pthread_create(&thread, NULL, deregister, binding.mr), 0);
	while (!container_of(binding.mr, struct soft_mr, ibv)->windows)
		sched_yield();
	bind_window();
	pthread_mutex_unlock(&binding.bare->dev->lock);
	require_eq(pthread_join(thread, NULL), 0);
	require_eq(binding.status, IBV_WC_MW_BIND_ERR);
	require_eq(soft->dealloc_mw(binding.mw), 0);
	bare_close(binding.bare);
}
