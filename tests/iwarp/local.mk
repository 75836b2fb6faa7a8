if HAVE_CHECK
check_PROGRAMS += tests/iwarp/iwarp
endif

tests_iwarp_iwarp_SOURCES = tests/contract/cm_rig.c
tests_iwarp_iwarp_SOURCES += tests/iwarp/bad_frames.c
tests_iwarp_iwarp_SOURCES += tests/iwarp/capture.c
tests_iwarp_iwarp_SOURCES += tests/iwarp/corruption.c
tests_iwarp_iwarp_SOURCES += tests/iwarp/handshake.c
tests_iwarp_iwarp_SOURCES += tests/iwarp/idle_memory.c
tests_iwarp_iwarp_SOURCES += tests/iwarp/late_loop.c
tests_iwarp_iwarp_SOURCES += tests/iwarp/peer.c
tests_iwarp_iwarp_SOURCES += tests/iwarp/polling.c
tests_iwarp_iwarp_SOURCES += tests/iwarp/relay.c
tests_iwarp_iwarp_SOURCES += tests/iwarp/requests.c
tests_iwarp_iwarp_SOURCES += tests/iwarp/stalls.c
tests_iwarp_iwarp_SOURCES += tests/iwarp/stream.c
tests_iwarp_iwarp_LDADD = $(support_archive) libibal.a $(test_libs)
