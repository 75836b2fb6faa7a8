# One line for each file: lib_sources += al/cm/NAME.c
lib_sources += al/cm/conn.c
lib_sources += al/cm/connreq.c
lib_sources += al/cm/find.c
lib_sources += al/cm/listener.c
lib_sources += al/cm/connect.c
