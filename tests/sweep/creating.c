/*
 * A creating call that fails changes nothing. Each call is made to fail in every way: at each of
 * its requests for memory or a descriptor, at each of its calls to the soft device, and by each of
 * its bad arguments. No dispatcher runs before the checks, so whatever has changed is the call's
 * doing. The same call must then succeed, with the same objects.
 */
#include "tests/support/rig.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <ibal/pool.h>
#include <ibal/stream.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/mlx5/control.h"
#include "tests/sweep/shortage.h"

#define UNTOUCHED UINT64_C(0x5a5a5a5a5a5a5a5a)
#define DESCRIPTORS 128
#define PATIENCE_MS 10000

/* What the calls are given. */
struct scene {
	ibal_t al;
	ibal_dev_t dev;
	ibal_pd_t pd;
	ibal_cq_t cq;
	ibal_srq_t srq;
	ibal_qp_t qp;
	enum ibv_qp_type type; /* of the QPs that calls make */
	ibal_mr_t mr;
	ibal_obj_t stale;
	struct sockaddr_in own;		 /* with port 0 */
	struct sockaddr_storage address; /* of a listener */
	ibal_connreq_t request;		 /* from a stream */
	struct ibal_obj_attr obj;
	unsigned callbacks, connected;
	int ended;	 /* the status of IBAL_EVENT_DISCONNECTED */
	size_t shortage; /* for prepare() to plan */
	union {
		ibal_obj_t obj;
		ibal_t al;
		ibal_dev_t dev;
		ibal_pd_t pd;
		ibal_mr_t mr;
		ibal_mw_t mw;
		ibal_cq_t cq;
		ibal_srq_t srq;
		ibal_qp_t qp;
		ibal_ah_t ah;
		ibal_mcast_t mcast;
		ibal_pool_t pool;
		ibal_listener_t listener;
		ibal_stream_t stream;
	} made;
	bool spoils_native;
	_Alignas(64) char memory[4096];
};

struct call {
	/* bad is 0, or says which argument to spoil. */
	int (*make)(struct scene *scene, int bad);
	int bad_arguments;
	bool takes_request, connects, makes_instance, needs_ud;
	enum ibv_qp_type type;
};

static void on_callback(void *context)
{
	((struct scene *)context)->callbacks++;
}

static void on_event(ibal_obj_t obj, const struct ibal_event *event, void *context)
{
	struct scene *scene = context;

	(void)obj;
	scene->callbacks++;
	scene->connected += event->type == IBAL_EVENT_CONNECTED;
	if (event->type == IBAL_EVENT_DISCONNECTED)
		scene->ended = event->status;
}

static void on_request(ibal_connreq_t request, const struct ibal_peer *peer, void *context)
{
	(void)peer;
	((struct scene *)context)->request = request;
}

static void await_request(struct scene *scene)
{
	while (!scene->request.obj)
		require_ge(ibal_progress(scene->al, 1), 0);
}

static void open_scene(struct scene *scene, const struct call *call)
{
	const char *text = getenv("IBAL_TEST_ADDRESS");
	const struct ibal_listener_attr attr = { .obj.context = scene,
						 .address = (const struct sockaddr *)&scene->own,
						 .on_request = on_request };
	struct ibal_qp_attr qp_attr = { .obj.context = scene, .on_event = on_event };
	ibal_listener_t listener;
	ibal_stream_t caller;

	*scene = (struct scene){ .own.sin_family = AF_INET, .made.obj = UNTOUCHED };
	scene->obj = (struct ibal_obj_attr){ scene, "made", .on_closing = on_callback,
					     .on_destroyed = on_callback };
	require_eq(inet_pton(AF_INET, text ? text : "127.0.0.1", &scene->own.sin_addr), 1);
	require_ok(ibal_open(NULL, &scene->al));
	require_ok(ibal_obj_create(scene->al.obj, NULL, &scene->stale));
	require_ok(ibal_destroy_wait(scene->stale, PATIENCE_MS));
	require_ok(ibal_dev_open(scene->al, rig_device_name(), NULL, &scene->dev));
	require_ok(ibal_pd_create(scene->dev, NULL, &scene->pd));
	require_ok(ibal_cq_create(scene->dev, NULL, &scene->cq));
	require_ok(ibal_srq_create(scene->pd, NULL, &scene->srq));
	require_ok(ibal_mr_create(scene->pd,
				  &(struct ibal_mr_attr){ .addr = scene->memory, .length = 64 },
				  &scene->mr));
	qp_attr.send_cq = scene->cq;
	qp_attr.type = call->needs_ud ? IBV_QPT_UD : IBV_QPT_RC;
	scene->type = call->type;
	require_ok(ibal_qp_create(scene->pd, &qp_attr, &scene->qp));
	/* The model has no rdma_cm. */
	if (MODEL(model_step))
		return;
	require_ok(ibal_listener_create(scene->dev.obj, &attr, &listener));
	require_ok(ibal_listener_get_addr(listener, &scene->address));
	if (!call->takes_request)
		return;
	require_ok(ibal_stream_connect(scene->pd, (const struct sockaddr *)&scene->address, NULL,
				       &caller));
	await_request(scene);
}

