# The programs that are installed. Their tests are in tests/tools and tests/stress.

bin_PROGRAMS += ibal-ping ibal-cat ibal-ttcp
ibal_ping_SOURCES = tools/ping/ping.c tools/ping/ping_session.c tools/address.c
ibal_cat_SOURCES = tools/cat/cat.c tools/address.c tools/endpoint.c
ibal_ttcp_SOURCES = tools/ttcp/ttcp.c tools/ttcp/ttcp_report.c tools/ttcp/ttcp_transfer.c
ibal_ttcp_SOURCES += tools/address.c tools/endpoint.c
ibal_ping_LDADD = $(tool_ldadd)
ibal_cat_LDADD = $(tool_ldadd)
ibal_ttcp_LDADD = $(tool_ldadd)

include tools/sim/local.mk
include tools/stress/local.mk
