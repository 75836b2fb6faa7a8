.PHONY: check-package check-rdma-core coverage

# Each run makes a build of its own.
check-package:
	@$(srcdir)/scripts/need git autoreconf:autoconf go-md2man clang setpriv:util-linux \
		aarch64-linux-gnu-gcc:gcc-aarch64-linux-gnu
	@rm -f $(distdir).tar.gz
	@$(MAKE) $(AM_MAKEFLAGS) -s dist
	@export TARBALL=$(abs_builddir)/$(distdir).tar.gz; $(run_tests) package $(RUNS)

check-rdma-core:
	@$(run_tests) rdma-core $(RUNS)

coverage:
	@$(srcdir)/scripts/need gcovr
	@$(srcdir)/scripts/sanitize coverage $(variant_options) CFLAGS='-O0 -g'
	@$(MAKE) $(AM_MAKEFLAGS) -C sanitize/coverage all-am test-programs
	@set -f; cd sanitize/coverage && CC='$(CC)' CXX='$(CXX)' GUEST='$(GUEST)' \
		src/scripts/coverage $(RUNS)
