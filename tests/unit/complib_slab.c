/* The slab allocator. Builds with a sanitizer give each block a chunk, so only this shares them. */
#include "complib/slab.h"
#include "tests/support/test.h"

#include <stdlib.h>
#include <string.h>

#define BLOCKS 300
#define LIMIT 16384
#define PAGE 4096

static struct slabs slabs = { .chunk_limit = LIMIT };

static bool is_filled(const unsigned char *block, size_t size, unsigned char with)
{
	return block[0] == with && !memcmp(block, block + 1, size - 1);
}

TEST(slab_blocks_are_zeroed_aligned_and_apart_through_any_order_of_frees)
{
	static const size_t sizes[] = { 1, 56, 57, 440, 2 * LIMIT };
	unsigned char *blocks[BLOCKS] = { NULL };
	unsigned seed = 1;

	for (int move = 0; move < 20 * BLOCKS; move++) {
		const unsigned i = (unsigned)rand_r(&seed) % BLOCKS;
		const size_t size = sizes[i % ARRAY_SIZE(sizes)];

		if (blocks[i]) {
			require(is_filled(blocks[i], size, (unsigned char)(i | 1)));
			ibal__slab_free(blocks[i]);
			blocks[i] = NULL;
			continue;
		}
		blocks[i] = ibal__slab_alloc(&slabs, i % 2, size);
		require(blocks[i] && is_filled(blocks[i], size, 0));
		require_eq((uintptr_t)blocks[i] % CACHE_LINE, 0);
		memset(blocks[i], (int)(i | 1), size);
	}
	for (unsigned i = 0; i < BLOCKS; i++)
		ibal__slab_free(blocks[i]);
	require_eq(slabs.by_kind.count, 0);
}

/* 248 bytes and a header are four lines, and so a divisor of the page. */
TEST(slab_blocks_of_one_kind_are_neighbours_and_start_at_many_offsets_in_a_page)
{
	char *blocks[2][BLOCKS];
	unsigned neighbours = 0;
	uint64_t lines = 0;

	for (unsigned i = 0; i < 2 * BLOCKS; i++)
		blocks[i % 2][i / 2] = ibal__slab_alloc(&slabs, i % 2, 248);
	for (unsigned i = 1; i < BLOCKS; i++) {
		neighbours += blocks[0][i] - blocks[0][i - 1] == 5 * CACHE_LINE;
		lines |= UINT64_C(1) << (uintptr_t)blocks[0][i] % PAGE / CACHE_LINE;
	}
	require_ge(neighbours, BLOCKS * 9 / 10);
	require_ge(__builtin_popcountll(lines), LIMIT / (5 * CACHE_LINE));
	for (unsigned i = 0; i < 2 * BLOCKS; i++)
		ibal__slab_free(blocks[i % 2][i / 2]);
}

TEST(a_slab_reuses_a_freed_block_before_it_grows)
{
	void *blocks[8];

	for (size_t i = 0; i < ARRAY_SIZE(blocks); i++)
		blocks[i] = ibal__slab_alloc(&slabs, 0, 100);
	ibal__slab_free(blocks[2]);
	require(ibal__slab_alloc(&slabs, 0, 100) == blocks[2]);
	for (size_t i = 0; i < ARRAY_SIZE(blocks); i++)
		ibal__slab_free(blocks[i]);
}
