# One line for each target: NAME for tests/fuzz/NAME.c, then any further sources, joined by "+".
fuzz_targets = connection+tests/fuzz/connection_seeds.c+tests/soft/bare.c
fuzz_targets += mpa
fuzz_targets += qp_addr
fuzz_targets += rdmap
fuzz_targets += remote+tests/soft/bare.c
fuzz_targets += stream

FUZZ_CC = clang
FUZZ_SECONDS = 5

.PHONY: check-fuzz

check-fuzz: config.h
	@$(srcdir)/scripts/need $(FUZZ_CC)
	@$(MAKE) $(AM_MAKEFLAGS) -f $(srcdir)/tests/fuzz/build.mk srcdir='$(srcdir)' \
		CC='$(FUZZ_CC)' includes='$(AM_CPPFLAGS)' libs='$(RDMACM_LIBS) $(IBVERBS_LIBS)' \
		lib_sources='$(lib_sources)' targets='$(fuzz_targets)'
	@set -f; FUZZ_SECONDS='$(FUZZ_SECONDS)' $(srcdir)/tests/fuzz/run '$(fuzz_targets)' $(RUNS)
