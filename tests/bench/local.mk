bench_frame = tests/bench/die.c tests/bench/main.c tests/bench/process.c tests/bench/report.c
bench_frame += tests/bench/neighbour.c tests/bench/timing.c
bench_frame += tests/bench/raw.c tests/bench/station.c
standin_sources = tests/bench/standin_device.c tests/bench/standin_queue.c
bench_sources = $(bench_frame) $(standin_sources)
bench_guest_sources = $(bench_frame)

# One line for each group of rows (see bench.h), in the order of the report.
bench_sources += tests/bench/hold.c
bench_sources += tests/bench/hold_glib.c tests/bench/hold_urcu.c tests/bench/hold_weak_ptr.cc
bench_sources += tests/bench/growth.c
bench_sources += tests/bench/crowd.c
bench_sources += tests/bench/closing.c
bench_sources += tests/bench/listener.c
bench_sources += tests/bench/teardown.c
bench_sources += tests/bench/bystanders.c
bench_sources += tests/bench/crc32c.c
bench_sources += tests/bench/stream.c tests/bench/stream_tcp.c
bench_sources += tests/bench/iwarp.c
if HAVE_SIM
bench_sources += tests/bench/sim.c
bench_tools = ibal-sim
endif

# Likewise, the rows that need a device of the kernel's. A file may be in both lists.
# Streams come first: they fork, and a child cannot use a context that librdmacm opened before.
bench_guest_sources += tests/bench/stream.c tests/bench/stream_rsockets.c
bench_guest_sources += tests/bench/device.c tests/bench/wire_fabric.c tests/bench/wire_verbs.c

EXTRA_PROGRAMS += tests/bench/bench tests/bench/guest
tests_bench_bench_SOURCES = $(bench_sources)
tests_bench_bench_CPPFLAGS = $(AM_CPPFLAGS) $(ISAL_CFLAGS) $(GOBJECT_CFLAGS) $(URCU_CFLAGS)
tests_bench_bench_LDADD = $(LDADD) $(ISAL_LIBS) $(GOBJECT_LIBS) $(URCU_LIBS)
tests_bench_bench_SHORTNAME = b

tests_bench_guest_SOURCES = $(bench_guest_sources)
tests_bench_guest_CPPFLAGS = $(AM_CPPFLAGS) $(FABRIC_CFLAGS)
tests_bench_guest_LDADD = $(LDADD) $(FABRIC_LIBS)
tests_bench_guest_SHORTNAME = g

# The rows on the mlx5 model, and the same traffic for a profiler. They need no peer.
EXTRA_PROGRAMS += tests/bench/rate tests/bench/rounds
tests_bench_rate_SOURCES = $(bench_frame) tests/bench/trial.c tests/bench/rate.c
tests_bench_rate_LDADD = $(LDADD) -ldl
tests_bench_rounds_SOURCES = tests/bench/die.c tests/bench/raw.c tests/bench/station.c
tests_bench_rounds_SOURCES += tests/bench/timing.c tests/bench/trial.c tests/bench/rounds.c
tests_bench_rounds_LDADD = $(LDADD) -ldl

.PHONY: bench bench-rate bench-program bench-host bench-guest bench-page
.PHONY: instructions check-instructions update-instructions
CLEANFILES += bench-rate.json bench.json bench-guest.json

# One after the other, whatever -j says. ROWS may name the rows of either program, or of both.
has_rows = (set -f; tests/bench/$(1) --list $(ROWS) >/dev/null 2>&1)

bench: tests/bench/rate bench-program
	@! $(call has_rows,rate) || $(MAKE) $(AM_MAKEFLAGS) bench-rate
	@$(call has_rows,rate) && ! $(call has_rows,bench) || $(MAKE) $(AM_MAKEFLAGS) bench-host

bench-rate: tests/bench/rate tests/mlx5/model.so
	@set -f; $(srcdir)/tests/mlx5/run tests/bench/rate --json bench-rate.json $(ROWS)

instructions check-instructions update-instructions: tests/bench/rounds tests/mlx5/model.so

counted_build = BUILD="$$($(CC) -dumpmachine), compiler $$(echo __VERSION__ | $(CC) -E -P -xc - | \
	tr -d '"'), $(strip $(CPPFLAGS) $(CFLAGS) $(SANITIZER_FLAGS)), libibverbs $$($(PKG_CONFIG) \
	--modversion libibverbs)"; export BUILD

instructions:
	@set -f; $(srcdir)/tests/bench/instructions $(ROWS)

check-instructions:
	@$(counted_build); $(run_tests) instructions

update-instructions:
	@$(counted_build); $(srcdir)/tests/bench/instructions.sh --update

bench-program:
	@test -n '$(ISAL_LIBS)' && test -n '$(GOBJECT_LIBS)' && test -n '$(URCU_LIBS)' || { \
		echo "the benchmark needs its peers: install libisal-dev, libglib2.0-dev" \
			"and liburcu-dev, then run configure again" >&2; exit 1; }
	@$(MAKE) $(AM_MAKEFLAGS) tests/bench/bench $(bench_tools)

bench-host: bench-program
	@set -f; tests/bench/bench --json bench.json $(ROWS)

bench-guest:
	@test -n '$(FABRIC_LIBS)' && test -n '$(RDMACM_MODULE)' || { \
		echo "the benchmark needs its peers: install libfabric-dev and librdmacm-dev," \
			"then run configure again" >&2; exit 1; }
	@$(MAKE) $(AM_MAKEFLAGS) tests/bench/guest
	@set -f; GUEST_PARALLEL=1 $(srcdir)/tests/guest/run tests/bench/guest \
		--device rxe0 --address 192.0.2.1 \
		--json bench-guest.json $(ROWS)

# With every row. GUEST=no leaves the guest's figures as they are.
with_guest = $(filter-out no,$(or $(GUEST),yes))

bench-page:
	@$(srcdir)/scripts/need python3
	@$(MAKE) $(AM_MAKEFLAGS) update-instructions
	@$(MAKE) $(AM_MAKEFLAGS) bench ROWS=
	@test -z '$(with_guest)' || $(MAKE) $(AM_MAKEFLAGS) bench-guest ROWS=
	$(srcdir)/tests/bench/page $(srcdir)/docs/performance.md \
		$(srcdir)/tests/bench/instructions.txt bench-rate.json bench.json \
		$(if $(with_guest),bench-guest.json)
