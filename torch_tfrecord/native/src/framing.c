/* Finding where records start and end: TFRecord frames, fixed lengths and text lines. */
#include "core.h"

static inline bool is_header(const uint8_t *at) { return masked_crc(at, 8) == load32(at + 8); }

static inline Split stopped(Split split, Status status) {
    split.status = status;
    return split;
}

static inline void add_row(Split *split, Row *rows, size_t start, size_t length, size_t next) {
    rows[split->count++] = (Row){.start = (int64_t)start, .length = (int64_t)length, .offset = (int64_t)split->used};
    split->used = next;
}

Split split_tfrecords(Bytes data, Row *rows, size_t room, size_t limit, bool check) {
    Split split = {0};
    while (split.count < room) {
        const uint8_t *at = data.at + split.used;
        size_t left = (size_t)(data.end - at);
        if (left < 12) break;
        if (!is_header(at)) return stopped(split, BAD_HEADER);
        uint64_t length = load64(at);
        if (length > limit) return stopped(split, TOO_LARGE);
        if (left < 16 || left - 16 < length) break;
        if (check && masked_crc(at + 12, length) != load32(at + 12 + length)) return stopped(split, BAD_PAYLOAD);
        add_row(&split, rows, split.used + 12, length, split.used + 16 + length);
    }
    return split;
}

/* The first header with a valid CRC and a length under 4 GiB, or -1. Among all lengths, one place in 2^32
   would pass by chance. */
ptrdiff_t find_header(Bytes data) {
    for (size_t i = 0; i + 12 <= size_of(data); i++)
        if (load32(data.at + i + 4) == 0 && is_header(data.at + i)) return (ptrdiff_t)i;
    return -1;
}

/* A record is taken only together with the gap after it. */
Split split_fixed(Bytes data, Row *rows, size_t room, size_t length, size_t hop) {
    Split split = {0};
    while (split.count < room && size_of(data) - split.used >= (length > hop ? length : hop))
        add_row(&split, rows, split.used, length, split.used + hop);
    return split;
}

Split split_lines(Bytes data, Row *rows, size_t room, size_t limit, bool final) {
    Split split = {0};
    while (split.count < room && split.used < size_of(data)) {
        const uint8_t *at = data.at + split.used;
        const uint8_t *newline = memchr(at, '\n', (size_t)(data.end - at));
        size_t whole = (size_t)((newline ? newline : data.end) - at);
        size_t length = whole - (whole && at[whole - 1] == '\r');
        if (length > limit) return stopped(split, TOO_LARGE);
        if (!newline && !final) break;
        add_row(&split, rows, split.used, length, split.used + whole + (newline != NULL));
    }
    return split;
}
