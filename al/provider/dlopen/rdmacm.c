/* The wrappers of librdmacm. library.h describes the table. */
#include <rdma/rdma_cma.h>

#include "al/provider/dlopen/dlopen.h"
#include "al/provider/dlopen/library.h"

/* clang-format off */
#define CALLS(X) \
	X("RDMACM_1.0", int, rdma_accept, -1, \
	  (struct rdma_cm_id *id, struct rdma_conn_param *conn_param), (id, conn_param)) \
	X("RDMACM_1.0", int, rdma_ack_cm_event, -1, (struct rdma_cm_event *event), (event)) \
	X("RDMACM_1.0", int, rdma_bind_addr, -1, (struct rdma_cm_id *id, struct sockaddr *addr), \
	  (id, addr)) \
	X("RDMACM_1.0", int, rdma_connect, -1, \
	  (struct rdma_cm_id *id, struct rdma_conn_param *conn_param), (id, conn_param)) \
	X("RDMACM_1.0", struct rdma_event_channel *, rdma_create_event_channel, NULL, (void), ()) \
	X("RDMACM_1.0", int, rdma_create_id, -1, \
	  (struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context, \
	   enum rdma_port_space ps), (channel, id, context, ps)) \
	X("RDMACM_1.0", void, rdma_destroy_event_channel, (void)0, \
	  (struct rdma_event_channel *channel), (channel)) \
	X("RDMACM_1.0", int, rdma_destroy_id, -1, (struct rdma_cm_id *id), (id)) \
	X("RDMACM_1.0", int, rdma_disconnect, -1, (struct rdma_cm_id *id), (id)) \
	X("RDMACM_1.2", int, rdma_establish, -1, (struct rdma_cm_id *id), (id)) \
	X("RDMACM_1.0", const char *, rdma_event_str, "unknown", (enum rdma_cm_event_type event), \
	  (event)) \
	X("RDMACM_1.0", void, rdma_free_devices, (void)0, (struct ibv_context **list), (list)) \
	X("RDMACM_1.0", int, rdma_get_cm_event, -1, \
	  (struct rdma_event_channel *channel, struct rdma_cm_event **event), (channel, event)) \
	X("RDMACM_1.0", struct ibv_context **, rdma_get_devices, NULL, (int *num_devices), \
	  (num_devices)) \
	X("RDMACM_1.0", __be16, rdma_get_src_port, 0, (struct rdma_cm_id *id), (id)) \
	X("RDMACM_1.2", int, rdma_init_qp_attr, -1, \
	  (struct rdma_cm_id *id, struct ibv_qp_attr *qp_attr, int *qp_attr_mask), \
	  (id, qp_attr, qp_attr_mask)) \
	X("RDMACM_1.0", int, rdma_listen, -1, (struct rdma_cm_id *id, int backlog), (id, backlog)) \
	X("RDMACM_1.0", int, rdma_migrate_id, -1, \
	  (struct rdma_cm_id *id, struct rdma_event_channel *channel), (id, channel)) \
	X("RDMACM_1.0", int, rdma_notify, -1, (struct rdma_cm_id *id, enum ibv_event_type event), \
	  (id, event)) \
	X("RDMACM_1.0", int, rdma_reject, -1, \
	  (struct rdma_cm_id *id, const void *private_data, uint8_t private_data_len), \
	  (id, private_data, private_data_len)) \
	X("RDMACM_1.0", int, rdma_resolve_addr, -1, \
	  (struct rdma_cm_id *id, struct sockaddr *src_addr, struct sockaddr *dst_addr, \
	   int timeout_ms), (id, src_addr, dst_addr, timeout_ms)) \
	X("RDMACM_1.0", int, rdma_resolve_route, -1, (struct rdma_cm_id *id, int timeout_ms), \
	  (id, timeout_ms)) \
	X("RDMACM_1.0", int, rdma_set_option, -1, \
	  (struct rdma_cm_id *id, int level, int optname, void *optval, size_t optlen), \
	  (id, level, optname, optval, optlen))
/* clang-format on */

CALLS(ADDRESS)

static const struct symbol symbols[] = { CALLS(SYMBOL) };
static struct library library = {
	.file = "librdmacm.so.1",
	.symbols = symbols,
	.count = ARRAY_SIZE(symbols),
};

const char *ibal__load_rdmacm(void)
{
	return ibal__library_load(&library);
}

#define CALL(version, ...) WRAPPER(!ibal__load_rdmacm(), __VA_ARGS__)

CALLS(CALL)
