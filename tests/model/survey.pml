/*
 * Surveys of the pin records: the barrier, its two substitutes, and the dropping of idle threads'
 * records. One thread pins an object again and again, and may move between two CPUs. Its plain
 * stores wait in a buffer. Two dispatchers survey, and the first of them destroys the object.
 *
 * Stands for: pin_record ibal__record_list ibal__survey_begin doubt_others ibal__survey_read
 * Stands for: drop_if_doubted barrier ibal__barrier_by_page ibal__barrier_by_visits
 */
#include "mistake.pml"

#define SKIP_WHEN_REFUSED	1 /* assertion: a refused membarrier() has no substitute */
#define PAGE_NOT_RESIDENT	2 /* assertion: the page is not written before it is protected */
#define VISITS_MISS_A_CPU	3 /* assertion: the visits leave out a CPU that the thread may use */
#define STANDING_FIRST		4 /* assertion: a pin checks its standing before it writes its entry */
#define DROP_WITH_A_PIN		5 /* assertion: a doubted record goes although it has a pin */
#define DROP_TOO_SOON		6 /* assertion: a survey acts on the doubt of a later one */
#define DROP_WITHOUT_DOUBT	7 /* assertion: any empty record goes */

#define CPUS 2

mtype = { UNLISTED, DOUBTED, LISTED };

bool open = true, entry, pinned, fenced;
chan buffer = [2] of { bool };
byte cpu;

/* Under the lock of the records, but for the thread's own change from doubted to listed. */
bool locked;
mtype standing = UNLISTED;
byte surveys, doubted_by;

#define DRAINED (len(buffer) == 0)

proctype user() {
	bool listed;

end:	do
	:: open ->
	   listed = mistake == STANDING_FIRST && standing == LISTED;
	   buffer!true;
	   !fenced || DRAINED;
	   listed = (mistake == STANDING_FIRST -> listed : standing == LISTED);
	   if
	   :: atomic { listed && open -> pinned = true };
	      pinned = false
	   :: else
	   fi;
	   buffer!false;
	   if
	   :: atomic { !listed && DRAINED && standing != UNLISTED -> standing = LISTED }
	   :: atomic { !listed && DRAINED && standing == UNLISTED && !locked -> standing = LISTED }
	   :: listed
	   fi
	od
}

proctype machine() {
end:	do
	:: atomic { nempty(buffer) -> buffer?entry }
	/* A context switch is a full fence. */
	:: atomic { empty(buffer) -> cpu = (cpu + 1) % CPUS }
	od
}

inline barrier() {
	if
	/* membarrier() interrupts the thread, wherever it runs. */
	:: DRAINED
	:: mistake == SKIP_WHEN_REFUSED
	/* So does the flush of a page from the TLBs, if the page can be in any. */
	:: if
	   :: resident = true
	   :: resident = mistake != PAGE_NOT_RESIDENT
	   fi;
	   atomic { !resident || DRAINED -> resident = false }
	/* A visit switches the thread out only if it is on that CPU at that moment. */
	:: for (visited : (mistake == VISITS_MISS_A_CPU) .. CPUS - 1) {
		cpu != visited || DRAINED
	   };
	   visited = 0
	fi
}

inline survey() {
	atomic {
		!locked -> surveys++;
		number = surveys;
		disturbs = standing != UNLISTED;
		if
		:: disturbs -> standing = DOUBTED; doubted_by = number
		:: true
		fi
	};
	if
	:: disturbs && !fenced -> barrier()
	:: else
	fi;
	atomic { !locked -> locked = true };
	found = standing != UNLISTED && entry;
	atomic {
		if
		:: (!found || mistake == DROP_WITH_A_PIN) &&
		   (standing == DOUBTED || mistake == DROP_WITHOUT_DOUBT) &&
		   (doubted_by <= number || mistake == DROP_TOO_SOON) -> standing = UNLISTED
		:: else
		fi;
		locked = false
	}
}

proctype dispatcher(bool destroys) {
	byte number, visited;
	bool disturbs, found, resident;

	survey();
	if
	:: destroys ->
	   open = false;
	   survey();
	   assert(found || !pinned)
	:: else
	fi
}

init {
	atomic {
		read_mistake();
		if
		:: fenced = true
		:: fenced = false
		fi;
		run machine();
		run user();
		run dispatcher(true);
		run dispatcher(false)
	}
}
