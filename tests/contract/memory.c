/* Promise 13, and the checks of keys, bounds and rights that protect registered memory. */
#include "tests/contract/common.h"

#define SIZE 4096

/* On iWARP the write itself succeeds, and then the peer ends the connection. */
static void require_denied(struct rig *rig, struct ibv_send_wr wr)
{
	struct pair pair = rig_pair(rig, NULL);
	struct ibv_wc wc = perform(pair.a, &wr);
	const struct ibal_event *event =
		&await_event(&pair.a->watch, IBAL_EVENT_DISCONNECTED)->event;

	require(event->status || rig_is_kernel_iwarp(rig));
	if (rig_reports_refusals(rig)) {
		require_eq(wc.status, IBV_WC_REM_ACCESS_ERR);
		require_eq(event->status, -EIO);
		require_eq(event->wc_status, wc.status);
	} else if (wr.opcode != IBV_WR_RDMA_WRITE) {
		require_ne(wc.status, IBV_WC_SUCCESS);
	}
	rig_destroy(&pair.a->watch);
	rig_destroy(&pair.b->watch);
}

static void require_no_write(struct rig *rig, const struct buffer *target, size_t offset)
{
	struct ibv_sge sge = buffer_sge(rig->mem, 0, 64);
	struct ibv_send_wr wr = make_send(IBV_WR_RDMA_WRITE, &sge, target);

	fill(rig->mem->bytes, 64, 1);
	wr.wr.rdma.remote_addr += offset;
	require_denied(rig, wr);
	require(is_zero(target->bytes, target->length));
}

static struct buffer *buffer_with(struct rig *rig, ibal_pd_t pd, unsigned access)
{
	return rig_buffer_in(rig, pd, &(struct ibal_mr_attr){ .length = SIZE, .access = access });
}

TEST(a_peer_cannot_write_without_the_right)
{
	struct rig *rig = rig_open(NULL);

	require_no_write(rig, buffer_with(rig, rig->pd, RIG_ACCESS & ~IBV_ACCESS_REMOTE_WRITE), 0);
	rig_close(rig);
}

TEST(a_peer_cannot_write_past_the_end)
{
	struct rig *rig = rig_open(NULL);

	require_no_write(rig, rig_buffer(rig, SIZE), SIZE - 63);
	rig_close(rig);
}

TEST(a_peer_cannot_use_a_key_of_another_pd)
{
	struct rig *rig = rig_open(NULL);
	ibal_pd_t other;

	require_ok(ibal_pd_create(rig->dev, NULL, &other));
	require_no_write(rig, buffer_with(rig, other, RIG_ACCESS), 0);
	rig_close(rig);
}

TEST(a_peer_cannot_read_without_the_right)
{
	struct rig *rig = rig_open(NULL);
	struct buffer *secret = buffer_with(rig, rig->pd, RIG_ACCESS & ~IBV_ACCESS_REMOTE_READ);
	struct ibv_sge sge = buffer_sge(rig->mem, RIG_MEM_SIZE / 2, 64);

	fill(secret->bytes, SIZE, 1);
	require_denied(rig, make_send(IBV_WR_RDMA_READ, &sge, secret));
	require(is_zero(rig->mem->bytes + RIG_MEM_SIZE / 2, 64));
	rig_close(rig);
}

TEST(a_peer_cannot_add_without_the_right)
{
	struct rig *rig = rig_open(NULL);
	struct buffer *target = buffer_with(rig, rig->pd, RIG_ACCESS);
	struct ibv_sge sge = buffer_sge(rig->mem, 0, sizeof(uint64_t));
	struct ibv_send_wr wr = make_send(IBV_WR_ATOMIC_FETCH_AND_ADD, &sge, target);

	rig_need(rig, IBAL_DEV_ATOMICS, "atomics");
	wr.wr.atomic.compare_add = 1;
	require_denied(rig, wr);
	require(is_zero(target->bytes, SIZE));
	rig_close(rig);
}

