#!/bin/bash
# Verifies a model in full, and then that each mistake that it defines makes it fail as it says.
# usage: spin.sh MODEL [-DNAME=VALUE...]
# shellcheck disable=SC2317 # the tests are made at run time
# shellcheck source=tests/support/test.sh
. "${srcdir:?}/tests/support/test.sh"

name=$1
model=$srcdir/tests/model/$name.pml
options=("${@:2}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# verify MISTAKE
verify() {
	(cd "$work" && MISTAKE=$1 ./pan -m1000000 -w22 -n) | tee "$tmp/out"
	! grep -q 'max search depth too small' "$tmp/out" || fail "the search was cut short"
}

holds() {
	need spin spin
	(cd "$work" && spin "${options[@]}" -a "$model" && ${CC:-cc} -O1 -w -DSAFETY -o pan pan.c)
	verify 0
	grep -q 'errors: 0$' "$tmp/out" || fail "the model has an error"
	! grep -q 'Search not completed' "$tmp/out" || fail "the search was cut short"
	grep 'states, stored' "$tmp/out" >"$work/states"
}

names_functions_that_exist() {
	local function functions

	read -ra functions <<<"$(sed -n 's/^ \* Stands for://p' "$model" | tr -d '\n')"
	((${#functions[@]})) || fail "the model names no function"
	for function in "${functions[@]}"; do
		grep -Eq "^[a-zA-Z].*[ *]$function\(" "$srcdir"/al/*/*.[ch] ||
			fail "the library has no $function(): bring the model up to date"
	done
}

# fails NUMBER KIND
fails() {
	need spin spin
	verify "$1"
	grep -q "^pan:1: .*$2" "$tmp/out" || fail "the verifier reports no $2"
}

tests=()
# add TEST COMMAND...
add() {
	eval "$1() { ${*:2}; }"
	tests+=("$1")
}

add "the_${name}_model_holds" holds
add "the_${name}_model_names_functions_that_exist" names_functions_that_exist
while read -r mistake number kind; do
	add "the_${name}_model_fails_with_${mistake,,}" fails "$number" "'$kind'"
done < <(sed -nE 's,^#define (\w+)\s+([0-9]+) +/\* (assertion|end state):.*,\1 \2 \3,p' "$model")

run_tests "${tests[@]}"
status=$?
[ ! -f "$work/states" ] || cat "$work/states"
exit $status
