/* The pipeline's memory: slots for records, and blocks for tensors and all else that is large.

   All readers of a process share it, and any thread may call. Freed memory is used again, because the system would
   take as long to clear new pages as we take to fill them. */
#ifndef TORCH_TFRECORD_POOL_H
#define TORCH_TFRECORD_POOL_H

#include "locks.h"

#define LINE 64 /* bytes in a cache line */

_Static_assert(LINE >= OVERREAD, "a slot's extra line must cover what a parser loads past its record");

/* A block starts on a cache line, and takes at most an eighth more than its size. NULL if memory ran out. */
void *block_take(size_t size);
void block_give_back(void *block); /* which may be NULL */

/* A record in its slot. The slot has a cache line more than the record's own lines. That is what a parser may load
   past a record's end, and it holds the record's `Place`. */
typedef struct {
    uint8_t *at;
    uint64_t length : 63, is_block : 1; /* a slot that does not suit the slabs is a block */
} Record;

/* Where a record was read. The fields are those of a `Row`. */
typedef struct {
    int64_t offset, shard, number, damage, pass;
} Place;

/* A long record may be written past the cache, in whole lines, so its place starts a new line. */
static inline Place *place_of(Record record) {
    size_t step = record.length < 1024 ? 8 : LINE;
    return (Place *)(record.at + ((record.length + step - 1) & ~(step - 1)));
}

/* Takes a slot for the length of each row. If memory runs out, it takes none and returns false. */
bool slots_take(const Row *rows, size_t count, Record *records);
void slots_give_back(const Record *records, size_t count);

/* After a reader has closed: returns idle memory to the system, but for a little that the next epoch will use. */
void pool_shrink(bool is_last_reader);

/* The bytes of slots and blocks in use, and the most that have been since the last call. */
void pool_measure(size_t *now, size_t *peak);

/* For the fork handlers, which hold the lock over the fork. A child gives up its parent's slots and free blocks. */
extern Lock pool_lock;
void pool_forget(void);

#endif
