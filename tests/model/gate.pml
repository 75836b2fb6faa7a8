/*
 * The gate, on one slot through two generations. Each user makes any sequence of calls, with the
 * old handle or the new, and its plain stores wait in a buffer until an atomic update, a lock or
 * the dispatcher's barrier drains it. A lost wake-up is an invalid end state.
 *
 * Stands for: pin_fast pin_record pin_erase ibal__pin_slow ibal__unpin_slow on_thread_exit
 * Stands for: ibal__counted_pin uncount slot_tryget slot_put ibal__slot_get_closing ibal__wake
 * Stands for: fence ibal__survey_read is_pinned ibal__slot_advance ibal__slot_begin_teardown
 * Stands for: ibal__slot_free ibal__pin_again ibal__unpin_look
 */
#include "mistake.pml"

#define NO_BARRIER		1  /* assertion: the dispatcher reads pins without membarrier() */
#define LATE_BATCH		2  /* end state: a barrier serves an object marked after it began */
#define NO_SECOND_LOOK		3  /* assertion: a pin does not look again after its record */
#define NO_LOOK_AFTER_COUNT	4  /* assertion: nor a counted pin after its count */
#define RELAXED_ERASE		5  /* assertion: the erase may overtake the work under the pin */
#define NO_GENERATION		6  /* assertion: the gate tests the state alone */
#define NEST_BY_SLOT		7  /* assertion: a pin nests in that of another generation */
#define GET_BY_COUNT		8  /* assertion: try-get means "count above zero" */
#define LOOK_BEFORE_ERASE	9  /* end state: an unpin looks at the word first */
#define SILENT_FAILURE		10 /* end state: a failed pin wakes nobody */
#define WAKE_OWN_HANDLE		11 /* end state: a stale counted pin wakes its own object */
#define SILENT_PUT		12 /* end state: the last put wakes nobody */
#define NO_EXIT_HOOK		13 /* end state: a thread exits with its pin */
#define FENCELESS_PIN		14 /* assertion: with no barrier to come, a pin does not fence */
#define FENCELESS_UNPIN		15 /* end state: nor does an unpin */
#define COUNT_BEFORE_RECORDS	16 /* assertion: the dispatcher reads the count first */
#define WORD_BEFORE_GATE	17 /* assertion: a pin gets in after a try-get has been refused */

#ifndef USERS
#define USERS 1
#endif
#define GENERATIONS 2

mtype = { LIVE, CLOSING, TEARDOWN, ENTRY, WORK };

/* The slot. */
byte generation = 1, refs, pins;
mtype state = LIVE;
byte gate = 1; /* the generation that it is open to, or 0 */
bool fenced;

/* The object's place in the dispatcher's queues, and the mutex that guards it. */
bool locked, unfenced, fencing, ready, busy, seen_pinned;

byte entry[USERS];
chan buffer[USERS] = [3] of { mtype, byte };

/* What the users have been granted, to judge by. */
byte granted_pins, granted_refs;

#define IS_LIVE(h) (state == LIVE && (generation == h || mistake == NO_GENERATION))
#define IS_OPEN(h) (gate == h || (gate && mistake == NO_GENERATION))
#define DRAINED empty(buffer[me])

inline wake(h) {
	atomic {
		DRAINED && !locked;
		ready = ready || (generation == h && state == CLOSING && !unfenced && !fencing && !busy)
	}
}

inline grant_pin() {
	assert(generation == handle && state != TEARDOWN);
	nested++;
	granted_pins++
}

inline erase() {
	closing = mistake == LOOK_BEFORE_ERASE && !IS_OPEN(held);
	buffer[me]!ENTRY, 0;
	!fenced || mistake == FENCELESS_UNPIN || len(buffer[me]) == 0;
	closing = (mistake == LOOK_BEFORE_ERASE -> closing : !IS_OPEN(held));
	if
	:: closing -> wake(held)
	:: else
	fi;
	d_step { closing = false; in_entry = false; held = (nested -> held : 0) }
}

inline uncount() {
	atomic { DRAINED; pins--; closing = pins == 0 };
	atomic {
		closing = closing && state == CLOSING;
		held = (mistake == WAKE_OWN_HANDLE -> held : generation)
	};
	if
	:: closing -> wake(held)
	:: else
	fi;
	d_step { closing = false; held = 0 }
}

inline pin_anew() {
	if
	:: atomic { IS_OPEN(handle) -> held = handle; in_entry = true };
	   buffer[me]!ENTRY, handle;
	   !fenced || mistake == FENCELESS_PIN || len(buffer[me]) == 0;
	   if
	   :: atomic {
		IS_OPEN(handle) || mistake == NO_SECOND_LOOK ->
		assert(state == LIVE || mistake == NO_SECOND_LOOK);
		grant_pin()
	      }
	   :: else ->
	      if
	      :: mistake == SILENT_FAILURE -> buffer[me]!ENTRY, 0; held = 0; in_entry = false
	      :: else -> erase()
	      fi
	   fi
	/* The record may be full. */
	:: atomic { IS_LIVE(handle) -> held = handle };
	   atomic { DRAINED; pins++ };
	   if
	   :: atomic { IS_LIVE(handle) || mistake == NO_LOOK_AFTER_COUNT -> grant_pin() }
	   :: else -> uncount()
	   fi
	:: else
	fi
}

