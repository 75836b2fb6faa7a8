/*
 * Listeners. A listener's task takes incoming connections from its listening endpoints, and passes
 * each complete connection request to the user. A "silent" peer is one that has connected but not
 * yet sent its request; the task waits for those. While the backlog is full it takes no new
 * connections, so they wait in the kernel at no cost.
 */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "al/cm/connreq.h"
#include "al/core/class_ext.h"
#include "al/verbs/dev.h"
#include "complib/list.h"

#define DEFAULT_BACKLOG 128
#define DEFAULT_TIMEOUT_MS 10000
/*
 * Peers beyond the backlog wait in the kernel, which refuses new ones once this many are waiting.
 */
#define KERNEL_BACKLOG 1024
/*
 * A port that is free for one transport can be in use for another; siw also needs it free in TCP.
 */
#define PORT_ATTEMPTS 8
/* The verbs devices share one endpoint, and the soft ones another. */
#define MAX_ENDPOINTS 2
#define PEERS_PER_TURN 32

/*
 * A peer's silence is measured in ticks of the listener's timer, not by the clock, so that a stall
 * of the application's event loop costs the peer only one tick.
 */
#define TICK_MS 100
#define SILENCE_TICKS 50
#define MAX_SILENT 128
/* When there is no room for another silent peer, the oldest gets only this long. */
#define CROWDED_SILENCE_TICKS 5
/* A flood is over when no silent peer has been evicted for this long. */
#define FLOOD_TICKS 2

struct endpoint {
	const struct cm_provider *provider; /* NULL while it is closed */
	struct cm_port port;
};

/* A peer that has connected, and has not yet sent a complete request. */
struct silent_peer {
	struct list link;
	const struct cm_provider *provider;
	uint64_t since; /* the tick at which it connected */
	struct cm_request request;
};

struct listener {
	ibal_obj_t parent;
	bool on_one_device;
	union cm_address address;
	void (*on_request)(ibal_connreq_t request, const struct ibal_peer *peer, void *context);
	ibal_event_fn *on_event;
	struct backlog backlog;
	atomic_uint silent;
	_Atomic uint64_t requests, turned_away;

	/*
	 * One task serves the endpoints and the silent peers, through an epoll set of its own, so
	 * the rest needs no lock and on_request never overlaps itself.
	 */
	struct ibal_task task;
	int epoll_fd;
	bool watching;	/* the task is watching epoll_fd */
	bool accepting; /* the endpoints are enabled in epoll_fd */
	struct endpoint endpoints[MAX_ENDPOINTS];
	struct index_follower devices; /* of a listener on the instance */
	struct list silent_peers;      /* oldest first */
	unsigned silent_limit;
	uint64_t ticks, flood_until;
	bool ticking;
	bool backing_off; /* until the next tick, after an error at an endpoint */
	bool error_logged;
};

/* ---- The devices that it serves ---- */

/* Stores their handles, oldest first, and returns how many. */
static int list_devices(const struct listener *listener, ibal_obj_t devices[MAX_LISTED_DEVICES])
{
	if (!listener->on_one_device)
		return ibal__index_list(listener, &ibal__dev_class, devices, MAX_LISTED_DEVICES);
	devices[0] = listener->parent;
	return 1;
}

static int provider_of(ibal_obj_t handle, const struct cm_provider **provider)
{
	struct dev *dev;
	int err = ibal_pin_as(handle, &ibal__dev_class, (void **)&dev);

	if (err)
		return err;
	err = ibal__dev_check(dev);
	if (!err)
		err = ibal__cm_provider_for(&dev->adapter, provider);
	ibal_unpin(handle);
	return err;
}

/* Returns the oldest working device with this provider and this name (empty: any name), or 0. */
static ibal_obj_t find_device(const struct listener *listener, const struct cm_provider *provider,
			      const char *name)
{
	ibal_obj_t devices[MAX_LISTED_DEVICES], found = 0;
	const int count = list_devices(listener, devices);

	for (int i = 0; i < count && !found; i++) {
		const struct cm_provider *own;
		struct ibal_dev_info info;

		if (!provider_of(devices[i], &own) && own == provider &&
		    !ibal_dev_get_info((ibal_dev_t){ devices[i] }, &info) &&
		    (!*name || !strcmp(name, info.name)))
			found = devices[i];
	}
	return found;
}

/* ---- Taking peers ---- */

