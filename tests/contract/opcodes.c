/* Every opcode and flag moves the bytes that it should, and completes as verbs says. */
#include "tests/contract/common.h"

#include <arpa/inet.h>

#define SIZE 70000

struct bench {
	struct rig *rig;
	struct end *a, *b;
	struct buffer *near, *far; /* a's, which holds a pattern, and b's, which is zero */
};

static struct bench open_bench(void)
{
	struct rig *rig = rig_open(NULL);
	struct pair pair = rig_pair(rig, NULL);
	struct bench bench = { rig, pair.a, pair.b, rig_buffer(rig, SIZE), rig_buffer(rig, SIZE) };

	fill(bench.near->bytes, SIZE, 7);
	return bench;
}

static void require_success(struct ibv_wc wc, enum ibv_wc_opcode opcode)
{
	require_eq(wc.status, IBV_WC_SUCCESS);
	require_eq(wc.opcode, opcode);
}

static void require_copied(const struct bench *bench, size_t length)
{
	require(memcmp(bench->near->bytes, bench->far->bytes, length) == 0);
	require(is_zero(bench->far->bytes + length, SIZE - length));
}

static const uint32_t lengths[] = { 0, 1, 63, 1024, 1025, 4096, 4097, 65537 };

TEST(a_send_of_any_length_arrives_whole)
{
	struct bench bench = open_bench();

	for (size_t i = 0; i < ARRAY_SIZE(lengths); i++) {
		struct ibv_sge sge = buffer_sge(bench.near, 0, lengths[i]);
		struct ibv_send_wr wr = make_send(IBV_WR_SEND, lengths[i] ? &sge : NULL, NULL);
		struct ibv_wc wc;

		recv_into(bench.b, bench.far, 0, SIZE);
		require_success(perform(bench.a, &wr), IBV_WC_SEND);
		wc = await_recv(bench.b, i)->wc;
		require_success(wc, IBV_WC_RECV);
		require_eq(wc.byte_len, lengths[i]);
		require(!(wc.wc_flags & IBV_WC_WITH_IMM));
		require_copied(&bench, lengths[i]);
	}
	rig_close(bench.rig);
}

TEST(a_write_of_any_length_lands_and_takes_no_receive)
{
	struct bench bench = open_bench();

	for (size_t i = 0; i < ARRAY_SIZE(lengths); i++) {
		struct ibv_sge sge = buffer_sge(bench.near, 0, lengths[i]);
		struct ibv_send_wr wr =
			make_send(IBV_WR_RDMA_WRITE, lengths[i] ? &sge : NULL, bench.far);

		require_success(perform(bench.a, &wr), IBV_WC_RDMA_WRITE);
		/*
		 * On iWARP a write completes before it lands; a send behind it proves that it has.
		 */
		rig_exchange(bench.a, bench.b);
		require_copied(&bench, lengths[i]);
	}
	rig_close(bench.rig);
}

TEST(a_read_of_any_length_fetches_the_bytes)
{
	struct bench bench = open_bench();

	for (size_t i = 1; i < ARRAY_SIZE(lengths); i++) {
		struct ibv_sge sge = buffer_sge(bench.far, 0, lengths[i]);
		struct ibv_send_wr wr = make_send(IBV_WR_RDMA_READ, &sge, bench.near);
		struct ibv_wc wc = perform(bench.a, &wr);

		require_success(wc, IBV_WC_RDMA_READ);
		require_eq(wc.byte_len, lengths[i]);
		require_copied(&bench, lengths[i]);
	}
	rig_close(bench.rig);
}

TEST(a_message_is_gathered_and_scattered_at_different_boundaries)
{
	struct bench bench = open_bench();
	struct ibv_sge from[] = { buffer_sge(bench.near, 5000, 10), buffer_sge(bench.near, 0, 3000),
				  buffer_sge(bench.near, 9000, 1) };
	struct ibv_sge to[] = { buffer_sge(bench.far, 8000, 4), buffer_sge(bench.far, 100, 4000) };
	struct ibv_send_wr wr = make_send(IBV_WR_SEND, from, NULL);
	const uint8_t *near = bench.near->bytes, *far = bench.far->bytes;

	wr.num_sge = ARRAY_SIZE(from);
	require_ok(end_post_recv(bench.b, &(struct ibv_recv_wr){ .sg_list = to, .num_sge = 2 }));
	require_success(perform(bench.a, &wr), IBV_WC_SEND);
	require_eq(await_recv(bench.b, 0)->wc.byte_len, 3011);
	require(memcmp(far + 8000, near + 5000, 4) == 0);
	require(memcmp(far + 100, near + 5004, 6) == 0);
	require(memcmp(far + 106, near, 3000) == 0);
	require_eq(far[3106], near[9000]);
	require(is_zero(far + 3107, 8000 - 3107));
	rig_close(bench.rig);
}

