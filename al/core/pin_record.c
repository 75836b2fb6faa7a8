/*
 * The registry of the threads' pin records, and the dispatcher's half of the gate.
 *
 * Dispatchers scan only the records that are listed, and unlist those of idle threads. To find
 * those, an occasional survey marks every record as doubted before its barrier. A pin checks its
 * record's standing just as it checks the gate, so either it sees the mark and lists the record
 * again, or the survey sees the pin. A record that is still doubted and empty after the barrier can
 * therefore be unlisted.
 *
 * Each mode has its own list, since only a barrier can remove a record from the asymmetric one.
 */
#include <pthread.h>

#include "al/core/barrier.h"
#include "al/core/pin.h"
#include "complib/list.h"

_Thread_local struct pin_record ibal__pins;

enum thread_state {
	THREAD_UNKNOWN,
	THREAD_REGISTERED,
	/* Its record may be freed without further notice, so it must use counted pins. */
	THREAD_EXITING,
	THREAD_STRAY, /* the same, and it has pinned since */
};

struct listing {
	struct list link;
	struct pin_record *record;
	uint64_t doubted_by; /* the number of a survey */
};

struct thread {
	struct list link;
	pthread_t id;
	enum thread_state state;
	struct listing listings[PIN_MODES];
};

static _Thread_local struct thread self;

/* Innermost: nothing is taken under it. */
static pthread_mutex_t registry_lock = PTHREAD_MUTEX_INITIALIZER;
static struct list threads = { &threads, &threads };
static struct list listed[PIN_MODES] = { { &listed[0], &listed[0] }, { &listed[1], &listed[1] } };
static uint64_t surveys[PIN_MODES];
static size_t strays; /* threads that may have pins, but are not in "threads" */
static pthread_key_t exit_key;
static atomic_bool have_key;

static struct listing *listing_of(const struct list *link)
{
	return container_of(link, struct listing, link);
}

static bool has_others(const struct list *list, const struct list *own)
{
	return !list_empty(list) && (list->next != own || list->prev != own);
}

/* Only while the record is on no list. */
static void set_entries(ibal_obj_t value)
{
	/* The inline ibal_pin() reads the slot that a free entry last had, so it cannot be NULL. */
	static const struct slot no_slot;

	for (size_t i = 0; i < PIN_ENTRIES; i++)
		ibal__pins.entries[i] = (struct pin_entry){ .handle = value, .slot = &no_slot };
	for (size_t i = 0; i < PIN_MEMOS; i++)
		ibal__pins.memos[i].handle = ~i;
}

void ibal__pin_erase_fenced(struct pin_entry *entry, const struct slot *slot, ibal_obj_t handle)
{
	atomic_store(&entry->handle, PIN_FREE);
	if (unlikely(atomic_load(&slot->gate) != gate_key(handle, PIN_FENCED)))
		ibal__wake(handle);
}

static void on_thread_exit(void *unused)
{
	(void)unused;
	ibal__counted_drop_all(true);
	for (size_t i = 0; i < PIN_ENTRIES; i++) {
		struct pin_entry *entry = &ibal__pins.entries[i];
		ibal_obj_t handle = load_relaxed(&entry->handle);

		if (handle > PIN_FREE)
			pin_erase(entry, handle);
	}
	ibal__records_lock();
	if (self.state == THREAD_REGISTERED)
		list_remove(&self.link);
	strays -= self.state == THREAD_STRAY;
	for (size_t mode = 0; mode < PIN_MODES; mode++) {
		if (atomic_exchange(&ibal__pins.standing[mode], RECORD_UNLISTED) != RECORD_UNLISTED)
			list_remove(&self.listings[mode].link);
	}
	ibal__records_unlock();
	set_entries(0);
	self.state = THREAD_EXITING;
}

void ibal__record_register(void)
{
	bool sees_exit;

	if (likely(self.state == THREAD_REGISTERED) || self.state == THREAD_STRAY)
		return;
	sees_exit = have_key && !pthread_setspecific(exit_key, &self);
	self.state = sees_exit && self.state == THREAD_UNKNOWN ? THREAD_REGISTERED : THREAD_STRAY;
	self.id = pthread_self();
	if (self.state == THREAD_REGISTERED)
		set_entries(PIN_FREE);
	ibal__records_lock();
	if (self.state == THREAD_REGISTERED)
		list_append(&threads, &self.link);
	else
		strays++;
	ibal__records_unlock();
}

void ibal__record_list(enum pin_mode mode)
{
	_Atomic uint8_t *standing = &ibal__pins.standing[mode];
	uint8_t was = RECORD_DOUBTED;

	/* A busy thread returns here, so a sweep never makes it wait for the lock. */
	if (!have_key || load_relaxed(standing) == RECORD_LISTED ||
	    atomic_compare_exchange_strong(standing, &was, RECORD_LISTED))
		return;
	ibal__records_lock();
	self.listings[mode].record = &ibal__pins;
	list_append(&listed[mode], &self.listings[mode].link);
	store_relaxed(standing, RECORD_LISTED);
	ibal__records_unlock();
}

bool ibal__records_enable(void)
{
	return have_key && !ibal__barrier_register() && !ibal__barrier_by_membarrier();
}

