/* A request is called a success only on the device's word. */
#include "tests/contract/common.h"

#define LONG_READ (8 << 20)

/* The peer refuses a second read while it is still answering the first. */
static void check_read_cut_short(struct rig *rig)
{
	struct pair pair = rig_pair(rig, NULL);
	struct buffer *source = rig_buffer(rig, LONG_READ), *sink = rig_buffer(rig, LONG_READ);
	struct ibv_sge all = buffer_sge(sink, 0, LONG_READ), few = buffer_sge(rig->mem, 0, 8);
	struct ibv_send_wr first = make_send(IBV_WR_RDMA_READ, &all, source);
	struct ibv_send_wr refused = make_send(IBV_WR_RDMA_READ, &few, source);

	memset(source->bytes, 0x5a, LONG_READ);
	refused.wr_id++;
	refused.wr.rdma.rkey = ~source->rkey;
	require_ok(end_post_send(pair.a, &first));
	rig_step();
	require_ok(end_post_send(pair.a, &refused));
	require_ne(await_send(pair.a, 1)->wc.status, IBV_WC_SUCCESS);
	if (await_send(pair.a, 0)->wc.status == IBV_WC_SUCCESS)
		require_eq(memcmp(sink->bytes, source->bytes, LONG_READ), 0);
}

/* The device drops every other flushed completion, as the seed decides. */
TEST(a_read_whose_flush_is_lost_does_not_succeed_by_a_later_failure)
{
	if (strncmp(rig_device_name(), "soft", strlen("soft")) != 0)
		test_skip("only the soft device can be told to lose completions");
	for (size_t seed = 1; seed <= test_scale(6); seed++) {
		char name[IBAL_DEV_NAME_MAX];
		struct rig *rig;

		snprintf(name, sizeof(name), "soft:dropped,seed=%zu", seed);
		rig = rig_open_device(name, NULL);
		rig->connects = true;
		check_read_cut_short(rig);
		rig_close(rig);
	}
}

/* Unless the device signals every send, all that it reports here is the failure. */
static void check_unsignaled_before_failure(struct rig *rig)
{
	struct pair pair = rig_pair(rig, &(struct ibal_qp_attr){ .selective_signaling = true });
	struct buffer *source = rig_buffer(rig, 64), *sink = rig_buffer(rig, 64);
	struct ibv_sge all = buffer_sge(sink, 0, 64), few = buffer_sge(rig->mem, 0, 8);
	struct ibv_send_wr first = make_send(IBV_WR_RDMA_READ, &all, source);
	struct ibv_send_wr refused = make_send(IBV_WR_RDMA_READ, &few, source);

	fill(source->bytes, 64, 0);
	first.send_flags = 0;
	first.next = &refused;
	refused.wr_id++;
	refused.wr.rdma.remote_addr += 64;
	require_ok(end_post_send(pair.a, &first));
	await_event(&pair.a->watch, IBAL_EVENT_DISCONNECTED);
	rig_settle();
	require_ne(await_send(pair.a, pair.a->sends.returned - 1)->wc.status, IBV_WC_SUCCESS);
	if (!rig_is_kernel_iwarp(rig) && !(rig->quirks & IBAL_SOFT_REORDERED))
		require_eq(pair.a->sends.returned, 2);
	if (pair.a->sends.returned == 2)
		require_eq(await_send(pair.a, 0)->wc.status, IBV_WC_WR_FLUSH_ERR);
	else
		require_eq(memcmp(sink->bytes, source->bytes, 64), 0);
}

TEST(an_unsignaled_send_before_one_that_fails_comes_back_flushed)
{
	in_every_cq_mode(check_unsignaled_before_failure);
}

#define PAIRS 6
#define ROUNDS 2
/* The last read is more than a soft connection sends in one turn. */
#define SHORT 1000
#define LONG (320 << 10)

struct side {
	struct end *end;
	struct shared *shared;
	struct buffer *buffer;
	size_t used;
};

