/* The control path of each verbs object, with one convention for errors. */
#include "al/provider/ibverbs/ibverbs.h"
#include "complib/sigpipe.h"

#define QUERIED                                                                                    \
	(IBV_QP_STATE | IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT | \
	 IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |      \
	 IBV_QP_RQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER | IBV_QP_SQ_PSN |          \
	 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_CAP | IBV_QP_DEST_QPN)

int ibal__ibverbs_alloc_pd(struct adapter *adapter, struct ibv_pd **pd)
{
	errno = 0;
	*pd = ibv_alloc_pd(adapter->context);
	return *pd ? 0 : verbs_errno();
}

int ibal__ibverbs_dealloc_pd(struct ibv_pd *pd)
{
	return verbs_status(ibv_dealloc_pd(pd));
}

int ibal__ibverbs_reg_mr(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
			 unsigned access, struct ibv_mr **mr)
{
	errno = 0;
	*mr = ibv_reg_mr_iova2(pd, addr, length, iova, access);
	return *mr ? 0 : verbs_errno();
}

int ibal__ibverbs_reg_dmabuf_mr(struct ibv_pd *pd, int fd, uint64_t offset, size_t length,
				uint64_t iova, unsigned access, struct ibv_mr **mr)
{
	errno = 0;
	*mr = ibv_reg_dmabuf_mr(pd, offset, length, iova, fd, (int)access);
	if (*mr)
		return 0;
	/* The kernel lacks this ioctl, or all of them. */
	return errno == EPROTONOSUPPORT || errno == ENOTTY ? -EOPNOTSUPP : verbs_errno();
}

int ibal__ibverbs_dereg_mr(struct ibv_mr *mr)
{
	struct ibv_context *context = mr->context;

	errno = 0;
	return ibal__ibverbs_unmask(context, verbs_status(ibv_dereg_mr(mr)));
}

int ibal__ibverbs_alloc_mw(struct ibv_pd *pd, struct ibv_mw **mw)
{
	errno = 0;
	*mw = ibv_alloc_mw(pd, IBV_MW_TYPE_2);
	return *mw ? 0 : verbs_errno();
}

int ibal__ibverbs_dealloc_mw(struct ibv_mw *mw)
{
	return verbs_status(ibv_dealloc_mw(mw));
}

int ibal__ibverbs_create_cq(struct adapter *adapter, int size, int comp_vector,
			    struct ibv_comp_channel *channel, void *cq_context, struct ibv_cq **cq)
{
	const struct verbs_dev *dev = adapter->private;

	errno = 0;
	*cq = ibv_create_cq(adapter->context, size, cq_context, channel ? channel : dev->channel,
			    comp_vector);
	return *cq ? 0 : verbs_errno();
}

void ibal__ibverbs_prepare_cq(struct adapter *adapter, struct ibv_comp_channel *channel,
			      struct ibv_cq_init_attr_ex *attr, struct ibv_td **domain)
{
	const struct verbs_dev *dev = adapter->private;

	attr->channel = channel ? channel : dev->channel;
	attr->wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM | IBV_WC_EX_WITH_QP_NUM;
	if (domain)
		*domain = ibv_alloc_td(adapter->context, &(struct ibv_td_init_attr){ 0 });
	if (domain && *domain) {
		attr->comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS;
		attr->flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED;
	}
}

int ibal__ibverbs_moderate_cq(struct ibv_cq *cq, uint16_t count, uint16_t period_us)
{
	struct ibv_modify_cq_attr attr = { IBV_CQ_ATTR_MODERATE, { count, period_us } };

	return verbs_status(ibv_modify_cq(cq, &attr));
}

int ibal__ibverbs_resize_cq(struct ibv_cq *cq, int size)
{
	return verbs_status(ibv_resize_cq(cq, size));
}

int ibal__ibverbs_destroy_cq(struct ibv_cq *cq)
{
	bool guarded = ibal__ibverbs_guard();
	int err = verbs_status(ibv_destroy_cq(cq));

	ibal__ibverbs_unguard(guarded);
	return err;
}