TEST(a_peer_reaches_an_mr_until_on_destroyed_and_not_afterwards)
{
	struct rig *rig = rig_open(NULL);
	struct pair pair = rig_pair(rig, NULL);
	struct buffer *target = rig_buffer(rig, SIZE);
	struct ibv_sge sge = buffer_sge(rig->mem, 0, 64);
	struct ibv_send_wr wr = make_send(IBV_WR_RDMA_WRITE, &sge, target);

	fill(rig->mem->bytes, 64, 1);
	require_ok(ibal_tryget(target->mr.obj, NULL));
	require_ok(ibal_destroy(target->mr.obj));
	rig_settle();
	require(target->watch.closing);
	require_eq(perform(pair.a, &wr).status, IBV_WC_SUCCESS);
	rig_exchange(pair.a, pair.b);
	require(memcmp(target->bytes, rig->mem->bytes, 64) == 0);

	require_ok(ibal_put(target->mr.obj));
	await_destroyed(&target->watch);
	memset(target->bytes, 0, SIZE);
	require_no_write(rig, target, 0);
	rig_close(rig);
}

static void check_receive_holds_mr(struct rig *rig)
{
	struct pair pair = rig_pair(rig, NULL);
	struct buffer *named = rig_buffer(rig, SIZE), *bystander = rig_buffer(rig, SIZE);
	struct ibv_sge sges[] = { buffer_sge(rig->mem, SIZE, 4), buffer_sge(named, 0, SIZE) };

	require_ok(end_post_recv(pair.b, &(struct ibv_recv_wr){ .sg_list = sges, .num_sge = 2 }));
	/* This one stays posted to the end, and holds back neither. */
	post_recvs(pair.b, 1);
	require_ok(ibal_destroy(named->mr.obj));
	rig_destroy(&bystander->watch);
	rig_settle();
	require(named->watch.closing && !named->watch.destroyed);

	fill(rig->mem->bytes, 100, 3);
	require_ok(end_send(pair.a, 100));
	await_destroyed(&named->watch);
	require_eq(pair.b->recvs.returned, 1);
	require_eq(await_recv(pair.b, 0)->wc.status, IBV_WC_SUCCESS);
	require(memcmp(named->bytes, rig->mem->bytes + 4, 96) == 0);
}

TEST(an_mr_waits_for_the_receive_that_names_it_and_for_no_other)
{
	in_every_cq_mode(check_receive_holds_mr);
}

struct holder {
	struct end *end;
	struct buffer *buffer;
};

static struct holder make_holder(struct rig *rig)
{
	struct holder holder = { rig_qp(rig, &(struct ibal_qp_attr){ .cap = { 1, 1, 1, 1, 0 } }),
				 rig_buffer(rig, 64) };
	struct ibv_sge sge = buffer_sge(holder.buffer, 0, 64);

	require_ok(
		end_post_recv(holder.end, &(struct ibv_recv_wr){ .sg_list = &sge, .num_sge = 1 }));
	return holder;
}

/* A PD keeps its QPs in blocks of 32. One block empties, others open up, and all fill again. */
TEST(an_mr_finds_its_request_among_qps_that_come_and_go)
{
	struct rig *rig = rig_open(NULL);
	struct holder holders[100];

	for (size_t i = 0; i < ARRAY_SIZE(holders); i++)
		holders[i] = make_holder(rig);
	for (size_t i = 0; i < ARRAY_SIZE(holders); i++) {
		if (i < 32 || i % 16 == 8)
			rig_destroy(&holders[i].end->watch);
	}
	for (size_t i = 0; i < ARRAY_SIZE(holders); i++) {
		if (holders[i].end->watch.destroyed)
			holders[i] = make_holder(rig);
		require_ok(ibal_destroy(holders[i].buffer->mr.obj));
	}
	rig_settle();
	for (size_t i = 0; i < ARRAY_SIZE(holders); i++) {
		require(!holders[i].buffer->watch.destroyed);
		rig_destroy(&holders[i].end->watch);
		await_destroyed(&holders[i].buffer->watch);
	}
	rig_close(rig);
}

