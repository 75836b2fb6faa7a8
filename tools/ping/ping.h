/* ibal-ping: ping.c is the program, and ping_session.c one connection. */
#ifndef TOOLS_PING_H
#define TOOLS_PING_H

#include "tools/address.h"

/* The same limits as rping. The minimum leaves room for the text that starts each round. */
#define PING_MIN_SIZE 24
#define PING_MAX_SIZE 65535

struct ping {
	bool server, persistent, verbose, validate;
	const char *device;
	struct addrinfo *addresses;
	const struct addrinfo *address; /* the one in use */
	unsigned long count;		/* 0: until interrupted */
	uint32_t size;
	int timeout_ms;

	ibal_t al;
	ibal_listener_t listener;
	bool connected, done, failed;
};

/* Both report a failure themselves. */
void ping_connect(struct ping *ping, ibal_dev_t dev);
void ping_accept(ibal_connreq_t request, const struct ibal_peer *peer, void *context);

__attribute__((format(printf, 2, 3))) void ping_fail(struct ping *ping, const char *format, ...);

#endif
