/* Loops for x86 CPUs with AVX2. On any other CPU each declines, and the portable loop does the work. */
#ifndef TORCH_TFRECORD_AVX2_H
#define TORCH_TFRECORD_AVX2_H

#include "core.h"

#define AVX2_BYTES 32

void avx2_init(void);

/* How many varints are packed in `run`. Declines with -1 unless all are finished and of four bytes at most, and
   OVERREAD bytes after the run are readable. */
ptrdiff_t avx2_count_varints(Bytes run, const uint8_t *readable);

/* Decodes a run that avx2_count_varints accepted. May write AVX2_SPILL bytes past its last value. */
#define AVX2_SPILL 64
void avx2_decode_varints(Bytes run, uint8_t *out);

/* Decodes the varint that each word starts with, four words at a time. Returns how many it took. */
size_t avx2_decode_numbers(const uint64_t *words, size_t count, uint8_t *out);

/* Runs the CRC-32C register over what it can take from the front of `data`. Needs carry-less multiplication on
   32 bytes too: Zen 3, Ice Lake and later. */
uint32_t avx2_crc(uint32_t crc, Bytes *data);

/* Copies a record. From 2 kB on, memcpy would use an instruction that takes twice as long on Zen 3. As it goes, this
   prefetches as many bytes from `next`, so that memory does not stand idle between scattered records. */
void copy_record(uint8_t *out, const uint8_t *record, size_t size, const uint8_t *next);

/* For a record that will have left the cache before it is read: writes past the cache, which saves fetching what
   it overwrites. `out` must be whole cache lines. Declines with false. Call `finish_streaming` after the last. */
bool stream_record(uint8_t *out, const uint8_t *record, size_t size);
void finish_streaming(void);

#endif
