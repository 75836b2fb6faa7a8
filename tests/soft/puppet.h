/* The test itself as the peer, in another process, of a bare QP: it has the socket's other end. */
#ifndef TESTS_SOFT_PUPPET_H
#define TESTS_SOFT_PUPPET_H

#include "al/provider/soft/remote/remote.h"
#include "tests/soft/bare.h"

/* The QP is in INIT, on a device with BARE_SOCKETS. Close the socket before it goes out of scope.
 */
static inline void puppet_link(struct remote_socket *puppet, struct ibv_qp *qp)
{
	struct ibv_qp_attr path = bare_path(qp);
	const struct remote_end theirs = { path.ah_attr.grh.dgid, qp->qp_num };
	const struct remote_end own = { theirs.gid, SOFT_24_BITS };

	path.dest_qp_num = own.qp_num;
	bare_start(qp, path);
	require_eq(ibal__remote_meet(puppet, &own, &theirs), 0);
	require_ge(puppet->fd, 0);
	bare_settle(soft_dev_of(qp->context));
}

/* The payload is zeros, and at most BARE_SIZE of them. Returns the size of the frame. */
static inline size_t puppet_frame(uint8_t *bytes, struct remote_frame frame,
				  const struct soft_send *request)
{
	static uint8_t zeros[BARE_SIZE];
	const struct soft_span span = { 1, { { zeros, frame.length } } };

	return ibal__remote_build(bytes, &frame, request, &span);
}

#endif
