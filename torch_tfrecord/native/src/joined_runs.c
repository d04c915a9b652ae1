/* The second pass's fast path for lists of integers. joined_runs.h explains it. */
#include "joined_runs.h"

#include "avx2.h"

#define LONGEST_JOINED 512 /* bytes. A longer run is decoded where it lies. */

void decode_short_run(Bytes run, size_t count, const uint8_t *readable, Output *output) {
    uint8_t *out = output->values;
    output->values += 8 * count;
    if (size_of(run) >= AVX512_BYTES) out = avx512_decode_varints(&run, out);
    if (output->end - output->values >= AVX2_SPILL) {
        avx2_decode_varints(run, out);
        return;
    }
    /* The last values are left to the portable loop, so that the vectors spill only onto their places. */
    Bytes last = {run.end, run.end};
    size_t held = 0;
    while (last.at > run.at && held < AVX2_SPILL / 8) {
        last.at--;
        held += last.at == run.at || last.at[-1] < 0x80;
    }
    avx2_decode_varints((Bytes){run.at, last.at}, out);
    decode_varints(last, readable, output->values - 8 * held);
}

size_t copy_joined_runs(Found found, size_t width, size_t column, size_t first, size_t stop, size_t rows,
                        const uint8_t *readable, Output *output) {
    const uint8_t form = found.forms[first * width + column];
    if (form != RUN && form != SHORT_RUN) return first;
    uint8_t joined[TILE_ROWS * LONGEST_JOINED + 2 * OVERREAD], *end = joined;
    int64_t *const counts = output->counts;
    size_t row = first, total = 0;
    for (; row < stop && found.forms[row * width + column] == form; row++) {
        const Cell cell = found.cells[row * width + column];
        if (cell.size > LONGEST_JOINED || readable - (cell.at + cell.size) < OVERREAD) break;
        if (row + TILE_ROWS < rows) prefetch_cell(row_of(found, row + TILE_ROWS, width), column);
        memcpy(end, cell.at, OVERREAD);
        for (size_t done = OVERREAD; done < cell.size; done += OVERREAD) memcpy(end + done, cell.at + done, OVERREAD);
        end += cell.size;
        total += cell.count;
        if (counts) counts[row] = cell.count;
    }
    if (!total) return row;
    memset(end, 0, OVERREAD); /* the decoders look at these bytes too */
    if (form == SHORT_RUN)
        decode_short_run((Bytes){joined, end}, total, end + OVERREAD, output);
    else
        output->values = decode_varints((Bytes){joined, end}, end + OVERREAD, output->values);
    return row;
}
