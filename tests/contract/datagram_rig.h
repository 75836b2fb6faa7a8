/* UD QPs, address handles and memberships for the rig. */
#ifndef TESTS_CONTRACT_DATAGRAM_RIG_H
#define TESTS_CONTRACT_DATAGRAM_RIG_H

#include "tests/contract/common.h"

#define QKEY 0x1234abcd
#define GRH_SIZE 40

/* An AH, and what a send through it needs. */
struct target {
	struct watch watch;
	ibal_ah_t ah;
	struct ibv_ah *name;
	uint32_t qpn, qkey;
};

/* Skips the test on iWARP. */
void need_datagrams(struct rig *rig);
/* It fills in the type, and QKEY for a qkey of 0. */
struct end *ud_qp(struct rig *rig, const struct ibal_qp_attr *attr);

struct target *target_at(struct end *from, const struct ibal_qp_addr *addr);
struct target *target_of(struct end *from, struct end *to);
/* To the sender of the index-th receive, which end_recv() posted. */
struct target *target_of_sender(struct end *end, size_t index);

/* A signaled send from rig->mem, whose id is as for end_send(). */
struct ibv_send_wr datagram(struct end *from, const struct target *to, struct ibv_sge *sge,
			    size_t length);
int ud_send(struct end *from, const struct target *to, size_t length);
/* Requires that the index-th receive, which end_recv() posted, is such a datagram. */
void require_datagram(struct end *to, size_t index, const struct end *from, size_t length);
/* Sends a datagram to a QP that has no receive, and requires that both complete. */
void ud_exchange(struct end *from, const struct target *target, struct end *to);

#endif
