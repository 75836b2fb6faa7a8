/* Promise 13 beyond one MR and one queue, and promise 9 for long chains. */
#include "tests/contract/common.h"

#include <malloc.h>

#define MANY_MRS 150
#define MANY_QUEUES 20
#define LONG_CHAIN 100

static void require_held(struct buffer *buffer)
{
	rig_settle();
	require(!buffer->watch.destroyed);
}

static void chain_receives(struct ibv_recv_wr *wrs, struct ibv_sge *sges, size_t count)
{
	for (size_t i = 0; i < count; i++)
		wrs[i] = (struct ibv_recv_wr){ i, i + 1 < count ? &wrs[i + 1] : NULL, &sges[i], 1 };
}

TEST(long_chains_of_sends_and_receives_arrive_whole_round_the_ring)
{
	struct rig *rig = rig_open(NULL);
	struct pair pair = rig_pair(rig, NULL);
	struct ibv_sge from[LONG_CHAIN], into[LONG_CHAIN];
	struct ibv_recv_wr recvs[LONG_CHAIN];
	struct ibv_send_wr sends[LONG_CHAIN];
	const size_t lengths[] = { 32, 33, LONG_CHAIN, 2, LONG_CHAIN, 65 };

	for (size_t round = 0; round < ARRAY_SIZE(lengths); round++) {
		const size_t length = lengths[round], first = pair.a->sends.posted;

		for (size_t i = 0; i < length; i++) {
			from[i] = buffer_sge(rig->mem, round + i, 1 + i % 64);
			into[i] = buffer_sge(rig->mem, RIG_MEM_SIZE / 2 + 64 * i, 64);
			sends[i] = make_send(IBV_WR_SEND, &from[i], NULL);
			sends[i].wr_id = i;
			sends[i].next = i + 1 < length ? &sends[i + 1] : NULL;
		}
		chain_receives(recvs, into, length);
		require_ok(end_post_recv(pair.b, recvs));
		require_ok(end_post_send(pair.a, sends));
		for (size_t i = 0; i < length; i++) {
			require_eq(await_send(pair.a, first + i)->wc.status, IBV_WC_SUCCESS);
			require_eq(await_recv(pair.b, first + i)->wc.byte_len, 1 + i % 64);
		}
	}
	rig_close(rig);
}

TEST(each_of_many_mrs_on_one_queue_waits_for_its_own_receive)
{
	struct rig *rig = rig_open(NULL);
	struct pair pair = rig_pair(rig, &(struct ibal_qp_attr){ .cap.max_recv_wr = MANY_MRS });
	struct buffer *buffers[MANY_MRS];

	/* First in turn, so that the queue has known each key and forgotten most. */
	for (size_t i = 0; i < MANY_MRS; i++) {
		buffers[i] = rig_buffer(rig, 64);
		recv_into(pair.b, buffers[i], 0, 64);
		post_sends(pair.a, 1);
		await_recv(pair.b, i);
		await_send(pair.a, i);
	}
	for (size_t i = 0; i < MANY_MRS; i++)
		recv_into(pair.b, buffers[i], 0, 64);
	for (size_t i = 0; i < MANY_MRS; i++)
		require_ok(ibal_destroy(buffers[i]->mr.obj));
	for (size_t i = 0; i < MANY_MRS; i++) {
		require_held(buffers[i]);
		post_sends(pair.a, 1);
		await_destroyed(&buffers[i]->watch);
		require_eq(await_recv(pair.b, MANY_MRS + i)->wc.status, IBV_WC_SUCCESS);
		await_send(pair.a, MANY_MRS + i);
	}
	rig_close(rig);
}

static size_t heap_in_use(void)
{
	const struct mallinfo2 info = mallinfo2();

	return info.uordblks + info.hblkhd;
}

/* Without the rig's own objects and ledgers, which last until it closes. */
static void write_from_new_mrs(struct rig *rig, struct end *end, size_t count)
{
	static uint8_t bytes[64];
	const struct ibal_mr_attr attr = { .addr = bytes, .length = sizeof(bytes) };
	struct ibv_sge sge = { (uintptr_t)bytes, sizeof(bytes), 0 };
	const struct ibv_send_wr wr = make_send(IBV_WR_RDMA_WRITE, &sge, rig->mem);

	while (count--) {
		const size_t index = end->sends.returned;
		ibal_mr_t mr;

		require_ok(ibal_mr_create(rig->pd, &attr, &mr));
		require_ok(ibal_mr_keys(mr, &sge.lkey, NULL));
		require_ok(ibal_qp_post_send(end->qp, &wr));
		require_ok(ibal_destroy_wait(mr.obj, -1));
		require_eq(end->sends.returned, index + 1);
	}
}

