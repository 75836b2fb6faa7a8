/* The stream protocol: checking the peer's messages, and choosing the next one to send. */
#include <inttypes.h>

#include "al/stream/protocol.h"

/* ---- Receiving ---- */

static int check_credits(const struct outgoing *out, const struct wire_message *message, char *why)
{
	if (message->acked - out->acked > out->messages - out->acked)
		return ibal__wire_refuse(
			why,
			"the peer gave credit for %u messages, but the valid range is %u to %u",
			message->acked, out->acked, out->messages);
	if (message->consumed < out->freed || message->consumed > out->announced)
		return ibal__wire_refuse(why,
					 "the peer gave credit for %" PRIu64
					 " bytes, but the valid range is %" PRIu64 " to %" PRIu64,
					 message->consumed, out->freed, out->announced);
	return 0;
}

/* The peer must not send more data, or end its data, until its offers have been answered. */
static int check_turn(const struct incoming *in, const char *what, uint32_t most_offers, char *why)
{
	if (in->ended)
		return ibal__wire_refuse(why, "the peer sent %s after the end of its data", what);
	if (in->offers.made - in->offers.answered > most_offers)
		return ibal__wire_refuse(why, "the peer sent %s before its offers were answered",
					 what);
	return 0;
}

static int take_data(struct protocol *protocol, const struct wire_message *message, char *why)
{
	struct incoming *in = &protocol->in;
	uint64_t room = protocol->window - (in->arrived - in->credited);
	int err = check_turn(in, "data", 0, why);

	if (err)
		return err;
	if (message->position != in->arrived)
		return ibal__wire_refuse(why,
					 "the peer sent data at offset %" PRIu64 ", not %" PRIu64,
					 message->position, in->arrived);
	if (!message->length || message->length > room)
		return ibal__wire_refuse(
			why, "the peer sent data of length %u, with credit for %" PRIu64 " bytes",
			message->length, room);
	if (in->messages - in->acked >= WIRE_DATA_CREDITS)
		return ibal__wire_refuse(why, "the peer sent more than its credit of %d messages",
					 WIRE_DATA_CREDITS);
	in->arrived += message->length;
	in->messages++;
	return 0;
}

static int take_offer(struct incoming *in, const struct wire_message *message, char *why)
{
	bool is_sequel = message->type == WIRE_SEQUEL;
	int err = check_turn(in, "an offer", is_sequel ? WIRE_MAX_OFFERS - 1 : 0, why);

	if (err)
		return err;
	if (!message->length || message->length > WIRE_MAX_OFFER ||
	    message->position > UINT64_MAX - message->length)
		return ibal__wire_refuse(why, "the peer made an offer of length %u at %#" PRIx64,
					 message->length, message->position);
	in->offers.stopped &= is_sequel;
	*offer_at(&in->offers, in->offers.made++) = (struct offer){
		.address = message->position,
		.length = message->length,
		.key = message->key,
	};
	return 0;
}

static int take_answer(struct outgoing *out, const struct wire_message *message, char *why)
{
	struct offer *offer = offer_at(&out->offers, out->offers.answered);
	uint32_t most = out->offers.stopped ? 0 : offer->length;

	if (out->offers.answered == out->offers_sent)
		return ibal__wire_refuse(why, "the peer answered an offer that was not made");
	if (message->length > most)
		return ibal__wire_refuse(why, "the peer claims %u bytes of an offer that had %u",
					 message->length, most);
	offer->taken = message->length;
	out->last_taken_whole = offer->taken == offer->length;
	out->offers.stopped = !out->last_taken_whole;
	out->offers.answered++;
	return 0;
}

static int take_end(struct incoming *in, const struct wire_message *message, char *why)
{
	int err = check_turn(in, "an end", 0, why);

	if (err)
		return err;
	if (message->position != in->arrived)
		return ibal__wire_refuse(
			why, "the peer ended its data at offset %" PRIu64 ", not %" PRIu64,
			message->position, in->arrived);
	in->ended = true;
	return 0;
}

