#!/bin/bash
# ibal-stress against a library that saboteur.c makes break one promise at a time.
. "${srcdir:?}/tests/support/test.sh"

# caught SABOTAGE PATTERN [SCENARIO [ARGUMENT...]]
caught() {
	local status=0

	SABOTAGE=$1 tests/stress/sabotaged --device soft --seed 42 --seconds 120 \
		--scenario "${3:-manual}" "${@:4}" >"$tmp/out" 2>"$tmp/err" || status=$?
	cat "$tmp/out" "$tmp/err"
	((status == 1)) || fail "exit status $status"
	grep -Eq "FAILED in .*, seed 42: .*($2)" "$tmp/err"
}

a_doubled_completion_is_caught() {
	caught double 'is not out'
}

a_lost_completion_is_caught() {
	caught lose 'never came back|came back before'
}

completions_out_of_order_are_caught() {
	caught reorder 'came back before'
}

a_flipped_bit_is_caught() {
	caught corrupt 'a payload of'
}

an_early_on_destroyed_is_caught() {
	caught early 'before on_closing'
}

a_missing_on_destroyed_is_caught() {
	caught forget "before a dependent's"
}

a_leaked_descriptor_is_caught() {
	caught descriptor 'left 1 descriptors open'
}

leaked_memory_is_caught() {
	caught memory 'bytes allocated'
}

a_teardown_that_falls_behind_is_caught() {
	caught backlog 'teardown does not keep up' hot
}

memory_that_grows_until_the_close_is_caught() {
	caught hoard 'memory grows without bound' hot
	caught hoard 'memory grows without bound' reconnect
}

a_queue_that_stays_clogged_behind_a_silent_tail_is_caught() {
	caught clog hang silent-tail --hang-seconds 1
}

a_hang_is_reported_with_the_tree_and_valid_json() {
	need jq jq
	SABOTAGE=mute tests/stress/sabotaged --device soft --scenario wakeup --hang-seconds 1 --json \
		>"$tmp/out" 2>"$tmp/err" && fail "it passed"
	cat "$tmp/out" "$tmp/err"
	jq -es 'length == 1 and .[0].result == "fail" and (.[0].failure | startswith("hang"))' "$tmp/out"
	grep -q '^  *qp ' "$tmp/err"
	tail -n 1 "$tmp/err" | grep -q 'FAILED in wakeup, .*: hang'
}

run_tests a_doubled_completion_is_caught a_lost_completion_is_caught \
	completions_out_of_order_are_caught a_flipped_bit_is_caught an_early_on_destroyed_is_caught \
	a_missing_on_destroyed_is_caught a_leaked_descriptor_is_caught leaked_memory_is_caught \
	a_teardown_that_falls_behind_is_caught memory_that_grows_until_the_close_is_caught \
	a_queue_that_stays_clogged_behind_a_silent_tail_is_caught \
	a_hang_is_reported_with_the_tree_and_valid_json
