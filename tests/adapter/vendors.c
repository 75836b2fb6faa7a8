/* The stand-in imitates the drivers of docs/adapters.md, and the ports that people have. */
#include <arpa/inet.h>
#include <net/if.h>
#include <sys/resource.h>

#include "tests/bench/standin.h"
#include "tests/contract/common.h"

enum vendor_id {
	BNXT_RE = 0x14e4,
	IRDMA = 0x8086,
	CXGB4 = 0x1425,
	ERDMA = 0x1ded,
	RXE = 0xffffff,
};

/* How the device differs from the plain stand-in. Each test has a process, and so a copy. */
static struct {
	uint32_t vendor_id;
	int max_sge;
	uint32_t max_send_sge, max_recv_sge;
	bool limits_inline;
	uint32_t max_inline;
	int create_error;
	uint8_t ports;
	struct {
		enum ibv_port_state state;
		bool no_lid;
	} port[3];
	bool roce;
	struct gid {
		const char *address;
		uint32_t ifindex;
		bool v1;
	} gids[8];
} device;

static unsigned resizes;
static struct ibv_qp_attr last_init, last_rtr, last_rts;
static atomic_bool destroying;
static atomic_uint polls;

__typeof__(ibv_query_device) __real_ibv_query_device, __wrap_ibv_query_device;
__typeof__(ibv_query_port) __real_ibv_query_port, __wrap_ibv_query_port;
__typeof__(_ibv_query_gid_ex) __real__ibv_query_gid_ex, __wrap__ibv_query_gid_ex;
__typeof__(ibv_create_cq) __real_ibv_create_cq, __wrap_ibv_create_cq;
__typeof__(ibv_resize_cq) __real_ibv_resize_cq, __wrap_ibv_resize_cq;
__typeof__(ibv_create_srq) __wrap_ibv_create_srq;
__typeof__(ibv_create_qp) __real_ibv_create_qp, __wrap_ibv_create_qp;
__typeof__(ibv_modify_qp) __real_ibv_modify_qp, __wrap_ibv_modify_qp;
__typeof__(ibv_destroy_qp) __real_ibv_destroy_qp, __wrap_ibv_destroy_qp;

int __wrap_ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
	const int err = __real_ibv_query_device(context, device_attr);

	device_attr->vendor_id = device.vendor_id;
	device_attr->device_cap_flags = IBV_DEVICE_MEM_WINDOW_TYPE_2B;
	device_attr->max_srq = device_attr->max_srq_wr = 1024;
	device_attr->max_srq_sge = 1;
	if (device.max_sge)
		device_attr->max_sge = device.max_sge;
	if (device.ports)
		device_attr->phys_port_cnt = device.ports;
	return err;
}

int __wrap_ibv_query_port(struct ibv_context *context, uint8_t port_num,
			  struct _compat_ibv_port_attr *port_attr)
{
	struct ibv_port_attr *attr = (struct ibv_port_attr *)port_attr;
	const int err = __real_ibv_query_port(context, 1, port_attr);

	attr->pkey_tbl_len = 4;
	if (device.port[port_num].state)
		attr->state = device.port[port_num].state;
	if (device.port[port_num].no_lid || device.roce)
		attr->lid = 0;
	if (device.roce) {
		attr->link_layer = IBV_LINK_LAYER_ETHERNET;
		attr->gid_tbl_len = ARRAY_SIZE(device.gids);
	}
	return err;
}

int __wrap__ibv_query_gid_ex(struct ibv_context *context, uint32_t port_num, uint32_t gid_index,
			     struct ibv_gid_entry *entry, uint32_t flags, size_t entry_size)
{
	const struct gid *gid = &device.gids[gid_index];

	if (!device.roce)
		return __real__ibv_query_gid_ex(context, port_num, gid_index, entry, flags,
						entry_size);
	if (!gid->address)
		return ENODATA;
	*entry = (struct ibv_gid_entry){
		.gid_index = gid_index,
		.port_num = port_num,
		.gid_type = gid->v1 ? IBV_GID_TYPE_ROCE_V1 : IBV_GID_TYPE_ROCE_V2,
		.ndev_ifindex = gid->ifindex,
	};
	require_eq(inet_pton(AF_INET6, gid->address, entry->gid.raw), 1);
	return 0;
}

