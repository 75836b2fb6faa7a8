/* Completion queues. */
#ifndef AL_VERBS_CQ_H
#define AL_VERBS_CQ_H

#include "al/verbs/cq_fd.h"
#include "al/verbs/dev.h"
#include "al/verbs/poll.h"
#include "al/verbs/queue.h"

/* Each queue that gets an index counts on from the last, so old completions match nothing. */
struct cq_index {
	uint64_t next_seq;
	uint32_t next_free;
};

enum cq_notice {
	NOTICE_NONE,
	NOTICE_SOLICITED,
	NOTICE_ANY,
};

/* What a turn at the handlers must do besides. */
enum cq_chore {
	CHORE_EVENTS = 1 << 0, /* some queue's object has events to deliver */
	CHORE_FD = 1 << 1,     /* ibal_cq_fd() has been called */
};

struct cq {
	struct target target; /* first, since the device's events find it by the CQ's context */
	ibal_obj_t handle;
	const struct slot *slot; /* the handle's */
	enum ibal_cq_mode mode;
	bool single_threaded;
	_Atomic uint8_t chores; /* enum cq_chore; written under the event lock */

	/* Held to poll the device and to enter what it gave, and never during a callback. */
	bool delivering; /* some thread runs the handlers, and no other may */
	bool missed;	 /* the dispatcher came meanwhile, and must come again */
	bool urgent;	 /* IBAL_CQ_POLL: what is ready deserves even a solicited notice */
	int full_poll;	 /* a poll that gives fewer completions has emptied the device's queue */
	uint32_t index_mask;
	struct queue **queues; /* by index */
	struct list ready;     /* queues that have results, to be served in turn */
	struct ibv_cq *native;
	enum poll_method method;
	_Atomic uint64_t entries, delivered;
	struct biased_lock lock;
	_Atomic uint64_t stale_entries;
	uint64_t failed_at; /* 1 more than entries was when a poll last failed */
	struct cq_index *indexes;
	uint32_t index_count, first_free; /* index 0 is never used */
	struct hash by_qp_num;		  /* receive queues on SRQs */
	enum cq_notice notice;
	bool breakage_seen;

	_Atomic uint32_t most_polls; /* that it can take to empty the device's queue */
	_Atomic uint64_t notifications;
	atomic_bool armed;  /* the device's event for the last arming has yet to come */
	atomic_bool broken; /* by IBV_EVENT_CQ_ERR */
	struct lock event_lock;
	struct list eventful; /* queues whose objects have events to deliver */

	/* See ibal__cq_suspend(), and create_unlocked_cq in struct provider. */
	pthread_mutex_t suspend;
	bool needs_suspending, has_datagrams;
	struct ibv_td *domain;
	struct biased_lock doorbell; /* the post lock of the send queues in that domain */
	_Atomic uintptr_t occupant;  /* see cq_enter() */

	pthread_mutex_t room;
	_Atomic uint32_t size, reserved;
	struct hash shares; /* the SRQs that have room in it */
	bool overcommit;
	bool has_spare; /* the device's queue is larger than size, for SRQ buffers in doubt */

	struct cq_fd fd;
	struct dev *dev;
	int comp_vector;
	struct inbox inbox;
	struct ibal_task task;
	void (*on_notify)(ibal_cq_t cq, void *context);
	ibal_event_fn *on_event;
};

extern const struct ibal_class ibal__cq_class;

/* cq_setup.c */

/* Reserves the queue's room, and attaches it. It sets error text. */
int ibal__cq_reserve(struct queue *queue, enum wr_id_kind kind);
/* Undoes that. It needs no memory, and is harmless if the reservation failed or was not tried. */
void ibal__cq_unreserve(struct queue *queue);

/* cq.c. Unless it says otherwise, each takes the CQ's lock, and calls no user. */

/* For a new CQ, whose dev and options are set: before its native is made, and after. */
int ibal__cq_init(struct cq *cq);
void ibal__cq_start(struct cq *cq);

