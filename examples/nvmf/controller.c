/* One subsystem with one namespace, and the commands that a Linux host needs of it. */
#include "controller.h"

#include <endian.h>
#include <stdatomic.h>
#include <string.h>

#define CONTROLLERS 64
#define NVME_VERSION 0x010201
#define MAX_TRANSFER_SHIFT 5 /* in pages of 4 KiB */
#define CC_ENABLE 1
#define CC_SHUTDOWN (3 << 14)
#define CSTS_READY 1
#define CSTS_SHUT_DOWN (2 << 2)
#define FEATURE_QUEUE_COUNT 7

_Alignas(4096) uint8_t disk[DISK_BYTES];
unsigned core_count;

/* Admin QPs, by controller ID less 1. A stale handle is safe to use, so nobody clears an entry. */
static _Atomic ibal_obj_t controllers[CONTROLLERS];

static void keep_alive(struct nvme_queue *queue)
{
	const uint64_t ms = queue->keep_alive_ms;

	queue->deadline = ms ? ibal_now() + ms * 1000000 : 0;
}

static int connect_admin(struct nvme_queue *queue, const struct nvme_command *command,
			 const struct nvme_connect_data *data, uint64_t *result)
{
	if (le16toh(data->controller) != ANY_CONTROLLER)
		return NVME_CONNECT_BAD_PARAMETER;
	memcpy(queue->host, data->host, NQN_SIZE);
	for (unsigned i = 0; i < CONTROLLERS; i++) {
		ibal_obj_t last = controllers[i];

		if (!ibal_pin(last, NULL)) {
			ibal_unpin(last);
		} else if (atomic_compare_exchange_strong(&controllers[i], &last, queue->qp)) {
			queue->keep_alive_ms = le32toh(command->dword12);
			*result = queue->id = (uint16_t)(i + 1);
			return NVME_OK;
		}
	}
	return NVME_CONNECT_BUSY;
}

static void leave_controller(void *context)
{
	const struct nvme_queue *queue = context;

	queue->admin->io_qids &= ~(UINT64_C(1) << queue->qid);
	ibal_destroy(queue->qp);
}

/*
 * An object that depends on both the controller and the QP closes when either does, and keeps both
 * contexts valid until then.
 */
static int join_controller(struct nvme_queue *queue, struct nvme_queue *admin)
{
	const struct ibal_obj_attr attr = { .context = queue,
					    .name = "membership",
					    .owner = queue->qp,
					    .on_closing = leave_controller };
	const uint64_t bit = UINT64_C(1) << queue->qid;
	ibal_obj_t membership;

	if (atomic_fetch_or(&admin->io_qids, bit) & bit)
		return NVME_BAD_SEQUENCE;
	queue->admin = admin;
	if (!ibal_obj_create(admin->enabled, &attr, &membership))
		return NVME_OK;
	admin->io_qids &= ~bit;
	return NVME_BAD_SEQUENCE;
}

/* The admin queue can be on another core, and be destroyed at any moment. */
static int connect_io(struct nvme_queue *queue, const struct nvme_connect_data *data)
{
	const unsigned index = le16toh(data->controller) - 1U;
	const ibal_obj_t qp = index < CONTROLLERS ? controllers[index] : 0;
	int status = NVME_CONNECT_BAD_PARAMETER;
	struct nvme_queue *admin;
	void *context;

	if (queue->qid > core_count || ibal_pin(qp, &context))
		return status;
	admin = context;
	if (!strncmp(admin->host, data->host, NQN_SIZE))
		status = join_controller(queue, admin);
	ibal_unpin(qp);
	return status;
}

int command_finish(struct nvme_queue *queue, const struct nvme_command *command,
		   struct transfer *transfer)
{
	const struct nvme_connect_data *data = transfer->data;
	const uint32_t format_and_qid = le32toh(command->dword10);
	int status;

