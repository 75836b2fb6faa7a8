/* The dispatcher when it is busy, late or large. */
#include "al/core/class_ext.h"
#include "al/core/pin.h"
#include "tests/unit/core_kit.h"

#include <fcntl.h>
#include <malloc.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

#define SLOW_US 2000 /* longer than the dispatcher's slice of time */

struct job {
	struct ibal_task task;
	int fd;
};

static const struct ibal_class job_class = { .name = "job", .size = sizeof(struct job) };
static ibal_t al;

static struct job *start_job(ibal_obj_t parent, unsigned flags, ibal_task_fn *fn)
{
	struct job *job;
	ibal_obj_t obj;
	void *state;

	require_ok(ibal_obj_new(&job_class, &parent, 1, NULL, &state));
	job = state;
	ibal_task_init(&job->task, job, flags, fn, job);
	require_ok(ibal_obj_commit(job, &obj));
	return job;
}

static ibal_obj_t create(const struct ibal_class *cls, ibal_obj_t parent)
{
	ibal_obj_t obj;
	void *state;

	require_ok(ibal_obj_new(cls, &parent, 1, NULL, &state));
	require_ok(ibal_obj_commit(state, &obj));
	return obj;
}

/* Teardown beside tasks. The tests count calls, so that the machine's load cannot sway them. */

static atomic_uint slow_calls, slow_now, most_at_once, busy_runs, churned;
static unsigned churn_per_run, calls_at_last_run, most_calls_between_runs;

static int slow_call(void *state)
{
	unsigned at_once = ++slow_now;

	(void)state;
	if (at_once > most_at_once)
		most_at_once = at_once;
	usleep(SLOW_US);
	slow_now--;
	slow_calls++;
	return 0;
}

static void slow_task(void *job, unsigned reasons)
{
	(void)reasons;
	slow_call(job);
}

static int quick_call(void *state)
{
	(void)state;
	return 0;
}

static void slow_closing(void *state)
{
	slow_call(state);
}

static const struct ibal_class slow_class = { .name = "slow",
					      .closing = slow_closing,
					      .teardown = slow_call };
static const struct ibal_class quick_class = { .name = "quick", .teardown = quick_call };
static const struct ibal_class *churn_class = &quick_class;

/* As a busy CQ's task does, with an MR for each I/O. */
static void stay_busy(void *arg, unsigned reasons)
{
	struct job *job = arg;
	unsigned calls = slow_calls;

	(void)reasons;
	most_calls_between_runs = max_u32(most_calls_between_runs, calls - calls_at_last_run);
	calls_at_last_run = calls;
	for (unsigned i = 0; i < churn_per_run; i++, churned++)
		require_ok(ibal_destroy(create(churn_class, al.obj)));
	busy_runs++;
	ibal_task_defer(&job->task);
}

static struct job *start_busy_job(void)
{
	struct job *job = start_job(al.obj, 0, stay_busy);

	ibal_task_defer(&job->task);
	return job;
}

static void end_job(struct job *job)
{
	require_ok(ibal_destroy_wait(ibal_obj_handle(job), -1));
}

static void start_slow_work(unsigned hooks, unsigned tasks)
{
	ibal_obj_t parent;

	require_ok(ibal_obj_create(al.obj, NULL, &parent));
	for (unsigned i = 0; i < hooks; i += 2)
		create(&slow_class, parent);
	require_ok(ibal_destroy(parent));
	for (unsigned i = 0; i < tasks; i++)
		ibal_task_defer(&start_job(al.obj, TASK_SLOW, slow_task)->task);
}

TEST(teardown_keeps_up_with_tasks_that_create_and_destroy)
{
	struct job *busy;

	al = kit_open_threads(0);
	churn_per_run = 1500; /* more than one pass can tear down */
	busy = start_busy_job();
	while (busy_runs < 20) {
		require_gt(ibal_progress(al, -1), 0);
		require_lt(kit_counters(al).closing, 6 * churn_per_run);
	}
	end_job(busy);
	kit_close(al);
}

static int resume_itself(void *state)
{
	if (busy_runs > 10)
		return 0;
	ibal_obj_resume(state);
	return ibal_obj_wait(state, -1, "a task");
}

TEST(teardown_that_is_behind_and_waits_for_a_task_does_not_hold_the_task_back)
{
	static const struct ibal_class waiting = { .name = "waiting", .teardown = resume_itself };
	struct job *busy;

	al = kit_open_threads(0);
	churn_class = &waiting;
	churn_per_run = 300;
	busy = start_busy_job();
	kit_await(al, &busy_runs, 11);
	end_job(busy);
	kit_close(al);
}

TEST(a_busy_task_runs_between_any_two_slow_calls)
{
	struct job *busy;

	al = kit_open_threads(0);
	busy = start_busy_job();
	start_slow_work(20, 20);
	kit_await(al, &slow_calls, 40);
	require_eq(most_calls_between_runs, 1);
	end_job(busy);
	kit_close(al);
}

