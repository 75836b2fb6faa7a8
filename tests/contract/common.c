#include "tests/contract/common.h"

static void in_mode(enum ibal_cq_mode mode, void (*check)(struct rig *rig))
{
	struct rig *rig = rig_open(NULL);

	if (mode != IBAL_CQ_DISPATCH)
		rig->queue = rig_cq(rig, &(struct ibal_cq_attr){ .mode = mode });
	check(rig);
	rig_close(rig);
}

void in_both_handler_modes(void (*check)(struct rig *rig))
{
	in_mode(IBAL_CQ_DISPATCH, check);
	in_mode(IBAL_CQ_MANUAL, check);
}

void in_every_cq_mode(void (*check)(struct rig *rig))
{
	in_both_handler_modes(check);
	in_mode(IBAL_CQ_POLL, check);
}

void need_linking(struct rig *rig)
{
	rig_need(rig, IBAL_DEV_LINK, "linking");
	rig->connects = false;
}

void need_waiting_sends(struct rig *rig)
{
	if (!rig_sends_wait(rig) && (rig->info.features & IBAL_DEV_LINK))
		rig->connects = false;
	if (rig_sends_wait(rig))
		return;
	rig_close(rig);
	test_skip("on %s a send does not wait for a receive", rig_device_name());
}

struct ibv_send_wr make_send(enum ibv_wr_opcode opcode, struct ibv_sge *sge,
			     const struct buffer *remote)
{
	struct ibv_send_wr wr = {
		.wr_id = UINT64_C(0xfeedface00000000) + opcode,
		.sg_list = sge,
		.num_sge = sge ? 1 : 0,
		.opcode = opcode,
		.send_flags = IBV_SEND_SIGNALED,
	};

	if (opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		wr.wr.atomic.remote_addr = (uintptr_t)remote->bytes;
		wr.wr.atomic.rkey = remote->rkey;
	} else if (remote) {
		wr.wr.rdma.remote_addr = (uintptr_t)remote->bytes;
		wr.wr.rdma.rkey = remote->rkey;
	}
	return wr;
}

struct ibv_wc perform(struct end *end, const struct ibv_send_wr *wr)
{
	size_t index = end->sends.returned;

	require_ok(end_post_send(end, wr));
	return await_send(end, index)->wc;
}

void recv_into(struct end *end, const struct buffer *buffer, size_t offset, size_t length)
{
	struct ibv_sge sge = buffer_sge(buffer, offset, length);
	struct ibv_recv_wr wr = { .wr_id = end->recvs.posted, .sg_list = &sge, .num_sge = 1 };

	require_ok(end_post_recv(end, &wr));
}

void post_recvs(struct end *end, size_t count)
{
	while (count--)
		require_ok(end_recv(end, 64));
}

void post_sends(struct end *end, size_t count)
{
	while (count--)
		require_ok(end_send(end, 24));
}

void fail_qp(struct end *end)
{
	require_ok(ibal_qp_modify(end->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR },
				  IBV_QP_STATE));
}

void fill(uint8_t *bytes, size_t length, unsigned seed)
{
	for (size_t i = 0; i < length; i++)
		bytes[i] = (uint8_t)(1 + (seed + i) % 251);
}

bool is_zero(const uint8_t *bytes, size_t length)
{
	while (length--)
		if (*bytes++)
			return false;
	return true;
}

struct ibal_cq_counters cq_counters(const struct queue *queue)
{
	struct ibal_cq_counters counters;

	require_ok(ibal_cq_get_counters(queue->cq, &counters));
	return counters;
}

struct ibal_qp_counters qp_counters(const struct end *end)
{
	struct ibal_qp_counters counters;

	require_ok(ibal_qp_get_counters(end->qp, &counters));
	return counters;
}

struct ibal_cq_info cq_info(const struct queue *queue)
{
	struct ibal_cq_info info;

	require_ok(ibal_cq_get_info(queue->cq, &info));
	return info;
}

struct ibal_qp_info qp_info(const struct end *end)
{
	struct ibal_qp_info info;

	require_ok(ibal_qp_get_info(end->qp, &info));
	return info;
}

uint64_t population(const struct rig *rig)
{
	struct ibal_counters counters;

	require_ok(ibal_get_counters(rig->al, &counters));
	return counters.created - counters.destroyed;
}

int most_retries(const struct rig *rig)
{
	const uint32_t rxe = 0xffffff;

	return rig->limits.vendor_id == rxe ? 6 : 7;
}

unsigned count_logged(struct rig *rig, const char *part)
{
	char *log = rig_log(rig);
	unsigned count = 0;

	for (const char *at = log; (at = strstr(at, part)); at++)
		count++;
	free(log);
	return count;
}
