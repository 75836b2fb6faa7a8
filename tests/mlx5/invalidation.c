/* IBV_WR_SEND_WITH_INV and IBV_WR_LOCAL_INV through libmlx5, judged by their effect on a window. */
#include "tests/mlx5/fixture.h"

enum {
	SIZE = 64
};

/* A type 2 window of b's, through which a can write the first half of far. */
struct scene {
	struct rig *rig;
	struct end *a, *b;
	struct buffer *far;
	struct ibv_mw *mw;
	uint32_t rkey;
};

/* The window is the host's own. An unsignaled bind on the native QP makes no CQE. */
static void bind_window(struct scene *scene)
{
	struct ibv_send_wr *bad, bind = {
		.opcode = IBV_WR_BIND_MW,
		.bind_mw = { .mw = scene->mw,
			     .rkey = scene->rkey = ibv_inc_rkey(scene->rkey),
			     .bind_info = { .mr = ibal_mr_native(scene->far->mr),
					    .addr = (uintptr_t)scene->far->bytes,
					    .length = SIZE,
					    .mw_access_flags = IBV_ACCESS_REMOTE_WRITE } },
	};

	require_eq(ibv_post_send(ibal_qp_native(scene->b->qp), &bind, &bad), 0);
	MODEL(model_step)();
}

static enum ibv_wc_status write_through(const struct scene *scene, uint32_t rkey, size_t length)
{
	struct ibv_sge sge = buffer_sge(scene->rig->mem, 0, length);
	struct ibv_send_wr wr = make_send(IBV_WR_RDMA_WRITE, &sge, scene->far);

	wr.wr.rdma.rkey = rkey;
	return perform(scene->a, &wr).status;
}

static void require_open(const struct scene *scene, unsigned seed)
{
	fill(scene->rig->mem->bytes, SIZE, seed);
	require_eq(write_through(scene, scene->rkey, SIZE), IBV_WC_SUCCESS);
	require(memcmp(scene->far->bytes, scene->rig->mem->bytes, SIZE) == 0);
}

static struct scene open_scene(void)
{
	struct rig *rig = model_rig();
	struct pair pair = rig_pair(rig, NULL);
	const struct ibal_mr_attr attr = { .length = 2 * SIZE,
					   .access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND };
	struct scene scene = { .rig = rig, .a = pair.a, .b = pair.b };

	require(rig->info.features & IBAL_DEV_INVALIDATE);
	require(rig->info.features & IBAL_DEV_SEND_WITH_INV);
	scene.far = rig_buffer_in(rig, rig->pd, &attr);
	scene.mw = ibv_alloc_mw(ibal_pd_native(rig->pd), IBV_MW_TYPE_2);
	require(scene.mw);
	scene.rkey = scene.mw->rkey;
	bind_window(&scene);
	require_open(&scene, 1);
	return scene;
}

static void require_refused_and_close(const struct scene *scene, uint32_t rkey, size_t length)
{
	uint8_t before[2 * SIZE];

	memcpy(before, scene->far->bytes, sizeof(before));
	fill(scene->rig->mem->bytes, length, 3);
	require_eq(write_through(scene, rkey, length), IBV_WC_REM_ACCESS_ERR);
	require(memcmp(before, scene->far->bytes, sizeof(before)) == 0);
	require_eq(ibv_dealloc_mw(scene->mw), 0);
	rig_close(scene->rig);
}

static struct ibv_wc send_with_inv(const struct scene *scene, uint32_t rkey, unsigned flags)
{
	struct ibv_sge sge = buffer_sge(scene->rig->mem, 0, 16);
	struct ibv_send_wr wr = make_send(IBV_WR_SEND_WITH_INV, &sge, NULL);

	wr.invalidate_rkey = rkey;
	wr.send_flags |= flags;
	post_recvs(scene->b, 1);
	return perform(scene->a, &wr);
}

static struct ibv_wc local_inv(struct end *end, uint32_t rkey)
{
	struct ibv_send_wr wr = make_send(IBV_WR_LOCAL_INV, NULL, NULL);
	struct ibv_wc wc;

	wr.invalidate_rkey = rkey;
	wc = perform(end, &wr);
	require_eq(wc.opcode, IBV_WC_LOCAL_INV);
	return wc;
}

TEST(a_send_with_invalidate_names_the_key_to_the_peer_and_closes_its_window)
{
	const unsigned flags[] = { 0, IBV_SEND_INLINE, IBV_SEND_SOLICITED | IBV_SEND_FENCE };

	for (size_t i = 0; i < ARRAY_SIZE(flags); i++) {
		struct scene scene = open_scene();
		struct ibv_wc wc = send_with_inv(&scene, scene.rkey, flags[i]);

		require_eq(wc.status, IBV_WC_SUCCESS);
		require_eq(wc.opcode, IBV_WC_SEND);
		wc = await_recv(scene.b, 0)->wc;
		require_eq(wc.status, IBV_WC_SUCCESS);
		require_eq(wc.byte_len, 16);
		require(wc.wc_flags & IBV_WC_WITH_INV);
		require_eq(wc.invalidated_rkey, scene.rkey);
		require_refused_and_close(&scene, scene.rkey, SIZE);
	}
}

TEST(a_local_invalidate_closes_the_window)
{
	struct scene scene = open_scene();

	require_eq(local_inv(scene.b, scene.rkey).status, IBV_WC_SUCCESS);
	require_refused_and_close(&scene, scene.rkey, SIZE);
}

TEST(a_window_that_is_bound_again_answers_only_to_its_new_key)
{
	struct scene scene = open_scene();
	uint32_t old = scene.rkey;

	require_eq(local_inv(scene.b, old).status, IBV_WC_SUCCESS);
	bind_window(&scene);
	require_open(&scene, 2);
	require_refused_and_close(&scene, old, SIZE);
}

TEST(a_failed_local_invalidate_ends_its_own_qp_and_leaves_the_window_open)
{
	struct scene scene = open_scene();
	struct end *stranger = rig_pair(scene.rig, NULL).a;

	require_eq(local_inv(stranger, scene.rkey).status, IBV_WC_MW_BIND_ERR);
	require_eq(await_event(&stranger->watch, IBAL_EVENT_DISCONNECTED)->event.wc_status,
		   IBV_WC_MW_BIND_ERR);
	require_open(&scene, 2);
	require_refused_and_close(&scene, scene.rkey, SIZE + 1);
}

TEST(a_send_that_invalidates_the_key_of_an_mr_ends_both_qps)
{
	struct scene scene = open_scene();

	require_ne(send_with_inv(&scene, scene.far->rkey, 0).status, IBV_WC_SUCCESS);
	require_ne(await_recv(scene.b, 0)->wc.status, IBV_WC_SUCCESS);
	await_event(&scene.a->watch, IBAL_EVENT_DISCONNECTED);
	await_event(&scene.b->watch, IBAL_EVENT_DISCONNECTED);
	require_eq(ibv_dealloc_mw(scene.mw), 0);
	rig_close(scene.rig);
}
