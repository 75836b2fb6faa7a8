#!/bin/bash
# contract.sh quirk|profile [GLOB...]: the contract suite on the soft device, once under each word
# of that kind. Each word is one test here, and the suite's failures and skips are passed on.
# With IBAL_TEST_JOIN=connect the pairs are connected over TCP, where requests end in mid-transfer.
# With IBAL_TEST_JOIN=socket they are linked as between processes, where the same holds.
set -euo pipefail
kind=${1:?usage: contract.sh quirk|profile [GLOB...]}
shift
# The suite spends most of its time waiting.
at_once=10
joined=${IBAL_TEST_JOIN:+ with IBAL_TEST_JOIN=$IBAL_TEST_JOIN}

# Tests of size and of long deadlines would take minutes over so many words. TEST_LONG=1 has them.
left_out=()
if [ -z "${TEST_LONG-}" ]; then
	left_out=(-cm_scale '-silent_peers_are_dropped_*' '-eight_outstanding_writes_*'
		'-one_cancel_stops_all_*')
	# The next slowest still run under each profile.
	[ "$kind" = profile ] || left_out+=(-stream_model -stream_threads '-*_never_reads_ends_*'
		-cm_flood -cm_late '-*_back_*_rings*')
fi

logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT

run_under() {
	local word=$1 status=0 lanes=1

	[ "$kind" != profile ] || lanes=3
	# Without its entries, each QP that ends waits out a deadline.
	[ "$word" != dropped ] || lanes=8
	IBAL_DEVICE=soft:$word TEST_LANES=$lanes tests/contract/contract "${@:2}" \
		>"$logs/$word" 2>&1 || status=$?
	echo "$status" >"$logs/$word.status"
}

report() {
	local word=$1 status

	status=$(<"$logs/$word.status")
	if ((status == 0)); then
		sed -n "s/^SKIP: /&soft:$word: /p" "$logs/$word"
		echo "PASS: the contract holds on soft:$word$joined ($(grep -c "^PASS: " "$logs/$word") tests)"
		return
	fi
	sed -E "/^(PASS: |[0-9]+ ok, )/d; s/^(FAIL|SKIP): /&soft:$word: /" "$logs/$word"
	echo "FAIL: the contract holds on soft:$word$joined: exit status $status"
	failed=1
}

mapfile -t words < <(tests/soft/words | sed -n "s/^$kind //p")
((${#words[@]})) || {
	echo "FAIL: the soft device has no word of the kind \"$kind\""
	exit 1
}
for word in "${words[@]}"; do
	while (($(jobs -pr | wc -l) >= at_once)); do
		wait -n
	done
	run_under "$word" "${left_out[@]}" "$@" &
done
wait

failed=0
for word in "${words[@]}"; do
	report "$word"
done
exit $failed
