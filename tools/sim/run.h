/*
 * A run is one command under ibal-sim, with every process that it starts. The launcher and the
 * preloaded library share this much.
 */
#ifndef TOOLS_SIM_RUN_H
#define TOOLS_SIM_RUN_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>
#include <sys/un.h>

#define RUN_VARIABLE "IBAL_SIM_RUN"
#define DEVICE_VARIABLE "IBAL_SIM_DEVICE"
#define CONTROL_PREFIX "control-"

struct run {
	uint64_t id; /* random; it is in the name of each socket */
	/* The command's process has a memfd, which is empty until the device is removed. */
	int pid, fd;
};

struct run_address {
	union {
		struct sockaddr any;
		struct sockaddr_un local;
	};
	socklen_t size;
};

/* What the launcher asks of a process. The answer is a uint32_t: how many QPs were cut. */
struct control_request {
	enum {
		CONTROL_REMOVE,
		CONTROL_CUT
	} action;
	uint32_t qp_num; /* to cut, or 0 for all */
};

/* Makes a new run of this process, and puts it in the environment. */
int run_begin(void);
/* From the value of RUN_VARIABLE, which may be NULL. */
bool run_parse(const char *text, struct run *run);
bool run_is_removed(const struct run *run);
void run_mark_removed(const struct run *run);

/* An abstract name, which no other run uses and which goes away with its socket. */
__attribute__((format(printf, 2, 3))) struct run_address run_address(const struct run *run,
								     const char *format, ...);
/* Every user can reach an abstract name, so both ends check. */
bool run_is_own_user(int fd);

#endif
