/* What makes the adapter run: a thread that watches every doorbell record, or the program's calls.
 */
#include "tests/mlx5/model/model.h"

#include <pthread.h>
#include <signal.h>
#include <unistd.h>

/* In passes that found nothing to do. An idle adapter must leave the cores to the tests. */
enum {
	SPINS = 20,
	SHORT_NAPS = 200,
	SHORT_NAP_US = 20,
	LONG_NAP_US = 500
};

static pthread_t thread;
static pid_t thread_owner; /* the process in which the thread runs, or 0 */

static int run_all(void)
{
	int done = 0;

	for (struct object *obj = object_first(QP); obj; obj = LIST_NEXT(obj, link))
		done += qp_run((struct qp *)obj);
	for (struct object *obj = object_first(CQ); obj; obj = LIST_NEXT(obj, link))
		cq_run((struct cq *)obj);
	return done;
}

int model_step(void)
{
	int done;

	model_lock();
	done = run_all();
	model_unlock();
	return done;
}

int model_step_qp(uint32_t qp_num)
{
	struct qp *qp;
	int done;

	model_lock();
	qp = object_find(NULL, QP, qp_num);
	done = qp ? qp_run(qp) : 0;
	model_unlock();
	return done;
}

bool model_deliver(uint32_t qp_num, const void *bytes, uint32_t length)
{
	struct qp *qp;
	bool received;

	model_lock();
	qp = object_find(NULL, QP, qp_num);
	received = qp && qp_deliver(qp, bytes, length);
	model_unlock();
	return received;
}

static void *run_until_stopped(void *unused)
{
	model_lock();
	for (unsigned idle = 0; thread_owner && pthread_equal(thread, pthread_self());) {
		idle = run_all() ? 0 : MIN(idle + 1, SPINS + SHORT_NAPS);
		model_unlock();
		/* The mutex is not fair: unless this thread stands back, a command can starve. */
		if (model_lock_is_wanted() || idle > SPINS)
			usleep(idle < SPINS + SHORT_NAPS ? SHORT_NAP_US : LONG_NAP_US);
		model_lock();
	}
	model_unlock();
	return unused;
}

void adapter_start(void)
{
	const char *stepped = getenv("MODEL_STEPPED");
	sigset_t every, before;

	if (thread_owner == getpid() || (stepped && strcmp(stepped, "1") == 0))
		return;
	/* The program's signals must not land on a thread that it does not know of. */
	sigfillset(&every);
	pthread_sigmask(SIG_SETMASK, &every, &before);
	if (pthread_create(&thread, NULL, run_until_stopped, NULL) != 0)
		die("cannot start the adapter's thread");
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	thread_owner = getpid();
}

void adapter_stop_if_unused(void)
{
	pthread_t stopping;
	bool stop;

	model_lock();
	stopping = thread;
	stop = !object_first(CONTEXT) && thread_owner && thread_owner == getpid();
	if (stop)
		thread_owner = 0;
	model_unlock();
	if (stop)
		pthread_join(stopping, NULL);
}
