/* Joining QPs without a connection manager: addresses, paths and ibal_qp_modify(). */
#include "tests/contract/common.h"

static struct rig *open_linking_rig(void)
{
	struct rig *rig = rig_open(NULL);

	need_linking(rig);
	return rig;
}

static struct ibal_qp_addr address_of(const struct end *end)
{
	struct ibal_qp_addr addr;

	require_ok(ibal_qp_get_addr(end->qp, &addr));
	return addr;
}

static struct ibv_qp_attr query(const struct end *end)
{
	struct ibv_qp_attr attr;

	require_ok(ibal_qp_query(end->qp, &attr));
	return attr;
}

static enum ibv_mtu port_mtu(const struct rig *rig)
{
	struct ibv_port_attr port;

	require_ok(ibal_dev_query_port(rig->dev, 1, &port));
	return port.active_mtu;
}

TEST(linking_works_exactly_where_the_device_says_so)
{
	struct rig *rig = rig_open(NULL);
	struct end *end = rig_qp(rig, NULL);
	struct ibal_qp_addr addr = { 0 };

	if (rig->info.features & IBAL_DEV_LINK) {
		/* A QP may be its own peer. */
		addr = address_of(end);
		require_ok(ibal_qp_link(end->qp, &addr));
		rig_exchange(end, end);
		require_eq(end->watch.event_count, 0);
	} else {
		require_fails(ibal_qp_get_addr(end->qp, &addr), EOPNOTSUPP);
		require_fails(ibal_qp_link(end->qp, &addr), EOPNOTSUPP);
	}
	rig_close(rig);
}

TEST(an_address_is_the_same_each_time_and_has_no_stray_bytes)
{
	struct rig *rig = open_linking_rig();
	struct end *a = rig_qp(rig, NULL), *b = rig_qp(rig, NULL);
	struct ibal_qp_addr ones, zeroes = { 0 }, other = address_of(b);

	memset(&ones, 0xff, sizeof(ones));
	require_ok(ibal_qp_get_addr(a->qp, &ones));
	require_ok(ibal_qp_get_addr(a->qp, &zeroes));
	require(memcmp(&ones, &zeroes, sizeof(ones)) == 0);
	require(memcmp(&ones, &other, sizeof(ones)) != 0);
	rig_close(rig);
}

TEST(an_address_of_another_version_or_of_junk_is_refused_and_changes_nothing)
{
	struct rig *rig = open_linking_rig();
	struct end *a = rig_qp(rig, NULL), *b = rig_qp(rig, NULL);
	struct ibal_qp_addr addr = { 0 };

	require_fails(ibal_qp_link(a->qp, &addr), EINVAL);
	memset(&addr, 0xff, sizeof(addr));
	require_fails(ibal_qp_link(a->qp, &addr), EINVAL);
	addr = address_of(b);
	addr.bytes[0]++;
	require_fails(ibal_qp_link(a->qp, &addr), EINVAL);
	require_contains(ibal_last_error(), "version");
	rig_join(a, b);
	rig_exchange(a, b);
	rig_close(rig);
}

TEST(a_qp_links_only_once)
{
	struct rig *rig = open_linking_rig();
	struct pair pair = rig_pair(rig, NULL);
	struct end *ended = rig_qp(rig, NULL);
	struct ibal_qp_addr addr = address_of(rig_qp(rig, NULL));

	require_fails(ibal_qp_link(pair.a->qp, &addr), EISCONN);
	rig_exchange(pair.a, pair.b);
	fail_qp(ended);
	require_fails(ibal_qp_link(ended->qp, &addr), ENOTCONN);
	rig_close(rig);
}

