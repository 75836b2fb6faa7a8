#!/bin/bash
# A sanitized program on the installed simulator, which has no sanitizer itself.
. "${srcdir:?}/tests/support/test.sh"

stress_under() {
	local program=sanitize/$1/ibal-stress

	[ -x "$program" ] || skip "it needs the build that \"make check-$1\" makes"
	"sim-root${INSTALLED_BINDIR:?}/ibal-sim" "$program" --device rxe0 --address 127.0.0.1 --seconds 3
}

addresssanitizer_reports_nothing() { stress_under asan; }
threadsanitizer_reports_nothing() { stress_under tsan; }

run_tests addresssanitizer_reports_nothing threadsanitizer_reports_nothing
