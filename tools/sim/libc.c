/* The calls of the C library by which rdma-core reaches the kernel. Other files pass through. */
#undef _FORTIFY_SOURCE /* its inline open() and read() would clash with these */
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <stdarg.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tools/sim/sim.h"

#define EXPORTED __attribute__((visibility("default")))
#define VERBS_NODE "/dev/infiniband/uverbs0"
#define CM_NODE "/dev/infiniband/rdma_cm"
/* rdma-core wants each node to be a character device. The file "sysfs" has this one's number. */
#define SOME_DEVICE "/dev/null"

/* The next version of a call. It is found late, since other constructors run before ours. */
#define NEXT(name)                                      \
	({                                              \
		static void *_Atomic next;              \
		if (!next)                              \
			next = dlsym(RTLD_NEXT, #name); \
		(__typeof__(&(name)))next;              \
	})

/* Called by a libibverbs that was built with glibc before 2.33, as conda-forge's is. */
EXPORTED int __xstat(int version, const char *file, struct stat *buf);
EXPORTED int __fxstat(int version, int fd, struct stat *buf);

static int result_of(int result)
{
	if (result >= 0)
		return result;
	errno = -result;
	return -1;
}

/* The headers say that a path is never NULL, but the kernel only gives EFAULT for one. */
static bool is_node(const char *volatile path, const char *node)
{
	return path && !strcmp(path, node) && device_is_simulated();
}

EXPORTED int stat(const char *file, struct stat *buf)
{
	if (is_node(file, VERBS_NODE) || is_node(file, CM_NODE)) {
		UNCANCELLED;

		file = is_node(file, VERBS_NODE) && device_is_removed() ? "" : SOME_DEVICE;
	}
	return fstatat(AT_FDCWD, file, buf, 0);
}

/* Recognizes a duplicated descriptor too, so that ibv_import_device() gets as far as EOPNOTSUPP. */
EXPORTED int fstat(int fd, struct stat *buf)
{
	const int result = fd < 0 ? result_of(-EBADF) : fstatat(fd, "", buf, AT_EMPTY_PATH);

	if (result || !S_ISSOCK(buf->st_mode) || !file_exists(buf->st_ino))
		return result;
	return fstatat(AT_FDCWD, SOME_DEVICE, buf, 0);
}

int __xstat(int version, const char *file, struct stat *buf)
{
	(void)version;
	return stat(file, buf);
}

int __fxstat(int version, int fd, struct stat *buf)
{
	(void)version;
	return fstat(fd, buf);
}

static int open_node(enum file_kind kind)
{
	UNCANCELLED;
	struct file *file;
	int err = control_start();

	/* Checked after the start, so that "ibal-sim --remove" cannot miss this process. */
	if (!err && kind == FILE_VERBS && device_is_removed())
		err = -ENOENT;
	if (!err)
		err = file_open(kind, &file);
	return err ? err : file->fd;
}

EXPORTED int open(const char *file, int oflag, ...)
{
	const bool has_mode = (oflag & O_CREAT) || (oflag & O_TMPFILE) == O_TMPFILE;
	va_list more;
	mode_t mode;

	if (is_node(file, VERBS_NODE))
		return result_of(open_node(FILE_VERBS));
	if (is_node(file, CM_NODE))
		return result_of(open_node(FILE_CM));
	va_start(more, oflag);
	mode = has_mode ? va_arg(more, mode_t) : 0;
	va_end(more);
	return NEXT(open)(file, oflag, mode);
}

/* Where the kernel has RDMA, rdma-core would list its devices by netlink and ignore SYSFS_PATH. */
EXPORTED int socket(int domain, int type, int protocol)
{
	if (domain == AF_NETLINK && protocol == NETLINK_RDMA && device_is_simulated())
		return result_of(-EPROTONOSUPPORT);
	return NEXT(socket)(domain, type, protocol);
}

/*
 * These two drop the reference to the file, so that a thread cancelled while it waits leaks
 * nothing.
 */
static int try_to_write(struct file *file, const void *bytes, size_t size)
{
	UNCANCELLED;
	int err = -EINVAL;

	if (file->pid != getpid())
		err = -EACCES;
	else if (file->kind == FILE_VERBS)
		err = verbs_command(file, bytes, size);
	else if (file->kind == FILE_CM)
		err = cm_command(file, bytes, size);
	file_put(file);
	return err;
}

static int try_to_read(struct file *file, void *bytes, size_t size)
{
	UNCANCELLED;
	int result = -EINVAL;

	if (file->pid != getpid())
		result = -EACCES;
	else if (file->kind == FILE_ASYNC_EVENTS || file->kind == FILE_CQ_EVENTS)
		result = file_take(file, bytes, size);
	file_put(file);
	return result;
}

EXPORTED ssize_t write(int fd, const void *buf, size_t n)
{
	for (struct file *file = file_get(fd); file; file = file_get(fd)) {
		const bool may_wait = file->kind == FILE_CM;
		int err = try_to_write(file, buf, n);

		if (!err)
			return (ssize_t)n;
		if (err == -EAGAIN && may_wait)
			err = file_wait(fd);
		if (err)
			return result_of(err);
	}
	return NEXT(write)(fd, buf, n);
}

EXPORTED ssize_t read(int fd, void *buf, size_t nbytes)
{
	for (struct file *file = file_get(fd); file; file = file_get(fd)) {
		int result = try_to_read(file, buf, nbytes);

		if (result == -EAGAIN)
			result = file_wait(fd);
		if (result)
			return result_of(result);
	}
	return NEXT(read)(fd, buf, nbytes);
}

EXPORTED int ioctl(int fd, unsigned long request, ...)
{
	struct file *file = request == RDMA_VERBS_IOCTL ? file_get(fd) : NULL;
	void *argument;
	va_list more;
	int err;

	va_start(more, request);
	argument = va_arg(more, void *);
	va_end(more);
	if (!file)
		return NEXT(ioctl)(fd, request, argument);
	err = file->pid == getpid() ? verbs_ioctl(argument) : -EACCES;
	file_put(file);
	return result_of(err);
}

/*
 * The driver is told that each queue has a size of 0, so that it unmaps none, and that its offset
 * is its address. ThreadSanitizer calls this before it is ready for instrumented code.
 */
__attribute__((no_sanitize("thread"))) EXPORTED void *mmap(void *addr, size_t len, int prot,
							   int flags, int fd, off_t offset)
{
	struct file *file = len ? NULL : file_get(fd);

	if (!file)
		return NEXT(mmap)(addr, len, prot, flags, fd, offset);
	file_put(file);
	return user_pointer((uint64_t)offset);
}

/* A child leaves its parent's files alone: after vfork() they are the very same memory. */
static void release(struct file *file)
{
	UNCANCELLED;

	if (file->pid == getpid()) {
		if (file->kind == FILE_VERBS)
			verbs_close(file);
		else if (file->kind == FILE_CM)
			cm_close(file);
		file_forget(file);
	}
	file_put(file);
}

EXPORTED int close(int fd)
{
	struct file *file = file_get(fd);

	if (file)
		release(file);
	return NEXT(close)(fd);
}
