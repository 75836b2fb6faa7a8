/* Promises 11 and 12 for CQs that call handlers: room, delivery, fairness and wake-ups. */
#include "tests/contract/common.h"

#include <poll.h>

static struct queue *manual_cq(struct rig *rig)
{
	return rig_cq(rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_MANUAL });
}

static void check_traffic(struct rig *rig)
{
	struct pair pair = rig_pair(rig, NULL);

	/* More than two laps of both queues. */
	for (size_t round = 1; round <= 3; round++) {
		post_recvs(pair.b, 100);
		post_sends(pair.a, 100);
		require_eq(await_send(pair.a, 100 * round - 1)->wc.status, IBV_WC_SUCCESS);
		require_eq(await_recv(pair.b, 100 * round - 1)->wc.byte_len, 24);
	}
	require_eq(cq_counters(rig->queue).delivered, 600);
	require_eq(pair.a->sends.reclaimed + pair.b->recvs.reclaimed, 0);
}

TEST(every_cq_mode_delivers_each_request_once_and_in_order)
{
	in_every_cq_mode(check_traffic);
}

TEST(each_queue_completes_on_its_own_cq_and_one_cq_serves_both)
{
	struct rig *rig = rig_open(NULL);
	struct queue *sends = rig_cq(rig, NULL), *recvs = manual_cq(rig), *both = rig_cq(rig, NULL);
	struct end *a =
		rig_qp(rig, &(struct ibal_qp_attr){ .send_cq = sends->cq, .recv_cq = recvs->cq });
	struct end *b = rig_qp(rig, &(struct ibal_qp_attr){ .recv_cq = both->cq });

	require_eq(qp_info(b).send_cq.obj, both->cq.obj);
	rig_join(a, b);
	rig_exchange(a, b);
	rig_exchange(a, b);
	rig_exchange(b, a);
	require_eq(cq_counters(sends).delivered, 2);
	require_eq(cq_counters(recvs).delivered, 1);
	require_eq(cq_counters(both).delivered, 3);
	rig_close(rig);
}

TEST(a_cq_works_on_the_last_completion_vector)
{
	struct rig *rig = rig_open(NULL);
	int last = ibal_dev_native(rig->dev)->num_comp_vectors - 1;
	struct pair pair;

	rig->queue = rig_cq(rig, &(struct ibal_cq_attr){ .comp_vector = last });
	require_eq(cq_info(rig->queue).comp_vector, last);
	pair = rig_pair(rig, NULL);
	rig_exchange(pair.a, pair.b);
	rig_close(rig);
}

TEST(a_qp_reserves_room_in_its_cqs_until_it_is_destroyed)
{
	struct rig *rig = rig_open(NULL);
	struct queue *sends = rig_cq(rig, NULL), *recvs = rig_cq(rig, NULL);
	struct ibal_qp_attr attr = { .send_cq = sends->cq,
				     .recv_cq = recvs->cq,
				     .cap = { .max_send_wr = 10, .max_recv_wr = 300 } };
	struct end *end = rig_qp(rig, &attr);

	require_ge(cq_info(sends).reserved, 10);
	require_lt(cq_info(sends).reserved, 300);
	require_ge(cq_info(recvs).reserved, 300);
	rig_destroy(&end->watch);
	require_eq(cq_info(sends).reserved, 0);
	require_eq(cq_info(recvs).reserved, 0);
	rig_close(rig);
}

TEST(a_cq_that_a_qp_outgrows_is_enlarged_or_the_error_names_its_size)
{
	struct rig *rig = rig_open(NULL);
	struct queue *small =
		rig_cq(rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_MANUAL, .size = 40 });
	struct ibal_qp_attr attr = { .send_cq = small->cq,
				     .cap = { .max_send_wr = 2, .max_recv_wr = 2 } };
	struct end *early = rig_qp(rig, &attr), *peer = rig_qp(rig, NULL);
	struct ibal_cq_info before = cq_info(small);
	char size[16];
	ibal_qp_t qp;
	int err;

	require_ge(before.size, 40);
	rig_join(peer, early);
	/* An entry waits in the CQ while it grows. */
	small->by_hand = true;
	post_recvs(early, 1);
	post_sends(peer, 1);
	await_send(peer, 0);

	attr.cap.max_recv_wr = 500;
	err = ibal_qp_create(rig->pd, &attr, &qp);
	if (err) {
		require_eq(err, -ENOSPC);
		snprintf(size, sizeof(size), "%u", before.size);
		require_contains(ibal_last_error(), size);
		require_eq(cq_info(small).reserved, before.reserved);
	} else {
		require_ge(cq_info(small).reserved, before.reserved + 502);
	}
	require_ge(cq_info(small).size, cq_info(small).reserved);
	small->by_hand = false;
	require_eq(await_recv(early, 0)->wc.status, IBV_WC_SUCCESS);
	rig_close(rig);
}

