/* What the longer examples share. They give up at the first error, to stay short. */
#ifndef EXAMPLES_MUST_H
#define EXAMPLES_MUST_H

#include <arpa/inet.h>
#include <ibal/cm.h>
#include <stdlib.h>
#include <string.h>

static inline _Noreturn void die(const char *why)
{
	fprintf(stderr, "%s\n", why);
	exit(EXIT_FAILURE);
}

static inline int must(int result)
{
	if (result < 0)
		die(ibal_last_error());
	return result;
}

static inline struct sockaddr_in own_address(int argc, char **argv)
{
	struct sockaddr_in address = { .sin_family = AF_INET };

	if (argc > 2 ||
	    inet_pton(AF_INET, argc > 1 ? argv[1] : "127.0.0.1", &address.sin_addr) != 1)
		die("the one argument is the device's IPv4 address, by default 127.0.0.1");
	return address;
}

#endif
