/*
 * A ConnectX adapter and its kernel driver, as a preloaded library under the stock libibverbs and
 * libmlx5. Posting and polling never call it, just as they never enter the kernel: it reads and
 * writes the rings that libmlx5 made. Each file uses only those before it:
 *
 *	tsan.c		tells ThreadSanitizer what doorbells and CQEs order
 *	event.c		queues of asynchronous and completion events
 *	object.c	the table of objects, and the one lock that covers the whole model
 *	memory.c	PDs, MRs and memory windows, and DMA through their keys
 *	cq.c		CQs: entries, arming and resizing
 *	transport.c	executes WQEs, as requester and as responder
 *	qp.c		the commands for QPs and SRQs
 *	adapter.c	the thread or the calls that make the adapter run
 *	driver.c	contexts, the dispatch of uverbs commands, and device removal
 *	libc.c		the C library calls by which libibverbs reaches the kernel
 *
 * A function that is declared here needs the lock, unless its comment says otherwise.
 */
#ifndef TESTS_MLX5_MODEL_MODEL_H
#define TESTS_MLX5_MODEL_MODEL_H

#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/mlx5-abi.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/queue.h>
#include <sys/uio.h>

#include "tests/mlx5/control.h"

#define EXPORTED __attribute__((visibility("default")))
#define POINTER(address) ((void *)(uintptr_t)(address))

enum {
	MAX_OBJECTS = 1 << 16,
	MAX_READS = 16, /* that one QP may have outstanding, in each direction */
	MASK24 = 0xffffff,
	SEGMENT = 16, /* bytes: the unit in which a WQE is measured */
	MAX_SEGMENTS = 64
};

/* Each comes before the kinds that it uses. */
enum kind {
	QP,
	SRQ,
	CQ,
	MW,
	MR,
	PD,
	CONTEXT,
	EVENT_FILE,
	KINDS
};

struct object {
	LIST_ENTRY(object) link;
	enum kind kind;
	uint32_t id; /* the handle, a queue's number, and the top 24 bits of a key */
	struct context *context;
	struct object *uses[4];
	unsigned users;
	size_t pinned;	      /* bytes that count against the locked-memory limit */
	struct iovec mapping; /* of a dma-buf; it goes with the object */
	uint64_t cookie;      /* what libibverbs wants back in an event */
	uint32_t events_unread, async_events_read, completion_events_read;
};

/* A completion channel, or a context's asynchronous events. */
struct event_file {
	struct object obj;
	int fd; /* an eventfd, readable when a read would not block; -1 once the program closes it
		 */
	bool completions, shut;
	TAILQ_HEAD(, event) queue;
};

enum context_state {
	ATTACHED,
	REMOVING,
	REMOVED
};

struct context {
	struct object obj;
	struct event_file *async;
	enum context_state state;
	unsigned private_bfregs; /* a bit for each one taken */
};

/* A QP's own receive queue, or a shared one. */
struct rq {
	const struct object *pd;
	char *ring;
	_Atomic uint32_t *doorbell;
	uint32_t size, stride;
	uint16_t taken;
};

struct srq {
	struct object obj;
	struct rq rq;
	uint32_t limit;
	uint16_t next;
};

struct qp {
	struct object obj;
	const struct object *pd;
	struct cq *send_cq, *recv_cq;
	struct srq *srq;
	struct rq rq;
	char *sq;
	_Atomic uint32_t *sq_doorbell;
	uint32_t sq_size, user_index, private_bfreg;
	uint16_t sq_taken;
	bool scatter_to_cqe;
	int stall_reason;
	uint64_t stalled_since;
	struct ib_uverbs_query_qp_resp attr;
};

/* One uverbs command. Its handler finds the response zeroed, and returns 0 or an errno. */
struct call {
	struct context *context;
	const void *in, *driver_in;
	void *out, *driver_out;
};

typedef int command_fn(const struct call *call);

static inline __attribute__((noreturn)) void die(const char *why)
{
	fprintf(stderr, "mlx5 model: %s\n", why);
	abort();
}

static inline uint32_t read_doorbell(const _Atomic uint32_t *record)
{
	return be32toh(atomic_load_explicit(record, memory_order_acquire));
}

/*
 * Copies to or from a ring. Only libmlx5 and the adapter touch those, ordered by stores that
 * ThreadSanitizer cannot see, so this must not become a call to memcpy(), which it intercepts.
 */
static inline void copy_ring(void *to, const void *from, size_t size)
{
	typedef volatile uint64_t __attribute__((may_alias)) word;
	size_t done = 0;

	for (; done + sizeof(word) <= size; done += sizeof(word))
		*(word *)((char *)to + done) = *(const word *)((const char *)from + done);
	for (; done < size; done++)
		((volatile char *)to)[done] = ((const char *)from)[done];
}

/* ---- tsan.c ---- */

