/* The RDMA side of the target: one QP for each NVMe queue, on one of the cores. */
#ifndef NVMF_QUEUE_H
#define NVMF_QUEUE_H

#include <ibal/ibal.h>
#include <pthread.h>

#include "controller.h"

#define QUEUES_PER_CORE 8
/* A host can reuse a queue's entry before we have seen the completion of our response. */
#define TASKS_PER_QUEUE (3 * QUEUE_DEPTH)

struct core {
	pthread_t thread;
	ibal_cq_t cq;
	int fd; /* the CQ's */
	ibal_srq_t srq;
	ibal_pool_t pool;
	unsigned queues; /* only the main thread uses it */
};

/* What lasts for one opening of the device. */
struct target {
	ibal_pd_t pd;
	uint32_t disk_lkey;
	bool invalidates; /* the device has IBV_WR_SEND_WITH_INV */
	struct core cores[MAX_CORES];
};

/* Registers memory for RDMA reads to fill. owner may be 0. */
int register_sink(ibal_pd_t pd, ibal_obj_t owner, void *memory, size_t length, uint32_t *lkey);

/* A listener's on_request. The context is the target. */
void queue_accept(ibal_connreq_t request, const struct ibal_peer *peer, void *context);

#endif
