/* ibal-ttcp: measures a stream, and checks every byte. */
#include "tools/ttcp/ttcp.h"

#include <getopt.h>
#include <stdlib.h>
#include <string.h>

#define MAX_LENGTH (UINT64_C(1) << 30)
#define MAX_OUTSTANDING 65536
#define MAX_MEMORY (UINT64_C(4) << 30)

static const char usage[] =
	"usage: ibal-ttcp -r [OPTION...] [HOST[:PORT]]\n"
	"       ibal-ttcp -t [OPTION...] HOST[:PORT]\n"
	"Sends a pattern over a stream, checks every byte and reports the rate. Start -r first.\n"
	"\n"
	"  -r, --receive            wait for one transmitter\n"
	"  -t, --transmit           connect and send\n"
	"  -l, --length BYTES       of each read or write; default 8192\n"
	"  -n, --count NUMBER       of writes; default 2048. With -r: expect NUMBER * BYTES\n"
	"  -a, --outstanding NUMBER of reads or writes at a time; default 8\n"
	"  -p, --port PORT          default 5001; -r takes 0 for any\n"
	"  -f, --format LETTER      of the rate: k, m, g for bits, K, M, G for bytes; default K\n"
	"  -b, --window BYTES       of the stream: a power of two\n"
	"  -z, --zero-copy BYTES    the least buffer to move without a copy, or \"never\"\n"
	"  -d, --device NAME        a verbs device or \"soft\"; default $IBAL_DEVICE, else by address\n"
	"      --json               report as one JSON object\n"
	"  -h, --help\n"
	"Numbers may end in K, M or G. The exit status is 1 if a byte was wrong or missing.\n";

static const struct option options[] = {
	{ "receive", no_argument, NULL, 'r' },
	{ "transmit", no_argument, NULL, 't' },
	{ "length", required_argument, NULL, 'l' },
	{ "count", required_argument, NULL, 'n' },
	{ "outstanding", required_argument, NULL, 'a' },
	{ "port", required_argument, NULL, 'p' },
	{ "format", required_argument, NULL, 'f' },
	{ "window", required_argument, NULL, 'b' },
	{ "zero-copy", required_argument, NULL, 'z' },
	{ "device", required_argument, NULL, 'd' },
	{ "json", no_argument, NULL, 'j' },
	{ "help", no_argument, NULL, 'h' },
	{ 0 },
};

static void take_option(struct ttcp *ttcp, int option, const char *word)
{
	struct ibal_stream_attr *attr = &ttcp->endpoint.attr;

	switch (option) {
	case 'r':
		ttcp->endpoint.address.listens = true;
		break;
	case 't':
		ttcp->transmits = true;
		break;
	case 'l':
		ttcp->length = parse_number(optarg, "-l", 1, MAX_LENGTH);
		break;
	case 'n':
		ttcp->count = parse_number(optarg, "-n", 1, UINT64_MAX / MAX_LENGTH);
		break;
	case 'a':
		ttcp->outstanding = (unsigned)parse_number(optarg, "-a", 1, MAX_OUTSTANDING);
		break;
	case 'p':
		ttcp->endpoint.address.port = optarg;
		break;
	case 'f':
		if (strlen(optarg) != 1 || !strchr("kmgKMG", *optarg))
			misuse("-f takes one of k, m, g, K, M and G, not \"%.40s\"", optarg);
		ttcp->format = *optarg;
		break;
	case 'b':
		attr->window = (uint32_t)parse_number(optarg, "-b", IBAL_STREAM_MIN_WINDOW,
						      IBAL_STREAM_MAX_WINDOW);
		if (attr->window & (attr->window - 1))
			misuse("-b takes a power of two, not %s", optarg);
		break;
	case 'z':
		attr->zero_copy_threshold = strcmp(optarg, "never") == 0
						    ? IBAL_STREAM_ALWAYS_COPY
						    : parse_number(optarg, "-z", 1, MAX_LENGTH);
		break;
	case 'd':
		ttcp->endpoint.device = optarg;
		break;
	case 'j':
		ttcp->json = true;
		break;
	case 's': /* ttcp's "use a pattern", which is all that this does */
		break;
	case 'h':
		exit(fputs(usage, stdout) < 0);
	default:
		misuse("%s is not an option, or lacks its value", word);
	}
}

static void parse(struct ttcp *ttcp, int argc, char **argv)
{
	opterr = 0;
	for (int c; (c = getopt_long(argc, argv, "rtl:n:a:p:f:b:z:d:sh", options, NULL)) != -1;)
		take_option(ttcp, c, argv[optind - 1]);
	if (ttcp->transmits == ttcp->endpoint.address.listens)
		misuse("give one of -t and -r");
	if (argc - optind > 1 || (ttcp->transmits && optind == argc))
		misuse("give one host");
	if ((uint64_t)ttcp->length * ttcp->outstanding > MAX_MEMORY)
		misuse("%u buffers of %zu bytes are more than 4 GiB: lower -a or -l",
		       ttcp->outstanding, ttcp->length);
	ttcp->endpoint.address.text = argv[optind];
	if (ttcp->transmits && !ttcp->count)
		ttcp->count = 2048;
}

int main(int argc, char **argv)
{
	static struct ttcp ttcp = {
		.endpoint = { .address.default_port = "5001", .verbose = true },
		.length = 8192,
		.outstanding = 8,
		.format = 'K',
	};

	parse(&ttcp, argc, argv);
	ttcp.buffers = calloc(ttcp.outstanding, ttcp.length);
	if (!ttcp.buffers)
		die("no memory for %u buffers of %zu bytes", ttcp.outstanding, ttcp.length);
	ttcp_run(&ttcp);
	ttcp_report(&ttcp);
	endpoint_close(&ttcp.endpoint);
	free(ttcp.buffers);
	return ttcp.failure[0] ? EXIT_FAILURE : EXIT_SUCCESS;
}