/* Ignores a key that is unknown, or that is not expected in the current pause state. */
static void take_update(struct protocol *protocol, uint32_t key)
{
	if (key == WIRE_PAUSE && protocol->out.pause == PAUSE_NONE)
		protocol->out.pause = PAUSE_ASKED;
	else if (key == WIRE_PAUSED && protocol->in.pause == PAUSE_ASKED)
		protocol->in.pause = PAUSE_GRANTED;
	else if (key == WIRE_RESUME && protocol->out.pause == PAUSE_GRANTED)
		protocol->out.pause = PAUSE_NONE;
}

static int take(struct protocol *protocol, const struct wire_message *message, char *why)
{
	switch (message->type) {
	case WIRE_UPDATE:
		take_update(protocol, message->key);
		break;
	case WIRE_DATA:
		return take_data(protocol, message, why);
	case WIRE_OFFER:
	case WIRE_SEQUEL:
		return take_offer(&protocol->in, message, why);
	case WIRE_WITHDRAW:
		/*
		 * It may have crossed our last answer. That is harmless: a new run clears the flag.
		 */
		protocol->in.offers.stopped = true;
		break;
	case WIRE_ANSWER:
		return take_answer(&protocol->out, message, why);
	case WIRE_END:
		return take_end(&protocol->in, message, why);
	case WIRE_QUIT:
		protocol->out.unwanted = true;
		break;
	case WIRE_BYE:
		if (!protocol->in.ended || !protocol->out.ended)
			return ibal__wire_refuse(
				why, "the peer closed before both directions had ended");
		protocol->bye_received = true;
		break;
	}
	return 0;
}

int ibal__protocol_receive(struct protocol *protocol, const uint8_t *bytes, size_t size, char *why)
{
	struct wire_message message;
	int err = ibal__wire_get_message(bytes, size, &message, why);

	if (!err && protocol->bye_received)
		err = ibal__wire_refuse(why, "the peer sent a message after its close");
	if (!err)
		err = check_credits(&protocol->out, &message, why);
	if (!err)
		err = take(protocol, &message, why);
	if (err)
		return err;
	protocol->out.acked = message.acked;
	protocol->out.freed = message.consumed;
	protocol->received++;
	return 0;
}

struct offer *ibal__protocol_unclaimed(struct protocol *protocol)
{
	struct offers *offers = &protocol->in.offers;

	for (uint32_t i = offers->answered; i != offers->made && !offers->stopped; i++) {
		if (offer_at(offers, i)->claimed < offer_at(offers, i)->length)
			return offer_at(offers, i);
	}
	return NULL;
}

void ibal__protocol_fetched(struct protocol *protocol, uint32_t length)
{
	struct offers *offers = &protocol->in.offers;
	uint32_t i = offers->answered;

	while (offer_at(offers, i)->taken == offer_at(offers, i)->length)
		i++;
	offer_at(offers, i)->taken += length;
}

/* ---- Sending. Only DATA needs a credit, so other messages can overtake waiting data. ---- */

void ibal__protocol_offer(struct protocol *protocol, uint64_t address, uint32_t length,
			  uint32_t key)
{
	struct outgoing *out = &protocol->out;
	bool is_sequel = protocol_open_offers(protocol) != 0;

	if (!is_sequel)
		out->offers.stopped = out->withdrawing = out->withdrawn = false;
	*offer_at(&out->offers, out->offers.made++) = (struct offer){
		.address = address,
		.key = key,
		.length = length,
		.is_sequel = is_sequel,
	};
}

static bool next_data(struct protocol *protocol, struct wire_message *message)
{
	struct outgoing *out = &protocol->out;
	size_t waiting = (size_t)(out->written - out->announced);
	bool urgent = out->push || out->ending || out->offers_sent != out->offers.made;

	if (!waiting || out->pause != PAUSE_NONE ||
	    out->messages - out->acked >= WIRE_DATA_CREDITS ||
	    (waiting < protocol_quantum(protocol) && !urgent))
		return false;
	message->type = WIRE_DATA;
	message->position = out->announced;
	message->length = (uint32_t)protocol_run(protocol, out->announced,
						 min_size(waiting, protocol_quantum(protocol)));
	out->announced += message->length;
	out->messages++;
	return true;
}

