# shellcheck shell=bash
# Puts a fault into a copy of the source, and requires that a named test then fails:
#
#	a_missing_barrier_is_caught() {
#		mutate al/core/pin_record.c '? barrier() : 0' '? 0 : 0'
#		explorer_finds 'broken promise' a_pin_holds_against_a_destroy
#		test_fails unit on_closing_waits_for_the_pin_of_every_thread
#	}
#
# Only the changed files are compiled, and the linker takes them in place of the archive's own.
# local.mk supplies the commands. A mutant that does not apply, compile or link is a failure.

# shellcheck source=tests/support/test.sh
. "${srcdir:?}/tests/support/test.sh"

: "${MUTANT_COMPILE:?run this through make check-mutants}"
LIMIT_S=120
sources=()

# mutate FILE OLD NEW: OLD must occur exactly once.
mutate() {
	local copy=$tmp/src/$1 text

	mkdir -p "${copy%/*}"
	[ -f "$copy" ] || cp "$srcdir/$1" "$copy"
	text=$(<"$copy")
	[[ $text == *"$2"* ]] || fail "the mutant does not apply: $1 lacks \"$2\""
	[[ ${text#*"$2"} != *"$2"* ]] || fail "the mutant is ambiguous: $1 repeats \"$2\""
	printf '%s\n' "${text/"$2"/"$3"}" >|"$copy"
	[[ $1 == *.h || " ${sources[*]} " == *" $copy "* ]] || sources+=("$copy")
}

# recompile GLOB...: the files through which a changed header is to take effect.
recompile() {
	local glob

	for glob; do
		# shellcheck disable=SC2206 # it is a pattern
		sources+=("$srcdir"/$glob)
	done
}

# build OUTPUT FLAVOUR PROGRAM: compiles with MUTANT_FLAGS_<flavour>, links with MUTANT_LINK_<program>.
build() {
	local flags=MUTANT_FLAGS_$2 link=MUTANT_LINK_$3 objects=() source object

	[ ! -f "$tmp/$1" ] || return 0
	for source in "${sources[@]}"; do
		object=$tmp/$2-${source//\//-}.o
		objects+=("$object")
		# shellcheck disable=SC2086 # these are lists of words
		[ -f "$object" ] || $CC -I"$tmp/src" $MUTANT_COMPILE ${!flags} -c -o "$object" "$source" ||
			fail "the mutant does not compile"
	done
	# shellcheck disable=SC2086
	$CC -pthread -s -o "$tmp/$1" "${objects[@]}" ${!link} || fail "the mutant does not link"
}

# must_fail PATTERN COMMAND...
must_fail() {
	local status=0

	timeout "$LIMIT_S" "${@:2}" >"$tmp/out" 2>&1 || status=$?
	head -n 40 "$tmp/out"
	((status != 0)) || fail "the mutant survives ${*:2}"
	((status != 124)) || fail "the mutant is not caught within $LIMIT_S s by ${*:2}"
	grep -Eq "$1" "$tmp/out" || fail "${*:2} fails, but does not say \"$1\""
}

# explorer_finds PATTERN SCENARIO: and the seed that it prints must replay the same failure.
explorer_finds() {
	local seed

	build world.so explore explore
	cp tests/explore/explore "$tmp"
	must_fail "^FAIL: $2: .*($1)" "$tmp/explore" "$2"
	seed=$(sed -n 's/^  replay: .* --replay //p' "$tmp/out")
	must_fail "^FAIL: $2: .*($1)" "$tmp/explore" --replay "$seed"
}

# test_fails PROGRAM TEST: and it must pass without the fault.
test_fails() {
	local link=MUTANT_LINK_$1 flavour=plain runner=()

	[[ ${!link} != *libibal-hooks.a* ]] || flavour=hooks
	[ "$1" != mlx5 ] || runner=("$srcdir/tests/mlx5/run")
	"${runner[@]}" "tests/$1/$1" "$2" || fail "$2 does not pass even without the fault"
	build "$1" "$flavour" "$1"
	must_fail "^FAIL: $2: " "${runner[@]}" "$tmp/$1" "$2"
}

# Every function of the script whose name ends in _is_caught, and matches MUTANTS if that is set.
run_mutants() {
	local names

	mapfile -t names < <(compgen -A function | grep '_is_caught$' | grep -E "${MUTANTS:-.}")
	run_tests "${names[@]}"
}
