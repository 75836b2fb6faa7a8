/* --remove and --cut: finding the processes of a run, and telling each. control.c answers. */
#include <err.h>
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tools/sim/launcher.h"
#include "tools/sim/run.h"

#define ANSWER_MS 10000

struct outcome {
	uint32_t cut;
	bool failed;
};

static struct run run_of(int pid)
{
	const size_t name_length = strlen(RUN_VARIABLE "=");
	char path[64], *entry = NULL;
	bool found = false;
	size_t size = 0;
	struct run run;
	FILE *file;

	if (!pid) {
		if (!run_parse(getenv(RUN_VARIABLE), &run))
			errx(EXIT_OWN_ERROR, "this is not inside a run: name a process of one");
		return run;
	}
	snprintf(path, sizeof(path), "/proc/%d/environ", pid);
	file = fopen(path, "re");
	if (!file)
		err(EXIT_OWN_ERROR, "cannot read %s", path);
	while (!found && getdelim(&entry, &size, '\0', file) > 0)
		found = !strncmp(entry, RUN_VARIABLE "=", name_length) &&
			run_parse(entry + name_length, &run);
	free(entry);
	fclose(file);
	if (!found)
		errx(EXIT_OWN_ERROR, "process %d does not run under ibal-sim", pid);
	return run;
}

/* A process that has gone, or has never opened the device, has nothing to do. */
static void tell(const struct run *run, int pid, const struct control_request *request,
		 struct outcome *outcome)
{
	const struct run_address address = run_address(run, CONTROL_PREFIX "%d", pid);
	const int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	uint32_t cut = 0;

	if (fd < 0)
		err(EXIT_OWN_ERROR, "cannot open a socket");
	if (!connect(fd, &address.any, address.size)) {
		if (!run_is_own_user(fd)) {
			warnx("process %d is another user's", pid);
			outcome->failed = true;
		} else if (send(fd, request, sizeof(*request), MSG_NOSIGNAL) > 0) {
			if (!poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, ANSWER_MS)) {
				warnx("process %d does not answer: it will act when it runs again",
				      pid);
				outcome->failed = true;
			} else if (recv(fd, &cut, sizeof(cut), 0) == sizeof(cut)) {
				outcome->cut += cut;
			}
		}
	}
	close(fd);
}

/* All are listed before any is told, since each answer changes the list that is being read. */
static void tell_all(const struct run *run, const struct control_request *request,
		     struct outcome *outcome)
{
	const struct run_address prefix = run_address(run, CONTROL_PREFIX);
	const char *name = prefix.local.sun_path + 1;
	FILE *file = fopen("/proc/net/unix", "re");
	char *text = NULL;
	size_t size = 0;

	if (!file)
		err(EXIT_OWN_ERROR, "cannot read /proc/net/unix");
	if (getdelim(&text, &size, '\0', file) > 0) {
		for (const char *at = strstr(text, name); at; at = strstr(at + 1, name))
			tell(run, (int)strtol(at + strlen(name), NULL, 10), request, outcome);
	}
	free(text);
	fclose(file);
}

int command_remove(int pid)
{
	const struct run run = run_of(pid);
	struct outcome outcome = { 0 };

	/* First, so that a process which opens the device meanwhile is either refused or told. */
	run_mark_removed(&run);
	tell_all(&run, &(struct control_request){ .action = CONTROL_REMOVE }, &outcome);
	return outcome.failed ? EXIT_OWN_ERROR : 0;
}

int command_cut(int pid, uint32_t qp_num)
{
	const struct control_request request = { CONTROL_CUT, qp_num };
	const struct run run = run_of(pid);
	struct outcome outcome = { 0 };

	if (qp_num)
		tell(&run, pid, &request, &outcome);
	else
		tell_all(&run, &request, &outcome);
	if (outcome.failed)
		return EXIT_OWN_ERROR;
	if (!outcome.cut)
		warnx("there is no connected QP to cut");
	return !outcome.cut;
}
