/* Memory windows: what they open, the posts that name them, and the order in which they go. */
#include "tests/contract/common.h"

#define MR_SIZE (256 * 1024)
#define RXE 0xffffff
#define MLX5 0x02c9
#define START 64
#define SIZE 128
#define WINDOW_MR (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND)
#define READ_WRITE (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)

/* The owner binds a window onto far, and the user goes through it. */
struct scene {
	struct rig *rig;
	struct end *owner, *user;
	struct buffer *far;
	struct watch *watch;
	ibal_mw_t mw;
	uint32_t rkey; /* of the last bind that was built */
	struct ibv_send_wr bind;
};

static void add_window(struct scene *scene, unsigned mr_access)
{
	struct rig *rig = scene->rig;
	struct ibal_obj_attr attr = { .name = "porthole" };

	scene->far = rig_buffer_in(
		rig, rig->pd, &(struct ibal_mr_attr){ .length = MR_SIZE, .access = mr_access });
	scene->watch = rig_watch(rig, sizeof(struct watch), &attr);
	require_ok(ibal_mw_create(scene->owner->qp, scene->far->mr, &attr, &scene->mw));
	scene->watch->obj = scene->mw.obj;
	scene->rkey = ibal_mw_native(scene->mw)->rkey;
}

static struct scene scene_in(struct rig *rig, unsigned mr_access)
{
	struct scene scene = { .rig = rig };
	struct pair pair;

	rig_need(rig, IBAL_DEV_INVALIDATE, "memory windows");
	pair = rig_pair(rig, NULL);
	scene.owner = pair.a;
	scene.user = pair.b;
	add_window(&scene, mr_access);
	return scene;
}

static struct ibv_send_wr *next_bind(struct scene *scene, size_t start, size_t length,
				     unsigned access)
{
	scene->bind = make_send(IBV_WR_BIND_MW, NULL, NULL);
	scene->bind.bind_mw.mw = ibal_mw_native(scene->mw);
	scene->bind.bind_mw.rkey = scene->rkey = ibv_inc_rkey(scene->rkey);
	scene->bind.bind_mw.bind_info =
		(struct ibv_mw_bind_info){ ibal_mr_native(scene->far->mr),
					   (uintptr_t)scene->far->bytes + start, length, access };
	return &scene->bind;
}

static void bind_window(struct scene *scene, size_t length, unsigned access)
{
	const struct ibv_wc wc = perform(scene->owner, next_bind(scene, START, length, access));

	require_eq(wc.status, IBV_WC_SUCCESS);
	require_eq(wc.opcode, IBV_WC_BIND_MW);
}

static struct ibv_send_wr invalidation(uint32_t rkey)
{
	struct ibv_send_wr wr = make_send(IBV_WR_LOCAL_INV, NULL, NULL);

	wr.invalidate_rkey = rkey;
	return wr;
}

static enum ibv_wc_status reach(const struct scene *scene, struct end *user,
				enum ibv_wr_opcode opcode, uint32_t rkey, size_t start,
				size_t length)
{
	struct ibv_sge sge = buffer_sge(scene->rig->mem, RIG_MEM_SIZE / 2, length);
	struct ibv_send_wr wr = make_send(opcode, &sge, scene->far);

	wr.wr.rdma.rkey = rkey;
	wr.wr.rdma.remote_addr += start;
	return perform(user, &wr).status;
}

static void require_open(const struct scene *scene)
{
	uint8_t *near = scene->rig->mem->bytes + RIG_MEM_SIZE / 2;

	fill(scene->far->bytes + START, SIZE, scene->rkey);
	require_eq(reach(scene, scene->user, IBV_WR_RDMA_READ, scene->rkey, START, SIZE),
		   IBV_WC_SUCCESS);
	require(!memcmp(near, scene->far->bytes + START, SIZE));
}

/* A read tells of its refusal on every transport, and ends the QPs. */
static void require_shut(const struct scene *scene, struct end *user, uint32_t rkey, size_t start,
			 size_t length)
{
	require_eq(reach(scene, user, IBV_WR_RDMA_READ, rkey, start, length),
		   IBV_WC_REM_ACCESS_ERR);
}

TEST(a_window_opens_part_of_an_mr_that_has_no_remote_rights)
{
	struct scene scene = scene_in(rig_open(NULL), WINDOW_MR);
	uint8_t *near = scene.rig->mem->bytes + RIG_MEM_SIZE / 2;

	bind_window(&scene, SIZE, READ_WRITE);
	fill(near, 8, 5);
	require_eq(reach(&scene, scene.user, IBV_WR_RDMA_WRITE, scene.rkey, START + SIZE - 8, 8),
		   IBV_WC_SUCCESS);
	rig_exchange(scene.user, scene.owner);
	require(!is_zero(scene.far->bytes + START + SIZE - 8, 8));
	require(is_zero(scene.far->bytes, START + SIZE - 8));
	require_open(&scene);
	require_shut(&scene, scene.user, scene.far->rkey, START, SIZE);
	rig_close(scene.rig);
}

