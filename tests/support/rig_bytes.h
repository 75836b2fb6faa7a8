/*
 * The rig's check that a request which is called a success has moved its bytes, be it by its own
 * completion or by its silence. Only the rig's own files use this.
 *
 * It covers QPs that rig_join() joined, and memory that the rig allocated. Bytes that two requests
 * in flight both write, or a source that the test rewrites meanwhile, have no one right value and
 * are passed over; rig->transfers_checked counts the rest. Under ThreadSanitizer nothing is
 * checked, because the lock that this takes would hide the library's races.
 *
 * Except between linked soft QPs, a write is checked when a later read, atomic or message shows
 * that it has arrived. Until then the test must leave its target alone.
 */
#ifndef TESTS_SUPPORT_RIG_BYTES_H
#define TESTS_SUPPORT_RIG_BYTES_H

#include "tests/support/rig.h"

/* How much zeroed memory buffer->cells needs. */
size_t transfer_cells_size(size_t buffer_length);

/* Call these before the post. Each gives NULL for a QP that is not checked. */
struct transfer *transfer_of_send(struct end *end, const struct ibv_send_wr *wr);
struct transfer *transfer_of_recv(struct end *end, const struct ibv_recv_wr *wr);
void transfer_of_shared_recv(struct shared *shared, const struct ibv_recv_wr *wr);

/* The post was refused. */
void transfer_cancel(struct transfer *transfer);
/* wc is NULL for a send that was silent. */
void transfer_send_returned(struct transfer *transfer, const struct ibv_wc *wc);
/* transfer is NULL if the QP is on an SRQ, or if the test posted the receive by itself. */
void transfer_recv_returned(struct end *end, struct transfer *transfer, const struct ibv_wc *wc);

void transfers_join(struct end *a, struct end *b);
/* Before the rig's memory is freed, once all of its requests are back. */
void transfers_forget(struct rig *rig);

#endif
