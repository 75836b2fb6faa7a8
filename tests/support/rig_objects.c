/* The rig's buffers, CQs and SRQs. */
#include "tests/support/rig_bytes.h"

#include <stdlib.h>
#include <unistd.h>

struct buffer *rig_buffer_in(struct rig *rig, ibal_pd_t pd, const struct ibal_mr_attr *attr)
{
	size_t page = (size_t)sysconf(_SC_PAGESIZE);
	struct ibal_mr_attr own = *attr;
	size_t cells_size = own.addr ? 0 : transfer_cells_size(own.length);
	/* The memory follows the struct, so that it lasts as long. */
	struct buffer *buffer =
		rig_watch(rig, sizeof(*buffer) + cells_size + page + own.length, &own.obj);
	uint8_t *after = (uint8_t *)(buffer + 1) + cells_size;

	buffer->bytes = own.addr ? own.addr : after + (page - (uintptr_t)after % page);
	buffer->length = own.length;
	if (!own.addr) {
		buffer->cells = (struct cell *)(buffer + 1);
		buffer->next = rig->buffers;
		rig->buffers = buffer;
	}
	own.addr = buffer->bytes;
	require_ok(ibal_mr_create(pd, &own, &buffer->mr));
	buffer->watch.obj = buffer->mr.obj;
	require_ok(ibal_mr_keys(buffer->mr, &buffer->lkey, &buffer->rkey));
	return buffer;
}

struct buffer *rig_buffer(struct rig *rig, size_t length)
{
	struct ibal_mr_attr attr = { .length = length, .access = RIG_ACCESS };

	if (rig->info.features & IBAL_DEV_ATOMICS)
		attr.access |= IBV_ACCESS_REMOTE_ATOMIC;
	return rig_buffer_in(rig, rig->pd, &attr);
}

struct ibv_sge buffer_sge(const struct buffer *buffer, size_t offset, size_t length)
{
	return (struct ibv_sge){ (uintptr_t)buffer->bytes + offset, (uint32_t)length,
				 buffer->lkey };
}

static void note_notify(ibal_cq_t cq, void *context)
{
	struct queue *queue = context;
	void (*const hook)(struct queue *) = queue->on_notify;

	rig_check_live(&queue->watch, "on_notify");
	require_eq(cq.obj, queue->cq.obj);
	rig_tick();
	queue->notified++;
	if (hook)
		hook(queue);
}

/* Its address also tells a queue from the other watches. */
static void audit_queue(struct watch *watch)
{
	require(((struct queue *)watch)->cq.obj == watch->obj);
}

struct queue *rig_cq(struct rig *rig, const struct ibal_cq_attr *attr)
{
	struct ibal_cq_attr own = attr ? *attr : (struct ibal_cq_attr){ 0 };
	struct queue *queue = rig_watch(rig, sizeof(*queue), &own.obj);

	own.on_event = rig_on_event;
	own.single_threaded |= getenv("IBAL_TEST_SINGLE_THREADED") != NULL;
	if (own.mode == IBAL_CQ_POLL)
		own.on_notify = note_notify;
	queue->mode = own.mode;
	require_ok(ibal_cq_create(rig->dev, &own, &queue->cq));
	queue->watch.obj = queue->cq.obj;
	queue->watch.audit = audit_queue;
	return queue;
}

static int service_queue(struct queue *queue)
{
	struct ibv_wc wc[16];
	int count;

	if (queue->mode == IBAL_CQ_MANUAL) {
		count = ibal_cq_process(queue->cq, ARRAY_SIZE(wc));
	} else {
		count = ibal_cq_poll(queue->cq, ARRAY_SIZE(wc), wc);
		rig_note_polled(queue->watch.rig, wc, count);
	}
	require_msg(count >= 0 || count == -ESTALE, "%s", ibal_last_error());
	return count < 0 ? 0 : count;
}

int rig_service(struct rig *rig)
{
	int done = 0;

	for (struct watch *watch = rig->watches; watch; watch = watch->next) {
		struct queue *queue = (struct queue *)watch;

		if (watch->audit == audit_queue && queue->mode != IBAL_CQ_DISPATCH &&
		    !queue->by_hand && !watch->closing)
			done += service_queue(queue);
	}
	return done;
}

static void note_shared_reclaim(const struct ibv_wc *wc, int count, void *context)
{
	struct shared *shared = context;
	struct ledger *ledger = &shared->reclaims;

	require_gt(count, 0);
	require(!shared->watch.destroyed);
	for (int i = 0; i < count; i++) {
		require(wc[i].opcode & IBV_WC_RECV);
		ledger->entries[ledger->returned % RIG_LEDGER] =
			(struct entry){ wc[i], true, rig_tick() };
		ledger->reclaimed++;
		ledger->returned++;
	}
}

struct shared *rig_srq(struct rig *rig, const struct ibal_srq_attr *attr)
{
	struct ibal_srq_attr own = attr ? *attr : (struct ibal_srq_attr){ 0 };
	struct shared *shared = rig_watch(rig, sizeof(*shared), &own.obj);

	own.on_event = rig_on_event;
	own.on_reclaim = note_shared_reclaim;
	require_ok(ibal_srq_create(rig->pd, &own, &shared->srq));
	shared->watch.obj = shared->srq.obj;
	return shared;
}

int shared_post_recv(struct shared *shared, const struct ibv_recv_wr *wr)
{
	for (const struct ibv_recv_wr *each = wr; each; each = each->next)
		transfer_of_shared_recv(shared, each);
	return ibal_srq_post_recv(shared->srq, wr);
}

int shared_recv(struct shared *shared, uint64_t id, size_t length)
{
	struct ibv_sge sge = buffer_sge(shared->watch.rig->mem, RIG_MEM_SIZE / 2, length);
	struct ibv_recv_wr wr = { .wr_id = id, .sg_list = &sge, .num_sge = 1 };

	return shared_post_recv(shared, &wr);
}
