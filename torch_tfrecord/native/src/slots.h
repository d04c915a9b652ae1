/* The shuffle buffer's storage. A record is copied once, into a memory block from pool.h. It rests in a slot, waits
   in a queue once it is picked, and is then decoded where it lies. */
#ifndef TORCH_TFRECORD_SLOTS_H
#define TORCH_TFRECORD_SLOTS_H

#include "pool.h"

typedef struct {
    uint8_t *data; /* NULL in an empty slot */
    Row row;
} Slot;

typedef struct {
    Slot *at;
    size_t room;
    size_t count, bytes; /* of the records */
} SlotArray;

typedef struct {
    size_t capacity;
    SlotArray resting, waiting;
    Pool pool;
} Slots;

typedef struct {
    const int64_t *at;
    size_t count;
} Picks;

/* The memory blocks of records that were taken together, and are still in use in the arena. */
typedef struct View {
    struct View *next;
    size_t count;
    Span blocks[];
} View;

/* Each of `count` records takes the slot of its pick, and what rested there joins the queue. A pick past the last
   slot sends the record itself to the queue, and a negative one drops it. Later picks are only prefetched.
   Here and below, false or NULL says that memory ran out. */
bool slots_put(Slots *slots, const uint8_t *data, const Row *rows, size_t count, Picks picks);

/* What rests in the picked slots joins the queue. */
bool slots_drain(Slots *slots, Picks picks);

/* Both take the first `count` records off the queue, and describe them in `rows`. A decoder needs them in one byte
   buffer. So records that all lie in the arena are viewed there, and others are copied end to end into `out`. */
View *slots_view(Slots *slots, size_t count, Row *rows);
void slots_pack(Slots *slots, size_t count, Row *rows, uint8_t *out);

/* Frees a list of views, whose memory blocks may then be filled again. */
void slots_release(Slots *slots, View *dropped);

/* Frees everything but the arena, which is returned as by `pool_free`. */
Arena slots_free(Slots *slots);

#endif
