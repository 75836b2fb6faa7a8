/* Completion queues: the adapter writes entries to libmlx5's ring, and raises an event if armed. */
#include "tests/mlx5/model/model.h"

#include <time.h>

#define MAX_PERIOD_US 4095
#define NOT_ARMED 0xffffffff /* has bits that no real arming sets */

/* The words of a CQ's doorbell record. */
enum {
	CONSUMED,
	ARM
};

struct cq {
	struct object obj;
	struct event_file *channel;
	struct mlx5_cqe64 *ring;
	_Atomic uint32_t *doorbell;
	uint32_t size, produced;
	bool armed, solicited_only, overrun;
	struct ib_uverbs_cq_moderation moderation;
	uint32_t delayed; /* entries whose event moderation is holding back */
	uint64_t due_us;
};

static uint64_t now_us(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
}

static void notify(struct cq *cq)
{
	cq->armed = false;
	cq->delayed = 0;
	event_raise(cq->channel, &cq->obj, 0);
}

static uint32_t unpolled(const struct cq *cq)
{
	return (cq->produced - read_doorbell(&cq->doorbell[CONSUMED])) & MASK24;
}

static void notify_if_wanted(struct cq *cq, uint8_t op_own)
{
	bool urgent = op_own & MLX5_WQE_CTRL_SOLICITED || op_own >> 4 >= MLX5_CQE_REQ_ERR;

	if (!cq->armed || !cq->channel || (cq->solicited_only && !urgent))
		return;
	if (++cq->delayed >= cq->moderation.cq_count || !cq->moderation.cq_period)
		notify(cq);
	else if (cq->delayed == 1)
		cq->due_us = now_us() + cq->moderation.cq_period;
}

/*
 * A store to the doorbell page cannot be trapped, but libmlx5 also writes each arming to the
 * record, and never reads it back. Two armings can be the same word, hence the sentinel.
 */
static void notice_arming(struct cq *cq)
{
	uint32_t word, behind;

	if (read_doorbell(&cq->doorbell[ARM]) == NOT_ARMED)
		return;
	word = be32toh(atomic_exchange(&cq->doorbell[ARM], NOT_ARMED));
	cq->solicited_only = word & MLX5_CQ_DB_REQ_NOT_SOL && (!cq->armed || cq->solicited_only);
	cq->armed = true;
	/* The word says how far the host had polled. Any entry after that counts as new. */
	for (behind = MIN((cq->produced - word) & MASK24, cq->size); behind && cq->armed; behind--)
		notify_if_wanted(cq, cq->ring[(cq->produced - behind) & (cq->size - 1)].op_own);
}

void cq_run(struct cq *cq)
{
	if (cq->delayed && now_us() >= cq->due_us)
		notify(cq);
	notice_arming(cq);
}

void cq_push(struct cq *cq, const struct mlx5_cqe64 *cqe)
{
	struct mlx5_cqe64 *slot = &cq->ring[cq->produced & (cq->size - 1)];
	bool odd_lap = cq->produced & cq->size;

	if (!cq->overrun && unpolled(cq) >= cq->size) {
		cq->overrun = true;
		raise_async(&cq->obj, IBV_EVENT_CQ_ERR);
	}
	if (cq->overrun)
		return;
	/* The owner bit in the last byte hands the entry over, so the rest must be there first. */
	copy_ring(slot, cqe, offsetof(struct mlx5_cqe64, op_own));
	tsan_before_cqe(&cq->obj);
	__atomic_store_n(&slot->op_own, cqe->op_own | odd_lap, __ATOMIC_RELEASE);
	cq->produced++;
	notify_if_wanted(cq, cqe->op_own);
}

int create_comp_channel(const struct call *call)
{
	struct ib_uverbs_create_comp_channel_resp *out = call->out;
	const struct event_file *channel = event_file_create(call->context, true);

	if (!channel)
		return errno;
	out->fd = (uint32_t)channel->fd;
	return 0;
}

int create_cq(const struct call *call)
{
	const struct ib_uverbs_create_cq *in = call->in;
	const struct mlx5_ib_create_cq *driver = call->driver_in;
	struct ib_uverbs_create_cq_resp *out = call->out;
	struct mlx5_ib_create_cq_resp *driver_out = call->driver_out;
	struct object *channel = file_find(in->comp_channel);
	struct cq *cq;

	if (driver->cqe_size != sizeof(*cq->ring) ||
	    (in->comp_channel >= 0 && (!channel || channel->kind != EVENT_FILE)))
		return EINVAL;
	cq = object_create(CQ, sizeof(*cq), call->context, in->user_handle);
	cq->size = in->cqe + 1; /* libmlx5 asks for one less than its power of two */
	if (!object_pin(&cq->obj, driver->buf_addr, cq->size * sizeof(*cq->ring)))
		return ENOMEM;
	cq->channel = object_use(&cq->obj, channel);
	cq->ring = POINTER(driver->buf_addr);
	cq->doorbell = POINTER(driver->db_addr);
	cq->doorbell[ARM] = NOT_ARMED;
	out->cq_handle = driver_out->cqn = cq->obj.id;
	out->cqe = in->cqe;
	return 0;
}

int modify_cq(const struct call *call)
{
	const struct ib_uverbs_ex_modify_cq *in = call->in;
	struct cq *cq = object_find(call->context, CQ, in->cq_handle);

	if (!cq || in->attr.cq_period > MAX_PERIOD_US)
		return EINVAL;
	cq->moderation = in->attr;
	return 0;
}

int resize_cq(const struct call *call)
{
	const struct ib_uverbs_resize_cq *in = call->in;
	const struct mlx5_ib_resize_cq *driver = call->driver_in;
	struct ib_uverbs_resize_cq_resp *out = call->out;
	struct cq *cq = object_find(call->context, CQ, in->cq_handle);

	if (!cq || cq->overrun || unpolled(cq) >= cq->size || unpolled(cq) > in->cqe)
		return EINVAL;
	/* libmlx5 moves what lies before this mark to the new ring, each entry one place on. */
	cq_push(cq, &(struct mlx5_cqe64){ .op_own = MLX5_CQE_RESIZE_CQ << 4 });
	cq->ring = POINTER(driver->buf_addr);
	cq->size = in->cqe + 1;
	out->cqe = in->cqe;
	return 0;
}

int destroy_cq(const struct call *call)
{
	const struct ib_uverbs_destroy_cq *in = call->in;
	struct ib_uverbs_destroy_cq_resp *out = call->out;
	struct object *cq = object_find(call->context, CQ, in->cq_handle);

	if (cq)
		out->comp_events_reported = cq->completion_events_read;
	return object_destroy_unused(cq, &out->async_events_reported);
}
