#!/bin/bash
# Mistakes that show only on a device of libibverbs.
# shellcheck source=tests/mutants/mutant.sh
. "${srcdir:?}/tests/mutants/mutant.sh"

LIMIT_S=180

# The destroy hangs, and the test fails at its time limit, which the mode keeps at 20 s.
an_unacknowledged_event_is_caught() {
	local name=two_cqs_whose_events_are_read_in_one_pass_can_both_be_destroyed

	mutate al/provider/ibverbs/events.c $'ibv_ack_cq_events(cq, 1);\n\treturn 0;' 'return 0;'
	build contract plain contract
	# The guest sees only the current folder.
	cp tests/contract/contract "$tmp/sound"
	cd "$tmp"
	must_fail "^FAIL: $name: " "$srcdir/tests/guest/run" \
		env IBAL_DEVICE=rxe0 TEST_MODE=check sh -c "./sound $name && ./contract $name"
	grep -q "^PASS: $name" "$tmp/out" || fail "$name does not pass even without the fault"
}

run_mutants
