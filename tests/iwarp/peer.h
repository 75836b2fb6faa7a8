/*
 * A scripted iWARP peer: a plain TCP socket on loopback, which a test can make say anything. It
 * runs on the test's thread, and steps the rig whenever it has to wait.
 */
#ifndef TESTS_IWARP_PEER_H
#define TESTS_IWARP_PEER_H

#include <string.h>

#include "al/provider/soft/iwarp/rdmap.h"
#include "tests/contract/cm_rig.h"
#include "tests/support/fpdu.h"

#define PEER_DEPTH 16
/* What the peer's payloads consist of. Memory starts as zeros. */
#define PEER_BYTE 0x5a

struct peer {
	int fd;
	struct end *end; /* the QP that it talks to */
	struct rdmap_sequence sent, received;
	int error;   /* once input has ended: 0 for a FIN, or an errno */
	size_t size; /* of the hello or frame that was read last, which starts the input */
	size_t have;
	uint8_t input[MPA_FRAME_MAX];
	uint8_t frame[MPA_FRAME_MAX]; /* the one that was built last */
};

/* A rig on the soft device with this name, whatever the environment says. */
struct rig *soft_rig(const char *name);

/* These two make only the TCP connection. */
struct peer *peer_dial(const struct host *host);
struct peer *peer_called_by(struct end *end, const struct ibal_conn_attr *attr);
void peer_close(struct peer *peer);
void peer_reset(struct peer *peer);

/* Revision 2, where a request offers a Write as its RTR; and plain revision 1. */
struct mpa_hello enhanced_hello(enum mpa_kind kind);
struct mpa_hello plain_hello(enum mpa_kind kind);
/* Sends the request, has the QP accept it, and returns the reply. */
struct mpa_hello peer_request(struct peer *peer, struct host *host, struct end *end,
			      struct mpa_hello request);

/* These two finish the handshake: the QP connects to the peer, or accepts it. */
struct peer *peer_as_responder(struct end *end);
struct peer *peer_as_initiator(struct end *end);

/* Returns false if the connection breaks first. */
bool peer_write(struct peer *peer, const void *bytes, size_t size);
void peer_say_hello(struct peer *peer, struct mpa_hello hello);
/* Numbers the segment and builds it in peer->frame. Returns the size. */
size_t peer_build(struct peer *peer, struct rdmap_segment segment);
void peer_send(struct peer *peer, struct rdmap_segment segment);

/* Whole messages in one segment. */
struct rdmap_segment a_send(size_t length);
struct rdmap_segment a_tagged(enum rdmap_opcode opcode, uint32_t stag, uint64_t offset,
			      size_t length);
struct rdmap_segment a_write(const struct buffer *to, size_t offset, size_t length);
struct rdmap_segment a_read(const struct buffer *from, size_t offset, size_t length);
struct rdmap_segment an_add(const struct buffer *to, size_t offset, uint64_t amount);

/* These require what they read to be well-formed. It lasts until the next read. */
struct mpa_hello peer_hear_hello(struct peer *peer, enum mpa_kind kind);
/* 1: a frame was read; 0: none is whole yet; -1: the input has ended. */
int peer_poll(struct peer *peer, struct rdmap_segment *segment);
/* Waits. Returns false if the input has ended. */
bool peer_read(struct peer *peer, struct rdmap_segment *segment);
struct rdmap_segment peer_expect(struct peer *peer, enum rdmap_opcode opcode);
/* Requires that nothing more comes, and returns peer->error. */
int peer_expect_end(struct peer *peer);
/* Returns once the QP has acted on all that was sent, and requires that it has said nothing. */
void peer_sync(struct peer *peer);
/* Requires this Terminate, then a FIN, and that the QP ends with that status. Closes the peer. */
void peer_expect_terminate(struct peer *peer, enum iwarp_fault fault, int status);

/* Posts one signaled request for part of a buffer. remote may be NULL; else its start is meant. */
void post(struct end *end, enum ibv_wr_opcode opcode, struct ibv_sge sge,
	  const struct buffer *remote);
void post_recv(struct end *end, struct ibv_sge sge);

bool is_all(const void *bytes, size_t size, uint8_t value);
void require_untouched(const struct buffer *buffer);
void require_logged(struct rig *rig, const char *part);

#endif