/* Each request has bytes of its own, so that the rig checks every one. */
static struct ibv_sge next_bytes(struct side *side, size_t length)
{
	const struct ibv_sge sge = buffer_sge(side->buffer, side->used, length);

	side->used += length;
	return sge;
}

static void post_one(struct side *near, struct side *far, enum ibv_wr_opcode opcode, size_t length,
		     bool refused)
{
	struct ibv_sge local = next_bytes(near, length), remote = next_bytes(far, length);
	struct ibv_recv_wr recv = { .wr_id = remote.addr, .sg_list = &remote, .num_sge = 1 };
	struct ibv_send_wr wr = make_send(opcode, &local, far->buffer);

	wr.wr_id = near->end->sends.posted;
	wr.send_flags = 0;
	if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		wr.wr.atomic.remote_addr = remote.addr;
		wr.wr.atomic.compare_add = 1;
	} else {
		wr.wr.rdma.remote_addr = refused ? 0 : remote.addr;
	}
	if (opcode == IBV_WR_SEND)
		require_ok(far->shared ? shared_post_recv(far->shared, &recv)
				       : end_post_recv(far->end, &recv));
	require_ok(end_post_send(near->end, &wr));
}

/* Returns how many requests it has posted. The read comes last, to prove that the rest arrived. */
static size_t post_each_opcode(struct side *near, struct side *far)
{
	const bool atomics = near->end->watch.rig->info.features & IBAL_DEV_ATOMICS;

	if (atomics)
		post_one(near, far, IBV_WR_ATOMIC_FETCH_AND_ADD, sizeof(uint64_t), false);
	post_one(near, far, IBV_WR_SEND, SHORT, false);
	post_one(near, far, IBV_WR_RDMA_WRITE, SHORT, false);
	post_one(near, far, IBV_WR_RDMA_READ, SHORT, false);
	return atomics ? 4 : 3;
}

/* Every other pair signals selectively, and every third receives through an SRQ. */
static void open_sides(struct rig *rig, unsigned index, struct side *near, struct side *far)
{
	const size_t size = ROUNDS * 4 * SHORT + LONG + SHORT;
	const struct ibal_srq_attr srq_attr = { .cap.max_wr = ROUNDS };

	*near = (struct side){ .buffer = rig_buffer(rig, size) };
	*far = (struct side){ .buffer = rig_buffer(rig, size) };
	fill(near->buffer->bytes, size, 0);
	fill(far->buffer->bytes, size, 1);
	far->shared = index % 3 ? NULL : rig_srq(rig, &srq_attr);
	near->end = rig_qp(rig, &(struct ibal_qp_attr){ .selective_signaling = index % 2 });
	far->end =
		rig_qp(rig, far->shared ? &(struct ibal_qp_attr){ .srq = far->shared->srq } : NULL);
	rig_join(near->end, far->end);
}

/* The rig does the checking. Run under each quirk, this is what finds a wrong success. */
TEST(every_success_has_its_bytes_when_a_later_request_fails)
{
	struct rig *rig = rig_open(NULL);
	struct side near[PAIRS], far[PAIRS];
	size_t sure = 0;

	for (unsigned i = 0; i < PAIRS; i++) {
		size_t count;

		open_sides(rig, i, &near[i], &far[i]);
		count = post_each_opcode(&near[i], &far[i]);
		await_recv(far[i].end, 0);
		if (!near[i].end->selective)
			await_send(near[i].end, count - 1);
		sure += near[i].end->selective ? 1 : count;
	}
	for (unsigned i = 0; i < PAIRS; i++) {
		post_each_opcode(&near[i], &far[i]);
		post_one(&near[i], &far[i], IBV_WR_RDMA_READ, LONG, false);
		post_one(&near[i], &far[i], IBV_WR_RDMA_READ, SHORT, true);
	}
	for (unsigned i = 0; i < PAIRS; i++)
		await_event(&near[i].end->watch, IBAL_EVENT_DISCONNECTED);
	if (!test_mode_is("tsan"))
		require_ge(rig->transfers_checked, sure);
	rig_close(rig);
}