TEST(inline_data_needs_no_key_and_is_copied_by_the_post)
{
	struct bench bench = open_bench();
	uint32_t length = qp_info(bench.a).cap.max_inline_data;
	uint8_t *bytes = malloc(length);
	struct ibv_sge sge = { (uintptr_t)bytes, length, 0 };
	struct ibv_send_wr wr = make_send(IBV_WR_SEND, &sge, NULL);

	require(bytes && length);
	memcpy(bytes, bench.near->bytes, length);
	wr.send_flags |= IBV_SEND_INLINE;
	recv_into(bench.b, bench.far, 0, SIZE);
	require_ok(end_post_send(bench.a, &wr));
	explicit_bzero(bytes, length);
	free(bytes);
	require_success(await_send(bench.a, 0)->wc, IBV_WC_SEND);
	require_eq(await_recv(bench.b, 0)->wc.byte_len, length);
	require_copied(&bench, length);
	rig_close(bench.rig);
}

static void check_immediate(enum ibv_wr_opcode opcode, enum ibv_wc_opcode sent,
			    enum ibv_wc_opcode received)
{
	struct bench bench = open_bench();
	struct ibv_sge sge = buffer_sge(bench.near, 0, 300);
	struct ibv_send_wr wr = make_send(opcode, &sge, bench.far);
	struct ibv_wc wc;

	rig_need(bench.rig, IBAL_DEV_IMMEDIATE, "immediate data");
	wr.imm_data = htonl(0x01020304);
	recv_into(bench.b, bench.far, 0, SIZE);
	require_success(perform(bench.a, &wr), sent);
	wc = await_recv(bench.b, 0)->wc;
	require_success(wc, received);
	require(wc.wc_flags & IBV_WC_WITH_IMM);
	require_eq(ntohl(wc.imm_data), 0x01020304);
	require_eq(wc.byte_len, 300);
	require_copied(&bench, 300);
	rig_close(bench.rig);
}

TEST(a_send_carries_immediate_data)
{
	check_immediate(IBV_WR_SEND_WITH_IMM, IBV_WC_SEND, IBV_WC_RECV);
}

TEST(a_write_with_immediate_data_takes_a_receive)
{
	check_immediate(IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WC_RDMA_WRITE, IBV_WC_RECV_RDMA_WITH_IMM);
}

static uint64_t word_of(const struct buffer *buffer)
{
	uint64_t word;

	memcpy(&word, buffer->bytes, sizeof(word));
	return word;
}

TEST(atomics_return_the_old_value_and_store_the_new)
{
	struct bench bench = open_bench();
	struct ibv_sge sge = buffer_sge(bench.near, 0, sizeof(uint64_t));
	struct ibv_send_wr add = make_send(IBV_WR_ATOMIC_FETCH_AND_ADD, &sge, bench.far);
	struct ibv_send_wr swap = make_send(IBV_WR_ATOMIC_CMP_AND_SWP, &sge, bench.far);
	const uint64_t large = UINT64_C(0x1fffffffe);

	rig_need(bench.rig, IBAL_DEV_ATOMICS, "atomics");
	add.wr.atomic.compare_add = large / 2;
	require_success(perform(bench.a, &add), IBV_WC_FETCH_ADD);
	require_eq(word_of(bench.near), 0);
	require_success(perform(bench.a, &add), IBV_WC_FETCH_ADD);
	require_eq(word_of(bench.near), large / 2);

	swap.wr.atomic.compare_add = large + 1;
	swap.wr.atomic.swap = 42;
	require_success(perform(bench.a, &swap), IBV_WC_COMP_SWAP);
	require_eq(word_of(bench.near), large);
	require_eq(word_of(bench.far), large);
	swap.wr.atomic.compare_add = large;
	require_success(perform(bench.a, &swap), IBV_WC_COMP_SWAP);
	require_eq(word_of(bench.near), large);
	require_eq(word_of(bench.far), 42);
	rig_close(bench.rig);
}

