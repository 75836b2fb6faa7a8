#include "al/provider/soft/iwarp/fault.h"

#include <stddef.h>

/* The three flags that say which headers follow, in the RFC's bit order and in siw's. */
enum {
	RFC_FLAGS = 0xe0,
	SIW_FLAGS = 0x07
};

static const struct {
	enum iwarp_fault fault;
	const char *text;
} faults[] = {
	{ IWARP_OK, "no fault" },
	{ RDMAP_FAULT_LOCAL, "RDMAP: local failure" },
	{ RDMAP_FAULT_STAG, "RDMAP: invalid key" },
	{ RDMAP_FAULT_BOUNDS, "RDMAP: access outside the memory region" },
	{ RDMAP_FAULT_RIGHTS, "RDMAP: the memory region does not allow this access" },
	{ RDMAP_FAULT_WRONG_STREAM, "RDMAP: the key belongs to another protection domain" },
	{ RDMAP_FAULT_WRAP, "RDMAP: the address range wraps" },
	{ RDMAP_FAULT_INVALIDATE, "RDMAP: the key cannot be invalidated" },
	{ RDMAP_FAULT_PROTECTION, "RDMAP: unspecified protection error" },
	{ RDMAP_FAULT_VERSION, "RDMAP: unknown version" },
	{ RDMAP_FAULT_OPCODE, "RDMAP: unexpected opcode" },
	{ RDMAP_FAULT_STREAM, "RDMAP: this connection cannot continue" },
	{ RDMAP_FAULT_GLOBAL, "RDMAP: the device cannot continue" },
	{ RDMAP_FAULT_INVALIDATE_OPERATION, "RDMAP: the invalidation failed" },
	{ RDMAP_FAULT_OPERATION, "RDMAP: unspecified operation error" },
	{ DDP_FAULT_LOCAL, "DDP: local failure or unusable segment" },
	{ DDP_FAULT_STAG, "DDP: invalid key" },
	{ DDP_FAULT_BOUNDS, "DDP: access outside the memory region" },
	{ DDP_FAULT_WRONG_STREAM, "DDP: the key belongs to another protection domain" },
	{ DDP_FAULT_WRAP, "DDP: the address range wraps" },
	{ DDP_FAULT_TAGGED_VERSION, "DDP: unknown version in a tagged segment" },
	{ DDP_FAULT_QUEUE, "DDP: wrong queue number" },
	{ DDP_FAULT_NO_BUFFER, "DDP: no receive is posted" },
	{ DDP_FAULT_MSN, "DDP: message out of sequence" },
	{ DDP_FAULT_OFFSET, "DDP: segment out of sequence" },
	{ DDP_FAULT_TOO_LONG, "DDP: the message is longer than its buffer" },
	{ DDP_FAULT_UNTAGGED_VERSION, "DDP: unknown version in an untagged segment" },
	{ MPA_FAULT_LOST, "MPA: the TCP connection was lost" },
	{ MPA_FAULT_CRC, "MPA: wrong CRC" },
	{ MPA_FAULT_MARKER, "MPA: a marker and a length disagree" },
	{ MPA_FAULT_HANDSHAKE, "MPA: invalid request or reply" },
	{ MPA_FAULT_LOCAL, "MPA: local failure" },
	{ MPA_FAULT_IRD, "MPA: the peer wants more reads in flight than were offered" },
	{ MPA_FAULT_RTR, "MPA: no ready-to-receive message suits both ends" },
};

static const char *find(enum iwarp_fault fault)
{
	for (size_t i = 0; i < sizeof(faults) / sizeof(faults[0]); i++)
		if (faults[i].fault == fault)
			return faults[i].text;
	return NULL;
}

const char *ibal__iwarp_fault_text(enum iwarp_fault fault)
{
	const char *text = find(fault);

	return text ? text : "unknown cause";
}

static enum iwarp_fault compose(unsigned layer, unsigned type, unsigned code)
{
	return (enum iwarp_fault)(IWARP_FAULT | layer << 12 | type << 8 | code);
}

/*
 * On little-endian hosts siw lays these fields out from the wrong end of each byte. If any flag is
 * set, its position shows which order was used. Otherwise assume the RFC's order, unless only the
 * swapped order gives a known fault.
 */
enum iwarp_fault ibal__iwarp_fault_decode(const unsigned char control[3])
{
	unsigned high = control[0] >> 4U, low = control[0] & 0x0fU;
	enum iwarp_fault straight = compose(high, low, control[1]);
	enum iwarp_fault swapped = compose(low, high, control[1]);

	if (control[2] & RFC_FLAGS)
		return straight;
	if (control[2] & SIW_FLAGS)
		return swapped;
	return !find(straight) && find(swapped) ? swapped : straight;
}
