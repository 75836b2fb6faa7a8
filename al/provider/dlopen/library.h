/*
 * With --enable-dlopen the archive itself defines the functions that it calls in libibverbs and
 * librdmacm, as wrappers that load the library and forward the call. The rest of the code, and the
 * inline functions of <infiniband/verbs.h>, therefore compile as in any other build.
 *
 * Each library has a table with a row for each function: its symbol version, its return type, its
 * name, its result when the library is missing, its parameters and its arguments. A function that
 * has no row fails the link of the tools.
 */
#ifndef AL_PROVIDER_DLOPEN_LIBRARY_H
#define AL_PROVIDER_DLOPEN_LIBRARY_H

#include <errno.h>
#include <stdbool.h>

#include "complib/util.h"

struct symbol {
	const char *name, *version;
	void *_Atomic *address;
};

struct library {
	const char *file;
	const struct symbol *symbols;
	size_t count;
	atomic_bool loaded; /* every symbol has its address */
};

/* Returns NULL, or the text of dlerror(). The next call tries again after a failure. */
const char *ibal__library_load(struct library *library);

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and lists of parameters. */

#define ADDRESS(version, type, name, ...) static void *_Atomic real_##name;
#define SYMBOL(version, type, name, ...) { #name, version, &real_##name },

/*
 * Weak, so that the application's own definition wins. The parentheses prevent macro expansion of
 * the name: <infiniband/verbs.h> also has macros called ibv_query_port and ibv_reg_mr.
 */
#define WRAPPER(ready, type, name, failure, parameters, arguments)                       \
	__attribute__((weak, visibility("hidden"))) type(name) parameters                \
	{                                                                                \
		if (ready)                                                               \
			return ((__typeof__(&name))load_relaxed(&real_##name))arguments; \
		errno = ENOSYS;                                                          \
		return failure;                                                          \
	}

/* NOLINTEND(bugprone-macro-parentheses) */

#endif
