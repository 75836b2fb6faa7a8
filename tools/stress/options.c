/* The command line. */
#include <ctype.h>
#include <getopt.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tools/stress/stress.h"

#define DEFAULT_PORT "7471"

struct options options = { .threads = 4, .seconds = 10, .gid_index = -1, .hang_seconds = 30 };

static const char usage[] =
	"usage: ibal-stress [OPTION]...\n"
	"Creates, uses and destroys RDMA objects from many threads, and checks every outcome.\n"
	"\n"
	"  --check             only examine each device, or --device, and say what to change\n"
	"  --device NAME       a verbs device, or soft ($IBAL_DEVICE, else the first verbs device)\n"
	"  --port N            the device's port (the first)\n"
	"  --gid-index N       the GID for linked QPs (a RoCE v2 one)\n"
	"  --threads N         worker threads, 1 to 256 (4)\n"
	"  --seconds S         how long to run; the scenarios share the time (10)\n"
	"  --seed N            for every random choice (from the clock)\n"
	"  --scenario A,B      run only these (all that the device supports)\n"
	"  --list              list the scenarios and the quirks\n"
	"  --address HOST      the device's own address, to connect within this host\n"
	"                      (soft: loopback)\n"
	"  --listen HOST:PORT  be one side of a run across two hosts; port 0 picks one (7471)\n"
	"  --connect HOST:PORT be the other side\n"
	"  --quirks A,B        soft: misbehave as real devices do\n"
	"  --faults            soft: fail calls and requests, cut connections, unplug the device\n"
	"  --hang-seconds N    time without any progress that counts as a hang (30)\n"
	"  --json              print one JSON object instead of the table\n"
	"  --help, --version\n"
	"\n"
	"Exit status: 0 passed, 1 violation or hang, 2 could not run, 3 no race was provoked.\n";

static const struct option known[] = {
	{ "check", no_argument, NULL, 'c' },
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

void options_resolve(const struct address_request *request)
{
	if (options.addresses)
		refuse("give only one of --address, --listen and --connect");
	if (address_resolve(request, &options.addresses))
		refuse("%s", ibal_last_error());
	options.address = options.addresses;
}

static void parse_address(const char *text, bool listens)
{
	options_resolve(&(struct address_request){
		.text = text, .default_port = DEFAULT_PORT, .listens = listens });
}

/* A run has many listeners at a time, so each picks its own port. */
static void parse_own_address(const char *text)
{
	parse_address(text, true);
	if (!*text || strrchr(text, ':') == text)
		refuse("--address needs a host");
	for (struct addrinfo *found = options.addresses; found; found = found->ai_next)
		((struct sockaddr_in *)found->ai_addr)->sin_port = 0;
}

struct ibal_path chosen_path(void)
{
	if (options.gid_index < 0)
		return (struct ibal_path){ 0 };
	return (struct ibal_path){ .set = IBAL_PATH_GID_INDEX,
				   .gid_index = (uint8_t)options.gid_index };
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
static void choose_default_scenarios(void)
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
	case 'c':
		options.check = true;
		break;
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
		parse_own_address(value);
		break;
	case 'L':
		parse_address(value, true);
		options.listen = true;
		break;
	case 'C':
		parse_address(value, false);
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
	if (options.check && (options.listen || options.connect || options.faults))
		refuse("--check does not go with --listen, --connect or --faults");
	choose_default_scenarios();
}
