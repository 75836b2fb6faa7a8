/*
 * A listener's task: it lets peers in by the doors, waits for the silent ones, and offers whole
 * requests to the user. Whenever a limit is reached it stops looking, so that further peers wait
 * in the kernel at no cost.
 */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "al/cm/connreq.h"
#include "al/core/class_ext.h"
#include "al/verbs/dev.h"

#define MAX_SILENT 128
#define SILENCE_NS (5 * NS_PER_S)
/* With no room for more, the oldest has only this long, so that they cannot keep others out. */
#define CROWDED_SILENCE_NS NS_PER_S
#define REST_MS 100
#define PEERS_PER_TURN 16

struct arrival {
	struct list link;
	const struct cm_provider *provider;
	uint64_t since;
	struct cm_request request;
};

static bool is_full(const struct listener *listener)
{
	return listener->unanswered >= listener->backlog;
}

static bool is_crowded(const struct listener *listener)
{
	return listener->silent >= MAX_SILENT;
}

static int control(struct listener *listener, int op, int fd, uint32_t events, void *tag)
{
	struct epoll_event event = { .events = events, .data.ptr = tag };

	return epoll_ctl(listener->epoll_fd, op, fd, &event) ? -errno : 0;
}

static void turn_away(struct listener *listener, const struct cm_provider *provider,
		      struct cm_request *request, int err)
{
	provider->drop(request);
	listener->turned_away++;
	ibal_log(listener, IBAL_LOG_INFO, "dropped a peer that made no valid request: %s",
		 ibal__strerror(err));
}

/* By hand, since closing a descriptor leaves it in the set while a forked child has it too. */
static void forget(struct listener *listener, struct arrival *arrival)
{
	control(listener, EPOLL_CTL_DEL, arrival->request.fd, 0, NULL);
	list_remove(&arrival->link);
	listener->silent--;
}

static void hear(struct listener *listener, struct arrival *arrival, bool last_chance)
{
	const int err = arrival->provider->read_request(&arrival->request);

	if (err == -EAGAIN && !last_chance)
		return;
	forget(listener, arrival);
	if (err)
		turn_away(listener, arrival->provider, &arrival->request,
			  err == -EAGAIN ? -ETIMEDOUT : err);
	else
		ibal__connreq_offer(listener, arrival->provider, &arrival->request);
	free(arrival);
}

static int wait_for(struct listener *listener, const struct cm_provider *provider,
		    const struct cm_request *request)
{
	struct arrival *arrival = malloc(sizeof(*arrival));
	int err;

	if (!arrival)
		return -ENOMEM;
	err = control(listener, EPOLL_CTL_ADD, request->fd, EPOLLIN, arrival);
	if (err) {
		free(arrival);
		return err;
	}
	arrival->provider = provider;
	arrival->since = ibal_now();
	arrival->request = *request;
	list_append(&listener->arrivals, &arrival->link);
	listener->silent++;
	return 0;
}

static void greet(struct listener *listener, const struct cm_provider *provider,
		  struct cm_request *request)
{
	int err = provider->read_request(request);

	if (!err)
		ibal__connreq_offer(listener, provider, request);
	else if (err == -EAGAIN)
		err = wait_for(listener, provider, request);
	if (err)
		turn_away(listener, provider, request, err);
}

static void shut(struct listener *listener, struct door *door)
{
	if (!door->provider)
		return;
	if (listener->epoll_fd >= 0)
		control(listener, EPOLL_CTL_DEL, door->port.fd, 0, NULL);
	door->provider->unlisten(&door->port);
	door->provider = NULL;
}

static void lose_device(struct listener *listener, struct door *door, const char *name)
{
	ibal_obj_t devices[MAX_DEVICES];
	const int count = ibal__listener_devices(listener, devices);

	for (int i = 0; i < count; i++) {
		struct dev *dev;

		if (ibal_pin_as(devices[i], &ibal__dev_class, (void **)&dev))
			continue;
		if (!strcmp(dev->adapter.info.name, name))
			adapter_lost(&dev->adapter);
		ibal_unpin(devices[i]);
	}
	if (door->port.device[0])
		shut(listener, door);
}

/* The door stays readable, so without a rest the task would spin. */
static void rest(struct listener *listener, int err)
{
	listener->rest_until = ibal_now() + REST_MS * NS_PER_MS;
	if (!listener->complained)
		ibal_log(listener, IBAL_LOG_ERROR, "cannot take a peer, and will keep trying: %s",
			 ibal__strerror(err));
	listener->complained = true;
}

