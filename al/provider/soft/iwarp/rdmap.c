#include "al/provider/soft/iwarp/rdmap.h"

#include "complib/bytes.h"

enum {
	VERSION_MASK = 0xc0,
	VERSION_1 = 0x40,
	OPCODE_MASK = 0x0f,
	ATOMIC_OP_MASK = 0x0f,

	READ_SIZE = 28,
	ATOMIC_SIZE = 52,
	ATOMIC_RESPONSE_SIZE = 12,
	IMMEDIATE_SIZE = 8,
	TERMINATE_SIZE = 4,

	/* What a Terminate quotes. On little-endian hosts siw mirrors these bits. */
	QUOTES_LENGTH = 0x80,
	QUOTES_DDP = 0x40,
	QUOTES_DDP_MIRRORED = 0x02,
	QUOTES_RDMAP = 0x20,
};

static const struct format {
	bool tagged;
	uint8_t queue;
	uint8_t body_size; /* 0: the message carries payload, and may span segments */
} formats[RDMAP_OPCODES] = {
	[RDMAP_WRITE] = { .tagged = true },
	[RDMAP_READ_REQUEST] = { .queue = RDMAP_QUEUE_REQUEST, .body_size = READ_SIZE },
	[RDMAP_READ_RESPONSE] = { .tagged = true },
	[RDMAP_SEND] = { .queue = RDMAP_QUEUE_SEND },
	[RDMAP_SEND_INVALIDATE] = { .queue = RDMAP_QUEUE_SEND },
	[RDMAP_SEND_SOLICITED] = { .queue = RDMAP_QUEUE_SEND },
	[RDMAP_SEND_SOLICITED_INVALIDATE] = { .queue = RDMAP_QUEUE_SEND },
	[RDMAP_TERMINATE] = { .queue = RDMAP_QUEUE_TERMINATE, .body_size = TERMINATE_SIZE },
	[RDMAP_IMMEDIATE] = { .queue = RDMAP_QUEUE_SEND, .body_size = IMMEDIATE_SIZE },
	[RDMAP_IMMEDIATE_SOLICITED] = { .queue = RDMAP_QUEUE_SEND, .body_size = IMMEDIATE_SIZE },
	[RDMAP_ATOMIC_REQUEST] = { .queue = RDMAP_QUEUE_REQUEST, .body_size = ATOMIC_SIZE },
	[RDMAP_ATOMIC_RESPONSE] = { .queue = RDMAP_QUEUE_ATOMIC_RESPONSE,
				    .body_size = ATOMIC_RESPONSE_SIZE },
};

void ibal__rdmap_number(struct rdmap_sequence *sent, struct rdmap_segment *segment)
{
	const struct format *format = &formats[segment->opcode];

	if (format->body_size)
		segment->ddp.last = true;
	if (!format->tagged)
		ibal__ddp_number(&sent->queues[format->queue], &segment->ddp, segment->payload_len);
}

size_t ibal__rdmap_frame_size(enum rdmap_opcode opcode, size_t payload_len)
{
	const struct format *format = &formats[opcode];

	return mpa_frame_size(ddp_header_size(format->tagged) + format->body_size + payload_len);
}

static size_t build_header(uint8_t *bytes, enum rdmap_opcode opcode, struct ddp_header header)
{
	const struct format *format = &formats[opcode];

	header.tagged = format->tagged;
	header.last = header.last || format->body_size;
	header.upper = (uint8_t)(VERSION_1 | opcode);
	header.queue = format->queue;
	return ibal__ddp_build(bytes, &header);
}

static void build_body(uint8_t *body, const struct rdmap_segment *segment)
{
	switch (segment->opcode) {
	case RDMAP_READ_REQUEST:
		put_be32(body, segment->read.sink_stag);
		put_be64(body + 4, segment->read.sink_offset);
		put_be32(body + 12, segment->read.size);
		put_be32(body + 16, segment->read.source_stag);
		put_be64(body + 20, segment->read.source_offset);
		break;
	case RDMAP_IMMEDIATE:
	case RDMAP_IMMEDIATE_SOLICITED:
		put_be64(body, segment->immediate);
		break;
	case RDMAP_ATOMIC_REQUEST:
		put_be32(body, segment->atomic.op);
		put_be32(body + 4, segment->atomic.id);
		put_be32(body + 8, segment->atomic.stag);
		put_be64(body + 12, segment->atomic.offset);
		put_be64(body + 20, segment->atomic.data);
		put_be64(body + 28, segment->atomic.data_mask);
		put_be64(body + 36, segment->atomic.compare);
		put_be64(body + 44, segment->atomic.compare_mask);
		break;
	case RDMAP_ATOMIC_RESPONSE:
		put_be32(body, segment->atomic_response.id);
		put_be64(body + 4, segment->atomic_response.original);
		break;
	default:
		break;
	}
}

