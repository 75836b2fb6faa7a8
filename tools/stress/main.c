/*
 * The main thread takes no part in a run, so that it can always handle signals and detect a hang.
 */
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "tools/stress/stress.h"

#define TICKS_PER_SECOND 20

static atomic_bool finished;
static char crash_note[64];

static void say(const char *text)
{
	ssize_t written = write(STDERR_FILENO, text, strlen(text));

	(void)written;
}

static void on_crash(int number)
{
	const struct scenario *scenario = world.scenario;

	say("ibal-stress: FAILED in ");
	say(scenario ? scenario->name : "set-up");
	say(crash_note);
	(void)raise(number);
}

static void name_the_seed_on_a_crash(void)
{
	static const int fatal[] = { SIGSEGV, SIGBUS, SIGABRT };
	struct sigaction ours = { .sa_handler = on_crash, .sa_flags = (int)SA_RESETHAND }, old;

	(void)snprintf(crash_note, sizeof(crash_note), ", seed %llu: it crashed\n",
		       (unsigned long long)options.seed);
	/* Keep any handler that a sanitizer has installed: it prints more. */
	for (size_t i = 0; i < COUNT_OF(fatal); i++)
		if (!sigaction(fatal[i], NULL, &old) && old.sa_handler == SIG_DFL)
			sigaction(fatal[i], &ours, NULL);
}

/* A peer that another ibal-stress started must not outlive it, however that ends. */
static void follow_the_parent(void)
{
	if (options.parent && (prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != options.parent))
		refuse("the process that started this peer has gone");
}

static void *drive(void *unused)
{
	rounds_prepare();
	report_start();
	rounds_run();
	finished = true;
	return unused;
}

/*
 * One stuck thread keeps its round from ending, and then no counter changes. The time limit is
 * counted in this thread's own iterations, so a starved or suspended process does not use it up.
 */
static void watch(const sigset_t *signals)
{
	const struct timespec tick = { .tv_nsec = SECOND / TICKS_PER_SECOND };
	unsigned still = 0;
	uint64_t last = 0;

	while (!finished) {
		uint64_t progress = tally_total(TALLY_STEPS) + tally_total(TALLY_OBJECTS) +
				    tally_total(TALLY_REQUESTS);

		still = progress == last ? still + 1 : 0;
		last = progress;
		if (still > options.hang_seconds * TICKS_PER_SECOND)
			fail("hang: no step, request or teardown has finished for %u s",
			     options.hang_seconds);
		/* Ctrl-C also reaches a child ibal-stress, which ignores it: its parent ends it. */
		if (sigtimedwait(signals, NULL, &tick) > 0 && !options.parent)
			world.stopped = true;
		report_live();
	}
}

int main(int argc, char **argv)
{
	pthread_t driver;
	sigset_t signals;
	int err;

	options_parse(argc, argv);
	if (options.check)
		return (int)check_devices();
	follow_the_parent();
	name_the_seed_on_a_crash();
	sigemptyset(&signals);
	sigaddset(&signals, SIGINT);
	sigaddset(&signals, SIGTERM);
	pthread_sigmask(SIG_BLOCK, &signals, NULL);
	err = pthread_create(&driver, NULL, drive, NULL);
	if (err)
		refuse("cannot start a thread: %s", strerror(err));
	watch(&signals);
	pthread_join(driver, NULL);
	return (int)report_finish();
}
