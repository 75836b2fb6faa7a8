/*
 * The ledger: this program's own record of every request, and of the bytes that each carries.
 *
 * A lock around each post would give a single order to check, but would hide the library's own
 * races. So each queue has several lanes. A thread takes one lane for a post, and order is checked
 * within each lane.
 */
#ifndef STRESS_LEDGER_H
#define STRESS_LEDGER_H

#include "tools/stress/node.h"

#define LANES 3
#define LANE_DEPTH 8
#define SLOT_SIZE 1536 /* more than one packet on Ethernet */
#define QUEUE_BYTES ((size_t)LANES * LANE_DEPTH * SLOT_SIZE)

/* What the library is given. It is freed when the request comes back, maybe during the post. */
struct work {
	union {
		struct ibv_send_wr send;
		struct ibv_recv_wr recv;
	};
	struct ibv_sge sge[2];
};

/* An MR of a single request, whose memory is freed in on_destroyed. */
struct region {
	struct node node;
	uint8_t *memory;
	atomic_bool in_use;
};

struct request {
	struct lane *lane;
	atomic_uint_least64_t id; /* its wr_id while it is outstanding, else 0 */
	enum ibv_wc_opcode opcode;
	bool silent; /* unsignaled, so not reported if it succeeds */
	uint32_t length;
	uint64_t expected; /* of a read, the payload's salt; of an atomic, the old value */
	uint8_t *slot, *buffer;
	bool slot_poisoned;
	struct region *region;
	struct work *work;
};

struct lane {
	struct queue *queue;
	atomic_bool taken;
	/* written only by the thread that has taken the lane */
	uint32_t posted, messages, additions;
	/* written only by the thread that handles the completions */
	uint32_t returned;
	struct request requests[LANE_DEPTH];
};

struct queue {
	struct node *owner;
	bool ordered;
	atomic_uint outstanding;
	struct lane lanes[LANES];
};

/* memory has QUEUE_BYTES: a slot for each request. */
void queue_init(struct queue *queue, struct node *owner, uint8_t *memory, bool ordered);
/* Checks that nothing is outstanding, except unsignaled sends. */
void queue_finish(struct queue *queue);

struct lane *lane_take(struct queue *queue);
void lane_give(struct lane *lane);
unsigned lane_room(struct lane *lane);
/* Allocates a request's record, in a lane that has room. */
struct request *lane_book(struct lane *lane);
/* Undoes the last lane_book(), after a post was refused. */
void lane_unbook(struct request *request);

/* The request of a completion. It must be outstanding. */
struct request *request_find(const struct ibv_wc *wc);
/* Checks its order and its opcode. The caller then checks its buffer, and releases it. */
void request_returned(struct request *request, const struct ibv_wc *wc);
void request_release(struct request *request);

/* ---- payload.c ---- */

/* A payload starts with this, and the rest follows from it, so any host can check any payload. */
struct label {
	uint32_t sender, number, salt;
	uint16_t length, lane;
};

uint16_t payload_length(void);
void payload_write(uint8_t *buffer, const struct label *label);
struct label payload_check(const uint8_t *buffer, uint32_t length);

#endif
