/*
 * The soft device's own objects. It has three parts, which meet only in this header:
 *
 * - the queues (post.c, flush.c, complete.c, rq.c, cq.c) accept requests, and complete or flush
 *   them;
 * - memory (mem.c, window.c) turns keys and addresses into checked pointers, and copies nothing, so
 *   that a transport can use any function to copy, one that checksums too;
 * - a transport, one for each QP, carries out the requests. link.c is the one that QPs start
 *   with, remote/ links a QP to one in another process, and iwarp/ connects it by address.
 *   UD and UC QPs have unreliable.c instead.
 *
 * Quirks and faults act in the queues, so every transport has them.
 *
 * Locks, outermost first: the registry; a device; a CQ's progress_lock or an SRQ's wake_lock; a
 * QP; an SRQ or a CQ. The data path takes only the last two kinds, unless it waits for an SRQ.
 */
#ifndef AL_PROVIDER_SOFT_SOFT_H
#define AL_PROVIDER_SOFT_SOFT_H

#include <ibal/soft.h>
#include <pthread.h>
#include <string.h>
#include <sys/uio.h>

#include "al/provider/provider.h"
#include "al/provider/soft/blocks.h"
#include "al/provider/soft/qp_list.h"
#include "al/provider/soft/table.h"
#include "complib/list.h"
#include "complib/lock.h"

#define SOFT_PORT 1
#define SOFT_MAX_QP (1 << 20)
#define SOFT_MAX_MR (1 << 24)
#define SOFT_MAX_MW (1 << 20)
#define SOFT_MAX_WR (1 << 16)
#define SOFT_MAX_CQE (1 << 24)
#define SOFT_MAX_SGE 16
#define SOFT_MAX_INLINE 1024
#define SOFT_MAX_RD_ATOMIC 128
#define SOFT_MAX_MESSAGE (UINT32_C(1) << 31)
#define SOFT_MAX_TIMER_CODE 31
#define SOFT_MAX_MEMBERS 64 /* of a multicast group, in all processes */
#define SOFT_COMP_VECTORS 8
#define SOFT_24_BITS 0xffffffu /* of a QP number or a PSN */
/* The opcodes that the device has are the first ten. */
#define SOFT_LAST_OPCODE ((unsigned)IBV_WR_SEND_WITH_INV)
/* A bind chooses these low bits of a window's key. No MR's key has the same upper bits. */
#define SOFT_VARIANT_BITS 8

/* What the words of the device's name ask for. */
struct soft_config {
	unsigned quirks; /* enum ibal_soft_quirk */
	uint64_t seed, one_in, unit, stall_ms, mpa, slow_us;
};

struct soft_faults {
	pthread_mutex_t lock; /* innermost */
	struct soft_plan {
		uint32_t skip, times;
		int error;
	} plans[IBAL_SOFT_DESTROY + 1];
	uint64_t rng;
	_Atomic uint32_t one_in;
	_Atomic uint64_t count;
};

struct soft_dev {
	struct ibv_context context;
	struct ibv_device device;
	struct adapter *adapter;
	union ibv_gid gid;
	struct soft_config config;
	/* any quirk or fault is enabled: the only test that they add to the data path */
	atomic_bool injecting;
	atomic_bool gone;
	struct soft_table keys;	   /* written under the lock; read under that of any of its QPs */
	struct soft_table windows; /* likewise */

	_Alignas(CACHE_LINE) pthread_mutex_t lock;
	struct soft_table numbers;
	struct list qps;
	struct soft_qp_list readers;  /* of keys, since the last wait for them */
	struct soft_qp_list deferred; /* that deferred_task is to visit */
	uint64_t qps_made;
	uint32_t last_qp_num;
	/* For the quirks that issue them again. */
	uint32_t freed_key, freed_qp_nums[32], freed_qp_count;

	uint32_t gid_suffix; /* its last four bytes, by which the registry finds it */
	__be64 local_prefix; /* the first half of every GID in this process */
	struct list on_unit;
	uint64_t id;		 /* its unit's, when it was opened */
	atomic_uint connections; /* QPs that are connected by address */
	struct soft_faults faults;
	struct ibal_task deferred_task;
	atomic_bool deferred_due;

	_Alignas(CACHE_LINE) struct soft_blocks blocks;
};

