/* CQs and QPs on which the driver takes no lock: extended CQs, and thread domains. */
#include "al/provider/ibverbs/ibverbs.h"

int ibal__ibverbs_create_unlocked_cq(struct adapter *adapter, int size, int comp_vector,
				     struct ibv_comp_channel *channel, void *cq_context,
				     struct ibv_cq **cq, struct ibv_td **domain)
{
	struct ibv_cq_init_attr_ex attr = {
		.cqe = (uint32_t)size,
		.cq_context = cq_context,
		.comp_vector = (uint32_t)comp_vector,
	};
	struct ibv_cq_ex *extended;
	struct ibv_td *made;
	int err;

	errno = 0;
	ibal__ibverbs_prepare_cq(adapter, channel, &attr, &made);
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
