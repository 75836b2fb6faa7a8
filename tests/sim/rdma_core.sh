#!/bin/bash
# rdma-core's own suite, which Debian ships as documentation, partly compressed.
. "${srcdir:?}/tests/support/test.sh"

suite=/usr/share/doc/rdma-core/tests
passes_on_rxe=87

rdma_core_s_suite_passes_as_on_rxe() {
	local ran skipped

	[ -f $suite/run_tests.py ] || skip "$suite is missing: install the package python3-pyverbs"
	cp -r $suite "$tmp"
	gunzip -r "$tmp/tests"
	./ibal-sim /usr/bin/python3 "$tmp/tests/run_tests.py" --dev rxe0 --gid 1 -v 2>&1 | tee "$tmp/out"
	ran=$(sed -n 's/^Ran \([0-9]*\) tests.*/\1/p' "$tmp/out")
	skipped=$(sed -n 's/^OK (skipped=\([0-9]*\))$/\1/p' "$tmp/out")
	((ran - ${skipped:?} >= passes_on_rxe)) || fail "only $((ran - skipped)) tests have passed"
}

run_tests rdma_core_s_suite_passes_as_on_rxe
