/* Verbs objects with their checks, and the actions that the scenarios share. */
#ifndef STRESS_FABRIC_H
#define STRESS_FABRIC_H

#include <pthread.h>

#include "tools/stress/ledger.h"

#define MAX_CHAIN 3
#define MAX_CQ_MEMBERS 32

/* The memory that a peer may access: a slot for each of its sends, then a counter for each lane. */
#define WINDOW_BYTES (QUEUE_BYTES + LANES * sizeof(uint64_t))

/* The mix of traffic in a round. A scenario's begin() may change it. Odds of N mean one in N. */
extern struct mix {
	unsigned modes;	    /* a bit for each enum ibal_cq_mode */
	unsigned selective; /* odds that a QP signals selectively; 0: never */
	unsigned lazy;	    /* odds that such a QP has signal_every */
	unsigned shared;    /* odds that a QP has an SRQ */
	unsigned regions;   /* odds that a request gets an MR of its own */
	unsigned lifespan;  /* the most requests that a QP returns before it may be destroyed */
	/* odds that a QP is destroyed by destroying something that it depends on */
	unsigned cascade;
	unsigned stalls;      /* odds that an exchange's handler stalls; 0: never */
	bool single_threaded; /* most CQs are single_threaded, and each of those is in a group */
} mix;

extern struct kind pds, cqs, srqs, qps, regions;

void fabric_probe(void);
void fabric_begin(void);

/* ---- memory.c ---- */

ibal_obj_t pd_pick(void);
/*
 * Registers memory that is valid until the owner's on_destroyed. The caller has a pin or reference
 * on the owner.
 */
bool memory_register(struct node *owner, ibal_pd_t pd, void *memory, size_t length, uint32_t *lkey,
		     uint32_t *rkey);
/* Gives a reference, or NULL. */
struct region *region_create(ibal_pd_t pd, size_t length, uint32_t *lkey);
/* Destroys it, at once or later, and puts the reference. */
void region_let_go(struct region *region);

/* ---- owner.c ---- */

/* Groups are numbered from 1. Any thread may use a CQ of group 0. */
void groups_reset(void);
unsigned group_pick(void);
bool group_is_mine(unsigned group);
/* Does nothing if the group has an owner. */
void group_claim(unsigned group);
void group_release(unsigned group);

/* ---- cq.c ---- */

struct cq {
	struct node node;
	enum ibal_cq_mode mode;
	unsigned group; /* nonzero if it is single_threaded */
	atomic_bool in_handler;
	pthread_mutex_t poll_lock; /* serializes pollers, and guards "members" */
	ibal_obj_t members[MAX_CQ_MEMBERS];
};

/* Gives a reference, or NULL. */
struct cq *cq_create(enum ibal_cq_mode mode);
/* Puts the reference, and returns when no callback of the CQ's QPs can run any more. */
void cq_destroy_and_wait(struct cq *cq);
ibal_obj_t cq_pick(void);
bool cq_join(struct cq *cq, ibal_obj_t qp);
void cq_leave(struct cq *cq, ibal_obj_t qp);
void cq_handler_enter(struct cq *cq);
void cq_handler_leave(struct cq *cq);

/* ---- srq.c ---- */

struct srq {
	struct node node;
	ibal_pd_t pd;
	uint8_t *memory;
	uint32_t lkey, depth;
	atomic_bool ready; /* its memory is registered */
	struct queue receives;
};

ibal_obj_t srq_pick(void);

/* ---- qp.c ---- */

/* What a QP tells its peer in order to be accessed and identified. */
struct card {
	uint64_t window;
	uint32_t rkey, id, features;
};

struct qp;

/* What a QP does in its callbacks, once the checks are made. Each is optional. */
struct role {
	void (*on_batch)(struct qp *qp, unsigned messages);
	void (*on_event)(struct qp *qp, const struct ibal_event *event);
	void (*on_finish)(struct qp *qp);
};

struct qp_plan {
	ibal_obj_t pd, send_cq, recv_cq, srq;
	uint32_t send_depth, recv_depth;
	uint8_t port; /* 0: that of --port */
	bool selective;
	uint32_t signal_every;
	const struct role *role;
	void *user;
};

struct qp {
	struct node node;
	struct qp_plan plan;
	struct cq *send_cq, *recv_cq;
	struct srq *srq;
	uint8_t *memory;
	uint32_t lkey, qp_num, max_inline, lifespan;
	struct card own, peer;
	const struct addrinfo *remote; /* of --connect */
	_Atomic ibal_obj_t partner;    /* if it is in this process */
	atomic_bool ready;	       /* qp_create() is done with it */
	atomic_bool knows_peer, by_address, is_active, connected, ended;
	atomic_uint returned;
	uint32_t next_message[LANES];
	bool receive_failed;
	struct queue sends, receives;
};

