/* Linked QPs move data, and refuse what an adapter refuses. */
#include <sys/mman.h>
#include <unistd.h>

#include "tests/soft/bare.h"

#define HALF (BARE_SIZE / 2)

static void fill(uint8_t *bytes, size_t length)
{
	for (size_t i = 0; i < length; i++)
		bytes[i] = (uint8_t)(i * 7 + 1);
}

static bool is_zero(const uint8_t *bytes, size_t length)
{
	return !bytes[0] && !memcmp(bytes, bytes + 1, length - 1);
}

TEST(a_send_is_gathered_and_scattered_across_unequal_lists)
{
	struct bare *bare = bare_open("soft", 0);
	uintptr_t base = (uintptr_t)bare->bytes;
	uint32_t key = bare->mr->lkey;
	struct ibv_sge into[] = {
		{ base + HALF, 3, key }, { 0, 0, 0 }, { base + HALF + 4, 500, key }, { 0, 8, 0 }
	};
	struct ibv_recv_wr recv = { .wr_id = 9, .sg_list = into, .num_sge = 4 }, *bad;
	struct request request;
	struct ibv_wc wc;

	fill(bare->bytes, HALF);
	bare_request(&request, bare, IBV_WR_SEND_WITH_IMM, 1);
	request.wr.imm_data = 77;
	request.wr.num_sge = SOFT_MAX_SGE;
	for (uint32_t i = 0, offset = 0; i < SOFT_MAX_SGE; offset += i++)
		request.sge[i] = (struct ibv_sge){ base + offset, i, key };
	require_eq(ibv_post_recv(bare->b, &recv, &bad), 0);
	require_eq(bare_post(bare->a, &request), 0);

	wc = expect(bare->cq_b, 9, IBV_WC_SUCCESS);
	require_eq(wc.byte_len, 120);
	require_eq(wc.wc_flags, IBV_WC_WITH_IMM);
	require_eq(wc.imm_data, 77);
	require(!memcmp(bare->bytes + HALF, bare->bytes, 3));
	require_eq(bare->bytes[HALF + 3], 0);
	require(!memcmp(bare->bytes + HALF + 4, bare->bytes + 3, 117));
	require_eq(bare->bytes[HALF + 121], 0);
	require_eq(expect(bare->cq_a, 1, IBV_WC_SUCCESS).opcode, IBV_WC_SEND);
	bare_close(bare);
}

TEST(inline_data_is_taken_at_the_post_and_needs_no_key)
{
	struct bare *bare = bare_open("soft", 0);
	char text[257] = "as posted";
	struct request request;

	bare_request(&request, bare, IBV_WR_SEND, 1);
	request.wr.send_flags |= IBV_SEND_INLINE;
	request.sge[0] = (struct ibv_sge){ (uintptr_t)text, 257, 0 };
	require_eq(bare_post(bare->a, &request), EINVAL);
	request.sge[0].length = 256;
	require_eq(bare_post(bare->a, &request), 0);
	memset(text, 'x', sizeof(text));
	require_eq(bare_recv(bare, 2), 0);
	require_eq(expect(bare->cq_b, 2, IBV_WC_SUCCESS).byte_len, 256);
	require_streq((char *)bare->bytes + HALF, "as posted");
	bare_close(bare);
}

TEST(a_write_may_overlap_its_source)
{
	struct bare *bare = bare_open("soft", 0);
	struct request request;
	uint8_t original[HALF];

	fill(original, HALF);
	fill(bare->bytes, HALF);
	bare_request(&request, bare, IBV_WR_RDMA_WRITE, 1);
	request.sge[0].length = HALF;
	request.wr.wr.rdma.remote_addr = (uintptr_t)bare->bytes + 5;
	require_eq(bare_post(bare->a, &request), 0);
	expect(bare->cq_a, 1, IBV_WC_SUCCESS);
	require(!memcmp(bare->bytes + 5, original, HALF));
	bare_close(bare);
}

TEST(atomics_return_the_old_value)
{
	static const struct {
		enum ibv_wr_opcode opcode;
		uint64_t operand, old, result;
	} steps[] = {
		{ IBV_WR_ATOMIC_FETCH_AND_ADD, 5, 0, 5 },
		{ IBV_WR_ATOMIC_CMP_AND_SWP, 4, 5, 5 },
		{ IBV_WR_ATOMIC_CMP_AND_SWP, 5, 5, 99 },
	};
	struct bare *bare = bare_open("soft", 0);
	struct request request;

	for (size_t i = 0; i < ARRAY_SIZE(steps); i++) {
		bare_request(&request, bare, steps[i].opcode, i);
		request.wr.wr.atomic.compare_add = steps[i].operand;
		request.wr.wr.atomic.swap = 99;
		require_eq(bare_post(bare->a, &request), 0);
		expect(bare->cq_a, i, IBV_WC_SUCCESS);
		require(!memcmp(bare->bytes, &steps[i].old, 8));
		require(!memcmp(bare->bytes + HALF, &steps[i].result, 8));
	}
	bare_close(bare);
}

