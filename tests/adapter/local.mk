# The libibverbs provider on the stand-in, for what only a hardware adapter does.
if HAVE_CHECK
check_PROGRAMS += tests/adapter/adapter tests/adapter/vendors
endif

tests_adapter_adapter_SOURCES = $(standin_sources) tests/bench/die.c tests/contract/common.c
tests_adapter_adapter_SOURCES += tests/adapter/fields.c
tests_adapter_adapter_SOURCES += tests/adapter/mishaps.c
tests_adapter_adapter_LDADD = $(support_archive) libibal.a $(test_libs)
tests_adapter_adapter_LDFLAGS = -Wl,--wrap=ibv_get_cq_event,--wrap=ibv_ack_cq_events \
	-Wl,--wrap=ibv_destroy_cq,--wrap=ibv_resize_cq,--wrap=ibv_dereg_mr,--wrap=ibv_dealloc_pd

tests_adapter_vendors_SOURCES = $(standin_sources) tests/bench/die.c tests/contract/common.c
tests_adapter_vendors_SOURCES += tests/adapter/vendors.c
tests_adapter_vendors_LDADD = $(support_archive) libibal.a $(test_libs)
tests_adapter_vendors_LDFLAGS = -Wl,--wrap=ibv_query_device,--wrap=ibv_query_port \
	-Wl,--wrap=_ibv_query_gid_ex,--wrap=ibv_create_cq,--wrap=ibv_resize_cq,--wrap=ibv_create_srq \
	-Wl,--wrap=ibv_create_qp,--wrap=ibv_modify_qp,--wrap=ibv_destroy_qp
