/* Antialiased bilinear resizing, in two passes. The weights and the rounding are Pillow's, so the pixels are too. */
#ifndef TORCH_TFRECORD_RESAMPLE_H
#define TORCH_TFRECORD_RESAMPLE_H

#include "core.h"

/* What becomes of one axis: `length` pixels from `start` are resized to `resized`, and `kept` of those, from
   `offset`, are the output. With `flip` it is reversed. */
typedef struct {
    int64_t start, length, resized, offset, kept, flip;
} Axis;

/* A weight has 22 bits after the point. Its halves are stored apart, for instructions that multiply 16 bits. */
typedef struct {
    int16_t high[2], low[2];
} WeightPair;

/* Output i is a weighted sum of `2 * pairs` inputs from `firsts[i]`, which counts from `start`. Only the inputs
   from `start` to `stop` have any weight, and only those are needed. */
typedef struct {
    size_t count, pairs, start, stop;
    uint32_t *firsts;
    WeightPair *weights;
} Filter;

bool make_filter(Filter *filter, Axis axis);
void free_filter(Filter *filter);

/* The loops work in whole vectors. This many bytes must be readable after a row of input to `resample_across`. */
static inline size_t row_slack(const Filter *filter, size_t channels) { return 2 * filter->pairs * channels + 8; }

/* The length of a row between the passes. */
static inline size_t padded_count(const Filter *filter) { return (filter->count + 31) / 32 * 32; }

/* Two rows of pixels become two rows of `out`. Each holds one run of `padded_count` bytes for each channel. */
void resample_across(const Filter *filter, const uint8_t *first, const uint8_t *second, size_t channels, uint8_t *out);

/* Makes one plane of `width` columns. `2 * pairs` rows must be readable after the last that has weight. */
void resample_down(const Filter *filter, const uint8_t *rows, size_t stride, size_t width, uint8_t *out);

#endif
