#include "al/provider/soft/iwarp/mpa.h"

#include <string.h>

#include "complib/bytes.h"
#include "complib/crc32c.h"

enum {
	KEY_SIZE = 16,
	FLAGS_AT = 16,
	REVISION_AT = 17,
	LENGTH_AT = 18,
	IRD_AT = 20,
	ORD_AT = 22,
	ENHANCED_SIZE = 4,

	FLAG_MARKERS = 0x80,
	FLAG_CRC = 0x40,
	FLAG_REJECT = 0x20,
	FLAG_ENHANCED = 0x10,

	IRD_PEER_TO_PEER = 0x8000,
	IRD_RTR_SEND = 0x4000,
	ORD_RTR_WRITE = 0x8000,
	ORD_RTR_READ = 0x4000,
	DEPTH_MASK = 0x3fff,
};

static const char keys[][KEY_SIZE + 1] = {
	[MPA_REQUEST] = "MPA ID Req Frame",
	[MPA_REPLY] = "MPA ID Rep Frame",
};

static unsigned bit_if(bool condition, unsigned bit)
{
	return condition ? bit : 0;
}

static uint16_t lesser(uint16_t a, uint16_t b)
{
	return a < b ? a : b;
}

static void build_enhanced(uint8_t *frame, const struct mpa_hello *hello)
{
	unsigned ird = lesser(hello->ird, DEPTH_MASK), ord = lesser(hello->ord, DEPTH_MASK);

	if (hello->peer_to_peer) {
		ird |= IRD_PEER_TO_PEER | bit_if(hello->rtr & MPA_RTR_SEND, IRD_RTR_SEND);
		ord |= bit_if(hello->rtr & MPA_RTR_WRITE, ORD_RTR_WRITE) |
		       bit_if(hello->rtr & MPA_RTR_READ, ORD_RTR_READ);
	}
	put_be16(frame + IRD_AT, (uint16_t)ird);
	put_be16(frame + ORD_AT, (uint16_t)ord);
}

size_t ibal__mpa_hello_build(uint8_t *frame, const struct mpa_hello *hello)
{
	size_t data_at = MPA_HELLO_MIN + (hello->enhanced ? ENHANCED_SIZE : 0);
	size_t size = data_at + hello->private_data_len;

	if (hello->private_data_len > MPA_HELLO_MAX - data_at)
		return 0;
	memcpy(frame, keys[hello->kind], KEY_SIZE);
	frame[FLAGS_AT] =
		(uint8_t)(bit_if(hello->markers, FLAG_MARKERS) | bit_if(hello->crc, FLAG_CRC) |
			  bit_if(hello->reject, FLAG_REJECT) |
			  bit_if(hello->enhanced, FLAG_ENHANCED));
	frame[REVISION_AT] = hello->revision;
	put_be16(frame + LENGTH_AT, (uint16_t)(size - MPA_HELLO_MIN));
	if (hello->enhanced)
		build_enhanced(frame, hello);
	if (hello->private_data_len)
		memcpy(frame + data_at, hello->private_data, hello->private_data_len);
	return size;
}

/* In revision 1 that flag is a reserved bit, which receivers ignore. */
static bool is_enhanced(const uint8_t *frame)
{
	return frame[REVISION_AT] == 2 && (frame[FLAGS_AT] & FLAG_ENHANCED);
}

static void parse_enhanced(const uint8_t *frame, struct mpa_hello *hello)
{
	unsigned ird = get_be16(frame + IRD_AT), ord = get_be16(frame + ORD_AT);

	hello->ird = ird & DEPTH_MASK;
	hello->ord = ord & DEPTH_MASK;
	hello->peer_to_peer = ird & IRD_PEER_TO_PEER;
	if (hello->peer_to_peer)
		hello->rtr = bit_if(ird & IRD_RTR_SEND, MPA_RTR_SEND) |
			     bit_if(ord & ORD_RTR_WRITE, MPA_RTR_WRITE) |
			     bit_if(ord & ORD_RTR_READ, MPA_RTR_READ);
}

enum iwarp_fault ibal__mpa_hello_parse(const uint8_t *bytes, size_t have, enum mpa_kind kind,
				       struct mpa_hello *hello, size_t *missing)
{
	size_t size, data_at;

	if (memcmp(bytes, keys[kind], have < KEY_SIZE ? have : KEY_SIZE) != 0)
		return MPA_FAULT_HANDSHAKE;
	if (have > REVISION_AT && bytes[REVISION_AT] != 1 && bytes[REVISION_AT] != 2)
		return MPA_FAULT_HANDSHAKE;
	if (have < MPA_HELLO_MIN) {
		*missing = MPA_HELLO_MIN - have;
		return IWARP_OK;
	}