/* Picks the QP's parents from the tables, and its settings according to "mix". */
struct qp_plan qp_plan_at_random(const struct role *role);
uint32_t random_signal_interval(void);
/* Gives a reference to a QP with its receives posted, or NULL. */
struct qp *qp_create(const struct qp_plan *plan);
void qp_meet(struct qp *qp, const struct card *peer);
void qp_require(const struct qp *qp, bool holds, const char *otherwise);

/* ---- complete.c ---- */

/* Checks and releases the request. qp is NULL if unknown. True if a message arrived. */
bool complete(struct qp *qp, struct request *request, const struct ibv_wc *wc);
/* The same for a polled entry. Gives its QP, or NULL for an SRQ's buffer. */
struct qp *complete_polled(const struct ibv_wc *wc, bool *message);

/* ---- post.c ---- */

enum operation {
	OP_SEND,
	OP_SEND_CHAIN,
	OP_WRITE,
	OP_WRITE_AND_READ_BACK,
	OP_ADD
};

/*
 * Each gives 0, an error of the library's that is legal, or -ENOBUFS if the ledger has no room or
 * another thread owns the QP's CQ.
 */
int post_send(struct qp *qp, enum operation operation);
/*
 * The write is unsignaled, unless the ledger needs a completion to make room. If mr is not NULL the
 * write gets its own MR, whose handle (or 0) is stored there for the caller to destroy.
 */
int post_silent_write(struct qp *qp, ibal_obj_t *mr);
int post_receives(struct qp *qp);
int post_shared_receives(struct srq *srq);
/* Fills the QP's receive queue, or its SRQ. */
void refill(struct qp *qp);

/* ---- pair.c ---- */

/*
 * Connects two QPs on which the caller has references, by link or else by address. False if one has
 * gone.
 */
bool pair_join(struct qp *active, struct qp *passive);
/* For the rest of the round, even if the device can link. */
void pairs_meet_by_address(void);

/* ---- greeting.c: private data ---- */

struct greeting {
	struct card card;
	uint32_t wish;	   /* its meaning is up to the scenario */
	ibal_obj_t target; /* for pair_join() */
	uint8_t port;	   /* not sent: the device's port that the request came by */
};

struct listener {
	struct node node;
	struct sockaddr_storage address;
	void (*on_request)(ibal_connreq_t request, const struct greeting *greeting);
	atomic_bool in_request;
};

extern struct kind listeners;

bool greeting_read(struct greeting *greeting, const void *data, size_t length);
/* On options.address. Gives a reference, or NULL. */
struct listener *listener_create(void (*handler)(ibal_connreq_t, const struct greeting *));
/* The greeting's card is filled in from the QP. */
bool connect_to_listener(struct qp *qp, ibal_obj_t obj, struct greeting greeting, int timeout_ms);
/* Connects to --connect. Tries its addresses in turn until connect_answered() has picked one. */
bool connect_to_remote(struct qp *qp, struct greeting greeting, int timeout_ms);
void connect_answered(const struct qp *qp);
bool greet_accept(struct qp *qp, ibal_connreq_t request, const struct greeting *theirs);
void greet_reject(ibal_connreq_t request, uint32_t wish);

/* ---- exchange.c ---- */

/* Makes a pair, and waits while its callbacks exchange messages. For UNDISTURBED scenarios. */
void exchange_messages(void);

/* ---- traffic.c: actions on the objects in the tables ---- */

/* Reposts receives, sends, injects random actions, and destroys itself after its lifespan. */
extern const struct role busy_role;
void busy_on_batch(struct qp *qp, unsigned messages);
void busy_on_event(struct qp *qp, const struct ibal_event *event);

/* Adds the QP to the table or destroys it, and puts the reference. qp may be NULL. */
void qp_let_go(struct qp *qp, bool to_the_table);

void create_a_pair(void);
void send_something(void);
void post_a_receive(void);
void work_a_cq(void);
/*
 * Waits for polls outside on_notify. The library treats a request polled there as returned at once,
 * a moment before the ledger records it.
 */
void await_bare_polls(void);
void work_an_srq(void);
void destroy_an_mr(void);
void retire_a_qp(void);
void ask_questions(void);
/* All of those, in proportions that keep data moving. */
extern const struct action traffic_actions[];

#endif
