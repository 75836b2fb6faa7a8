/* What a closed instance must not leave behind in the process. */
#include <dirent.h>
#include <string.h>

#include "tools/stress/stress.h"

/*
 * The slot table and the allocator's own records grow to a peak and stay there. A leak per object
 * or request soon exceeds this allowance; valgrind and LeakSanitizer find the smaller ones.
 */
#define HEAP_ALLOWANCE ((size_t)2 << 20)

static unsigned descriptors, threads;
static size_t heap;

static unsigned count_entries(const char *path)
{
	DIR *dir = opendir(path);
	unsigned count = 0;

	if (!dir)
		refuse("cannot read %s: %s", path, strerror(errno));
	while (readdir(dir))
		count++;
	closedir(dir);
	return count;
}

void leaks_take_baseline(void)
{
	descriptors = count_entries("/proc/self/fd");
	threads = count_entries("/proc/self/task");
	heap = heap_in_use();
}

void leaks_check(void)
{
	unsigned open_now = count_entries("/proc/self/fd");
	size_t heap_now = heap_in_use();

	if (open_now > descriptors)
		fail("the closed instance left %u descriptors open", open_now - descriptors);
	if (heap_now > heap + HEAP_ALLOWANCE)
		fail("closed instances have left %zu bytes allocated", heap_now - heap);
	/* A joined thread stays listed for a moment. One that never goes is reported as a hang. */
	while (count_entries("/proc/self/task") > threads)
		yield_or_sleep();
}
