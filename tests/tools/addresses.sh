#!/bin/bash
# The four tools take the same addresses.
. "${srcdir:?}/tests/support/test.sh"
. "$srcdir/tests/support/ping.sh"

export IBAL_DEVICE=soft
tools=(ping cat ttcp stress)

# listen TOOL ADDRESS: becomes the tool's server.
listen() {
	case $1 in
	ping) exec ./ibal-ping -s -a "$2" ;;
	cat) exec ./ibal-cat -v -l "$2" ;;
	ttcp) exec ./ibal-ttcp -r "$2" ;;
	stress) exec ./ibal-stress --threads 1 --seconds 600 --listen "$2" ;;
	esac
}

# call TOOL ADDRESS [PORT]
call() {
	case $1 in
	ping) ./ibal-ping -c -C 1 -a "$2" ${3:+-p "$3"} ;;
	cat) ./ibal-cat "${@:2}" </dev/null ;;
	ttcp) ./ibal-ttcp -t -n 1 ${3:+-p "$3"} "$2" ;;
	stress) ./ibal-stress --threads 2 --seconds 0.05 --connect "$2${3:+:$3}" ;;
	esac
}

# meet TOOL SERVER-ADDRESS CLIENT-ARGUMENT...: the server's port replaces PORT in the arguments.
meet() {
	local port arguments=("${@:3}")

	: >"$tmp/server"
	listen "$1" "$2" </dev/null >"$tmp/server" 2>&1 &
	await "the server" grep -q 'listening on\|cannot\|Try' "$tmp/server"
	port=$(sed -n 's/.*listening on .*[ :]//p' "$tmp/server")
	[ -n "$port" ] || fail "$(<"$tmp/server")"
	call "$1" "${arguments[@]/PORT/$port}"
	[ "$1" != stress ] || kill $!
	# So short a run may provoke no race at the listener.
	wait $! || [[ $? == 3 && $1 == stress ]]
}

need_ipv6() {
	grep -qs '^0*1 ' /proc/net/if_inet6 || skip "this host has no ::1"
}

# twin FIRST SECOND: makes "twin" a name with those two addresses.
twin() {
	${CC:-cc} -D_GNU_SOURCE -shared -fPIC -o "$tmp/hosts.so" "$srcdir/tests/tools/hosts.c" -ldl
	export TWIN="$1 $2" LD_PRELOAD=$tmp/hosts.so
}

every_tool_takes_localhost_with_the_port_attached_or_apart() {
	for tool in "${tools[@]}"; do
		meet "$tool" localhost:0 localhost:PORT
		meet "$tool" "$loopback:0" "$loopback" PORT
	done
	./ibal-stress --address localhost --scenario reject --threads 2 --seconds 0.05
}

every_tool_takes_ipv6_with_or_without_brackets() {
	need_ipv6
	for tool in "${tools[@]}"; do
		meet "$tool" '[::1]:0' '[::1]:PORT'
	done
	for tool in ping cat ttcp; do
		meet $tool '[::1]:0' '[::1]' PORT
		meet $tool '[::1]:0' ::1 PORT
	done
	for address in ::1 '[::1]'; do
		./ibal-stress --address "$address" --scenario reject --threads 2 --seconds 0.05
	done
}

an_address_without_a_port_gets_the_default() {
	for tool in ping ttcp stress; do
		meet $tool "$loopback" "$loopback"
	done
}

a_client_tries_each_address_of_a_name() {
	# Nobody listens on the first: it is this script's own as well, but for one bit.
	twin "127.$((($$ >> 16) + 129)).${loopback#*.*.}" "$loopback"
	for tool in "${tools[@]}"; do
		meet "$tool" "$loopback:0" twin:PORT
	done
}

a_listener_takes_the_first_address_that_it_can_use() {
	# A link-local address without a zone cannot be bound.
	twin fe80::1 "$loopback"
	for tool in "${tools[@]}"; do
		meet "$tool" twin:0 "$loopback:PORT"
	done
}

every_tool_refuses_a_malformed_address() {
	for tool in "${tools[@]}"; do
		for address in '[::1' '[::1]5' "$loopback:" "$loopback:x" "$loopback:0" \
			"$loopback:65536" :5 ''; do
			exits_with 2 call "$tool" "$address" 2>"$tmp/out"
			grep "^ibal-$tool: " "$tmp/out"
		done
	done
	exits_with 2 call ping "$loopback:5" 6 2>"$tmp/out"
	grep 'not both 5 and 6' "$tmp/out"
}

run_tests every_tool_takes_localhost_with_the_port_attached_or_apart \
	every_tool_takes_ipv6_with_or_without_brackets an_address_without_a_port_gets_the_default \
	a_client_tries_each_address_of_a_name a_listener_takes_the_first_address_that_it_can_use \
	every_tool_refuses_a_malformed_address
