#include "al/provider/soft/iwarp/mpa.h"

#include <stdlib.h>
#include <string.h>

#include "tests/support/test.h"

#define REQUEST "MPA ID Req Frame"
#define REPLY "MPA ID Rep Frame"

enum {
	ANY_RTR = MPA_RTR_SEND | MPA_RTR_WRITE | MPA_RTR_READ
};

/* Parses from a block of exactly that size, so that the memory checkers see any read beyond it. */
static enum iwarp_fault parse_prefix(const void *bytes, size_t have, enum mpa_kind kind,
				     size_t *missing)
{
	uint8_t *copy = malloc(have ? have : 1);
	struct mpa_hello hello;
	enum iwarp_fault fault;

	require(copy);
	memcpy(copy, bytes, have);
	fault = ibal__mpa_hello_parse(copy, have, kind, &hello, missing);
	free(copy);
	return fault;
}

static struct mpa_hello parse_whole(const void *bytes, size_t size, enum mpa_kind kind)
{
	struct mpa_hello hello;
	size_t missing;

	require_eq(ibal__mpa_hello_parse(bytes, size, kind, &hello, &missing), IWARP_OK);
	require_eq(missing, 0);
	return hello;
}

static struct mpa_hello enhanced(enum mpa_kind kind, uint16_t ird, uint16_t ord, unsigned rtr)
{
	return (struct mpa_hello){ .kind = kind,
				   .revision = 2,
				   .crc = true,
				   .enhanced = true,
				   .peer_to_peer = rtr,
				   .rtr = rtr,
				   .ird = ird,
				   .ord = ord };
}

static void require_built_as(const struct mpa_hello *hello, const char *expected, size_t size)
{
	uint8_t frame[MPA_HELLO_MAX];
	struct mpa_hello parsed = parse_whole(expected, size, hello->kind);

	require_eq(ibal__mpa_hello_build(frame, hello), size);
	require_eq(memcmp(frame, expected, size), 0);
	memset(frame, 0, sizeof(frame));
	require_eq(ibal__mpa_hello_build(frame, &parsed), size);
	require_eq(memcmp(frame, expected, size), 0);
}

TEST(mpa_hellos_match_known_bytes)
{
	struct mpa_hello hello = enhanced(MPA_REQUEST, 1, 0x102, 0);

	require_built_as(&hello, REQUEST "\x50\x02\x00\x04\x00\x01\x01\x02", 24);
	hello = enhanced(MPA_REQUEST, 8, 4, MPA_RTR_SEND);
	require_built_as(&hello, REQUEST "\x50\x02\x00\x04\xc0\x08\x00\x04", 24);
	hello = enhanced(MPA_REQUEST, 8, 4, MPA_RTR_READ);
	require_built_as(&hello, REQUEST "\x50\x02\x00\x04\x80\x08\x40\x04", 24);
	hello = enhanced(MPA_REPLY, 8, 4, MPA_RTR_WRITE);
	hello.private_data = "hi";
	hello.private_data_len = 2;
	require_built_as(&hello, REPLY "\x50\x02\x00\x06\x80\x08\x80\x04hi", 26);
	hello = (struct mpa_hello){
		.kind = MPA_REPLY, .revision = 1, .markers = true, .reject = true
	};
	require_built_as(&hello, REPLY "\xa0\x01\x00\x00", 20);
}

TEST(an_mpa_hello_split_at_any_byte_never_asks_beyond_its_end)
{
	static const uint8_t data[MPA_PRIVATE_MAX];
	struct mpa_hello hello = enhanced(MPA_REQUEST, 1, 1, 0);
	uint8_t frame[MPA_HELLO_MAX + 8] = { 0 };

	hello.private_data = data;
	for (size_t len = 0; len <= MPA_PRIVATE_MAX; len += MPA_PRIVATE_MAX / 4) {
		size_t size, missing;

		hello.private_data_len = len;
		size = ibal__mpa_hello_build(frame, &hello);
		for (size_t have = 0; have < size; have++) {
			require_eq(parse_prefix(frame, have, MPA_REQUEST, &missing), IWARP_OK);
			require_gt(missing, 0);
			require_le(have + missing, size);
		}
		require_eq(parse_whole(frame, size, MPA_REQUEST).private_data_len, len);
		require_eq(parse_whole(frame, size + 8, MPA_REQUEST).private_data_len, len);
	}
}

