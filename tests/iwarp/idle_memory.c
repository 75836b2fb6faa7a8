/* What a soft connection keeps resident once its traffic has stopped. */
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "al/provider/soft/iwarp/conn.h"
#include "tests/iwarp/peer.h"

#define KIB ((size_t)1024)
#define PAIRS 12

static size_t process_resident(void)
{
	FILE *file = fopen("/proc/self/statm", "r");
	char line[128], *rest;

	require(file && fgets(line, sizeof(line), file));
	fclose(file);
	(void)!strtoul(line, &rest, 10);
	return strtoul(rest, NULL, 10) * (size_t)sysconf(_SC_PAGESIZE);
}

static void need_plain_allocator(void)
{
	if (!test_mode_is("check"))
		test_skip("a checking tool keeps freed memory resident");
}

/* Every connection has more in hand than TCP takes, so each needs a buffer at the same time. */
TEST(the_buffers_of_a_burst_go_back_to_the_system)
{
	const size_t length = 8 * KIB * KIB;
	struct pair pairs[PAIRS];
	struct buffer *memory;
	struct rig *rig;
	size_t before;

	need_plain_allocator();
	/* As in any process that has freed a large block, free() no longer unmaps one. */
	require_eq(mallopt(M_MMAP_THRESHOLD, 16 * KIB * KIB), 1);
	require_eq(mallopt(M_TRIM_THRESHOLD, 64 * KIB * KIB), 1);
	rig = soft_rig("soft");
	memory = rig_buffer_in(rig, rig->pd,
			       &(struct ibal_mr_attr){ .addr = calloc(1, length),
						       .length = length,
						       .access = RIG_ACCESS });
	for (size_t i = 0; i < PAIRS; i++)
		pairs[i] = rig_pair(rig, NULL);
	before = process_resident();
	for (size_t i = 0; i < PAIRS; i++)
		post(pairs[i].a, IBV_WR_RDMA_READ, buffer_sge(memory, 0, length), memory);
	for (size_t i = 0; i < PAIRS; i++)
		require_eq(await_send(pairs[i].a, 0)->wc.status, IBV_WC_SUCCESS);
	require_gt(process_resident(), before + PAIRS * 128 * KIB);
	while (process_resident() > before + PAIRS * 24 * KIB)
		rig_step();
	rig_destroy(&memory->watch);
	free(memory->bytes);
	rig_close(rig);
}

static size_t ring_size(const struct soft_ring *ring)
{
	return ((size_t)ring->mask + 1) * ring->stride;
}

static struct soft_qp *native_of(const struct end *end)
{
	struct soft_qp *qp;

	require_ok(ibal_pin(end->qp.obj, NULL));
	qp = soft_qp_of(ibal_qp_native(end->qp));
	require_ok(ibal_unpin(end->qp.obj));
	return qp;
}

/* What it has never written to costs a process no memory. */
TEST(a_queue_that_keeps_running_empty_writes_only_to_the_start_of_its_ring)
{
	struct rig *rig = soft_rig("soft");
	struct pair pair = rig_pair(rig, NULL);
	const struct soft_ring *rings[] = { &native_of(pair.a)->sq, &native_of(pair.b)->rq };

	for (size_t i = 0; i < ARRAY_SIZE(rings); i++)
		memset(rings[i]->entries, PEER_BYTE, ring_size(rings[i]));
	for (uint32_t i = 0; i < rings[0]->depth; i++)
		rig_exchange(pair.a, pair.b);
	for (size_t i = 0; i < ARRAY_SIZE(rings); i++)
		require(is_all(rings[i]->entries + rings[i]->stride,
			       ring_size(rings[i]) - rings[i]->stride, PEER_BYTE));
	rig_close(rig);
}
