/* Bad input gets an error and a sentence, and changes nothing. */
#include "tests/contract/common.h"

/* The rig fails the test if the watch of an object that was never made is called back. */
static int try_qp(struct rig *rig, struct ibal_qp_attr attr)
{
	uint64_t objects = population(rig);
	uint32_t reserved = cq_info(rig->queue).reserved;
	ibal_qp_t qp;
	int err;

	if (!attr.send_cq.obj)
		attr.send_cq = rig->queue->cq;
	rig_watch(rig, sizeof(struct watch), &attr.obj);
	err = ibal_qp_create(rig->pd, &attr, &qp);
	require_eq(population(rig), objects);
	require_eq(cq_info(rig->queue).reserved, reserved);
	return err;
}

static int try_cq(struct rig *rig, struct ibal_cq_attr attr)
{
	ibal_cq_t cq;

	rig_watch(rig, sizeof(struct watch), &attr.obj);
	return ibal_cq_create(rig->dev, &attr, &cq);
}

static int try_mr(struct rig *rig, struct ibal_mr_attr attr)
{
	ibal_mr_t mr;

	rig_watch(rig, sizeof(struct watch), &attr.obj);
	return ibal_mr_create(rig->pd, &attr, &mr);
}

static int try_srq(struct rig *rig, struct ibv_srq_attr cap)
{
	struct ibal_srq_attr attr = { .cap = cap };
	ibal_srq_t srq;

	rig_watch(rig, sizeof(struct watch), &attr.obj);
	return ibal_srq_create(rig->pd, &attr, &srq);
}

static int try_cap(struct rig *rig, struct ibv_qp_cap cap)
{
	return try_qp(rig, (struct ibal_qp_attr){ .cap = cap });
}

static int try_path(struct rig *rig, struct ibal_path path)
{
	return try_qp(rig, (struct ibal_qp_attr){ .path = path });
}

static void require_figure(int figure)
{
	char text[16];

	snprintf(text, sizeof(text), "%d", figure);
	require_contains(ibal_last_error(), text);
}

TEST(creating_calls_refuse_a_missing_pointer)
{
	struct rig *rig = rig_open(NULL);
	struct ibal_mr_attr mr_attr = { .addr = rig->mem->bytes, .length = 64 };
	struct ibal_qp_attr qp_attr = { .send_cq = rig->queue->cq };
	uint64_t objects = population(rig);
	ibal_dev_t dev;
	ibal_pd_t pd;
	ibal_mr_t mr;
	ibal_qp_t qp;

	require_fails(ibal_dev_open(rig->al, rig_device_name(), NULL, NULL), EINVAL);
	require_fails(ibal_dev_adopt(rig->al, NULL, NULL, &dev), EINVAL);
	require_fails(ibal_pd_create(rig->dev, NULL, NULL), EINVAL);
	require_fails(ibal_pd_adopt(rig->dev, NULL, NULL, &pd), EINVAL);
	require_fails(ibal_mr_create(rig->pd, NULL, &mr), EINVAL);
	require_fails(ibal_mr_create(rig->pd, &mr_attr, NULL), EINVAL);
	require_fails(ibal_mr_adopt(rig->pd, NULL, NULL, &mr), EINVAL);
	require_fails(ibal_cq_create(rig->dev, NULL, NULL), EINVAL);
	require_fails(ibal_srq_create(rig->pd, NULL, NULL), EINVAL);
	require_fails(ibal_qp_create(rig->pd, NULL, &qp), EINVAL);
	require_fails(ibal_qp_create(rig->pd, &qp_attr, NULL), EINVAL);
	require_fails(ibal_qp_create(rig->pd, &(struct ibal_qp_attr){ 0 }, &qp), EINVAL);
	require_eq(population(rig), objects);
	rig_close(rig);
}

