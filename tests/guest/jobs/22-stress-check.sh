#!/bin/bash
# ibal-stress --check on the kernel's devices, whose habits were measured with plain verbs.
. "${srcdir:?}/tests/support/test.sh"

# holds FILTER COMMAND...
holds() {
	need jq jq
	"${@:2}" --json | tee "$tmp/json"
	jq -e "$1" "$tmp/json"
}

check_finds_the_habits_of_rxe() {
	holds '.advice == [] and (.devices[0] | .loopback == "ok" and .fork == "safe" and
		.ports[0].gid == "::ffff:192.0.2.1" and .ports[0].gid_index == 1 and
		["junk", "rounded", "rxe-status"] - .quirks == [] and
		["erased", "no-resize", "no-rnr", "negative-errno"] - .quirks_not_shown == [])' \
		./ibal-stress --check --device rxe0
}

check_finds_an_address_for_siw_and_then_its_habits() {
	holds '.advice == [] and (.devices[0] | .loopback == "ok" and
		["destroy-flush", "dead-posts", "no-last-wqe", "negative-errno", "no-resize",
		"reused-qpn", "few-opcodes", "early-success", "no-rnr", "siw-status"] - .quirks == [])' \
		./ibal-stress --check --device siw0
}

check_leads_from_a_dead_port_to_a_routable_gid() {
	local check=(./ibal-stress --check --device rxe9)

	ip link add dcheck type dummy
	trap 'rdma link delete rxe9; ip link delete dcheck' EXIT
	rdma link add rxe9 type rxe netdev dcheck
	holds '.devices[0].ports[0].state == "down" and (.advice[0] | test("interface up"))' "${check[@]}"
	ip link set dcheck up
	ip address add 203.0.113.1/24 dev dcheck
	until ibv_devinfo -v -d rxe9 | grep 203.0.113.1; do
		((SECONDS < 300)) || fail "the address never became a GID"
	done
	holds '.advice == [] and .devices[0].ports[0].gid == "::ffff:203.0.113.1"' "${check[@]}"
}

check_names_a_low_limit_that_is_enforced() {
	need setpriv util-linux
	ulimit -l 8192
	holds '.devices[0].limit_applies and (.advice | any(test("ulimit -l")))' \
		setpriv --bounding-set -ipc_lock ./ibal-stress --check --device rxe0
}

run_tests check_finds_the_habits_of_rxe check_finds_an_address_for_siw_and_then_its_habits \
	check_leads_from_a_dead_port_to_a_routable_gid check_names_a_low_limit_that_is_enforced
