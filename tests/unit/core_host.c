/* Promise 7: a guest in someone else's process. */
#include "al/core/slot.h"
#include "tests/support/process.h"
#include "tests/unit/core_kit.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>

static void require_on_thread(struct probe *probe)
{
	require(pthread_equal(pthread_self(), *(pthread_t *)probe->arg));
}

TEST(with_no_thread_callbacks_run_only_in_the_calls_of_their_own_instance)
{
	unsigned threads = process_threads();
	ibal_t al = kit_open_threads(0), other = kit_open_threads(0);
	pthread_t self = pthread_self();
	struct probe probe = { .when_closing = require_on_thread, .arg = &self };

	require_ok(ibal_destroy(probe_create(&probe, al.obj)));
	require_eq(ibal_progress(other, 5), 0);
	kit_close(other);
	require_eq(probe.closing, 0);
	require_eq(process_threads(), threads);
	require_gt(ibal_progress(al, 0), 0);
	kit_await(al, &probe.destroyed, 1);
	kit_close(al);
}

static void *destroy_it(void *arg)
{
	require_ok(ibal_destroy(((struct probe *)arg)->obj));
	return NULL;
}

static void require_work_then_quiet(ibal_t al)
{
	require(kit_readable(ibal_fd(al), 0));
	require(kit_readable(ibal_fd(al), 0));
	for (int i = 0; i < 10 && kit_readable(ibal_fd(al), 0); i++)
		require_ge(ibal_progress(al, 0), 0);
	require(!kit_readable(ibal_fd(al), 0));
	require_eq(ibal_progress(al, 0), 0);
}

TEST(the_descriptor_is_readable_just_while_there_is_work)
{
	ibal_t al = kit_open_threads(0);
	struct probe probe = { 0 };
	struct pinner pinner;

	require(fcntl(ibal_fd(al), F_GETFD) & FD_CLOEXEC);
	require_ok(ibal_tryget(probe_create(&probe, al.obj), NULL));
	pinner_start(&pinner, probe.obj);
	require(!kit_readable(ibal_fd(al), 0));
	kit_join(kit_spawn(destroy_it, &probe));
	require_work_then_quiet(al);
	require_eq(probe.closing, 0);
	pinner_stop(&pinner);
	require_work_then_quiet(al);
	require(probe.closed && !probe.destroying);
	require_ok(ibal_put(probe.obj));
	require_work_then_quiet(al);
	require_ne(probe.destroyed, 0);
	kit_close(al);
}

TEST(progress_does_bounded_work_and_the_descriptor_tells_of_the_rest)
{
	const uint64_t count = 5000;
	ibal_t al = kit_open_threads(0);
	ibal_obj_t parent, child;

	require_ok(ibal_obj_create(al.obj, NULL, &parent));
	for (uint64_t i = 1; i < count; i++)
		require_ok(ibal_obj_create(parent, NULL, &child));
	require_ok(ibal_destroy(parent));
	require_gt(ibal_progress(al, 0), 0);
	require_lt(kit_counters(al).destroyed, count / 2);
	while (kit_counters(al).destroyed < count) {
		require(kit_readable(ibal_fd(al), 0));
		require_gt(ibal_progress(al, 0), 0);
	}
	kit_close(al);
}

static void *destroy_it_later(void *arg)
{
	usleep(5000);
	return destroy_it(arg);
}

TEST(progress_sleeps_until_its_timeout_or_until_there_is_work)
{
	ibal_t al = kit_open_threads(0);
	uint64_t start = ibal_now();
	struct probe probe = { 0 };
	pthread_t thread;

	require_eq(ibal_progress(al, 20), 0);
	require_ge(ibal_now() - start, 20 * NS_PER_MS);
	probe_create(&probe, al.obj);
	thread = kit_spawn(destroy_it_later, &probe);
	require_gt(ibal_progress(al, -1), 0);
	kit_join(thread);
	kit_close(al);
}

static void *progress_once(void *arg)
{
	struct probe *probe = arg;

	require_eq(ibal_progress((ibal_t){ probe->obj }, 0), 0);
	probe->closed = 1;
	return NULL;
}