TEST(other_calls_refuse_a_missing_pointer)
{
	struct rig *rig = rig_open(NULL);
	struct queue *polled = rig_cq(rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_POLL });
	struct shared *shared = rig_srq(rig, NULL);
	struct pair pair = rig_pair(rig, NULL);
	ibal_qp_t qp = pair.a->qp;

	require_fails(ibal_dev_get_info(rig->dev, NULL), EINVAL);
	require_fails(ibal_dev_query(rig->dev, NULL), EINVAL);
	require_fails(ibal_dev_query_port(rig->dev, 1, NULL), EINVAL);
	require_fails(ibal_dev_feed_event(rig->dev, NULL), EINVAL);
	require_fails(ibal_pd_get_dev(rig->pd, NULL), EINVAL);
	require_fails(ibal_cq_poll(polled->cq, 1, NULL), EINVAL);
	require_fails(ibal_cq_get_info(polled->cq, NULL), EINVAL);
	require_fails(ibal_cq_get_counters(polled->cq, NULL), EINVAL);
	require_fails(ibal_srq_post_recv(shared->srq, NULL), EINVAL);
	require_fails(ibal_srq_get_info(shared->srq, NULL), EINVAL);
	require_fails(ibal_qp_post_send(qp, NULL), EINVAL);
	require_fails(ibal_qp_post_recv(qp, NULL), EINVAL);
	require_fails(ibal_qp_modify(qp, NULL, IBV_QP_STATE), EINVAL);
	require_fails(ibal_qp_query(qp, NULL), EINVAL);
	require_fails(ibal_qp_get_addr(qp, NULL), EINVAL);
	require_fails(ibal_qp_link(qp, NULL), EINVAL);
	require_fails(ibal_qp_get_info(qp, NULL), EINVAL);
	require_fails(ibal_qp_get_counters(qp, NULL), EINVAL);
	rig_exchange(pair.a, pair.b);
	rig_close(rig);
}

TEST(a_bad_cq_attribute_is_refused)
{
	struct rig *rig = rig_open(NULL);
	int vectors = ibal_dev_native(rig->dev)->num_comp_vectors;
	uint32_t limit = (uint32_t)rig->limits.max_cqe;

	require_fails(try_cq(rig, (struct ibal_cq_attr){ .mode = IBAL_CQ_POLL + 1 }), EINVAL);
	require_fails(try_cq(rig, (struct ibal_cq_attr){ .comp_vector = -1 }), EINVAL);
	require_fails(try_cq(rig, (struct ibal_cq_attr){ .comp_vector = vectors }), EINVAL);
	require_fails(try_cq(rig, (struct ibal_cq_attr){ .size = UINT32_MAX }), EINVAL);
	require_fails(try_cq(rig, (struct ibal_cq_attr){ .size = limit + 1 }), EINVAL);
	require_figure(rig->limits.max_cqe);
	rig_close(rig);
}

TEST(a_bad_mr_attribute_is_refused)
{
	struct rig *rig = rig_open(NULL);
	struct ibal_mr_attr good = { .addr = rig->mem->bytes, .length = 64 }, attr;

	attr = good;
	attr.length = 0;
	require_fails(try_mr(rig, attr), EINVAL);
	attr.length = SIZE_MAX;
	require_fails(try_mr(rig, attr), EINVAL);
	attr = good;
	attr.addr = NULL;
	require_fails(try_mr(rig, attr), EINVAL);
	attr = good;
	attr.access = 1U << 31;
	require_fails(try_mr(rig, attr), EINVAL);
	attr.access = IBV_ACCESS_REMOTE_WRITE;
	require_fails(try_mr(rig, attr), EINVAL);
	require_contains(ibal_last_error(), "LOCAL_WRITE");
	rig_close(rig);
}

