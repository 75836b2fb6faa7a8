/* The bytes that streams exchange, as docs/streams.md lays them out. No state and no I/O. */
#ifndef AL_STREAM_WIRE_H
#define AL_STREAM_WIRE_H

#include <ibal/stream.h>

#define WIRE_VERSION 1
#define WIRE_HELLO_SIZE 20
#define WIRE_MESSAGE_SIZE 32

/* DATA messages that a sender may have unacknowledged. */
#define WIRE_DATA_CREDITS 32
/*
 * Extra receives, so that control messages need no credit. At most 27 of those can be in flight: 5
 * greetings, 4 updates for bytes and 2 for messages, 4 offers between 2 withdrawals, 4 answers, 3
 * updates about pauses, and END, QUIT and BYE.
 */
#define WIRE_RESERVE 32
#define WIRE_MAX_GREETINGS 5
#define WIRE_MAX_OFFERS 4 /* unanswered */
#define WIRE_MAX_OFFER (UINT32_C(1) << 20)

#define WIRE_WHY_SIZE 192

/* The start of the connection's private data. */
struct wire_hello {
	uint32_t window;
	bool takes_offers, wants_probes;
	uint32_t ring_key;
	uint64_t ring_address;
	const void *user_data;
	size_t user_length;
};

enum wire_type {
	WIRE_UPDATE = 1,
	WIRE_DATA,     /* length bytes have been written into the ring, at offset position */
	WIRE_OFFER,    /* the next length bytes can be read at address position, with key */
	WIRE_WITHDRAW, /* answer every offer without waiting for a reader */
	WIRE_ANSWER,   /* length bytes of the oldest offer were taken, and no more will be */
	WIRE_END,      /* no more data */
	WIRE_QUIT,     /* nothing more will be read */
	WIRE_BYE,      /* END has been both sent and received */
	/* an offer that is valid only if the earlier ones of its run are taken whole */
	WIRE_SEQUEL,
};

/* The key of an UPDATE. A peer may ignore these, and then never pauses. */
enum wire_pause {
	WIRE_PAUSE = 1, /* stop writing into my ring, and say when you have */
	WIRE_PAUSED,	/* no DATA follows until you resume */
	WIRE_RESUME,
};

struct wire_message {
	enum wire_type type;
	uint32_t acked;	   /* DATA messages whose receives are posted again */
	uint64_t consumed; /* bytes that have left the ring */
	uint64_t position;
	uint32_t length, key;
};

/* bytes has room for IBAL_PORTABLE_PRIVATE_DATA. Returns the length. */
size_t ibal__wire_put_hello(uint8_t *bytes, const struct wire_hello *hello);
void ibal__wire_put_message(uint8_t *bytes, const struct wire_message *message);

/* On failure these describe the fault in why, which has WIRE_WHY_SIZE bytes. */
int ibal__wire_get_hello(const uint8_t *bytes, size_t size, struct wire_hello *hello, char *why);
int ibal__wire_get_message(const uint8_t *bytes, size_t size, struct wire_message *message,
			   char *why);
/* Formats the reason into why, and returns -EPROTO. */
int ibal__wire_refuse(char *why, const char *format, ...) IBAL_PRINTF(2, 3);

#endif
