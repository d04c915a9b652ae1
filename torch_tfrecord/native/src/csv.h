/* CSV's quoting rules, and turning rows into typed columns. */
#ifndef TORCH_TFRECORD_CSV_H
#define TORCH_TFRECORD_CSV_H

#include "core.h"

static inline bool is_blank(uint8_t byte, uint8_t delimiter) {
    return (byte == ' ' || byte == '\t') && byte != delimiter;
}

static inline const uint8_t *skip_blanks(const uint8_t *at, const uint8_t *end, uint8_t delimiter) {
    while (at < end && is_blank(*at, delimiter)) at++;
    return at;
}

/* Sets the top bit of the lowest byte of `word` that equals `byte`, and of no lower one. */
static inline uint64_t matches(uint64_t word, uint8_t byte) {
    uint64_t zeroed = word ^ EACH_BYTE * byte;
    return (zeroed - EACH_BYTE) & ~zeroed & TOP_BITS;
}

/* The first quote from `at` on that is not doubled, or NULL. */
static inline const uint8_t *closing_quote(const uint8_t *at, const uint8_t *end) {
    while ((at = memchr(at, '"', (size_t)(end - at))) && end - at > 1 && at[1] == '"') at += 2;
    return at;
}

/* native/codes.py holds the same numbers, with their meanings. */
typedef enum { AS_NOTHING, AS_INT64, AS_FLOAT32, AS_FLOAT64, AS_TEXT, AS_BOOL, AS_PROBE } CellType;
typedef enum { CELL_FINE, CELL_MISSING, CELL_BAD, CELL_ESCAPED, CELL_WHOLE, CELL_HUGE, CELL_BOOL } CellState;

static inline size_t cell_bytes(CellType type) {
    return type == AS_NOTHING ? 0 : type == AS_FLOAT32 ? 4 : type == AS_TEXT ? sizeof(Span) : 8;
}

typedef struct {
    uint8_t delimiter, decimal;
    Bytes types;  /* a CellType for each field */
    Bytes always; /* spellings of "missing" in any column, each followed by a zero byte */
    Bytes usual;  /* the same, for cells that fail to parse */
} Dialect;

typedef struct {
    Status status;
    size_t row, fields;
} RowOutcome;

RowOutcome parse_rows(const Dialect *dialect, Bytes data, const Row *rows, size_t count, uint8_t **columns,
                      uint8_t *states);

/* numbers.c */
bool parse_int64(Bytes text, int64_t *value);
bool parse_float(Bytes text, uint8_t decimal, bool single, double *value);
bool is_word(Bytes text, const char *lower);

#endif
