/* The wrappers of libibverbs. library.h describes the tables. */
#include <infiniband/verbs.h>

#include "al/provider/dlopen/dlopen.h"
#include "al/provider/dlopen/library.h"
#include "al/provider/dlopen/names.h"

/* clang-format off */
#define CALLS(X) \
	X("IBVERBS_1.1", void, ibv_ack_async_event, (void)0, (struct ibv_async_event *event), \
	  (event)) \
	X("IBVERBS_1.1", void, ibv_ack_cq_events, (void)0, \
	  (struct ibv_cq *cq, unsigned int nevents), (cq, nevents)) \
	X("IBVERBS_1.1", struct ibv_pd *, ibv_alloc_pd, NULL, (struct ibv_context *context), \
	  (context)) \
	X("IBVERBS_1.1", int, ibv_attach_mcast, ENOSYS, \
	  (struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid), (qp, gid, lid)) \
	X("IBVERBS_1.1", int, ibv_close_device, -1, (struct ibv_context *context), (context)) \
	X("IBVERBS_1.1", struct ibv_ah *, ibv_create_ah, NULL, \
	  (struct ibv_pd *pd, struct ibv_ah_attr *attr), (pd, attr)) \
	X("IBVERBS_1.0", struct ibv_comp_channel *, ibv_create_comp_channel, NULL, \
	  (struct ibv_context *context), (context)) \
	X("IBVERBS_1.1", struct ibv_cq *, ibv_create_cq, NULL, \
	  (struct ibv_context *context, int cqe, void *cq_context, \
	   struct ibv_comp_channel *channel, int comp_vector), \
	  (context, cqe, cq_context, channel, comp_vector)) \
	X("IBVERBS_1.1", struct ibv_qp *, ibv_create_qp, NULL, \
	  (struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr), (pd, qp_init_attr)) \
	X("IBVERBS_1.1", struct ibv_srq *, ibv_create_srq, NULL, \
	  (struct ibv_pd *pd, struct ibv_srq_init_attr *srq_init_attr), (pd, srq_init_attr)) \
	X("IBVERBS_1.1", int, ibv_dealloc_pd, ENOSYS, (struct ibv_pd *pd), (pd)) \
	X("IBVERBS_1.1", int, ibv_dereg_mr, ENOSYS, (struct ibv_mr *mr), (mr)) \
	X("IBVERBS_1.1", int, ibv_destroy_ah, ENOSYS, (struct ibv_ah *ah), (ah)) \
	X("IBVERBS_1.0", int, ibv_destroy_comp_channel, ENOSYS, \
	  (struct ibv_comp_channel *channel), (channel)) \
	X("IBVERBS_1.1", int, ibv_destroy_cq, ENOSYS, (struct ibv_cq *cq), (cq)) \
	X("IBVERBS_1.1", int, ibv_destroy_qp, ENOSYS, (struct ibv_qp *qp), (qp)) \
	X("IBVERBS_1.1", int, ibv_destroy_srq, ENOSYS, (struct ibv_srq *srq), (srq)) \
	X("IBVERBS_1.1", int, ibv_detach_mcast, ENOSYS, \
	  (struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid), (qp, gid, lid)) \
	X("IBVERBS_1.1", void, ibv_free_device_list, (void)0, (struct ibv_device **list), (list)) \
	X("IBVERBS_1.1", int, ibv_get_async_event, -1, \
	  (struct ibv_context *context, struct ibv_async_event *event), (context, event)) \
	X("IBVERBS_1.1", int, ibv_get_cq_event, -1, \
	  (struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context), \
	  (channel, cq, cq_context)) \
	X("IBVERBS_1.1", __be64, ibv_get_device_guid, 0, (struct ibv_device *device), (device)) \
	X("IBVERBS_1.9", int, ibv_get_device_index, -1, (struct ibv_device *device), (device)) \
	X("IBVERBS_1.1", struct ibv_device **, ibv_get_device_list, NULL, (int *num_devices), \
	  (num_devices)) \
	X("IBVERBS_1.1", const char *, ibv_get_device_name, NULL, (struct ibv_device *device), \
	  (device)) \
	X("IBVERBS_1.13", enum ibv_fork_status, ibv_is_fork_initialized, IBV_FORK_DISABLED, \
	  (void), ()) \
	X("IBVERBS_1.1", int, ibv_modify_qp, ENOSYS, \
	  (struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask), (qp, attr, attr_mask)) \
	X("IBVERBS_1.1", int, ibv_modify_srq, ENOSYS, \
	  (struct ibv_srq *srq, struct ibv_srq_attr *srq_attr, int srq_attr_mask), \
	  (srq, srq_attr, srq_attr_mask)) \
	X("IBVERBS_1.1", struct ibv_context *, ibv_open_device, NULL, (struct ibv_device *device), \
	  (device)) \
	X("IBVERBS_1.1", int, ibv_query_device, ENOSYS, \
	  (struct ibv_context *context, struct ibv_device_attr *device_attr), \
	  (context, device_attr)) \
	X("IBVERBS_1.11", int, _ibv_query_gid_ex, ENOSYS, \
	  (struct ibv_context *context, uint32_t port_num, uint32_t gid_index, \
	   struct ibv_gid_entry *entry, uint32_t flags, size_t entry_size), \
	  (context, port_num, gid_index, entry, flags, entry_size)) \
	X("IBVERBS_1.11", ssize_t, _ibv_query_gid_table, -ENOSYS, \
	  (struct ibv_context *context, struct ibv_gid_entry *entries, size_t max_entries, \
	   uint32_t flags, size_t entry_size), (context, entries, max_entries, flags, entry_size)) \
	X("IBVERBS_1.1", int, ibv_query_port, ENOSYS, \
	  (struct ibv_context *context, uint8_t port_num, \
	   struct _compat_ibv_port_attr *port_attr), (context, port_num, port_attr)) \
	X("IBVERBS_1.1", int, ibv_query_qp, ENOSYS, \
	  (struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask, \
	   struct ibv_qp_init_attr *init_attr), (qp, attr, attr_mask, init_attr)) \
	X("IBVERBS_1.12", struct ibv_mr *, ibv_reg_dmabuf_mr, NULL, \
	  (struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access), \
	  (pd, offset, length, iova, fd, access)) \
	X("IBVERBS_1.1", struct ibv_mr *, ibv_reg_mr, NULL, \
	  (struct ibv_pd *pd, void *addr, size_t length, int access), (pd, addr, length, access)) \
	X("IBVERBS_1.8", struct ibv_mr *, ibv_reg_mr_iova2, NULL, \
	  (struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned int access), \
	  (pd, addr, length, iova, access)) \
	X("IBVERBS_1.1", int, ibv_resize_cq, ENOSYS, (struct ibv_cq *cq, int cqe), (cq, cqe))

/* These are also used for the soft device, so they work without loading the library. */
#define TEXTS(X) \
	X("IBVERBS_1.1", const char *, ibv_event_type_str, ibal__event_type_name(event), \
	  (enum ibv_event_type event), (event)) \
	X("IBVERBS_1.1", const char *, ibv_port_state_str, ibal__port_state_name(port_state), \
	  (enum ibv_port_state port_state), (port_state)) \
	X("IBVERBS_1.1", const char *, ibv_wc_status_str, ibal__wc_status_name(status), \
	  (enum ibv_wc_status status), (status))
/* clang-format on */

CALLS(ADDRESS)
TEXTS(ADDRESS)

static const struct symbol symbols[] = { CALLS(SYMBOL) TEXTS(SYMBOL) };
static struct library library = {
	.file = "libibverbs.so.1",
	.symbols = symbols,
	.count = ARRAY_SIZE(symbols),
};

const char *ibal__load_ibverbs(void)
{
	return ibal__library_load(&library);
}

#define CALL(version, ...) WRAPPER(!ibal__load_ibverbs(), __VA_ARGS__)
#define TEXT(version, ...) WRAPPER(load_acquire(&library.loaded), __VA_ARGS__)

CALLS(CALL)
TEXTS(TEXT)
