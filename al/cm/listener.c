/* Making and ending listeners. */
#include "al/cm/listener.h"

#include <errno.h>
#include <string.h>

#include "al/core/class_ext.h"
#include "al/verbs/dev.h"

#define DEFAULT_BACKLOG 128
#define DEFAULT_TIMEOUT_MS 10000
/* Peers past the backlog wait in the kernel, which refuses them once this many do. */
#define KERNEL_BACKLOG 1024
/* A port that is free for one transport can be taken for another: siw also needs it from TCP. */
#define PORT_ATTEMPTS 8

/* Here and not in teardown, so that a reference to the listener does not keep peers waiting. */
static void listener_closing(void *state)
{
	ibal__lobby_close(state);
}

static void listener_dump(void *state, struct ibal_dumper *dumper)
{
	const struct listener *listener = state;

	ibal_dump_string(dumper, "address", ibal__address_text(&listener->address).text);
	ibal_dump_number(dumper, "requests", listener->requests);
	ibal_dump_number(dumper, "unanswered", listener->unanswered);
	ibal_dump_number(dumper, "silent", listener->silent);
	ibal_dump_number(dumper, "turned_away", listener->turned_away);
}

static const struct ibal_class listener_class = {
	.name = "listener",
	.size = sizeof(struct listener),
	.closing = listener_closing,
	.dump = listener_dump,
};

int ibal__listener_devices(const struct listener *listener, ibal_obj_t devices[MAX_DEVICES])
{
	int count = 1;

	devices[0] = listener->parent;
	if (!listener->on_one_device)
		count = ibal_obj_list(listener->parent, &ibal__dev_class, devices, MAX_DEVICES);
	return count < MAX_DEVICES ? count : MAX_DEVICES;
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

/* The devices as one attempt to listen found them. Any may close or be lost while it goes on. */
struct survey {
	int count;
	ibal_obj_t devices[MAX_DEVICES];
	bool can_connect[MAX_DEVICES];
	const struct cm_provider *providers[MAX_DOORS]; /* the distinct tables of those that can */
};

static int take_survey(const struct listener *listener, struct survey *survey)
{
	int err;

	memset(survey, 0, sizeof(*survey));
	err = survey->count = ibal__listener_devices(listener, survey->devices);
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

static int open_door(struct listener *listener, const struct survey *survey,
		     const struct cm_provider *provider)
{
	struct door *door = &listener->doors[listener->door_count];
	int err;

	door->port = (struct cm_port){ .address = listener->address };
	err = provider->listen(&door->port, KERNEL_BACKLOG);
	if (err)
		return err;
	door->provider = provider;
	listener->door_count++;
	ibal__address_set_port(&listener->address, cm_address_port(&door->port.address));
	if (!door->port.device[0] || has_device(survey, door->port.device))
		return 0;

	provider->unlisten(&door->port);
	door->provider = NULL;
	listener->door_count--;
	return ibal_set_error(-EADDRNOTAVAIL,
			      "cannot listen on %s: it belongs to %s, so listen on that device",
			      ibal__address_text(&listener->address).text, door->port.device);
}

/* An address need not suit every kind of device, as long as it suits one. */
static int open_doors(struct listener *listener, const struct survey *survey)
{
	int err = 0;

	for (int i = 0; i < MAX_DOORS && survey->providers[i]; i++) {
		err = open_door(listener, survey, survey->providers[i]);
		if (err && err != -EADDRNOTAVAIL && err != -ENODEV)
			return err;
	}
	return listener->door_count ? 0 : err;
}

static int try_listening(struct listener *listener, struct survey *survey)
{
	int attempts = cm_address_port(&listener->address) ? 1 : PORT_ATTEMPTS;
	int err = take_survey(listener, survey);

	if (err)
		return err;
	while ((err = open_doors(listener, survey)) == -EADDRINUSE && --attempts) {
		ibal__lobby_close(listener);
		ibal__address_set_port(&listener->address, 0);
	}
	return err;
}

/* If a device closes meanwhile, a failure may be its doing. The call then counts as the later. */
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
		ibal__lobby_close(listener);
		listener->address = asked;
	}
	return ibal__lobby_open(listener);
}

ibal_obj_t ibal__listener_find_device(const struct listener *listener,
				      const struct cm_provider *provider, const char *name)
{
	ibal_obj_t devices[MAX_DEVICES], found = 0;
	const int count = ibal__listener_devices(listener, devices);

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
	state->timeout_ms = attr->timeout_ms ? attr->timeout_ms : DEFAULT_TIMEOUT_MS;
	state->backlog = attr->backlog ? (unsigned)attr->backlog : DEFAULT_BACKLOG;
	state->epoll_fd = -1;
	list_init(&state->arrivals);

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
