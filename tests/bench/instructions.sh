#!/bin/bash
# instructions.sh [--update]: fails if a request takes 5% more instructions than instructions.txt
# lists for it, or rewrites that list. BUILD, from the Makefile, says what the counts depend on.
set -euo pipefail
here=$(dirname "$0")
list=$here/instructions.txt
build="# ${BUILD:?run this through make check-instructions}"

counts=$("$here/instructions")
if [ "${1-}" = --update ]; then
	printf '%s\n' "$build" "$counts" | tee "$list"
	exit
fi
echo "PASS: every shape completes its requests and moves its bytes under callgrind"

read -r listed <"$list"
if [ "$listed" != "$build" ]; then
	echo "SKIP: the counts: the list is for \"${listed#'# '}\", and this is \"$BUILD\""
	exit
fi

awk '
	function verdict(ok, text) {
		print (ok ? "PASS: " : "FAIL: ") text
		failed += !ok
	}
	NR == FNR { if (!/^#/) listed[$1] = $2; next }
	!($1 in listed) { verdict(0, $1 " is not listed: run make update-instructions"); next }
	{
		# A count that has halved is more likely a broken measurement than a faster library.
		verdict($2 < 1.05 * listed[$1] && $2 > listed[$1] / 2,
			$1 " takes " $2 " instructions, and " listed[$1] " are listed")
		delete listed[$1]
	}
	END {
		for (name in listed)
			verdict(0, name " is listed, but was not counted")
		exit failed > 0
	}' "$list" - <<<"$counts"
