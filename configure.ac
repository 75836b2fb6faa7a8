AC_PREREQ([2.69])
AC_INIT([libibal], m4_esyscmd_s([awk '/^.define IBAL_VERSION_.* [0-9]/ { v = v dot $3; dot = "." }
	END { print v }' include/ibal/version.h]))
AC_CONFIG_SRCDIR([ibal.pc.in])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_MACRO_DIR([m4])
AC_CONFIG_HEADERS([config.h])
AM_INIT_AUTOMAKE([1.14 foreign subdir-objects tar-ustar -Wall -Wno-portability])
AM_SILENT_RULES([yes])
AM_MAINTAINER_MODE([enable])

AC_PROG_CC
AC_PROG_CXX
AC_PROG_RANLIB
AC_CHECK_TOOL([AR], [ar], [ar])
PKG_PROG_PKG_CONFIG

# ibv_query_gid_ex came with rdma-core 32 and ibv_is_fork_initialized with 35, whose libibverbs has
# the version 1.13.35.
AC_SUBST([IBVERBS_MODULE], ['libibverbs >= 1.13.35'])
IBAL_REQUIRE_LIBRARY([IBVERBS], [$IBVERBS_MODULE], [libibverbs-dev of rdma-core 35 or later])
AC_SEARCH_LIBS([dlopen], [dl])
IBAL_WITH_RDMACM
IBAL_DLOPEN
IBAL_SANITIZER
IBAL_SIM

# Only tests, examples and benchmarks use these.
IBAL_OPTIONAL_LIBRARY([CHECK], [check])
IBAL_OPTIONAL_LIBRARY([FABRIC], [libfabric])
IBAL_OPTIONAL_LIBRARY([GOBJECT], [gobject-2.0])
IBAL_OPTIONAL_LIBRARY([ISAL], [libisal])
IBAL_OPTIONAL_LIBRARY([URCU], [liburcu-memb])
IBAL_OPTIONAL_LIBRARY([UV], [libuv])

AC_SUBST([CONFIGURE_DEPENDENCIES], ['$(top_srcdir)/include/ibal/version.h'])
AC_CACHE_CHECK([for __builtin_thread_pointer], [ibal_cv_thread_pointer],
	[AC_LINK_IFELSE([AC_LANG_PROGRAM([], [[return !__builtin_thread_pointer();]])],
		[ibal_cv_thread_pointer=yes], [ibal_cv_thread_pointer=no])])
AS_IF([test "$ibal_cv_thread_pointer" = yes],
	[AC_DEFINE([HAVE_THREAD_POINTER], [1], [The compiler has __builtin_thread_pointer.])])

AC_CONFIG_FILES([Makefile ibal.pc ibal-core.pc])
AC_CONFIG_FILES([cmake/ibal-config.cmake cmake/ibal-config-version.cmake])
AC_OUTPUT
