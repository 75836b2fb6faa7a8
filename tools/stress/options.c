/* The command line. */
#include <arpa/inet.h>
#include <ctype.h>
#include <getopt.h>
#include <netdb.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tools/stress/stress.h"

struct options options = { .threads = 4, .seconds = 10, .gid_index = -1, .hang_seconds = 30 };

static const char usage[] =
	"usage: ibal-stress [OPTION]...\n"
	"Creates, uses and destroys RDMA objects from many threads, and checks every outcome.\n"
	"\n"
	"  --device NAME       a verbs device, or soft ($IBAL_DEVICE, else the first verbs device)\n"
	"  --port N            the device's port (the first)\n"
	"  --gid-index N       the GID for linked QPs (a RoCE v2 one)\n"
	"  --threads N         worker threads, 1 to 256 (4)\n"
	"  --seconds S         how long to run; the scenarios share the time (10)\n"
	"  --seed N            for every random choice (from the clock)\n"
	"  --scenario A,B      run only these (all that the device supports)\n"
	"  --list              list the scenarios and the quirks\n"
	"  --address IP        the device's own address, to connect within this host\n"
	"                      (soft: loopback)\n"
	"  --listen IP:PORT    be one side of a run across two hosts; port 0 picks one\n"
	"  --connect IP:PORT   be the other side; an IPv6 address goes in [brackets]\n"
	"  --quirks A,B        soft: misbehave as real devices do\n"
	"  --faults            soft: fail calls and requests, cut connections, unplug the device\n"
	"  --hang-seconds N    time without any progress that counts as a hang (30)\n"
	"  --json              print one JSON object instead of the table\n"
	"  --help, --version\n"
	"\n"
	"Exit status: 0 passed, 1 violation or hang, 2 could not run, 3 no race was provoked.\n";

static const struct option known[] = {
	{ "device", required_argument, NULL, 'd' },
	{ "port", required_argument, NULL, 'p' },
	{ "gid-index", required_argument, NULL, 'g' },
	{ "threads", required_argument, NULL, 't' },
	{ "seconds", required_argument, NULL, 's' },
	{ "seed", required_argument, NULL, 'r' },
	{ "scenario", required_argument, NULL, 'n' },
	{ "list", no_argument, NULL, 'l' },
	{ "address", required_argument, NULL, 'a' },
	{ "listen", required_argument, NULL, 'L' },
	{ "connect", required_argument, NULL, 'C' },
	{ "quirks", required_argument, NULL, 'q' },
	{ "faults", no_argument, NULL, 'f' },
	{ "hang-seconds", required_argument, NULL, 'w' },
	{ "parent", required_argument, NULL, 'P' },
	{ "json", no_argument, NULL, 'j' },
	{ "help", no_argument, NULL, 'h' },
	{ "version", no_argument, NULL, 'v' },
	{ 0 },
};

void refuse(const char *format, ...)
{
	char text[1024];
	va_list args;

	va_start(args, format);
	(void)vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	(void)fprintf(stderr, "ibal-stress: %s\n", text);
	_exit(STATUS_USAGE);
}

static uint64_t number(const char *what, const char *text, uint64_t least, uint64_t most)
{
	uint64_t value;
	char *end;

	errno = 0;
	value = strtoull(text, &end, 10);
	if (!isdigit((unsigned char)*text) || *end || errno || value < least || value > most)
		refuse("%s takes a whole number from %llu to %llu, not \"%s\"", what,
		       (unsigned long long)least, (unsigned long long)most, text);
	return value;
}

static double duration(const char *text)
{
	char *end;
	double value = strtod(text, &end);

	if (end == text || *end || !(value >= 0 && value <= 1e9))
		refuse("--seconds takes a number from 0 to 1000000000, not \"%s\"", text);
	return value;
}

static void parse_address(const char *option, const char *host, const char *port)
{
	const struct addrinfo hints = { .ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM };
	struct addrinfo *found;

	if (options.address.ss_family != AF_UNSPEC)
		refuse("give only one of --address, --listen and --connect");
	if (getaddrinfo(host, port, &hints, &found))
		refuse("%s takes a numeric IPv4 or IPv6 address, not \"%s\"", option, host);
	memcpy(&options.address, found->ai_addr, found->ai_addrlen);
	freeaddrinfo(found);
}

