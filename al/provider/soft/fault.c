/* Deciding which calls and requests fail, and making calls slow. */
#include <errno.h>

#include "al/provider/soft/parts.h"
#include "complib/clock.h"

/* SplitMix64. */
uint64_t ibal__soft_rng_next(uint64_t *rng)
{
	uint64_t value = *rng += UINT64_C(0x9e3779b97f4a7c15);

	value = (value ^ (value >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
	value = (value ^ (value >> 27)) * UINT64_C(0x94d049bb133111eb);
	return value ^ (value >> 31);
}

static bool by_chance(struct soft_faults *faults, uint64_t *rng)
{
	uint32_t one_in = load_relaxed(&faults->one_in);

	return one_in && ibal__soft_rng_next(rng) % one_in == 0;
}

static int by_plan(struct soft_plan *plan)
{
	if (!plan->times)
		return 0;
	if (plan->skip) {
		plan->skip--;
		return 0;
	}
	if (plan->times != IBAL_SOFT_FOREVER)
		plan->times--;
	return plan->error;
}

int ibal__soft_draw_fault(struct soft_dev *dev, enum ibal_soft_call call, uint64_t *rng)
{
	struct soft_faults *faults = &dev->faults;
	int err;

	/*
	 * Destroys succeed on a device that has gone: nobody would retry them, so a failure would
	 * leak.
	 */
	if (dev->gone)
		return call <= IBAL_SOFT_MODIFY ? -EIO : 0;
	pthread_mutex_lock(&faults->lock);
	err = by_plan(&faults->plans[call]);
	if (!err && call != IBAL_SOFT_POLL && by_chance(faults, rng ? rng : &faults->rng))
		err = call == IBAL_SOFT_DESTROY ? -EBUSY : -ENOMEM;
	pthread_mutex_unlock(&faults->lock);
	if (err)
		faults->count++;
	return err;
}

enum ibv_wc_status ibal__soft_draw_status(struct soft_qp *qp, enum soft_queue queue)
{
	static const enum ibv_wc_status likely_ones[][4] = {
		[SOFT_SENDS] = { IBV_WC_RETRY_EXC_ERR, IBV_WC_RNR_RETRY_EXC_ERR,
				 IBV_WC_REM_ACCESS_ERR, IBV_WC_LOC_PROT_ERR },
		[SOFT_RECVS] = { IBV_WC_LOC_LEN_ERR, IBV_WC_LOC_PROT_ERR, IBV_WC_LOC_QP_OP_ERR,
				 IBV_WC_GENERAL_ERR },
	};
	struct soft_planned_error *planned = &qp->planned_errors[queue];
	enum ibv_wc_status status;

	if (planned->nth && --planned->nth == 0)
		status = planned->status;
	else if (by_chance(&qp->dev->faults, &qp->rng))
		status = likely_ones[queue]
				    [ibal__soft_rng_next(&qp->rng) % ARRAY_SIZE(likely_ones[0])];
	else
		return IBV_WC_SUCCESS;
	qp->dev->faults.count++;
	return status;
}

void ibal__soft_slow_call(const struct soft_dev *dev)
{
	struct timespec end;

	if (likely(!dev->config.slow_us))
		return;
	end = clock_timespec(clock_now() + dev->config.slow_us * (NS_PER_MS / 1000));
	while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL) == EINTR)
		;
}
