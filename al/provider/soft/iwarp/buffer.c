#include "al/provider/soft/iwarp/buffer.h"

#include <stdlib.h>

/* Both searches start at the first place, so the same few blocks stay warm. */
bool ibal__iwarp_buffer_borrow(struct iwarp_buffer *buffer, struct soft_dev *dev)
{
	for (size_t i = 0; i < ARRAY_SIZE(dev->spare_blocks) && !buffer->block; i++) {
		if (load_relaxed(&dev->spare_blocks[i]))
			buffer->block = atomic_exchange(&dev->spare_blocks[i], NULL);
	}
	if (unlikely(!buffer->block))
		buffer->block = malloc(IWARP_BUFFER_SIZE);
	return buffer->block;
}

void ibal__iwarp_buffer_return(struct iwarp_buffer *buffer, struct soft_dev *dev)
{
	void *block = buffer->block;

	if (!block)
		return;
	*buffer = (struct iwarp_buffer){ 0 };
	for (size_t i = 0; i < ARRAY_SIZE(dev->spare_blocks); i++) {
		void *none = NULL;

		if (!load_relaxed(&dev->spare_blocks[i]) &&
		    atomic_compare_exchange_strong(&dev->spare_blocks[i], &none, block))
			return;
	}
	free(block);
}
