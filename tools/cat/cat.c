/*
 * ibal-cat: netcat over a stream. Standard input and output each have a thread that may block, so
 * that the main thread can always respond to the peer.
 *
 * A stream's orderly close proves only that the peer's library received the bytes, not that they
 * were written out. So two ibal-cats agree, in their private data, to send receipts. Data then
 * travels in frames, each preceded by a 32-bit big-endian length, and an empty frame ends it. That
 * frees the stream's shutdown to serve as the receipt: an end shuts down only after it has also
 * written and closed its output. Any other peer, such as an ibal-cat of the first release,
 * exchanges plain bytes.
 */
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <getopt.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "tools/endpoint.h"

#define BUFFER_SIZE (128 << 10)

static const char usage[] =
	"usage: ibal-cat [OPTION...] HOST PORT\n"
	"       ibal-cat [OPTION...] -l [HOST] PORT\n"
	"HOST:PORT and [IPV6]:PORT work too.\n"
	"Copies standard input to the peer, and the peer's bytes to standard output, until both\n"
	"have ended. The exit status is 1 if either was cut short or not written.\n"
	"\n"
	"  -l, --listen          wait for one peer; port 0 picks a port and prints it\n"
	"  -d, --device NAME     a verbs device or \"soft\"; default $IBAL_DEVICE, else by address\n"
	"  -w, --timeout SECS    for connecting; default 20\n"
	"  -v, --verbose         report listening and connecting\n"
	"  -h, --help\n";

/* One direction of the copy. It has one operation outstanding at a time. */
struct flow {
	pthread_t thread;
	sem_t back;
	struct ibal_io io;
	char buffer[BUFFER_SIZE];
};

static struct endpoint endpoint = { .offer = "ibal-cat receipts?",
				    .consent = "ibal-cat receipts!" };
static struct flow input, output;
static atomic_bool input_ended;
static bool output_ended, output_closed;

static void on_io(ibal_stream_t stream, const struct ibal_io *io, void *context)
{
	struct flow *flow = io->is_write ? &input : &output;

	(void)stream;
	(void)context;
	output_ended |= !io->is_write && !io->bytes;
	flow->io = *io;
	sem_post(&flow->back);
}

static const struct ibal_io *await_io(struct flow *flow)
{
	while (sem_wait(&flow->back))
		continue;
	return &flow->io;
}

/* Another process that shares the descriptor may have made it non-blocking. */
static void retry_or_die(int fd, short events, const char *what)
{
	if (errno == EAGAIN)
		poll(&(struct pollfd){ .fd = fd, .events = events }, 1, -1);
	else if (errno != EINTR)
		die("cannot %s: %s", what, strerror(errno));
}

/* With receipts, each direction calls this when it has finished. The second sends the receipt. */
static void finish_direction(void)
{
	static atomic_bool other_finished;

	if (atomic_exchange(&other_finished, true))
		ibal_stream_shutdown(endpoint.stream);
}

static bool send_buffer(size_t length)
{
	uint32_t header = htobe32((uint32_t)length);
	const struct iovec iov[] = { { &header, endpoint.agreed ? sizeof(header) : 0 },
				     { input.buffer, length } };

	return !ibal_stream_write(endpoint.stream, iov, 2, 0) && !await_io(&input)->status;
}

/* If the stream fails, the main thread reports it, after the output that is still due. */
static void *send_input(void *unused)
{
	for (ssize_t got; (got = read(STDIN_FILENO, input.buffer, BUFFER_SIZE));) {
		if (got < 0)
			retry_or_die(STDIN_FILENO, POLLIN, "read standard input");
		else if (!send_buffer((size_t)got))
			return unused;
	}
	input_ended = true;
	if (!endpoint.agreed)
		ibal_stream_shutdown(endpoint.stream);
	else if (send_buffer(0))
		finish_direction();
	return unused;
}

static void write_out(const char *bytes, size_t length)
{
	while (length) {
		ssize_t put = write(STDOUT_FILENO, bytes, length);

		if (put < 0) {
			retry_or_die(STDOUT_FILENO, POLLOUT, "write standard output");
			continue;
		}
		bytes += put;
		length -= (size_t)put;
	}
}

