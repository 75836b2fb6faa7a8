/* ibal_cq_attr.single_threaded: one thread at a time posts and polls, and every promise holds. */
#include "complib/hook.h"
#include "tests/contract/common.h"
#include "tests/support/stock.h"

#include <sched.h>
#include <semaphore.h>
#include <unistd.h>

#define BURST 8
#define VICTIMS 6
#define HEIRS 10
/* The library stops favouring a thread of a CQ that changes hands, but never for longer. */
#define LONG_TURN 140000

static const struct ibal_qp_attr small = { .cap = { .max_send_wr = BURST, .max_recv_wr = BURST } };

static struct queue *single_cq(struct rig *rig, enum ibal_cq_mode mode)
{
	return rig_cq(rig,
		      &(struct ibal_cq_attr){ .mode = mode, .size = 256, .single_threaded = true });
}

static struct rig *open_single(const struct ibal_attr *attr, enum ibal_cq_mode mode)
{
	struct rig *rig = rig_open(attr);

	rig->queue = single_cq(rig, mode);
	return rig;
}

static void burst(struct pair pair)
{
	const size_t sent = pair.a->sends.returned, received = pair.b->recvs.returned;

	post_recvs(pair.b, BURST);
	post_sends(pair.a, BURST);
	for (size_t i = 0; i < BURST; i++) {
		require_eq(await_send(pair.a, sent + i)->wc.status, IBV_WC_SUCCESS);
		require_eq(await_recv(pair.b, received + i)->wc.status, IBV_WC_SUCCESS);
		require_eq(await_recv(pair.b, received + i)->wc.byte_len, 24);
		require_eq(await_recv(pair.b, received + i)->wc.opcode, IBV_WC_RECV);
	}
}

/* Traffic, and then a flush. */
static void live_and_end(struct pair pair)
{
	for (int i = 0; i < 4; i++)
		burst(pair);
	post_recvs(pair.b, 1);
	fail_qp(pair.b);
	require_eq(await_recv(pair.b, (size_t)4 * BURST)->wc.status, IBV_WC_WR_FLUSH_ERR);
	await_event(&pair.b->watch, IBAL_EVENT_DISCONNECTED);
}

static void on_another_thread(void *(*body)(void *), void *argument)
{
	pthread_t thread;

	require_eq(pthread_create(&thread, NULL, body, argument), 0);
	require_eq(pthread_join(thread, NULL), 0);
}

static void require_no_report(struct rig *rig)
{
	char *log = rig_log(rig);

	require_streq(log, "");
	free(log);
}

TEST(a_single_threaded_cq_works_in_every_mode_and_with_counted_pins)
{
	for (int counted = 0; counted < 2; counted++) {
		for (enum ibal_cq_mode mode = 0; mode <= IBAL_CQ_POLL; mode++) {
			struct rig *rig =
				open_single(&(struct ibal_attr){ .counted_pins = counted }, mode);

			live_and_end(rig_pair(rig, &small));
			require_no_report(rig);
			rig_close(rig);
		}
	}
}

TEST(either_or_both_of_two_cqs_of_a_qp_can_be_single_threaded)
{
	struct rig *rig = rig_open(NULL);
	const ibal_cq_t one = single_cq(rig, IBAL_CQ_MANUAL)->cq;
	const ibal_cq_t other = single_cq(rig, IBAL_CQ_MANUAL)->cq;
	const ibal_cq_t cqs[][2] = {
		{ one, rig->queue->cq }, { rig->queue->cq, one }, { one, other }, { other, one }
	};

	for (size_t i = 0; i < ARRAY_SIZE(cqs); i++) {
		struct ibal_qp_attr attr = small;

		attr.send_cq = cqs[i][0];
		attr.recv_cq = cqs[i][1];
		live_and_end(rig_pair(rig, &attr));
	}
	rig_close(rig);
}

