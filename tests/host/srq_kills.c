/*
 * Connections that die in the middle of a message, all on one SRQ. rxe drops the buffer that each
 * was filling. IBAL_TEST_KILLS sets their number.
 */
#include "tests/contract/common.h"

#define DEPTH 64
#define DEFAULT_KILLS 80
/* More than a packet on any path. */
#define FIRST_PART 5000
#define SLOT 8192
#define LOST 5
#define BUFFERS (DEPTH + LOST + 1)

struct server {
	struct rig *rig;
	struct buffer *memory;
	ibal_srq_t srq;
	bool posted[BUFFERS];
	size_t reclaimed;
};

static int offer(struct server *server, uint64_t id)
{
	struct ibv_sge sge = buffer_sge(server->memory, id * SLOT, SLOT);
	struct ibv_recv_wr wr = { .wr_id = id, .sg_list = &sge, .num_sge = 1 };
	int err;

	server->memory->bytes[id * SLOT] = 0;
	err = ibal_srq_post_recv(server->srq, &wr);
	server->posted[id] = !err;
	return err;
}

static void give(struct server *server, uint64_t id)
{
	const int err = offer(server, id);

	require_msg(!err || err == -ESTALE, "%s", ibal_last_error());
}

static void take(struct server *server, uint64_t id)
{
	require_lt(id, BUFFERS);
	require_msg(server->posted[id], "a buffer came back twice");
	server->posted[id] = false;
}

static void recycle(const struct ibv_wc *wc, int count, void *context)
{
	struct server *server = context;

	for (int i = 0; i < count; i++) {
		take(server, wc[i].wr_id);
		server->reclaimed++;
		give(server, wc[i].wr_id);
	}
}

static void consume(struct end *end, const struct ibv_wc *wc, int count)
{
	for (int i = 0; i < count; i++)
		take(end->watch.user, wc[i].wr_id);
}

static void consume_and_refill(struct end *end, const struct ibv_wc *wc, int count)
{
	consume(end, wc, count);
	for (int i = 0; i < count; i++)
		give(end->watch.user, wc[i].wr_id);
}

/* With no retries, a send that finds the SRQ empty fails at once. */
static struct pair new_client(struct server *server)
{
	struct ibal_qp_attr attr = { .path.set = IBAL_PATH_RNR_RETRY };
	struct pair pair = { rig_qp(server->rig, &attr),
			     rig_qp(server->rig, &(struct ibal_qp_attr){ .srq = server->srq }) };

	pair.b->watch.user = server;
	pair.b->on_completion = consume_and_refill;
	rig_join(pair.a, pair.b);
	return pair;
}

static bool send_whole(struct pair pair)
{
	struct ibv_sge sge = buffer_sge(pair.a->watch.rig->mem, SLOT, 8);
	struct ibv_send_wr wr = make_send(IBV_WR_SEND, &sge, NULL);
	size_t index = pair.b->recvs.returned;

	if (perform(pair.a, &wr).status != IBV_WC_SUCCESS)
		return false;
	return await_recv(pair.b, index)->wc.status == IBV_WC_SUCCESS;
}

static bool has_begun_to_land(const struct server *server, uint8_t mark)
{
	const volatile uint8_t *bytes = server->memory->bytes;

	for (size_t id = 0; id < DEPTH; id++)
		if (bytes[id * SLOT] == mark)
			return true;
	return false;
}

/* rxe checks a key when it gets to that SGE, so the first packets go out and the last never does.
 */
static void send_half(struct server *server, struct pair pair)
{
	struct buffer *mem = server->rig->mem;
	struct ibv_sge sges[] = { buffer_sge(mem, 0, FIRST_PART), buffer_sge(mem, 0, 8) };
	struct ibv_send_wr wr = make_send(IBV_WR_SEND, sges, NULL);

	/* Each message starts with a byte that no buffer has. */
	mem->bytes[0] = mem->bytes[0] % UINT8_MAX + 1;
	wr.num_sge = 2;
	sges[1].lkey = ~mem->lkey;
	require_ne(perform(pair.a, &wr).status, IBV_WC_SUCCESS);
	while (!has_begun_to_land(server, mem->bytes[0]))
		rig_step();
}

