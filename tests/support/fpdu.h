/* Framing any bytes, well-formed or not, as an FPDU with the right CRC. */
#ifndef TESTS_SUPPORT_FPDU_H
#define TESTS_SUPPORT_FPDU_H

#include "al/provider/soft/iwarp/mpa.h"
#include "complib/bytes.h"

/* Returns the size of the frame. */
static inline size_t fpdu_wrap(uint8_t *frame, const void *segment, size_t len)
{
	struct mpa_builder builder;

	ibal__mpa_frame_begin(&builder, frame, 0, len);
	ibal__mpa_frame_add(&builder, segment, len);
	return ibal__mpa_frame_end(&builder);
}

/* Frames the segment that is already in place, perhaps altered. Returns the size of the frame. */
static inline size_t fpdu_reseal(uint8_t *frame, size_t len)
{
	struct mpa_builder builder;

	ibal__mpa_frame_begin(&builder, frame, len, 0);
	return ibal__mpa_frame_end(&builder);
}

static inline size_t fpdu_segment_len(const uint8_t *frame)
{
	return get_be16(frame);
}

#endif
