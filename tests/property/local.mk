if HAVE_CHECK
check_PROGRAMS += tests/property/property
endif
tests_property_property_SOURCES = tests/property/game.c
tests_property_property_SOURCES += tests/property/objects.c
tests_property_property_SOURCES += tests/property/ledger.c
tests_property_property_SOURCES += tests/property/requests.c
tests_property_property_SOURCES += tests/property/ring.c
tests_property_property_SOURCES += tests/property/free_list.c
tests_property_property_LDADD = $(support_archive) libibal.a $(test_libs)