TEST(a_single_threaded_cq_gives_an_srq_buffer_to_the_qp_that_filled_it)
{
	struct rig *rig = open_single(NULL, IBAL_CQ_MANUAL);
	struct shared *shared = rig_srq(rig, &(struct ibal_srq_attr){ .cap.max_wr = BURST });
	struct ibal_qp_attr attr = small;
	struct pair pairs[2];

	attr.srq = shared->srq;
	for (size_t i = 0; i < ARRAY_SIZE(pairs); i++)
		pairs[i] = rig_pair(rig, &attr);
	for (uint64_t id = 0; id < BURST; id++) {
		require_ok(shared_recv(shared, id, 64));
		require_ok(end_send(pairs[id % 2].a, 1 + id));
		require_eq(await_recv(pairs[id % 2].b, id / 2)->wc.wr_id, id);
		require_eq(await_recv(pairs[id % 2].b, id / 2)->wc.byte_len, 1 + id);
	}
	rig_close(rig);
}

struct other_thread {
	struct rig *rig;
	struct end *victims[VICTIMS];
	bool can_grow;
};

/* Each new QP is deeper than all before it together, so the CQ must grow for it. */
static void *create_and_destroy(void *argument)
{
	struct other_thread *other_thread = argument;
	struct ibal_qp_attr attr = { .send_cq = other_thread->rig->queue->cq };

	for (unsigned i = 0; i < VICTIMS; i++) {
		ibal_qp_t qp;
		int err;

		attr.cap.max_send_wr = attr.cap.max_recv_wr = 64U << i;
		err = ibal_qp_create(other_thread->rig->pd, &attr, &qp);
		other_thread->can_grow = err != -ENOSPC;
		if (other_thread->can_grow) {
			require_ok(err);
			require_ok(ibal_destroy(qp.obj));
		}
		require_ok(ibal_destroy(other_thread->victims[i]->qp.obj));
	}
	return NULL;
}

static void check_meddling(enum ibal_cq_mode mode, bool owner_polls)
{
	/* With IBAL_CQ_DISPATCH the dispatcher is the owner. Otherwise it is a third thread. */
	struct rig *rig = rig_open(&(struct ibal_attr){ .threads = mode != IBAL_CQ_DISPATCH });
	struct ibal_qp_attr elsewhere = small;
	struct other_thread other_thread = { .rig = rig };
	struct pair pair;
	pthread_t thread;

	elsewhere.send_cq = rig->queue->cq;
	rig->queue = rig_cq(rig, &(struct ibal_cq_attr){ .mode = mode,
							 .size = 2 * BURST * (2 + VICTIMS),
							 .single_threaded = true });
	pair = rig_pair(rig, &small);
	for (size_t i = 0; i < VICTIMS; i++) {
		other_thread.victims[i] = rig_qp(rig, &small);
		rig_join(rig_qp(rig, &elsewhere), other_thread.victims[i]);
		post_recvs(other_thread.victims[i], BURST);
	}
	burst(pair);

	rig->queue->by_hand = !owner_polls;
	require_eq(pthread_create(&thread, NULL, create_and_destroy, &other_thread), 0);
	for (size_t i = 0; i < VICTIMS; i++) {
		while (owner_polls && !other_thread.victims[i]->watch.destroyed)
			burst(pair);
		await_destroyed(&other_thread.victims[i]->watch);
		require_eq(other_thread.victims[i]->recvs.reclaimed, BURST);
	}
	require_eq(pthread_join(thread, NULL), 0);
	require(other_thread.can_grow || rig_is_kernel_iwarp(rig) ||
		(rig->quirks & IBAL_SOFT_NO_RESIZE));
	require(!other_thread.can_grow || cq_info(rig->queue).size >= 64U << VICTIMS);

	rig->queue->by_hand = false;
	burst(pair);
	require_no_report(rig);
	rig_close(rig);
}

TEST(another_thread_can_create_destroy_and_resize_while_the_owner_polls)
{
	for (enum ibal_cq_mode mode = 0; mode <= IBAL_CQ_POLL; mode++)
		check_meddling(mode, true);
}