TEST(a_queue_past_the_limits_of_the_device_is_refused_with_the_limit)
{
	struct rig *rig = rig_open(NULL);
	const struct ibv_device_attr *limits = &rig->limits;
	uint32_t depth = (uint32_t)limits->max_qp_wr + 1, sges = (uint32_t)limits->max_sge + 1;

	require_fails(try_cap(rig, (struct ibv_qp_cap){ .max_send_wr = depth }), EINVAL);
	require_figure(limits->max_qp_wr);
	require_fails(try_cap(rig, (struct ibv_qp_cap){ .max_recv_wr = depth }), EINVAL);
	require_fails(try_cap(rig, (struct ibv_qp_cap){ .max_send_wr = UINT32_MAX }), EINVAL);
	require_fails(try_cap(rig, (struct ibv_qp_cap){ .max_send_sge = sges }), EINVAL);
	require_figure(limits->max_sge);
	require_fails(try_cap(rig, (struct ibv_qp_cap){ .max_recv_sge = sges }), EINVAL);
	require_fails(try_cap(rig, (struct ibv_qp_cap){ .max_inline_data = 1 << 24 }), EINVAL);

	depth = (uint32_t)limits->max_srq_wr + 1;
	sges = (uint32_t)limits->max_srq_sge + 1;
	require_fails(try_srq(rig, (struct ibv_srq_attr){ .max_wr = depth }), EINVAL);
	require_figure(limits->max_srq_wr);
	require_fails(try_srq(rig, (struct ibv_srq_attr){ .max_sge = sges }), EINVAL);
	rig_close(rig);
}

TEST(a_bad_port_or_path_is_refused)
{
	static const struct ibal_path paths[] = {
		{ .set = UINT32_C(1) << 31 },
		{ .set = IBAL_PATH_SERVICE_LEVEL, .service_level = 16 },
		{ .set = IBAL_PATH_TIMEOUT, .timeout = 32 },
		{ .set = IBAL_PATH_RETRY_COUNT, .retry_count = 8 },
		{ .set = IBAL_PATH_RNR_RETRY, .rnr_retry = 8 },
		{ .set = IBAL_PATH_MTU, .mtu = 0 },
		{ .set = IBAL_PATH_MTU, .mtu = IBV_MTU_4096 + 1 },
	};
	struct rig *rig = rig_open(NULL);
	struct ibal_qp_attr attr = { .port = rig->limits.phys_port_cnt + 1 };

	require_fails(try_qp(rig, attr), EINVAL);
	for (size_t i = 0; i < ARRAY_SIZE(paths); i++)
		require_fails(try_path(rig, paths[i]), EINVAL);
	rig_close(rig);
}

TEST(objects_of_different_devices_or_instances_do_not_mix)
{
	struct rig *rig = rig_open(NULL), *other = rig_open(NULL);
	struct shared *foreign = rig_srq(other, NULL);
	ibal_dev_t dev;
	ibal_cq_t cq;

	require_ok(ibal_dev_open(rig->al, rig_device_name(), NULL, &dev));
	require_ok(ibal_cq_create(dev, NULL, &cq));
	require_fails(try_qp(rig, (struct ibal_qp_attr){ .send_cq = cq }), EXDEV);
	require_fails(try_qp(rig, (struct ibal_qp_attr){ .recv_cq = cq }), EXDEV);
	require_fails(try_qp(rig, (struct ibal_qp_attr){ .recv_cq = other->queue->cq }), EXDEV);
	require_fails(try_qp(rig, (struct ibal_qp_attr){ .srq = foreign->srq }), EXDEV);
	require_fails(try_qp(rig, (struct ibal_qp_attr){ .obj.owner = other->pd.obj }), EXDEV);
	rig_close(other);
	rig_close(rig);
}