struct ibv_cq *__wrap_ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
				    struct ibv_comp_channel *channel, int comp_vector)
{
	errno = device.create_error;
	return errno ? NULL : __real_ibv_create_cq(context, cqe, cq_context, channel, comp_vector);
}

int __wrap_ibv_resize_cq(struct ibv_cq *cq, int cqe)
{
	resizes++;
	return device.create_error ? device.create_error : __real_ibv_resize_cq(cq, cqe);
}

struct ibv_srq *__wrap_ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *srq_init_attr)
{
	(void)pd;
	(void)srq_init_attr;
	errno = device.create_error;
	return NULL;
}

struct ibv_qp *__wrap_ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
	const struct ibv_qp_cap *cap = &qp_init_attr->cap;

	errno = device.create_error;
	if ((device.limits_inline && cap->max_inline_data > device.max_inline) ||
	    (device.max_send_sge && cap->max_send_sge > device.max_send_sge) ||
	    (device.max_recv_sge && cap->max_recv_sge > device.max_recv_sge))
		errno = EINVAL;
	return errno ? NULL : __real_ibv_create_qp(pd, qp_init_attr);
}

int __wrap_ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
	if (attr->qp_state == IBV_QPS_INIT)
		last_init = *attr;
	else if (attr->qp_state == IBV_QPS_RTR)
		last_rtr = *attr;
	else if (attr->qp_state == IBV_QPS_RTS)
		last_rts = *attr;
	return __real_ibv_modify_qp(qp, attr, attr_mask);
}

int __wrap_ibv_destroy_qp(struct ibv_qp *qp)
{
	destroying = true;
	/* Time for a poller to come, if it can. */
	if (polls)
		nanosleep(&(struct timespec){ .tv_nsec = 20000000 }, NULL);
	destroying = false;
	return __real_ibv_destroy_qp(qp);
}

static int create_qp(struct rig *rig, struct ibal_qp_attr attr)
{
	ibal_qp_t qp;

	if (!attr.send_cq.obj)
		attr.send_cq = rig->queue->cq;
	return ibal_qp_create(rig->pd, &attr, &qp);
}

/* ---- Vendors ---- */

TEST(a_cq_of_bnxt_re_is_never_resized)
{
	struct ibal_qp_attr attr = { 0 };
	struct rig *rig;

	device.vendor_id = BNXT_RE;
	rig = rig_open(NULL);
	attr.send_cq = rig_cq(rig, &(struct ibal_cq_attr){ .size = 8 })->cq;
	require_fails(create_qp(rig, attr), ENOSPC);
	require_contains(ibal_last_error(), "use a larger CQ");
	require_eq(resizes, 0);
	rig_close(rig);
}

TEST(bnxt_re_refuses_a_local_invalidation_and_the_qp_lives)
{
	const struct ibv_send_wr wr = make_send(IBV_WR_LOCAL_INV, NULL, NULL);
	struct rig *rig = rig_open(NULL);
	struct end *end;

	require(rig->info.features & IBAL_DEV_INVALIDATE);
	rig_close(rig);
	device.vendor_id = BNXT_RE;
	rig = rig_open(NULL);
	end = rig_pair(rig, NULL).a;
	require_fails(end_post_send(end, &wr), EOPNOTSUPP);
	require_ok(end_send(end, 0));
	rig_close(rig);
}

TEST(erdma_gathers_from_six_sges_and_scatters_to_one)
{
	device.vendor_id = ERDMA;
	device.max_send_sge = 6;
	device.max_recv_sge = 1;
	/* Whichever of the two its driver reports. */
	for (device.max_sge = 1; device.max_sge <= 6; device.max_sge += 5) {
		struct rig *rig = rig_open(NULL);
		const struct ibv_qp_cap cap = qp_info(rig_qp(rig, NULL)).cap;

		require_eq(cap.max_send_sge, 4);
		require_eq(cap.max_recv_sge, 1);
		require_ok(create_qp(rig, (struct ibal_qp_attr){ .cap.max_send_sge = 6 }));
		require_fails(create_qp(rig, (struct ibal_qp_attr){ .cap.max_recv_sge = 2 }),
			      EINVAL);
		require_contains(ibal_last_error(), "cap.max_recv_sge is 2");
		rig_close(rig);
	}
}

