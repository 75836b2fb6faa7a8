#include "tools/endpoint.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_DEVICES 64
#define CLOSE_MS 15000

static void say(const char *format, va_list args)
{
	char line[1024];

	vsnprintf(line, sizeof(line), format, args);
	for (char *at = line; *at; at++) {
		if (iscntrl((unsigned char)*at))
			*at = '?';
	}
	fprintf(stderr, "%s: %s\n", program_invocation_short_name, line);
}

void note(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	say(format, args);
	va_end(args);
}

/* Exits without an orderly close of the stream, so the peer also sees that the transfer failed. */
void die(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	say(format, args);
	va_end(args);
	_exit(EXIT_FAILURE);
}

void misuse(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	say(format, args);
	va_end(args);
	fprintf(stderr, "Try %s --help.\n", program_invocation_short_name);
	_exit(EXIT_MISUSE);
}

void must(int result)
{
	if (result < 0)
		die("%s", ibal_last_error());
}

uint64_t parse_number(const char *text, const char *what, uint64_t least, uint64_t most)
{
	static const char suffixes[] = "KMG";
	const char *suffix;
	unsigned shift = 0;
	uint64_t value;
	char *end;

	errno = 0;
	value = strtoull(text, &end, 10);
	suffix = *end ? strchr(suffixes, toupper((unsigned char)*end)) : NULL;
	if (suffix) {
		shift = 10 * (unsigned)(suffix - suffixes + 1);
		end++;
	}
	if (!isdigit((unsigned char)*text) || *end || errno || value > most >> shift ||
	    value << shift < least)
		misuse("%s must be a number from %" PRIu64 " to %" PRIu64 ", not \"%.40s\"", what,
		       least, most, text);
	return value << shift;
}

static bool says(const void *data, size_t length, const char *text)
{
	return text && length == strlen(text) && memcmp(data, text, length) == 0;
}

static void send_private_data(struct endpoint *endpoint, const char *text)
{
	endpoint->attr.conn.private_data = text;
	endpoint->attr.conn.private_data_len = text ? strlen(text) : 0;
}

static void on_event(ibal_obj_t stream, const struct ibal_event *event, void *context)
{
	struct endpoint *endpoint = context;

	(void)stream;
	endpoint->connected |= event->type == IBAL_EVENT_CONNECTED;
	if (event->type == IBAL_EVENT_CONNECTED && !endpoint->address.listens)
		endpoint->agreed =
			says(event->private_data, event->private_data_len, endpoint->consent);
	if (event->type != IBAL_EVENT_DISCONNECTED)
		return;
	endpoint->ended = true;
	endpoint->status = event->status;
	snprintf(endpoint->why, sizeof(endpoint->why), "%s",
		 event->status ? ibal_last_error() : "");
}

static void on_device_event(ibal_obj_t dev, const struct ibal_event *event, void *context)
{
	const struct endpoint *endpoint = context;

	(void)dev;
	/* Once there is a stream, its own event reports the loss. */
	if (event->type == IBAL_EVENT_DEVICE_LOST && !endpoint->stream.obj)
		die("the device has been removed");
}

static ibal_dev_t open_device(struct endpoint *endpoint, const char *name)
{
	const struct ibal_dev_attr attr = { .obj.context = endpoint, .on_event = on_device_event };
	ibal_dev_t dev;

	must(ibal_dev_open(endpoint->al, name, &attr, &dev));
	return dev;
}

static ibal_pd_t make_pd(struct endpoint *endpoint, ibal_dev_t dev)
{
	struct ibal_dev_info info;
	ibal_pd_t pd;

	must(ibal_dev_get_info(dev, &info));
	memcpy(endpoint->device_name, info.name, sizeof(info.name));
	must(ibal_pd_create(dev, NULL, &pd));
	return pd;
}

/* Returns whether it has connected. If not, the endpoint is ready for another attempt. */
static bool await_connection(struct endpoint *endpoint)
{
	while (!endpoint->connected && !endpoint->ended)
		endpoint_step(endpoint, -1);
	if (endpoint->connected)
		return true;
	must(ibal_destroy_wait(endpoint->stream.obj, CLOSE_MS));
	endpoint->stream.obj = 0;
	endpoint->ended = false;
	return false;
}

