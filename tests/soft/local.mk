if HAVE_CHECK
check_PROGRAMS += tests/soft/soft
endif

tests_soft_soft_SOURCES = tests/soft/bare.c
tests_soft_soft_SOURCES += tests/soft/processes.c
tests_soft_soft_SOURCES += tests/soft/quirks_of_calls.c
tests_soft_soft_SOURCES += tests/soft/quirks_of_entries.c
tests_soft_soft_SOURCES += tests/soft/relink.c
tests_soft_soft_SOURCES += tests/soft/slow.c
tests_soft_soft_SOURCES += tests/soft/sockets.c
tests_soft_soft_SOURCES += tests/soft/states.c
tests_soft_soft_SOURCES += tests/soft/transfer.c
tests_soft_soft_SOURCES += tests/soft/unreliable.c
tests_soft_soft_LDFLAGS = $(AM_LDFLAGS) -Wl,--wrap=clock_nanosleep,--wrap=listen
tests_soft_soft_LDFLAGS += -Wl,--wrap=ibal__soft_map_send
tests_soft_soft_LDADD = $(support_archive) libibal.a $(test_libs)

check_PROGRAMS += tests/soft/words
tests_soft_words_SOURCES = tests/soft/words.c
