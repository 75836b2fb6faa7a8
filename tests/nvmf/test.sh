#!/bin/bash
# The NVMe target of examples/nvmf on the soft device, against the scripted host of host.c.
. "${srcdir:?}/tests/support/test.sh"
. "$srcdir/tests/nvmf/target.sh"

exec 3>&1

one_target_outlives_every_scripted_host_and_keeps_nothing() {
	start_target soft "$loopback"
	NVMF_ADDRESS=$loopback NVMF_PORT=$port TEST_LANES=1 tests/nvmf/host >&3
	stop_target
}

the_target_refuses_bad_arguments() {
	local arguments

	for arguments in '' "$loopback" 'nowhere 0' "$loopback 0 0" "$loopback 0 64" "$loopback 0 2x"; do
		# shellcheck disable=SC2086 # several words
		IBAL_DEVICE=soft exits_with 1 examples/nvmf/nvmf-target $arguments 2>"$tmp/error"
		grep -q cores "$tmp/error"
	done
}

run_tests one_target_outlives_every_scripted_host_and_keeps_nothing the_target_refuses_bad_arguments
