/* A record that leaves is copied out, and its slot is refilled while it is still in the cache. */
#include "slots.h"

#define AHEAD 4096 /* bytes of a slot to prefetch. The CPU follows a longer one by itself. */

static inline bool fill(Slots *slots, Slot *slot, const uint8_t *data, const Row *row) {
    size_t length = (size_t)row->length, before = (size_t)slot->row.length;
    if (!slot->data || size_class(length) != size_class(before)) {
        uint8_t *fresh = pool_take(&slots->pool, length);
        if (!fresh) return false;
        if (slot->data) pool_give_back(&slots->pool, slot->data, before);
        slot->data = fresh;
    }
    memcpy(slot->data, data + row->start, length);
    slots->bytes += length - before;
    slot->row = *row;
    return true;
}

bool slots_store(Slots *slots, size_t place, const uint8_t *data, const Row *row) {
    if (place >= slots->room) {
        if (place >= SIZE_MAX / 4 / sizeof(Slot)) return false;
        size_t room = place + place / 2 + 16;
        Slot *grown = realloc(slots->slots, room * sizeof(Slot));
        if (!grown) return false;
        slots->slots = grown;
        slots->room = room;
    }
    while (slots->count <= place) slots->slots[slots->count++] = (Slot){0};
    return fill(slots, &slots->slots[place], data, row);
}

static bool put_on_tray(Tray *tray, const uint8_t *record, const Row *row) {
    size_t length = (size_t)row->length;
    if (length > tray->room - tray->used) return false;
    if (length) memcpy(tray->data + tray->used, record, length);
    *tray->rows = *row;
    tray->rows++->start = (int64_t)tray->used;
    tray->used += length;
    return true;
}

ptrdiff_t slots_exchange(Slots *slots, const uint8_t *data, const Row *rows, size_t count, Picks picks, Tray *tray) {
    for (size_t i = 0; i < count; i++) {
        if (i + 8 < picks.count && (size_t)picks.at[i + 8] < slots->count) {
            PREFETCH(&slots->slots[picks.at[i + 8]].data);
            PREFETCH(&slots->slots[picks.at[i + 8]].row.damage);
        }
        if (i + 2 < picks.count && (size_t)picks.at[i + 2] < slots->count) {
            const Slot *soon = &slots->slots[picks.at[i + 2]];
            for (int64_t at = 0; at < soon->row.length && at < AHEAD; at += 64) PREFETCH(soon->data + at);
        }
        if ((size_t)picks.at[i] >= slots->count) {
            if (!put_on_tray(tray, data + rows[i].start, &rows[i])) return (ptrdiff_t)i;
            continue;
        }
        Slot *slot = &slots->slots[picks.at[i]];
        if (!put_on_tray(tray, slot->data, &slot->row)) return (ptrdiff_t)i;
        if (rows && !fill(slots, slot, data, &rows[i])) return -1;
    }
    return (ptrdiff_t)count;
}

void slots_free(Slots *slots) {
    for (size_t i = 0; i < slots->count; i++) {
        uint8_t *block = slots->slots[i].data;
        if (!pool_holds(&slots->pool, block)) free(block);
    }
    pool_free(&slots->pool);
    free(slots->slots);
}
