/* A pool's layout, its minimum of posted receives, and queues that have no on_reclaim. */
#include "tests/contract/common.h"
#include "tests/support/stock.h"

#include <sys/mman.h>

#define PAGE 4096
#define HEADER 72
#define HEADER_STRIDE 128
#define BUFFERS 4

static int try_pool(struct rig *rig, struct ibal_pool_attr attr)
{
	ibal_pool_t pool;

	return ibal_pool_create(rig->pd, &attr, &pool);
}

static uint8_t *map(size_t size)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	require(memory != MAP_FAILED);
	return memory;
}

/* Sends the start of rig->mem, and returns the buffer that it arrived in. */
static const struct ibal_buffer *deliver(struct stock *stock, size_t length)
{
	require_ok(end_send(stock->sender, length));
	stock->sent++;
	stock_deliver(stock, 0);
	return &stock->kept[stock->sent - 1];
}

static void receive_in_two_parts(bool own_memory)
{
	const size_t size = BUFFERS * (PAGE + HEADER_STRIDE);
	uint8_t *memory = map(size);
	const struct ibal_pool_attr attr = { .buffer_size = PAGE - 100,
					     .buffers = own_memory ? 0 : BUFFERS,
					     .header_size = HEADER,
					     .alignment = PAGE,
					     .memory = own_memory ? memory : NULL,
					     .memory_size = own_memory ? size : 0 };
	const size_t lengths[BUFFERS] = { HEADER + attr.buffer_size, HEADER + 1, HEADER, 5 };
	struct stock *stock = stock_open(&attr, BUFFERS, false);
	const uint8_t *sent = stock->watch.rig->mem->bytes;

	require_eq(stock_info(stock).buffers, BUFFERS);
	stock->keep = true;
	for (size_t i = 0; i < BUFFERS; i++)
		require_eq(deliver(stock, lengths[i])->length, lengths[i]);
	for (size_t i = 0; i < BUFFERS; i++) {
		const struct ibal_buffer *buffer = &stock->kept[i];
		const size_t in_header = min_size(lengths[i], HEADER);

		require_eq((uintptr_t)buffer->data % PAGE, 0);
		require(!memcmp(buffer->header, sent, in_header));
		require(!memcmp(buffer->data, sent + HEADER, lengths[i] - in_header));
		require_eq(buffer->data == memory + i * PAGE, own_memory);
		require_eq(buffer->header == memory + BUFFERS * PAGE + i * HEADER_STRIDE,
			   own_memory);
		require_ok(ibal_pool_release(stock->pool, buffer->id));
	}
	rig_close(stock->watch.rig);
	/* The memory is still the caller's, and still mapped. */
	require_eq(memory[0] != 0, own_memory);
	munmap(memory, size);
}

TEST(a_message_is_split_into_a_header_and_page_aligned_data)
{
	receive_in_two_parts(false);
}

TEST(a_pool_lays_out_the_callers_memory_as_documented_and_never_frees_it)
{
	receive_in_two_parts(true);
}

TEST(a_layout_that_cannot_be_had_is_refused)
{
	struct rig *rig = rig_open(NULL);
	uint8_t *memory = rig->mem->bytes;
	struct stock *headed = stock_create(rig, &(struct ibal_pool_attr){ .header_size = 1 });
	struct stock *many = stock_create(rig, &(struct ibal_pool_attr){ .min_posted = 9 });
	struct end *small = rig_qp(
		rig, &(struct ibal_qp_attr){ .cap = { .max_recv_wr = 8, .max_recv_sge = 1 } });
	const struct ibal_pool_attr refused[] = {
		{ .alignment = 96 },
		{ .alignment = 1 << 21 },
		{ .memory_size = PAGE },
		{ .memory = memory },
		{ .memory = memory + 8, .memory_size = PAGE },
		{ .memory = memory + 64, .memory_size = PAGE, .alignment = 128 },
		{ .memory = memory, .memory_size = PAGE, .header_size = 1 },
		{ .memory = memory, .memory_size = 2 * PAGE - 1, .buffers = 2 },
		{ .header_size = UINT32_MAX },
		{ .buffer_size = IBAL_POOL_MAX_BUFFER_SIZE, .header_size = 1 },
		{ .buffers = 8, .min_posted = 9 },
	};

	for (size_t i = 0; i < ARRAY_SIZE(refused); i++)
		require_msg(try_pool(rig, refused[i]) == -EINVAL, "row %zu was not refused", i);
	require_fails(ibal_pool_attach_qp(headed->pool, small->qp), EINVAL);
	require_fails(ibal_pool_attach_srq(headed->pool, rig_srq(rig, NULL)->srq), EINVAL);
	require_contains(ibal_last_error(), "SGE");
	require_fails(ibal_pool_attach_qp(many->pool, small->qp), EINVAL);
	require_contains(ibal_last_error(), "min_posted is 9");
	rig_close(rig);
}