TEST(an_mr_waits_for_the_last_of_the_qps_that_name_it)
{
	for (size_t last = 0; last < 3; last++) {
		struct rig *rig = rig_open(NULL);
		struct buffer *buffer = rig_buffer(rig, 64);
		struct ibv_sge sge = buffer_sge(buffer, 0, 64);
		struct end *ends[3];

		for (size_t i = 0; i < ARRAY_SIZE(ends); i++) {
			ends[i] = rig_qp(rig, NULL);
			require_ok(
				end_post_recv(ends[i], &(struct ibv_recv_wr){ 0, NULL, &sge, 1 }));
		}
		for (size_t i = 0; i < ARRAY_SIZE(ends); i++) {
			if (i != last)
				rig_destroy(&ends[i]->watch);
		}
		require_ok(ibal_destroy(buffer->mr.obj));
		rig_settle();
		require(!buffer->watch.destroyed);
		rig_destroy(&ends[last]->watch);
		await_destroyed(&buffer->watch);
		rig_close(rig);
	}
}

TEST(an_mr_waits_for_the_send_that_names_it)
{
	struct rig *rig = rig_open(NULL);
	struct buffer *source = rig_buffer(rig, SIZE);
	struct ibv_sge sge = buffer_sge(source, 0, 64);
	struct ibv_send_wr wr = make_send(IBV_WR_SEND, &sge, NULL);
	struct pair pair;

	need_waiting_sends(rig);
	pair = rig_pair(rig, NULL);
	fill(source->bytes, 64, 5);
	require_ok(end_post_send(pair.a, &wr));
	require_fails(ibal_destroy_wait(source->mr.obj, 20), ETIMEDOUT);
	post_recvs(pair.b, 1);
	await_destroyed(&source->watch);
	require_eq(pair.a->sends.returned, 1);
	require_eq(await_recv(pair.b, 0)->wc.status, IBV_WC_SUCCESS);
	require(memcmp(rig->mem->bytes + RIG_MEM_SIZE / 2, source->bytes, 64) == 0);
	rig_close(rig);
}

TEST(a_timeout_on_an_mr_names_it_and_the_qp_that_holds_it)
{
	struct rig *rig = rig_open(NULL);
	struct ibal_mr_attr attr = { .obj.name = "arena", .length = SIZE, .access = RIG_ACCESS };
	struct buffer *buffer = rig_buffer_in(rig, rig->pd, &attr);
	struct end *end = rig_qp(rig, &(struct ibal_qp_attr){ .obj.name = "hoarder" });

	recv_into(end, buffer, 0, SIZE);
	for (int i = 0; i < 2; i++) {
		require_fails(ibal_destroy_wait(buffer->mr.obj, 20 * (int)test_slowdown()),
			      ETIMEDOUT);
		require_contains(ibal_last_error(), "arena");
		require_contains(ibal_last_error(), "hoarder");
	}
	require_ok(ibal_destroy(end->qp.obj));
	require_ok(ibal_destroy_wait(buffer->mr.obj, -1));
	require_eq(end->recvs.reclaimed, 1);
	rig_close(rig);
}

TEST(an_mr_waits_for_an_srq_buffer_that_names_it)
{
	struct rig *rig = rig_open(NULL);
	struct shared *shared = rig_srq(rig, NULL);

	require_ok(shared_recv(shared, 1, 64));
	require_fails(ibal_destroy_wait(rig->mem->mr.obj, 20), ETIMEDOUT);
	require_ok(ibal_destroy(shared->srq.obj));
	await_destroyed(&rig->mem->watch);
	require_eq(shared->reclaims.returned, 1);
	rig_close(rig);
}

static void destroy_mr_and_dispatch(struct end *end, const struct ibv_wc *wc, int count)
{
	struct buffer *buffer = end->watch.user;

	(void)wc;
	(void)count;
	require_ok(ibal_destroy(buffer->mr.obj));
	/* Two teardowns in turn show that the dispatcher has had its chance at the first MR. */
	for (int i = 0; i < 2; i++)
		rig_destroy(&rig_buffer(end->watch.rig, SIZE)->watch);
	require(!buffer->watch.destroyed);
}

