/* The hook at the start of a dispatcher thread, and changes of the log level. */
#include "al/core/class_ext.h"
#include "tests/unit/core_kit.h"

#define THREADS 4

struct starts {
	ibal_t al;
	atomic_uint count, seen, release, closing;
};

static _Thread_local bool prepared;

static void prepare(unsigned index, void *context)
{
	struct starts *starts = context;

	require(!prepared);
	prepared = true;
	require_eq(ibal_close(starts->al, 0), -EDEADLK);
	starts->seen |= 1U << index;
	starts->count++;
	if (!index)
		kit_wait(&starts->release, 1);
}

static void note_closing(void *context)
{
	struct starts *starts = context;

	require(prepared);
	starts->closing = 1;
}

static void open_with_hook(struct starts *starts, unsigned threads)
{
	const struct ibal_attr attr = {
		.obj = { .context = starts, .on_closing = note_closing },
		.threads = threads,
		.on_thread_start = prepare,
	};

	require_ok(ibal_open(&attr, &starts->al));
}

TEST(every_thread_runs_its_hook_first_even_if_the_instance_is_closed_at_once)
{
	for (int i = 0; i < 20; i++) {
		struct starts starts = { .release = 1 };

		open_with_hook(&starts, THREADS);
		require_ok(ibal_close(starts.al, -1));
		require_eq(starts.count, THREADS);
		require_eq(starts.seen, (1U << THREADS) - 1);
	}
}

TEST(an_instances_on_closing_waits_for_the_hooks_of_its_threads)
{
	struct starts starts = { 0 };

	open_with_hook(&starts, 2);
	kit_wait(&starts.count, 2);
	require_eq(ibal_close(starts.al, 10), -ETIMEDOUT);
	require_contains(ibal_last_error(), "a callback");
	require_eq(starts.closing, 0);
	starts.release = 1;
	require_ok(ibal_close(starts.al, -1));
	require_eq(starts.closing, 1);
}

struct talker {
	struct log_follower follower;
	bool traced;
};

static void follow(void *state)
{
	struct talker *talker = state;

	talker->traced = ibal_log_enabled(talker, IBAL_LOG_TRACE);
}

static void count_line(enum ibal_log_level level, const char *line, void *context)
{
	(void)level;
	(void)line;
	++*(unsigned *)context;
}

TEST(a_new_log_level_applies_at_once_and_reaches_its_followers)
{
	static const struct ibal_class cls = { .name = "talker", .size = sizeof(struct talker) };
	unsigned lines = 0;
	ibal_t al = kit_open_attr(&(struct ibal_attr){
		.obj.context = &lines, .log_level = IBAL_LOG_TRACE, .on_log = count_line });
	struct talker *talker;
	void *state;

	require_ok(ibal_obj_new(&cls, &al.obj, 1, NULL, &state));
	talker = state;
	ibal__log_follow(&talker->follower, talker, follow);
	require(talker->traced);
	for (enum ibal_log_level level = IBAL_LOG_ERROR; level <= IBAL_LOG_TRACE; level++) {
		lines = 0;
		require_ok(ibal_set_log_level(al, level));
		ibal_log(talker, IBAL_LOG_ERROR, "one");
		ibal_log(talker, IBAL_LOG_INFO, "two");
		ibal_log(talker, IBAL_LOG_TRACE, "three");
		require_eq(lines, level + 1);
		require_eq(talker->traced, level == IBAL_LOG_TRACE);
	}

	require_eq(ibal_set_log_level(al, IBAL_LOG_TRACE + 1), -EINVAL);
	require_eq(ibal_set_log_level((ibal_t){ ibal_obj_handle(talker) }, IBAL_LOG_INFO), -EBADF);
	require(ibal_log_enabled(talker, IBAL_LOG_TRACE));

	ibal__log_unfollow(&talker->follower);
	require_ok(ibal_destroy(al.obj));
	require_ok(ibal_set_log_level(al, IBAL_LOG_ERROR));
	require(talker->traced);
	ibal_obj_abort(talker);
	kit_close(al);
	require_eq(ibal_set_log_level(al, IBAL_LOG_INFO), -ESTALE);
}
