/* The NVMe side of the target: what commands mean. queue.c carries them and their data. */
#ifndef NVMF_CONTROLLER_H
#define NVMF_CONTROLLER_H

#include <ibal/obj.h>

#include "nvme.h"

#define SUBSYSTEM "nqn.2026-01.org.example:libibal"
#define BLOCK_BYTES 512
#define DISK_BYTES (8 << 20)
#define QUEUE_DEPTH 32
#define CAPSULE_DATA 4096 /* the data that can follow a command in its message */
#define KEEP_ALIVE_TICK_MS 100
#define MAX_CORES 63

extern uint8_t disk[DISK_BYTES];
extern unsigned core_count;

/*
 * A submission queue and its completion queue, which share a QP. A controller is its admin queue.
 * Other threads read only the atomic fields, and those that Connect sets once.
 */
struct nvme_queue {
	ibal_obj_t qp;
	uint16_t qid, size;
	struct nvme_connect_data connect;
	bool connected;
	_Atomic uint64_t deadline; /* of Connect, then of the next Keep Alive; 0: none */

	struct nvme_queue *admin; /* of an I/O queue */

	/* The rest is of an admin queue. */
	uint16_t id;
	char host[NQN_SIZE];
	uint32_t keep_alive_ms, configuration;
	_Atomic ibal_obj_t enabled; /* while CC.EN is set; the I/O queues depend on it */
	_Atomic uint64_t io_qids;   /* a bit for each */
};

/* What a command moves, and its result. */
struct transfer {
	void *data; /* in the disk, the scratch buffer, or the queue's connect */
	uint32_t length;
	bool from_host;
	uint64_t result;
};

/*
 * Runs a command as far as it can without the host's data, and describes its transfer. scratch has
 * CAPSULE_DATA bytes. Returns an NVMe status, or NO_RESPONSE.
 */
#define NO_RESPONSE (-1)
int command_start(struct nvme_queue *queue, const struct nvme_command *command, void *scratch,
		  struct transfer *transfer);
/* Runs the rest of a command whose data has come from the host. */
int command_finish(struct nvme_queue *queue, const struct nvme_command *command,
		   struct transfer *transfer);

#endif
