// The core's callbacks, left by an exception, a longjmp, a fiber switch or a fork.
#include "tests/unwind/unwind.h"

#include <csetjmp>
#include <cstdlib>
#include <string>

#include <poll.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

unsigned progress_once(ibal_t al)
{
	pollfd entry = { ibal_fd(al), POLLIN, 0 };

	if (poll(&entry, 1, 10) != 1)
		return 0;
	return catches([al] { require_ge(ibal_progress(al, 0), 0); });
}

unsigned close_despite_exceptions(ibal_t al)
{
	unsigned caught = 0;

	while (catches([al] { require_ok(ibal_close(al, 5000 * (int)test_slowdown())); }))
		require_lt(++caught, 1000);
	return caught;
}

static ibal_t open_instance(const ibal_attr *attr = nullptr)
{
	ibal_t al;

	require_ok(ibal_open(attr, &al));
	return al;
}

static ibal_obj_t create(ibal_t al, void (*on_destroyed)(void *))
{
	ibal_obj_attr attr = {};
	ibal_obj_t obj;

	attr.on_destroyed = on_destroyed;
	require_ok(ibal_obj_create(al.obj, &attr, &obj));
	return obj;
}

static std::string calls;

// Each throws the first time that it is called.
static void note_and_throw(const char *call)
{
	const bool first = calls.find(call) == std::string::npos;

	calls += call;
	if (first)
		throw thrown();
}

static int throwing_teardown(void *)
{
	note_and_throw("teardown ");
	return 0;
}

static const ibal_class thrower = {
	"thrower",
	sizeof(ibal_task),
	[](void *) { note_and_throw("closing "); },
	throwing_teardown,
	[](void *) { note_and_throw("release "); },
	[](void *, ibal_dumper *) { note_and_throw("dump "); },
	nullptr,
};

static void *begin_thrower(ibal_t al)
{
	ibal_obj_attr attr = {};
	void *state;

	attr.on_closing = [](void *) { note_and_throw("on_close "); };
	attr.on_destroyed = [](void *) { note_and_throw("on_destroyed "); };
	require_ok(ibal_obj_new(&thrower, &al.obj, 1, &attr, &state));
	return state;
}

TEST(teardown_goes_on_after_each_exception_and_repeats_only_the_teardown_hook)
{
	const ibal_t al = open_instance();
	ibal_obj_t obj;

	require_ok(ibal_obj_commit(begin_thrower(al), &obj));
	require_ok(ibal_destroy(obj));
	require_eq(progress_until(al, [] { return calls.find("on_d") != std::string::npos; }), 5);
	require_eq(close_despite_exceptions(al), 0);
	require_streq(calls.c_str(), "closing on_close teardown teardown release on_destroyed ");
}

TEST(a_close_that_an_exception_cuts_short_can_be_repeated)
{
	ibal_attr attr = {};
	ibal_obj_t obj;

	attr.obj.on_destroyed = [](void *) { note_and_throw("instance "); };
	const ibal_t al = open_instance(&attr);

	require_ok(ibal_obj_commit(begin_thrower(al), &obj));
	require_eq(close_despite_exceptions(al), 6);
	require_eq(ibal_fd(al), -ESTALE);
}

TEST(an_abort_that_an_exception_cuts_short_is_finished_by_the_dispatcher)
{
	const ibal_t al = open_instance();

	require_eq(catches([al] { ibal_obj_abort(begin_thrower(al)); }), 1);
	require_eq(close_despite_exceptions(al), 2);
	require_streq(calls.c_str(), "closing teardown teardown release ");
}

TEST(a_task_and_a_dump_hook_that_have_thrown_run_again)
{
	const ibal_t al = open_instance();
	auto *task = static_cast<ibal_task *>(begin_thrower(al));
	FILE *sink = fopen("/dev/null", "w");
	ibal_obj_t obj;

	require(sink);
	ibal_task_init(
		task, task, 0, [](void *, unsigned) { note_and_throw("task "); }, nullptr);
	require_ok(ibal_obj_commit(task, &obj));
	for (unsigned throws : { 1U, 0U }) {
		ibal_task_defer(task);
		require_eq(progress_once(al), throws);
		require_eq(catches([=] { require_ok(ibal_dump(al.obj, IBAL_DUMP_TEXT, sink)); }),
			   throws);
	}
	require_streq(calls.c_str(), "task dump task dump ");
	fclose(sink);
	require_eq(close_despite_exceptions(al), 5);
}