TEST(min_posted_receives_stay_posted_until_more_than_the_rest_are_held)
{
	enum {
		DEPTH = 64,
		LEAST = 62,
		SPARE = 10
	};

	for (int shared = 0; shared < 2; shared++) {
		const struct ibal_pool_attr attr = { .buffers = LEAST + SPARE,
						     .min_posted = LEAST };
		struct stock *stock = stock_open(&attr, DEPTH, shared);

		for (size_t i = 0; i < 20 + SPARE; i++) {
			stock->keep = i >= 20;
			stock_deliver(stock, 1);
			require_ge(stock_info(stock).posted, LEAST);
		}
		stock_require(stock, 0, LEAST, SPARE);
		require_eq(stock_counters(stock).dry, 0);
		stock_deliver(stock, 1);
		while (!stock->dry)
			rig_step();
		for (size_t i = 20; i < stock->received; i++) {
			require_ok(ibal_pool_release(stock->pool, stock->kept[i].id));
			require_ge(stock_info(stock).posted, LEAST);
		}
		rig_close(stock->watch.rig);
	}
}

TEST(a_pool_takes_its_buffers_back_from_a_qp_that_has_no_on_reclaim)
{
	struct rig *rig = rig_open(NULL);
	struct stock *stock = stock_create(rig, &(struct ibal_pool_attr){ .buffers = 40 });
	const struct ibal_qp_attr attr = { .recv_cq = rig->queue->cq };

	for (int round = 0; round < 2; round++) {
		ibal_qp_t qp;

		require_ok(ibal_qp_create(rig->pd, &attr, &qp));
		require_ok(ibal_pool_attach_qp(stock->pool, qp));
		require_eq(stock_info(stock).posted, 40);
		require_ok(ibal_destroy_wait(qp.obj, -1));
		require_eq(stock_info(stock).free, 40);
	}
	rig_close(rig);
}

TEST(an_srq_with_no_on_reclaim_is_restocked_with_what_a_destroyed_qp_had_not_delivered)
{
	struct rig *rig = rig_open(NULL);
	struct stock *stock = stock_create(rig, &(struct ibal_pool_attr){ .buffers = BUFFERS });
	const struct ibal_srq_attr attr = { .cap.max_wr = BUFFERS };
	struct queue *idle = rig_cq(rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_MANUAL });

	require_ok(ibal_srq_create(rig->pd, &attr, &stock->srq));
	require_ok(ibal_pool_attach_srq(stock->pool, stock->srq));
	stock_connect(stock, &(struct ibal_qp_attr){ .recv_cq = idle->cq });
	idle->by_hand = true;
	stock_send(stock);
	/* A read is answered only after the send has arrived. */
	struct ibv_sge sge = buffer_sge(rig->mem, RIG_MEM_SIZE / 2, 8);
	const struct ibv_send_wr read = make_send(IBV_WR_RDMA_READ, &sge, rig->mem);

	await_send(stock->sender, 0);
	require_eq(perform(stock->sender, &read).status, IBV_WC_SUCCESS);
	rig_destroy(&stock->receiver->watch);
	while (stock_counters(stock).posted <= BUFFERS)
		rig_step();
	require_eq(stock->received, 0);
	stock_require(stock, 0, BUFFERS, 0);
	require_ok(ibal_destroy_wait(stock->srq.obj, -1));
	require_eq(stock_info(stock).free, BUFFERS);
	rig_close(rig);
}

TEST(a_queue_that_has_an_on_reclaim_keeps_the_pools_buffers_for_it)
{
	struct rig *rig = rig_open(NULL);
	struct stock *stock = stock_create(rig, &(struct ibal_pool_attr){ .buffers = BUFFERS });
	struct end *end = rig_qp(rig, NULL);

	end->unchecked = true;
	require_ok(ibal_pool_attach_qp(stock->pool, end->qp));
	rig_destroy(&end->watch);
	require_eq(stock_info(stock).posted, BUFFERS);
	rig_close(rig);
}
