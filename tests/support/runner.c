/* The main() of every test program: picks tests, has Check run each, and prints one line for it. */
#include "tests/support/outcome.h"
#include "tests/support/test.h"

#include <check.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum verdict {
	PASSED,
	FAILED,
	SKIPPED,
	VERDICTS
};

/* Shared by the processes that run tests side by side. */
struct progress {
	atomic_uint taken, counts[VERDICTS];
};

static struct test *tests;
static struct test **last = &tests;
static const struct test *current;

void test_register(struct test *test)
{
	*last = test;
	last = &test->next;
}

static bool matches(const struct test *test, const char *glob)
{
	const char *file = basename(test->file);
	char stem[NAME_MAX + 1];

	snprintf(stem, sizeof(stem), "%.*s", (int)strcspn(file, "."), file);
	return fnmatch(glob, test->name, 0) == 0 || fnmatch(glob, stem, 0) == 0;
}

static bool selected(const struct test *test, char *const *globs)
{
	bool asked = false, wanted = false;

	for (; *globs; globs++) {
		if (**globs != '-') {
			asked = true;
			wanted |= matches(test, *globs);
		} else if (matches(test, *globs + 1)) {
			return false;
		}
	}
	return wanted || !asked;
}

/* A mistyped name must not look like a pass. */
static const char *unmatched_glob(char *const *globs)
{
	for (; *globs; globs++) {
		const struct test *test = tests;

		while (test && !matches(test, *globs + (**globs == '-')))
			test = test->next;
		if (!test)
			return *globs;
	}
	return NULL;
}

START_TEST(run_current)
{
	enum ending none = ENDING_NONE;

	current->body();
	atomic_compare_exchange_strong(&test_outcome->ending, &none, ENDING_RETURNED);
}
END_TEST

static double seconds_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static enum verdict report(const struct test *test, TestResult *result, double seconds)
{
	enum ending ending = test_outcome->ending;
	const char *why = tr_msg(result);

	if (ending == ENDING_SKIPPED) {
		printf("SKIP: %s: %s\n", test->name, test_outcome->message);
		return SKIPPED;
	}
	if (ending == ENDING_RETURNED && tr_rtype(result) == CK_PASS) {
		printf("PASS: %s (%.2f s)\n", test->name, seconds);
		return PASSED;
	}
	if (ending == ENDING_FAILED)
		why = test_outcome->message;
	else if (tr_rtype(result) == CK_PASS)
		why = "it exited before its end";
	printf("FAIL: %s: %s\n", test->name, why);
	return FAILED;
}

static enum verdict run(const struct test *test)
{
	Suite *suite = suite_create(test->file);
	TCase *tcase = tcase_create(test->name);
	double start = seconds_now();
	enum verdict verdict;
	TestResult **results;
	SRunner *runner;

	tcase_add_test(tcase, run_current);
	tcase_set_timeout(tcase, test->seconds * test_slowdown());
	suite_add_tcase(suite, tcase);
	runner = srunner_create(suite);

	current = test;
	test_forked = srunner_fork_status(runner) == CK_FORK;
	test_outcome->ending = ENDING_NONE;
	test_outcome->message[0] = '\0';
	srunner_run(runner, test->file, test->name, CK_SILENT);

	results = srunner_results(runner);
	verdict = report(test, results[0], seconds_now() - start);
	free(results);
	srunner_free(runner);
	return verdict;
}

static void *map_shared(size_t size)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	if (memory == MAP_FAILED) {
		perror("mmap");
		exit(EXIT_FAILURE);
	}
	return memory;
}

/* Runs each selected test that no other lane has taken. */
static void run_lane(char *const *globs, struct progress *progress)
{
	unsigned int index = 0, mine = progress->taken++;

	test_outcome = map_shared(sizeof(*test_outcome));
	for (const struct test *test = tests; test; test = test->next) {
		if (selected(test, globs) && index++ == mine) {
			progress->counts[run(test)]++;
			mine = progress->taken++;
		}
	}
}

static void run_lanes(char *const *globs, struct progress *progress, long lanes)
{
	for (long i = 0; i < lanes; i++) {
		if (fork() == 0) {
			run_lane(globs, progress);
			exit(EXIT_SUCCESS);
		}
	}
	/* If a fork failed, so will a wait. */
	for (long i = 0; i < lanes; i++) {
		int status;

		if (wait(&status) < 0 || status) {
			printf("FAIL: a lane of the runner did not finish\n");
			progress->counts[FAILED]++;
		}
	}
}

/* TEST_LANES tests run at once, which suits a suite that mostly waits. */
static int run_selected(char *const *globs)
{
	const char *text = getenv("TEST_LANES");
	const long lanes = text ? strtol(text, NULL, 10) : 1;
	struct progress *progress = map_shared(sizeof(*progress));
	const atomic_uint *counts = progress->counts;

	if (lanes > 1)
		run_lanes(globs, progress, lanes);
	else
		run_lane(globs, progress);
	printf("%u ok, %u failed, %u skipped\n", counts[PASSED], counts[FAILED], counts[SKIPPED]);
	if (counts[FAILED])
		return EXIT_FAILURE;
	return counts[PASSED] ? EXIT_SUCCESS : 77;
}

int main(int argc, char **argv)
{
	bool list = argc > 1 && strcmp(argv[1], "--list") == 0;
	char *const *globs = argv + 1 + list;
	const char *unmatched = unmatched_glob(globs);

	if (unmatched) {
		fprintf(stderr, "no test matches \"%s\"\nusage: %s [--list] [GLOB...]\n", unmatched,
			argv[0]);
		return 2;
	}
	/* Each test's process would otherwise inherit, and print again, what is buffered. */
	setvbuf(stdout, NULL, _IOLBF, 0);
	if (!list)
		return run_selected(globs);
	for (const struct test *test = tests; test; test = test->next)
		if (selected(test, globs))
			puts(test->name);
	return EXIT_SUCCESS;
}
