/* For LD_AUDIT: the dynamic linker finds no library whose name has $HIDDEN in it. */
#include <link.h>
#include <stdlib.h>
#include <string.h>

unsigned la_version(unsigned version)
{
	return version;
}

char *la_objsearch(const char *name, uintptr_t *cookie, unsigned flag)
{
	const char *hidden = getenv("HIDDEN");

	(void)cookie;
	return flag != LA_SER_ORIG && hidden && strstr(name, hidden) ? NULL : (char *)name;
}
