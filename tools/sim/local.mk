# ibal-sim, the library that it preloads, and that library's sysfs. The tests are in tests/sim.
simdir = $(pkglibdir)/sim

if HAVE_SIM
bin_PROGRAMS += ibal-sim
sim_PROGRAMS = tools/sim/ibal-sim.so
endif

ibal_sim_SOURCES = tools/sim/command.c tools/sim/launcher.c tools/sim/program.c tools/sim/run.c
ibal_sim_CPPFLAGS = $(AM_CPPFLAGS) \
	-DSIM_FOLDER_FROM_BINDIR="\"$$(realpath -ms --relative-to='$(bindir)' '$(simdir)')\""
ibal_sim_LDADD = libibal.a
EXTRA_ibal_sim_DEPENDENCIES = tools/sim/ibal-sim.so tools/sim/sysfs-tree/class

# It needs only libc, and exports none of libibal.a: the program may have a copy of its own.
tools_sim_ibal_sim_so_CFLAGS = $(AM_CFLAGS) -fno-strict-aliasing
tools_sim_ibal_sim_so_LDFLAGS = -shared -Wl,--exclude-libs,ALL \
	-Wl,--wrap=ibal__soft_cq_push,--wrap=ibal__soft_poll_cq \
	-Wl,--wrap=ibal__soft_block_borrow,--wrap=ibal__soft_block_return
tools_sim_ibal_sim_so_LDADD = libibal.a
tools_sim_ibal_sim_so_SHORTNAME = so

tools_sim_ibal_sim_so_SOURCES = tools/sim/cm.c
tools_sim_ibal_sim_so_SOURCES += tools/sim/cm_id.c
tools_sim_ibal_sim_so_SOURCES += tools/sim/control.c
tools_sim_ibal_sim_so_SOURCES += tools/sim/data_path.c
tools_sim_ibal_sim_so_SOURCES += tools/sim/device.c
tools_sim_ibal_sim_so_SOURCES += tools/sim/file.c
tools_sim_ibal_sim_so_SOURCES += tools/sim/libc.c
tools_sim_ibal_sim_so_SOURCES += tools/sim/object.c
tools_sim_ibal_sim_so_SOURCES += tools/sim/port.c
tools_sim_ibal_sim_so_SOURCES += tools/sim/qp.c
tools_sim_ibal_sim_so_SOURCES += tools/sim/run.c
tools_sim_ibal_sim_so_SOURCES += tools/sim/tsan.c
tools_sim_ibal_sim_so_SOURCES += tools/sim/verbs.c

tools/sim/sysfs-tree/class: $(srcdir)/tools/sim/sysfs
	$(AM_V_GEN)rm -rf $@ && $(srcdir)/tools/sim/sysfs tools/sim/sysfs-tree

.PHONY: install-sim-sysfs uninstall-sim-sysfs clean-sim-sysfs
if HAVE_SIM
install-data-hook: install-sim-sysfs
uninstall-hook: uninstall-sim-sysfs
endif
mostlyclean-local: clean-sim-sysfs

install-sim-sysfs:
	$(srcdir)/tools/sim/sysfs "$(DESTDIR)$(simdir)/sysfs-tree"

uninstall-sim-sysfs:
	rm -rf "$(DESTDIR)$(simdir)/sysfs-tree"

clean-sim-sysfs:
	rm -rf tools/sim/sysfs-tree