static void parse_endpoint(const char *option, char *text, unsigned least_port)
{
	char *colon = strrchr(text, ':');
	bool bracketed = *text == '[';

	if (!colon || (bracketed ? colon[-1] != ']' : colon != strchr(text, ':')))
		refuse("%s takes IPV4:PORT or [IPV6]:PORT, not \"%s\"", option, text);
	number("the port", colon + 1, least_port, UINT16_MAX);
	*(bracketed ? colon - 1 : colon) = '\0';
	parse_address(option, bracketed ? text + 1 : text, colon + 1);
}

void address_format(const struct sockaddr_storage *address, char *text, size_t room)
{
	char host[NI_MAXHOST] = "?", port[NI_MAXSERV] = "?";

	getnameinfo((const struct sockaddr *)address, sizeof(*address), host, sizeof(host), port,
		    sizeof(port), NI_NUMERICHOST | NI_NUMERICSERV);
	(void)snprintf(text, room, address->ss_family == AF_INET6 ? "[%s]:%s" : "%s:%s", host,
		       port);
}

static void choose(char *names)
{
	for (const char *name; (name = strsep(&names, ","));) {
		struct scenario *scenario = scenarios;

		while (scenario && strcmp(scenario->name, name) != 0)
			scenario = scenario->next;
		if (!scenario)
			refuse("there is no scenario \"%s\": see --list", name);
		scenario->chosen = true;
	}
}

/* With none named, all that suit the kind of run are chosen. */
static void settle_scenarios(void)
{
	unsigned side = (options.listen ? FOR_LISTEN : 0) | (options.connect ? FOR_CONNECT : 0);
	bool named = false;

	for (const struct scenario *scenario = scenarios; scenario; scenario = scenario->next)
		named |= scenario->chosen;
	for (struct scenario *scenario = scenarios; scenario; scenario = scenario->next) {
		bool suits = (scenario->flags & (FOR_LISTEN | FOR_CONNECT)) == side;

		if (scenario->chosen && !suits)
			refuse("the scenario %s %s --listen or --connect: see --list",
			       scenario->name, side ? "does not go with this" : "needs");
		if (!named)
			scenario->chosen = suits;
	}
}

static void list(void)
{
	puts("scenarios:");
	for (const struct scenario *scenario = scenarios; scenario; scenario = scenario->next)
		printf("  %-19s%s\n", scenario->name, scenario->summary);
	puts("quirks:");
	faults_list_quirks(stdout);
}

static void apply(int option, char *value)
{
	switch (option) {
	case 'd':
		options.device = value;
		break;
	case 'p':
		options.port = (unsigned)number("--port", value, 1, UINT8_MAX);
		break;
	case 'g':
		options.gid_index = (int)number("--gid-index", value, 0, UINT8_MAX);
		break;
	case 't':
		options.threads = (unsigned)number("--threads", value, 1, MAX_WORKERS);
		break;
	case 's':
		options.seconds = duration(value);
		break;
	case 'r':
		options.seed = number("--seed", value, 0, UINT64_MAX);
		break;
	case 'n':
		choose(value);
		break;
	case 'a':
		parse_address("--address", value, "0");
		break;
	case 'L':
		parse_endpoint("--listen", value, 0);
		options.listen = true;
		break;
	case 'C':
		parse_endpoint("--connect", value, 1);
		options.connect = true;
		break;
	case 'q':
		options.quirks = value;
		break;
	case 'f':
		options.faults = true;
		break;
	case 'w':
		options.hang_seconds = (unsigned)number("--hang-seconds", value, 1, 1000000);
		break;
	case 'P':
		options.parent = (int)number("--parent", value, 1, INT32_MAX);
		break;
	case 'j':
		options.json = true;
		break;
	case 'l':
		list();
		exit(STATUS_PASS);
	case 'h':
		(void)fputs(usage, stdout);
		exit(STATUS_PASS);
	case 'v':
		printf("ibal-stress %s\n", ibal_version());
		exit(STATUS_PASS);
	default:
		refuse("see --help");
	}
}

void options_parse(int argc, char **argv)
{
	/* Short enough to type again, and exact in any JSON reader. */
	options.seed = scramble(ibal_now()) % 1000000000;
	for (int option; (option = getopt_long(argc, argv, "", known, NULL)) != -1;)
		apply(option, optarg);
	if (optind < argc)
		refuse("\"%s\" is not an option: see --help", argv[optind]);
	settle_scenarios();
}
