# One line for each file: lib_sources += al/pool/NAME.c
lib_sources += al/pool/pool.c
