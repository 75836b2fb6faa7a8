/*
 * Protection domains, memory regions and the checking of keys.
 *
 * Registered memory is accessed only under a QP's lock, so a key lookup writes nothing shared. As
 * in RCU, a thread that removes a region then waits for its readers: it takes and releases the lock
 * of each QP that has looked up a key since the last such wait.
 */
#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "al/provider/soft/parts.h"

/* Linux 5.14 has them, and older C libraries lack the names. */
#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23
#endif

#define REMOTE_WRITES (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)
#define KNOWN_ACCESS                                                                            \
	(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | REMOTE_WRITES | IBV_ACCESS_MW_BIND | \
	 IBV_ACCESS_ON_DEMAND | IBV_ACCESS_HUGETLB | IBV_ACCESS_OPTIONAL_RANGE)

int ibal__soft_alloc_pd(struct adapter *adapter, struct ibv_pd **pd)
{
	int err = soft_fault(soft_dev_of(adapter->context), IBAL_SOFT_CREATE, NULL);

	if (err)
		return err;
	*pd = calloc(1, sizeof(**pd));
	if (!*pd)
		return -ENOMEM;
	(*pd)->context = adapter->context;
	return 0;
}

int ibal__soft_dealloc_pd(struct ibv_pd *pd)
{
	struct soft_dev *dev = soft_dev_of(pd->context);
	int err = soft_begin_destroy(dev);

	if (err)
		return err;
	free(pd);
	return soft_destroyed(dev);
}

/*
 * A real adapter pins the pages, and so refuses unmapped or protected ones. Do the same, or that
 * mistake would crash inside a peer's post. If the kernel is too old to check, accept the pages.
 */
static int fault_in(void *addr, size_t length, unsigned access)
{
	int advice = access & IBV_ACCESS_LOCAL_WRITE ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
	size_t lead = (uintptr_t)addr % (size_t)sysconf(_SC_PAGESIZE);
	char *page = (char *)addr - lead;

	if (!length || !madvise(page, lead + length, advice))
		return 0;
	return madvise(page, 0, advice) ? 0 : -EFAULT;
}

static int publish(struct soft_dev *dev, struct soft_mr *mr)
{
	int err = dev->keys.count < SOFT_MAX_MR ? soft_reserve_key(dev, &dev->keys) : -ENOMEM;

	if (err)
		return err;
	if (soft_has(dev, IBAL_SOFT_REUSED_KEYS))
		mr->ibv.lkey = dev->freed_key;
	while (!mr->ibv.lkey || soft_table_find(&dev->windows, mr->ibv.lkey >> SOFT_VARIANT_BITS) ||
	       !soft_table_insert(&dev->keys, &mr->ibv.lkey)) {
		err = ibal__soft_random(&mr->ibv.lkey, sizeof(mr->ibv.lkey));
		if (err)
			return err;
	}
	mr->ibv.rkey = mr->ibv.lkey;
	return 0;
}

int ibal__soft_reg_mr(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned access,
		      struct ibv_mr **native)
{
	struct soft_dev *dev = soft_dev_of(pd->context);
	struct soft_mr *mr;
	int err = soft_fault(dev, IBAL_SOFT_REGISTER, NULL);

	if (err)
		return err;
	if (access & ~(unsigned)KNOWN_ACCESS)
		return -EOPNOTSUPP;
	if ((access & REMOTE_WRITES) && !(access & IBV_ACCESS_LOCAL_WRITE))
		return -EINVAL;
	if (length > UINTPTR_MAX - (uintptr_t)addr)
		return -EINVAL;
	err = access & IBV_ACCESS_ON_DEMAND ? 0 : fault_in(addr, length, access);
	if (err)
		return err;
	mr = ibal__soft_alloc(sizeof(*mr));
	if (!mr)
		return -ENOMEM;
	mr->ibv.context = pd->context;
	mr->ibv.pd = pd;
	mr->ibv.addr = addr;
	mr->ibv.length = length;
	mr->iova = iova;
	mr->access = access;

	pthread_mutex_lock(&dev->lock);
	err = publish(dev, mr);
	pthread_mutex_unlock(&dev->lock);
	if (err) {
		free(mr);
		return err;
	}
	*native = &mr->ibv;
	return 0;
}