TEST(an_mr_waits_until_the_handler_of_its_last_request_has_returned)
{
	struct rig *rig = rig_open(&(struct ibal_attr){ .threads = 1 });
	struct queue *manual = rig_cq(rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_MANUAL });
	struct end *a = rig_qp(rig, NULL);
	struct end *b = rig_qp(rig, &(struct ibal_qp_attr){ .recv_cq = manual->cq });
	struct buffer *buffer = rig_buffer(rig, SIZE);

	rig_join(a, b);
	b->watch.user = buffer;
	b->on_completion = destroy_mr_and_dispatch;
	recv_into(b, buffer, 0, SIZE);
	post_sends(a, 1);
	await_destroyed(&buffer->watch);
	rig_close(rig);
}

TEST(an_mr_waits_for_the_handler_of_an_srq_buffer_even_on_a_qp_of_another_pd)
{
	struct rig *rig = rig_open(&(struct ibal_attr){ .threads = 1 });
	struct queue *manual = rig_cq(rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_MANUAL });
	struct ibal_qp_attr attr = { .recv_cq = manual->cq, .srq = rig_srq(rig, NULL)->srq };
	struct buffer *buffer = rig_buffer(rig, SIZE);
	struct ibv_sge sge = buffer_sge(buffer, 0, SIZE);
	struct end *a = rig_qp(rig, NULL), *b;
	ibal_pd_t other;

	require_ok(ibal_pd_create(rig->dev, NULL, &other));
	b = rig_qp_in(rig, other, &attr);
	rig_join(a, b);
	b->watch.user = buffer;
	b->on_completion = destroy_mr_and_dispatch;
	require_ok(ibal_srq_post_recv(attr.srq,
				      &(struct ibv_recv_wr){ .sg_list = &sge, .num_sge = 1 }));
	post_sends(a, 1);
	await_destroyed(&buffer->watch);
	rig_close(rig);
}

static void check_unsignaled_tail(struct rig *rig)
{
	struct pair pair = rig_pair(rig, &(struct ibal_qp_attr){ .selective_signaling = true });
	struct buffer *source = rig_buffer(rig, SIZE);
	struct ibv_sge sge = buffer_sge(source, 0, 64);
	struct ibv_send_wr wr = make_send(IBV_WR_RDMA_WRITE, &sge, rig->mem);

	wr.send_flags = 0;
	for (int i = 0; i < 3; i++)
		require_ok(end_post_send(pair.a, &wr));
	rig_destroy(&source->watch);
	require_eq(pair.a->sends.returned, 0);
	require_eq(pair.b->recvs.returned, 0);
	rig_exchange(pair.a, pair.b);
}

TEST(an_mr_is_not_held_for_ever_by_an_unsignaled_tail)
{
	in_every_cq_mode(check_unsignaled_tail);
}

TEST(a_qp_can_own_the_mr_that_its_requests_name)
{
	struct rig *rig = rig_open(NULL);
	struct end *end = rig_qp(rig, NULL);
	struct ibal_mr_attr attr = { .obj.owner = end->qp.obj,
				     .length = SIZE,
				     .access = RIG_ACCESS };
	struct buffer *buffer = rig_buffer_in(rig, rig->pd, &attr);

	recv_into(end, buffer, 0, SIZE);
	rig_destroy(&end->watch);
	require_lt(await_recv(end, 0)->at, buffer->watch.destroyed);
	require_lt(buffer->watch.destroyed, end->watch.destroyed);
	rig_close(rig);
}

TEST(a_receive_that_names_a_destroyed_mr_leaves_its_memory_alone)
{
	struct rig *rig = rig_open(NULL);
	struct pair pair = rig_pair(rig, NULL);
	struct buffer *gone = rig_buffer(rig, SIZE);

	rig_destroy(&gone->watch);
	fill(rig->mem->bytes, 64, 1);
	recv_into(pair.b, gone, 0, SIZE);
	post_sends(pair.a, 1);
	require_ne(await_recv(pair.b, 0)->wc.status, IBV_WC_SUCCESS);
	await_event(&pair.b->watch, IBAL_EVENT_DISCONNECTED);
	require(is_zero(gone->bytes, SIZE));
	rig_close(rig);
}
