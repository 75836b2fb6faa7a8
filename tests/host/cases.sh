#!/bin/bash
# Faults of other stacks that come from a device's habits: the contract's test of each, under the
# quirk that provokes it.
. "${srcdir:?}/tests/support/test.sh"

# under TEST QUIRK...
under() {
	local quirk

	for quirk in "${@:2}"; do
		IBAL_DEVICE=soft:$quirk wrapped tests/contract/contract "$1" || fail "under $quirk"
	done
}

a_pool_ends_full_though_the_device_erases_drops_or_doubles_entries() {
	under posting_and_destroying_without_polling_leaves_the_pool_full erased siw
	under flushed_requests_show_their_true_opcodes dropped doubled
}

an_srq_outlives_a_qp_whose_last_wqe_event_is_late_repeated_or_absent() {
	under destroying_one_qp_of_an_srq_leaves_the_other_working \
		late-last-wqe repeated-last-wqe no-last-wqe
}

a_full_send_queue_recovers_though_slots_are_freed_lazily() {
	under a_reply_that_overtakes_the_send_completions_finds_eagain_then_room lazy-slots
}

a_cq_that_cannot_be_resized_refuses_the_qp_that_would_overrun_it() {
	under a_cq_that_a_qp_outgrows_is_enlarged_or_the_error_names_its_size no-resize
	under a_cq_holds_all_that_its_qps_can_complete no-resize,doubled
}

a_stream_closes_in_order_though_its_qp_is_slow_to_end() {
	under a_shutdown_outlasts_a_stall_of_the_loop_that_both_ends_share dropped
}

junk_in_flushed_entries_never_reaches_the_user() {
	under flushed_requests_show_their_true_opcodes junk
}

posts_that_race_with_a_destroy_come_back_though_the_device_swallows_them() {
	under each_post_that_races_with_a_destroy_is_refused_or_comes_back_once \
		dead-posts,async-flush
}

run_tests a_pool_ends_full_though_the_device_erases_drops_or_doubles_entries \
	an_srq_outlives_a_qp_whose_last_wqe_event_is_late_repeated_or_absent \
	a_full_send_queue_recovers_though_slots_are_freed_lazily \
	a_cq_that_cannot_be_resized_refuses_the_qp_that_would_overrun_it \
	a_stream_closes_in_order_though_its_qp_is_slow_to_end \
	junk_in_flushed_entries_never_reaches_the_user \
	posts_that_race_with_a_destroy_come_back_though_the_device_swallows_them
