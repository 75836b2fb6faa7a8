#include "tools/sim/run.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#define NAME "ibal-sim-%016" PRIx64
#define TEXT_SIZE 64
/* Shell scripts use the descriptors below 10 by number. */
#define LOWEST_FD 20

int run_begin(void)
{
	struct run run = { .pid = getpid() };
	char text[TEXT_SIZE];
	int fd;

	if (getrandom(&run.id, sizeof(run.id), 0) < 0)
		return -errno;
	snprintf(text, sizeof(text), NAME, run.id);
	fd = memfd_create(text, MFD_CLOEXEC);
	run.fd = fd < 0 ? -1 : fcntl(fd, F_DUPFD, LOWEST_FD);
	if (run.fd < 0)
		return -errno;
	snprintf(text, sizeof(text), "%" PRIx64 ":%d:%d", run.id, run.pid, run.fd);
	return setenv(RUN_VARIABLE, text, 1) ? -errno : 0;
}

bool run_parse(const char *text, struct run *run)
{
	char *end;

	if (!text)
		return false;
	run->id = strtoull(text, &end, 16);
	if (*end != ':')
		return false;
	run->pid = (int)strtol(end + 1, &end, 10);
	if (*end != ':')
		return false;
	run->fd = (int)strtol(end + 1, &end, 10);
	return !*end;
}

/*
 * The command may have closed the memfd or exited, so the pid and fd may now refer to another file.
 */
static int open_memfd(const struct run *run)
{
	char path[TEXT_SIZE], expected[TEXT_SIZE], target[TEXT_SIZE] = "";
	int found, fd = -1;

	snprintf(path, sizeof(path), "/proc/%d/fd/%d", run->pid, run->fd);
	found = open(path, O_PATH | O_CLOEXEC);
	if (found < 0)
		return -1;
	snprintf(path, sizeof(path), "/proc/self/fd/%d", found);
	snprintf(expected, sizeof(expected), "/memfd:" NAME " (deleted)", run->id);
	if (readlink(path, target, sizeof(target) - 1) > 0 && !strcmp(target, expected))
		fd = open(path, O_RDWR | O_CLOEXEC);
	close(found);
	return fd;
}

bool run_is_removed(const struct run *run)
{
	const int fd = open_memfd(run);
	bool removed;

	if (fd < 0)
		return false;
	removed = lseek(fd, 0, SEEK_END) > 0;
	close(fd);
	return removed;
}

void run_mark_removed(const struct run *run)
{
	const int fd = open_memfd(run);

	if (fd < 0)
		return;
	if (ftruncate(fd, 1))
		perror("ibal-sim: new processes will still find the device: ftruncate");
	close(fd);
}

struct run_address run_address(const struct run *run, const char *format, ...)
{
	struct run_address address = { .local.sun_family = AF_UNIX };
	const size_t room = sizeof(address.local.sun_path) - 1;
	char *name = address.local.sun_path + 1;
	const int length = snprintf(name, room, NAME "-", run->id);
	va_list more;

	va_start(more, format);
	vsnprintf(name + length, room - (size_t)length, format, more);
	va_end(more);
	address.size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name));
	return address;
}

bool run_is_own_user(int fd)
{
	struct ucred peer;
	socklen_t size = sizeof(peer);

	return !getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) && peer.uid == geteuid();
}
