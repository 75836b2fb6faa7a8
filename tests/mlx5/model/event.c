/*
 * Queues of events, as the kernel keeps them. An event counts against its object when the program
 * reads it, because a destroy in libibverbs waits for that many acknowledgements. An unread one is
 * withdrawn with its object, or libibverbs would follow its cookie into freed memory.
 */
#include "tests/mlx5/model/model.h"

#include <sys/eventfd.h>

struct event {
	TAILQ_ENTRY(event) link;
	struct object *about;
	enum ibv_event_type type;
};

static void make_readable(const struct event_file *file)
{
	if (file->fd >= 0 && eventfd_write(file->fd, 1) != 0)
		die("cannot signal an event");
}

void event_raise(struct event_file *file, struct object *about, enum ibv_event_type type)
{
	struct event *event = malloc(sizeof(*event));

	if (!event)
		die("no memory for an event");
	*event = (struct event){ .about = about, .type = type };
	TAILQ_INSERT_TAIL(&file->queue, event, link);
	if (about)
		about->events_unread++;
	make_readable(file);
}

static void drop(struct event_file *file, struct event *event)
{
	eventfd_t count;

	if (event->about)
		event->about->events_unread--;
	TAILQ_REMOVE(&file->queue, event, link);
	free(event);
	if (TAILQ_EMPTY(&file->queue) && file->fd >= 0 && eventfd_read(file->fd, &count) != 0)
		die("cannot clear an event");
}

ssize_t event_read(struct event_file *file, void *bytes, size_t size)
{
	struct event *event = TAILQ_FIRST(&file->queue);
	struct ib_uverbs_async_event_desc desc = { 0 }; /* a completion event is its first field */
	size_t length = file->completions ? sizeof(struct ib_uverbs_comp_event_desc) : sizeof(desc);

	if (!event)
		return file->shut ? -EIO : -EAGAIN;
	if (size < length)
		return -EINVAL;
	desc.event_type = event->type;
	if (event->about) {
		desc.element = event->about->cookie;
		event->about->completion_events_read += file->completions;
		event->about->async_events_read += !file->completions;
	}
	memcpy(bytes, &desc, length);
	drop(file, event);
	return (ssize_t)length;
}

void event_withdraw(struct event_file *file, const struct object *about)
{
	for (struct event *event = TAILQ_FIRST(&file->queue), *next; event; event = next) {
		if (about && !about->events_unread)
			return;
		next = TAILQ_NEXT(event, link);
		if (!about || event->about == about)
			drop(file, event);
	}
}

void event_shut(struct event_file *file)
{
	event_withdraw(file, NULL);
	file->shut = true;
	make_readable(file);
}
