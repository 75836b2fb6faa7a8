/* DDP (RFC 5041): the header that says where a segment's payload belongs. No I/O. */
#ifndef AL_PROVIDER_SOFT_IWARP_DDP_H
#define AL_PROVIDER_SOFT_IWARP_DDP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "al/provider/soft/iwarp/fault.h"

enum {
	DDP_TAGGED_SIZE = 14,
	DDP_UNTAGGED_SIZE = 18,
	DDP_FLAG_TAGGED = 0x80
};

struct ddp_header {
	bool tagged;
	bool last;	 /* the final segment of its message */
	uint8_t upper;	 /* RDMAP's control byte */
	uint32_t stag;	 /* tagged: the target; untagged: the key to invalidate, or 0 */
	uint64_t offset; /* tagged: the target address; untagged: bytes into the message */
	uint32_t queue;	 /* untagged only */
	uint32_t msn;	 /* untagged only: counts a queue's messages from 1 */
};

static inline bool ddp_is_tagged(const uint8_t *segment, size_t len)
{
	return len && (segment[0] & DDP_FLAG_TAGGED);
}

static inline size_t ddp_header_size(bool tagged)
{
	return tagged ? DDP_TAGGED_SIZE : DDP_UNTAGGED_SIZE;
}

/* Returns the size of the header. */
size_t ibal__ddp_build(uint8_t *segment, const struct ddp_header *header);

/* Checks that the header is whole, its version, and that the payload's range does not wrap. */
enum iwarp_fault ibal__ddp_parse(const uint8_t *segment, size_t len, struct ddp_header *header);

/* The position of one untagged queue, in one direction. Starts as all zeros. */
struct ddp_sequence {
	uint32_t messages; /* completed; wraps */
	uint32_t offset;   /* bytes of the message in progress */
};

/* Sending: sets the MSN and offset of the next segment, whose "last" is set, and advances. */
void ibal__ddp_number(struct ddp_sequence *sequence, struct ddp_header *header, size_t payload_len);

/* Receiving: checks that a parsed untagged segment is the next one, and if so advances. */
enum iwarp_fault ibal__ddp_follow(struct ddp_sequence *sequence, const struct ddp_header *header,
				  size_t payload_len);

/* Whether the last of len bytes from offset lies beyond the 64-bit address space. */
static inline bool ddp_range_wraps(uint64_t offset, uint64_t len)
{
	return len && len - 1 > UINT64_MAX - offset;
}

#endif
