/* The three formats of a dump. */
#include <inttypes.h>

#include "al/core/dump.h"
#include "complib/text.h"

/* Deeper objects are indented no further, so that the output stays linear in the graph's size. */
#define MOST_INDENTS 24U

/* The punctuation of a field: before the key, between key and value, and around a string. */
struct ibal_dumper {
	FILE *out;
	enum text_style style;
	const char *before, *between, *quote;
};

static void write_key(const struct ibal_dumper *dumper, const char *key)
{
	fputs(dumper->before, dumper->out);
	ibal__text_write(dumper->out, key, dumper->style);
	fputs(dumper->between, dumper->out);
}

static void write_string(const struct ibal_dumper *dumper, const char *value)
{
	fputs(dumper->quote, dumper->out);
	ibal__text_write(dumper->out, value, dumper->style);
	fputs(dumper->quote, dumper->out);
}

void ibal_dump_number(struct ibal_dumper *dumper, const char *key, uint64_t value)
{
	write_key(dumper, key);
	fprintf(dumper->out, "%" PRIu64, value);
}

void ibal_dump_string(struct ibal_dumper *dumper, const char *key, const char *value)
{
	if (!value)
		return;
	write_key(dumper, key);
	write_string(dumper, value);
}

static void write_fields(struct ibal_dumper *dumper, const struct dump_item *item)
{
	ibal_dump_number(dumper, "age_ms", item->age_ms);
	ibal_dump_number(dumper, "references", item->references);
	ibal_dump_number(dumper, "pins", item->pins);
	if (item->object && item->object->slot->cls->dump)
		item->object->slot->cls->dump(object_state(item->object), dumper);
	ibal_dump_string(dumper, "waits_for", item->waits_for);
}

/* As in: qp "uplink" 0x2000007 closing */
static void write_title(const struct ibal_dumper *dumper, const struct dump_item *item)
{
	ibal__text_write(dumper->out, item->kind, dumper->style);
	if (item->name) {
		fputc(' ', dumper->out);
		write_string(dumper, item->name);
	}
	fprintf(dumper->out, " %#" PRIx64 " %s", item->handle, item->state);
}

static void write_text(FILE *out, const struct dump_item *item)
{
	struct ibal_dumper dumper = { out, TEXT_QUOTED, " ", "=", "\"" };

	fprintf(out, "%*s", 2 * (int)min_u32(item->depth, MOST_INDENTS), "");
	write_title(&dumper, item);
	/* With a single parent, the indentation already shows which it is. */
	if (item->parent_count > 1 || item->owner || item->depth > MOST_INDENTS) {
		for (unsigned i = 0; i < item->parent_count; i++)
			fprintf(out, "%s%#" PRIx64, i ? "," : " parents=", item->parents[i]);
	}
	if (item->owner)
		fprintf(out, " owner=%#" PRIx64, item->owner);
	write_fields(&dumper, item);
	fputc('\n', out);
}

/* Handles are strings, since many readers of JSON keep only 53 bits of a number. */
static void write_json(FILE *out, const struct dump_item *item)
{
	struct ibal_dumper dumper = { out, TEXT_JSON, ", \"", "\": ", "\"" };

	fprintf(out, "%s{\"handle\": \"%#" PRIx64 "\"", item->depth ? ",\n" : "", item->handle);
	ibal_dump_string(&dumper, "type", item->kind);
	ibal_dump_string(&dumper, "name", item->name);
	ibal_dump_string(&dumper, "state", item->state);
	fputs(", \"parents\": [", out);
	for (unsigned i = 0; i < item->parent_count; i++)
		fprintf(out, "%s\"%#" PRIx64 "\"", i ? ", " : "", item->parents[i]);
	fputc(']', out);
	if (item->owner)
		fprintf(out, ", \"owner\": \"%#" PRIx64 "\"", item->owner);
	write_fields(&dumper, item);
	fputc('}', out);
}

static void write_dot(FILE *out, const struct dump_item *item)
{
	struct ibal_dumper dumper = { out, TEXT_DOT, "\\n", "=", "\\\"" };

	fprintf(out, "\t\"%#" PRIx64 "\" [label=\"", item->handle);
	write_title(&dumper, item);
	write_fields(&dumper, item);
	fprintf(out, "\"%s];\n", item->waits_for ? ", color=red" : "");
	for (unsigned i = 0; i < item->parent_count; i++)
		fprintf(out, "\t\"%#" PRIx64 "\" -> \"%#" PRIx64 "\";\n", item->parents[i],
			item->handle);
	if (item->owner)
		fprintf(out, "\t\"%#" PRIx64 "\" -> \"%#" PRIx64 "\" [style=dashed];\n",
			item->owner, item->handle);
}

static const struct {
	const char *head, *tail;
	void (*write)(FILE *out, const struct dump_item *item);
} formats[] = {
	[IBAL_DUMP_TEXT] = { "", "", write_text },
	[IBAL_DUMP_JSON] = { "{\"objects\": [\n", "\n]}\n", write_json },
	[IBAL_DUMP_DOT] = { "digraph ibal {\n\tnode [shape=box];\n", "}\n", write_dot },
};

void ibal__dump_begin(FILE *out, enum ibal_dump_format format)
{
	fputs(formats[format].head, out);
}

void ibal__dump_write(FILE *out, enum ibal_dump_format format, const struct dump_item *item)
{
	formats[format].write(out, item);
}

void ibal__dump_end(FILE *out, enum ibal_dump_format format)
{
	fputs(formats[format].tail, out);
}
