/* Queue pairs. */
#ifndef AL_VERBS_QP_H
#define AL_VERBS_QP_H

#include "al/verbs/cq.h"
#include "al/verbs/qp_cm.h"
#include "al/verbs/srq.h"

/* A QP's state. docs/design.md lists the transitions, and qp_state.c makes them. */
enum qp_state {
	QP_INIT,       /* it accepts receives */
	QP_RTR,	       /* a link or a modify has taken it past INIT */
	QP_CONNECTING, /* a handshake is in progress; delivery of completions is paused */
	QP_RTS,	       /* it accepts sends too */
	QP_ENDING,     /* it refuses posts; a better cause of its end may still be reported */
	QP_STOPPING,   /* the cause is final and it has hung up; the native QP must go to ERR */
	QP_FLUSHING,   /* the device has a bounded time to return the requests */
	QP_RETURNING,  /* every request has finished, and the handlers must run */
	QP_ENDED,      /* IBAL_EVENT_DISCONNECTED has been raised */
	QP_DESTROYING, /* teardown: the native must be destroyed */
	QP_DESTROYED,  /* teardown: the rest of the requests go to on_reclaim */
};

/* Events that are due, in the order of their delivery. */
enum qp_event {
	QP_EVENT_CONNECTED = 1 << 0,
	QP_EVENT_VERBS = 1 << 1, /* those in the inbox */
	QP_EVENT_ADDR_CHANGE = 1 << 2,
	QP_EVENT_WRITABLE = 1 << 3,
	QP_EVENT_DISCONNECTED = 1 << 4,
};

struct qp_data {
	size_t length;
	uint8_t bytes[QP_PRIVATE_DATA_MAX];
};

/*
 * The port attributes in the QP's address. The port's own can change between the exchange of
 * addresses and the link.
 */
struct qp_source {
	struct ibv_gid_entry gid;
	enum ibv_mtu mtu;
	uint16_t lid;
	bool chosen;
};

/* For the log: the peer's IP address and port, or its QP number and its GID or LID. */
struct qp_peer {
	char text[72];
};

struct qp {
	struct queue *sq, *rq;
	struct queue_cold cold_queues[2];

	struct ibv_qp *native;
	struct ibv_pd *parent_domain; /* if it is in its send CQ's thread domain */
	struct dev *dev;
	struct pd *pd;
	struct srq *srq;
	enum ibv_qp_type type;
	_Atomic uint32_t qkey;
	uint8_t port;
	struct ibal_path path;
	ibal_reclaim_fn *on_reclaim;
	struct supplier supplier;
	ibal_event_fn *on_event;
	bool addr_change_events;
	struct target target;
	struct log_follower log_follower;
	struct ibal_task task;
	int reap_delay_ms; /* used only by the task */

	pthread_mutex_t source_mutex;
	struct qp_source source;

	pthread_mutex_t groups_mutex;
	struct hash groups; /* its multicast memberships */

	/* Held while the native QP changes state. */
	pthread_mutex_t control;
	struct qp_connection *connection;
	struct qp_peer peer;		  /* empty until the QP leaves INIT */
	atomic_bool refuses_writes;	  /* it lacks IBV_ACCESS_REMOTE_WRITE */
	uint64_t checked_at, flushing_ns; /* both 0 until the device has stopped the QP */
	unsigned stop_failures;
	bool abandoned; /* a device that is being removed has refused to destroy the native */
	atomic_bool last_wqe;
	atomic_bool heard_peer;	  /* data has arrived during the handshake */
	atomic_bool awaits_close; /* the error state would reset a connection that is closing */

	/* An innermost lock, since anything can end a QP. */
	struct lock state_lock;
	_Atomic enum qp_state state;
	enum qp_state ended_in;
	bool was_connected; /* IBAL_EVENT_CONNECTED has been raised */
	/* UC, UD: a failed request, until recover() checks whether the QP survived */
	enum ibv_wc_status unchecked_error;
	struct qp_end end;
	uint64_t cause_due;  /* when to stop waiting for a better cause; 0: not yet set */
	struct qp_data data; /* of the accept, or else of the reject */

	_Atomic unsigned events; /* enum qp_event */
	struct inbox inbox;
	/* the end has been logged, by the receive CQ's delivery or by the teardown */
	bool end_told;
};

static inline struct qp *qp_of(struct queue *queue)
{
	return (struct qp *)(uintptr_t)queue->poster.cold->keys.object;
}

static inline const char *qp_type_name(enum ibv_qp_type type)
{
	if (type == IBV_QPT_RC)
		return "RC";
	return type == IBV_QPT_UC ? "UC" : "UD";
}

/* qp_path.c */

/* Checks the port and the path, and fills in their defaults. */
int ibal__qp_set_path(struct qp *qp, uint8_t port, const struct ibal_path *path);

/* qp_event.c */

/* Schedules the event. It is safe under any lock. */
void ibal__qp_raise(struct qp *qp, enum qp_event event);
/* Pauses or resumes the delivery of both queues' completions. */
void ibal__qp_pause(struct qp *qp, bool paused);
/* See struct queue_ops. */
void ibal__qp_deliver_event(struct queue *queue);
/* Logs the cause of the end, once that is final, and sets end_told. It calls the user. */
void ibal__qp_log_end(struct qp *qp);

/* qp_state.c */

/* Sets up what the state machine needs, for a new QP. */
void ibal__qp_init_state(struct qp *qp);
/* The device's events: see struct target. */
void ibal__qp_async_event(void *state, enum ibv_event_type type);
/* Moves the new native QP to INIT, or if it is UD to RTS. */
int ibal__qp_init_native(struct qp *qp);
/* -EOPNOTSUPP, with error text, unless the QP is of the type that the action needs. */
int ibal__qp_check_type(const struct qp *qp, enum ibv_qp_type type, const char *action);
/* After a request of a UC or UD QP has failed: brings the QP back from SQE, or ends it. */
void ibal__qp_recover(struct qp *qp);
/* ibal_qp_modify(), which may call on_log, and ibal_qp_query(), for a pinned QP. */
int ibal__qp_modify(struct qp *qp, const struct ibv_qp_attr *attr, int mask);
int ibal__qp_query(struct qp *qp, struct ibv_qp_attr *attr);

/* The two steps of a link. */
struct qp_link {
	struct ibv_qp_attr rtr, rts;
	int rtr_mask, rts_mask;
	bool peer_takes_writes;
};

/* 0 for a QP that has not been linked, connected or ended, else the error with its text. */
int ibal__qp_check_fresh(const struct qp *qp);
/* It may call on_log. */
int ibal__qp_link(struct qp *qp, const struct qp_link *link);

/* For the closing hook: ends the QP, and hangs up. */
void ibal__qp_closing(struct qp *qp);
/*
 * For the teardown hook of a window, whose state is given: 0 once the device will start none of the
 * sends below seq, else what the hook is to return.
 */
int ibal__qp_await_sends(struct qp *qp, uint64_t seq, struct waiter *waiter, void *state);
/* For the teardown hook: 0 once the native QP has gone, and the device touches no buffer. */
int ibal__qp_destroy_native(struct qp *qp);

#endif
