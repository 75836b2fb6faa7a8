/* What several files of the contract suite need beyond the rig. */
#ifndef TESTS_CONTRACT_COMMON_H
#define TESTS_CONTRACT_COMMON_H

#include "tests/support/rig.h"

#include <stdlib.h>
#include <string.h>

/* Runs a check once for each CQ mode, on a fresh rig whose own queue is in that mode. */
void in_every_cq_mode(void (*check)(struct rig *rig));
/* Likewise for the two modes that call on_completion. */
void in_both_handler_modes(void (*check)(struct rig *rig));

/* Each has the rig link its pairs if need be, and skips the test if that does not help. */
void need_linking(struct rig *rig);
void need_waiting_sends(struct rig *rig);

/* A signaled request that points at sge. remote, if not NULL, is its target. */
struct ibv_send_wr make_send(enum ibv_wr_opcode opcode, struct ibv_sge *sge,
			     const struct buffer *remote);
/* Posts one request on a send queue that is empty, and returns its completion. */
struct ibv_wc perform(struct end *end, const struct ibv_send_wr *wr);
/* Posts a receive of part of a buffer. */
void recv_into(struct end *end, const struct buffer *buffer, size_t offset, size_t length);
void post_recvs(struct end *end, size_t count);
void post_sends(struct end *end, size_t count);
/* Moves a QP to the error state. */
void fail_qp(struct end *end);

/* No byte of the pattern is zero. */
void fill(uint8_t *bytes, size_t length, unsigned seed);
bool is_zero(const uint8_t *bytes, size_t length);

struct ibal_cq_counters cq_counters(const struct queue *queue);
struct ibal_qp_counters qp_counters(const struct end *end);
struct ibal_cq_info cq_info(const struct queue *queue);
struct ibal_qp_info qp_info(const struct end *end);
/* What a retry_count of 7 becomes: on rxe, where 7 has no limit, 6. */
int most_retries(const struct rig *rig);
/* How many times the log has this text. */
unsigned count_logged(struct rig *rig, const char *part);
/* How many objects the instance holds. */
uint64_t population(const struct rig *rig);

#endif
