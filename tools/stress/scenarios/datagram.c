/*
 * UD QPs that send to each other while their AHs and memberships are destroyed, and UC QPs that are
 * linked to themselves. Datagrams may be lost, but none may be damaged, and every work request must
 * complete.
 */
#include <arpa/inet.h>
#include <stdlib.h>
#include <unistd.h>

#include "tools/stress/fabric.h"

#define DEPTH 8
#define GRH_SIZE 40
#define PAYLOAD_SIZE 200 /* less than any MTU */
#define QKEY 0x5717e55
#define GROUPS 2
#define DEAD_AHS 1024

struct station {
	struct node node;
	bool is_ud;
	uint32_t lkey;
	atomic_bool ready; /* it has its key */
	atomic_uint outstanding;
	uint8_t *memory; /* a payload to send, and then a slot for each receive */
};

struct route {
	struct node node;
	struct ibv_ah *name;
	uint32_t qp_num;
	atomic_bool ready;
};

static ibal_pd_t pd;
static ibal_cq_t cq;
/* Some of the AHs that have had their on_destroyed. */
static _Atomic ibal_obj_t dead_ahs[DEAD_AHS];

static _Atomic ibal_obj_t *dead_ah_of(ibal_obj_t ah)
{
	return &dead_ahs[scramble(ah) % DEAD_AHS];
}

static void finish_station(struct node *node)
{
	struct station *station = (struct station *)node;

	if (station->outstanding)
		fail("a UD or UC QP went with %u requests that never came back",
		     station->outstanding);
	free(station->memory);
}

static void finish_route(struct node *node)
{
	*dead_ah_of(node->handle.obj) = node->handle.obj;
}

static struct kind stations = { .name = "qp",
				.size = sizeof(struct station),
				.table_size = 6,
				.limit = 16,
				.finish = finish_station };
static struct kind routes = { .name = "ah",
			      .size = sizeof(struct route),
			      .table_size = 8,
			      .limit = 64,
			      .finish = finish_route };
static struct kind members = {
	.name = "mcast", .size = sizeof(struct node), .table_size = 4, .limit = 16
};

static bool is_soft(void)
{
	return world.info.features & IBAL_DEV_SOFT;
}

static uint8_t *slot_of(const struct station *station, uint64_t index)
{
	return station->memory + (1 + index) * (GRH_SIZE + PAYLOAD_SIZE);
}

/* A request counts from before its post, since it can come back before that returns. */
static void note_post(struct station *station, int err, const char *call)
{
	if (err == -EAGAIN || err == -ENOTCONN || !succeeded(err, call))
		station->outstanding--;
}

static void post_receive(struct station *station, uint64_t index)
{
	struct ibv_sge sge = { (uintptr_t)slot_of(station, index), GRH_SIZE + PAYLOAD_SIZE,
			       station->lkey };
	const struct ibv_recv_wr wr = { .wr_id = index, .sg_list = &sge, .num_sge = 1 };

	station->outstanding++;
	note_post(station, ibal_qp_post_recv(station->node.handle.qp, &wr), "ibal_qp_post_recv");
}

/* A send's wr_id is its AH, or 0. */
static void note_return(struct station *station, const struct ibv_wc *wc)
{
	if (!station->outstanding--)
		fail("a request of a UD or UC QP came back twice");
	if (wc->opcode == IBV_WC_SEND && wc->wr_id && *dead_ah_of(wc->wr_id) == wc->wr_id)
		fail("ah %#llx was destroyed before the send that names it came back",
		     (unsigned long long)wc->wr_id);
}

/* The creating call is given the node's handle, and its result comes here. */
static void add_route(struct route *route, int err, const char *call)
{
	struct ibal_ah_info info;
	ibal_ah_t ah;

	if (!node_born(&route->node, err, call))
		return;
	ah.obj = route->node.handle.obj;
	route->name = ibal_ah_native(ah);
	if (succeeded(ibal_ah_get_info(ah, &info), "ibal_ah_get_info")) {
		route->qp_num = info.remote_qpn;
		route->ready = true;
	}
	table_add(&route->node);
	node_put(&route->node);
}

