# The tutorial's programs are built from its text: the blocks after <!-- file: NAME --> make up NAME.

tutorial_page = $(srcdir)/docs/man/ibal-tutorial.7.md
tutorial_files = tutorial/echo.h tutorial/server.c tutorial/client.c
CLEANFILES += $(tutorial_files)

$(tutorial_files): $(tutorial_page)
	$(AM_V_GEN)$(MKDIR_P) $(@D) && \
		sed -n '/^<!-- file: $(@F) -->$$/,/^```$$/{/^<!--\|^```/!p}' $(tutorial_page) >$@
tutorial/server.c tutorial/client.c: tutorial/echo.h

check_PROGRAMS += tutorial/server
nodist_tutorial_server_SOURCES = tutorial/server.c
tutorial_server_CFLAGS = $(AM_CFLAGS) -Wno-unused-parameter
check_PROGRAMS += tutorial/client
nodist_tutorial_client_SOURCES = tutorial/client.c
tutorial_client_CFLAGS = $(AM_CFLAGS) -Wno-unused-parameter
