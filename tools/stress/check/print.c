/* The findings of --check, as text or as JSON. */
#include <string.h>

#include "tools/stress/check/check.h"

#define LABEL "  %-15s"
#define INDENT 17
#define WIDTH 100

static const char *transport_name(const struct findings *findings)
{
	if (findings->info.features & IBAL_DEV_SOFT)
		return "soft";
	if (findings->info.transport == IBV_TRANSPORT_IWARP)
		return "iWARP";
	if (findings->info.transport != IBV_TRANSPORT_IB)
		return "other";
	return findings->ports->attr.link_layer == IBV_LINK_LAYER_ETHERNET ? "RoCE" : "InfiniBand";
}

static unsigned mtu_bytes(const struct port_findings *port)
{
	return port->attr.active_mtu ? 128U << port->attr.active_mtu : 0;
}

/* Gives the next quirk of the set, from *index on, or NULL. */
static const struct ibal_soft_word *next_word(unsigned set, unsigned *index)
{
	const struct ibal_soft_word *word;

	while ((word = ibal_soft_get_word((*index)++)))
		if (word->kind == IBAL_SOFT_WORD_QUIRK && (word->quirks & set))
			break;
	return word;
}

/* Starts from the given column, and breaks lines between words. */
static void print_wrapped(const char *text, size_t length, size_t indent, size_t *column)
{
	for (const char *end = text + length; text < end;) {
		const size_t word = strcspn(text, " \n");

		if (*column > indent && *column + 1 + word > WIDTH) {
			printf("\n%*s", (int)indent, "");
			*column = indent;
		}
		*column += (size_t)printf("%s%.*s", *column > indent ? " " : "", (int)word, text);
		text += word + 1;
	}
}

static void print_words(const char *label, unsigned set)
{
	const struct ibal_soft_word *word;
	size_t column = INDENT;

	printf(LABEL, label);
	for (unsigned i = 0; (word = next_word(set, &i));)
		print_wrapped(word->name, strlen(word->name), INDENT, &column);
	puts(column == INDENT ? "none" : "");
}

static void print_quirks(const struct quirks *quirks)
{
	const struct ibal_soft_word *word;
	const char *label = "quirks shown";

	for (unsigned i = 0; (word = next_word(quirks->shown, &i)); label = "")
		printf(LABEL "%s: %s\n", label, word->name, word->help);
	if (*label)
		printf(LABEL "none\n", label);
	print_words("not shown", quirks->probed & ~quirks->shown);
	print_words("not probed", ~quirks->probed);
	if (quirks->configured)
		print_words("set by name", quirks->configured);
}

static void print_port(const struct port_findings *port)
{
	printf("  port %-10u%s, MTU %u", port->number, ibv_port_state_str(port->attr.state),
	       mtu_bytes(port));
	if (port->attr.link_layer != IBV_LINK_LAYER_ETHERNET)
		printf(", LID %u", port->attr.lid);
	printf("\n" LABEL "%s", "GID", *port->gid ? port->gid : "none");
	if (port->gid_index >= 0)
		printf(", at index %d", port->gid_index);
	printf("\n" LABEL "%s\n", "  because", port->gid_reason);
}

static void print_device(const struct survey *survey, const struct findings *findings)
{
	if (*findings->error) {
		printf("%s\n" LABEL "%s\n\n", findings->info.name, "unusable", findings->error);
		return;
	}
	printf("%s (%s)\n", findings->info.name, transport_name(findings));
	for (unsigned i = 0; i < findings->port_count; i++)
		print_port(&findings->ports[i]);
	printf(LABEL, "locked memory");
	if (survey->locked_memory_limit == UINT64_MAX)
		puts("no limit");
	else
		printf("a limit of %llu KiB%s\n",
		       (unsigned long long)survey->locked_memory_limit >> 10,
		       findings->limit_applies ? "" : ", which does not apply here");
	printf(LABEL "%s: %s\n", "fork", findings->fork_safety, findings->fork_reason);
	printf(LABEL "%s: %s\n", "loopback", findings->loopback, findings->loopback_reason);
	print_quirks(&findings->quirks);
	putchar('\n');
}

static void print_text(const struct survey *survey)
{
	for (const struct findings *findings = survey->devices; findings; findings = findings->next)
		print_device(survey, findings);
	puts(*survey->advice ? "To change:" : "Nothing to change.");
	for (const char *line = survey->advice; *line; line = strchr(line, '\n') + 1) {
		size_t column = (size_t)printf("  - ");

		print_wrapped(line, strcspn(line, "\n"), column, &column);
		putchar('\n');
	}
}

static void print_json_words(const char *key, unsigned set)
{
	const struct ibal_soft_word *word;
	const char *separator = "";

	printf(", \"%s\": [", key);
	for (unsigned i = 0; (word = next_word(set, &i)); separator = ", ")
		printf("%s\"%s\"", separator, word->name);
	putchar(']');
}

static void print_json_port(const struct port_findings *port)
{
	printf("{\"port\": %u, \"mtu\": %u, \"lid\": %u", port->number, mtu_bytes(port),
	       port->attr.lid);
	json_member("state", ibv_port_state_str(port->attr.state));
	if (*port->gid)
		json_member("gid", port->gid);
	if (port->gid_index >= 0)
		printf(", \"gid_index\": %d", port->gid_index);
	json_member("gid_reason", port->gid_reason);
	putchar('}');
}

static void print_json_device(const struct survey *survey, const struct findings *findings)
{
	printf("{\"usable\": %s", *findings->error ? "false" : "true");
	json_member("name", findings->info.name);
	if (*findings->error) {
		json_member("error", findings->error);
		putchar('}');
		return;
	}
	json_member("transport", transport_name(findings));
	printf(", \"ports\": [");
	for (unsigned i = 0; i < findings->port_count; i++) {
		printf("%s", i ? ", " : "");
		print_json_port(&findings->ports[i]);
	}
	if (survey->locked_memory_limit == UINT64_MAX)
		printf("], \"locked_memory_limit\": null");
	else
		printf("], \"locked_memory_limit\": %llu",
		       (unsigned long long)survey->locked_memory_limit);
	printf(", \"limit_applies\": %s", findings->limit_applies ? "true" : "false");
	json_member("fork", findings->fork_safety);
	json_member("fork_reason", findings->fork_reason);
	json_member("loopback", findings->loopback);
	json_member("loopback_reason", findings->loopback_reason);
	print_json_words("quirks", findings->quirks.shown);
	print_json_words("quirks_not_shown", findings->quirks.probed & ~findings->quirks.shown);
	print_json_words("quirks_not_probed", ~findings->quirks.probed);
	print_json_words("quirks_set_by_name", findings->quirks.configured);
	putchar('}');
}

static void print_json(const struct survey *survey)
{
	printf("{\"devices\": [");
	for (const struct findings *findings = survey->devices; findings;
	     findings = findings->next) {
		printf("%s\n  ", findings == survey->devices ? "" : ",");
		print_json_device(survey, findings);
	}
	printf("\n], \"advice\": [");
	for (const char *line = survey->advice; *line; line = strchr(line, '\n') + 1) {
		printf("%s\n  ", line == survey->advice ? "" : ",");
		json_string(line, strcspn(line, "\n"));
	}
	puts("\n]}");
}

void survey_print(const struct survey *survey)
{
	if (options.json)
		print_json(survey);
	else
		print_text(survey);
}
