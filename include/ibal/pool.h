/*
 * Receive pools. A pool owns registered buffers, and keeps them posted to one QP or SRQ. Pass it
 * every receive completion: from on_completion or a poll with ibal_pool_take(), and from
 * on_reclaim, if the queue has one and the pool outlives it, with ibal_pool_reclaim(). Include this
 * header outside extern "C".
 *
 * A pool is made from a PD and outlives its queue. Its teardown waits for the buffers that you have
 * taken and, like an MR's, for those that are posted. Make it the queue's owner to destroy both at
 * once.
 */
#ifndef IBAL_POOL_H
#define IBAL_POOL_H

#include <ibal/verbs.h>

#ifdef __cplusplus
extern "C" {
#endif

/* clang-format off */
typedef struct { ibal_obj_t obj; } ibal_pool_t;
/* clang-format on */

#define IBAL_POOL_MAX_BUFFERS (UINT32_C(1) << 24)
#define IBAL_POOL_MAX_BUFFER_SIZE (UINT32_C(1) << 31)

struct ibal_pool_attr {
	struct ibal_obj_attr obj; /* on_closing: release the buffers that you hold */
	uint32_t buffer_size;	  /* 0: 4,096. On UD, add sizeof(struct ibv_grh). */
	uint32_t buffers;	  /* the queue's depth, plus as many as you may hold; 0: 256 */
	/* Refill when the queue has this much room; 0: a quarter of its depth, at most 16. */
	uint32_t batch;
	/*
	 * Called by the dispatcher after the queue was left empty, or with fewer than min_posted.
	 */
	void (*on_dry)(ibal_pool_t pool, void *context);
	/* This many receives stay posted, if you hold at most buffers - min_posted. */
	uint32_t min_posted;
	uint32_t header_size; /* of a separate header, which gets the first bytes of each message */
	uint32_t alignment;   /* of each buffer's data: a power of two, raised to at least 64 */
	/*
	 * Optional memory of your own, which must stay valid until on_destroyed. With it, buffers =
	 * 0 means as many as fit. NULL: the pool allocates.
	 */
	void *memory;
	size_t memory_size;
};

IBAL_MUST_CHECK int ibal_pool_create(ibal_pd_t pd, const struct ibal_pool_attr *attr,
				     ibal_pool_t *pool);

/*
 * Fills a queue of the pool's PD, and keeps refilling it until it ends. Post no receives of your
 * own to it. -EBUSY: the queue has receives, or the pool's previous queue has not ended or has not
 * returned all of its buffers.
 */
IBAL_MUST_CHECK int ibal_pool_attach_qp(ibal_pool_t pool, ibal_qp_t qp);
IBAL_MUST_CHECK int ibal_pool_attach_srq(ibal_pool_t pool, ibal_srq_t srq);

struct ibal_buffer {
	uint64_t id;	 /* the completion's wr_id; each use of a buffer has a new one */
	void *data;	 /* buffer_size bytes */
	uint32_t length; /* of the message, with its header; 0 after an RDMA write with immediate */
	uint32_t lkey;	 /* to send from it, on any QP of the PD */
	void *header;	 /* header_size bytes, aligned to 64, under the same lkey; or NULL */
};

/*
 * Gives you the buffer of a receive completion, and refills the queue from the free buffers. -EIO:
 * the receive failed, and the pool has kept its buffer. -ENOENT: it is not a receive that the pool
 * is waiting for.
 */
IBAL_MUST_CHECK int ibal_pool_take(ibal_pool_t pool, const struct ibv_wc *wc,
				   struct ibal_buffer *buffer);

/*
 * Gives a buffer back, at any time and from any thread, even if the queue has gone or the pool is
 * closing. -EINVAL: it was released already, or is not this pool's, and nothing has changed.
 */
int ibal_pool_release(ibal_pool_t pool, uint64_t id);

/*
 * Takes and releases the pool's receives among these completions, and returns how many there were.
 */
int ibal_pool_reclaim(ibal_pool_t pool, const struct ibv_wc *wc, int count);

struct ibal_pool_info {
	ibal_pd_t pd;
	ibal_obj_t queue; /* 0 before the first attach, and once a refill has found it ended */
	uint32_t buffer_size, buffers;
	uint32_t depth, batch;	     /* as they apply to the last queue */
	uint32_t free, posted, held; /* they add up to buffers */
};
IBAL_MUST_CHECK int ibal_pool_get_info(ibal_pool_t pool, struct ibal_pool_info *info);

struct ibal_pool_counters {
	uint64_t posted;  /* buffers that queues have accepted; each can receive one message */
	uint64_t refills; /* posts that carried them */
	uint64_t refused; /* posts that a working queue refused; the pool tries again by itself */
	uint64_t taken;	  /* buffers given to you */
	uint64_t dry;	  /* times that the queue was left empty, or below min_posted */
};
IBAL_MUST_CHECK int ibal_pool_get_counters(ibal_pool_t pool, struct ibal_pool_counters *counters);

#ifdef __cplusplus
}
#endif

#endif
