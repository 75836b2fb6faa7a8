/* Promises 9 to 11: whole chains, enforced depths, private ids, and the library's own signals. */
#include "tests/contract/common.h"

static void chain_recvs(struct ibv_recv_wr *wrs, size_t count, uint64_t first_id)
{
	for (size_t i = 0; i < count; i++)
		wrs[i] = (struct ibv_recv_wr){ .wr_id = first_id + i,
					       .next = i + 1 < count ? &wrs[i + 1] : NULL };
}

static void chain_writes(struct rig *rig, struct ibv_send_wr *wrs, size_t count, uint64_t first_id)
{
	for (size_t i = 0; i < count; i++) {
		wrs[i] = make_send(IBV_WR_RDMA_WRITE, NULL, rig->mem);
		wrs[i].wr_id = first_id + i;
		wrs[i].next = i + 1 < count ? &wrs[i + 1] : NULL;
	}
}

static struct pair pair_of_depth(struct rig *rig, uint32_t depth)
{
	return rig_pair(rig, &(struct ibal_qp_attr){
				     .cap = { .max_send_wr = depth, .max_recv_wr = depth } });
}

TEST(the_depth_asked_for_is_the_depth_enforced)
{
	static const uint32_t depths[] = { 1, 5, 8, 100 };
	struct rig *rig = rig_open(NULL);

	for (size_t i = 0; i < ARRAY_SIZE(depths); i++) {
		struct pair pair = pair_of_depth(rig, depths[i]);

		require_eq(qp_info(pair.a).cap.max_send_wr, depths[i]);
		require_eq(qp_info(pair.a).cap.max_recv_wr, depths[i]);
		post_recvs(pair.b, depths[i]);
		require_fails(end_recv(pair.b, 64), EAGAIN);
		post_sends(pair.a, depths[i]);
		require_fails(end_send(pair.a, 8), EAGAIN);
		require_eq(await_recv(pair.b, depths[i] - 1)->wc.status, IBV_WC_SUCCESS);
		require_eq(await_send(pair.a, depths[i] - 1)->wc.status, IBV_WC_SUCCESS);
	}
	rig_close(rig);
}

TEST(zero_sizes_get_the_documented_defaults)
{
	struct rig *rig = rig_open(NULL);
	struct ibv_qp_cap cap = qp_info(rig_qp(rig, NULL)).cap;
	uint32_t sges = min_u32(4, (uint32_t)rig->limits.max_sge);
	struct ibal_srq_info srq;

	require_eq(cap.max_send_wr, 128);
	require_eq(cap.max_recv_wr, 128);
	require_eq(cap.max_send_sge, sges);
	require_eq(cap.max_recv_sge, sges);
	require_eq(cap.max_inline_data, 64);
	require_ge(cq_info(rig->queue).size, min_u32(4096, (uint32_t)rig->limits.max_cqe));
	require_ok(ibal_srq_get_info(rig_srq(rig, NULL)->srq, &srq));
	require_eq(srq.cap.max_wr, 1024);
	require_eq(srq.cap.max_sge, 1);
	rig_close(rig);
}

TEST(a_chain_that_does_not_fit_is_refused_whole)
{
	struct rig *rig = rig_open(NULL);
	struct pair pair = pair_of_depth(rig, 5);
	struct ibv_send_wr sends[6];
	struct ibv_recv_wr recvs[6];

	chain_writes(rig, sends, 6, 100);
	chain_recvs(recvs, 6, 100);
	require_fails(end_post_send(pair.a, sends), EMSGSIZE);
	require_fails(end_post_recv(pair.a, recvs), EMSGSIZE);
	require_ok(end_post_send(pair.a, sends + 3));
	require_ok(end_post_recv(pair.a, recvs + 3));
	chain_writes(rig, sends, 3, 200);
	chain_recvs(recvs, 3, 200);
	require_fails(end_post_send(pair.a, sends), EAGAIN);
	require_fails(end_post_recv(pair.a, recvs), EAGAIN);
	require_ok(end_post_send(pair.a, sends + 1));
	require_ok(end_post_recv(pair.a, recvs + 1));

	require_eq(await_send(pair.a, 4)->wc.status, IBV_WC_SUCCESS);
	rig_destroy(&pair.a->watch);
	require_eq(pair.a->sends.returned, 5);
	require_eq(pair.a->recvs.returned, 5);
	rig_close(rig);
}

TEST(one_bad_request_keeps_its_whole_chain_from_the_device)
{
	struct rig *rig = rig_open(NULL);
	struct pair pair = rig_pair(rig, NULL);
	struct buffer *target = rig_buffer(rig, 64);
	struct ibv_sge sge = buffer_sge(rig->mem, 0, 64);
	struct ibv_send_wr first = make_send(IBV_WR_RDMA_WRITE, &sge, target), second = first;
	struct ibv_recv_wr recvs[2];

	fill(rig->mem->bytes, 64, 1);
	first.next = &second;
	second.num_sge = -1;
	require_fails(end_post_send(pair.a, &first), EINVAL);
	chain_recvs(recvs, 2, 100);
	recvs[1].num_sge = -1;
	require_fails(end_post_recv(pair.b, recvs), EINVAL);
	rig_exchange(pair.a, pair.b);
	require(is_zero(target->bytes, 64));
	rig_close(rig);
}