TEST(an_mr_for_each_request_leaves_no_memory_behind)
{
	const size_t count = test_scale(2000);
	struct rig *rig = rig_open(NULL);
	struct end *end = rig_pair(rig, NULL).a;
	size_t before;

	end->unchecked = true;
	write_from_new_mrs(rig, end, MANY_MRS);
	before = heap_in_use();
	write_from_new_mrs(rig, end, count);
	/* Less than the smallest allocation for each, beyond what the allocator keeps at hand. */
	require_le(heap_in_use(), before + 8 * count + 8192);
	rig_close(rig);
}

TEST(an_mr_waits_for_every_queue_that_names_it)
{
	struct rig *rig = rig_open(NULL);
	struct buffer *buffer = rig_buffer(rig, (size_t)64 * MANY_QUEUES);
	struct end *ends[MANY_QUEUES];

	for (size_t i = 0; i < MANY_QUEUES; i++) {
		ends[i] = rig_qp(rig, &(struct ibal_qp_attr){ .cap.max_recv_wr = 1 });
		recv_into(ends[i], buffer, 64 * i, 64);
	}
	require_ok(ibal_destroy(buffer->mr.obj));
	/* In an order that is neither that of the posts nor its reverse. */
	for (size_t i = 0; i < MANY_QUEUES; i++) {
		require_held(buffer);
		rig_destroy(&ends[i * 7 % MANY_QUEUES]->watch);
	}
	await_destroyed(&buffer->watch);
	rig_close(rig);
}

static void check_refused_chain(bool on_srq, bool too_long)
{
	struct rig *rig = rig_open(NULL);
	struct end *end = rig_qp(rig, &(struct ibal_qp_attr){ .cap.max_recv_wr = 3 });
	const ibal_srq_t srq = rig_srq(rig, &(struct ibal_srq_attr){ .cap.max_wr = 3 })->srq;
	struct buffer *posted = rig_buffer(rig, 64), *refused = rig_buffer(rig, 64);
	struct ibv_sge sges[] = { buffer_sge(posted, 0, 8), buffer_sge(refused, 8, 8),
				  buffer_sge(posted, 16, 8) };
	struct ibv_recv_wr wrs[3];

	end->unchecked = true;
	chain_receives(wrs, sges, 1);
	require_ok(on_srq ? ibal_srq_post_recv(srq, wrs) : ibal_qp_post_recv(end->qp, wrs));
	chain_receives(wrs, sges, 3);
	wrs[2].num_sge = too_long ? 1 : -1;
	require_eq(on_srq ? ibal_srq_post_recv(srq, wrs) : ibal_qp_post_recv(end->qp, wrs),
		   too_long ? -EAGAIN : -EINVAL);

	require_ok(ibal_destroy(posted->mr.obj));
	rig_destroy(&refused->watch);
	require_held(posted);
	require_ok(ibal_destroy(on_srq ? srq.obj : end->qp.obj));
	await_destroyed(&posted->watch);
	rig_close(rig);
}

TEST(a_refused_chain_neither_holds_an_mr_nor_lets_one_go)
{
	for (int on_srq = 0; on_srq < 2; on_srq++) {
		check_refused_chain(on_srq, false);
		check_refused_chain(on_srq, true);
	}
}

TEST(an_mr_that_is_adopted_after_the_post_waits_for_it)
{
	struct rig *rig = rig_open(NULL);
	struct pair pair = rig_pair(rig, NULL);
	struct ibal_obj_attr attr = { 0 };
	struct watch *watch = rig_watch(rig, sizeof(*watch), &attr);
	ibal_mr_t mr;

	post_recvs(pair.b, 1);
	require_ok(ibal_tryget(rig->mem->mr.obj, NULL));
	require_ok(ibal_mr_adopt(rig->pd, ibal_mr_native(rig->mem->mr), &attr, &mr));
	watch->obj = mr.obj;
	require_ok(ibal_destroy(mr.obj));
	rig_settle();
	require(!watch->destroyed);
	post_sends(pair.a, 1);
	await_destroyed(watch);
	require_lt(await_recv(pair.b, 0)->at, watch->destroyed);
	require_ok(ibal_put(rig->mem->mr.obj));
	rig_close(rig);
}
