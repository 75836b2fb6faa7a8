/*
 * A capsule arrives in a buffer of its core's pool: the command in the header, and any data after
 * it. The command keeps that buffer until its response, which replaces it in the header, has gone.
 */
#include "queue.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>

#define CONNECT_MS 10000
#define DO_NOT_RETRY 0x8000

struct task {
	struct ibal_buffer buffer; /* header is NULL while the task is free */
	struct transfer transfer;
	struct task *next_free;
};

struct queue {
	struct nvme_queue nvme; /* first, since controller.c reads it as the QP's context */
	const struct target *target;
	struct core *core;
	uint32_t connect_lkey;
	uint16_t sq_head;
	struct task *free_tasks;
	struct task tasks[TASKS_PER_QUEUE];
};

struct sgl {
	uint8_t type;
	uint64_t address;
	uint32_t length, key;
};

static struct sgl sgl_of(const struct task *task)
{
	const struct nvme_command *command = task->buffer.header;
	const uint64_t rest = le64toh(command->sgl_rest);
	const uint8_t type = (uint8_t)(rest >> 56);

	return (struct sgl){ type, le64toh(command->sgl_address),
			     (uint32_t)(type == SGL_IN_CAPSULE ? rest : rest & 0xffffff),
			     (uint32_t)(rest >> 24) };
}

static void release(struct queue *queue, struct task *task)
{
	ibal_pool_release(queue->core->pool, task->buffer.id);
	*task = (struct task){ .next_free = queue->free_tasks };
	queue->free_tasks = task;
}

/* The queue has room for every task's requests, so a post fails only if the QP is of no more use.
 */
static void post(const struct queue *queue, const struct ibv_send_wr *wr)
{
	if (ibal_qp_post_send((ibal_qp_t){ queue->nvme.qp }, wr))
		ibal_destroy(queue->nvme.qp);
}

static uint32_t lkey_of(const struct queue *queue, const struct task *task)
{
	if (task->transfer.data == task->buffer.data)
		return task->buffer.lkey;
	return task->transfer.data == &queue->nvme.connect ? queue->connect_lkey
							   : queue->target->disk_lkey;
}

/* Reads or writes the command's data in the host's memory. then may be NULL. */
static void post_transfer(const struct queue *queue, struct task *task, const struct sgl *sgl,
			  struct ibv_send_wr *then)
{
	const struct transfer *transfer = &task->transfer;
	struct ibv_sge sge = { (uintptr_t)transfer->data, transfer->length, lkey_of(queue, task) };
	const struct ibv_send_wr wr = {
		.wr_id = (uint64_t)(task - queue->tasks),
		.next = then,
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = transfer->from_host ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE,
		.send_flags = then ? 0 : IBV_SEND_SIGNALED,
		.wr.rdma = { sgl->address, sgl->key },
	};

	post(queue, &wr);
}

static void respond(struct queue *queue, struct task *task, int status)
{
	const struct nvme_command *command = task->buffer.header;
	const struct nvme_completion completion = {
		.result = htole64(task->transfer.result),
		.sq_head = htole16(queue->sq_head),
		.qid = htole16(queue->nvme.qid),
		.id = command->id,
		.status = htole16(status ? (uint16_t)(status << 1 | DO_NOT_RETRY) : 0),
	};
	const struct sgl sgl = sgl_of(task);
	struct ibv_sge sge = { (uintptr_t)command, sizeof(completion), task->buffer.lkey };
	struct ibv_send_wr send = {
		.wr_id = (uint64_t)(task - queue->tasks),
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = sgl.type == SGL_KEYED_INVALIDATE && queue->target->invalidates
				  ? IBV_WR_SEND_WITH_INV
				  : IBV_WR_SEND,
		.send_flags = IBV_SEND_SIGNALED,
		.invalidate_rkey = sgl.key,
	};

	memcpy(task->buffer.header, &completion, sizeof(completion));
	if (!status && task->transfer.length && !task->transfer.from_host)
		post_transfer(queue, task, &sgl, &send);
	else
		post(queue, &send);
}

