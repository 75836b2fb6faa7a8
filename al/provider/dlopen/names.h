/* The names of constants, without their prefixes, for a process that has not loaded libibverbs. */
#ifndef AL_PROVIDER_DLOPEN_NAMES_H
#define AL_PROVIDER_DLOPEN_NAMES_H

#include <infiniband/verbs.h>

const char *ibal__wc_status_name(enum ibv_wc_status status);
const char *ibal__event_type_name(enum ibv_event_type type);
const char *ibal__port_state_name(enum ibv_port_state state);

#endif