TEST(quick_teardown_does_not_queue_behind_slow_teardown)
{
	struct job *busy;

	al = kit_open_threads(0);
	churn_per_run = 2;
	start_slow_work(60, 0);
	busy = start_busy_job();
	kit_await(al, &slow_calls, 30);
	require_gt(kit_counters(al).destroyed, slow_calls);
	require_eq(most_calls_between_runs, 1);
	end_job(busy);
	kit_close(al);
}

TEST(slow_calls_leave_one_dispatcher_thread_free)
{
	uint64_t start = ibal_now();

	al = kit_open_threads(3);
	start_slow_work(15, 15);
	kit_wait(&slow_calls, 30);
	/* A thread that is kept off its processor for long enough counts as blocked. */
	if (most_at_once > 2 && ibal_now() - start > 250 * NS_PER_MS)
		test_skip("the machine is too busy to tell a slow call from a blocked one");
	require_le(most_at_once, 2);
	kit_close(al);
}

static int await_slow_call(void *state)
{
	(void)state;
	busy_runs++;
	kit_wait(&slow_calls, 1);
	return 0;
}

TEST(a_hook_that_blocks_keeps_other_hooks_waiting_only_for_a_time)
{
	static const struct ibal_class blocking = { .name = "stuck", .teardown = await_slow_call };

	al = kit_open_threads(2);
	require_ok(ibal_destroy(create(&blocking, al.obj)));
	kit_wait(&busy_runs, 1);
	start_slow_work(2, 0);
	kit_close(al);
}

/* Timers in a loop that is late. */

static atomic_uint answers, expiries, answers_at_expiry;

/* What arrives reaches its class by way of further tasks, as a completion does. */
static void relay(void *arg, unsigned reasons)
{
	struct job *job = arg;
	eventfd_t count;

	if (reasons & IBAL_TASK_READABLE && !eventfd_read(job->fd, &count))
		ibal_task_defer(&job->task);
	answers += (reasons & IBAL_TASK_DEFERRED) != 0;
}

static void expire(void *job, unsigned reasons)
{
	(void)job;
	require_eq(reasons, IBAL_TASK_TIMER);
	answers_at_expiry = answers;
	expiries++;
}

TEST(an_expired_timer_waits_for_all_that_has_arrived)
{
	int fds[300];

	al = kit_open_threads(0);
	ibal_task_set_timer(&start_job(al.obj, 0, expire)->task, 0);
	for (size_t i = 0; i < ARRAY_SIZE(fds); i++) {
		struct job *job = start_job(al.obj, 0, relay);

		job->fd = fds[i] = eventfd(1, EFD_NONBLOCK);
		require_ok(ibal_task_watch(&job->task, job->fd, IBAL_TASK_READABLE));
	}
	kit_await(al, &expiries, 1);
	require_eq(answers_at_expiry, ARRAY_SIZE(fds));
	kit_close(al);
	for (size_t i = 0; i < ARRAY_SIZE(fds); i++)
		close(fds[i]);
}

TEST(a_timer_fires_beside_a_task_that_is_always_due)
{
	struct job *busy;

	al = kit_open();
	busy = start_busy_job();
	ibal_task_set_timer(&start_job(al.obj, 0, expire)->task, 1);
	kit_await(al, &expiries, 1);
	end_job(busy);
	kit_close(al);
}

static void await_expiry(void *job, unsigned reasons)
{
	(void)job;
	(void)reasons;
	ibal_task_set_timer(&start_job(al.obj, 0, expire)->task, 1);
	kit_wait(&expiries, 1);
}

TEST(a_timer_fires_while_another_thread_is_blocked_in_a_task)
{
	al = kit_open_threads(2);
	ibal_task_defer(&start_job(al.obj, 0, await_expiry)->task);
	kit_wait(&expiries, 1);
	require_lt(kit_counters(al).wakeups, 20);
	kit_close(al);
}

/* Bystanders. */

static void destroy_objects(unsigned count)
{
	ibal_obj_t obj;

	while (count--) {
		require_ok(ibal_obj_create(al.obj, NULL, &obj));
		require_ok(ibal_destroy_wait(obj, -1));
	}
}

static atomic_uint stage;

static void *pin_now_and_later(void *arg)
{
	const struct probe *probe = arg;

	require_ok(ibal_pin(probe->obj, NULL));
	require_ok(ibal_unpin(probe->obj));
	stage = 1;
	kit_wait(&stage, 2);
	require_ok(ibal_pin(probe->obj, NULL));
	stage = 3;
	kit_wait(&stage, 4);
	require_ok(ibal_unpin(probe->obj));
	return NULL;
}

static bool another_record_is_read(void)
{
	struct survey survey;

	require_ok(
		ibal__survey_begin(&survey, kit_attr().counted_pins ? PIN_FENCED : PIN_ASYMMETRIC));
	return survey.disturbs;
}

