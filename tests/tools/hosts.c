/* Preloaded into a tool, this resolves "twin" to the addresses in $TWIN, which has two. */
#include <dlfcn.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's are reserved */
int getaddrinfo(const char *host, const char *port, const struct addrinfo *hints,
		struct addrinfo **found)
{
	__typeof__(getaddrinfo) *real = dlsym(RTLD_NEXT, "getaddrinfo");
	const char *twin = getenv("TWIN");
	char first[64], second[64];
	int err;

	if (!host || strcmp(host, "twin") != 0)
		return real(host, port, hints, found);
	if (!twin || sscanf(twin, "%63s %63s", first, second) != 2)
		return EAI_NONAME;
	err = real(first, port, hints, found);
	return err ? err : real(second, port, hints, &(*found)->ai_next);
}
