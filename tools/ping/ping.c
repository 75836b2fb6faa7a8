/* ibal-ping: checks an RDMA path, against itself or against rdma-core's rping. */
#include <errno.h>
#include <getopt.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "tools/ping/ping.h"

#define MAX_DEVICES 64
#define CLOSE_MS 2000

static const char usage[] =
	"usage: ibal-ping -s [-a ADDRESS] [-P] [OPTION...]\n"
	"       ibal-ping -c -a ADDRESS [-C COUNT] [-S SIZE] [-V] [OPTION...]\n"
	"Sends text to a server and back by RDMA read and write. Either end can be rping.\n"
	"\n"
	"  -s, --server          wait for a client\n"
	"  -c, --client          connect to a server\n"
	"  -a, --address HOST    the server, as HOST or HOST:PORT; a server's default is all\n"
	"  -p, --port PORT       default 7174; a server takes 0 for any\n"
	"  -d, --device NAME     a verbs device or \"soft\"; default $IBAL_DEVICE, else by address\n"
	"  -P, --persistent      serve any number of clients, until interrupted\n"
	"  -C, --count COUNT     rounds; default until interrupted\n"
	"  -S, --size SIZE       bytes in a round, from 24 to 65535; default 64\n"
	"  -V, --validate        check the text that comes back\n"
	"  -t, --timeout-ms MS   for connecting; default 20000\n"
	"  -v, --verbose         print the text\n"
	"  -h, --help\n";

static const struct option options[] = {
	{ "server", no_argument, NULL, 's' },
	{ "client", no_argument, NULL, 'c' },
	{ "address", required_argument, NULL, 'a' },
	{ "port", required_argument, NULL, 'p' },
	{ "device", required_argument, NULL, 'd' },
	{ "persistent", no_argument, NULL, 'P' },
	{ "count", required_argument, NULL, 'C' },
	{ "size", required_argument, NULL, 'S' },
	{ "validate", no_argument, NULL, 'V' },
	{ "timeout-ms", required_argument, NULL, 't' },
	{ "verbose", no_argument, NULL, 'v' },
	{ "help", no_argument, NULL, 'h' },
	{ 0 },
};

static bool will_try_another_address(const struct ping *ping)
{
	return !ping->server && !ping->connected && ping->address && ping->address->ai_next;
}

void ping_fail(struct ping *ping, const char *format, ...)
{
	va_list args;

	if (will_try_another_address(ping))
		return;
	va_start(args, format);
	fputs("ibal-ping: ", stderr);
	vfprintf(stderr, format, args);
	fputc('\n', stderr);
	va_end(args);
	ping->failed = true;
}

__attribute__((noreturn)) static void misuse(const char *why)
{
	if (why)
		fprintf(stderr, "ibal-ping: %s\n", why);
	fputs("Try ibal-ping --help.\n", stderr);
	exit(2);
}

static unsigned long number(int option, unsigned long least, unsigned long most)
{
	char *end, why[128];
	unsigned long value;

	errno = 0;
	value = strtoul(optarg, &end, 10);
	if (*optarg >= '0' && *optarg <= '9' && !*end && !errno && value >= least && value <= most)
		return value;
	snprintf(why, sizeof(why), "-%c takes a number from %lu to %lu, not \"%.20s\"", option,
		 least, most, optarg);
	misuse(why);
}

static void resolve(struct ping *ping, const struct address_request *request)
{
	const int err = address_resolve(request, &ping->addresses);

	if (err == -EINVAL)
		misuse(ibal_last_error());
	if (err) {
		ping_fail(ping, "%s", ibal_last_error());
		exit(1);
	}
	ping->address = ping->addresses;
}

static void parse(struct ping *ping, int argc, char **argv)
{
	struct address_request address = { .default_port = "7174" };
	bool client = false;

	for (int c; (c = getopt_long(argc, argv, "sca:p:d:PC:S:Vt:vh", options, NULL)) != -1;) {
		switch (c) {
		case 's':
			ping->server = true;
			break;
		case 'c':
			client = true;
			break;
		case 'a':
			address.text = optarg;
			break;
		case 'p':
			address.port = optarg;
			break;
		case 'd':
			ping->device = optarg;
			break;
		case 'P':
			ping->persistent = true;
			break;
		case 'C':
			ping->count = number(c, 0, INT_MAX);
			break;
		case 'S':
			ping->size = (uint32_t)number(c, PING_MIN_SIZE, PING_MAX_SIZE);
			break;
		case 'V':
			ping->validate = true;
			break;
		case 't':
			ping->timeout_ms = (int)number(c, 1, INT_MAX);
			break;
		case 'v':
			ping->verbose = true;
			break;
		case 'h':
			fputs(usage, stdout);
			exit(0);
		default:
			misuse(NULL);
		}
	}
	if (optind < argc)
		misuse("it takes only options; give the address with -a");
	if (client == ping->server)
		misuse("give one of -s and -c");
	if (client && (!address.text || ping->persistent))
		misuse(address.text ? "-P is for a server" : "a client needs -a ADDRESS");
	address.listens = ping->server;
	resolve(ping, &address);
}

