/*
 * The soft device with no layer above it. The layer exists to hide what a device gets wrong, so
 * only here can a test see that a quirk really misbehaves.
 */
#ifndef TESTS_SOFT_BARE_H
#define TESTS_SOFT_BARE_H

#include <errno.h>
#include <string.h>

#include "al/provider/soft/parts.h"
#include "tests/support/test.h"

#define BARE_DEPTH 8
#define BARE_SIZE 4096
#define BARE_ACCESS                                                                  \
	(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | \
	 IBV_ACCESS_REMOTE_ATOMIC)

struct bare {
	struct adapter adapter;
	ibal_t al;
	struct soft_dev *dev;
	struct ibv_pd *pd;
	struct ibv_mr *mr; /* of bytes */
	struct ibv_srq *srq;
	struct ibv_qp *a, *b;
	struct ibv_cq *cq_a, *cq_b;
	atomic_uint events[IBV_EVENT_WQ_FATAL + 1], notified;
	_Alignas(uint64_t) uint8_t bytes[BARE_SIZE];
};

enum bare_option {
	BARE_SRQ = 1 << 0,	/* b receives from the SRQ */
	BARE_UNLINKED = 1 << 1, /* a and b stay in INIT */
	BARE_SOCKETS = 1 << 2,	/* links go through sockets, as with IBAL_TEST_JOIN=socket */
};

extern const struct provider *const soft;

struct bare *bare_open(const char *name, unsigned options);
void bare_close(struct bare *bare);

struct ibv_cq *bare_cq(struct bare *bare, int size);
/* In INIT. */
struct ibv_qp *bare_qp(struct bare *bare, struct ibv_cq *cq, struct ibv_srq *srq);
/* RC or UC. */
struct ibv_qp *bare_qp_of_type(struct bare *bare, enum ibv_qp_type type, struct ibv_cq *cq,
			       struct ibv_srq *srq);
/* Returns what the device's destroy did. */
int bare_destroy_qp(struct ibv_qp *qp);

/* What the moves to RTR and RTS need, for a test to alter. */
struct ibv_qp_attr bare_path(const struct ibv_qp *to);
void bare_start(struct ibv_qp *qp, struct ibv_qp_attr path);
/* It drives no socket, so a peer that is linked through one has yet to notice. */
void bare_start_unnoticed(struct ibv_qp *qp, struct ibv_qp_attr path);
void bare_link(struct ibv_qp *a, struct ibv_qp *b);
void bare_fail(struct ibv_qp *qp);
enum ibv_qp_state bare_state(struct ibv_qp *qp);

/* Drives links through sockets until they are quiet. The calls here that post or modify do it. */
void bare_settle(struct soft_dev *dev);

/* A signaled request for the first 8 bytes, whose remote side is the start of the second half. */
struct request {
	struct ibv_send_wr wr;
	struct ibv_sge sge[SOFT_MAX_SGE];
};
void bare_request(struct request *request, struct bare *bare, enum ibv_wr_opcode opcode,
		  uint64_t id);
int bare_post(struct ibv_qp *qp, struct request *request);
/* Such a request, posted to a. */
int bare_do(struct bare *bare, enum ibv_wr_opcode opcode, uint64_t id);
/* A receive in the second half, posted to b or to its SRQ. */
int bare_recv_into(struct bare *bare, uint64_t id, uint32_t length, uint32_t lkey);
int bare_recv(struct bare *bare, uint64_t id);

/* The next entry must be there already, with this id and status. */
#define expect(cq, id, status) bare_expect(__FILE__, __LINE__, cq, id, status)
#define expect_none(cq) require_eq(bare_drain(cq), 0)
struct ibv_wc bare_expect(const char *file, int line, struct ibv_cq *cq, uint64_t id,
			  enum ibv_wc_status status);
int bare_drain(struct ibv_cq *cq);
/* Runs the dispatcher until the CQ has an entry. */
void bare_await_entry(struct bare *bare, struct ibv_cq *cq);

#endif
