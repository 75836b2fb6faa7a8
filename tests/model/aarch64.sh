#!/bin/bash
# The core's tests, compiled for aarch64 and run under qemu-user.
# shellcheck source=tests/support/test.sh
. "${srcdir:?}/tests/support/test.sh"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
files=("$srcdir"/tests/unit/core_*.c "$srcdir"/tests/races/core_*.c)

need_tools() {
	need aarch64-linux-gnu-gcc gcc-aarch64-linux-gnu
	need qemu-aarch64 qemu-user
	aarch64-linux-gnu-gcc -print-file-name=libc.a | grep -q / ||
		skip "the ARM C library is missing: install the package libc6-dev-arm64-cross"
}

# Only the library is optimised, since only its code is in question.
the_core_and_its_tests_compile_for_aarch64() {
	local cc=(aarch64-linux-gnu-gcc -std=gnu11 -pthread -D_GNU_SOURCE -DIBAL_TEST_HOOKS
		-I"$srcdir" -I"$srcdir/include")

	need_tools
	cd "$work"
	"${cc[@]}" -O2 -c "$srcdir"/al/core/*.c "$srcdir/al/verbs/biased_lock.c" \
		"$srcdir"/complib/{hash,heap,hook,lock,poller,slab,text}.c
	"${cc[@]}" -static -o test ./*.o "${files[@]}" "$srcdir/tests/cross/runner.c"
}

# run_each [VARIABLE=VALUE...]
run_each() {
	local name

	need_tools
	# Some tests refuse membarrier() with a seccomp filter, which qemu-user does not allow.
	sed -nE 's/^TEST(_WITH_TIMEOUT)?\((\w+).*/\2/p' "${files[@]}" |
		grep -v 'membarrier.*refused' >"$tmp/names"
	while read -r name; do
		env "$@" timeout 120 qemu-aarch64 "$work/test" "$name" </dev/null ||
			fail "$name fails"
	done <"$tmp/names"
}

the_cores_tests_pass_on_aarch64_with_no_thread() {
	run_each
}

the_cores_tests_pass_on_aarch64_with_three_threads() {
	run_each CORE_THREADS=3
}

run_tests the_core_and_its_tests_compile_for_aarch64 \
	the_cores_tests_pass_on_aarch64_with_no_thread \
	the_cores_tests_pass_on_aarch64_with_three_threads
