/*
 * Frames that break the rules. Each must draw its Terminate, end that connection alone with one
 * event, and place nothing, not even of a good frame that follows it.
 */
#include "tests/iwarp/peer.h"

#define TARGET_SIZE 64
#define INBOX_SIZE 32

/* Offsets into a frame. */
enum {
	DDP_CONTROL = MPA_LENGTH_SIZE,
	RDMAP_CONTROL,
	QUEUE_LOW = MPA_LENGTH_SIZE + 9,
	MSN_LOW = QUEUE_LOW + 4,
	OFFSET_LOW = MSN_LOW + 4,
	ATOMIC_OP_LOW = OFFSET_LOW + 4,
};

static struct rig *rig;
static struct pair bystanders;
static struct buffer *target, *inbox;

static void begin(void)
{
	rig = soft_rig("soft");
	bystanders = rig_pair(rig, NULL);
	target = rig_buffer(rig, TARGET_SIZE);
	inbox = rig_buffer(rig, INBOX_SIZE);
}

static struct peer *new_peer_in(ibal_pd_t pd, bool initiator)
{
	struct end *end = rig_qp_in(rig, pd, NULL);

	return initiator ? peer_as_initiator(end) : peer_as_responder(end);
}

static struct peer *new_peer(bool initiator)
{
	struct peer *peer = new_peer_in(rig->pd, initiator);

	post_recv(peer->end, buffer_sge(inbox, 0, INBOX_SIZE));
	return peer;
}

/* The frame is in peer->frame. */
static void require_refused(struct peer *peer, size_t size, enum iwarp_fault fault, int status)
{
	uint8_t packet[256];
	struct end *end = peer->end;
	size_t next;

	memcpy(packet, peer->frame, size);
	next = peer_build(peer, a_write(target, 0, 8));
	memcpy(packet + size, peer->frame, next);
	require(peer_write(peer, packet, size + next));
	peer_expect_terminate(peer, fault, status);

	require_eq(end->recvs.returned, end->recvs.posted);
	require(!end->recvs.posted || await_recv(end, 0)->wc.status != IBV_WC_SUCCESS);
	require_untouched(target);
	require_untouched(inbox);
	require_logged(rig, ibal__iwarp_fault_text(fault));
	rig_exchange(bystanders.a, bystanders.b);
	require_eq(end->watch.counts[IBAL_EVENT_DISCONNECTED], 1);
}

/* Flips bits of one byte, and changes the length by so much, before the CRC is computed. */
static void refuse_altered(struct rdmap_segment segment, size_t at, uint8_t flip, int longer,
			   enum iwarp_fault fault)
{
	for (int initiator = 0; initiator <= 1; initiator++) {
		struct peer *peer = new_peer(initiator);
		size_t len;

		peer_build(peer, segment);
		len = fpdu_segment_len(peer->frame) + (size_t)longer;
		peer->frame[at] ^= flip;
		require_refused(peer, fpdu_reseal(peer->frame, len), fault, -ECONNRESET);
	}
}

static void refuse(struct rdmap_segment segment, enum iwarp_fault fault)
{
	refuse_altered(segment, 0, 0, 0, fault);
}

static void refuse_every_access(const struct buffer *buffer, size_t offset,
				enum iwarp_fault of_a_write, enum iwarp_fault of_the_rest)
{
	refuse(a_write(buffer, offset, 8), of_a_write);
	refuse(a_read(buffer, offset, 8), of_the_rest);
	refuse(an_add(buffer, offset, 1), of_the_rest);
	require_untouched(buffer);
}

TEST(the_frames_that_other_tests_spoil_are_accepted_unspoiled)
{
	struct peer *peer;

	begin();
	peer = new_peer(true);
	peer_send(peer, a_write(target, TARGET_SIZE - 8, 8));
	peer_send(peer, a_send(INBOX_SIZE));
	peer_send(peer, an_add(target, 0, 3));
	peer_send(peer, a_read(target, 0, TARGET_SIZE));
	require_eq(peer_expect(peer, RDMAP_ATOMIC_RESPONSE).atomic_response.original, 0);
	require(!memcmp(peer_expect(peer, RDMAP_READ_RESPONSE).payload, target->bytes,
			TARGET_SIZE));
	require_eq(*(uint64_t *)target->bytes, 3);
	require(is_all(target->bytes + TARGET_SIZE - 8, 8, PEER_BYTE));
	require_eq(await_recv(peer->end, 0)->wc.byte_len, INBOX_SIZE);
	require(is_all(inbox->bytes, INBOX_SIZE, PEER_BYTE));
	peer_close(peer);
	rig_close(rig);
}

