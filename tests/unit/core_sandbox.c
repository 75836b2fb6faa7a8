/* Teardown where a seccomp filter refuses membarrier(), from the start or after the open. */
#include "al/core/class_ext.h"
#include "al/verbs/biased_lock.h"
#include "tests/unit/core_kit.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

/* The first 32 bits of a call's third argument, on a little-endian machine. */
#define THIRD_ARGUMENT offsetof(struct seccomp_data, args[2])

/* As a container's profile might, for this thread and those that it starts. */
static void refuse(unsigned call)
{
	struct sock_filter filter[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 3),
		/* Threads and malloc() need mprotect(), but never to make a page read-only. */
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, THIRD_ARGUMENT),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, PROT_READ, 0, call == SYS_mprotect),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog program = { ARRAY_SIZE(filter), filter };

	if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
	    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program))
		test_skip("cannot install a seccomp filter: %s", strerror(errno));
}

static void require_pin_holds(ibal_t al, struct probe *probe, struct pinner *pinner)
{
	require_eq(ibal_destroy_wait(probe->obj, 10), -ETIMEDOUT);
	require_contains(ibal_last_error(), "1 pin");
	require_eq(probe->closing, 0);
	pinner_stop(pinner);
	kit_await(al, &probe->destroyed, 1);
}

TEST(where_membarrier_is_refused_pins_need_no_barrier)
{
	struct probe probe = { 0 };
	struct pinner pinner;
	ibal_t al;

	refuse(SYS_membarrier);
	al = kit_open();
	pinner_start(&pinner, probe_create(&probe, al.obj));
	require_pin_holds(al, &probe, &pinner);
	require_eq(kit_counters(al).barriers, 0);
	kit_close(al);
}

static void require_teardown_finishes(bool without_mprotect)
{
	ibal_t al = kit_open_attr(&(struct ibal_attr){ 0 });
	struct probe probe = { 0 };
	struct pinner pinner;
	cpu_set_t before, after;

	pinner_start(&pinner, probe_create(&probe, al.obj));
	require_eq(sched_getaffinity(0, sizeof(before), &before), 0);
	refuse(SYS_membarrier);
	if (without_mprotect)
		refuse(SYS_mprotect);
	require_pin_holds(al, &probe, &pinner);
	require_gt(kit_counters(al).barriers, 0);
	require_eq(sched_getaffinity(0, sizeof(after), &after), 0);
	require(CPU_EQUAL(&before, &after));
	kit_close(al);
}

TEST(with_membarrier_refused_after_the_open_pins_hold_and_teardown_finishes)
{
	require_teardown_finishes(false);
}

TEST(with_membarrier_and_mprotect_refused_after_the_open_teardown_finishes)
{
	require_teardown_finishes(true);
}

static const struct ibal_class handshake = { .name = "handshake" };

static void *need_a_barrier_and_have_none(void *state)
{
	refuse(SYS_membarrier);
	refuse(SYS_mprotect);
	refuse(SYS_sched_setaffinity);
	require(ibal__fences_are_asymmetric(state));
	require_eq(ibal__fence_all_threads(state), -EPERM);
	return NULL;
}

static void *wait_without_any_barrier(void *arg)
{
	struct probe *probe = arg;
	void *state;

	require_ok(ibal_obj_new(&handshake, &probe->obj, 1, NULL, &state));
	need_a_barrier_and_have_none(state);
	ibal_obj_abort(state);
	require_eq(ibal_destroy_wait(probe->obj, 10), -ETIMEDOUT);
	require_contains(ibal_last_error(), "counted_pins");
	require_eq(probe->closing, 0);
	return NULL;
}

TEST(with_membarrier_and_its_substitutes_refused_teardown_says_why_and_is_retried)
{
	ibal_t al = kit_open_attr(&(struct ibal_attr){ 0 });
	struct probe probe = { 0 };

	require_ok(ibal_pin(probe_create(&probe, al.obj), NULL));
	require_ok(ibal_unpin(probe.obj));
	kit_join(kit_spawn(wait_without_any_barrier, &probe));
	kit_await(al, &probe.destroyed, 1);
	kit_close(al);
}

/* A new thread can have the id of a dead one, and with it a bias that it never earned. */
TEST(with_membarrier_refused_a_thread_that_has_only_taken_a_biased_lock_still_needs_it)
{
	ibal_t al = kit_open_attr(&(struct ibal_attr){ 0 });
	struct biased_lock lock = { 0 };
	void *state;

	require_ok(ibal_obj_new(&handshake, &al.obj, 1, NULL, &state));
	ibal__biased_lock_init(&lock, state, false);
	biased_unlock(ibal__biased_lock_briefly(&lock));
	kit_join(kit_spawn(need_a_barrier_and_have_none, state));
	ibal_obj_abort(state);
	kit_close(al);
}
