#!/bin/bash
# contract.sh: the contract suite on the mlx5 model, less the tests that it cannot serve.
set -euo pipefail
left_out=()

# leave_out GLOB REASON
leave_out() {
	echo "SKIP: $1 ($(tests/contract/contract --list "$1" | wc -l) in all): $2"
	left_out+=("-$1")
}

leave_out 'cm_*' "the mlx5 model has no rdma_cm"
leave_out 'stream_*' "the mlx5 model has no rdma_cm"
leave_out 'datagram_*' "the mlx5 model has only RC QPs"
leave_out verbs_objects_start_no_thread "a thread plays the adapter in the mlx5 model"
if [[ ${IBAL_TEST_SINGLE_THREADED-} ]]; then
	leave_out native_objects_agree_with_the_getters "it expects a QP outside any thread domain"
	leave_out 'a_cq_that_the_host_made_*_with_and_without_locks' "it needs a CQ with locks too"
fi
exec "${srcdir:?}/tests/mlx5/run" tests/contract/contract "${left_out[@]}"
