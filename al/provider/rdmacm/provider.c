/* The cm_provider table for librdmacm. */
#include "al/provider/rdmacm/rdmacm.h"

/* What the InfiniBand CM's messages have room for, less rdma_cm's own header in a request. */
static const size_t ib_private_data[] = {
	[CM_CONNECT] = 56,
	[CM_ACCEPT] = 196,
	[CM_REJECT] = 148,
};

/* rdma_cm takes 255 bytes, but siw silently loses a message with more than about this. */
#define IWARP_PRIVATE_DATA 248

static size_t max_private_data(const struct adapter *adapter, enum cm_message message)
{
	if (adapter->info.transport == IBV_TRANSPORT_IWARP)
		return IWARP_PRIVATE_DATA;
	return ib_private_data[message];
}

/* The kernel reports only complete requests. */
static int read_request(struct cm_request *request)
{
	(void)request;
	return 0;
}

static void drop(struct cm_request *request)
{
	ibal__rdmacm_reject(request, NULL);
}

const struct cm_provider ibal__rdmacm_provider = {
	.max_private_data = max_private_data,
	.listen = ibal__rdmacm_listen,
	.take = ibal__rdmacm_take,
	.refresh = ibal__rdmacm_refresh,
	.unlisten = ibal__rdmacm_unlisten,
	.read_request = read_request,
	.read_depths = ibal__rdmacm_read_depths,
	.reject = ibal__rdmacm_reject,
	.drop = drop,
	.connect = ibal__rdmacm_connect,
	.accept = ibal__rdmacm_accept,
	.heard_peer = ibal__rdmacm_heard_peer,
	.hang_up = ibal__rdmacm_hang_up,
	.close = ibal__rdmacm_close,
	.has_input = ibal__rdmacm_has_input,
};
