# Each folder lists its files in its own local.mk, one "list += file" to a line, so that git can
# merge additions by union. Internal headers need no listing.

ACLOCAL_AMFLAGS = -I m4
AM_MAKEFLAGS = --no-print-directory

AM_CPPFLAGS = -D_GNU_SOURCE -include config.h -I$(srcdir) -I$(srcdir)/include \
	$(IBVERBS_CFLAGS) $(RDMACM_CFLAGS)
# -fexceptions makes ON_EXIT() work when a callback throws.
# Vectors that are built from two scalars, to save one store, only slow the data path.
AM_CFLAGS = -std=gnu11 -pthread -fPIC -fvisibility=hidden -fexceptions -fno-tree-slp-vectorize \
	-Wall -Wextra $(SANITIZER_FLAGS)
AM_CXXFLAGS = -std=gnu++17 -pthread -Wall -Wextra $(SANITIZER_FLAGS)
# The tools link as a user's program does. Tests may call any function of rdma-core.
tool_ldadd = libibal.a $(USER_LIBS)
LDADD = libibal.a $(RDMACM_LIBS) $(IBVERBS_LIBS)

# Append, never replace: several folders have a qp.o.
ARFLAGS = qc

lib_LIBRARIES = libibal.a
libibal_a_SOURCES = $(lib_sources)

ibaldir = $(includedir)/ibal
pkgconfigdir = $(libdir)/pkgconfig
pkgconfig_DATA = ibal.pc ibal-core.pc
cmakedir = $(libdir)/cmake/ibal
cmake_DATA = cmake/ibal-config.cmake cmake/ibal-config-version.cmake

lib_sources =
ibal_HEADERS =
bin_PROGRAMS =
check_PROGRAMS =
check_LIBRARIES =
EXTRA_PROGRAMS =
CLEANFILES = $(EXTRA_PROGRAMS)
EXTRA_DIST = CONTRIBUTING.md

include include/local.mk
include complib/local.mk
include al/core/local.mk
include al/request/local.mk
include al/verbs/local.mk
include al/cm/local.mk
include al/provider/local.mk
include al/provider/dlopen/local.mk
include al/provider/ibverbs/local.mk
include al/provider/rdmacm/local.mk
include al/provider/soft/local.mk
include al/provider/soft/iwarp/local.mk
include al/provider/soft/remote/local.mk
include al/pool/local.mk
include al/stream/local.mk
include tools/local.mk
include tests/local.mk
include examples/local.mk
include examples/kv/local.mk
include examples/tutorial/local.mk
include examples/nvmf/local.mk
include docs/local.mk

lint_cppflags = -D_GNU_SOURCE -include $(abs_builddir)/config.h -I. -Iinclude \
	$(IBVERBS_CFLAGS) $(RDMACM_CFLAGS)
lint_test_cppflags = $(CHECK_CFLAGS) $(GOBJECT_CFLAGS) $(ISAL_CFLAGS) $(URCU_CFLAGS) $(UV_CFLAGS) \
	-idirafter /usr/include/infiniband

.PHONY: lint
lint: config.h $(if $(FILES),,$(libibal_a_OBJECTS))
	@$(if $(FILES),:,$(srcdir)/scripts/link-cycles $(libibal_a_OBJECTS))
	@CC='$(CC)' LINT_CPPFLAGS='$(lint_cppflags)' LINT_TEST_CPPFLAGS='$(lint_test_cppflags)' \
		$(srcdir)/scripts/lint $(FILES)

# Headers, scripts and pages are shipped without being listed.
dist-hook: dist-man
	to=$$(cd $(distdir) && pwd) && cd $(srcdir) && \
		scripts/sources | xargs -d '\n' cp -pn --parents -t "$$to"