/* The adapter has read a queue's doorbell, or is about to hand over an entry of a CQ. */
void tsan_after_doorbell(const struct object *queue);
void tsan_before_cqe(const struct object *cq);

/* ---- event.c ---- */

/* about is NULL for an event of the whole device. */
void event_raise(struct event_file *file, struct object *about, enum ibv_event_type type);
/* Returns the size of the event, -EAGAIN, or another -errno. */
ssize_t event_read(struct event_file *file, void *bytes, size_t size);
/* Withdraws the unread events about one object, or all of them if that is NULL. */
void event_withdraw(struct event_file *file, const struct object *about);
/* Reads now fail with EIO. */
void event_shut(struct event_file *file);

static inline void raise_async(struct object *obj, enum ibv_event_type type)
{
	event_raise(obj->context->async, obj, type);
}

/* ---- object.c ---- */

void model_lock(void);
void model_unlock(void);
bool model_lock_is_wanted(void);

void *object_create(enum kind kind, size_t size, struct context *context, uint64_t cookie);
/* A NULL context matches any, because the wire knows nothing of contexts. */
void *object_find(const struct context *context, enum kind kind, uint32_t id);
struct object *object_first(enum kind kind);
/* Keeps used, which may be NULL, from being destroyed before user. Returns used. */
void *object_use(struct object *user, void *used);
/* If this passes the locked-memory limit, it destroys the object and returns false. */
bool object_pin(struct object *obj, uint64_t address, uint64_t length);
void object_destroy(struct object *obj);
/* For a destroy command. events_read, unless NULL, gets the count of asynchronous events. */
int object_destroy_unused(void *object, uint32_t *events_read);

/* The context or event file behind a descriptor, or NULL. This one needs no lock. */
struct object *file_find(int fd);
void file_set(int fd, struct object *obj);
/* Returns NULL and sets errno if the process is out of descriptors. */
struct event_file *event_file_create(struct context *context, bool completions);

/* ---- memory.c ---- */

/* Host memory that a WQE names. */
struct buffer {
	struct iovec piece[MAX_SEGMENTS];
	int count;
	size_t length;
};

/* An initialiser would zero a kilobyte for each WQE, in the cache of the program being timed. */
static inline void buffer_init(struct buffer *buffer)
{
	buffer->count = 0;
	buffer->length = 0;
}

void buffer_add(struct buffer *buffer, void *base, size_t length);
/* Each adds memory if its key allows the access. The first stops once the buffer has enough. */
bool buffer_add_local(struct buffer *buffer, const struct object *pd, unsigned access,
		      const struct mlx5_wqe_data_seg *seg, const void *end, size_t enough);
bool buffer_add_remote(struct buffer *buffer, const struct qp *responder, unsigned access,
		       const struct mlx5_wqe_raddr_seg *at, size_t length);
/* The two are equally long, and both are used up. */
void buffer_copy(struct buffer *target, struct buffer *source);

/* What follows the control segment in a WQE that binds or invalidates a memory window. */
struct umr {
	struct mlx5_wqe_umr_ctrl_seg ctrl;
	uint8_t mkey[sizeof(struct mlx5_wqe_mkey_context_seg)]; /* its type has no fixed end */
	struct mlx5_wqe_umr_klm_seg klm;
};

/* Each returns whether the key allowed it. */
bool window_update(const struct qp *qp, uint32_t key, const struct umr *umr);
bool window_invalidate(const struct qp *responder, uint32_t key);

command_fn alloc_pd, dealloc_pd, reg_mr, dereg_mr, alloc_mw, dealloc_mw;
/* Any file that can be mapped passes for a dma-buf. It returns 0 or an errno. */
int reg_dmabuf_mr(struct context *context, struct ib_uverbs_ioctl_hdr *header);

/* ---- cq.c ---- */

void cq_push(struct cq *cq, const struct mlx5_cqe64 *cqe);
/* Notices an arming, and the end of a period of moderation. */
void cq_run(struct cq *cq);

command_fn create_comp_channel, create_cq, modify_cq, resize_cq, destroy_cq;

/* ---- transport.c ---- */

/* Executes or flushes what has been posted, and returns the number of WQEs. */
int qp_run(struct qp *qp);
void qp_fail(struct qp *qp);
bool qp_deliver(struct qp *qp, const void *bytes, uint32_t length);

/* ---- qp.c ---- */

command_fn create_srq, modify_srq, destroy_srq, create_qp, modify_qp, query_qp, destroy_qp;

/* ---- adapter.c ---- */

void adapter_start(void);
/* Call it without the lock. */
void adapter_stop_if_unused(void);

/* ---- driver.c: these take the lock themselves ---- */

bool driver_has_device(void);
/* Makes fd a context. It and the next two return 0 or an errno. */
int driver_open(int fd);
int driver_write(int fd, const struct ib_uverbs_cmd_hdr *header);
int driver_ioctl(int fd, struct ib_uverbs_ioctl_hdr *header);
void driver_close(int fd);

#endif