/* Close it now: our input may not end until the next program in the pipeline sees EOF. */
static void close_output(void)
{
	if (close(STDOUT_FILENO))
		die("cannot write standard output: %s", strerror(errno));
	output_closed = true;
}

/* A read can end anywhere in a frame, or in its header. */
static void write_out_frames(const char *bytes, size_t length)
{
	static size_t header_bytes;
	static uint32_t frame_left;

	for (const char *end = bytes + length; bytes < end;) {
		if (output_closed)
			die("the peer sent bytes after the end of its data");
		if (header_bytes < sizeof(frame_left)) {
			frame_left = frame_left << 8 | (unsigned char)*bytes++;
			if (++header_bytes == sizeof(frame_left) && !frame_left) {
				close_output();
				finish_direction();
			}
			continue;
		}
		length = MIN((size_t)(end - bytes), frame_left);
		write_out(bytes, length);
		bytes += length;
		frame_left -= (uint32_t)length;
		if (!frame_left)
			header_bytes = 0;
	}
}

static void *receive_output(void *unused)
{
	const struct iovec iov = { output.buffer, BUFFER_SIZE };

	do {
		must(ibal_stream_read(endpoint.stream, &iov, 1, 0));
		if (endpoint.agreed)
			write_out_frames(output.buffer, await_io(&output)->bytes);
		else
			write_out(output.buffer, await_io(&output)->bytes);
	} while (output.io.bytes);
	if (!output.io.status && !endpoint.agreed)
		close_output();
	return unused;
}

static void parse(int argc, char **argv)
{
	static const struct option options[] = {
		{ "listen", no_argument, NULL, 'l' },
		{ "device", required_argument, NULL, 'd' },
		{ "timeout", required_argument, NULL, 'w' },
		{ "verbose", no_argument, NULL, 'v' },
		{ "help", no_argument, NULL, 'h' },
		{ 0 },
	};
	int words;

	opterr = 0;
	for (int c; (c = getopt_long(argc, argv, "ld:w:vh", options, NULL)) != -1;) {
		if (c == 'l') {
			endpoint.address.listens = true;
		} else if (c == 'd') {
			endpoint.device = optarg;
		} else if (c == 'w') {
			endpoint.attr.conn.timeout_ms =
				1000 * (int)parse_number(optarg, "-w", 1, 86400);
		} else if (c == 'v') {
			endpoint.verbose = true;
		} else if (c == 'h') {
			exit(fputs(usage, stdout) < 0);
		} else {
			misuse("%s is not an option, or lacks its value", argv[optind - 1]);
		}
	}
	words = argc - optind;
	if (words != 1 && words != 2)
		misuse("give a host and a port, or -l and a port");
	if (words == 1 && endpoint.address.listens &&
	    !argv[optind][strspn(argv[optind], "0123456789")]) {
		endpoint.address.port = argv[optind];
	} else {
		endpoint.address.text = argv[optind];
		endpoint.address.port = argv[optind + 1];
	}
}

static void start(struct flow *flow, void *(*run)(void *))
{
	int err;

	sem_init(&flow->back, 0, 0);
	err = pthread_create(&flow->thread, NULL, run, NULL);
	if (err)
		die("cannot start a thread: %s", strerror(err));
}

int main(int argc, char **argv)
{
	parse(argc, argv);
	/* If either were closed, one of the library's descriptors would take its number. */
	if (fcntl(STDIN_FILENO, F_GETFD) < 0 || fcntl(STDOUT_FILENO, F_GETFD) < 0)
		die("standard input or output is closed (use /dev/null)");
	signal(SIGPIPE, SIG_IGN);
	endpoint.attr.on_io = on_io;
	endpoint_open(&endpoint);
	start(&input, send_input);
	/* It may stay blocked in read() for ever, so it is never joined. */
	pthread_detach(input.thread);
	start(&output, receive_output);
	while (!endpoint.ended || !output_ended)
		endpoint_step(&endpoint, -1);
	pthread_join(output.thread, NULL);
	if (endpoint.status)
		die("the transfer was cut: %s", endpoint.why);
	if (!input_ended || !output_closed)
		die("the transfer was cut: the peer closed before the end of the data");
	endpoint_close(&endpoint);
	return EXIT_SUCCESS;
}
