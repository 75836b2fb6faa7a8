/*
 * A work queue, as the request path sees it. post.h fills it, reap.h completes its requests, and
 * cq.c empties it. None of them knows what a QP is: they tell the queue's object through struct
 * queue_ops. docs/design.md gives the order of the locks.
 */
#ifndef AL_VERBS_QUEUE_H
#define AL_VERBS_QUEUE_H

#include "al/request/ring.h"
#include "al/verbs/biased_lock.h"
#include "al/verbs/keys.h"

struct cq;
struct dev;
struct queue;
struct shared_queue;

enum post_gate {
	POSTS_NOT_YET,
	POSTS_OPEN,
	POSTS_ENDED,
};

enum trace_reason {
	TRACE_BY_LEVEL = 1 << 0,
	TRACE_BY_REQUEST = 1 << 1,
};

/* A memory window, as the one send queue that can bind it knows it. Under the post lock. */
struct window {
	struct hash_node by_native, by_index;
	ibal_obj_t handle;
	struct ibv_mw *native;
	const struct ibv_mr *mr;
	uint32_t rkey;	    /* of the last bind, which the native gets when the next is posted */
	struct key_use use; /* only its numbers: the last request that named the window */
};

/*
 * The posting side of a send queue, a receive queue or an SRQ. Guarded by "lock". It has only what
 * the post of a plain request reads.
 */
struct poster {
	struct biased_lock *lock; /* its own, or one that QPs share with their doorbell */
	void *native;		  /* struct ibv_qp or struct ibv_srq */
	/*
	 * A bit for each opcode that needs no more than the inline checks; for a receive, bit 0. It
	 * is 0 unless the gate is open, and on a queue that is traced, suspect or UD, or needs a
	 * shield against SIGPIPE. The upper half counts its updates.
	 */
	_Atomic uint32_t plain_opcodes;
	uint32_t max_message, max_inline;
	_Atomic uint8_t traced; /* enum trace_reason */
	bool builds;		/* the native is an ibv_qp_ex: see handover.h */

	/* For sends. */
	bool selective;	    /* those without IBV_SEND_SIGNALED are silent */
	uint8_t unsignaled; /* the status that the record of such a send starts with */
	/* The library signals a send that would be the Nth in a row without a signal. */
	uint32_t signal_every;
	uint32_t signal_last; /* the same for the last of a post: 1, unless a probe can follow */
	_Atomic uint64_t signaled; /* the sequence number after the last signaled request */

	/* room for "depth" copies, once a chain has been too long for the stack */
	void *copies;
	struct poster_cold *cold;
	struct recent_keys recent;
};

/* Whether a post may end with unsignaled sends. */
static inline bool poster_can_probe(const struct poster *poster)
{
	return poster->signal_last > 1;
}

/* The rest of a poster. */
struct poster_cold {
	struct key_cache keys;
	_Atomic uint8_t gate;	   /* enum post_gate: see ibal__poster_set_gate() */
	atomic_bool no_read_depth; /* a read or an atomic could never be issued */
	_Atomic uint64_t probed;   /* the value of "signaled" after the last probe */
	struct dev *dev;
	ibal_obj_t handle;
	uint32_t qp_num, depth, max_sge, max_read_sge;
	uint32_t opcodes;	    /* a bit for each that the device has */
	struct ibv_sge *spare_sges; /* for copies of SGE lists without their empty SGEs */
	_Atomic uint64_t refused_full;

	enum ibv_qp_type type; /* of a send queue's QP */
	atomic_bool suspect;   /* UC, UD: a send has failed, so the device may be in SQE */
	/* UD: the AHs that the post under way has pinned, and the PD that they must be of. */
	ibal_obj_t *ahs;
	uint32_t ah_count;
	const struct ibv_pd *pd;

	struct hash windows, window_indexes;
	atomic_bool had_windows;
};

/* A receive queue's part in an SRQ. */
struct srq_member {
	/* Under the CQ's lock. */
	struct hash_node by_qp_num;
	struct list arrived; /* records that have finished, and not retired */
	struct list *taken;  /* the last of those that the user has, or else the list */
	bool sealed; /* the QP has reported its end, so buffers go to the SRQ's on_reclaim */

