/* Checking and believing the peer's messages. */
#include <inttypes.h>

#include "al/stream/protocol.h"

static int check_credits(const struct outgoing *out, const struct wire_message *message, char *why)
{
	if (message->acked - out->acked > out->messages - out->acked)
		return ibal__wire_refuse(
			why, "the peer gave credit for %u messages, after %u and of %u sent",
			message->acked, out->acked, out->messages);
	if (message->consumed < out->freed || message->consumed > out->announced)
		return ibal__wire_refuse(why,
					 "the peer gave credit for %" PRIu64
					 " bytes, after %" PRIu64 " and of %" PRIu64 " sent",
					 message->consumed, out->freed, out->announced);
	return 0;
}

/* What continues or ends the peer's data must wait for the answer to its offer. */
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
	uint64_t room = protocol->window - (in->arrived - in->told);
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
	out->welcome = offer->taken == offer->length;
	out->offers.stopped = !out->welcome;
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

static int take(struct protocol *protocol, const struct wire_message *message, char *why)
{
	switch (message->type) {
	case WIRE_UPDATE:
		break;
	case WIRE_DATA:
		return take_data(protocol, message, why);
	case WIRE_OFFER:
	case WIRE_SEQUEL:
		return take_offer(&protocol->in, message, why);
	case WIRE_WITHDRAW:
		/* It may have crossed the last answer. The next run starts afresh. */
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
