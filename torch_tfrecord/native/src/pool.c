/* The allocator for the shuffle buffer's records. In this file and slots.c, a block is the memory of one record.

   Blocks come from one arena, which decoders see as one byte buffer. It has huge pages, since picks land all over it
   and small pages would cost a TLB miss or two for each record. A freed block is reused only for a record of the same
   size. The arena's size bounds that waste, and what does not fit in it comes from malloc. */
#define _DEFAULT_SOURCE
#include "pool.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

#define HUGE_PAGE ((size_t)2 << 20)
#define EXTRA_BYTES (24 * HUGE_PAGE) /* of the arena, for records being decoded and blocks that are free */
#define LARGEST_ARENA ((size_t)1 << 30)
#define AHEAD 4 /* blocks, to prefetch */

/* Decoders load whole words, and mask off what lies past a record's end. That may be a block that is being filled,
   which ThreadSanitizer would report. */
#ifdef __SANITIZE_THREAD__
#define GAP 128
#else
#define GAP 0
#endif

static inline size_t size_class(size_t size) { return (size + GAP) / POOL_STEP; }
static inline size_t up_to(uintptr_t address, size_t multiple) { return (size_t)(0 - address) & (multiple - 1); }

void prefer_huge_pages(uint8_t *block, size_t size) {
#ifdef MADV_HUGEPAGE
    if (size < 2 * HUGE_PAGE) return;
    size_t start = HUGE_PAGE / 8; /* but not for the start, which is all that a small buffer touches */
    start += up_to((uintptr_t)block + start, HUGE_PAGE);
    madvise(block + start, (size - start) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
#endif
}

static uint8_t *large_block(size_t size) {
    uint8_t *block = malloc(size);
    if (block) prefer_huge_pages(block, size);
    return block;
}

/* Only the pages that get used take memory. */
static void open_arena(Pool *pool, size_t first_block) {
    size_t each = first_block + first_block / 2;
    size_t size = pool->expected < LARGEST_ARENA / each ? pool->expected * each : LARGEST_ARENA;
    if (pool->arena.size < size + EXTRA_BYTES / 2) {
        free(pool->arena.start);
        uint8_t *start = large_block(size + EXTRA_BYTES);
        pool->arena = (Arena){start, start ? size + EXTRA_BYTES : 0, 0};
    }
    if (pool->arena.start) pool->used = POOL_STEP + up_to((uintptr_t)pool->arena.start, POOL_STEP);
}

uint8_t *pool_take(Pool *pool, size_t size) {
    size_t class = size_class(size), bytes = (class + 1) * POOL_STEP;
    if (class >= POOL_CLASSES) return large_block(bytes);
    Stack *stack = &pool->free[class];
    if (stack->count) {
        if (stack->count > AHEAD && bytes <= 1024)
            prefetch_bytes(stack->at[stack->count - 1 - AHEAD], (int64_t)bytes, 1024);
        return stack->at[--stack->count];
    }
    if (!pool->used) open_arena(pool, bytes);
    if (bytes > pool->arena.size - pool->used) return malloc(bytes);
    pool->used += bytes;
    return pool->arena.start + pool->used - bytes;
}

void pool_give_back(Pool *pool, uint8_t *block, size_t size) {
    if (!pool_holds(pool, block)) {
        free(block);
        return;
    }
    Stack *stack = &pool->free[size_class(size)];
    if (stack->count == stack->room) {
        uint8_t **grown = realloc(stack->at, (2 * stack->room + 16) * sizeof block);
        if (!grown) return; /* the block lies idle until the pool ends */
        *stack = (Stack){grown, stack->count, 2 * stack->room + 16};
    }
    stack->at[stack->count++] = block;
}

Arena pool_free(Pool *pool) {
    for (size_t class = 0; class < POOL_CLASSES; class++) free(pool->free[class].at);
    if (pool->used > pool->arena.touched) pool->arena.touched = pool->used;
    return pool->arena;
}
