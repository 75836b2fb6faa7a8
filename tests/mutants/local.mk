.PHONY: check-mutants check-mutants-guest

mutant_programs = tests/explore/explore tests/property/property tests/races/races
mutant_programs += tests/iwarp/iwarp tests/contract/contract
mutant_programs += tests/unit/unit tests/mlx5/mlx5 tests/mlx5/model.so

check-mutants: $(mutant_programs) ibal-stress
check-mutants-guest: tests/contract/contract
check-mutants check-mutants-guest:
	@export MUTANT_COMPILE='-I. $(AM_CPPFLAGS) $(CPPFLAGS) $(AM_CFLAGS) -O1 -w' \
		MUTANT_FLAGS_hooks=-DIBAL_TEST_HOOKS \
		MUTANT_FLAGS_explore='$(tests_explore_libwatched_a_CFLAGS)' \
		MUTANT_LINK_explore='$(tests_explore_world_so_LDFLAGS) $(tests_explore_world_so_OBJECTS) $(tests_explore_world_so_LDADD)' \
		MUTANT_LINK_property='$(tests_property_property_OBJECTS) $(tests_property_property_LDADD)' \
		MUTANT_LINK_unit='$(tests_unit_unit_OBJECTS) $(tests_unit_unit_LDADD)' \
		MUTANT_LINK_races='$(tests_races_races_OBJECTS) $(tests_races_races_LDADD)' \
		MUTANT_LINK_contract='$(tests_contract_contract_OBJECTS) $(tests_contract_contract_LDADD)' \
		MUTANT_LINK_iwarp='$(tests_iwarp_iwarp_OBJECTS) $(tests_iwarp_iwarp_LDADD)' \
		MUTANT_LINK_mlx5='$(tests_mlx5_mlx5_OBJECTS) $(tests_mlx5_mlx5_LDADD)' \
		MUTANT_LINK_stress='$(ibal_stress_OBJECTS) $(ibal_stress_LDADD)'; \
	$(run_tests) $(@:check-%=%) $(RUNS)
