#ifndef TOOLS_SIM_LAUNCHER_H
#define TOOLS_SIM_LAUNCHER_H

#include <stdint.h>

/* As env(1) has them, so that they stand out from the command's own. */
enum {
	EXIT_OWN_ERROR = 125,
	EXIT_CANNOT_RUN = 126,
	EXIT_NOT_FOUND = 127
};

/* program.c. Why the loader would not preload into what execvp(name) runs, or NULL. */
const char *program_obstacle(const char *name);

/* command.c. pid names any process of the run, or is 0 for this one's. They give exit statuses. */
int command_remove(int pid);
/* With a QP number, only that QP of that process. */
int command_cut(int pid, uint32_t qp_num);

#endif