/* All that a failed call could have changed. */
struct state {
	uint64_t objects, closing, descriptors, callbacks, cq_reserved, qp_state;
};

static struct state state_of(const struct scene *scene)
{
	struct state state = { .callbacks = scene->callbacks };
	struct ibal_counters counters;
	struct ibv_qp_attr qp;
	struct ibal_cq_info cq;

	require_ok(ibal_get_counters(scene->al, &counters));
	require_ok(ibal_cq_get_info(scene->cq, &cq));
	require_ok(ibal_qp_query(scene->qp, &qp));
	state.objects = counters.created - counters.destroyed;
	state.closing = counters.closing;
	state.cq_reserved = cq.reserved;
	state.qp_state = qp.qp_state;
	for (int fd = 0; fd < DESCRIPTORS; fd++)
		state.descriptors += fcntl(fd, F_GETFD) >= 0;
	return state;
}

#define REQUIRE_SAME(field)                                                                      \
	require_msg(now.field == before->field, "%s: " #field " went from %ju to %ju (%s)", how, \
		    (uintmax_t)before->field, (uintmax_t)now.field, ibal_last_error())

static void require_unchanged(const struct scene *scene, const struct state *before,
			      const char *how)
{
	const struct state now = state_of(scene);

	require_msg(scene->made.obj == UNTOUCHED, "%s: it stored a handle", how);
	REQUIRE_SAME(objects);
	REQUIRE_SAME(closing);
	REQUIRE_SAME(descriptors);
	REQUIRE_SAME(callbacks);
	REQUIRE_SAME(cq_reserved);
	REQUIRE_SAME(qp_state);
}

static void require_success(struct scene *scene, const struct call *call)
{
	require_ok(call->make(scene, 0));
	if (call->connects) {
		ibal_stream_t peer;

		await_request(scene);
		if (scene->made.obj != UNTOUCHED)
			require_ok(ibal_stream_accept(scene->pd, scene->request, NULL, &peer));
	}
	/* A bare QP that accepts sends no hello, and one that connects is not answered. */
	while (scene->made.obj != UNTOUCHED && (call->connects || call->takes_request) &&
	       !scene->connected)
		require_ge(ibal_progress(scene->al, 1), 0);
}

/* The ways to fail are those of enum ibal_soft_call, and these. */
enum {
	BAD_ARGUMENT = -2,
	SHORTAGE = -1
};

static void plan_failure(const struct scene *scene, int way, unsigned nth)
{
	if (way == SHORTAGE)
		shortage_plan(nth, true);
	else if (way != BAD_ARGUMENT)
		require_ok(ibal_soft_fail(scene->dev, way, nth ? nth : 1, nth != 0, -ENOMEM));
}

static int attempt(struct scene *scene, const struct call *call, int way, unsigned nth)
{
	int err;

	rig_mark_error();
	plan_failure(scene, way, nth);
	err = call->make(scene, way == BAD_ARGUMENT ? (int)nth : 0);
	plan_failure(scene, way, 0);
	return err;
}

