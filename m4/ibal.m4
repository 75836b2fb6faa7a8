# IBAL_REQUIRE_LIBRARY(PREFIX, MODULE, DEBIAN-PACKAGE, [ADVICE])
# Sets PREFIX_CFLAGS and PREFIX_LIBS, or stops and names the package.
AC_DEFUN([IBAL_REQUIRE_LIBRARY],
	[PKG_CHECK_MODULES([$1], [$2], [],
		[AC_MSG_ERROR([pkg-config cannot find $2: install $3 and pkg-config$4])])])

# IBAL_OPTIONAL_LIBRARY(PREFIX, MODULE)
# Sets PREFIX_CFLAGS, PREFIX_LIBS, and HAVE_PREFIX as a define and as a conditional.
AC_DEFUN([IBAL_OPTIONAL_LIBRARY],
	[PKG_CHECK_MODULES([$1], [$2],
		[have_$1=yes
		 AC_DEFINE([HAVE_$1], [1], [Define if $2 is installed.])],
		[have_$1=no])
	 AM_CONDITIONAL([HAVE_$1], [test "$have_$1" = yes])])

# IBAL_WITH_RDMACM
# Leaving librdmacm out takes a flag, so that nobody loses connections by accident.
AC_DEFUN([IBAL_WITH_RDMACM],
	[AC_ARG_WITH([rdmacm],
		[AS_HELP_STRING([--without-rdmacm],
			[build without librdmacm: verbs devices cannot connect by address])],
		[], [with_rdmacm=yes])
	 AS_IF([test "$with_rdmacm" != no],
		[IBAL_REQUIRE_LIBRARY([RDMACM], [librdmacm], [librdmacm-dev],
			[, or pass --without-rdmacm])
		 AC_DEFINE([HAVE_RDMACM], [1], [Define to connect verbs devices through librdmacm.])
		 AC_SUBST([RDMACM_MODULE], [librdmacm])])
	 AM_CONDITIONAL([HAVE_RDMACM], [test "$with_rdmacm" != no])])

# IBAL_DLOPEN
# Sets what a program needs beside the archive: USER_LIBS, or for pkg-config PC_REQUIRES and
# PC_CFLAGS.
AC_DEFUN([IBAL_DLOPEN],
	[AC_ARG_ENABLE([dlopen],
		[AS_HELP_STRING([--enable-dlopen],
			[load libibverbs and librdmacm at first use, so that programs start without them])],
		[], [enable_dlopen=no])
	 AS_CASE([$enable_dlopen],
		[yes], [AC_DEFINE([ENABLE_DLOPEN], [1], [Define to load rdma-core at first use.])
			PC_CFLAGS="$IBVERBS_CFLAGS"],
		[no], [USER_LIBS="$RDMACM_LIBS $IBVERBS_LIBS"
			PC_REQUIRES="$IBVERBS_MODULE $RDMACM_MODULE"],
		[AC_MSG_ERROR([--enable-dlopen takes yes or no, not $enable_dlopen])])
	 AC_SUBST([USER_LIBS])
	 AC_SUBST([PC_REQUIRES])
	 AC_SUBST([PC_CFLAGS])
	 AM_CONDITIONAL([DLOPEN], [test "$enable_dlopen" = yes])])

# IBAL_SIM
# ibal-sim speaks the interface that rxe has had since Linux 5.16, and needs no such kernel to run.
AC_DEFUN([IBAL_SIM],
	[AC_CHECK_MEMBER([struct rxe_create_ah_resp.ah_num], [have_sim=yes],
		[AC_MSG_WARN([ibal-sim is left out: it needs the headers of Linux 5.16 or later])],
		[[#include <netinet/in.h>
		  #include <rdma/rdma_user_rxe.h>]])
	 AM_CONDITIONAL([HAVE_SIM], [test "$have_sim" = yes])])

# IBAL_SANITIZER
AC_DEFUN([IBAL_SANITIZER],
	[AC_ARG_ENABLE([sanitizer],
		[AS_HELP_STRING([--enable-sanitizer=asan|tsan|coverage],
			[a build for testing only, with a sanitizer or line counts, and the test hooks])],
		[], [enable_sanitizer=no])
	 AS_CASE([$enable_sanitizer],
		[asan], [SANITIZER_FLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer"],
		[tsan], [SANITIZER_FLAGS="-fsanitize=thread"],
		[coverage], [SANITIZER_FLAGS="--coverage -fprofile-update=atomic -fprofile-abs-path"],
		[no], [SANITIZER_FLAGS=],
		[AC_MSG_ERROR([--enable-sanitizer takes asan, tsan or coverage, not $enable_sanitizer])])
	 AC_SUBST([SANITIZER_FLAGS])
	 AC_SUBST([TEST_MODE], [`test "$enable_sanitizer" = no && echo check || echo "$enable_sanitizer"`])
	 AM_CONDITIONAL([SANITIZER], [test "$enable_sanitizer" != no])])
