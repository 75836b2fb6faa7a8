#include "tests/iwarp/peer.h"

#include <netinet/tcp.h>
#include <stdlib.h>
#include <unistd.h>

struct rig *soft_rig(const char *name)
{
	struct rig *rig;

	require(!setenv("IBAL_DEVICE", name, 1) && !setenv("IBAL_TEST_JOIN", "connect", 1));
	require(!setenv("IBAL_TEST_ADDRESS", "127.0.0.1", 1));
	rig = rig_open(&(struct ibal_attr){ .log_level = IBAL_LOG_INFO });
	/* Zeros show what a scripted peer has left untouched. */
	memset(rig->mem->bytes, 0, RIG_MEM_SIZE);
	return rig;
}

static struct peer *new_peer(int fd)
{
	struct peer *peer = malloc(sizeof(*peer));

	require(peer);
	memset(peer, 0, offsetof(struct peer, input));
	peer->fd = fd;
	require(!setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)));
	return peer;
}

struct peer *peer_dial(const struct host *host)
{
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	require(!connect(fd, &host->address.any, sizeof(host->address.v4)));
	return new_peer(fd);
}

struct peer *peer_called_by(struct end *end, const struct ibal_conn_attr *attr)
{
	union address address = address_of("127.0.0.1", 0);
	socklen_t size = sizeof(address.v4);
	int listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), fd;
	struct peer *peer;

	require(!bind(listener, &address.any, size) && !listen(listener, 1));
	require(!getsockname(listener, &address.any, &size));
	require_ok(ibal_qp_connect(end->qp, &address.any, attr));
	while ((fd = accept(listener, NULL, NULL)) < 0)
		rig_step();
	close(listener);
	peer = new_peer(fd);
	peer->end = end;
	return peer;
}

void peer_close(struct peer *peer)
{
	close(peer->fd);
	free(peer);
}

void peer_reset(struct peer *peer)
{
	const struct linger at_once = { .l_onoff = 1 };

	require(!setsockopt(peer->fd, SOL_SOCKET, SO_LINGER, &at_once, sizeof(at_once)));
	peer_close(peer);
}

struct mpa_hello plain_hello(enum mpa_kind kind)
{
	return (struct mpa_hello){ .kind = kind, .revision = 1, .crc = true };
}

struct mpa_hello enhanced_hello(enum mpa_kind kind)
{
	struct mpa_hello hello = plain_hello(kind);

	hello.revision = 2;
	hello.enhanced = true;
	hello.peer_to_peer = kind == MPA_REQUEST;
	hello.rtr = MPA_RTR_WRITE;
	hello.ird = hello.ord = PEER_DEPTH;
	return hello;
}

struct mpa_hello peer_request(struct peer *peer, struct host *host, struct end *end,
			      struct mpa_hello request)
{
	unsigned index = host->count;

	peer->end = end;
	peer_say_hello(peer, request);
	require_ok(ibal_qp_accept(end->qp, await_request(host, index), NULL));
	return peer_hear_hello(peer, MPA_REPLY);
}

struct peer *peer_as_responder(struct end *end)
{
	struct peer *peer = peer_called_by(end, NULL);
	struct mpa_hello reply = enhanced_hello(MPA_REPLY);

	reply.ord = peer_hear_hello(peer, MPA_REQUEST).ird;
	peer_say_hello(peer, reply);
	await_event(&end->watch, IBAL_EVENT_CONNECTED);
	require_eq(peer_expect(peer, RDMAP_WRITE).payload_len, 0);
	peer_sync(peer);
	return peer;
}

struct peer *peer_as_initiator(struct end *end)
{
	struct host *host = host_open(end->watch.rig, NULL);
	struct peer *peer = peer_dial(host);

	require(!peer_request(peer, host, end, enhanced_hello(MPA_REQUEST)).reject);
	peer_send(peer, a_tagged(RDMAP_WRITE, 0, 0, 0));
	await_event(&end->watch, IBAL_EVENT_CONNECTED);
	rig_destroy(&host->watch);
	return peer;
}

