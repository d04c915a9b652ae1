/* Finding where records start and end: TFRecord frames, fixed lengths, text lines and CSV rows. */
#include "csv.h"

static inline uint32_t masked_crc(const uint8_t *data, size_t size) {
    uint32_t crc = crc32c(data, size);
    return (crc >> 15 | crc << 17) + 0xa282ead8u;
}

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

static inline bool ends_line(uint8_t byte) { return byte == '\n' || byte == '\r'; }

static inline const uint8_t *quote_or_line_end(const uint8_t *at, const uint8_t *end) {
    for (; end - at >= 8; at += 8) {
        uint64_t word = load64(at), found = matches(word, '"') | matches(word, '\n') | matches(word, '\r');
        if (found) return at + lowest_bit(found) / 8;
    }
    while (at < end && *at != '"' && !ends_line(*at)) at++;
    return at;
}

/* Where the row ends: at a line end outside quotes, or at the end of the data. NULL if a quoted field is
   followed by anything but a delimiter, or if `final` and it is never closed. */
static const uint8_t *row_end(Bytes row, uint8_t delimiter, bool final) {
    for (const uint8_t *at = row.at;;) {
        at = quote_or_line_end(at, row.end);
        if (at == row.end || *at != '"') return at;
        const uint8_t *before = at++;
        while (before > row.at && is_blank(before[-1], delimiter)) before--;
        if (before > row.at && before[-1] != delimiter) continue; /* a quote inside a bare field is text */
        at = closing_quote(at, row.end);
        if (!at) return final ? NULL : row.end;
        at = skip_blanks(at + 1, row.end, delimiter);
        if (at < row.end && *at != delimiter && !ends_line(*at)) return NULL;
    }
}

Split split_csv(Bytes data, Row *rows, size_t room, size_t limit, bool final, uint8_t delimiter, bool keep_bare) {
    Split split = {0};
    while (split.count < room && split.used < size_of(data)) {
        const uint8_t *at = data.at + split.used;
        const uint8_t *end = row_end((Bytes){at, data.end}, delimiter, final);
        if (!end) return stopped(split, BAD_QUOTE);
        size_t length = (size_t)(end - at), next = split.used + length + (end < data.end);
        if (length > limit) return stopped(split, TOO_LARGE);
        if (end == data.end && !final) break;
        while (at < end && (is_blank(*at, delimiter) || (*at == delimiter && !keep_bare))) at++;
        if (at == end)
            split.used = next;
        else
            add_row(&split, rows, split.used, length, next);
    }
    return split;
}
