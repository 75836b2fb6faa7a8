/* A scripted NVMe host, for the target that test.sh starts at NVMF_ADDRESS and NVMF_PORT. */
#include <arpa/inet.h>
#include <endian.h>
#include <ibal/ibal.h>
#include <stdlib.h>

#include "examples/nvmf/queue.h"
#include "tests/support/rig.h"

#define HOST_NAME "nqn.2026-01.org.example:host"
#define ENDED (-1) /* in place of a status */
#define BLOCKS (DISK_BYTES / BLOCK_BYTES)

struct link {
	ibal_qp_t qp;
	uint16_t qid;
	bool connected, ended;
	unsigned sent, responses;
	uint16_t rejection;
	uint32_t invalidated; /* the last key that a response has taken away */
};

/* One command is outstanding at a time, so all links share this. */
static struct {
	struct {
		struct nvme_command command;
		uint8_t data[CAPSULE_DATA + 1];
	} capsule;
	struct nvme_completion response;
	uint8_t data[4 * CAPSULE_DATA];
} memory;

static ibal_t al;
static ibal_pd_t pd;
static ibal_cq_t cq;
static ibal_mr_t mr;
static uint32_t lkey, rkey;
static struct link links[2 * QUEUES_PER_CORE + 32];
static unsigned link_count;

static void on_completion(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context)
{
	struct link *link = context;

	(void)qp;
	for (int i = 0; i < count; i++) {
		link->responses += wc[i].status == IBV_WC_SUCCESS && wc[i].opcode == IBV_WC_RECV;
		if (wc[i].wc_flags & IBV_WC_WITH_INV)
			link->invalidated = wc[i].invalidated_rkey;
		link->sent += wc[i].opcode == IBV_WC_SEND;
	}
}

static void on_event(ibal_obj_t qp, const struct ibal_event *event, void *context)
{
	struct link *link = context;
	struct nvme_reply reply;

	(void)qp;
	link->connected |= event->type == IBAL_EVENT_CONNECTED;
	link->ended |= event->type == IBAL_EVENT_DISCONNECTED;
	if (link->ended && event->private_data_len >= sizeof(reply)) {
		memcpy(&reply, event->private_data, sizeof(reply));
		link->rejection = le16toh(reply.value);
	}
}

static void open_device(void)
{
	const struct ibal_mr_attr attr = { .addr = &memory,
					   .length = sizeof(memory),
					   .access = RIG_ACCESS | IBV_ACCESS_MW_BIND };
	ibal_dev_t dev;

	if (!getenv("NVMF_ADDRESS") || !getenv("NVMF_PORT"))
		test_skip("it needs the target that tests/nvmf/test.sh starts");
	require_ok(ibal_open(NULL, &al));
	require_ok(ibal_dev_open(al, "soft", NULL, &dev));
	require_ok(ibal_pd_create(dev, NULL, &pd));
	require_ok(ibal_cq_create(dev, NULL, &cq));
	require_ok(ibal_mr_create(pd, &attr, &mr));
	require_ok(ibal_mr_keys(mr, &lkey, &rkey));
}

static void step(void)
{
	require_ge(ibal_progress(al, -1), 0);
}

static void await_end(const struct link *link)
{
	while (!link->ended)
		step();
}

/* Returns once the request has been accepted or rejected. */
static struct link *request(const struct nvme_request *data, size_t length)
{
	struct link *link = &links[link_count++];
	const struct ibal_qp_attr attr = { .obj.context = link,
					   .send_cq = cq,
					   .on_completion = on_completion,
					   .on_event = on_event };
	const struct ibal_conn_attr conn = { .private_data = data, .private_data_len = length };
	struct sockaddr_in address = { .sin_family = AF_INET };

	require_le(link_count, ARRAY_SIZE(links));
	address.sin_port = htons((uint16_t)strtoul(getenv("NVMF_PORT"), NULL, 10));
	require_eq(inet_pton(AF_INET, getenv("NVMF_ADDRESS"), &address.sin_addr), 1);
	link->qid = le16toh(data->qid);
	require_ok(ibal_qp_create(pd, &attr, &link->qp));
	require_ok(ibal_qp_connect(link->qp, (struct sockaddr *)&address, &conn));
	while (!link->connected && !link->ended)
		step();
	return link;
}

static struct link *request_queue(uint16_t qid)
{
	const struct nvme_request data = { .qid = htole16(qid),
					   .send_size_less_1 = htole16(QUEUE_DEPTH - 1) };

	return request(&data, sizeof(data));
}

static struct link *dial(uint16_t qid)
{
	struct link *link = request_queue(qid);

	require(link->connected);
	return link;
}

