/*
 * Between the two steps of a removal every command gives EIO, and the adapter still writes to
 * memory. Nothing that it can reach may come back to the user until the second step. "runs" has
 * these tests with and without RDMAV_ALLOW_DISASSOC_DESTROY, which hides the EIO of a destroy.
 */
#include "tests/mlx5/fixture.h"

#include <ibal/class.h>

/* Longer than the library gives a device to flush. */
#define WATCH_NS 700000000
/* Too long to arrive inside the completion. */
#define LENGTH 128

static void watch_for_a_while(void)
{
	for (const uint64_t end = ibal_now() + WATCH_NS; ibal_now() < end;)
		rig_step();
}

static void require_still_written(struct end *end, const struct buffer *buffer)
{
	uint8_t message[LENGTH];

	fill(message, LENGTH, 1);
	end->unchecked = true;
	require(MODEL(model_deliver)(end->qp_num, message, LENGTH));
	require(!memcmp(buffer->bytes, message, LENGTH));
}

static void begin_removal_and_notice_it(struct rig *rig)
{
	struct ibv_device_attr attr;

	MODEL(model_begin_removal)();
	require_fails(ibal_dev_query(rig->dev, &attr), ENODEV);
	await_event(rig->dev_watch, IBAL_EVENT_DEVICE_LOST);
}

/* No thread plays the adapter, since libmlx5 can free the rings of an idle QP under it. */
static struct rig *open_rig(void)
{
	require_eq(setenv("MODEL_STEPPED", "1", 1), 0);
	return model_rig();
}

TEST(a_qp_of_a_device_that_is_being_removed_keeps_its_requests)
{
	struct rig *rig = open_rig();
	struct buffer *buffer = rig_buffer(rig, LENGTH);
	struct end *end = rig_pair(rig, NULL).a;

	recv_into(end, buffer, 0, LENGTH);
	begin_removal_and_notice_it(rig);
	require_fails(end_recv(end, 8), ENODEV);
	watch_for_a_while();
	require_eq(end->recvs.returned, 0);
	require_still_written(end, buffer);
	MODEL(model_finish_removal)();
	require_eq(await_event(&end->watch, IBAL_EVENT_DISCONNECTED)->event.status, -ENODEV);
	require_eq(end->recvs.returned, 1);
	rig_close(rig);
}

static void destroy_during_a_removal(struct rig *rig)
{
	struct buffer *posted = rig_buffer(rig, LENGTH), *exposed = rig_buffer(rig, LENGTH);
	struct shared *shared = rig_srq(rig, NULL);
	struct end *end = rig_pair(rig, NULL).a;
	struct end *sharer = rig_pair(rig, &(struct ibal_qp_attr){ .srq = shared->srq }).a;
	struct end *idle = rig_qp(rig, NULL);
	char *dump;

	recv_into(end, posted, 0, LENGTH);
	require_ok(shared_recv(shared, 0, LENGTH));
	MODEL(model_begin_removal)();
	require_ok(ibal_destroy(rig->dev.obj));
	watch_for_a_while();
	require_eq(end->recvs.returned + shared->reclaims.returned, 0);
	require(!end->watch.destroyed && !sharer->watch.destroyed && !idle->watch.destroyed);
	/* No request names this one, but a peer can still write to it. */
	require(!exposed->watch.destroyed && !posted->watch.destroyed);
	require_still_written(end, posted);
	dump = rig_dump(rig->dev.obj, IBAL_DUMP_TEXT);
	require_contains(dump, "the kernel to finish removing the device");
	free(dump);

	MODEL(model_finish_removal)();
	await_destroyed(rig->dev_watch);
	require_eq(end->recvs.returned + shared->reclaims.returned, 2);
	rig_close(rig);
}

TEST(a_destroy_that_gives_eio_waits_for_the_end_of_the_removal)
{
	destroy_during_a_removal(open_rig());
}

TEST(teardown_on_an_adopted_context_finishes_though_the_host_feeds_no_event)
{
	struct rig *host = open_rig(), *guest = rig_open(NULL);
	struct ibal_dev_attr attr = { 0 };

	/* The host's instance reads the context's events, and passes none on. */
	guest->dev_watch = guest->pd_watch = rig_watch(guest, sizeof(struct watch), &attr.obj);
	require_ok(ibal_dev_adopt(guest->al, ibal_dev_native(host->dev), &attr, &guest->dev));
	guest->dev_watch->obj = guest->dev.obj;
	require_ok(ibal_pd_create(guest->dev, NULL, &guest->pd));
	guest->queue = rig_cq(guest, NULL);
	guest->mem = rig_buffer(guest, RIG_MEM_SIZE);
	destroy_during_a_removal(guest);
	rig_close(host);
}
