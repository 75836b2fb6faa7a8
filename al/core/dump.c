/*
 * Walks the object graph for a dump: depth first, in batches, releasing the instance's mutex
 * between them. To keep its position, the walk raises the "dumps" count of the object that it has
 * reached. That object then stays in its parents' lists, and so does each object on the path to it.
 */
#include "al/core/dump.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "al/core/error.h"
#include "al/core/instance.h"
#include "complib/clock.h"

#define STEPS_PER_BATCH 64

struct dump {
	enum ibal_dump_format format;
	uint64_t began;
	struct object *root;
	/* From the root to the object that the walk has reached. */
	const struct edge **path;
	uint32_t depth, room;
	bool leaving; /* the walk is past that object's dependents */
	bool ended, failed;
	struct object *bookmark;
	void *shown; /* a tsearch() tree of the handles that have several parents */

	struct dump_item *items;
	size_t count, item_room, total;
	FILE *memory;
	char *text;
	size_t size;
};

/* A dump hook must see neither half-built nor released state. */
static bool can_retain(const struct object *object)
{
	return object->step != STEP_NEW && !object->aborted && object->step != STEP_DEAD;
}

static struct object *retain(struct object *object)
{
	if (!can_retain(object))
		return NULL;
	object->dumps++;
	return object;
}

static void release(struct object *object)
{
	if (object && --object->dumps == 0 && object->step == STEP_DEPENDENTS)
		ibal__object_kick(object);
}

static bool describe(struct dump_item *item, struct object *object, uint64_t now)
{
	static const char *const states[] = {
		[SLOT_NEW] = "new",	      [SLOT_LIVE] = "live", [SLOT_CLOSING] = "closing",
		[SLOT_TEARDOWN] = "teardown", [SLOT_DEAD] = "dead",
	};
	bool closing = object->step > STEP_LIVE;
	char reason[ERROR_SIZE / 2];

	item->object = retain(object);
	item->handle = object->handle;
	item->kind = object->slot->cls->name;
	item->state = states[slot_state(object->slot, object->handle)];
	item->age_ms = (now - object->born) / NS_PER_MS;
	item->references = slot_refs(object->slot);
	item->pins = ibal__object_pins(object);
	item->parent_count = (unsigned)(object->edge_count - object->owned);
	for (unsigned i = 0; i < item->parent_count; i++)
		item->parents[i] = object->edges[i].parent->handle;
	if (object->owned)
		item->owner = object->edges[item->parent_count].parent->handle;
	if (object->named)
		item->name = strdup(object_name(object));
	if (closing) {
		ibal__object_explain(object, reason, sizeof(reason));
		item->waits_for = strdup(reason);
	}
	return (item->name || !object->named) && (item->waits_for || !closing);
}

static struct object *reached(const struct dump *dump)
{
	return dump->depth ? dump->path[dump->depth - 1]->child : dump->root;
}

static bool add_item(struct dump *dump)
{
	struct dump_item *item;

	if (dump->count == dump->item_room) {
		size_t room = 2 * dump->item_room + STEPS_PER_BATCH;

		item = realloc(dump->items, room * sizeof(*item));
		if (!item)
			return false;
		dump->items = item;
		dump->item_room = room;
	}
	item = &dump->items[dump->count++];
	*item = (struct dump_item){ .depth = dump->depth };
	dump->total++;
	return describe(item, reached(dump), dump->began);
}

static int compare_handles(const void *a, const void *b)
{
	ibal_obj_t left = *(const ibal_obj_t *)a, right = *(const ibal_obj_t *)b;

	return (left > right) - (left < right);
}

/* An object with several parents goes under the first of them that the walk comes to. */
static bool is_first_visit(struct dump *dump, const struct object *object)
{
	ibal_obj_t *key;

	if (object->edge_count < 2)
		return true;
	if (tfind(&object->handle, &dump->shown, compare_handles))
		return false;
	key = malloc(sizeof(*key));
	if (key)
		*key = object->handle;
	if (!key || !tsearch(key, &dump->shown, compare_handles)) {
		free(key);
		dump->failed = true;
	}
	return !dump->failed;
}

