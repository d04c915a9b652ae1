/* Loops for CPUs with AVX-512 and its byte and carry-less instructions: Ice Lake, Zen 4 and later.

   Each takes what it can from the front of its bytes, 64 at a time, and leaves the rest to the portable loop.
   On any other CPU it takes nothing. */
#ifndef TORCH_TFRECORD_WIDE_H
#define TORCH_TFRECORD_WIDE_H

#include "core.h"

#define WIDE_BYTES 64
#define SHORTEST_FOLD 1024 /* below this the CRC instruction is as quick */

void wide_init(void);

/* Both stop before a block that holds a varint of more than eight bytes. Counting may stop inside a varint. */
size_t wide_count_varints(Bytes *run);
uint8_t *wide_decode_varints(Bytes *run, uint8_t *out);

/* Makes 64 bytes that leave the CRC-32C register, from 0, as the bytes taken would from its usual start. */
bool wide_fold_crc(Bytes *data, uint8_t folded[WIDE_BYTES]);

#endif
