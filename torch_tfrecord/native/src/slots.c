/* The shuffle buffer's storage. A record that leaves is copied out, and its slot is refilled while it is
   still in the cache. */
#include "core.h"

static bool fill(Slots *slots, Slot *slot, const uint8_t *data, const Row *row) {
    int64_t capacity = slot->row.start;
    /* A slot that only ever grew would end up as large as the largest record. */
    if (!slot->data || row->length > capacity || capacity - row->length > 32 + row->length / 64) {
        uint8_t *fresh = malloc((size_t)row->length + 1);
        if (!fresh) return false;
        free(slot->data);
        slot->data = fresh;
        capacity = row->length;
    }
    memcpy(slot->data, data + row->start, (size_t)row->length);
    slots->bytes += (size_t)(row->length - slot->row.length);
    slot->row = *row;
    slot->row.start = capacity;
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

/* For each pick, the record in that slot goes on the tray and the next of `rows` takes its place. A pick
   past the last slot sends the arriving record itself. With no `rows`, slots are only copied out.
   Returns how many picks fitted on the tray, or -1 when memory runs out. */
ptrdiff_t slots_exchange(Slots *slots, const uint8_t *data, const Row *rows, const int64_t *picks, size_t count,
                         Tray *tray) {
    for (size_t i = 0; i < count; i++) {
        if (i + 6 < count && (size_t)picks[i + 6] < slots->count) PREFETCH(&slots->slots[picks[i + 6]]);
        if (i + 2 < count && (size_t)picks[i + 2] < slots->count) {
            const Slot *soon = &slots->slots[picks[i + 2]];
            for (int64_t at = 0; at < soon->row.length && at < 4096; at += 64) PREFETCH(soon->data + at);
        }
        if ((size_t)picks[i] >= slots->count) {
            if (!put_on_tray(tray, data + rows[i].start, &rows[i])) return (ptrdiff_t)i;
            continue;
        }
        Slot *slot = &slots->slots[picks[i]];
        if (!put_on_tray(tray, slot->data, &slot->row)) return (ptrdiff_t)i;
        if (rows && !fill(slots, slot, data, &rows[i])) return -1;
    }
    return (ptrdiff_t)count;
}

void slots_free(Slots *slots) {
    for (size_t i = 0; i < slots->count; i++) free(slots->slots[i].data);
    free(slots->slots);
}