/* The first failure may leave a table of the device's larger, which also moves a shortage. */
static void require_no_pile(struct scene *scene, const struct call *call, int way, unsigned nth)
{
	const size_t blocks = shortage_blocks();

	if (way == SHORTAGE)
		return;
	require_ne(attempt(scene, call, way, nth), 0);
	require_eq(shortage_blocks(), blocks);
}

/* Returns whether the call failed. */
static bool try_failing(const struct call *call, int way, unsigned nth)
{
	const size_t blocks = shortage_blocks();
	struct scene scene;
	struct state before;
	char how[64];
	int err;

	snprintf(how, sizeof(how), "way %d, failure %u", way, nth);
	open_scene(&scene, call);
	before = state_of(&scene);
	err = attempt(&scene, call, way, nth);
	if (err) {
		rig_require_fails(how, 0, "the call", err, -err);
		require_no_pile(&scene, call, way, nth);
		require_unchanged(&scene, &before, how);
		require_success(&scene, call);
	}
	if (call->makes_instance)
		require_ok(ibal_close(scene.made.al, PATIENCE_MS));
	require_ok(ibal_close(scene.al, PATIENCE_MS));
	require_msg(!nth || shortage_blocks() == blocks, "%s: memory leaked", how);
	return err != 0;
}

static void sweep_call(struct call call)
{
	static const int ways[] = { SHORTAGE, IBAL_SOFT_CREATE, IBAL_SOFT_REGISTER,
				    IBAL_SOFT_MODIFY, IBAL_SOFT_POST_RECV };
	const size_t way_count = strncmp(rig_device_name(), "soft", 4) ? 1 : ARRAY_SIZE(ways);
	unsigned failures = 0;

	/* The process's tables, and librdmacm's descriptors, come with the first use. */
	require(!try_failing(&call, BAD_ARGUMENT, 0));
	for (int bad = 1; bad <= call.bad_arguments; bad++)
		require_msg(try_failing(&call, BAD_ARGUMENT, (unsigned)bad),
			    "bad argument %d was accepted", bad);
	for (size_t i = 0; i < way_count; i++)
		for (unsigned nth = 1; try_failing(&call, ways[i], nth); nth++)
			failures++;
	require_gt(failures, 0);
}

/* Every object's first bad argument. */
static struct ibal_obj_attr obj_attr(const struct scene *scene, int bad)
{
	struct ibal_obj_attr attr = scene->obj;

	attr.owner = bad == 1 ? scene->stale : 0;
	return attr;
}

static int make_instance(struct scene *scene, int bad)
{
	const struct ibal_attr attr = { .obj = scene->obj, .threads = bad ? UINT32_MAX : 2 };

	return ibal_open(&attr, &scene->made.al);
}

TEST(a_failed_open_changes_nothing)
{
	sweep_call(
		(struct call){ .make = make_instance, .bad_arguments = 1, .makes_instance = true });
}

static int make_object(struct scene *scene, int bad)
{
	const struct ibal_obj_attr attr = obj_attr(scene, bad);

	return ibal_obj_create(bad == 2 ? scene->stale : scene->qp.obj, &attr, &scene->made.obj);
}

TEST(a_failed_obj_create_changes_nothing)
{
	sweep_call((struct call){ .make = make_object, .bad_arguments = 2 });
}

static int make_dev(struct scene *scene, int bad)
{
	const struct ibal_dev_attr attr = { .obj = obj_attr(scene, bad) };
	const char *names[] = { rig_device_name(), rig_device_name(), "soft:no-such-word" };

	return ibal_dev_open(scene->al, names[bad], &attr, &scene->made.dev);
}

TEST(a_failed_dev_open_changes_nothing)
{
	sweep_call((struct call){ .make = make_dev, .bad_arguments = 2 });
}

static void on_change(ibal_obj_t watch, const struct ibal_dev_info *info, bool present,
		      void *context)
{
	(void)watch;
	(void)info;
	(void)present;
	on_callback(context);
}