	if (command->opcode == NVME_WRITE)
		return NVME_OK;
	/* It is a Connect. */
	if (queue->connected)
		return NVME_BAD_SEQUENCE;
	if (format_and_qid & 0xffff)
		return NVME_CONNECT_BAD_FORMAT;
	if (format_and_qid >> 16 != queue->qid ||
	    memcmp(data->subsystem, SUBSYSTEM, sizeof(SUBSYSTEM)) != 0)
		return NVME_CONNECT_BAD_PARAMETER;
	status = queue->qid ? connect_io(queue, data)
			    : connect_admin(queue, command, data, &transfer->result);
	queue->connected = !status;
	if (queue->connected)
		keep_alive(queue);
	return status;
}

static int get_property(const struct nvme_queue *queue, uint32_t property, uint64_t *value)
{
	switch (property) {
	case NVME_CAP: /* the NVM command set, 5 s to become ready, and contiguous queues */
		*value = UINT64_C(1) << 37 | 10 << 24 | 1 << 16 | (QUEUE_DEPTH - 1);
		return NVME_OK;
	case NVME_VS:
		*value = NVME_VERSION;
		return NVME_OK;
	case NVME_CC:
		*value = queue->configuration;
		return NVME_OK;
	case NVME_CSTS:
		*value = (queue->enabled ? CSTS_READY : 0) |
			 (queue->configuration & CC_SHUTDOWN ? CSTS_SHUT_DOWN : 0);
		return NVME_OK;
	default:
		return NVME_BAD_FIELD;
	}
}

/* Clearing CC.EN resets the controller, which ends its I/O queues. */
static int configure(struct nvme_queue *queue, uint32_t value)
{
	ibal_obj_t enabled = queue->enabled;

	if (!(value & CC_ENABLE))
		ibal_destroy(atomic_exchange(&queue->enabled, 0));
	else if (!enabled && ibal_obj_create(queue->qp, NULL, &enabled))
		return NVME_INTERNAL_ERROR;
	else
		queue->enabled = enabled;
	queue->configuration = value;
	return NVME_OK;
}

static int fabrics(struct nvme_queue *queue, const struct nvme_command *command,
		   struct transfer *transfer)
{
	const uint8_t type = (uint8_t)le32toh(command->nsid);
	const uint32_t property = le32toh(command->dword11);

	if (type == NVME_CONNECT) {
		transfer->data = &queue->connect;
		transfer->length = sizeof(queue->connect);
		transfer->from_host = true;
		return NVME_OK;
	}
	if (!queue->connected)
		return NVME_BAD_SEQUENCE;
	if (!queue->qid && type == NVME_PROPERTY_GET)
		return get_property(queue, property, &transfer->result);
	if (!queue->qid && type == NVME_PROPERTY_SET)
		return property == NVME_CC ? configure(queue, le32toh(command->dword12))
					   : NVME_BAD_FIELD;
	return NVME_BAD_OPCODE;
}

/* The page starts as zeros, so a number needs no width. */
static void put(uint8_t *page, size_t offset, uint64_t value)
{
	for (; value; value >>= 8)
		page[offset++] = (uint8_t)value;
}

static void describe_controller(const struct nvme_queue *queue, uint8_t *page)
{
	char names[20 + 40 + 8 + 1];

	snprintf(names, sizeof(names), "%-20s%-40s%-8s", "1", "libibal example", "1");
	memcpy(page + 4, names, sizeof(names) - 1); /* SN, MN and FR */
	put(page, 76, 2);			    /* CMIC: several controllers */
	put(page, 77, MAX_TRANSFER_SHIFT);	    /* MDTS */
	put(page, 78, queue->id);		    /* CNTLID */
	put(page, 80, NVME_VERSION);
	put(page, 320, KEEP_ALIVE_TICK_MS / 100); /* KAS */
	put(page, 512, 0x4466);			  /* SQES and CQES: 64 and 16 bytes */
	put(page, 514, QUEUE_DEPTH);		  /* MAXCMD */
	put(page, 516, 1);			  /* NN */
	put(page, 536, 1 | 1 << 2 | 1 << 20);	  /* SGLS: with keys, and with offsets */
	memcpy(page + 768, SUBSYSTEM, sizeof(SUBSYSTEM));
	put(page, 1792, (sizeof(struct nvme_command) + CAPSULE_DATA) / 16); /* IOCCSZ */
	put(page, 1796, sizeof(struct nvme_completion) / 16);		    /* IORCSZ */
	put(page, 1803, 1);						    /* MSDBD */
}