TEST(a_request_for_no_bytes_needs_no_key)
{
	struct bare *bare = bare_open("soft", 0);
	struct request request = {
		.wr = { .opcode = IBV_WR_RDMA_WRITE_WITH_IMM, .send_flags = IBV_SEND_SIGNALED },
	};

	require_eq(bare_recv_into(bare, 2, 0, 0), 0);
	require_eq(bare_post(bare->a, &request), 0);
	require_eq(expect(bare->cq_b, 2, IBV_WC_SUCCESS).opcode, IBV_WC_RECV_RDMA_WITH_IMM);
	request.wr.opcode = IBV_WR_RDMA_READ;
	require_eq(bare_post(bare->a, &request), 0);
	expect(bare->cq_a, 0, IBV_WC_SUCCESS);
	expect(bare->cq_a, 0, IBV_WC_SUCCESS);
	bare_close(bare);
}

/* Both ends fail, the responder has its event, and nothing was placed. */
static void require_refusal(struct bare *bare, struct request *request, enum ibv_wc_status status)
{
	fill(bare->bytes, HALF);
	require_eq(bare_recv(bare, 7), 0);
	require_eq(bare_post(bare->a, request), 0);
	expect(bare->cq_a, request->wr.wr_id, status);
	expect(bare->cq_b, 7, IBV_WC_WR_FLUSH_ERR);
	require_eq(bare->events[IBV_EVENT_QP_ACCESS_ERR], status == IBV_WC_REM_ACCESS_ERR);
	require_eq(bare->events[IBV_EVENT_QP_REQ_ERR], status == IBV_WC_REM_INV_REQ_ERR);
	require_eq(bare_state(bare->a), IBV_QPS_ERR);
	require(is_zero(bare->bytes + HALF, HALF));
}

TEST(remote_access_stays_within_the_region)
{
	static const struct {
		int64_t offset;
		uint32_t length;
	} outside[] = { { -1, 8 }, { BARE_SIZE - 7, 8 }, { BARE_SIZE, 1 }, { INT64_MIN, 8 } };

	for (size_t i = 0; i < ARRAY_SIZE(outside); i++) {
		struct bare *bare = bare_open("soft", 0);
		struct request request;

		bare_request(&request, bare, IBV_WR_RDMA_WRITE, 1);
		request.sge[0].length = outside[i].length;
		request.wr.wr.rdma.remote_addr =
			(uintptr_t)bare->bytes + (uint64_t)outside[i].offset;
		require_refusal(bare, &request, IBV_WC_REM_ACCESS_ERR);
		bare_close(bare);
	}
}

TEST(each_remote_access_needs_its_right_on_the_region_and_on_the_qp)
{
	static const struct {
		enum ibv_wr_opcode opcode;
		unsigned right;
	} kinds[] = { { IBV_WR_RDMA_WRITE, IBV_ACCESS_REMOTE_WRITE },
		      { IBV_WR_RDMA_READ, IBV_ACCESS_REMOTE_READ },
		      { IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_ACCESS_REMOTE_ATOMIC } };

	for (size_t i = 0; i < ARRAY_SIZE(kinds); i++) {
		struct ibv_qp_attr attr = { .qp_access_flags = BARE_ACCESS & ~kinds[i].right };
		struct bare *bare = bare_open("soft", 0);
		struct request request;

		require_eq(soft->dereg_mr(bare->mr), 0);
		require_eq(soft->reg_mr(bare->pd, bare->bytes, BARE_SIZE, (uintptr_t)bare->bytes,
					attr.qp_access_flags, &bare->mr),
			   0);
		bare_request(&request, bare, kinds[i].opcode, 1);
		require_refusal(bare, &request, IBV_WC_REM_ACCESS_ERR);
		bare_close(bare);

		bare = bare_open("soft", 0);
		require_eq(soft->modify_qp(bare->b, &attr, IBV_QP_ACCESS_FLAGS), 0);
		bare_request(&request, bare, kinds[i].opcode, 1);
		require_refusal(bare, &request, IBV_WC_REM_INV_REQ_ERR);
		bare_close(bare);
	}
}

