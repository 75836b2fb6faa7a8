/* A CQ in an event loop of its own. */
#include "tests/contract/common.h"

#include <fcntl.h>
#include <ibal/cm.h>
#include <poll.h>

struct scene {
	struct rig *rig;
	struct queue *queue;
	struct pair pair; /* only b is on that queue */
	int fd;
};

static bool is_readable(int fd, int timeout_ms)
{
	struct pollfd polled = { fd, POLLIN, 0 };

	return poll(&polled, 1, timeout_ms) == 1;
}

static struct scene scene_in(struct rig *rig, bool single_threaded)
{
	const struct ibal_cq_attr attr = { .mode = IBAL_CQ_MANUAL,
					   .single_threaded = single_threaded };
	struct scene scene = { .rig = rig, .queue = rig_cq(rig, &attr) };

	scene.pair.a = rig_qp(rig, NULL);
	scene.pair.b = rig_qp(rig, &(struct ibal_qp_attr){ .send_cq = scene.queue->cq,
							   .recv_cq = scene.queue->cq });
	rig_join(scene.pair.a, scene.pair.b);
	rig_settle();
	scene.queue->by_hand = true;
	return scene;
}

static struct scene scene_with_fd(bool single_threaded)
{
	struct scene scene = scene_in(rig_open(NULL), single_threaded);

	scene.fd = ibal_cq_fd(scene.queue->cq);
	require_ge(scene.fd, 0);
	return scene;
}

/* A lost wake-up is a hang. */
static int process_when_readable(const struct scene *scene, int budget)
{
	while (!is_readable(scene->fd, 0))
		rig_step();
	return ibal_cq_process(scene->queue->cq, budget);
}

static void await_recvs(const struct scene *scene, size_t count, int budget)
{
	while (scene->pair.b->recvs.returned < count)
		require_ge(process_when_readable(scene, budget), 0);
}

/* A device's event may come after the poll that found its completion. */
static void require_falls_quiet(const struct scene *scene)
{
	for (int i = 0; i < 3 && is_readable(scene->fd, 0); i++)
		require_eq(ibal_cq_process(scene->queue->cq, 8), 0);
	require(!is_readable(scene->fd, 0));
}

TEST(a_cqs_descriptor_is_readable_for_each_completion_and_not_between_them)
{
	for (int single_threaded = 0; single_threaded < 2; single_threaded++) {
		const struct scene scene = scene_with_fd(single_threaded);

		require(!is_readable(scene.fd, 0));
		require_eq(ibal_cq_fd(scene.queue->cq), scene.fd);
		require(fcntl(scene.fd, F_GETFD) & FD_CLOEXEC);
		for (size_t i = 1; i <= 20; i++) {
			post_recvs(scene.pair.b, 1);
			post_sends(scene.pair.a, 1);
			await_recvs(&scene, i, 8);
			require_falls_quiet(&scene);
		}
		rig_close(scene.rig);
	}
}

TEST(a_cqs_descriptor_stays_readable_while_the_budget_leaves_work)
{
	const struct scene scene = scene_with_fd(false);

	post_recvs(scene.pair.b, 40);
	post_sends(scene.pair.a, 40);
	await_send(scene.pair.a, 39);
	await_recvs(&scene, 40, 1);
	require_falls_quiet(&scene);
	rig_close(scene.rig);
}

TEST(a_cqs_descriptor_tells_of_work_from_before_it_was_asked_for)
{
	struct scene scene = scene_in(rig_open(NULL), false);

	post_recvs(scene.pair.b, 1);
	post_sends(scene.pair.a, 1);
	await_send(scene.pair.a, 0);
	scene.fd = ibal_cq_fd(scene.queue->cq);
	await_recvs(&scene, 1, 8);
	rig_close(scene.rig);
}

TEST(a_cqs_descriptor_tells_of_results_that_another_thread_has_polled_and_of_events)
{
	const struct scene scene = scene_with_fd(false);
	struct end *idle = rig_qp(scene.rig, &(struct ibal_qp_attr){ .send_cq = scene.queue->cq,
								     .recv_cq = scene.queue->cq });

	require_ok(ibal_qp_disconnect(idle->qp));
	while (!idle->watch.counts[IBAL_EVENT_DISCONNECTED])
		require_eq(process_when_readable(&scene, 8), 0);
	require_falls_quiet(&scene);

	post_recvs(scene.pair.b, 3);
	require_ok(ibal_qp_disconnect(scene.pair.b->qp));
	while (!scene.pair.b->watch.counts[IBAL_EVENT_DISCONNECTED])
		require_ge(process_when_readable(&scene, 8), 0);
	require_eq(scene.pair.b->recvs.returned, 3);
	require_falls_quiet(&scene);
	rig_close(scene.rig);
}

TEST(a_cqs_descriptor_wakes_with_no_help_from_the_dispatcher)
{
	const struct scene scene = scene_with_fd(false);

	if (!strncmp(rig_device_name(), "soft", 4) && getenv("IBAL_TEST_JOIN"))
		test_skip("the dispatcher reads the soft device's sockets");
	for (size_t i = 1; i <= 5; i++) {
		post_recvs(scene.pair.b, 1);
		post_sends(scene.pair.a, 1);
		while (scene.pair.b->recvs.returned < i) {
			require(is_readable(scene.fd, -1));
			require_ge(ibal_cq_process(scene.queue->cq, 8), 0);
		}
	}
	rig_close(scene.rig);
}

TEST(a_cq_beyond_those_with_channels_of_their_own_has_a_descriptor_too)
{
	struct rig *rig = rig_open(NULL);
	struct scene scene;

	for (int i = 0; i < 128; i++)
		rig_cq(rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_MANUAL, .size = 1 })->by_hand =
			true;
	scene = scene_in(rig, false);
	scene.fd = ibal_cq_fd(scene.queue->cq);
	for (size_t i = 1; i <= 3; i++) {
		post_recvs(scene.pair.b, 1);
		post_sends(scene.pair.a, 1);
		await_recvs(&scene, i, 8);
	}
	rig_close(rig);
}

TEST(only_a_live_manual_cq_has_a_descriptor)
{
	struct rig *rig = rig_open(NULL);
	struct queue *manual = rig_cq(rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_MANUAL });

	require_fails(ibal_cq_fd(rig->queue->cq), EINVAL);
	require_fails(ibal_cq_fd(rig_cq(rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_POLL })->cq),
		      EINVAL);
	require_fails(ibal_cq_fd((ibal_cq_t){ rig->pd.obj }), EBADF);
	rig_destroy(&manual->watch);
	require_fails(ibal_cq_fd(manual->cq), ESTALE);
	rig_close(rig);
}
