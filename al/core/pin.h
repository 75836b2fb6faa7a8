/* What the core knows of pins beyond the gate: counted pins, and the threads' records. */
#ifndef AL_CORE_PIN_H
#define AL_CORE_PIN_H

#include "al/core/gate.h"

/* pin.c */

bool ibal__pinned_here(ibal_obj_t handle);
bool ibal__any_pin_here(void);

/* pin_counted.c: this thread's counted pins. */

/* -ESTALE or -ENOMEM. If the thread has the handle pinned already, the object need not be live. */
int ibal__counted_pin(struct slot *slot, ibal_obj_t handle, enum pin_kind kind, bool pinned);
/* Returns false if the thread has no such pin. */
bool ibal__counted_unpin(ibal_obj_t handle);
bool ibal__counted_has(ibal_obj_t handle);
bool ibal__counted_any(void);
/* If release is false, the slots' counts are not decremented. */
void ibal__counted_drop_all(bool release);

/* pin_record.c: the records of all threads. */

/* Makes the dispatchers of one mode scan this thread's record, which has a free entry. */
void ibal__record_list(enum pin_mode mode);
/* Whether asymmetric pins work in this process. */
bool ibal__records_enable(void);

/* How often a survey also drops the records of idle threads. */
#define SURVEYS_PER_SWEEP 16

/* A survey is one scan of all the records. It covers the objects marked closing before it began. */
struct survey {
	enum pin_mode mode;
	uint64_t number;
	bool disturbs; /* another thread's record is listed */
};

/* Makes every pin that began before this call visible. -errno if there can be no barrier. */
int ibal__survey_begin(struct survey *survey, enum pin_mode mode);
/* Calls found for each handle in a record, under the lock of the records. */
void ibal__survey_read(const struct survey *survey, void (*found)(ibal_obj_t handle, void *arg),
		       void *arg);
/* How many threads have the handle in their records. */
unsigned ibal__records_count(enum pin_mode mode, ibal_obj_t handle);
/* Makes every other thread that has ever pinned execute a full fence; 0 or -errno. */
int ibal__records_fence(void);

/* For process.c: each returns 0 or -errno, or cannot fail. */
int ibal__records_start(void);
void ibal__records_stop(void);
void ibal__records_lock(void);
void ibal__records_unlock(void);
void ibal__records_forget(void);

#endif
