#!/bin/bash
# Every other result is only as good as the runner's verdicts and the count of them.
. "${srcdir:?}/tests/support/test.sh"

# verdict GLOB STATUS PATTERN
verdict() {
	local status=0

	wrapped tests/build/verdicts "$1" >"$tmp/out" 2>&1 || status=$?
	cat "$tmp/out"
	((status == $2)) || fail "exit status $status, not $2"
	grep -q "$3" "$tmp/out"
}

# tally STATUS OUTPUT: prints the totals of one run that ended so.
tally() {
	printf '%b' "$2" >"$tmp/run.log"
	"$srcdir/tests/support/report" judge run "$1" "$tmp/run.log" 0 >/dev/null
	"$srcdir/tests/support/report" total "$tmp" | tail -n 1 || true
}

a_test_passes_only_by_returning() {
	verdict returns 0 '^PASS: returns'
	verdict fails_on_a_thread 1 '^FAIL: .*2 + 2 == 5 is false: 4 and 5'
	verdict fails_in_a_child_then_skips 1 '^FAIL: .*in the child'
	verdict 'fails_by_*' 1 '^0 ok, 3 failed, 0 skipped'
}

lanes_run_each_test_once_and_keep_its_verdict() {
	export TEST_LANES=2
	verdict 'fails_by_*' 1 '^0 ok, 3 failed, 0 skipped'
	[ "$(grep '^FAIL: ' "$tmp/out" | sort -u | wc -l)" = 3 ]
	verdict returns 0 '^1 ok, 0 failed, 0 skipped'
	verdict skips 77 '^SKIP: skips: 0 devices'
}

a_skip_gives_its_reason() {
	verdict skips 77 '^SKIP: skips: 0 devices'
}

a_mistyped_name_is_an_error() {
	verdict no_such_test 2 'no test matches'
}

only_real_passes_are_counted() {
	[ "$(tally 0 '')" = '1 passed, 0 failed' ]
	[ "$(tally 1 '')" = '0 passed, 1 failed' ]
	[ "$(tally 77 'no device\n')" = '0 passed, 0 failed' ]
	[ "$(tally 0 'PASS: a\nSKIP: b\n')" = '1 passed, 0 failed' ]
	[ "$(tally 139 'PASS: a\ncut sho')" = '1 passed, 1 failed' ]
	[ "$(tally 1 'FAIL: a\nFAIL: b\n')" = '0 passed, 2 failed' ]
}

# total_of LOG: succeeds if a suite that printed this would.
total_of() {
	printf '%b' "$1" >"$tmp/run.log"
	"$srcdir/tests/support/report" total "$tmp"
}

a_suite_succeeds_only_if_something_passed_and_nothing_failed() {
	local log

	total_of 'PASS: a\nSKIP: b\n'
	for log in '' 'SKIP: a\n' 'PASS: a\nFAIL: b\n'; do
		! total_of "$log" || fail "it succeeded with: $log"
	done
}

a_digest_repeats_failures_and_counts_as_none() {
	printf 'PASS: a\n' >"$tmp/good.log"
	[ -z "$("$srcdir/tests/support/report" digest "$tmp")" ]
	printf 'PASS: b\n| why\nFAIL: c\n' >"$tmp/bad.log"
	[ "$("$srcdir/tests/support/report" digest "$tmp")" = $'! | why\n! FAIL: c' ]
}

a_summary_has_the_failures_then_one_line_for_each_reason_to_skip() {
	local report=$srcdir/tests/support/report

	cd "$tmp"
	printf '%s\n' 'PASS: a' 'SKIP: b: it needs X: see Y' 'SKIP: rxe0: b: it needs X: see Y' \
		'SKIP: soft:junk: c: soft:junk has no Z' 'SKIP: soft:siw: c: soft:siw has no Z' \
		'SKIP: d_* (2 in all): it needs X: see Y' '| why' 'FAIL: e' >run.log
	cp run.log before
	[ "$("$report" judge run 1 run.log 0 | wc -l)" = 1 ]
	"$report" summary . >out && fail "it succeeded"
	diff - out <<-EOF

		Failed, in ./run.log:
		    | why
		    FAIL: e

		Skipped, by reason:
		      3 it needs X: see Y
		      2 soft:... has no Z

		5 skipped
		1 passed, 1 failed
	EOF
	cmp before run.log
}

# No job has this name, so none would run even without the refusal.
guest_jobs_are_refused_on_the_host() {
	cd "$tmp"
	"$srcdir/tests/run" guest no-such-job 2>"$tmp/out" && fail "it succeeded"
	grep 'only inside the guest' "$tmp/out"
}

a_leak_fails_its_test() {
	verdict returns 0 '^PASS: returns'
	verdict leaks 1 '^FAIL: leaks'
}

a_data_race_fails_its_test() {
	verdict returns 0 '^PASS: returns'
	verdict races 1 '^FAIL: races'
}

case $TEST_MODE in
valgrind | asan) run_tests a_leak_fails_its_test ;;
tsan) run_tests a_data_race_fails_its_test ;;
*)
	run_tests a_test_passes_only_by_returning a_skip_gives_its_reason \
		lanes_run_each_test_once_and_keep_its_verdict \
		a_mistyped_name_is_an_error only_real_passes_are_counted \
		a_suite_succeeds_only_if_something_passed_and_nothing_failed \
		a_summary_has_the_failures_then_one_line_for_each_reason_to_skip \
		a_digest_repeats_failures_and_counts_as_none guest_jobs_are_refused_on_the_host
	;;
esac
