/* UD and UC QPs. */
#include "tests/contract/datagram_rig.h"

#include <arpa/inet.h>
#include <ibal/cm.h>
#include <ibal/pool.h>

static bool is_soft(const struct rig *rig)
{
	return rig->info.features & IBAL_DEV_SOFT;
}

static size_t mtu_of(const struct rig *rig)
{
	struct ibv_port_attr port;

	require_ok(ibal_dev_query_port(rig->dev, 1, &port));
	return (size_t)128 << port.active_mtu;
}

static void send_at_once(struct rig *rig)
{
	struct end *a = ud_qp(rig, NULL), *b = ud_qp(rig, NULL), *c = ud_qp(rig, NULL);
	struct ibv_qp_attr attr;

	require_ok(ibal_qp_query(a->qp, &attr));
	require_eq(attr.qp_state, IBV_QPS_RTS);
	require_eq(attr.qkey, QKEY);
	ud_exchange(a, target_of(a, b), b);
	ud_exchange(a, target_of(a, c), c);
	ud_exchange(c, target_of(c, b), b);
	ud_exchange(a, target_of(a, a), a);
}

TEST(a_ud_qp_sends_to_any_other_once_it_is_created)
{
	in_every_cq_mode(send_at_once);
}

TEST(a_single_threaded_cq_says_who_sent_a_datagram)
{
	struct rig *rig = rig_open(NULL);
	const struct ibal_qp_attr attr = {
		.send_cq = rig_cq(rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_MANUAL,
							       .single_threaded = true })
				   ->cq
	};
	struct end *a = ud_qp(rig, &attr), *b = ud_qp(rig, &attr);

	ud_exchange(a, target_of(a, b), b);
	rig_close(rig);
}

TEST(a_datagram_carries_immediate_and_inline_data)
{
	struct rig *rig = rig_open(NULL);
	struct end *a = ud_qp(rig, NULL), *b = ud_qp(rig, NULL);
	struct ibv_sge sge;
	struct ibv_send_wr wr = datagram(a, target_of(a, b), &sge, 16);

	rig_need(rig, IBAL_DEV_IMMEDIATE, "immediate data");
	wr.opcode = IBV_WR_SEND_WITH_IMM;
	wr.imm_data = htonl(7);
	wr.send_flags |= IBV_SEND_INLINE;
	require_ok(end_recv(b, 64));
	require_ok(end_post_send(a, &wr));
	require_datagram(b, 0, a, 16);
	require(await_recv(b, 0)->wc.wc_flags & IBV_WC_WITH_IMM);
	require_eq(await_recv(b, 0)->wc.imm_data, htonl(7));
	rig_close(rig);
}

TEST(a_datagram_over_the_mtu_or_an_rdma_opcode_is_refused_and_the_qp_goes_on)
{
	struct rig *rig = rig_open(NULL);
	struct end *a = ud_qp(rig, NULL), *b = ud_qp(rig, NULL);
	const struct target *target = target_of(a, b);
	const size_t mtu = mtu_of(rig);
	struct ibv_sge sge;
	struct ibv_send_wr wr = datagram(a, target, &sge, 8);

	require_fails(ud_send(a, target, mtu + 1), EMSGSIZE);
	require_contains(ibal_last_error(), "a datagram of");
	wr.opcode = IBV_WR_RDMA_WRITE;
	require_fails(end_post_send(a, &wr), EOPNOTSUPP);
	require_ok(end_recv(b, GRH_SIZE + mtu));
	require_ok(ud_send(a, target, mtu));
	require_datagram(b, 0, a, mtu);
	rig_close(rig);
}

TEST(a_datagram_with_a_wrong_qkey_or_qp_number_is_dropped_and_uses_no_receive)
{
	struct rig *rig = rig_open(NULL);
	struct end *a = ud_qp(rig, NULL), *b = ud_qp(rig, NULL);
	struct target *target = target_of(a, b);

	require_ok(end_recv(b, 64));
	target->qkey++;
	require_ok(ud_send(a, target, 1));
	target->qkey--;
	target->qpn += 5000;
	require_ok(ud_send(a, target, 2));
	target->qpn -= 5000;
	require_ok(ud_send(a, target, 3));
	for (size_t i = 0; i < 3; i++)
		require_eq(await_send(a, i)->wc.status, IBV_WC_SUCCESS);
	require_datagram(b, 0, a, 3);
	rig_close(rig);
}

