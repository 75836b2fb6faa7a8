/* What the soft device asks of the system, apart from sockets. */
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "al/provider/soft/parts.h"

void *ibal__soft_alloc(size_t size)
{
	size_t rounded = round_up_to_line(size);
	void *memory = aligned_alloc(CACHE_LINE, rounded);

	return memory ? memset(memory, 0, rounded) : NULL;
}

/* The kernel never cuts short a request for 256 bytes or fewer. */
int ibal__soft_random(void *buffer, size_t size)
{
	while (getrandom(buffer, size, 0) < 0) {
		if (errno != EINTR)
			return -errno;
	}
	return 0;
}
