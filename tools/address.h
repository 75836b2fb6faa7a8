/* The addresses that every tool takes on its command line. */
#ifndef TOOLS_ADDRESS_H
#define TOOLS_ADDRESS_H

#include <netdb.h>

#include <ibal/ibal.h>

#define ADDRESS_TEXT 96

struct address_request {
	/*
	 * HOST or HOST:PORT. A host is a name, an IPv4 address or an IPv6 address, which needs
	 * brackets only before a port. A listener that names no host gets every IPv4 address.
	 */
	const char *text;
	const char *port;	  /* if the user gave it separately, else NULL */
	const char *default_port; /* NULL if the user must give one */
	bool listens;		  /* allows port 0, and no host */
};

/*
 * Gives the host's addresses, best first, for freeaddrinfo(). It returns -EINVAL if the request is
 * malformed, or -ENOENT if the name cannot be resolved, and ibal_last_error() describes the
 * failure.
 */
int address_resolve(const struct address_request *request, struct addrinfo **found);

/*
 * If listening on *found failed with err, moves to the name's next address and returns true. It
 * does not do so after -EADDRINUSE, because clients would reach that port's owner first.
 */
bool address_try_next_listener(int err, const struct addrinfo **found);

/* The IP port of an IPv4 or IPv6 address. */
uint16_t address_port(const struct sockaddr *address);

/* In the form that address_resolve() takes: 192.0.2.1:7471 or [2001:db8::1]:7471. */
void address_format(const struct sockaddr_storage *address, char text[ADDRESS_TEXT]);
/* For people and scripts: "192.0.2.1 port 7471". */
void address_describe(const struct sockaddr_storage *address, char text[ADDRESS_TEXT]);

/* The device's physical port that leads to the address, or 0 (its first) if that is unknown. */
uint8_t address_device_port(const struct sockaddr *address, ibal_dev_t dev);

#endif