TEST(a_window_refuses_an_access_past_either_end)
{
	struct rig *rig = rig_open(NULL);

	if (rig->limits.vendor_id == RXE) {
		rig_close(rig);
		test_skip("rxe checks only the bounds of the MR");
	}
	for (size_t late = 0; late < 2; late++) {
		struct scene scene = scene_in(rig, WINDOW_MR);

		bind_window(&scene, SIZE, READ_WRITE);
		require_shut(&scene, scene.user, scene.rkey, START - 1 + 2 * late, SIZE);
	}
	rig_close(rig);
}

TEST(a_window_refuses_an_access_beyond_its_rights_or_its_mr_or_by_another_qp)
{
	struct rig *rig = rig_open(NULL);

	for (int way = 0; way < 3; way++) {
		struct scene scene = scene_in(rig, WINDOW_MR);

		bind_window(&scene, SIZE, way == 0 ? IBV_ACCESS_REMOTE_WRITE : READ_WRITE);
		require_shut(&scene, way == 2 ? rig_pair(rig, NULL).a : scene.user, scene.rkey,
			     way == 1 ? MR_SIZE - 1 : START, SIZE);
	}
	rig_close(rig);
}

TEST(a_window_is_bound_again_and_again_and_answers_only_to_its_last_key)
{
	struct scene scene = scene_in(rig_open(NULL), WINDOW_MR);
	uint32_t old = 0;

	bind_window(&scene, SIZE, READ_WRITE);
	for (int round = 0; round < 3; round++) {
		const size_t index = scene.owner->sends.returned;
		struct ibv_send_wr chain = invalidation(old = scene.rkey);

		chain.next = next_bind(&scene, START, SIZE, READ_WRITE);
		require_ok(end_post_send(scene.owner, &chain));
		require_eq(await_send(scene.owner, index)->wc.opcode, IBV_WC_LOCAL_INV);
		require_eq(await_send(scene.owner, index + 1)->wc.status, IBV_WC_SUCCESS);
		require_open(&scene);
	}
	require_shut(&scene, scene.user, old, START, SIZE);
	rig_close(scene.rig);
}

/* As a storage host does: bind, send the key, and have the answer take it back. */
TEST(a_long_send_with_invalidate_frees_the_window_for_the_next_bind)
{
	struct scene scene = scene_in(rig_open(NULL), WINDOW_MR);
	struct buffer *source = rig_buffer(scene.rig, MR_SIZE),
		      *sink = rig_buffer(scene.rig, MR_SIZE);
	struct ibv_sge sge = buffer_sge(source, 0, MR_SIZE), note = buffer_sge(source, 0, 8);

	for (size_t round = 0; round < 2; round++) {
		struct ibv_send_wr offer = make_send(IBV_WR_SEND, &note, NULL);
		struct ibv_send_wr answer = make_send(IBV_WR_SEND_WITH_INV, &sge, NULL);
		struct ibv_wc wc;

		post_recvs(scene.user, 1);
		recv_into(scene.owner, sink, 0, MR_SIZE);
		next_bind(&scene, START, SIZE, READ_WRITE)->next = &offer;
		require_ok(end_post_send(scene.owner, &scene.bind));
		require_eq(await_recv(scene.user, round)->wc.status, IBV_WC_SUCCESS);
		require_open(&scene);
		answer.invalidate_rkey = scene.rkey;
		require_eq(perform(scene.user, &answer).status, IBV_WC_SUCCESS);
		wc = await_recv(scene.owner, round)->wc;
		require_eq(wc.byte_len, MR_SIZE);
		require_eq(wc.invalidated_rkey, scene.rkey);
	}
	require_shut(&scene, scene.user, scene.rkey, START, SIZE);
	rig_close(scene.rig);
}

TEST(a_send_that_invalidates_an_mr_ends_the_qps_and_loses_no_request)
{
	struct scene scene = scene_in(rig_open(NULL), WINDOW_MR);
	struct ibv_sge sge = buffer_sge(scene.rig->mem, 0, 8);
	struct ibv_send_wr wr = make_send(IBV_WR_SEND_WITH_INV, &sge, NULL);

	if (!(scene.rig->info.features & IBAL_DEV_SOFT)) {
		rig_close(scene.rig);
		test_skip("devices differ on whether a peer may invalidate an MR");
	}
	wr.invalidate_rkey = scene.far->rkey;
	post_recvs(scene.owner, 1);
	require_ok(end_post_send(scene.user, &wr));
	require_ne(await_recv(scene.owner, 0)->wc.status, IBV_WC_SUCCESS);
	await_event(&scene.owner->watch, IBAL_EVENT_DISCONNECTED);
	await_event(&scene.user->watch, IBAL_EVENT_DISCONNECTED);
	rig_close(scene.rig);
}

