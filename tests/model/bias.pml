/*
 * The biased lock. Each thread takes it any number of times, by a look at the owner, by a memo or
 * the plain way, and may be given the bias whenever it holds the plain lock. Its plain stores wait
 * in a buffer until an atomic update or a revoker's barrier drains it. A revoker that waits for
 * ever is an invalid end state.
 *
 * Stands for: biased_lock_try bias_enter biased_unlock ibal__biased_lock_slow
 * Stands for: revoke_bias grant_bias shortcut_recall
 */
#include "mistake.pml"

#define NO_BARRIER		1 /* assertion: a revoker reads the flag without membarrier() */
#define NO_WAIT			2 /* assertion: a revoker does not wait for the flag */
#define BARRIER_FIRST		3 /* assertion: the barrier comes before the owner is cleared */
#define LOOK_BEFORE_RAISE	4 /* assertion: the owner looks, and then raises its flag */
#define ONE_FLAG		5 /* assertion: a former owner lowers the flag of the present one */
#define RELAXED_UNLOCK		6 /* assertion: the flag may drop before the work is visible */
#define FLAG_LEFT_UP		7 /* end state: one who has lost the bias does not lower its flag */
#define GRANT_AFTER_UNLOCK	8 /* assertion: the bias is given outside the plain lock */

#ifndef THREADS
#define THREADS 3
#endif

mtype = { RAISE, LOWER, GRANT, RELEASE, WORK };

byte owner; /* a thread plus 1, or 0 */
bool flag[THREADS], plain;
chan buffer[THREADS] = [4] of { mtype };

/* To judge by: work that has begun, and that other threads cannot yet see whole. */
byte unseen[THREADS], all_unseen;

#define FLAG_OF(thread) flag[(mistake == ONE_FLAG -> 0 : thread)]
/* A thread sees its own stores at once. */
#define IS_OWNER (owner == me + 1 || buffer[me]??[GRANT])

inline enter() {
	d_step { assert(all_unseen == unseen[me]); unseen[me]++; all_unseen++ }
}

inline barrier() {
	for (i : 0 .. THREADS - 1) {
		empty(buffer[i])
	};
	i = 0
}

inline revoke() {
	if
	:: mistake == BARRIER_FIRST -> barrier()
	:: else
	fi;
	d_step { former = owner - 1; owner = 0 };
	if
	:: mistake != BARRIER_FIRST && mistake != NO_BARRIER -> barrier()
	:: else
	fi;
	atomic { !FLAG_OF(former) || mistake == NO_WAIT -> former = 0 }
}

inline lock_plainly() {
	atomic { empty(buffer[me]) && !plain -> plain = true };
	if
	:: owner -> revoke()
	:: else
	fi;
	enter();
	if
	:: buffer[me]!WORK; buffer[me]!RELEASE
	:: mistake != GRANT_AFTER_UNLOCK -> buffer[me]!GRANT; buffer[me]!WORK; buffer[me]!RELEASE
	:: mistake == GRANT_AFTER_UNLOCK -> buffer[me]!WORK; buffer[me]!RELEASE; buffer[me]!GRANT
	fi
}

/* The first look at the owner, like a memo, may be as old as you like. So there is none here. */
inline lock_by_bias() {
	looked = mistake == LOOK_BEFORE_RAISE && IS_OWNER;
	buffer[me]!RAISE;
	if
	:: atomic { looked || IS_OWNER -> looked = false };
	   enter();
	   if
	   :: mistake == RELAXED_UNLOCK -> buffer[me]!LOWER; buffer[me]!WORK
	   :: else -> buffer[me]!WORK; buffer[me]!LOWER
	   fi
	:: else ->
	   if
	   :: mistake != FLAG_LEFT_UP -> buffer[me]!LOWER
	   :: else
	   fi;
	   lock_plainly()
	fi
}

proctype thread(byte me) {
	byte former, i;
	bool looked;

	do
	:: lock_by_bias()
	:: atomic { !IS_OWNER }; lock_plainly()
	:: break
	od
}

proctype memory(byte me) {
end:	do
	:: d_step { buffer[me]?RAISE -> FLAG_OF(me) = true }
	:: d_step { buffer[me]?LOWER -> FLAG_OF(me) = false }
	:: d_step { buffer[me]?GRANT -> owner = me + 1 }
	:: d_step { buffer[me]?RELEASE -> plain = false }
	:: d_step { buffer[me]?WORK -> unseen[me]--; all_unseen-- }
	od
}

init {
	byte n;

	atomic {
		read_mistake();
		for (n : 0 .. THREADS - 1) {
			run thread(n);
			run memory(n)
		}
	}
}