TEST(the_default_inline_size_is_the_most_that_a_device_allows_up_to_64)
{
	struct rig *rig = rig_open(NULL);

	device.limits_inline = true;
	for (device.max_inline = 0; device.max_inline <= 96; device.max_inline += 16)
		require_eq(qp_info(rig_qp(rig, NULL)).cap.max_inline_data,
			   min_u32(device.max_inline, 64));
	device.max_inline = 48;
	require_fails(create_qp(rig, (struct ibal_qp_attr){ .cap.max_inline_data = 64 }), EINVAL);
	rig_close(rig);
}

TEST(efa_is_said_to_have_no_rc_qps)
{
	struct rig *rig = rig_open(NULL);

	device.create_error = EOPNOTSUPP;
	require_fails(create_qp(rig, (struct ibal_qp_attr){ 0 }), EOPNOTSUPP);
	require_contains(ibal_last_error(), "no reliable connected (RC) QPs");
	rig_close(rig);
}

static int refuse_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	(void)qp;
	*bad = wr;
	return -EINVAL;
}

static int refuse_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	(void)qp;
	*bad = wr;
	return -EINVAL;
}

TEST(a_post_after_the_peer_of_cxgb4_has_closed_ends_the_qp)
{
	struct ibv_context *context;
	struct pair pair;
	struct rig *rig;

	device.vendor_id = CXGB4;
	rig = rig_open(NULL);
	pair = rig_pair(rig, NULL);
	context = ibal_dev_native(rig->dev);
	context->ops.post_send = refuse_send;
	context->ops.post_recv = refuse_recv;
	require_fails(end_send(pair.a, 8), ENOTCONN);
	require_fails(end_recv(pair.b, 8), ENOTCONN);
	await_event(&pair.a->watch, IBAL_EVENT_DISCONNECTED);
	await_event(&pair.b->watch, IBAL_EVENT_DISCONNECTED);
	rig_close(rig);
}

static int read_first_sge(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	require_eq(wr->num_sge, 0);
	require(wr->sg_list && !wr->sg_list[0].length);
	return standin_ops.post_send(qp, wr, bad);
}

TEST(a_driver_may_read_the_first_sge_of_a_request_that_has_none)
{
	struct rig *rig = rig_open(NULL);
	struct end *end = rig_pair(rig, NULL).a;
	struct ibv_sge empty = buffer_sge(rig->mem, 0, 0);
	const struct ibv_send_wr none = make_send(IBV_WR_RDMA_WRITE, NULL, rig->mem);
	const struct ibv_send_wr one = make_send(IBV_WR_RDMA_READ, &empty, rig->mem);

	ibal_dev_native(rig->dev)->ops.post_send = read_first_sge;
	require_eq(perform(end, &none).status, IBV_WC_SUCCESS);
	require_eq(perform(end, &one).status, IBV_WC_SUCCESS);
	rig_close(rig);
}

static int poll_one(struct ibv_cq *cq, int room, struct ibv_wc *wc)
{
	return standin_ops.poll_cq(cq, room ? 1 : 0, wc);
}

TEST(a_short_poll_of_irdma_is_not_taken_for_an_empty_cq)
{
	struct queue *queue;
	struct rig *rig;
	struct end *end;

	device.vendor_id = IRDMA;
	rig = rig_open(NULL);
	queue = rig_cq(rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_MANUAL });
	end = rig_pair(rig, &(struct ibal_qp_attr){ .send_cq = queue->cq }).a;
	ibal_dev_native(rig->dev)->ops.poll_cq = poll_one;
	for (int i = 0; i < 50; i++)
		require_ok(end_send(end, 0));
	require_eq(ibal_cq_process(queue->cq, 64), 50);
	rig_close(rig);
}