static int make_watch(struct scene *scene, int bad)
{
	const struct ibal_dev_watch_attr attr = { obj_attr(scene, bad),
						  bad == 2 ? NULL : on_change };

	return ibal_dev_watch(scene->al, &attr, &scene->made.obj);
}

TEST(a_failed_dev_watch_changes_nothing)
{
	sweep_call((struct call){ .make = make_watch, .bad_arguments = 2 });
}

static int make_pd(struct scene *scene, int bad)
{
	const struct ibal_obj_attr attr = obj_attr(scene, bad);

	return ibal_pd_create(bad == 2 ? (ibal_dev_t){ scene->cq.obj } : scene->dev, &attr,
			      &scene->made.pd);
}

TEST(a_failed_pd_create_changes_nothing)
{
	sweep_call((struct call){ .make = make_pd, .bad_arguments = 2 });
}

static int make_mw(struct scene *scene, int bad)
{
	const struct ibal_obj_attr attr = obj_attr(scene, bad);

	return ibal_mw_create(scene->qp, bad == 2 ? (ibal_mr_t){ scene->cq.obj } : scene->mr, &attr,
			      &scene->made.mw);
}

TEST(a_failed_mw_create_changes_nothing)
{
	struct rig *rig = rig_open(NULL);

	rig_need(rig, IBAL_DEV_INVALIDATE, "memory windows");
	rig_close(rig);
	sweep_call((struct call){ .make = make_mw, .bad_arguments = 2 });
}

static int make_mr(struct scene *scene, int bad)
{
	const struct ibal_mr_attr attr = {
		.obj = obj_attr(scene, bad),
		.addr = bad == 2 ? (void *)4096 : scene->memory,
		.length = sizeof(scene->memory),
		.access = bad == 3 ? IBV_ACCESS_REMOTE_WRITE : RIG_ACCESS,
	};

	return ibal_mr_create(scene->pd, &attr, &scene->made.mr);
}

TEST(a_failed_mr_create_changes_nothing)
{
	sweep_call((struct call){ .make = make_mr, .bad_arguments = 3 });
}

static int make_mr_with_iova(struct scene *scene, int bad)
{
	const struct ibal_mr_attr attr = { .obj = obj_attr(scene, bad),
					   .addr = scene->memory,
					   .length = sizeof(scene->memory) };
	const uint64_t iova = (uintptr_t)scene->memory + (UINT64_C(1) << 60);

	return ibal_mr_create_iova(scene->pd, &attr, iova + (bad == 2), &scene->made.mr);
}

static int make_mr_of_dmabuf(struct scene *scene, int bad)
{
	const struct ibal_mr_attr attr = { .obj = obj_attr(scene, bad), .length = 4096 };
	const int fd = memfd_create("dma-buf", MFD_CLOEXEC);
	int err;

	require_eq(ftruncate(fd, 4096), 0);
	err = ibal_mr_create_dmabuf(scene->pd, &attr, bad == 2 ? -1 : fd, bad == 3 ? 4096 : 0, 0,
				    &scene->made.mr);
	close(fd);
	return err;
}

TEST(a_failed_mr_create_iova_changes_nothing)
{
	if (!strncmp(rig_device_name(), "siw", 3))
		test_skip("siw ignores an iova");
	sweep_call((struct call){ .make = make_mr_with_iova, .bad_arguments = 2 });
}

static int make_cq(struct scene *scene, int bad)
{
	const struct ibal_cq_attr attr = { .obj = obj_attr(scene, bad),
					   .size = bad == 2 ? UINT32_MAX : 0,
					   .comp_vector = bad == 3 ? -1 : 0 };

	return ibal_cq_create(scene->dev, &attr, &scene->made.cq);
}

TEST(a_failed_cq_create_changes_nothing)
{
	sweep_call((struct call){ .make = make_cq, .bad_arguments = 3 });
}

static int make_srq(struct scene *scene, int bad)
{
	const struct ibal_srq_attr attr = { .obj = obj_attr(scene, bad),
					    .cap.max_wr = bad == 2 ? UINT32_MAX : 0,
					    .cap.max_sge = bad == 3 ? UINT32_MAX : 0 };

	return ibal_srq_create(scene->pd, &attr, &scene->made.srq);
}

