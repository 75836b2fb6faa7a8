/* Tasks, waiters and the dispatcher's own hand-overs. */
#include "al/core/class_ext.h"
#include "tests/explore/scenarios/stage.h"

#include <sys/eventfd.h>
#include <unistd.h>

static struct actor job, other;
static struct ibal_task *task;
static void (*task_body)(void);
static unsigned running, asked, served, resumed;
static int bell = -1;

static int teardown_job(void *state)
{
	require_eq(running, 0);
	if (resumed == 1)
		return ibal_obj_wait(state, -1, "a resume");
	if (bell >= 0)
		close(bell);
	return 0;
}

static const struct ibal_class job_class = { .name = "job",
					     .size = sizeof(struct ibal_task),
					     .teardown = teardown_job };

static void run_task(void *while_closing, unsigned reasons)
{
	eventfd_t count;

	require_ne(reasons, 0);
	require_eq(running++, 0);
	if (while_closing)
		actor_use(&job);
	else
		actor_enter(&job);
	if (bell >= 0)
		eventfd_read(bell, &count);
	while (served < asked)
		explore_post(&served);
	if (task_body)
		task_body();
	if (!while_closing)
		actor_leave(&job);
	running--;
}

static void create_job(unsigned flags)
{
	struct ibal_obj_attr attr = actor_attr(&job, NULL);
	void *state;

	require_ok(ibal_obj_new(&job_class, &stage.al.obj, 1, &attr, &state));
	task = state;
	ibal_task_init(task, state, flags, run_task, flags & IBAL_TASK_WHILE_CLOSING ? &job : NULL);
	require_ok(ibal_obj_commit(state, &job.obj));
}

static void watch_bell(void)
{
	bell = eventfd(0, EFD_NONBLOCK);
	require_ok(ibal_task_watch(task, bell, IBAL_TASK_READABLE));
}

static void ask(void)
{
	asked++;
	if (bell >= 0)
		eventfd_write(bell, 1);
	else
		ibal_task_defer(task);
}

static void ask_twice(void)
{
	ask();
	ask();
}

static void await_two(void)
{
	stage_await(&served, 2);
}

SCENARIO(no_request_to_a_task_is_lost_and_it_never_overlaps_itself, .preemptions = 2)
{
	stage_open(explore_choose(3), false);
	create_job(0);
	if (explore_choose(2))
		watch_bell();
	explore_race(ask_twice, await_two);
	stage_close();
}

static int count_teardown(void *state)
{
	(void)state;
	require_eq(running++, 0);
	explore_step();
	running--;
	return 0;
}

static void destroy_a_hooked_object(void)
{
	static const struct ibal_class cls = { .name = "hooked", .teardown = count_teardown };
	ibal_obj_t obj;
	void *state;

	require_ok(ibal_obj_new(&cls, &stage.al.obj, 1, NULL, &state));
	require_ok(ibal_obj_commit(state, &obj));
	require_ok(ibal_destroy_wait(obj, -1));
}

SCENARIO(slow_work_leaves_one_of_two_threads_free_and_none_of_it_is_lost, .preemptions = 0)
{
	stage_open(2, false);
	create_job(TASK_SLOW);
	explore_race(ask_twice, destroy_a_hooked_object);
	stage_await(&served, 2);
	stage_close();
}

static unsigned expired;

static void expire(void *arg, unsigned reasons)
{
	(void)arg;
	require_eq(reasons, IBAL_TASK_TIMER);
	require_eq(served, 1);
	explore_post(&expired);
}

static void answer_just_in_time(void)
{
	static struct ibal_task timer;

	ibal_task_init(&timer, task, 0, expire, NULL);
	ask();
	ibal_task_set_timer(&timer, 0);
	stage_await(&expired, 1);
}

SCENARIO(a_timer_never_beats_what_arrived_before_it_expired, .preemptions = 2)
{
	stage_open(explore_choose(3), false);
	create_job(0);
	watch_bell();
	explore_race(answer_just_in_time);
	stage_close();
}

static void ask_under_a_reference(void)
{
	ibal_task_set_timer(task, 1);
	ask();
	require_ok(ibal_put(job.obj));
}

static void destroy_job(void)
{
	actor_destroy(&job);
}

SCENARIO(a_task_against_a_destroy_runs_whole_or_not_at_all, .preemptions = 1, .timers_race = true)
{
	stage_open(2, false);
	create_job(explore_choose(2) ? IBAL_TASK_WHILE_CLOSING : 0);
	if (explore_choose(2))
		watch_bell();
	require_ok(ibal_tryget(job.obj, NULL));
	explore_race(ask_under_a_reference, destroy_job);
	stage_await(&job.destroyed, 1);
	stage_close();
}

SCENARIO(a_task_may_destroy_its_own_object, .preemptions = 1)
{
	stage_open_any(2);
	create_job(0);
	task_body = destroy_job;
	require_ok(ibal_tryget(job.obj, NULL));
	explore_race(ask_under_a_reference);
	stage_await(&job.destroyed, 1);
	stage_close();
}

static void await_other(void)
{
	actor_destroy(&other);
	explore_await(&other.destroyed, 1);
}

SCENARIO(a_callback_that_blocks_leaves_the_work_to_another_thread, .preemptions = 2)
{
	stage_open(2 + explore_choose(2), false);
	create_job(0);
	actor_create(&other, &stage.root, NULL);
	task_body = await_other;
	explore_race(ask);
	explore_await(&other.destroyed, 1);
	stage_close();
}

/* The dependent keeps the state in memory, as a caller of ibal_obj_resume() must. */
static void resume(void)
{
	resumed = 2;
	ibal_obj_resume(task);
	require_ok(ibal_put(other.obj));
}

SCENARIO(a_resume_against_a_waiting_teardown_is_not_lost, .preemptions = 2)
{
	stage_open(1, false);
	create_job(0);
	actor_create(&other, &stage.root, &job);
	require_ok(ibal_tryget(other.obj, NULL));
	resumed = 1;
	explore_race(destroy_job, resume);
	stage_await(&job.destroyed, 1);
	stage_close();
}

static void wait_for_job(void)
{
	require_ok(ibal_destroy_wait(job.obj, -1));
	require_eq(job.destroyed, 1);
}

static void wait_for_other(void)
{
	require_ok(ibal_destroy_wait(other.obj, -1));
	require_eq(other.destroyed, 1);
}

static void put_both(void)
{
	require_ok(ibal_put(job.obj));
	require_ok(ibal_put(other.obj));
}

SCENARIO(two_waiters_with_no_thread_hand_over_the_lead, .preemptions = 1)
{
	stage_open(0, false);
	create_job(0);
	actor_create(&other, &stage.root, NULL);
	require_ok(ibal_tryget(job.obj, NULL));
	require_ok(ibal_tryget(other.obj, NULL));
	explore_race(wait_for_job, wait_for_other, put_both);
	stage_close();
}

static void close_instance(void)
{
	require_ok(ibal_close(stage.al, -1));
	require_eq(stage.root.destroyed, 1);
}

static void progress_until_closed(void)
{
	int done;

	do
		done = ibal_progress(stage.al, -1);
	while (done >= 0);
	require_eq(done, -ESTALE);
}

SCENARIO(two_closers_and_a_progress_call_all_return, .preemptions = 0)
{
	stage_open_any(explore_choose(2));
	explore_race(progress_until_closed, close_instance, close_instance);
}
