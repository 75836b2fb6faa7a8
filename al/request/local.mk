# One line for each file: lib_sources += al/request/NAME.c
lib_sources += al/request/free_list.c
lib_sources += al/request/ring.c