/* A device either drops it, or fails the receive. */
static void survive_a_long_datagram(struct rig *rig, struct shared *shared)
{
	struct end *a = ud_qp(rig, NULL);
	struct end *b = ud_qp(rig, shared ? &(struct ibal_qp_attr){ .srq = shared->srq } : NULL);
	const struct target *target = target_of(a, b);

	for (uint64_t id = 0; id < 2; id++)
		require_ok(shared ? shared_recv(shared, id, 64) : end_recv(b, 64));
	require_ok(ud_send(a, target, 200));
	require_ok(ud_send(a, target, 8));
	require_datagram(b, await_recv(b, 0)->wc.status != IBV_WC_SUCCESS, a, 8);
	if (is_soft(rig))
		require_eq(await_recv(b, 0)->wc.status, IBV_WC_LOC_LEN_ERR);
	rig_settle();
	ud_exchange(b, target_of(b, a), a);
	require_eq(b->watch.counts[IBAL_EVENT_DISCONNECTED], 0);
}

TEST(a_ud_qp_survives_a_datagram_that_is_too_long_for_its_buffer)
{
	struct rig *rig = rig_open(NULL);

	survive_a_long_datagram(rig, NULL);
	survive_a_long_datagram(rig, rig_srq(rig, NULL));
	rig_close(rig);
}

/* A silent send, one with a bad lkey, and one more. */
static void fail_a_send(struct end *end, const struct target *target)
{
	struct ibv_send_wr chain[3];
	struct ibv_sge sges[3];

	for (size_t i = 0; i < ARRAY_SIZE(chain); i++) {
		chain[i] = datagram(end, target, &sges[i], 200);
		chain[i].wr_id += i;
		chain[i].next = i < 2 ? &chain[i + 1] : NULL;
	}
	chain[0].send_flags = 0;
	sges[1].lkey ^= 0x5a5a5a00;
	require_ok(end_post_send(end, chain));
	require_ne(await_send(end, 2)->wc.status, IBV_WC_SUCCESS);
	require_ne(await_send(end, 1)->wc.status, IBV_WC_SUCCESS);
}

/* rxe has no SQE, and goes to the error state. */
static bool has_survived(struct end *end)
{
	struct ibv_qp_attr attr;

	require_ok(ibal_qp_query(end->qp, &attr));
	if (attr.qp_state != IBV_QPS_ERR || is_soft(end->watch.rig))
		return true;
	require_eq(await_event(&end->watch, IBAL_EVENT_DISCONNECTED)->event.status, -EIO);
	return false;
}

static void recover_from_a_failed_send(struct rig *rig)
{
	struct end *a = ud_qp(rig, &(struct ibal_qp_attr){ .selective_signaling = true });
	struct end *b = ud_qp(rig, NULL), *deaf = ud_qp(rig, NULL);
	const struct target *target = target_of(a, b);

	require_ok(end_recv(a, 64));
	fail_a_send(a, target_of(a, deaf));
	if (!has_survived(a))
		return;
	/* Only a later success proves that of a silent send. */
	if (!(rig->quirks & IBAL_SOFT_REORDERED))
		require_eq(await_send(a, 0)->wc.status, IBV_WC_WR_FLUSH_ERR);
	require_ok(end_recv(b, 64));
	require_ok(ud_send(a, target, 8));
	require_eq(await_send(a, 3)->wc.status, IBV_WC_SUCCESS);
	require_datagram(b, 0, a, 8);
	require_ok(ud_send(b, target_of(b, a), 9));
	require_datagram(a, 0, b, 9);
	require_eq(a->watch.counts[IBAL_EVENT_DISCONNECTED], 0);
}

TEST(a_failed_send_ends_a_ud_qp_only_if_the_device_cannot_recover)
{
	struct rig *rig = rig_open(NULL);
	const bool reorders = rig->quirks & IBAL_SOFT_REORDERED;

	rig_close(rig);
	if (reorders)
		test_skip("this device has no silent sends");
	in_every_cq_mode(recover_from_a_failed_send);
}

static struct pair uc_pair(struct rig *rig, struct ibal_qp_attr attr)
{
	struct ibal_qp_addr of_a, of_b;
	struct pair pair;

	need_datagrams(rig);
	attr.type = IBV_QPT_UC;
	pair = (struct pair){ rig_qp(rig, &attr), rig_qp(rig, &attr) };
	require_fails(end_send(pair.a, 8), ENOTCONN);
	require_ok(ibal_qp_get_addr(pair.a->qp, &of_a));
	require_ok(ibal_qp_get_addr(pair.b->qp, &of_b));
	require_ok(ibal_qp_link(pair.a->qp, &of_b));
	require_ok(ibal_qp_link(pair.b->qp, &of_a));
	return pair;
}

TEST(the_next_post_recovers_a_uc_qp_without_the_dispatcher)
{
	struct rig *rig = rig_open_device("soft", NULL);
	struct queue *queue = rig_cq(rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_MANUAL });
	struct pair pair = uc_pair(rig, (struct ibal_qp_attr){ .send_cq = queue->cq });

	/* Enough to earn the inline path. */
	for (int i = 0; i < 100; i++)
		rig_exchange(pair.a, pair.b);
	require_ok(ibal_soft_fail_send(pair.a->qp, 1, IBV_WC_LOC_PROT_ERR));
	require_ok(end_send(pair.a, 8));
	require_eq(ibal_cq_process(queue->cq, 8), 1);
	require_eq(await_send(pair.a, 100)->wc.status, IBV_WC_LOC_PROT_ERR);
	rig_exchange(pair.a, pair.b);
	rig_close(rig);
}