bool peer_write(struct peer *peer, const void *bytes, size_t size)
{
	for (size_t done = 0; done < size;) {
		ssize_t sent = send(peer->fd, (const char *)bytes + done, size - done,
				    MSG_DONTWAIT | MSG_NOSIGNAL);

		if (sent < 0 && errno != EAGAIN)
			return false;
		if (sent < 0)
			rig_step();
		else
			done += (size_t)sent;
		if (sent > 0)
			rig_tick();
	}
	return true;
}

void peer_say_hello(struct peer *peer, struct mpa_hello hello)
{
	require(peer_write(peer, peer->frame, ibal__mpa_hello_build(peer->frame, &hello)));
}

size_t peer_build(struct peer *peer, struct rdmap_segment segment)
{
	ibal__rdmap_number(&peer->sent, &segment);
	return ibal__rdmap_build(peer->frame, &segment);
}

void peer_send(struct peer *peer, struct rdmap_segment segment)
{
	require(peer_write(peer, peer->frame, peer_build(peer, segment)));
}

struct rdmap_segment a_tagged(enum rdmap_opcode opcode, uint32_t stag, uint64_t offset,
			      size_t length)
{
	static uint8_t payload[UINT16_MAX];

	return (struct rdmap_segment){
		.opcode = opcode,
		.ddp = { .last = true, .stag = stag, .offset = offset },
		.payload = memset(payload, PEER_BYTE, length),
		.payload_len = length,
	};
}

struct rdmap_segment a_send(size_t length)
{
	return a_tagged(RDMAP_SEND, 0, 0, length);
}

struct rdmap_segment a_write(const struct buffer *to, size_t offset, size_t length)
{
	return a_tagged(RDMAP_WRITE, to->rkey, (uintptr_t)to->bytes + offset, length);
}

struct rdmap_segment a_read(const struct buffer *from, size_t offset, size_t length)
{
	return (struct rdmap_segment){
		.opcode = RDMAP_READ_REQUEST,
		.read = { .sink_stag = 7,
			  .source_stag = from->rkey,
			  .source_offset = (uintptr_t)from->bytes + offset,
			  .size = (uint32_t)length },
	};
}

struct rdmap_segment an_add(const struct buffer *to, size_t offset, uint64_t amount)
{
	return (struct rdmap_segment){
		.opcode = RDMAP_ATOMIC_REQUEST,
		.atomic = { .op = RDMAP_FETCH_ADD,
			    .stag = to->rkey,
			    .offset = (uintptr_t)to->bytes + offset,
			    .data = amount },
	};
}

/* Reads no further than the size that is wanted. Returns as peer_poll() does. */
static int gather(struct peer *peer, size_t wanted)
{
	while (peer->have < wanted) {
		ssize_t got =
			recv(peer->fd, peer->input + peer->have, wanted - peer->have, MSG_DONTWAIT);

		if (got < 0 && errno == EAGAIN)
			return 0;
		if (got <= 0) {
			peer->error = got ? errno : peer->error;
			return -1;
		}
		peer->have += (size_t)got;
		rig_tick();
	}
	return 1;
}

struct mpa_hello peer_hear_hello(struct peer *peer, enum mpa_kind kind)
{
	struct mpa_hello hello;
	size_t missing = 0;

	do {
		int result = gather(peer, peer->have + missing);

		require_msg(result >= 0, "the connection ended before a hello: error %d",
			    peer->error);
		if (!result)
			rig_step();
		require_eq(ibal__mpa_hello_parse(peer->input, peer->have, kind, &hello, &missing),
			   IWARP_OK);
	} while (missing);
	peer->size = peer->have;
	peer->have = 0;
	return hello;
}

int peer_poll(struct peer *peer, struct rdmap_segment *segment)
{
	int result = gather(peer, MPA_LENGTH_SIZE);

	if (result > 0)
		result = gather(peer, ibal__mpa_frame_needs(peer->input, peer->have));
	if (result <= 0)
		return result;
	require_eq(ibal__rdmap_receive(&peer->received, peer->input, segment), IWARP_OK);
	peer->size = peer->have;
	peer->have = 0;
	return 1;
}