TEST(a_bad_mpa_hello_is_refused_at_the_first_byte_that_shows_it)
{
	static const struct {
		const char *bytes;
		size_t size;
	} cases[] = {
		{ "G", 1 },
		{ REPLY, 10 },
		{ REQUEST "\x40\x00", 18 },
		{ REQUEST "\x40\x03", 18 },
		{ REQUEST "\x40\x01\x02\x01", 20 },
		{ REQUEST "\x50\x02\x00\x03", 20 },
	};
	size_t missing;

	for (size_t i = 0; i < sizeof(cases) / sizeof(cases[0]); i++) {
		require_eq(parse_prefix(cases[i].bytes, cases[i].size - 1, MPA_REQUEST, &missing),
			   IWARP_OK);
		require_eq(parse_prefix(cases[i].bytes, cases[i].size, MPA_REQUEST, &missing),
			   MPA_FAULT_HANDSHAKE);
	}
}

TEST(mpa_bits_that_do_not_apply_are_ignored)
{
	struct mpa_hello hello = parse_whole(REQUEST "\x3f\x01\x00\x04wxyz", 24, MPA_REQUEST);

	require(!hello.enhanced && !hello.reject && !hello.crc);
	require_eq(hello.ird, MPA_DEPTH_UNSAID);
	require_eq(hello.private_data_len, 4);
	hello = parse_whole(REQUEST "\x50\x02\x00\x04\x40\x01\xc0\x02", 24, MPA_REQUEST);
	require(!hello.peer_to_peer && !hello.rtr && hello.ird == 1 && hello.ord == 2);
}

TEST(private_data_that_overflows_an_mpa_hello_is_refused)
{
	static const uint8_t data[513];
	struct mpa_hello hello = enhanced(MPA_REQUEST, 1, 1, 0);
	uint8_t frame[MPA_HELLO_MAX];

	hello.private_data = data;
	hello.private_data_len = MPA_PRIVATE_MAX + 1;
	require_eq(ibal__mpa_hello_build(frame, &hello), 0);
	hello.enhanced = false;
	hello.private_data_len = 512;
	require_eq(ibal__mpa_hello_build(frame, &hello), MPA_HELLO_MAX);
	hello.private_data_len = 513;
	require_eq(ibal__mpa_hello_build(frame, &hello), 0);
}

TEST(after_an_mpa_handshake_neither_end_reads_deeper_than_the_other_serves)
{
	for (unsigned depths = 0; depths < 256; depths++) {
		struct mpa_hello request = enhanced(MPA_REQUEST, depths & 3, depths >> 2 & 3, 0);
		struct mpa_terms offer = { depths >> 4 & 3, depths >> 6 & 3, ANY_RTR };
		struct mpa_terms responder = offer, initiator;
		struct mpa_hello reply = ibal__mpa_answer(&request, &responder);

		require_eq(ibal__mpa_agree(&request, &reply, &initiator), IWARP_OK);
		require_eq(initiator.ord, request.ord < offer.ird ? request.ord : offer.ird);
		require_eq(responder.ord, offer.ord < request.ird ? offer.ord : request.ird);
		require_ge(initiator.ird, responder.ord);
		require_ge(responder.ird, initiator.ord);
		require(!initiator.rtr && !responder.rtr);
	}
}

TEST(an_mpa_reply_mirrors_the_revision_and_insists_on_the_crc)
{
	struct mpa_hello request = parse_whole(REQUEST "\x00\x01\x00\x00", 20, MPA_REQUEST);
	struct mpa_terms terms = { .ird = 16, .ord = 8 };
	struct mpa_hello reply = ibal__mpa_answer(&request, &terms);

	require_built_as(&reply, REPLY "\x40\x01\x00\x00", 20);
	require(terms.ird == 16 && terms.ord == 8);
	request = enhanced(MPA_REQUEST, MPA_DEPTH_UNSAID, MPA_DEPTH_UNSAID, 0);
	reply = ibal__mpa_answer(&request, &terms);
	require_built_as(&reply, REPLY "\x50\x02\x00\x04\x3f\xff\x3f\xff", 24);
	request.markers = true;
	require(ibal__mpa_answer(&request, &terms).reject);
}

