/* perftest under ibal-sim, beside plain TCP on loopback. It runs in the build folder. */
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/bench/bench.h"

enum {
	ROUNDS = 5,
	BLOCK = 65536,
	BLOCKS = 5000,
	PINGS = 10000,
	IDLE_SECONDS = 2
};

/* With -R the ports are the run's own. The client starts once the server's socket is listed. */
#define PERFTEST(program)                                                              \
	"./ibal-sim sh -c 'timeout 60 " program " -FR -n %d >/dev/null & "             \
	"while kill -0 $! && ! grep -q \"${IBAL_SIM_RUN%%%%:*}-cm-\" /proc/net/unix; " \
	"do sleep 0.01; done; timeout 60 " program " -FR -n %d 127.0.0.1; wait'"

/* A column, from 1, of the last line that is all numbers up to there. */
static double figure_of(const char *command, int column)
{
	FILE *output = popen(command, "re"); /* NOLINT(cert-env33-c): the text is our own */
	double figure = -1;
	char line[256];

	bench_need(output, "start a shell");
	while (fgets(line, sizeof(line), output)) {
		char *next = line, *end = NULL;
		double value = 0;
		int count = 0;

		for (; count < column && (value = strtod(next, &end), end != next); next = end)
			count++;
		if (count == column)
			figure = value;
	}
	if (pclose(output) || figure < 0)
		bench_die("this gave no figure (it needs perftest and rdmacm-utils): %s", command);
	return figure;
}

static double write_bw(void *arg)
{
	char command[512];

	(void)arg;
	snprintf(command, sizeof(command), PERFTEST("ib_write_bw"), BLOCKS, BLOCKS);
	return 1 / figure_of(command, 5); /* millions of messages a second */
}

static double send_lat(void *arg)
{
	char command[512];

	(void)arg;
	snprintf(command, sizeof(command), PERFTEST("ib_send_lat"), PINGS, PINGS);
	return figure_of(command, 5); /* the median */
}

/* All threads of an rping server that waits for a client, by the scheduler's count of nanoseconds.
 */
static double idle_share(void *arg)
{
	char command[512];

	(void)arg;
	snprintf(
		command, sizeof(command),
		"./ibal-sim rping -s -a 127.0.0.1 & p=$!; sleep 0.5; "
		"used() { awk '{ n += $1 } END { printf \"%%.0f\", n }' /proc/$p/task/*/schedstat; }; "
		"a=$(used) && sleep %d && b=$(used) && kill $p && echo $((b - a))",
		IDLE_SECONDS);
	/* One more, since the report divides by the figure. */
	return (figure_of(command, 1) + 1) / (IDLE_SECONDS * 1e9) * 100;
}

static int without_delay(int fd)
{
	bench_need(fd >= 0 && !setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)),
		   "open a TCP socket");
	return fd;
}

static int tcp_accept(int link)
{
	struct sockaddr_in address = { .sin_family = AF_INET,
				       .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	const int listener = socket(AF_INET, SOCK_STREAM, 0);
	socklen_t size = sizeof(address);

	bench_need(listener >= 0 && !bind(listener, (struct sockaddr *)&address, size) &&
			   !listen(listener, 1) &&
			   !getsockname(listener, (struct sockaddr *)&address, &size),
		   "listen on loopback");
	bench_tell(link, &address, sizeof(address));
	return without_delay(accept(listener, NULL, NULL));
}

static int tcp_connect(int link)
{
	const int fd = without_delay(socket(AF_INET, SOCK_STREAM, 0));
	struct sockaddr_in address;

	bench_hear(link, &address, sizeof(address));
	bench_need(!connect(fd, (struct sockaddr *)&address, sizeof(address)), "connect");
	return fd;
}

static char block[BLOCK];

static void tcp_drain(void *arg, int link)
{
	const int fd = tcp_accept(link);

	(void)arg;
	for (int i = 0; i < BLOCKS; i++)
		bench_hear(fd, block, BLOCK);
	bench_meet(link);
}

static double tcp_fill(void *arg, int link)
{
	const int fd = tcp_connect(link);
	const uint64_t start = bench_now_ns();

	(void)arg;
	for (int i = 0; i < BLOCKS; i++)
		bench_tell(fd, block, BLOCK);
	bench_meet(link);
	return (double)(bench_now_ns() - start) / BLOCKS / 1e3;
}

static void tcp_echo(void *arg, int link)
{
	const int fd = tcp_accept(link);

	(void)arg;
	for (int i = 0; i < PINGS; i++) {
		bench_hear(fd, block, 2);
		bench_tell(fd, block, 2);
	}
}

/* As ib_send_lat reckons: half of the median round trip. */
static double tcp_ping(void *arg, int link)
{
	static double times[PINGS];
	const int fd = tcp_connect(link);

	(void)arg;
	for (int i = 0; i < PINGS; i++) {
		const uint64_t start = bench_now_ns();

		bench_tell(fd, block, 2);
		bench_hear(fd, block, 2);
		times[i] = (double)(bench_now_ns() - start);
	}
	bench_sort(times, PINGS);
	return times[PINGS / 2] / 2 / 1e3;
}

BENCH_GROUP(simulator)
{
	bench_run(&(struct bench_row){
		.name = "sim/ib_write_bw-64KiB",
		.unit = "us",
		.rounds = ROUNDS,
		.cores = 2,
		.sides = { { .name = "ibal-sim", .measure = write_bw },
			   { "TCP", bench_in_pair,
			     &(struct bench_pair){ tcp_fill, tcp_drain, NULL }, .target = 0.7 } },
	});
	bench_run(&(struct bench_row){
		.name = "sim/ib_send_lat",
		.unit = "us",
		.rounds = ROUNDS,
		.cores = 2,
		.sides = { { .name = "ibal-sim", .measure = send_lat },
			   { "blocking TCP", bench_in_pair,
			     &(struct bench_pair){ tcp_ping, tcp_echo, NULL }, .target = 0.5 } },
	});
	bench_run(&(struct bench_row){
		.name = "sim/idle",
		.unit = "% of a core",
		.rounds = 1,
		.limit = 1,
		.sides = { { .name = "ibal-sim", .measure = idle_share } },
	});
}
