#!/bin/bash
# Mistakes in posting, delivering and draining.
# shellcheck source=tests/mutants/mutant.sh
. "${srcdir:?}/tests/mutants/mutant.sh"

# ---- Delivery ----

no_poll_after_arming_is_caught() {
	mutate al/verbs/cq.c 'turn = deliver_unnested(cq, (struct turn){ lock_briefly(cq), turn.left, false });' \
		'turn.guard = lock_briefly(cq);'
	explorer_finds 'lost wake-up' no_completion_is_missed_while_the_library_arms
}

no_look_after_the_users_arming_is_caught() {
	mutate al/verbs/cq.c $'\tlook_after_arming(cq);' ''
	explorer_finds 'lost wake-up' an_arm_against_a_completion_loses_no_notice
}

a_short_turn_that_overlooks_the_dispatcher_is_caught() {
	mutate al/verbs/cq.c 'end_delivery(cq, turn.guard, false);' \
		'cq->delivering = false; biased_unlock(turn.guard);'
	explorer_finds 'lost wake-up' \
		a_dispatcher_that_finds_a_process_call_delivering_comes_back_to_arm
}

a_second_deliverer_at_once_is_caught() {
	mutate al/verbs/cq.c 'if (unlikely(cq->delivering))' 'if (false)'
	explorer_finds 'broken promise' two_pollers_and_a_wrapping_ring_give_each_request_back_once
}

a_dispatcher_that_forgets_that_it_missed_its_turn_is_caught() {
	mutate al/verbs/cq.c $'\t\tcq->missed = true;' ''
	explorer_finds 'lost wake-up' \
		a_dispatcher_that_finds_a_process_call_delivering_comes_back_to_arm
}

a_deliverer_that_keeps_a_queue_through_its_teardown_is_caught() {
	mutate al/verbs/cq.c 'count = reap_lone(cq, &lone);' \
		'count = reap_lone(cq, &lone); biased_unlock(guard); turn.guard = biased_lock(&cq->lock);'
	mutate al/verbs/cq.c 'ctx = (struct pin_ctx){ record, queue->handle };
			if' 'biased_unlock(turn.guard); turn.guard = biased_lock(&cq->lock);
			ctx = (struct pin_ctx){ record, queue->handle }; if'
	explorer_finds 'use after free|data race' a_poller_against_a_qps_teardown_touches_nothing_of_it
}

a_descriptor_that_is_cleared_with_no_look_afterwards_is_caught() {
	mutate al/verbs/cq.c 'end_delivery(cq, guard, !turn.dry || has_backlog(cq));' \
		'end_delivery(cq, guard, false); if (clears) ibal__cq_fd_clear(&cq->fd, cq->dev);'
	explorer_finds 'lost wake-up' a_cqs_descriptor_misses_no_completion
}

# ---- The ring ----

a_record_that_is_free_before_it_is_copied_out_is_caught() {
	mutate al/request/ring.h 'int count = 0;' 'int count = 0; store_release(&ring->head, end);'
	recompile al/verbs/cq.c
	explorer_finds 'comes back|data race' \
		results_among_silent_sends_are_copied_out_before_their_room_is_free
}

a_ring_with_no_slack_for_a_lent_batch_is_caught() {
	mutate al/request/ring.c 'round_up_pow2(depth + BATCH)' 'round_up_pow2(depth)'
	explorer_finds 'comes back|data race' \
		results_stay_whole_under_a_handler_while_another_thread_fills_the_queue
}

a_ring_whose_slack_is_one_short_is_caught() {
	mutate al/request/ring.c 'round_up_pow2(depth + BATCH)' 'round_up_pow2(depth + BATCH - 1)'
	test_fails property a_ring_gives_what_the_model_says_for_any_completions
}

a_later_failure_that_is_taken_as_proof_of_success_is_caught() {
	mutate al/request/ring.c 'seq, succeeded && !is_receive);' 'seq, !is_receive);'
	test_fails contract a_read_whose_flush_is_lost_does_not_succeed_by_a_later_failure
	test_fails property a_ring_gives_what_the_model_says_for_any_completions
}

