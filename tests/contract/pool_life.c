/* Receive pools: their queues' ends, their own, and mistakes. */
#include "tests/contract/common.h"
#include "tests/support/stock.h"

static const struct ibal_pool_attr six = { .buffer_size = 64, .buffers = 6 };
static const struct ibal_qp_attr four_deep = { .cap.max_recv_wr = 4 };

/* Its one message is in kept[0]. */
static struct stock *open_and_keep(bool shared)
{
	struct stock *stock = stock_open(&six, 4, shared);

	stock->keep = true;
	stock_deliver(stock, 1);
	stock->keep = false;
	return stock;
}

static void *release_first(void *argument)
{
	const struct stock *stock = argument;

	stock_check(&stock->kept[0], 0);
	require_ok(ibal_pool_release(stock->pool, stock->kept[0].id));
	return NULL;
}

TEST(a_buffer_can_be_released_from_another_thread_after_its_qp_has_gone)
{
	struct stock *stock = open_and_keep(false);
	pthread_t thread;

	rig_destroy(&stock->receiver->watch);
	stock_require(stock, 5, 0, 1);
	require_eq(pthread_create(&thread, NULL, release_first, stock), 0);
	require_eq(pthread_join(thread, NULL), 0);
	stock_require(stock, 6, 0, 0);
	require_eq(stock_info(stock).queue, 0);
	require_eq(stock->dry, 0);
	rig_close(stock->watch.rig);
}

TEST(a_held_buffer_keeps_the_instance_from_closing_and_is_named)
{
	for (int shared = 0; shared < 2; shared++) {
		struct stock *stock = open_and_keep(shared);
		struct rig *rig = stock->watch.rig;
		uint64_t id = stock->kept[0].id;
		char *dump;

		require_ok(ibal_destroy(rig->al.obj));
		await_destroyed(&stock->receiver->watch);
		/* Until they have gone, the error may name one of these. */
		await_destroyed(&rig->queue->watch);
		await_destroyed(&rig->mem->watch);
		require_fails(ibal_close(rig->al, 20), ETIMEDOUT);
		require_contains(ibal_last_error(), "pool");
		require_contains(ibal_last_error(), "held buffers that need ibal_pool_release");
		dump = rig_dump(stock->pool.obj, IBAL_DUMP_JSON);
		require_contains(dump, "\"held\": 1");
		free(dump);
		require(stock->watch.closing && !stock->watch.destroyed);
		require_fails(ibal_pool_release(stock->pool, id + 1), EINVAL);
		release_first(stock);
		require_fails(ibal_pool_release(stock->pool, id), ESTALE);
		rig_close(rig);
	}
}

static void release_on_closing(struct watch *watch)
{
	release_first(watch);
}

TEST(a_pool_that_owns_its_qp_takes_it_along)
{
	struct stock *stock = stock_create(rig_open(NULL), &six);

	stock_connect(stock, &(struct ibal_qp_attr){ .obj.owner = stock->pool.obj });
	stock->keep = true;
	stock_deliver(stock, 1);
	stock->watch.on_closing = release_on_closing;
	rig_destroy(&stock->watch);
	require(stock->receiver->watch.destroyed);
	require_eq(stock->receiver->recvs.reclaimed, 5);
	rig_close(stock->watch.rig);
}

TEST(a_closing_pool_waits_for_the_buffers_that_are_posted)
{
	struct stock *stock = stock_open(&six, 4, false);

	require_fails(ibal_destroy_wait(stock->pool.obj, 20), ETIMEDOUT);
	require_ok(end_send(stock->sender, 8));
	require_eq(await_recv(stock->receiver, 0)->wc.status, IBV_WC_SUCCESS);
	rig_settle();
	require(!stock->watch.destroyed);
	fail_qp(stock->receiver);
	await_destroyed(&stock->watch);
	require_eq(stock->receiver->recvs.returned, 4);
	rig_close(stock->watch.rig);
}

TEST(a_pool_ends_full_after_each_of_many_qps)
{
	struct stock *stock = stock_create(rig_open(NULL), &six);

	for (size_t i = 0; i < test_scale(40); i++) {
		stock_connect(stock, &four_deep);
		stock_require(stock, 2, 4, 0);
		stock_deliver(stock, i % 7);
		if (i % 2) {
			fail_qp(stock->receiver);
			await_event(&stock->receiver->watch, IBAL_EVENT_DISCONNECTED);
			stock_require(stock, 6, 0, 0);
		}
		rig_destroy(&stock->receiver->watch);
		rig_destroy(&stock->sender->watch);
		stock_require(stock, 6, 0, 0);
	}
	require_eq(stock_counters(stock).taken, stock->sent);
	require_eq(stock->dry, 0);
	rig_close(stock->watch.rig);
}

