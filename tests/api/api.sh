#!/bin/bash
# The API is kept: what api.txt lists stays as it is, and the archive offers nothing else.
. "${srcdir:?}/tests/support/test.sh"

api=$srcdir/tests/api
read -ra cflags <<<"-I$srcdir/include ${IBVERBS_CFLAGS-} -Wall -Wextra -Werror -fsyntax-only"

# compare LIST INCLUDE-FOLDER
compare() {
	"$api/list" "$2" >"$tmp/found"
	diff "$1" "$tmp/found" >"$tmp/difference" && return
	grep '^[<>]' "$tmp/difference"
	if grep -q '^<' "$tmp/difference"; then
		echo "the lines marked < were removed or changed, which breaks programs"
	else
		echo "the lines marked > are new: list them with make update-api"
	fi
	return 1
}

the_headers_declare_what_the_list_has() {
	compare "$api/api.txt" "$srcdir/include"
}

a_removal_or_a_change_is_noticed() {
	local edit

	"$api/list" >"$tmp/before"
	for edit in '/^int ibal_fd(/d' 's/ibal_fd(ibal_t al/ibal_fd(ibal_obj_t al/' \
		's/unsigned threads;/int threads;/' '/uint64_t wakeups;/d' \
		's/IBAL_MAX_THREADS 256/IBAL_MAX_THREADS 255/' 's/^\tIBAL_DUMP_JSON,/IBAL_NEW, &/'; do
		cp -r --no-preserve=mode "$srcdir/include" "$tmp"
		sed -i "$edit" "$tmp/include/ibal/obj.h"
		compare "$tmp/before" "$tmp/include" >"$tmp/out" || true
		grep -q 'removed or changed' "$tmp/out" || fail "$edit went unnoticed"
	done
}

# The compiler adds the DW.ref symbol, weak and hidden, to code that cleans up after an exception,
# and <sys/sdt.h> adds its own likewise. With --enable-dlopen, rdma-core's calls are weak wrappers.
every_global_symbol_is_a_public_call_or_starts_with_ibal__() {
	nm -g --defined-only libibal.a | grep -Ev ' W _?(ibv|rdma)_' |
		awk 'NF == 3 && $3 !~ /^(ibal__|DW\.ref\.|_\.stapsdt\.base$)/ { print $3 }' |
		sort >"$tmp/defined"
	"$api/list" | awk -F '[ :]' '$1 == "function" { print $2 }' | sort >"$tmp/declared"
	diff "$tmp/declared" "$tmp/defined" || fail "< is only declared, and > only defined"
}

every_public_name_has_the_prefix() {
	"$api/list" >"$tmp/found"
	if grep -Ev '^[a-z]+ (ibal|IBAL)_[^_]' "$tmp/found"; then
		fail "those names could clash with the host's"
	fi
}

the_library_never_prints_exits_or_handles_signals() {
	nm -u libibal.a | awk 'NF == 2 { print $2 }' >"$tmp/symbols"
	grep -qx free "$tmp/symbols"
	if grep -Ex 'abort|_?exit|__assert_fail|printf|puts|perror|std(out|err)|signal|sigaction' \
		"$tmp/symbols"; then
		fail "the library must not use those"
	fi
}

# compile_headers C-COMPILER C++-COMPILER
compile_headers() {
	local header

	for header in "$srcdir"/include/ibal/*.h; do
		header=${header##*/}
		printf '#include <ibal/%s>\n' "$header" "$header" | tee "$tmp/$header.c" >"$tmp/$header.cc"
		[ "$header" = ibal.h ] || grep -q "<ibal/$header>" "$srcdir/include/ibal/ibal.h"
	done
	"$1" -std=c99 -pedantic -Wconversion -Wstrict-prototypes "${cflags[@]}" "$tmp"/*.c
	"$2" -std=c++11 -pedantic -Wshadow "${cflags[@]}" "$tmp"/*.cc
	printf '#include <ibal/%s>\n' ibal.hpp ibal.hpp |
		"$2" -std=c++17 -pedantic -Wshadow -fno-exceptions -fno-rtti "${cflags[@]}" -x c++ -
}

each_header_compiles_alone_as_c99_and_cxx11_with_gcc() {
	compile_headers gcc g++
}

each_header_compiles_alone_as_c99_and_cxx11_with_clang() {
	compile_headers clang clang++
}

run_tests the_headers_declare_what_the_list_has a_removal_or_a_change_is_noticed \
	every_global_symbol_is_a_public_call_or_starts_with_ibal__ every_public_name_has_the_prefix \
	the_library_never_prints_exits_or_handles_signals \
	each_header_compiles_alone_as_c99_and_cxx11_with_gcc \
	each_header_compiles_alone_as_c99_and_cxx11_with_clang
