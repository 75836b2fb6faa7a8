/* The parts of NVMe over Fabrics that this target speaks. Every number is little-endian. */
#ifndef NVMF_NVME_H
#define NVMF_NVME_H

#include <stdint.h>

#define NQN_SIZE 256
#define IDENTIFY_SIZE 4096
#define ANY_CONTROLLER 0xffff

enum nvme_opcode {
	NVME_FLUSH = 0x00,
	NVME_WRITE = 0x01,
	NVME_READ = 0x02,
	NVME_IDENTIFY = 0x06,
	NVME_SET_FEATURES = 0x09,
	NVME_ASYNC_EVENT = 0x0c,
	NVME_KEEP_ALIVE = 0x18,
	NVME_FABRICS = 0x7f,
};

enum nvme_fabrics_type {
	NVME_PROPERTY_SET = 0,
	NVME_CONNECT = 1,
	NVME_PROPERTY_GET = 4
};

enum nvme_property {
	NVME_CAP = 0x00,
	NVME_VS = 0x08,
	NVME_CC = 0x14,
	NVME_CSTS = 0x1c
};

enum nvme_identify {
	IDENTIFY_NAMESPACE,
	IDENTIFY_CONTROLLER,
	IDENTIFY_NAMESPACES_ABOVE
};

enum nvme_sgl_type {
	SGL_IN_CAPSULE = 0x01,
	SGL_KEYED = 0x40,
	SGL_KEYED_INVALIDATE = 0x4f
};

enum nvme_status {
	NVME_OK = 0,
	NVME_BAD_OPCODE = 0x01,
	NVME_BAD_FIELD = 0x02,
	NVME_INTERNAL_ERROR = 0x06,
	NVME_BAD_NAMESPACE = 0x0b,
	NVME_BAD_SEQUENCE = 0x0c,
	NVME_BAD_SGL_LENGTH = 0x0f,
	NVME_BAD_SGL_TYPE = 0x11,
	NVME_BAD_SGL_OFFSET = 0x16,
	NVME_BAD_LBA = 0x80,
	NVME_CONNECT_BAD_FORMAT = 0x180,
	NVME_CONNECT_BUSY = 0x181,
	NVME_CONNECT_BAD_PARAMETER = 0x182,
};

/* Why a connection request is rejected. */
enum nvme_rejection {
	REJECT_BAD_LENGTH = 1,
	REJECT_BAD_FORMAT = 2,
	REJECT_BAD_QUEUE_SIZE = 4,
	REJECT_NO_RESOURCES = 6,
};

/* The private data of a connection request. */
struct nvme_request {
	uint16_t format, qid, receive_size, send_size_less_1;
	uint8_t reserved[24];
};

/* That of an accept, where the value is the queue's size, or of a reject. */
struct nvme_reply {
	uint16_t format, value;
	uint8_t reserved[28];
};

struct nvme_command {
	uint8_t opcode, flags;
	uint16_t id;
	uint32_t nsid; /* in a fabrics command, the low byte is the type */
	uint64_t reserved[2];
	uint64_t sgl_address;
	/* From the low end: 24 bits of length and 32 of key, or 32 of length; the type is on top.
	 */
	uint64_t sgl_rest;
	uint32_t dword10, dword11, dword12, dword13, dword14, dword15;
};

struct nvme_completion {
	uint64_t result;
	uint16_t sq_head, qid, id, status;
};

struct nvme_connect_data {
	uint8_t host_id[16];
	uint16_t controller;
	uint8_t reserved[238];
	char subsystem[NQN_SIZE], host[NQN_SIZE];
	uint8_t padding[256];
};

#endif
