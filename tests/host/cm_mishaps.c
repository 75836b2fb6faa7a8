/* What rdma_cm does when a packet is lost, a close is slow, or the credentials have changed. */
#include <dirent.h>
#include <rdma/rdma_cma.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/contract/cm_rig.h"
#include "tests/contract/common.h"

#define CXGB4 0x1425
#define IRDMA 0x8086

__typeof__(ibv_query_device) __real_ibv_query_device, __wrap_ibv_query_device;
__typeof__(ibv_modify_qp) __real_ibv_modify_qp, __wrap_ibv_modify_qp;
__typeof__(ibv_destroy_qp) __real_ibv_destroy_qp, __wrap_ibv_destroy_qp;
__typeof__(rdma_establish) __real_rdma_establish, __wrap_rdma_establish;
__typeof__(rdma_init_qp_attr) __real_rdma_init_qp_attr, __wrap_rdma_init_qp_attr;
__typeof__(rdma_notify) __real_rdma_notify, __wrap_rdma_notify;
__typeof__(rdma_disconnect) __real_rdma_disconnect, __wrap_rdma_disconnect;
__typeof__(rdma_get_cm_event) __real_rdma_get_cm_event, __wrap_rdma_get_cm_event;

static uint32_t vendor_id; /* in place of the device's own */
static bool lose_ready_to_use;
static bool slow_notice; /* the kernel's worker is late in acting on rdma_notify() */
static uint16_t route_pkey_index;
static unsigned disconnects;
/* The next disconnect of this QP's stays unfinished, for as long as this is set. */
static const struct ibv_qp *slow_qp;
static const struct rdma_event_channel *slow_channel;

int __wrap_ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
	const int err = __real_ibv_query_device(context, device_attr);

	if (vendor_id)
		device_attr->vendor_id = vendor_id;
	return err;
}

int __wrap_ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
	require_msg(qp != slow_qp, "irdma would reset the connection");
	return __real_ibv_modify_qp(qp, attr, attr_mask);
}

int __wrap_ibv_destroy_qp(struct ibv_qp *qp)
{
	require_msg(qp != slow_qp, "cxgb4 would block");
	return __real_ibv_destroy_qp(qp);
}

int __wrap_rdma_establish(struct rdma_cm_id *id)
{
	return lose_ready_to_use ? 0 : __real_rdma_establish(id);
}

int __wrap_rdma_notify(struct rdma_cm_id *id, enum ibv_event_type event)
{
	if (slow_notice)
		slow_channel = id->channel;
	return __real_rdma_notify(id, event);
}

int __wrap_rdma_disconnect(struct rdma_cm_id *id)
{
	require_msg(!slow_notice || id->channel != slow_channel, "the id's destroy would block");
	disconnects++;
	if (slow_qp && !slow_channel)
		slow_channel = id->channel;
	return __real_rdma_disconnect(id);
}

int __wrap_rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event)
{
	errno = EAGAIN;
	return channel == slow_channel ? -1 : __real_rdma_get_cm_event(channel, event);
}

int __wrap_rdma_init_qp_attr(struct rdma_cm_id *id, struct ibv_qp_attr *qp_attr, int *qp_attr_mask)
{
	const int err = __real_rdma_init_qp_attr(id, qp_attr, qp_attr_mask);

	qp_attr->pkey_index = route_pkey_index;
	return err;
}

static struct rig *open_roce(void)
{
	struct rig *rig = rig_open(NULL);

	need_that(rig, is_roce(rig), "InfiniBand or RoCE");
	return rig;
}

static struct rig *open_iwarp(void)
{
	struct rig *rig = rig_open(NULL);

	need_that(rig, rig_is_kernel_iwarp(rig), "an iWARP device of the kernel");
	return rig;
}

static int open_descriptors(void)
{
	DIR *folder = opendir("/proc/self/fd");
	int count = 0;

	require(folder);
	while (readdir(folder))
		count++;
	closedir(folder);
	return count;
}

/*
 * Two devices and the cable between them. The far one is IBAL_TEST_FAR_DEVICE, and has the address
 * IBAL_TEST_FAR_ADDRESS. The commands IBAL_TEST_CUT and IBAL_TEST_MEND start and stop a loss of
 * every packet.
 */
struct cable {
	struct rig *near, *far;
	struct host *host;
};

static const char *variable(const char *name)
{
	const char *value = getenv(name);

	if (!value)
		test_skip("%s is not set", name);
	return value;
}

static void run_command(const char *name)
{
	require_eq(system(variable(name)), 0); /* NOLINT(cert-env33-c) */
}

static struct cable lay_cable(void)
{
	const union address far = address_of(variable("IBAL_TEST_FAR_ADDRESS"), 0);
	struct cable cable = { .near = open_roce() };

	require_eq(setenv("IBAL_DEVICE", variable("IBAL_TEST_FAR_DEVICE"), 1), 0);
	cable.far = rig_open(NULL);
	cable.host = host_open(cable.far, &(struct ibal_listener_attr){ .address = &far.any });
	return cable;
}