TEST(a_malformed_send_is_refused_and_the_qp_lives)
{
	struct rig *rig = rig_open(NULL);
	struct ibal_qp_attr attr = { .cap = { .max_send_sge = 2, .max_inline_data = 16 } };
	struct pair pair = rig_pair(rig, &attr);
	struct ibv_sge sge = buffer_sge(rig->mem, 0, 8), sges[] = { sge, sge, sge };
	struct ibv_send_wr good = make_send(IBV_WR_SEND, sges, NULL), wr;

	wr = good;
	wr.num_sge = 3;
	require_fails(end_post_send(pair.a, &wr), EMSGSIZE);
	wr.num_sge = -1;
	require_fails(end_post_send(pair.a, &wr), EINVAL);
	wr = good;
	wr.sg_list = NULL;
	require_fails(end_post_send(pair.a, &wr), EINVAL);
	wr = good;
	wr.opcode = 99;
	require_fails(end_post_send(pair.a, &wr), EINVAL);
	wr = good;
	wr.send_flags |= 1U << 20;
	require_fails(end_post_send(pair.a, &wr), EINVAL);
	wr = make_send(IBV_WR_RDMA_READ, sges, rig->mem);
	wr.send_flags |= IBV_SEND_INLINE;
	require_fails(end_post_send(pair.a, &wr), EINVAL);
	wr = good;
	wr.send_flags |= IBV_SEND_INLINE;
	sges[0].length = qp_info(pair.a).cap.max_inline_data + 1;
	require_fails(end_post_send(pair.a, &wr), EMSGSIZE);
	sges[0].length = sges[1].length = UINT32_C(1) << 31;
	wr = good;
	wr.num_sge = 2;
	require_fails(end_post_send(pair.a, &wr), EMSGSIZE);

	require_eq(qp_counters(pair.a).sends_posted, 0);
	rig_exchange(pair.a, pair.b);
	rig_close(rig);
}

TEST(a_malformed_receive_is_refused_and_the_queue_lives)
{
	struct rig *rig = rig_open(NULL);
	struct pair pair = rig_pair(rig, &(struct ibal_qp_attr){ .cap.max_recv_sge = 1 });
	struct shared *shared = rig_srq(rig, NULL);
	struct ibv_sge sge = buffer_sge(rig->mem, 0, 8), sges[] = { sge, sge };
	struct ibv_recv_wr wr = { .sg_list = sges, .num_sge = 2 };

	require_fails(end_post_recv(pair.b, &wr), EMSGSIZE);
	require_fails(ibal_srq_post_recv(shared->srq, &wr), EMSGSIZE);
	wr.num_sge = -1;
	require_fails(end_post_recv(pair.b, &wr), EINVAL);
	require_fails(ibal_srq_post_recv(shared->srq, &wr), EINVAL);
	wr = (struct ibv_recv_wr){ .num_sge = 1 };
	require_fails(end_post_recv(pair.b, &wr), EINVAL);
	require_fails(ibal_srq_post_recv(shared->srq, &wr), EINVAL);

	rig_exchange(pair.a, pair.b);
	rig_destroy(&shared->watch);
	require_eq(shared->reclaims.returned, 0);
	rig_close(rig);
}

TEST(a_chain_that_loops_is_refused)
{
	struct rig *rig = rig_open(NULL);
	struct pair pair = rig_pair(rig, NULL);
	struct ibv_send_wr send = make_send(IBV_WR_SEND, NULL, NULL);
	struct ibv_recv_wr recv = { .next = &recv };

	send.next = &send;
	require_fails(ibal_qp_post_send(pair.a->qp, &send), EMSGSIZE);
	require_fails(ibal_qp_post_recv(pair.b->qp, &recv), EMSGSIZE);
	rig_exchange(pair.a, pair.b);
	rig_close(rig);
}

TEST(a_call_for_another_cq_mode_is_refused)
{
	struct rig *rig = rig_open(NULL);
	struct queue *manual = rig_cq(rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_MANUAL });
	struct queue *polled = rig_cq(rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_POLL });
	struct ibv_wc wc;

	require_fails(ibal_cq_poll(rig->queue->cq, 1, &wc), EINVAL);
	require_fails(ibal_cq_poll(manual->cq, 1, &wc), EINVAL);
	require_fails(ibal_cq_arm(rig->queue->cq, false), EINVAL);
	require_fails(ibal_cq_arm(manual->cq, false), EINVAL);
	require_fails(ibal_cq_process(polled->cq, 1), EINVAL);
	require_fails(ibal_cq_process(manual->cq, -1), EINVAL);
	require_fails(ibal_cq_poll(polled->cq, -1, &wc), EINVAL);
	rig_close(rig);
}
