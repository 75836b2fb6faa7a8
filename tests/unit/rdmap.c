/* DDP and RDMAP, against frames written out from the RFCs' layouts. */
#include "al/provider/soft/iwarp/rdmap.h"

#include <stdlib.h>
#include <string.h>

#include "tests/support/test.h"

#define SEND "4143 00000000 00000000 00000001 00000000"
#define READ "4141 00000000 00000001 00000001 00000000"
#define READ_BODY "11111111 2222222222222220 00000033 44444444 5555555555555550"
#define ATOMIC "414a 00000000 00000001 00000001 00000000"
#define ATOMIC_OPERANDS "0000000000000005 0000000000000006 0000000000000007 0000000000000008"
#define TERMINATE "4147 00000000 00000002 00000001 00000000"
#define WRITE "c140 aabbccdd 0102030405060708"

enum {
	ROOM = 128
};

static size_t unhex(uint8_t *bytes, const char *hex)
{
	size_t len = 0;

	for (; *hex; hex++) {
		if (*hex == ' ')
			continue;
		bytes[len++] = (uint8_t)strtoul((char[]){ hex[0], hex[1], 0 }, NULL, 16);
		hex++;
	}
	return len;
}

static size_t frame_of(uint8_t *frame, const char *segment_hex)
{
	struct mpa_builder builder;

	ibal__mpa_frame_begin(&builder, frame, unhex(frame + MPA_LENGTH_SIZE, segment_hex), 0);
	return ibal__mpa_frame_end(&builder);
}

static void require_frame(const uint8_t *frame, size_t size, const char *segment_hex)
{
	uint8_t expected[ROOM];

	require_msg(size == frame_of(expected, segment_hex) && memcmp(frame, expected, size) == 0,
		    "the frame is not %s", segment_hex);
}

/* Any payload is gone when this returns. */
static enum iwarp_fault receive_first(const char *segment_hex, struct rdmap_segment *segment)
{
	struct rdmap_sequence received = { 0 };
	uint8_t frame[ROOM];

	frame_of(frame, segment_hex);
	return ibal__rdmap_receive(&received, frame, segment);
}

TEST(a_send_matches_a_known_frame_crc_included)
{
	static const uint8_t zeros[24];
	struct rdmap_segment send = { .opcode = RDMAP_SEND,
				      .ddp = { .last = true, .msn = 1 },
				      .payload = zeros,
				      .payload_len = 24 };
	uint8_t frame[ROOM], expected[ROOM];
	size_t size = unhex(expected, "002a" SEND
				      "000000000000000000000000 000000000000000000000000 b7243ec3");

	require_eq(ibal__rdmap_build(frame, &send), size);
	require_eq(memcmp(frame, expected, size), 0);
}

static const struct {
	const char *hex;
	struct rdmap_segment segment;
} known[] = {
	{ WRITE "616263",
	  { .opcode = RDMAP_WRITE,
	    .ddp = { .last = true, .stag = 0xaabbccdd, .offset = 0x0102030405060708 },
	    .payload = "abc",
	    .payload_len = 3 } },
	{ "8142 00000009 0000000000000010",
	  { .opcode = RDMAP_READ_RESPONSE, .ddp = { .stag = 9, .offset = 16 } } },
	{ READ READ_BODY,
	  { .opcode = RDMAP_READ_REQUEST,
	    .read = { .sink_stag = 0x11111111,
		      .sink_offset = 0x2222222222222220,
		      .size = 0x33,
		      .source_stag = 0x44444444,
		      .source_offset = 0x5555555555555550 } } },
	{ "0143 00000000 00000000 00000001 00000000 61",
	  { .opcode = RDMAP_SEND, .payload = "a", .payload_len = 1 } },
	{ "4144 00000007 00000000 00000001 00000000",
	  { .opcode = RDMAP_SEND_INVALIDATE, .ddp = { .last = true, .stag = 7 } } },
	{ "4145 00000000 00000000 00000001 00000000",
	  { .opcode = RDMAP_SEND_SOLICITED, .ddp.last = true } },
	{ "4146 00000007 00000000 00000001 00000000",
	  { .opcode = RDMAP_SEND_SOLICITED_INVALIDATE, .ddp = { .last = true, .stag = 7 } } },
	{ "4148 00000000 00000000 00000001 00000000 0102030405060708",
	  { .opcode = RDMAP_IMMEDIATE, .immediate = 0x0102030405060708 } },
	{ "4149 00000000 00000000 00000001 00000000 0000000000000001",
	  { .opcode = RDMAP_IMMEDIATE_SOLICITED, .immediate = 1 } },
	{ ATOMIC "00000002 00000003 00000004 0000000000000040" ATOMIC_OPERANDS,
	  { .opcode = RDMAP_ATOMIC_REQUEST,
	    .atomic = { .op = RDMAP_COMPARE_SWAP,
			.id = 3,
			.stag = 4,
			.offset = 0x40,
			.data = 5,
			.data_mask = 6,
			.compare = 7,
			.compare_mask = 8 } } },
	{ "414b 00000000 00000003 00000001 00000000 00000003 8000000000000009",
	  { .opcode = RDMAP_ATOMIC_RESPONSE,
	    .atomic_response = { .id = 3, .original = 0x8000000000000009 } } },
};

