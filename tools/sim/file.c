/*
 * Each file of the kernel is a datagram socket that is connected to itself. It holds one byte while
 * the file has events, so that poll(), epoll and O_NONBLOCK work on it unaided.
 */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tools/sim/sim.h"

#define MAX_FDS (1 << 20)

struct event {
	struct list on_file, on_source;
	struct event_source *source;
	size_t size;
	char bytes[];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct list all = { .next = &all, .prev = &all };
static atomic_bool any_opened;
static struct file *_Atomic by_fd[MAX_FDS];

void files_lock(void)
{
	pthread_mutex_lock(&lock);
}

void files_unlock(void)
{
	pthread_mutex_unlock(&lock);
}

static ino_t inode_of(int fd)
{
	struct stat status;

	return fstatat(fd, "", &status, AT_EMPTY_PATH) || !S_ISSOCK(status.st_mode) ? 0
										    : status.st_ino;
}

static int open_socket(void)
{
	struct run_address address = { .local.sun_family = AF_UNIX, .size = sizeof(address.local) };
	const int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	int err = -EMFILE;

	if (fd < 0)
		return -errno;
	/* With no name given, the kernel picks an abstract one. */
	if (bind(fd, &address.any, sizeof(sa_family_t)) ||
	    getsockname(fd, &address.any, &address.size) || connect(fd, &address.any, address.size))
		err = -errno;
	else if (fd < MAX_FDS)
		return fd;
	close(fd);
	return err;
}

int file_open(enum file_kind kind, struct file **opened)
{
	struct file *file = malloc(sizeof(*file));
	const int fd = file ? open_socket() : -ENOMEM;

	if (fd < 0) {
		free(file);
		return fd;
	}
	*file = (struct file){
		.kind = kind, .fd = fd, .pid = getpid(), .inode = inode_of(fd), .users = 1
	};
	list_init(&file->events);
	list_init(&file->contents);
	files_lock();
	any_opened = true;
	list_append(&all, &file->on_all);
	if (by_fd[fd])
		by_fd[fd]->fd = -1;
	by_fd[fd] = file;
	files_unlock();
	*opened = file;
	return 0;
}

struct file *file_get(int fd)
{
	struct file *file;

	if (fd < 0 || fd >= MAX_FDS || !load_relaxed(&by_fd[fd]))
		return NULL;
	files_lock();
	file = by_fd[fd];
	if (file && file->inode != inode_of(fd)) {
		/* dup2() or close_range() has closed it. After vfork(), the parent still has it. */
		if (file->pid == getpid()) {
			file->fd = -1;
			by_fd[fd] = NULL;
		}
		file = NULL;
	}
	if (file)
		file->users++;
	files_unlock();
	return file;
}

bool file_exists(ino_t inode)
{
	bool found = false;

	if (!load_relaxed(&any_opened))
		return false;
	files_lock();
	for (struct list *node = all.prev; !found && node != &all; node = node->prev)
		found = container_of(node, struct file, on_all)->inode == inode;
	files_unlock();
	return found;
}

struct file *file_hold(struct file *file)
{
	files_lock();
	file->users++;
	files_unlock();
	return file;
}

static void drop(struct event *event)
{
	list_remove(&event->on_file);
	list_remove(&event->on_source);
	free(event);
}

void file_put(struct file *file)
{
	if (!file)
		return;
	files_lock();
	if (!--file->users) {
		for (struct list *node = list_pop(&file->events); node;
		     node = list_pop(&file->events))
			drop(container_of(node, struct event, on_file));
		list_remove(&file->on_all);
		free(file);
	}
	files_unlock();
}

void file_forget(struct file *file)
{
	bool was_open;

	files_lock();
	was_open = file->fd >= 0;
	if (was_open)
		by_fd[file->fd] = NULL;
	file->fd = -1;
	files_unlock();
	if (was_open)
		file_put(file);
}

/* A byte that is sent anew wakes the next reader, and edge-triggered epoll. */
static void signal_readers(struct file *file)
{
	const bool had_byte = file->has_byte;
	char byte = 0;

	if (file->fd < 0)
		return;
	file->has_byte = !list_empty(&file->events) && send(file->fd, &byte, 1, MSG_DONTWAIT) > 0;
	if (had_byte)
		recv(file->fd, &byte, 1, MSG_DONTWAIT);
}

/* As in the kernel, an event for which there is no memory is lost. */
static void append(struct file *file, struct event_source *source, const void *bytes, size_t size)
{
	struct event *event = malloc(sizeof(*event) + size);

	if (!event)
		return;
	event->source = source;
	event->size = size;
	memcpy(event->bytes, bytes, size);
	list_init(&event->on_source);
	if (source)
		list_append(&source->unread, &event->on_source);
	list_append(&file->events, &event->on_file);
	signal_readers(file);
}

void file_post(struct file *file, struct event_source *source, const void *event, size_t size)
{
	files_lock();
	append(file, source, event, size);
	files_unlock();
}

void file_post_to_all(enum file_kind kind, const void *event, size_t size)
{
	const pid_t pid = getpid();

	files_lock();
	for (struct list *node = all.next; node != &all; node = node->next) {
		struct file *file = container_of(node, struct file, on_all);

		if (file->kind == kind && file->pid == pid)
			append(file, NULL, event, size);
	}
	files_unlock();
}

int file_take(struct file *file, void *bytes, size_t room)
{
	int result = -EAGAIN;

	files_lock();
	if (!list_empty(&file->events)) {
		struct event *event = container_of(file->events.next, struct event, on_file);

		result = event->size <= room ? (int)event->size : -EINVAL;
		if (result > 0) {
			memcpy(bytes, event->bytes, event->size);
			if (event->source)
				event->source->reported++;
			drop(event);
			signal_readers(file);
		}
	}
	files_unlock();
	return result;
}

int file_wait(int fd)
{
	char byte;

	return recv(fd, &byte, 1, MSG_PEEK) < 0 ? -errno : 0;
}

uint32_t file_withdraw(struct file *file, struct event_source *source, struct file *to)
{
	uint32_t reported;

	files_lock();
	if (!list_empty(&source->unread)) {
		for (struct list *node = source->unread.next; node != &source->unread;) {
			struct event *event = container_of(node, struct event, on_source);

			node = node->next;
			if (to) {
				list_remove(&event->on_file);
				list_append(&to->events, &event->on_file);
			} else {
				drop(event);
			}
		}
		signal_readers(file);
		if (to)
			signal_readers(to);
	}
	reported = source->reported;
	files_unlock();
	return reported;
}