TEST(a_cq_holds_all_that_its_qps_can_complete)
{
	struct rig *rig = rig_open(NULL);
	struct queue *queue =
		rig_cq(rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_MANUAL, .size = 100 });
	struct ibal_qp_attr attr = { .send_cq = queue->cq,
				     .cap = { .max_send_wr = 1, .max_recv_wr = 15 } };
	struct end *a = rig_qp(rig, NULL), *b = rig_qp(rig, &attr);

	rig_join(a, b);
	queue->by_hand = true;
	post_recvs(b, 15);
	post_sends(a, 15);
	await_send(a, 14);
	/* Completed or not, they keep their room until they have been delivered. */
	require_fails(end_recv(b, 64), EAGAIN);
	queue->by_hand = false;
	require_eq(await_recv(b, 14)->wc.status, IBV_WC_SUCCESS);
	require_eq(queue->watch.event_count, 0);
	rig_close(rig);
}

TEST(an_overcommitted_cq_keeps_its_size_and_takes_any_qp)
{
	struct rig *rig = rig_open(NULL);
	struct queue *queue = rig_cq(rig, &(struct ibal_cq_attr){ .size = 16, .overcommit = true });
	uint32_t size = cq_info(queue).size;
	struct pair pair = rig_pair(rig, &(struct ibal_qp_attr){ .send_cq = queue->cq });

	require_lt(size, 128);
	require_eq(cq_info(queue).size, size);
	for (int i = 0; i < 40; i++)
		rig_exchange(pair.a, pair.b);
	rig_close(rig);
}

TEST(a_manual_cq_delivers_only_when_asked_and_within_the_budget)
{
	struct rig *rig = rig_open(NULL);
	struct queue *manual = manual_cq(rig);
	struct end *a = rig_qp(rig, NULL);
	struct end *b = rig_qp(rig, &(struct ibal_qp_attr){ .recv_cq = manual->cq });

	rig_join(a, b);
	manual->by_hand = true;
	post_recvs(b, 10);
	post_sends(a, 10);
	await_send(a, 9);
	rig_settle();
	require_eq(ibal_cq_process(manual->cq, 0), 0);
	require_eq(b->recvs.returned, 0);
	while (b->recvs.returned < 10) {
		size_t before = b->recvs.returned;
		int count = ibal_cq_process(manual->cq, 3);

		require_le(count, 3);
		require_eq(count, b->recvs.returned - before);
		rig_step();
	}
	require_eq(ibal_cq_process(manual->cq, 3), 0);
	rig_close(rig);
}

TEST(a_qp_event_waits_for_its_manual_receive_cq)
{
	struct rig *rig = rig_open(NULL);
	struct queue *manual = manual_cq(rig);
	struct ibal_qp_attr attr = { .send_cq = rig->queue->cq, .recv_cq = manual->cq };
	struct end *end = rig_qp(rig, &attr);

	manual->by_hand = true;
	fail_qp(end);
	rig_settle();
	require_eq(end->watch.event_count, 0);
	manual->by_hand = false;
	await_event(&end->watch, IBAL_EVENT_DISCONNECTED);
	rig_close(rig);
}

static void process_again(struct end *end, const struct ibv_wc *wc, int count)
{
	size_t before = end->recvs.returned;

	(void)wc;
	(void)count;
	require_eq(ibal_cq_process(end->watch.rig->queue->cq, 100), 0);
	require_eq(end->recvs.returned, before);
	require_fails(ibal_destroy_wait(end->qp.obj, 0), EDEADLK);
}

static void check_reentry(struct rig *rig)
{
	struct pair pair = rig_pair(rig, NULL);

	pair.b->on_completion = process_again;
	post_recvs(pair.b, 100);
	post_sends(pair.a, 100);
	await_recv(pair.b, 99);
}

TEST(a_handler_cannot_reenter_its_cq_or_wait)
{
	in_both_handler_modes(check_reentry);
}

static void write_for_ever(struct end *end, const struct ibv_wc *wc, int count)
{
	struct ibv_send_wr wr = make_send(IBV_WR_RDMA_WRITE, NULL, end->watch.rig->mem);

	for (int i = 0; i < count && wc[i].status == IBV_WC_SUCCESS; i++)
		require_ok(end_post_send(end, &wr));
}