struct soft_entry {
	_Alignas(CACHE_LINE) struct ibv_wc wc;
	struct soft_qp *qp; /* a destroy clears it, under the quirks that use it */
	uint32_t sq_head;   /* the send slots that it frees */
	bool sent;	    /* it is the send queue's */
	bool urgent;	    /* it raises an event even if the CQ is armed for solicited ones only */
	bool overtakes, overtaken;
};

enum soft_arming {
	SOFT_UNARMED,
	SOFT_ARMED_SOLICITED,
	SOFT_ARMED
};

struct soft_cq {
	struct ibv_cq ibv;
	struct soft_dev *dev;

	struct lock lock;
	struct soft_entry *ring;
	uint32_t mask, head;
	_Atomic uint32_t count; /* that a poll can see */
	uint32_t hidden;	/* further entries, which ibal_soft_hold_cq() is hiding */
	enum soft_arming armed;
	bool held, overrun;

	pthread_mutex_t progress_lock;
	struct list polled;	       /* struct soft_polled, unless parked */
	_Atomic uint32_t polled_count; /* parked or not */
	uint32_t parked;
	int epoll_fd;		    /* while any are parked */
	atomic_bool follows_events; /* it was armed or has fired since the last empty poll */
};

/* A QP's node in the list of those that polling one of its CQs drives. */
struct soft_polled {
	struct list node;
	struct soft_qp *qp;
	struct soft_cq *parked_in; /* that CQ, if it drives the QP only when its socket is ready */
};

/* A ring of fixed-size entries. The indices run freely, and head is the oldest incomplete entry. */
struct soft_ring {
	char *entries;
	uint32_t stride, mask, depth, head, tail;
	uint32_t base; /* the index that maps to the first entry */
};

/* The part of an MR that a window exposes, and with what rights. */
struct soft_bind {
	uint64_t length;
	uint32_t lkey, access;
};

struct soft_ah {
	struct ibv_ah ibv;
	struct ibv_ah_attr path;
};

struct soft_send {
	uint64_t wr_id;
	uint64_t length;      /* of the local data */
	uint64_t remote_addr; /* of a bind: where the window starts */
	union {
		struct {
			uint64_t compare_add, swap;
		};
		struct soft_bind bind;
		struct {
			const struct soft_ah
				*ah; /* read when the send is carried out, as rxe does */
			uint32_t qp_num, qkey;
		} ud;
	};
	uint32_t rkey; /* also the key to bind or to invalidate */
	__be32 imm_data;
	enum ibv_wr_opcode opcode;
	uint16_t flags; /* enum ibv_send_flags */
	uint16_t num_sge;
	struct ibv_sge sge[]; /* with IBV_SEND_INLINE, the data itself */
};

struct soft_recv {
	uint64_t wr_id;
	uint64_t length;
	uint32_t num_sge;
	struct ibv_sge sge[];
};

struct soft_srq {
	struct ibv_srq ibv;
	uint32_t max_sge;

	pthread_mutex_t lock;
	struct soft_ring ring;
	uint32_t limit;
	struct list starved; /* QPs that found it empty */

	pthread_mutex_t wake_lock; /* keeps a QP that was taken off that list from being freed */
};

/* Two linked QPs share one, so that a request costs a single lock. */
struct soft_lock {
	_Alignas(CACHE_LINE) pthread_mutex_t mutex;
	_Atomic unsigned users;
};

/* The hooks run with the QP locked. Only kick and shutdown are required. */
struct soft_transport {
	/* Sends have been queued, in RTS or SQE. */
	void (*kick)(struct soft_qp *qp);
	/* A receive has been posted since ibal__soft_recv_take() found none. */
	void (*refilled)(struct soft_qp *qp);
	/* One of the QP's CQs is being polled, and is empty. */
	void (*progress)(struct soft_qp *qp);
	/* Called once, on entering the error state or at destroy: stop using every request. */
	void (*shutdown)(struct soft_qp *qp);
};

/* The state of a linked QP. */
struct soft_link {
	struct soft_qp
		*peer; /* in this process, while each names the other and neither has failed */
	struct remote *remote; /* if the peer is in another process; freed with the QP */
	bool unreachable;      /* while it has no peer, a send fails instead of waiting for one */
	bool spent;	       /* requests have passed, so no other QP can take the peer's place */
	bool cut;	       /* a peer in another process is to fail too */
	uint64_t deadline;     /* of the oldest send, if it waits for a limited time; else 0 */
	struct ibal_task task; /* for the deadline, and the socket to another process */
};

