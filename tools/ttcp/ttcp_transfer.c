/* ibal-ttcp's transfer loop: each operation that completes posts the next. */
#include <inttypes.h>
#include <stdarg.h>
#include <string.h>
#include <unistd.h>

#include "tools/ttcp/ttcp.h"

#define PROGRESS_MS 250
#define CHECK_CHUNK 4096
#define WORD sizeof(uint64_t)

/* No two words of the pattern are equal, so bytes that are lost, doubled or moved always show. */
static uint64_t pattern_word(uint64_t index)
{
	return htole64((index + 1) * UINT64_C(0x9e3779b97f4a7c15));
}

static void fill(unsigned char *bytes, size_t length, uint64_t offset)
{
	size_t skip = offset % WORD, at = 0;
	uint64_t index = offset / WORD, word;

	if (skip) {
		word = pattern_word(index++);
		at = WORD - skip < length ? WORD - skip : length;
		memcpy(bytes, (char *)&word + skip, at);
	}
	for (; length - at >= WORD; at += WORD) {
		word = pattern_word(index++);
		memcpy(bytes + at, &word, WORD);
	}
	word = pattern_word(index);
	memcpy(bytes + at, &word, length - at);
}

static IBAL_PRINTF(2, 3) void fail(struct ttcp *ttcp, const char *format, ...)
{
	va_list args;

	if (ttcp->failure[0])
		return;
	va_start(args, format);
	vsnprintf(ttcp->failure, sizeof(ttcp->failure), format, args);
	va_end(args);
	ttcp->at_end = true;
	ibal_stream_abort(ttcp->endpoint.stream);
}

static void check(struct ttcp *ttcp, const unsigned char *bytes, size_t length)
{
	unsigned char right[CHECK_CHUNK];

	for (size_t at = 0, size; at < length; at += size) {
		size_t i = 0;

		size = length - at < CHECK_CHUNK ? length - at : CHECK_CHUNK;
		fill(right, size, ttcp->bytes + at);
		if (memcmp(bytes + at, right, size) == 0)
			continue;
		while (bytes[at + i] == right[i])
			i++;
		fail(ttcp, "byte %" PRIu64 " is 0x%02x, and should be 0x%02x", ttcp->bytes + at + i,
		     bytes[at + i], right[i]);
		return;
	}
}

static void post(struct ttcp *ttcp, uint64_t id)
{
	const struct iovec iov = { ttcp->buffers + id * ttcp->length, ttcp->length };
	ibal_stream_t stream = ttcp->endpoint.stream;
	int err;

	if (ttcp->at_end)
		return;
	if (ttcp->transmits) {
		fill(iov.iov_base, iov.iov_len, ttcp->posted * ttcp->length);
		err = ibal_stream_write(stream, &iov, 1, id);
		ttcp->at_end = ++ttcp->posted == ttcp->count;
	} else {
		err = ibal_stream_read(stream, &iov, 1, id);
	}
	if (!err && ttcp->at_end)
		err = ibal_stream_shutdown(stream);
	if (err)
		fail(ttcp, "the transfer was cut: %s", ibal_last_error());
}

/*
 * The receiver shuts down last, so an orderly close tells the sender that all bytes were correct.
 */
static void conclude_reading(struct ttcp *ttcp)
{
	ttcp->at_end = true;
	if (ttcp->count && ttcp->bytes != ttcp->count * ttcp->length)
		fail(ttcp, "%" PRIu64 " bytes came, not %" PRIu64, ttcp->bytes,
		     ttcp->count * ttcp->length);
	ibal_stream_shutdown(ttcp->endpoint.stream);
}

static void on_io(ibal_stream_t stream, const struct ibal_io *io, void *context)
{
	struct ttcp *ttcp = context;

	(void)stream;
	if (!io->is_write)
		check(ttcp, ttcp->buffers + io->id * ttcp->length, io->bytes);
	ttcp->bytes += io->bytes;
	ttcp->calls += io->bytes != 0;
	if (io->status)
		fail(ttcp, "the transfer was cut: %s", ibal_last_error());
	else if (io->bytes)
		post(ttcp, io->id);
	else
		conclude_reading(ttcp);
}

void ttcp_run(struct ttcp *ttcp)
{
	struct endpoint *endpoint = &ttcp->endpoint;
	bool watched = isatty(STDERR_FILENO);
	uint64_t shown;

	endpoint->attr.on_io = on_io;
	endpoint_open(endpoint);
	ttcp->began = shown = ibal_now();
	for (unsigned i = 0; i < ttcp->outstanding; i++)
		post(ttcp, i);
	while (!endpoint->ended || !ttcp->at_end) {
		endpoint_step(endpoint, watched ? PROGRESS_MS : -1);
		if (watched && ibal_now() - shown >= PROGRESS_MS * UINT64_C(1000000)) {
			shown = ibal_now();
			ttcp_show_progress(ttcp);
		}
	}
	ttcp->finished = ibal_now();
	if (shown != ttcp->began)
		fputs("\r\033[K", stderr);
	if (endpoint->status)
		fail(ttcp, "the transfer was cut: %s", endpoint->why);
}
