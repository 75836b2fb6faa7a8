#include "tests/contract/datagram_rig.h"

void need_datagrams(struct rig *rig)
{
	if (rig->info.transport == IBV_TRANSPORT_IWARP)
		test_skip("%s is an iWARP device, and has only RC QPs", rig->info.name);
}

struct end *ud_qp(struct rig *rig, const struct ibal_qp_attr *attr)
{
	struct ibal_qp_attr own = attr ? *attr : (struct ibal_qp_attr){ 0 };

	need_datagrams(rig);
	own.type = IBV_QPT_UD;
	own.qkey = own.qkey ? own.qkey : QKEY;
	return rig_qp(rig, &own);
}

static struct target *describe(struct target *target)
{
	struct ibal_ah_info info;

	require_ok(ibal_ah_get_info(target->ah, &info));
	target->watch.obj = target->ah.obj;
	target->name = ibal_ah_native(target->ah);
	target->qpn = info.remote_qpn;
	target->qkey = info.remote_qkey;
	return target;
}

struct target *target_at(struct end *from, const struct ibal_qp_addr *addr)
{
	struct ibal_obj_attr attr = { 0 };
	struct target *target = rig_watch(from->watch.rig, sizeof(*target), &attr);

	require_ok(ibal_ah_create_from_addr(from->qp, addr, &attr, &target->ah));
	return describe(target);
}

struct target *target_of(struct end *from, struct end *to)
{
	struct ibal_qp_addr addr;

	require_ok(ibal_qp_get_addr(to->qp, &addr));
	return target_at(from, &addr);
}

static const uint8_t *received_by(const struct end *end)
{
	return end->watch.rig->mem->bytes + RIG_MEM_SIZE / 2;
}

struct target *target_of_sender(struct end *end, size_t index)
{
	struct ibal_obj_attr attr = { 0 };
	struct target *target = rig_watch(end->watch.rig, sizeof(*target), &attr);

	require_ok(ibal_ah_create_from_wc(end->qp, &await_recv(end, index)->wc, received_by(end),
					  &attr, &target->ah));
	return describe(target);
}

struct ibv_send_wr datagram(struct end *from, const struct target *to, struct ibv_sge *sge,
			    size_t length)
{
	*sge = buffer_sge(from->watch.rig->mem, 0, length);
	return (struct ibv_send_wr){
		.wr_id = from->sends.posted,
		.sg_list = sge,
		.num_sge = 1,
		.opcode = IBV_WR_SEND,
		.send_flags = IBV_SEND_SIGNALED,
		.wr.ud = { to->name, to->qpn, to->qkey },
	};
}

int ud_send(struct end *from, const struct target *to, size_t length)
{
	struct ibv_sge sge;
	const struct ibv_send_wr wr = datagram(from, to, &sge, length);

	return end_post_send(from, &wr);
}

void require_datagram(struct end *to, size_t index, const struct end *from, size_t length)
{
	const struct ibv_wc *wc = &await_recv(to, index)->wc;

	require_eq(wc->status, IBV_WC_SUCCESS);
	require_eq(wc->byte_len, GRH_SIZE + length);
	require_eq(wc->src_qp, from->qp_num);
	require(!memcmp(received_by(to) + GRH_SIZE, from->watch.rig->mem->bytes, length));
}

void ud_exchange(struct end *from, const struct target *target, struct end *to)
{
	const size_t sent = from->sends.posted, received = to->recvs.posted;

	require_ok(end_recv(to, GRH_SIZE + 8));
	require_ok(ud_send(from, target, 8));
	require_eq(await_send(from, sent)->wc.status, IBV_WC_SUCCESS);
	require_datagram(to, received, from, 8);
}