static bool extend_path(struct dump *dump, const struct edge *edge)
{
	if (dump->depth == dump->room) {
		uint32_t room = 2 * dump->room + STEPS_PER_BATCH;
		const struct edge **path = realloc(dump->path, room * sizeof(const struct edge *));

		if (!path)
			return false;
		dump->path = path;
		dump->room = room;
	}
	dump->path[dump->depth++] = edge;
	return true;
}

/* Goes to the first dependent, or from a finished object to its next sibling, or else back up. */
static void step(struct dump *dump)
{
	const struct list *next = reached(dump)->dependents.next;

	dump->ended = dump->leaving && !dump->depth;
	if (dump->ended)
		return;
	if (dump->leaving)
		next = dump->path[--dump->depth]->link.next;
	/*
	 * Dependents are in order of creation. Skipping those created since the dump began
	 * guarantees that the walk ends.
	 */
	dump->leaving =
		next == &reached(dump)->dependents || edge_of(next)->child->born > dump->began;
	if (dump->leaving)
		return;
	dump->failed = !extend_path(dump, edge_of(next));
	dump->leaving = dump->failed || !is_first_visit(dump, reached(dump));
	if (!dump->leaving)
		dump->failed = !add_item(dump);
}

static void walk_batch(struct dump *dump)
{
	struct object *last = dump->bookmark;

	for (unsigned steps = 0; !dump->ended && !dump->failed; steps++) {
		if (steps >= STEPS_PER_BATCH && can_retain(reached(dump)))
			break;
		step(dump);
	}
	dump->bookmark = retain(reached(dump));
	release(last);
}

/* Writes to memory, so that a slow or blocked file cannot delay any teardown. */
static void write_batch(const struct dump *dump, struct instance *instance)
{
	UNLOCKED(instance);
	struct callback_frame frame ON_EXIT(ibal__frame_leave) = ibal__frame_enter(instance, false);

	for (size_t i = 0; i < dump->count; i++)
		ibal__dump_write(dump->memory, dump->format, &dump->items[i]);
}

static void release_batch(struct dump *dump)
{
	for (size_t i = 0; i < dump->count; i++) {
		release(dump->items[i].object);
		free(dump->items[i].name);
		free(dump->items[i].waits_for);
	}
	dump->count = 0;
}

static void end_walk(struct dump *const *dump)
{
	release_batch(*dump);
	release((*dump)->bookmark);
}

/* Ends with ibal__instance_leave(). */
static void walk(struct dump *started)
{
	struct instance *instance ON_EXIT(instance_leave_at_exit) = started->root->instance;
	struct dump *dump ON_EXIT(end_walk) = started;

	dump->began = clock_now();
	dump->failed = !add_item(dump);
	while (!dump->ended && !dump->failed) {
		walk_batch(dump);
		if (!dump->failed)
			write_batch(dump, instance);
		release_batch(dump);
	}
}

static void free_dump(const struct dump *dump)
{
	if (dump->memory)
		fclose(dump->memory);
	free(dump->text);
	free(dump->items);
	free(dump->path);
	tdestroy(dump->shown, free);
}

static int finish_text(struct dump *dump)
{
	bool failed;

	ibal__dump_end(dump->memory, dump->format);
	failed = dump->failed || ferror(dump->memory);
	failed = fclose(dump->memory) || failed || !dump->text;
	dump->memory = NULL;
	return failed ? -ENOMEM : 0;
}

int ibal_dump(ibal_obj_t root, enum ibal_dump_format format, FILE *to)
{
	struct dump dump ON_EXIT(free_dump) = { .format = format };
	int err = -ENOMEM;

	if (!to)
		return ibal__fail_null("ibal_dump", "to");
	if ((unsigned)format > IBAL_DUMP_DOT)
		return ibal_set_error(-EINVAL, "dump format %d is unknown: use an IBAL_DUMP_ value",
				      (int)format);
	dump.memory = open_memstream(&dump.text, &dump.size);
	if (dump.memory) {
		ibal__dump_begin(dump.memory, format);
		dump.root = ibal__object_enter(root);
		if (!dump.root)
			return ibal__fail_handle(root);
		walk(&dump);
		err = finish_text(&dump);
	}
	errno = 0;
	if (!err && (fwrite(dump.text, 1, dump.size, to) != dump.size || fflush(to)))
		err = errno ? -errno : -EIO;
	if (err)
		return ibal_set_error(err, "cannot write a dump of %zu objects: %s", dump.total,
				      ibal__strerror(err));
	return 0;
}
