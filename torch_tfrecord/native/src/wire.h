/* Protobuf's wire format. Every read is checked against the end of its enclosing message. */
#ifndef TORCH_TFRECORD_WIRE_H
#define TORCH_TFRECORD_WIRE_H

#include "avx512.h"

enum { VARINT, FIXED64, DELIMITED, GROUP_START, GROUP_END, FIXED32 };
#define TAG(number, type) ((number) << 3 | (type))
#define MAX_GROUP_DEPTH 100 /* protobuf's own limit on nesting, counted from the message being parsed */

typedef struct {
    uint32_t tag;
    Bytes body; /* the value's bytes, without tag or length */
} Field;

static inline bool read_varint(Bytes *in, int max_bytes, uint64_t *value) {
    *value = 0;
    for (int i = 0; i < max_bytes && in->at < in->end; i++) {
        uint8_t byte = *in->at++;
        *value |= (uint64_t)(byte & 0x7f) << 7 * i;
        if (byte < 0x80) return true;
    }
    return false;
}

static bool read_any_field(Bytes *in, Field *field, int depth) {
    uint64_t tag, size = 0, ignored;
    if (!read_varint(in, 5, &tag) || tag > UINT32_MAX || tag < 8) return false;
    field->tag = (uint32_t)tag;
    if ((tag & 7) == DELIMITED && !read_varint(in, 5, &size)) return false;
    field->body.at = in->at;
    switch (tag & 7) {
        case VARINT:
            if (!read_varint(in, 10, &ignored)) return false;
            break;
        case FIXED64: size = 8; break;
        case FIXED32: size = 4; break;
        case DELIMITED:
        case GROUP_END: break;
        case GROUP_START: {
            Field inner;
            do {
                if (depth >= MAX_GROUP_DEPTH || !read_any_field(in, &inner, depth + 1)) return false;
            } while ((inner.tag & 7) != GROUP_END);
            if (inner.tag != tag + 1) return false;
            break;
        }
        default: return false;
    }
    if (size > size_of(*in)) return false;
    field->body.end = in->at += size;
    return true;
}

/* Reads the next field of a message that lies `depth` levels down. False if it is malformed. */
static inline bool read_field(Bytes *in, Field *field, int depth) {
    /* Nearly every field has a one-byte tag and a length of one or two bytes. */
    const uint8_t *at = in->at;
    if (size_of(*in) >= 3 && (at[0] & 0x87) == DELIMITED && at[0] >= 8 && (at[1] & at[2]) < 0x80) {
        size_t header = at[1] < 0x80 ? 2 : 3, size = at[1] < 0x80 ? at[1] : (at[1] & 0x7fu) | (size_t)at[2] << 7;
        if (size > size_of(*in) - header) return false;
        *field = (Field){at[0], {at + header, at + header + size}};
        in->at = field->body.end;
        return true;
    }
    return read_any_field(in, field, depth) && (field->tag & 7) != GROUP_END;
}

/* The top bit of each byte that ends a varint. */
static inline uint64_t stops_in(uint64_t word) { return ~word & TOP_BITS; }

/* The value of a varint of up to eight bytes, with zeros after it. */
static inline uint64_t squeezed(uint64_t word) {
    word = (word & 0x007f007f007f007fu) | (word & 0x7f007f007f007f00u) >> 1;
    word = (word & 0x00003fff00003fffu) | (word & 0x3fff00003fff0000u) >> 2;
    return (word & 0x000000000fffffffu) | (word & 0x0fffffff00000000u) >> 4;
}

/* How many varints are packed in `run`, or -1 if one is unfinished or longer than ten bytes. */
static inline ptrdiff_t count_varints(Bytes run) {
    size_t count = size_of(run) >= AVX512_BYTES ? avx512_count_varints(&run) : 0, size = size_of(run), i = 0;
    if (size && run.end[-1] >= 0x80) return -1;
    uint64_t long_one = 0; /* ten continuation bytes in a row would cover a whole half of a word */
    for (; i + 8 <= size; i += 8) {
        uint64_t stops = stops_in(load64(run.at + i)) >> 7;
        count += stops * EACH_BYTE >> 56;
        long_one |= (stops - 0x0000000100000001u) & 0x8000000080000000u;
    }
    size_t rest = size - i;
    for (; i < size; i++) count += run.at[i] < 0x80;
    if (rest >= 4 && !((uint32_t)stops_in(load32(run.end - rest)))) long_one = 1;
    for (size_t at = 0, streak = 0; long_one && at < size; at++) {
        streak = run.at[at] >= 0x80 ? streak + 1 : 0;
        if (streak == 10) return -1;
    }
    return (ptrdiff_t)count;
}

/* A bit for each of 64 bytes that ends a varint. */
static inline uint64_t stop_bits(const uint8_t *at) {
    uint64_t bits = 0;
    for (int i = 0; i < 64; i += 8) bits |= stops_in(load64(at + i)) * 0x0002040810204081u >> 56 << i;
    return bits;
}

/* Token ids mix one to three bytes at random. With their ends known beforehand, none waits for the one before.
   Decodes those that end in the next 64 bytes, unless one is longer than four. */
static inline uint8_t *decode_short_varints(Bytes *run, uint8_t *out) {
    uint64_t stops = stop_bits(run->at), inside = size_of(*run) < 64 ? (1ull << size_of(*run)) - 1 : UINT64_MAX;
    uint64_t goes_on = ~stops & inside;
    goes_on &= goes_on >> 1;
    if (goes_on & goes_on >> 2) return out;
    size_t start = 0;
    for (stops &= inside; stops; stops &= stops - 1, out += 8) {
        size_t next = (size_t)lowest_bit(stops) + 1;
        uint64_t value = first_bytes(load32(run->at + start), next - start);
        value = (value & 0x007f007f) | (value & 0x7f007f00) >> 1;
        value = (value & 0x3fff) | value >> 16 << 14;
        memcpy(out, &value, 8);
        start = next;
    }
    run->at += start;
    return out;
}

/* Decodes a run that count_varints accepted. Bytes up to `readable` may be looked at. */
static inline uint8_t *decode_varints(Bytes run, const uint8_t *readable, uint8_t *out) {
    if (size_of(run) >= AVX512_BYTES) out = avx512_decode_varints(&run, out);
    for (const uint8_t *before = NULL; run.at != before && size_of(run) > 8 && readable - run.at >= 64 + 4;) {
        before = run.at;
        out = decode_short_varints(&run, out);
    }
    for (; run.at < run.end; out += 8) {
        uint64_t value = readable - run.at >= 8 ? load64(run.at) : TOP_BITS, stops = stops_in(value);
        if (stops) {
            run.at += lowest_bit(stops) / 8 + 1;
            value = squeezed(value & (stops ^ (stops - 1)));
        } else {
            read_varint(&run, 10, &value);
        }
        memcpy(out, &value, 8);
    }
    return out;
}

#endif
