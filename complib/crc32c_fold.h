/*
 * CRC32C on x86-64 by carry-less multiplication, at any vector width.
 *
 * Multiplying 16 bytes by x^(8n) modulo the polynomial gives 16 bytes that have the same effect on
 * the CRC when added n bytes further on. So the buffer is folded forwards onto its last 16 bytes,
 * which the crc32 instruction then finishes.
 *
 * The includer first defines CRC_TARGET and the type "vector", and afterwards the functions that
 * are only declared here.
 */
#ifndef COMPLIB_CRC32C_FOLD_H
#define COMPLIB_CRC32C_FOLD_H

#include <immintrin.h>

#include "complib/crc32c_pass.h"

typedef vector loose_vector __attribute__((aligned(1), may_alias));

#define WIDTH sizeof(vector)
#define FOLD_MIN 128   /* below this, plain words are as quick */
#define ALIGN_MIN 1024 /* below this, reaching a boundary costs more than it saves */

/* Moves each 16-byte lane that many bytes forwards and adds it to "onto". */
CRC_INLINE vector fold(vector lanes, size_t distance, vector onto);

/* Folds all lanes onto the last. */
CRC_INLINE __m128i narrow(vector lanes);

/* For a distance of d bits: x^(d-33) and x^(d+31) modulo the polynomial, bit-reversed. */
CRC_INLINE __m128i multipliers(size_t distance)
{
	switch (distance) {
	case 16:
		return _mm_set_epi64x(0x493c7d27, 0xf20c0dfe);
	case 32:
		return _mm_set_epi64x(0xba4fc28e, 0x3da6d0cb);
	case 48:
		return _mm_set_epi64x(0xddc0152b, 0x1c291d04);
	case 64:
		return _mm_set_epi64x(0x9e4addf8, 0x740eef02);
	case 128:
		return _mm_set_epi64x(0x0d3b6092, 0x6992cea2);
	default: /* 256 */
		return _mm_set_epi64x(0xb9e02b86, 0xdcb17aa4);
	}
}

CRC_INLINE __m128i fold_lane(__m128i lane, size_t distance, __m128i onto)
{
	__m128i by = multipliers(distance);

	return _mm_clmulepi64_si128(lane, by, 0x00) ^ onto ^ _mm_clmulepi64_si128(lane, by, 0x11);
}

CRC_INLINE uint32_t step(uint32_t crc, uint64_t value, unsigned size)
{
	if (size == 8)
		return (uint32_t)_mm_crc32_u64(crc, value);
	if (size == 4)
		return _mm_crc32_u32(crc, (uint32_t)value);
	return _mm_crc32_u8(crc, (uint8_t)value);
}

CRC_INLINE vector take_vector(struct pass *pass)
{
	vector value = *(const volatile loose_vector *)pass->src;

	if (pass->copying)
		*(volatile loose_vector *)pass->dst = value;
	advance(pass, WIDTH);
	return value;
}

/* Takes four vectors' worth of words and then one vector, to which their CRC is added. */
CRC_INLINE vector take_words_and_vector(struct pass *pass)
{
	uint32_t crc = 0;

#pragma GCC unroll 16
	for (size_t i = 0; i < 4 * WIDTH / 8; i++)
		crc = step(crc, take64(pass), 8);
	return take_vector(pass) ^ (vector) { crc };
}

/* Four independent chains hide the multiplier's latency. Needs three more vectors of input. */
CRC_INLINE vector fold_by_four(vector a, struct pass *pass)
{
	vector b = take_vector(pass);
	vector c = take_vector(pass);
	vector d = take_vector(pass);

	/*
	 * The crc32 instruction runs in parallel with the multiplier. Using both is faster at all
	 * but the widest vectors.
	 */
	while (WIDTH < 64 && pass->left >= 8 * WIDTH) {
		a = fold(a, 8 * WIDTH, take_words_and_vector(pass));
		b = fold(b, 8 * WIDTH, take_vector(pass));
		c = fold(c, 8 * WIDTH, take_vector(pass));
		d = fold(d, 8 * WIDTH, take_vector(pass));
	}
	while (pass->left >= 4 * WIDTH) {
		a = fold(a, 4 * WIDTH, take_vector(pass));
		b = fold(b, 4 * WIDTH, take_vector(pass));
		c = fold(c, 4 * WIDTH, take_vector(pass));
		d = fold(d, 4 * WIDTH, take_vector(pass));
	}
	return fold(fold(a, 2 * WIDTH, c), WIDTH, fold(b, 2 * WIDTH, d));
}

CRC_INLINE uint32_t run_vectors(uint32_t crc, struct pass *pass)
{
	vector lanes = take_vector(pass) ^ (vector) { crc };
	__m128i last;

	if (pass->left >= 3 * WIDTH)
		lanes = fold_by_four(lanes, pass);
	while (pass->left >= WIDTH)
		lanes = fold(lanes, WIDTH, take_vector(pass));
	last = narrow(lanes);
	return step(step(0, (uint64_t)last[0], 8), (uint64_t)last[1], 8);
}

CRC_INLINE uint32_t run(uint32_t crc, struct pass *pass)
{
	/* A store across two cache lines costs more than a load across two. */
	uintptr_t address = pass->copying ? (uintptr_t)pass->dst : (uintptr_t)pass->src;

	if (pass->left >= ALIGN_MIN)
		crc = run_words(crc, pass, -address % WIDTH);
	if (pass->left >= FOLD_MIN)
		crc = run_vectors(crc, pass);
	return run_words(crc, pass, pass->left);
}

static bool has_crc_and_clmul(void)
{
	/*
	 * The application's constructors may call this before the one that initializes the CPU
	 * data.
	 */
	__builtin_cpu_init();
	return __builtin_cpu_supports("sse4.2") && __builtin_cpu_supports("pclmul");
}

#endif
