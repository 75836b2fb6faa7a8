#!/bin/bash
# The UD example against the stock ibv_ud_pingpong, on the GID that the library chooses.
. "${srcdir:?}/tests/support/test.sh"
. "$srcdir/tests/support/ping.sh"

export IBAL_DEVICE=rxe0

stock() {
	local gid

	gid=$(grep -l ':ffff:c000:0201$' /sys/class/infiniband/rxe0/ports/1/gids/* 2>/dev/null || true)
	timeout 60 ibv_ud_pingpong -d rxe0 -g "${gid##*/}" -n 100 "$@" | grep '^100 iters in'
}

listens() {
	grep -qs ":$(printf %04X "$1") 0*:0000 0A" /proc/net/tcp /proc/net/tcp6
}

the_example_is_a_client_of_ibv_ud_pingpong() {
	stock -p 7300 &
	await "the stock server" listens 7300
	timeout 60 examples/ud-pingpong client 127.0.0.1 7300 | grep -x "100 datagrams each way"
	wait $!
}

the_example_serves_ibv_ud_pingpong() {
	timeout 60 examples/ud-pingpong server 127.0.0.1 7301 >"$tmp/server" &
	await "the server" test -s "$tmp/server"
	stock -p 7301 127.0.0.1
	wait $!
	grep -x "100 datagrams each way" "$tmp/server"
}

run_tests the_example_is_a_client_of_ibv_ud_pingpong the_example_serves_ibv_ud_pingpong