/* Sends the first length bytes of the capsule, and returns the status of the response, or ENDED. */
static int submit_bytes(struct link *link, struct nvme_command command, size_t length)
{
	struct ibv_sge in = { (uintptr_t)&memory.response, sizeof(memory.response), lkey };
	struct ibv_sge out = { (uintptr_t)&memory.capsule, (uint32_t)length, lkey };
	const struct ibv_recv_wr receive = { .sg_list = &in, .num_sge = 1 };
	const struct ibv_send_wr send = { .sg_list = &out, .num_sge = 1, .opcode = IBV_WR_SEND };
	const unsigned before = link->responses;

	command.id = (uint16_t)before;
	memory.capsule.command = command;
	if (ibal_qp_post_recv(link->qp, &receive) || ibal_qp_post_send(link->qp, &send))
		await_end(link);
	while ((link->responses == before || link->sent == before) && !link->ended)
		step();
	if (link->responses == before)
		return ENDED;
	require_eq(memory.response.id, command.id);
	require_eq(le16toh(memory.response.qid), link->qid);
	return le16toh(memory.response.status) >> 1 & 0x7ff;
}

static int submit(struct link *link, struct nvme_command command)
{
	return submit_bytes(link, command, sizeof(command));
}

static struct nvme_command with_sgl(struct nvme_command command, uint64_t type, uint64_t address,
				    uint32_t length, uint64_t key)
{
	command.sgl_address = htole64(address);
	command.sgl_rest = htole64(type << 56 | key << 24 | length);
	return command;
}

static struct nvme_command keyed(struct nvme_command command, uint32_t length)
{
	return with_sgl(command, SGL_KEYED, (uintptr_t)memory.data, length, rkey);
}

static struct nvme_command command_of(uint8_t opcode, uint32_t nsid, uint32_t dword10,
				      uint32_t dword11, uint32_t dword12)
{
	return (struct nvme_command){ .opcode = opcode,
				      .nsid = htole32(nsid),
				      .dword10 = htole32(dword10),
				      .dword11 = htole32(dword11),
				      .dword12 = htole32(dword12) };
}

static struct nvme_command blocks(uint8_t opcode, uint64_t first, uint32_t count)
{
	return keyed(command_of(opcode, 1, (uint32_t)first, (uint32_t)(first >> 32), count - 1),
		     count * BLOCK_BYTES);
}

static int connect_as(struct link *link, uint16_t controller, const char *subsystem,
		      const char *host, uint32_t keep_alive_ms)
{
	struct nvme_connect_data data = { .controller = htole16(controller) };
	const struct nvme_command command =
		command_of(NVME_FABRICS, NVME_CONNECT, (uint32_t)link->qid << 16, QUEUE_DEPTH - 1,
			   keep_alive_ms);

	snprintf(data.subsystem, NQN_SIZE, "%s", subsystem);
	snprintf(data.host, NQN_SIZE, "%s", host);
	memcpy(memory.data, &data, sizeof(data));
	return submit(link, keyed(command, sizeof(data)));
}

static int set_enabled(struct link *admin, bool enabled)
{
	return submit(admin, command_of(NVME_FABRICS, NVME_PROPERTY_SET, 0, NVME_CC, enabled));
}

struct controller {
	struct link *admin, *io;
	uint16_t id;
};

static struct link *add_io_queue(uint16_t controller, uint16_t qid)
{
	struct link *link = dial(qid);

	require_eq(connect_as(link, controller, SUBSYSTEM, HOST_NAME, 0), NVME_OK);
	return link;
}

static struct controller open_controller(uint32_t keep_alive_ms)
{
	struct controller made = { .admin = dial(0) };

	require_eq(connect_as(made.admin, ANY_CONTROLLER, SUBSYSTEM, HOST_NAME, keep_alive_ms),
		   NVME_OK);
	made.id = (uint16_t)le64toh(memory.response.result);
	require_eq(set_enabled(made.admin, true), NVME_OK);
	made.io = add_io_queue(made.id, 1);
	return made;
}

