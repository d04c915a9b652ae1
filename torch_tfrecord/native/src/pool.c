/* Picks land all over the buffer, so small pages would cost a TLB miss or two for each record, and a fault
   for each in every epoch. Blocks therefore come from one arena of huge pages. A freed block waits for a record
   of its own size; the arena's size is what bounds that waste, and a larger buffer goes on in malloc. */
#define _DEFAULT_SOURCE
#include "pool.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

#define HUGE_PAGE ((size_t)2 << 20)
#define ARENA_BYTES (24 * HUGE_PAGE)

static inline size_t up_to(uintptr_t address, size_t multiple) { return (size_t)(0 - address) & (multiple - 1); }

static void open_arena(Pool *pool) {
    pool->arena = malloc(ARENA_BYTES);
    pool->used = up_to((uintptr_t)pool->arena, POOL_STEP);
#ifdef MADV_HUGEPAGE
    if (pool->arena) { /* but not for the start, which is all that a small buffer touches */
        uint8_t *start = pool->arena + HUGE_PAGE / 8;
        madvise(start + up_to((uintptr_t)start, HUGE_PAGE), ARENA_BYTES - 2 * HUGE_PAGE, MADV_HUGEPAGE);
    }
#endif
}

uint8_t *pool_take(Pool *pool, size_t size) {
    size_t class = size_class(size), bytes = (class + 1) * POOL_STEP;
    if (class >= POOL_CLASSES) return malloc(bytes);
    uint8_t *block = pool->free[class];
    if (block) {
        memcpy(&pool->free[class], block, sizeof block);
        return block;
    }
    if (!pool->arena) open_arena(pool);
    if (!pool->arena || bytes > ARENA_BYTES - pool->used) return malloc(bytes);
    pool->used += bytes;
    return pool->arena + pool->used - bytes;
}

bool pool_holds(const Pool *pool, const uint8_t *block) {
    return pool->arena && (uintptr_t)block - (uintptr_t)pool->arena < ARENA_BYTES;
}

void pool_give_back(Pool *pool, uint8_t *block, size_t size) {
    if (!pool_holds(pool, block)) {
        free(block);
        return;
    }
    memcpy(block, &pool->free[size_class(size)], sizeof block);
    pool->free[size_class(size)] = block;
}

void pool_free(Pool *pool) { free(pool->arena); }
