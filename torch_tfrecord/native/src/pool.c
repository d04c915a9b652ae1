/* Slots and blocks, each with a list of the free ones of every size. */
#define _DEFAULT_SOURCE
#include "pool.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

/* AddressSanitizer is told which bytes are in use, or it would take the pools for one large allocation. */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#define POISON ASAN_POISON_MEMORY_REGION
#define UNPOISON ASAN_UNPOISON_MEMORY_REGION
#else
#define POISON(start, size) ((void)0)
#define UNPOISON(start, size) ((void)0)
#endif

#define MIB ((size_t)1 << 20)
#define HUGE_PAGE (2 * MIB)
#define SLAB_BYTES (64 * MIB) /* only the pages that get used take memory */
#define SLOT_SIZES 512        /* in cache lines. The slot of a longer record is a block. */
#define BLOCK_SIZES (8 * 64)
#define KEPT_BYTES (64 * MIB) /* of free blocks */

/* It lies just before its block. */
typedef struct Header {
    struct Header *next; /* among the free blocks of its size */
    void *allocation;
    size_t size, class;
} Header;

/* The free slots of one size. They are not linked through their own bytes, which are seldom in this core's cache. */
typedef struct {
    uint8_t **at;
    size_t count, room;
} Stack;

typedef struct Slab {
    struct Slab *earlier;
    size_t carved; /* the bytes of its slots, from its second cache line on */
    size_t in_use; /* of those, as `free_idle_slabs` last counted */
} Slab;

Lock pool_lock = NEW_LOCK;
static size_t in_use, peak_in_use;

static Header *free_blocks[BLOCK_SIZES];
static size_t free_block_bytes, largest_block;

static Stack free_slots[SLOT_SIZES];
static Slab *slab; /* the latest */
static size_t carved, slot_bytes, peak_slot_bytes;

static inline size_t up_to(uintptr_t address, size_t multiple) { return (size_t)(0 - address) & (multiple - 1); }

static inline void count_in(size_t size) {
    if ((in_use += size) > peak_in_use) peak_in_use = in_use;
}

