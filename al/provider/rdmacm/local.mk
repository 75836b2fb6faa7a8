# One line for each file: lib_sources += al/provider/rdmacm/NAME.c
if HAVE_RDMACM
lib_sources += al/provider/rdmacm/connection.c
lib_sources += al/provider/rdmacm/id.c
lib_sources += al/provider/rdmacm/linger.c
lib_sources += al/provider/rdmacm/listen.c
lib_sources += al/provider/rdmacm/path.c
lib_sources += al/provider/rdmacm/provider.c
endif
