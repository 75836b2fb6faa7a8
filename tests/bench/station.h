/* The library's side of the rows that use verbs objects. A failure ends the program. */
#ifndef TESTS_BENCH_STATION_H
#define TESTS_BENCH_STATION_H

#include <ibal/verbs.h>

#include "tests/bench/bench.h"

enum {
	MESSAGE_SIZE = 64,
	CHAIN_MAX = 16,
	QUEUE_DEPTH = 128,
	INLINE_ROOM = 64, /* the library's default, which sets the size of a send queue */
	CQ_SIZE = 1024
};

/* An instance, with all that a QP is made from but its CQ. */
struct station {
	ibal_t al;
	ibal_dev_t dev;
	ibal_pd_t pd;
	uint32_t lkey;
	uint8_t memory[MESSAGE_SIZE];
};

/* attr may be NULL. */
struct station *station_open(const char *device, const struct ibal_attr *attr);
void station_close(struct station *station);
ibal_mr_t station_mr(struct station *station, ibal_pd_t pd);
ibal_cq_t station_cq(const struct station *station, enum ibal_cq_mode mode);
/* Points qp at peer, which may be itself. */
void station_link(ibal_qp_t qp, ibal_qp_t peer);

/* Signaled sends and receives of one message each, ready to post, and how many have completed. */
struct load {
	unsigned length; /* of each chain */
	size_t completed;
	struct ibv_sge sge;
	struct ibv_send_wr sends[CHAIN_MAX];
	struct ibv_recv_wr recvs[CHAIN_MAX];
};

void load_init(struct load *load, void *memory, uint32_t lkey, unsigned length);
/* The handler that every side calls. Its context is a struct load. */
void load_completed(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context);

/* A QP with a load of its own. */
struct lane {
	struct load load;
	ibal_cq_t cq;
	ibal_qp_t qp;
};

/* attr needs a send_cq, and gets defaults for the rest. The lane is freed with its QP. */
struct lane *lane_open(struct station *station, struct ibal_qp_attr attr, unsigned length);
/* On a new IBAL_CQ_MANUAL queue, and linked to itself. */
struct lane *lane_open_alone(struct station *station, unsigned length);
/* On the stand-in and a new IBAL_CQ_DISPATCH queue. Its handler keeps a chain of sends going. */
struct lane *lane_open_endless(struct station *station);

/* For the stand-in: each iteration posts a chain of sends and runs its handlers. */
bench_loop_fn lane_send;

/* A linked QP whose one receive waits, in memory that lkey names. */
ibal_qp_t station_idle_qp(struct station *station, ibal_pd_t pd, uint32_t lkey,
			  struct ibal_qp_attr attr);

#endif
