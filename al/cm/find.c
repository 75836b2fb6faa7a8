/* Finding the device for an address. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "al/core/class_ext.h"
#include "al/provider/cm_provider.h"

/* Any port will do: connecting a datagram socket only consults the routing table. */
#define SOME_PORT 9

static int source_towards(union cm_address target, union cm_address *source)
{
	const int fd = socket(target.any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	socklen_t size = sizeof(*source);
	int err = 0;

	if (fd < 0) {
		err = errno;
		return ibal_set_error(-err, "cannot open a socket to look up a route: %s",
				      ibal__strerror(-err));
	}
	if (!cm_address_port(&target))
		ibal__address_set_port(&target, SOME_PORT);
	if (connect(fd, &target.any, cm_address_size(&target)) ||
	    getsockname(fd, &source->any, &size))
		err = ibal_set_error(-ENODEV, "no device reaches %s: %s",
				     ibal__address_text(&target).text, ibal__strerror(-errno));
	close(fd);
	return err;
}

static int describe(const char *name, struct ibal_dev_info *info)
{
	const int room = ibal_dev_list(NULL, 0);
	struct ibal_dev_info *list;
	int count, at = 0;

	if (room < 0)
		return room;
	list = calloc((size_t)room, sizeof(*list));
	if (!list)
		return ibal_set_error(-ENOMEM, "no memory for a list of %d devices", room);
	count = ibal_dev_list(list, room);
	if (count > room)
		count = room;
	while (at < count && strcmp(list[at].name, name) != 0)
		at++;
	if (at < count)
		*info = list[at];
	free(list);
	if (count < 0)
		return count;
	return at < count ? 0 : ibal_set_error(-ENODEV, "%s has just been removed", name);
}

int ibal_dev_find(const struct sockaddr *address, struct ibal_dev_info *info, uint8_t *port)
{
	union cm_address target, source = { .v6 = { 0 } };
	char name[IBAL_DEV_NAME_MAX];
	uint8_t found_port;
	int err = ibal__address_import(address, "the address to find a device for", &target);

	if (err)
		return err;
	if (!info)
		return ibal__fail_null("ibal_dev_find", "info");
	if (ibal__address_is_wildcard(&target))
		return ibal_set_error(-EINVAL, "%s is a wildcard, which belongs to no one device",
				      ibal__address_text(&target).text);
	err = source_towards(target, &source);
	if (err)
		return err;
	ibal__address_set_port(&source, 0);
	err = ibal__cm_device_at(&source, name, &found_port);
	if (!err)
		err = describe(name, info);
	if (!err && port)
		*port = found_port;
	return err;
}