TEST(a_chain_as_long_as_the_queue_is_taken_and_left_as_it_was)
{
	enum {
		DEPTH = 300
	};
	static struct ibv_send_wr sends[DEPTH], sends_before[DEPTH];
	static struct ibv_recv_wr recvs[DEPTH];
	struct rig *rig = rig_open(NULL);
	struct pair pair = pair_of_depth(rig, DEPTH);

	chain_writes(rig, sends, DEPTH, 0);
	chain_recvs(recvs, DEPTH, 0);
	for (size_t i = 0; i < DEPTH; i++) {
		sends[i].opcode = IBV_WR_SEND;
		sends[i].send_flags = 0;
		sends_before[i] = sends[i];
	}
	require_ok(end_post_recv(pair.b, recvs));
	require_ok(end_post_send(pair.a, sends));
	for (size_t i = 0; i < DEPTH; i++) {
		require_eq(await_recv(pair.b, i)->wc.status, IBV_WC_SUCCESS);
		require_eq(await_send(pair.a, i)->wc.status, IBV_WC_SUCCESS);
		require_eq(recvs[i].wr_id, i);
		require_eq(sends[i].wr_id, i);
		require_eq(sends[i].send_flags, 0);
		require(sends[i].next == sends_before[i].next);
	}
	rig_close(rig);
}

static void check_writable(struct rig *rig)
{
	struct pair pair = pair_of_depth(rig, 2);
	struct ibv_send_wr wr = make_send(IBV_WR_RDMA_WRITE, NULL, rig->mem);
	atomic_uint *writable = &pair.a->watch.counts[IBAL_EVENT_WRITABLE];

	for (unsigned round = 1; round <= 3; round++) {
		require_ok(end_post_send(pair.a, &wr));
		require_ok(end_post_send(pair.a, &wr));
		require_fails(end_post_send(pair.a, &wr), EAGAIN);
		require_fails(end_post_send(pair.a, &wr), EAGAIN);
		while (*writable < round)
			rig_step();
		require_ok(end_post_send(pair.a, &wr));
		await_send(pair.a, 3 * (size_t)round - 1);
		rig_settle();
		require_eq(*writable, round);
	}
	require_eq(qp_counters(pair.a).full, 6);
	require_eq(pair.b->watch.counts[IBAL_EVENT_WRITABLE], 0);
}

TEST(a_full_send_queue_is_followed_by_one_writable_event)
{
	in_every_cq_mode(check_writable);
}

TEST(a_full_receive_queue_is_followed_by_one_writable_event)
{
	struct rig *rig = rig_open(NULL);
	struct pair pair = pair_of_depth(rig, 1);

	post_recvs(pair.b, 1);
	require_fails(end_recv(pair.b, 64), EAGAIN);
	rig_settle();
	require_eq(pair.b->watch.counts[IBAL_EVENT_WRITABLE], 0);
	post_sends(pair.a, 1);
	await_event(&pair.b->watch, IBAL_EVENT_WRITABLE);
	post_recvs(pair.b, 1);
	rig_close(rig);
}

static void send_another(struct end *end, const struct ibv_wc *wc, int count)
{
	struct ibv_send_wr wr = make_send(IBV_WR_RDMA_WRITE, NULL, end->watch.rig->mem);

	require_eq(count, 1);
	require_eq(wc->status, IBV_WC_SUCCESS);
	if (end->sends.posted < 50)
		require_ok(end_post_send(end, &wr));
}

static void check_room_in_handler(struct rig *rig)
{
	struct pair pair = pair_of_depth(rig, 1);

	pair.a->on_completion = send_another;
	send_another(pair.a, &(struct ibv_wc){ 0 }, 1);
	require_eq(pair.a->sends.returned, 0);
	await_send(pair.a, 49);
}

TEST(a_handler_can_use_the_room_that_its_completion_made)
{
	in_both_handler_modes(check_room_in_handler);
}

TEST(any_id_comes_back_as_it_was_given)
{
	static const uint64_t ids[] = { 0, UINT64_MAX, 0, 1, 1, UINT64_C(1) << 63, UINT32_MAX };
	struct rig *rig = rig_open(NULL);
	struct pair pair = rig_pair(rig, NULL);
	struct ibv_send_wr wr = make_send(IBV_WR_SEND, NULL, NULL);

	for (size_t i = 0; i < ARRAY_SIZE(ids); i++) {
		wr.wr_id = ids[i];
		require_ok(end_post_recv(pair.b, &(struct ibv_recv_wr){ .wr_id = ids[i] }));
		require_ok(end_post_send(pair.a, &wr));
	}
	for (size_t i = 0; i < ARRAY_SIZE(ids); i++) {
		require(await_send(pair.a, i)->wc.wr_id == ids[i]);
		require(await_recv(pair.b, i)->wc.wr_id == ids[i]);
	}
	rig_close(rig);
}

