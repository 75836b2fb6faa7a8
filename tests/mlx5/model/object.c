/* The kernel's table of objects, what each holds on to, and the lock that covers the model. */
#include "tests/mlx5/model/model.h"

#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

enum {
	MAX_FDS = 1 << 16
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_int waiters;
static struct object *table[MAX_OBJECTS];
static LIST_HEAD(, object) all[KINDS];
/* Read without the lock: write() and close() of other files must stay safe in signal handlers. */
static struct object *_Atomic files[MAX_FDS];
static struct rlimit inherited_limit;
static size_t pinned;

void model_lock(void)
{
	if (pthread_mutex_trylock(&lock) == 0)
		return;
	waiters++;
	pthread_mutex_lock(&lock);
	waiters--;
}

void model_unlock(void)
{
	pthread_mutex_unlock(&lock);
}

bool model_lock_is_wanted(void)
{
	return waiters;
}

void *object_create(enum kind kind, size_t size, struct context *context, uint64_t cookie)
{
	static uint32_t id;
	struct object *obj = calloc(1, size);
	int tries = 0;

	/* Numbers come round slowly, so that stale ones miss. 1 would make MLX5_INVALID_LKEY. */
	do {
		id = (id + 1) & MASK24;
		if (!obj || tries++ > MAX_OBJECTS)
			die("no room for another object");
	} while (id < 2 || id == MASK24 || table[id % MAX_OBJECTS]);
	*obj = (struct object){ .kind = kind, .id = id, .context = context, .cookie = cookie };
	table[id % MAX_OBJECTS] = obj;
	LIST_INSERT_HEAD(&all[kind], obj, link);
	return obj;
}

void *object_find(const struct context *context, enum kind kind, uint32_t id)
{
	struct object *obj = table[id % MAX_OBJECTS];

	if (!obj || obj->id != id || obj->kind != kind)
		return NULL;
	return !context || obj->context == context ? obj : NULL;
}

struct object *object_first(enum kind kind)
{
	return LIST_FIRST(&all[kind]);
}

void *object_use(struct object *user, void *used)
{
	struct object **slot = user->uses;

	while (*slot)
		slot++;
	*slot = used;
	if (used)
		(*slot)->users++;
	return used;
}

/* Only a limit that the program has lowered itself applies, so that no test needs privilege. */
bool object_pin(struct object *obj, uint64_t address, uint64_t length)
{
	size_t page = (size_t)getpagesize();
	struct rlimit limit;

	obj->pinned = roundup(address % page + length, page);
	pinned += obj->pinned;
	getrlimit(RLIMIT_MEMLOCK, &limit);
	if (limit.rlim_cur >= inherited_limit.rlim_cur || pinned <= limit.rlim_cur)
		return true;
	object_destroy(obj);
	return false;
}

static void release(struct object *user, struct object *used)
{
	struct event_file *file = (struct event_file *)used;

	used->users--;
	if (used->kind != EVENT_FILE)
		return;
	event_withdraw(file, user);
	if (file->fd < 0 && !used->users)
		object_destroy(used);
}

void object_destroy(struct object *obj)
{
	if (obj->kind == EVENT_FILE)
		event_withdraw((struct event_file *)obj, NULL);
	if (obj->events_unread)
		event_withdraw(obj->context->async, obj);
	for (size_t i = 0; i < sizeof(obj->uses) / sizeof(*obj->uses) && obj->uses[i]; i++)
		release(obj, obj->uses[i]);
	pinned -= obj->pinned;
	if (obj->mapping.iov_len)
		munmap(obj->mapping.iov_base, obj->mapping.iov_len);
	table[obj->id % MAX_OBJECTS] = NULL;
	LIST_REMOVE(obj, link);
	free(obj);
}

int object_destroy_unused(void *object, uint32_t *events_read)
{
	struct object *obj = object;

	if (!obj)
		return EINVAL;
	if (obj->users)
		return EBUSY;
	if (events_read)
		*events_read = obj->async_events_read;
	object_destroy(obj);
	return 0;
}

struct object *file_find(int fd)
{
	return fd >= 0 && fd < MAX_FDS ? files[fd] : NULL;
}

void file_set(int fd, struct object *obj)
{
	if (fd >= MAX_FDS)
		die("too many descriptors");
	files[fd] = obj;
}

struct event_file *event_file_create(struct context *context, bool completions)
{
	int fd = eventfd(0, EFD_CLOEXEC);
	struct event_file *file;

	if (fd < 0)
		return NULL;
	file = object_create(EVENT_FILE, sizeof(*file), context, 0);
	file->fd = fd;
	file->completions = completions;
	TAILQ_INIT(&file->queue);
	file_set(fd, &file->obj);
	return file;
}

/* A child has no objects. The descriptors that it inherits are plain ones, which it can close. */
static void forget_in_child(void)
{
	if (!LIST_EMPTY(&all[EVENT_FILE])) {
		for (int fd = 0; fd < MAX_FDS; fd++)
			if (files[fd])
				files[fd] = NULL;
		memset(table, 0, sizeof(table));
		memset(all, 0, sizeof(all));
	}
	pinned = 0;
	waiters = 0;
	model_unlock();
}

__attribute__((constructor)) static void start(void)
{
	getrlimit(RLIMIT_MEMLOCK, &inherited_limit);
	pthread_atfork(model_lock, model_unlock, forget_in_child);
}
