/* Writing Examples and frames. The bytes are those that protobuf gives: packed numbers, and the shortest varints. */
#include "encoding.h"

#include <math.h>

#define FIRST_FIELD 0x0a
#define SECOND_FIELD 0x12
#define EXAMPLE_HEAD (1 + MOST_VARINT)
#define FIRST_ROOM 1000 /* the most that glibc hands out from its quickest cache */

bool output_grow(Output *out, size_t more) {
    size_t room = out->size + more + out->size / 2;
    uint8_t *data = out->failed || more > PTRDIFF_MAX / 2 ? NULL : realloc(out->data, room);
    if (!data) {
        out->failed = true;
        out->room = out->size;
        return false;
    }
    out->data = data;
    out->room = room;
    return true;
}

void output_append(Output *out, const void *data, size_t size) {
    if (!size || !output_reserve(out, size)) return;
    memcpy(out->data + out->size, data, size);
    out->size += size;
}

static size_t field_size(size_t size) {
    size_t head = 2;
    for (size_t rest = size; rest >= 0x80; rest >>= 7) head++;
    return head + size;
}

/* Writes no byte past its end, where values may already lie. */
static uint8_t *put_tag(uint8_t *at, uint8_t tag, size_t size) {
    for (*at++ = tag; size >= 0x80; size >>= 7) *at++ = (uint8_t)(size | 0x80);
    *at = (uint8_t)size;
    return at + 1;
}

/* Text comes with a tag for each item. Numbers share one, which an empty packed list goes without. */
static bool shares_tag(const Rule *rule, size_t values) { return !is_text(rule) && (values || rule->kind == BYTES); }

static size_t list_size(const Rule *rule, size_t values) {
    return shares_tag(rule, values) ? field_size(values) : values;
}

static size_t entry_size(const Rule *rule, size_t values) {
    return field_size(rule->key_size) + field_size(field_size(list_size(rule, values)));
}

static size_t head_size(const Rule *rule, size_t values) { return field_size(entry_size(rule, values)) - values; }

/* Writes the head of an entry: all that precedes its `values` bytes of values. */
static void put_head(uint8_t *at, const Rule *rule, size_t values) {
    size_t list = list_size(rule, values);
    at = put_tag(at, FIRST_FIELD, entry_size(rule, values));
    at = put_tag(at, FIRST_FIELD, rule->key_size);
    memcpy(at, rule->key, rule->key_size);
    at = put_tag(at + rule->key_size, SECOND_FIELD, field_size(list));
    at = put_tag(at, (uint8_t)(rule->kind << 3 | 2), list);
    if (shares_tag(rule, values)) put_tag(at, FIRST_FIELD, values);
}

static bool is_whole(Dtype dtype) { return dtype.letter == 'b' || dtype.letter == 'i' || dtype.letter == 'u'; }
static bool is_real(Dtype dtype) { return dtype.letter == 'f' && (dtype.size == 4 || dtype.size == 8); }

bool rule_prepare(Rule *rule) {
    size_t size = rule->dtype.size;
    bool sized = size == 1 || size == 2 || size == 4 || size == 8;
    bool fine = rule->kind == BYTES   ? is_text(rule) || sized || (size == 16 && rule->dtype.letter == 'c')
                : rule->kind == INT64 ? is_whole(rule->dtype) && sized
                                      : rule->kind == FLOAT && is_real(rule->dtype);
    for (int axis = 0; axis < rule->axes; axis++) fine &= rule->shape[axis] > 0 || (!axis && rule->shape[0] == -1);
    if (!fine) return false;
    rule->head_size = head_size(rule, 1);
    if (rule->head_size > HEAD_ROOM) return true;
    put_head(rule->short_head, rule, rule->kind == FLOAT ? 4 : 1);
    bool native = rule->kind == FLOAT ? size == 4 : rule->kind == INT64 && size == 8 && rule->dtype.letter == 'i';
    rule->scalar = native && !rule->axes ? rule->kind : UNSET;
    return true;
}

size_t begin_entry(Output *out, const Rule *rule) {
    size_t start = out->size;
    if (!output_reserve(out, rule->head_size + HEAD_ROOM)) return start;
    memcpy(out->data + start, rule->short_head, HEAD_ROOM);
    out->size += rule->head_size;
    return start;
}

/* The values were put after a head of the usual size. They move if their real head has another size. */
NEVER_INLINE void end_unusual(Output *out, const Rule *rule, size_t start, size_t values) {
    size_t head = head_size(rule, values);
    if (!output_reserve(out, 4 * MOST_VARINT)) return;
    memmove(out->data + start + head, out->data + start + rule->head_size, values);
    put_head(out->data + start, rule, values);
    out->size = start + head + values;
}

void end_entry(Output *out, const Rule *rule, size_t start) {
    if (out->failed) return;
    size_t values = out->size - start - rule->head_size;
    if (values && values < 128 - HEAD_ROOM && rule->head_size <= HEAD_ROOM && !is_text(rule))
        set_lengths(out->data + start, rule->head_size, values);
    else
        end_unusual(out, rule, start, values);
}

void put_text(Output *out, const void *text, size_t size) {
    uint8_t tag[1 + MOST_VARINT];
    output_append(out, tag, (size_t)(put_tag(tag, FIRST_FIELD, size) - tag));
    output_append(out, text, size);
}

/* False for a uint64 that an int64 cannot hold. */
static inline bool load_whole(Dtype dtype, const uint8_t *at, int64_t *value) {
    bool sign = dtype.letter == 'i';
    switch (dtype.size) {
    case 8: *value = (int64_t)load64(at); return sign || *value >= 0;
    case 4: *value = sign ? (int64_t)(int32_t)load32(at) : (int64_t)load32(at); return true;
    case 2: *value = sign ? (int16_t)(at[0] | at[1] << 8) : at[0] | at[1] << 8; return true;
    default: *value = sign ? (int8_t)*at : dtype.letter == 'b' ? *at != 0 : *at; return true;
    }
}