TEST(an_srq_is_restocked_with_what_a_closing_qp_took)
{
	struct stock *stock = stock_create(rig_open(NULL), &six);
	struct queue *queue =
		rig_cq(stock->watch.rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_MANUAL });
	struct ibv_sge sge = buffer_sge(stock->watch.rig->mem, 0, 8);
	struct ibv_send_wr read = make_send(IBV_WR_RDMA_READ, &sge, stock->watch.rig->mem);

	stock_share(stock, 4);
	stock_connect(stock, &(struct ibal_qp_attr){ .recv_cq = queue->cq });
	queue->by_hand = true;
	for (int i = 0; i < 3; i++)
		stock_send(stock);
	await_send(stock->sender, 2);
	/* On iWARP only an answer shows that the messages have arrived. */
	require_eq(perform(stock->sender, &read).status, IBV_WC_SUCCESS);
	rig_destroy(&stock->receiver->watch);
	require_eq(stock->received, 0);
	while (stock_counters(stock).posted < 4 + 3)
		rig_step();
	stock_require(stock, 2, 4, 0);

	/* A buffer that the device has lost is posted, yet takes no message. */
	stock->unused = !!(stock->watch.rig->quirks & IBAL_SOFT_LOST_SRQ_BUFFER);
	stock->received = stock->sent;
	stock_connect(stock, NULL);
	stock_deliver(stock, 20);
	rig_close(stock->watch.rig);
}

TEST(a_message_that_is_too_long_ends_the_qp_and_costs_no_buffer)
{
	struct stock *stock = stock_open(&six, 4, false);

	require_ok(end_send(stock->sender, 65));
	await_event(&stock->receiver->watch, IBAL_EVENT_DISCONNECTED);
	require_eq(stock->received, 0);
	require_ge(stock->failed, 4);
	stock_require(stock, 6, 0, 0);
	rig_close(stock->watch.rig);
}

TEST(a_second_release_harms_nothing_even_once_the_buffer_is_held_again)
{
	struct stock *stock = stock_open(&(struct ibal_pool_attr){ .buffers = 1 }, 1, false);

	stock->keep = true;
	stock_deliver(stock, 1);
	release_first(stock);
	require_fails(ibal_pool_release(stock->pool, stock->kept[0].id), EINVAL);
	stock_require(stock, 0, 1, 0);
	stock_deliver(stock, 1);
	require(stock->kept[1].data == stock->kept[0].data);
	require_fails(ibal_pool_release(stock->pool, stock->kept[0].id), EINVAL);
	stock_require(stock, 0, 0, 1);
	require_ok(ibal_pool_release(stock->pool, stock->kept[1].id));
	rig_close(stock->watch.rig);
}

TEST(a_foreign_buffer_or_completion_is_refused)
{
	struct stock *ours = open_and_keep(false), *theirs = open_and_keep(false);
	struct ibv_wc wc = await_recv(ours->receiver, 0)->wc;
	struct ibal_buffer buffer;

	require_fails(ibal_pool_release(ours->pool, theirs->kept[0].id), EINVAL);
	require_fails(ibal_pool_release(ours->pool, 0), EINVAL);
	require_fails(ibal_pool_release(ours->pool, UINT64_MAX), EINVAL);
	require_fails(ibal_pool_take(ours->pool, &wc, &buffer), ENOENT);
	require_eq(ibal_pool_reclaim(ours->pool, &wc, 1), 0);

	ours->receiver->on_completion = NULL;
	stock_send(ours);
	wc = await_recv(ours->receiver, 1)->wc;
	require_fails(ibal_pool_release(ours->pool, wc.wr_id), EINVAL);
	require_fails(ibal_pool_take(theirs->pool, &wc, &buffer), ENOENT);
	wc.opcode = IBV_WC_SEND;
	require_fails(ibal_pool_take(ours->pool, &wc, &buffer), ENOENT);
	require_eq(ibal_pool_reclaim(ours->pool, &wc, 1), 0);
	wc.opcode = IBV_WC_RECV;
	require_eq(ibal_pool_reclaim(ours->pool, &wc, 1), 1);
	stock_require(ours, 1, 4, 1);
	stock_require(theirs, 1, 4, 1);
	release_first(ours);
	release_first(theirs);
	rig_close(ours->watch.rig);
	rig_close(theirs->watch.rig);
}