/* Several times round the rings, singly and in pairs. */
TEST(a_failure_that_a_qp_survives_is_not_reported_again_for_a_later_request)
{
	struct rig *rig = rig_open_device("soft", NULL);
	const struct ibal_qp_attr attr = { .cap = { .max_send_wr = 4, .max_recv_wr = 4 } };
	struct end *a = ud_qp(rig, &attr), *b = ud_qp(rig, &attr);
	const struct target *target = target_of(a, b);
	struct pair pair = uc_pair(rig, attr);

	require_ok(end_recv(b, 64));
	require_ok(ud_send(a, target, 200));
	require_eq(await_recv(b, 0)->wc.status, IBV_WC_LOC_LEN_ERR);
	rig_exchange(pair.a, pair.b);
	for (size_t i = 1; i <= 2; i++) {
		require_ok(ibal_soft_fail_send(pair.a->qp, 1, IBV_WC_LOC_PROT_ERR));
		post_sends(pair.a, i);
		require_ne(await_send(pair.a, pair.a->sends.posted - 1)->wc.status, IBV_WC_SUCCESS);
	}
	for (size_t i = 0; i < 100; i++) {
		const size_t sent = pair.a->sends.posted, count = 1 + i % 2;

		ud_exchange(a, target, b);
		post_recvs(pair.b, count);
		post_sends(pair.a, count);
		for (size_t n = sent; n < sent + count; n++) {
			require_eq(await_send(pair.a, n)->wc.status, IBV_WC_SUCCESS);
			require_eq(await_send(pair.a, n)->wc.vendor_err, 0);
		}
		await_recv(pair.b, pair.b->recvs.posted - 1);
	}
	rig_close(rig);
}

TEST(a_ud_qp_that_the_device_has_stopped_ends_with_the_cause)
{
	struct rig *rig = rig_open_device("soft", NULL);
	struct end *a = ud_qp(rig, NULL), *b = ud_qp(rig, NULL), *c = ud_qp(rig, NULL);
	const struct target *target = target_of(a, b);

	post_recvs(b, 3);
	require_ok(ibal_soft_fail_recv(b->qp, 1, IBV_WC_LOC_PROT_ERR));
	require_ok(ud_send(a, target, 0));
	require_eq(await_event(&b->watch, IBAL_EVENT_DISCONNECTED)->event.status, -EIO);
	require_eq(b->recvs.returned, 3);

	require_ok(ibal_soft_fail_send(c->qp, 1, IBV_WC_LOC_QP_OP_ERR));
	require_ok(ibal_soft_fail(rig->dev, IBAL_SOFT_MODIFY, 1, 1, -EIO));
	require_ok(ud_send(c, target, 8));
	require_eq(await_event(&c->watch, IBAL_EVENT_DISCONNECTED)->event.wc_status,
		   IBV_WC_LOC_QP_OP_ERR);
	require_fails(ud_send(c, target, 8), ENOTCONN);
	rig_close(rig);
}

TEST(signal_every_leaves_no_silent_tail_on_a_ud_qp)
{
	struct rig *rig = rig_open(NULL);
	struct end *a = ud_qp(
		rig, &(struct ibal_qp_attr){ .selective_signaling = true, .signal_every = 16 });
	struct target *target = target_of(a, a);
	struct ibv_sge sge;
	struct ibv_send_wr wr = datagram(a, target, &sge, 8);

	wr.send_flags = 0;
	require_ok(end_post_send(a, &wr));
	rig_destroy(&target->watch);
	require_eq(qp_counters(a).sends_returned, 1);
	require_eq(a->sends.returned, 0);
	rig_close(rig);
}

static void take_from_pool(struct end *end, const struct ibv_wc *wc, int count)
{
	const ibal_pool_t pool = *(const ibal_pool_t *)end->watch.user;
	struct ibal_buffer buffer;

	for (int i = 0; i < count; i++) {
		require_ok(ibal_pool_take(pool, &wc[i], &buffer));
		require_eq(buffer.length, GRH_SIZE + 8);
		require(!memcmp((char *)buffer.data + GRH_SIZE, end->watch.rig->mem->bytes, 8));
		require_ok(ibal_pool_release(pool, buffer.id));
	}
}

