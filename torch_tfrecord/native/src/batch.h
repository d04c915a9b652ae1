/* Building a batch: from records in their slots to finished arrays, by a plan that Python compiles from the specs.

   Only the ordinary is built here. At any record that does not fit the plan, the batch's records are handed to Python
   as they are, and the format decodes them or says what is wrong. formats/plan.py explains each part of a plan. */
#ifndef TORCH_TFRECORD_BATCH_H
#define TORCH_TFRECORD_BATCH_H

#include "pool.h"
#include "words.h"

#define MOST_AXES 8

static inline size_t least(size_t a, size_t b) { return a < b ? a : b; }

/* native/codes.py holds the same numbers. */
typedef enum { NUMBERS, RAW_ARRAYS, HASHED_WORDS, LISTED_WORDS, BYTE_STRINGS, STRINGS } Element;
typedef enum { SAME_COUNT, PADDED, WITH_OFFSETS, WITH_LENGTHS } Layout;

/* A dtype, as DLPack names it. */
typedef enum { SIGNED, UNSIGNED, FLOATING, BOOLEAN = 6 } TypeCode;
typedef struct {
    uint8_t code, bits;
} Type;

static inline bool same_type(Type a, Type b) { return a.code == b.code && a.bits == b.bits; }

/* How to make one feature. */
typedef struct {
    int element, layout;
    Type stored, type;
    size_t *columns, column_count; /* which of the format's columns it reads. Several lie side by side. */
    int64_t shape[MOST_AXES];
    int axes;
    size_t group;      /* how many of a column's values make one item of `shape` */
    size_t value_size; /* the bytes that one value becomes */
    size_t most_items; /* of a row that are kept */
    size_t width;      /* of padded rows, or 0 for the longest row's */
    Bytes fill;        /* a row's default, or the pad. `at` is NULL for a feature that is required. */
    int64_t number;    /* of buckets, or the id of an unknown word */
    int has_unknown, is_exact;
    const Vocabulary *vocabulary;
    bool is_direct; /* its values need no conversion, and no other feature reads them */
} Feature;

/* What a format finds of one stored feature, CSV field or part of a record, in all records of a batch. */
typedef struct {
    size_t value_bytes;     /* an int64, a float or a Span */
    size_t total, most;     /* values in all records, and in the one with most */
    bool uneven;            /* not all records have `most` */
    uint8_t *values;        /* where the format is to put them */
    size_t row_bytes;       /* if it is set, each record's values are followed by zeros up to this size */
    int64_t *counts;        /* of each record, if `uneven` */
    const uint8_t *missing; /* for CSV: nonzero where the value is a zero that stands for none. NULL if none does. */
} Column;

#define COLUMN_SLACK 64 /* bytes after a column's values that a format may overwrite */

typedef struct Plan Plan;

typedef struct {
    const Plan *plan;
    Bytes data;
    const Row *rows;
    size_t count;
    Column *columns;
    void *notes; /* the format's, from `count` to `fill` */
} Building;

/* A format's part of the work, in two passes. Each returns false at anything unusual. */
typedef struct {
    bool (*count)(Building *);
    bool (*fill)(Building *);
    void (*forget)(Building *); /* frees the notes */
} Passes;

extern const Passes example_passes, csv_passes, fixed_length_passes;

struct Plan {
    const Passes *passes;
    const void *format; /* an ExamplePlan, a Dialect, or a Span for each part of a fixed-length record */
    size_t column_count, feature_count;
    size_t array_count; /* one for each feature, and another for each that has lengths or offsets */
    Feature *features;
};

/* An array of a batch. It is one block, with the values after this header. Text has the length of each value, as
   int64, and then all their bytes. */
typedef struct Array {
    uint64_t exchange[8]; /* room for DLPack's description */
    int64_t shape[MOST_AXES + 2];
    int axes, element;
    Type type;
    size_t size;
} Array;

#define ARRAY_HEADER (3 * LINE)
_Static_assert(sizeof(Array) <= ARRAY_HEADER, "the values would overwrite the header");
static inline uint8_t *values_of(Array *array) { return (uint8_t *)array + ARRAY_HEADER; }

/* Makes `plan->array_count` arrays. Returns false, and makes none, at anything unusual or if memory runs out. */
bool build_batch(const Plan *plan, const Record *records, size_t count, Array **arrays);

/* convert.c: makes a feature's values of `count` stored ones. False if one does not fit. */
bool convert(const Feature *feature, Bytes data, const uint8_t *stored, size_t count, uint8_t *out);
bool is_utf8(Bytes text);

#endif