/* The entry goes first, and may leave a counted pin behind. */
inline unpin() {
	d_step { nested--; granted_pins-- };
	if
	:: in_entry -> erase()
	:: !in_entry && !nested -> uncount()
	:: else
	fi
}

inline grant_ref(h) {
	assert(generation == h && state != TEARDOWN);
	refs++;
	granted_refs++;
	ref = h
}

inline put() {
	atomic { DRAINED; refs--; granted_refs--; closing = refs == 0 && state == CLOSING };
	if
	:: closing && mistake != SILENT_PUT -> wake(ref)
	:: else
	fi;
	d_step { closing = false; ref = 0 }
}

inline any_handle() {
	if
	:: handle = 1
	:: handle = 2
	fi
}

proctype user(byte me) {
	byte handle, held, nested, ref;
	bool closing, in_entry;

	do
	:: atomic { !nested -> any_handle() };
	   pin_anew();
	   handle = 0
	/* A further pin that is counted, as on a closing object. One in an entry is like a first. */
	:: atomic {
		nested == 1 && DRAINED -> any_handle();
		if
		:: handle == held || mistake == NEST_BY_SLOT -> pins = pins + in_entry; grant_pin()
		:: else
		fi;
		handle = 0
	   }
	:: atomic { nested && nfull(buffer[me]) -> buffer[me]!WORK, held }
	:: nested -> unpin()
	:: atomic {
		!ref && DRAINED -> any_handle();
		if
		:: IS_LIVE(handle) || (mistake == GET_BY_COUNT && generation == handle && refs + nested) ->
		   assert(state == LIVE);
		   grant_ref(handle)
		:: else
		fi;
		handle = 0
	   }
	/* ibal_hold_as() under a pin, which a closing object allows. */
	:: atomic { !ref && nested && DRAINED -> grant_ref(held) }
	:: atomic { ref && nfull(buffer[me]) -> buffer[me]!WORK, ref }
	:: ref -> put()
	:: !ref -> break
	od;
	do
	:: nested && mistake != NO_EXIT_HOOK -> unpin()
	:: else -> break
	od
}

proctype memory(byte me) {
	byte value;

end:	do
	:: atomic { buffer[me]?ENTRY, value -> entry[me] = value; value = 0 }
	:: atomic {
		mistake == RELAXED_ERASE && buffer[me]??[ENTRY, value] ->
		buffer[me]??ENTRY, value;
		entry[me] = value;
		value = 0
	   }
	:: atomic {
		buffer[me]?WORK, value ->
		assert(generation == value && state != TEARDOWN);
		value = 0
	   }
	od
}

proctype destroyer() {
	byte handle;

	for (handle : 1 .. GENERATIONS) {
		atomic { generation == handle && state == LIVE && !locked -> locked = true };
		if
		:: mistake == WORD_BEFORE_GATE -> state = CLOSING
		:: else
		fi;
		gate = 0;
		atomic { state = CLOSING; unfenced = true; locked = false }
	}
}

inline membarrier() {
	for (i : 0 .. USERS - 1) {
		if
		:: empty(buffer[i])
		:: fenced || mistake == NO_BARRIER
		fi
	};
	i = 0
}

inline read_records(found) {
	for (i : 0 .. USERS - 1) {
		found = found || entry[i] == generation
	};
	i = 0
}

inline pass_pins() {
	pinned = mistake == COUNT_BEFORE_RECORDS && pins > 0;
	if
	:: seen_pinned -> read_records(pinned)
	:: else
	fi;
	pinned = pinned || (mistake != COUNT_BEFORE_RECORDS && pins > 0);
	if
	:: atomic { pinned -> pinned = false }
	:: else ->
	   atomic { assert(granted_pins == 0); closed = true; locked = false }; /* on_closing */
	   atomic { !locked -> locked = true }
	fi
}

proctype dispatcher() {
	byte i;
	bool pinned, closed;

	do
	:: atomic { unfenced -> unfenced = false; fencing = true };
	   membarrier();
	   atomic { !locked -> locked = true };
	   read_records(seen_pinned);
	   atomic { fencing = false; ready = true; locked = false }
	/* A barrier for some other object. */
	:: mistake == LATE_BATCH && state == LIVE && !fenced ->
	   membarrier();
	   atomic { ready = unfenced; seen_pinned = unfenced; unfenced = false }
	:: atomic { ready && !locked -> ready = false; busy = true; locked = true };
	   if
	   :: !closed -> pass_pins()
	   :: else
	   fi;
	   if
	   :: atomic { closed && refs == 0 -> assert(granted_pins + granted_refs == 0); state = TEARDOWN };
	      atomic { closed = false; seen_pinned = false; busy = false; locked = false };
	      if
	      :: atomic { generation < GENERATIONS -> generation++; state = LIVE; gate = generation }
	      :: else -> break
	      fi
	   :: else -> atomic { busy = false; locked = false }
	   fi
	od
}

init {
	byte i;

	atomic {
		read_mistake();
		if
		:: fenced = true
		:: fenced = false
		fi;
		for (i : 0 .. USERS - 1) {
			run memory(i);
			run user(i)
		};
		run destroyer();
		run dispatcher()
	}
}
