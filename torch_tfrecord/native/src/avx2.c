/* Varints, CRC-32C and copies with AVX2. In this file a block is the 32 bytes of one vector. */
#include "avx2.h"

#include "avx2_vectors.h"
#include "cpu.h"

#ifdef AVX2
#define CARRY_LESS __attribute__((target("avx2,pclmul,vpclmulqdq"))) static

#define ROUND_BYTES (6 * AVX2_BYTES) /* of the CRC */
#define MOST_ROUNDS 64
#define LINE 64
#define SHORTEST_COPY 1024
#define LONGEST_COPY (32 << 10) /* beyond this, memcpy's instruction has made up for its slow start */

static bool usable, multiplies;
static uint8_t from_starts[256][AVX2_BYTES]; /* for the bytes of eight that start a varint, a shuffle to four each */
static uint64_t fold_over[4][2];             /* factors that move each half of 16 bytes on by so many blocks */
static uint32_t shift_over[3 * MOST_ROUNDS + 1]; /* factors that move a CRC register on by so many blocks */

void avx2_init(void) {
    usable = cpu_has(CPU_AVX2);
    multiplies = usable && __builtin_cpu_supports("vpclmulqdq");
    static const int places[] = {0, 1, 4, 5, 2, 3, 6, 7}; /* so that widening puts the values in order */
    for (int starts = 0; starts < 256; starts++)
        for (int byte = 0, found = 0; byte < 8; byte++) {
            if (!(starts >> byte & 1)) continue;
            for (int i = 0; i < 4; i++) from_starts[starts][4 * places[found] + i] = (uint8_t)(byte + i);
            found++;
        }
    for (int blocks = 1; blocks < 4; blocks++)
        for (int half = 0; half < 2; half++)
            fold_over[blocks][half] = crc_times_power(CRC_ONE, 8 * AVX2_BYTES * blocks + 31 - 64 * half);
    shift_over[1] = crc_times_power(CRC_ONE, 8 * AVX2_BYTES - 33);
    for (int blocks = 2; blocks <= 3 * MOST_ROUNDS; blocks++)
        shift_over[blocks] = crc_times_power(shift_over[blocks - 1], 8 * AVX2_BYTES);
}

/* The steps overlap, so a long varint shows whole in one. */
AVX2 ptrdiff_t count_varints(Bytes run) {
    uint64_t refused = 0;
    ptrdiff_t count = 0;
    for (; size_of(run) >= 64; run.at += 60) {
        uint64_t goes_on = going_on(run.at);
        count += 60 - __builtin_popcountll(goes_on << 4);
        refused |= four_in_a_row(goes_on);
    }
    ptrdiff_t last = count_few_varints(run);
    return refused || last < 0 ? -1 : count + last;
}

/* Joins the low seven bits of each four bytes into 28. */
AVX2 inline __m256i squeeze_fours(__m256i bytes) {
    __m256i sevens = _mm256_andnot_si256(_mm256_set1_epi8(-128), bytes);
    __m256i fourteens = _mm256_maddubs_epi16(_mm256_set1_epi16((short)0x8001), sevens);
    return _mm256_madd_epi16(fourteens, _mm256_set1_epi32(1 << 30 | 1));
}

/* Each step decodes the varints that start in eight bytes. The steps are fixed, so none waits for the one before. */
AVX2 void decode_varints(Bytes run, uint8_t *out) {
    const __m256i top_bits = _mm256_set1_epi8(-128), zero = _mm256_setzero_si256();
    for (unsigned stops = 1 << 7; run.at < run.end; run.at += 8) {
        __m256i bytes = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)run.at));
        unsigned first_starts = stops >> 7 & 1;
        stops = ~(unsigned)_mm256_movemask_epi8(bytes);
        unsigned starts = (stops << 1 | first_starts) & 0xff;
        __m256i words = _mm256_shuffle_epi8(bytes, load(from_starts[starts]));
        __m256i varint_bits = _mm256_sub_epi32(_mm256_andnot_si256(words, top_bits), _mm256_set1_epi32(1));
        __m256i values = squeeze_fours(_mm256_and_si256(words, varint_bits));
        store(out, _mm256_unpacklo_epi32(values, zero));
        store(out + AVX2_BYTES, _mm256_unpackhi_epi32(values, zero));
        out += 8 * __builtin_popcount(starts);
    }
}

AVX2 size_t decode_numbers(const uint64_t *words, size_t count, uint8_t *out) {
    const __m256i top_bits = _mm256_set1_epi8(-128), low_half = _mm256_set1_epi64x(UINT32_MAX);
    size_t done = 0;
    for (; done + 4 <= count; done += 4) {
        __m256i four = load((const uint8_t *)(words + done));
        __m256i varint_bits = _mm256_sub_epi64(_mm256_andnot_si256(four, top_bits), _mm256_set1_epi64x(1));
        __m256i halves = squeeze_fours(_mm256_and_si256(four, varint_bits));
        __m256i high = _mm256_srli_epi64(_mm256_andnot_si256(low_half, halves), 4);
        store(out + 8 * done, _mm256_or_si256(_mm256_and_si256(halves, low_half), high));
    }
    return done;
}

CARRY_LESS inline __m256i fold(__m256i earlier, int blocks, __m256i later) {
    __m256i factors = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)fold_over[blocks]));
    __m256i low = _mm256_clmulepi64_epi128(earlier, factors, 0x00);
    __m256i high = _mm256_clmulepi64_epi128(earlier, factors, 0x11);
    return _mm256_xor_si256(_mm256_xor_si256(low, later), high);
}