static void require_failed_bind(struct scene *scene, size_t start)
{
	const struct ibv_wc wc = perform(scene->owner, next_bind(scene, start, SIZE, READ_WRITE));

	if (scene->rig->limits.vendor_id == RXE)
		require_ne(wc.status, IBV_WC_SUCCESS);
	else
		require_eq(wc.status, IBV_WC_MW_BIND_ERR);
	require_eq(await_event(&scene->owner->watch, IBAL_EVENT_DISCONNECTED)->event.status, -EIO);
}

TEST(a_bind_of_a_bound_window_ends_the_qp)
{
	struct scene scene = scene_in(rig_open(NULL), WINDOW_MR);

	bind_window(&scene, SIZE, READ_WRITE);
	require_failed_bind(&scene, START);
	rig_close(scene.rig);
}

TEST(a_bind_outside_the_mr_or_beyond_its_rights_ends_the_qp)
{
	struct rig *rig = rig_open(NULL);
	struct scene scene;

	if (rig->limits.vendor_id == MLX5) {
		rig_close(rig);
		test_skip("libmlx5 passes such a bind on unchecked");
	}
	scene = scene_in(rig, WINDOW_MR);
	require_failed_bind(&scene, MR_SIZE - SIZE + 1);
	scene = scene_in(rig, IBV_ACCESS_LOCAL_WRITE);
	require_failed_bind(&scene, START);
	rig_close(rig);
}

TEST(a_malformed_bind_is_refused_and_its_pointers_are_never_followed)
{
	struct scene scene = scene_in(rig_open(NULL), WINDOW_MR);
	const struct ibv_send_wr good = *next_bind(&scene, START, SIZE, READ_WRITE);
	struct ibv_sge sge = buffer_sge(scene.rig->mem, 0, 8);
	struct ibv_send_wr bad[8], chain = good;

	for (size_t i = 0; i < ARRAY_SIZE(bad); i++)
		bad[i] = good;
	bad[0].bind_mw.mw = NULL;
	bad[1].bind_mw.mw = (struct ibv_mw *)8;
	bad[2].bind_mw.bind_info.mr = (struct ibv_mr *)8;
	bad[3].bind_mw.bind_info.mr = ibal_mr_native(scene.rig->mem->mr);
	bad[4].bind_mw.bind_info.length = 0;
	bad[5].bind_mw.rkey ^= 1 << 8;
	bad[6].bind_mw.bind_info.mw_access_flags |= IBV_ACCESS_MW_BIND;
	bad[7].sg_list = &sge;
	bad[7].num_sge = 1;
	for (size_t i = 0; i < ARRAY_SIZE(bad); i++) {
		chain.next = &bad[i];
		require_fails(end_post_send(scene.owner, &chain), EINVAL);
	}
	require_fails(end_post_send(scene.user, &good), EINVAL);

	/* The refused chains have left no trace, in the key or as a request to wait for. */
	bind_window(&scene, SIZE, READ_WRITE);
	require_open(&scene);
	require_fails(end_post_send(scene.owner, &chain), EINVAL);
	require_ok(ibal_destroy(scene.mw.obj));
	require_fails(end_post_send(scene.owner, &good), ESTALE);
	await_destroyed(scene.watch);
	require_fails(end_post_send(scene.owner, &good), EINVAL);
	rig_exchange(scene.owner, scene.user);
	rig_close(scene.rig);
}

TEST(destroying_a_bound_window_revokes_its_key_and_spares_the_qp_and_the_mr)
{
	struct scene scene = scene_in(rig_open(NULL), WINDOW_MR);

	bind_window(&scene, SIZE, READ_WRITE);
	require_open(&scene);
	rig_destroy(scene.watch);
	require(!scene.far->watch.closing);
	rig_exchange(scene.owner, scene.user);
	require_shut(&scene, scene.user, scene.rkey, START, SIZE);
	rig_close(scene.rig);
}

TEST(a_bound_window_keeps_its_mr_and_its_qp)
{
	struct scene scene = scene_in(rig_open(NULL), WINDOW_MR);

	bind_window(&scene, SIZE, READ_WRITE);
	require_ok(ibal_tryget(scene.mw.obj, NULL));
	require_ok(ibal_destroy(scene.far->mr.obj));
	rig_settle();
	require(scene.watch->closing && !scene.far->watch.destroyed);
	require_open(&scene);
	require_ok(ibal_destroy(scene.owner->qp.obj));
	rig_settle();
	require(!scene.owner->watch.destroyed);
	require_ok(ibal_put(scene.mw.obj));
	await_destroyed(&scene.far->watch);
	await_destroyed(&scene.owner->watch);
	require_lt(scene.watch->destroyed, scene.far->watch.destroyed);
	require_lt(scene.watch->destroyed, scene.owner->watch.destroyed);
	rig_close(scene.rig);
}

