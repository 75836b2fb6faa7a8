/* Address handles. */
#ifndef AL_VERBS_AH_H
#define AL_VERBS_AH_H

#include "al/verbs/keys.h"
#include "al/verbs/pd.h"

struct ah {
	struct pd *pd;
	struct ibal_ah_info info;
	struct key_wait sends;
};

extern const struct ibal_class ibal__ah_class;

/*
 * A work request refers to an AH by its handle, and the post substitutes the native pointer. A
 * native's address could be reused by a later AH, but no handle is issued twice.
 */
static inline ibal_obj_t ah_named_by(const struct ibv_send_wr *wr)
{
	return (uintptr_t)wr->wr.ud.ah;
}

/* Its key in the table of keys.h, which no lkey can equal. */
static inline uint64_t ah_key(ibal_obj_t handle)
{
	return handle | UINT64_C(1) << 63;
}

/* Creates an AH from all of info but the native. */
int ibal__ah_create(ibal_pd_t pd, const struct ibal_obj_attr *attr, const struct ibal_ah_info *info,
		    ibal_ah_t *handle);

#endif
