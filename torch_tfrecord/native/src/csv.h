/* Turning CSV rows into typed columns. */
#ifndef TORCH_TFRECORD_CSV_H
#define TORCH_TFRECORD_CSV_H

#include "csv_syntax.h"

/* native/codes.py holds the same numbers, with their meanings. */
typedef enum { AS_NOTHING, AS_INT64, AS_FLOAT32, AS_FLOAT64, AS_TEXT, AS_BOOL, AS_PROBE } CellType;
typedef enum {
    CELL_FINE,
    CELL_MISSING,
    CELL_BAD,
    CELL_ESCAPED,
    CELL_WHOLE,
    CELL_HUGE,
    CELL_BOOL,
    CELL_ESCAPED_BARE,
    CELL_PADDED,
} CellState;

static inline size_t cell_bytes(CellType type) {
    return type == AS_NOTHING ? 0 : type == AS_FLOAT32 ? 4 : type == AS_TEXT ? sizeof(Span) : 8;
}

typedef struct {
    Syntax syntax;
    uint8_t decimal;
    Bytes types;  /* a CellType for each field */
    Bytes always; /* spellings of "missing" in any column, each followed by a zero byte */
    Bytes usual;  /* the same, for cells that fail to parse */
} Dialect;

typedef struct {
    Status status;
    size_t row, fields;
} RowOutcome;

typedef struct {
    const Dialect *dialect;
    Bytes data;
    const Row *rows;
    size_t count;
    uint8_t **columns; /* a zeroed buffer for each field */
    uint8_t *states;   /* `count` zeroed bytes for each field */
    bool lists_numbers; /* among the spellings of "missing". `parse_rows` sets it. */
} Parse;

/* Shuffled rows lie far apart, and often in another core's cache. */
static inline void prefetch_row(const Parse *parse, size_t row) {
    if (row < parse->count) prefetch_bytes(parse->data.at + parse->rows[row].start, parse->rows[row].length, 512);
}

RowOutcome parse_rows(Parse *parse);
void store_cell(const Parse *parse, const Cell *cell, size_t field, size_t row);

/* csv_avx2.c: takes the rows from `first` on, `AVX2_ROWS` at a time, until one needs more than splitting at its
   delimiters. Returns how many it took, which on other CPUs is none. */
#define AVX2_ROWS 4
size_t avx2_parse_rows(const Parse *parse, size_t first);

/* numbers.c */
bool parse_int64(Bytes text, int64_t *value);
bool parse_float(Bytes text, uint8_t decimal, bool single, double *value);
bool is_word(Bytes text, const char *lower);

#endif