enum soft_queue {
	SOFT_SENDS,
	SOFT_RECVS
};

/* The status that the nth request from now will get; nth is 0 for none. */
struct soft_planned_error {
	uint32_t nth;
	enum ibv_wc_status status;
};

struct soft_qp {
	struct ibv_qp ibv;
	struct soft_dev *dev;
	struct soft_lock *_Atomic lock;
	struct soft_lock *own_lock; /* kept to the end, since a thread may be waiting on it */

	enum ibv_qp_state state;
	const struct soft_transport *transport;
	void *transport_state;
	struct soft_ring sq, rq;
	struct soft_recv *taken; /* the receive being filled */
	struct soft_recv *srq_copy;
	bool starved;
	struct ibv_qp_attr attr;
	struct soft_link link;

	uint64_t rng; /* its own, so that other threads' QPs do not change what it draws */
	struct soft_planned_error planned_errors[SOFT_RECVS + 1];
	_Atomic uint32_t sq_polled;
	uint64_t last_wqe_due;
	bool must_fail, owes_flush, flushed, has_received, dying;

	struct soft_qp_node on_readers, on_deferred;
	struct list on_dev, on_srq;
	struct soft_polled polled[2];
	int fd;
	uint32_t awaited; /* the epoll events of fd that the progress hook waits for, or 0 */
};

static inline struct soft_dev *soft_dev_of(struct ibv_context *context)
{
	return container_of(context, struct soft_dev, context);
}

static inline struct soft_cq *soft_cq_of(struct ibv_cq *cq)
{
	return container_of(cq, struct soft_cq, ibv);
}

static inline struct soft_srq *soft_srq_of(struct ibv_srq *srq)
{
	return container_of(srq, struct soft_srq, ibv);
}

static inline struct soft_qp *soft_qp_of(struct ibv_qp *qp)
{
	return container_of(qp, struct soft_qp, ibv);
}

static inline bool soft_has(const struct soft_dev *dev, enum ibal_soft_quirk quirk)
{
	return unlikely(dev->config.quirks & quirk);
}

/* Linking replaces the lock while it holds both the old one and the new. */
static inline void soft_qp_lock(struct soft_qp *qp)
{
	for (;;) {
		struct soft_lock *lock = load_acquire(&qp->lock);

		pthread_mutex_lock(&lock->mutex);
		if (likely(load_relaxed(&qp->lock) == lock))
			return;
		pthread_mutex_unlock(&lock->mutex);
	}
}

static inline void soft_qp_unlock(struct soft_qp *qp)
{
	pthread_mutex_unlock(&load_relaxed(&qp->lock)->mutex);
}

static inline void *soft_ring_at(const struct soft_ring *ring, uint32_t index)
{
	return ring->entries + (size_t)((index - ring->base) & ring->mask) * ring->stride;
}

static inline uint32_t soft_ring_count(const struct soft_ring *ring)
{
	return ring->tail - ring->head;
}

/* Restarting whenever it is empty leaves most of a deep ring untouched, and so not resident. */
static inline void soft_ring_rewind(struct soft_ring *ring)
{
	if (!soft_ring_count(ring))
		ring->base = ring->tail;
}

static inline bool soft_is_unreliable(const struct soft_qp *qp)
{
	return qp->ibv.qp_type != IBV_QPT_RC;
}

/* Whether a connected QP's attributes give the other as its peer. */
static inline bool soft_names_as_peer(const struct soft_qp *qp, const struct soft_qp *other)
{
	return qp->attr.dest_qp_num == other->ibv.qp_num &&
	       !memcmp(qp->attr.ah_attr.grh.dgid.raw, other->dev->gid.raw, sizeof(union ibv_gid));
}

static inline bool soft_is_path(const struct ibv_ah_attr *path)
{
	return path->is_global && path->port_num == SOFT_PORT && path->grh.sgid_index == 0;
}

