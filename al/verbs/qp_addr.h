/*
 * The format of struct ibal_qp_addr, version 1. Numbers are big-endian. Other bytes are written as
 * zero and ignored, so a later release can add what version 1 may safely overlook.
 *
 *    0  "ib"          4  QP number (4)    12  LID (2)                   32  GID (16)
 *    2  version       8  first PSN (4)    14  MTU, as enum ibv_mtu
 *    3  fabric, and type                  15  reads that it can serve at once
 *                                         16  flags: 1 if the QP lets its peer write
 *                                         20  Q_Key (4), for UD
 *
 * The type is the high four bits of byte 3, with 0 for RC, 1 for UC and 2 for UD. A reader that
 * knows only RC therefore refuses the others.
 */
#ifndef AL_VERBS_QP_ADDR_H
#define AL_VERBS_QP_ADDR_H

#include <ibal/verbs.h>

#define QP_24_BITS UINT32_C(0xffffff)

enum fabric {
	FABRIC_INFINIBAND = 1,
	FABRIC_ROCE_V1,
	FABRIC_ROCE_V2,
	FABRIC_SOFT,
};

struct qp_address {
	enum fabric fabric;
	enum ibv_qp_type type;
	uint32_t qp_num, psn, qkey;
	uint16_t lid;
	enum ibv_mtu mtu;
	uint8_t responder_resources;
	bool takes_writes; /* false may also mean that the peer is too old to say */
	union ibv_gid gid;
};

void ibal__qp_addr_write(const struct qp_address *address, struct ibal_qp_addr *addr);
/* -EINVAL, with error text, if it is not sound. */
int ibal__qp_addr_read(const struct ibal_qp_addr *addr, struct qp_address *address);
const char *ibal__fabric_name(enum fabric fabric);

#endif
