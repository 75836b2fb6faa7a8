/*
 * MPA (RFC 5044, RFC 6581): the handshake that opens a TCP connection, and the frames (FPDUs) that
 * follow it. No I/O and no allocation. The CRC is always on, which either end may insist upon, and
 * markers are never used.
 *
 * The parsers keep no state. Gather bytes in a private buffer and call again as more arrive.
 */
#ifndef AL_PROVIDER_SOFT_IWARP_MPA_H
#define AL_PROVIDER_SOFT_IWARP_MPA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "al/provider/soft/iwarp/fault.h"

enum {
	MPA_HELLO_MIN = 20,
	MPA_HELLO_MAX = MPA_HELLO_MIN + 512,
	MPA_PRIVATE_MAX = 508, /* fits in any hello; one that is not enhanced can carry 512 */
	/* as IRD or ORD: not negotiated by MPA, but left to the applications */
	MPA_DEPTH_UNSAID = 0x3fff,

	MPA_LENGTH_SIZE = 2, /* the DDP segment starts this far into a frame */
	MPA_CRC_SIZE = 4,
	MPA_SEGMENT_MAX = 64768, /* the longest to send */
	MPA_FRAME_MAX = 65544,	 /* the longest that a length field can announce */
};

enum mpa_kind {
	MPA_REQUEST,
	MPA_REPLY
};

/* The empty message with which a peer-to-peer initiator says that it is ready to receive. */
enum mpa_rtr {
	MPA_RTR_SEND = 1,
	MPA_RTR_WRITE = 2,
	MPA_RTR_READ = 4
};

/* A request or a reply. */
struct mpa_hello {
	enum mpa_kind kind;
	uint8_t revision; /* 1 or 2 */
	bool markers;	  /* its sender wants markers: reject such a request */
	bool crc;
	bool reject;   /* replies only */
	bool enhanced; /* revision 2 only: the next four fields are on the wire */
	bool peer_to_peer;
	unsigned rtr; /* a set of enum mpa_rtr; empty unless peer_to_peer */
	uint16_t ird; /* reads and atomics that its sender will serve at once */
	uint16_t ord; /* how many it will issue; both parse as MPA_DEPTH_UNSAID if absent */
	const void *private_data; /* after parsing, points into the caller's buffer */
	size_t private_data_len;
};

/* Input to a handshake: this end's limits. Output: the negotiated values. */
struct mpa_terms {
	uint16_t ird, ord;
	unsigned rtr; /* in: the kinds that this end handles; out: the one to use, or 0 */
};

/* Fills up to MPA_HELLO_MAX bytes. Returns the size, or 0 if the private data does not fit. */
size_t ibal__mpa_hello_build(uint8_t *frame, const struct mpa_hello *hello);

/*
 * Parses the first "have" bytes of a connection, failing as soon as they cannot begin a hello of
 * that kind. On IWARP_OK, *missing is how many more can be read without passing its end; when that
 * is 0, *hello is filled. After a fault just close: no Terminate can be sent before the handshake.
 */
enum iwarp_fault ibal__mpa_hello_parse(const uint8_t *bytes, size_t have, enum mpa_kind kind,
				       struct mpa_hello *hello, size_t *missing);

/*
 * The responder's half: narrows *terms to suit the request, and returns a reply in its revision, to
 * which the caller adds private data. The reply has "reject" set if the request wants markers.
 */
struct mpa_hello ibal__mpa_answer(const struct mpa_hello *request, struct mpa_terms *terms);

/*
 * The initiator's half: checks an accepting reply against the request that was sent, and fills
 * *terms. MPA_FAULT_IRD and MPA_FAULT_RTR are to be sent in a Terminate.
 */
enum iwarp_fault ibal__mpa_agree(const struct mpa_hello *request, const struct mpa_hello *reply,
				 struct mpa_terms *terms);

/* The size of the frame round a DDP segment: length, segment, padding and CRC. */
static inline size_t mpa_frame_size(size_t segment_len)
{
	return ((MPA_LENGTH_SIZE + segment_len + 3) & ~(size_t)3) + MPA_CRC_SIZE;
}

/* How many bytes the frame that starts here needs. It is complete when "have" is no less. */
size_t ibal__mpa_frame_needs(const uint8_t *frame, size_t have);

/* Checks the CRC of a complete frame, in private memory, and gives the length of its segment. */
enum iwarp_fault ibal__mpa_frame_check(const uint8_t *frame, size_t *segment_len);

/* A frame being built in private memory. */
struct mpa_builder {
	uint8_t *frame;
	size_t size;
	uint32_t crc;
};

/*
 * Starts a frame whose headers are already at frame + MPA_LENGTH_SIZE. The buffer must hold
 * mpa_frame_size(header_len + payload_len), and exactly payload_len bytes must then be added.
 */
void ibal__mpa_frame_begin(struct mpa_builder *builder, uint8_t *frame, size_t header_len,
			   size_t payload_len);

/*
 * Copies and checksums in one pass, so the CRC is right even if the application is writing to the
 * payload.
 */
void ibal__mpa_frame_add(struct mpa_builder *builder, const void *piece, size_t len);

/* Appends the padding and the CRC. Returns the size of the frame. */
size_t ibal__mpa_frame_end(struct mpa_builder *builder);

#endif
