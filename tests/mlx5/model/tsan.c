/*
 * Neither libmlx5 nor the model is built with a sanitizer. The sanitizers still see each payload
 * that the adapter moves, because it calls memmove(), which they intercept. ThreadSanitizer would
 * miss what orders that copy: the doorbell before it and the CQE after it. So in a program that has
 * it, posts are wrapped to release their queue, and polls that find an entry to acquire their CQ.
 *
 * Nothing is suppressed: a thread that touches a buffer between its post and its completion races
 * with the adapter, and is reported.
 */
#include "tests/mlx5/model/model.h"

/* These are NULL in a program without ThreadSanitizer. */
#pragma GCC visibility push(default)
__attribute__((weak)) void __tsan_acquire(void *address);
__attribute__((weak)) void __tsan_release(void *address);
__attribute__((weak)) void AnnotateIgnoreWritesBegin(const char *file, int line);
__attribute__((weak)) void AnnotateIgnoreWritesEnd(const char *file, int line);
#pragma GCC visibility pop

/* libmlx5's own functions. These are the same for every context. */
static _Atomic(__typeof__(((struct ibv_context_ops *)0)->post_send)) real_post_send;
static _Atomic(__typeof__(((struct ibv_context_ops *)0)->post_recv)) real_post_recv;
static _Atomic(__typeof__(((struct ibv_context_ops *)0)->post_srq_recv)) real_post_srq_recv;
static _Atomic(__typeof__(((struct ibv_context_ops *)0)->poll_cq)) real_poll_cq;
static _Atomic(__typeof__(((struct verbs_context *)0)->create_cq_ex)) real_create_cq_ex;

/* These depend on a queue's attributes. The address of an entry stands for its queue. */
static struct queue {
	int (*start_poll)(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr);
	int (*next_poll)(struct ibv_cq_ex *cq);
	void (*wr_start)(struct ibv_qp_ex *qp);
	int (*wr_complete)(struct ibv_qp_ex *qp);
} queues[MAX_OBJECTS];

static struct queue *queue_of(uint32_t handle)
{
	return &queues[handle % MAX_OBJECTS];
}

void tsan_after_doorbell(const struct object *queue)
{
	if (__tsan_acquire)
		__tsan_acquire(queue_of(queue->id));
}

void tsan_before_cqe(const struct object *cq)
{
	if (__tsan_release)
		__tsan_release(queue_of(cq->id));
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	__tsan_release(queue_of(qp->handle));
	return real_post_send(qp, wr, bad);
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	__tsan_release(queue_of(qp->handle));
	return real_post_recv(qp, wr, bad);
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	__tsan_release(queue_of(srq->handle));
	return real_post_srq_recv(srq, wr, bad);
}

static int wr_complete(struct ibv_qp_ex *qp)
{
	__tsan_release(queue_of(qp->qp_base.handle));
	return queue_of(qp->qp_base.handle)->wr_complete(qp);
}

/* libmlx5 sets wr_complete anew when the QP's state changes. */
static void wr_start(struct ibv_qp_ex *qp)
{
	struct queue *queue = queue_of(qp->qp_base.handle);

	queue->wr_start(qp); /* takes the QP's lock */
	if (qp->wr_complete != wr_complete) {
		queue->wr_complete = qp->wr_complete;
		qp->wr_complete = wr_complete;
	}
}

/*
 * libmlx5 copies a short message from its CQE to the receive buffer inside the poll, which is
 * before the wrapper can acquire. That one copy is hidden.
 */
static void begin_poll(void)
{
	AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
}

static void finish_poll(uint32_t cq, bool found)
{
	AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
	if (found)
		__tsan_acquire(queue_of(cq));
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *wc)
{
	int count;

	begin_poll();
	count = real_poll_cq(cq, room, wc);
	finish_poll(cq->handle, count > 0);
	return count;
}

static int start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr)
{
	int err;

	begin_poll();
	err = queue_of(cq->handle)->start_poll(cq, attr);
	finish_poll(cq->handle, !err);
	return err;
}

static int next_poll(struct ibv_cq_ex *cq)
{
	int err;

	begin_poll();
	err = queue_of(cq->handle)->next_poll(cq);
	finish_poll(cq->handle, !err);
	return err;
}

static struct ibv_cq_ex *create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr)
{
	struct ibv_cq_ex *cq = real_create_cq_ex(context, attr);

	if (cq) {
		queue_of(cq->handle)->start_poll = cq->start_poll;
		queue_of(cq->handle)->next_poll = cq->next_poll;
		cq->start_poll = start_poll;
		cq->next_poll = next_poll;
	}
	return cq;
}

/* mlx5dv_create_qp() goes through no table, so a QP is wrapped when it is moved to INIT. */
EXPORTED int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
	__typeof__(&ibv_modify_qp) real = dlvsym(RTLD_NEXT, "ibv_modify_qp", "IBVERBS_1.1");
	struct ibv_qp_ex *extended = (struct ibv_qp_ex *)qp; /* libmlx5 allocates one for any QP */

	if (__tsan_release && extended->wr_start && extended->wr_start != wr_start) {
		queue_of(qp->handle)->wr_start = extended->wr_start;
		extended->wr_start = wr_start;
	}
	return real(qp, attr, attr_mask);
}

#define WRAP(table, name) ((void)(real_##name = (table)->name), (void)((table)->name = (name)))

EXPORTED struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	__typeof__(&ibv_open_device) real = dlvsym(RTLD_NEXT, "ibv_open_device", "IBVERBS_1.1");
	struct ibv_context *context;

	if (!real)
		die("libibverbs must be linked to the program, or loaded with RTLD_GLOBAL");
	context = real(device);
	if (context && __tsan_release) {
		WRAP(&context->ops, post_send);
		WRAP(&context->ops, post_recv);
		WRAP(&context->ops, post_srq_recv);
		WRAP(&context->ops, poll_cq);
		WRAP(verbs_get_ctx(context), create_cq_ex);
	}
	return context;
}
