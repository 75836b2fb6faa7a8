#!/bin/bash
# The five faults that the library exists to rule out.
# shellcheck source=tests/mutants/mutant.sh
. "${srcdir:?}/tests/mutants/mutant.sh"

# The gate keeps its test of the generation, so the dispatcher can take hold of a closing CQ.
take_the_state_test_out_of_the_gate() {
	mutate al/core/gate.h 'gate = load_acquire(&slot->gate);' \
		'gate = slot_state(slot, handle) ? handle : 0;'
	mutate al/core/gate.h 'atomic_load_explicit(&slot->gate, look) == gate_key(handle, mode)' \
		'slot_state(slot, handle)'
	mutate al/verbs/cq.c 'gate_admit(ibal_obj_handle(cq))' '!ibal_pin(ibal_obj_handle(cq), NULL)'
	recompile al/core/task.c
}

the_cq_destroy_race_is_caught() {
	take_the_state_test_out_of_the_gate
	explorer_finds 'actor->closing == 0|use after free|data race' \
		a_handler_against_its_cqs_destroy_runs_whole_or_not_at_all
	explorer_finds 'actor->closing == 0|use after free|data race' \
		a_notice_against_its_cqs_destroy_runs_whole_or_not_at_all
	test_fails races a_qp_destroyed_before_it_is_admitted_gets_its_completion_by_reclaim
}

under_stress_the_cq_destroy_race_is_caught() {
	take_the_state_test_out_of_the_gate
	build ibal-stress plain stress
	must_fail 'FAILED in cq-destroy' \
		"$tmp/ibal-stress" --device soft --threads 8 --seconds 100 --scenario cq-destroy
}

# A record is free as soon as a handler is chosen for it, so a post wraps round and writes over it.
a_doubled_send_completion_is_caught() {
	mutate al/request/ring.c 'round_up_pow2(depth + BATCH)' 'round_up_pow2(depth)'
	explorer_finds 'comes back (twice|before)|data race' \
		two_pollers_and_a_wrapping_ring_give_each_request_back_once
	test_fails races a_ring_that_wraps_round_a_stalled_deliverer_reports_each_send_once
}

a_trace_that_reads_a_request_after_its_post_is_caught() {
	mutate al/verbs/post.c 'while (unlikely(result == POST_AGAIN));' \
		'while (unlikely(result == POST_AGAIN));
		if (poster->traced) trace_chain(kind, poster, chain);'
	explorer_finds 'use after free|data race' \
		a_traced_post_touches_nothing_that_its_completion_has_freed
	test_fails races a_receive_that_is_freed_before_its_post_returns_is_not_touched
}

# The copy is bounded by the ring and the credit, but not by what the write has left.
a_write_overrun_is_caught() {
	mutate al/stream/copy.c 'min_size(piece.iov_len, protocol_room(protocol))' 'protocol_room(protocol)'
	explorer_finds 'overflow|use after free' two_streams_that_have_spent_their_credits_both_finish
}

a_crc_that_is_read_from_the_applications_memory_is_caught() {
	mutate al/provider/soft/iwarp/mpa.c \
		'ibal__crc32c_copy(builder->crc, builder->frame + builder->size, piece, len);' \
		'ibal__crc32c(builder->crc, piece, len);
		memcpy(builder->frame + builder->size, piece, len);'
	test_fails iwarp a_source_that_changes_while_it_is_read_never_breaks_a_connection
}

run_mutants
