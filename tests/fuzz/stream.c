/*
 * The stream protocol. The input is a hello, and then a script for two ends, which may also damage
 * messages on their way. Until it does, neither end may refuse a message or outrun the other's
 * receives, and they must be able to finish. Whatever comes, their accounts must stay sound.
 */
#include <stdlib.h>
#include <string.h>

#include "al/stream/protocol.h"
#include "tests/fuzz/fuzz.h"

#define RECEIVES (WIRE_DATA_CREDITS + WIRE_RESERVE)
#define MOST_CONTROL_MESSAGES 27

enum act {
	WRITE,
	PUSH,
	READ,
	SEND,
	RECEIVE,
	OFFER,
	WITHDRAW,
	FETCH,
	DECLINE,
	GREET,
	SHUT,
	QUIT,
	PAUSE,
	DAMAGE,
	ACTS
};

struct end {
	struct protocol protocol;
	struct end *peer;
	uint8_t wire[RECEIVES][WIRE_MESSAGE_SIZE]; /* on their way to the peer */
	unsigned head, tail, greetings;
	uint32_t fetching;
	uint64_t given, taken; /* bytes of offers */
};

static bool damaged, refused;

static void try_hello(const uint8_t *bytes, size_t size)
{
	uint8_t *copy = fuzz_copy(bytes, size), again[IBAL_PORTABLE_PRIVATE_DATA];
	char why[WIRE_WHY_SIZE] = "";
	struct wire_hello hello;

	if (ibal__wire_get_hello(copy, size, &hello, why)) {
		require(why[0]);
	} else {
		size_t length = ibal__wire_put_hello(again, &hello);

		require(hello.window >= IBAL_STREAM_MIN_WINDOW &&
			hello.window <= IBAL_STREAM_MAX_WINDOW);
		require_le(length, size);
		again[5] = copy[5]; /* unknown flags are ignored */
		require(!memcmp(again, copy, length));
	}
	free(copy);
}

static void check_account(const struct protocol *p)
{
	require(p->out.freed <= p->out.announced && p->out.announced <= p->out.written);
	require_le(p->out.written - p->out.freed, p->window);
	require_le(p->out.messages - p->out.acked, WIRE_DATA_CREDITS);
	require_le(protocol_open_offers(p), WIRE_MAX_OFFERS);
	require(p->in.credited <= p->in.consumed && p->in.consumed <= p->in.arrived);
	require_le(p->in.arrived - p->in.credited, p->window);
	require_le(p->in.offers.made - p->in.offers.answered, WIRE_MAX_OFFERS);
	for (size_t i = 0; i < WIRE_MAX_OFFERS; i++) {
		require_le(p->out.offers.ring[i].taken, p->out.offers.ring[i].length);
		require_le(p->in.offers.ring[i].length, WIRE_MAX_OFFER);
	}
}

static bool send_one(struct end *end)
{
	struct wire_message message;
	unsigned control = 0;

	if ((damaged && end->tail - end->head == RECEIVES) ||
	    !ibal__protocol_next(&end->protocol, true, &message))
		return false;
	require_lt(end->tail - end->head, RECEIVES);
	if (message.type == WIRE_DATA)
		require_le(protocol_index(&end->protocol, message.position) + message.length,
			   end->protocol.window);
	ibal__wire_put_message(end->wire[end->tail++ % RECEIVES], &message);
	for (unsigned i = end->head; i != end->tail; i++)
		control += end->wire[i % RECEIVES][3] != WIRE_DATA;
	require(damaged || control <= MOST_CONTROL_MESSAGES);
	return true;
}

static void retire_offers(struct end *end)
{
	struct outgoing *out = &end->protocol.out;

	while (out->offers_retired != out->offers.answered)
		end->given += offer_at(&out->offers, out->offers_retired++)->taken;
}

static bool receive_one(struct end *end)
{
	char why[WIRE_WHY_SIZE] = "";
	struct end *peer = end->peer;
	uint8_t before[sizeof(end->protocol)];

	if (peer->head == peer->tail)
		return false;
	memcpy(before, &end->protocol, sizeof(before));
	if (!ibal__protocol_receive(&end->protocol, peer->wire[peer->head++ % RECEIVES],
				    WIRE_MESSAGE_SIZE, why)) {
		retire_offers(end);
		if (end->protocol.in.pause == PAUSE_GRANTED) {
			/* The ring's pages go now, so no write can be in it that is not known. */
			require(damaged ||
				end->protocol.in.arrived == peer->protocol.out.announced);
			end->protocol.in.pause = PAUSE_OVER;
		}
		return true;
	}
	require_msg(damaged && why[0], "a true message was refused: %s", why);
	require(!memcmp(before, (const uint8_t *)&end->protocol, sizeof(before)));
	refused = true;
	return false;
}