/* A small write goes in its capsule, at an offset, and a large one is fetched by an RDMA read. */
static void require_working(struct link *io)
{
	static uint8_t salt;
	uint8_t expected[sizeof(memory.data)];
	const uint32_t count = sizeof(expected) / BLOCK_BYTES, first = BLOCKS - count;
	const struct nvme_command small =
		with_sgl(blocks(NVME_WRITE, first, 1), SGL_IN_CAPSULE, 16, BLOCK_BYTES, 0);

	salt++;
	for (size_t i = 0; i < sizeof(expected); i++)
		expected[i] = memory.data[i] = (uint8_t)(i % 251 + salt);
	require_eq(submit(io, blocks(NVME_WRITE, first, count)), NVME_OK);
	memset(expected, salt, BLOCK_BYTES);
	memset(memory.capsule.data, 0, 16);
	memcpy(memory.capsule.data + 16, expected, BLOCK_BYTES);
	require_eq(submit_bytes(io, small, sizeof(small) + 16 + BLOCK_BYTES), NVME_OK);
	memset(memory.data, 0, sizeof(memory.data));
	require_eq(submit(io, blocks(NVME_READ, first, count)), NVME_OK);
	require_eq(memcmp(memory.data, expected, sizeof(expected)), 0);
}

static void close_device(void)
{
	require_ok(ibal_close(al, -1));
}

static void bind_data(const struct link *link, ibal_mw_t window, uint32_t key)
{
	const struct ibv_send_wr bind = {
		.opcode = IBV_WR_BIND_MW,
		.bind_mw = { ibal_mw_native(window),
			     key,
			     { ibal_mr_native(mr), (uintptr_t)memory.data, BLOCK_BYTES,
			       IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE } },
	};

	require_ok(ibal_qp_post_send(link->qp, &bind));
}

/* A window can be bound again only once its key has been invalidated. */
TEST(a_response_invalidates_the_key_of_a_command_that_asks_for_it)
{
	const struct nvme_command commands[] = { blocks(NVME_WRITE, 0, 1), blocks(NVME_READ, 0, 1),
						 blocks(NVME_READ, BLOCKS, 1) };
	const int statuses[] = { NVME_OK, NVME_OK, NVME_BAD_LBA };
	ibal_mw_t window;
	uint32_t key;

	open_device();

	const struct controller host = open_controller(0);

	require_working(host.io);
	require_eq(host.io->invalidated, 0);
	require_ok(ibal_mw_create(host.io->qp, mr, NULL, &window));
	key = ibal_mw_native(window)->rkey;
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++) {
		key = ibv_inc_rkey(key);
		bind_data(host.io, window, key);
		require_eq(submit(host.io, with_sgl(commands[i], SGL_KEYED_INVALIDATE,
						    (uintptr_t)memory.data, BLOCK_BYTES, key)),
			   statuses[i]);
		require_eq(host.io->invalidated, key);
	}
	close_device();
}

TEST(a_malformed_command_gets_its_nvme_error_and_the_queue_goes_on)
{
	open_device();

	const struct controller host = open_controller(0);
	const struct nvme_command write = blocks(NVME_WRITE, 0, 1), read = blocks(NVME_READ, 0, 1);
	const struct {
		struct link *link;
		struct nvme_command command;
		int status;
	} cases[] = {
		{ host.io, command_of(0x55, 1, 0, 0, 0), NVME_BAD_OPCODE },
		{ host.io, command_of(NVME_READ, 2, 0, 0, 0), NVME_BAD_NAMESPACE },
		{ host.io, blocks(NVME_READ, BLOCKS, 1), NVME_BAD_LBA },
		{ host.io, blocks(NVME_WRITE, BLOCKS - 1, 2), NVME_BAD_LBA },
		{ host.io, blocks(NVME_WRITE, UINT64_MAX, 2), NVME_BAD_LBA },
		{ host.io, blocks(NVME_WRITE, UINT64_C(1) << 55, 1), NVME_BAD_LBA },
		{ host.io, command_of(NVME_READ, 1, 0, 0, 0xffff), NVME_BAD_FIELD },
		{ host.io, keyed(read, BLOCK_BYTES - 1), NVME_BAD_SGL_LENGTH },
		{ host.io, keyed(write, BLOCK_BYTES + 1), NVME_BAD_SGL_LENGTH },
		{ host.io, with_sgl(write, 0x20, 0, BLOCK_BYTES, 0), NVME_BAD_SGL_TYPE },
		{ host.io, with_sgl(read, SGL_IN_CAPSULE, 0, BLOCK_BYTES, 0), NVME_BAD_SGL_TYPE },
		{ host.io, with_sgl(write, SGL_IN_CAPSULE, 0, BLOCK_BYTES, 0),
		  NVME_BAD_SGL_OFFSET },
		{ host.io, with_sgl(write, SGL_IN_CAPSULE, (uint64_t)-BLOCK_BYTES, BLOCK_BYTES, 0),
		  NVME_BAD_SGL_OFFSET },
		{ host.io, command_of(NVME_FABRICS, NVME_PROPERTY_SET, 0, NVME_CC, 0),
		  NVME_BAD_OPCODE },
		{ host.admin, write, NVME_BAD_OPCODE },
		{ host.admin, command_of(NVME_FABRICS, 0x33, 0, 0, 0), NVME_BAD_OPCODE },
		{ host.admin, command_of(NVME_FABRICS, NVME_PROPERTY_GET, 0, 0x999, 0),
		  NVME_BAD_FIELD },
		{ host.admin, command_of(NVME_IDENTIFY, 0, 0x77, 0, 0), NVME_BAD_FIELD },
		{ host.admin, command_of(NVME_IDENTIFY, 9, IDENTIFY_NAMESPACE, 0, 0),
		  NVME_BAD_NAMESPACE },
		{ host.admin, keyed(command_of(NVME_IDENTIFY, 0, IDENTIFY_CONTROLLER, 0, 0), 64),
		  NVME_BAD_SGL_LENGTH },
		{ host.admin, command_of(NVME_SET_FEATURES, 0, 0x77, 0, 0), NVME_BAD_FIELD },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		const int status = submit(cases[i].link, cases[i].command);

		require_msg(status == cases[i].status, "case %zu has the status %#x", i, status);
	}
	require_working(host.io);
	close_device();
}