/* The soft device places a message all at once, and has a quirk for the loss. */
static void kill_one(struct server *server)
{
	struct pair pair = new_client(server);

	if (server->rig->info.features & IBAL_DEV_SOFT)
		require(send_whole(pair));
	else
		send_half(server, pair);
	require_ok(ibal_destroy(pair.a->qp.obj));
	rig_destroy(&pair.b->watch);
	await_destroyed(&pair.a->watch);
}

/* Sends without refilling until the device has no buffer left. */
static size_t measure_depth(struct pair pair)
{
	size_t depth = 0;

	pair.b->on_completion = consume;
	while (send_whole(pair))
		depth++;
	return depth;
}

static void open_server(struct server *server)
{
	struct ibal_srq_attr attr = { .obj.context = server,
				      .cap.max_wr = DEPTH,
				      .on_reclaim = recycle };

	if (strcmp(rig_device_name(), "soft") == 0)
		require_eq(setenv("IBAL_DEVICE", "soft:rxe", 1), 0);
	*server = (struct server){ .rig = rig_open(NULL) };
	need_linking(server->rig);
	server->memory = rig_buffer(server->rig, (size_t)BUFFERS * SLOT);
	require_ok(ibal_srq_create(server->rig->pd, &attr, &server->srq));
	for (uint64_t id = 0; id < DEPTH; id++)
		give(server, id);
}

static void close_server(struct server *server)
{
	rig_close(server->rig);
	for (size_t id = 0; id < BUFFERS; id++)
		require_msg(!server->posted[id], "buffer %zu never came back", id);
}

static void await_reclaimed(const struct server *server, size_t count)
{
	while (server->reclaimed < count)
		rig_step();
}

TEST_WITH_TIMEOUT(an_srq_keeps_its_depth_though_connections_die_in_mid_message, 30)
{
	const char *text = getenv("IBAL_TEST_KILLS");
	size_t kills = text ? strtoul(text, NULL, 10) : DEFAULT_KILLS, depth;
	struct server server;
	struct pair survivor;

	open_server(&server);
	survivor = new_client(&server);
	for (size_t killed = 1; killed <= kills; killed++) {
		kill_one(&server);
		require_msg(send_whole(survivor), "the SRQ ran dry after %zu kills", killed);
		/* The library looks for lost buffers on a timer, which this loop could outrun. */
		await_reclaimed(&server, killed - min_size(killed, DEPTH / 2));
	}
	await_reclaimed(&server, kills);
	depth = measure_depth(survivor);
	printf("after %zu kills, %zu buffers came back early and the depth is %zu of %d\n", kills,
	       server.reclaimed, depth, DEPTH);
	require_eq(depth, DEPTH);
	close_server(&server);
}

TEST(a_buffer_that_a_silent_qp_may_be_filling_comes_back_only_when_that_qp_has_gone)
{
	struct server server;
	struct pair survivor, silent;

	open_server(&server);
	survivor = new_client(&server);
	silent = new_client(&server);
	for (int i = 0; i < LOST; i++)
		kill_one(&server);
	require_eq(measure_depth(survivor), DEPTH - LOST);
	rig_settle();
	require_eq(server.reclaimed, 0);
	rig_destroy(&silent.b->watch);
	await_reclaimed(&server, LOST);
	close_server(&server);
}

static struct ibal_srq_info srq_info(const struct server *server)
{
	struct ibal_srq_info info;

	require_ok(ibal_srq_get_info(server->srq, &info));
	return info;
}

TEST(buffers_in_doubt_are_counted_and_leave_room_for_as_many_replacements)
{
	struct server server;
	struct pair survivor, silent;

	open_server(&server);
	survivor = new_client(&server);
	silent = new_client(&server);
	require_eq(srq_info(&server).in_doubt, 0);
	for (int i = 0; i < LOST; i++)
		kill_one(&server);
	require(send_whole(survivor));
	while (srq_info(&server).in_doubt < LOST)
		rig_step();

	for (uint64_t id = DEPTH; id < DEPTH + LOST; id++)
		require_ok(offer(&server, id));
	require_fails(offer(&server, DEPTH + LOST), EAGAIN);
	require_eq(srq_info(&server).outstanding, DEPTH + LOST);
	require_eq(measure_depth(survivor), DEPTH);
	require_eq(srq_info(&server).in_doubt, LOST);
	require_eq(server.reclaimed, 0);

	rig_destroy(&silent.b->watch);
	await_reclaimed(&server, LOST);
	require_eq(srq_info(&server).in_doubt, 0);
	close_server(&server);
}