/* Finishes the fetch that is under way, or else begins one. */
static bool fetch(struct end *end, uint32_t amount)
{
	struct offer *offer = ibal__protocol_unclaimed(&end->protocol);

	if (end->fetching) {
		ibal__protocol_fetched(&end->protocol, end->fetching);
		end->taken += end->fetching;
		end->fetching = 0;
		return true;
	}
	if (!offer)
		return false;
	end->fetching = min_u32(amount, offer->length - offer->claimed);
	offer->claimed += end->fetching;
	return true;
}

static void perform(struct end *end, enum act act, uint32_t amount)
{
	struct protocol *p = &end->protocol;
	bool may_write = !p->out.ending && !protocol_open_offers(p);

	if (act == WRITE && may_write) {
		p->out.written += min_size(amount, protocol_room(p));
	} else if (act == READ) {
		p->in.consumed += min_size(amount, protocol_unread(p));
	} else if (act == SEND) {
		send_one(end);
	} else if (act == RECEIVE) {
		receive_one(end);
	} else if (act == OFFER && !p->out.ending && protocol_may_offer(p)) {
		ibal__protocol_offer(p, 0, amount + 1, 0);
	} else if (act == FETCH) {
		fetch(end, amount);
	} else if (act == GREET && end->greetings < WIRE_MAX_GREETINGS) {
		end->greetings++;
		p->update_due = true;
	} else if (act == PAUSE && p->in.pause == PAUSE_NONE) {
		p->in.pause = PAUSE_WANTED;
	} else if (act == DAMAGE && end->head != end->tail) {
		end->wire[end->head % RECEIVES][(amount >> 8) % WIRE_MESSAGE_SIZE] =
			(uint8_t)amount;
		damaged = true;
	}
	p->out.push |= act == PUSH;
	p->out.withdrawing |= act == WITHDRAW;
	p->in.offers.stopped |= act == DECLINE && p->in.offers.made != p->in.offers.answered;
	p->out.ending |= act == SHUT;
	p->in.quitting |= act == QUIT;
}

/* Once all is sent and read, most of the window must be free again. */
static void run_dry(struct end *ends)
{
	for (bool busy = true; busy;) {
		busy = false;
		for (struct end *end = ends; end < ends + 2; end++) {
			perform(end, PUSH, 0);
			perform(end, READ, UINT32_MAX);
			busy |= fetch(end, UINT32_MAX);
			busy |= send_one(end);
			busy |= receive_one(end);
		}
	}
	for (const struct end *end = ends; end < ends + 2; end++) {
		const struct protocol *p = &end->protocol;

		require_eq(end->peer->protocol.in.consumed, p->out.written);
		require_eq(end->peer->taken, end->given);
		require(p->out.ended || protocol_room(p) > p->window - protocol_quantum(p));
	}
}

void fuzz_run(const uint8_t *bytes, size_t size)
{
	struct end ends[2] = { { { .window = IBAL_STREAM_MIN_WINDOW }, .peer = &ends[1] },
			       { { .window = IBAL_STREAM_MIN_WINDOW }, .peer = &ends[0] } };
	struct fuzz_input input = { bytes, size };
	size_t hello_size = fuzz_take_number(&input, 1);
	const uint8_t *hello = fuzz_take(&input, &hello_size);

	try_hello(hello, hello_size);
	damaged = refused = false;
	while (input.size && !refused) {
		uint32_t choice = fuzz_take_number(&input, 1);
		struct end *end = &ends[choice & 1];

		perform(end, choice / 2 % ACTS, fuzz_take_number(&input, 2));
		check_account(&end->protocol);
	}
	if (damaged)
		return;
	run_dry(ends);
	perform(&ends[0], SHUT, 0);
	perform(&ends[1], SHUT, 0);
	run_dry(ends);
	require(ends[0].protocol.bye_received && ends[1].protocol.bye_received);
}

static uint8_t *script(uint8_t *at, unsigned end, enum act act, unsigned amount)
{
	at[0] = (uint8_t)(act * 2 + end);
	at[1] = (uint8_t)(amount >> 8);
	at[2] = (uint8_t)amount;
	return at + 3;
}

/* For each act, a script that does it at each turn of an exchange that spends all the credit. */
void fuzz_make_seeds(void)
{
	const struct wire_hello hello = { .window = 1 << 18,
					  .user_data = "seed",
					  .user_length = 4 };
	uint8_t seed[1024];

	seed[0] = (uint8_t)ibal__wire_put_hello(seed + 1, &hello);
	for (enum act act = 0; act < ACTS; act++) {
		uint8_t *at = seed + 1 + seed[0];

		for (unsigned turn = 0; turn < WIRE_DATA_CREDITS + 4; turn++) {
			at = script(at, 0, WRITE, 100);
			at = script(at, 0, PUSH, 0);
			at = script(at, 0, SEND, 0);
			at = script(at, turn & 1, act, 1000);
			at = script(at, 1, turn % 8 ? RECEIVE : SEND, 0);
		}
		fuzz_add_seed(seed, (size_t)(at - seed));
	}
}
