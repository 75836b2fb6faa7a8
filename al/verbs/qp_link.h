/* A QP's own address, and the path from it to another. Each call sets error text. */
#ifndef AL_VERBS_QP_LINK_H
#define AL_VERBS_QP_LINK_H

#include "al/verbs/qp.h"
#include "al/verbs/qp_addr.h"

#define HOP_LIMIT 64

struct local_end {
	struct qp_address address;
	uint8_t gid_index;
	uint32_t ifindex; /* of the GID's network interface, or 0 */
	bool needs_grh;
};

/* The first call chooses the QP's source GID, and later ones keep to it. */
int ibal__qp_local_end(struct qp *qp, struct local_end *local);
/* Reads a peer's address, which must be of the QP's own type and fabric. */
int ibal__qp_read_peer(const struct qp *qp, const struct local_end *local,
		       const struct ibal_qp_addr *addr, struct qp_address *peer);
struct ibv_ah_attr ibal__qp_path_to(const struct qp *qp, const struct local_end *local,
				    const struct qp_address *peer);

#endif