	/* Under the SRQ's lock. */
	uint64_t floor; /* the QP has no buffer with a lower sequence number */
	struct heap_node by_floor;
};

/* The first three are called under the CQ's lock, and may only record the news. */
struct queue_ops {
	/* A request has failed, or completions have been lost. */
	void (*failed)(struct queue *queue, enum ibv_wc_status status);
	/*
	 * Something waits for unsignaled sends: see ibal__post_probe() and
	 * ibal__cq_needs_reaping().
	 */
	void (*stalled)(struct queue *queue);
	/* The queue has completions, but is paused. */
	void (*ready_while_paused)(struct queue *queue);
	/*
	 * Called once after each ibal__cq_announce(), as one of the CQ's handlers. The object is
	 * pinned.
	 */
	void (*deliver_event)(struct queue *queue);
};

/*
 * What every request needs of its queue. With many QPs, the cost of a request is mostly cache and
 * TLB misses, so these are kept small, and side by side in a slab.
 */
struct queue {
	/* Under the CQ's lock. */
	struct list ready;   /* on the CQ's ready list while it has completions and is not paused */
	struct heap waiters; /* for values of ring.retired */
	bool paused;	     /* completions stay in the queue */
	bool simple;	     /* it is not paused, and has no SRQ and no silent sends */
	bool fussy;	     /* it may have waiters, or silent sends at its head: see retire() */
	bool in_notify;	     /* IBAL_CQ_POLL: an on_notify that is still running has polled it */

	ibal_obj_t handle;
	const struct slot *slot; /* the handle's */
	void (*on_completion)(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context);
	void *context;
	struct queue *recvs;	     /* of the same QP, if this is a send queue */
	struct shared_queue *shared; /* NULL if the queue has buffers of its own */

	/* On an SRQ the ring has no records, and only counts the buffers that have arrived. */
	struct ring ring;
	struct poster poster;
	struct srq_member member[]; /* one, if it is on an SRQ */
};

_Static_assert(sizeof(struct queue) <= 440, "with its slab's header, a queue is to fit 7 lines");

/* The rest of a queue. */
struct queue_cold {
	struct poster_cold poster;
	struct queue *queue;
	struct cq *cq;
	const struct queue_ops *ops;
	struct biased_lock *own_lock; /* for posts, unless the poster shares one */
	uint64_t first;		      /* its first sequence number */
	bool has_room;		      /* it has reserved entries in the CQ */
	bool closed;		      /* see ibal__cq_close_queue() */
	uint32_t probe_slots;	      /* that the device's queue has beyond the depth */
	_Atomic uint64_t awaited;     /* the highest number that anyone has waited for */
	struct waiter room;	      /* for a post that was refused with -EAGAIN */
	struct waiter returned;	      /* for the end of the QP */
	struct list with_events;      /* under the CQ's event lock */
	const void *notify_thread;    /* while in_notify is set, under the CQ's lock */
	struct queue *next_pinned;    /* in that thread's list */
};

static ALWAYS_INLINE struct queue_cold *cold(const struct queue *queue)
{
	return container_of(queue->poster.cold, struct queue_cold, poster);
}

/* Whether a handler can read its completions in place. Under the CQ's lock. */
static ALWAYS_INLINE bool queue_is_plain(const struct queue *queue)
{
	return likely(queue->simple) && likely(!load_relaxed(&queue->poster.traced));
}

/* Whether someone waits for a send that no completion will cover, and a probe may be posted. */
static inline bool queue_needs_probe(const struct queue *queue)
{
	const struct poster *poster = &queue->poster;

	return load_acquire(&poster->cold->gate) == POSTS_OPEN && poster_can_probe(poster) &&
	       load_relaxed(&cold(queue)->awaited) > load_relaxed(&poster->signaled) &&
	       load_acquire(&queue->ring.head) >= load_relaxed(&poster->cold->probed);
}

#endif