TEST(another_thread_can_create_destroy_and_resize_after_the_owner_has_stopped)
{
	check_meddling(IBAL_CQ_MANUAL, false);
	check_meddling(IBAL_CQ_POLL, false);
}

struct estate {
	struct rig *rig;
	struct pair pair;
	sem_t turn_over, leave;
};

/* It stays alive after its turn, so that the next thread cannot get its identity. */
static void *inherit(void *argument)
{
	struct estate *estate = argument;

	burst(estate->pair);
	for (size_t i = test_scale(LONG_TURN); i; i--)
		require_eq(ibal_cq_process(estate->rig->queue->cq, 1), 0);
	burst(estate->pair);
	require_eq(sem_post(&estate->turn_over), 0);
	require_eq(sem_wait(&estate->leave), 0);
	return NULL;
}

TEST(a_single_threaded_cq_can_be_handed_to_one_thread_after_another)
{
	struct estate estate = { .rig = open_single(NULL, IBAL_CQ_MANUAL) };
	pthread_t heirs[HEIRS];

	estate.pair = rig_pair(estate.rig, &small);
	require_eq(sem_init(&estate.turn_over, 0, 0), 0);
	require_eq(sem_init(&estate.leave, 0, 0), 0);
	for (size_t i = 0; i < HEIRS; i++) {
		require_eq(pthread_create(&heirs[i], NULL, inherit, &estate), 0);
		require_eq(sem_wait(&estate.turn_over), 0);
		burst(estate.pair);
	}
	for (size_t i = 0; i < HEIRS; i++)
		require_eq(sem_post(&estate.leave), 0);
	for (size_t i = 0; i < HEIRS; i++)
		require_eq(pthread_join(heirs[i], NULL), 0);
	require_no_report(estate.rig);
	rig_close(estate.rig);
}

static void *release_kept(void *argument)
{
	struct stock *stock = argument;

	for (size_t i = 0; i < BURST; i++)
		require_ok(ibal_pool_release(stock->pool, stock->kept[i].id));
	return NULL;
}

static void release_meanwhile(struct end *end, const struct ibv_wc *wc, int count)
{
	(void)wc;
	(void)count;
	on_another_thread(release_kept, end->watch.user);
}

TEST(another_thread_can_release_pool_buffers_while_the_owner_is_inside)
{
	struct rig *rig = open_single(NULL, IBAL_CQ_MANUAL);
	struct stock *stock =
		stock_create(rig, &(struct ibal_pool_attr){ .buffers = BURST, .batch = 1 });
	struct pair pair = rig_pair(rig, &small);

	stock_connect(stock, &small);
	stock->keep = true;
	stock_deliver(stock, BURST);
	stock_require(stock, 0, 0, BURST);

	pair.b->watch.user = stock;
	pair.b->on_completion = release_meanwhile;
	rig_exchange(pair.a, pair.b);
	stock_require(stock, 0, BURST, 0);
	stock->keep = false;
	stock_deliver(stock, BURST);
	require_no_report(rig);
	rig_close(rig);
}

/* The rig always sets on_log, so these tests make their objects themselves. */
struct trespass {
	ibal_t al;
	ibal_cq_t cq;
	ibal_qp_t qp;
	bool over;
	atomic_uint reports;
};

static void note_report(enum ibal_log_level level, const char *line, void *context)
{
	struct trespass *trespass = context;

	require_eq(level, IBAL_LOG_ERROR);
	require_contains(line, "two threads");
	require_contains(line, "reactor-7");
	trespass->reports++;
}

static void *process_too(void *argument)
{
	const struct trespass *trespass = argument;

	require_eq(ibal_cq_process(trespass->cq, 1), 0);
	return NULL;
}

static void let_another_in(ibal_obj_t obj, const struct ibal_event *event, void *context)
{
	struct trespass *trespass = context;

	(void)obj;
	if (event->type != IBAL_EVENT_DISCONNECTED)
		return;
	/* The owner itself may come in again. */
	process_too(trespass);
	on_another_thread(process_too, trespass);
	trespass->over = true;
}

