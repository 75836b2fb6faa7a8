/* Shared receive queues. */
#ifndef AL_VERBS_SRQ_H
#define AL_VERBS_SRQ_H

#include "al/verbs/pd.h"
#include "al/verbs/shared_queue.h"
#include "al/verbs/supplier.h"

struct srq {
	struct shared_queue shared;
	struct ibv_srq *native;
	struct pd *pd;
	struct target target;
	struct log_follower log_follower;
	struct inbox inbox;
	struct ibal_task task;
	ibal_reclaim_fn *on_reclaim;
	struct supplier supplier;
	ibal_event_fn *on_event;
};

extern const struct ibal_class ibal__srq_class;

#endif