void ibal__rdmap_begin(struct mpa_builder *builder, uint8_t *frame,
		       const struct rdmap_segment *segment)
{
	uint8_t *bytes = frame + MPA_LENGTH_SIZE;
	size_t len = build_header(bytes, segment->opcode, segment->ddp);

	build_body(bytes + len, segment);
	ibal__mpa_frame_begin(builder, frame, len + formats[segment->opcode].body_size,
			      segment->payload_len);
}

size_t ibal__rdmap_build(uint8_t *frame, const struct rdmap_segment *segment)
{
	struct mpa_builder builder;

	ibal__rdmap_begin(&builder, frame, segment);
	if (segment->payload_len)
		ibal__mpa_frame_add(&builder, segment->payload, segment->payload_len);
	return ibal__mpa_frame_end(&builder);
}

/* Returns the flags for what a Terminate quotes of a frame, and sets how many bytes that is. */
static uint8_t choose_quote(enum iwarp_fault fault, const uint8_t *frame, size_t *size)
{
	const uint8_t *bytes = frame + MPA_LENGTH_SIZE;
	size_t len = get_be16(frame), header_size;

	/* A frame that failed MPA's checks cannot be trusted, so quote none of it. */
	if (fault >= MPA_FAULT_LOST || fault == RDMAP_FAULT_LOCAL || fault == DDP_FAULT_LOCAL)
		return 0;
	header_size = ddp_header_size(ddp_is_tagged(bytes, len));
	if (len < header_size)
		return 0;
	*size = MPA_LENGTH_SIZE + header_size;
	if (fault >= DDP_FAULT_LOCAL || header_size != DDP_UNTAGGED_SIZE ||
	    (bytes[1] & OPCODE_MASK) != RDMAP_READ_REQUEST || len < header_size + READ_SIZE)
		return QUOTES_LENGTH | QUOTES_DDP;
	*size += READ_SIZE;
	return QUOTES_LENGTH | QUOTES_DDP | QUOTES_RDMAP;
}

size_t ibal__rdmap_build_terminate(uint8_t *frame, enum iwarp_fault fault, const uint8_t *culprit)
{
	uint8_t *bytes = frame + MPA_LENGTH_SIZE;
	size_t len = build_header(bytes, RDMAP_TERMINATE, (struct ddp_header){ .msn = 1 });
	size_t quoted = 0;
	struct mpa_builder builder;

	put_be16(bytes + len, (uint16_t)fault);
	bytes[len + 2] = culprit ? choose_quote(fault, culprit, &quoted) : 0;
	bytes[len + 3] = 0;
	ibal__mpa_frame_begin(&builder, frame, len + TERMINATE_SIZE, quoted);
	if (quoted)
		ibal__mpa_frame_add(&builder, culprit, quoted);
	return ibal__mpa_frame_end(&builder);
}

static enum iwarp_fault parse_read(const uint8_t *body, struct rdmap_read *read)
{
	*read = (struct rdmap_read){
		.sink_stag = get_be32(body),
		.sink_offset = get_be64(body + 4),
		.size = get_be32(body + 12),
		.source_stag = get_be32(body + 16),
		.source_offset = get_be64(body + 20),
	};
	if (ddp_range_wraps(read->source_offset, read->size) ||
	    ddp_range_wraps(read->sink_offset, read->size))
		return RDMAP_FAULT_WRAP;
	return IWARP_OK;
}

static enum iwarp_fault parse_atomic(const uint8_t *body, struct rdmap_atomic *atomic)
{
	uint32_t op = get_be32(body) & ATOMIC_OP_MASK;

	if (op != RDMAP_FETCH_ADD && op != RDMAP_COMPARE_SWAP)
		return RDMAP_FAULT_OPCODE;
	*atomic = (struct rdmap_atomic){
		.op = (enum rdmap_atomic_op)op,
		.id = get_be32(body + 4),
		.stag = get_be32(body + 8),
		.offset = get_be64(body + 12),
		.data = get_be64(body + 20),
		.data_mask = get_be64(body + 28),
		.compare = get_be64(body + 36),
		.compare_mask = get_be64(body + 44),
	};
	return atomic->offset % sizeof(uint64_t) ? RDMAP_FAULT_STREAM : IWARP_OK;
}

