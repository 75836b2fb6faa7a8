/*
 * Linked between ibal-stress and the library, to prove that the checks can fail. $SABOTAGE names
 * the promise to break.
 */
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "tools/stress/stress.h"

int __real_ibal_qp_post_send(ibal_qp_t qp, const struct ibv_send_wr *wr);
int __wrap_ibal_qp_post_send(ibal_qp_t qp, const struct ibv_send_wr *wr);
int __real_ibal_mr_create(ibal_pd_t pd, const struct ibal_mr_attr *attr, ibal_mr_t *mr);
int __wrap_ibal_mr_create(ibal_pd_t pd, const struct ibal_mr_attr *attr, ibal_mr_t *mr);
int __real_ibal_qp_create(ibal_pd_t pd, const struct ibal_qp_attr *attr, ibal_qp_t *qp);
int __wrap_ibal_qp_create(ibal_pd_t pd, const struct ibal_qp_attr *attr, ibal_qp_t *qp);

static void (*_Atomic deliver)(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context);

static ibal_event_fn *_Atomic notify;

static bool asked(const char *what)
{
	const char *sabotage = getenv("SABOTAGE");

	return sabotage && strcmp(sabotage, what) == 0;
}

static void deliver_backwards(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context)
{
	struct ibv_wc *backwards = calloc((size_t)count, sizeof(*wc));

	if (!backwards)
		abort();
	for (int i = 0; i < count; i++)
		backwards[i] = wc[count - 1 - i];
	deliver(qp, backwards, count, context);
	free(backwards);
}

/*
 * Each fault can trip only one check. So order is disturbed only among sends that succeeded, since
 * an SRQ's buffers have none and a failed send may be an unsignaled one. And it is all done in one
 * call, since the first of two might destroy the QP.
 */
static void on_completion(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context)
{
	const bool sends = !(wc->opcode & IBV_WC_RECV);

	if (asked("mute") || (asked("lose") && sends))
		return;
	if (asked("reorder") && sends && count > 1 && wc[count - 1].status == IBV_WC_SUCCESS)
		deliver_backwards(qp, wc, count, context);
	else if (asked("double"))
		deliver(qp, (const struct ibv_wc[]){ wc[0], wc[0] }, 2, context);
	else
		deliver(qp, wc, count, context);
}

static void drop_writable(ibal_obj_t obj, const struct ibal_event *event, void *context)
{
	if (event->type != IBAL_EVENT_WRITABLE)
		notify(obj, event, context);
}

int __wrap_ibal_qp_create(ibal_pd_t pd, const struct ibal_qp_attr *attr, ibal_qp_t *qp)
{
	struct ibal_qp_attr changed = *attr;
	static atomic_bool leaked;
	static void *_Atomic lost;

	deliver = attr->on_completion;
	notify = attr->on_event;
	changed.on_completion = on_completion;
	if (asked("clog"))
		changed.on_event = drop_writable;
	if (asked("forget"))
		changed.obj.on_destroyed = NULL;
	if (asked("early"))
		changed.obj.on_closing = attr->obj.on_destroyed;
	if (asked("descriptor") && !atomic_exchange(&leaked, true))
		open("/dev/null", O_RDONLY | O_CLOEXEC);
	if (asked("memory") && !atomic_exchange(&leaked, true))
		lost = malloc((size_t)16 << 20);
	(void)lost;
	return __real_ibal_qp_create(pd, &changed, qp);
}

/* References that hold the teardown of MRs back. */
static struct {
	pthread_mutex_t lock;
	ibal_obj_t handles[4 * BACKLOG];
	size_t taken, put, posts;
} delayed = { .lock = PTHREAD_MUTEX_INITIALIZER };

int __wrap_ibal_mr_create(ibal_pd_t pd, const struct ibal_mr_attr *attr, ibal_mr_t *mr)
{
	const int err = __real_ibal_mr_create(pd, attr, mr);

	if (err || !asked("backlog") || attr->obj.owner || ibal_tryget(mr->obj, NULL))
		return err;
	pthread_mutex_lock(&delayed.lock);
	delayed.handles[delayed.taken++ % COUNT_OF(delayed.handles)] = mr->obj;
	pthread_mutex_unlock(&delayed.lock);
	return 0;
}

/* Teardown goes on, but at half the rate of the posts. */
static void let_an_mr_go(void)
{
	pthread_mutex_lock(&delayed.lock);
	if (delayed.posts++ % 2 && delayed.put < delayed.taken)
		ibal_put(delayed.handles[delayed.put++ % COUNT_OF(delayed.handles)]);
	pthread_mutex_unlock(&delayed.lock);
}

/* The memory is freed with the instance, so a check after the close would find nothing. */
static void hoard(void)
{
	const struct ibal_obj_attr attr = { .context = malloc(4096), .on_destroyed = free };
	ibal_obj_t obj;

	if (ibal_obj_create(world.al.obj, &attr, &obj))
		free(attr.context);
}

int __wrap_ibal_qp_post_send(ibal_qp_t qp, const struct ibv_send_wr *wr)
{
	if (asked("backlog"))
		let_an_mr_go();
	if (asked("hoard"))
		hoard();
	if (asked("corrupt") && wr->opcode == IBV_WR_SEND)
		((uint8_t *)(uintptr_t)wr->sg_list->addr)[wr->sg_list->length - 1] ^= 1;
	return __real_ibal_qp_post_send(qp, wr);
}
