/* What the providers know of --enable-dlopen. */
#ifndef AL_PROVIDER_DLOPEN_DLOPEN_H
#define AL_PROVIDER_DLOPEN_DLOPEN_H

#include <stddef.h>

/*
 * Each returns NULL once its library is loaded, or else the dynamic linker's reason, which lasts
 * until the thread's next attempt. A call into the library also loads it, so only code that has to
 * explain a failure needs these.
 */
const char *ibal__load_ibverbs(void);
const char *ibal__load_rdmacm(void);

/* The same in any build: a library that was linked is never missing. */
#ifdef ENABLE_DLOPEN
#define WHY_MISSING(library) ibal__load_##library()
#else
#define WHY_MISSING(library) NULL
#endif

#define LOAD_ADVICE "(install rdma-core 35 or later)"

#endif
