#!/bin/bash
# Mistakes in byte streams.
# shellcheck source=tests/mutants/mutant.sh
. "${srcdir:?}/tests/mutants/mutant.sh"

a_copy_that_ignores_what_the_write_has_left_is_caught() {
	mutate al/stream/copy.c 'min_size(piece.iov_len, protocol_room(protocol))' \
		'min_size(op->length, protocol_room(protocol))'
	test_fails contract lengths_round_every_page_and_ring_boundary_stay_off_the_guard_pages
}

a_second_deliverer_on_a_stream_is_caught() {
	mutate al/stream/deliver.c 'if (stream->delivering)' 'if (false)'
	test_fails races a_stream_deliverer_that_stalls_while_another_posts_past_the_wrap_doubles_nothing
}

an_update_that_waits_for_credit_is_caught() {
	mutate al/stream/protocol.c 'return !in->ended &&' 'return protocol_room(protocol) &&'
	test_fails contract peers_that_have_both_spent_all_credit_and_both_owe_an_update_go_on
}

a_sequel_that_is_fetched_after_a_short_answer_is_caught() {
	mutate al/stream/protocol.c 'stopped &= is_sequel' 'stopped = false'
	test_fails contract a_stream_is_a_byte_queue_under_random_sizes_cancels_stalls_and_closes
}

a_buffer_that_comes_back_still_registered_is_caught() {
	mutate al/stream/zero_copy.c $'ibal_destroy(transfer->mr.obj);\n\ttransfer' \
		'transfer->op->refs--, transfer'
	test_fails contract a_written_buffer_is_out_of_the_peers_reach_when_it_comes_back
}

a_disconnect_taken_for_the_end_of_the_stream_is_caught() {
	mutate al/stream/link.c 'if (stream->protocol.bye_received) {' 'if (!event->status) {'
	test_fails contract a_peer_that_goes_without_closing_is_an_error_after_its_bytes_and_never_the_end
}

a_ring_that_is_trimmed_before_the_peer_has_paused_is_caught() {
	mutate al/stream/memory.c 'if (protocol->in.ended)' 'trim_inbox(stream); if (false)'
	test_fails contract a_peer_that_ignores_a_pause_loses_no_bytes_that_it_has_yet_to_announce
	explorer_finds incoming a_write_that_meets_the_trimming_of_an_idle_stream_arrives_whole
}

a_paused_writer_that_writes_on_is_caught() {
	mutate al/stream/protocol.c 'out->pause != PAUSE_NONE ||' ''
	test_fails contract a_paused_writer_completes_writes_and_sends_them_only_when_it_is_resumed
}

a_trim_that_takes_unread_bytes_is_caught() {
	mutate al/stream/memory.c 'if (protocol_unread(protocol)) {' 'if (false) {'
	test_fails contract an_idle_stream_gives_back_its_rings_but_for_unread_bytes_and_works_on
}

run_mutants
