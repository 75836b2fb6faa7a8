/*
 * rounds REQUESTS [GLOB...]: runs each shape whose name matches, for a profiler.
 *
 * Each side of a shape has three calls of trial_round(): one to warm up, an idle one, and the one
 * that counts. A glob matches SHAPE/SIDE, and each that runs is printed.
 */
#include <fnmatch.h>
#include <limits.h>
#include <stdlib.h>

#include "tests/bench/trial.h"

enum {
	WARM_UP = 1024 /* requests: enough to reach every QP */
};

static bool is_selected(const char *name, char *const *globs)
{
	for (char *const *glob = globs; *glob; glob++)
		if (fnmatch(*glob, name, 0) == 0)
			return true;
	return !*globs;
}

static bool run(const char *side, struct trial_attr attr, unsigned requests, char *const *globs)
{
	struct trial *trial;
	char name[64];

	snprintf(name, sizeof(name), "%s/%s", attr.shape->name, side);
	if (!is_selected(name, globs))
		return false;
	puts(name);
	trial = trial_open(&attr);
	trial_round(trial, WARM_UP, false);
	trial_round(trial, requests, true);
	trial_round(trial, requests, false);
	trial_close(trial);
	return true;
}

int main(int argc, char **argv)
{
	char *end = NULL;
	unsigned long requests = argc > 1 ? strtoul(argv[1], &end, 10) : 0;
	bool any = false;

	if (!requests || *end || requests % CHAIN_MAX || requests > UINT_MAX)
		bench_die("usage: %s REQUESTS [GLOB...], with a multiple of %d", argv[0],
			  CHAIN_MAX);
	trial_prepare();
	for (const struct shape *shape = shapes; shape->name; shape++) {
		const struct trial_attr ours = { .shape = shape }, raw = { shape, .raw = true };
		const struct trial_attr alone = { shape, .single_threaded = true };

		any |= run("libibverbs", raw, (unsigned)requests, argv + 2);
		any |= run("default", ours, (unsigned)requests, argv + 2);
		any |= run("single-threaded", alone, (unsigned)requests, argv + 2);
	}
	if (!any)
		bench_die("no shape and side has such a name, as one-at-a-time/default does");
	return EXIT_SUCCESS;
}
