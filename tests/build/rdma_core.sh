#!/bin/bash
# Releases of rdma-core other than the one that is installed. "make check-rdma-core" runs this.
. "${srcdir:?}/tests/support/test.sh"

unset MAKEFLAGS MAKELEVEL

# From a copy, since configure refuses a source folder that has itself been configured.
configure() {
	mkdir "$tmp/src" "$tmp/build"
	cd "$srcdir"
	scripts/sources | xargs -d '\n' cp -pr --parents -t "$tmp/src" \
		Makefile.am Makefile.in aclocal.m4 build-aux configure configure.ac m4 ./*.h.in ./*.pc.in
	cd "$tmp/build"
	../src/configure --quiet --disable-maintainer-mode --disable-dependency-tracking "$@"
}

configure_refuses_a_release_that_is_too_old_and_names_the_oldest() {
	mkdir "$tmp/old"
	printf '%s\n' 'Name: libibverbs' 'Description: old' 'Version: 1.12.34.0' \
		>"$tmp/old/libibverbs.pc"
	if configure PKG_CONFIG_PATH="$tmp/old" 2>"$tmp/error"; then
		fail "configure accepted rdma-core 34"
	fi
	grep 'rdma-core 35 or later' "$tmp/error" || fail "$(<"$tmp/error")"
	grep -q 'rdma-core 35 or later' "$srcdir/README"
}

the_contract_suite_passes_with_the_newest_release() {
	local prefix=$tmp/conda

	command -v micromamba >/dev/null || skip "micromamba is missing, which installs that release"
	micromamba create -q -y --no-rc --override-channels -c conda-forge -p "$prefix" rdma-core
	configure PKG_CONFIG_PATH="$prefix/lib/pkgconfig" LDFLAGS="-Wl,-rpath,$prefix/lib" \
		CFLAGS='-O0 -Werror' || fail "configure failed"
	make -s -j"$(nproc)" tests/contract/contract tests/mlx5/model.so
	ldd tests/contract/contract | grep "libibverbs.* => $prefix/"
	TEST_MODE=check "$srcdir/tests/mlx5/contract.sh" | tee "$tmp/out"
	# Without a device of that release's libmlx5, no test would have passed.
	grep -q '^PASS: ' "$tmp/out"
}

run_tests configure_refuses_a_release_that_is_too_old_and_names_the_oldest \
	the_contract_suite_passes_with_the_newest_release
