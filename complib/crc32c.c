#include "complib/crc32c.h"

#include <stdatomic.h>

#include "complib/crc32c_path.h"

const struct crc32c_path *const ibal__crc32c_paths[] = {
#if defined(__x86_64__)
	&ibal__crc32c_avx512, &ibal__crc32c_avx2,
	&ibal__crc32c_sse,
#elif defined(__aarch64__)
	&ibal__crc32c_arm,
#endif
	&ibal__crc32c_table,  NULL,
};

static const struct crc32c_path *_Atomic chosen;

/* Threads that race here all choose the same path. The release publishes what prepare() built. */
static __attribute__((cold, noinline)) const struct crc32c_path *choose(void)
{
	const struct crc32c_path *const *path = ibal__crc32c_paths;

	while (!(*path)->prepare())
		path++;
	atomic_store_explicit(&chosen, *path, memory_order_release);
	return *path;
}

const struct crc32c_path *ibal__crc32c_path(void)
{
	const struct crc32c_path *path = atomic_load_explicit(&chosen, memory_order_acquire);

	return path ? path : choose();
}

uint32_t ibal__crc32c(uint32_t crc, const void *data, size_t len)
{
	return ibal__crc32c_path()->sum(crc, data, len);
}

uint32_t ibal__crc32c_copy(uint32_t crc, void *dst, const void *src, size_t len)
{
	return ibal__crc32c_path()->copy(crc, dst, src, len);
}
