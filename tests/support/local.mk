# Linked into every test program, as an archive: only what a program uses is pulled in.
support_sources += tests/support/runner.c
support_sources += tests/support/test.c
support_sources += tests/support/rig.c
support_sources += tests/support/rig_bytes.c
support_sources += tests/support/rig_join.c
support_sources += tests/support/rig_objects.c
support_sources += tests/support/rig_qp.c
support_sources += tests/support/stock.c