TEST(a_key_is_good_only_in_its_own_pd)
{
	struct bare *bare = bare_open("soft", 0);
	struct request request;
	struct ibv_pd *pd;
	struct ibv_mr *mr;

	require_eq(soft->alloc_pd(&bare->adapter, &pd), 0);
	require_eq(
		soft->reg_mr(pd, bare->bytes, BARE_SIZE, (uintptr_t)bare->bytes, BARE_ACCESS, &mr),
		0);
	bare_request(&request, bare, IBV_WR_RDMA_WRITE, 1);
	request.wr.wr.rdma.rkey = mr->rkey;
	require_refusal(bare, &request, IBV_WC_REM_ACCESS_ERR);
	require_eq(soft->dereg_mr(mr), 0);
	require_eq(soft->dealloc_pd(pd), 0);
	bare_close(bare);
}

TEST(a_misaligned_atomic_is_an_invalid_request)
{
	struct bare *bare = bare_open("soft", 0);
	struct request request;

	bare_request(&request, bare, IBV_WR_ATOMIC_FETCH_AND_ADD, 1);
	request.wr.wr.atomic.remote_addr += 4;
	request.wr.wr.atomic.compare_add = 1;
	require_refusal(bare, &request, IBV_WC_REM_INV_REQ_ERR);
	bare_close(bare);
}

TEST(a_bad_receive_fails_both_ends)
{
	struct bare *bare = bare_open("soft", 0);

	require_eq(bare_recv_into(bare, 1, 7, bare->mr->lkey), 0);
	require_eq(bare_do(bare, IBV_WR_SEND, 2), 0);
	expect(bare->cq_b, 1, IBV_WC_LOC_LEN_ERR);
	expect(bare->cq_a, 2, IBV_WC_REM_INV_REQ_ERR);
	require_eq(bare_state(bare->b), IBV_QPS_ERR);
	bare_close(bare);

	bare = bare_open("soft", 0);
	require_eq(bare_recv_into(bare, 1, 8, ~bare->mr->lkey), 0);
	require_eq(bare_do(bare, IBV_WR_SEND, 2), 0);
	expect(bare->cq_b, 1, IBV_WC_LOC_PROT_ERR);
	expect(bare->cq_a, 2, IBV_WC_REM_OP_ERR);
	bare_close(bare);
}

TEST(a_bad_lkey_fails_only_its_own_end_even_unsignaled)
{
	struct bare *bare = bare_open("soft", 0);
	struct request request;

	bare_request(&request, bare, IBV_WR_RDMA_WRITE, 1);
	request.wr.send_flags = 0;
	request.sge[0].lkey ^= 1u << 31;
	require_eq(bare_post(bare->a, &request), 0);
	expect(bare->cq_a, 1, IBV_WC_LOC_PROT_ERR);
	require_eq(bare_state(bare->a), IBV_QPS_ERR);
	require_eq(bare_state(bare->b), IBV_QPS_RTS);
	bare_close(bare);
}