TEST(a_queue_that_a_pool_cannot_stock_is_refused)
{
	struct stock *busy = stock_open(&six, 4, false);
	struct rig *rig = busy->watch.rig;
	struct stock *idle = stock_create(rig, &six);
	struct ibal_qp_attr on_srq = { .srq = rig_srq(rig, NULL)->srq };
	struct end *end = rig_qp(rig, NULL);
	ibal_pd_t other;

	require_fails(ibal_pool_attach_qp(busy->pool, end->qp), EBUSY);
	require_fails(ibal_pool_attach_qp(idle->pool, busy->receiver->qp), EBUSY);
	require_fails(ibal_pool_attach_qp(idle->pool, rig_qp(rig, &on_srq)->qp), EINVAL);
	require_ok(ibal_pd_create(rig->dev, NULL, &other));
	require_fails(ibal_pool_attach_qp(idle->pool, rig_qp_in(rig, other, NULL)->qp), EXDEV);
	fail_qp(end);
	await_event(&end->watch, IBAL_EVENT_DISCONNECTED);
	require_fails(ibal_pool_attach_qp(idle->pool, end->qp), ENOTCONN);
	rig_destroy(&end->watch);
	require_fails(ibal_pool_attach_qp(idle->pool, end->qp), ESTALE);
	require_fails(ibal_pool_attach_srq(idle->pool, (ibal_srq_t){ rig->pd.obj }), EBADF);
	stock_require(idle, 6, 0, 0);
	stock_deliver(busy, 10);
	rig_close(rig);
}

TEST(bad_arguments_to_a_pool_are_refused)
{
	struct stock *stock = stock_create(rig_open(NULL), &six);
	struct rig *rig = stock->watch.rig;
	struct ibal_pool_attr attr = { .buffers = IBAL_POOL_MAX_BUFFERS + 1 };
	uint64_t before = population(rig);
	struct ibal_buffer buffer;
	struct ibv_wc wc = { 0 };
	ibal_pool_t pool;

	require_fails(ibal_pool_create(rig->pd, &attr, &pool), EINVAL);
	attr = (struct ibal_pool_attr){ .buffer_size = IBAL_POOL_MAX_BUFFER_SIZE + 1 };
	require_fails(ibal_pool_create(rig->pd, &attr, &pool), EINVAL);
	attr.buffer_size = IBAL_POOL_MAX_BUFFER_SIZE;
	attr.buffers = IBAL_POOL_MAX_BUFFERS;
	require_fails(ibal_pool_create(rig->pd, &attr, &pool), ENOMEM);
	require_fails(ibal_pool_create(rig->pd, NULL, NULL), EINVAL);
	require_fails(ibal_pool_create((ibal_pd_t){ rig->dev.obj }, NULL, &pool), EBADF);
	require_eq(population(rig), before);

	require_fails(ibal_pool_take(stock->pool, NULL, &buffer), EINVAL);
	require_fails(ibal_pool_take(stock->pool, &wc, NULL), EINVAL);
	require_fails(ibal_pool_reclaim(stock->pool, NULL, 1), EINVAL);
	require_fails(ibal_pool_reclaim(stock->pool, &wc, -1), EINVAL);
	require_eq(ibal_pool_reclaim(stock->pool, NULL, 0), 0);
	require_fails(ibal_pool_get_info(stock->pool, NULL), EINVAL);
	require_fails(ibal_pool_get_counters(stock->pool, NULL), EINVAL);
	require_fails(ibal_pool_release((ibal_pool_t){ 0 }, 0), EBADF);
	require_fails(ibal_pool_release((ibal_pool_t){ rig->pd.obj }, 0), EBADF);
	rig_destroy(&stock->watch);
	require_fails(ibal_pool_take(stock->pool, &wc, &buffer), ESTALE);
	require_fails(ibal_pool_release(stock->pool, 0), ESTALE);
	rig_close(rig);
}

TEST(a_pool_whose_registration_fails_leaves_nothing_behind)
{
	struct rig *rig = rig_open(NULL);
	uint64_t before = population(rig);
	ibal_pool_t pool;

	rig_need(rig, IBAL_DEV_SOFT, "injected faults");
	require_ok(ibal_soft_fail(rig->dev, IBAL_SOFT_REGISTER, 1, 1, -ENOMEM));
	require_fails(ibal_pool_create(rig->pd, NULL, &pool), ENOMEM);
	require_eq(population(rig), before);
	rig_close(rig);
}