static void open_trespass(struct trespass *trespass, bool logs)
{
	const struct ibal_attr attr = { .obj.context = trespass,
					.on_log = logs ? note_report : NULL };
	const struct ibal_cq_attr cq_attr = { .obj.name = "reactor-7",
					      .mode = IBAL_CQ_MANUAL,
					      .single_threaded = true };
	struct ibal_qp_attr qp_attr = { .obj.context = trespass, .on_event = let_another_in };
	ibal_dev_t dev;
	ibal_pd_t pd;

	if (!SANITIZING)
		test_skip("only a build with sanitizers or test hooks looks for a second thread");
	require_ok(ibal_open(&attr, &trespass->al));
	require_ok(ibal_dev_open(trespass->al, rig_device_name(), NULL, &dev));
	require_ok(ibal_pd_create(dev, NULL, &pd));
	require_ok(ibal_cq_create(dev, &cq_attr, &trespass->cq));
	qp_attr.send_cq = trespass->cq;
	require_ok(ibal_qp_create(pd, &qp_attr, &trespass->qp));
}

static void trespass_in_a_handler(struct trespass *trespass)
{
	fail_qp(&(struct end){ .qp = trespass->qp });
	while (!trespass->over) {
		require_ge(ibal_progress(trespass->al, 0), 0);
		require_ge(ibal_cq_process(trespass->cq, 1), 0);
	}
	require_ok(ibal_close(trespass->al, -1));
}

TEST(a_second_thread_in_a_single_threaded_cq_is_logged_as_an_error)
{
	struct trespass trespass = { .over = false };

	open_trespass(&trespass, true);
	trespass_in_a_handler(&trespass);
	require_eq(trespass.reports, 1);
}

TEST(without_on_log_a_second_thread_in_a_single_threaded_cq_is_reported_on_stderr)
{
	struct trespass trespass = { .over = false };
	char text[512] = "";
	int ends[2], saved;

	open_trespass(&trespass, false);
	saved = dup(STDERR_FILENO);
	require_ge(saved, 0);
	require_eq(pipe(ends), 0);
	require_eq(dup2(ends[1], STDERR_FILENO), STDERR_FILENO);
	trespass_in_a_handler(&trespass);
	require_eq(dup2(saved, STDERR_FILENO), STDERR_FILENO);
	close(saved);
	close(ends[1]);
	require_gt(read(ends[0], text, sizeof(text) - 1), 0);
	close(ends[0]);
	require_contains(text, "two threads");
	require_contains(text, "reactor-7");
}

#ifdef IBAL_TEST_HOOKS
static struct trespass posters;
static pthread_t second_poster;

static void *post_empty_receive(void *argument)
{
	/* A thread's very first call goes a way of its own. */
	require_ok(ibal_qp_get_counters(posters.qp, &(struct ibal_qp_counters){ 0 }));
	require_ok(ibal_qp_post_recv(posters.qp, &(struct ibv_recv_wr){ .wr_id = 1 }));
	return argument;
}

static void start_second_poster(enum hook_point point, uint64_t handle)
{
	(void)handle;
	if (point != HOOK_POST_RECORDED)
		return;
	ibal__hook = NULL;
	require_eq(pthread_create(&second_poster, NULL, post_empty_receive, NULL), 0);
	while (!posters.reports)
		sched_yield();
}

/* By the time that it has the post lock, the first poster has gone. */
TEST_WITH_TIMEOUT(a_second_poster_is_reported_before_it_waits_for_the_first, 5)
{
	open_trespass(&posters, true);
	ibal__hook = start_second_poster;
	post_empty_receive(NULL);
	require_eq(pthread_join(second_poster, NULL), 0);
	require_eq(posters.reports, 1);
	require_ok(ibal_close(posters.al, -1));
}
#endif