TEST(a_capsule_that_cannot_be_answered_ends_its_connection_alone)
{
	open_device();

	const struct controller bystander = open_controller(0);
	const struct nvme_command write = blocks(NVME_WRITE, 0, 1), read = blocks(NVME_READ, 0, 1);
	const struct {
		struct nvme_command command;
		size_t length;
	} cases[] = {
		{ write, 0 },
		{ write, sizeof(write) - 1 },
		{ write, sizeof(write) + CAPSULE_DATA + 1 },
		{ with_sgl(write, SGL_KEYED, (uintptr_t)memory.data, BLOCK_BYTES, ~rkey),
		  sizeof(write) },
		{ with_sgl(read, SGL_KEYED, 8, BLOCK_BYTES, rkey), sizeof(read) },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		const struct controller host = open_controller(0);

		require_eq(submit_bytes(host.io, cases[i].command, cases[i].length), ENDED);
		require_eq(submit(host.admin, command_of(NVME_KEEP_ALIVE, 0, 0, 0, 0)), NVME_OK);
		require_working(bystander.io);
		require_ok(ibal_destroy(host.admin->qp.obj));
	}
	close_device();
}

TEST(a_host_that_overruns_its_queue_loses_that_controller_alone)
{
	const struct nvme_command connect = command_of(NVME_FABRICS, NVME_CONNECT, 0, 0, 0);
	struct ibv_sge sge = { (uintptr_t)&memory.capsule, sizeof(connect), 0 };
	const struct ibv_send_wr send = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND };

	open_device();

	const struct controller greedy = open_controller(0);
	const struct nvme_command unserved = keyed(connect, sizeof(struct nvme_connect_data));
	const ibal_t stalled = al;

	/* The first instance makes no more progress, so the target's reads stay unanswered. */
	sge.lkey = lkey;
	open_device();

	const struct controller bystander = open_controller(0);
	const struct link *witness = add_io_queue(greedy.id, 2);

	memory.capsule.command = unserved;
	for (int i = 0; i <= TASKS_PER_QUEUE; i++)
		require_ok(ibal_qp_post_send(greedy.admin->qp, &send));
	await_end(witness);
	require_working(bystander.io);
	require_ok(ibal_close(stalled, -1));
	close_device();
}

TEST(random_commands_get_responses_and_harm_no_other_queue)
{
	static const uint8_t opcodes[] = { NVME_WRITE, NVME_READ, NVME_IDENTIFY, NVME_SET_FEATURES,
					   NVME_FABRICS };
	unsigned seed = 1;

	open_device();

	const struct controller host = open_controller(0), bystander = open_controller(0);

	for (size_t i = 0; i < test_scale(1000); i++) {
		uint8_t bytes[sizeof(struct nvme_command)];
		struct nvme_command command;

		/* Mostly small numbers, which get past the first checks. */
		for (size_t j = 0; j < sizeof(bytes); j++)
			bytes[j] = (uint8_t)(rand_r(&seed) % 8 ? 0 : rand_r(&seed) % 3);
		memcpy(&command, bytes, sizeof(command));
		command.opcode = opcodes[i % ARRAY_SIZE(opcodes)];
		command.nsid = htole32(1);
		command = with_sgl(command, SGL_IN_CAPSULE, le64toh(command.sgl_address),
				   BLOCK_BYTES << rand_r(&seed) % 3, 0);
		require_ne(submit_bytes(i % 2 ? host.io : host.admin, command,
					sizeof(command) + (size_t)rand_r(&seed) % CAPSULE_DATA),
			   ENDED);
	}
	require_working(bystander.io);
	close_device();
}

