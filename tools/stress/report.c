/* Everything that is printed about a run: the live line, the table, JSON, and a failure. */
#include <pthread.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tools/stress/stress.h"

#define DUMP_SECONDS 20
#define ERASE_LINE "\r\033[K"

static const struct column {
	const char *key, *above, *heading;
} columns[TALLY_KINDS] = {
	[TALLY_STEPS] = { "steps", NULL, NULL },
	[TALLY_OBJECTS] = { "objects", "", "objects" },
	[TALLY_REQUESTS] = { "requests", "", "requests" },
	[TALLY_PAYLOADS] = { "payloads_checked", "payloads", "checked" },
	[TALLY_CONNECTIONS] = { "connections", NULL, NULL },
	[TALLY_FAULTS] = { "faults_injected", NULL, NULL },
	[TALLY_LATE_TRIALS] = { "late_trials", NULL, NULL },
	[TALLY_DESTROYS_IN_CALLBACK] = { "destroys_during_callback", "destroys in", "a callback" },
	[TALLY_REFUSED_GETS] = { "refused_trygets", "refused", "try-gets" },
	[TALLY_RECLAIMED] = { "reclaimed_requests", "reclaimed", "requests" },
};

static const struct {
	const char *key, *label;
} gauges[GAUGE_KINDS] = {
	[GAUGE_CLOSING] = { "closing_objects", "closing objects" },
	[GAUGE_HEAP] = { "heap_kib", "heap, KiB" },
	[GAUGE_IDLE_HEAP] = { "idle_heap_kib", "heap between rounds, KiB" },
	[GAUGE_RESIDENT] = { "resident_kib", "resident memory, KiB" },
};

/* Guards the output and the scenarios' results. fail() takes it and never releases it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct scenario *current;
static char device[IBAL_DEV_NAME_MAX];
static uint64_t run_start, round_start, round_base[TALLY_KINDS];
static bool live;

static double seconds_since(uint64_t start)
{
	return start ? (double)(ibal_now() - start) / (double)SECOND : 0;
}

static unsigned long long total(enum tally which)
{
	return tally_total(which);
}

void report_start(void)
{
	pthread_mutex_lock(&lock);
	memcpy(device, world.info.name, sizeof(device));
	run_start = ibal_now();
	live = isatty(STDERR_FILENO) && !options.parent;
	if (!options.json)
		printf("ibal-stress: device %s, threads %u, seconds %g, seed %llu%s%s%s\n", device,
		       options.threads, options.seconds, (unsigned long long)options.seed,
		       options.quirks ? ", quirks " : "", options.quirks ? options.quirks : "",
		       options.faults ? ", faults" : "");
	(void)fflush(stdout);
	pthread_mutex_unlock(&lock);
}

void report_live(void)
{
	pthread_mutex_lock(&lock);
	if (live && current)
		(void)fprintf(stderr,
			      ERASE_LINE "%5.1f s  %-15s %llu objects, %llu requests, %llu races",
			      seconds_since(run_start), current->name, total(TALLY_OBJECTS),
			      total(TALLY_REQUESTS),
			      total(TALLY_DESTROYS_IN_CALLBACK) + total(TALLY_REFUSED_GETS) +
				      total(TALLY_RECLAIMED));
	pthread_mutex_unlock(&lock);
}

void report_round_begin(struct scenario *scenario)
{
	pthread_mutex_lock(&lock);
	current = scenario;
	round_start = ibal_now();
	for (enum tally i = 0; i < TALLY_KINDS; i++)
		round_base[i] = tally_total(i);
	pthread_mutex_unlock(&lock);
}

static void book_round(void)
{
	current->rounds++;
	current->time += ibal_now() - round_start;
	for (enum tally i = 0; i < TALLY_KINDS; i++)
		current->tallies[i] += tally_total(i) - round_base[i];
}

void report_round_end(void)
{
	pthread_mutex_lock(&lock);
	book_round();
	current = NULL;
	pthread_mutex_unlock(&lock);
}

/* Races prove nothing if no data got through, as when the peer never connected. */
static bool raced(const struct scenario *scenario)
{
	if ((scenario->flags & (NEEDS_PAIRS | NEEDS_ADDRESS)) && !scenario->tallies[TALLY_PAYLOADS])
		return false;
	if (!scenario->tallies[scenario->proof])
		return false;
	return scenario->tallies[TALLY_DESTROYS_IN_CALLBACK] ||
	       scenario->tallies[TALLY_REFUSED_GETS] || scenario->tallies[TALLY_RECLAIMED];
}

/* A round is still current only if it failed. */
static const char *verdict(const struct scenario *scenario)
{
	if (scenario == current)
		return "fail";
	if (scenario->unsupported)
		return "unsupported";
	return raced(scenario) ? "pass" : "inconclusive";
}

static void print_headings(void)
{
	printf("\n%-15s", "");
	for (enum tally i = 0; i < TALLY_KINDS; i++)
		if (columns[i].heading)
			printf(" %11s", columns[i].above);
	printf("\n%-15s", "scenario");
	for (enum tally i = 0; i < TALLY_KINDS; i++)
		if (columns[i].heading)
			printf(" %11s", columns[i].heading);
	puts("  result");
}

static void print_peaks(void)
{
	printf("\n%-27s", "peak in each quarter");
	for (unsigned quarter = 0; quarter < QUARTERS; quarter++)
		printf(" %11u", quarter + 1);
	putchar('\n');
	for (enum gauge i = 0; i < GAUGE_KINDS; i++) {
		printf("%-27s", gauges[i].label);
		for (unsigned quarter = 0; quarter < QUARTERS; quarter++)
			printf(" %11llu", (unsigned long long)growth_peak(quarter, i));
		putchar('\n');
	}
}

