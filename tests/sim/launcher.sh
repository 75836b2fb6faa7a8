#!/bin/bash
# The command line of ibal-sim, and what it does to its command.
# shellcheck disable=SC2016 # the commands are for the shell that it runs
. "${srcdir:?}/tests/sim/built.sh"
. "$srcdir/tests/support/test.sh"
. "$srcdir/tests/support/ping.sh"

# says STATUS TEXT ARGUMENT...
says() {
	exits_with "$1" ./ibal-sim "${@:3}" 2>"$tmp/error"
	grep -qF -- "$2" "$tmp/error" || fail "$(<"$tmp/error")"
}

# start_server: in a run of its own, as $server, on $port.
start_server() {
	: >"$tmp/server"
	./ibal-sim ./ibal-ping -s -d rxe0 -a 127.0.0.1 -p "$port" >"$tmp/server" 2>&1 &
	server=$!
	await "the server" grep -q listening "$tmp/server"
}

the_exit_status_and_signals_pass_through() {
	exits_with 42 ./ibal-sim -- sh -c 'exit 42'
	exits_with 137 ./ibal-sim sh -c 'kill -KILL $$'
	./ibal-sim sh -c 'trap "exit 7" TERM; : >"$0"; while :; do sleep 0.01; done' "$tmp/ready" &
	await "the command" test -e "$tmp/ready"
	kill $!
	exits_with 7 wait $!
}

bad_command_lines_are_refused_with_the_reason() {
	says 125 usage:
	says 125 usage: --cut --remove
	says 125 'takes soft or soft:WORDS, not mlx5_0' --device mlx5_0 true
	says 125 nonsense --device soft:nonsense true
	says 125 'not inside a run' --remove
	says 125 "process $$ does not run under ibal-sim" --remove $$
	says 125 'takes PID or PID:QPN, not 1:x' --cut 1:x
	says 1 'no connected QP' ./ibal-sim --cut
	says 127 'cannot run no-such-program' no-such-program
}

a_static_or_setuid_program_gets_a_clear_message() {
	echo 'int main(void) { return 0; }' | ${CC:?} -static -xc - -o "$tmp/static"
	says 126 'statically linked' "$tmp/static"
	PATH=$tmp:$PATH says 126 'statically linked' static
	echo "#! $tmp/static -x" >"$tmp/script"
	chmod +x "$tmp/script"
	says 126 'statically linked' "$tmp/script"
	install -m 4700 /bin/true "$tmp/setuid"
	says 126 setuid "$tmp/setuid"
}

the_environment_keeps_what_it_had() {
	LD_PRELOAD=libc.so.6 ./ibal-sim sh -c 'echo "$LD_PRELOAD"' | grep '^libc.so.6:/.*ibal-sim.so$'
}

two_runs_use_one_port_and_do_not_meet() {
	local port=7174 server first

	start_server
	first=$server
	exits_with 1 ./ibal-sim ./ibal-ping -c -d rxe0 -a 127.0.0.1 -C 1 2>"$tmp/error"
	grep -i refused "$tmp/error"
	start_server
	kill -0 "$first"
}

nothing_is_left_behind_after_sigkill() {
	local port=7174 server run

	mkdir "$tmp/empty"
	TMPDIR=$tmp/empty HOME=$tmp/empty start_server
	run=$(tr '\0' '\n' <"/proc/$server/environ" | sed -n 's/^IBAL_SIM_RUN=\([^:]*\):.*/\1/p')
	grep "ibal-sim-0*$run-cm-" /proc/net/unix
	[ -z "$(cat "/proc/$server"/task/*/children)" ] || fail "it has started a process"
	kill -KILL "$server"
	exits_with 137 wait "$server"
	if grep "$run" /proc/net/unix || find "$tmp/empty" /dev/shm -newer "$tmp/empty" | grep ibal; then
		fail "those are left"
	fi
}

a_run_is_reached_from_outside_by_any_of_its_processes() {
	local port=7174 server

	start_server
	./ibal-sim --remove "$server"
	exits_with 1 wait "$server"
}

a_removed_device_stays_away_from_new_processes() {
	./ibal-sim bash -ec './ibal-stress --check | grep -q rxe0; ./ibal-sim --remove
		! ./ibal-stress --check 2>&1 | grep rxe0'
}

run_tests the_exit_status_and_signals_pass_through bad_command_lines_are_refused_with_the_reason \
	a_static_or_setuid_program_gets_a_clear_message the_environment_keeps_what_it_had \
	two_runs_use_one_port_and_do_not_meet nothing_is_left_behind_after_sigkill \
	a_run_is_reached_from_outside_by_any_of_its_processes \
	a_removed_device_stays_away_from_new_processes