/* Shuffled records lie all over their memory. With small pages, each would cost a miss or two in the TLB. */
static void *allocate(size_t size) {
    uint8_t *start = malloc(size);
#ifdef MADV_HUGEPAGE
    if (start && size >= 2 * HUGE_PAGE) {
        size_t first = HUGE_PAGE / 8; /* but not for the start, which is all that a small dataset touches */
        first += up_to((uintptr_t)start + first, HUGE_PAGE);
        madvise(start + first, (size - first) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
    }
#endif
    return start;
}

/* Blocks */

/* Rounds the size up to one of eight in each doubling, and returns the number of that size. */
static size_t block_class(size_t *size) {
    size_t shift = 6;
    while ((*size + ((size_t)1 << shift) - 1) >> shift > 16) shift++;
    size_t steps = (*size + ((size_t)1 << shift) - 1) >> shift;
    *size = steps << shift;
    return 8 * (shift - 6) + steps;
}

static void free_all_blocks(void) {
    for (Header **list = free_blocks; free_block_bytes; list++)
        for (Header *header; (header = *list); free(header->allocation)) {
            *list = header->next;
            free_block_bytes -= header->size;
        }
}

void *block_take(size_t wanted) {
    if (wanted > SIZE_MAX / 4) return NULL;
    size_t size = wanted + 1, class = block_class(&size);
    lock(&pool_lock);
    Header *header = free_blocks[class];
    if (header) {
        free_blocks[class] = header->next;
        free_block_bytes -= size;
    }
    if (size > largest_block) largest_block = size;
    count_in(size);
    unlock(&pool_lock);
    if (!header) {
        uint8_t *start = allocate(sizeof(Header) + LINE + size);
        if (!start) {
            lock(&pool_lock);
            in_use -= size;
            largest_block = 0;
            unlock(&pool_lock);
            return NULL;
        }
        header = (Header *)(start + up_to((uintptr_t)start + sizeof(Header), LINE));
        *header = (Header){NULL, start, size, class};
        POISON(header + 1, size);
    }
    UNPOISON(header + 1, wanted);
    return header + 1;
}

void block_give_back(void *block) {
    if (!block) return;
    Header *header = (Header *)block - 1;
    POISON(block, header->size);
    lock(&pool_lock);
    in_use -= header->size;
    header->next = free_blocks[header->class];
    free_blocks[header->class] = header;
    /* Past the limit, the sizes in demand have probably changed. */
    if ((free_block_bytes += header->size) > KEPT_BYTES + 4 * largest_block) free_all_blocks();
    unlock(&pool_lock);
}

/* Slots */

static inline size_t slot_lines(size_t length) { return (length + LINE - 1) / LINE + 1; }

/* A free slot serves only its own size, so records whose sizes drift would leave ever more of them idle. This
   declines with NULL once about half of the slabs is idle. */
static uint8_t *carve(size_t size) {
    if (carved > 2 * peak_slot_bytes + SLAB_BYTES / 2) return NULL;
    if (!slab || 2 * LINE + slab->carved + size > SLAB_BYTES) {
        Slab *added = allocate(SLAB_BYTES);
        if (!added) return NULL;
        *added = (Slab){slab};
        slab = added;
        POISON(slab + 1, SLAB_BYTES - sizeof(Slab));
    }
    carved += size;
    slab->carved += size;
    return (uint8_t *)slab + up_to((uintptr_t)slab, LINE) + LINE + slab->carved - size;
}

bool slots_take(const Row *rows, size_t count, Record *records) {
    size_t taken = 0, lacking = 0;
    lock(&pool_lock);
    for (size_t i = 0; i < count; i++) {
        size_t lines = slot_lines((size_t)rows[i].length);
        Stack *stack = lines < SLOT_SIZES ? &free_slots[lines] : NULL;
        uint8_t *slot = !stack ? NULL : stack->count ? stack->at[--stack->count] : carve(lines * LINE);
        records[i] = (Record){slot, (uint64_t)rows[i].length, !slot};
        if (slot) UNPOISON(slot, lines * LINE);
        taken += slot ? lines * LINE : 0;
        lacking += !slot;
    }
    if ((slot_bytes += taken) > peak_slot_bytes) peak_slot_bytes = slot_bytes;
    count_in(taken);
    unlock(&pool_lock);
    for (size_t i = 0; lacking; i++) {
        if (records[i].at) continue;
        if (!(records[i].at = block_take(slot_lines(records[i].length) * LINE))) {
            slots_give_back(records, count);
            return false;
        }
        lacking--;
    }
    return true;
}

static inline void push(Stack *stack, uint8_t *slot) {
    if (stack->count == stack->room) {
        uint8_t **grown = realloc(stack->at, (2 * stack->room + 16) * sizeof slot);
        if (!grown) return; /* the slot lies idle until the pool shrinks */
        *stack = (Stack){grown, stack->count, 2 * stack->room + 16};
    }
    stack->at[stack->count++] = slot;
}

void slots_give_back(const Record *records, size_t count) {
    size_t given = 0, blocks = 0;
    lock(&pool_lock);
    for (const Record *record = records; record < records + count; record++) {
        blocks += record->is_block;
        if (record->is_block || !record->at) continue;
        size_t lines = slot_lines(record->length);
        POISON(record->at, lines * LINE);
        push(&free_slots[lines], record->at);
        given += lines * LINE;
    }
    slot_bytes -= given;
    in_use -= given;
    unlock(&pool_lock);
    for (size_t i = 0; blocks && i < count; i++)
        if (records[i].is_block) block_give_back(records[i].at);
}

/* The whole pool */

static void empty_slabs(bool keep_one) {
    for (Stack *stack = free_slots; stack < free_slots + SLOT_SIZES; stack++) {
        free(stack->at);
        *stack = (Stack){0};
    }
    while (slab && (slab->earlier || !keep_one)) {
        Slab *earlier = slab->earlier;
        free(slab);
        slab = earlier;
    }
    in_use -= slot_bytes;
    if (slab) slab->carved = 0;
    carved = slot_bytes = peak_slot_bytes = largest_block = 0;
}

static int by_address(const void *a, const void *b) {
    uintptr_t first = (uintptr_t)*(Slab *const *)a, second = (uintptr_t)*(Slab *const *)b;
    return (first > second) - (first < second);
}

static Slab *slab_of(const uint8_t *slot, Slab **sorted, size_t count) {
    for (; count > 1; count -= count / 2)
        if ((uintptr_t)sorted[count / 2] < (uintptr_t)slot) sorted += count / 2;
    return *sorted;
}

/* Frees the slabs in which no slot is in use, except for the latest. */
static void free_idle_slabs(void) {
    size_t count = 0;
    for (Slab *each = slab; each; each = each->earlier) count++;
    Slab **sorted = malloc(count * sizeof(Slab *));
    if (!sorted) return;
    count = 0;
    for (Slab *each = slab; each; each = each->earlier)
        (sorted[count++] = each)->in_use = each->carved + (each == slab);
    qsort(sorted, count, sizeof(Slab *), by_address);
    for (size_t lines = 0; lines < SLOT_SIZES; lines++)
        for (size_t i = 0; i < free_slots[lines].count; i++)
            slab_of(free_slots[lines].at[i], sorted, count)->in_use -= lines * LINE;
    for (Stack *stack = free_slots; stack < free_slots + SLOT_SIZES; stack++) {
        size_t kept = 0;
        for (size_t i = 0; i < stack->count; i++)
            if (slab_of(stack->at[i], sorted, count)->in_use) stack->at[kept++] = stack->at[i];
        stack->count = kept;
    }
    free(sorted);
    for (Slab **link = &slab, *each; (each = *link);) {
        if (each->in_use) {
            link = &each->earlier;
            continue;
        }
        *link = each->earlier;
        carved -= each->carved;
        free(each);
    }
}

void pool_shrink(bool is_last_reader) {
    lock(&pool_lock);
    if (is_last_reader)
        empty_slabs(true);
    else if (carved - slot_bytes > 2 * SLAB_BYTES)
        free_idle_slabs();
    largest_block = 0;
    if (free_block_bytes > KEPT_BYTES) free_all_blocks();
    unlock(&pool_lock);
}

/* A child would have to copy each page that it writes to, which is dearer than a new one. */
void pool_forget(void) {
    empty_slabs(false);
    free_all_blocks();
}

void pool_measure(size_t *now, size_t *peak) {
    lock(&pool_lock);
    *now = in_use;
    *peak = peak_in_use;
    peak_in_use = in_use;
    unlock(&pool_lock);
}
