#include "al/provider/soft/iwarp/ddp.h"

#include "complib/bytes.h"

enum {
	FLAG_LAST = 0x40,
	VERSION_MASK = 0x03,
	DDP_VERSION = 1,

	UPPER_AT = 1,
	STAG_AT = 2,
	TAGGED_OFFSET_AT = 6,
	QUEUE_AT = 6,
	MSN_AT = 10,
	MESSAGE_OFFSET_AT = 14,
};

size_t ibal__ddp_build(uint8_t *segment, const struct ddp_header *header)
{
	segment[0] = (uint8_t)((header->tagged ? DDP_FLAG_TAGGED : 0) |
			       (header->last ? FLAG_LAST : 0) | DDP_VERSION);
	segment[UPPER_AT] = header->upper;
	put_be32(segment + STAG_AT, header->stag);
	if (header->tagged) {
		put_be64(segment + TAGGED_OFFSET_AT, header->offset);
	} else {
		put_be32(segment + QUEUE_AT, header->queue);
		put_be32(segment + MSN_AT, header->msn);
		put_be32(segment + MESSAGE_OFFSET_AT, (uint32_t)header->offset);
	}
	return ddp_header_size(header->tagged);
}

enum iwarp_fault ibal__ddp_parse(const uint8_t *segment, size_t len, struct ddp_header *header)
{
	bool tagged = ddp_is_tagged(segment, len);

	/* The RFC assigns no error code to a segment that is too short for its header. */
	if (len < ddp_header_size(tagged))
		return DDP_FAULT_LOCAL;
	if ((segment[0] & VERSION_MASK) != DDP_VERSION)
		return tagged ? DDP_FAULT_TAGGED_VERSION : DDP_FAULT_UNTAGGED_VERSION;

	len -= ddp_header_size(tagged);
	*header = (struct ddp_header){
		.tagged = tagged,
		.last = segment[0] & FLAG_LAST,
		.upper = segment[UPPER_AT],
		.stag = get_be32(segment + STAG_AT),
	};
	if (tagged) {
		header->offset = get_be64(segment + TAGGED_OFFSET_AT);
		return ddp_range_wraps(header->offset, len) ? DDP_FAULT_WRAP : IWARP_OK;
	}
	header->queue = get_be32(segment + QUEUE_AT);
	header->msn = get_be32(segment + MSN_AT);
	header->offset = get_be32(segment + MESSAGE_OFFSET_AT);
	return header->offset + len > UINT32_MAX ? DDP_FAULT_TOO_LONG : IWARP_OK;
}

static void advance(struct ddp_sequence *sequence, bool last, size_t payload_len)
{
	sequence->messages += last;
	sequence->offset = last ? 0 : sequence->offset + (uint32_t)payload_len;
}

void ibal__ddp_number(struct ddp_sequence *sequence, struct ddp_header *header, size_t payload_len)
{
	header->msn = sequence->messages + 1;
	header->offset = sequence->offset;
	advance(sequence, header->last, payload_len);
}

enum iwarp_fault ibal__ddp_follow(struct ddp_sequence *sequence, const struct ddp_header *header,
				  size_t payload_len)
{
	if (header->msn != sequence->messages + 1)
		return DDP_FAULT_MSN;
	if (header->offset != sequence->offset)
		return DDP_FAULT_OFFSET;
	advance(sequence, header->last, payload_len);
	return IWARP_OK;
}