TEST(a_malformed_request_is_rejected_with_its_reason)
{
	const struct nvme_request fine = { 0 }, newer = { .format = htole16(1) };
	const struct nvme_request deep = { .send_size_less_1 = htole16(QUEUE_DEPTH) };

	open_device();
	require_eq(request(&fine, 0)->rejection, REJECT_BAD_LENGTH);
	require_eq(request(&fine, sizeof(fine) - 1)->rejection, REJECT_BAD_LENGTH);
	require_eq(request(&newer, sizeof(newer))->rejection, REJECT_BAD_FORMAT);
	require_eq(request(&deep, sizeof(deep))->rejection, REJECT_BAD_QUEUE_SIZE);
	close_device();
}

TEST(a_queue_joins_only_an_enabled_controller_of_its_own_host_and_only_once)
{
	open_device();

	const struct controller host = open_controller(0);
	struct link *admin = dial(0), *same = dial(1), *io = dial(2), *beyond = dial(64);

	require_eq(submit(io, blocks(NVME_READ, 0, 1)), NVME_BAD_SEQUENCE);
	require_eq(set_enabled(admin, true), NVME_BAD_SEQUENCE);
	require_eq(connect_as(admin, ANY_CONTROLLER, "other", HOST_NAME, 0),
		   NVME_CONNECT_BAD_PARAMETER);
	require_eq(connect_as(io, 0, SUBSYSTEM, HOST_NAME, 0), NVME_CONNECT_BAD_PARAMETER);
	require_eq(connect_as(io, 60, SUBSYSTEM, HOST_NAME, 0), NVME_CONNECT_BAD_PARAMETER);
	require_eq(connect_as(io, host.id, SUBSYSTEM, "other", 0), NVME_CONNECT_BAD_PARAMETER);
	require_eq(connect_as(beyond, host.id, SUBSYSTEM, HOST_NAME, 0),
		   NVME_CONNECT_BAD_PARAMETER);
	require_eq(connect_as(same, host.id, SUBSYSTEM, HOST_NAME, 0), NVME_BAD_SEQUENCE);
	require_eq(connect_as(host.io, host.id, SUBSYSTEM, HOST_NAME, 0), NVME_BAD_SEQUENCE);

	require_eq(set_enabled(host.admin, false), NVME_OK);
	await_end(host.io);
	require_eq(connect_as(io, host.id, SUBSYSTEM, HOST_NAME, 0), NVME_BAD_SEQUENCE);
	require_eq(set_enabled(host.admin, true), NVME_OK);
	require_eq(connect_as(io, host.id, SUBSYSTEM, HOST_NAME, 0), NVME_OK);
	require_working(io);
	close_device();
}

TEST(the_io_queues_end_with_their_admin_queue)
{
	open_device();

	const struct controller host = open_controller(0);
	const struct link *second = add_io_queue(host.id, 2);

	require_ok(ibal_destroy(host.admin->qp.obj));
	await_end(host.io);
	await_end(second);
	close_device();
}

TEST(a_controller_lasts_for_its_keep_alive_time_after_the_last_keep_alive)
{
	const struct nvme_command keep_alive = command_of(NVME_KEEP_ALIVE, 0, 0, 0, 0);
	const uint64_t allowed = 600 * NS_PER_MS, start = ibal_now();
	uint64_t renewed;
	bool in_time;

	open_device();

	struct link *admin = dial(0);

	connect_as(admin, ANY_CONTROLLER, SUBSYSTEM, HOST_NAME, (uint32_t)(allowed / NS_PER_MS));
	while (ibal_now() < start + allowed / 2)
		require_ge(ibal_progress(al, 10), 0);
	renewed = ibal_now();
	/* On a machine that has stalled, the time can be up already. */
	in_time = !set_enabled(admin, true) && !submit(admin, keep_alive) &&
		  ibal_now() < start + allowed;
	await_end(admin);
	require_ge(ibal_now(), (in_time ? renewed : start) + allowed);
	require_lt(ibal_now(), start + 10 * NS_PER_S); /* the limit for a queue with no Connect */
	close_device();
}

/* It is last, since it fills the target. */
TEST(a_full_target_rejects_a_queue_and_serves_those_that_it_has)
{
	const struct link *link;

	open_device();

	const struct controller host = open_controller(0);

	do
		link = request_queue(0);
	while (link->connected);
	require_eq(link->rejection, REJECT_NO_RESOURCES);
	require_le(link_count, 2 * QUEUES_PER_CORE + 1);
	require_working(host.io);
	close_device();
}