static void finish(struct queue *queue, struct task *task)
{
	respond(queue, task, command_finish(&queue->nvme, task->buffer.header, &task->transfer));
}

static int check_sgl(const struct task *task, const struct sgl *sgl)
{
	const uint32_t received = task->buffer.length - (uint32_t)sizeof(struct nvme_command);
	const bool keyed = sgl->type == SGL_KEYED || sgl->type == SGL_KEYED_INVALIDATE;

	if (!keyed && (sgl->type != SGL_IN_CAPSULE || !task->transfer.from_host))
		return NVME_BAD_SGL_TYPE;
	if (sgl->length != task->transfer.length)
		return NVME_BAD_SGL_LENGTH;
	if (!keyed && (sgl->address > received || sgl->length > received - sgl->address))
		return NVME_BAD_SGL_OFFSET;
	return NVME_OK;
}

static void start(struct queue *queue, struct task *task)
{
	struct transfer *transfer = &task->transfer;
	const struct sgl sgl = sgl_of(task);
	int status = command_start(&queue->nvme, task->buffer.header, task->buffer.data, transfer);

	queue->sq_head = (uint16_t)((queue->sq_head + 1) % queue->nvme.size);
	if (!status && transfer->length)
		status = check_sgl(task, &sgl);
	if (status == NO_RESPONSE) {
		release(queue, task);
	} else if (status || !transfer->from_host) {
		respond(queue, task, status);
	} else if (sgl.type == SGL_IN_CAPSULE) {
		memcpy(transfer->data, (char *)task->buffer.data + sgl.address, sgl.length);
		finish(queue, task);
	} else {
		post_transfer(queue, task, &sgl, NULL);
	}
}

/* A host that overruns its queue, or sends less than a command, cannot be given a response. */
static void receive(struct queue *queue, const struct ibv_wc *wc)
{
	struct task *task = queue->free_tasks;
	struct ibal_buffer buffer;

	if (ibal_pool_take(queue->core->pool, wc, &buffer))
		return;
	if (!task || buffer.length < sizeof(struct nvme_command)) {
		ibal_pool_release(queue->core->pool, buffer.id);
		ibal_destroy(queue->nvme.qp);
		return;
	}
	queue->free_tasks = task->next_free;
	task->buffer = buffer;
	start(queue, task);
}

/* A failed request needs no care here: IBAL_EVENT_DISCONNECTED follows it. */
static void on_completion(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context)
{
	struct queue *queue = context;

	(void)qp;
	for (int i = 0; i < count; i++) {
		if (wc[i].opcode & IBV_WC_RECV)
			receive(queue, &wc[i]);
		else if (wc[i].status == IBV_WC_SUCCESS && wc[i].opcode == IBV_WC_RDMA_READ)
			finish(queue, &queue->tasks[wc[i].wr_id]);
		else if (wc[i].status == IBV_WC_SUCCESS && wc[i].opcode == IBV_WC_SEND)
			release(queue, &queue->tasks[wc[i].wr_id]);
	}
}

static void on_event(ibal_obj_t qp, const struct ibal_event *event, void *context)
{
	(void)context;
	if (event->type == IBAL_EVENT_DISCONNECTED)
		ibal_destroy(qp);
}

/* Every way for a queue to end leads here, after the device has finished with its buffers. */
static void on_destroyed(void *context)
{
	struct queue *queue = context;

	for (int i = 0; i < TASKS_PER_QUEUE; i++) {
		if (queue->tasks[i].buffer.header)
			ibal_pool_release(queue->core->pool, queue->tasks[i].buffer.id);
	}
	queue->core->queues--;
	free(queue);
}

static int check_deadline(ibal_obj_t qp, void *context)
{
	const uint64_t deadline = ((struct queue *)context)->nvme.deadline;

	if (deadline && ibal_now() > deadline)
		ibal_destroy(qp);
	return deadline ? KEEP_ALIVE_TICK_MS : -1;
}

