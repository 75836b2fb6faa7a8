#!/bin/bash
# One build of the tarball with --enable-dlopen, installed, on machines with and without rdma-core.
. "${srcdir:?}/tests/support/test.sh"

unset MAKEFLAGS MAKELEVEL CC CXX IBAL_DEVICE
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
tar -C "$root" -xf "${TARBALL:?}" || exit
cd "$root"/libibal-* || exit
bin=$root/prefix/bin
export PKG_CONFIG_PATH=$root/prefix/lib/pkgconfig:${PKG_CONFIG_PATH-}

# without LIBRARY COMMAND...
without() {
	LD_AUDIT=$root/hide.so HIDDEN=$1 "${@:2}"
}

# build PROGRAM [LIBRARY...]
build() {
	local flags

	read -ra flags < <(pkg-config --cflags --libs ibal)
	gcc -Wall -Wextra -Werror -o "$1" tests/embed/{anywhere,exchange}.c -Wl,--no-as-needed \
		"${flags[@]}" "${@:2}"
}

# says TEXT: the last command's output has it.
says() {
	grep -qF -- "$1" "$tmp/out" || fail "\"$1\" is not in: $(<"$tmp/out")"
}

it_builds_and_installs() {
	./configure --enable-dlopen --prefix="$root/prefix" CC=gcc CFLAGS='-O0 -Werror' ||
		fail "configure failed"
	make -j2 install
	make -j2 tests/contract/contract tests/mlx5/model.so
	gcc -D_GNU_SOURCE -shared -fPIC -o "$root/hide.so" tests/build/hide.c
	build "$root/anywhere"
}

no_tool_or_users_program_links_rdma_core() {
	readelf -d "$bin"/* "$root/anywhere" >"$tmp/out"
	pkg-config --static --libs ibal >>"$tmp/out"
	grep -v '^#' "$root/prefix/lib/cmake/ibal/ibal-config.cmake" >>"$tmp/out"
	says libc.so
	! grep -E 'ibverbs|rdmacm' "$tmp/out" || fail "those name rdma-core"
}

without_libibverbs_a_program_runs_soft_and_says_why_there_is_no_other() {
	without libibverbs "$root/anywhere" >"$tmp/out"
	says 'devices: 1'
	says 'libibverbs cannot be loaded: libibverbs.so.1: cannot open shared object file'
	says 'using soft'
	says 'status: RETRY_EXC_ERR'
	without libibverbs "$bin/ibal-stress" --device soft --seconds 1
	without libibverbs "$bin/ibal-stress" --check
}

a_libibverbs_that_lacks_a_symbol_version_is_refused() {
	echo 'IBVERBS_1.0 { ibv_*; };' >"$tmp/versions"
	echo 'void ibv_ack_async_event(void) {}' | gcc -shared -fPIC -x c - \
		-Wl,--version-script="$tmp/versions" -o "$tmp/libibverbs.so.1"
	LD_LIBRARY_PATH=$tmp "$root/anywhere" >"$tmp/out"
	says 'ibv_ack_async_event, version IBVERBS_1.1 (install rdma-core 35 or later)'
	says 'using soft'
}

the_same_programs_use_an_adapter_where_there_is_one() {
	tests/mlx5/run "$root/anywhere" >"$tmp/out"
	says 'using mlx5_0'
	says 'status: transport retry counter exceeded'
	tests/mlx5/run "$bin/ibal-stress" --device mlx5_0 --seconds 1
}

the_contract_suite_passes_through_the_wrappers_on_the_mlx5_model() {
	nm tests/contract/contract >"$tmp/symbols"
	grep -qi ' [tw] ibv_open_device$' "$tmp/symbols"
	tests/mlx5/run tests/contract/contract device memory link opcodes srq cq teardown | tee "$tmp/out"
	says 'PASS: '
}

# The model has no rdma_cm, so a librdmacm that is loaded gets as far as looking for that.
librdmacm_is_needed_only_to_connect_by_address() {
	local listen=("$bin/ibal-ping" --server --address "$loopback" --port 0)

	without librdmacm tests/mlx5/run "$root/anywhere" >"$tmp/out"
	says 'using mlx5_0'
	! without librdmacm tests/mlx5/run timeout 10 "${listen[@]}" 2>"$tmp/out" || fail "it listens"
	says 'mlx5_0 cannot connect by address: librdmacm cannot be loaded: librdmacm.so.1'
	! without librdmacm timeout 10 "$bin/ibal-ping" --client --address "$loopback" 2>"$tmp/out" ||
		fail "it connects"
	says 'cannot find the device of'
	says 'librdmacm cannot be loaded'
	! tests/mlx5/run timeout 10 "${listen[@]}" 2>"$tmp/out" || fail "it listens"
	says 'cannot open the RDMA connection manager'
}

a_program_may_still_link_rdma_core_itself() {
	build "$tmp/linked" -lmlx5 -lrdmacm -libverbs
	tests/mlx5/run "$tmp/linked" >"$tmp/out"
	says 'using mlx5_0'
	# This also shows that "without" hides the library.
	! without libibverbs "$tmp/linked" 2>"$tmp/out" || fail "it starts without libibverbs"
	says 'error while loading shared libraries: libibverbs.so.1'
}

run_tests it_builds_and_installs no_tool_or_users_program_links_rdma_core \
	without_libibverbs_a_program_runs_soft_and_says_why_there_is_no_other \
	a_libibverbs_that_lacks_a_symbol_version_is_refused \
	the_same_programs_use_an_adapter_where_there_is_one \
	the_contract_suite_passes_through_the_wrappers_on_the_mlx5_model \
	librdmacm_is_needed_only_to_connect_by_address a_program_may_still_link_rdma_core_itself
