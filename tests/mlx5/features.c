/* What only an adapter has: dma-bufs, scatter-to-CQE, CQ moderation and a NUMA node. */
#include "tests/mlx5/fixture.h"

#include <ibal/class.h>
#include <infiniband/mlx5dv.h>
#include <sys/mman.h>
#include <unistd.h>

#define SHORT 16
#define PAGE 4096
/* The processor has nothing there, as with GPU memory. */
#define IOVA (UINT64_C(1) << 60)

static struct ibv_qp *create_without_scatter(struct ibv_context *device,
					     struct ibv_qp_init_attr_ex *attr, void *context)
{
	struct mlx5dv_qp_init_attr mlx5 = {
		.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS,
		.create_flags = MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE,
	};

	(void)context;
	return mlx5dv_create_qp(device, attr, &mlx5);
}

static struct ibv_cq_ex *create_mlx5_cq(struct ibv_context *device,
					struct ibv_cq_init_attr_ex *attr, void *context)
{
	(void)context;
	require(attr->flags & IBV_CREATE_CQ_ATTR_SINGLE_THREADED);
	return mlx5dv_create_cq(device, attr, &(struct mlx5dv_cq_init_attr){ 0 });
}

TEST(a_hook_turns_off_scatter_to_cqe_so_that_the_adapter_places_short_messages)
{
	struct rig *rig = model_rig();
	struct queue *queue =
		rig_cq(rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_MANUAL,
						    .single_threaded = true,
						    .create_native = create_mlx5_cq });

	for (int hooked = 0; hooked < 2; hooked++) {
		const struct ibal_qp_attr attr = {
			.send_cq = queue->cq,
			.recv_cq = queue->cq,
			.create_native = hooked ? create_without_scatter : NULL,
		};
		struct buffer *buffer = rig_buffer(rig, SHORT);
		struct end *end = rig_pair(rig, &attr).b;
		struct ibv_sge sge = buffer_sge(buffer, 0, SHORT);

		end->unchecked = true;
		require_ok(ibal_qp_post_recv(
			end->qp, &(struct ibv_recv_wr){ .sg_list = &sge, .num_sge = 1 }));
		require(MODEL(model_deliver)(end->qp_num, "short", 6));
		/* Otherwise it is the poll that copies the message. */
		require_streq((char *)buffer->bytes, hooked ? "short" : "");
		require_eq(ibal_cq_process(queue->cq, 1), 1);
		require_streq((char *)buffer->bytes, "short");
	}
	rig_close(rig);
}

TEST(a_dmabuf_takes_messages_after_its_descriptor_is_closed_and_its_mr_waits_for_them)
{
	struct rig *rig = model_rig();
	struct ibal_mr_attr attr = { .length = PAGE, .access = RIG_ACCESS };
	struct watch *watch = rig_watch(rig, sizeof(*watch), &attr.obj);
	struct pair pair =
		rig_pair(rig, &(struct ibal_qp_attr){ .create_native = create_without_scatter });
	struct ibv_sge sge = { .addr = IOVA + 100, .length = SHORT };
	const int fd = memfd_create("dma-buf", MFD_CLOEXEC);
	const uint8_t *view;
	ibal_mr_t mr;

	require_eq(ftruncate(fd, 2 * PAGE), 0);
	view = mmap(NULL, 2 * PAGE, PROT_READ, MAP_SHARED, fd, 0);
	require(view != MAP_FAILED);
	require_fails(ibal_mr_create_dmabuf(rig->pd, &attr, fd, 2 * PAGE, IOVA, &mr), EINVAL);
	require_ok(ibal_mr_create_dmabuf(rig->pd, &attr, fd, PAGE, IOVA, &mr));
	watch->obj = mr.obj;
	close(fd);
	require_ok(ibal_mr_keys(mr, &sge.lkey, NULL));
	require_ok(end_post_recv(pair.b, &(struct ibv_recv_wr){ .sg_list = &sge, .num_sge = 1 }));
	require_ok(ibal_destroy(mr.obj));
	rig_settle();
	require(!watch->destroyed);
	require_ok(end_send(pair.a, SHORT));
	require_eq(await_recv(pair.b, 0)->wc.status, IBV_WC_SUCCESS);
	require(!memcmp(view + PAGE + 100, rig->mem->bytes, SHORT));
	await_destroyed(watch);
	rig_close(rig);
}

TEST(a_moderated_cq_raises_its_event_at_the_count_or_after_the_period)
{
	struct rig *rig;
	struct end *end;
	uint64_t start;

	setenv("MODEL_STEPPED", "1", 1);
	rig = model_rig();
	end = rig_pair(rig, NULL).b;
	end->unchecked = true;
	require_fails(ibal_cq_moderate(rig->queue->cq, 3, 4096), EINVAL);
	require_ok(ibal_cq_moderate(rig->queue->cq, 3, 2000));
	for (int i = 0; i < 4; i++)
		require_ok(ibal_qp_post_recv(end->qp, &(struct ibv_recv_wr){ 0 }));
	MODEL(model_step)();
	/* The model's timer runs only in a step. */
	for (unsigned sent = 1; sent <= 3; sent++) {
		require(MODEL(model_deliver)(end->qp_num, "", 0));
		rig_settle();
		require_eq(cq_counters(rig->queue).notifications, sent / 3);
	}
	MODEL(model_step)();
	start = ibal_now();
	require(MODEL(model_deliver)(end->qp_num, "", 0));
	while (cq_counters(rig->queue).delivered < 4) {
		MODEL(model_step)();
		rig_settle();
	}
	require_ge(ibal_now() - start, 1999 * 1000);
	rig_close(rig);
}

TEST(the_adapters_numa_node_and_vectors_are_reported)
{
	struct rig *rig = model_rig();

	require_eq(rig->info.numa_node, 1);
	require_eq(rig->info.comp_vectors, 4);
	rig_close(rig);
}

/* The model refuses the QP, but by then its CQ has changed over to ibv_poll_cq(). */
TEST(a_cq_in_a_thread_domain_serves_rc_once_it_expects_datagrams)
{
	struct rig *rig = rig_open(NULL);
	const struct ibal_cq_attr cq_attr = { .mode = IBAL_CQ_MANUAL, .single_threaded = true };
	struct ibal_qp_attr attr = { .send_cq = rig_cq(rig, &cq_attr)->cq };
	struct pair pair = rig_pair(rig, &attr);
	ibal_qp_t qp;

	/* Only ibv_poll_cq() gives the source QP. */
	rig_exchange(pair.a, pair.b);
	require_eq(await_recv(pair.b, 0)->wc.src_qp, 0);
	attr.type = IBV_QPT_UD;
	require_lt(ibal_qp_create(rig->pd, &attr, &qp), 0);
	rig_exchange(pair.a, pair.b);
	require_eq(await_recv(pair.b, 1)->wc.src_qp, pair.a->qp_num);
	rig_close(rig);
}