static void answer_door(struct listener *listener, struct door *door)
{
	for (int i = 0; i < PEERS_PER_TURN && !is_full(listener) && !is_crowded(listener); i++) {
		struct cm_request request = { 0 };
		const int err = door->provider->take(&door->port, &request);

		if (!err) {
			listener->complained = false;
			greet(listener, door->provider, &request);
		} else if (err != -ECONNABORTED) {
			if (err == -ENODEV)
				lose_device(listener, door, request.device);
			else if (err != -EAGAIN)
				rest(listener, err);
			return;
		}
	}
}

static struct door *as_door(struct listener *listener, const void *tag)
{
	for (unsigned i = 0; i < listener->door_count; i++)
		if (tag == &listener->doors[i])
			return &listener->doors[i];
	return NULL;
}

static void serve_ready(struct listener *listener)
{
	struct epoll_event ready[PEERS_PER_TURN];
	const int count = epoll_wait(listener->epoll_fd, ready, PEERS_PER_TURN, 0);

	for (int i = 0; i < count && !is_full(listener); i++) {
		struct door *door = as_door(listener, ready[i].data.ptr);

		if (door)
			answer_door(listener, door);
		else
			hear(listener, ready[i].data.ptr, false);
	}
}

static struct arrival *arrival_of(struct list *link)
{
	return container_of(link, struct arrival, link);
}

static uint64_t next_expiry(const struct listener *listener)
{
	if (list_empty(&listener->arrivals) || is_full(listener))
		return UINT64_MAX;
	return arrival_of(listener->arrivals.next)->since +
	       (is_crowded(listener) ? CROWDED_SILENCE_NS : SILENCE_NS);
}

static void invite(struct listener *listener, bool inviting)
{
	if (inviting == listener->inviting)
		return;
	listener->inviting = inviting;
	for (struct door *door = listener->doors; door < listener->doors + MAX_DOORS; door++)
		if (door->provider)
			control(listener, EPOLL_CTL_MOD, door->port.fd, inviting ? EPOLLIN : 0,
				door);
}

static int watch(struct listener *listener, bool watching)
{
	int err = 0;

	if (watching != listener->watching)
		err = ibal_task_watch(&listener->task, listener->epoll_fd,
				      watching ? IBAL_TASK_READABLE : 0);
	if (!err)
		listener->watching = watching;
	return err;
}

/* A full listener is woken by the request that makes room. */
static void plan_next_turn(struct listener *listener)
{
	const int err = watch(listener, !is_full(listener));
	const uint64_t now = ibal_now();
	uint64_t next = next_expiry(listener);

	if (err)
		rest(listener, err);
	invite(listener, !is_crowded(listener) && listener->rest_until <= now);
	if (listener->rest_until > now && listener->rest_until < next)
		next = listener->rest_until;
	if (next == UINT64_MAX)
		ibal_task_set_timer(&listener->task, -1);
	else
		ibal_task_set_timer(&listener->task,
				    next > now ? (int)((next - now) / NS_PER_MS) + 1 : 0);
}

static void run(void *arg, unsigned reasons)
{
	struct listener *listener = arg;

	(void)reasons;
	serve_ready(listener);
	for (int i = 0; i < PEERS_PER_TURN && next_expiry(listener) <= ibal_now(); i++)
		hear(listener, arrival_of(list_pop(&listener->arrivals)), true);
	plan_next_turn(listener);
}

int ibal__lobby_open(struct listener *listener)
{
	int err;

	ibal_task_init(&listener->task, listener, 0, run, listener);
	listener->inviting = true;
	listener->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
	err = listener->epoll_fd < 0 ? -errno : watch(listener, true);
	for (unsigned i = 0; i < listener->door_count && !err; i++)
		err = control(listener, EPOLL_CTL_ADD, listener->doors[i].port.fd, EPOLLIN,
			      &listener->doors[i]);
	if (err)
		return ibal_set_error(err, "cannot watch for peers on %s: %s",
				      ibal__address_text(&listener->address).text,
				      ibal__strerror(err));
	return 0;
}

void ibal__lobby_close(struct listener *listener)
{
	while (listener->door_count)
		shut(listener, &listener->doors[--listener->door_count]);
	for (struct list *link; (link = list_pop(&listener->arrivals));) {
		struct arrival *arrival = arrival_of(link);

		forget(listener, arrival);
		arrival->provider->drop(&arrival->request);
		free(arrival);
	}
	watch(listener, false);
	if (listener->epoll_fd >= 0)
		close(listener->epoll_fd);
	listener->epoll_fd = -1;
}