int ibal__soft_dereg_mr(struct ibv_mr *native)
{
	struct soft_mr *mr = container_of(native, struct soft_mr, ibv);
	struct soft_dev *dev = soft_dev_of(native->context);
	int err = mr->windows ? -EBUSY : soft_begin_destroy(dev);
	unsigned none = 0;

	if (err)
		return err;
	/* A window that outlived its MR would open the next MR to get this key. */
	if (!atomic_compare_exchange_strong(&mr->windows, &none, SOFT_MR_LEAVING))
		return -EBUSY;
	pthread_mutex_lock(&dev->lock);
	soft_table_remove(&dev->keys, &native->lkey);
	dev->freed_key = native->lkey;
	soft_wait_for_readers(dev);
	pthread_mutex_unlock(&dev->lock);
	free(mr);
	return soft_destroyed(dev);
}

static inline enum soft_denial map(struct soft_qp *qp, const struct ibv_pd *pd, uint32_t key,
				   uint64_t addr, uint64_t length, unsigned access, void **memory)
{
	const struct soft_mr *mr;
	uint64_t offset;

	soft_qp_list_add(&qp->dev->readers, &qp->on_readers, qp);
	mr = soft_find_mr(qp->dev, key);
	if (unlikely(!mr))
		return SOFT_NO_SUCH_KEY;
	if (unlikely(mr->ibv.pd != pd))
		return SOFT_OTHER_PD;
	if (unlikely(access & ~mr->access))
		return SOFT_NO_RIGHT;
	offset = addr - mr->iova;
	if (unlikely(!soft_is_within(offset, length, mr->ibv.length)))
		return SOFT_OUT_OF_BOUNDS;
	*memory = (char *)mr->ibv.addr + offset;
	return SOFT_GRANTED;
}

enum soft_denial ibal__soft_map_remote(struct soft_qp *qp, uint32_t rkey, uint64_t addr,
				       uint64_t length, unsigned access, void **memory)
{
	enum soft_denial denial = map(qp, qp->ibv.pd, rkey, addr, length, access, memory);

	if (likely(denial != SOFT_NO_SUCH_KEY))
		return denial;
	denial = ibal__soft_resolve_window(qp, &rkey, &addr, length, access);
	/* The window's rights count, and not the MR's. */
	return denial ? denial : map(qp, qp->ibv.pd, rkey, addr, length, 0, memory);
}

/* As on an adapter, only the bytes that are used are checked. */
static inline bool map_list(struct soft_qp *qp, const struct ibv_pd *pd, const struct ibv_sge *sge,
			    uint64_t offset, uint64_t length, unsigned access,
			    struct soft_span *span)
{
	for (span->count = 0; length; sge++) {
		struct iovec *iov = &span->iov[span->count];

		if (offset >= sge->length) {
			offset -= sge->length;
			continue;
		}
		iov->iov_len = min_size(sge->length - offset, length);
		if (map(qp, pd, sge->lkey, sge->addr + offset, iov->iov_len, access,
			&iov->iov_base) != SOFT_GRANTED)
			return false;
		length -= iov->iov_len;
		offset = 0;
		span->count++;
	}
	return true;
}

bool ibal__soft_map_send(struct soft_qp *qp, const struct soft_send *send, uint64_t offset,
			 uint64_t length, struct soft_span *span)
{
	if (send->flags & IBV_SEND_INLINE) {
		span->count = length != 0;
		span->iov[0] = (struct iovec){ (char *)send->sge + offset, length };
		return true;
	}
	return map_list(qp, qp->ibv.pd, send->sge, offset, length,
			soft_fetches(send->opcode) ? IBV_ACCESS_LOCAL_WRITE : 0, span);
}

bool ibal__soft_map_recv(struct soft_qp *qp, const struct soft_recv *recv, uint64_t offset,
			 uint64_t length, struct soft_span *span)
{
	const struct ibv_pd *pd = qp->ibv.srq ? qp->ibv.srq->pd : qp->ibv.pd;

	return map_list(qp, pd, recv->sge, offset, length, IBV_ACCESS_LOCAL_WRITE, span);
}
