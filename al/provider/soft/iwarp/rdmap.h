/*
 * RDMAP (RFC 5040, with the immediate data and atomics of RFC 7306): whole frames to and from
 * struct rdmap_segment. No I/O and no allocation.
 *
 * To send, fill a segment, number it with ibal__rdmap_number(), then either ibal__rdmap_build(), or
 * ibal__rdmap_begin() followed by ibal__mpa_frame_add() for each piece and ibal__mpa_frame_end().
 *
 * To receive, gather ibal__mpa_frame_needs() bytes in private memory and ibal__rdmap_receive()
 * them. Keys, bounds, rights, posted receives and read depths are left for the caller to check.
 * Answer any fault, found here or there, with ibal__rdmap_build_terminate().
 */
#ifndef AL_PROVIDER_SOFT_IWARP_RDMAP_H
#define AL_PROVIDER_SOFT_IWARP_RDMAP_H

#include "al/provider/soft/iwarp/ddp.h"
#include "al/provider/soft/iwarp/mpa.h"

enum rdmap_opcode {
	RDMAP_WRITE,
	RDMAP_READ_REQUEST,
	RDMAP_READ_RESPONSE,
	RDMAP_SEND,
	RDMAP_SEND_INVALIDATE,
	RDMAP_SEND_SOLICITED,
	RDMAP_SEND_SOLICITED_INVALIDATE,
	RDMAP_TERMINATE,
	RDMAP_IMMEDIATE,
	RDMAP_IMMEDIATE_SOLICITED,
	RDMAP_ATOMIC_REQUEST,
	RDMAP_ATOMIC_RESPONSE,
	RDMAP_OPCODES,
};

enum rdmap_queue {
	RDMAP_QUEUE_SEND,    /* Sends and Immediates; each takes a posted receive */
	RDMAP_QUEUE_REQUEST, /* Read and Atomic Requests */
	RDMAP_QUEUE_TERMINATE,
	RDMAP_QUEUE_ATOMIC_RESPONSE,
	RDMAP_QUEUES,
};

enum {
	RDMAP_PAYLOAD_MAX = MPA_SEGMENT_MAX - DDP_UNTAGGED_SIZE, /* to send, with any opcode */
	RDMAP_CONTROL_FRAME_MAX = 76, /* holds any frame without payload, Terminates included */
};

struct rdmap_read {
	uint32_t sink_stag, source_stag;
	uint64_t sink_offset, source_offset;
	uint32_t size;
};

enum rdmap_atomic_op {
	RDMAP_FETCH_ADD = 0,
	RDMAP_COMPARE_SWAP = 2
};

/* For the atomics of verbs: data_mask is 0 to add; both masks are all ones to compare and swap. */
struct rdmap_atomic {
	enum rdmap_atomic_op op;
	uint32_t id; /* echoed in the response */
	uint32_t stag;
	uint64_t offset;	  /* a multiple of 8, once parsed */
	uint64_t data, data_mask; /* to add, or to swap in */
	uint64_t compare, compare_mask;
};

struct rdmap_atomic_response {
	uint32_t id;
	uint64_t original;
};

struct rdmap_terminate {
	enum iwarp_fault fault;
	bool has_culprit; /* the peer quoted a well-formed header of the segment that it refused */
	enum rdmap_opcode culprit_opcode;
	struct ddp_header culprit;
};

struct rdmap_segment {
	enum rdmap_opcode opcode;
	/*
	 * Senders of Writes, Read Responses and Sends set "last", and "stag" and the tagged
	 * "offset" where they apply. The rest follows from the opcode and ibal__rdmap_number().
	 */
	struct ddp_header ddp;
	const void *payload; /* of those three; after parsing, points into the frame */
	size_t payload_len;
	union {
		struct rdmap_read read;
		struct rdmap_atomic atomic;
		struct rdmap_atomic_response atomic_response;
		struct rdmap_terminate terminate; /* received only */
		uint64_t immediate;
	};
};

/* The sequence numbers of one direction of a connection. Starts as all zeros. */
struct rdmap_sequence {
	struct ddp_sequence queues[RDMAP_QUEUES];
};

/* Gives the next segment to be sent its MSN and message offset. Leaves a tagged one alone. */
void ibal__rdmap_number(struct rdmap_sequence *sent, struct rdmap_segment *segment);

/* The size of the frame that an opcode other than Terminate needs with that much payload. */
size_t ibal__rdmap_frame_size(enum rdmap_opcode opcode, size_t payload_len);

/* Starts a frame. The caller adds segment->payload_len bytes; segment->payload is not used. */
void ibal__rdmap_begin(struct mpa_builder *builder, uint8_t *frame,
		       const struct rdmap_segment *segment);

/* Builds a whole frame, whose payload, if any, is in one piece. Returns its size. */
size_t ibal__rdmap_build(uint8_t *frame, const struct rdmap_segment *segment);

/*
 * Builds the one Terminate that a connection may send, and returns its size. "culprit" is the
 * complete frame that caused it, whose headers are quoted as far as they can be trusted, or NULL.
 */
size_t ibal__rdmap_build_terminate(uint8_t *frame, enum iwarp_fault fault, const uint8_t *culprit);

/* Parses a DDP segment. Messages other than Writes, Read Responses and Sends must fit in one. */
enum iwarp_fault ibal__rdmap_parse(const uint8_t *bytes, size_t len, struct rdmap_segment *segment);

/* Checks a complete frame's CRC, parses it, and checks that it is next in its queue. */
enum iwarp_fault ibal__rdmap_receive(struct rdmap_sequence *received, const uint8_t *frame,
				     struct rdmap_segment *segment);

/* What an atomic leaves in a word that held "original", masks applied. */
uint64_t ibal__rdmap_atomic_result(const struct rdmap_atomic *atomic, uint64_t original);

#endif