static int poll_beside_no_destroy(struct ibv_cq *cq, int room, struct ibv_wc *wc)
{
	require_msg(!destroying, "the driver would use a QP that it is freeing");
	polls++;
	return standin_ops.poll_cq(cq, room, wc);
}

static void *keep_polling(void *queue)
{
	struct ibv_wc wc;

	while (ibal_cq_poll(((const struct queue *)queue)->cq, 1, &wc) >= 0)
		sched_yield();
	return NULL;
}

static void destroy_beside_a_poller(enum vendor_id vendor_id)
{
	struct ibal_qp_attr attr = { 0 };
	struct queue *queue;
	pthread_t poller;
	struct rig *rig;

	device.vendor_id = vendor_id;
	polls = 0;
	rig = rig_open(NULL);
	queue = rig_cq(rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_POLL });
	queue->by_hand = true;
	ibal_dev_native(rig->dev)->ops.poll_cq = poll_beside_no_destroy;
	attr.send_cq = queue->cq;
	require_eq(pthread_create(&poller, NULL, keep_polling, queue), 0);
	while (!polls)
		sched_yield();
	for (int i = 0; i < 3; i++)
		rig_destroy(&rig_qp(rig, &attr)->watch);
	rig_destroy(&queue->watch);
	pthread_join(poller, NULL);
	rig_close(rig);
}

TEST(erdma_and_cxgb4_never_destroy_a_qp_beside_a_poll)
{
	destroy_beside_a_poller(ERDMA);
	destroy_beside_a_poller(CXGB4);
}

TEST(only_rxe_gets_six_retries_for_seven)
{
	const struct ibv_qp_attr rts = { .qp_state = IBV_QPS_RTS, .retry_cnt = 7 };

	for (int rxe = 0; rxe <= 1; rxe++) {
		struct rig *rig;

		device.vendor_id = rxe ? RXE : 0;
		rig = rig_open(NULL);
		rig_pair(rig, NULL);
		require_eq(last_rts.retry_cnt, 7 - rxe);
		require_ok(ibal_qp_modify(rig_qp(rig, NULL)->qp, &rts,
					  IBV_QP_STATE | IBV_QP_RETRY_CNT));
		require_eq(last_rts.retry_cnt, 7 - rxe);
		rig_close(rig);
	}
}

static void require_limit_named(int err)
{
	require_eq(err, -ENOMEM);
	require_contains(ibal_last_error(), "locked-memory limit is 64 KiB");
}

TEST(a_ring_that_cannot_be_pinned_names_the_locked_memory_limit)
{
	const struct rlimit limit = { 65536, 65536 };
	struct rig *rig = rig_open(NULL);
	const ibal_cq_t small = rig_cq(rig, &(struct ibal_cq_attr){ .size = 8 })->cq;
	ibal_srq_t srq;
	ibal_cq_t cq;

	require_eq(setrlimit(RLIMIT_MEMLOCK, &limit), 0);
	device.create_error = ENOMEM;
	require_limit_named(ibal_cq_create(rig->dev, NULL, &cq));
	require_limit_named(ibal_srq_create(rig->pd, NULL, &srq));
	require_limit_named(create_qp(rig, (struct ibal_qp_attr){ 0 }));
	require_limit_named(create_qp(rig, (struct ibal_qp_attr){ .send_cq = small }));
	rig_close(rig);
}

/* ---- Ports ---- */

TEST(a_port_that_is_down_is_named_with_one_that_is_active)
{
	struct ibal_qp_addr addr;
	struct end *first, *second;
	struct rig *rig;

	device.ports = 2;
	rig = rig_open(NULL);
	first = rig_qp(rig, NULL);
	second = rig_qp(rig, &(struct ibal_qp_attr){ .port = 2 });
	require_ok(ibal_qp_get_addr(first->qp, &addr));
	device.port[1].state = IBV_PORT_DOWN;
	require_fails(ibal_qp_link(first->qp, &addr), ENETDOWN);
	require_contains(ibal_last_error(), "port 1 of standin is down");
	require_contains(ibal_last_error(), "port 2 of standin is active");
	require_fails(ibal_qp_get_addr(first->qp, &addr), ENETDOWN);

	device.port[2].state = IBV_PORT_INIT;
	require_fails(ibal_qp_get_addr(second->qp, &addr), ENETDOWN);
	require_contains(ibal_last_error(), "subnet manager");
	require_contains(ibal_last_error(), "no other port is active");

	memset(device.port, 0, sizeof(device.port));
	rig_join(first, second);
	rig_close(rig);
}

