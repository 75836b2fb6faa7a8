/*
 * The frames that two linked QPs exchange over their socket. No I/O and no allocation.
 *
 * The framing is MPA's, with no handshake. RDMAP's headers are unsuitable, because they have no
 * acknowledgement and do not give a message's length before its first byte is placed. Instead each
 * frame starts with a kind (1 byte) and a value (4). A request continues with its opcode (1),
 * whether it is solicited (1), its length (4), rkey (4), immediate data (4), remote address (8) and
 * the two operands of an atomic (8 each). Any payload follows. Numbers are big-endian.
 */
#ifndef AL_PROVIDER_SOFT_REMOTE_WIRE_H
#define AL_PROVIDER_SOFT_REMOTE_WIRE_H

#include "al/provider/soft/soft.h"

#define REMOTE_PAYLOAD_MAX 32768 /* to send */
#define REMOTE_OVERHEAD_MAX 52	 /* all of a frame but its payload */

enum remote_kind {
	/* From the requester. */
	REMOTE_REQUEST, /* value: the QP's first PSN */
	REMOTE_MORE,	/* further payload of that request */
	REMOTE_RESTART, /* the reply to REMOTE_RESEND: stop skipping requests */

	/* From the responder. Each is about the oldest request that is not complete. */
	REMOTE_ACK,	  /* value: this many sends and writes have been executed */
	REMOTE_ANSWER,	  /* the next bytes of a read or an atomic */
	REMOTE_NOT_READY, /* it found no receive; value: min_rnr_timer */
	REMOTE_NAK,	  /* it has failed; value: its status */
	REMOTE_RESEND,	  /* it was skipped, like all after it, and can now be taken */

	REMOTE_CUT, /* the sender's QP has failed, and the receiver's must fail too */
	REMOTE_KINDS,
};

struct remote_frame {
	enum remote_kind kind;
	uint32_t value;
	const uint8_t *payload; /* after parsing, points into the frame */
	size_t length;
};

/*
 * Builds a frame whose payload, if any, is frame->length bytes of the span, and returns its size.
 * request is used only for REMOTE_REQUEST.
 */
size_t ibal__remote_build(uint8_t *bytes, const struct remote_frame *frame,
			  const struct soft_send *request, const struct soft_span *payload);

/* Checks a complete frame; false if it is malformed. For REMOTE_REQUEST it fills *request too. */
bool ibal__remote_parse(const uint8_t *bytes, struct remote_frame *frame,
			struct soft_send *request);

#endif