TEST(teardown_stops_reading_an_idle_threads_record_until_it_pins_again)
{
	struct probe probe = { 0 };
	pthread_t thread;

	al = kit_open_threads(0);
	probe_create(&probe, al.obj);
	thread = kit_spawn(pin_now_and_later, &probe);
	kit_wait(&stage, 1);
	require(another_record_is_read());
	destroy_objects(2 * SURVEYS_PER_SWEEP);
	require(!another_record_is_read());
	stage = 2;
	kit_wait(&stage, 3);
	destroy_objects(2 * SURVEYS_PER_SWEEP);
	require_eq(ibal_destroy_wait(probe.obj, 5), -ETIMEDOUT);
	require_eq(probe.closing, 0);
	stage = 4;
	kit_join(thread);
	kit_close(al);
}

static atomic_uint waiter_sleeps;

static long own_sleeps(void)
{
	struct rusage usage;

	require_eq(getrusage(RUSAGE_THREAD, &usage), 0);
	return usage.ru_nvcsw;
}

static void *wait_for(void *probe)
{
	long before = own_sleeps();

	require_ok(ibal_destroy_wait(((struct probe *)probe)->obj, -1));
	waiter_sleeps += (unsigned)(own_sleeps() - before);
	return NULL;
}

TEST(a_teardown_does_not_wake_those_who_wait_for_other_objects)
{
	static struct probe held[20];
	const unsigned teardowns = 50;
	pthread_t threads[ARRAY_SIZE(held)];

	if (test_mode_is("valgrind") || test_mode_is("qemu"))
		test_skip("this tool's own locks put threads to sleep");
	al = kit_open();
	for (size_t i = 0; i < ARRAY_SIZE(held); i++) {
		require_ok(ibal_tryget(probe_create(&held[i], al.obj), NULL));
		threads[i] = kit_spawn(wait_for, &held[i]);
		kit_wait(&held[i].closed, 1);
	}
	for (unsigned i = 0; i < teardowns; i++) {
		destroy_objects(1);
		usleep(1000);
	}
	for (size_t i = 0; i < ARRAY_SIZE(held); i++) {
		require_ok(ibal_put(held[i].obj));
		kit_join(threads[i]);
	}
	require_lt(waiter_sleeps, teardowns * ARRAY_SIZE(held) * 2 / 3);
	kit_close(al);
}

static size_t allocated(void)
{
	struct mallinfo2 info = mallinfo2();

	return info.uordblks + info.hblkhd;
}

TEST(watching_a_descriptor_takes_no_memory_for_its_number)
{
	int low = eventfd(0, 0), high = fcntl(low, F_DUPFD, 900);
	struct job *job;
	size_t before;

	if (!test_mode_is("check"))
		test_skip("this tool has an allocator of its own");
	al = kit_open_threads(0);
	job = start_job(al.obj, 0, relay);
	before = allocated();
	require_ok(ibal_task_watch(&job->task, high, IBAL_TASK_READABLE));
	require_eq(allocated(), before);
	kit_close(al);
	close(high);
	close(low);
}

static ibal_obj_t crowd[1000];
static unsigned dumped;

/* The dump has not reached the last of the crowd, so nothing keeps them from going. */
static void change_the_graph(void *state, struct ibal_dumper *dumper)
{
	(void)state;
	(void)dumper;
	create(&quick_class, al.obj);
	if (dumped++)
		return;
	for (size_t i = 0; i < ARRAY_SIZE(crowd); i += 2)
		require_ok(ibal_destroy(crowd[i]));
	for (int tries = 0; kit_counters(al).destroyed < ARRAY_SIZE(crowd) / 4; tries++) {
		require_lt(tries, 10000);
		usleep(1000);
	}
}

TEST(a_dump_holds_only_a_few_objects_and_shows_once_each_that_outlasts_it)
{
	static const struct ibal_class cls = { .name = "member", .dump = change_the_graph };
	ibal_obj_t parents[2];
	char *text, title[64];

	al = kit_open_threads(1);
	parents[0] = create(&quick_class, al.obj);
	parents[1] = create(&quick_class, al.obj);
	for (size_t i = 0; i < ARRAY_SIZE(crowd); i++) {
		void *state;

		require_ok(ibal_obj_new(&cls, parents, 2, NULL, &state));
		require_ok(ibal_obj_commit(state, &crowd[i]));
	}
	text = kit_dump(al.obj, IBAL_DUMP_TEXT);
	for (size_t i = 1; i < ARRAY_SIZE(crowd); i += 2) {
		const char *line;

		snprintf(title, sizeof(title), "member %#jx ", (uintmax_t)crowd[i]);
		line = strstr(text, title);
		require(line && !strstr(line + 1, title));
	}
	free(text);
	kit_close(al);
}
