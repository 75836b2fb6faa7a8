/* ibal-sim: sets up the environment of a run, and becomes its command. */
#include <err.h>
#include <errno.h>
#include <getopt.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "al/provider/soft/parts.h"
#include "tools/sim/launcher.h"
#include "tools/sim/run.h"

#define LIBRARY "ibal-sim.so"
#ifndef SIM_FOLDER_FROM_BINDIR
#define SIM_FOLDER_FROM_BINDIR "../lib/libibal/sim"
#endif

static const char usage[] =
	"usage: ibal-sim [--device NAME] [--] COMMAND [ARGUMENT...]\n"
	"       ibal-sim --remove [PID]\n"
	"       ibal-sim --cut [PID[:QPN]]\n"
	"Runs a verbs program, and all that it starts, on a simulated RoCE device, rxe0.\n"
	"  -d, --device NAME  the soft device's faults and quirks, as in soft:faults=500,seed=7\n"
	"      --remove       remove the device from this run, or from that of process PID\n"
	"      --cut          cut every connection of the run, or only QP number QPN of PID\n"
	"  -h, --help         print this\n"
	"      --version      print the version\n";

static void set_variable(const char *name, const char *value)
{
	if (setenv(name, value, 1))
		err(EXIT_OWN_ERROR, "cannot set %s", name);
}

/* For a variable that holds a list with colons. */
static void append_to_variable(const char *name, const char *item)
{
	const char *old = getenv(name);
	char *value;

	if (asprintf(&value, "%s%s%s", old ? old : "", old && *old ? ":" : "", item) < 0)
		err(EXIT_OWN_ERROR, "cannot set %s", name);
	set_variable(name, value);
	free(value);
}

/* The library and its sysfs are found from the launcher, so that an installed tree can be moved. */
static void find_folder(char folder[PATH_MAX])
{
	static const char *const places[] = { "tools/sim", SIM_FOLDER_FROM_BINDIR };
	char own[PATH_MAX], path[2 * PATH_MAX];

	if (!realpath("/proc/self/exe", own))
		err(EXIT_OWN_ERROR, "cannot read /proc/self/exe");
	*strrchr(own, '/') = '\0';
	for (size_t i = 0; i < ARRAY_SIZE(places); i++) {
		snprintf(path, sizeof(path), "%s/%s/" LIBRARY, own, places[i]);
		if (realpath(path, folder)) {
			*strrchr(folder, '/') = '\0';
			return;
		}
	}
	err(EXIT_OWN_ERROR, "cannot find %s", path);
}

static void preload(void)
{
	char folder[PATH_MAX], path[PATH_MAX + sizeof("/" LIBRARY)];

	find_folder(folder);
	if (strpbrk(folder, " :"))
		errx(EXIT_OWN_ERROR, "cannot preload from %s: LD_PRELOAD allows no space or colon",
		     folder);
	snprintf(path, sizeof(path), "%s/" LIBRARY, folder);
	append_to_variable("LD_PRELOAD", path);
	snprintf(path, sizeof(path), "%s/sysfs-tree", folder);
	set_variable("SYSFS_PATH", path);
	/* AddressSanitizer refuses to start behind a preloaded library unless it is told to. */
	append_to_variable("ASAN_OPTIONS", "verify_asan_link_order=0");
}

static int launch(const char *device, char *const *command)
{
	const char *obstacle = program_obstacle(command[0]);
	struct soft_config config;
	int failure;

	if (strcmp(device, "soft") != 0 && strncmp(device, "soft:", strlen("soft:")) != 0)
		errx(EXIT_OWN_ERROR, "--device takes soft or soft:WORDS, not %s", device);
	if (ibal__soft_parse_name(device, &config))
		errx(EXIT_OWN_ERROR, "%s", ibal_last_error());
	if (obstacle)
		errx(EXIT_CANNOT_RUN, "cannot preload the simulator into %s: %s", command[0],
		     obstacle);
	preload();
	set_variable(DEVICE_VARIABLE, device);
	failure = run_begin();
	if (failure)
		errx(EXIT_OWN_ERROR, "cannot begin a run: %s", strerror(-failure));
	execvp(command[0], command);
	err(errno == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN, "cannot run %s", command[0]);
}

static int control(bool cut, const char *target)
{
	unsigned long pid = 0, qp_num = 0;
	char *end;

	if (target) {
		bool valid;

		pid = strtoul(target, &end, 10);
		valid = pid && pid <= INT_MAX;
		if (cut && *end == ':') {
			qp_num = strtoul(end + 1, &end, 0);
			valid = valid && qp_num && qp_num <= SOFT_24_BITS;
		}
		if (!valid || *end)
			errx(EXIT_OWN_ERROR, "%s, not %s",
			     cut ? "--cut takes PID or PID:QPN" : "--remove takes a PID", target);
	}
	return cut ? command_cut((int)pid, (uint32_t)qp_num) : command_remove((int)pid);
}

static int misuse(void)
{
	fputs(usage, stderr);
	return EXIT_OWN_ERROR;
}

int main(int argc, char **argv)
{
	static const struct option options[] = {
		{ "device", required_argument, NULL, 'd' }, { "remove", no_argument, NULL, 'r' },
		{ "cut", no_argument, NULL, 'c' },	    { "help", no_argument, NULL, 'h' },
		{ "version", no_argument, NULL, 'V' },	    { 0 },
	};
	const char *device = NULL;
	int option, action = 0;

	while ((option = getopt_long(argc, argv, "+d:h", options, NULL)) != -1) {
		if (option == 'h' || option == 'V') {
			if (option == 'h')
				fputs(usage, stdout);
			else
				printf("ibal-sim %s\n", ibal_version());
			return 0;
		}
		if (option == '?' || action)
			return misuse();
		if (option == 'd')
			device = optarg;
		else
			action = option;
	}
	if (action)
		return device || argc - optind > 1 ? misuse()
						   : control(action == 'c', argv[optind]);
	return optind == argc ? misuse() : launch(device ? device : "soft", argv + optind);
}