static void on_device_event(ibal_obj_t dev, const struct ibal_event *event, void *context)
{
	struct ping *ping = context;

	(void)dev;
	if (event->type != IBAL_EVENT_DEVICE_LOST)
		return;
	ping_fail(ping, "the device has been removed");
	ping->done = true;
}

static int open_device(struct ping *ping, const char *name, ibal_dev_t *dev)
{
	const struct ibal_dev_attr attr = { .obj.context = ping, .on_event = on_device_event };

	return ibal_dev_open(ping->al, name, &attr, dev);
}

static int open_verbs_devices(struct ping *ping)
{
	struct ibal_dev_info list[MAX_DEVICES];
	const int count = ibal_dev_list(list, MAX_DEVICES);
	int err = count < 0 ? count : 0;
	ibal_dev_t dev;

	if (count == 1)
		return ibal_set_error(-ENODEV, "there is no verbs device");
	for (int i = 0; i < count && i < MAX_DEVICES && !err; i++)
		if (!(list[i].features & IBAL_DEV_SOFT))
			err = open_device(ping, list[i].name, &dev);
	return err;
}

static int start_server(struct ping *ping)
{
	struct ibal_listener_attr attr = { .obj.context = ping, .on_request = ping_accept };
	struct sockaddr_storage address;
	char text[ADDRESS_TEXT];
	ibal_dev_t dev;
	int err = ping->device ? open_device(ping, ping->device, &dev) : open_verbs_devices(ping);

	if (err)
		return err;
	do {
		attr.address = ping->address->ai_addr;
		err = ibal_listener_create(ping->al.obj, &attr, &ping->listener);
	} while (address_try_next_listener(err, &ping->address));
	if (!err)
		err = ibal_listener_get_addr(ping->listener, &address);
	if (err)
		return err;
	address_describe(&address, text);
	printf("listening on %s\n", text);
	return 0;
}

static int start_client(struct ping *ping)
{
	struct ibal_dev_info info;
	ibal_dev_t dev;
	int err = 0;

	if (!ping->device)
		err = ibal_dev_find(ping->address->ai_addr, &info, NULL);
	if (!err)
		err = open_device(ping, ping->device ? ping->device : info.name, &dev);
	if (!err)
		ping_connect(ping, dev);
	return err;
}

/* A descriptor that is readable once the program is told to stop, or -1. */
static int catch_stops(void)
{
	sigset_t stops;
	int fd;

	sigemptyset(&stops);
	sigaddset(&stops, SIGINT);
	sigaddset(&stops, SIGTERM);
	fd = signalfd(-1, &stops, SFD_CLOEXEC);
	if (fd >= 0)
		sigprocmask(SIG_BLOCK, &stops, NULL);
	return fd;
}

/*
 * The library starts no thread here: it is one more descriptor in the program's own loop. Returns
 * false if the program was told to stop.
 */
static bool run(struct ping *ping, int stop_fd)
{
	struct pollfd fds[] = { { .fd = ibal_fd(ping->al), .events = POLLIN },
				{ .fd = stop_fd, .events = POLLIN } };
	const int err = ping->server ? start_server(ping) : start_client(ping);

	if (err)
		ping_fail(ping, "%s%s", ibal_last_error(),
			  err == -ENODEV && !ping->device ? " (-d soft needs none)" : "");
	while (!err && !ping->done && !fds[1].revents) {
		if (poll(fds, 2, -1) > 0 && fds[0].revents)
			ibal_progress(ping->al, 0);
	}
	return !fds[1].revents;
}

int main(int argc, char **argv)
{
	struct ping ping = { .size = 64, .device = getenv("IBAL_DEVICE") };
	int stop_fd;

	if (ping.device && !*ping.device)
		ping.device = NULL;
	parse(&ping, argc, argv);
	setvbuf(stdout, NULL, _IOLBF, 0);
	if (ibal_open(NULL, &ping.al)) {
		ping_fail(&ping, "%s", ibal_last_error());
		return 1;
	}
	/*
	 * Catch signals before printing the port: a script may stop the server as soon as it reads
	 * that.
	 */
	stop_fd = catch_stops();
	while (run(&ping, stop_fd) && will_try_another_address(&ping)) {
		ping.address = ping.address->ai_next;
		ping.done = false;
	}
	if (stop_fd >= 0)
		close(stop_fd);
	/*
	 * After a failure, do not also report that the close timed out on a connect still in the
	 * kernel.
	 */
	if (ibal_close(ping.al, CLOSE_MS) && !ping.failed)
		ping_fail(&ping, "%s", ibal_last_error());
	freeaddrinfo(ping.addresses);
	return ping.failed;
}
