/*
 * A listener reads a removal after the device has come back. rxe and siw cannot come back while
 * an id still holds them, so the linker puts these functions between the library and rdma-core.
 */
#include <rdma/rdma_cma.h>

#include "tests/contract/cm_rig.h"

#define PRESENT_INDEX 8
#define EARLIER_INDEX 7

__typeof__(ibv_get_device_index) __wrap_ibv_get_device_index;
__typeof__(rdma_listen) __real_rdma_listen, __wrap_rdma_listen;
__typeof__(rdma_get_cm_event) __real_rdma_get_cm_event, __wrap_rdma_get_cm_event;
__typeof__(rdma_ack_cm_event) __real_rdma_ack_cm_event, __wrap_rdma_ack_cm_event;

static struct rdma_cm_id *listening;
static unsigned listens;

/* The event, and the id's device as it was before the removal. */
static struct {
	bool due;
	int index;
	struct ibv_device device;
	struct ibv_context context;
	struct rdma_cm_event event;
} removal;

int __wrap_ibv_get_device_index(struct ibv_device *device)
{
	return device == &removal.device ? removal.index : PRESENT_INDEX;
}

int __wrap_rdma_listen(struct rdma_cm_id *id, int backlog)
{
	listening = id;
	listens++;
	return __real_rdma_listen(id, backlog);
}

int __wrap_rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event)
{
	if (!removal.due || channel != listening->channel)
		return __real_rdma_get_cm_event(channel, event);
	removal.due = false;
	removal.device = *listening->verbs->device;
	removal.context.device = &removal.device;
	listening->verbs = &removal.context;
	removal.event.id = listening;
	removal.event.event = RDMA_CM_EVENT_DEVICE_REMOVAL;
	*event = &removal.event;
	return 0;
}

int __wrap_rdma_ack_cm_event(struct rdma_cm_event *event)
{
	return event == &removal.event ? 0 : __real_rdma_ack_cm_event(event);
}

static struct host *listen_and_read_removal(struct rig *rig, int index)
{
	struct host *host;

	need_that(rig, !is_soft(rig), "a verbs device");
	host = host_open_in(rig, rig->al.obj, NULL);
	removal.index = index;
	removal.due = true;
	/* Its request makes the channel readable, and goes with the listening id. */
	require_ne(await_end(dial(rig, host, NULL)), 0);
	require(!removal.due);
	rig_settle();
	return host;
}

TEST(a_listener_that_reads_a_removal_late_serves_the_device_that_has_come_back)
{
	struct rig *rig = rig_open(NULL);
	struct host *host = listen_and_read_removal(rig, EARLIER_INDEX);
	struct pair pair;

	require_eq(rig->dev_watch->counts[IBAL_EVENT_DEVICE_LOST], 0);
	require_eq(listens, 2);
	pair = connect_to(rig, host);
	rig_exchange(pair.a, pair.b);
	rig_close(rig);
}

TEST(a_listener_that_reads_the_removal_of_the_open_device_declares_it_lost)
{
	struct rig *rig = rig_open(NULL);

	listen_and_read_removal(rig, PRESENT_INDEX);
	require_eq(rig->dev_watch->counts[IBAL_EVENT_DEVICE_LOST], 1);
	require_eq(listens, 1);
	rig_close(rig);
}
