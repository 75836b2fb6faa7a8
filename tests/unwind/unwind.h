/* What the tests of leaving a callback other than by returning share. They are in C++. */
#ifndef TESTS_UNWIND_UNWIND_H
#define TESTS_UNWIND_UNWIND_H

#include <cerrno>

#include <ibal/class.h>

extern "C" {
#include "tests/support/test.h"
}

#define require_ok(call) require_msg((call) == 0, "%s: %s", #call, ibal_last_error())

struct thrown {
};

/* Returns how many exceptions came out of a call: 0 or 1. */
template <typename call_type> unsigned catches(call_type call)
{
	try {
		call();
	} catch (const thrown &) {
		return 1;
	}
	return 0;
}

/* Drives the instance as a host's loop would, so that a lost wake-up shows. */
unsigned progress_once(ibal_t al);
unsigned close_despite_exceptions(ibal_t al);

template <typename test_type> unsigned progress_until(ibal_t al, test_type done)
{
	const uint64_t deadline = ibal_now() + UINT64_C(5000000000) * test_slowdown();
	unsigned caught = 0;

	while (!done()) {
		require_msg(ibal_now() < deadline, "nothing comes after %u exceptions", caught);
		caught += progress_once(al);
	}
	return caught;
}

#endif