static inline bool soft_is_atomic(enum ibv_wr_opcode opcode)
{
	return opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

/* Whether a request writes to its own buffers, and so counts against the read depths. */
static inline bool soft_fetches(enum ibv_wr_opcode opcode)
{
	return opcode == IBV_WR_RDMA_READ || soft_is_atomic(opcode);
}

/* Whether a request acts on a window of this end, and sends nothing. */
static inline bool soft_is_local(enum ibv_wr_opcode opcode)
{
	return opcode == IBV_WR_LOCAL_INV || opcode == IBV_WR_BIND_MW;
}

/* ---- For transports. The QP is locked, unless it says otherwise. ---- */

/* Pending sends are at the indices from qp->sq.head up to qp->sq.tail. */
static inline const struct soft_send *soft_send_at(const struct soft_qp *qp, uint32_t index)
{
	return soft_ring_at(&qp->sq, index);
}

/* Completes the oldest send. After a bad status, fail the QP. */
void ibal__soft_send_complete(struct soft_qp *qp, enum ibv_wc_status status);

/* The receive to fill, from the QP or its SRQ: the same one until it is completed. NULL: none. */
const struct soft_recv *ibal__soft_recv_take(struct soft_qp *qp);
/* Completes it. The caller sets status, opcode, byte_len, wc_flags and imm_data, and zeroes the
 * rest. */
void ibal__soft_recv_complete(struct soft_qp *qp, const struct ibv_wc *wc, bool solicited);

/* Enters the error state, shuts the transport down and flushes. Repeats are harmless. */
void ibal__soft_qp_fail(struct soft_qp *qp);
void ibal__soft_qp_raise(struct soft_qp *qp, enum ibv_event_type type);

/*
 * Gives a QP that is in INIT (else -EINVAL) another transport, which from then on sets qp->state
 * to RTS by itself. Call it with no lock held.
 */
int ibal__soft_qp_attach(struct soft_qp *qp, const struct soft_transport *transport, void *state);
/* Says when the progress hook has work. End with events = 0, before closing fd or detaching. */
void ibal__soft_qp_await(struct soft_qp *qp, int fd, uint32_t events);
/* Fails the QP, after which none of the transport's hooks is called. Likewise with no lock held. */
void ibal__soft_qp_detach(struct soft_qp *qp);

/* Carries out a request that soft_is_local(), once all before it are complete. */
enum ibv_wc_status ibal__soft_execute_local(struct soft_qp *qp, const struct soft_send *send);
/* For the peer's IBV_WR_SEND_WITH_INV. false: the QP has bound no window with that key. */
bool ibal__soft_is_bound(struct soft_qp *qp, uint32_t rkey);
bool ibal__soft_invalidate(struct soft_qp *qp, uint32_t rkey);

enum soft_denial {
	SOFT_GRANTED,
	SOFT_NO_SUCH_KEY,
	SOFT_OTHER_PD,
	SOFT_OUT_OF_BOUNDS,
	SOFT_NO_RIGHT,
};

/*
 * These check an access and return its pointers. Those are valid only until the QP is unlocked,
 * which is what deregistration waits for. So map again for each piece of a message.
 */

/* A peer's access: one IBV_ACCESS_REMOTE_* right. The QP's own rights are not looked at. */
enum soft_denial ibal__soft_map_remote(struct soft_qp *qp, uint32_t rkey, uint64_t addr,
				       uint64_t length, unsigned access, void **memory);

struct soft_span {
	unsigned count;
	struct iovec iov[SOFT_MAX_SGE];
};

static inline void soft_scatter(const struct soft_span *span, const uint8_t *bytes)
{
	for (unsigned i = 0; i < span->count; i++) {
		memcpy(span->iov[i].iov_base, bytes, span->iov[i].iov_len);
		bytes += span->iov[i].iov_len;
	}
}

/* Part of a request's own buffers, which must lie within its length. false: a bad lkey. */
bool ibal__soft_map_send(struct soft_qp *qp, const struct soft_send *send, uint64_t offset,
			 uint64_t length, struct soft_span *span);
bool ibal__soft_map_recv(struct soft_qp *qp, const struct soft_recv *recv, uint64_t offset,
			 uint64_t length, struct soft_span *span);

/* ---- For the device's other parts ---- */

/* Zeroed, and on cache lines of its own. */
void *ibal__soft_alloc(size_t size);
int ibal__soft_random(void *buffer, size_t size);

#endif