a_doubled_entry_that_is_believed_is_caught() {
	mutate al/request/ring.c 'ring_distance(wc->wr_id, ring_wr_id(ring, ring->done));' '0;'
	test_fails property a_ring_gives_what_the_model_says_for_any_completions
}

# ---- Posting ----

a_depth_that_is_not_enforced_is_caught() {
	mutate al/verbs/post.h 'load_acquire(&ring->head) + ring->depth' 'first + ring->depth'
	recompile al/verbs/post.c
	test_fails property random_posts_and_destroys_give_what_the_model_says
}

a_short_post_that_ignores_the_depth_is_caught() {
	mutate al/verbs/post.h 'one ? full :' 'one ? first + 1 :'
	recompile al/verbs/qp.c
	test_fails property random_posts_and_destroys_give_what_the_model_says
}

a_full_queue_that_does_not_look_again_is_caught() {
	mutate al/verbs/post.c $'queue->ring.depth))\n\t\treturn false;' $'queue->ring.depth))\n\t\treturn true;'
	explorer_finds 'lost wake-up' a_full_queue_against_a_completion_becomes_writable
}

# ---- The bias and the memos ----

a_revocation_without_the_barrier_is_caught() {
	mutate al/verbs/biased_lock.c 'ibal__fence_all_threads(lock->object)' false
	explorer_finds 'data race' a_revoker_sees_an_owner_whose_flag_is_still_buffered
}

a_revocation_that_does_not_wait_for_the_flag_is_caught() {
	mutate al/verbs/biased_lock.c 'load_acquire(&entry->inside.held)' false
	explorer_finds 'data race' a_locks_owner_and_its_revoker_are_never_both_inside
}

a_flag_that_passes_to_the_next_owner_is_caught() {
	mutate al/verbs/biased_lock.c '!lock->threads[i] || lock->threads[i] == thread' true
	explorer_finds 'data race' a_former_owner_does_not_disturb_the_thread_that_has_the_bias_now
}

a_memo_that_skips_the_gate_is_caught() {
	mutate al/core/gate.h 'pin_record(ctx.record, entry, memo->slot, ctx.handle, PIN_ASYMMETRIC)' \
		'pin_record(ctx.record, entry, memo->slot, ctx.handle, PIN_ASYMMETRIC) || ctx.handle'
	recompile al/verbs/qp.c
	explorer_finds 'broken promise|use after free|data race' \
		a_post_by_memo_against_a_destroy_is_refused_or_comes_back_once
}

a_handlers_pin_that_skips_the_gate_is_caught() {
	mutate al/core/gate.h 'likely(load_acquire(&slot->gate) == gate_key(ctx.handle, PIN_ASYMMETRIC))' true
	recompile al/verbs/cq.c
	explorer_finds 'broken promise|use after free|data race' \
		a_poll_by_memo_against_a_destroy_runs_whole_or_not_at_all
}

a_handlers_pin_with_neither_fence_nor_barrier_is_caught() {
	mutate al/core/pin.c 'atomic_store(&entry->handle, ctx.handle);' ''
	explorer_finds 'broken promise|use after free|data race' \
		a_handlers_fenced_pin_holds_or_fails_against_a_destroy
}

# ---- Closing MRs ----

an_mr_that_does_not_wait_for_the_handler_is_caught() {
	mutate al/verbs/cq.c '<= load_acquire(&queue->ring.retired)' '<= load_acquire(&queue->ring.head)'
	explorer_finds 'broken promise|use after free|data race' \
		an_mr_waits_for_the_handler_of_a_request_that_names_it
}

an_mr_that_waits_for_no_request_is_caught() {
	mutate al/verbs/mr.c 'mr->native ? await_requests(mr) : 0' 0
	test_fails property random_posts_and_destroys_give_what_the_model_says
}

a_queue_that_takes_the_other_uses_of_its_key_with_it_is_caught() {
	mutate al/verbs/keys.c 'replace_in(shard, use, next_of_key(use));' 'replace_in(shard, use, use);'
	test_fails contract an_mr_waits_for_the_last_of_the_qps_that_name_it
}