// Later calls on the thread must neither follow a pointer into that stack nor keep silent.
static void require_calls_work_or_say_why(ibal_t left)
{
	const ibal_t al = open_instance();
	ibal_counters counters;

	require_ok(ibal_destroy(create(al, nullptr)));
	require_gt(ibal_progress(al, 0), 0);
	require_ok(ibal_get_counters(left, &counters));
	require_eq(ibal_progress(left, 0), -EDEADLK);
	require_contains(ibal_last_error(), "longjmp");
	require_eq(ibal_close(al, 0), -EDEADLK);
	require_contains(ibal_last_error(), "fiber");
}

static jmp_buf landing;

__attribute__((noinline)) static void overwrite_the_stack()
{
	volatile char bytes[64 << 10];

	for (volatile char &byte : bytes)
		byte = 0x5a;
}

TEST(after_a_longjmp_calls_work_or_say_what_happened)
{
	static const ibal_t al = open_instance();

	// NOLINTBEGIN(cert-err52-cpp): this is what is tested
	require_ok(ibal_destroy(create(al, [](void *) { longjmp(landing, 1); })));
	if (!setjmp(landing))
		test_fail("the callback returned, and progress gave %d", ibal_progress(al, 0));
	// NOLINTEND(cert-err52-cpp)
	overwrite_the_stack();
	require_calls_work_or_say_why(al);
}

enum {
	FIBER_STACK = 256 << 10
};

static struct fiber {
	ucontext_t context;
	ibal_t al;
	bool finished;
} fibers[2], *running;
static ucontext_t home;

static void resume(fiber *next)
{
	running = next;
	require_eq(swapcontext(&home, &next->context), 0);
}

static void yield_in_a_callback()
{
	const ibal_obj_t obj =
		create(running->al, [](void *) { swapcontext(&running->context, &home); });

	require_ok(ibal_destroy(obj));
	require_gt(ibal_progress(running->al, 0), 0);
	running->finished = true;
}

static void start(fiber *next)
{
	if (test_mode_is("asan"))
		test_skip("AddressSanitizer does not follow swapcontext()");
	next->al = open_instance();
	require_eq(getcontext(&next->context), 0);
	next->context.uc_stack.ss_sp = mmap(nullptr, FIBER_STACK, PROT_READ | PROT_WRITE,
					    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	next->context.uc_stack.ss_size = FIBER_STACK;
	next->context.uc_link = &home;
	makecontext(&next->context, yield_in_a_callback, 0);
	resume(next);
}

TEST(fibers_may_come_back_to_their_callbacks_in_any_order)
{
	for (fiber &each : fibers)
		start(&each);
	for (fiber &each : fibers) {
		require_eq(ibal_progress(each.al, 0), -EDEADLK);
		resume(&each);
		require(each.finished);
		require_eq(munmap(each.context.uc_stack.ss_sp, FIBER_STACK), 0);
		require_eq(ibal_progress(each.al, 0), 0);
	}
	for (const fiber &each : fibers)
		require_ok(ibal_close(each.al, -1));
}

TEST(after_a_fiber_is_dropped_in_a_callback_calls_work_or_say_what_happened)
{
	start(&fibers[0]);
	require_eq(mprotect(fibers[0].context.uc_stack.ss_sp, FIBER_STACK, PROT_NONE), 0);
	require_calls_work_or_say_why(fibers[0].al);
}

static pid_t child = -1;
static unsigned siblings_destroyed;

static void use_an_instance_of_its_own()
{
	const ibal_t al = open_instance();

	require_ok(ibal_destroy_wait(create(al, nullptr), -1));
	require_ok(ibal_close(al, -1));
}

TEST(a_timer_that_throws_ends_and_leaves_its_object_unpinned)
{
	const ibal_t al = open_instance();
	ibal_obj_t timer;

	require_ok(ibal_timer_start(
		al.obj, 0, [](ibal_obj_t, void *) -> int { throw thrown(); }, &timer));
	while (!progress_once(al))
		continue;
	require_eq(ibal_destroy(timer), -ESTALE);
	require_ok(ibal_close(al, -1));
}

static void fork_here(void *)
{
	child = fork();
	require_ge(child, 0);
	if (!child)
		use_an_instance_of_its_own();
}

TEST(a_child_forked_in_a_callback_is_in_none_and_may_return_without_harm_to_its_parent)
{
	const ibal_t al = open_instance();
	const ibal_obj_t forker = create(al, fork_here);
	int status;

	require_ok(ibal_destroy(forker));
	require_ok(ibal_destroy(create(al, [](void *) { siblings_destroyed++; })));
	status = ibal_destroy_wait(forker, -1);
	if (!child) {
		require_eq(status, -ESTALE);
		require_eq(siblings_destroyed, 0);
		use_an_instance_of_its_own();
		_exit(EXIT_SUCCESS);
	}
	require_eq(status, 0);
	require_eq(waitpid(child, &status, 0), child);
	require_eq(status, 0);
	require_ok(ibal_close(al, -1));
	require_eq(siblings_destroyed, 1);
}
