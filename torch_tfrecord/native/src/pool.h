/* Memory for the records in a shuffle buffer. */
#ifndef TORCH_TFRECORD_POOL_H
#define TORCH_TFRECORD_POOL_H

#include "core.h"

#define POOL_STEP 64     /* sizes are multiples of a cache line */
#define POOL_CLASSES 512 /* so records of 32 KiB and more come from malloc */

typedef struct {
    uint8_t *start;
    size_t size;
    size_t touched; /* bytes from the start that have ever been used */
} Arena;

/* Free blocks of one size. They are not linked through their own bytes, which are seldom in this core's cache. */
typedef struct {
    uint8_t **at;
    size_t count, room;
} Stack;

typedef struct {
    size_t expected; /* how many records it will hold */
    Arena arena;     /* an earlier pool's may be put here before the first block is taken */
    size_t used;
    Stack free[POOL_CLASSES];
} Pool;

uint8_t *pool_take(Pool *pool, size_t size);
void pool_give_back(Pool *pool, uint8_t *block, size_t size);

/* Whether a block lies in the arena. Any other came from malloc. */
static inline bool pool_holds(const Pool *pool, const uint8_t *block) {
    return (uintptr_t)block - (uintptr_t)pool->arena.start < pool->arena.size;
}

/* Frees the pool's lists, and returns its arena. The arena is the caller's to free, or to use again. */
Arena pool_free(Pool *pool);

/* Faults on small pages would cost more than filling a large, new block does. */
void prefer_huge_pages(uint8_t *block, size_t size);

#endif