TEST(a_closing_window_waits_for_the_bind_or_the_invalidation_that_names_it)
{
	struct rig *rig = rig_open(NULL);

	rig->queue = rig_cq(rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_MANUAL });
	for (size_t bound = 0; bound < 2; bound++) {
		struct scene scene = scene_in(rig, WINDOW_MR);
		struct ibv_send_wr wr = *next_bind(&scene, START, SIZE, READ_WRITE);
		char *dump;

		if (bound) {
			bind_window(&scene, SIZE, READ_WRITE);
			wr = invalidation(scene.rkey);
		}
		rig->queue->by_hand = true;
		require_ok(end_post_send(scene.owner, &wr));
		require_ok(ibal_destroy(scene.mw.obj));
		rig_settle();
		require(!scene.watch->destroyed);
		dump = rig_dump(scene.mw.obj, IBAL_DUMP_TEXT);
		require_contains(dump, "a request that names it");
		free(dump);
		rig->queue->by_hand = false;
		await_destroyed(scene.watch);
		require_eq(scene.owner->sends.returned, bound + 1);
		require_eq(await_send(scene.owner, bound)->wc.status, IBV_WC_SUCCESS);
	}
	rig_close(rig);
}

/* The peer has no receive, so the request waits behind a send. */
static void post_behind_a_send(const struct scene *scene, const struct ibv_send_wr *wr)
{
	post_sends(scene->owner, 1);
	require_ok(end_post_send(scene->owner, wr));
}

static void destroy_in_each_order(struct rig *rig, bool queued)
{
	static const uint8_t orders[][3] = { { 0, 1, 2 }, { 0, 2, 1 }, { 1, 0, 2 },
					     { 1, 2, 0 }, { 2, 0, 1 }, { 2, 1, 0 } };

	for (size_t i = 0; i < ARRAY_SIZE(orders); i++) {
		struct scene scene = scene_in(rig, WINDOW_MR);
		struct watch *const watches[] = { scene.watch, &scene.far->watch,
						  &scene.owner->watch };

		if (queued)
			post_behind_a_send(&scene, next_bind(&scene, START, SIZE, READ_WRITE));
		else
			bind_window(&scene, SIZE, READ_WRITE);
		for (size_t j = 0; j < ARRAY_SIZE(watches); j++) {
			struct watch *watch = watches[orders[i][j]];

			require_eq(ibal_destroy(watch->obj),
				   watch == scene.watch && j ? -ESTALE : 0);
			rig_settle();
		}
		for (size_t j = 0; j < ARRAY_SIZE(watches); j++)
			await_destroyed(watches[j]);
		if (queued)
			require_eq(await_send(scene.owner, 1)->wc.status, IBV_WC_WR_FLUSH_ERR);
	}
	require_eq(count_logged(rig, "cannot"), 0);
	rig_close(rig);
}

TEST(a_bound_window_its_mr_and_its_qp_go_in_any_order)
{
	destroy_in_each_order(rig_open(NULL), false);
}

TEST(a_window_whose_bind_is_stuck_goes_with_its_qp_in_any_order)
{
	struct rig *rig = rig_open(NULL);

	need_waiting_sends(rig);
	destroy_in_each_order(rig, true);
}

TEST(a_window_needs_a_qp_and_an_mr_of_one_pd_on_a_device_that_has_windows)
{
	struct rig *rig = rig_open(NULL);
	const ibal_qp_t qp = rig_qp(rig, NULL)->qp;
	const ibal_mr_t mr = rig->mem->mr;
	struct buffer *stranger;
	ibal_pd_t other;
	ibal_mw_t mw;

	require_fails(ibal_mw_create(qp, mr, NULL, NULL), EINVAL);
	require_fails(ibal_mw_create((ibal_qp_t){ mr.obj }, mr, NULL, &mw), EBADF);
	require_fails(ibal_mw_create(qp, (ibal_mr_t){ qp.obj }, NULL, &mw), EBADF);
	require(!ibal_mw_native((ibal_mw_t){ mr.obj }));
	require_ok(ibal_pd_create(rig->dev, NULL, &other));
	stranger = rig_buffer_in(rig, other,
				 &(struct ibal_mr_attr){ .length = SIZE, .access = RIG_ACCESS });
	require_fails(ibal_mw_create(qp, stranger->mr, NULL, &mw),
		      rig->info.features & IBAL_DEV_INVALIDATE ? EXDEV : EOPNOTSUPP);
	require_ok(ibal_destroy(stranger->mr.obj));
	require_fails(ibal_mw_create(qp, stranger->mr, NULL, &mw), ESTALE);
	rig_close(rig);
}