static void print_table(const char *result)
{
	print_headings();
	for (const struct scenario *scenario = scenarios; scenario; scenario = scenario->next) {
		if (!scenario->chosen)
			continue;
		printf("%-15s", scenario->name);
		if (scenario->unsupported) {
			printf(" unsupported: %s\n", scenario->unsupported);
			continue;
		}
		for (enum tally i = 0; i < TALLY_KINDS; i++)
			if (columns[i].heading)
				printf(" %11llu", (unsigned long long)scenario->tallies[i]);
		printf("  %s\n", verdict(scenario));
	}
	print_peaks();
	printf("\n%s after %.1f s: %u instances, %llu connections, %llu faults injected, seed %llu\n",
	       result, seconds_since(run_start), world.round, total(TALLY_CONNECTIONS),
	       total(TALLY_FAULTS), (unsigned long long)options.seed);
}

void json_string(const char *text, size_t length)
{
	putchar('"');
	for (size_t i = 0; i < length; i++) {
		const unsigned char c = (unsigned char)text[i];

		if (c < ' ' || c > '~' || c == '"' || c == '\\')
			printf("\\u%04x", c);
		else
			putchar(c);
	}
	putchar('"');
}

void json_member(const char *key, const char *text)
{
	printf(", \"%s\": ", key);
	json_string(text, strlen(text));
}

static void print_json_peaks(void)
{
	printf(", \"peaks\": {");
	for (enum gauge i = 0; i < GAUGE_KINDS; i++) {
		printf("%s\"%s\": [", i ? ", " : "", gauges[i].key);
		for (unsigned quarter = 0; quarter < QUARTERS; quarter++)
			printf("%s%llu", quarter ? ", " : "",
			       (unsigned long long)growth_peak(quarter, i));
		putchar(']');
	}
	putchar('}');
}

static void print_json(const char *result, const char *failure)
{
	const char *separator = "";

	printf("{\"seed\": %llu, \"threads\": %u, \"seconds\": %.3f, \"faults\": %s",
	       (unsigned long long)options.seed, options.threads, seconds_since(run_start),
	       options.faults ? "true" : "false");
	json_member("device", device);
	json_member("quirks", options.quirks ? options.quirks : "");
	json_member("result", result);
	if (failure)
		json_member("failure", failure);
	print_json_peaks();
	printf(", \"scenarios\": [");
	for (const struct scenario *scenario = scenarios; scenario; scenario = scenario->next) {
		if (!scenario->chosen)
			continue;
		printf("%s\n  {\"name\": \"%s\"", separator, scenario->name);
		json_member("result", verdict(scenario));
		if (scenario->unsupported)
			json_member("reason", scenario->unsupported);
		printf(", \"rounds\": %u", scenario->rounds);
		for (enum tally i = 0; i < TALLY_KINDS; i++)
			printf(", \"%s\": %llu", columns[i].key,
			       (unsigned long long)scenario->tallies[i]);
		putchar('}');
		separator = ",";
	}
	puts("\n]}");
}

static bool print_results(const char *result, const char *failure)
{
	if (live)
		(void)fputs(ERASE_LINE, stderr);
	if (options.json)
		print_json(result, failure);
	else
		print_table(result);
	return !fflush(stdout) && !ferror(stdout);
}

bool report_is_conclusive(void)
{
	for (const struct scenario *scenario = scenarios; scenario; scenario = scenario->next)
		if (raced(scenario))
			return true;
	return false;
}

enum status report_finish(void)
{
	const bool conclusive = report_is_conclusive();

	if (!print_results(conclusive ? "pass" : "inconclusive", NULL))
		refuse("cannot write the results: %s", strerror(errno));
	return conclusive ? STATUS_PASS : STATUS_INCONCLUSIVE;
}

void report_yield_to_failure(void)
{
	pthread_mutex_lock(&lock);
	pthread_mutex_unlock(&lock);
}

static void print_failure(const char *text)
{
	(void)fprintf(stderr, "ibal-stress: FAILED in %s, round %u, seed %llu: %s\n",
		      current ? current->name : "set-up", world.round,
		      (unsigned long long)options.seed, text);
}

void fail(const char *format, ...)
{
	char text[1024];
	va_list args;

	va_start(args, format);
	(void)vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	pthread_mutex_lock(&lock);
	world.stopped = true;
	world.over = true;
	if (current)
		book_round();
	print_results("fail", text);
	print_failure(text);
	/* A hung library may hang the dump too. */
	alarm(DUMP_SECONDS);
	if (ibal_dump(world.root, IBAL_DUMP_TEXT, stderr))
		(void)fprintf(stderr, "no object tree: %s\n", ibal_last_error());
	else
		print_failure(text); /* the tree is long, and many logs keep only their end */
	_exit(STATUS_FAIL);
}

bool succeeded(int result, const char *call)
{
	if (result >= 0)
		return true;
	if (!*ibal_last_error())
		fail("%s gave \"%s\" and no error message", call, strerror(-result));
	if (result == -ESTALE)
		return false;
	if (options.faults && (result == -ENOMEM || result == -ENODEV || result == -EIO))
		return false;
	fail("%s gave \"%s\": %s", call, strerror(-result), ibal_last_error());
}

void expect(int result, int wanted, const char *what)
{
	if (result != wanted)
		fail("%s gave %d (%s), not %d (%s)", what, result,
		     result < 0 ? ibal_last_error() : "success", wanted, strerror(-wanted));
}

void *allocate(size_t size)
{
	void *memory = calloc(1, size);

	if (!memory)
		fail("out of memory for %zu bytes", size);
	return memory;
}