int ibal__ibverbs_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr,
			     struct ibv_srq **srq)
{
	errno = 0;
	*srq = ibv_create_srq(pd, attr);
	return *srq ? 0 : verbs_errno();
}

int ibal__ibverbs_arm_srq(struct ibv_srq *srq, uint32_t limit)
{
	struct ibv_srq_attr attr = { .srq_limit = limit };

	return verbs_status(ibv_modify_srq(srq, &attr, IBV_SRQ_LIMIT));
}

int ibal__ibverbs_destroy_srq(struct ibv_srq *srq)
{
	bool guarded = ibal__ibverbs_guard();
	int err = verbs_status(ibv_destroy_srq(srq));

	ibal__ibverbs_unguard(guarded);
	return err;
}

int ibal__ibverbs_create_qp(struct adapter *adapter, struct ibv_pd *pd,
			    struct ibv_qp_init_attr *attr, struct ibv_qp **qp)
{
	const struct verbs_dev *dev = adapter->private;

	errno = 0;
	*qp = dev->vendor->create_qp ? dev->vendor->create_qp(pd, attr, 0)
				     : ibv_create_qp(pd, attr);
	return *qp ? 0 : verbs_errno();
}

int ibal__ibverbs_create_building_qp(struct adapter *adapter, struct ibv_pd *pd,
				     struct ibv_qp_init_attr *attr, uint64_t send_ops,
				     struct ibv_qp **qp)
{
	const struct verbs_dev *dev = adapter->private;

	if (!dev->vendor->create_qp)
		return -EOPNOTSUPP;
	*qp = dev->vendor->create_qp(pd, attr, send_ops);
	return *qp ? 0 : verbs_errno();
}

/* When siw stops a QP it may send the peer a Terminate, which can raise SIGPIPE. */
static struct sigpipe_shield shield_for(const struct ibv_qp *qp)
{
	return ibal__sigpipe_raise_shield(qp->context->device->transport_type ==
					  IBV_TRANSPORT_IWARP);
}

int ibal__ibverbs_modify_qp(struct ibv_qp *qp, const struct ibv_qp_attr *attr, int mask)
{
	const struct sigpipe_shield shield = shield_for(qp);
	struct ibv_qp_attr copy = *attr;
	int err = verbs_status(ibv_modify_qp(qp, &copy, mask));

	ibal__sigpipe_lower_shield(shield);
	return err;
}

int ibal__ibverbs_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr)
{
	const int qkey = qp->qp_type == IBV_QPT_UD ? IBV_QP_QKEY : 0;
	struct ibv_qp_init_attr unused;

	*attr = (struct ibv_qp_attr){ 0 };
	return verbs_status(ibv_query_qp(qp, attr, QUERIED | qkey, &unused));
}

int ibal__ibverbs_destroy_qp(struct ibv_qp *qp)
{
	const struct sigpipe_shield shield = shield_for(qp);
	bool guarded = ibal__ibverbs_guard();
	struct ibv_context *context = qp->context;
	int err;

	errno = 0;
	err = ibal__ibverbs_unmask(context, verbs_status(ibv_destroy_qp(qp)));
	ibal__ibverbs_unguard(guarded);
	ibal__sigpipe_lower_shield(shield);
	return err;
}

int ibal__ibverbs_create_ah(struct ibv_pd *pd, const struct ibv_ah_attr *path, struct ibv_ah **ah)
{
	struct ibv_ah_attr copy = *path;

	errno = 0;
	*ah = ibv_create_ah(pd, &copy);
	return *ah ? 0 : verbs_errno();
}

int ibal__ibverbs_destroy_ah(struct ibv_ah *ah)
{
	return verbs_status(ibv_destroy_ah(ah));
}

int ibal__ibverbs_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
	return verbs_status(ibv_attach_mcast(qp, gid, lid));
}

int ibal__ibverbs_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
	return verbs_status(ibv_detach_mcast(qp, gid, lid));
}