TEST(a_pool_keeps_a_ud_qp_stocked)
{
	struct rig *rig = rig_open(NULL);
	struct end *a = ud_qp(rig, NULL);
	struct end *b = ud_qp(rig, &(struct ibal_qp_attr){ .cap.max_recv_wr = 4 });
	const struct ibal_pool_attr attr = { .buffer_size = 64, .buffers = 8, .batch = 1 };
	const struct target *target = target_of(a, b);
	ibal_pool_t pool;

	require_ok(ibal_pool_create(rig->pd, &attr, &pool));
	b->unchecked = true;
	b->watch.user = &pool;
	b->on_completion = take_from_pool;
	require_ok(ibal_pool_attach_qp(pool, b->qp));
	for (size_t i = 0; i < 20; i++) {
		require_ok(ud_send(a, target, 8));
		require_eq(await_recv(b, i)->wc.status, IBV_WC_SUCCESS);
	}
	rig_close(rig);
}

TEST(a_uc_qp_sends_and_writes_messages_of_many_packets_and_cannot_read)
{
	const size_t length = 3 * 4096 + 5;
	struct rig *rig = rig_open(NULL);
	struct pair pair = uc_pair(rig, (struct ibal_qp_attr){ 0 });
	struct buffer *from = rig_buffer(rig, length), *written = rig_buffer(rig, length);
	struct buffer *received = rig_buffer(rig, length);
	struct ibv_sge sge = buffer_sge(from, 0, length);
	struct ibv_send_wr wr = make_send(IBV_WR_RDMA_READ, &sge, written);

	fill(from->bytes, length, 3);
	require_fails(end_post_send(pair.a, &wr), EOPNOTSUPP);
	wr.opcode = IBV_WR_RDMA_WRITE;
	require_eq(perform(pair.a, &wr).status, IBV_WC_SUCCESS);
	recv_into(pair.b, received, 0, length);
	wr.opcode = IBV_WR_SEND;
	require_eq(perform(pair.a, &wr).status, IBV_WC_SUCCESS);
	require_eq(await_recv(pair.b, 0)->wc.byte_len, length);
	require(!memcmp(written->bytes, from->bytes, length));
	require(!memcmp(received->bytes, from->bytes, length));
	rig_close(rig);
}

TEST(a_uc_write_with_a_bad_rkey_is_lost_and_both_ends_go_on)
{
	struct rig *rig = rig_open(NULL);
	struct pair pair = uc_pair(rig, (struct ibal_qp_attr){ 0 });
	struct buffer *target = rig_buffer(rig, 64);
	struct ibv_sge sge = buffer_sge(rig->mem, 0, 64);
	struct ibv_send_wr wr = make_send(IBV_WR_RDMA_WRITE, &sge, target);

	wr.wr.rdma.rkey ^= 0x5a5a5a00;
	require_eq(perform(pair.a, &wr).status, IBV_WC_SUCCESS);
	rig_exchange(pair.a, pair.b);
	rig_exchange(pair.b, pair.a);
	require(is_zero(target->bytes, 64));
	rig_close(rig);
}

TEST(qps_of_different_types_do_not_meet)
{
	const struct sockaddr_in nowhere = { AF_INET, htons(1), { htonl(INADDR_LOOPBACK) }, { 0 } };
	struct rig *rig = rig_open(NULL);
	struct end *ud = ud_qp(rig, NULL), *rc = rig_qp(rig, NULL);
	struct end *uc = rig_qp(rig, &(struct ibal_qp_attr){ .type = IBV_QPT_UC });
	struct ibal_qp_addr addr;
	ibal_ah_t ah;

	require_ok(ibal_qp_get_addr(uc->qp, &addr));
	require_fails(ibal_qp_link(rc->qp, &addr), EINVAL);
	require_contains(ibal_last_error(), "a peer that is UC");
	require_fails(ibal_qp_link(ud->qp, &addr), EOPNOTSUPP);
	require_fails(ibal_ah_create_from_addr(ud->qp, &addr, NULL, &ah), EINVAL);
	require_fails(ibal_ah_create_from_addr(uc->qp, &addr, NULL, &ah), EOPNOTSUPP);
	require_fails(ibal_qp_connect(uc->qp, (const struct sockaddr *)&nowhere, NULL), EOPNOTSUPP);
	rig_close(rig);
}

TEST(a_type_of_qp_that_the_library_or_the_device_lacks_is_refused)
{
	struct rig *rig = rig_open(NULL);
	struct ibal_qp_attr attr = { .send_cq = rig->queue->cq, .type = IBV_QPT_RAW_PACKET };
	ibal_qp_t qp;

	require_fails(ibal_qp_create(rig->pd, &attr, &qp), EINVAL);
	attr.type = IBV_QPT_UD;
	if (rig->info.transport == IBV_TRANSPORT_IWARP)
		require_fails(ibal_qp_create(rig->pd, &attr, &qp), EOPNOTSUPP);
	rig_close(rig);
}
