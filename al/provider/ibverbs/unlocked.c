/* CQs and QPs on which the driver takes no lock: extended CQs, and thread domains. */
#include "al/provider/ibverbs/ibverbs.h"
#include "complib/util.h"

int ibal__ibverbs_create_unlocked_cq(struct adapter *adapter, int size, int comp_vector,
				     bool notify, void *cq_context, struct ibv_cq **cq,
				     struct ibv_td **domain)
{
	const struct verbs_dev *dev = adapter->private;
	struct ibv_td_init_attr domain_attr = { 0 };
	struct ibv_cq_init_attr_ex attr = {
		.cqe = (uint32_t)size,
		.cq_context = cq_context,
		.channel = notify ? dev->channel : NULL,
		.comp_vector = (uint32_t)comp_vector,
		.wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM | IBV_WC_EX_WITH_QP_NUM,
		.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS,
		.flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED,
	};
	struct ibv_cq_ex *extended;
	struct ibv_td *made;
	int err;

	errno = 0;
	made = ibv_alloc_td(adapter->context, &domain_attr);
	if (!made)
		return verbs_errno();
	extended = ibv_create_cq_ex(adapter->context, &attr);
	if (!extended) {
		err = verbs_errno();
		ibv_dealloc_td(made);
		return err;
	}
	*cq = ibv_cq_ex_to_cq(extended);
	*domain = made;
	return 0;
}

/* For a receive, or a failure. */
static ALWAYS_INLINE void read_the_rest(struct ibv_cq_ex *cq, struct ibv_wc *wc)
{
	wc->qp_num = ibv_wc_read_qp_num(cq);
	if (unlikely(wc->status != IBV_WC_SUCCESS)) {
		wc->vendor_err = ibv_wc_read_vendor_err(cq);
		return;
	}
	wc->opcode = ibv_wc_read_opcode(cq);
	wc->byte_len = ibv_wc_read_byte_len(cq);
	wc->wc_flags = ibv_wc_read_wc_flags(cq);
	if (wc->wc_flags & IBV_WC_WITH_IMM)
		wc->imm_data = ibv_wc_read_imm_data(cq);
	else if (wc->wc_flags & IBV_WC_WITH_INV)
		wc->invalidated_rkey = ibv_wc_read_invalidated_rkey(cq);
	/* Verbs defines these only for datagrams, and each would cost a call. */
	wc->src_qp = 0;
	wc->pkey_index = wc->slid = 0;
	wc->sl = wc->dlid_path_bits = 0;
}

/* ibv_poll_cq() takes the driver's lock even on a single-threaded CQ. */
int ibal__ibverbs_poll_unlocked_cq(struct ibv_cq *native, int room, struct ibv_wc *wc)
{
	struct ibv_cq_ex *cq = (struct ibv_cq_ex *)native;
	const struct ibv_wc *const first = wc, *const end = wc + room;
	struct ibv_poll_cq_attr attr = { 0 };
	int err = ibv_start_poll(cq, &attr);

	if (err)
		return err == ENOENT ? 0 : -EIO;
	do {
		wc->wr_id = cq->wr_id;
		wc->status = cq->status;
		if (unlikely((wc->wr_id & ADAPTER_WR_ID_RECV) | wc->status))
			read_the_rest(cq, wc);
	} while (++wc != end && !(err = ibv_next_poll(cq)));
	ibv_end_poll(cq);
	return likely(err == ENOENT || !err) ? (int)(wc - first) : -EIO;
}

int ibal__ibverbs_alloc_parent_domain(struct ibv_pd *pd, struct ibv_td *domain,
				      struct ibv_pd **parent)
{
	struct ibv_parent_domain_init_attr attr = { .pd = pd, .td = domain };

	errno = 0;
	*parent = ibv_alloc_parent_domain(pd->context, &attr);
	return *parent ? 0 : verbs_errno();
}

int ibal__ibverbs_dealloc_td(struct ibv_td *domain)
{
	return verbs_status(ibv_dealloc_td(domain));
}
