/* Turning stored values into a feature's: casts, raw arrays and the ids of words. */
#include "avx2.h"
#include "batch.h"

#define AT_ONCE 256
#define STREAMED_BYTES (256 << 10)
#define KEY(code, bits) ((code) << 8 | (bits))

/* Stored bytes may lie at any address. The compiler makes vector loops of these. */
#define CAST_ALL(From, To)                                   \
    for (size_t i = 0; i < count; i++) {                     \
        From value;                                          \
        memcpy(&value, in + i * sizeof value, sizeof value); \
        ((To *)out)[i] = (To)value;                          \
    }                                                        \
    return true

#define NARROW_ALL(To, lowest, highest)                                                             \
    for (size_t i = 0; i < count; i++) {                                                            \
        outside |= (uint64_t)in[i] - (uint64_t)(lowest) > (uint64_t)(highest) - (uint64_t)(lowest); \
        ((To *)out)[i] = (To)in[i];                                                                 \
    }                                                                                               \
    return !outside

static bool widen(Type from, const uint8_t *restrict in, size_t count, int64_t *restrict out) {
    switch (KEY(from.code, from.bits)) {
        case KEY(SIGNED, 8): CAST_ALL(int8_t, int64_t);
        case KEY(SIGNED, 16): CAST_ALL(int16_t, int64_t);
        case KEY(SIGNED, 32): CAST_ALL(int32_t, int64_t);
        case KEY(SIGNED, 64): CAST_ALL(int64_t, int64_t);
        case KEY(UNSIGNED, 8): CAST_ALL(uint8_t, int64_t);
        case KEY(UNSIGNED, 16): CAST_ALL(uint16_t, int64_t);
        case KEY(UNSIGNED, 32): CAST_ALL(uint32_t, int64_t);
        default: return false;
    }
}

static bool narrow(Type to, const int64_t *restrict in, size_t count, uint8_t *restrict out) {
    bool outside = false;
    switch (KEY(to.code, to.bits)) {
        case KEY(BOOLEAN, 8): NARROW_ALL(uint8_t, 0, 1);
        case KEY(SIGNED, 8): NARROW_ALL(int8_t, INT8_MIN, INT8_MAX);
        case KEY(SIGNED, 16): NARROW_ALL(int16_t, INT16_MIN, INT16_MAX);
        case KEY(SIGNED, 32): NARROW_ALL(int32_t, INT32_MIN, INT32_MAX);
        case KEY(SIGNED, 64): NARROW_ALL(int64_t, INT64_MIN, INT64_MAX);
        case KEY(UNSIGNED, 8): NARROW_ALL(uint8_t, 0, UINT8_MAX);
        case KEY(UNSIGNED, 16): NARROW_ALL(uint16_t, 0, UINT16_MAX);
        case KEY(UNSIGNED, 32): NARROW_ALL(uint32_t, 0, UINT32_MAX);
        case KEY(UNSIGNED, 64): NARROW_ALL(uint64_t, 0, INT64_MAX);
        case KEY(FLOATING, 32): NARROW_ALL(float, INT64_MIN, INT64_MAX);
        case KEY(FLOATING, 64): NARROW_ALL(double, INT64_MIN, INT64_MAX);
        default: return false;
    }
}

/* Whole numbers go through int64, except for pixels and sound on their way to float32, which are many. */
static bool cast(Type from, Type to, const uint8_t *restrict in, size_t count, uint8_t *restrict out) {
    switch (KEY(from.code, from.bits) << 16 | KEY(to.code, to.bits)) {
        case KEY(UNSIGNED, 8) << 16 | KEY(FLOATING, 32): CAST_ALL(uint8_t, float);
        case KEY(SIGNED, 16) << 16 | KEY(FLOATING, 32): CAST_ALL(int16_t, float);
        case KEY(FLOATING, 32) << 16 | KEY(FLOATING, 64): CAST_ALL(float, double);
    }
    int64_t wide[AT_ONCE];
    for (size_t done = 0; done < count; done += AT_ONCE) {
        size_t some = least(count - done, AT_ONCE);
        if (!widen(from, in + done * (from.bits / 8u), some, wide) ||
            !narrow(to, wide, some, out + done * (to.bits / 8u)))
            return false;
    }
    return true;
}

/* A batch is built well before it is read, so a large one is written past the cache. */
static void gather_ahead(const uint8_t *data, const Span *spans, size_t count, size_t size, uint8_t *out) {
    size_t done = 0;
    if (size % LINE == 0 && count * size >= STREAMED_BYTES)
        while (done < count && stream_record(out + done * size, data + spans[done].start, size)) done++;
    if (done) finish_streaming();
    gather(data, spans + done, count - done, out + done * size);
}

static bool convert_arrays(const Feature *feature, const uint8_t *data, const Span *spans, size_t count, uint8_t *out) {
    const size_t numbers = feature->value_size / (feature->type.bits / 8u);
    for (size_t i = 0; i < count; i++)
        if ((size_t)spans[i].length != numbers * (feature->stored.bits / 8u)) return false;
    if (same_type(feature->stored, feature->type)) {
        gather_ahead(data, spans, count, feature->value_size, out);
        return true;
    }
    for (size_t i = 0; i < count; i++, out += feature->value_size) {
        if (i + 16 < count) PREFETCH(data + spans[i + 16].start);
        if (!cast(feature->stored, feature->type, data + spans[i].start, numbers, out)) return false;
    }
    return true;
}

bool convert(const Feature *feature, Bytes data, const uint8_t *stored, size_t count, uint8_t *out) {
    const Span *spans = (const Span *)stored;
    switch (feature->element) {
        case RAW_ARRAYS: return convert_arrays(feature, data.at, spans, count, out);
        case HASHED_WORDS: hash_buckets(data.at, spans, count, (uint64_t)feature->number, (int64_t *)out); return true;
        case LISTED_WORDS:
            return vocabulary_find(feature->vocabulary, data.at, spans, count, feature->number, (int64_t *)out) < 0 ||
                   feature->has_unknown;
    }
    if (!same_type(feature->stored, feature->type)) return cast(feature->stored, feature->type, stored, count, out);
    memcpy(out, stored, count * feature->value_size);
    return true;
}

/* As strict as Python: no surrogates, no overlong forms, and nothing past U+10FFFF. */
bool is_utf8(Bytes text) {
    static const uint32_t lowest[] = {0, 0x80, 0x800, 0x10000};
    while (text.at < text.end) {
        if (size_of(text) >= 8 && !(load64(text.at) & TOP_BITS)) {
            text.at += 8;
            continue;
        }
        uint32_t point = *text.at++;
        if (point < 0x80) continue;
        size_t more = point >= 0xf0 ? 3 : point >= 0xe0 ? 2 : 1;
        if (point < 0xc0 || point >= 0xf8 || size_of(text) < more) return false;
        point &= 0x3fu >> more;
        for (size_t i = 0; i < more; i++, text.at++) {
            if ((*text.at & 0xc0) != 0x80) return false;
            point = point << 6 | (*text.at & 0x3fu);
        }
        if (point < lowest[more] || point > 0x10ffff || (point >= 0xd800 && point <= 0xdfff)) return false;
    }
    return true;
}
