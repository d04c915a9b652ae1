/* Noting in a `Found` where a feature's values lie. The general parser and its fast paths share these. */
#ifndef TORCH_TFRECORD_FOUND_H
#define TORCH_TFRECORD_FOUND_H

#include "example.h"
#include "wire.h"

static inline Bytes bytes_of(const Cell *cell) { return (Bytes){cell->at, cell->at + cell->size}; }

/* The part of `found` that belongs to one record. */
static inline Found row_of(Found found, size_t row, size_t width) {
    return (Found){found.forms + row * width, found.cells + row * width, found.numbers + row, found.stride};
}

static inline void note(Found in_row, size_t column, Form form, Bytes bytes) {
    in_row.forms[column] = (uint8_t)form;
    in_row.cells[column] = (Cell){bytes.at, (uint32_t)size_of(bytes), 0};
}

/* A run of this kind and size is one number if its first eight bytes, under the mask, have these bits set. */
typedef struct {
    uint64_t mask, bits;
} Pattern;

#define NEVER {0, 1}
#define VARINT_OF(size) {TOP_BITS >> 8 * (8 - size), TOP_BITS >> 8 * (8 - size) >> 8}
static const Pattern one_number[][9] = {
    [UNSET] = {NEVER, NEVER, NEVER, NEVER, NEVER, NEVER, NEVER, NEVER, NEVER},
    [BYTES] = {NEVER, NEVER, NEVER, NEVER, NEVER, NEVER, NEVER, NEVER, NEVER},
    [FLOAT] = {NEVER, NEVER, NEVER, NEVER, {0, 0}, NEVER, NEVER, NEVER, NEVER},
    [INT64] = {NEVER, VARINT_OF(1), VARINT_OF(2), VARINT_OF(3), VARINT_OF(4), VARINT_OF(5), VARINT_OF(6), VARINT_OF(7),
               VARINT_OF(8)},
};

/* For a run of up to eight bytes that `word` starts with. */
static inline bool is_one_number(uint64_t word, size_t size, Kind kind) {
    return (word & one_number[kind][size].mask) == one_number[kind][size].bits;
}

/* Whether `bytes` are one field with this tag. If so, they become its body. */
static inline bool unwrap(Bytes *bytes, uint32_t tag) {
    Field field;
    if (bytes->at == bytes->end || *bytes->at != tag || !read_field(bytes, &field, 0) || bytes->at != bytes->end)
        return false;
    *bytes = field.body;
    return true;
}

/* Nearly every feature is one list of the right kind, which is empty or has one run. */
static inline void note_entry(Found in_row, const Wanted *wanted, Bytes entry, Bytes feature, size_t parts) {
    bool one_list = parts == 1 && wanted->kind && !wanted->in_lists && unwrap(&feature, TAG(wanted->kind, DELIMITED));
    if (one_list && feature.at == feature.end)
        note(in_row, wanted->column, ABSENT, feature);
    else if (one_list && unwrap(&feature, TAG(1, DELIMITED)))
        note(in_row, wanted->column, RUN, feature);
    else
        note(in_row, wanted->column, ENTRY, entry);
}

/* Records lie all over the shuffle buffer. The bulk of a long one is most often a value that is not looked into. */
static inline void prefetch_record(Bytes record) {
    int64_t size = (int64_t)size_of(record);
    prefetch_bytes(record.at, size, size <= 2048 ? size : 128);
    if (size) PREFETCH(record.end - 1);
}

/* The second pass takes this many rows at a time, and prefetches as many ahead: thousands do not fit a core's cache. */
#define TILE_ROWS 32

static inline void prefetch_cell(Found in_row, size_t column) {
    const void *run = in_row.forms[column] == NUMBER ? in_row.forms : in_row.cells[column].at;
    PREFETCH(run);
    PREFETCH((const void *)((uintptr_t)run + 64));
}

#endif
