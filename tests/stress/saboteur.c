/*
 * Linked between ibal-stress and the library, to prove that the checks can fail. $SABOTAGE names
 * the promise to break.
 */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "tools/stress/stress.h"

int __real_ibal_qp_post_send(ibal_qp_t qp, const struct ibv_send_wr *wr);
int __wrap_ibal_qp_post_send(ibal_qp_t qp, const struct ibv_send_wr *wr);
int __real_ibal_qp_create(ibal_pd_t pd, const struct ibal_qp_attr *attr, ibal_qp_t *qp);
int __wrap_ibal_qp_create(ibal_pd_t pd, const struct ibal_qp_attr *attr, ibal_qp_t *qp);

static void (*_Atomic deliver)(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context);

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

int __wrap_ibal_qp_create(ibal_pd_t pd, const struct ibal_qp_attr *attr, ibal_qp_t *qp)
{
	struct ibal_qp_attr changed = *attr;
	static atomic_bool leaked;
	static void *_Atomic lost;

	deliver = attr->on_completion;
	changed.on_completion = on_completion;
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

int __wrap_ibal_qp_post_send(ibal_qp_t qp, const struct ibv_send_wr *wr)
{
	if (asked("corrupt") && wr->opcode == IBV_WR_SEND)
		((uint8_t *)(uintptr_t)wr->sg_list->addr)[wr->sg_list->length - 1] ^= 1;
	return __real_ibal_qp_post_send(qp, wr);
}