static void describe_namespace(uint8_t *page)
{
	put(page, 0, DISK_BYTES / BLOCK_BYTES);	    /* NSZE */
	put(page, 8, DISK_BYTES / BLOCK_BYTES);	    /* NCAP */
	put(page, 16, DISK_BYTES / BLOCK_BYTES);    /* NUSE */
	put(page, 30, 1);			    /* NMIC: the controllers share it */
	put(page, 130, __builtin_ctz(BLOCK_BYTES)); /* LBADS */
}

static int identify(const struct nvme_queue *queue, const struct nvme_command *command,
		    struct transfer *transfer)
{
	const uint32_t nsid = le32toh(command->nsid);
	uint8_t *page = memset(transfer->data, 0, IDENTIFY_SIZE);

	transfer->length = IDENTIFY_SIZE;
	switch ((uint8_t)le32toh(command->dword10)) {
	case IDENTIFY_NAMESPACE:
		describe_namespace(page);
		return nsid == 1 ? NVME_OK : NVME_BAD_NAMESPACE;
	case IDENTIFY_CONTROLLER:
		describe_controller(queue, page);
		return NVME_OK;
	case IDENTIFY_NAMESPACES_ABOVE:
		put(page, 0, nsid ? 0 : 1);
		return NVME_OK;
	default:
		return NVME_BAD_FIELD;
	}
}

static int admin(struct nvme_queue *queue, const struct nvme_command *command,
		 struct transfer *transfer)
{
	if (!queue->enabled)
		return NVME_BAD_SEQUENCE;
	switch (command->opcode) {
	case NVME_IDENTIFY:
		return identify(queue, command, transfer);
	case NVME_SET_FEATURES:
		if ((uint8_t)le32toh(command->dword10) != FEATURE_QUEUE_COUNT)
			return NVME_BAD_FIELD;
		transfer->result = (core_count - 1) << 16 | (core_count - 1);
		return NVME_OK;
	case NVME_KEEP_ALIVE:
		keep_alive(queue);
		return NVME_OK;
	case NVME_ASYNC_EVENT: /* it waits for an event, and this controller has none */
		return NO_RESPONSE;
	default:
		return NVME_BAD_OPCODE;
	}
}

static int io(const struct nvme_command *command, struct transfer *transfer)
{
	const uint64_t first =
		(uint64_t)le32toh(command->dword11) << 32 | le32toh(command->dword10);
	const uint32_t length = ((le32toh(command->dword12) & 0xffff) + 1) * BLOCK_BYTES;

	if (command->opcode > NVME_READ)
		return NVME_BAD_OPCODE;
	if (le32toh(command->nsid) != 1)
		return NVME_BAD_NAMESPACE;
	if (command->opcode == NVME_FLUSH)
		return NVME_OK;
	if (length > 4096 << MAX_TRANSFER_SHIFT)
		return NVME_BAD_FIELD;
	if (first > (DISK_BYTES - length) / BLOCK_BYTES)
		return NVME_BAD_LBA;
	transfer->data = disk + first * BLOCK_BYTES;
	transfer->length = length;
	transfer->from_host = command->opcode == NVME_WRITE;
	return NVME_OK;
}

int command_start(struct nvme_queue *queue, const struct nvme_command *command, void *scratch,
		  struct transfer *transfer)
{
	*transfer = (struct transfer){ .data = scratch };
	if (command->opcode == NVME_FABRICS)
		return fabrics(queue, command, transfer);
	if (!queue->connected)
		return NVME_BAD_SEQUENCE;
	return queue->qid ? io(command, transfer) : admin(queue, command, transfer);
}
