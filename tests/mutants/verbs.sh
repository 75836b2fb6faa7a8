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
	mutate al/verbs/cq.c 'unlikely(load_relaxed(&cq->deferred)))' 'false)'
	explorer_finds 'lost wake-up' \
		a_dispatcher_that_finds_a_process_call_delivering_comes_back_to_arm
}

a_second_deliverer_at_once_is_caught() {
	mutate al/verbs/cq.c 'if (unlikely(cq->delivering))' 'if (false)'
	explorer_finds 'broken promise' two_pollers_and_a_wrapping_ring_give_each_request_back_once
}

a_dispatcher_that_forgets_that_it_missed_its_turn_is_caught() {
	mutate al/verbs/cq.c $'\t\tcq->deferred |= DEFERRED_TASK;' ''
	explorer_finds 'lost wake-up' \
		a_dispatcher_that_finds_a_process_call_delivering_comes_back_to_arm
}

a_deliverer_that_keeps_a_queue_through_its_teardown_is_caught() {
	mutate al/verbs/cq.c 'queue = pop_ready(cq);' \
		'queue = pop_ready(cq); biased_unlock(turn.guard); turn.guard = biased_lock(&cq->lock);'
	explorer_finds 'use after free|data race' a_poller_against_a_qps_teardown_touches_nothing_of_it
}

a_short_turn_that_keeps_a_queue_through_its_teardown_is_caught() {
	mutate al/verbs/cq.c 'return budget - deliver_poll(cq, turn.guard, budget, &poll, record);' \
		'return budget - deliver_poll(cq, turn.guard, budget, &poll, record);
		biased_unlock(turn.guard); turn.guard = biased_lock(&cq->lock);'
	explorer_finds 'use after free|data race' a_poll_by_memo_against_a_destroy_runs_whole_or_not_at_all
}

a_descriptor_that_is_cleared_with_no_look_afterwards_is_caught() {
	mutate al/verbs/cq.c 'end_delivery(cq, guard, !turn.dry || has_backlog(cq));' \
		'end_delivery(cq, guard, false); if (clears) ibal__cq_fd_clear(&cq->fd, cq->dev);'
	explorer_finds 'lost wake-up' a_cqs_descriptor_misses_no_completion
}

