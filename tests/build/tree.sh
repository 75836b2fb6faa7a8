#!/bin/bash
# Rules of the tree that no compiler enforces.
. "${srcdir:?}/tests/support/test.sh"

# The guest's shell reads tests/guest/init, and tests/run gives bash the scripts that end in .sh.
every_script_that_is_run_by_name_is_executable() {
	local file

	cd "$srcdir"
	while read -r file; do
		[[ $file == *.sh || $file == tests/guest/init || -x $file ]] ||
			fail "$file needs chmod +x"
	done < <(scripts/sources | xargs -d '\n' awk 'FNR == 1 && /^#!/ { print FILENAME } { nextfile }')
}

# layering FILE INCLUDE
layering() {
	mkdir -p "$tmp/${1%/*}"
	echo "#include $2" >"$tmp/$1"
	(cd "$tmp" && "$srcdir/scripts/layering" "$1")
}

an_include_against_the_layers_is_refused() {
	local file header

	layering al/verbs/x.c '"al/core/class_ext.h"'
	layering al/stream/x.c '<ibal/cm.h>'
	while read -r file header; do
		if layering "$file" "$header"; then
			fail "$file may include $header"
		fi
	done <<-END
		complib/x.c <ibal/obj.h>
		al/core/x.c <infiniband/verbs.h>
		al/core/x.c "al/core/../verbs/provider.h"
		al/verbs/x.c "al/provider/soft/soft.h"
		al/verbs/x.c "al/core/instance.h"
		al/provider/soft/x.c "al/verbs/qp.h"
		al/request/x.c "al/provider/provider.h"
		al/cm/x.c <rdma/rdma_cma.h>
		al/pool/x.c "al/core/error.h"
		al/stream/x.c "al/provider/provider.h"
		examples/x.c "complib/list.h"
		include/ibal/obj.h <ibal/verbs.h>
	END
}

# object NAME SOURCE
object() {
	echo "$2" | ${CC:-cc} -x c -c -o "$tmp/$1.o" -
}

object_files_that_call_each_other_in_a_circle_are_refused() {
	object top 'void middle(void); void top(void) { middle(); }'
	object middle 'extern int count; void middle(void) { count++; }'
	object leaf 'int count; void leaf(void (*callback)(void)) { callback(); }'
	object circle 'int count; void top(void); void leaf(void) { top(); }'
	object user 'void top(void); void user(void) { top(); }'
	cd "$tmp"
	"$srcdir/scripts/link-cycles" user.o top.o middle.o leaf.o
	if "$srcdir/scripts/link-cycles" user.o top.o middle.o circle.o 2>out; then
		fail "a circle of three is let through"
	fi
	[ "$(grep -o '[a-z]*\.o$' out | sort | xargs)" = 'circle.o middle.o top.o' ] ||
		fail "the wrong files are named: $(<out)"
}

# A default build notices here what would break a build with --enable-dlopen. The versions are those
# that the linker gives to a program.
every_call_into_rdma_core_has_a_wrapper_with_its_version() {
	local libraries

	! grep -q 'define ENABLE_DLOPEN' config.h || skip "in this build the tools' link has shown it"
	read -ra libraries < <(sed -n 's/^USER_LIBS = //p' Makefile)
	sed -En 's/^\tX\("([^"]*)", [^,]*, (\w+),.*/\2@\1/p' "$srcdir"/al/provider/dlopen/*.c |
		sort >"$tmp/wrapped"
	${CC:-cc} -shared -o "$tmp/all.so" -Wl,--whole-archive libibal.a -Wl,--no-whole-archive \
		"${libraries[@]}"
	nm -Du "$tmp/all.so" ibal-{stress,ping,cat,ttcp} | awk '$2 ~ /@(IBVERBS|RDMACM)/ { print $2 }' |
		sort -u >"$tmp/called"
	grep -q ibv_open_device "$tmp/called"
	comm -23 "$tmp/called" "$tmp/wrapped" >"$tmp/out"
	[ ! -s "$tmp/out" ] || fail "add to the tables in al/provider/dlopen: $(xargs <"$tmp/out")"
}

run_tests every_script_that_is_run_by_name_is_executable an_include_against_the_layers_is_refused \
	object_files_that_call_each_other_in_a_circle_are_refused \
	every_call_into_rdma_core_has_a_wrapper_with_its_version
