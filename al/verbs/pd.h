/* Protection domains. */
#ifndef AL_VERBS_PD_H
#define AL_VERBS_PD_H

#include "al/verbs/dev.h"

struct pd {
	struct dev *dev;
	struct ibv_pd *native;
	bool adopted;
};

extern const struct ibal_class ibal__pd_class;

#endif
