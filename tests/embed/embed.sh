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

# The copy is not where configure was told, so this also shows that it can be moved.
cmake_builds_programs_through_find_package_and_pkg_config() {
	need cmake cmake
	cmake -S "$here" -B "$tmp" -DCMAKE_PREFIX_PATH="$(pkg-config --variable=prefix ibal)"
	cmake --build "$tmp"
	[ "$("$tmp/main")" = exchanged ]
	[ "$("$tmp/by_pkg_config")" = exchanged ]
	"$tmp/core"
	[[ $(<"$tmp/CMakeFiles/core.dir/link.txt") != *-libverbs* ]]
}

# suits VERSION: what find_package(ibal VERSION) makes of the installed copy.
suits() {
	rm -f "$tmp/CMakeCache.txt"
	printf '%s\n' 'cmake_minimum_required(VERSION 3.19)' 'project(user NONE)' \
		"find_package(ibal $1 REQUIRED)" 'find_package(ibal REQUIRED)' >"$tmp/CMakeLists.txt"
	cmake -S "$tmp" -B "$tmp" -Dibal_DIR="${archive%/*}/cmake/ibal"
}

find_package_takes_this_version_or_an_earlier_one() {
	local version wanted

	need cmake cmake
	version=$(pkg-config --modversion ibal)
	for wanted in 1.0 "$version EXACT" "1.0...$version"; do
		suits "$wanted"
	done
	for wanted in "$version.1" "0.9 EXACT" "0.9...<$version" 0.8...0.9; do
		! suits "$wanted" || fail "$version is taken for $wanted"
	done
}

cxx_owners_destroy_and_cxx_holds_let_go() {
	"${cxx[@]}" -std=c++17 -o "$tmp/owners" "$here/owners.cc" "${flags[@]}"
	"$tmp/owners"
}

a_service_places_its_thread_and_changes_the_log_level_from_a_timer() {
	"${cc[@]}" -D_GNU_SOURCE -o "$tmp/service" "$here/service.c" "${flags[@]}"
	"$tmp/service" >"$tmp/out"
	diff - "$tmp/out" <<-END
		tick 1 on rdma-0, which may use 1 CPU
		tick 2 on rdma-0, which may use 1 CPU
		log: service "demo": tick 2
	END
}

a_loop_sleeps_on_a_cq_and_traces_one_qp() {
	"${cc[@]}" -o "$tmp/loop" "$here/loop.c" "${flags[@]}"
	"$tmp/loop" >"$tmp/out"
	[ "$(grep -c '^log: qp "watched"' "$tmp/out")" = 2 ]
	[ "$(grep -vc watched "$tmp/out")" = 1 ]
	grep -qx '2 writes are back' "$tmp/out"
}

a_program_has_a_probe_for_each_destroy_state() {
	local state

	"${cc[@]}" -E -x c -include sys/sdt.h /dev/null >/dev/null ||
		skip "install the package systemtap-sdt-dev"
	"${cc[@]}" -o "$tmp/core" "$here/core.c" "${flags[@]}"
	readelf -n "$tmp/core" | awk '$1 == "Provider:" { provider = $2 } $1 == "Name:" { name = $2 }
		$1 == "Arguments:" { print provider ":" name, NF - 1 }' >"$tmp/probes"
	for state in new live closing teardown dead; do
		grep -qx "ibal:$state 3" "$tmp/probes" || fail "no probe $state with three arguments"
	done
	"${cc[@]}" -o "$tmp/main" "$here"/{main,exchange}.c "${flags[@]}"
	readelf -n "$tmp/main" >"$tmp/probes"
	grep -q 'Name: post$' "$tmp/probes"
	grep -q 'Name: completion$' "$tmp/probes"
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
	grep -q "libc\.so" "$tmp/needed"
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

a_target_gets_a_command_and_its_aligned_data_in_memory_of_its_own() {
	local line

	"${cc[@]}" -o "$tmp/capsules" "$srcdir/examples/capsules.c" "${flags[@]}"
	IBAL_DEVICE=soft "$tmp/capsules" >"$tmp/out"
	for line in 'NUMA node -1' 'GID 0: fd' 'has no CQ moderation' 'serves 4 reads' \
		'write "block zero" from offset 0' '"target": connected to 127.0.0.1:' \
		'ended: destroyed by this end (peer: 127.0.0.1:'; do
		grep -qF "$line" "$tmp/out" || fail "no \"$line\" in: $(<"$tmp/out")"
	done
}

a_qp_made_by_mlx5dv_receives_into_a_dmabuf() {
	"${cc[@]}" -o "$tmp/gpu" "$srcdir/examples/gpu_memory.c" "${flags[@]}" -lmlx5 -libverbs
	[ "$("$srcdir/tests/mlx5/run" "$tmp/gpu")" = "hello, GPU" ]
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

run_tests make_builds_a_program_through_pkg_config \
	cmake_builds_programs_through_find_package_and_pkg_config \
	find_package_takes_this_version_or_an_earlier_one \
	a_cxx_program_gets_its_callbacks cxx_owners_destroy_and_cxx_holds_let_go \
	a_service_places_its_thread_and_changes_the_log_level_from_a_timer \
	a_program_has_a_probe_for_each_destroy_state \
	a_c_program_needs_no_unwinder a_plugin_is_used_on_several_threads_and_unloaded \
	two_plugins_each_have_their_own_copy all_of_it_links_beside_all_of_libosmcomp \
	the_core_needs_no_libibverbs a_program_that_never_connects_needs_no_librdmacm \
	a_target_gets_a_command_and_its_aligned_data_in_memory_of_its_own \
	a_qp_made_by_mlx5dv_receives_into_a_dmabuf \
	a_loop_sleeps_on_a_cq_and_traces_one_qp \
	every_header_is_installed uninstall_leaves_no_file
