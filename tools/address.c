#include "tools/address.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* The longest numeric host: an IPv6 address with a zone. */
#define NUMERIC_HOST 64

/* Sets *port to the text that follows the host's colon, or to NULL. */
static int split(const char *text, char host[NI_MAXHOST], const char **port)
{
	const char *start = text, *end, *rest;

	if (*text == '[') {
		end = strchr(++start, ']');
		rest = end ? end + 1 : text;
	} else {
		/* Two or more colons make a bare IPv6 address. */
		end = strchr(text, ':') == strrchr(text, ':') ? strchrnul(text, ':')
							      : text + strlen(text);
		rest = end;
	}
	if (!end || (*rest && *rest != ':') || end - start >= NI_MAXHOST)
		return ibal_set_error(-EINVAL, "\"%.80s\" is not HOST, HOST:PORT or [IPV6]:PORT",
				      text);
	memcpy(host, start, (size_t)(end - start));
	host[end - start] = '\0';
	*port = *rest ? rest + 1 : NULL;
	return 0;
}

/* Returns the port's number, or -EINVAL. */
static int parse_port(const char *text, bool listens)
{
	const unsigned long least = listens ? 0 : 1;
	char *end;
	const unsigned long value = strtoul(text, &end, 10);

	if (!isdigit((unsigned char)*text) || *end || value < least || value > UINT16_MAX)
		return ibal_set_error(-EINVAL,
				      "the port must be a number from %lu to 65535, not \"%.40s\"",
				      least, text);
	return (int)value;
}

static int choose_port(const struct address_request *request, const char *attached)
{
	const char *given = attached ? attached : request->port;

	if (attached && request->port && strcmp(attached, request->port) != 0)
		return ibal_set_error(-EINVAL, "give one port, not both %.40s and %.40s", attached,
				      request->port);
	if (!given && !request->default_port)
		return ibal_set_error(-EINVAL, "give a port as well as the host");
	return parse_port(given ? given : request->default_port, request->listens);
}

int address_resolve(const struct address_request *request, struct addrinfo **found)
{
	const struct addrinfo hints = { .ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM };
	char host[NI_MAXHOST] = "", service[NI_MAXSERV];
	const char *attached = NULL;
	int port, err = split(request->text ? request->text : "", host, &attached);

	if (err)
		return err;
	if (!*host && !request->listens)
		return ibal_set_error(-EINVAL, "give the host to connect to");
	port = choose_port(request, attached);
	if (port < 0)
		return port;
	(void)snprintf(service, sizeof(service), "%d", port);
	err = getaddrinfo(*host ? host : "0.0.0.0", service, &hints, found);
	if (err)
		return ibal_set_error(-ENOENT, "cannot resolve %.255s: %s", host,
				      gai_strerror(err));
	return 0;
}

bool address_try_next_listener(int err, const struct addrinfo **found)
{
	if (!err || err == -EADDRINUSE || !(*found)->ai_next)
		return false;
	*found = (*found)->ai_next;
	return true;
}

uint16_t address_port(const struct sockaddr *address)
{
	/* IPv4 and IPv6 keep the port in the same place. */
	return ntohs(((const struct sockaddr_in *)address)->sin_port);
}

static void write_address(const struct sockaddr_storage *storage, const char *before,
			  const char *between, char text[ADDRESS_TEXT])
{
	const struct sockaddr *address = (const struct sockaddr *)storage;
	char host[NUMERIC_HOST] = "?";

	getnameinfo(address, sizeof(*storage), host, sizeof(host), NULL, 0, NI_NUMERICHOST);
	(void)snprintf(text, ADDRESS_TEXT, "%s%s%s%u", before, host, between,
		       address_port(address));
}

void address_format(const struct sockaddr_storage *address, char text[ADDRESS_TEXT])
{
	const bool bracketed = address->ss_family == AF_INET6;

	write_address(address, bracketed ? "[" : "", bracketed ? "]:" : ":", text);
}

void address_describe(const struct sockaddr_storage *address, char text[ADDRESS_TEXT])
{
	write_address(address, "", " port ", text);
}

uint8_t address_device_port(const struct sockaddr *address, ibal_dev_t dev)
{
	struct ibal_dev_info own, routed;
	uint8_t port;

	if (ibal_dev_get_info(dev, &own) || (own.features & IBAL_DEV_SOFT) ||
	    ibal_dev_find(address, &routed, &port) || strcmp(own.name, routed.name) != 0)
		return 0;
	return port;
}
