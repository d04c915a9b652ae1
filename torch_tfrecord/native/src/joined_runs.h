/* Decoding the varints of many records as one run.

   A loop over one short list ends at a point that the CPU cannot guess, which costs more than the decoding. So the
   lists of a column are first copied end to end, nearly all with one copy of a fixed size. */
#ifndef TORCH_TFRECORD_JOINED_RUNS_H
#define TORCH_TFRECORD_JOINED_RUNS_H

#include "found.h"

/* Copies an int64 column's values and counts, without padding, from row `first` until `stop` or a cell that cannot be
   joined. Returns the row that it stopped at. It takes TILE_ROWS at most, out of the `rows` that `found` has. */
size_t copy_joined_runs(Found found, size_t width, size_t column, size_t first, size_t stop, size_t rows,
                        const uint8_t *readable, Output *output);

/* Appends the `count` values of a SHORT_RUN, and writes nothing past the output's end. */
void decode_short_run(Bytes run, size_t count, const uint8_t *readable, Output *output);

#endif
