/* MRs that work requests address otherwise than the processor does. */
#include "tests/contract/common.h"

#include <unistd.h>

/* Longer than what mlx5 puts in a completion. */
#define LENGTH 256

static void use_through(struct rig *rig, uint64_t iova)
{
	struct buffer *memory = rig_buffer(rig, 2 * LENGTH), *near = rig_buffer(rig, 2 * LENGTH);
	const struct ibal_mr_attr attr = { .addr = memory->bytes,
					   .length = memory->length,
					   .access = RIG_ACCESS };
	struct ibv_sge sge = buffer_sge(near, 0, LENGTH);
	struct ibv_send_wr wr = make_send(IBV_WR_RDMA_WRITE, &sge, NULL);
	struct pair pair = rig_pair(rig, NULL);
	uint32_t lkey, rkey;
	ibal_mr_t mr;

	require_ok(ibal_mr_create_iova(rig->pd, &attr, iova, &mr));
	require_ok(ibal_mr_keys(mr, &lkey, &rkey));
	fill(near->bytes, LENGTH, 1);
	wr.wr.rdma.remote_addr = iova + LENGTH;
	wr.wr.rdma.rkey = rkey;
	require_eq(perform(pair.a, &wr).status, IBV_WC_SUCCESS);
	rig_exchange(pair.a, pair.b);
	require(is_zero(memory->bytes, LENGTH));
	require(!memcmp(memory->bytes + LENGTH, near->bytes, LENGTH));

	sge = (struct ibv_sge){ iova + LENGTH, LENGTH, lkey };
	wr = make_send(IBV_WR_RDMA_WRITE, &sge, near);
	wr.wr.rdma.remote_addr += LENGTH;
	require_eq(perform(pair.a, &wr).status, IBV_WC_SUCCESS);
	rig_exchange(pair.a, pair.b);
	require(!memcmp(near->bytes + LENGTH, near->bytes, LENGTH));

	sge.addr = (uintptr_t)memory->bytes;
	require_ne(perform(pair.a, &wr).status, IBV_WC_SUCCESS);
}

TEST(local_and_remote_requests_address_an_mr_by_its_iova_alone)
{
	struct rig *rig = rig_open(NULL);
	const struct ibal_mr_attr attr = { .addr = rig->mem->bytes, .length = LENGTH };
	ibal_mr_t mr;

	if (rig_is_kernel_iwarp(rig) && ibal_mr_create_iova(rig->pd, &attr, 0, &mr)) {
		require_fails(ibal_mr_create_iova(rig->pd, &attr, 0, &mr), EOPNOTSUPP);
		require_contains(ibal_last_error(), "ignores an MR's iova");
		require_ok(ibal_mr_create_iova(rig->pd, &attr, (uintptr_t)attr.addr, &mr));
	} else {
		use_through(rig, 0);
		use_through(rig, UINT64_C(1) << 60);
	}
	rig_close(rig);
}

TEST(an_iova_must_match_the_offset_in_the_page_and_must_not_wrap)
{
	const uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
	struct rig *rig = rig_open(NULL);
	const struct ibal_mr_attr attr = { .addr = rig->mem->bytes, .length = page + 1 };
	ibal_mr_t mr;

	require_fails(ibal_mr_create_iova(rig->pd, &attr, 8, &mr), EINVAL);
	require_contains(ibal_last_error(), "same offset in a page");
	require_fails(ibal_mr_create_iova(rig->pd, &attr, -page, &mr), EINVAL);
	require_contains(ibal_last_error(), "2^64");
	require_fails(ibal_mr_create_iova(rig->pd, NULL, 0, &mr), EINVAL);
	require_fails(ibal_mr_create_iova(rig->pd, &attr, 0, NULL), EINVAL);
	rig_close(rig);
}

TEST(a_dmabuf_that_cannot_be_registered_is_refused_with_the_reason)
{
	struct rig *rig = rig_open(NULL);
	struct ibal_mr_attr attr = { .length = LENGTH };
	const uint64_t objects = population(rig);
	ibal_mr_t mr;

	if (ibal_mr_create_dmabuf(rig->pd, &attr, -1, 0, 0, &mr) == -EOPNOTSUPP) {
		require_contains(ibal_last_error(), "cannot register a dma-buf");
	} else {
		require_fails(ibal_mr_create_dmabuf(rig->pd, &attr, -1, 0, 0, &mr), EINVAL);
		require_contains(ibal_last_error(), "descriptor -1");
	}
	require_fails(ibal_mr_create_dmabuf(rig->pd, &attr, -1, 8, 0, &mr), EINVAL);
	require_contains(ibal_last_error(), "same offset in a page");
	require_fails(ibal_mr_create_dmabuf(rig->pd, NULL, -1, 0, 0, &mr), EINVAL);
	attr.addr = &attr;
	require_fails(ibal_mr_create_dmabuf(rig->pd, &attr, -1, 0, 0, &mr), EINVAL);
	require_contains(ibal_last_error(), "leave addr NULL");
	require_eq(population(rig), objects);
	rig_close(rig);
}
