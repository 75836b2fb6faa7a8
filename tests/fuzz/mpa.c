/* The input is the start of a connection: an MPA request or reply. */
#include <stdlib.h>
#include <string.h>

#include "al/provider/soft/iwarp/mpa.h"
#include "tests/fuzz/fuzz.h"

#define EVERY_RTR (MPA_RTR_SEND | MPA_RTR_WRITE | MPA_RTR_READ)
#define DEPTH 16

static void require_same(const struct mpa_hello *a, const struct mpa_hello *b)
{
	require(a->revision == b->revision && a->markers == b->markers && a->crc == b->crc);
	require(a->reject == b->reject && a->enhanced == b->enhanced);
	require(a->peer_to_peer == b->peer_to_peer && a->rtr == b->rtr);
	require(a->ird == b->ird && a->ord == b->ord);
	require_eq(a->private_data_len, b->private_data_len);
	require(!a->private_data_len ||
		!memcmp(a->private_data, b->private_data, a->private_data_len));
}

static void require_survives_the_wire(const struct mpa_hello *hello)
{
	uint8_t bytes[MPA_HELLO_MAX];
	size_t size = ibal__mpa_hello_build(bytes, hello), missing;
	struct mpa_hello again;

	require_eq(ibal__mpa_hello_parse(bytes, size, hello->kind, &again, &missing), IWARP_OK);
	require_eq(missing, 0);
	require_same(hello, &again);
}

static void answer(const struct mpa_hello *request)
{
	struct mpa_terms ours = { DEPTH, DEPTH, EVERY_RTR }, theirs;
	struct mpa_hello reply = ibal__mpa_answer(request, &ours);
	enum iwarp_fault fault = ibal__mpa_agree(request, &reply, &theirs);

	require_survives_the_wire(&reply);
	require(reply.crc && !reply.markers && reply.reject == request->markers);
	require(ours.ord <= DEPTH && ours.ord <= request->ird);
	require_eq(fault, request->peer_to_peer && !request->rtr ? MPA_FAULT_RTR : IWARP_OK);
	require(fault || theirs.rtr == ours.rtr);
}

static struct mpa_hello our_request(uint8_t revision)
{
	return (struct mpa_hello){
		.revision = revision,
		.crc = true,
		.enhanced = revision == 2,
		.peer_to_peer = revision == 2,
		.rtr = revision == 2 ? MPA_RTR_WRITE | MPA_RTR_READ : 0,
		.ird = DEPTH,
		.ord = DEPTH,
	};
}

static void agree(const struct mpa_hello *reply)
{
	for (uint8_t revision = 1; revision <= 2; revision++) {
		const struct mpa_hello request = our_request(revision);
		struct mpa_terms terms;

		if (ibal__mpa_agree(&request, reply, &terms))
			continue;
		require(!reply->markers && reply->revision <= revision);
		require(terms.ird == DEPTH && terms.ord <= DEPTH && terms.ord <= reply->ird);
		require(!(terms.rtr & ~request.rtr) && !(terms.rtr & (terms.rtr - 1)));
	}
}

/* Gives the parser only as much as it asks for, which must come to what it makes of the whole. */
static void parse(const uint8_t *bytes, size_t size, enum mpa_kind kind)
{
	struct mpa_hello whole, hello;
	size_t have = 0, missing = 0, lacks;
	enum iwarp_fault verdict = ibal__mpa_hello_parse(bytes, size, kind, &whole, &lacks), fault;

	do {
		uint8_t *copy;

		have += missing;
		require_le(have, MPA_HELLO_MAX);
		if (have > size) {
			require(verdict || lacks);
			return;
		}
		copy = fuzz_copy(bytes, have);
		fault = ibal__mpa_hello_parse(copy, have, kind, &hello, &missing);
		if (!fault && !missing)
			require_same(&hello, &whole);
		free(copy);
	} while (!fault && missing);

	require_eq(fault, verdict);
	if (fault)
		return;
	require_survives_the_wire(&whole);
	if (kind == MPA_REQUEST)
		answer(&whole);
	else
		agree(&whole);
}

void fuzz_run(const uint8_t *bytes, size_t size)
{
	parse(bytes, size, MPA_REQUEST);
	parse(bytes, size, MPA_REPLY);
}

static void add_hello(struct mpa_hello hello, size_t private_data_len)
{
	static const char private_data[MPA_PRIVATE_MAX] = "private";
	uint8_t bytes[MPA_HELLO_MAX];

	hello.private_data = private_data;
	hello.private_data_len = private_data_len;
	fuzz_add_seed(bytes, ibal__mpa_hello_build(bytes, &hello));
}

void fuzz_make_seeds(void)
{
	for (uint8_t revision = 1; revision <= 2; revision++) {
		const struct mpa_hello request = our_request(revision);
		struct mpa_terms terms = { DEPTH, DEPTH, EVERY_RTR };

		add_hello(request, 0);
		add_hello(request, MPA_PRIVATE_MAX);
		add_hello(ibal__mpa_answer(&request, &terms), 8);
	}
}
