# The model is preloaded into shells and sanitized programs alike, so it has no sanitizer itself.
# Without builtins, each memmove() is a call that a sanitizer can intercept.
check_PROGRAMS += tests/mlx5/model.so
tests_mlx5_model_so_CFLAGS = -std=gnu11 -pthread -fPIC -fvisibility=hidden -Wall -Wextra \
	-fno-builtin-memmove -fno-strict-aliasing -U_FORTIFY_SOURCE
tests_mlx5_model_so_LDFLAGS = -shared
tests_mlx5_model_so_LDADD = -ldl
tests_mlx5_model_so_SHORTNAME = m

tests_mlx5_model_so_SOURCES = tests/mlx5/model/adapter.c
tests_mlx5_model_so_SOURCES += tests/mlx5/model/cq.c
tests_mlx5_model_so_SOURCES += tests/mlx5/model/driver.c
tests_mlx5_model_so_SOURCES += tests/mlx5/model/event.c
tests_mlx5_model_so_SOURCES += tests/mlx5/model/libc.c
tests_mlx5_model_so_SOURCES += tests/mlx5/model/memory.c
tests_mlx5_model_so_SOURCES += tests/mlx5/model/object.c
tests_mlx5_model_so_SOURCES += tests/mlx5/model/qp.c
tests_mlx5_model_so_SOURCES += tests/mlx5/model/transport.c
tests_mlx5_model_so_SOURCES += tests/mlx5/model/tsan.c

if HAVE_CHECK
check_PROGRAMS += tests/mlx5/mlx5
endif

tests_mlx5_mlx5_SOURCES = tests/contract/common.c tests/host/lost.c
tests_mlx5_mlx5_SOURCES += tests/mlx5/atomics.c
tests_mlx5_mlx5_SOURCES += tests/mlx5/features.c
tests_mlx5_mlx5_SOURCES += tests/mlx5/fidelity.c
tests_mlx5_mlx5_SOURCES += tests/mlx5/invalidation.c
tests_mlx5_mlx5_SOURCES += tests/mlx5/removal.c
tests_mlx5_mlx5_SOURCES += tests/mlx5/shared_receives.c
tests_mlx5_mlx5_SOURCES += tests/mlx5/slow_removal.c
tests_mlx5_mlx5_SOURCES += tests/mlx5/unlocked.c
tests_mlx5_mlx5_LDADD = $(support_archive) libibal.a $(test_libs) -lmlx5 -ldl