static void route_to(const struct station *from, const struct ibal_qp_addr *addr)
{
	struct ibal_obj_attr attr = { 0 };
	struct route *route = node_new(&routes, &attr);

	add_route(
		route,
		ibal_ah_create_from_addr(from->node.handle.qp, addr, &attr, &route->node.handle.ah),
		"ibal_ah_create_from_addr");
}

static void route_back(const struct station *station, const struct ibv_wc *wc)
{
	struct ibal_obj_attr attr = { 0 };
	struct route *route = node_new(&routes, &attr);

	add_route(route,
		  ibal_ah_create_from_wc(station->node.handle.qp, wc, slot_of(station, wc->wr_id),
					 &attr, &route->node.handle.ah),
		  "ibal_ah_create_from_wc");
}

static void receive(struct station *station, const struct ibv_wc *wc)
{
	const uint32_t lead = station->is_ud ? GRH_SIZE : 0;

	payload_check(slot_of(station, wc->wr_id) + lead, wc->byte_len - lead);
	if (station->is_ud && one_in(16) && kind_has_room(&routes))
		route_back(station, wc);
	post_receive(station, wc->wr_id);
}

static void on_completion(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context)
{
	struct station *station = callback_enter(context, qp.obj);

	for (int i = 0; i < count; i++) {
		note_return(station, &wc[i]);
		if (wc[i].opcode == IBV_WC_RECV && wc[i].status == IBV_WC_SUCCESS)
			receive(station, &wc[i]);
	}
	tally(TALLY_REQUESTS, (uint64_t)count);
	if (one_in(128))
		node_destroy(&station->node);
	inject_action();
	callback_leave(&station->node);
}

static void on_reclaim(const struct ibv_wc *wc, int count, void *context)
{
	struct station *station = teardown_enter(context);

	for (int i = 0; i < count; i++)
		note_return(station, &wc[i]);
	tally(TALLY_REQUESTS, (uint64_t)count);
	tally(TALLY_RECLAIMED, (uint64_t)count);
	teardown_leave(&station->node);
}

static void on_event(ibal_obj_t obj, const struct ibal_event *event, void *context)
{
	struct node *node = callback_enter(context, obj);

	if (event->type == IBAL_EVENT_DISCONNECTED) {
		if (is_soft() && !options.faults && !world.over)
			fail("a UD or UC QP ended, though the device can recover");
		node_destroy(node);
	}
	callback_leave(node);
}

static bool link_to_itself(ibal_qp_t qp)
{
	struct ibal_qp_addr addr;

	return succeeded(ibal_qp_get_addr(qp, &addr), "ibal_qp_get_addr") &&
	       succeeded(ibal_qp_link(qp, &addr), "ibal_qp_link");
}

static bool finish_setup(struct station *station)
{
	const size_t size = (size_t)(1 + DEPTH) * (GRH_SIZE + PAYLOAD_SIZE);

	station->memory = allocate(size);
	payload_write(station->memory,
		      &(struct label){ .salt = (uint32_t)random_next(), .length = PAYLOAD_SIZE });
	if (!memory_register(&station->node, pd, station->memory, size, &station->lkey, NULL) ||
	    (!station->is_ud && !link_to_itself(station->node.handle.qp)))
		return false;
	for (uint64_t i = 0; i < DEPTH; i++)
		post_receive(station, i);
	station->ready = true;
	return true;
}

static void create_station(void)
{
	struct ibal_qp_attr attr = {
		.recv_cq = cq,
		.cap = { .max_send_wr = DEPTH, .max_recv_wr = DEPTH },
		.port = (uint8_t)options.port,
		.path = chosen_path(),
		.on_completion = on_completion,
		.on_reclaim = on_reclaim,
		.on_event = on_event,
		.type = one_in(4) ? IBV_QPT_UC : IBV_QPT_UD,
		.qkey = QKEY,
	};
	struct station *station;

	if (!table_has_room(&stations) || !table_reserve(&stations))
		return;
	station = node_new(&stations, &attr.obj);
	station->is_ud = attr.type == IBV_QPT_UD;
	if (node_born(&station->node, ibal_qp_create(pd, &attr, &station->node.handle.qp),
		      "ibal_qp_create")) {
		if (finish_setup(station))
			table_add(&station->node);
		else
			node_destroy(&station->node);
		node_put(&station->node);
	}
	table_unreserve(&stations);
}