static void check_unsignaled_run(struct rig *rig)
{
	struct ibal_qp_attr attr = { .cap.max_send_wr = 8, .selective_signaling = true };
	struct pair pair = rig_pair(rig, &attr);
	struct ibv_send_wr wr = make_send(IBV_WR_RDMA_WRITE, NULL, rig->mem);
	atomic_uint *writable = &pair.a->watch.counts[IBAL_EVENT_WRITABLE];

	while (pair.a->sends.posted < 100) {
		unsigned before = *writable;
		int err;

		wr.wr_id = pair.a->sends.posted;
		wr.send_flags = wr.wr_id == 99 ? IBV_SEND_SIGNALED : 0;
		err = end_post_send(pair.a, &wr);
		require(err == 0 || err == -EAGAIN);
		while (err && *writable == before)
			rig_step();
	}
	require_eq(await_send(pair.a, 0)->wc.wr_id, 99);
	require_eq(qp_counters(pair.a).sends_returned, 100);
	require_eq(cq_counters(rig->queue).delivered, 1);
}

TEST(unsignaled_sends_are_silent_and_never_clog_the_queue)
{
	in_every_cq_mode(check_unsignaled_run);
}

TEST(a_long_chain_gets_its_room_from_behind_an_unsignaled_tail)
{
	struct rig *rig = rig_open(NULL);
	struct ibal_qp_attr attr = { .cap.max_send_wr = 16, .selective_signaling = true };
	struct pair pair = rig_pair(rig, &attr);
	struct ibv_send_wr tail = make_send(IBV_WR_RDMA_WRITE, NULL, rig->mem), chain[16];
	int err;

	tail.send_flags = 0;
	chain_writes(rig, chain, 16, 1);
	require_ok(end_post_send(pair.a, &tail));
	/* If the device has already finished the tail, the post itself retires it. */
	err = end_post_send(pair.a, chain);
	if (err == -EAGAIN) {
		await_event(&pair.a->watch, IBAL_EVENT_WRITABLE);
		err = end_post_send(pair.a, chain);
	}
	require_ok(err);
	require_eq(await_send(pair.a, 15)->wc.status, IBV_WC_SUCCESS);
	rig_close(rig);
}

TEST(an_unsignaled_send_that_fails_is_reported_and_an_earlier_success_is_not)
{
	struct rig *rig = rig_open(NULL);
	struct pair pair = rig_pair(rig, &(struct ibal_qp_attr){ .selective_signaling = true });
	struct ibv_sge sge = buffer_sge(rig->mem, 0, 8);
	struct ibv_send_wr good = make_send(IBV_WR_SEND, &sge, NULL);
	struct ibv_send_wr bad = make_send(IBV_WR_RDMA_READ, &sge, rig->mem);

	good.send_flags = bad.send_flags = 0;
	bad.wr.rdma.remote_addr += RIG_MEM_SIZE;
	post_recvs(pair.b, 1);
	require_ok(end_post_send(pair.a, &good));
	await_recv(pair.b, 0);
	require_ok(end_post_send(pair.a, &bad));
	await_event(&pair.a->watch, IBAL_EVENT_DISCONNECTED);
	require_eq(pair.a->sends.returned, 1);
	require(await_send(pair.a, 0)->wc.wr_id == bad.wr_id);
	require_ne(await_send(pair.a, 0)->wc.status, IBV_WC_SUCCESS);
	rig_close(rig);
}

TEST(a_reply_that_overtakes_the_send_completions_finds_eagain_then_room)
{
	struct rig *rig = rig_open(NULL);
	struct queue *slow = rig_cq(rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_MANUAL });
	struct ibal_qp_attr attr = { .send_cq = slow->cq,
				     .recv_cq = rig->queue->cq,
				     .cap.max_send_wr = 8,
				     .selective_signaling = true };
	struct end *a = rig_qp(rig, &attr), *b = rig_qp(rig, NULL);
	struct ibv_send_wr wr = make_send(IBV_WR_SEND, NULL, NULL);

	rig_join(a, b);
	slow->by_hand = true;
	post_recvs(a, 1);
	post_recvs(b, 9);
	for (wr.wr_id = 0; wr.wr_id < 8; wr.wr_id++) {
		wr.send_flags = wr.wr_id % 4 ? 0 : IBV_SEND_SIGNALED;
		require_ok(end_post_send(a, &wr));
	}
	wr.send_flags = IBV_SEND_SIGNALED;
	await_recv(b, 7);
	post_sends(b, 1);
	await_recv(a, 0);
	require_fails(end_post_send(a, &wr), EAGAIN);

	slow->by_hand = false;
	await_event(&a->watch, IBAL_EVENT_WRITABLE);
	require_ok(end_post_send(a, &wr));
	require_eq(await_recv(b, 8)->wc.status, IBV_WC_SUCCESS);
	require_eq(await_send(a, 2)->wc.wr_id, 8);
	require_eq(a->watch.counts[IBAL_EVENT_DISCONNECTED], 0);
	rig_close(rig);
}
