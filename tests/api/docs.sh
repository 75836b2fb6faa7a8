#!/bin/bash
# The code and the names that the docs show are real.
#
# A block of C is either file-scope code or statements. It is compiled after docs_prelude.h, and
# after whatever a comment on the line before it declares: <!-- given: struct conn *conn; -->
# Blocks after <!-- file: NAME --> are left to examples/tutorial, which builds and runs them.
. "${srcdir:?}/tests/support/test.sh"

shopt -s nullglob
docs=("$srcdir"/READM[E] "$srcdir"/*.md "$srcdir"/docs/*.md "$srcdir"/docs/man/*.md)
read -ra cc <<<"${CC:-cc} -I$srcdir/include ${IBVERBS_CFLAGS-} -std=gnu11 -D_GNU_SOURCE"
cc+=(-Wall -Wextra -Wno-unused -Wno-unused-parameter -Wunused-result -Werror -fsyntax-only)

# Writes each block into $tmp/blocks. man.sh compares the synopses with the headers.
extract() {
	rm -rf "$tmp/blocks"
	mkdir "$tmp/blocks"
	awk -v folder="$tmp/blocks" '
	function finish(file) {
		file = folder "/" ++count ".c"
		print given >file
		if (statements)
			print (code ~ /return [^;]/ ? "int" : "void") " shown(void) {" >file
		printf "#line %d \"%s\"\n%s", first, FILENAME, code >file
		if (statements)
			print (code ~ /return [^;]/ ? "return 0; }" : "}") >file
		close(file)
	}
	/^ *```/ && inside { finish(); inside = 0 }
	inside {
		code = code $0 "\n"
		if (substr($0, indent) ~ /^(\{|static |typedef |#)/)
			statements = 0
	}
	/^ *```c$/ && title != "# SYNOPSIS" && before !~ /^<!-- file: / {
		inside = statements = 1
		indent = index($0, "`")
		first = FNR + 1
		code = ""
		given = before
		if (gsub(/^ *<!-- given:|-->$/, "", given) != 2)
			given = ""
	}
	!inside && /^# / { title = $0 }
	NF { before = $0 }' "$@"
}

compile_blocks() {
	extract "$@"
	"${cc[@]}" -include "$srcdir/tests/api/docs_prelude.h" "$tmp"/blocks/*.c
}

every_block_of_c_compiles() {
	compile_blocks "${docs[@]}"
}

a_wrong_block_is_noticed() {
	local fence='```' code

	for code in 'ibal_destroy(qp.obj);' 'ibal_destroy(qp);' 'ibal_vanish(qp.obj);'; do
		printf '%s\n' "${fence}c" "$code" "$fence" >"$tmp/page.md"
		compile_blocks "$tmp/page.md" && echo compiled >>"$tmp/verdicts" || echo refused >>"$tmp/verdicts"
	done
	[ "$(xargs <"$tmp/verdicts")" = 'compiled refused refused' ]
}

# A name that ends in an underscore stands for a family.
every_name_in_the_docs_exists() {
	cd "$srcdir"
	scripts/sources | grep -v '^docs/' | xargs -d '\n' grep -ohwE '(ibal|IBAL)_\w+' |
		sort -u >"$tmp/real"
	grep -hv '^% "' "${docs[@]}" | grep -owE '(ibal|IBAL)_\w*[a-zA-Z]' | sort -u |
		comm -23 - "$tmp/real" >"$tmp/out"
	[ ! -s "$tmp/out" ] || fail "the docs name what does not exist: $(xargs <"$tmp/out")"
}

every_link_leads_to_a_file() {
	local doc link status=0

	for doc in "${docs[@]}"; do
		while read -r link; do
			[ -e "${doc%/*}/$link" ] || { echo "$doc: no $link" && status=1; }
		done < <(grep -oP '\]\(\K[\w./-]+(?=[#)])' "$doc" || true)
	done
	return $status
}

# A heading's anchor is its words in lower case, joined by hyphens, without other punctuation.
every_link_to_a_section_leads_to_a_heading() {
	local doc link file status=0

	for doc in "${docs[@]}"; do
		while read -r link; do
			file=${doc%/*}/${link%#*}
			[[ $link != '#'* ]] || file=$doc
			sed -En 's/^#+ //; T; s/[^[:alnum:]_ -]//g; s/ /-/g; s/.*/\L&/p' "$file" >"$tmp/anchors"
			grep -qxF "${link#*#}" "$tmp/anchors" || { echo "$doc: no $link" && status=1; }
		done < <(grep -oP '\]\(\K[\w./-]*#[\w-]+(?=\))' "$doc" || true)
	done
	return $status
}

run_tests every_block_of_c_compiles a_wrong_block_is_noticed every_name_in_the_docs_exists \
	every_link_leads_to_a_file every_link_to_a_section_leads_to_a_heading