static void on_request(ibal_connreq_t request, const struct ibal_peer *peer, void *context)
{
	struct endpoint *endpoint = context;
	const void *data;
	ibal_pd_t pd;
	int length, err;

	if (endpoint->stream.obj) {
		ibal_connreq_reject(request, NULL);
		return;
	}
	length = ibal_stream_get_private_data(peer, &data);
	endpoint->agreed = length >= 0 && says(data, (size_t)length, endpoint->offer);
	send_private_data(endpoint, endpoint->agreed ? endpoint->consent : NULL);
	pd = make_pd(endpoint, peer->dev);
	err = ibal_stream_accept(pd, request, &endpoint->attr, &endpoint->stream);
	if (!err)
		return;
	if (err != -EPROTO && err != -EPROTONOSUPPORT && err != -ESTALE)
		die("%s", ibal_last_error());
	note("%s", ibal_last_error());
	ibal_destroy(pd.obj);
}

static void open_every_adapter(struct endpoint *endpoint)
{
	struct ibal_dev_info list[MAX_DEVICES];
	int count = ibal_dev_list(list, MAX_DEVICES), opened = 0;

	must(count);
	for (; opened < count && opened < MAX_DEVICES; opened++) {
		if (list[opened].features & IBAL_DEV_SOFT)
			break;
		open_device(endpoint, list[opened].name);
	}
	if (!opened)
		die("there is no verbs device (-d soft needs none)");
}

static void announce(const struct endpoint *endpoint)
{
	struct sockaddr_storage address;
	char text[ADDRESS_TEXT];

	must(ibal_listener_get_addr(endpoint->listener, &address));
	address_describe(&address, text);
	note("listening on %s", text);
}

static void accept_one(struct endpoint *endpoint, const struct addrinfo *found)
{
	struct ibal_listener_attr attr = { .obj.context = endpoint, .on_request = on_request };
	int err;

	if (endpoint->device)
		open_device(endpoint, endpoint->device);
	else
		open_every_adapter(endpoint);
	do {
		attr.address = found->ai_addr;
		err = ibal_listener_create(endpoint->al.obj, &attr, &endpoint->listener);
	} while (address_try_next_listener(err, &found));
	must(err);
	if (endpoint->verbose || !address_port(attr.address))
		announce(endpoint);
	while (!await_connection(endpoint))
		note("%s", endpoint->why);
	ibal_destroy(endpoint->listener.obj);
}

static bool try_address(struct endpoint *endpoint, const struct sockaddr *address)
{
	struct ibal_dev_info info;
	ibal_dev_t dev;

	if (!endpoint->device && ibal_dev_find(address, &info, NULL)) {
		snprintf(endpoint->why, sizeof(endpoint->why), "%s (-d soft needs no device)",
			 ibal_last_error());
		return false;
	}
	dev = open_device(endpoint, endpoint->device ? endpoint->device : info.name);
	endpoint->attr.port = address_device_port(address, dev);
	if (ibal_stream_connect(make_pd(endpoint, dev), address, &endpoint->attr,
				&endpoint->stream))
		snprintf(endpoint->why, sizeof(endpoint->why), "%s", ibal_last_error());
	else if (await_connection(endpoint))
		return true;
	ibal_destroy(dev.obj);
	return false;
}

static void connect_one(struct endpoint *endpoint, const struct addrinfo *found)
{
	const unsigned port = address_port(found->ai_addr);

	send_private_data(endpoint, endpoint->offer);
	for (; found; found = found->ai_next) {
		if (try_address(endpoint, found->ai_addr))
			return;
	}
	die("%s port %u: %s", endpoint->address.text, port, endpoint->why);
}

void endpoint_open(struct endpoint *endpoint)
{
	const char *named = getenv("IBAL_DEVICE");
	struct addrinfo *found;
	const int err = address_resolve(&endpoint->address, &found);

	if (err == -EINVAL)
		misuse("%s", ibal_last_error());
	must(err);
	if (!endpoint->device && named && *named)
		endpoint->device = named;
	endpoint->attr.obj.context = endpoint;
	endpoint->attr.on_event = on_event;
	must(ibal_open(NULL, &endpoint->al));
	if (endpoint->address.listens)
		accept_one(endpoint, found);
	else
		connect_one(endpoint, found);
	freeaddrinfo(found);
	if (endpoint->verbose)
		note("connected on %s", endpoint->device_name);
}

void endpoint_step(const struct endpoint *endpoint, int timeout_ms)
{
	must(ibal_progress(endpoint->al, timeout_ms));
}

void endpoint_close(const struct endpoint *endpoint)
{
	must(ibal_close(endpoint->al, CLOSE_MS));
}