static struct pair connect_across(const struct cable *cable, uint16_t source_port)
{
	const unsigned index = cable->host->count;
	union address source = own_address(cable->near);
	struct end *caller;

	set_port(&source, source_port);
	caller = dial(cable->near, cable->host, &(struct ibal_conn_attr){ .source = &source.any });
	return (struct pair){ caller,
			      pick_up(cable->far, await_request(cable->host, index), caller) };
}

static void remove_cable(const struct cable *cable)
{
	rig_close(cable->near);
	rig_close(cable->far);
}

TEST(a_peer_is_told_of_a_destroy_though_the_first_disconnect_request_is_lost)
{
	const struct cable cable = lay_cable();
	const struct pair pairs[] = { connect_across(&cable, 0), connect_across(&cable, 0) };
	const int descriptors = open_descriptors();

	run_command("IBAL_TEST_CUT");
	rig_destroy(&pairs[0].a->watch);
	rig_destroy(&pairs[1].b->watch);
	step_for(200);
	run_command("IBAL_TEST_MEND");
	require_eq(pairs[0].b->watch.counts[IBAL_EVENT_DISCONNECTED], 0);
	require_eq(await_end(pairs[0].b), 0);
	require_eq(await_end(pairs[1].a), 0);
	/* The answers end the lingering, and each of the four ends had a descriptor. */
	while (open_descriptors() > descriptors - 4)
		rig_step();
	remove_cable(&cable);
}

TEST(unanswered_disconnects_share_one_descriptor_and_end_with_their_device)
{
	const struct cable cable = lay_cable();
	struct pair pairs[4];
	int descriptors;

	for (size_t i = 0; i < ARRAY_SIZE(pairs); i++)
		pairs[i] = connect_across(&cable, 0);
	descriptors = open_descriptors();
	run_command("IBAL_TEST_CUT");
	for (size_t i = 0; i < ARRAY_SIZE(pairs); i++)
		rig_destroy(&pairs[i].a->watch);
	require_eq(open_descriptors(), descriptors - (int)ARRAY_SIZE(pairs) + 1);
	remove_cable(&cable);
	run_command("IBAL_TEST_MEND");
}

TEST(a_chosen_source_port_is_free_again_though_the_disconnect_is_unanswered)
{
	const struct cable cable = lay_cable();
	const struct pair pair = connect_across(&cable, 7471);

	run_command("IBAL_TEST_CUT");
	rig_destroy(&pair.a->watch);
	run_command("IBAL_TEST_MEND");
	connect_across(&cable, 7471);
	remove_cable(&cable);
}

/* rxe raises no IBV_EVENT_COMM_EST, so there the message itself has to do. */
TEST(an_accept_finishes_at_the_first_message_though_the_ready_to_use_is_lost)
{
	struct rig *rig = open_roce();
	struct host *host = host_open(rig, NULL);
	struct end *ends[2];

	lose_ready_to_use = true;
	for (unsigned by_event = 0; by_event <= 1; by_event++) {
		struct ibv_async_event event = { .event_type = IBV_EVENT_COMM_EST };

		ends[0] = dial(rig, host, NULL);
		ends[1] = rig_qp(rig, NULL);
		post_recvs(ends[1], 1);
		require_ok(ibal_qp_accept(ends[1]->qp, await_request(host, by_event), NULL));
		await_event(&ends[0]->watch, IBAL_EVENT_CONNECTED);
		step_for(50);
		require_eq(ends[1]->watch.counts[IBAL_EVENT_CONNECTED], 0);
		event.element.qp = ibal_qp_native(ends[1]->qp);
		require_ok(by_event ? ibal_dev_feed_event(rig->dev, &event) : end_send(ends[0], 8));
		await_event(&ends[1]->watch, IBAL_EVENT_CONNECTED);
		if (!by_event)
			require_eq(await_recv(ends[1], 0)->wc.status, IBV_WC_SUCCESS);
	}
	rig_close(rig);
}

TEST(an_accept_is_not_ended_until_the_kernel_has_acted_on_rdma_notify)
{
	struct rig *rig = open_roce();
	struct host *host = host_open(rig, NULL);
	struct end *acceptor = rig_qp(rig, NULL), *caller;

	lose_ready_to_use = slow_notice = true;
	caller = dial(rig, host, NULL);
	post_recvs(acceptor, 1);
	require_ok(ibal_qp_accept(acceptor->qp, await_request(host, 0), NULL));
	await_event(&caller->watch, IBAL_EVENT_CONNECTED);
	require_ok(end_send(caller, 8));
	while (!slow_channel)
		rig_step();
	require_ok(ibal_destroy(acceptor->qp.obj));
	step_for(100);
	require(!acceptor->watch.destroyed);
	slow_channel = NULL;
	await_destroyed(&acceptor->watch);
	require_eq(disconnects, 1);
	rig_close(rig);
}

static void finish_the_close(void)
{
	slow_qp = NULL;
	slow_channel = NULL;
}

static struct pair connect_for_a_slow_close(struct rig *rig)
{
	const struct pair pair = connect_to(rig, host_open(rig, NULL));

