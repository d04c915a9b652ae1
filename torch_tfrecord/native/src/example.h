/* Extracting chosen features from many Examples or SequenceExamples, in two passes: count, then copy. */
#ifndef TORCH_TFRECORD_EXAMPLE_H
#define TORCH_TFRECORD_EXAMPLE_H

#include "schema.h"

typedef enum {
    ABSENT,
    ENTRY,     /* the map entry */
    RUN,       /* one packed run, or one bytes value */
    SHORT_RUN, /* a run that avx2.h decodes */
    NUMBER,    /* one number, and no cell */
} Form;

typedef struct {
    const uint8_t *at;
    uint32_t size, count; /* the count is of values, or of steps for a feature list */
} Cell;

/* What the first pass finds, for each wanted feature in each record. Wide tables hold little but single numbers,
   so those take few bytes and are stored by column, as they are delivered. */
typedef struct {
    uint8_t *forms;    /* by row */
    Cell *cells;       /* by row */
    uint64_t *numbers; /* by column: the bytes of a float or a varint, and whatever follows them */
    size_t stride;     /* from one column of numbers to the next */
} Found;

/* One wanted feature over all records. The first pass sets the totals, and the second fills the buffers. */
typedef struct {
    size_t total, steps;
    size_t others; /* cells that are not a NUMBER */
    size_t each;   /* the count of every record, unless they are uneven */
    size_t most;   /* the greatest count of a record */
    bool uneven;
    size_t row_bytes;      /* if it is set, each record's values are followed by zeros up to this size */
    uint8_t *values, *end; /* int64, float32, or a Span for each bytes value */
    int64_t *counts;       /* for each record; NULL where all are equal */
    int64_t *widths;       /* for each step */
} Output;

typedef struct {
    Status status;
    size_t row, column;
} Outcome;

static inline size_t value_bytes(Kind kind) { return kind == BYTES ? sizeof(Span) : kind == FLOAT ? 4 : 8; }

bool found_make(Found *found, size_t count, size_t width);
void found_free(Found *found);

/* The second pass checks nothing, so the records must not change between the two. */
Outcome count_examples(const Schema *schema, Bytes data, const Row *rows, size_t count, Found found, Output *outputs);
void copy_examples(const Schema *schema, Bytes data, size_t count, Found found, Output *outputs);

#endif
