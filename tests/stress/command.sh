#!/bin/bash
# The command line of ibal-stress.
. "${srcdir:?}/tests/support/test.sh"

# stress STATUS ARGUMENT...
stress() {
	local status=0

	./ibal-stress --device soft "${@:2}" >"$tmp/out" 2>"$tmp/err" || status=$?
	cat "$tmp/out" "$tmp/err"
	((status == $1)) || fail "${*:2}: exit status $status, not $1"
}

# await PID PATTERN FILE: until the process has printed that.
await() {
	until grep -qs "$2" "$3"; do
		kill -0 "$1" || fail "it ended without printing $2"
		sleep 0.05
	done
}

a_bad_option_gets_a_message_and_status_2() {
	local line words

	for line in --nonsense stray --threads '--threads 0' '--threads 257' '--threads 2x' \
		'--threads -1' '--seconds -1' '--seconds nan' '--seconds soon' '--seed=' \
		'--seed 18446744073709551616' '--port 0' '--port 99' '--gid-index 256' \
		'--scenario nothing' '--scenario trees,' '--scenario listen' '--device nothing' \
		'--quirks nothing' '--address=' '--listen 127.0.0.1:' '--listen [::1]5' \
		'--listen [::1:5' '--listen 127.0.0.1:65536' '--connect 127.0.0.1:0' \
		'--address 127.0.0.1 --listen 127.0.0.1:0' '--listen 127.0.0.1:0 --scenario trees' \
		'--hang-seconds 0' '--check --device nothing' '--check --quirks nothing' \
		'--check --port 99' '--check --faults'; do
		read -ra words <<<"$line"
		stress 2 --json "${words[@]}"
		[[ -s $tmp/err && ! -s $tmp/out ]] || fail "$line: the message is not on stderr alone"
	done
}

# tests/api/man.sh does the same for the options.
the_manual_has_every_scenario() {
	local word

	stress 0 --list
	grep -q '^  siw ' "$tmp/out"
	sed -n '/^quirks/q; s/^  \([^ ]*\) .*/\1/p' "$tmp/out" >"$tmp/words"
	grep -qx cq-destroy "$tmp/words"
	while read -r word; do
		grep -q -- "\`${word}[\` ]" "$srcdir/docs/stress.md" || fail "docs/stress.md lacks $word"
	done <"$tmp/words"
}

json_is_one_object_and_nothing_else() {
	need jq jq
	stress 0 --json --seconds 0.5 --seed 7 --threads 3 --scenario trees,poll
	jq -es 'length == 1 and (.[0] | .seed == 7 and .threads == 3 and .result == "pass" and
		[.scenarios[].name] == ["poll", "trees"] and .scenarios[1].objects > 0)' "$tmp/out"
}

a_run_that_provokes_no_race_is_inconclusive() {
	stress 3 --seconds 0
	grep -q '^trees .* inconclusive$' "$tmp/out"
	! grep -q pass "$tmp/out"
}

ctrl_c_ends_the_run_with_the_table() {
	local status=0

	./ibal-stress --device soft --seconds 3600 >"$tmp/out" &
	await $! seed "$tmp/out"
	kill -INT $!
	wait $! || status=$?
	cat "$tmp/out"
	# That soon, it may not have provoked a race yet.
	((status == 0 || status == 3))
	grep -q '^scenario .* result$' "$tmp/out"
}

only_a_terminal_gets_live_progress() {
	need script bsdutils
	script -qec './ibal-stress --device soft --seconds 1 --scenario trees' /dev/null >"$tmp/tty"
	grep -q ' s  trees .* races' "$tmp/tty"
	stress 0 --seconds 0.3 --scenario trees
	[[ ! -s $tmp/err ]]
}

two_processes_run_against_each_other() {
	./ibal-stress --device soft --listen 127.0.0.1:0 --seconds 3600 >"$tmp/server" 2>&1 &
	await $! 'listening on' "$tmp/server"
	stress 0 --connect "$(sed -n 's/.*listening on //p' "$tmp/server")" --seconds 1
	grep -q '^connect .* pass$' "$tmp/out"
	kill -TERM $!
	wait $!
	grep -q '^listen .* pass$' "$tmp/server"
}

run_tests a_bad_option_gets_a_message_and_status_2 the_manual_has_every_scenario \
	json_is_one_object_and_nothing_else a_run_that_provokes_no_race_is_inconclusive \
	ctrl_c_ends_the_run_with_the_table only_a_terminal_gets_live_progress \
	two_processes_run_against_each_other
