/*
 * The interface between al/verbs ("the layer" below) and a device.
 *
 * A provider deals in libibverbs's own structs and keeps its rules, and has no lifetime logic:
 * the layer above destroys things in the right order, and never while it is using them. Calls
 * come from any thread, several at once, and return 0 or -errno. A provider sets no error text,
 * except in open and adopt, and never logs or calls a user from inside a call.
 *
 * The data path (post_send, post_recv, post_srq_recv, poll_cq and req_notify_cq) goes through
 * context->ops, which every provider fills in, with libibverbs's conventions. That saves a second
 * indirect call for each request.
 */
#ifndef AL_PROVIDER_PROVIDER_H
#define AL_PROVIDER_PROVIDER_H

#include <ibal/class.h>
#include <ibal/verbs.h>

#include "complib/list.h"

/*
 * A sender that finds no receive waits 0.64 ms. The kernel's connection manager would set 655 ms.
 */
#define QP_MIN_RNR_TIMER 12

/* The opcode of the completion, by that of the request. */
static const uint8_t wc_opcodes[] = {
	[IBV_WR_RDMA_WRITE] = IBV_WC_RDMA_WRITE,
	[IBV_WR_RDMA_WRITE_WITH_IMM] = IBV_WC_RDMA_WRITE,
	[IBV_WR_SEND] = IBV_WC_SEND,
	[IBV_WR_SEND_WITH_IMM] = IBV_WC_SEND,
	[IBV_WR_RDMA_READ] = IBV_WC_RDMA_READ,
	[IBV_WR_ATOMIC_CMP_AND_SWP] = IBV_WC_COMP_SWAP,
	[IBV_WR_ATOMIC_FETCH_AND_ADD] = IBV_WC_FETCH_ADD,
	[IBV_WR_LOCAL_INV] = IBV_WC_LOCAL_INV,
	[IBV_WR_BIND_MW] = IBV_WC_BIND_MW,
	[IBV_WR_SEND_WITH_INV] = IBV_WC_SEND,
};

/*
 * Device quirks that the layer must know of in advance. It copes with all others without being
 * told.
 */
enum adapter_trait {
	/*
	 * A send can complete before an earlier one, so a completion does not imply that earlier
	 * requests have completed.
	 */
	ADAPTER_UNORDERED = 1 << 0,
	/* A request can be flushed twice, so a CQ needs spare room. */
	ADAPTER_DOUBLES = 1 << 1,
	/* IBV_EVENT_QP_LAST_WQE_REACHED never comes, so it is not worth waiting for. */
	ADAPTER_NO_LAST_WQE = 1 << 2,
	/* Not a fault: an SRQ hands out its buffers in order, and a QP fills one at a time. */
	ADAPTER_SRQ_IN_ORDER = 1 << 3,
	/* It refuses a receive with no SGE, and takes one with an empty SGE. */
	ADAPTER_NEEDS_SGE = 1 << 4,
	/* A solicited message raises no event, so every arming must be for all entries. */
	ADAPTER_NO_SOLICITED = 1 << 5,
	/* A fence on a read ends the QP. */
	ADAPTER_NO_FENCED_READ = 1 << 6,
	/* Posting a send can raise SIGPIPE. */
	ADAPTER_SIGPIPE = 1 << 7,
	/* IBV_WR_SEND_WITH_INV takes its key from wr.rdma.rkey, and ends the QP if it is inline. */
	ADAPTER_INV_KEY_IN_RKEY = 1 << 8,
	/* Once the peer has closed, it refuses a post with EINVAL. */
	ADAPTER_EINVAL_WHEN_CLOSED = 1 << 9,
	/* A poll can return fewer completions than there are, so only 0 means an empty CQ. */
	ADAPTER_SHORT_POLLS = 1 << 10,
	/* Destroying a QP is not safe while another thread polls one of its CQs. */
	ADAPTER_DESTROY_EXCLUDES_POLL = 1 << 11,
	/* A resize that fails frees the CQ's ring, so none may be tried. */
	ADAPTER_NO_RESIZE = 1 << 12,
	/* It treats a retry count of 7 as "without limit". */
	ADAPTER_ENDLESS_RETRIES = 1 << 13,
	/* Destroying a QP blocks until its orderly close is over, which can take a minute. */
	ADAPTER_DESTROY_AWAITS_CLOSE = 1 << 14,
	/* On iWARP: which field of RDMA_CM_EVENT_ESTABLISHED, if any, has the QP's read depth. */
	ADAPTER_ORD_AS_INITIATOR_DEPTH = 1 << 15,
	ADAPTER_ORD_AS_RESPONDER_RESOURCES = 1 << 16,
	/* On iWARP, the read depths of RDMA_CM_EVENT_CONNECT_REQUEST are not the peer's. */
	ADAPTER_NO_REQUEST_DEPTHS = 1 << 17,
	/* It accepts an MR's iova, and then addresses the memory by its virtual address. */
	ADAPTER_IGNORES_IOVA = 1 << 18,
};

struct adapter;

