/*
 * All that the library knows of particular adapters. Each fact is from the driver's source, in
 * rdma-core or in the kernel, and docs/adapters.md gives the reasons. EFA needs no row.
 */
#include "al/provider/ibverbs/ibverbs.h"
#include "complib/util.h"

static const struct vendor vendors[] = {
	{
		.id = 0x02c9, /* mlx4 and mlx5 */
		.create_qp = ibal__mlx5_create_qp,
	},
	{
		.id = 0x14e4, /* bnxt_re */
		.traits = ADAPTER_NO_RESIZE,
		/* The kernel offers type 2 windows, but rdma-core has no IBV_WR_LOCAL_INV. */
		.false_features = IBAL_DEV_INVALIDATE,
	},
	{
		.id = 0x8086, /* irdma */
		.traits = ADAPTER_SHORT_POLLS | ADAPTER_ORD_AS_RESPONDER_RESOURCES |
			  ADAPTER_NO_REQUEST_DEPTHS,
	},
	{
		.id = 0x1425, /* cxgb4 */
		.traits = ADAPTER_EINVAL_WHEN_CLOSED | ADAPTER_DESTROY_EXCLUDES_POLL |
			  ADAPTER_DESTROY_AWAITS_CLOSE | ADAPTER_ORD_AS_INITIATOR_DEPTH,
	},
	{
		.id = 0x1ded, /* erdma */
		.traits = ADAPTER_DESTROY_EXCLUDES_POLL,
		.max_send_sge = 6,
		.max_recv_sge = 1,
	},
	{
		.id = 0xffffff, /* rxe */
		.traits = ADAPTER_SRQ_IN_ORDER | ADAPTER_ENDLESS_RETRIES,
	},
	{
		.id = 0x626d74, /* siw: "bmt" in ASCII */
		.traits = ADAPTER_UNORDERED | ADAPTER_DOUBLES | ADAPTER_NO_LAST_WQE |
			  ADAPTER_NEEDS_SGE | ADAPTER_NO_SOLICITED | ADAPTER_NO_FENCED_READ |
			  ADAPTER_SIGPIPE | ADAPTER_INV_KEY_IN_RKEY |
			  ADAPTER_ORD_AS_RESPONDER_RESOURCES | ADAPTER_IGNORES_IOVA,
		/*
		 * Its driver takes the mapping offset 0x90000 for "none", and so fails to create
		 * whichever queue the kernel puts there. An idle CQ of 1 MiB covers that offset.
		 */
		.spacer_cq_size = 32768,
	},
};

const struct vendor *ibal__ibverbs_vendor(uint32_t id)
{
	static const struct vendor no_quirks;

	for (size_t i = 0; i < ARRAY_SIZE(vendors); i++)
		if (vendors[i].id == id)
			return &vendors[i];
	return &no_quirks;
}
