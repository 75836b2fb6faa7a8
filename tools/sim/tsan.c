/*
 * A program with ThreadSanitizer sees this library's calls of memcpy() and of pthread's locks, but
 * not the soft device's spin locks. So the linker wraps the functions in which those locks order a
 * payload. A thread that touches a buffer before its completion is still reported.
 */
#include <stdlib.h>

#include "al/provider/soft/parts.h"

/* These are NULL in a program without ThreadSanitizer. */
#pragma GCC visibility push(default)
__attribute__((weak)) void __tsan_acquire(void *address);
__attribute__((weak)) void __tsan_release(void *address);
#pragma GCC visibility pop

#define WRAPPED(name) __typeof__(name) __wrap_##name, __real_##name

WRAPPED(ibal__soft_cq_push);
WRAPPED(ibal__soft_poll_cq);
WRAPPED(ibal__soft_block_borrow);
WRAPPED(ibal__soft_block_return);

void __wrap_ibal__soft_cq_push(struct soft_cq *cq, const struct soft_entry *entry)
{
	if (__tsan_release)
		__tsan_release(&cq->ibv);
	__real_ibal__soft_cq_push(cq, entry);
}

int __wrap_ibal__soft_poll_cq(struct ibv_cq *native, int count, struct ibv_wc *wc)
{
	const int result = __real_ibal__soft_poll_cq(native, count, wc);

	if (result > 0 && __tsan_acquire)
		__tsan_acquire(native);
	return result;
}

/* A block that is never reused needs no ordering. */
void *__wrap_ibal__soft_block_borrow(struct soft_blocks *blocks)
{
	return __tsan_acquire ? malloc(SOFT_BLOCK_SIZE) : __real_ibal__soft_block_borrow(blocks);
}

void __wrap_ibal__soft_block_return(struct soft_blocks *blocks, void *block)
{
	if (__tsan_acquire)
		free(block);
	else
		__real_ibal__soft_block_return(blocks, block);
}
