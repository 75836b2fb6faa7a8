/* A dump works in batches: dump.c copies each object's data, and dump_write.c formats it. */
#ifndef AL_CORE_DUMP_H
#define AL_CORE_DUMP_H

#include "al/core/object.h"

/* What a dump says of one object. */
struct dump_item {
	struct object *object; /* kept in memory by its count of dumps; NULL if already dead */
	ibal_obj_t handle;
	const char *kind, *state;
	char *name, *waits_for; /* NULL if there is none */
	uint64_t age_ms;
	uint32_t depth, references, pins;
	ibal_obj_t parents[IBAL_MAX_PARENTS], owner;
	unsigned parent_count;
};

void ibal__dump_begin(FILE *out, enum ibal_dump_format format);
/* Items come with parents before their dependents. It calls the class's dump hook. */
void ibal__dump_write(FILE *out, enum ibal_dump_format format, const struct dump_item *item);
void ibal__dump_end(FILE *out, enum ibal_dump_format format);

#endif