TEST(a_failed_srq_create_changes_nothing)
{
	sweep_call((struct call){ .make = make_srq, .bad_arguments = 3 });
}

static int make_qp_on(struct scene *scene, int bad, ibal_srq_t srq)
{
	const struct ibal_qp_attr attr = {
		.obj = obj_attr(scene, bad),
		.send_cq = scene->cq,
		.recv_cq = { bad == 2 ? scene->pd.obj : 0 },
		.srq = srq,
		.cap.max_send_wr = bad == 3 ? UINT32_MAX : 0,
		.port = bad == 4 ? 99 : 0,
		.path = { .set = bad == 5 ? IBAL_PATH_RETRY_COUNT : 0, .retry_count = 99 },
		.type = scene->type,
	};

	return ibal_qp_create(scene->pd, &attr, &scene->made.qp);
}

static int make_qp(struct scene *scene, int bad)
{
	return make_qp_on(scene, bad, (ibal_srq_t){ 0 });
}

static int make_qp_on_srq(struct scene *scene, int bad)
{
	return make_qp_on(scene, bad, scene->srq);
}

TEST(a_failed_qp_create_changes_nothing)
{
	sweep_call((struct call){ .make = make_qp, .bad_arguments = 5 });
	sweep_call((struct call){ .make = make_qp_on_srq, .bad_arguments = 5 });
}

static int make_ah(struct scene *scene, int bad)
{
	const struct ibal_obj_attr attr = obj_attr(scene, bad);
	struct ibal_qp_addr addr;
	const int err = ibal_qp_get_addr(scene->qp, &addr);

	addr.bytes[0] ^= bad == 2;
	return err ? err : ibal_ah_create_from_addr(scene->qp, &addr, &attr, &scene->made.ah);
}

static int make_mcast(struct scene *scene, int bad)
{
	const struct sockaddr_in group = { .sin_family = AF_INET,
					   .sin_addr.s_addr =
						   htonl(239U << 24 | (uint32_t)getpid()) };
	const struct ibal_mcast_attr attr = {
		.obj = obj_attr(scene, bad),
		.address = (const struct sockaddr *)(bad == 2 ? &scene->own : &group),
	};

	return ibal_mcast_join(scene->qp, &attr, &scene->made.mcast);
}

TEST(a_failed_create_of_a_ud_or_uc_qp_an_ah_or_a_membership_changes_nothing)
{
	if (MODEL(model_step) || !strncmp(rig_device_name(), "siw", 3))
		test_skip("%s has only RC QPs", rig_device_name());
	sweep_call((struct call){ .make = make_qp, .bad_arguments = 5, .type = IBV_QPT_UC });
	sweep_call((struct call){ .make = make_qp, .bad_arguments = 5, .type = IBV_QPT_UD });
	sweep_call((struct call){ .make = make_qp_on_srq, .type = IBV_QPT_UD });
	sweep_call((struct call){ .make = make_ah, .bad_arguments = 2, .needs_ud = true });
	sweep_call((struct call){ .make = make_mcast, .bad_arguments = 2, .needs_ud = true });
}

static struct ibv_cq_ex *create_native_cq(struct ibv_context *device,
					  struct ibv_cq_init_attr_ex *attr, void *context)
{
	attr->cqe = ((const struct scene *)context)->spoils_native ? 1 : attr->cqe;
	return shortage_strikes("create_native", ENOMEM) ? NULL : ibv_create_cq_ex(device, attr);
}

static struct ibv_qp *create_native_qp(struct ibv_context *device, struct ibv_qp_init_attr_ex *attr,
				       void *context)
{
	attr->sq_sig_all = ((const struct scene *)context)->spoils_native;
	return ibv_create_qp_ex(device, attr);
}

static int make_cq_by_hook(struct scene *scene, int bad)
{
	const struct ibal_cq_attr attr = { .obj = obj_attr(scene, bad),
					   .single_threaded = true,
					   .create_native = create_native_cq };

	scene->spoils_native = bad == 2;
	return ibal_cq_create(scene->dev, &attr, &scene->made.cq);
}