TEST(the_default_path_is_as_documented)
{
	struct rig *rig = open_linking_rig();
	struct pair pair = rig_pair(rig, NULL);
	struct ibv_qp_attr attr = query(pair.a);

	require_eq(attr.dest_qp_num, pair.b->qp_num);
	require_eq(attr.port_num, 1);
	require_eq(attr.path_mtu, port_mtu(rig));
	require_eq(attr.timeout, 14);
	require_eq(attr.retry_cnt, most_retries(rig));
	require_eq(attr.rnr_retry, 7);
	require_eq(attr.max_rd_atomic, min_u32(16, (uint32_t)rig->limits.max_qp_init_rd_atom));
	require_eq(attr.max_dest_rd_atomic, min_u32(16, (uint32_t)rig->limits.max_qp_rd_atom));
	require_eq(attr.ah_attr.sl, 0);
	require_eq(attr.ah_attr.grh.traffic_class, 0);
	rig_close(rig);
}

TEST(every_field_of_a_path_reaches_the_device)
{
	struct rig *rig = open_linking_rig();
	struct ibal_path path = { .set = (IBAL_PATH_MTU << 1) - 1,
				  .gid_index = query(rig_pair(rig, NULL).a).ah_attr.grh.sgid_index,
				  .traffic_class = 104,
				  .service_level = 3,
				  .timeout = 17,
				  .retry_count = 5,
				  .rnr_retry = 6,
				  .initiator_depth = 2,
				  .responder_resources = 4,
				  .mtu = IBV_MTU_512 };
	struct pair pair = rig_pair(rig, &(struct ibal_qp_attr){ .port = 1, .path = path });
	struct ibv_qp_attr attr = query(pair.a);

	require_eq(attr.ah_attr.grh.sgid_index, path.gid_index);
	require_eq(attr.ah_attr.grh.traffic_class, 104);
	/* Ethernet has no service levels, and rxe does not keep them. */
	if (rig->info.features & IBAL_DEV_SOFT)
		require_eq(attr.ah_attr.sl, 3);
	require_eq(attr.timeout, 17);
	require_eq(attr.retry_cnt, 5);
	require_eq(attr.rnr_retry, 6);
	require_eq(attr.max_rd_atomic, 2);
	require_eq(attr.max_dest_rd_atomic, 4);
	require_eq(attr.path_mtu, IBV_MTU_512);
	rig_exchange(pair.a, pair.b);
	rig_close(rig);
}

TEST(a_path_field_counts_only_if_it_is_named_and_then_even_if_zero)
{
	struct rig *rig = open_linking_rig();
	struct ibal_path path = { .set = IBAL_PATH_RETRY_COUNT, .timeout = 99, .rnr_retry = 1 };
	struct ibv_qp_attr attr = query(rig_pair(rig, &(struct ibal_qp_attr){ .path = path }).a);

	require_eq(attr.retry_cnt, 0);
	require_eq(attr.timeout, 14);
	require_eq(attr.rnr_retry, 7);
	rig_close(rig);
}

TEST(an_empty_place_in_the_gid_table_is_refused)
{
	struct rig *rig = open_linking_rig();
	struct ibal_qp_attr attr = { .send_cq = rig->queue->cq,
				     .path = { .set = IBAL_PATH_GID_INDEX, .gid_index = 200 } };
	struct ibal_qp_addr addr;
	ibal_qp_t qp;
	int err = ibal_qp_create(rig->pd, &attr, &qp);

	if (!err)
		err = ibal_qp_get_addr(qp, &addr);
	require_lt(err, 0);
	require_contains(ibal_last_error(), "200");
	rig_close(rig);
}

