/* The words that may follow "soft:" in a device's name. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "al/provider/soft/parts.h"

#define DEFAULT_SEED 1
#define DEFAULT_STALL_MS 30000
#define MOST_SLOW_US 10000000

#define MLX5                                                                                \
	(IBAL_SOFT_ERASED | IBAL_SOFT_JUNK | IBAL_SOFT_ASYNC_FLUSH | IBAL_SOFT_LAZY_SLOTS | \
	 IBAL_SOFT_ROUNDED | IBAL_SOFT_REUSED_KEYS | IBAL_SOFT_EIO_UNPLUG)
#define RXE                                                                                       \
	(IBAL_SOFT_JUNK | IBAL_SOFT_ASYNC_FLUSH | IBAL_SOFT_QUIET_FLUSH | IBAL_SOFT_STUCK_RECVS | \
	 IBAL_SOFT_REPEATED_LAST_WQE | IBAL_SOFT_LOST_SRQ_BUFFER | IBAL_SOFT_QUEUED_REFUSAL |     \
	 IBAL_SOFT_ROUNDED | IBAL_SOFT_RXE_STATUS | IBAL_SOFT_SILENT_UNPLUG)
#define SIW                                                                                       \
	(IBAL_SOFT_DOUBLED | IBAL_SOFT_REORDERED | IBAL_SOFT_QUIET_FLUSH |                        \
	 IBAL_SOFT_DESTROY_FLUSH | IBAL_SOFT_DEAD_POSTS | IBAL_SOFT_NO_LAST_WQE |                 \
	 IBAL_SOFT_NEGATIVE_ERRNO | IBAL_SOFT_SILENT_REFUSAL | IBAL_SOFT_QUEUED_REFUSAL |         \
	 IBAL_SOFT_ROUNDED | IBAL_SOFT_NO_RESIZE | IBAL_SOFT_REUSED_QPN | IBAL_SOFT_FEW_OPCODES | \
	 IBAL_SOFT_EARLY_SUCCESS | IBAL_SOFT_NO_RNR | IBAL_SOFT_SIW_STATUS |                      \
	 IBAL_SOFT_SILENT_UNPLUG)

#define QUIRK(name, bit, help)                                    \
	{                                                         \
		name, IBAL_SOFT_WORD_QUIRK, IBAL_SOFT_##bit, help \
	}

static const struct ibal_soft_word words[] = {
	{ "mlx5", IBAL_SOFT_WORD_PROFILE, MLX5, "like mlx5, from reading its source" },
	{ "rxe", IBAL_SOFT_WORD_PROFILE, RXE, "like Soft-RoCE, as measured" },
	{ "siw", IBAL_SOFT_WORD_PROFILE, SIW, "like Soft-iWARP, as measured" },
	QUIRK("erased", ERASED, "destroying a QP erases its unpolled entries"),
	QUIRK("doubled", DOUBLED, "a flushed send gets two entries"),
	QUIRK("dropped", DROPPED, "half of all flushed requests get no entry"),
	QUIRK("reordered", REORDERED, "a send or write completes before an earlier read"),
	QUIRK("junk", JUNK, "an error entry has junk in all but wr_id, status and qp_num"),
	QUIRK("async-flush", ASYNC_FLUSH, "flushing comes a millisecond after the error state"),
	QUIRK("quiet-flush", QUIET_FLUSH, "an error entry does not wake a solicited-only arming"),
	QUIRK("destroy-flush", DESTROY_FLUSH, "destroying a QP flushes what is still queued"),
	QUIRK("dead-posts", DEAD_POSTS, "posts in the error state succeed and never complete"),
	QUIRK("stuck-recvs", STUCK_RECVS,
	      "a receive posted in the error state waits for a send or a modify"),
	QUIRK("no-last-wqe", NO_LAST_WQE, "the last-WQE event never comes"),
	QUIRK("late-last-wqe", LATE_LAST_WQE, "the last-WQE event comes 20 ms after the flush"),
	QUIRK("repeated-last-wqe", REPEATED_LAST_WQE,
	      "the last-WQE event repeats at each send or modify in the error state"),
	QUIRK("lost-srq-buffer", LOST_SRQ_BUFFER,
	      "a QP that fails after receiving loses the SRQ buffer that it was filling"),
	QUIRK("negative-errno", NEGATIVE_ERRNO, "a refused post returns -errno, and not errno"),
	QUIRK("silent-refusal", SILENT_REFUSAL,
	      "a chain of sends that is refused midway returns 0"),
	QUIRK("queued-refusal", QUEUED_REFUSAL,
	      "a send that is refused first in its post is queued all the same, and not named"),
	QUIRK("lazy-slots", LAZY_SLOTS, "a send's slot is free only once a later entry is polled"),
	QUIRK("rounded", ROUNDED, "queue sizes are rounded up to a power of two, less one"),
	QUIRK("no-resize", NO_RESIZE, "a CQ cannot be resized"),
	QUIRK("reused-qpn", REUSED_QPN, "a destroyed QP's number is issued again at once"),
	QUIRK("reused-keys", REUSED_KEYS, "a deregistered MR's key is issued again at once"),
	QUIRK("few-opcodes", FEW_OPCODES, "no atomics, immediate data, windows or invalidation"),
	QUIRK("early-success", EARLY_SUCCESS,
	      "a send or write that the peer refuses succeeds, and then the link breaks"),
	QUIRK("no-rnr", NO_RNR, "a send that finds no receive succeeds, and then the link breaks"),
	QUIRK("rxe-status", RXE_STATUS,
	      "a bad lkey gives WR_FLUSH_ERR on a send, and LOC_QP_OP_ERR on a receive"),
	QUIRK("siw-status", SIW_STATUS,
	      "a bad lkey gives LOC_QP_OP_ERR on a send, and GENERAL_ERR on a receive"),
	QUIRK("eio-unplug", EIO_UNPLUG,
	      "after an unplug nothing is flushed, and destroys give EIO"),
	QUIRK("silent-unplug", SILENT_UNPLUG,
	      "an unplug goes unnoticed unless a QP is connected by address"),
	{ "seed", IBAL_SOFT_WORD_SETTING, 0, "seeds every random choice; the default is 1" },
	{ "faults", IBAL_SOFT_WORD_SETTING, 0, "one in so many calls and requests fails" },
	{ "unit", IBAL_SOFT_WORD_SETTING, 0,
	  "opens of one unit, 1 to 255, are unplugged together" },
	{ "stall", IBAL_SOFT_WORD_SETTING, 0,
	  "milliseconds for which a connection's peer may stall; the default is 30000, and 0 no limit" },
	{ "mpa", IBAL_SOFT_WORD_SETTING, 0, "the MPA revision to connect with; the default is 2" },
	{ "slow", IBAL_SOFT_WORD_SETTING, 0,
	  "microseconds that each destroy and each modify takes" },
};

const struct ibal_soft_word *ibal_soft_get_word(unsigned index)
{
	return index < ARRAY_SIZE(words) ? &words[index] : NULL;
}

static const struct ibal_soft_word *find(const char *text, size_t length)
{
	for (size_t i = 0; i < ARRAY_SIZE(words); i++) {
		if (strlen(words[i].name) == length && !memcmp(words[i].name, text, length))
			return &words[i];
	}
	return NULL;
}

static int unknown(const char *text, size_t length)
{
	char known[512];
	char *end = known;

	for (size_t i = 0; i < ARRAY_SIZE(words); i++) {
		size_t room = sizeof(known) - (size_t)(end - known);
		int size = snprintf(end, room, " %s%s", words[i].name,
				    words[i].kind == IBAL_SOFT_WORD_SETTING ? "=N" : "");

		end += min_size((size_t)size, room - 1);
	}
	return ibal_set_error(-EINVAL, "the soft device does not know \"%.*s\"; its words are%s",
			      (int)min_size(length, IBAL_DEV_NAME_MAX), text, known);
}

/* text is what follows the word, up to end. */
static int parse_setting(const char *name, const char *text, const char *end,
			 struct soft_config *config)
{
	uint64_t *value = &config->seed;
	uint64_t most = UINT64_MAX;
	char *rest = NULL;

