# One line for each file: lib_sources += al/provider/dlopen/NAME.c
if DLOPEN
lib_sources += al/provider/dlopen/ibverbs.c
lib_sources += al/provider/dlopen/library.c
lib_sources += al/provider/dlopen/names.c
if HAVE_RDMACM
lib_sources += al/provider/dlopen/rdmacm.c
endif
endif