CARRY_LESS inline uint64_t step_block(uint64_t crc, const uint8_t *at) {
    for (int i = 0; i < AVX2_BYTES; i += 8) crc = _mm_crc32_u64(crc, load64(at + i));
    return crc;
}

CARRY_LESS inline uint64_t shifted(uint64_t crc, size_t blocks) {
    __m128i product = _mm_clmulepi64_si128(_mm_cvtsi32_si128((int)crc), _mm_cvtsi32_si128((int)shift_over[blocks]), 0);
    return (uint64_t)_mm_cvtsi128_si64(product);
}

/* Folding and the CRC instruction each manage 8 bytes a cycle, in different units. So the first half of the bytes
   is folded while the instruction runs over the thirds of the second. */
CARRY_LESS uint32_t crc_rounds(uint32_t crc, const uint8_t *at, size_t rounds) {
    const size_t third = rounds * AVX2_BYTES;
    const uint8_t *later = at + 3 * third;
    __m256i sums[3];
    uint64_t thirds[3] = {0};
    for (int i = 0; i < 3; i++, at += AVX2_BYTES) sums[i] = load(at);
    sums[0] = _mm256_xor_si256(sums[0], _mm256_setr_epi32((int)crc, 0, 0, 0, 0, 0, 0, 0));
    for (size_t left = rounds;; later += AVX2_BYTES) {
        for (int i = 0; i < 3; i++) thirds[i] = step_block(thirds[i], later + i * third);
        if (!--left) break;
        for (int i = 0; i < 3; i++, at += AVX2_BYTES) sums[i] = fold(sums[i], 3, load(at));
    }
    uint8_t folded[AVX2_BYTES];
    store(folded, fold(sums[0], 2, fold(sums[1], 1, sums[2])));
    uint64_t earlier = shifted(step_block(0, folded), 3 * rounds);
    earlier ^= shifted(thirds[0], 2 * rounds) ^ shifted(thirds[1], rounds);
    return (uint32_t)(_mm_crc32_u64(0, earlier) ^ thirds[2]);
}

/* The next record is prefetched only into the L2 cache, which can wait for more lines at once than L1. */
AVX2 void copy_lines(uint8_t *out, const uint8_t *record, size_t size, const uint8_t *next) {
    for (size_t at = 0; at + LINE < size; at += LINE) {
        __builtin_prefetch((const void *)((uintptr_t)next + at), 0, 2);
        PREFETCH((const void *)((uintptr_t)out + at + 16 * LINE));
        store(out + at, load(record + at));
        store(out + at + AVX2_BYTES, load(record + at + AVX2_BYTES));
    }
    store(out + size - LINE, load(record + size - LINE));
    store(out + size - AVX2_BYTES, load(record + size - AVX2_BYTES));
}

AVX2 inline void stream_line(uint8_t *out, const uint8_t *line) {
    _mm256_stream_si256((__m256i *)out, load(line));
    _mm256_stream_si256((__m256i *)(out + AVX2_BYTES), load(line + AVX2_BYTES));
}

AVX2 void stream_lines(uint8_t *out, const uint8_t *record, size_t size) {
    uint8_t end[2 * LINE] = {0};
    size_t rest = size % LINE;
    memcpy(end, record + size - LINE, LINE);
    for (size_t at = 0; at < size - rest; at += LINE) stream_line(out + at, record + at);
    if (rest) stream_line(out + size - rest, end + LINE - rest);
}

ptrdiff_t avx2_count_varints(Bytes run, const uint8_t *readable) {
    return usable && readable - run.end >= OVERREAD ? count_varints(run) : -1;
}

void avx2_decode_varints(Bytes run, uint8_t *out) { decode_varints(run, out); }

size_t avx2_decode_numbers(const uint64_t *words, size_t count, uint8_t *out) {
    return usable ? decode_numbers(words, count, out) : 0;
}

uint32_t avx2_crc(uint32_t crc, Bytes *data) {
    while (multiplies && size_of(*data) >= ROUND_BYTES) {
        size_t rounds = size_of(*data) / ROUND_BYTES;
        if (rounds > MOST_ROUNDS) rounds = MOST_ROUNDS;
        crc = crc_rounds(crc, data->at, rounds);
        data->at += rounds * ROUND_BYTES;
    }
    return crc;
}

void copy_record(uint8_t *out, const uint8_t *record, size_t size, const uint8_t *next) {
    if (usable && size >= SHORTEST_COPY && size <= LONGEST_COPY)
        copy_lines(out, record, size, next);
    else if (size)
        memcpy(out, record, size);
}

bool stream_record(uint8_t *out, const uint8_t *record, size_t size) {
    if (!usable || size < SHORTEST_COPY) return false;
    stream_lines(out, record, size);
    return true;
}

void finish_streaming(void) { _mm_sfence(); }
#else
void avx2_init(void) {}
ptrdiff_t avx2_count_varints(Bytes run, const uint8_t *readable) { return -1; }
void avx2_decode_varints(Bytes run, uint8_t *out) {}
size_t avx2_decode_numbers(const uint64_t *words, size_t count, uint8_t *out) { return 0; }
uint32_t avx2_crc(uint32_t crc, Bytes *data) { return crc; }
bool stream_record(uint8_t *out, const uint8_t *record, size_t size) { return false; }
void finish_streaming(void) {}

void copy_record(uint8_t *out, const uint8_t *record, size_t size, const uint8_t *next) {
    if (size) memcpy(out, record, size);
}
#endif
