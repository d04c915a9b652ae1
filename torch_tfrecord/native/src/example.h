/* Extracting chosen features from many Examples or SequenceExamples, in two passes: count, then copy. */
#ifndef TORCH_TFRECORD_EXAMPLE_H
#define TORCH_TFRECORD_EXAMPLE_H

#include "schema.h"

typedef enum {
    ABSENT,
    ENTRY,  /* the map entry */
    RUN,    /* one packed run, or one bytes value */
    NUMBER, /* one number, already decoded */
} Form;

/* One wanted feature in one record. */
typedef struct {
    union {
        const uint8_t *at;
        uint64_t number;
    };
    uint64_t form : 2, size : 31, count : 31; /* the count is of values, or of steps for a feature list */
} Cell;

/* One wanted feature over all records. The first pass sets the totals, and the second fills the buffers. */
typedef struct {
    size_t total, steps;
    size_t others; /* cells that are not a NUMBER */
    bool uneven;
    uint8_t *values; /* int64, float32, or a Span for each bytes value */
    int64_t *counts; /* for each record; NULL where all are equal */
    int64_t *widths; /* for each step */
} Output;

typedef struct {
    Status status;
    size_t row, column;
} Outcome;

static inline size_t value_bytes(Kind kind) { return kind == BYTES ? sizeof(Span) : kind == FLOAT ? 4 : 8; }

Outcome count_examples(const Schema *schema, Bytes data, const Row *rows, size_t count, Cell *cells, Output *outputs);
void copy_examples(const Schema *schema, Bytes data, size_t count, const Cell *cells, Output *outputs);

#endif
