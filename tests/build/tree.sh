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

run_tests every_script_that_is_run_by_name_is_executable an_include_against_the_layers_is_refused