#define KNOWN (sizeof(known) / sizeof(known[0]))

TEST(every_rdmap_message_is_built_and_parsed_as_the_rfcs_lay_it_out)
{
	for (size_t i = 0; i < KNOWN; i++) {
		struct rdmap_sequence sent = { 0 }, received = { 0 };
		struct rdmap_segment segment = known[i].segment, parsed = { 0 };
		uint8_t frame[ROOM], again[ROOM];
		size_t size;

		ibal__rdmap_number(&sent, &segment);
		size = ibal__rdmap_build(frame, &segment);
		require_frame(frame, size, known[i].hex);
		require_eq(ibal__rdmap_frame_size(segment.opcode, segment.payload_len), size);
		require_le(size, RDMAP_CONTROL_FRAME_MAX);
		require_eq(ibal__rdmap_receive(&received, frame, &parsed), IWARP_OK);
		require_frame(again, ibal__rdmap_build(again, &parsed), known[i].hex);
	}
}

TEST(each_malformed_segment_names_its_terminate)
{
	static const struct {
		enum iwarp_fault fault;
		const char *hex;
	} cases[] = {
		{ DDP_FAULT_LOCAL, "" },
		{ DDP_FAULT_LOCAL, "c140 aabbccdd 01020304050607" },
		{ DDP_FAULT_LOCAL, "4143 00000000 00000000 00000001 000000" },
		{ DDP_FAULT_TAGGED_VERSION, "c040 aabbccdd 0102030405060708" },
		{ DDP_FAULT_UNTAGGED_VERSION, "4243 00000000 00000000 00000001 00000000" },
		{ DDP_FAULT_WRAP, "c140 aabbccdd ffffffffffffffff 0000" },
		{ IWARP_OK, "c140 aabbccdd ffffffffffffffff 00" },
		{ DDP_FAULT_QUEUE, "4143 00000000 00000004 00000001 00000000" },
		{ DDP_FAULT_QUEUE, "4143 00000000 00000001 00000001 00000000" },
		{ DDP_FAULT_MSN, "4143 00000000 00000000 00000000 00000000" },
		{ DDP_FAULT_MSN, "4143 00000000 00000000 00000002 00000000" },
		{ DDP_FAULT_OFFSET, "4143 00000000 00000000 00000001 00000001" },
		{ DDP_FAULT_TOO_LONG, "4143 00000000 00000000 00000001 ffffffff 00" },
		{ DDP_FAULT_TOO_LONG, READ READ_BODY "00" },
		{ RDMAP_FAULT_VERSION, "4183 00000000 00000000 00000001 00000000" },
		{ RDMAP_FAULT_OPCODE, "414c 00000000 00000000 00000001 00000000" },
		{ RDMAP_FAULT_OPCODE, "4140 00000000 00000000 00000001 00000000" },
		{ RDMAP_FAULT_OPCODE, "c143 aabbccdd 0102030405060708" },
		{ RDMAP_FAULT_OPCODE,
		  ATOMIC "00000001 00000003 00000004 0000000000000040" ATOMIC_OPERANDS },
		{ RDMAP_FAULT_STREAM,
		  ATOMIC "00000000 00000003 00000004 0000000000000044" ATOMIC_OPERANDS },
		{ RDMAP_FAULT_STREAM, READ "11111111" },
		{ RDMAP_FAULT_STREAM, "0141 00000000 00000001 00000001 00000000" READ_BODY },
		{ RDMAP_FAULT_STREAM, TERMINATE "1202" },
		{ RDMAP_FAULT_WRAP,
		  READ "00000001 0000000000000000 00000002 00000001 ffffffffffffffff" },
		{ RDMAP_FAULT_WRAP,
		  READ "00000001 ffffffffffffffff 00000002 00000001 0000000000000000" },
		{ IWARP_OK, READ "00000000 ffffffffffffffff 00000000 00000000 ffffffffffffffff" },
	};
	struct rdmap_segment segment;

	for (size_t i = 0; i < sizeof(cases) / sizeof(cases[0]); i++) {
		enum iwarp_fault fault = receive_first(cases[i].hex, &segment);

		require_msg(fault == cases[i].fault, "%s gave \"%s\"", cases[i].hex,
			    ibal__iwarp_fault_text(fault));
	}
}