	if (!strcmp(name, "faults")) {
		value = &config->one_in;
		most = UINT32_MAX;
	} else if (!strcmp(name, "unit")) {
		value = &config->unit;
		most = IBAL_SOFT_MAX_UNIT;
	} else if (!strcmp(name, "stall")) {
		value = &config->stall_ms;
		most = INT32_MAX;
	} else if (!strcmp(name, "mpa")) {
		value = &config->mpa;
		most = 2;
	} else if (!strcmp(name, "slow")) {
		value = &config->slow_us;
		most = MOST_SLOW_US;
	}
	errno = 0;
	if (text[0] == '=' && text[1] >= '0' && text[1] <= '9')
		*value = strtoull(text + 1, &rest, text[2] == 'x' ? 16 : 10);
	if (rest != end || errno || *value > most)
		return ibal_set_error(-EINVAL,
				      "the soft device's %s takes a number up to %" PRIu64
				      ", as in soft:%s=7",
				      name, most, name);
	return 0;
}

static int parse_word(const char *text, size_t length, struct soft_config *config)
{
	size_t minus = text[0] == '-';
	size_t name_length = strcspn(text, "=,");
	const struct ibal_soft_word *word = find(text + minus, name_length - minus);

	if (word && word->kind == IBAL_SOFT_WORD_SETTING && !minus)
		return parse_setting(word->name, text + name_length, text + length, config);
	if (!word || !word->quirks || name_length != length)
		return unknown(text, length);
	if (minus)
		config->quirks &= ~word->quirks;
	else
		config->quirks |= word->quirks;
	return 0;
}

int ibal__soft_parse_name(const char *name, struct soft_config *config)
{
	const char *text = strchrnul(name, ':');

	*config = (struct soft_config){ .seed = DEFAULT_SEED, .stall_ms = DEFAULT_STALL_MS };
	while (*text) {
		size_t length = strcspn(++text, ",");
		int err = length ? parse_word(text, length, config) : 0;

		if (err)
			return err;
		text += length;
	}
	return 0;
}