TEST(a_wrong_crc_is_terminated)
{
	begin();
	for (int i = 0; i < 4; i++) {
		struct peer *peer = new_peer(i % 2);
		size_t size = peer_build(peer, i / 2 ? a_send(8) : a_write(target, 0, 8));

		peer->frame[size - 1] ^= 0x80;
		require_refused(peer, size, MPA_FAULT_CRC, -ECONNRESET);
	}
	rig_close(rig);
}

TEST(a_key_that_was_never_issued_or_has_been_destroyed_is_terminated)
{
	struct buffer guess, *gone;

	begin();
	guess = *target;
	guess.rkey = 0;
	refuse_every_access(&guess, 0, DDP_FAULT_STAG, RDMAP_FAULT_STAG);
	gone = rig_buffer(rig, TARGET_SIZE);
	rig_destroy(&gone->watch);
	refuse_every_access(gone, 0, DDP_FAULT_STAG, RDMAP_FAULT_STAG);
	rig_close(rig);
}

TEST(a_key_is_valid_only_on_connections_of_its_own_pd)
{
	struct ibal_mr_attr attr = { .length = 8, .access = RIG_ACCESS | IBV_ACCESS_REMOTE_ATOMIC };
	struct buffer *foreign;
	struct peer *peer;
	ibal_pd_t pd;

	begin();
	require_ok(ibal_pd_create(rig->dev, NULL, &pd));
	foreign = rig_buffer_in(rig, pd, &attr);
	refuse_every_access(foreign, 0, DDP_FAULT_WRONG_STREAM, RDMAP_FAULT_WRONG_STREAM);

	peer = new_peer_in(pd, true);
	peer_send(peer, a_write(foreign, 0, 8));
	peer_sync(peer);
	require(is_all(foreign->bytes, 8, PEER_BYTE));
	peer_close(peer);
	rig_close(rig);
}

TEST(an_access_that_the_region_does_not_allow_is_terminated)
{
	struct ibal_mr_attr attr = { .length = 8, .access = IBV_ACCESS_LOCAL_WRITE };

	begin();
	refuse_every_access(rig_buffer_in(rig, rig->pd, &attr), 0, RDMAP_FAULT_RIGHTS,
			    RDMAP_FAULT_RIGHTS);
	attr.access = RIG_ACCESS;
	refuse(an_add(rig_buffer_in(rig, rig->pd, &attr), 0, 1), RDMAP_FAULT_RIGHTS);
	rig_close(rig);
}

TEST(an_access_that_leaves_its_region_by_one_byte_or_wraps_is_terminated)
{
	size_t to_the_top;

	begin();
	refuse_every_access(target, TARGET_SIZE, DDP_FAULT_BOUNDS, RDMAP_FAULT_BOUNDS);
	refuse_every_access(target, (size_t)-8, DDP_FAULT_BOUNDS, RDMAP_FAULT_BOUNDS);
	refuse(a_write(target, 1, TARGET_SIZE), DDP_FAULT_BOUNDS);
	refuse(a_write(target, SIZE_MAX, 2), DDP_FAULT_BOUNDS);
	refuse(a_read(target, 0, TARGET_SIZE + 1), RDMAP_FAULT_BOUNDS);
	refuse(a_read(target, 0, UINT32_MAX), RDMAP_FAULT_BOUNDS);
	to_the_top = SIZE_MAX - (uintptr_t)target->bytes;
	refuse(a_write(target, to_the_top, 2), DDP_FAULT_WRAP);
	refuse(a_read(target, to_the_top, 2), RDMAP_FAULT_WRAP);
	refuse(an_add(target, 4, 1), RDMAP_FAULT_STREAM);
	rig_close(rig);
}

