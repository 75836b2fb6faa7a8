#include "tests/bench/report.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/utsname.h>

static FILE *json;
static unsigned rows, targets, misses;

static void read_processor(char model[128])
{
	FILE *file = fopen("/proc/cpuinfo", "re");
	char line[256];

	if (!file)
		return;
	while (fgets(line, sizeof(line), file))
		if (sscanf(line, "model name : %127[^\"\\\n]", model) == 1)
			break;
	fclose(file);
}

void report_begin(const char *json_path)
{
	char processor[128] = "unknown processor";
	struct utsname system;

	read_processor(processor);
	uname(&system);
	printf("%s, %u cores, Linux %s\n", processor, bench_cores(), system.release);
	printf("Spread is the interquartile range. Ratio is a side's cost over the first side's.\n\n");
	printf("%-38s %-18s %16s %7s %7s  %s\n", "row", "side", "median", "spread", "ratio",
	       "target");
	if (!json_path)
		return;
	json = fopen(json_path, "we");
	if (!json)
		bench_die("cannot write %s: %s", json_path, strerror(errno));
	fprintf(json,
		"{\"processor\": \"%s\", \"cores\": %u, \"kernel\": \"%s\", \"compiler\": \"%s\",\n \"rows\": [",
		processor, bench_cores(), system.release, __VERSION__);
}

static bool is_met(const struct bench_row *row, size_t side, const struct summary *summary)
{
	return side ? summary->ratio >= row->sides[side].target : summary->median <= row->limit;
}

static double goal_of(const struct bench_row *row, size_t side)
{
	return side ? row->sides[side].target : row->limit;
}

static void print_side(const struct bench_row *row, size_t side, const struct summary *summary)
{
	bool met = is_met(row, side, summary);

	printf("%-38s %-18s %10.2f %-5s %6.1f%%", side ? "" : row->name, row->sides[side].name,
	       summary->median, row->unit, 100 * summary->spread);
	if (side)
		printf(" %7.2f", summary->ratio);
	if (goal_of(row, side) > 0) {
		printf("%s %.3g %s", side ? "  >=" : "          <=", goal_of(row, side),
		       met ? "met" : "MISSED");
		targets++;
		misses += !met;
	}
	putchar('\n');
}

static void write_side(const struct bench_row *row, size_t side, const struct summary *summary)
{
	fprintf(json,
		"%s\n   {\"name\": \"%s\", \"median\": %.3f, \"spread\": %.3f, \"ratio\": %.3f",
		side ? "," : "", row->sides[side].name, summary->median, summary->spread,
		summary->ratio);
	if (goal_of(row, side) > 0)
		fprintf(json, ", \"%s\": %g, \"met\": %s", side ? "target" : "limit",
			goal_of(row, side), is_met(row, side, summary) ? "true" : "false");
	fputc('}', json);
}

void report_row(const struct bench_row *row, const struct summary *summaries, size_t sides,
		unsigned rounds)
{
	for (size_t side = 0; side < sides; side++)
		print_side(row, side, &summaries[side]);
	fflush(stdout);
	if (!json)
		return;
	fprintf(json, "%s\n  {\"name\": \"%s\", \"unit\": \"%s\", \"rounds\": %u, \"sides\": [",
		rows++ ? "," : "", row->name, row->unit, rounds);
	for (size_t side = 0; side < sides; side++)
		write_side(row, side, &summaries[side]);
	fputs("]}", json);
}

void report_end(void)
{
	printf("\n%u of %u targets met\n", targets - misses, targets);
	if (json && (fputs("\n]}\n", json) < 0 || fclose(json) != 0))
		bench_die("cannot write the JSON: %s", strerror(errno));
}