/*
 * Calls from a provider to the layer. They only record the news and defer the work: they take only
 * innermost locks and call neither a provider nor the user, so they are safe from any thread and
 * under any of the provider's locks. The provider must not make one for an object whose destroy has
 * returned.
 */
struct adapter_upcalls {
	/* An armed CQ has a new completion. */
	void (*cq_event)(struct ibv_cq *cq);
	/*
	 * The same for an event that was read from a queue. On a lost device, such an event can
	 * arrive after its CQ's destroy has failed.
	 */
	void (*queued_cq_event)(struct adapter *adapter, struct ibv_cq *cq);
	/*
	 * Returns -ENOENT if the event is for a CQ, QP or SRQ that is not ours.
	 * IBV_EVENT_DEVICE_FATAL marks the device as lost, and promises that it accesses no more
	 * memory. A provider whose destroys fail on a lost device must raise it, because QPs and
	 * MRs then wait for it.
	 */
	int (*async_event)(struct adapter *adapter, const struct ibv_async_event *event);
	/* The device is being removed, but may still be accessing memory. Repeats are harmless. */
	void (*lost)(struct adapter *adapter);
};

/* What a connection manager keeps for a device. The provider's close releases it. */
struct adapter_cm_state {
	void (*release)(struct adapter_cm_state *state);
};

/* An open device. The layer sets the first three fields, and the provider the rest. */
struct adapter {
	const struct provider *provider;
	const struct adapter_upcalls *upcalls;
	/*
	 * The state of the device's object, for ibal_task_init(). Tasks that serve other objects'
	 * teardown need IBAL_TASK_WHILE_CLOSING. All of them have stopped before close.
	 */
	void *object;
	struct ibv_context *context;
	void *private;
	struct ibal_dev_info info;
	_Atomic unsigned traits; /* enum adapter_trait; read when a QP is created */
	/* Its GIDs are on no network, so its QPs link only to others of its kind. */
	bool own_fabric;
	/* A QP's limits, where they are not both the max_sge of query_device; else 0. */
	uint8_t max_send_sge, max_recv_sge;
	struct adapter_cm_state *_Atomic cm_state;
};

/* A device that is present. It gets another id if it leaves and returns. */
struct present_device {
	uint64_t id;
	struct ibal_dev_info info;
};

typedef int present_device_fn(void *arg, const struct present_device *present_device);

/* One watch's part in one provider. The layer sets the first two fields. */
struct provider_watch {
	void *object;		   /* for ibal_task_init(); its tasks have stopped before unwatch */
	struct ibal_task *changed; /* to defer whenever a scan might give a new result */
	struct ibal_task task;
	int fd;
	struct list link;
};

struct provider {
	/* As ibal_dev_list(). */
	int (*list)(struct ibal_dev_info *list, int room);
	/* Calls see for each device, with no lock held, and stops at its first error. */
	int (*scan)(present_device_fn *see, void *arg);
	/* The id that a scan gives this device, for as long as it stays. */
	uint64_t (*identify)(const struct adapter *adapter);
	/* A failure sets error text, and leaves nothing to unwatch. */
	int (*watch)(struct provider_watch *watch);
	void (*unwatch)(struct provider_watch *watch);

	/* close follows even a failed open or adopt, and frees whatever they had set up. */
	int (*open)(struct adapter *adapter, const char *name);
	int (*adopt)(struct adapter *adapter, struct ibv_context *context, bool take_events);
	int (*close)(struct adapter *adapter);

	int (*query_device)(struct adapter *adapter, struct ibv_device_attr *attr);
	int (*query_port)(struct adapter *adapter, uint8_t port, struct ibv_port_attr *attr);
	/* -ENODATA for an empty entry of the table. */
	int (*query_gid)(struct adapter *adapter, uint8_t port, uint32_t index,
			 struct ibv_gid_entry *entry);
	/* Optional, and slow: another port that is active, with its device's name; or 0. */
	uint8_t (*find_active_port)(struct adapter *adapter, uint8_t other_than,
				    char name[IBAL_DEV_NAME_MAX]);

	int (*alloc_pd)(struct adapter *adapter, struct ibv_pd **pd);
	int (*dealloc_pd)(struct ibv_pd *pd);
	int (*reg_mr)(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned access,
		      struct ibv_mr **mr);
	/* Optional. */
	int (*reg_dmabuf_mr)(struct ibv_pd *pd, int fd, uint64_t offset, size_t length,
			     uint64_t iova, unsigned access, struct ibv_mr **mr);
	int (*dereg_mr)(struct ibv_mr *mr);
	/*
	 * Windows of type 2, on a device with IBAL_DEV_INVALIDATE. Posts bind and invalidate them.
	 * A window is freed before the MR and the QP that it is bound to.
	 */
	int (*alloc_mw)(struct ibv_pd *pd, struct ibv_mw **mw);
	int (*dealloc_mw)(struct ibv_mw *mw);

	/*
	 * Optional: a completion channel for one CQ, whose events the layer then reads by itself.
	 * read_channel takes and acknowledges one, and returns 1; or 0 if there is none.
	 */
	int (*open_channel)(struct adapter *adapter, struct ibv_comp_channel **channel);
	int (*read_channel)(struct ibv_comp_channel *channel);
	void (*close_channel)(struct ibv_comp_channel *channel);

