#!/bin/bash
# ibal-stress --check, on the soft device and on the mlx5 model. A guest job has rxe and siw.
. "${srcdir:?}/tests/support/test.sh"

# holds FILTER COMMAND...: the command's JSON is one object, of which the filter is true.
holds() {
	need jq jq
	"${@:2}" --json | tee "$tmp/json"
	jq -es "length == 1 and (.[0] | $1)" "$tmp/json"
}

check() {
	wrapped ./ibal-stress --check "$@"
}

on_mlx5() {
	"$srcdir/tests/mlx5/run" ./ibal-stress --check "$@"
}

a_sound_device_shows_no_quirk_and_needs_no_change() {
	holds '.advice == [] and (.devices | length == 1) and (.devices[0] | .quirks == [] and
		.loopback == "ok" and .fork == "safe" and .ports[0].state == "active" and
		(.ports[0].gid | startswith("fd")))' check --device soft
	check --device soft | tail -n 1 | grep -x 'Nothing to change.'
}

each_probe_finds_its_own_quirk_and_no_other() {
	for quirk in doubled no-resize reused-qpn reused-keys few-opcodes early-success no-rnr \
		rxe-status siw-status; do
		holds ".devices[0].quirks == [\"$quirk\"]" check --quirks $quirk
	done
}

a_profile_shows_what_was_probed_of_it() {
	for profile in mlx5 rxe siw; do
		holds '.devices[0] | .quirks != [] and
			.quirks == .quirks_set_by_name - .quirks_not_probed' check --device soft:$profile
	done
}

the_locked_memory_limit_is_the_process_s_own() {
	ulimit -S -l 64 || skip "the hard limit on locked memory is below 64 KiB"
	holds '.devices[0] | .locked_memory_limit == 65536 and (.limit_applies | not)' check --device soft
}

a_gid_index_that_does_not_exist_is_explained() {
	holds '(.devices[0] | .loopback == "failed" and (.ports[0].gid_reason | test("index 9"))) and
		(.advice | length == 1)' check --device soft --gid-index 9
}

libmlx5_is_listed_first_and_shows_its_quirks() {
	holds '[.devices[].name] == ["mlx5_0", "soft"] and (.devices[0] | .loopback == "ok" and
		["erased", "rounded"] - .quirks == [] and .ports[0].gid_index == 0 and
		["no-last-wqe", "dead-posts", "no-rnr"] - .quirks_not_shown == [])' on_mlx5
}

# The model has no netlink, by which a kernel says that it copies pinned pages on a fork.
the_advice_on_forks_goes_once_it_is_taken() {
	holds '.devices[0].fork == "unsafe" and (.advice | any(test("RDMAV_FORK_SAFE")))' on_mlx5
	on_mlx5 --device mlx5_0 | sed -n '/^To change:/,$p' | grep RDMAV_FORK_SAFE
	export RDMAV_FORK_SAFE=1
	holds '.devices[0].fork == "safe" and (.advice | any(test("FORK")) | not)' on_mlx5
}

run_tests a_sound_device_shows_no_quirk_and_needs_no_change \
	each_probe_finds_its_own_quirk_and_no_other a_profile_shows_what_was_probed_of_it \
	the_locked_memory_limit_is_the_process_s_own a_gid_index_that_does_not_exist_is_explained \
	libmlx5_is_listed_first_and_shows_its_quirks the_advice_on_forks_goes_once_it_is_taken