static int make_qp_by_hook(struct scene *scene, int bad)
{
	const struct ibal_qp_attr attr = { .obj = obj_attr(scene, bad),
					   .send_cq = scene->cq,
					   .srq = scene->srq,
					   .create_native = create_native_qp };

	scene->spoils_native = bad == 2;
	return ibal_qp_create(scene->pd, &attr, &scene->made.qp);
}

TEST(on_mlx5_a_failed_create_by_a_hook_or_of_a_dmabuf_changes_nothing)
{
	if (!MODEL(model_step))
		test_skip("it needs the mlx5 model: run it with tests/mlx5/run");
	sweep_call((struct call){ .make = make_cq_by_hook, .bad_arguments = 2 });
	sweep_call((struct call){ .make = make_qp_by_hook, .bad_arguments = 2 });
	sweep_call((struct call){ .make = make_mr_of_dmabuf, .bad_arguments = 3 });
}

static int make_pool_in_memory(struct scene *scene, int bad)
{
	const struct ibal_pool_attr attr = { .obj = obj_attr(scene, bad),
					     .buffer_size = 512,
					     .min_posted = bad == 2 ? 100 : 2,
					     .header_size = 64,
					     .memory = scene->memory + (bad == 3),
					     .memory_size = sizeof(scene->memory) - 1 };

	return ibal_pool_create(scene->pd, &attr, &scene->made.pool);
}

static int make_pool(struct scene *scene, int bad)
{
	const struct ibal_pool_attr attr = { .obj = obj_attr(scene, bad),
					     .buffers = bad == 2 ? UINT32_MAX : 4 };

	return ibal_pool_create(scene->pd, &attr, &scene->made.pool);
}

TEST(a_failed_pool_create_changes_nothing)
{
	sweep_call((struct call){ .make = make_pool, .bad_arguments = 2 });
	sweep_call((struct call){ .make = make_pool_in_memory, .bad_arguments = 3 });
}

static int make_listener(struct scene *scene, int bad)
{
	const struct ibal_listener_attr attr = {
		.obj = obj_attr(scene, bad),
		.address = bad == 2 ? (const struct sockaddr *)&scene->address /* in use */
				    : (const struct sockaddr *)&scene->own,
		.backlog = bad == 3 ? -1 : 0,
		.on_request = on_request,
	};

	return ibal_listener_create(bad == 4 ? scene->pd.obj : scene->al.obj, &attr,
				    &scene->made.listener);
}

TEST(a_failed_listener_create_changes_nothing)
{
	sweep_call((struct call){ .make = make_listener, .bad_arguments = 4 });
}

/* Bad arguments from 2 to 4. */
static struct ibal_conn_attr conn_attr(const struct scene *scene, int bad)
{
	static const struct sockaddr_in6 other_family = { .sin6_family = AF_INET6 };

	return (struct ibal_conn_attr){
		.private_data = bad == 2 ? NULL : scene->memory,
		.private_data_len = bad == 3 ? sizeof(scene->memory) : 1,
		.source = bad == 4 ? (const struct sockaddr *)&other_family : NULL,
	};
}

/* Port 0 names no peer. */
static const struct sockaddr *peer_address(const struct scene *scene, bool bad)
{
	return bad ? (const struct sockaddr *)&scene->own
		   : (const struct sockaddr *)&scene->address;
}

static int connect_qp(struct scene *scene, int bad)
{
	const struct ibal_conn_attr attr = conn_attr(scene, bad);

	return ibal_qp_connect(scene->qp, peer_address(scene, bad == 1), &attr);
}

TEST(a_failed_qp_connect_changes_nothing)
{
	sweep_call((struct call){ .make = connect_qp, .bad_arguments = 4, .connects = true });
}

static int accept_qp(struct scene *scene, int bad)
{
	const struct ibal_conn_attr attr = conn_attr(scene, bad);

	return ibal_qp_accept(bad == 1 ? (ibal_qp_t){ scene->stale } : scene->qp, scene->request,
			      &attr);
}

