#ifndef TESTS_EXPLORE_SCENARIOS_SRQ_MODE_H
#define TESTS_EXPLORE_SCENARIOS_SRQ_MODE_H

#include <ibal/verbs.h>

/*
 * Most adapters cannot lose a buffer as the soft device can, so their posts skip the SRQ's lock.
 * This gives a new soft SRQ that path.
 */
void srq_post_as_on_adapters(ibal_srq_t srq);

#endif
