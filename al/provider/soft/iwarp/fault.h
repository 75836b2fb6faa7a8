/* Why an iWARP stream ends: the causes that a Terminate message can carry. */
#ifndef AL_PROVIDER_SOFT_IWARP_FAULT_H
#define AL_PROVIDER_SOFT_IWARP_FAULT_H

/*
 * The low 16 bits are those of the wire: layer(4), type(4), code(8). IWARP_FAULT is set in every
 * cause, because all zeros on the wire is a cause too. A peer may send values not listed here.
 */
enum iwarp_fault {
	IWARP_OK = 0,
	IWARP_FAULT = 0x10000,

	RDMAP_FAULT_LOCAL = IWARP_FAULT,

	/* The target of a Read Request, an atomic or an invalidation; the rights for a Write. */
	RDMAP_FAULT_STAG = IWARP_FAULT | 0x0100,
	RDMAP_FAULT_BOUNDS = IWARP_FAULT | 0x0101,
	RDMAP_FAULT_RIGHTS = IWARP_FAULT | 0x0102,
	RDMAP_FAULT_WRONG_STREAM = IWARP_FAULT | 0x0103,
	RDMAP_FAULT_WRAP = IWARP_FAULT | 0x0104,
	RDMAP_FAULT_INVALIDATE = IWARP_FAULT | 0x0109,
	RDMAP_FAULT_PROTECTION = IWARP_FAULT | 0x01ff,

	RDMAP_FAULT_VERSION = IWARP_FAULT | 0x0205,
	RDMAP_FAULT_OPCODE = IWARP_FAULT | 0x0206,
	RDMAP_FAULT_STREAM = IWARP_FAULT | 0x0207,
	RDMAP_FAULT_GLOBAL = IWARP_FAULT | 0x0208,
	RDMAP_FAULT_INVALIDATE_OPERATION = IWARP_FAULT | 0x0209,
	RDMAP_FAULT_OPERATION = IWARP_FAULT | 0x02ff,

	DDP_FAULT_LOCAL = IWARP_FAULT | 0x1000,

	/* The target of a Write or a Read Response. */
	DDP_FAULT_STAG = IWARP_FAULT | 0x1100,
	DDP_FAULT_BOUNDS = IWARP_FAULT | 0x1101,
	DDP_FAULT_WRONG_STREAM = IWARP_FAULT | 0x1102,
	DDP_FAULT_WRAP = IWARP_FAULT | 0x1103,
	DDP_FAULT_TAGGED_VERSION = IWARP_FAULT | 0x1104,

	DDP_FAULT_QUEUE = IWARP_FAULT | 0x1201,
	DDP_FAULT_NO_BUFFER = IWARP_FAULT | 0x1202,
	DDP_FAULT_MSN = IWARP_FAULT | 0x1203,
	DDP_FAULT_OFFSET = IWARP_FAULT | 0x1204,
	DDP_FAULT_TOO_LONG = IWARP_FAULT | 0x1205,
	DDP_FAULT_UNTAGGED_VERSION = IWARP_FAULT | 0x1206,

	MPA_FAULT_LOST = IWARP_FAULT | 0x2001,
	MPA_FAULT_CRC = IWARP_FAULT | 0x2002,
	MPA_FAULT_MARKER = IWARP_FAULT | 0x2003,
	MPA_FAULT_HANDSHAKE = IWARP_FAULT | 0x2004,
	MPA_FAULT_LOCAL = IWARP_FAULT | 0x2005,
	MPA_FAULT_IRD = IWARP_FAULT | 0x2006,
	MPA_FAULT_RTR = IWARP_FAULT | 0x2007,
};

/* A phrase for logs and error messages, for any value. */
const char *ibal__iwarp_fault_text(enum iwarp_fault fault);

/* Decodes the first three bytes of a Terminate's body, in the RFC's bit order or in siw's. */
enum iwarp_fault ibal__iwarp_fault_decode(const unsigned char control[3]);

#endif
