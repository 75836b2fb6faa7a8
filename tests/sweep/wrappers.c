/* The calls that can run short. local.mk names each of them to the linker. */
#include <errno.h>
#include <ifaddrs.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/timerfd.h>

#include "tests/sweep/shortage.h"

/* The declarations make the compiler check each wrapper against the real prototype. */
#define DECLARE(name) __typeof__(name) __real_##name, __wrap_##name

#define WRAP(type, name, parameters, error, failure, ...)                                       \
	DECLARE(name);                                                                          \
	type __wrap_##name parameters                                                           \
	{                                                                                       \
		return shortage_strikes(#name, error) ? (failure) : __real_##name(__VA_ARGS__); \
	}

#define WRAP_BLOCK(type, name, parameters, ...)                             \
	DECLARE(name);                                                      \
	type __wrap_##name parameters                                       \
	{                                                                   \
		return shortage_strikes(#name, ENOMEM)                      \
			       ? NULL                                       \
			       : shortage_note(__real_##name(__VA_ARGS__)); \
	}

/* clang-format off */
WRAP_BLOCK(void *, malloc, (size_t size), size)
WRAP_BLOCK(void *, calloc, (size_t count, size_t size), count, size)
WRAP_BLOCK(void *, aligned_alloc, (size_t alignment, size_t size), alignment, size)
WRAP_BLOCK(char *, strdup, (const char *text), text)
WRAP(FILE *, open_memstream, (char **text, size_t *size), ENOMEM, NULL, text, size)
WRAP(int, getifaddrs, (struct ifaddrs **list), ENOMEM, -1, list)

WRAP(int, epoll_create1, (int flags), EMFILE, -1, flags)
WRAP(int, eventfd, (unsigned count, int flags), EMFILE, -1, count, flags)
WRAP(int, timerfd_create, (clockid_t clock, int flags), EMFILE, -1, clock, flags)
WRAP(int, socket, (int family, int type, int protocol), EMFILE, -1, family, type, protocol)
WRAP(int, accept4, (int fd, __SOCKADDR_ARG peer, socklen_t *size, int flags), EMFILE, -1,
     fd, peer, size, flags)

WRAP(int, pthread_create,
     (pthread_t *thread, const pthread_attr_t *attr, void *(*run)(void *), void *arg),
     EAGAIN, EAGAIN, thread, attr, run, arg)
WRAP(int, pthread_setspecific, (pthread_key_t key, const void *value), ENOMEM, ENOMEM, key, value)

WRAP(struct ibv_device **, ibv_get_device_list, (int *count), ENOMEM, NULL, count)
WRAP(struct ibv_context *, ibv_open_device, (struct ibv_device *device), EMFILE, NULL, device)
WRAP(struct ibv_comp_channel *, ibv_create_comp_channel, (struct ibv_context *context),
     EMFILE, NULL, context)
WRAP(struct ibv_pd *, ibv_alloc_pd, (struct ibv_context *context), ENOMEM, NULL, context)
WRAP(struct ibv_mr *, ibv_reg_mr_iova2,
     (struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned access),
     ENOMEM, NULL, pd, addr, length, iova, access)
WRAP(struct ibv_cq *, ibv_create_cq,
     (struct ibv_context *context, int size, void *own, struct ibv_comp_channel *channel, int vector),
     ENOMEM, NULL, context, size, own, channel, vector)
WRAP(struct ibv_srq *, ibv_create_srq, (struct ibv_pd *pd, struct ibv_srq_init_attr *attr),
     ENOMEM, NULL, pd, attr)
WRAP(struct ibv_qp *, ibv_create_qp, (struct ibv_pd *pd, struct ibv_qp_init_attr *attr),
     ENOMEM, NULL, pd, attr)
WRAP(struct ibv_ah *, ibv_create_ah, (struct ibv_pd *pd, struct ibv_ah_attr *attr),
     ENOMEM, NULL, pd, attr)
WRAP(int, ibv_attach_mcast, (struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid),
     ENOMEM, ENOMEM, qp, gid, lid)

#ifdef HAVE_RDMACM
#include <rdma/rdma_cma.h>

WRAP(struct rdma_event_channel *, rdma_create_event_channel, (void), EMFILE, NULL, )
WRAP(int, rdma_create_id,
     (struct rdma_event_channel *channel, struct rdma_cm_id **id, void *own, enum rdma_port_space space),
     ENOMEM, -1, channel, id, own, space)
#endif

DECLARE(realloc);
DECLARE(free);
DECLARE(mmap);
DECLARE(munmap);
DECLARE(epoll_ctl);
/* clang-format on */

void *__wrap_realloc(void *old, size_t size)
{
	if (shortage_strikes("realloc", ENOMEM))
		return NULL;
	shortage_forget(old);
	return shortage_note(__real_realloc(old, size));
}

void __wrap_free(void *block)
{
	shortage_forget(block);
	__real_free(block);
}

void *__wrap_mmap(void *addr, size_t length, int protection, int flags, int fd, off_t offset)
{
	if (shortage_strikes("mmap", ENOMEM))
		return MAP_FAILED;
	addr = __real_mmap(addr, length, protection, flags, fd, offset);
	return addr == MAP_FAILED ? addr : shortage_note(addr);
}

int __wrap_munmap(void *addr, size_t length)
{
	shortage_forget(addr);
	return __real_munmap(addr, length);
}

/* Only adding takes memory in the kernel. */
int __wrap_epoll_ctl(int epoll, int op, int fd, struct epoll_event *event)
{
	if (op == EPOLL_CTL_ADD && shortage_strikes("epoll_ctl", ENOMEM))
		return -1;
	return __real_epoll_ctl(epoll, op, fd, event);
}