TEST(each_ddp_queue_counts_its_own_messages_and_wraps)
{
	struct rdmap_sequence sent = { .queues[RDMAP_QUEUE_SEND].messages = UINT32_MAX - 2 };
	struct rdmap_sequence received = sent;
	struct rdmap_segment send = { .opcode = RDMAP_SEND, .payload = "abc", .payload_len = 3 };
	struct rdmap_segment read = { .opcode = RDMAP_READ_REQUEST }, parsed;
	uint8_t frame[ROOM];

	for (uint32_t i = 0; i < 12; i++) {
		send.ddp.last = i % 3 == 2;
		ibal__rdmap_number(&sent, &send);
		ibal__rdmap_build(frame, &send);
		require_eq(ibal__rdmap_receive(&received, frame, &parsed), IWARP_OK);
		require_eq(parsed.ddp.msn, UINT32_MAX - 1 + i / 3);
		require_eq(parsed.ddp.offset, i % 3 * 3);
		require_eq(ibal__rdmap_receive(&received, frame, &parsed),
			   send.ddp.last ? DDP_FAULT_MSN : DDP_FAULT_OFFSET);

		ibal__rdmap_number(&sent, &read);
		ibal__rdmap_build(frame, &read);
		require_eq(ibal__rdmap_receive(&received, frame, &parsed), IWARP_OK);
		require_eq(parsed.ddp.msn, i + 1);
	}
}

TEST(a_terminate_quotes_only_what_can_be_trusted)
{
	static const struct {
		enum iwarp_fault fault;
		const char *culprit, *body;
	} cases[] = {
		{ DDP_FAULT_NO_BUFFER, SEND "6162", TERMINATE "1202c000 0014" SEND },
		{ DDP_FAULT_STAG, WRITE "61", TERMINATE "1100c000 000f" WRITE },
		{ RDMAP_FAULT_RIGHTS, READ READ_BODY, TERMINATE "0102e000 002e" READ READ_BODY },
		{ DDP_FAULT_MSN, READ READ_BODY, TERMINATE "1203c000 002e" READ },
		{ RDMAP_FAULT_STREAM, READ "11", TERMINATE "0207c000 0013" READ },
		{ RDMAP_FAULT_STREAM, "4143", TERMINATE "02070000" },
		{ MPA_FAULT_CRC, SEND, TERMINATE "20020000" },
		{ RDMAP_FAULT_LOCAL, SEND, TERMINATE "00000000" },
	};
	uint8_t culprit[ROOM], frame[RDMAP_CONTROL_FRAME_MAX];

	for (size_t i = 0; i < sizeof(cases) / sizeof(cases[0]); i++) {
		frame_of(culprit, cases[i].culprit);
		require_frame(frame, ibal__rdmap_build_terminate(frame, cases[i].fault, culprit),
			      cases[i].body);
	}
	require_frame(frame, ibal__rdmap_build_terminate(frame, MPA_FAULT_IRD, NULL),
		      TERMINATE "20060000");
}

TEST(every_known_terminate_cause_survives_the_wire)
{
	unsigned count = 0;

	for (unsigned code = 0; code <= UINT16_MAX; code++) {
		enum iwarp_fault fault = (enum iwarp_fault)(IWARP_FAULT | code);
		struct rdmap_sequence received = { 0 };
		uint8_t frame[RDMAP_CONTROL_FRAME_MAX];
		struct rdmap_segment parsed;

		if (strcmp(ibal__iwarp_fault_text(fault), "unknown cause") == 0)
			continue;
		ibal__rdmap_build_terminate(frame, fault, NULL);
		require_eq(ibal__rdmap_receive(&received, frame, &parsed), IWARP_OK);
		require_eq(parsed.opcode, RDMAP_TERMINATE);
		require_eq(parsed.terminate.fault, fault);
		count++;
	}
	require_eq(count, 33);
}

