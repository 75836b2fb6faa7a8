if HAVE_SIM
if HAVE_CHECK
if HAVE_RDMACM
check_PROGRAMS += tests/sim/sim
endif
endif
endif

# Plain verbs programs: they use nothing of libibal.a.
tests_sim_sim_SOURCES = tests/sim/cm.c
tests_sim_sim_SOURCES += tests/sim/commands.c
tests_sim_sim_SOURCES += tests/sim/host.c
tests_sim_sim_SOURCES += tests/sim/verbs.c
tests_sim_sim_LDADD = $(support_archive) $(test_libs)

.PHONY: check-sim
check-sim: all-am tests/contract/contract
	@$(srcdir)/scripts/need setpriv:util-linux ibv_devinfo:ibverbs-utils rping:rdmacm-utils \
		ib_send_bw:perftest qperf fio
	@rm -rf sim-root && $(MAKE) $(AM_MAKEFLAGS) -s install DESTDIR='$(abs_builddir)/sim-root' >/dev/null
	@export INSTALLED_BINDIR='$(bindir)'; $(run_tests) sim $(RUNS)
