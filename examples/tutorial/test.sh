#!/bin/bash
# The programs of docs/man/ibal-tutorial.7.md do what it says.
. "${srcdir:?}/tests/support/test.sh"

export IBAL_DEVICE=soft LC_ALL=C

# start PROGRAM OUTPUT: $! is then the program itself, which "wrapped" would hide behind a shell.
start() {
	: >"$tmp/$2"
	# shellcheck disable=SC2086 # the wrapper is a command with arguments
	${TEST_WRAPPER-} "tutorial/$1" "$loopback" 7000 >"$tmp/$2" &
}

# await OUTPUT PATTERN: waits until the output, joined into one line, matches.
await() {
	local deadline=$((SECONDS + 60))

	until tr '\n' ';' <"$tmp/$1" | grep -q "$2"; do
		((SECONDS < deadline)) || fail "$1 lacks $2: $(<"$tmp/$1")"
		sleep 0.02
	done
}

stop() {
	kill -TERM "$1"
	wait "$1"
}

the_client_outlives_a_killed_server_and_skips_no_message() {
	local server client

	start server first && server=$!
	start client client && client=$!
	await client 'echo: message 2;'
	kill -KILL "$server"
	await client 'echo: .*disconnected: Connection refused;'
	start server second && server=$!
	await client 'echo: .*refused;connected;echo: '
	stop "$client"
	stop "$server"
	awk '/^echo: / && $0 != "echo: message " ++n { exit 1 }' "$tmp/client"
}

the_server_outlives_a_killed_client_and_frees_every_connection() {
	local server client

	start server server && server=$!
	await server listening
	start client first && client=$!
	await first 'echo: message 1;'
	kill -KILL "$client"
	await server 'disconnected: [^;]*;freed a connection;'
	start client second && client=$!
	await second 'echo: message 1;'
	stop "$server"
	stop "$client"
	[ "$(grep -c 'freed a connection' "$tmp/server")" = 2 ]
}

run_tests the_client_outlives_a_killed_server_and_skips_no_message \
	the_server_outlives_a_killed_client_and_frees_every_connection
