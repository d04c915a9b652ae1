/* Protobuf's wire format. Every read is checked against the end of its enclosing message. */
#ifndef TORCH_TFRECORD_WIRE_H
#define TORCH_TFRECORD_WIRE_H

#include "core.h"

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
    /* Nearly every field has a one-byte tag and a length under 128. */
    if (size_of(*in) >= 2 && (in->at[0] & 0x87) == DELIMITED && in->at[0] >= 8 && in->at[1] < 0x80) {
        if (in->at[1] > size_of(*in) - 2) return false;
        field->tag = in->at[0];
        field->body = (Bytes){in->at + 2, in->at + 2 + in->at[1]};
        in->at = field->body.end;
        return true;
    }
    return read_any_field(in, field, depth) && (field->tag & 7) != GROUP_END;
}

/* How many varints are packed in `run`, or -1 if one is unfinished or longer than ten bytes. */
static inline ptrdiff_t count_varints(Bytes run) {
    size_t size = size_of(run);
    if (size && run.end[-1] >= 0x80) return -1;
    uint32_t continued = 0, long_one = 0;
    for (size_t i = 0; i < size; i++) continued += run.at[i] >> 7;
    if (continued >= 10) {
        /* Ten continuation bytes in a row would cover a whole aligned word. */
        for (size_t i = 0; i < size / 4; i++) long_one |= (load32(run.at + 4 * i) & 0x80808080u) == 0x80808080u;
        for (size_t i = 0, streak = 0; long_one && i < size; i++) {
            streak = run.at[i] >= 0x80 ? streak + 1 : 0;
            if (streak == 10) return -1;
        }
    }
    return (ptrdiff_t)(size - continued);
}

/* Decodes a run that count_varints accepted. Bytes up to `readable` may be looked at. */
static inline uint8_t *decode_varints(Bytes run, const uint8_t *readable, uint8_t *out) {
    for (; run.at < run.end; out += 8) {
        uint64_t value = 0, stops = 0;
        if (readable - run.at >= 8) {
            value = load64(run.at);
            stops = ~value & 0x8080808080808080u;
        }
        if (stops) { /* no branch on the length: token ids mix two and three bytes at random */
            run.at += lowest_bit(stops) / 8 + 1;
            value &= stops ^ (stops - 1);
            value = (value & 0x007f007f007f007fu) | (value & 0x7f007f007f007f00u) >> 1;
            value = (value & 0x00003fff00003fffu) | (value & 0x3fff00003fff0000u) >> 2;
            value = (value & 0x000000000fffffffu) | (value & 0x0fffffff00000000u) >> 4;
        } else {
            read_varint(&run, 10, &value);
        }
        memcpy(out, &value, 8);
    }
    return out;
}

#endif
