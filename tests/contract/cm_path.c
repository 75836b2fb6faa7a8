/* What a QP's path does to its connection, and which device an address belongs to. */
#include "tests/contract/cm_rig.h"
#include "tests/contract/common.h"

static struct pair connect_with_paths(struct rig *rig, struct ibal_path a, struct ibal_path b)
{
	struct host *host = host_open(rig, NULL);
	struct pair pair = { rig_qp(rig, &(struct ibal_qp_attr){ .path = a }),
			     rig_qp(rig, &(struct ibal_qp_attr){ .path = b }) };

	require_ok(ibal_qp_connect(pair.a->qp, &host->address.any, NULL));
	require_ok(ibal_qp_accept(pair.b->qp, await_request(host, 0), NULL));
	await_event(&pair.a->watch, IBAL_EVENT_CONNECTED);
	await_event(&pair.b->watch, IBAL_EVENT_CONNECTED);
	rig_exchange(pair.a, pair.b);
	return pair;
}

static void read_in_a_burst(struct end *end)
{
	struct buffer *mem = end->watch.rig->mem;
	struct ibv_sge sge = buffer_sge(mem, RIG_MEM_SIZE / 2, 64);
	const size_t first = end->sends.returned, count = 16;
	struct ibv_send_wr wr = make_send(IBV_WR_RDMA_READ, &sge, mem);

	for (size_t i = 0; i < count; i++)
		require_ok(end_post_send(end, &wr));
	for (size_t i = 0; i < count; i++)
		require_eq(await_send(end, first + i)->wc.status, IBV_WC_SUCCESS);
}

TEST(read_depths_are_clamped_to_the_peers_offer)
{
	const uint32_t both = IBAL_PATH_INITIATOR_DEPTH | IBAL_PATH_RESPONDER_RESOURCES;
	struct rig *rig = rig_open(NULL);
	const struct pair pair = connect_with_paths(
		rig, (struct ibal_path){ both, .initiator_depth = 8, .responder_resources = 2 },
		(struct ibal_path){ both, .initiator_depth = 16, .responder_resources = 4 });
	struct ibv_qp_attr a, b;

	read_in_a_burst(pair.a);
	read_in_a_burst(pair.b);
	require_ok(ibal_qp_query(pair.a->qp, &a));
	require_ok(ibal_qp_query(pair.b->qp, &b));
	/*
	 * siw would rather raise its own depth than lower the peer's, and reports the two swapped.
	 */
	if (!rig_is_kernel_iwarp(rig)) {
		require_eq(a.max_rd_atomic, 4);
		require_eq(b.max_rd_atomic, 2);
	}
	require_le(a.max_rd_atomic, b.max_dest_rd_atomic);
	require_le(b.max_rd_atomic, a.max_dest_rd_atomic);
	rig_close(rig);
}

TEST(a_request_tells_the_read_depths_that_suit_the_accepting_qp)
{
	const struct ibal_path path = { IBAL_PATH_INITIATOR_DEPTH | IBAL_PATH_RESPONDER_RESOURCES,
					.initiator_depth = 8, .responder_resources = 2 };
	struct rig *rig = rig_open(NULL);
	struct host *host = host_open(rig, NULL);
	struct end *caller = rig_qp(rig, &(struct ibal_qp_attr){ .path = path });
	/* The first revision of MPA has no read depths. */
	const bool stated = !strstr(rig_device_name(), "mpa=1");
	struct ibal_peer later;

	require_ok(ibal_qp_connect(caller->qp, &host->address.any, NULL));
	require_ok(ibal_connreq_get_peer(await_request(host, 0), &later, NULL, 0));
	require_eq(host->peer.initiator_depth, stated ? 2 : rig->limits.max_qp_init_rd_atom);
	require_eq(host->peer.responder_resources, stated ? 8 : rig->limits.max_qp_rd_atom);
	require_eq(later.initiator_depth, host->peer.initiator_depth);
	require_eq(later.responder_resources, host->peer.responder_resources);
	rig_close(rig);
}

TEST(a_connected_qp_has_its_own_path_and_not_the_peers)
{
	const struct ibal_path own = {
		.set = IBAL_PATH_TIMEOUT | IBAL_PATH_RETRY_COUNT | IBAL_PATH_RNR_RETRY |
		       IBAL_PATH_TRAFFIC_CLASS | IBAL_PATH_MTU,
		.timeout = 19,
		.retry_count = 3,
		.rnr_retry = 2,
		.traffic_class = 32,
		.mtu = IBV_MTU_512,
	};
	const struct ibal_path other = { .set = IBAL_PATH_MTU, .mtu = IBV_MTU_512 };
	struct rig *rig = rig_open(NULL);
	struct ibv_qp_attr a, b;
	struct pair pair;

	need_that(rig, is_roce(rig), "InfiniBand or RoCE: iWARP leaves retries to TCP");
	pair = connect_with_paths(rig, own, other);
	require_ok(ibal_qp_query(pair.a->qp, &a));
	require_ok(ibal_qp_query(pair.b->qp, &b));
	require_eq(a.timeout, 19);
	require_eq(a.retry_cnt, 3);
	require_eq(a.rnr_retry, 2);
	require_eq(a.ah_attr.grh.traffic_class, 32);
	require_eq(a.path_mtu, IBV_MTU_512);
	require_eq(b.retry_cnt, most_retries(rig));
	require_eq(b.rnr_retry, 7);
	rig_close(rig);
}

TEST(an_address_finds_its_verbs_device_and_never_the_soft_one)
{
	struct rig *rig = rig_open(NULL);
	const union address own = own_address(rig), wildcard = address_of("0.0.0.0", 0);
	const union address loopback = address_of("127.0.0.1", 0);
	struct ibal_dev_info info;
	uint8_t port = 0;
	const int err = ibal_dev_find(&loopback.any, &info, NULL);

	need_rdmacm(rig, err);
	require_eq(err, -ENODEV);
	require_fails(ibal_dev_find(&wildcard.any, &info, NULL), EINVAL);
	require_fails(ibal_dev_find(NULL, &info, NULL), EINVAL);
	require_fails(ibal_dev_find(&own.any, NULL, NULL), EINVAL);
	if (!is_soft(rig)) {
		require_ok(ibal_dev_find(&own.any, &info, &port));
		require_streq(info.name, rig->info.name);
		require_eq(info.guid, rig->info.guid);
		require_ge(port, 1);
	}
	rig_close(rig);
}

TEST(a_remote_address_finds_the_device_that_its_route_leaves_by)
{
	struct rig *rig = rig_open(NULL);
	const union address remote = address_from(rig, "IBAL_TEST_SILENT_ADDRESS", NULL);
	const union address unrouted = address_from(rig, "IBAL_TEST_UNROUTED_ADDRESS", NULL);
	struct ibal_dev_info info;

	need_that(rig, !is_soft(rig), "a verbs device");
	require_ok(ibal_dev_find(&remote.any, &info, NULL));
	require_streq(info.name, rig->info.name);
	require_fails(ibal_dev_find(&unrouted.any, &info, NULL), ENODEV);
	rig_close(rig);
}