int register_sink(ibal_pd_t pd, ibal_obj_t owner, void *memory, size_t length, uint32_t *lkey)
{
	/* iWARP adapters want remote write access for that. */
	const struct ibal_mr_attr attr = { .obj.owner = owner,
					   .addr = memory,
					   .length = length,
					   .access = IBV_ACCESS_LOCAL_WRITE |
						     IBV_ACCESS_REMOTE_WRITE };
	ibal_mr_t mr;
	const int err = ibal_mr_create(pd, &attr, &mr);

	return err ? err : ibal_mr_keys(mr, lkey, NULL);
}

static int prepare(ibal_qp_t qp, void *context)
{
	struct queue *queue = context;
	const int err = register_sink(queue->target->pd, qp.obj, &queue->nvme.connect,
				      sizeof(queue->nvme.connect), &queue->connect_lkey);

	queue->nvme.qp = qp.obj;
	queue->nvme.deadline = ibal_now() + CONNECT_MS * UINT64_C(1000000);
	for (int i = 1; i < TASKS_PER_QUEUE; i++)
		queue->tasks[i - 1].next_free = &queue->tasks[i];
	queue->free_tasks = queue->tasks;
	return err ? err : ibal_timer_start(qp.obj, KEEP_ALIVE_TICK_MS, check_deadline, NULL);
}

static struct core *least_busy(struct target *target)
{
	struct core *best = target->cores;

	for (unsigned i = 1; i < core_count; i++) {
		if (target->cores[i].queues < best->queues)
			best = &target->cores[i];
	}
	return best;
}

/* Returns 0, or the reason to reject the request. */
static uint16_t add_queue(struct target *target, ibal_connreq_t request, uint16_t qid,
			  uint16_t size)
{
	struct core *core = least_busy(target);
	struct queue *queue = core->queues < QUEUES_PER_CORE ? malloc(sizeof(*queue)) : NULL;
	const struct ibal_qp_attr attr = {
		.obj = { .context = queue,
			 .name = qid ? "I/O" : "admin",
			 .on_destroyed = on_destroyed },
		.recv_cq = core->cq,
		.srq = core->srq,
		.cap = { .max_send_wr = 2 * TASKS_PER_QUEUE, .max_send_sge = 1 },
		.selective_signaling = true,
		.on_completion = on_completion,
		.on_event = on_event,
	};
	const struct nvme_reply reply = { .value = htole16(size) };
	const struct ibal_conn_attr conn = { .private_data = &reply,
					     .private_data_len = sizeof(reply) };

	if (queue)
		*queue = (struct queue){ { .qid = qid, .size = size },
					 .target = target,
					 .core = core };
	if (!queue || ibal_connreq_accept(request, target->pd, &attr, prepare, &conn)) {
		free(queue);
		return REJECT_NO_RESOURCES;
	}
	core->queues++;
	return 0;
}

static uint16_t answer(struct target *target, ibal_connreq_t request, const struct ibal_peer *peer)
{
	struct nvme_request wanted;

	if (peer->private_data_len < sizeof(wanted))
		return REJECT_BAD_LENGTH;
	memcpy(&wanted, peer->private_data, sizeof(wanted));
	if (wanted.format)
		return REJECT_BAD_FORMAT;
	if (le16toh(wanted.send_size_less_1) >= QUEUE_DEPTH)
		return REJECT_BAD_QUEUE_SIZE;
	return add_queue(target, request, le16toh(wanted.qid),
			 (uint16_t)(le16toh(wanted.send_size_less_1) + 1));
}

void queue_accept(ibal_connreq_t request, const struct ibal_peer *peer, void *context)
{
	const struct nvme_reply refusal = { .value = htole16(answer(context, request, peer)) };
	const struct ibal_conn_attr conn = { .private_data = &refusal,
					     .private_data_len = sizeof(refusal) };

	if (refusal.value)
		ibal_connreq_reject(request, &conn);
}
