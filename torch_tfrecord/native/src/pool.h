/* Memory for the records in a shuffle buffer. */
#ifndef TORCH_TFRECORD_POOL_H
#define TORCH_TFRECORD_POOL_H

#include "core.h"

#define POOL_STEP 64     /* sizes are multiples of a cache line */
#define POOL_CLASSES 512 /* so records of 32 KiB and more come from malloc */

typedef struct {
    uint8_t *arena;
    size_t used;
    uint8_t *free[POOL_CLASSES]; /* for each size, a list that is linked through the blocks' first bytes */
} Pool;

static inline size_t size_class(size_t size) { return size / POOL_STEP; }

/* A block serves any size of the same class. */
uint8_t *pool_take(Pool *pool, size_t size);
void pool_give_back(Pool *pool, uint8_t *block, size_t size);

/* Frees the blocks that the pool holds. The others are malloc's. */
bool pool_holds(const Pool *pool, const uint8_t *block);
void pool_free(Pool *pool);

#endif
