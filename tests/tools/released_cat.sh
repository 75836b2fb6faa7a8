#!/bin/bash
# ibal-cat against that of the first release, which knows nothing of receipts. The old tool's source
# comes from git, and is linked with today's library.
. "${srcdir:?}/tests/support/test.sh"
. "$srcdir/tests/support/stream_tools.sh"

export IBAL_DEVICE=soft
release=e3b592b

build_the_released_cat() {
	local libraries

	need git git
	git -C "$srcdir" cat-file -e "$release:examples/cat.c" ||
		skip "the source tree has no git history with the release $release"
	git -C "$srcdir" archive $release examples | tar -x -C "$tmp"
	read -ra libraries < <(pkg-config --libs ./ibal.pc)
	${CC:-cc} -D_GNU_SOURCE -I"$tmp" -I"$srcdir/include" -Iinclude -o "$tmp/ibal-cat" \
		"$tmp/examples/cat.c" "$tmp/examples/endpoint.c" -L. "${libraries[@]}"
}

# copy_both_ways LISTENER CLIENT
copy_both_ways() {
	head -c 700001 /dev/urandom >"$tmp/there"
	head -c 300001 /dev/urandom >"$tmp/back"
	serve "$tmp/back" "$tmp/got-there" "$1" -l "$loopback" 0
	"$2" "$loopback" "$port" <"$tmp/there" >"$tmp/got-back"
	wait "$server"
	cmp "$tmp/there" "$tmp/got-there"
	cmp "$tmp/back" "$tmp/got-back"
}

cat_talks_to_the_released_one_as_listener_and_as_client() {
	build_the_released_cat
	copy_both_ways ./ibal-cat "$tmp/ibal-cat"
	copy_both_ways "$tmp/ibal-cat" ./ibal-cat
}

run_tests cat_talks_to_the_released_one_as_listener_and_as_client