TEST(a_failed_qp_accept_changes_nothing)
{
	sweep_call((struct call){ .make = accept_qp, .bad_arguments = 3, .takes_request = true });
}

/* A failure from here on does not fail the call, so only the scene's own shortage applies. */
static int prepare(ibal_qp_t qp, void *context)
{
	const struct scene *scene = context;

	(void)qp;
	shortage_plan(scene->shortage, true);
	return 0;
}

static int accept_with_new_qp(struct scene *scene, int bad)
{
	const struct ibal_conn_attr attr = conn_attr(scene, bad == 4 ? 0 : bad);
	const struct ibal_qp_attr qp_attr = { .obj = obj_attr(scene, bad),
					      .send_cq = scene->cq,
					      .port = bad == 4 ? 99 : 0,
					      .on_event = on_event };

	return ibal_connreq_accept(scene->request,
				   bad == 5 ? (ibal_pd_t){ scene->cq.obj } : scene->pd,
				   bad == 6 ? NULL : &qp_attr, prepare, &attr);
}

TEST(a_failed_connreq_accept_changes_nothing)
{
	sweep_call((struct call){
		.make = accept_with_new_qp, .bad_arguments = 6, .takes_request = true });
}

/* The QP must end, or connect after all. Returns whether the shortage struck. */
static bool accept_in_shortage(size_t nth, unsigned *ended)
{
	const size_t blocks = shortage_blocks();
	struct scene scene;
	bool struck;
	int err;

	open_scene(&scene, &(struct call){ .takes_request = true });
	scene.shortage = nth;
	err = accept_with_new_qp(&scene, 0);
	struck = shortage_struck();
	shortage_plan(0, true);
	require_ok(err);
	require_fails(ibal_connreq_reject(scene.request, NULL), ESTALE);
	while (!scene.ended && !scene.connected)
		require_ge(ibal_progress(scene.al, 1), 0);
	*ended += scene.ended == -ENOMEM && !scene.connected;
	require_ok(ibal_close(scene.al, PATIENCE_MS));
	require_msg(!nth || shortage_blocks() == blocks, "shortage %zu: memory leaked", nth);
	return struck;
}

TEST(a_shortage_after_connreq_accept_has_made_its_qp_ends_that_qp)
{
	unsigned ended = 0;
	size_t nth = 1;

	/* The process's tables come with the first use. */
	require(!accept_in_shortage(0, &ended));
	while (accept_in_shortage(nth, &ended))
		nth++;
	require_gt(ended, 0);
}

/* Bad arguments from 1 to 7, of which the fourth is bad only for a connect. */
static struct ibal_stream_attr stream_attr(const struct scene *scene, int bad)
{
	return (struct ibal_stream_attr){
		.obj = obj_attr(scene, bad),
		.conn = conn_attr(scene, bad),
		.on_event = on_event,
		.window = bad == 5 ? 1000 : 0,
		.port = bad == 6 ? 99 : 0,
		.path = { .set = bad == 7 ? IBAL_PATH_RETRY_COUNT : 0, .retry_count = 99 },
	};
}

static int connect_stream(struct scene *scene, int bad)
{
	const struct ibal_stream_attr attr = stream_attr(scene, bad);

	return ibal_stream_connect(scene->pd, bad == 8 ? NULL : peer_address(scene, bad == 9),
				   &attr, &scene->made.stream);
}

TEST_WITH_TIMEOUT(a_failed_stream_connect_changes_nothing, 60)
{
	sweep_call((struct call){ .make = connect_stream, .bad_arguments = 9, .connects = true });
}

static int accept_stream(struct scene *scene, int bad)
{
	const struct ibal_stream_attr attr = stream_attr(scene, bad);

	return ibal_stream_accept(bad == 4 ? (ibal_pd_t){ scene->cq.obj } : scene->pd,
				  scene->request, &attr, &scene->made.stream);
}

TEST_WITH_TIMEOUT(a_failed_stream_accept_changes_nothing, 60)
{
	sweep_call(
		(struct call){ .make = accept_stream, .bad_arguments = 7, .takes_request = true });
}
