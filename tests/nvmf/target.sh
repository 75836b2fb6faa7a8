# shellcheck shell=bash
# shellcheck disable=SC2154 # run_tests sets $tmp
# For tests of examples/nvmf. Source it after test.sh.
. "${srcdir:?}/tests/support/ping.sh"

# Whether it has begun to listen since its output was last emptied.
listens() {
	kill -0 "$target" || fail "the target has ended"
	[[ $(<"$tmp/target") == *listening* ]]
}

# start_target DEVICE ADDRESS: with two cores, on any port. Sets $target and $port.
start_target() {
	: >"$tmp/target"
	# shellcheck disable=SC2086 # the wrapper is a command with arguments
	IBAL_DEVICE=$1 ${TEST_WRAPPER-} examples/nvmf/nvmf-target "$2" 0 2 >>"$tmp/target" &
	target=$!
	await "the target" listens
	# shellcheck disable=SC2034 # for the caller
	port=$(<"$tmp/target")
	port=${port##* }
}

# Each of the two pools has every buffer back, and nothing of a connection is left.
dump_is_idle() {
	local dump

	: >"$tmp/target"
	kill -USR1 "$target"
	await "a dump" test -s "$tmp/target"
	dump=$(<"$tmp/target")
	[[ $dump == *held=0*held=0* && ! $dump =~ held=[1-9]|\ (qp|connreq|object|timer)\  ]]
}

# It must have let go of all that its hosts made it hold, and must exit in good order.
stop_target() {
	await "the target to be idle" dump_is_idle
	kill -TERM "$target"
	wait "$target"
}
