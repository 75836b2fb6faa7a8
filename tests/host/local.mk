# "host" runs anywhere. "late_removal" runs under ibal-sim. The others need a real device, so only
# the guest's jobs run them.
if HAVE_CHECK
check_PROGRAMS += tests/host/host
if HAVE_RDMACM
check_PROGRAMS += tests/host/verbs tests/host/sigpipe tests/host/cm_mishaps tests/host/late_removal
endif
endif

tests_host_host_SOURCES = tests/contract/common.c
tests_host_host_SOURCES += tests/host/adopt_memory.c
tests_host_host_SOURCES += tests/host/idle.c
tests_host_host_SOURCES += tests/host/loss.c
tests_host_host_SOURCES += tests/host/lost.c
tests_host_host_SOURCES += tests/host/misbehaving.c
tests_host_host_SOURCES += tests/host/srq_kills.c
tests_host_host_LDADD = $(support_archive) libibal.a $(test_libs)

tests_host_verbs_SOURCES = tests/contract/cm_rig.c tests/contract/common.c
tests_host_verbs_SOURCES += tests/host/adopt.c
tests_host_verbs_SOURCES += tests/host/hotplug.c
tests_host_verbs_SOURCES += tests/host/lost.c
tests_host_verbs_SOURCES += tests/host/own_cm.c
tests_host_verbs_SOURCES += tests/host/removal.c
tests_host_verbs_SOURCES += tests/host/stack.c
tests_host_verbs_LDADD = $(support_archive) libibal.a $(test_libs)
tests_host_verbs_LDFLAGS = -Wl,--wrap=ibv_get_cq_event,--wrap=ibv_get_async_event \
	-Wl,--wrap=ibv_destroy_qp,--wrap=ibv_destroy_cq,--wrap=ibv_dereg_mr,--wrap=ibv_dealloc_pd

tests_host_sigpipe_SOURCES = tests/contract/cm_rig.c tests/host/sigpipe.c
tests_host_sigpipe_LDADD = $(support_archive) libibal.a $(test_libs)
tests_host_sigpipe_LDFLAGS = -Wl,--wrap=ibv_modify_qp,--wrap=ibv_destroy_qp,--wrap=rdma_accept \
	-Wl,--wrap=rdma_reject,--wrap=rdma_disconnect,--wrap=rdma_destroy_id

tests_host_cm_mishaps_SOURCES = tests/contract/cm_rig.c tests/contract/common.c
tests_host_cm_mishaps_SOURCES += tests/host/cm_mishaps.c tests/host/failover.c
tests_host_cm_mishaps_LDADD = $(support_archive) libibal.a $(test_libs)
tests_host_cm_mishaps_LDFLAGS = -Wl,--wrap=ibv_query_device,--wrap=ibv_modify_qp \
	-Wl,--wrap=ibv_destroy_qp,--wrap=rdma_establish,--wrap=rdma_disconnect \
	-Wl,--wrap=rdma_get_cm_event,--wrap=rdma_init_qp_attr,--wrap=rdma_notify

tests_host_late_removal_SOURCES = tests/contract/cm_rig.c tests/host/late_removal.c
tests_host_late_removal_LDADD = $(support_archive) libibal.a $(test_libs)
tests_host_late_removal_LDFLAGS = -Wl,--wrap=ibv_get_device_index,--wrap=rdma_listen \
	-Wl,--wrap=rdma_get_cm_event,--wrap=rdma_ack_cm_event