static bool is_full(const struct listener *listener)
{
	return listener->backlog.pending >= listener->backlog.limit;
}

static bool is_crowded(const struct listener *listener)
{
	return listener->silent >= listener->silent_limit;
}

static int control(const struct listener *listener, int op, int fd, uint32_t events, void *tag)
{
	struct epoll_event event = { .events = events, .data.ptr = tag };

	return epoll_ctl(listener->epoll_fd, op, fd, &event) ? -errno : 0;
}

static void end_callback(const ibal_obj_t *handle)
{
	ibal_callback_end(*handle);
}

/* peer is part of the request's state, so it is read only once the request is pinned. */
static void call_on_request(struct listener *listener, ibal_obj_t request,
			    const struct ibal_peer *peer)
{
	if (!ibal_callback_begin(request))
		return;
	const ibal_obj_t pinned ON_EXIT(end_callback) = request;

	listener->requests++;
	listener->on_request((ibal_connreq_t){ pinned }, peer, ibal_obj_context(listener));
}

/* Passes a complete request to the user, or else rejects it. */
static void announce(struct listener *listener, const struct cm_provider *provider,
		     struct cm_request *native)
{
	static const struct cm_data no_data;
	const ibal_obj_t device = find_device(listener, provider, native->device);
	const struct address_text from = ibal__address_text(&native->peer);
	const struct ibal_peer *peer;
	ibal_obj_t request;

	if (device &&
	    !ibal__connreq_create(&listener->backlog, device, provider, native, &request, &peer)) {
		call_on_request(listener, request, peer);
		return;
	}
	listener->turned_away++;
	provider->reject(native, &no_data);
	ibal_log(listener, IBAL_LOG_INFO, "rejects %s: %s", from.text,
		 device ? ibal_last_error()
			: "it arrived on a device that the listener does not serve");
}

static void drop_peer(struct listener *listener, const struct cm_provider *provider,
		      struct cm_request *request, int err)
{
	provider->drop(request);
	listener->turned_away++;
	ibal_log(listener, IBAL_LOG_INFO, "dropped a peer that made no valid request: %s",
		 ibal__strerror(err));
}

static int add_silent_peer(struct listener *listener, const struct cm_provider *provider,
			   const struct cm_request *request)
{
	struct silent_peer *peer = malloc(sizeof(*peer));
	int err;

	if (!peer)
		return -ENOMEM;
	err = control(listener, EPOLL_CTL_ADD, request->fd, EPOLLIN, peer);
	if (err) {
		free(peer);
		return err;
	}
	peer->provider = provider;
	peer->since = listener->ticks;
	peer->request = *request;
	list_append(&listener->silent_peers, &peer->link);
	listener->silent++;
	return 0;
}

/* Frees the peer's record, and returns its request. */
static struct cm_request remove_silent_peer(struct listener *listener, struct silent_peer *peer)
{
	const struct cm_request request = peer->request;

	/*
	 * Remove it explicitly: closing a descriptor leaves it in the set while a forked child has
	 * it.
	 */
	control(listener, EPOLL_CTL_DEL, request.fd, 0, NULL);
	list_remove(&peer->link);
	free(peer);
	if (--listener->silent == 0) {
		listener->silent_limit = MAX_SILENT;
		listener->flood_until = 0;
	}
	return request;
}

static struct silent_peer *silent_peer_of(struct list *link)
{
	return container_of(link, struct silent_peer, link);
}

static void read_silent_peer(struct listener *listener, struct silent_peer *peer, bool last_chance)
{
	const struct cm_provider *provider = peer->provider;
	const int err = provider->read_request(&peer->request);
	struct cm_request request;

	if (err == -EAGAIN && !last_chance)
		return;
	request = remove_silent_peer(listener, peer);
	if (err)
		drop_peer(listener, provider, &request, err == -EAGAIN ? -ETIMEDOUT : err);
	else
		announce(listener, provider, &request);
}

/*
 * When the list of silent peers is full, that may be a burst of real clients, so at first the
 * listener waits for them. If the oldest stays silent, it is a flood. Each new peer then evicts the
 * oldest at once, which drains the kernel's backlog at full speed. A real client in that backlog
 * will have sent its request by the time that it is taken.
 */
