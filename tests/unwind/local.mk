if HAVE_CHECK
check_PROGRAMS += tests/unwind/unwind
endif

tests_unwind_unwind_SOURCES = tests/unwind/callbacks.cc
tests_unwind_unwind_SOURCES += tests/unwind/core.cc tests/unwind/fabric.cc
tests_unwind_unwind_SOURCES += tests/unwind/listener.cc tests/unwind/natives.cc
tests_unwind_unwind_LDADD = $(support_archive) libibal.a $(test_libs)
