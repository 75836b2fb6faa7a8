/* The command line, and the rounds of each row. A missed target is reported, and is no failure. */
#include <fnmatch.h>
#include <getopt.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/bench/report.h"

enum {
	DEFAULT_ROUNDS = 21,
	MAX_ROUNDS = 1000
};

static struct bench_group *groups, **last_group = &groups;
static char **globs;
static unsigned forced_rounds, rows_selected;
static const char *device, *address;
static bool listing;

void bench_register(struct bench_group *group)
{
	*last_group = group;
	last_group = &group->next;
}

const char *bench_device(void)
{
	if (!device && !listing)
		bench_die("these rows need --device: \"make bench-guest\" supplies one");
	return device ? device : "DEVICE";
}

const char *bench_address(void)
{
	if (!address && !listing)
		bench_die("these rows need --address, the device's own IPv4 address");
	return address ? address : "ADDRESS";
}

static bool is_selected(const char *name)
{
	for (char **glob = globs; *glob; glob++)
		if (fnmatch(*glob, name, 0) == 0)
			return true;
	return !*globs;
}

static int compare(const void *left, const void *right)
{
	double a = *(const double *)left, b = *(const double *)right;

	return (a > b) - (a < b);
}

void bench_sort(double *values, size_t count)
{
	qsort(values, count, sizeof(*values), compare);
}

static struct summary summarise(const double *samples, const double *first, unsigned rounds)
{
	double costs[MAX_ROUNDS], ratios[MAX_ROUNDS];

	for (unsigned i = 0; i < rounds; i++) {
		costs[i] = samples[i];
		ratios[i] = samples[i] / first[i];
	}
	bench_sort(costs, rounds);
	bench_sort(ratios, rounds);
	return (struct summary){
		.median = costs[rounds / 2],
		.spread = (costs[rounds * 3 / 4] - costs[rounds / 4]) / costs[rounds / 2],
		.ratio = ratios[rounds / 2],
	};
}

static void measure_row(const struct bench_row *row, unsigned rounds)
{
	static double samples[BENCH_MAX_SIDES][MAX_ROUNDS];
	struct summary summaries[BENCH_MAX_SIDES];
	size_t sides = 0;

	while (sides < BENCH_MAX_SIDES && row->sides[sides].name)
		sides++;
	for (unsigned round = 0; round < rounds; round++) {
		/* Each round starts one side further on, so that none always goes first. */
		for (size_t turn = 0; turn < sides; turn++) {
			size_t side = (round + turn) % sides;

			samples[side][round] = row->sides[side].measure(row->sides[side].arg);
		}
	}
	for (size_t side = 0; side < sides; side++)
		summaries[side] = summarise(samples[side], samples[0], rounds);
	report_row(row, summaries, sides, rounds);
}

void bench_run(const struct bench_row *row)
{
	unsigned rounds = row->rounds ? row->rounds : DEFAULT_ROUNDS;

	if (!is_selected(row->name))
		return;
	rows_selected++;
	if (listing)
		puts(row->name);
	else if (row->cores > bench_cores())
		printf("%-38s skipped: it needs %u cores\n", row->name, row->cores);
	else
		measure_row(row, forced_rounds ? forced_rounds : rounds);
}

static unsigned parse_count(const char *option, const char *text, unsigned most)
{
	char *end;
	unsigned long count = strtoul(text, &end, 10);

	if (*end || count < 1 || count > most)
		bench_die("%s takes a number from 1 to %u, not \"%s\"", option, most, text);
	return (unsigned)count;
}

int main(int argc, char **argv)
{
	static const struct option options[] = {
		{ "address", required_argument, NULL, 'a' },
		{ "device", required_argument, NULL, 'd' },
		{ "iterations", required_argument, NULL, 'i' },
		{ "json", required_argument, NULL, 'j' },
		{ "list", no_argument, NULL, 'l' },
		{ "rounds", required_argument, NULL, 'r' },
		{ 0 },
	};
	const char *json_path = NULL;
	int option;

	while ((option = getopt_long(argc, argv, "", options, NULL)) != -1) {
		if (option == 'a')
			address = optarg;
		else if (option == 'd')
			device = optarg;
		else if (option == 'i')
			bench_fix_iterations(parse_count("--iterations", optarg, INT_MAX));
		else if (option == 'j')
			json_path = optarg;
		else if (option == 'l')
			listing = true;
		else if (option == 'r')
			forced_rounds = parse_count("--rounds", optarg, MAX_ROUNDS);
		else
			bench_die("usage: %s [--list] [--rounds N] [--iterations N] [--json FILE] "
				  "[--device NAME --address IPV4] [GLOB...]",
				  argv[0]);
	}
	globs = argv + optind;

	if (!listing)
		report_begin(json_path);
	for (const struct bench_group *group = groups; group; group = group->next)
		group->run();
	if (!listing)
		report_end();
	if (!rows_selected)
		bench_die("no row has such a name: see --list");
	return EXIT_SUCCESS;
}