static void route_to_station(struct node *node)
{
	const struct station *station = (struct station *)node;
	struct ibal_qp_addr addr;

	if (station->is_ud && kind_has_room(&routes) &&
	    succeeded(ibal_qp_get_addr(node->handle.qp, &addr), "ibal_qp_get_addr"))
		route_to(station, &addr);
}

/* Only the soft device sends to the group, since an adapter would send to other hosts too. */
static void join(struct node *node)
{
	const uint32_t group = 239U << 24 | ((uint32_t)getpid() * GROUPS + random_below(GROUPS));
	const struct sockaddr_in address = { .sin_family = AF_INET,
					     .sin_addr.s_addr = htonl(group) };
	struct ibal_mcast_attr attr = { .address = (const struct sockaddr *)&address };
	struct ibal_qp_addr addr;
	struct node *member;
	int err = -ESTALE;

	if (!((struct station *)node)->is_ud || !kind_has_room(&members))
		return;
	member = node_new(&members, &attr.obj);
	if (node_needs(member, node->handle.obj))
		err = ibal_mcast_join(node->handle.qp, &attr, &member->handle.mcast);
	/* The last two: InfiniBand, or a port with no IPv4 address. */
	if (err == -ESTALE || err == -EOPNOTSUPP || err == -EAFNOSUPPORT) {
		node_abandon(member);
		return;
	}
	if (!node_born(member, err, "ibal_mcast_join"))
		return;
	if (is_soft() && kind_has_room(&routes) &&
	    succeeded(ibal_mcast_get_addr(member->handle.mcast, &addr), "ibal_mcast_get_addr"))
		route_to((struct station *)node, &addr);
	table_add(member);
	node_put(member);
}

/*
 * Takes no pin or reference on the AH during the post, so that its destroy can come at any moment.
 */
static bool aim(struct ibv_send_wr *wr)
{
	struct route *route = node_get(table_pick(&routes));
	const bool ready = route && route->ready;

	if (ready) {
		wr->wr_id = route->node.handle.obj;
		wr->wr.ud.ah = route->name;
		wr->wr.ud.remote_qpn = route->qp_num;
		wr->wr.ud.remote_qkey = QKEY + one_in(32);
	}
	if (route)
		node_put(&route->node);
	return ready;
}

static void send_from(struct node *node)
{
	struct station *station = (struct station *)node;
	struct ibv_sge sge;
	struct ibv_send_wr wr = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND };

	if (!station->ready || (station->is_ud && !aim(&wr)))
		return;
	sge = (struct ibv_sge){ (uintptr_t)station->memory, PAYLOAD_SIZE, station->lkey };
	/* No MR of the soft device has the key 0. */
	if (is_soft() && one_in(64))
		sge.lkey = 0;
	station->outstanding++;
	note_post(station, ibal_qp_post_send(node->handle.qp, &wr), "ibal_qp_post_send");
}

static void make_route(void)
{
	table_with(&stations, route_to_station);
}

static void make_member(void)
{
	table_with(&stations, join);
}

static void send_one(void)
{
	table_with(&stations, send_from);
}

static void destroy_one(void)
{
	struct kind *const kinds[] = { &stations, &members, &routes, &routes };

	destroy_handle(table_pick(kinds[random_below(COUNT_OF(kinds))]));
}

static void begin(void)
{
	static struct kind domains = { .name = "pd", .size = sizeof(struct node) };
	struct ibal_obj_attr attr = { 0 };
	struct node *node = node_new(&domains, &attr);

	expect(ibal_pd_create(world.dev, &attr, &node->handle.pd), 0, "ibal_pd_create");
	pd = node->handle.pd;
	if (node_born(node, 0, "ibal_pd_create"))
		node_put(node);
	expect(ibal_cq_create(world.dev, NULL, &cq), 0, "ibal_cq_create");
}

static const struct action actions[] = {
	{ 10, create_station }, { 6, make_route },  { 2, make_member },
	{ 200, send_one },	{ 3, destroy_one }, { 0, NULL },
};

SCENARIO(.name = "datagram", .summary = "UD and UC QPs, with AHs and groups that come and go",
	 .flags = NEEDS_DATAGRAMS, .actions = actions, .begin = begin);
