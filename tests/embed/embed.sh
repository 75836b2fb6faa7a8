#!/bin/bash
# Installs into a temporary folder, and uses that copy as a stranger would.
. "${srcdir:?}/tests/support/test.sh"

unset MAKEFLAGS MAKELEVEL
here=$srcdir/tests/embed
read -ra cc <<<"${CC:-cc} -Wall -Wextra -Werror"
read -ra cxx <<<"${CXX:-c++} -Wall -Wextra -Werror"

root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
make -s install DESTDIR="$root" || exit
modules=$(find "$root" -name pkgconfig)
sed -i "s|=/|=$root/|" "$modules"/*.pc
export PKG_CONFIG_PATH=$modules:${PKG_CONFIG_PATH-}
archive=$(find "$root" -name libibal.a)
read -ra cflags < <(pkg-config --cflags ibal)
read -ra flags < <(pkg-config --cflags --libs ibal)

make_builds_a_program_through_pkg_config() {
	make -C "$tmp" -f "$here/user.mk" VPATH="$here"
	[ "$("$tmp/main")" = exchanged ]
}

cmake_builds_a_program_through_pkg_config() {
	need cmake cmake
	cmake -S "$here" -B "$tmp"
	cmake --build "$tmp"
	[ "$("$tmp/main")" = exchanged ]
}

a_cxx_program_gets_its_callbacks() {
	"${cxx[@]}" -std=c++11 -o "$tmp/cxx" "$here/cxx.cc" "${flags[@]}"
	"$tmp/cxx"
	"${cxx[@]}" -O2 -static-libgcc -static-libstdc++ -o "$tmp/cxx" "$here/cxx.cc" "${flags[@]}"
	"$tmp/cxx"
}

a_c_program_needs_no_unwinder() {
	"${cc[@]}" -o "$tmp/main" "$here"/{main,exchange}.c "${flags[@]}"
	readelf -d "$tmp/main" >"$tmp/needed"
	grep -q libibverbs "$tmp/needed"
	! grep libgcc_s "$tmp/needed" || fail "it needs libgcc_s"
}

# With the whole archive, so that every object is shown to be position-independent.
build_plugin() {
	"${cc[@]}" -pthread -o "$tmp/host" "$here/host.c" -ldl
	"${cc[@]}" -shared -fPIC -fvisibility=hidden -Wl,-z,defs,-z,text -o "$tmp/one.so" \
		"$here"/{plugin,exchange}.c \
		-Wl,--whole-archive "$archive" -Wl,--no-whole-archive "${flags[@]}"
}

a_plugin_is_used_on_several_threads_and_unloaded() {
	build_plugin
	"$tmp/host" "$tmp/one.so"
}

two_plugins_each_have_their_own_copy() {
	build_plugin
	cp "$tmp/one.so" "$tmp/two.so"
	"$tmp/host" "$tmp/one.so" "$tmp/two.so"
}

all_of_it_links_beside_all_of_libosmcomp() {
	[ -d /usr/include/infiniband/complib ] || skip "install the package libopensm-dev"
	"${cc[@]}" -isystem /usr/include/infiniband -o "$tmp/both" "$here"/{opensm,exchange}.c \
		-Wl,--whole-archive "$archive" -l:libosmcomp.a -Wl,--no-whole-archive "${flags[@]}"
	"$tmp/both"
}

the_core_needs_no_libibverbs() {
	read -ra flags < <(pkg-config --cflags --libs ibal-core)
	[[ ${flags[*]} != *-libverbs* && ${flags[*]} != *-lrdmacm* ]]
	"${cc[@]}" -MD -MF "$tmp/headers" -o "$tmp/core" "$here/core.c" "${flags[@]}"
	[[ $(<"$tmp/headers") != *infiniband/* ]]
	[ "$("$tmp/core")" = "$(pkg-config --modversion ibal-core)" ]
}

a_program_that_never_connects_needs_no_librdmacm() {
	read -ra flags < <(pkg-config --libs ibal-core libibverbs)
	"${cc[@]}" "${cflags[@]}" -o "$tmp/main" "$here"/{main,exchange}.c "${flags[@]}"
	[ "$("$tmp/main")" = exchanged ]
}

every_header_is_installed() {
	diff -r "$srcdir/include/ibal" "$(pkg-config --variable=includedir ibal)/ibal"
}

uninstall_leaves_no_file() {
	make -s uninstall DESTDIR="$root"
	if find "$root" ! -type d | grep .; then
		fail "those files were left"
	fi
}

run_tests make_builds_a_program_through_pkg_config cmake_builds_a_program_through_pkg_config \
	a_cxx_program_gets_its_callbacks \
	a_c_program_needs_no_unwinder a_plugin_is_used_on_several_threads_and_unloaded \
	two_plugins_each_have_their_own_copy all_of_it_links_beside_all_of_libosmcomp \
	the_core_needs_no_libibverbs a_program_that_never_connects_needs_no_librdmacm \
	every_header_is_installed uninstall_leaves_no_file
