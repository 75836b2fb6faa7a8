#include "al/provider/dlopen/library.h"

#include <dlfcn.h>

/*
 * Threads that race here store the same addresses, so there is no lock. All symbols are looked up
 * at once: a later lookup would need the dynamic linker's lock, which a plug-in's destructor holds
 * while it waits in ibal_close(). The library is never closed, since it cannot unload its drivers.
 */
const char *ibal__library_load(struct library *library)
{
	void *handle;

	if (load_acquire(&library->loaded))
		return NULL;
	handle = dlopen(library->file, RTLD_NOW | RTLD_LOCAL);
	if (!handle)
		return dlerror();
	for (size_t i = 0; i < library->count; i++) {
		const struct symbol *symbol = &library->symbols[i];
		void *address = dlvsym(handle, symbol->name, symbol->version);

		if (!address)
			return dlerror();
		store_relaxed(symbol->address, address);
	}
	store_release(&library->loaded, true);
	return NULL;
}