TEST(a_segment_of_the_wrong_length_is_terminated)
{
	begin();
	refuse_altered(a_send(0), 0, 0, -DDP_UNTAGGED_SIZE, DDP_FAULT_LOCAL);
	refuse_altered(a_send(0), 0, 0, -1, DDP_FAULT_LOCAL);
	refuse_altered(a_write(target, 0, 0), 0, 0, -1, DDP_FAULT_LOCAL);
	refuse_altered(a_read(target, 0, 8), 0, 0, -1, RDMAP_FAULT_STREAM);
	refuse_altered(a_read(target, 0, 8), 0, 0, 1, DDP_FAULT_TOO_LONG);
	refuse_altered(an_add(target, 0, 1), 0, 0, -1, RDMAP_FAULT_STREAM);
	refuse_altered(an_add(target, 0, 1), DDP_CONTROL, 0x40, 0, RDMAP_FAULT_STREAM);
	rig_close(rig);
}

TEST(a_send_that_is_longer_than_its_receive_fails_it_and_is_terminated)
{
	struct peer *peer;
	struct end *end;

	begin();
	peer = new_peer(true);
	end = peer->end;
	require_refused(peer, peer_build(peer, a_send(INBOX_SIZE + 1)), DDP_FAULT_TOO_LONG, -EIO);
	require_eq(await_recv(end, 0)->wc.status, IBV_WC_LOC_LEN_ERR);
	require_eq(await_event(&end->watch, IBAL_EVENT_DISCONNECTED)->event.wc_status,
		   IBV_WC_LOC_LEN_ERR);
	rig_close(rig);
}

TEST(a_send_or_an_immediate_that_finds_no_receive_is_terminated)
{
	const struct rdmap_segment immediate = { .opcode = RDMAP_IMMEDIATE };

	begin();
	for (int i = 0; i < 2; i++) {
		struct peer *peer = new_peer_in(rig->pd, true);

		require_refused(peer, peer_build(peer, i ? immediate : a_send(1)),
				DDP_FAULT_NO_BUFFER, -ECONNRESET);
	}
	rig_close(rig);
}

TEST(an_unknown_version_opcode_or_queue_is_terminated)
{
	begin();
	refuse_altered(a_send(8), DDP_CONTROL, 3, 0, DDP_FAULT_UNTAGGED_VERSION);
	refuse_altered(a_write(target, 0, 8), DDP_CONTROL, 1, 0, DDP_FAULT_TAGGED_VERSION);
	refuse_altered(a_send(8), RDMAP_CONTROL, 0xc0, 0, RDMAP_FAULT_VERSION);
	for (uint8_t opcode = RDMAP_OPCODES; opcode < 16; opcode++)
		refuse_altered(a_send(8), RDMAP_CONTROL, RDMAP_SEND ^ opcode, 0,
			       RDMAP_FAULT_OPCODE);
	refuse_altered(a_send(8), RDMAP_CONTROL, RDMAP_SEND ^ RDMAP_WRITE, 0, RDMAP_FAULT_OPCODE);
	refuse_altered(a_write(target, 0, 8), RDMAP_CONTROL, RDMAP_SEND, 0, RDMAP_FAULT_OPCODE);
	refuse_altered(an_add(target, 0, 1), ATOMIC_OP_LOW, 1, 0, RDMAP_FAULT_OPCODE);
	refuse_altered(a_send(8), QUEUE_LOW, RDMAP_QUEUE_REQUEST, 0, DDP_FAULT_QUEUE);
	refuse_altered(a_send(8), QUEUE_LOW, RDMAP_QUEUES, 0, DDP_FAULT_QUEUE);
	rig_close(rig);
}

TEST(a_peer_cannot_invalidate_the_key_of_an_mr)
{
	begin();
	refuse(a_tagged(RDMAP_SEND_INVALIDATE, target->rkey, 0, 8), RDMAP_FAULT_INVALIDATE);
	refuse(a_tagged(RDMAP_SEND_SOLICITED_INVALIDATE, target->rkey, 0, 8),
	       RDMAP_FAULT_INVALIDATE);
	rig_close(rig);
}

TEST(a_message_or_a_segment_out_of_sequence_is_terminated)
{
	begin();
	refuse_altered(a_send(8), MSN_LOW, 1, 0, DDP_FAULT_MSN);
	refuse_altered(a_send(8), MSN_LOW, 3, 0, DDP_FAULT_MSN);
	refuse_altered(an_add(target, 0, 1), MSN_LOW, 8, 0, DDP_FAULT_MSN);
	refuse_altered(a_send(8), OFFSET_LOW, 4, 0, DDP_FAULT_OFFSET);
	refuse_altered(a_read(target, 0, 8), OFFSET_LOW, 4, 0, DDP_FAULT_OFFSET);
	rig_close(rig);
}

