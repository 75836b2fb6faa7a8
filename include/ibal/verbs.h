/*
 * Devices, protection domains, memory regions, completion queues, shared receive queues, queue
 * pairs, address handles and multicast memberships. Each is an object of <ibal/obj.h>: destroy it
 * with ibal_destroy(handle.obj), in any order. Include this header outside extern "C".
 */
#ifndef IBAL_VERBS_H
#define IBAL_VERBS_H

#include <infiniband/verbs.h>

#include <ibal/obj.h>

#ifdef __cplusplus
extern "C" {
#endif

/* clang-format off */
typedef struct { ibal_obj_t obj; } ibal_dev_t;
typedef struct { ibal_obj_t obj; } ibal_pd_t;
typedef struct { ibal_obj_t obj; } ibal_mr_t;
typedef struct { ibal_obj_t obj; } ibal_cq_t;
typedef struct { ibal_obj_t obj; } ibal_srq_t;
typedef struct { ibal_obj_t obj; } ibal_qp_t;
typedef struct { ibal_obj_t obj; } ibal_ah_t;
typedef struct { ibal_obj_t obj; } ibal_mcast_t;
typedef struct { ibal_obj_t obj; } ibal_mw_t;
/* clang-format on */

/* Ignore the types that you do not know. */
enum ibal_event_type {
	IBAL_EVENT_CONNECTED, /* once, before any completion; not after a link or a modify */
	/* Once, after all requests are returned; status is the first cause. */
	IBAL_EVENT_DISCONNECTED,
	IBAL_EVENT_WRITABLE,	/* room again after -EAGAIN */
	IBAL_EVENT_DEVICE_LOST, /* once, on the device */
	IBAL_EVENT_VERBS,	/* any other asynchronous event: see .verbs */
	IBAL_EVENT_ADDR_CHANGE, /* a bond has failed over; for listeners, and QPs that ask */
};

struct ibal_event {
	enum ibal_event_type type;
	int status;		      /* 0 or -errno */
	enum ibv_wc_status wc_status; /* with -EIO: what ended the QP; never a success */
	enum ibv_event_type verbs;
	uint8_t port;
	int reject_reason;	  /* the transport's own code */
	const void *private_data; /* valid only during the callback; the transport may pad it */
	size_t private_data_len;
};

typedef void ibal_event_fn(ibal_obj_t obj, const struct ibal_event *event, void *context);
/* Returns the outstanding requests of a closing queue. It gets no handle, since that is stale. */
typedef void ibal_reclaim_fn(const struct ibv_wc *wc, int count, void *context);

/* ---- Devices ---- */

enum ibal_dev_feature {
	IBAL_DEV_LINK = 1 << 0,	      /* ibal_qp_link(); without it, only connecting by address */
	IBAL_DEV_IMMEDIATE = 1 << 1,  /* IBV_WR_SEND_WITH_IMM and IBV_WR_RDMA_WRITE_WITH_IMM */
	IBAL_DEV_ATOMICS = 1 << 2,    /* IBV_WR_ATOMIC_CMP_AND_SWP and _FETCH_AND_ADD */
	IBAL_DEV_INVALIDATE = 1 << 3, /* windows: IBV_WR_BIND_MW and IBV_WR_LOCAL_INV */
	/* The soft device: never pass its native objects to libibverbs. */
	IBAL_DEV_SOFT = 1 << 4,
	IBAL_DEV_SEND_WITH_INV = 1 << 5, /* IBV_WR_SEND_WITH_INV */
	IBAL_DEV_UNPINNED = 1 << 6, /* an MR pins no pages, so no locked-memory limit applies */
};

#define IBAL_DEV_NAME_MAX 64

struct ibal_dev_info {
	char name[IBAL_DEV_NAME_MAX];
	uint64_t guid; /* in host byte order */
	enum ibv_transport_type transport;
	unsigned features; /* enum ibal_dev_feature; ibal_dev_list() sets only _LINK and _SOFT */
	int comp_vectors;  /* completion vectors for CQs; 0 from ibal_dev_list() */
	int numa_node;	   /* -1: unknown */
};

/* Stores up to room devices, the soft one last, and returns how many there are. */
IBAL_MUST_CHECK int ibal_dev_list(struct ibal_dev_info *list, int room);

struct ibal_dev_watch_attr {
	struct ibal_obj_attr obj;
	/* Required. info is valid only during the callback. One watch's calls never overlap. */
	void (*on_change)(ibal_obj_t watch, const struct ibal_dev_info *info, bool present,
			  void *context);
};

/*
 * Reports the devices that are present, then each that comes or goes, until the watch is destroyed.
 * If the instance has a device open when it goes, that gets IBAL_EVENT_DEVICE_LOST.
 */
IBAL_MUST_CHECK int ibal_dev_watch(ibal_t al, const struct ibal_dev_watch_attr *attr,
				   ibal_obj_t *watch);

struct ibal_dev_attr {
	struct ibal_obj_attr obj;
	ibal_event_fn *on_event;
	bool take_events; /* for an adopted context: the library reads async_fd, and you do not */
};

/* name: a verbs device, "soft", or NULL for $IBAL_DEVICE, else the first verbs device. */
IBAL_MUST_CHECK int ibal_dev_open(ibal_t al, const char *name, const struct ibal_dev_attr *attr,
				  ibal_dev_t *dev);
/* An adopted native object stays yours: the library never frees it. Keep it until on_destroyed. */
IBAL_MUST_CHECK int ibal_dev_adopt(ibal_t al, struct ibv_context *native,
				   const struct ibal_dev_attr *attr, ibal_dev_t *dev);
/*
 * Passes the library an event that you read from an adopted context. Call it before you acknowledge
 * the event. -ENOENT: it is about a CQ, QP or SRQ that is not the library's.
 */
int ibal_dev_feed_event(ibal_dev_t dev, const struct ibv_async_event *event);
IBAL_MUST_CHECK int ibal_dev_get_info(ibal_dev_t dev, struct ibal_dev_info *info);
IBAL_MUST_CHECK int ibal_dev_query(ibal_dev_t dev, struct ibv_device_attr *attr);
IBAL_MUST_CHECK int ibal_dev_query_port(ibal_dev_t dev, uint8_t port, struct ibv_port_attr *attr);
/* index is below the port's gid_tbl_len. -ENODATA: that entry of the table is empty. */
IBAL_MUST_CHECK int ibal_dev_query_gid(ibal_dev_t dev, uint8_t port, uint32_t index,
				       struct ibv_gid_entry *entry);

/* ---- Protection domains and memory regions ---- */

IBAL_MUST_CHECK int ibal_pd_create(ibal_dev_t dev, const struct ibal_obj_attr *attr, ibal_pd_t *pd);
IBAL_MUST_CHECK int ibal_pd_adopt(ibal_dev_t dev, struct ibv_pd *native,
				  const struct ibal_obj_attr *attr, ibal_pd_t *pd);
IBAL_MUST_CHECK int ibal_pd_get_dev(ibal_pd_t pd, ibal_dev_t *dev);

struct ibal_mr_attr {
	struct ibal_obj_attr obj;
	void *addr;
	size_t length;
	unsigned access; /* enum ibv_access_flags */
};

/*
 * An MR's teardown waits for the requests that use its lkey, including posted receives. A peer can
 * access the memory until on_destroyed.
 */
IBAL_MUST_CHECK int ibal_mr_create(ibal_pd_t pd, const struct ibal_mr_attr *attr, ibal_mr_t *mr);
/* Work requests, local and remote, address the first byte as iova. */
IBAL_MUST_CHECK int ibal_mr_create_iova(ibal_pd_t pd, const struct ibal_mr_attr *attr,
					uint64_t iova, ibal_mr_t *mr);
/* Registers attr->length bytes of a dma-buf, from offset. attr->addr must be NULL. */
IBAL_MUST_CHECK int ibal_mr_create_dmabuf(ibal_pd_t pd, const struct ibal_mr_attr *attr, int fd,
					  uint64_t offset, uint64_t iova, ibal_mr_t *mr);
IBAL_MUST_CHECK int ibal_mr_adopt(ibal_pd_t pd, struct ibv_mr *native,
				  const struct ibal_obj_attr *attr, ibal_mr_t *mr);
/* Either pointer may be NULL. */
IBAL_MUST_CHECK int ibal_mr_keys(ibal_mr_t mr, uint32_t *lkey, uint32_t *rkey);

/* ---- Completion queues ---- */

enum ibal_cq_mode {
	IBAL_CQ_DISPATCH, /* the library arms, polls and calls each QP's on_completion */
	IBAL_CQ_MANUAL,	  /* the same handlers, but only from ibal_cq_process() */
	IBAL_CQ_POLL,	  /* as in verbs: ibal_cq_poll(), ibal_cq_arm(), on_notify */
};

struct ibal_cq_attr {
	struct ibal_obj_attr obj;
	enum ibal_cq_mode mode;
	uint32_t size; /* entries to begin with; 0: 4,096, or the device's limit */
	int comp_vector;
	bool overcommit; /* do not reserve entries for each QP, so the CQ can overrun */
	/*
	 * IBAL_CQ_POLL: called once for each arming. The QPs of completions that you poll in it
	 * stay pinned until it returns.
	 */
	void (*on_notify)(ibal_cq_t cq, void *context);
	ibal_event_fn *on_event;
	/* You promise that one thread at a time processes the CQ and posts to its QPs. */
	bool single_threaded;
	/*
	 * Optional: you create the native CQ from attr, and the library owns it. On failure, set
	 * errno and return NULL.
	 */
	struct ibv_cq_ex *(*create_native)(struct ibv_context *device,
					   struct ibv_cq_init_attr_ex *attr, void *context);
};

IBAL_MUST_CHECK int ibal_cq_create(ibal_dev_t dev, const struct ibal_cq_attr *attr, ibal_cq_t *cq);
/*
 * Runs the handlers of up to budget completions, and the events that follow them. Returns the
 * number of completions, and 0 if another thread is delivering. Not for IBAL_CQ_POLL.
 */
int ibal_cq_process(ibal_cq_t cq, int budget);
/* IBAL_CQ_MANUAL: a descriptor that is readable while ibal_cq_process() has work. */
IBAL_MUST_CHECK int ibal_cq_fd(ibal_cq_t cq);
/* IBAL_CQ_POLL: stores up to count completions of live QPs, and returns how many. */
IBAL_MUST_CHECK int ibal_cq_poll(ibal_cq_t cq, int count, struct ibv_wc *wc);
/*
 * IBAL_CQ_POLL: asks for one on_notify. Completions that are already waiting trigger it too, and on
 * siw so does an unsolicited message.
 */
IBAL_MUST_CHECK int ibal_cq_arm(ibal_cq_t cq, bool solicited_only);
/* Delays each completion event until count completions or period_us. Zeros turn that off. */
IBAL_MUST_CHECK int ibal_cq_moderate(ibal_cq_t cq, uint16_t count, uint16_t period_us);

struct ibal_cq_info {
	ibal_dev_t dev;
	enum ibal_cq_mode mode;
	uint32_t size;	   /* its current capacity, in entries */
	uint32_t reserved; /* of those, how many are reserved for QPs and SRQs */
	int comp_vector;
};
IBAL_MUST_CHECK int ibal_cq_get_info(ibal_cq_t cq, struct ibal_cq_info *info);

struct ibal_cq_counters {
	uint64_t entries;	/* completions polled from the device */
	uint64_t stale_entries; /* of those, duplicate or stale ones that were dropped */
	uint64_t delivered;	/* completions passed to handlers and pollers */
	uint64_t notifications; /* completion events from the device */
};
IBAL_MUST_CHECK int ibal_cq_get_counters(ibal_cq_t cq, struct ibal_cq_counters *counters);

/* ---- Shared receive queues ---- */

struct ibal_srq_attr {
	struct ibal_obj_attr obj;
	struct ibv_srq_attr cap; /* max_wr 0: 1,024; max_sge 0: 1; arm with ibal_srq_arm() */
	/*
	 * Gets the buffers that no live QP will deliver: those of a closing QP, and when the SRQ is
	 * destroyed, all the rest.
	 */
	ibal_reclaim_fn *on_reclaim;
	ibal_event_fn *on_event;
};

IBAL_MUST_CHECK int ibal_srq_create(ibal_pd_t pd, const struct ibal_srq_attr *attr,
				    ibal_srq_t *srq);
/* Posts the whole chain or none of it, as ibal_qp_post_recv() does. */
IBAL_MUST_CHECK int ibal_srq_post_recv(ibal_srq_t srq, const struct ibv_recv_wr *wr);
/* Asks for one IBV_EVENT_SRQ_LIMIT_REACHED when fewer than limit buffers are left; 0 disarms. */
IBAL_MUST_CHECK int ibal_srq_arm(ibal_srq_t srq, uint32_t limit);

struct ibal_srq_info {
	ibal_pd_t pd;
	struct ibv_srq_attr cap; /* as enforced */
	uint32_t outstanding;	 /* buffers posted that have not come back */
	uint32_t in_doubt;	 /* of those, how many may have been lost with a destroyed QP */
};
IBAL_MUST_CHECK int ibal_srq_get_info(ibal_srq_t srq, struct ibal_srq_info *info);

/* ---- Queue pairs ---- */

enum ibal_path_field {
	IBAL_PATH_GID_INDEX = 1 << 0,		/* default: a routable RoCE v2 GID, IPv4 first */
	IBAL_PATH_TRAFFIC_CLASS = 1 << 1,	/* 0 */
	IBAL_PATH_SERVICE_LEVEL = 1 << 2,	/* 0; at most 15 */
	IBAL_PATH_TIMEOUT = 1 << 3,		/* 14, which is 67 ms; at most 31 */
	IBAL_PATH_RETRY_COUNT = 1 << 4,		/* 7, which is the most */
	IBAL_PATH_RNR_RETRY = 1 << 5,		/* 7, which is without limit */
	IBAL_PATH_INITIATOR_DEPTH = 1 << 6,	/* 16, or the device's limit or the peer's offer */
	IBAL_PATH_RESPONDER_RESOURCES = 1 << 7, /* 16, or the device's limit */
	IBAL_PATH_MTU = 1 << 8,			/* the port's, or the peer's if smaller */
	IBAL_PATH_PKEY_INDEX = 1 << 9,		/* 0, the default partition */
};

/*
 * Zero is a valid value for these, so "set" says which fields apply. The others get the defaults
 * above.
 */
struct ibal_path {
	uint32_t set; /* enum ibal_path_field */
	uint8_t gid_index, traffic_class, service_level, timeout, retry_count, rnr_retry;
	uint8_t initiator_depth, responder_resources;
	enum ibv_mtu mtu;
	uint16_t pkey_index;
};

struct ibal_qp_attr {
	struct ibal_obj_attr obj;
	ibal_cq_t send_cq, recv_cq; /* one is enough: it then serves both queues */
	ibal_srq_t srq;
	/* Zero fields: 128 requests, 4 SGEs and 64 inline bytes, or what the device allows. */
	struct ibv_qp_cap cap;
	uint8_t port; /* 0: the first */
	struct ibal_path path;
	/* A send without IBV_SEND_SIGNALED is reported only if it fails. */
	bool selective_signaling;
	/* In posting order for each queue. wr_id, opcode and qp_num are valid on errors too. */
	void (*on_completion)(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context);
	ibal_reclaim_fn *on_reclaim;
	ibal_event_fn *on_event; /* runs as one of the receive CQ's handlers */
	/*
	 * With selective_signaling, the library itself signals every Nth send; 0: the last of each
	 * post.
	 */
	uint32_t signal_every;
	/*
	 * Optional: you create the native QP from attr, and the library owns it. On failure, set
	 * errno and return NULL.
	 */
	struct ibv_qp *(*create_native)(struct ibv_context *device,
					struct ibv_qp_init_attr_ex *attr, void *context);
	bool addr_change_events; /* on_event also gets IBAL_EVENT_ADDR_CHANGE */
	enum ibv_qp_type type;	 /* IBV_QPT_RC, _UC or _UD; 0: RC */
	uint32_t qkey;		 /* UD: datagrams with any other Q_Key are dropped */
};

/* A new QP is in INIT, and accepts receives. A UD QP is in RTS, and accepts sends too. */
IBAL_MUST_CHECK int ibal_qp_create(ibal_pd_t pd, const struct ibal_qp_attr *attr, ibal_qp_t *qp);

/*
 * Posts the whole chain or none of it. Each request of an accepted chain is returned exactly once,
 * and a refused one never is. -EAGAIN: the queue is full, and IBAL_EVENT_WRITABLE will follow.
 * -EMSGSIZE: the chain can never fit. -ENOTCONN: a send before the QP is connected, or any post
 * after it has ended.
 */
IBAL_MUST_CHECK int ibal_qp_post_send(ibal_qp_t qp, const struct ibv_send_wr *wr);
IBAL_MUST_CHECK int ibal_qp_post_recv(ibal_qp_t qp, const struct ibv_recv_wr *wr);

/* As ibv_modify_qp(). RTS enables sends, IBV_QPS_ERR ends the QP, and RESET is refused. */
IBAL_MUST_CHECK int ibal_qp_modify(ibal_qp_t qp, const struct ibv_qp_attr *attr, int mask);
IBAL_MUST_CHECK int ibal_qp_query(ibal_qp_t qp, struct ibv_qp_attr *attr);

/* To connect without a connection manager, exchange addresses and then link both ends. */
struct ibal_qp_addr {
	uint8_t bytes[64]; /* versioned; the same on every architecture */
};
IBAL_MUST_CHECK int ibal_qp_get_addr(ibal_qp_t qp, struct ibal_qp_addr *addr);
IBAL_MUST_CHECK int ibal_qp_link(ibal_qp_t qp, const struct ibal_qp_addr *peer);

struct ibal_qp_info {
	ibal_dev_t dev;
	ibal_pd_t pd;
	ibal_cq_t send_cq, recv_cq;
	ibal_srq_t srq;
	uint32_t qp_num;
	struct ibv_qp_cap cap; /* as enforced */
	uint8_t port;
};
IBAL_MUST_CHECK int ibal_qp_get_info(ibal_qp_t qp, struct ibal_qp_info *info);

struct ibal_qp_counters {
	uint64_t sends_posted, sends_returned; /* unsignaled ones count as returned too */
	uint64_t recvs_posted, recvs_returned; /* with an SRQ, only the second is counted */
	uint64_t errors;		       /* requests that came back with a bad status */
	uint64_t full;			       /* posts refused with -EAGAIN */
};
IBAL_MUST_CHECK int ibal_qp_get_counters(ibal_qp_t qp, struct ibal_qp_counters *counters);
/* Logs this QP's posts and completions, whatever the instance's log level. */
IBAL_MUST_CHECK int ibal_qp_trace(ibal_qp_t qp, bool on);

/* ---- Address handles and multicast, for UD QPs ---- */

struct ibal_ah_attr {
	struct ibal_obj_attr obj;
	struct ibv_ah_attr path; /* port_num 0: the first */
};

/* An AH's teardown waits for the sends that use it. A new post that uses it gives -ESTALE. */
IBAL_MUST_CHECK int ibal_ah_create(ibal_pd_t pd, const struct ibal_ah_attr *attr, ibal_ah_t *ah);
/* These make an AH in the QP's PD: to another UD QP or a group, or back to a datagram's sender. */
IBAL_MUST_CHECK int ibal_ah_create_from_addr(ibal_qp_t qp, const struct ibal_qp_addr *peer,
					     const struct ibal_obj_attr *attr, ibal_ah_t *ah);
/* grh is the first 40 bytes of the receive. */
IBAL_MUST_CHECK int ibal_ah_create_from_wc(ibal_qp_t qp, const struct ibv_wc *wc, const void *grh,
					   const struct ibal_obj_attr *attr, ibal_ah_t *ah);
/* Addresses a UD send: sets the ah, remote_qpn and remote_qkey of wr->wr.ud. */
IBAL_MUST_CHECK int ibal_ah_fill_wr(ibal_ah_t ah, struct ibv_send_wr *wr);
/*
 * NOT the driver's pointer, unlike the other *_native calls: never dereference it or pass it to
 * libibverbs. It is the value for wr.ud.ah, or NULL, and no other AH will ever have it.
 */
struct ibv_ah *ibal_ah_native(ibal_ah_t ah);

struct ibal_ah_info {
	struct ibv_ah_attr path;
	uint32_t remote_qpn, remote_qkey; /* for wr.ud; 0 after ibal_ah_create() */
	struct ibv_ah *native;		  /* the driver's own, for vendor calls and not for posts */
};
IBAL_MUST_CHECK int ibal_ah_get_info(ibal_ah_t ah, struct ibal_ah_info *info);

struct ibal_mcast_attr {
	struct ibal_obj_attr obj;
	const struct sockaddr *address; /* the group's IPv4 or IPv6 address; NULL: use gid */
	union ibv_gid gid;
	uint16_t lid; /* on InfiniBand */
};

/* The QP receives the group's datagrams until the membership, or the QP, is destroyed. */
IBAL_MUST_CHECK int ibal_mcast_join(ibal_qp_t qp, const struct ibal_mcast_attr *attr,
				    ibal_mcast_t *mcast);
/* The group's address, for ibal_ah_create_from_addr(). */
IBAL_MUST_CHECK int ibal_mcast_get_addr(ibal_mcast_t mcast, struct ibal_qp_addr *addr);

/* ---- Memory windows ---- */

/*
 * A window of type 2, which a post of IBV_WR_BIND_MW on qp binds to a part of mr. It depends on
 * both. Its teardown waits for the binds and local invalidations that use it.
 */
IBAL_MUST_CHECK int ibal_mw_create(ibal_qp_t qp, ibal_mr_t mr, const struct ibal_obj_attr *attr,
				   ibal_mw_t *mw);

/*
 * ---- Native objects ----
 *
 * For queries and vendor calls, not for posting, polling, modifying or destroying. Each is valid
 * while you hold a reference or a pin. NULL: see ibal_last_error().
 */
struct ibv_context *ibal_dev_native(ibal_dev_t dev);
struct ibv_pd *ibal_pd_native(ibal_pd_t pd);
struct ibv_mr *ibal_mr_native(ibal_mr_t mr);
struct ibv_cq *ibal_cq_native(ibal_cq_t cq);
struct ibv_srq *ibal_srq_native(ibal_srq_t srq);
struct ibv_qp *ibal_qp_native(ibal_qp_t qp);
struct ibv_mw *ibal_mw_native(ibal_mw_t mw);

#ifdef __cplusplus
}
#endif

#endif
