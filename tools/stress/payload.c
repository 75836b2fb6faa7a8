/* Self-checking payloads, in the same byte order on every host. */
#include <endian.h>
#include <string.h>

#include "tools/stress/ledger.h"

/* Some bytes always follow the label, so that a corrupted label is detected. */
#define SHORTEST (sizeof(struct label) + 8)

/* Its own inverse. */
static struct label swapped(struct label label)
{
	return (struct label){ htole32(label.sender), htole32(label.number), htole32(label.salt),
			       htole16(label.length), htole16(label.lane) };
}

uint16_t payload_length(void)
{
	if (one_in(32))
		return SLOT_SIZE;
	return (uint16_t)(SHORTEST + random_below(one_in(4) ? SLOT_SIZE - SHORTEST : 64));
}

void payload_write(uint8_t *buffer, const struct label *label)
{
	struct label wire = swapped(*label);
	uint64_t seed = scramble((uint64_t)label->sender << 32 | label->number) ^
			((uint64_t)label->salt << 32 | (uint64_t)label->length << 16 | label->lane);

	memcpy(buffer, &wire, sizeof(wire));
	for (size_t at = sizeof(wire); at < label->length; at += sizeof(seed)) {
		uint64_t word = htole64(scramble(seed + at));
		size_t left = label->length - at;

		memcpy(buffer + at, &word, left < sizeof(word) ? left : sizeof(word));
	}
}

struct label payload_check(const uint8_t *buffer, uint32_t length)
{
	uint8_t right[SLOT_SIZE];
	struct label label;
	size_t at = 0;

	memcpy(&label, buffer, sizeof(label));
	label = swapped(label);
	if (length < SHORTEST || length > SLOT_SIZE || label.length != length ||
	    label.lane >= LANES)
		fail("a payload of %u bytes arrived, labelled as %u bytes from lane %u", length,
		     label.length, label.lane);
	payload_write(right, &label);
	if (memcmp(buffer, right, length) != 0) {
		while (buffer[at] == right[at])
			at++;
		fail("a payload of %u bytes arrived with %#x, not %#x, at offset %zu", length,
		     buffer[at], right[at], at);
	}
	tally(TALLY_PAYLOADS, 1);
	return label;
}