static enum iwarp_fault parse_header(const uint8_t *bytes, size_t len, struct ddp_header *header,
				     enum rdmap_opcode *opcode)
{
	enum iwarp_fault fault = ibal__ddp_parse(bytes, len, header);
	unsigned code;

	if (fault)
		return fault;
	if (header->queue >= RDMAP_QUEUES)
		return DDP_FAULT_QUEUE;
	if ((header->upper & VERSION_MASK) != VERSION_1)
		return RDMAP_FAULT_VERSION;
	code = header->upper & OPCODE_MASK;
	if (code >= RDMAP_OPCODES || formats[code].tagged != header->tagged)
		return RDMAP_FAULT_OPCODE;
	*opcode = (enum rdmap_opcode)code;
	return formats[code].queue == header->queue ? IWARP_OK : DDP_FAULT_QUEUE;
}

/* The stream is ending anyway, so a quote that is cut short or garbled is merely dropped. */
static void parse_terminate(const uint8_t *body, size_t len, struct rdmap_terminate *terminate)
{
	size_t quote_at = TERMINATE_SIZE + MPA_LENGTH_SIZE;

	*terminate = (struct rdmap_terminate){ .fault = ibal__iwarp_fault_decode(body) };
	if ((body[2] & (QUOTES_DDP | QUOTES_DDP_MIRRORED)) && len > quote_at)
		terminate->has_culprit =
			!parse_header(body + quote_at, len - quote_at, &terminate->culprit,
				      &terminate->culprit_opcode);
}

static enum iwarp_fault parse_body(const uint8_t *body, size_t len, struct rdmap_segment *segment)
{
	size_t size = formats[segment->opcode].body_size;

	if (segment->ddp.offset)
		return DDP_FAULT_OFFSET;
	if (len > size && segment->opcode != RDMAP_TERMINATE)
		return DDP_FAULT_TOO_LONG;
	if (len < size || !segment->ddp.last)
		return RDMAP_FAULT_STREAM;

	switch (segment->opcode) {
	case RDMAP_READ_REQUEST:
		return parse_read(body, &segment->read);
	case RDMAP_ATOMIC_REQUEST:
		return parse_atomic(body, &segment->atomic);
	case RDMAP_ATOMIC_RESPONSE:
		segment->atomic_response.id = get_be32(body);
		segment->atomic_response.original = get_be64(body + 4);
		return IWARP_OK;
	case RDMAP_TERMINATE:
		parse_terminate(body, len, &segment->terminate);
		return IWARP_OK;
	default:
		segment->immediate = get_be64(body);
		return IWARP_OK;
	}
}

enum iwarp_fault ibal__rdmap_parse(const uint8_t *bytes, size_t len, struct rdmap_segment *segment)
{
	enum iwarp_fault fault = parse_header(bytes, len, &segment->ddp, &segment->opcode);
	size_t header_size;

	if (fault)
		return fault;
	header_size = ddp_header_size(segment->ddp.tagged);
	if (formats[segment->opcode].body_size) {
		segment->payload = NULL;
		segment->payload_len = 0;
		return parse_body(bytes + header_size, len - header_size, segment);
	}
	segment->payload = bytes + header_size;
	segment->payload_len = len - header_size;
	return IWARP_OK;
}

enum iwarp_fault ibal__rdmap_receive(struct rdmap_sequence *received, const uint8_t *frame,
				     struct rdmap_segment *segment)
{
	size_t len;
	enum iwarp_fault fault = ibal__mpa_frame_check(frame, &len);

	if (!fault)
		fault = ibal__rdmap_parse(frame + MPA_LENGTH_SIZE, len, segment);
	/* Accept a Terminate whatever its MSN: refusing it would only hide the cause. */
	if (fault || segment->ddp.tagged || segment->opcode == RDMAP_TERMINATE)
		return fault;
	return ibal__ddp_follow(&received->queues[segment->ddp.queue], &segment->ddp,
				segment->payload_len);
}

uint64_t ibal__rdmap_atomic_result(const struct rdmap_atomic *atomic, uint64_t original)
{
	uint64_t data = atomic->data, mask = atomic->data_mask;

	/* Each mask bit is the top of a field: add without those bits, so no carry leaves one. */
	if (atomic->op == RDMAP_FETCH_ADD)
		return ((original & ~mask) + (data & ~mask)) ^ ((original ^ data) & mask);
	if ((original ^ atomic->compare) & atomic->compare_mask)
		return original;
	return (original & ~mask) | (data & mask);
}
