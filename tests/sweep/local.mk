if HAVE_CHECK
check_PROGRAMS += tests/sweep/sweep
endif

# Each of these needs a wrapper in this folder.
sweep_wrapped = -Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=aligned_alloc,--wrap=strdup \
	-Wl,--wrap=free,--wrap=mmap,--wrap=munmap,--wrap=open_memstream,--wrap=getifaddrs \
	-Wl,--wrap=epoll_create1,--wrap=epoll_ctl,--wrap=eventfd,--wrap=timerfd_create \
	-Wl,--wrap=socket,--wrap=accept4,--wrap=pthread_create,--wrap=pthread_setspecific \
	-Wl,--wrap=ibv_get_device_list,--wrap=ibv_open_device,--wrap=ibv_create_comp_channel \
	-Wl,--wrap=ibv_alloc_pd,--wrap=ibv_reg_mr_iova2,--wrap=ibv_create_cq \
	-Wl,--wrap=ibv_create_srq,--wrap=ibv_create_qp,--wrap=ibv_create_ah,--wrap=ibv_attach_mcast

tests_sweep_sweep_SOURCES = tests/sweep/life.c
tests_sweep_sweep_SOURCES += tests/sweep/creating.c
tests_sweep_sweep_SOURCES += tests/sweep/lives.c
tests_sweep_sweep_SOURCES += tests/sweep/shortage.c
tests_sweep_sweep_SOURCES += tests/sweep/stream.c
tests_sweep_sweep_SOURCES += tests/sweep/wrappers.c
if HAVE_RDMACM
sweep_wrapped += -Wl,--wrap=rdma_create_event_channel,--wrap=rdma_create_id
endif
tests_sweep_sweep_LDADD = $(support_archive) libibal.a $(test_libs) -ldl
tests_sweep_sweep_LDFLAGS = $(sweep_wrapped)
