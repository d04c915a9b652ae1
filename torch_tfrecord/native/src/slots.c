/* Moving records into the shuffle buffer's slots, from there to its queue, and out. */
#include "slots.h"

#include "avx2.h"

#define CACHE_BYTES (16 << 20) /* that a reader can hope to have of the shared cache */

static bool make_room(SlotArray *array, size_t wanted) {
    if (wanted <= array->room) return true;
    if (wanted >= SIZE_MAX / 4 / sizeof(Slot)) return false;
    size_t room = wanted + wanted / 2 + 16;
    Slot *grown = realloc(array->at, room * sizeof(Slot));
    if (!grown) return false;
    memset(grown + array->room, 0, (room - array->room) * sizeof(Slot));
    array->at = grown;
    array->room = room;
    return true;
}

static inline void place(SlotArray *array, size_t where, Slot slot) {
    array->at[where] = slot;
    array->count++;
    array->bytes += (size_t)slot.row.length;
}

static inline void vacate(Slots *slots, size_t pick) {
    Slot *slot = &slots->resting.at[pick];
    if (!slot->data) return;
    place(&slots->waiting, slots->waiting.count, *slot);
    slots->resting.count--;
    slots->resting.bytes -= (size_t)slot->row.length;
    slot->data = NULL;
}

static inline void prefetch_slot(const Slots *slots, Picks picks, size_t i) {
    if (i >= picks.count || (size_t)picks.at[i] >= slots->resting.room) return;
    PREFETCH(&slots->resting.at[picks.at[i]]);
    PREFETCH((const char *)&slots->resting.at[picks.at[i] + 1] - 1);
}

static inline void fill(const Slots *slots, uint8_t *block, const uint8_t *record, size_t length) {
    bool rests_long = (double)slots->capacity * (double)length >= CACHE_BYTES && pool_holds(&slots->pool, block);
    if (!rests_long || !stream_record(block, record, length)) copy_record(block, record, length, record + length);
}

static bool put_all(Slots *slots, const uint8_t *data, const Row *rows, size_t count, Picks picks) {
    if (!make_room(&slots->waiting, slots->waiting.count + count)) return false;
    for (size_t i = 0; i < count; i++) {
        prefetch_slot(slots, picks, i + 8);
        if (picks.at[i] < 0) continue;
        size_t pick = (size_t)picks.at[i], length = (size_t)rows[i].length;
        if (pick < slots->capacity && !make_room(&slots->resting, pick + 1)) return false;
        Slot arriving = {pool_take(&slots->pool, length), rows[i]};
        if (!arriving.data) return false;
        fill(slots, arriving.data, data + rows[i].start, length);
        if (pick < slots->capacity) {
            vacate(slots, pick);
            place(&slots->resting, pick, arriving);
        } else {
            place(&slots->waiting, slots->waiting.count, arriving);
        }
    }
    return true;
}

bool slots_put(Slots *slots, const uint8_t *data, const Row *rows, size_t count, Picks picks) {
    bool fine = put_all(slots, data, rows, count, picks);
    finish_streaming();
    return fine;
}

bool slots_drain(Slots *slots, Picks picks) {
    if (!make_room(&slots->waiting, slots->waiting.count + picks.count)) return false;
    for (size_t i = 0; i < picks.count; i++) {
        prefetch_slot(slots, picks, i + 8);
        if ((size_t)picks.at[i] < slots->resting.room) vacate(slots, (size_t)picks.at[i]);
    }
    return true;
}

static void dequeue(SlotArray *waiting, size_t count) {
    for (size_t i = 0; i < count; i++) waiting->bytes -= (size_t)waiting->at[i].row.length;
    waiting->count -= count;
    if (waiting->count) memmove(waiting->at, waiting->at + count, waiting->count * sizeof(Slot));
}

View *slots_view(Slots *slots, size_t count, Row *rows) {
    View *view = malloc(sizeof(View) + count * sizeof(Span));
    if (!view) return NULL;
    view->count = count;
    for (size_t i = 0; i < count; i++) {
        const Slot *slot = &slots->waiting.at[i];
        view->blocks[i] = (Span){slot->data - slots->pool.arena.start, slot->row.length};
        rows[i] = slot->row;
        rows[i].start = view->blocks[i].start;
    }
    dequeue(&slots->waiting, count);
    return view;
}

void slots_pack(Slots *slots, size_t count, Row *rows, uint8_t *out) {
    for (size_t i = 0, used = 0; i < count; used += (size_t)rows[i++].length) {
        const Slot *slot = &slots->waiting.at[i];
        if (i + 4 < count) prefetch_bytes(slot[4].data, slot[4].row.length, 512);
        rows[i] = slot->row;
        rows[i].start = (int64_t)used;
        copy_record(out + used, slot->data, (size_t)slot->row.length, slot[i + 1 < count].data);
        pool_give_back(&slots->pool, slot->data, (size_t)slot->row.length);
    }
    dequeue(&slots->waiting, count);
}

void slots_release(Slots *slots, View *dropped) {
    for (View *view; (view = dropped); free(view)) {
        for (const Span *block = view->blocks; block < view->blocks + view->count; block++)
            pool_give_back(&slots->pool, slots->pool.arena.start + block->start, (size_t)block->length);
        dropped = view->next;
    }
}

static void free_slots(const Pool *pool, Slot *slots, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (slots[i].data && !pool_holds(pool, slots[i].data)) free(slots[i].data);
    free(slots);
}

Arena slots_free(Slots *slots) {
    free_slots(&slots->pool, slots->resting.at, slots->resting.room);
    free_slots(&slots->pool, slots->waiting.at, slots->waiting.count);
    return pool_free(&slots->pool);
}
