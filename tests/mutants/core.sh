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

a_pin_with_neither_fence_nor_barrier_is_caught() {
	mutate al/core/gate.h 'atomic_store(&entry->handle, handle);' \
		'store_release(&entry->handle, handle);'
	recompile al/core/pin.c al/core/pin_user.c
	explorer_finds 'broken promise|data race' \
		a_pin_holds_against_a_destroy_while_its_record_is_still_buffered
}

a_pin_in_a_record_that_has_been_dropped_is_caught() {
	mutate al/core/gate.h 'atomic_load_explicit(&record->standing[mode], look) == RECORD_LISTED' \
		'record != NULL'
	recompile al/core/pin.c al/core/pin_user.c
	explorer_finds 'broken promise|data race' \
		a_pin_holds_against_the_sweep_that_drops_its_threads_record
}

an_inline_pin_that_does_not_look_again_is_caught() {
	mutate include/ibal/internal/pin.h '(&slot->gate, __ATOMIC_RELAXED) != obj))
		return ibal__pin_again' '(&slot->gate, __ATOMIC_RELAXED) && 0))
		return ibal__pin_again'
	MUTANT_COMPILE="-I$tmp/src/include $MUTANT_COMPILE"
	recompile tests/explore/inline_pin.c
	explorer_finds 'broken promise|data race' an_inline_pin_holds_or_fails_against_a_destroy
}

a_sweep_that_drops_a_record_with_a_pin_is_caught() {
	mutate al/core/pin_record.c 'if (empty)' 'if (true)'
	explorer_finds 'broken promise|data race' \
		a_pin_holds_against_the_sweep_that_drops_its_threads_record
}

a_sweep_that_drops_nothing_is_caught() {
	mutate al/core/pin_record.c 'if (empty)' 'if (false)'
	test_fails unit teardown_stops_reading_an_idle_threads_record_until_it_pins_again
}

a_counted_pin_that_does_not_look_again_is_caught() {
	mutate al/core/pin_counted.c '!pinned && !slot_is_live(slot, handle)' 'false'
	explorer_finds 'broken promise|data race|use after free' \
		a_counted_pin_holds_or_fails_against_a_destroy
}

a_timer_that_does_not_wait_for_arrivals_is_caught() {
	mutate al/core/dispatch.c '#define EXPIRY_ROUNDS 4' '#define EXPIRY_ROUNDS 0'
	test_fails unit an_expired_timer_waits_for_all_that_has_arrived
}

a_pass_with_no_limit_on_backlog_or_time_is_caught() {
	mutate al/core/dispatch.c '|| postponed' ''
	mutate al/core/dispatch.c '|| now >= until' ''
	test_fails unit teardown_keeps_up_with_tasks_that_create_and_destroy
	test_fails unit a_busy_task_runs_between_any_two_slow_calls
}

slow_work_on_every_thread_is_caught() {
	mutate al/core/dispatch.c 'lanes->slow_running++;' ''
	mutate al/core/dispatch.c '(*lanes)->slow_running--;' ''
	explorer_finds 'broken promise' slow_work_leaves_one_of_two_threads_free_and_none_of_it_is_lost
}

an_unpin_with_no_release_is_caught() {
	mutate al/core/gate.h 'store_release(&entry->handle, PIN_FREE)' \
		'store_relaxed(&entry->handle, PIN_FREE)'
	recompile al/core/pin.c al/core/pin_user.c
	explorer_finds 'data race' a_pin_holds_or_fails_against_a_destroy
}

an_unpin_that_wakes_nobody_is_caught() {
	mutate al/core/pin_record.c '	ibal__wake(handle);' ';'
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
