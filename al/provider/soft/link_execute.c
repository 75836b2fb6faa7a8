/* One request between two QPs of this process, from its start to its end. */
#include <string.h>

#include "al/provider/soft/parts.h"
#include "al/provider/soft/request.h"

/* The spans are equally long, and may overlap. */
static inline void copy(const struct soft_span *to, const struct soft_span *from)
{
	const struct iovec *in = from->iov;
	size_t used = 0;

	for (unsigned i = 0; i < to->count; i++) {
		const struct iovec *out = &to->iov[i];

		for (size_t filled = 0; filled < out->iov_len;) {
			size_t size = min_size(out->iov_len - filled, in->iov_len - used);

			memmove((char *)out->iov_base + filled, (char *)in->iov_base + used, size);
			filled += size;
			used += size;
			if (used == in->iov_len) {
				in++;
				used = 0;
			}
		}
	}
}

enum ibv_wc_status ibal__soft_link_execute(struct soft_qp *qp, const struct soft_send *send)
{
	struct soft_qp *peer = qp->link.peer;
	struct soft_span local, target;
	enum ibv_wc_status status = soft_check_request(qp, send, &local);
	uint64_t old;

	if (unlikely(status != IBV_WC_SUCCESS))
		return status;
	if (unlikely(soft_is_local(send->opcode)))
		return ibal__soft_execute_local(qp, send);
	if (unlikely(!peer || qp->attr.sq_psn != peer->attr.rq_psn))
		return IBV_WC_RETRY_EXC_ERR;
	status = soft_admit(peer, send, &target);
	if (unlikely(status != IBV_WC_SUCCESS))
		return status;

	if (!soft_fetches(send->opcode)) {
		copy(&target, &local);
		soft_conclude(peer, send);
	} else if (target.count) {
		if (soft_is_atomic(send->opcode))
			soft_apply_atomic(send, &target, &old);
		copy(&local, &target);
	}
	return IBV_WC_SUCCESS;
}
