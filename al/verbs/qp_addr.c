#include "al/verbs/qp_addr.h"

#include <endian.h>
#include <errno.h>
#include <string.h>

#include <ibal/class.h>

#define VERSION_1 1
#define TAKES_WRITES 1
#define TYPE_SHIFT 4

struct wire_address {
	char magic[2];
	uint8_t version, fabric;
	uint32_t qp_num, psn;
	uint16_t lid;
	uint8_t mtu, responder_resources;
	uint8_t flags, unused[3];
	uint32_t qkey;
	uint8_t reserved[8];
	uint8_t gid[16];
	uint8_t unused_too[16];
};

_Static_assert(sizeof(struct wire_address) == sizeof(struct ibal_qp_addr), "it has padding");

const char *ibal__fabric_name(enum fabric fabric)
{
	static const char *const names[] = {
		[FABRIC_INFINIBAND] = "InfiniBand",
		[FABRIC_ROCE_V1] = "RoCE v1",
		[FABRIC_ROCE_V2] = "RoCE v2",
		[FABRIC_SOFT] = "the soft device",
	};

	return names[fabric];
}

void ibal__qp_addr_write(const struct qp_address *address, struct ibal_qp_addr *addr)
{
	struct wire_address wire = {
		.magic = { 'i', 'b' },
		.version = VERSION_1,
		.fabric = (uint8_t)(address->fabric | (address->type - IBV_QPT_RC) << TYPE_SHIFT),
		.qkey = htobe32(address->qkey),
		.qp_num = htobe32(address->qp_num),
		.psn = htobe32(address->psn),
		.lid = htobe16(address->lid),
		.mtu = (uint8_t)address->mtu,
		.responder_resources = address->responder_resources,
		.flags = address->takes_writes ? TAKES_WRITES : 0,
	};

	memcpy(wire.gid, address->gid.raw, sizeof(wire.gid));
	memcpy(addr->bytes, &wire, sizeof(wire));
}

int ibal__qp_addr_read(const struct ibal_qp_addr *addr, struct qp_address *address)
{
	struct wire_address wire;

	memcpy(&wire, addr->bytes, sizeof(wire));
	if (wire.magic[0] != 'i' || wire.magic[1] != 'b')
		return ibal_set_error(
			-EINVAL,
			"the peer's address is not a QP address of any version: pass the bytes from its ibal_qp_get_addr");
	if (wire.version != VERSION_1)
		return ibal_set_error(
			-EINVAL,
			"the peer's address has version %u, and this library reads version %d",
			wire.version, VERSION_1);
	*address = (struct qp_address){
		.fabric = (enum fabric)(wire.fabric % (1 << TYPE_SHIFT)),
		.type = (enum ibv_qp_type)(IBV_QPT_RC + (wire.fabric >> TYPE_SHIFT)),
		.qkey = be32toh(wire.qkey),
		.qp_num = be32toh(wire.qp_num),
		.psn = be32toh(wire.psn),
		.lid = be16toh(wire.lid),
		.mtu = (enum ibv_mtu)wire.mtu,
		.responder_resources = wire.responder_resources,
		.takes_writes = wire.flags & TAKES_WRITES,
	};
	memcpy(address->gid.raw, wire.gid, sizeof(wire.gid));
	if (address->fabric < FABRIC_INFINIBAND || address->fabric > FABRIC_SOFT ||
	    address->type > IBV_QPT_UD || wire.mtu < IBV_MTU_256 || wire.mtu > IBV_MTU_4096 ||
	    address->qp_num > QP_24_BITS || address->psn > QP_24_BITS)
		return ibal_set_error(
			-EINVAL,
			"the peer's address is damaged: fabric %u, MTU %u, QP %#x, PSN %#x",
			wire.fabric, wire.mtu, address->qp_num, address->psn);
	return 0;
}
