#!/bin/bash
# ibal-ping between two processes on the soft device.
. "${srcdir:?}/tests/support/test.sh"
. "$srcdir/tests/support/ping.sh"

export IBAL_DEVICE=soft

client() {
	wrapped ./ibal-ping -c -a "$loopback" -p "$port" "$@"
}

ping_gets_its_text_back() {
	start_ping_server -a "$loopback" -v
	client -C 2 -S 24 -V -v >"$tmp/client"
	wait "$server"
	grep -Fx 'ping data: rdma-ping-1: BCDEFGHIJK' "$tmp/client"
	grep -Fx 'server ping data: rdma-ping-0: ABCDEFGHIJ' "$tmp/server"
	grep -x 'served 2 rounds' "$tmp/server"
}

a_persistent_ping_server_takes_clients_of_every_size_until_it_is_told_to_stop() {
	start_ping_server -a "$loopback" -P
	for size in 24 4097 65535; do
		client -C 20 -S $size -V | grep "^20 rounds of $size bytes checked"
	done
	kill "$server"
	wait "$server"
	(($(grep -cx 'served 20 rounds' "$tmp/server") == 3))
}

ping_fails_if_nobody_listens() {
	start_ping_server -a "$loopback"
	kill "$server"
	wait "$server"
	exits_with 1 client -C 1 2>"$tmp/client"
	grep 'cannot connect: Connection refused' "$tmp/client"
}

ping_fails_if_the_server_goes_away() {
	start_ping_server -a "$loopback" -v
	exits_with 1 client >"$tmp/client" 2>&1 &
	await "a round" grep -q 'ping data' "$tmp/server"
	kill "$server"
	wait $!
	grep -E 'hung up|connection failed' "$tmp/client"
}

ping_explains_a_bad_command_line() {
	local line

	for line in '' '-s -c' '-c' '-s stray' '-s -p 65536' '-s -S 23' '-s -S 65536' '-s -C -1' \
		'-c -a 127.0.0.1 -P'; do
		# shellcheck disable=SC2086 # several arguments
		exits_with 2 ./ibal-ping $line 2>"$tmp/out"
		grep '^ibal-ping: ' "$tmp/out"
	done
	exits_with 1 ./ibal-ping -s -a 127.0.0.1 -d nosuch0 2>"$tmp/out"
	grep nosuch0 "$tmp/out"
	./ibal-ping --help | grep '^usage'
}

run_tests ping_gets_its_text_back \
	a_persistent_ping_server_takes_clients_of_every_size_until_it_is_told_to_stop \
	ping_fails_if_nobody_listens ping_fails_if_the_server_goes_away \
	ping_explains_a_bad_command_line
