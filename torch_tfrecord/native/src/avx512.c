/* Varints and CRC-32C with AVX-512. In this file a block is the 64 bytes of one vector. */
#include "avx512.h"

#include "cpu.h"

#if defined(__x86_64__) && !defined(_WIN32) && (__GNUC__ >= 11 || __clang_major__ >= 14)
#include <immintrin.h>
#define AVX512 __attribute__((target("avx512f,avx512bw,avx512vbmi,avx512vbmi2,vpclmulqdq,popcnt"))) static

static bool usable;
static uint64_t over_one[2], over_four[2]; /* factors that move each half of 16 bytes on by one block, or by four */

void avx512_init(void) {
    usable = cpu_has(CPU_AVX512);
    for (int half = 0; half < 2; half++) {
        over_one[half] = crc_times_power(CRC_ONE, 8 * AVX512_BYTES + 31 - 64 * half);
        over_four[half] = crc_times_power(CRC_ONE, 32 * AVX512_BYTES + 31 - 64 * half);
    }
}

/* A bit for each byte of the next block that ends a varint, or 0 if the block is not for these loops. */
AVX512 inline uint64_t short_stops(Bytes run) {
    if (size_of(run) < AVX512_BYTES) return 0;
    uint64_t goes_on = _mm512_movepi8_mask(_mm512_loadu_si512(run.at)), streak = goes_on;
    for (int span = 1; span < 8; span *= 2) streak &= streak >> span;
    return streak ? 0 : ~goes_on;
}

/* Blocks overlap by eight bytes, so a long varint shows in the block where it starts. */
AVX512 size_t count_varints(Bytes *shared) {
    Bytes run = *shared;
    size_t count = 0;
    for (uint64_t stops; (stops = short_stops(run)); run.at += AVX512_BYTES - 8)
        count += (size_t)__builtin_popcountll(stops << 8);
    *shared = run;
    return count;
}

/* Each word starts with a varint, and becomes its value. */
AVX512 inline __m512i squeeze(__m512i words) {
    __m512i top_bits = _mm512_set1_epi8(-128), stops = _mm512_andnot_si512(words, top_bits);
    __m512i inside = _mm512_xor_si512(stops, _mm512_sub_epi64(stops, _mm512_set1_epi64(1)));
    __m512i sevens = _mm512_andnot_si512(top_bits, _mm512_and_si512(words, inside));
    __m512i fourteens = _mm512_maddubs_epi16(_mm512_set1_epi16((short)0x8001), sevens);
    __m512i halves = _mm512_madd_epi16(fourteens, _mm512_set1_epi32(1 << 30 | 1));
    __m512i high = _mm512_slli_epi64(_mm512_srli_epi64(halves, 32), 28);
    return _mm512_or_si512(_mm512_maskz_mov_epi32(0x5555, halves), high);
}

AVX512 uint8_t *decode_varints(Bytes *shared, uint8_t *out) {
    Bytes run = *shared;
    const __m512i byte_in_word = _mm512_set1_epi64(0x0706050403020100);
    const __m512i word_of_byte = _mm512_mullox_epi64(_mm512_setr_epi64(0, 1, 2, 3, 4, 5, 6, 7), _mm512_set1_epi8(1));
    const __m512i places = _mm512_add_epi8(byte_in_word, _mm512_slli_epi64(word_of_byte, 3));
    for (uint64_t stops; (stops = short_stops(run)); run.at += AVX512_BYTES - __builtin_clzll(stops)) {
        __m512i block = _mm512_loadu_si512(run.at), starts = _mm512_maskz_compress_epi8(stops << 1 | 1, places);
        int count = __builtin_popcountll(stops);
        uint64_t unwritten = UINT64_MAX >> (64 - count);
        for (uint8_t *at = out; unwritten; unwritten >>= 8, at += AVX512_BYTES) {
            __m512i sources = _mm512_add_epi8(_mm512_permutexvar_epi8(word_of_byte, starts), byte_in_word);
            PREFETCH((const void *)((uintptr_t)at + 16 * AVX512_BYTES));
            _mm512_mask_storeu_epi64(at, (__mmask8)unwritten, squeeze(_mm512_permutexvar_epi8(sources, block)));
            starts = _mm512_alignr_epi64(starts, starts, 1);
        }
        out += 8 * count;
    }
    *shared = run;
    return out;
}

AVX512 inline __m512i fold(__m512i earlier, const uint64_t over[2], __m512i later) {
    __m512i factors = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)over));
    __m512i low = _mm512_clmulepi64_epi128(earlier, factors, 0x00);
    __m512i high = _mm512_clmulepi64_epi128(earlier, factors, 0x11);
    return _mm512_xor_si512(_mm512_xor_si512(low, high), later);
}

AVX512 void fold_crc(Bytes *data, uint8_t *folded) {
    const uint8_t *at = data->at;
    __m512i sums[4];
    for (int i = 0; i < 4; i++, at += AVX512_BYTES) sums[i] = _mm512_loadu_si512(at);
    sums[0] = _mm512_xor_si512(sums[0], _mm512_maskz_set1_epi32(1, -1));
    while (data->end - at >= 4 * AVX512_BYTES)
        for (int i = 0; i < 4; i++, at += AVX512_BYTES) sums[i] = fold(sums[i], over_four, _mm512_loadu_si512(at));
    __m512i all = sums[0];
    for (int i = 1; i < 4; i++) all = fold(all, over_one, sums[i]);
    for (; data->end - at >= AVX512_BYTES; at += AVX512_BYTES) all = fold(all, over_one, _mm512_loadu_si512(at));
    _mm512_storeu_si512(folded, all);
    data->at = at;
}

size_t avx512_count_varints(Bytes *run) { return usable ? count_varints(run) : 0; }
uint8_t *avx512_decode_varints(Bytes *run, uint8_t *out) { return usable ? decode_varints(run, out) : out; }

bool avx512_fold_crc(Bytes *data, uint8_t folded[AVX512_BYTES]) {
    if (!usable || size_of(*data) < SHORTEST_FOLD) return false;
    fold_crc(data, folded);
    return true;
}
#else
void avx512_init(void) {}
size_t avx512_count_varints(Bytes *run) { return 0; }
uint8_t *avx512_decode_varints(Bytes *run, uint8_t *out) { return out; }
bool avx512_fold_crc(Bytes *data, uint8_t folded[AVX512_BYTES]) { return false; }
#endif
