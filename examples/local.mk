# Examples link the release archive. The file "runs" says how the test targets run them.

check_PROGRAMS += examples/per-core
examples_per_core_SOURCES = examples/per_core.c

if HAVE_UV
check_PROGRAMS += examples/libuv-loop
endif
examples_libuv_loop_SOURCES = examples/libuv_loop.c
examples_libuv_loop_CPPFLAGS = $(AM_CPPFLAGS) $(UV_CFLAGS)
examples_libuv_loop_LDADD = $(LDADD) $(UV_LIBS)
check_PROGRAMS += examples/hello
examples_hello_SOURCES = examples/hello.c
check_PROGRAMS += examples/two-processes
examples_two_processes_SOURCES = examples/two_processes.c
check_PROGRAMS += examples/ud-pingpong
examples_ud_pingpong_SOURCES = examples/ud_pingpong.c
