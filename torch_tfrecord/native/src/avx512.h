/* Loops for CPUs with AVX-512 and its byte and carry-less instructions: Ice Lake, Zen 4 and later.

   Each takes what it can from the front of its bytes, 64 at a time, and leaves the rest to the portable loop.
   On any other CPU it takes nothing. */
#ifndef TORCH_TFRECORD_AVX512_H
#define TORCH_TFRECORD_AVX512_H

#include "core.h"

#define AVX512_BYTES 64
#define SHORTEST_FOLD 1024 /* below this the CRC instruction is as quick */

void avx512_init(void);

/* Both stop before a block that holds a varint of more than eight bytes. Counting may stop inside a varint. */
size_t avx512_count_varints(Bytes *run);
uint8_t *avx512_decode_varints(Bytes *run, uint8_t *out);

/* Folds the front of `data` into 64 bytes. Run over those from 0, the CRC-32C register ends as it would have over
   the bytes taken, from its usual start. Declines with false. */
bool avx512_fold_crc(Bytes *data, uint8_t folded[AVX512_BYTES]);

#endif
