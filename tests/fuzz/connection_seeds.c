/* Scripts for the connection target, in which the peer speaks with the library's own framing. */
#include <string.h>

#include "al/provider/soft/iwarp/conn.h"
#include "tests/fuzz/connection.h"
#include "tests/fuzz/fuzz.h"
#include "tests/support/fpdu.h"

#define DEPTH 4

static struct script {
	uint8_t bytes[2048];
	size_t size;
	struct rdmap_sequence sequence;
} script;

static void put(uint32_t number, size_t size)
{
	while (size--)
		script.bytes[script.size++] = (uint8_t)(number >> 8 * size);
}

static void put_string(const uint8_t *bytes, size_t size)
{
	put((uint32_t)size, 2);
	memcpy(script.bytes + script.size, bytes, size);
	script.size += size;
}

static void put_frame(const uint8_t *frame, uint32_t zeros)
{
	put(STEP_SEGMENT, 1);
	put_string(frame + MPA_LENGTH_SIZE, fpdu_segment_len(frame));
	put(zeros, 2);
	put(script.size % 2 ? 7 : 0, 1);
}

static void put_segment(struct rdmap_segment segment, uint32_t payload_len)
{
	uint8_t frame[RDMAP_CONTROL_FRAME_MAX];

	segment.payload_len = payload_len;
	ibal__rdmap_number(&script.sequence, &segment);
	segment.payload_len = 0;
	ibal__rdmap_build(frame, &segment);
	put_frame(frame, payload_len);
}

static void put_tagged(enum rdmap_opcode opcode, uint32_t stag, uint64_t offset, uint32_t length)
{
	const struct ddp_header ddp = { .last = true, .stag = stag, .offset = offset };

	put_segment((struct rdmap_segment){ .opcode = opcode, .ddp = ddp }, length);
}

static void put_post(enum ibv_wr_opcode opcode, uint32_t length)
{
	put(STEP_SEND, 1);
	put(opcode, 1);
	put(0, 1);
	put(length, 3);
}

static void put_recv(uint32_t length)
{
	put(STEP_RECV, 1);
	put(length, 3);
}

static void put_handshake(unsigned options)
{
	bool enhanced = !(options & SCRIPT_REVISION_1);
	const struct mpa_hello hello = {
		.kind = options & SCRIPT_INITIATOR ? MPA_REPLY : MPA_REQUEST,
		.revision = enhanced ? 2 : 1,
		.enhanced = enhanced,
		.peer_to_peer = enhanced && !(options & SCRIPT_INITIATOR),
		.rtr = MPA_RTR_WRITE,
		.ird = DEPTH,
		.ord = DEPTH,
	};
	uint8_t bytes[MPA_HELLO_MAX];

	script = (struct script){ .size = 0 };
	put(options, 1);
	put(DEPTH << 4 | DEPTH, 1);
	put(STEP_BYTES, 1);
	put_string(bytes, ibal__mpa_hello_build(bytes, &hello));
	put_tagged(RDMAP_WRITE, 1, 0, 0);
}

static void peer_sends(void)
{
	put_recv(100000);
	put_recv(64);
	put_recv(0);
	put_segment((struct rdmap_segment){ .opcode = RDMAP_SEND }, 60000);
	put_segment((struct rdmap_segment){ .opcode = RDMAP_SEND, .ddp.last = true }, 100);
	put_segment((struct rdmap_segment){ .opcode = RDMAP_IMMEDIATE,
					    .immediate = IWARP_IMMEDIATE_FOR_SEND },
		    0);
	put_segment((struct rdmap_segment){ .opcode = RDMAP_SEND_SOLICITED, .ddp.last = true }, 9);
	put_tagged(RDMAP_WRITE, region_key(REGION_OPEN), (uintptr_t)region_bytes[REGION_OPEN], 32);
	put_segment((struct rdmap_segment){ .opcode = RDMAP_IMMEDIATE }, 0);
}

static void peer_reaches(enum region region, enum rdmap_opcode opcode)
{
	uint32_t key = region_key(region), size = region == REGION_OPEN ? OPEN_SIZE : SMALL_SIZE;
	uint64_t address = (uintptr_t)region_bytes[region];
	struct rdmap_segment segment = { .opcode = opcode };

	if (opcode == RDMAP_WRITE) {
		put_tagged(opcode, key, address + size - 8, 8);
		return;
	}
	if (opcode == RDMAP_READ_REQUEST)
		segment.read = (struct rdmap_read){ 1, key, 0, address, size };
	else
		segment.atomic = (struct rdmap_atomic){ .stag = key, .offset = address };
	put_segment(segment, 0);
	put_segment(segment, 0);
}

static void peer_answers(void)
{
	put_post(IBV_WR_RDMA_READ, 100);
	put_post(IBV_WR_SEND_WITH_IMM, 70000);
	put_post(IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
	put_post(IBV_WR_RDMA_WRITE_WITH_IMM, OPEN_SIZE);
	put_tagged(RDMAP_READ_RESPONSE, iwarp_sink_stag(0), 0, 100);
	put_segment(
		(struct rdmap_segment){ .opcode = RDMAP_ATOMIC_RESPONSE, .atomic_response.id = 2 },
		0);
	put(STEP_READ, 1);
	put(STEP_TICK, 1);
}

static void peer_terminates(void)
{
	const struct rdmap_segment request = { .opcode = RDMAP_READ_REQUEST, .ddp.msn = 1 };
	uint8_t culprit[RDMAP_CONTROL_FRAME_MAX], frame[RDMAP_CONTROL_FRAME_MAX];

	put_post(IBV_WR_RDMA_READ, 100);
	ibal__rdmap_build(culprit, &request);
	ibal__rdmap_build_terminate(frame, RDMAP_FAULT_STAG, culprit);
	put_frame(frame, 0);
}

void fuzz_make_seeds(void)
{
	static void (*const talks[])(void) = { peer_sends, peer_answers, peer_terminates };
	static const enum rdmap_opcode accesses[] = { RDMAP_WRITE, RDMAP_READ_REQUEST,
						      RDMAP_ATOMIC_REQUEST };

	for (unsigned options = 0; options < 2 * SCRIPT_SRQ; options++) {
		for (size_t i = 0; i < ARRAY_SIZE(talks); i++) {
			put_handshake(options);
			talks[i]();
			fuzz_add_seed(script.bytes, script.size);
		}
	}
	for (enum region region = 0; region < REGIONS; region++) {
		for (size_t i = 0; i < ARRAY_SIZE(accesses); i++) {
			put_handshake(0);
			peer_reaches(region, accesses[i]);
			fuzz_add_seed(script.bytes, script.size);
		}
	}
}
