/* Atomics through libmlx5, beyond the contract suite's: in chains, and refused. */
#include "tests/mlx5/fixture.h"

enum {
	CHAIN = 100 /* so that WQEs wrap round the ring within a few chains */
};

static uint64_t word_at(const struct buffer *buffer, size_t index)
{
	return ((const uint64_t *)buffer->bytes)[index];
}

TEST(each_atomic_of_a_chain_sees_the_one_before_it)
{
	struct rig *rig = model_rig();
	struct pair pair = rig_pair(rig, NULL);
	struct buffer *counter = rig_buffer(rig, 8), *results = rig_buffer(rig, CHAIN * 8);
	struct ibv_send_wr wrs[CHAIN];
	struct ibv_sge sges[CHAIN];

	for (uint64_t first = 0; first < 10 * CHAIN; first += CHAIN) {
		for (size_t i = 0; i < CHAIN; i++) {
			sges[i] = buffer_sge(results, 8 * i, 8);
			wrs[i] = make_send(i % 2 ? IBV_WR_ATOMIC_CMP_AND_SWP
						 : IBV_WR_ATOMIC_FETCH_AND_ADD,
					   &sges[i], counter);
			wrs[i].wr.atomic.compare_add = i % 2 ? first + i : 1;
			wrs[i].wr.atomic.swap = first + i + 1;
			wrs[i].next = i + 1 < CHAIN ? &wrs[i + 1] : NULL;
		}
		require_ok(end_post_send(pair.a, wrs));
		for (size_t i = 0; i < CHAIN; i++) {
			struct ibv_wc wc = await_send(pair.a, first + i)->wc;

			require_eq(wc.status, IBV_WC_SUCCESS);
			require_eq(wc.opcode, i % 2 ? IBV_WC_COMP_SWAP : IBV_WC_FETCH_ADD);
			require_eq(wc.byte_len, 8);
			require_eq(word_at(results, i), first + i);
		}
	}
	require_eq(word_at(counter, 0), 10 * CHAIN);
	rig_close(rig);
}

static void require_refused(unsigned access, size_t offset, enum ibv_wc_status status)
{
	struct rig *rig = model_rig();
	struct pair pair = rig_pair(rig, NULL);
	const struct ibal_mr_attr attr = { .length = 16, .access = access };
	struct buffer *far = rig_buffer_in(rig, rig->pd, &attr);
	struct ibv_sge sge = buffer_sge(rig->mem, 0, 8);
	struct ibv_send_wr add = make_send(IBV_WR_ATOMIC_FETCH_AND_ADD, &sge, far);
	struct ibv_wc wc;

	add.wr.atomic.remote_addr += offset;
	add.wr.atomic.compare_add = 1;
	wc = perform(pair.a, &add);
	require_eq(wc.status, status);
	require_eq(wc.opcode, IBV_WC_FETCH_ADD);
	require_eq(await_event(&pair.a->watch, IBAL_EVENT_DISCONNECTED)->event.wc_status, status);
	await_event(&pair.b->watch, IBAL_EVENT_DISCONNECTED);
	require(is_zero(far->bytes, 16));
	rig_close(rig);
}

TEST(an_atomic_on_an_mr_that_does_not_allow_it_ends_both_qps)
{
	require_refused(RIG_ACCESS, 0, IBV_WC_REM_ACCESS_ERR);
}

TEST(a_misaligned_atomic_ends_both_qps)
{
	require_refused(RIG_ACCESS | IBV_ACCESS_REMOTE_ATOMIC, 4, IBV_WC_REM_INV_REQ_ERR);
}