	post_recvs(pair.a, 2);
	slow_qp = ibal_qp_native(pair.a->qp);
	return pair;
}

TEST(a_cxgb4_qp_is_destroyed_only_when_its_close_is_over)
{
	struct rig *rig;
	struct pair pair;

	vendor_id = CXGB4;
	rig = open_iwarp();
	pair = connect_for_a_slow_close(rig);
	require_ok(ibal_destroy(pair.a->qp.obj));
	/* Longer than other devices get. */
	step_for(2500);
	require(!pair.a->watch.destroyed);
	finish_the_close();
	await_destroyed(&pair.a->watch);
	rig_close(rig);
}

TEST(an_iwarp_qp_stays_out_of_the_error_state_until_its_close_is_over)
{
	struct rig *rig = open_iwarp();
	const struct pair pair = connect_for_a_slow_close(rig);

	require_ok(ibal_qp_disconnect(pair.a->qp));
	require_eq(await_end(pair.b), 0);
	step_for(200);
	finish_the_close();
	require_eq(await_end(pair.a), 0);
	require_eq(pair.a->recvs.returned, pair.a->recvs.posted);
	rig_close(rig);
}

TEST(an_iwarp_close_that_never_finishes_has_a_deadline)
{
	struct rig *rig = open_iwarp();
	const struct pair pair = connect_for_a_slow_close(rig);

	require_ok(ibal_destroy(pair.a->qp.obj));
	step_for(200);
	require(slow_channel && !pair.a->watch.destroyed);
	slow_qp = NULL;
	await_destroyed(&pair.a->watch);
	finish_the_close();
	rig_close(rig);
}

TEST(the_acceptor_sends_with_its_own_traffic_class)
{
	const struct ibal_qp_attr attr = { .path = { IBAL_PATH_TRAFFIC_CLASS,
						     .traffic_class = 96 } };
	struct rig *rig = open_roce();
	struct host *host = host_open(rig, NULL);
	struct end *acceptor = rig_qp(rig, &attr), *caller = dial(rig, host, NULL);
	struct ibv_qp_attr found;

	require_ok(ibal_qp_accept(acceptor->qp, await_request(host, 0), NULL));
	await_event(&acceptor->watch, IBAL_EVENT_CONNECTED);
	require_ok(ibal_qp_query(acceptor->qp, &found));
	require_eq(found.ah_attr.grh.traffic_class, 96);
	require_ok(ibal_qp_query(caller->qp, &found));
	require_eq(found.ah_attr.grh.traffic_class, 0);
	rig_close(rig);
}

TEST(a_connection_never_runs_in_another_partition_than_the_path_names)
{
	struct rig *rig = rig_open(&(struct ibal_attr){ .log_level = IBAL_LOG_INFO });
	struct end *end = rig_qp(rig, &(struct ibal_qp_attr){ .path.set = IBAL_PATH_PKEY_INDEX });
	struct host *host = host_open(rig, NULL);

	need_that(rig, is_roce(rig), "InfiniBand or RoCE");
	route_pkey_index = 1;
	dial(rig, host, NULL);
	require_ok(ibal_qp_accept(end->qp, await_request(host, 0), NULL));
	require_eq(await_end(end), -EHOSTUNREACH);
	while (!has_logged(rig, "another partition than path.pkey_index"))
		rig_step();
	rig_close(rig);
}

/* Any setuid gives the process new credentials, even one that changes nothing. */
TEST(a_change_of_credentials_is_named_as_the_cause_and_teardown_still_finishes)
{
	struct rig *rig = rig_open(&(struct ibal_attr){ .log_level = IBAL_LOG_INFO });
	struct host *host = host_open(rig, NULL);
	struct end *early = dial(rig, host, NULL);

	require_eq(setuid(getuid()), 0);
	require_ne(await_end(early), 0);
	dial(rig, host, NULL);
	while (!has_logged(rig, "will keep trying: permission denied; if the process has changed"))
		rig_step();
	require(has_logged(rig, "rdma_get_cm_event: permission denied; if the process has"));
	rig_close(rig);
}

TEST(on_iwarp_irdma_tells_no_read_depths_so_a_request_has_the_devices_limits)
{
	const struct ibal_path path = { IBAL_PATH_INITIATOR_DEPTH | IBAL_PATH_RESPONDER_RESOURCES,
					.initiator_depth = 8, .responder_resources = 2 };
	struct host *host;
	struct end *caller;
	struct rig *rig;

	vendor_id = IRDMA;
	rig = open_iwarp();
	host = host_open(rig, NULL);
	caller = rig_qp(rig, &(struct ibal_qp_attr){ .path = path });
	require_ok(ibal_qp_connect(caller->qp, &host->address.any, NULL));
	require_ok(ibal_connreq_reject(await_request(host, 0), NULL));
	require_eq(host->peer.initiator_depth, rig->limits.max_qp_init_rd_atom);
	require_eq(host->peer.responder_resources, rig->limits.max_qp_rd_atom);
	await_end(caller);
	rig_close(rig);
}
