#include "al/provider/soft/remote/wire.h"

#include "al/provider/soft/iwarp/mpa.h"
#include "complib/bytes.h"

enum {
	KIND_AT = 0,
	VALUE_AT = 1,
	HEADER_SIZE = 5,

	OPCODE_AT = 5,
	SOLICITED_AT = 6,
	LENGTH_AT = 7,
	RKEY_AT = 11,
	IMMEDIATE_AT = 15,
	ADDRESS_AT = 19,
	COMPARE_ADD_AT = 27,
	SWAP_AT = 35,
	REQUEST_HEADER_SIZE = 43,
};

_Static_assert(MPA_LENGTH_SIZE + REQUEST_HEADER_SIZE + 3 + MPA_CRC_SIZE == REMOTE_OVERHEAD_MAX,
	       "a frame has a length, a header, padding and a CRC");

static size_t header_size(enum remote_kind kind)
{
	return kind == REMOTE_REQUEST ? REQUEST_HEADER_SIZE : HEADER_SIZE;
}

/* The fields that an opcode does not use may never have been set, and are sent as zeros. */
static void put_request(uint8_t *header, const struct soft_send *request)
{
	const enum ibv_wr_opcode opcode = request->opcode;

	memset(header + HEADER_SIZE, 0, REQUEST_HEADER_SIZE - HEADER_SIZE);
	header[OPCODE_AT] = (uint8_t)opcode;
	header[SOLICITED_AT] = !!(request->flags & IBV_SEND_SOLICITED);
	put_be32(header + LENGTH_AT, (uint32_t)request->length);
	if (opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
		memcpy(header + IMMEDIATE_AT, &request->imm_data, sizeof(request->imm_data));
	if (opcode != IBV_WR_SEND && opcode != IBV_WR_SEND_WITH_IMM) {
		put_be32(header + RKEY_AT, request->rkey);
		put_be64(header + ADDRESS_AT, request->remote_addr);
	}
	if (soft_is_atomic(opcode))
		put_be64(header + COMPARE_ADD_AT, request->compare_add);
	if (opcode == IBV_WR_ATOMIC_CMP_AND_SWP)
		put_be64(header + SWAP_AT, request->swap);
}

size_t ibal__remote_build(uint8_t *bytes, const struct remote_frame *frame,
			  const struct soft_send *request, const struct soft_span *payload)
{
	uint8_t *header = bytes + MPA_LENGTH_SIZE;
	struct mpa_builder builder;

	header[KIND_AT] = (uint8_t)frame->kind;
	put_be32(header + VALUE_AT, frame->value);
	if (frame->kind == REMOTE_REQUEST)
		put_request(header, request);
	ibal__mpa_frame_begin(&builder, bytes, header_size(frame->kind), frame->length);
	for (unsigned i = 0; frame->length && i < payload->count; i++)
		ibal__mpa_frame_add(&builder, payload->iov[i].iov_base, payload->iov[i].iov_len);
	return ibal__mpa_frame_end(&builder);
}

static bool get_request(const uint8_t *header, size_t payload_length, struct soft_send *request)
{
	if (header[OPCODE_AT] > SOFT_LAST_OPCODE ||
	    soft_is_local((enum ibv_wr_opcode)header[OPCODE_AT]))
		return false;
	*request = (struct soft_send){
		.opcode = (enum ibv_wr_opcode)header[OPCODE_AT],
		.flags = header[SOLICITED_AT] ? IBV_SEND_SOLICITED : 0,
		.length = get_be32(header + LENGTH_AT),
		.rkey = get_be32(header + RKEY_AT),
		.remote_addr = get_be64(header + ADDRESS_AT),
		.compare_add = get_be64(header + COMPARE_ADD_AT),
		.swap = get_be64(header + SWAP_AT),
	};
	memcpy(&request->imm_data, header + IMMEDIATE_AT, sizeof(request->imm_data));
	if (soft_is_atomic(request->opcode) && request->length != sizeof(uint64_t))
		return false;
	return request->length <= SOFT_MAX_MESSAGE &&
	       payload_length <= (soft_fetches(request->opcode) ? 0 : request->length);
}

bool ibal__remote_parse(const uint8_t *bytes, struct remote_frame *frame, struct soft_send *request)
{
	const uint8_t *header = bytes + MPA_LENGTH_SIZE;
	size_t size;

	if (ibal__mpa_frame_check(bytes, &size) || size < HEADER_SIZE ||
	    header[KIND_AT] >= REMOTE_KINDS)
		return false;
	frame->kind = (enum remote_kind)header[KIND_AT];
	if (size < header_size(frame->kind))
		return false;
	frame->value = get_be32(header + VALUE_AT);
	frame->payload = header + header_size(frame->kind);
	frame->length = size - header_size(frame->kind);
	if (frame->kind == REMOTE_REQUEST)
		return get_request(header, frame->length, request);
	return !frame->length || frame->kind == REMOTE_MORE || frame->kind == REMOTE_ANSWER;
}