bool peer_read(struct peer *peer, struct rdmap_segment *segment)
{
	int result;

	while (!(result = peer_poll(peer, segment)))
		rig_step();
	return result > 0;
}

/* A QP whose peer has been silent since the handshake may send an empty Write at any time. */
static bool read_past_nudge(struct peer *peer, struct rdmap_segment *segment)
{
	while (peer_read(peer, segment)) {
		if (segment->opcode != RDMAP_WRITE || segment->payload_len)
			return true;
	}
	return false;
}

struct rdmap_segment peer_expect(struct peer *peer, enum rdmap_opcode opcode)
{
	struct rdmap_segment segment;

	require_msg(opcode == RDMAP_WRITE ? peer_read(peer, &segment)
					  : read_past_nudge(peer, &segment),
		    "the connection ended before opcode %d: error %d", opcode, peer->error);
	require_msg(segment.opcode == opcode, "opcode %d came in place of %d (%s)", segment.opcode,
		    opcode,
		    segment.opcode == RDMAP_TERMINATE
			    ? ibal__iwarp_fault_text(segment.terminate.fault)
			    : "no Terminate");
	return segment;
}

int peer_expect_end(struct peer *peer)
{
	struct rdmap_segment segment;

	require_msg(!read_past_nudge(peer, &segment), "opcode %d came before the end",
		    segment.opcode);
	require_eq(peer->have, 0);
	return peer->error;
}

void peer_sync(struct peer *peer)
{
	peer_send(peer, (struct rdmap_segment){ .opcode = RDMAP_READ_REQUEST });
	require_eq(peer_expect(peer, RDMAP_READ_RESPONSE).payload_len, 0);
}

void peer_expect_terminate(struct peer *peer, enum iwarp_fault fault, int status)
{
	enum iwarp_fault told = peer_expect(peer, RDMAP_TERMINATE).terminate.fault;

	require_msg(told == fault, "the Terminate says \"%s\", not \"%s\"",
		    ibal__iwarp_fault_text(told), ibal__iwarp_fault_text(fault));
	require_eq(peer_expect_end(peer), 0);
	require_eq(await_end(peer->end), status);
	peer_close(peer);
}

void post(struct end *end, enum ibv_wr_opcode opcode, struct ibv_sge sge,
	  const struct buffer *remote)
{
	struct ibv_send_wr wr = {
		.wr_id = end->sends.posted,
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = opcode,
		.send_flags = IBV_SEND_SIGNALED,
		.imm_data = htonl(0x01020304),
	};

	if (remote && opcode >= IBV_WR_ATOMIC_CMP_AND_SWP) {
		wr.wr.atomic.remote_addr = (uintptr_t)remote->bytes;
		wr.wr.atomic.rkey = remote->rkey;
		wr.wr.atomic.compare_add = 1;
	} else if (remote) {
		wr.wr.rdma.remote_addr = (uintptr_t)remote->bytes;
		wr.wr.rdma.rkey = remote->rkey;
	}
	require_ok(end_post_send(end, &wr));
}

void post_recv(struct end *end, struct ibv_sge sge)
{
	const struct ibv_recv_wr wr = { .wr_id = end->recvs.posted, .sg_list = &sge, .num_sge = 1 };

	require_ok(end_post_recv(end, &wr));
}

bool is_all(const void *bytes, size_t size, uint8_t value)
{
	const uint8_t *at = bytes;

	return !size || (*at == value && !memcmp(at, at + 1, size - 1));
}

void require_untouched(const struct buffer *buffer)
{
	require_msg(is_all(buffer->bytes, buffer->length, 0), "something was placed");
}

void require_logged(struct rig *rig, const char *part)
{
	char *log = rig_log(rig);

	require_contains(log, part);
	free(log);
}
