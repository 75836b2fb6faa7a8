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