a_table_of_keys_that_goes_by_the_pds_wrapper_is_caught() {
	mutate al/verbs/qp.c 'poster->keys.await = ' \
		'poster->keys.context = (void *)qp->pd; poster->keys.await = '
	mutate al/verbs/mr.c 'mr->pd->native->context' '(void *)mr->pd'
	test_fails contract an_mr_waits_for_a_receive_posted_through_another_wrapper_of_its_pd
}

a_use_that_is_recycled_while_in_use_is_caught() {
	mutate al/verbs/keys.c 'if (load_relaxed(&use->last) <=' 'if (0 <='
	explorer_finds 'broken promise' a_keys_use_is_recycled_only_when_no_closing_mr_needs_it
}

a_refused_post_that_does_not_undo_its_keys_is_caught() {
	mutate al/verbs/post.c $'\t\t\t\tkey_use_undo(use, first);' ';'
	explorer_finds 'lost wake-up' a_refused_chain_neither_holds_a_closing_mr_nor_lets_it_go
}

an_mr_that_waits_for_a_post_that_may_yet_be_refused_is_caught() {
	mutate al/verbs/keys.h 'last <= tail ? last : load_relaxed(&use->before)' last
	recompile al/verbs/cq.c
	explorer_finds 'lost wake-up' a_refused_chain_neither_holds_a_closing_mr_nor_lets_it_go
}

an_mr_that_takes_a_later_srq_buffer_for_its_own_is_caught() {
	mutate al/verbs/shared_queue.c 'const uint64_t returned = load_acquire(&use->returned);' \
		'const uint64_t early = load_relaxed(&use->last);'
	mutate al/verbs/shared_queue.c 'returned >= load_relaxed(&use->last)' \
		'load_acquire(&use->returned) >= early'
	explorer_finds 'broken promise' a_refused_chain_neither_holds_a_closing_mr_nor_lets_it_go
}

# ---- Silent sends ----

no_probe_for_a_waiter_is_caught() {
	mutate al/verbs/qp_state.c 'ibal__post_probe(&qp->sq);' ''
	explorer_finds 'lost wake-up|livelock' an_mr_under_a_silent_tail_gets_its_answer_while_the_tail_grows
}

no_probe_before_the_flush_is_caught() {
	mutate al/verbs/post.c $'\n\tpost_probe(queue);' ''
	explorer_finds 'lost wake-up' a_silent_send_against_a_disconnect_arrives_or_comes_back_flushed
}

a_full_ring_that_ends_silent_is_caught() {
	mutate al/verbs/post.h ' || seq == full' ''
	recompile al/verbs/qp.c al/verbs/post.c
	explorer_finds 'has no room' a_queue_that_silent_sends_have_filled_empties_by_itself
}

# ---- Datagrams ----

a_post_that_lets_go_of_its_ah_early_is_caught() {
	mutate al/verbs/post.c 'poster->ahs[poster->ah_count++] = handle;' 'ibal_unpin(handle);'
	explorer_finds 'broken promise|use after free|data race' \
		a_post_is_refused_or_else_holds_its_closing_ah
}

a_post_that_leaves_recovery_to_the_dispatcher_is_caught() {
	mutate al/verbs/qp.c 'load_relaxed(&queue->poster.suspect)' 0
	explorer_finds 'broken promise' a_send_that_follows_a_failed_one_finds_the_qp_recovered
}

a_refused_chain_that_keeps_its_ahs_is_caught() {
	mutate al/verbs/post.c 'i < poster->ah_count' 'i < 0'
	test_fails contract a_refused_chain_holds_none_of_its_ahs_and_an_accepted_one_all
}

# ---- The end of a QP ----

a_teardown_that_trusts_the_device_to_flush_is_caught() {
	mutate al/verbs/cq.c 'ibal__ring_flush(&queue->ring, 0);' ''
	explorer_finds 'has not come back|lost wake-up' \
		a_post_against_a_teardown_comes_back_once_whatever_the_device_does
}

a_disconnect_event_that_overtakes_the_requests_is_caught() {
	mutate al/verbs/qp_state.c '!awaits_handlers(&qp->sq) && !awaits_handlers(&qp->rq) &&' ''
	explorer_finds 'broken promise' a_qp_that_fails_in_two_ways_under_a_post_ends_once
}

run_mutants