TEST(the_mtu_and_the_read_depth_are_clamped_to_the_peers)
{
	struct rig *rig = open_linking_rig();
	struct ibal_path modest = { .set = IBAL_PATH_MTU | IBAL_PATH_RESPONDER_RESOURCES,
				    .responder_resources = 1,
				    .mtu = IBV_MTU_256 };
	struct end *a = rig_qp(rig, NULL),
		   *b = rig_qp(rig, &(struct ibal_qp_attr){ .path = modest });
	struct ibv_sge sge = buffer_sge(rig->mem, 4096, 2000);
	struct ibv_send_wr read = make_send(IBV_WR_RDMA_READ, &sge, rig->mem);

	rig_join(a, b);
	require_eq(query(a).path_mtu, IBV_MTU_256);
	require_eq(query(a).max_rd_atomic, 1);
	for (int i = 0; i < 20; i++)
		require_ok(end_post_send(a, &read));
	require_eq(await_send(a, 19)->wc.status, IBV_WC_SUCCESS);
	rig_close(rig);
}

TEST(by_default_a_send_waits_for_a_late_receive)
{
	struct rig *rig = open_linking_rig();
	struct pair pair = rig_pair(rig, NULL);

	need_waiting_sends(rig);
	post_sends(pair.a, 2);
	rig_exchange(pair.b, pair.a);
	require_eq(pair.a->sends.returned, 0);
	post_recvs(pair.b, 2);
	require_eq(await_send(pair.a, 1)->wc.status, IBV_WC_SUCCESS);
	rig_close(rig);
}

static void require_send_ends_with(struct end *end, enum ibv_wc_status status)
{
	const struct ibal_event *event;

	post_sends(end, 1);
	event = &await_event(&end->watch, IBAL_EVENT_DISCONNECTED)->event;
	require_eq(await_send(end, 0)->wc.status, status);
	require_eq(event->status, -EIO);
	require_eq(event->wc_status, status);
}

TEST(without_retries_a_send_that_finds_no_receive_ends_the_qp)
{
	struct rig *rig = open_linking_rig();
	struct pair pair = rig_pair(rig, &(struct ibal_qp_attr){ .path.set = IBAL_PATH_RNR_RETRY });

	need_waiting_sends(rig);
	require_send_ends_with(pair.a, IBV_WC_RNR_RETRY_EXC_ERR);
	rig_close(rig);
}

TEST(a_send_to_a_peer_that_has_gone_ends_the_qp)
{
	struct rig *rig = open_linking_rig();
	struct ibal_path hasty = { .set = IBAL_PATH_TIMEOUT | IBAL_PATH_RETRY_COUNT,
				   .timeout = 8,
				   .retry_count = 1 };
	struct pair pair = rig_pair(rig, &(struct ibal_qp_attr){ .path = hasty });

	rig_destroy(&pair.b->watch);
	require_send_ends_with(pair.a, IBV_WC_RETRY_EXC_ERR);
	rig_close(rig);
}

static void modify_towards(struct end *end, const struct end *peer, struct ibv_qp_attr attr)
{
	attr.dest_qp_num = peer->qp_num;
	attr.sq_psn = attr.rq_psn = 77;
	attr.qp_state = IBV_QPS_RTR;
	require_ok(ibal_qp_modify(end->qp, &attr,
				  IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
					  IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
					  IBV_QP_MIN_RNR_TIMER));
	require_fails(end_send(end, 8), ENOTCONN);
	attr.qp_state = IBV_QPS_RTS;
	require_ok(ibal_qp_modify(end->qp, &attr,
				  IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
					  IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
					  IBV_QP_MAX_QP_RD_ATOMIC));
}

TEST(qps_can_be_joined_by_modifying_them_as_in_verbs)
{
	struct rig *rig = open_linking_rig();
	struct ibv_qp_attr model = query(rig_pair(rig, NULL).a);
	struct end *a = rig_qp(rig, NULL), *b = rig_qp(rig, NULL);

	model.qp_state = IBV_QPS_RTS;
	require_fails(ibal_qp_modify(a->qp, &model, IBV_QP_STATE), EINVAL);
	modify_towards(a, b, model);
	modify_towards(b, a, model);
	rig_exchange(a, b);
	rig_exchange(b, a);
	require_eq(a->watch.event_count + b->watch.event_count, 0);
	rig_close(rig);
}
