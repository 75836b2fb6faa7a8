/* What the providers know of --enable-dlopen. */
#ifndef AL_PROVIDER_DLOPEN_DLOPEN_H
#define AL_PROVIDER_DLOPEN_DLOPEN_H

#include <stddef.h>

/*
 * Each loads its library and returns NULL, or else the dynamic linker's error, which is valid until
 * the thread's next attempt. Any call into the library also loads it, so these are needed only to
 * explain a failure.
 */
const char *ibal__load_ibverbs(void);
const char *ibal__load_rdmacm(void);

/* Usable in any build: without --enable-dlopen the library is linked, and never missing. */
#ifdef ENABLE_DLOPEN
#define WHY_MISSING(library) ibal__load_##library()
#else
#define WHY_MISSING(library) NULL
#endif

#define LOAD_ADVICE "(install rdma-core 35 or later)"

#endif