/* Where the threads that have pinned may be running. The lock is held. */
static int find_cpus(cpu_set_t *cpus)
{
	cpu_set_t own;
	int err = strays ? -EAGAIN : 0;

	CPU_ZERO(cpus);
	for (const struct list *at = threads.next; at != &threads && !err; at = at->next) {
		if (at == &self.link)
			continue;
		err = -pthread_getaffinity_np(container_of(at, struct thread, link)->id,
					      sizeof(own), &own);
		if (!err)
			CPU_OR(cpus, cpus, &own);
	}
	return err;
}

static int barrier(void)
{
	int refusal = ibal__barrier_by_membarrier();
	bool done, can_visit;
	cpu_set_t cpus;

	if (likely(!refusal))
		return 0;
	ibal__records_lock();
	done = !ibal__barrier_by_page();
	can_visit = !done && !find_cpus(&cpus);
	ibal__records_unlock();
	return done || (can_visit && !ibal__barrier_by_visits(&cpus)) ? 0 : refusal;
}

static void doubt_others(const struct survey *survey)
{
	const struct list *list = &listed[survey->mode];

	for (const struct list *at = list->next; at != list; at = at->next) {
		struct listing *listing = listing_of(at);

		if (listing->record == &ibal__pins)
			continue;
		atomic_store(&listing->record->standing[survey->mode], RECORD_DOUBTED);
		listing->doubted_by = survey->number;
	}
}

int ibal__survey_begin(struct survey *survey, enum pin_mode mode)
{
	/*
	 * A thread that lists its record after this sees the closed gates, because it takes the
	 * same lock.
	 */
	ibal__records_lock();
	survey->mode = mode;
	survey->number = ++surveys[mode];
	survey->disturbs = has_others(&listed[mode], &self.listings[mode].link);
	if (survey->number % SURVEYS_PER_SWEEP == 0)
		doubt_others(survey);
	ibal__records_unlock();
	return survey->disturbs && mode == PIN_ASYMMETRIC ? barrier() : 0;
}

static void drop_if_doubted(struct listing *listing, const struct survey *survey)
{
	_Atomic uint8_t *standing = &listing->record->standing[survey->mode];
	uint8_t was = RECORD_DOUBTED;

	/* Keep a record that a later survey has doubted: that survey's barrier has not run yet. */
	if (listing->doubted_by <= survey->number && load_relaxed(standing) == RECORD_DOUBTED &&
	    atomic_compare_exchange_strong(standing, &was, RECORD_UNLISTED))
		list_remove(&listing->link);
}

void ibal__survey_read(const struct survey *survey, void (*found)(ibal_obj_t handle, void *arg),
		       void *arg)
{
	const struct list *list = &listed[survey->mode];

	ibal__records_lock();
	for (const struct list *at = list->next; at != list;) {
		struct listing *listing = listing_of(at);
		bool empty = true;

		at = at->next;
		for (size_t i = 0; i < PIN_ENTRIES; i++) {
			ibal_obj_t handle = atomic_load(&listing->record->entries[i].handle);

			if (handle != PIN_FREE)
				found(handle, arg);
			empty = empty && handle == PIN_FREE;
		}
		if (empty)
			drop_if_doubted(listing, survey);
	}
	ibal__records_unlock();
}

unsigned ibal__records_count(enum pin_mode mode, ibal_obj_t handle)
{
	unsigned count = 0;

	ibal__records_lock();
	for (const struct list *at = listed[mode].next; at != &listed[mode]; at = at->next) {
		const struct pin_entry *entries = listing_of(at)->record->entries;
		size_t i = 0;

		while (i < PIN_ENTRIES && atomic_load(&entries[i].handle) != handle)
			i++;
		count += i < PIN_ENTRIES;
	}
	ibal__records_unlock();
	return count;
}

int ibal__records_fence(void)
{
	bool alone;

	/*
	 * A thread that registers after this sees the caller's stores, because it takes the same
	 * lock.
	 */
	ibal__records_lock();
	alone = !strays && !has_others(&threads, &self.link);
	ibal__records_unlock();
	return alone ? 0 : barrier();
}

int ibal__records_start(void)
{
	int err = pthread_key_create(&exit_key, on_thread_exit);

	have_key = !err;
	return -err;
}

static void forget_threads(void)
{
	list_init(&threads);
	for (size_t mode = 0; mode < PIN_MODES; mode++)
		list_init(&listed[mode]);
	strays = 0;
}

/* Threads that exit from here on go unnoticed, so no record may be read again. */
void ibal__records_stop(void)
{
	have_key = false;
	pthread_key_delete(exit_key);
	ibal__records_lock();
	forget_threads();
	ibal__records_unlock();
}

void ibal__records_lock(void)
{
	pthread_mutex_lock(&registry_lock);
}

void ibal__records_unlock(void)
{
	pthread_mutex_unlock(&registry_lock);
}

void ibal__records_forget(void)
{
	forget_threads();
	set_entries(0);
	for (size_t mode = 0; mode < PIN_MODES; mode++)
		store_relaxed(&ibal__pins.standing[mode], RECORD_UNLISTED);
	ibal__counted_drop_all(false);
	self.state = THREAD_UNKNOWN;
}
