/* The shuffle buffer's storage. */
#ifndef TORCH_TFRECORD_SLOTS_H
#define TORCH_TFRECORD_SLOTS_H

#include "pool.h"

typedef struct {
    uint8_t *data;
    Row row;
} Slot;

typedef struct {
    Slot *slots;
    size_t count, room, bytes;
    Pool pool;
} Slots;

/* Where records go when they leave. */
typedef struct {
    uint8_t *data;
    size_t used, room;
    Row *rows;
} Tray;

typedef struct {
    const int64_t *at;
    size_t count;
} Picks;

bool slots_store(Slots *slots, size_t place, const uint8_t *data, const Row *row);

/* For each of the first `count` picks, the record in that slot goes on the tray and the next of `rows` takes its
   place. A pick past the last slot sends the arriving record itself. With no `rows`, slots are only copied out.
   Later picks are only prefetched. Returns how many fitted on the tray, or -1 when memory runs out. */
ptrdiff_t slots_exchange(Slots *slots, const uint8_t *data, const Row *rows, size_t count, Picks picks, Tray *tray);

void slots_free(Slots *slots);

#endif