a_short_turn_that_puts_completions_before_events_is_caught() {
	mutate al/verbs/cq.c ' || unlikely(has_events(cq)))' ')'
	test_fails mlx5 an_event_that_is_due_comes_before_the_completions_of_a_turn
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

a_lone_record_that_is_taken_under_its_handler_is_caught() {
	mutate al/request/ring.h 'tail == load_acquire(&ring->retired)' 'tail == load_acquire(&ring->head)'
	recompile al/verbs/qp.c
	explorer_finds 'broken promise|comes back|data race' \
		a_lone_result_stays_whole_under_its_handler_while_another_thread_posts
}

a_lone_record_that_outlasts_its_refused_post_is_caught() {
	mutate al/request/ring.c 'store_relaxed(&ring->lone, seq - 1);' ';'
	test_fails mlx5 what_the_driver_refuses_is_not_posted_and_the_qp_goes_on
}

a_record_that_keeps_the_failure_of_its_last_request_is_caught() {
	mutate al/request/record.h 'store_pair(&record->status, status, opcode);' \
		'record->opcode = opcode; if (status) record->status = status;'
	recompile al/verbs/qp.c al/verbs/post.c al/verbs/reap.c al/verbs/cq.c
	test_fails contract a_failure_that_a_qp_survives_is_not_reported_again_for_a_later_request
}

a_retirement_that_overlooks_its_waiters_is_caught() {
	mutate al/verbs/reap.c 'queue->fussy = queue->waiters.top ||' 'queue->fussy ='
	explorer_finds 'lost wake-up' an_mr_waits_for_the_handler_of_a_request_that_names_it
}

a_run_that_passes_over_a_failure_is_caught() {
	mutate al/verbs/poll.h 'likely(cq->wr_id == wr_id) && likely(cq->status == IBV_WC_SUCCESS)' \
		'cq->wr_id == wr_id'
	recompile al/verbs/reap.c
	test_fails mlx5 a_failure_anywhere_in_a_run_has_its_own_status_and_flushes_the_rest
}

# ---- Posting ----

a_depth_that_is_not_enforced_is_caught() {
	mutate al/verbs/post.h 'ring_room(ring, first);' 'ring->depth;'
	recompile al/verbs/post.c
	test_fails property random_posts_and_destroys_give_what_the_model_says
}

a_short_post_that_ignores_the_depth_is_caught() {
	mutate al/request/ring.h 'if (unlikely(!ring_room(ring, tail)))' 'if (false)'
	recompile al/verbs/qp.c
	test_fails property random_posts_and_destroys_give_what_the_model_says
}

a_full_queue_that_does_not_look_again_is_caught() {
	mutate al/verbs/post.c $'queue->ring.depth))\n\t\treturn false;' $'queue->ring.depth))\n\t\treturn true;'
	explorer_finds 'lost wake-up' a_full_queue_against_a_completion_becomes_writable
}

a_full_srq_that_does_not_look_again_is_caught() {
	mutate al/verbs/shared_queue.c 'shared_room(shared) < count;' 'true;'
	explorer_finds 'lost wake-up' a_full_srq_against_a_completion_takes_a_post_or_becomes_writable
}

an_srq_that_counts_a_flushed_buffer_as_still_in_doubt_is_caught() {
	mutate al/verbs/shared_queue.h 'const uint32_t outstanding = shared_outstanding(shared);' ''
	mutate al/verbs/shared_queue.h 'limit, outstanding)' 'limit, shared_outstanding(shared))'
	recompile al/verbs/srq.c al/verbs/post.c
	explorer_finds 'broken promise' a_buffer_in_doubt_gives_its_room_only_once
}

an_unlocked_srq_post_that_keeps_its_record_is_caught() {
	mutate al/verbs/shared_queue.h 'list_drop_front(&shared->stash, last);' ''
	recompile al/verbs/srq.c al/verbs/post.c
	explorer_finds 'broken promise|data race' a_full_srq_against_a_completion_takes_a_post_or_becomes_writable
}

an_srq_record_that_is_freed_under_its_handler_is_caught() {
	mutate al/verbs/cq.c 'shared_take_one(queue) :' \
		'({ const struct ibv_wc *one = shared_take_one(queue); shared_retire(queue); one; }) :'
	explorer_finds 'broken promise|use after free|data race' \
		a_closing_mr_waits_for_the_handler_of_its_srq_buffer
}

a_mixed_poll_that_leaves_an_srq_buffer_without_its_qp_is_caught() {
	mutate al/verbs/reap.c 'shared_accept(queue, wr_id, qp_num)' 'shared_accept(queue, wr_id, 0)'
	test_fails mlx5 a_mixed_poll_gives_each_receive_its_own_fields_with_or_without_an_srq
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
	mutate al/verbs/qp.c 'poster->cold->keys.await = ' \
		'poster->cold->keys.context = (void *)qp->pd; poster->cold->keys.await = '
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
	mutate al/verbs/qp_state.c 'ibal__post_probe(qp->sq);' ''
	explorer_finds 'lost wake-up|livelock' an_mr_under_a_silent_tail_gets_its_answer_while_the_tail_grows
}

no_probe_before_the_flush_is_caught() {
	mutate al/verbs/post.c $'\n\tpost_probe(queue);' ''
	explorer_finds 'lost wake-up' a_silent_send_against_a_disconnect_arrives_or_comes_back_flushed
}

a_full_ring_that_ends_silent_is_caught() {
	mutate al/verbs/handover.h ' && !fills' ''
	recompile al/verbs/qp.c al/verbs/post.c
	explorer_finds 'has no room' a_queue_that_silent_sends_have_filled_empties_by_itself
}

a_skip_over_a_signaled_send_is_caught() {
	mutate al/request/ring.h 'if (unlikely(record != from + ahead))' 'if (false)'
	recompile tests/property/ring.c
	test_fails property a_ring_gives_what_the_model_says_for_any_completions
}

a_skip_that_overlooks_its_waiters_is_caught() {
	mutate al/verbs/reap.c ' && likely(!queue->fussy)' ''
	explorer_finds 'lost wake-up' an_mr_waits_for_a_silent_send_and_not_for_the_send_that_confirms_it
}

a_run_that_takes_in_a_silent_send_is_caught() {
	mutate al/verbs/reap.c $' &&\n\t    likely(queue->simple))' ')'
	test_fails mlx5 only_signaled_sends_come_back_whatever_their_pattern_and_the_kind_of_poll
}

an_array_run_that_takes_in_a_silent_send_is_caught() {
	mutate al/verbs/reap.c 'likely(queue->simple) ? end : wc + 1' end
	test_fails mlx5 only_signaled_sends_come_back_whatever_their_pattern_and_the_kind_of_poll
}

a_skip_over_a_completion_that_is_yet_to_be_recorded_is_caught() {
	mutate al/verbs/reap.c 'queue_expects(queue, wr_id, in_order)' 'queue_expects(queue, wr_id, true)'
	test_fails mlx5 only_signaled_sends_come_back_whatever_their_pattern_and_the_kind_of_poll
}

# ---- Datagrams ----

a_post_that_lets_go_of_its_ah_early_is_caught() {
	mutate al/verbs/post.c 'poster->cold->ahs[poster->cold->ah_count++] = handle;' 'ibal_unpin(handle);'
	explorer_finds 'broken promise|use after free|data race' \
		a_post_is_refused_or_else_holds_its_closing_ah
}

a_post_that_leaves_recovery_to_the_dispatcher_is_caught() {
	mutate al/verbs/qp.c 'load_relaxed(&queue->poster.cold->suspect)' 0
	explorer_finds 'broken promise' a_send_that_follows_a_failed_one_finds_the_qp_recovered
}

a_refused_chain_that_keeps_its_ahs_is_caught() {
	mutate al/verbs/post.c 'i < poster->cold->ah_count' 'i < 0'
	test_fails contract a_refused_chain_holds_none_of_its_ahs_and_an_accepted_one_all
}

# ---- The end of a QP ----

a_teardown_that_trusts_the_device_to_flush_is_caught() {
	mutate al/verbs/cq.c 'ibal__ring_flush(&queue->ring, 0);' ''
	explorer_finds 'has not come back|lost wake-up' \
		a_post_against_a_teardown_comes_back_once_whatever_the_device_does
}

a_disconnect_event_that_overtakes_the_requests_is_caught() {
	mutate al/verbs/qp_state.c '!awaits_handlers(qp->sq) && !awaits_handlers(qp->rq) &&' ''
	explorer_finds 'broken promise' a_qp_that_fails_in_two_ways_under_a_post_ends_once
}

run_mutants
