# One line for each file: lib_sources += al/provider/NAME.c
lib_sources += al/provider/address.c
lib_sources += al/provider/select.c
lib_sources += al/provider/select_cm.c
