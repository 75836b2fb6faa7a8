#!/bin/bash
# The contract suite through libibverbs and librdmacm, less the tests of what is not simulated.
. "${srcdir:?}/tests/sim/built.sh"
set -euo pipefail
left_out=()

# leave_out NAME REASON
leave_out() {
	echo "SKIP: $1: $2"
	left_out+=("-$1")
}

leave_out verbs_objects_start_no_thread "ibal-sim has a thread in each process"
leave_out 'passing_the_locked_memory_limit_*' "ibal-sim locks no memory"
leave_out an_address_finds_its_verbs_device_and_never_the_soft_one \
	"under ibal-sim the device has the loopback addresses too"
export IBAL_DEVICE=rxe0 IBAL_TEST_ADDRESS=127.0.0.1 IBAL_TEST_ADDRESS6=::1 TEST_LANES=6
exec ./ibal-sim tests/contract/contract "${left_out[@]}"
