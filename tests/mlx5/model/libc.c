/* The calls of the C library by which libibverbs reaches the kernel. Other files pass through. */
#undef _FORTIFY_SOURCE /* its inline open() and read() would clash with these */
#include "tests/mlx5/model/model.h"

#include <fcntl.h>
#include <linux/netlink.h>
#include <poll.h>
#include <stdarg.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#define NODE "/dev/infiniband/uverbs0"

/* The C library's version of a call. It is found late, since other constructors run before ours. */
#define REAL(name)                                       \
	({                                               \
		static void *_Atomic found;              \
		if (!found)                              \
			found = dlsym(RTLD_NEXT, #name); \
		(__typeof__(&(name)))found;              \
	})

static int fail_with(int err)
{
	errno = err;
	return -1;
}

/* libibverbs wants a character device. The empty path gives ENOENT. */
static const char *redirect(const char *path)
{
	if (strcmp(path, NODE) != 0)
		return path;
	return driver_has_device() ? "/dev/null" : "";
}

EXPORTED int stat(const char *file, struct stat *buf)
{
	return fstatat(AT_FDCWD, redirect(file), buf, 0);
}

/* What stat() is in a libibverbs that was built with a glibc before 2.33, as conda-forge's is. */
EXPORTED int __xstat(int version, const char *file, struct stat *buf);

int __xstat(int version, const char *file, struct stat *buf)
{
	(void)version;
	return stat(file, buf);
}

EXPORTED int open(const char *file, int oflag, ...)
{
	bool has_mode = oflag & O_CREAT || (oflag & O_TMPFILE) == O_TMPFILE;
	va_list more;
	int fd, err;

	va_start(more, oflag);
	fd = REAL(open)(redirect(file), oflag, has_mode ? va_arg(more, mode_t) : 0);
	va_end(more);
	if (fd < 0 || strcmp(file, NODE) != 0)
		return fd;
	err = driver_open(fd);
	if (!err)
		return fd;
	close(fd);
	return fail_with(err);
}

/* Where the kernel has RDMA, libibverbs would list devices by netlink and ignore SYSFS_PATH. */
EXPORTED int socket(int domain, int type, int protocol)
{
	if (domain == AF_NETLINK && protocol == NETLINK_RDMA)
		return fail_with(EPROTONOSUPPORT);
	return REAL(socket)(domain, type, protocol);
}

EXPORTED ssize_t write(int fd, const void *buf, size_t n)
{
	int err;

	if (!file_find(fd))
		return REAL(write)(fd, buf, n);
	err = driver_write(fd, buf);
	return err ? fail_with(err) : (ssize_t)n;
}

EXPORTED int ioctl(int fd, unsigned long request, ...)
{
	void *argument;
	va_list more;
	int err;

	va_start(more, request);
	argument = va_arg(more, void *);
	va_end(more);
	if (request != RDMA_VERBS_IOCTL || !file_find(fd))
		return REAL(ioctl)(fd, request, argument);
	err = driver_ioctl(fd, argument);
	return err ? fail_with(err) : 0;
}

static ssize_t try_to_read(int fd, void *bytes, size_t size)
{
	struct object *obj;
	ssize_t result = -EINVAL;

	model_lock();
	obj = file_find(fd);
	if (obj && obj->kind == EVENT_FILE)
		result = event_read((struct event_file *)obj, bytes, size);
	model_unlock();
	return result;
}

EXPORTED ssize_t read(int fd, void *buf, size_t nbytes)
{
	ssize_t result;

	if (!file_find(fd))
		return REAL(read)(fd, buf, nbytes);
	while ((result = try_to_read(fd, buf, nbytes)) == -EAGAIN &&
	       !(fcntl(fd, F_GETFL) & O_NONBLOCK))
		if (poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, -1) < 0)
			return -1;
	return result < 0 ? fail_with((int)-result) : result;
}

/* Doorbell pages are plain memory that nobody reads: the doorbell records tell the same. */
EXPORTED void *mmap(void *addr, size_t len, int prot, int flags, int fd, off_t offset)
{
	if (file_find(fd))
		return REAL(mmap)(addr, len, prot, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	return REAL(mmap)(addr, len, prot, flags, fd, offset);
}

EXPORTED int close(int fd)
{
	if (file_find(fd))
		driver_close(fd);
	return REAL(close)(fd);
}
