#!/bin/bash
. "${srcdir:?}/tests/support/test.sh"

the_child_writes_into_its_parents_memory() {
	IBAL_DEVICE=${IBAL_DEVICE:-soft} wrapped examples/two-processes >"$tmp/out"
	diff - "$tmp/out" <<<'the parent got "hello from the child"'
}

run_tests the_child_writes_into_its_parents_memory