/* Gives the queue an index, and starts its ring. It sets error text. */
int ibal__cq_attach(struct queue *queue, enum wr_id_kind kind);
/* Lets an SRQ's completions find the queue, once its QP has a number. */
void ibal__cq_map(struct queue *queue);
/* Undoes both, for a queue that has no request left. */
void ibal__cq_detach(struct queue *queue);

/* Enters in their queues all the completions that the device held when the call began. */
void ibal__cq_reap(struct cq *cq);
/* The same for a poster, who must not wait while polling is suspended. */
void ibal__cq_reap_without_waiting(struct cq *cq);
/*
 * Brackets a native call that is not safe beside a poll, if the CQ has such calls. Meanwhile polls
 * find nothing, and do not wait. Suspend two CQs in the order of their addresses.
 */
void ibal__cq_suspend(struct cq *cq);
void ibal__cq_resume(struct cq *cq);

/* From here on, polls read the fields that only the receive of a UD QP has. */
void ibal__cq_expect_datagrams(struct cq *cq);

/* Keeps the queue's results back, or lets them be delivered. */
void ibal__cq_pause(struct queue *queue, bool paused);
/* Finishes as flushed every request from seq onwards. The device must not have them. */
void ibal__cq_flush(struct queue *queue, uint64_t seq);
/* The same for all that are left. From here on, an SRQ's buffers pass the queue by. */
void ibal__cq_flush_all(struct queue *queue);
/* Turns the receives that have succeeded, and are being kept back, into flushes. */
void ibal__cq_void(struct queue *queue);
/* Takes back the requests from seq onwards, which the device has refused. Under the post lock. */
void ibal__cq_retract(struct queue *queue, uint64_t seq);
/* Passes the results of a paused queue to on_reclaim, which may be NULL. It calls the user. */
void ibal__cq_reclaim(struct queue *queue, ibal_reclaim_fn *on_reclaim, void *context);

/* Each returns false if there is nothing to wait for. Otherwise the waiter will be woken. */

/* Until every request that has been posted is back; the waiter is queue->returned. */
bool ibal__cq_await_all(struct queue *queue);
/* Until the ring's head has reached that number; the waiter is queue->room. */
bool ibal__cq_await_room(struct queue *queue, uint64_t head);
key_await_fn ibal__cq_await_key;
/* Until the requests below seq are back, or the queue is closed. It may be repeated at any time. */
bool ibal__cq_await(struct queue *queue, struct waiter *waiter, uint64_t seq);
/* No request will come back before the teardown. Every waiter is woken, to look again. */
void ibal__cq_close_queue(struct queue *queue);

/* Whether the device still has some of the queue's requests. */
bool ibal__cq_is_pending(struct queue *queue);
/* Whether someone waits for silent sends that nobody has a reason to poll for. */
bool ibal__cq_needs_reaping(struct queue *queue);

/* Has the queue's deliver_event called. It only takes note, so it is safe under any lock. */
void ibal__cq_announce(struct queue *queue);

/*
 * These bracket a user's call on a single_threaded CQ or its QPs, so that a build with sanitizers
 * can report a second thread. Other builds have no code here. *occupied is for cq_leave().
 */
bool ibal__cq_occupy(struct cq *cq, struct cq **occupied);
void ibal__cq_report_intruder(const struct cq *cq);

/* Returns false if another thread is inside. It calls no user, so it is safe under a lock. */
static ALWAYS_INLINE bool cq_try_enter(struct cq *cq, struct cq **occupied)
{
	return !SANITIZING || !cq->single_threaded || ibal__cq_occupy(cq, occupied);
}

static ALWAYS_INLINE struct cq *cq_enter(struct cq *cq)
{
	struct cq *occupied = NULL;

	if (!cq_try_enter(cq, &occupied))
		ibal__cq_report_intruder(cq);
	return occupied;
}

static ALWAYS_INLINE void cq_leave(struct cq *const *occupied)
{
	if (SANITIZING && *occupied)
		store_relaxed(&(*occupied)->occupant, 0);
}

#endif
