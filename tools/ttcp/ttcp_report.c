/* What ibal-ttcp prints. */
#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/resource.h>

#include "tools/ttcp/ttcp.h"

struct figures {
	double seconds, cpu_seconds;
	struct ibal_stream_counters counters;
	uint64_t zero_copy;
};

static double seconds_until(const struct ttcp *ttcp, uint64_t time)
{
	return (double)(time - ttcp->began + 1) / 1e9;
}

/* As in ttcp, a kilobit is 1,024 bits. */
static void print_rate(FILE *to, const struct ttcp *ttcp, double seconds)
{
	int letter = toupper(ttcp->format);
	bool bits = letter != ttcp->format;
	double unit = letter == 'K' ? 1 << 10 : letter == 'M' ? 1 << 20 : 1 << 30;

	fprintf(to, "%.2f %c%s/sec", (double)ttcp->bytes * (bits ? 8 : 1) / unit / seconds, letter,
		bits ? "bit" : "B");
}

void ttcp_show_progress(const struct ttcp *ttcp)
{
	fprintf(stderr, "\r%" PRIu64 " bytes, ", ttcp->bytes);
	if (ttcp->count)
		fprintf(stderr, "%.0f%%, ",
			100 * (double)ttcp->bytes / (double)(ttcp->count * ttcp->length));
	print_rate(stderr, ttcp, seconds_until(ttcp, ibal_now()));
	fputs("\033[K", stderr);
}

static void print_string(const char *key, const char *text)
{
	printf(", \"%s\": \"", key);
	for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
		if (*at < ' ' || *at > '~' || *at == '"' || *at == '\\')
			printf("\\u%04x", *at);
		else
			putchar(*at);
	}
	putchar('"');
}

static void print_json(const struct ttcp *ttcp, const struct figures *figures)
{
	printf("{\"ok\": %s", ttcp->failure[0] ? "false" : "true");
	if (ttcp->failure[0])
		print_string("error", ttcp->failure);
	print_string("role", ttcp->transmits ? "transmit" : "receive");
	print_string("device", ttcp->endpoint.device_name);
	printf(", \"length\": %zu, \"outstanding\": %u, \"bytes\": %" PRIu64
	       ", \"zero_copy_bytes\": %" PRIu64 ", \"calls\": %" PRIu64 ", \"messages\": %" PRIu64,
	       ttcp->length, ttcp->outstanding, ttcp->bytes, figures->zero_copy, ttcp->calls,
	       figures->counters.data_messages + figures->counters.control_messages);
	printf(", \"seconds\": %.6f, \"cpu_seconds\": %.6f, \"bytes_per_second\": %.0f}\n",
	       figures->seconds, figures->cpu_seconds, (double)ttcp->bytes / figures->seconds);
}

static void print_text(const struct ttcp *ttcp, const struct figures *figures)
{
	const char *name = ttcp->transmits ? "ttcp-t" : "ttcp-r";

	printf("%s: %" PRIu64 " bytes in %.3f real seconds = ", name, ttcp->bytes,
	       figures->seconds);
	print_rate(stdout, ttcp, figures->seconds);
	printf(" +++\n%s: %" PRIu64 " I/O calls, %" PRIu64
	       " bytes without a copy, %.3f CPU seconds%s\n",
	       name, ttcp->calls, figures->zero_copy, figures->cpu_seconds,
	       ttcp->transmits ? "" : ", every byte checked");
}

void ttcp_report(const struct ttcp *ttcp)
{
	struct figures figures = { .seconds = seconds_until(ttcp, ttcp->finished) };
	struct rusage usage;

	getrusage(RUSAGE_SELF, &usage);
	figures.cpu_seconds = (double)(usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) +
			      (double)(usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) / 1e6;
	must(ibal_stream_get_counters(ttcp->endpoint.stream, &figures.counters));
	figures.zero_copy = figures.counters.zero_copy_written + figures.counters.zero_copy_read;
	if (ttcp->failure[0])
		note("after %" PRIu64 " bytes: %s", ttcp->bytes, ttcp->failure);
	if (ttcp->json)
		print_json(ttcp, &figures);
	else if (!ttcp->failure[0])
		print_text(ttcp, &figures);
	if (fflush(stdout))
		die("cannot write the report: %s", strerror(errno));
}