/* A host with an instance for each core calls it in a tight loop on all of them. */
TEST(progress_does_not_take_the_lock_that_instances_share)
{
	ibal_t al = kit_open_threads(0);
	struct probe probe = { .obj = al.obj };
	pthread_t thread;

	ibal__slots_lock();
	thread = kit_spawn(progress_once, &probe);
	kit_wait(&probe.closed, 1);
	ibal__slots_unlock();
	kit_join(thread);
	kit_close(al);
}

TEST(an_idle_instance_never_wakes_even_with_a_held_object_closing)
{
	ibal_t al = kit_open_threads(3);
	struct probe live = { 0 }, held = { 0 }, pinned = { 0 };
	struct ibal_counters before, after;
	int tries = 0;

	probe_create(&live, al.obj);
	require_ok(ibal_tryget(probe_create(&held, al.obj), NULL));
	require_ok(ibal_pin(probe_create(&pinned, al.obj), NULL));
	require_ok(ibal_destroy(pinned.obj));
	require_ok(ibal_destroy(held.obj));
	kit_wait(&held.closed, 1);
	/*
	 * The threads may still be on their way to sleep; one that ticks never gives a quiet spell.
	 */
	do {
		require_lt(tries++, 10);
		before = kit_counters(al);
		require_ok(ibal_pin(live.obj, NULL));
		require_ok(ibal_unpin(live.obj));
		require_ok(ibal_tryget(live.obj, NULL));
		require_ok(ibal_put(live.obj));
		usleep(150000);
		after = kit_counters(al);
	} while (memcmp(&before, &after, sizeof(before)) != 0);
	require_ok(ibal_unpin(pinned.obj));
	require_ok(ibal_put(held.obj));
	kit_close(al);
}

static void require_signals_blocked(struct probe *probe)
{
	sigset_t mask;

	(void)probe;
	pthread_sigmask(SIG_SETMASK, NULL, &mask);
	require(sigismember(&mask, SIGINT) && sigismember(&mask, SIGUSR1));
}

TEST(dispatcher_threads_take_none_of_the_hosts_signals)
{
	ibal_t al = kit_open_threads(2);
	struct probe probe = { .when_closing = require_signals_blocked };
	sigset_t mask;

	pthread_sigmask(SIG_SETMASK, NULL, &mask);
	require(!sigismember(&mask, SIGUSR1));
	require_ok(ibal_destroy(probe_create(&probe, al.obj)));
	kit_wait(&probe.destroyed, 1);
	kit_close(al);
}

static atomic_uint signals;

static void count_signal(int number)
{
	(void)number;
	signals++;
}

static void *wait_without_limit(void *arg)
{
	require_ok(ibal_destroy_wait(((struct probe *)arg)->obj, -1));
	return NULL;
}

TEST(a_signal_does_not_end_a_wait)
{
	struct sigaction action = { .sa_handler = count_signal };
	ibal_t al = kit_open();
	struct probe probe = { 0 };
	pthread_t thread;

	require_eq(sigaction(SIGUSR1, &action, NULL), 0);
	require_ok(ibal_tryget(probe_create(&probe, al.obj), NULL));
	thread = kit_spawn(wait_without_limit, &probe);
	kit_wait(&probe.closed, 1);
	for (int i = 0; i < 5; i++) {
		usleep(1000);
		require_eq(pthread_kill(thread, SIGUSR1), 0);
	}
	require_ok(ibal_put(probe.obj));
	kit_join(thread);
	require_gt(signals, 0);
	kit_close(al);
}

TEST(an_open_that_runs_out_of_descriptors_says_so_and_leaves_nothing)
{
	unsigned before = process_descriptors();
	struct ibal_attr attr = kit_attr();
	struct probe root = { 0 };
	struct rlimit old, limit;
	int lowest = dup(0), err;
	ibal_t al;

	close(lowest);
	attr.obj = probe_attr(&root);
	require_eq(getrlimit(RLIMIT_NOFILE, &old), 0);
	limit = (struct rlimit){ (rlim_t)lowest, old.rlim_max };
	do {
		require_eq(setrlimit(RLIMIT_NOFILE, &limit), 0);
		err = ibal_open(&attr, &al);
		require_eq(setrlimit(RLIMIT_NOFILE, &old), 0);
		require(!err || strstr(ibal_last_error(), "open files"));
		require(!err || process_descriptors() == before);
		limit.rlim_cur++;
	} while (err == -EMFILE);
	require_ok(err);
	require_gt(limit.rlim_cur, lowest + 1);
	require_eq(root.closing, 0);
	kit_close(al);
}
