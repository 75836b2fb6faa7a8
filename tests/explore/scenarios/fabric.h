/* Verbs objects on the soft device, and requests whose every return is checked. */
#ifndef TESTS_EXPLORE_SCENARIOS_FABRIC_H
#define TESTS_EXPLORE_SCENARIOS_FABRIC_H

#include <ibal/cm.h>
#include <ibal/soft.h>

#include "tests/explore/scenarios/stage.h"

#define MESSAGE_SIZE 8

/* Each begins with its actor, which is the object's context. */

struct region {
	struct actor actor;
	char *bytes; /* freed by on_destroyed */
	uint32_t lkey;
};

struct queue {
	struct actor actor;
	ibal_cq_t cq;
	enum ibal_cq_mode mode;
	unsigned handlers; /* that are running */
	unsigned notified;
	void (*when_notified)(void);
};

struct end {
	union {
		struct actor actor;
		ibal_qp_t qp; /* the actor's obj, so that the creating call stores that */
	};
	struct queue *queue;
	unsigned returned, succeeded; /* requests of either kind */
	unsigned events[IBAL_EVENT_VERBS + 1];
	int cause;
	void (*when_completed)(void), (*when_reclaimed)(void), (*when_told)(void);
};

extern struct fabric {
	/* Set before the open, for the first queue and its ends. */
	bool counted_pins, single_threaded;
	bool loses_buffers;    /* the device has the quirk lost-srq-buffer */
	uint32_t signal_every; /* if not 0, with selective signaling */

	struct actor device;
	ibal_dev_t dev;
	ibal_pd_t pd;
	struct region region;
	struct queue queue, far_queue;
	struct end near, far;
	/* Serves the ends of the first queue, if it is made before them. */
	struct actor shared;
	ibal_srq_t srq;
	unsigned srq_writable; /* events */
	struct actor listener;
	struct sockaddr_storage address;
	void (*when_asked)(ibal_connreq_t request);
} fabric;

/* Makes the device, a PD, the region and the two queues. The far one is IBAL_CQ_MANUAL. */
void fabric_open(unsigned threads, const char *device, enum ibal_cq_mode mode);
/* Makes the two ends, and links them. Nothing delivers at the far end until it is destroyed. */
void fabric_link(uint32_t depth);
/* Closes the instance, and requires that each accepted request has come back. */
void fabric_close(void);

/* A listener at fabric.address, on the explorer's own TCP. */
void fabric_listen(void (*when_asked)(ibal_connreq_t request));

void region_create(struct region *region);
void shared_create(uint32_t depth);
/* Returns false on -ESTALE. */
bool end_try_create(struct end *end, struct queue *queue, uint32_t depth);
void end_create(struct end *end, struct queue *queue, uint32_t depth);
void ends_link(struct end *a, struct end *b);

/* request.c. Each request is a block of its own, which is freed when it comes back. */

/* One request of a chain. */
struct wish {
	struct region *region; /* NULL: the fabric's */
	bool silent;	       /* it comes back only if it fails */
	bool malformed;	       /* the library refuses it with -EINVAL */
};

#define CHAIN(...) \
	(const struct wish[]){ __VA_ARGS__ }, ARRAY_SIZE(((const struct wish[]){ __VA_ARGS__ }))
int end_send_chain(struct end *end, const struct wish *wishes, size_t count);
int end_recv_chain(struct end *end, const struct wish *wishes, size_t count);

int end_send_from(struct end *end, struct region *region);
int end_send(struct end *end);
/* To the SRQ, if end is NULL. */
int end_recv(struct end *end);
void end_stock(struct end *end, unsigned count);
/* end is NULL for the SRQ's on_reclaim. A mere poller has no promise of order, or of its MRs. */
void request_return(struct end *end, const struct ibv_wc *wc, int count, bool in_handler);
/* Requires that each accepted request of the end is back, or silent; with NULL, of every end. */
void requests_check(const struct end *end);

#endif
