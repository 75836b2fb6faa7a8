check_PROGRAMS += tests/stress/sabotaged
tests_stress_sabotaged_SOURCES = $(stress_sources) tests/stress/saboteur.c
tests_stress_sabotaged_LDFLAGS = -Wl,--wrap=ibal_mr_create,--wrap=ibal_qp_create,--wrap=ibal_qp_post_send