TEST(memory_that_an_adapter_could_not_pin_is_refused)
{
	struct bare *bare = bare_open("soft", 0);
	size_t page = (size_t)sysconf(_SC_PAGESIZE);
	char *pages = mmap(NULL, 2 * page, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct ibv_mr *mr;

	require(pages != MAP_FAILED);
	require_eq(
		soft->reg_mr(bare->pd, pages, page, (uintptr_t)pages, IBV_ACCESS_REMOTE_WRITE, &mr),
		-EINVAL);
	require_eq(soft->reg_mr(bare->pd, pages, SIZE_MAX, (uintptr_t)pages, 0, &mr), -EINVAL);
	if (madvise(pages, 0, MADV_POPULATE_READ)) {
		bare_close(bare);
		test_skip("this kernel has no MADV_POPULATE_READ");
	}
	require_eq(
		soft->reg_mr(bare->pd, pages, page, (uintptr_t)pages, IBV_ACCESS_LOCAL_WRITE, &mr),
		-EFAULT);
	require_eq(munmap(pages + page, page), 0);
	require_eq(soft->reg_mr(bare->pd, pages, page + 1, (uintptr_t)pages, 0, &mr), -EFAULT);
	require_eq(soft->reg_mr(bare->pd, pages + 1, page - 1, (uintptr_t)(pages + 1), 0, &mr), 0);
	require_eq(soft->dereg_mr(mr), 0);
	require_eq(munmap(pages, page), 0);
	bare_close(bare);
}

TEST(memory_on_demand_is_not_faulted_in_until_it_is_used)
{
	struct bare *bare = bare_open("soft", 0);
	size_t page = (size_t)sysconf(_SC_PAGESIZE);
	char *target = mmap(NULL, page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct request request;
	struct ibv_mr *mr;

	require(target != MAP_FAILED);
	require_eq(soft->reg_mr(bare->pd, target, page, (uintptr_t)target,
				BARE_ACCESS | IBV_ACCESS_ON_DEMAND, &mr),
		   0);
	require_eq(mprotect(target, page, PROT_READ | PROT_WRITE), 0);
	bare->bytes[0] = 7;
	bare_request(&request, bare, IBV_WR_RDMA_WRITE, 1);
	request.wr.wr.rdma.remote_addr = (uintptr_t)target;
	request.wr.wr.rdma.rkey = mr->rkey;
	require_eq(bare_post(bare->a, &request), 0);
	expect(bare->cq_a, 1, IBV_WC_SUCCESS);
	require_eq(target[0], 7);
	require_eq(soft->dereg_mr(mr), 0);
	require_eq(munmap(target, page), 0);
	bare_close(bare);
}

struct writer {
	struct bare *bare;
	struct request request;
	atomic_uint writes;
	/* Through a socket, news of the peer's destroy can come after the post has driven the link.
	 */
	bool may_be_late;
};

static void *write_until_refused(void *arg)
{
	struct writer *writer = arg;
	struct ibv_wc wc;

	do {
		require_eq(bare_post(writer->bare->a, &writer->request), 0);
		while (ibv_poll_cq(writer->bare->cq_a, 1, &wc) != 1)
			require(writer->may_be_late);
		atomic_fetch_add_explicit(&writer->writes, 1, memory_order_relaxed);
	} while (wc.status == IBV_WC_SUCCESS);
	return NULL;
}

/* The target is unmapped the moment that the call returns, so a copy still running crashes. */
static void race_with_a_writer(bool destroy_qp)
{
	const uint32_t size = 1 << 20;
	char *memory = mmap(NULL, 2 * (size_t)size, PROT_READ | PROT_WRITE,
			    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct writer writer = { .bare = bare_open("soft", 0) };
	struct ibv_mr *source, *target, *more[40];
	struct bare *bare = writer.bare;
	pthread_t thread;

	require(memory != MAP_FAILED);
	require_eq(soft->reg_mr(bare->pd, memory, size, (uintptr_t)memory, 0, &source), 0);
	require_eq(soft->reg_mr(bare->pd, memory + size, size, (uintptr_t)(memory + size),
				BARE_ACCESS, &target),
		   0);
	bare_request(&writer.request, bare, IBV_WR_RDMA_WRITE, 1);
	writer.request.sge[0] = (struct ibv_sge){ (uintptr_t)memory, size, source->lkey };
	writer.request.wr.wr.rdma.remote_addr = (uintptr_t)memory + size;
	writer.request.wr.wr.rdma.rkey = target->rkey;
	writer.may_be_late = destroy_qp && !soft_dev_of(bare->pd->context)->local_prefix;
	require_eq(pthread_create(&thread, NULL, write_until_refused, &writer), 0);
	while (!load_relaxed(&writer.writes))
		sched_yield();

	/* Enough to make the table of keys grow under its reader. */
	for (size_t i = 0; i < ARRAY_SIZE(more); i++)
		require_eq(soft->reg_mr(bare->pd, memory, 1, (uintptr_t)memory, 0, &more[i]), 0);
	require_eq(destroy_qp ? bare_destroy_qp(bare->b) : soft->dereg_mr(target), 0);
	require_eq(mprotect(memory + size, size, PROT_NONE), 0);
	require_eq(pthread_join(thread, NULL), 0);

	for (size_t i = 0; i < ARRAY_SIZE(more); i++)
		require_eq(soft->dereg_mr(more[i]), 0);
	if (destroy_qp)
		require_eq(soft->dereg_mr(target), 0);
	require_eq(soft->dereg_mr(source), 0);
	require_eq(munmap(memory, 2 * (size_t)size), 0);
	bare_close(bare);
}

TEST(no_copy_outlasts_a_deregistration_or_a_destroy)
{
	for (size_t i = 0; i < 2 * test_scale(20); i++)
		race_with_a_writer(i % 2);
}

static void *deregister(void *mr)
{
	require_eq(soft->dereg_mr(mr), 0);
	return NULL;
}

/* A lock is held here that a visit to every QP would wait on for ever. */
TEST(a_deregistration_passes_over_qps_that_have_been_idle_since_the_last)
{
	struct bare *bare = bare_open("soft", 0);
	struct ibv_mr *first, *second;
	pthread_t thread;

	require_eq(soft->reg_mr(bare->pd, bare->bytes, 1, (uintptr_t)bare->bytes, 0, &first), 0);
	require_eq(soft->reg_mr(bare->pd, bare->bytes, 1, (uintptr_t)bare->bytes, 0, &second), 0);
	require_eq(bare_do(bare, IBV_WR_RDMA_WRITE, 1), 0);
	require_eq(soft->dereg_mr(first), 0);
	soft_qp_lock(soft_qp_of(bare->a));
	require_eq(pthread_create(&thread, NULL, deregister, second), 0);
	require_eq(pthread_join(thread, NULL), 0);
	soft_qp_unlock(soft_qp_of(bare->a));
	bare_close(bare);
}