TEST(peer_to_peer_ends_settle_on_one_rtr_or_fail)
{
	for (unsigned offered = 1; offered <= ANY_RTR; offered++) {
		for (unsigned handled = 1; handled <= ANY_RTR; handled++) {
			struct mpa_hello request = enhanced(MPA_REQUEST, 1, 1, offered);
			struct mpa_terms responder = { 1, 1, handled }, initiator;
			struct mpa_hello reply = ibal__mpa_answer(&request, &responder);

			require_eq(__builtin_popcount(reply.rtr), 1);
			require(reply.rtr & handled);
			require_eq(ibal__mpa_agree(&request, &reply, &initiator),
				   offered & handled ? IWARP_OK : MPA_FAULT_RTR);
			require_eq(initiator.rtr, responder.rtr & offered);
		}
	}
}

TEST(an_mpa_reply_that_asks_too_much_is_refused)
{
	struct mpa_hello request = enhanced(MPA_REQUEST, 4, 4, 0);
	struct mpa_hello reply = enhanced(MPA_REPLY, 4, 5, 0);
	struct mpa_terms terms;

	require_eq(ibal__mpa_agree(&request, &reply, &terms), MPA_FAULT_IRD);
	reply.ord = 4;
	reply.markers = true;
	require_eq(ibal__mpa_agree(&request, &reply, &terms), MPA_FAULT_HANDSHAKE);
	reply.markers = false;
	request.revision = 1;
	request.enhanced = false;
	require_eq(ibal__mpa_agree(&request, &reply, &terms), MPA_FAULT_HANDSHAKE);
}

static size_t build_in_two_pieces(uint8_t *frame, const char *payload, size_t len, size_t split)
{
	struct mpa_builder builder;

	ibal__mpa_frame_begin(&builder, frame, 0, len);
	ibal__mpa_frame_add(&builder, payload, split);
	ibal__mpa_frame_add(&builder, payload + split, len - split);
	return ibal__mpa_frame_end(&builder);
}

TEST(an_fpdu_is_padded_with_zeros_however_its_payload_is_split)
{
	static const char payload[] = "the quick brown fox";
	uint8_t frame[32];

	for (size_t len = 0; len < sizeof(payload); len++) {
		for (size_t split = 0; split <= len; split++) {
			size_t size, checked;

			memset(frame, 0xff, sizeof(frame));
			size = build_in_two_pieces(frame, payload, len, split);
			require_eq(size, (len + 5) / 4 * 4 + 4);
			require_eq(memcmp(frame + 2, payload, len), 0);
			require_eq(memcmp(frame + 2 + len, "\0\0\0", size - len - 6), 0);
			require_eq(frame[size], 0xff);
			require_eq(ibal__mpa_frame_check(frame, &checked), IWARP_OK);
			require_eq(checked, len);
		}
	}
}

TEST(an_fpdu_split_at_any_byte_is_complete_only_at_its_end)
{
	uint8_t frame[16];
	size_t size = build_in_two_pieces(frame, "payload", 7, 0);

	for (size_t have = 0; have < size; have++) {
		require_gt(ibal__mpa_frame_needs(frame, have), have);
		require_le(ibal__mpa_frame_needs(frame, have), size);
	}
	require_eq(ibal__mpa_frame_needs(frame, size), size);
	require_eq(ibal__mpa_frame_needs((const uint8_t *)"\xff\xff", 2), MPA_FRAME_MAX);
}

TEST(any_flipped_bit_fails_the_crc_of_an_fpdu)
{
	static uint8_t frame[MPA_FRAME_MAX];
	size_t size = build_in_two_pieces(frame, "payload", 7, 0), len;

	for (size_t bit = 0; bit < 8 * size; bit++) {
		frame[bit / 8] ^= (uint8_t)(1U << bit % 8);
		require_eq(ibal__mpa_frame_check(frame, &len), MPA_FAULT_CRC);
		frame[bit / 8] ^= (uint8_t)(1U << bit % 8);
	}
}
