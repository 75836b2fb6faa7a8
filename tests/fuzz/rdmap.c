/* The input is one DDP segment. It is parsed bare, and then in a frame whose CRC is right. */
#include <stdlib.h>
#include <string.h>

#include "al/provider/soft/iwarp/rdmap.h"
#include "complib/util.h"
#include "tests/fuzz/fuzz.h"
#include "tests/support/fpdu.h"

static uint8_t built[MPA_FRAME_MAX];

static void require_terminate_is_sound(enum iwarp_fault fault, const uint8_t *culprit)
{
	uint8_t frame[RDMAP_CONTROL_FRAME_MAX];
	size_t size = ibal__rdmap_build_terminate(frame, fault, culprit);
	struct rdmap_sequence sequence = { 0 };
	struct rdmap_segment segment;

	require_eq(ibal__mpa_frame_needs(frame, size), size);
	require_eq(ibal__rdmap_receive(&sequence, frame, &segment), IWARP_OK);
	require_eq(segment.opcode, RDMAP_TERMINATE);
	require_eq(segment.terminate.fault, fault);
}

/* Parsing drops reserved bits, so it is the second building that must equal the first. */
static void require_survives_the_wire(const struct rdmap_segment *segment, size_t size)
{
	uint8_t *first;
	struct rdmap_segment again;
	size_t len;

	require_eq(ibal__rdmap_build(built, segment), size);
	first = fuzz_copy(built, size);
	require_eq(ibal__mpa_frame_check(first, &len), IWARP_OK);
	require_eq(ibal__rdmap_parse(first + MPA_LENGTH_SIZE, len, &again), IWARP_OK);
	require_eq(ibal__rdmap_build(built, &again), size);
	require(!memcmp(first, built, size));
	free(first);
}

static void receive(const uint8_t *frame, enum iwarp_fault expected)
{
	struct rdmap_sequence sequence = { 0 };
	struct rdmap_segment segment;
	enum iwarp_fault fault = ibal__rdmap_receive(&sequence, frame, &segment);

	require(fault == expected ||
		(!expected && (fault == DDP_FAULT_MSN || fault == DDP_FAULT_OFFSET)));
	if (fault)
		require_terminate_is_sound(fault, frame);
}

void fuzz_run(const uint8_t *bytes, size_t size)
{
	size_t len = min_size(size, UINT16_MAX), frame_size = fpdu_wrap(built, bytes, len);
	uint8_t *frame = fuzz_copy(built, frame_size);
	struct rdmap_segment segment;
	enum iwarp_fault fault = ibal__rdmap_parse(bytes, len, &segment);

	receive(frame, fault);
	if (!fault && segment.opcode == RDMAP_TERMINATE)
		require(*ibal__iwarp_fault_text(segment.terminate.fault));
	else if (!fault)
		require_survives_the_wire(&segment, frame_size);

	frame[frame_size - 1] ^= 1;
	receive(frame, MPA_FAULT_CRC);
	free(frame);
}

static void add_frame(const uint8_t *frame)
{
	fuzz_add_seed(frame + MPA_LENGTH_SIZE, fpdu_segment_len(frame));
}

void fuzz_make_seeds(void)
{
	for (enum rdmap_opcode opcode = 0; opcode < RDMAP_OPCODES; opcode++) {
		struct rdmap_segment segment = { .opcode = opcode, .ddp.last = true };
		struct rdmap_sequence sequence = { 0 };
		uint8_t terminate[RDMAP_CONTROL_FRAME_MAX];

		if (opcode == RDMAP_TERMINATE)
			continue;
		if (opcode < RDMAP_TERMINATE && opcode != RDMAP_READ_REQUEST) {
			segment.payload = "payload";
			segment.payload_len = strlen(segment.payload);
		}
		ibal__rdmap_number(&sequence, &segment);
		ibal__rdmap_build(built, &segment);
		add_frame(built);
		ibal__rdmap_build_terminate(terminate, RDMAP_FAULT_STAG, built);
		add_frame(terminate);
	}
}