	/*
	 * cq_context, srq_context and qp_context are the states of the objects, so a provider can
	 * attach tasks to them; those stop before the destroy. Without a channel, the CQ's events
	 * are upcalls. A CQ's size is in (*cq)->cqe.
	 */
	int (*create_cq)(struct adapter *adapter, int size, int comp_vector,
			 struct ibv_comp_channel *channel, void *cq_context, struct ibv_cq **cq);
	int (*resize_cq)(struct ibv_cq *cq, int size);
	int (*destroy_cq)(struct ibv_cq *cq);
	/* Optional. */
	int (*moderate_cq)(struct ibv_cq *cq, uint16_t count, uint16_t period_us);
	/*
	 * For a CQ that the application will create with create_native, on a libibverbs device:
	 * fills in all attributes but the size, the vector and the context. If domain is not NULL
	 * and a thread domain is available, it stores that, and the attributes are those of an
	 * unlocked CQ.
	 */
	void (*prepare_cq)(struct adapter *adapter, struct ibv_comp_channel *channel,
			   struct ibv_cq_init_attr_ex *attr, struct ibv_td **domain);

	int (*create_srq)(struct ibv_pd *pd, struct ibv_srq_init_attr *attr, struct ibv_srq **srq);
	int (*arm_srq)(struct ibv_srq *srq, uint32_t limit);
	int (*destroy_srq)(struct ibv_srq *srq);

	/* RC, UC or UD, with sq_sig_all = 0. The QP starts in RESET. */
	int (*create_qp)(struct adapter *adapter, struct ibv_pd *pd, struct ibv_qp_init_attr *attr,
			 struct ibv_qp **qp);
	int (*modify_qp)(struct ibv_qp *qp, const struct ibv_qp_attr *attr, int mask);
	int (*query_qp)(struct ibv_qp *qp, struct ibv_qp_attr *attr);
	int (*destroy_qp)(struct ibv_qp *qp);

	int (*create_ah)(struct ibv_pd *pd, const struct ibv_ah_attr *path, struct ibv_ah **ah);
	int (*destroy_ah)(struct ibv_ah *ah);
	/* Attaching twice counts as once. A QP that is attached cannot be destroyed. */
	int (*attach_mcast)(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid);
	int (*detach_mcast)(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid);

	/*
	 * Queues on which the driver takes no lock; a provider has all four of these, or none. An
	 * unlocked CQ is an extended one, and comes with a thread domain, or the call fails and
	 * leaves nothing behind. The layer lets one thread at a time poll the CQ, resize it or
	 * destroy a QP of it. A QP that is created in a parent domain, which dealloc_pd frees, has
	 * the same rule for posts, and shares it with the other send queues of that thread domain.
	 */
	int (*create_unlocked_cq)(struct adapter *adapter, int size, int comp_vector,
				  struct ibv_comp_channel *channel, void *cq_context,
				  struct ibv_cq **cq, struct ibv_td **domain);
	int (*alloc_parent_domain)(struct ibv_pd *pd, struct ibv_td *domain,
				   struct ibv_pd **parent);
	/*
	 * create_qp, in a parent domain, for a QP that is also an ibv_qp_ex. send_ops has a bit for
	 * each opcode that will be posted, by either interface. -EOPNOTSUPP unless ibv_wr_start()
	 * is the faster of them on this device, and leaves the QP's wr_id and wr_flags alone.
	 */
	int (*create_building_qp)(struct adapter *adapter, struct ibv_pd *pd,
				  struct ibv_qp_init_attr *attr, uint64_t send_ops,
				  struct ibv_qp **qp);
	int (*dealloc_td)(struct ibv_td *domain);
};

extern const struct provider ibal__ibverbs_provider;
extern const struct provider ibal__soft_provider;
#define PROVIDER_COUNT 2
extern const struct provider *const ibal__providers[PROVIDER_COUNT];

/* The provider that serves a name: "soft" and "soft:..." are the soft device's. */
const struct provider *ibal__provider_for(const char *name);
const struct provider *ibal__provider_of(const struct ibv_context *context);
int ibal__providers_list(struct ibal_dev_info *list, int room);

static inline void adapter_cq_event(struct adapter *adapter, struct ibv_cq *cq)
{
	adapter->upcalls->cq_event(cq);
}

static inline void adapter_queued_cq_event(struct adapter *adapter, struct ibv_cq *cq)
{
	adapter->upcalls->queued_cq_event(adapter, cq);
}

static inline int adapter_async_event(struct adapter *adapter, const struct ibv_async_event *event)
{
	return adapter->upcalls->async_event(adapter, event);
}

static inline void adapter_lost(struct adapter *adapter)
{
	adapter->upcalls->lost(adapter);
}

static inline void adapter_removed(struct adapter *adapter)
{
	adapter_async_event(adapter,
			    &(struct ibv_async_event){ .event_type = IBV_EVENT_DEVICE_FATAL });
}

#endif