TEST(an_infiniband_port_with_no_lid_gives_out_no_address)
{
	struct rig *rig = rig_open(NULL);
	struct ibal_qp_addr addr;

	device.port[1].no_lid = true;
	require_fails(ibal_qp_get_addr(rig_qp(rig, NULL)->qp, &addr), ENETDOWN);
	require_contains(ibal_last_error(), "no LID");
	rig_close(rig);
}

TEST(a_qp_is_in_the_partition_that_its_path_names)
{
	struct ibal_qp_attr attr = { .path.pkey_index = 3 };
	struct rig *rig = rig_open(NULL);

	rig_pair(rig, &attr);
	require_eq(last_init.pkey_index, 0);
	attr.path.set = IBAL_PATH_PKEY_INDEX;
	rig_pair(rig, &attr);
	require_eq(last_init.pkey_index, 3);
	attr.path.pkey_index = 4;
	require_fails(create_qp(rig, attr), EINVAL);
	require_contains(ibal_last_error(), "pkey_index");
	rig_close(rig);
}

/* ---- GIDs ---- */

static struct rig *open_roce(void)
{
	device.roce = true;
	return rig_open(NULL);
}

/* Each GID is added behind those that it should be preferred to. */
TEST(the_default_gid_is_one_that_this_process_can_use_and_a_router_forwards)
{
	const uint32_t ours = if_nametoindex("lo"), foreign = INT32_MAX;
	const struct gid better_and_better[] = {
		{ "::ffff:192.0.2.9", foreign, false },
		{ "::ffff:192.0.2.1", ours, true },
		{ "fe80::1", ours, false },
		{ "::ffff:169.254.7.7", ours, false },
		{ "2001:db8::1", ours, false },
		{ "::ffff:192.0.2.1", ours, false },
		{ "::ffff:127.0.0.1", ours, false }, /* the only address here that is really ours */
	};
	struct rig *rig = open_roce();

	for (size_t i = 0; i < ARRAY_SIZE(better_and_better); i++) {
		device.gids[i] = better_and_better[i];
		rig_pair(rig, NULL);
		require_eq(last_rtr.ah_attr.grh.sgid_index, i);
	}
	rig_close(rig);
}

TEST(a_qp_links_from_the_gid_that_it_gave_out_or_not_at_all)
{
	const struct gid given = { .address = "::ffff:192.0.2.1" };
	const struct gid other = { .address = "::ffff:192.0.2.2" };
	struct ibal_qp_addr addrs[3], again;
	struct rig *rig = open_roce();
	struct end *ends[3];

	device.gids[2] = given;
	for (int i = 0; i < 3; i++) {
		ends[i] = rig_qp(rig, NULL);
		require_ok(ibal_qp_get_addr(ends[i]->qp, &addrs[i]));
	}
	device.gids[1] = other;
	require_ok(ibal_qp_get_addr(ends[0]->qp, &again));
	require(!memcmp(&again, &addrs[0], sizeof(again)));
	require_ok(ibal_qp_link(ends[0]->qp, &addrs[1]));
	require_eq(last_rtr.ah_attr.grh.sgid_index, 2);

	device.gids[2] = other;
	device.gids[5] = given;
	require_ok(ibal_qp_link(ends[1]->qp, &addrs[0]));
	require_eq(last_rtr.ah_attr.grh.sgid_index, 5);

	device.gids[5].v1 = true;
	require_fails(ibal_qp_link(ends[2]->qp, &addrs[2]), EADDRNOTAVAIL);
	require_ok(ibal_qp_get_addr(ends[2]->qp, &addrs[2]));
	require_ok(ibal_qp_link(ends[2]->qp, &addrs[2]));
	require_eq(last_rtr.ah_attr.grh.sgid_index, 1);
	rig_close(rig);
}
