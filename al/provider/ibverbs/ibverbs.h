/* Real devices, through libibverbs. */
#ifndef AL_PROVIDER_IBVERBS_IBVERBS_H
#define AL_PROVIDER_IBVERBS_IBVERBS_H

#include <errno.h>

#include "al/provider/provider.h"
#include "complib/list.h"

/* adapter->private */
struct verbs_dev {
	const struct vendor *vendor;
	bool adopted;
	/* async_fd is the application's, so its blocking mode must be restored */
	bool async_was_blocking;
	struct ibv_comp_channel *channel;
	struct ibv_cq *spacer;
	struct ibal_task completions, async;
	const struct ibv_context *read_context; /* set while it is among the readers of events */
	struct list reader;
};

/* In place of ibv_create_qp(). send_ops is 0, or as for create_building_qp in struct provider. */
typedef struct ibv_qp *vendor_create_qp_fn(struct ibv_pd *pd, struct ibv_qp_init_attr *attr,
					   uint64_t send_ops);

/* How one vendor's adapters differ from what they report, and from the specification. */
struct vendor {
	/* matched by vendor_id, because an administrator can rename a device */
	uint32_t id;
	unsigned traits;		    /* enum adapter_trait */
	unsigned false_features;	    /* enum ibal_dev_feature: reported, but not usable */
	uint8_t max_send_sge, max_recv_sge; /* as in struct adapter */
	int spacer_cq_size;		    /* of an idle CQ that must be made first, or 0 */
	vendor_create_qp_fn *create_qp;	    /* or NULL */
};

/* For a call that returned NULL. Some drivers forget to set errno, so clear it beforehand. */
static inline int verbs_errno(void)
{
	return errno > 0 ? -errno : -EIO;
}

/* Drivers report a failure as errno, as -errno, or as -1 with errno set. */
static inline int verbs_status(int result)
{
	if (result == -1)
		return verbs_errno();
	return result > 0 ? -result : result;
}

/* vendors.c; an unknown vendor_id gives a row of zeros. */
const struct vendor *ibal__ibverbs_vendor(uint32_t id);

/* mlx5.c */
vendor_create_qp_fn ibal__mlx5_create_qp;

/* events.c */
int ibal__ibverbs_events_start(struct adapter *adapter, bool take_async);
void ibal__ibverbs_events_stop(struct adapter *adapter);
int ibal__ibverbs_open_channel(struct adapter *adapter, struct ibv_comp_channel **channel);
int ibal__ibverbs_read_channel(struct ibv_comp_channel *channel);
void ibal__ibverbs_close_channel(struct ibv_comp_channel *channel);
/* Bracket the destroy of a CQ, QP or SRQ, to exclude the reading of events where that is needed. */
bool ibal__ibverbs_guard(void);
void ibal__ibverbs_unguard(bool guarded);
/*
 * Returns a destroy's result, restoring the EIO that libibverbs can be configured to hide. Clear
 * errno before the destroy.
 */
int ibal__ibverbs_unmask(struct ibv_context *context, int err);

/* uevents.c */
int ibal__ibverbs_watch(struct provider_watch *watch);
void ibal__ibverbs_unwatch(struct provider_watch *watch);
/* Called when a device is being removed. It is NULL until the process uses librdmacm, if ever. */
extern void (*_Atomic ibal__after_removal)(void);

/* objects.c */
int ibal__ibverbs_alloc_pd(struct adapter *adapter, struct ibv_pd **pd);
int ibal__ibverbs_dealloc_pd(struct ibv_pd *pd);
int ibal__ibverbs_reg_mr(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
			 unsigned access, struct ibv_mr **mr);
int ibal__ibverbs_reg_dmabuf_mr(struct ibv_pd *pd, int fd, uint64_t offset, size_t length,
				uint64_t iova, unsigned access, struct ibv_mr **mr);
int ibal__ibverbs_dereg_mr(struct ibv_mr *mr);
int ibal__ibverbs_alloc_mw(struct ibv_pd *pd, struct ibv_mw **mw);
int ibal__ibverbs_dealloc_mw(struct ibv_mw *mw);
int ibal__ibverbs_create_cq(struct adapter *adapter, int size, int comp_vector,
			    struct ibv_comp_channel *channel, void *cq_context, struct ibv_cq **cq);
void ibal__ibverbs_prepare_cq(struct adapter *adapter, struct ibv_comp_channel *channel,
			      struct ibv_cq_init_attr_ex *attr, struct ibv_td **domain);
int ibal__ibverbs_moderate_cq(struct ibv_cq *cq, uint16_t count, uint16_t period_us);
int ibal__ibverbs_resize_cq(struct ibv_cq *cq, int size);
int ibal__ibverbs_destroy_cq(struct ibv_cq *cq);
int ibal__ibverbs_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr,
			     struct ibv_srq **srq);
int ibal__ibverbs_arm_srq(struct ibv_srq *srq, uint32_t limit);
int ibal__ibverbs_destroy_srq(struct ibv_srq *srq);
int ibal__ibverbs_create_qp(struct adapter *adapter, struct ibv_pd *pd,
			    struct ibv_qp_init_attr *attr, struct ibv_qp **qp);
int ibal__ibverbs_create_building_qp(struct adapter *adapter, struct ibv_pd *pd,
				     struct ibv_qp_init_attr *attr, uint64_t send_ops,
				     struct ibv_qp **qp);
int ibal__ibverbs_modify_qp(struct ibv_qp *qp, const struct ibv_qp_attr *attr, int mask);
int ibal__ibverbs_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr);
int ibal__ibverbs_destroy_qp(struct ibv_qp *qp);
int ibal__ibverbs_create_ah(struct ibv_pd *pd, const struct ibv_ah_attr *path, struct ibv_ah **ah);
int ibal__ibverbs_destroy_ah(struct ibv_ah *ah);
int ibal__ibverbs_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid);
int ibal__ibverbs_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid);

/* unlocked.c */
int ibal__ibverbs_create_unlocked_cq(struct adapter *adapter, int size, int comp_vector,
				     struct ibv_comp_channel *channel, void *cq_context,
				     struct ibv_cq **cq, struct ibv_td **domain);
int ibal__ibverbs_alloc_parent_domain(struct ibv_pd *pd, struct ibv_td *domain,
				      struct ibv_pd **parent);
int ibal__ibverbs_dealloc_td(struct ibv_td *domain);

#endif