TEST(a_busy_cq_starves_neither_another_cq_nor_teardown)
{
	static const struct ibv_wc seeds[64];
	struct rig *rig = rig_open(NULL);
	struct queue *busy = rig_cq(rig, NULL);
	struct pair hog = rig_pair(rig, &(struct ibal_qp_attr){ .send_cq = busy->cq });
	struct pair quiet = rig_pair(rig, NULL);
	struct end *neighbour = rig_qp(rig, &(struct ibal_qp_attr){ .send_cq = busy->cq });

	hog.a->on_completion = write_for_ever;
	write_for_ever(hog.a, seeds, ARRAY_SIZE(seeds));
	await_send(hog.a, 200);
	rig_exchange(quiet.a, quiet.b);
	post_recvs(neighbour, 3);
	rig_destroy(&neighbour->watch);
	rig_destroy(&hog.a->watch);
	rig_close(rig);
}

static bool is_readable(const struct rig *rig, int timeout_ms)
{
	struct pollfd fd = { .fd = ibal_fd(rig->al), .events = POLLIN };

	return poll(&fd, 1, timeout_ms) == 1;
}

TEST(the_descriptor_stays_readable_until_a_completion_is_delivered)
{
	struct rig *rig = rig_open(NULL);
	struct pair pair = rig_pair(rig, NULL);

	/* A new connection has a timer until each end has heard the other. */
	rig_exchange(pair.a, pair.b);
	rig_exchange(pair.b, pair.a);
	post_recvs(pair.b, 1);
	rig_settle();
	require(!is_readable(rig, 0));
	post_sends(pair.a, 1);
	require(is_readable(rig, -1));
	require(is_readable(rig, 0));
	require_eq(pair.a->sends.returned + pair.b->recvs.returned, 2);
	await_send(pair.a, 1);
	await_recv(pair.b, 1);
	rig_settle();
	require(!is_readable(rig, 0));
	rig_close(rig);
}

/* ibal_cq_process() takes more from the device than its budget lets it deliver. */
TEST(completions_picked_up_in_passing_keep_the_descriptor_readable)
{
	struct rig *rig = rig_open(NULL);
	struct pair pair = rig_pair(rig, NULL);
	struct ibv_send_wr wr = make_send(IBV_WR_RDMA_WRITE, NULL, rig->mem);

	for (size_t round = 1; round <= 5; round++) {
		for (int i = 0; i < 10; i++)
			require_ok(end_post_send(pair.a, &wr));
		require_ge(ibal_cq_process(rig->queue->cq, 1), 0);
		/* So does the teardown of a QP that shares the CQ. */
		require_ok(ibal_destroy_wait(rig_qp(rig, NULL)->qp.obj, -1));
		while (pair.a->sends.returned < 10 * round) {
			require(is_readable(rig, -1));
			require_ge(ibal_progress(rig->al, 0), 0);
		}
	}
	rig_close(rig);
}

static void destroy_both_cqs(struct end *end, const struct ibv_wc *wc, int count)
{
	struct queue **queues = end->watch.user;

	(void)wc;
	(void)count;
	require_ok(ibal_destroy(queues[0]->cq.obj));
	require_ok(ibal_destroy(queues[1]->cq.obj));
}

TEST(two_cqs_whose_events_are_read_in_one_pass_can_both_be_destroyed)
{
	struct rig *rig = rig_open(NULL);
	struct queue *queues[] = { rig_cq(rig, NULL), rig_cq(rig, NULL) };
	struct end *ends[2];

	for (int i = 0; i < 2; i++) {
		ends[i] = rig_qp(rig, &(struct ibal_qp_attr){ .send_cq = queues[i]->cq });
		ends[i]->watch.user = queues;
		ends[i]->on_completion = destroy_both_cqs;
		post_recvs(ends[i], 1);
	}
	rig_settle();
	fail_qp(ends[0]);
	fail_qp(ends[1]);
	await_destroyed(&queues[0]->watch);
	await_destroyed(&queues[1]->watch);
	require_eq(ends[0]->recvs.reclaimed + ends[1]->recvs.reclaimed, 1);
	rig_close(rig);
}

TEST(a_moderated_cq_still_delivers_fewer_completions_than_its_count)
{
	struct rig *rig = rig_open(NULL);
	struct pair pair = rig_pair(rig, NULL);
	int err;

	require_fails(ibal_cq_moderate(rig->queue->cq, 16, 0), EINVAL);
	err = ibal_cq_moderate(rig->queue->cq, 16, 100);
	if (err == -EOPNOTSUPP)
		require_contains(ibal_last_error(), "has no CQ moderation");
	else
		require_ok(err);
	rig_exchange(pair.a, pair.b);
	rig_close(rig);
}
