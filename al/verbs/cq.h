/* Completion queues. */
#ifndef AL_VERBS_CQ_H
#define AL_VERBS_CQ_H

#include "al/verbs/cq_fd.h"
#include "al/verbs/dev.h"
#include "al/verbs/poll.h"
#include "al/verbs/queue.h"

/*
 * A queue that reuses an index continues the previous one's sequence numbers, so that stale
 * completions match nothing.
 */
struct cq_index {
	uint64_t next_seq;
	uint32_t next_free;
};

enum cq_notice {
	NOTICE_NONE,
	NOTICE_SOLICITED,
	NOTICE_ANY,
};

/* Work other than completions that the delivering thread must check for. */
enum cq_deferred {
	DEFERRED_EVENTS = 1 << 0, /* some queue's object has events to deliver */
	DEFERRED_FD = 1 << 1,	  /* ibal_cq_fd() has been called */
	DEFERRED_TASK =
		1 << 2, /* the dispatcher found "delivering" set, so its task must run again */
	DEFERRED_POLL =
		1 << 3, /* always set if only an empty poll shows that the device's CQ is empty */
};

struct cq {
	struct target target; /* first, since the device's events find it by the CQ's context */
	ibal_obj_t handle;
	const struct slot *slot; /* the handle's */
	enum ibal_cq_mode mode;
	bool single_threaded;
	_Atomic uint8_t deferred; /* enum cq_deferred */

	/*
	 * The lock guards these. It is held to poll the device and record completions, and never
	 * during a callback.
	 */
	bool delivering; /* some thread is running the handlers, so no other may */
	/* IBAL_CQ_POLL: notify for what is ready even if armed for solicited only */
	bool urgent;
	int full_poll; /* a poll that gives fewer completions has emptied the device's queue */
	uint32_t index_mask;
	struct queue **queues; /* by index */
	struct list ready;     /* queues that have completions, served round-robin */
	struct ibv_cq *native;
	enum poll_method method;
	/* "direct" counts those that went straight to a handler; add it to the other two. */
	_Atomic uint64_t entries, delivered, direct;
	struct biased_lock lock;
	_Atomic uint64_t stale_entries;
	uint64_t failed_at; /* the count of completions plus 1, as of the last failed poll */
	struct cq_index *indexes;
	uint32_t index_count, first_free; /* index 0 is never used */
	struct hash by_qp_num;		  /* receive queues on SRQs */
	enum cq_notice notice;
	bool breakage_seen;

	/* an upper bound on the polls needed to empty the device's CQ */
	_Atomic uint32_t most_polls;
	_Atomic uint64_t notifications;
	atomic_bool armed;  /* the device's event for the last arming has yet to come */
	atomic_bool broken; /* by IBV_EVENT_CQ_ERR */
	struct lock event_lock;
	struct list with_events; /* queues whose objects have events to deliver */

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

/* Reaps all the completions that were in the device's CQ when the call began. */
void ibal__cq_reap(struct cq *cq);
/* The same for a posting thread, which must not wait while polling is suspended. */
void ibal__cq_reap_without_waiting(struct cq *cq);
/*
 * Brackets a native call that must not overlap a poll, if the CQ has such calls. Meanwhile polls
 * find nothing, and do not wait. Suspend two CQs in the order of their addresses.
 */
void ibal__cq_suspend(struct cq *cq);
void ibal__cq_resume(struct cq *cq);

/* From here on, polls read the fields that only the receive of a UD QP has. */
void ibal__cq_expect_datagrams(struct cq *cq);

/* Pauses or resumes the delivery of the queue's completions. */
void ibal__cq_pause(struct queue *queue, bool paused);
/* Finishes as flushed every request from seq onwards. The device must not have them. */
void ibal__cq_flush(struct queue *queue, uint64_t seq);
/*
 * The same for all unfinished requests. From here on, an SRQ's buffers that complete on this queue
 * go to the SRQ's on_reclaim.
 */
void ibal__cq_flush_all(struct queue *queue);
/* Changes the successful receives of a paused queue into flush errors. */
void ibal__cq_void(struct queue *queue);
/* Takes back the requests from seq onwards, which the device has refused. Under the post lock. */
void ibal__cq_retract(struct queue *queue, uint64_t seq);
/* Passes the completions of a paused queue to on_reclaim, which may be NULL. It calls the user. */
void ibal__cq_reclaim(struct queue *queue, ibal_reclaim_fn *on_reclaim, void *context);

/* Each returns false if there is nothing to wait for. Otherwise the waiter will be woken. */

/* Until every posted request has retired; the waiter is cold(queue)->returned. */
bool ibal__cq_await_all(struct queue *queue);
/* Until the ring's head has reached that number; the waiter is cold(queue)->room. */
bool ibal__cq_await_room(struct queue *queue, uint64_t head);
key_await_fn ibal__cq_await_key;
/*
 * Until the requests below seq have retired, or the queue is closed. It may be repeated at any
 * time.
 */
bool ibal__cq_await(struct queue *queue, struct waiter *waiter, uint64_t seq);
/* Says that no request will retire before the teardown, and makes every waiter recheck. */
void ibal__cq_close_queue(struct queue *queue);

/* Whether the device still has some of the queue's requests. */
bool ibal__cq_is_pending(struct queue *queue);
/* Whether something waits for unsignaled sends that the user has no reason to poll for. */
bool ibal__cq_needs_reaping(struct queue *queue);

/* Schedules a call of the queue's deliver_event. It is safe under any lock. */
void ibal__cq_announce(struct queue *queue);

/*
 * These bracket a user's call on a single_threaded CQ or its QPs, so that a build with sanitizers
 * can report a second thread. Other builds have no code here. *occupied is for cq_leave().
 */
bool ibal__cq_occupy(struct cq *cq, struct cq **occupied);
void ibal__cq_report_second_thread(const struct cq *cq);

/* Returns false if another thread is inside. It calls no user, so it is safe under a lock. */
static ALWAYS_INLINE bool cq_try_enter(struct cq *cq, struct cq **occupied)
{
	return !SANITIZING || !cq->single_threaded || ibal__cq_occupy(cq, occupied);
}

static ALWAYS_INLINE struct cq *cq_enter(struct cq *cq)
{
	struct cq *occupied = NULL;

	if (!cq_try_enter(cq, &occupied))
		ibal__cq_report_second_thread(cq);
	return occupied;
}

static ALWAYS_INLINE void cq_leave(struct cq *const *occupied)
{
	if (SANITIZING && *occupied)
		store_relaxed(&(*occupied)->occupant, 0);
}

#endif
