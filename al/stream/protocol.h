/*
 * The protocol state of one end of a stream: what it may send next, and whether the peer's messages
 * are valid. It does no I/O and knows nothing of operations. Offsets count only the bytes that pass
 * through the rings, not those of zero-copy transfers.
 */
#ifndef AL_STREAM_PROTOCOL_H
#define AL_STREAM_PROTOCOL_H

#include "al/stream/wire.h"
#include "complib/util.h"

struct offer {
	uint64_t address;
	uint32_t key, length;
	/* bytes whose fetch has begun (incoming offers only), and has finished */
	uint32_t claimed, taken;
	bool is_sequel;
};

/*
 * A run is an OFFER and the SEQUELs that follow it. No DATA is sent until all of them are answered.
 * Once a run has stopped, the reader fetches no more of it, and the writer must send the remaining
 * bytes again.
 */
struct offers {
	uint32_t answered, made;
	bool stopped;
	struct offer ring[WIRE_MAX_OFFERS];
};

/* A reader asks the writer to pause, so that it can return its ring's pages to the kernel. */
enum pause {
	PAUSE_NONE,
	PAUSE_WANTED, /* reader: PAUSE is to be sent */
	/* reader: PAUSE has been sent; writer: it has arrived, and PAUSED is to be sent */
	PAUSE_ASKED,
	PAUSE_GRANTED, /* the writer does not write to the ring */
	PAUSE_OVER,    /* reader: RESUME is to be sent */
};

struct protocol {
	uint32_t window;
	uint64_t received; /* messages */
	bool update_due;   /* send an UPDATE even if it returns no credit, as a greeting */

	struct outgoing {
		uint64_t freed, announced, written; /* freed <= announced <= written */
		uint32_t acked, messages;
		bool push; /* announce all written bytes now, however few */
		struct offers offers;
		uint32_t offers_retired, offers_sent; /* retired <= answered <= sent <= made */
		bool withdrawing, withdrawn;
		/* the peer took every byte of the last offer that it answered */
		bool last_taken_whole;
		bool ending, ended; /* END is to be sent after the data; END has been sent */
		bool unwanted;	    /* the peer has sent QUIT */
		enum pause pause;
	} out;

	struct incoming {
		uint64_t credited, consumed, arrived; /* told <= consumed <= arrived */
		uint32_t acked, messages;
		struct offers offers;
		bool ended;
		bool quitting, quit;
		enum pause pause;
	} in;

	bool bye_sent, bye_received;
};

/* The most bytes that one DATA message announces, and the fewest that trigger an UPDATE. */
static inline uint32_t protocol_quantum(const struct protocol *protocol)
{
	return protocol->window / 4;
}

static inline uint32_t protocol_index(const struct protocol *protocol, uint64_t offset)
{
	return (uint32_t)offset & (protocol->window - 1);
}

/* How many of length bytes from an offset come before the ring wraps. */
static inline size_t protocol_run(const struct protocol *protocol, uint64_t offset, size_t length)
{
	return min_size(length, protocol->window - protocol_index(protocol, offset));
}

static inline size_t protocol_room(const struct protocol *protocol)
{
	return protocol->window - (size_t)(protocol->out.written - protocol->out.freed);
}

static inline size_t protocol_unread(const struct protocol *protocol)
{
	return (size_t)(protocol->in.arrived - protocol->in.consumed);
}

static inline struct offer *offer_at(struct offers *offers, uint32_t number)
{
	return &offers->ring[number % WIRE_MAX_OFFERS];
}

/* Offers that have been made, and whose answers have not been acted on. */
static inline uint32_t protocol_open_offers(const struct protocol *protocol)
{
	return protocol->out.offers.made - protocol->out.offers_retired;
}

/*
 * A run is extended only while the reader takes whole offers, so that few buffers are registered in
 * vain.
 */
static inline bool protocol_may_offer(const struct protocol *protocol)
{
	const struct outgoing *out = &protocol->out;

	return !protocol_open_offers(protocol) ||
	       (protocol_open_offers(protocol) < WIRE_MAX_OFFERS && out->last_taken_whole &&
		!out->withdrawing);
}

void ibal__protocol_offer(struct protocol *protocol, uint64_t address, uint32_t length,
			  uint32_t key);
/* The oldest incoming offer that has bytes to fetch, or NULL. */
struct offer *ibal__protocol_unclaimed(struct protocol *protocol);
/* Counts the oldest fetch as finished. */
void ibal__protocol_fetched(struct protocol *protocol, uint32_t length);

/*
 * Processes one received message. If it is invalid, returns -EPROTO, describes the fault in why,
 * and changes nothing.
 */
int ibal__protocol_receive(struct protocol *protocol, const uint8_t *bytes, size_t size, char *why);

/*
 * Produces the next message to send, and counts it as sent. Before sending it, the caller must
 * repost the receives of all messages processed so far. with_data says that the send queue has room
 * for DATA.
 */
bool ibal__protocol_next(struct protocol *protocol, bool with_data, struct wire_message *message);

#endif
