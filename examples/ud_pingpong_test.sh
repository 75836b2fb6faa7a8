#!/bin/bash
. "${srcdir:?}/tests/support/test.sh"
. "$srcdir/tests/support/ping.sh"

two_processes_bounce_datagrams() {
	local port

	export IBAL_DEVICE=${IBAL_DEVICE:-soft}
	wrapped examples/ud-pingpong server 127.0.0.1 0 >"$tmp/server" &
	await "the server" test -s "$tmp/server"
	port=$(awk '{ print $NF }' "$tmp/server")
	wrapped examples/ud-pingpong client 127.0.0.1 "$port" | grep -x "100 datagrams each way"
	wait $!
	grep -x "100 datagrams each way" "$tmp/server"
}

run_tests two_processes_bounce_datagrams
