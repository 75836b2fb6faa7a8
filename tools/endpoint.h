/* What ibal-cat and ibal-ttcp share: options, messages, and getting one connected stream. */
#ifndef TOOLS_ENDPOINT_H
#define TOOLS_ENDPOINT_H

#include "tools/address.h"

#define EXIT_MISUSE 2

/* The instance has no thread, so callbacks run only in endpoint_open() and endpoint_step(). */
struct endpoint {
	/* For the tool to set. attr.on_io gets the endpoint as its context. */
	const char *device;
	struct address_request address;
	bool verbose;
	struct ibal_stream_attr attr;
	/*
	 * Optional private data, to negotiate an extension. The connecting end sends "offer", and a
	 * listener that receives it replies with "consent".
	 */
	const char *offer, *consent;

	ibal_t al;
	ibal_listener_t listener;
	ibal_stream_t stream;
	char device_name[IBAL_DEV_NAME_MAX];
	bool connected, ended;
	bool agreed; /* both ends support the extension */
	int status;  /* once it has ended */
	char why[512];
};

/* These write one line to standard error. The last two end the process, from any thread. */
void note(const char *format, ...) IBAL_PRINTF(1, 2);
_Noreturn void die(const char *format, ...) IBAL_PRINTF(1, 2);
_Noreturn void misuse(const char *format, ...) IBAL_PRINTF(1, 2);
/* Exits with ibal_last_error() if a call has failed. */
void must(int result);

/* A decimal number, which may end in K, M or G (powers of 1,024). */
uint64_t parse_number(const char *text, const char *what, uint64_t least, uint64_t most);

/* Returns once the stream is connected. A listener waits for the first peer that is a stream. */
void endpoint_open(struct endpoint *endpoint);
void endpoint_step(const struct endpoint *endpoint, int timeout_ms);
void endpoint_close(const struct endpoint *endpoint);

#endif
