# One line for each file of scenarios.
explore_scenarios = tests/explore/scenarios/stage.c
explore_scenarios += tests/explore/scenarios/planted.c
explore_scenarios += tests/explore/scenarios/gate.c
explore_scenarios += tests/explore/scenarios/graph.c
explore_scenarios += tests/explore/scenarios/dispatch.c
explore_scenarios += tests/explore/scenarios/fabric.c
explore_scenarios += tests/explore/scenarios/srq_mode.c
explore_scenarios += tests/explore/scenarios/request.c
explore_scenarios += tests/explore/scenarios/delivery.c
explore_scenarios += tests/explore/scenarios/posting.c
explore_scenarios += tests/explore/scenarios/bias.c
explore_scenarios += tests/explore/scenarios/keys.c
explore_scenarios += tests/explore/scenarios/window.c
explore_scenarios += tests/explore/scenarios/arrival.c
explore_scenarios += tests/explore/scenarios/lending.c
explore_scenarios += tests/explore/scenarios/silent.c
explore_scenarios += tests/explore/scenarios/datagram.c
explore_scenarios += tests/explore/scenarios/pool.c
explore_scenarios += tests/explore/scenarios/listener.c
explore_scenarios += tests/explore/scenarios/connecting.c
explore_scenarios += tests/explore/scenarios/stream.c
explore_scenarios += tests/explore/scenarios/medley.c

explore_runtime = tests/explore/runtime/access.c
explore_runtime += tests/explore/runtime/calls.c
explore_runtime += tests/explore/runtime/file.c
explore_runtime += tests/explore/runtime/heap.c
explore_runtime += tests/explore/runtime/main.c
explore_runtime += tests/explore/runtime/order.c
explore_runtime += tests/explore/runtime/report.c
explore_runtime += tests/explore/runtime/sched.c
explore_runtime += tests/explore/runtime/search.c
explore_runtime += tests/explore/runtime/shadow.c
explore_runtime += tests/explore/runtime/socket.c
explore_runtime += tests/explore/runtime/threads.c
explore_runtime += tests/explore/runtime/world.c

# libgcc has a wrapper of its own for pthread_create(), which the linker would prefer to ours.
explore_cflags = -std=gnu11 -fPIC -Wall -Wextra -U_FORTIFY_SOURCE -Dpthread_create=explore_spawn

# The library as it is shipped, but calling out at each access. Tail calls would hide their callers.
EXTRA_LIBRARIES = tests/explore/libwatched.a
CLEANFILES += tests/explore/libwatched.a
tests_explore_libwatched_a_SOURCES = $(lib_sources) tests/explore/inline_pin.c
tests_explore_libwatched_a_CFLAGS = $(explore_cflags) -fvisibility=hidden -fsanitize=thread \
	-fno-builtin -fno-optimize-sibling-calls -w
tests_explore_libwatched_a_SHORTNAME = watched

EXTRA_PROGRAMS += tests/explore/world.so tests/explore/explore
tests_explore_world_so_SOURCES = $(explore_scenarios)
tests_explore_world_so_CFLAGS = $(explore_cflags) -fno-optimize-sibling-calls
tests_explore_world_so_LDFLAGS = -shared -Wl,-soname,world.so,-z,relro,-z,now @tests/explore/wraps
tests_explore_world_so_LDADD = tests/explore/libwatched.a $(RDMACM_LIBS) $(IBVERBS_LIBS)
tests_explore_world_so_DEPENDENCIES = tests/explore/libwatched.a tests/explore/wraps
tests_explore_world_so_SHORTNAME = x

CLEANFILES += tests/explore/wraps
tests/explore/wraps: $(explore_runtime)
	$(AM_V_GEN)$(MKDIR_P) tests/explore && (cd $(srcdir) && cat $(explore_runtime)) | \
		grep -o '__wrap_[a-z0-9_]\+' | sed 's/^__wrap_/-Wl,--wrap=/' | sort -u >$@

tests_explore_explore_SOURCES = $(explore_runtime)
tests_explore_explore_CFLAGS = $(explore_cflags)
tests_explore_explore_LDFLAGS = -Wl,--no-as-needed,-rpath,'$$ORIGIN'
tests_explore_explore_LDADD = tests/explore/world.so
tests_explore_explore_SHORTNAME = x

.PHONY: check-explore

check-explore: tests/explore/explore$(EXEEXT)
	@$(run_tests) explore explore
	@grep ' scenarios held' test-logs/explore/explore.log