/* Offers, WITHDRAW and END are ordered with the data: they wait until all of it is announced. */
static bool next_after_data(struct outgoing *out, struct wire_message *message)
{
	if (out->announced != out->written)
		return false;
	out->push = false;
	if (out->offers_sent != out->offers.made) {
		const struct offer *offer = offer_at(&out->offers, out->offers_sent++);

		message->type = offer->is_sequel ? WIRE_SEQUEL : WIRE_OFFER;
		message->position = offer->address;
		message->length = offer->length;
		message->key = offer->key;
		return true;
	}
	if (out->offers.answered != out->offers.made) {
		if (!out->withdrawing || out->withdrawn)
			return false;
		message->type = WIRE_WITHDRAW;
		out->withdrawn = true;
		return true;
	}
	if (!out->ending || out->ended)
		return false;
	message->type = WIRE_END;
	message->position = out->announced;
	out->ended = true;
	return true;
}

/*
 * An UPDATE is not acknowledged, so one UPDATE never triggers another. Each returns at least a
 * fixed share of the credit, which bounds how many can be in flight.
 */
static bool owes_update(const struct protocol *protocol)
{
	const struct incoming *in = &protocol->in;

	return !in->ended &&
	       (protocol->update_due || in->consumed - in->credited >= protocol_quantum(protocol) ||
		in->messages - in->acked >= WIRE_DATA_CREDITS / 2);
}

static bool next_control(struct protocol *protocol, struct wire_message *message)
{
	struct incoming *in = &protocol->in;
	const struct offer *offer = offer_at(&in->offers, in->offers.answered);

	/*
	 * Send QUIT before any short answer, which would make the writer copy the remaining bytes.
	 */
	if (in->quitting && !in->quit && !in->ended) {
		message->type = WIRE_QUIT;
		in->quit = true;
	} else if (in->offers.answered != in->offers.made &&
		   offer->taken == (in->offers.stopped ? offer->claimed : offer->length)) {
		message->type = WIRE_ANSWER;
		message->length = offer->taken;
		in->offers.answered++;
	} else if (in->ended && protocol->out.ended && !protocol->bye_sent) {
		message->type = WIRE_BYE;
		protocol->bye_sent = true;
	} else {
		return false;
	}
	return true;
}

/* A direction that has ended needs no pause. That also ensures that none of these follows BYE. */
static bool next_pause(struct protocol *protocol, struct wire_message *message)
{
	struct incoming *in = &protocol->in;

	if (protocol->out.pause == PAUSE_ASKED && !protocol->out.ended) {
		message->key = WIRE_PAUSED;
		protocol->out.pause = PAUSE_GRANTED;
	} else if (in->pause == PAUSE_WANTED && !in->ended) {
		message->key = WIRE_PAUSE;
		in->pause = PAUSE_ASKED;
	} else if (in->pause == PAUSE_OVER && !in->ended) {
		message->key = WIRE_RESUME;
		in->pause = PAUSE_NONE;
	} else {
		return false;
	}
	return true;
}

bool ibal__protocol_next(struct protocol *protocol, bool with_data, struct wire_message *message)
{
	struct incoming *in = &protocol->in;

	*message = (struct wire_message){
		.type = WIRE_UPDATE,
		.acked = in->messages,
		.consumed = in->consumed,
	};
	if (!next_control(protocol, message) && !next_pause(protocol, message) &&
	    !(with_data && next_data(protocol, message)) &&
	    !next_after_data(&protocol->out, message) && !owes_update(protocol))
		return false;
	in->acked = in->messages;
	in->credited = in->consumed;
	protocol->update_due = false;
	return true;
}
