#!/bin/bash
# Mistakes in the object core.
# shellcheck source=tests/mutants/mutant.sh
. "${srcdir:?}/tests/mutants/mutant.sh"

a_missing_barrier_is_caught() {
	mutate al/core/pin_record.c 'survey->disturbs && mode == PIN_ASYMMETRIC' 'false'
	explorer_finds 'broken promise|data race' \
		a_pin_holds_against_a_destroy_while_its_record_is_still_buffered
}

a_pin_that_does_not_look_again_is_caught() {
	mutate al/core/gate.h 'atomic_load_explicit(&slot->gate, look) == gate_key(handle, mode)' 'true'
	recompile al/core/pin.c al/core/pin_user.c
	explorer_finds 'broken promise|data race' a_pin_holds_or_fails_against_a_destroy
}

an_unpin_with_no_release_is_caught() {
	mutate al/core/gate.h 'store_release(&entry->handle, PIN_FREE)' \
		'store_relaxed(&entry->handle, PIN_FREE)'
	recompile al/core/pin.c al/core/pin_user.c
	explorer_finds 'data race' a_pin_holds_or_fails_against_a_destroy
}

an_unpin_that_wakes_nobody_is_caught() {
	mutate al/core/gate.h '	ibal__wake(handle);' ';'
	recompile al/core/pin.c al/core/pin_user.c
	explorer_finds 'lost wake-up' a_pin_holds_or_fails_against_a_destroy
}

a_last_put_that_wakes_nobody_is_caught() {
	mutate al/core/ref.c 'ibal__wake(obj);' ''
	explorer_finds 'lost wake-up' a_tryget_holds_or_fails_against_a_destroy
}

a_gate_with_no_generation_check_is_caught() {
	mutate al/core/slot.h 'word >> 32 == (handle >> SLOT_INDEX_BITS << 4) + SLOT_LIVE' \
		'(word >> 32 & 15) == SLOT_LIVE'
	recompile al/core/pin.c al/core/pin_user.c al/core/ref.c
	explorer_finds 'broken promise' a_stale_handle_never_reaches_the_next_object_in_its_slot
	test_fails property random_calls_on_objects_give_what_the_model_says
}

a_commit_that_does_not_check_its_parents_again_is_caught() {
	mutate al/core/obj.c 'if (!takes_dependents(parent))' 'if (false)'
	explorer_finds 'lost wake-up' a_commit_against_a_parents_destroy_leaves_nothing_behind
}

a_second_destroyer_that_also_wins_is_caught() {
	mutate al/core/destroy.c 'return live ? 0 : ibal__fail_handle(obj);' 'return 0;'
	explorer_finds 'broken promise' of_two_destroyers_one_wins
}

a_parent_that_does_not_wait_for_what_it_owns_is_caught() {
	mutate al/core/destroy.c 'if (!list_empty(&object->dependents)) {' 'if (false) {'
	test_fails property random_calls_on_objects_give_what_the_model_says
}

an_object_that_two_dispatchers_advance_at_once_is_caught() {
	mutate al/core/destroy.c 'under_way->busy = true;' ''
	explorer_finds 'broken promise|use after free|data race' \
		a_diamond_destroyed_from_both_sides_goes_from_the_bottom_up
}

a_thread_that_exits_with_its_record_in_the_registry_is_caught() {
	mutate al/core/pin_record.c 'list_remove(&self.listings[mode].link);' ';'
	explorer_finds 'use after free|data race' a_close_outlasts_a_thread_that_exits_with_a_pin
}

a_timeout_that_reports_success_is_caught() {
	mutate al/core/wait.c 'return time_out(object, timeout_ms);' 'return 0;'
	explorer_finds 'broken promise' a_timeout_against_the_last_put_frees_nothing
}

run_mutants
