# One line for each file: lib_sources += al/provider/ibverbs/NAME.c
lib_sources += al/provider/ibverbs/dev.c
lib_sources += al/provider/ibverbs/events.c
lib_sources += al/provider/ibverbs/mlx5.c
lib_sources += al/provider/ibverbs/objects.c
lib_sources += al/provider/ibverbs/uevents.c
lib_sources += al/provider/ibverbs/vendors.c
lib_sources += al/provider/ibverbs/unlocked.c
