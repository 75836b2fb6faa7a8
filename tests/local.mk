support_sources =
unit_sources =
contract_sources =
races_sources =

# Unit and race tests link a second copy of the library, with its test hooks. A sanitizer build is
# never installed, so there one copy with hooks serves everything.
if SANITIZER
AM_CPPFLAGS += -DIBAL_TEST_HOOKS
hooks_archive = libibal.a
else
hooks_archive = tests/libibal-hooks.a
check_LIBRARIES += tests/libibal-hooks.a
endif
hooks_cppflags = $(AM_CPPFLAGS) -DIBAL_TEST_HOOKS
tests_libibal_hooks_a_SOURCES = $(lib_sources)
tests_libibal_hooks_a_CPPFLAGS = $(hooks_cppflags)
tests_libibal_hooks_a_SHORTNAME = hooks

support_archive = tests/support/libsupport.a
test_libs = $(RDMACM_LIBS) $(IBVERBS_LIBS) $(DL_LIBS) $(CHECK_LIBS)

if HAVE_CHECK
check_LIBRARIES += tests/support/libsupport.a
check_PROGRAMS += tests/unit/unit tests/contract/contract tests/races/races
check_PROGRAMS += tests/build/verdicts
endif

tests_support_libsupport_a_SOURCES = $(support_sources)
tests_support_libsupport_a_CPPFLAGS = $(AM_CPPFLAGS) $(CHECK_CFLAGS)
tests_support_libsupport_a_SHORTNAME = t

tests_unit_unit_SOURCES = $(unit_sources)
tests_unit_unit_CPPFLAGS = $(hooks_cppflags) $(ISAL_CFLAGS)
tests_unit_unit_LDADD = $(support_archive) $(hooks_archive) $(test_libs) $(ISAL_LIBS)
tests_unit_unit_SHORTNAME = t

tests_contract_contract_SOURCES = $(contract_sources)
tests_contract_contract_LDADD = $(support_archive) libibal.a $(test_libs)

tests_races_races_SOURCES = $(races_sources)
tests_races_races_CPPFLAGS = $(hooks_cppflags)
tests_races_races_LDADD = $(support_archive) $(hooks_archive) $(test_libs)
tests_races_races_SHORTNAME = t

tests_build_verdicts_SOURCES = tests/build/verdicts.c
tests_build_verdicts_LDADD = $(support_archive) $(CHECK_LIBS)

include tests/support/local.mk
include tests/unit/local.mk
include tests/soft/local.mk
include tests/iwarp/local.mk
include tests/contract/local.mk
include tests/host/local.mk
include tests/nvmf/local.mk
include tests/sweep/local.mk
include tests/unwind/local.mk
include tests/races/local.mk
include tests/stress/local.mk
include tests/fuzz/local.mk
include tests/bench/local.mk
include tests/counting/local.mk
include tests/adapter/local.mk
include tests/mlx5/local.mk
include tests/sim/local.mk
include tests/guest/local.mk
include tests/property/local.mk
include tests/explore/local.mk
include tests/model/local.mk
include tests/api/local.mk
include tests/build/local.mk
include tests/mutants/local.mk

.PHONY: test-programs check-valgrind check-sanitize check-asan check-tsan

test-programs: $(check_PROGRAMS) $(bin_PROGRAMS)
if !HAVE_CHECK
	@echo "the tests need Check: install the package check, then run configure again" >&2; exit 1
endif

run_tests = set -f; CC='$(CC)' CXX='$(CXX)' $(srcdir)/tests/run

check-local: test-programs
	@$(run_tests) $(TEST_MODE) $(RUNS)

# Not "all", which starts a second make that would build the same files at the same time.
check-valgrind: all-am test-programs
	@$(srcdir)/scripts/need valgrind
	@$(run_tests) valgrind $(RUNS)

# One after the other, whatever -j says, and the second even if the first fails.
check-sanitize:
	@$(MAKE) $(AM_MAKEFLAGS) check-asan; status=$$?; \
		$(MAKE) $(AM_MAKEFLAGS) check-tsan && exit $$status

variant_options = CC='$(CC)' CXX='$(CXX)' --with-rdmacm=$(if $(RDMACM_MODULE),yes,no)

check-asan check-tsan:
	@$(srcdir)/scripts/sanitize $(@:check-%=%) $(variant_options)
	@$(MAKE) $(AM_MAKEFLAGS) -C sanitize/$(@:check-%=%) check

clean-local:
	rm -rf test-logs sanitize fuzz callgrind
	rm -rf test-logs sanitize roff sim-root
