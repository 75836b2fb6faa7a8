/* Promises 8, 9 and 12 with several threads that post, deliver and destroy at once. */
#include "tests/contract/common.h"

#include <sched.h>
#include <unistd.h>

#define POSTERS 4
#define CHAIN 3

/* An id is a poster's number and its own count, so each poster's requests must stay in order. */
struct crowd {
	struct end *end;
	size_t chains;
	atomic_uint next_poster;
	atomic_size_t accepted;
	uint64_t expected[POSTERS];
	uint64_t previous;
};

static void check_ids(struct end *end, const struct ibv_wc *wc, int count)
{
	struct crowd *crowd = end->watch.user;

	for (int i = 0; i < count; i++) {
		uint64_t poster = wc[i].wr_id % POSTERS, serial = wc[i].wr_id / POSTERS;

		require_eq(serial, crowd->expected[poster]++);
		require_msg(serial % CHAIN == 0 || wc[i].wr_id == crowd->previous + POSTERS,
			    "another thread's request got into a chain");
		crowd->previous = wc[i].wr_id;
	}
}

static void *post_chains(void *argument)
{
	struct crowd *crowd = argument;
	unsigned poster = crowd->next_poster++;
	struct ibv_send_wr wrs[CHAIN];

	for (size_t chain = 0; chain < crowd->chains;) {
		int err;

		for (size_t i = 0; i < CHAIN; i++) {
			wrs[i] = make_send(IBV_WR_RDMA_WRITE, NULL, crowd->end->watch.rig->mem);
			wrs[i].wr_id = (chain * CHAIN + i) * POSTERS + poster;
			wrs[i].next = i + 1 < CHAIN ? &wrs[i + 1] : NULL;
		}
		err = ibal_qp_post_send(crowd->end->qp, wrs);
		if (err == -ESTALE || err == -ENOTCONN)
			break;
		if (err == -EAGAIN) {
			sched_yield();
			continue;
		}
		require_ok(err);
		crowd->accepted += CHAIN;
		chain++;
	}
	return NULL;
}

static void start_crowd(struct rig *rig, struct crowd *crowd, pthread_t threads[POSTERS])
{
	crowd->end = rig_pair(rig, &(struct ibal_qp_attr){ .cap.max_send_wr = 32 }).a;
	crowd->end->unchecked = true;
	crowd->end->watch.user = crowd;
	crowd->end->on_completion = crowd->end->on_reclaim = check_ids;
	for (size_t i = 0; i < POSTERS; i++)
		require_eq(pthread_create(&threads[i], NULL, post_chains, crowd), 0);
}

static void join_all(const pthread_t *threads, size_t count)
{
	for (size_t i = 0; i < count; i++)
		require_eq(pthread_join(threads[i], NULL), 0);
}

TEST(chains_from_several_threads_stay_whole_and_in_order)
{
	struct rig *rig = rig_open(&(struct ibal_attr){ .threads = 2 });
	struct crowd crowd = { .chains = test_scale(500) };
	size_t total = crowd.chains * CHAIN * POSTERS;
	pthread_t threads[POSTERS];

	start_crowd(rig, &crowd, threads);
	require_eq(await_send(crowd.end, total - 1)->wc.status, IBV_WC_SUCCESS);
	join_all(threads, POSTERS);
	require_eq(qp_counters(crowd.end).sends_posted, total);
	rig_close(rig);
}

static void check_eviction(const struct ibal_attr *attr)
{
	struct rig *rig = rig_open(attr);

	for (size_t round = 0; round < 1 + test_scale(20); round++) {
		struct crowd crowd = { .chains = SIZE_MAX };
		pthread_t threads[POSTERS];

		start_crowd(rig, &crowd, threads);
		await_send(crowd.end, 10 * round);
		if (round % 2)
			fail_qp(crowd.end);
		rig_destroy(&crowd.end->watch);
		join_all(threads, POSTERS);
		require_eq(crowd.end->sends.returned, crowd.accepted);
	}
	rig_close(rig);
}

TEST(each_post_that_races_with_a_destroy_is_refused_or_comes_back_once)
{
	check_eviction(&(struct ibal_attr){ .threads = 0 });
	check_eviction(&(struct ibal_attr){ .threads = 2 });
	check_eviction(&(struct ibal_attr){ .threads = 1, .counted_pins = true });
}

struct turns {
	ibal_cq_t cq;
	atomic_bool busy, stop;
	atomic_size_t processed;
};

/* Not sched_yield(), which on a busy machine gives away a whole time slice, thousands of times. */
static void let_others_run(void)
{
	usleep(1);
}

static void take_turn(struct watch *watch)
{
	struct turns *turns = watch->user;

	require_msg(!atomic_exchange(&turns->busy, true), "two handlers of one CQ overlap");
	let_others_run();
	turns->busy = false;
}