TEST(a_terminate_is_understood_in_the_rfcs_bit_order_and_in_siws)
{
	static const struct {
		const char *hex;
		enum iwarp_fault fault;
		bool has_culprit;
	} cases[] = {
		{ TERMINATE "1202c000 0012" SEND, DDP_FAULT_NO_BUFFER, true },
		{ TERMINATE "21020300 0012" SEND, DDP_FAULT_NO_BUFFER, true },
		{ TERMINATE "10000300 0012" SEND, RDMAP_FAULT_STAG, true },
		{ TERMINATE "20060300 0012" SEND, RDMAP_FAULT_OPCODE, true },
		{ TERMINATE "02020000", MPA_FAULT_CRC, false },
		{ TERMINATE "1202c000 0012 4143", DDP_FAULT_NO_BUFFER, false },
		{ TERMINATE "7f330000", (enum iwarp_fault)(IWARP_FAULT | 0x7f33), false },
	};
	struct rdmap_segment parsed;

	for (size_t i = 0; i < sizeof(cases) / sizeof(cases[0]); i++) {
		require_eq(receive_first(cases[i].hex, &parsed), IWARP_OK);
		require_eq(parsed.terminate.fault, cases[i].fault);
		require_eq(parsed.terminate.has_culprit, cases[i].has_culprit);
		if (cases[i].has_culprit)
			require(parsed.terminate.culprit_opcode == RDMAP_SEND &&
				parsed.terminate.culprit.msn == 1);
	}
}

TEST(atomics_honour_their_masks)
{
	struct rdmap_atomic add = { .op = RDMAP_FETCH_ADD, .data = 0x0101 };
	struct rdmap_atomic swap = { .op = RDMAP_COMPARE_SWAP,
				     .data = 0xabcd,
				     .data_mask = 0xff00,
				     .compare = 0x9934,
				     .compare_mask = 0x00ff };

	require_eq(ibal__rdmap_atomic_result(&add, UINT64_MAX), 0x0100);
	add.data_mask = 0x8080;
	require_eq(ibal__rdmap_atomic_result(&add, 0x7fff), 0x8000);
	require_eq(ibal__rdmap_atomic_result(&add, 0xff7f), 0x0080);
	require_eq(ibal__rdmap_atomic_result(&swap, 0x1234), 0xab34);
	require_eq(ibal__rdmap_atomic_result(&swap, 0x1235), 0x1235);
}

/* The frame is exactly as long as it says, so that the memory checkers see any read beyond it. */
static void receive_or_terminate(const uint8_t *bytes, size_t len)
{
	uint8_t *frame = malloc(mpa_frame_size(len)), reply[RDMAP_CONTROL_FRAME_MAX];
	struct rdmap_sequence received = { 0 };
	struct rdmap_segment parsed;
	struct mpa_builder builder;
	enum iwarp_fault fault;

	require(frame);
	ibal__mpa_frame_begin(&builder, frame, 0, len);
	ibal__mpa_frame_add(&builder, bytes, len);
	ibal__mpa_frame_end(&builder);
	fault = ibal__rdmap_receive(&received, frame, &parsed);
	if (fault) {
		require_le(ibal__rdmap_build_terminate(reply, fault, frame), sizeof(reply));
		require_eq(ibal__rdmap_receive(&received, reply, &parsed), IWARP_OK);
		require_eq(parsed.terminate.fault, fault);
	} else if (parsed.payload) {
		require((const uint8_t *)parsed.payload + parsed.payload_len == frame + 2 + len);
	}
	free(frame);
}

TEST(a_segment_cut_anywhere_with_any_bit_flipped_is_parsed_or_terminated)
{
	for (size_t i = 0; i <= KNOWN; i++) {
		uint8_t bytes[ROOM] = { 0 };
		size_t len = unhex(bytes, i < KNOWN ? known[i].hex
						    : TERMINATE "0102e000 002e" READ READ_BODY);

		for (size_t bit = 0; bit < 8 * len; bit++) {
			bytes[bit / 8] ^= (uint8_t)(1U << bit % 8);
			for (size_t cut = bit / 8; cut <= len + 1; cut++)
				receive_or_terminate(bytes, cut);
			bytes[bit / 8] ^= (uint8_t)(1U << bit % 8);
		}
	}
}
