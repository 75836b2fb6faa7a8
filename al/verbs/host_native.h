/*
 * Native CQs and QPs that the application creates, in the create_native hook of their attributes.
 *
 * Each call stores any native that the library now owns, even if it then refuses it, so that the
 * object's teardown destroys it. They set the error text. If the hook throws, they abort the
 * object.
 */
#ifndef AL_VERBS_HOST_NATIVE_H
#define AL_VERBS_HOST_NATIVE_H

#include "al/verbs/qp.h"

int ibal__host_create_cq(struct cq *cq, const struct ibal_cq_attr *attr, int size);
/* *declined says that the hook itself returned NULL, so that other sizes are worth a try. */
int ibal__host_create_qp(struct qp *qp, const struct ibal_qp_attr *attr, struct ibv_pd *pd,
			 const struct ibv_qp_init_attr *init, bool *declined);

#endif