static void expire_silent_peers(struct listener *listener)
{
	while (listener->silent && !is_full(listener)) {
		const uint64_t age =
			listener->ticks - silent_peer_of(listener->silent_peers.next)->since;

		if (is_crowded(listener) &&
		    (age > CROWDED_SILENCE_TICKS || listener->ticks < listener->flood_until))
			listener->flood_until = listener->ticks + FLOOD_TICKS;
		else if (age <= SILENCE_TICKS)
			return;
		read_silent_peer(listener, silent_peer_of(list_pop(&listener->silent_peers)), true);
	}
}

static void read_new_peer(struct listener *listener, const struct cm_provider *provider,
			  struct cm_request *request)
{
	int err = provider->read_request(request);

	if (!err)
		announce(listener, provider, request);
	else if (err == -EAGAIN)
		err = add_silent_peer(listener, provider, request);
	if (err)
		drop_peer(listener, provider, request, err);
}

static void close_endpoint(const struct listener *listener, struct endpoint *endpoint)
{
	if (!endpoint->provider)
		return;
	if (listener->epoll_fd >= 0)
		control(listener, EPOLL_CTL_DEL, endpoint->port.fd, 0, NULL);
	endpoint->provider->unlisten(&endpoint->port);
	endpoint->provider = NULL;
}

/* The event can be read late, when a device that has come back already has the same name. */
static bool has_come_back(struct dev *dev, const struct cm_request *removal)
{
	return removal->removed_index >= 0 &&
	       dev_provider(dev)->identify(&dev->adapter) != (uint64_t)removal->removed_index;
}

static void lose_device(struct listener *listener, struct endpoint *endpoint,
			const struct cm_request *removal)
{
	ibal_obj_t devices[MAX_LISTED_DEVICES];
	const int count = list_devices(listener, devices);

	for (int i = 0; i < count; i++) {
		struct dev *dev;

		if (ibal_pin_as(devices[i], &ibal__dev_class, (void **)&dev))
			continue;
		if (!strcmp(dev->adapter.info.name, removal->device)) {
			if (!has_come_back(dev, removal))
				adapter_lost(&dev->adapter);
			else if (!listener->on_one_device)
				listener->devices.news = true;
		}
		ibal_unpin(devices[i]);
	}
	if (endpoint->port.device[0])
		close_endpoint(listener, endpoint);
}

static void report_addr_change(struct listener *listener)
{
	static const struct ibal_event event = { .type = IBAL_EVENT_ADDR_CHANGE };

	ibal_log(listener, IBAL_LOG_INFO, "its address %s has moved to another port",
		 ibal__address_text(&listener->address).text);
	ibal__event_deliver(listener, listener->on_event, &event);
}

/* The endpoint stays readable after an error, so without a pause the task would spin. */
static void back_off(struct listener *listener, int err, const char *why)
{
	const bool logged = listener->error_logged;

	listener->backing_off = true;
	listener->error_logged = true;
	/* Silent peers must not use up the descriptors that a real client needs. */
	if ((err == -EMFILE || err == -ENFILE) && listener->silent)
		listener->silent_limit = (listener->silent + 1) / 2;
	if (!logged)
		ibal_log(listener, IBAL_LOG_ERROR,
			 "cannot take an incoming connection, and will keep trying: %s",
			 why ? why : ibal__strerror(err));
}

static void take_peers(struct listener *listener, struct endpoint *endpoint)
{
	for (int i = 0; i < PEERS_PER_TURN && !is_full(listener) && !is_crowded(listener); i++) {
		struct cm_request request = { 0 };
		const int err = endpoint->provider->take(&endpoint->port, &request);

		if (!err) {
			listener->error_logged = false;
			read_new_peer(listener, endpoint->provider, &request);
			expire_silent_peers(listener);
		} else if (err != -ECONNABORTED) {
			if (err == -ENODEV)
				lose_device(listener, endpoint, &request);
			else if (err == -EREMCHG)
				report_addr_change(listener);
			else if (err != -EAGAIN)
				back_off(listener, err, endpoint->port.why);
			return;
		}
	}
}

static struct endpoint *as_endpoint(struct listener *listener, const void *tag)
{
	for (unsigned i = 0; i < MAX_ENDPOINTS; i++)
		if (tag == &listener->endpoints[i])
			return &listener->endpoints[i];
	return NULL;
}