TEST(a_fenced_send_carries_what_the_read_before_it_fetched)
{
	struct bench bench = open_bench();
	struct buffer *relay = rig_buffer(bench.rig, SIZE);
	struct ibv_sge sge = buffer_sge(relay, 0, SIZE);
	struct ibv_send_wr read = make_send(IBV_WR_RDMA_READ, &sge, bench.near);
	struct ibv_send_wr send = make_send(IBV_WR_SEND, &sge, NULL);

	read.next = &send;
	send.send_flags |= IBV_SEND_FENCE;
	recv_into(bench.b, bench.far, 0, SIZE);
	require_ok(end_post_send(bench.a, &read));
	require_success(await_send(bench.a, 1)->wc, IBV_WC_SEND);
	require_eq(await_recv(bench.b, 0)->wc.byte_len, SIZE);
	require_copied(&bench, SIZE);
	rig_close(bench.rig);
}

TEST(a_fenced_read_works_or_on_siw_is_refused_and_the_qp_lives)
{
	struct bench bench = open_bench();
	struct ibv_sge sge = buffer_sge(bench.far, 0, SIZE);
	struct ibv_send_wr read = make_send(IBV_WR_RDMA_READ, &sge, bench.near);

	read.send_flags |= IBV_SEND_FENCE;
	if (rig_is_kernel_iwarp(bench.rig)) {
		require_fails(end_post_send(bench.a, &read), EOPNOTSUPP);
		read.send_flags &= ~(unsigned)IBV_SEND_FENCE;
	}
	require_ok(end_post_send(bench.a, &read));
	require_success(await_send(bench.a, 0)->wc, IBV_WC_RDMA_READ);
	require_copied(&bench, SIZE);
	rig_close(bench.rig);
}

/* The rig's ledger checks the order: siw completes a send before the read that precedes it. */
TEST(reads_and_sends_come_back_in_posting_order)
{
	struct bench bench = open_bench();
	struct ibv_sge sge = buffer_sge(bench.far, 0, 8192);
	struct ibv_send_wr read = make_send(IBV_WR_RDMA_READ, &sge, bench.near);

	post_recvs(bench.b, 40);
	for (size_t i = 0; i < 40; i++) {
		read.wr_id = 1000 + i;
		require_ok(end_post_send(bench.a, &read));
		post_sends(bench.a, 1);
	}
	for (size_t i = 0; i < 80; i++)
		require_success(await_send(bench.a, i)->wc, i % 2 ? IBV_WC_SEND : IBV_WC_RDMA_READ);
	rig_close(bench.rig);
}

TEST(an_opcode_that_the_device_lacks_is_refused_and_the_qp_lives)
{
	static const struct {
		enum ibv_wr_opcode opcode;
		unsigned feature;
	} needs[] = {
		{ IBV_WR_SEND_WITH_IMM, IBAL_DEV_IMMEDIATE },
		{ IBV_WR_RDMA_WRITE_WITH_IMM, IBAL_DEV_IMMEDIATE },
		{ IBV_WR_ATOMIC_CMP_AND_SWP, IBAL_DEV_ATOMICS },
		{ IBV_WR_ATOMIC_FETCH_AND_ADD, IBAL_DEV_ATOMICS },
		{ IBV_WR_LOCAL_INV, IBAL_DEV_INVALIDATE },
		{ IBV_WR_SEND_WITH_INV, IBAL_DEV_SEND_WITH_INV },
		{ IBV_WR_BIND_MW, IBAL_DEV_INVALIDATE },
		{ IBV_WR_TSO, 0 },
	};
	struct bench bench = open_bench();
	struct ibv_sge sge = buffer_sge(bench.near, 0, sizeof(uint64_t));

	for (size_t i = 0; i < ARRAY_SIZE(needs); i++) {
		struct ibv_send_wr wr = make_send(needs[i].opcode, &sge, bench.far);

		if (!(bench.rig->info.features & needs[i].feature))
			require_fails(end_post_send(bench.a, &wr), EOPNOTSUPP);
	}
	rig_exchange(bench.a, bench.b);
	rig_close(bench.rig);
}