static void completion_turn(struct end *end, const struct ibv_wc *wc, int count)
{
	(void)wc;
	(void)count;
	take_turn(&end->watch);
}

static void event_turn(struct watch *watch, const struct ibal_event *event)
{
	(void)event;
	take_turn(watch);
}

static void *process_until_stopped(void *argument)
{
	struct turns *turns = argument;

	while (!turns->stop) {
		int count = ibal_cq_process(turns->cq, 2);

		require_ge(count, 0);
		turns->processed += (size_t)count;
		let_others_run();
	}
	return NULL;
}

static void check_turns(enum ibal_cq_mode mode)
{
	struct rig *rig = rig_open(&(struct ibal_attr){ .threads = 2 });
	struct queue *queue = rig_cq(rig, &(struct ibal_cq_attr){ .mode = mode });
	struct ibal_qp_attr attr = { .send_cq = queue->cq, .cap.max_send_wr = 4 };
	struct ibv_send_wr wr = make_send(IBV_WR_RDMA_WRITE, NULL, rig->mem);
	struct turns turns = { .cq = queue->cq };
	size_t each = test_scale(400);
	struct end *ends[3];
	pthread_t threads[2];

	for (size_t i = 0; i < ARRAY_SIZE(ends); i++) {
		ends[i] = rig_pair(rig, &attr).a;
		ends[i]->watch.user = &turns;
		ends[i]->watch.on_event = event_turn;
		ends[i]->on_completion = completion_turn;
	}
	queue->by_hand = true;
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		require_eq(pthread_create(&threads[i], NULL, process_until_stopped, &turns), 0);
	for (size_t i = 0; i < each * ARRAY_SIZE(ends); i++)
		while (end_post_send(ends[i % ARRAY_SIZE(ends)], &wr) == -EAGAIN)
			let_others_run();
	for (size_t i = 0; i < ARRAY_SIZE(ends); i++)
		require_eq(await_send(ends[i], each - 1)->wc.status, IBV_WC_SUCCESS);
	turns.stop = true;
	join_all(threads, ARRAY_SIZE(threads));
	if (mode == IBAL_CQ_MANUAL)
		require_eq(turns.processed, each * ARRAY_SIZE(ends));
	rig_close(rig);
}

TEST(the_handlers_of_one_cq_never_overlap)
{
	check_turns(IBAL_CQ_DISPATCH);
	check_turns(IBAL_CQ_MANUAL);
}

struct duel {
	atomic_uint arrived, winners;
	ibal_obj_t victim;
};

static void join_duel(struct duel *duel)
{
	int err;

	duel->arrived++;
	while (duel->arrived < 2)
		sched_yield();
	err = ibal_destroy(duel->victim);
	require(err == 0 || err == -ESTALE);
	duel->winners += err == 0;
}

static void duel_on_flush(struct end *end, const struct ibv_wc *wc, int count)
{
	(void)wc;
	(void)count;
	join_duel(end->watch.user);
}

static void duel_on_event(struct watch *watch, const struct ibal_event *event)
{
	if (event->type == IBAL_EVENT_DISCONNECTED)
		join_duel(watch->user);
}

TEST(when_an_event_and_a_flush_both_destroy_a_qp_one_wins)
{
	struct rig *rig = rig_open(&(struct ibal_attr){ .threads = 2 });
	struct ibal_qp_attr elsewhere = { .recv_cq = rig_cq(rig, NULL)->cq };

	for (size_t round = 0; round < test_scale(40); round++) {
		struct end *victim = rig_qp(rig, NULL), *herald = rig_qp(rig, &elsewhere);
		struct duel duel = { .victim = victim->qp.obj };

		victim->watch.user = herald->watch.user = &duel;
		victim->on_completion = duel_on_flush;
		herald->watch.on_event = duel_on_event;
		post_recvs(victim, 1);
		fail_qp(victim);
		fail_qp(herald);
		await_destroyed(&victim->watch);
		rig_destroy(&herald->watch);
		require_eq(duel.winners, 1);
	}
	rig_close(rig);
}

static void outlast_neighbour(struct end *end, const struct ibv_wc *wc, int count)
{
	(void)wc;
	(void)count;
	rig_destroy(end->watch.user);
}

TEST(the_teardown_of_a_qp_does_not_wait_for_the_handler_of_another)
{
	struct rig *rig = rig_open(&(struct ibal_attr){ .threads = 2 });
	struct pair pair = rig_pair(rig, NULL);
	struct end *neighbour = rig_qp(rig, NULL);

	pair.b->watch.user = neighbour;
	pair.b->on_completion = outlast_neighbour;
	post_recvs(neighbour, 5);
	rig_exchange(pair.a, pair.b);
	await_destroyed(&neighbour->watch);
	require_eq(neighbour->recvs.reclaimed, 5);
	rig_close(rig);
}