/* The endpoints come last, since taking a peer can free a silent one that is in ready[]. */
static void serve_ready(struct listener *listener)
{
	struct epoll_event ready[PEERS_PER_TURN];
	const int count = epoll_wait(listener->epoll_fd, ready, PEERS_PER_TURN, 0);
	struct endpoint *readable[MAX_ENDPOINTS];
	unsigned readable_count = 0;

	for (int i = 0; i < count && !is_full(listener); i++) {
		struct endpoint *endpoint = as_endpoint(listener, ready[i].data.ptr);

		if (endpoint)
			readable[readable_count++] = endpoint;
		else
			read_silent_peer(listener, ready[i].data.ptr, false);
	}
	for (unsigned i = 0; i < readable_count; i++)
		take_peers(listener, readable[i]);
}

static void set_accepting(struct listener *listener, bool accepting)
{
	if (accepting == listener->accepting)
		return;
	listener->accepting = accepting;
	for (unsigned i = 0; i < MAX_ENDPOINTS; i++) {
		struct endpoint *endpoint = &listener->endpoints[i];

		if (endpoint->provider)
			control(listener, EPOLL_CTL_MOD, endpoint->port.fd, accepting ? EPOLLIN : 0,
				endpoint);
	}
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

/* While the backlog is full, the task is woken only when a pending request closes. */
static void plan_next_turn(struct listener *const *running)
{
	struct listener *listener = *running;
	const bool full = is_full(listener);
	const int err = watch(listener, !full);

	/* on_request has thrown before the run got that far. */
	if (listener->devices.news)
		ibal_task_defer(&listener->task);
	if (err)
		back_off(listener, err, NULL);
	set_accepting(listener, !is_crowded(listener) && !listener->backing_off);
	if (!listener->ticking && (listener->backing_off || (listener->silent && !full))) {
		listener->ticking = true;
		ibal_task_set_timer(&listener->task, TICK_MS);
	}
}

/* ---- Starting and stopping ---- */

/* Also works on a listener that has not started, or has started only in part. */
static void stop_listening(struct listener *listener)
{
	for (unsigned i = 0; i < MAX_ENDPOINTS; i++)
		close_endpoint(listener, &listener->endpoints[i]);
	for (struct list *link; (link = list_pop(&listener->silent_peers));) {
		const struct cm_provider *provider = silent_peer_of(link)->provider;
		struct cm_request request = remove_silent_peer(listener, silent_peer_of(link));

		provider->drop(&request);
	}
	watch(listener, false);
	if (listener->epoll_fd >= 0)
		close(listener->epoll_fd);
	listener->epoll_fd = -1;
}

/*
 * A snapshot of the devices, for one attempt to listen. Any of them may close or be lost meanwhile.
 */
struct survey {
	int count;
	ibal_obj_t devices[MAX_LISTED_DEVICES];
	bool can_connect[MAX_LISTED_DEVICES];
	const struct cm_provider
		*providers[MAX_ENDPOINTS]; /* the distinct providers of those that can connect */
};

static int take_survey(const struct listener *listener, struct survey *survey)
{
	int err;

	memset(survey, 0, sizeof(*survey));
	err = survey->count = list_devices(listener, survey->devices);
	if (!survey->count)
		return ibal_set_error(-ENODEV, "cannot listen: the instance has no device open");
	for (int i = 0; i < survey->count; i++) {
		const struct cm_provider *provider;

		err = provider_of(survey->devices[i], &provider);
		survey->can_connect[i] = !err;
		if (!err && provider != survey->providers[0])
			survey->providers[survey->providers[0] != NULL] = provider;
	}
	return survey->providers[0] ? 0 : err;
}

static bool has_device(const struct survey *survey, const char *name)
{
	for (int i = 0; i < survey->count; i++) {
		struct ibal_dev_info info;

		if (survey->can_connect[i] &&
		    !ibal_dev_get_info((ibal_dev_t){ survey->devices[i] }, &info) &&
		    !strcmp(name, info.name))
			return true;
	}
	return false;
}

static bool are_all_open(const struct survey *survey)
{
	for (int i = 0; i < survey->count; i++)
		if (!gate_is_open(survey->devices[i]))
			return false;
	return true;
}

/* With a NULL provider, returns an unused endpoint. */
static struct endpoint *endpoint_of(struct listener *listener, const struct cm_provider *provider)
{
	for (unsigned i = 0; i < MAX_ENDPOINTS; i++)
		if (listener->endpoints[i].provider == provider)
			return &listener->endpoints[i];
	return NULL;
}

static int open_endpoint(struct listener *listener, const struct survey *survey,
			 const struct cm_provider *provider)
{
	struct endpoint *endpoint = endpoint_of(listener, NULL);
	int err;

	endpoint->port = (struct cm_port){ .address = listener->address };
	err = provider->listen(&endpoint->port, KERNEL_BACKLOG);
	if (err)
		return err;
	endpoint->provider = provider;
	/* Once it has a port, other threads may be reading the address. */
	if (!cm_address_port(&listener->address))
		ibal__address_set_port(&listener->address,
				       cm_address_port(&endpoint->port.address));
	if (!endpoint->port.device[0] || has_device(survey, endpoint->port.device))
		return 0;

	provider->unlisten(&endpoint->port);
	endpoint->provider = NULL;
	return ibal_set_error(-EADDRNOTAVAIL,
			      "cannot listen on %s: it belongs to %s, so listen on that device",
			      ibal__address_text(&listener->address).text, endpoint->port.device);
}

static bool is_for_another_kind(int err)
{
	return err == -EADDRNOTAVAIL || err == -ENODEV;
}

/* An address need not suit every kind of device, as long as it suits one. */
static int open_endpoints(struct listener *listener, const struct survey *survey)
{
	bool listening = false;
	int err = 0;

	for (int i = 0; i < MAX_ENDPOINTS && survey->providers[i]; i++) {
		err = open_endpoint(listener, survey, survey->providers[i]);
		if (err && !is_for_another_kind(err))
			return err;
		listening |= !err;
	}
	return listening ? 0 : err;
}

static int try_listening(struct listener *listener, struct survey *survey)
{
	int attempts = cm_address_port(&listener->address) ? 1 : PORT_ATTEMPTS;
	int err = take_survey(listener, survey);

	if (err)
		return err;
	while ((err = open_endpoints(listener, survey)) == -EADDRINUSE && --attempts) {
		stop_listening(listener);
		ibal__address_set_port(&listener->address, 0);
	}
	return err;
}

static int start_task(struct listener *listener)
{
	int err;

	listener->accepting = true;
	listener->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
	err = listener->epoll_fd < 0 ? -errno : watch(listener, true);
	for (unsigned i = 0; i < MAX_ENDPOINTS && !err; i++)
		if (listener->endpoints[i].provider)
			err = control(listener, EPOLL_CTL_ADD, listener->endpoints[i].port.fd,
				      EPOLLIN, &listener->endpoints[i]);
	if (err)
		return ibal_set_error(err, "cannot watch for peers on %s: %s",
				      ibal__address_text(&listener->address).text,
				      ibal__strerror(err));
	return 0;
}

/*
 * A failure may be caused by a device that closed during the attempt. In that case, behave as if
 * this call came after the close.
 */
static int start_listening(struct listener *listener)
{
	const union cm_address asked = listener->address;
	struct survey survey;
	int err;

	while ((err = try_listening(listener, &survey))) {
		if (!gate_is_open(listener->parent))
			return ibal__fail_handle(listener->parent);
		if (listener->on_one_device || are_all_open(&survey))
			return err;
		stop_listening(listener);
		listener->address = asked;
	}
	return start_task(listener);
}

/* ---- Devices that are opened later ---- */

static int add_endpoint(struct listener *listener, const struct survey *survey,
			const struct cm_provider *provider)
{
	int err = open_endpoint(listener, survey, provider);
	struct endpoint *endpoint = endpoint_of(listener, provider);

	if (err)
		return err;
	err = control(listener, EPOLL_CTL_ADD, endpoint->port.fd, listener->accepting ? EPOLLIN : 0,
		      endpoint);
	if (!err)
		return 0;
	close_endpoint(listener, endpoint);
	return ibal_set_error(err, "cannot watch for peers: %s", ibal__strerror(err));
}

/* A provider has no endpoint if its first device is new, or if the address's device was lost. */
static void serve_new_devices(struct listener *listener)
{
	struct survey survey;

	if (take_survey(listener, &survey))
		return;
	for (int i = 0; i < MAX_ENDPOINTS && survey.providers[i]; i++) {
		const struct cm_provider *provider = survey.providers[i];
		struct endpoint *endpoint = endpoint_of(listener, provider);
		const int err = endpoint ? 0 : add_endpoint(listener, &survey, provider);

		if (endpoint && provider->refresh)
			provider->refresh(&endpoint->port);
		if (err && !is_for_another_kind(err))
			ibal_log(listener, IBAL_LOG_ERROR, "does not serve a new device: %s",
				 ibal_last_error());
	}
}

/* ---- The object ---- */

static void run(void *arg, unsigned reasons)
{
	struct listener *const listener ON_EXIT(plan_next_turn) = arg;

	if (reasons & IBAL_TASK_TIMER) {
		listener->ticks++;
		listener->ticking = false;
		listener->backing_off = false;
	}
	serve_ready(listener);
	expire_silent_peers(listener);
	if (atomic_exchange(&listener->devices.news, false))
		serve_new_devices(listener);
}

/* Stop here, not in teardown, so that a reference to the listener does not keep peers waiting. */
static void listener_closing(void *state)
{
	struct listener *listener = state;

	if (!listener->on_one_device)
		ibal__index_remove(&listener->devices.entry);
	stop_listening(listener);
}

static void listener_dump(void *state, struct ibal_dumper *dumper)
{
	const struct listener *listener = state;

	ibal_dump_string(dumper, "address", ibal__address_text(&listener->address).text);
	ibal_dump_number(dumper, "requests", listener->requests);
	ibal_dump_number(dumper, "unanswered", listener->backlog.pending);
	ibal_dump_number(dumper, "silent", listener->silent);
	ibal_dump_number(dumper, "turned_away", listener->turned_away);
}

static const struct ibal_class listener_class = {
	.name = "listener",
	.size = sizeof(struct listener),
	.closing = listener_closing,
	.dump = listener_dump,
};

static int check_parent(ibal_obj_t parent, bool *is_device)
{
	void *state;
	ibal_t al;
	int err = ibal_obj_get_instance(parent, &al);

	*is_device = !err && al.obj != parent;
	if (!*is_device)
		return err;
	err = ibal_pin_as(parent, &ibal__dev_class, &state);
	if (err == -EBADF)
		return ibal_set_error(err, "a listener's parent must be a device or an instance");
	if (!err)
		ibal_unpin(parent);
	return err;
}

static int check_attr(const struct ibal_listener_attr *attr, const ibal_listener_t *handle,
		      union cm_address *address)
{
	if (!attr || !attr->on_request)
		return ibal__fail_null("ibal_listener_create", attr ? "attr->on_request" : "attr");
	if (!handle)
		return ibal__fail_null("ibal_listener_create", "listener");
	if (attr->backlog < 0)
		return ibal_set_error(-EINVAL, "a listener's backlog cannot be %d", attr->backlog);
	return ibal__address_import(attr->address, "a listener's address", address);
}

int ibal_listener_create(ibal_obj_t parent, const struct ibal_listener_attr *attr,
			 ibal_listener_t *listener)
{
	struct listener *state;
	union cm_address address;
	bool on_one_device;
	int err = check_parent(parent, &on_one_device);

	if (!err)
		err = check_attr(attr, listener, &address);
	if (!err)
		err = ibal_obj_new(&listener_class, &parent, 1, &attr->obj, (void **)&state);
	if (err)
		return err;
	state->parent = parent;
	state->on_one_device = on_one_device;
	state->address = address;
	state->on_request = attr->on_request;
	state->on_event = attr->on_event;
	state->backlog.listener = ibal_obj_handle(state);
	state->backlog.task = &state->task;
	state->backlog.limit = attr->backlog ? (unsigned)attr->backlog : DEFAULT_BACKLOG;
	state->backlog.timeout_ms = attr->timeout_ms ? attr->timeout_ms : DEFAULT_TIMEOUT_MS;
	state->silent_limit = MAX_SILENT;
	state->epoll_fd = -1;
	list_init(&state->silent_peers);
	ibal_task_init(&state->task, state, 0, run, state);
	if (!on_one_device)
		ibal__index_follow(&state->devices, state, &state->task);

	err = start_listening(state);
	if (err) {
		ibal_obj_abort(state);
		return err;
	}
	return ibal_obj_commit(state, &listener->obj);
}

int ibal_listener_get_addr(ibal_listener_t listener, struct sockaddr_storage *address)
{
	struct listener *state;
	int err = ibal_pin_as(listener.obj, &listener_class, (void **)&state);

	if (err)
		return err;
	if (address)
		ibal__address_export(&state->address, address);
	else
		err = ibal__fail_null("ibal_listener_get_addr", "address");
	ibal_unpin(listener.obj);
	return err;
}
