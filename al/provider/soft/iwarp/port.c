/* Listening, and a peer's MPA request until it is accepted or rejected. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "al/core/class_ext.h"
#include "al/provider/soft/iwarp/conn.h"
#include "al/provider/soft/iwarp/tcp.h"

int ibal__iwarp_listen(struct cm_port *port, int backlog)
{
	/*
	 * Connections that al/cm has no room for wait in the kernel's backlog. If that overflows,
	 * their SYNs are dropped, which delays each by a second or more, so ask for the system's
	 * maximum.
	 */
	int fd = ibal__tcp_listen(&port->address, backlog > SOMAXCONN ? backlog : SOMAXCONN);

	if (fd < 0)
		return ibal_set_error(fd, "the soft device cannot listen on %s: %s",
				      ibal__address_text(&port->address).text, ibal__strerror(fd));
	port->fd = fd;
	return 0;
}

void ibal__iwarp_unlisten(struct cm_port *port)
{
	ibal__tcp_close(port->fd);
}

/* accept(2) passes on the network errors of the connection that it was about to return. */
static bool is_peer_error(int err)
{
	return err == -ECONNABORTED || err == -EPROTO || err == -ENETDOWN || err == -ENETUNREACH ||
	       err == -EHOSTDOWN || err == -EHOSTUNREACH || err == -ENONET;
}

int ibal__iwarp_take(struct cm_port *port, struct cm_request *request)
{
	int fd = ibal__tcp_accept(port->fd, &request->peer);

	if (fd < 0)
		return is_peer_error(fd) ? -ECONNABORTED : fd;
	request->private = calloc(1, sizeof(struct iwarp_request));
	if (!request->private) {
		ibal__tcp_reset(fd);
		return -ENOMEM;
	}
	request->fd = fd;
	request->local = ibal__tcp_local_address(fd);
	request->port = SOFT_PORT;
	return 0;
}

/* Nothing has been sent on this socket yet, so it has room for the whole reply. */
static void send_refusal(const struct cm_request *request, const void *data, size_t length)
{
	const struct iwarp_request *state = request->private;
	struct mpa_terms terms = { 0 };
	struct mpa_hello reply = ibal__mpa_answer(&state->hello, &terms);
	uint8_t bytes[MPA_HELLO_MAX];

	reply.reject = true;
	reply.private_data = data;
	reply.private_data_len = length;
	tcp_send(request->fd, bytes, ibal__mpa_hello_build(bytes, &reply));
}

/* Reads nothing past the MPA request, leaving any further bytes for the connection. */
int ibal__iwarp_read_request(struct cm_request *request)
{
	struct iwarp_request *state = request->private;
	size_t missing;

	for (;;) {
		ssize_t got;

		if (ibal__mpa_hello_parse(state->bytes, state->have, MPA_REQUEST, &state->hello,
					  &missing))
			return -EPROTO;
		if (!missing)
			break;
		got = tcp_recv(request->fd, state->bytes + state->have, missing);
		if (got <= 0)
			return got ? (int)got : -ECONNRESET;
		state->have += (size_t)got;
	}
	if (state->hello.markers) {
		send_refusal(request, NULL, 0);
		return -EPROTONOSUPPORT;
	}
	request->data.length = state->hello.private_data_len;
	memcpy(request->data.bytes, state->hello.private_data, request->data.length);
	return 0;
}

void ibal__iwarp_drop(struct cm_request *request)
{
	/* Closing with unread input would send a reset, which could overtake a rejection. */
	ibal__tcp_discard(request->fd);
	ibal__tcp_close(request->fd);
	free(request->private);
}

void ibal__iwarp_reject(struct cm_request *request, const struct cm_data *data)
{
	send_refusal(request, data ? data->bytes : NULL, data ? data->length : 0);
	ibal__iwarp_drop(request);
}