	size = MPA_HELLO_MIN + (size_t)get_be16(bytes + LENGTH_AT);
	data_at = MPA_HELLO_MIN + (is_enhanced(bytes) ? ENHANCED_SIZE : 0);
	if (size < data_at || size > MPA_HELLO_MAX)
		return MPA_FAULT_HANDSHAKE;
	*missing = have < size ? size - have : 0;
	if (*missing)
		return IWARP_OK;

	*hello = (struct mpa_hello){
		.kind = kind,
		.revision = bytes[REVISION_AT],
		.markers = bytes[FLAGS_AT] & FLAG_MARKERS,
		.crc = bytes[FLAGS_AT] & FLAG_CRC,
		.reject = kind == MPA_REPLY && (bytes[FLAGS_AT] & FLAG_REJECT),
		.enhanced = is_enhanced(bytes),
		.ird = MPA_DEPTH_UNSAID,
		.ord = MPA_DEPTH_UNSAID,
		.private_data = bytes + data_at,
		.private_data_len = size - data_at,
	};
	if (hello->enhanced)
		parse_enhanced(bytes, hello);
	return IWARP_OK;
}

/* A Write costs the responder nothing, a Read costs it a response, and a Send a receive. */
static unsigned cheapest_rtr(unsigned kinds)
{
	if (kinds & MPA_RTR_WRITE)
		return MPA_RTR_WRITE;
	if (kinds & MPA_RTR_READ)
		return MPA_RTR_READ;
	return kinds & MPA_RTR_SEND;
}

struct mpa_hello ibal__mpa_answer(const struct mpa_hello *request, struct mpa_terms *terms)
{
	unsigned shared = request->rtr & terms->rtr;

	terms->ord = lesser(terms->ord, request->ird);
	/* If no kind is common to both, name one of ours: it is for the initiator to give up. */
	terms->rtr = request->peer_to_peer ? cheapest_rtr(shared ? shared : terms->rtr) : 0;
	return (struct mpa_hello){
		.kind = MPA_REPLY,
		.revision = request->revision,
		.crc = true,
		.reject = request->markers,
		.enhanced = request->enhanced,
		.peer_to_peer = request->peer_to_peer,
		.rtr = terms->rtr,
		.ird = request->ord == MPA_DEPTH_UNSAID ? MPA_DEPTH_UNSAID : terms->ird,
		.ord = request->ird == MPA_DEPTH_UNSAID ? MPA_DEPTH_UNSAID : terms->ord,
	};
}

enum iwarp_fault ibal__mpa_agree(const struct mpa_hello *request, const struct mpa_hello *reply,
				 struct mpa_terms *terms)
{
	if (reply->markers || reply->revision > request->revision ||
	    (reply->enhanced && !request->enhanced))
		return MPA_FAULT_HANDSHAKE;
	if (reply->ord != MPA_DEPTH_UNSAID && reply->ord > request->ird)
		return MPA_FAULT_IRD;
	terms->ird = request->ird;
	terms->ord = lesser(request->ord, reply->ird);
	terms->rtr = cheapest_rtr(request->rtr & reply->rtr);
	return reply->peer_to_peer && !terms->rtr ? MPA_FAULT_RTR : IWARP_OK;
}

size_t ibal__mpa_frame_needs(const uint8_t *frame, size_t have)
{
	return mpa_frame_size(have < MPA_LENGTH_SIZE ? 0 : get_be16(frame));
}

/* The CRC is the one field of iWARP that travels least significant byte first. */
static void put_crc(uint8_t *at, uint32_t crc)
{
	put_be32(at, __builtin_bswap32(crc));
}

static uint32_t get_crc(const uint8_t *at)
{
	return __builtin_bswap32(get_be32(at));
}

enum iwarp_fault ibal__mpa_frame_check(const uint8_t *frame, size_t *segment_len)
{
	size_t covered;

	*segment_len = get_be16(frame);
	covered = mpa_frame_size(*segment_len) - MPA_CRC_SIZE;
	return ibal__crc32c(0, frame, covered) == get_crc(frame + covered) ? IWARP_OK
									   : MPA_FAULT_CRC;
}

void ibal__mpa_frame_begin(struct mpa_builder *builder, uint8_t *frame, size_t header_len,
			   size_t payload_len)
{
	put_be16(frame, (uint16_t)(header_len + payload_len));
	builder->frame = frame;
	builder->size = MPA_LENGTH_SIZE + header_len;
	builder->crc = ibal__crc32c(0, frame, builder->size);
}

void ibal__mpa_frame_add(struct mpa_builder *builder, const void *piece, size_t len)
{
	builder->crc = ibal__crc32c_copy(builder->crc, builder->frame + builder->size, piece, len);
	builder->size += len;
}

size_t ibal__mpa_frame_end(struct mpa_builder *builder)
{
	static const uint8_t zeros[3];
	size_t padding = -builder->size & 3;

	if (padding)
		ibal__mpa_frame_add(builder, zeros, padding);
	put_crc(builder->frame + builder->size, builder->crc);
	return builder->size + MPA_CRC_SIZE;
}