TEST(a_replayed_atomic_is_applied_once)
{
	struct peer *peer;
	size_t size;

	begin();
	peer = new_peer(true);
	size = peer_build(peer, an_add(target, 0, 1));
	require(peer_write(peer, peer->frame, size) && peer_write(peer, peer->frame, size));
	peer_expect(peer, RDMAP_ATOMIC_RESPONSE);
	peer_expect_terminate(peer, DDP_FAULT_MSN, -ECONNRESET);
	require_eq(*(uint64_t *)target->bytes, 1);
	rig_close(rig);
}

TEST(a_response_that_nobody_asked_for_is_terminated)
{
	struct rdmap_segment response;

	begin();
	response = a_write(target, 0, 8);
	response.opcode = RDMAP_READ_RESPONSE;
	refuse(response, RDMAP_FAULT_OPCODE);
	refuse((struct rdmap_segment){ .opcode = RDMAP_ATOMIC_RESPONSE }, RDMAP_FAULT_OPCODE);
	rig_close(rig);
}

static void refuse_answer(enum ibv_wr_opcode opcode, struct rdmap_segment answer,
			  enum iwarp_fault fault)
{
	struct peer *peer = new_peer(true);
	struct end *end = peer->end;

	post(end, opcode, buffer_sge(target, 0, 8), target);
	if (opcode == IBV_WR_RDMA_READ)
		answer.ddp.stag += peer_expect(peer, RDMAP_READ_REQUEST).read.sink_stag;
	else
		answer.atomic_response.id += peer_expect(peer, RDMAP_ATOMIC_REQUEST).atomic.id;
	require_refused(peer, peer_build(peer, answer), fault, -EIO);
	require_eq(await_send(end, 0)->wc.status, IBV_WC_BAD_RESP_ERR);
}

TEST(a_response_that_does_not_fit_its_request_fails_it_and_is_terminated)
{
	const enum ibv_wr_opcode read = IBV_WR_RDMA_READ, add = IBV_WR_ATOMIC_FETCH_AND_ADD;
	const struct rdmap_segment sum = { .opcode = RDMAP_ATOMIC_RESPONSE,
					   .atomic_response = { .id = 1, .original = 1 } };

	begin();
	refuse_answer(read, a_tagged(RDMAP_READ_RESPONSE, 1, 0, 8), DDP_FAULT_STAG);
	refuse_answer(read, a_tagged(RDMAP_READ_RESPONSE, 0, 1, 7), DDP_FAULT_BOUNDS);
	refuse_answer(read, a_tagged(RDMAP_READ_RESPONSE, 0, 0, 9), DDP_FAULT_BOUNDS);
	refuse_answer(read, a_tagged(RDMAP_READ_RESPONSE, 0, 0, 7), DDP_FAULT_BOUNDS);
	refuse_answer(read, sum, RDMAP_FAULT_OPCODE);
	refuse_answer(add, sum, RDMAP_FAULT_STREAM);
	refuse_answer(add, a_tagged(RDMAP_READ_RESPONSE, 0, 0, 8), RDMAP_FAULT_OPCODE);
	rig_close(rig);
}

TEST(the_sink_of_a_read_is_no_key_for_a_write)
{
	struct rdmap_read read;
	struct peer *peer;

	begin();
	peer = new_peer(true);
	post(peer->end, IBV_WR_RDMA_READ, buffer_sge(target, 0, 8), rig->mem);
	read = peer_expect(peer, RDMAP_READ_REQUEST).read;
	require_refused(
		peer, peer_build(peer, a_tagged(RDMAP_WRITE, read.sink_stag, read.sink_offset, 8)),
		DDP_FAULT_STAG, -ECONNRESET);
	rig_close(rig);
}

/* With random keys, the chance that 64 of them agree in any one bit is below 2^-57. */
TEST(keys_vary_in_every_bit_and_differ_between_devices)
{
	struct rig *twin = soft_rig("soft");
	uint32_t ones = 0, zeros = 0, same = 0;

	rig = soft_rig("soft");
	for (int i = 0; i < 64; i++) {
		uint32_t key = rig_buffer(rig, 8)->rkey;

		ones |= key;
		zeros |= ~key;
		same += key == rig_buffer(twin, 8)->rkey;
	}
	require_eq(ones & zeros, UINT32_MAX);
	require_le(same, 1);
	rig_close(rig);
	rig_close(twin);
}
