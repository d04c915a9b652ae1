/* Small pieces of the loops that use AVX2. AVX2 is defined only where the compiler can build those. */
#ifndef TORCH_TFRECORD_AVX2_VECTORS_H
#define TORCH_TFRECORD_AVX2_VECTORS_H

#include "avx2.h"

#if defined(__x86_64__) && !defined(_WIN32) && (__GNUC__ >= 11 || __clang_major__ >= 14)
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2,popcnt"))) static

AVX2 inline __m256i load(const uint8_t *at) { return _mm256_loadu_si256((const __m256i *)at); }
AVX2 inline void store(uint8_t *at, __m256i block) { _mm256_storeu_si256((__m256i *)at, block); }

/* A bit for each of 64 bytes that does not end a varint. */
AVX2 inline uint64_t going_on(const uint8_t *at) {
    return (uint32_t)_mm256_movemask_epi8(load(at)) | (uint64_t)_mm256_movemask_epi8(load(at + AVX2_BYTES)) << 32;
}

static inline uint64_t four_in_a_row(uint64_t bits) {
    uint64_t pairs = bits & bits >> 1;
    return pairs & pairs >> 2;
}

/* As avx2_count_varints, for a run of under 64 bytes. It has no branch on the run's size. */
AVX2 inline ptrdiff_t count_few_varints(Bytes run) {
    uint64_t end = 1ull << size_of(run), goes_on = going_on(run.at) & (end - 1), unfinished = goes_on & end >> 1;
    return four_in_a_row(goes_on) | unfinished ? -1 : (ptrdiff_t)size_of(run) - __builtin_popcountll(goes_on);
}
#endif

#endif
