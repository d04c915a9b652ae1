/* Extracting chosen features from many Examples or SequenceExamples, in two passes: count, then copy. */
#ifndef TORCH_TFRECORD_EXAMPLE_H
#define TORCH_TFRECORD_EXAMPLE_H

#include "core.h"

typedef enum { UNSET, BYTES, FLOAT, INT64 } Kind; /* the field numbers in a Feature */

typedef struct {
    Bytes name;
    Kind kind;
    bool in_lists; /* a feature list, not a context feature */
} Wanted;

typedef struct {
    Wanted *wanted;
    size_t count;
    uint32_t *buckets; /* open addressing; each holds 1 + an index into `wanted`, or 0 */
    size_t mask;
    bool strict; /* a key that is not wanted is an error */
    bool reads_lists;
} Schema;

/* One wanted feature in one record. */
typedef struct {
    const uint8_t *at; /* NULL where the feature is absent */
    uint32_t size : 31;
    uint32_t direct : 1; /* `at` is a packed run or a single bytes value. Otherwise it is the map entry. */
    uint32_t count;      /* of values, or of steps for a feature list */
} Cell;

/* One wanted feature over all records. The first pass sets the totals, and the second fills the buffers. */
typedef struct {
    size_t total, steps;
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

bool schema_index(Schema *schema);
Outcome count_examples(const Schema *schema, Bytes data, const Row *rows, size_t count, Cell *cells, Output *outputs);
void copy_examples(const Schema *schema, Bytes data, size_t count, const Cell *cells, Output *outputs);

#endif
