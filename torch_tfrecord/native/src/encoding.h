/* Writing Examples and frames. */
#ifndef TORCH_TFRECORD_ENCODING_H
#define TORCH_TFRECORD_ENCODING_H

#include "schema.h"

#define MOST_AXES 8
#define MOST_VARINT 10
#define HEAD_ROOM 48
#define SCALAR_ROOM (HEAD_ROOM + MOST_VARINT)

/* A byte buffer that grows. Once memory has run out, `failed` is set and nothing more is added. */
typedef struct {
    uint8_t *data;
    size_t size, room;
    bool failed;
} Output;

/* A dtype as NumPy spells it: a letter of "biufc" and a size, or 'S' for bytes and 'U' for str. */
typedef struct {
    char letter;
    size_t size;
} Dtype;

/* How one feature is stored. Numbers in a list of kind BYTES go as one entry that holds their bytes. */
typedef struct {
    Kind kind;
    Dtype dtype;
    bool casts; /* whether numbers of other dtypes are taken where they fit */
    int axes;
    ptrdiff_t shape[MOST_AXES]; /* the first size may be -1 */
    Kind scalar; /* INT64 or FLOAT if a value is one int64 or one float32 after a short head, or else UNSET */
    size_t key_size, head_size;
    uint8_t *key;
    uint8_t short_head[HEAD_ROOM]; /* what precedes the values, if it fits here and no length needs two bytes */
} Rule;

static inline bool is_text(const Rule *rule) { return rule->dtype.letter == 'S' || rule->dtype.letter == 'U'; }

static inline bool has_dtype(const Rule *rule, Dtype dtype) {
    return dtype.letter == rule->dtype.letter && dtype.size == rule->dtype.size;
}

bool output_grow(Output *out, size_t more);
static inline bool output_reserve(Output *out, size_t more) {
    return out->room - out->size >= more || output_grow(out, more);
}
void output_append(Output *out, const void *data, size_t size);

/* May write up to MOST_VARINT bytes, whatever the value. */
static inline uint8_t *put_varint(uint8_t *at, uint64_t value) {
#ifdef __GNUC__
    if (value < (uint64_t)1 << 56) { /* with no branch on its length, which the processor would guess wrong */
        size_t more = (size_t)(63 - __builtin_clzll(value | 1)) * 37 >> 8; /* divided by 7 */
        value = (value & 0xfffffff) | (value & 0xfffffff0000000) << 4;
        value = (value & 0x3fff00003fff) | (value & 0xfffc0000fffc000) << 2;
        value = (value & 0x7f007f007f007f) | (value & 0x3f803f803f803f80) << 1;
        value |= first_bytes(TOP_BITS, more);
        memcpy(at, &value, 8);
        return at + more + 1;
    }
#endif
    for (; value >= 0x80; value >>= 7) *at++ = (uint8_t)(value | 0x80);
    *at = (uint8_t)value;
    return at + 1;
}

/* Sets the lengths in a copy of the short head of a rule for numbers. */
static inline void set_lengths(uint8_t *head, size_t size, size_t values) {
    head[1] = (uint8_t)(size - 2 + values);
    head[size - 5] = (uint8_t)(values + 4);
    head[size - 3] = (uint8_t)(values + 2);
    head[size - 1] = (uint8_t)values;
}

/* Most of a table is scalars, so these write a whole entry. They need SCALAR_ROOM bytes, and return its end. */
static inline uint8_t *put_int64_entry(uint8_t *at, const Rule *rule, uint64_t value) {
    size_t head = rule->head_size;
    memcpy(at, rule->short_head, HEAD_ROOM);
    uint8_t *end = put_varint(at + head, value);
    set_lengths(at, head, (size_t)(end - at) - head);
    return end;
}

static inline uint8_t *put_float_entry(uint8_t *at, const Rule *rule, const void *value) {
    size_t head = rule->head_size;
    memcpy(at, rule->short_head, HEAD_ROOM);
    memcpy(at + head, value, 4);
    return at + head + 4;
}

/* Checks that a rule's kind, dtype and shape agree, and fills in its head. */
bool rule_prepare(Rule *rule);

/* An entry is begun, given its values, and ended with what `begin_entry` returned. */
size_t begin_entry(Output *out, const Rule *rule);
void end_entry(Output *out, const Rule *rule, size_t start);
void put_text(Output *out, const void *text, size_t size);
/* False if the rule does not take this dtype, or if a value would change. */
bool put_numbers(Output *out, const Rule *rule, Dtype dtype, const uint8_t *numbers, size_t count);

/* A column that has the same number of values in each row. */
typedef struct {
    const Rule *rule;
    Dtype dtype;
    const uint8_t *data;
    size_t width;
    Kind scalar; /* the rule's, if the dtype is the rule's too */
} DenseColumn;

/* Adds an entry for each column. Returns how many were taken before the first refusal. */
size_t put_row(Output *out, const DenseColumn *columns, size_t count, size_t row);

/* An Example is begun in an empty Output, and given entries. The result points into the Output. */
void begin_example(Output *out);
Bytes end_example(Output *out);
/* The entries of an Example that holds nothing else. False if it is not one. */
bool entries_of(Bytes example, Bytes *entries);

/* Writes 16 bytes more than `size`. */
void put_frame(uint8_t *out, const uint8_t *payload, size_t size);

#endif