static inline bool whole_fits(Dtype dtype, int64_t value) {
    if (dtype.letter == 'i' && dtype.size == 8) return true;
    if (dtype.letter == 'b') return value == 0 || value == 1;
    if (dtype.size == 8) return value >= 0;
    int64_t range = (int64_t)1 << 8 * dtype.size, least = dtype.letter == 'i' ? -range / 2 : 0;
    return value >= least && value < least + range;
}

/* Floats may round, but not overflow. A large one may be an id or a time, so it changes only where float32 was asked
   for. Where float64 was asked for, none changes. */
static inline bool narrow(const Rule *rule, double value, float *narrowed) {
    double size = fabs(value);
    if (size >= 0x1.ffffffp127 && !isinf(value)) return false;
    *narrowed = (float)value;
    bool may_round = rule->casts ? rule->dtype.size == 4 : size <= 0x1p24 || size > 0x1p64;
    return may_round || (double)*narrowed == value || isnan(value);
}

static bool put_wholes(Output *out, const Rule *rule, Dtype dtype, const uint8_t *numbers, size_t count) {
    uint8_t *at = out->data + out->size;
    for (size_t i = 0; i < count; i++) {
        int64_t value;
        if (!load_whole(dtype, numbers + i * dtype.size, &value) || !whole_fits(rule->dtype, value)) return false;
        if (rule->kind == INT64) {
            at = put_varint(at, (uint64_t)value);
        } else {
            memcpy(at, &value, 8);
            at += rule->dtype.size;
        }
    }
    out->size = (size_t)(at - out->data);
    return true;
}

static bool put_reals(Output *out, const Rule *rule, Dtype dtype, const uint8_t *numbers, size_t count) {
    size_t size = rule->kind == FLOAT ? 4 : rule->dtype.size;
    for (size_t i = 0; i < count; i++, numbers += dtype.size, out->size += size) {
        double value;
        float single;
        int64_t whole;
        if (is_whole(dtype)) {
            if (!load_whole(dtype, numbers, &whole) || whole > 1 << 24 || whole < -(1 << 24)) return false;
            value = (double)whole;
        } else if (dtype.size == 4) {
            memcpy(&single, numbers, 4);
            value = single;
        } else {
            memcpy(&value, numbers, 8);
        }
        if (size == 8) {
            memcpy(out->data + out->size, &value, 8);
        } else {
            if (!narrow(rule, value, &single)) return false;
            memcpy(out->data + out->size, &single, 4);
        }
    }
    return true;
}

bool put_numbers(Output *out, const Rule *rule, Dtype dtype, const uint8_t *numbers, size_t count) {
    if (has_dtype(rule, dtype) && (rule->kind == BYTES || (rule->kind == FLOAT && dtype.size == 4))) {
        output_append(out, numbers, count * dtype.size);
        return true;
    }
    bool wholes = is_whole(rule->dtype) && is_whole(dtype);
    if (!wholes && !(is_real(rule->dtype) && (is_real(dtype) || is_whole(dtype)))) return false;
    if (count > SIZE_MAX / 16 || !output_reserve(out, (count + 1) * MOST_VARINT)) return false;
    return wholes ? put_wholes(out, rule, dtype, numbers, count) : put_reals(out, rule, dtype, numbers, count);
}

size_t put_row(Output *out, const DenseColumn *columns, size_t count, size_t row) {
    const DenseColumn *column = columns, *end = columns + count;
    while (column < end && output_reserve(out, (size_t)(end - column) * SCALAR_ROOM)) {
        uint8_t *at = out->data + out->size;
        for (; column < end && column->scalar; column++) {
            const uint8_t *value = column->data + row * column->dtype.size;
            PREFETCH((const void *)((uintptr_t)value + 128)); /* the processor follows only so many columns */
            if (column->scalar == INT64)
                at = put_int64_entry(at, column->rule, load64(value));
            else
                at = put_float_entry(at, column->rule, value);
        }
        out->size = (size_t)(at - out->data);
        if (column == end) break;
        const uint8_t *numbers = column->data + row * column->width * column->dtype.size;
        size_t start = begin_entry(out, column->rule);
        if (!put_numbers(out, column->rule, column->dtype, numbers, column->width)) break;
        end_entry(out, column->rule, start);
        column++;
    }
    return (size_t)(column - columns);
}

void begin_example(Output *out) {
    out->size = 0;
    if (output_reserve(out, FIRST_ROOM)) out->size = EXAMPLE_HEAD;
}

Bytes end_example(Output *out) {
    size_t entries = out->size - EXAMPLE_HEAD;
    uint8_t *end = out->data + out->size, *start = entries ? end - field_size(entries) : end;
    if (entries) put_tag(start, FIRST_FIELD, entries);
    return (Bytes){start, end};
}

bool entries_of(Bytes example, Bytes *entries) {
    *entries = example;
    if (!size_of(example)) return true;
    if (*entries->at++ != FIRST_FIELD) return false;
    while (entries->at < entries->end && *entries->at++ & 0x80) {}
    return field_size(size_of(*entries)) == size_of(example);
}

static void put_checksum(uint8_t *out, const uint8_t *data, size_t size) {
    uint32_t masked = masked_crc(data, size);
    memcpy(out, &masked, 4);
}

void put_frame(uint8_t *out, const uint8_t *payload, size_t size) {
    uint64_t length = size;
    memcpy(out, &length, 8);
    put_checksum(out + 8, out, 8);
    memcpy(out + 12, payload, size);
    put_checksum(out + 12 + size, payload, size);
}
