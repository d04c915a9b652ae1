/* The filter's weights, and the two passes of resizing: portable, and with AVX2. */
#include "resample.h"

#include <math.h>

#include "cpu.h"

#define POINT 22
#define LOW_BITS 11
#define HALF (1 << (POINT - 1))

typedef struct {
    double centre;
    int64_t first, stop;
} Reach;

/* The inputs under the triangle of one output. */
static Reach reach_of(Axis axis, int64_t output) {
    double scale = (double)axis.length / (double)axis.resized, radius = scale < 1 ? 1 : scale;
    double centre = ((double)(axis.offset + output) + 0.5) * scale;
    int64_t first = (int64_t)(centre - radius + 0.5), stop = (int64_t)(centre + radius + 0.5);
    return (Reach){centre, first < 0 ? 0 : first, stop > axis.length ? axis.length : stop};
}

static double triangle(Reach reach, int64_t input, double slope) {
    double distance = fabs(((double)input - reach.centre + 0.5) * slope);
    return distance < 1 ? 1 - distance : 0;
}

static void weigh(Reach reach, double slope, WeightPair *pairs) {
    double total = 0;
    for (int64_t input = reach.first; input < reach.stop; input++) total += triangle(reach, input, slope);
    for (int64_t tap = 0; tap < reach.stop - reach.first; tap++) {
        int32_t weight = (int32_t)(0.5 + triangle(reach, reach.first + tap, slope) / total * (1 << POINT));
        pairs[tap / 2].high[tap % 2] = (int16_t)(weight >> LOW_BITS);
        pairs[tap / 2].low[tap % 2] = (int16_t)(weight & ((1 << LOW_BITS) - 1));
    }
}

bool make_filter(Filter *filter, Axis axis) {
    int64_t taps = 1, least = reach_of(axis, 0).first;
    for (int64_t output = 0; output < axis.kept; output++) {
        Reach reach = reach_of(axis, output);
        if (reach.stop - reach.first > taps) taps = reach.stop - reach.first;
    }
    filter->count = (size_t)axis.kept;
    filter->pairs = (size_t)(taps + 1) / 2;
    filter->start = (size_t)(axis.start + least);
    filter->stop = (size_t)(axis.start + reach_of(axis, axis.kept - 1).stop);
    filter->firsts = calloc(padded_count(filter), sizeof *filter->firsts);
    filter->weights = calloc(padded_count(filter) * filter->pairs, sizeof *filter->weights);
    if (!filter->firsts || !filter->weights) return false;
    double slope = axis.length < axis.resized ? 1 : 1 / ((double)axis.length / (double)axis.resized);
    for (int64_t output = 0; output < axis.kept; output++) {
        Reach reach = reach_of(axis, output);
        size_t place = (size_t)(axis.flip ? axis.kept - 1 - output : output);
        filter->firsts[place] = (uint32_t)(reach.first - least);
        weigh(reach, slope, filter->weights + place * filter->pairs);
    }
    return true;
}

void free_filter(Filter *filter) {
    free(filter->firsts);
    free(filter->weights);
}

static inline int32_t weight_of(const WeightPair *pair, int tap) {
    return pair->high[tap] << LOW_BITS | pair->low[tap];
}

static inline uint8_t level_of(int32_t sum) { return sum >> POINT > 255 ? 255 : (uint8_t)(sum >> POINT); }

static inline void across_portable(const Filter *filter, const uint8_t *row, size_t channels, uint8_t *out) {
    size_t count = padded_count(filter), pairs = filter->pairs;
    for (size_t x = 0; x < count; x++) {
        const uint8_t *in = row + filter->firsts[x] * channels;
        const WeightPair *pair = filter->weights + x * pairs;
        int32_t sums[3] = {HALF, HALF, HALF};
        for (size_t p = 0; p < pairs; p++, pair++, in += 2 * channels)
            for (size_t c = 0; c < channels; c++)
                sums[c] += in[c] * weight_of(pair, 0) + in[channels + c] * weight_of(pair, 1);
        for (size_t c = 0; c < channels; c++) out[c * count + x] = level_of(sums[c]);
    }
}

/* Written in blocks of a fixed length, which compilers vectorise. */
static void down_portable(const Filter *filter, const uint8_t *rows, size_t stride, size_t width, uint8_t *out) {
    for (size_t y = 0; y < filter->count; y++, out += width)
        for (size_t x = 0; x < width; x += 32) {
            const uint8_t *in = rows + filter->firsts[y] * stride + x;
            const WeightPair *pair = filter->weights + y * filter->pairs;
            int32_t sums[32];
            uint8_t levels[32];
            for (size_t i = 0; i < 32; i++) sums[i] = HALF;
            for (size_t p = 0; p < filter->pairs; p++, pair++, in += 2 * stride)
                for (size_t i = 0; i < 32; i++)
                    sums[i] += in[i] * weight_of(pair, 0) + in[stride + i] * weight_of(pair, 1);
            for (size_t i = 0; i < 32; i++) levels[i] = level_of(sums[i]);
            memcpy(out + x, levels, width - x < 32 ? width - x : 32);
        }
}

#if defined(__GNUC__) && defined(__x86_64__)
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2"))) static

typedef struct {
    __m256i high, low;
} Sums;

AVX2 inline Sums no_sums(void) { return (Sums){_mm256_setzero_si256(), _mm256_set1_epi32(HALF)}; }

/* Each 32 bits of `inputs` hold the two values that the pair weighs. */
AVX2 inline Sums add_pair(Sums sums, __m256i inputs, const WeightPair *pair) {
    __m256i high = _mm256_set1_epi32((int)load32((const uint8_t *)pair->high));
    __m256i low = _mm256_set1_epi32((int)load32((const uint8_t *)pair->low));
    return (Sums){_mm256_add_epi32(sums.high, _mm256_madd_epi16(inputs, high)),
                  _mm256_add_epi32(sums.low, _mm256_madd_epi16(inputs, low))};
}

AVX2 inline __m256i levels_of(Sums sums) {
    return _mm256_srai_epi32(_mm256_add_epi32(_mm256_slli_epi32(sums.high, LOW_BITS), sums.low), POINT);
}

AVX2 inline __m256i bytes_of(const Sums sums[4]) {
    return _mm256_packus_epi16(_mm256_packs_epi32(levels_of(sums[0]), levels_of(sums[1])),
                               _mm256_packs_epi32(levels_of(sums[2]), levels_of(sums[3])));
}

/* Four outputs at a time. Each half of a vector serves one row, with a channel in each 32 bits. */
AVX2 inline void across_avx2(const Filter *filter, const uint8_t *first, const uint8_t *second, size_t channels,
                             uint8_t *out) {
    const char next = (char)channels;
    const __m256i spread = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, -1, next, -1, 1, -1, next + 1, -1, 2, -1, next + 2, -1, -1, -1, -1, -1));
    const __m256i by_channel =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    const size_t count = padded_count(filter), pairs = filter->pairs;
    const uint32_t *firsts = filter->firsts;
    const WeightPair *weights = filter->weights;
    for (size_t x = 0; x < count; x += 4) {
        Sums sums[4] = {no_sums(), no_sums(), no_sums(), no_sums()};
        for (size_t p = 0; p < pairs; p++)
            for (size_t i = 0; i < 4; i++) {
                size_t at = (firsts[x + i] + 2 * p) * channels;
                __m256i both = _mm256_blend_epi32(_mm256_set1_epi64x((long long)load64(first + at)),
                                                  _mm256_set1_epi64x((long long)load64(second + at)), 0xf0);
                sums[i] = add_pair(sums[i], _mm256_shuffle_epi8(both, spread), weights + (x + i) * pairs + p);
            }
        uint8_t levels[32];
        _mm256_storeu_si256((__m256i *)levels, _mm256_shuffle_epi8(bytes_of(sums), by_channel));
        for (size_t c = 0; c < channels; c++) {
            memcpy(out + c * count + x, levels + 4 * c, 4);
            memcpy(out + (channels + c) * count + x, levels + 16 + 4 * c, 4);
        }
    }
}

AVX2 void down_avx2(const Filter *filter, const uint8_t *rows, size_t stride, size_t width, uint8_t *out) {
    const __m256i zero = _mm256_setzero_si256();
    const size_t pairs = filter->pairs;
    for (size_t y = 0; y < filter->count; y++, out += width)
        for (size_t x = 0; x < width; x += 32) {
            const uint8_t *in = rows + filter->firsts[y] * stride + x;
            const WeightPair *pair = filter->weights + y * pairs;
            Sums sums[4] = {no_sums(), no_sums(), no_sums(), no_sums()};
            for (size_t p = 0; p < pairs; p++, pair++, in += 2 * stride) {
                __m256i upper = _mm256_loadu_si256((const __m256i *)in);
                __m256i lower = _mm256_loadu_si256((const __m256i *)(in + stride));
                __m256i left = _mm256_unpacklo_epi8(upper, lower), right = _mm256_unpackhi_epi8(upper, lower);
                sums[0] = add_pair(sums[0], _mm256_unpacklo_epi8(left, zero), pair);
                sums[1] = add_pair(sums[1], _mm256_unpackhi_epi8(left, zero), pair);
                sums[2] = add_pair(sums[2], _mm256_unpacklo_epi8(right, zero), pair);
                sums[3] = add_pair(sums[3], _mm256_unpackhi_epi8(right, zero), pair);
            }
            __m256i levels = bytes_of(sums);
            if (width - x >= 32)
                _mm256_storeu_si256((__m256i *)(out + x), levels);
            else
                memcpy(out + x, &levels, width - x);
        }
}
#define WITH_AVX2(call) \
    if (cpu_has(CPU_AVX2)) { call; return; }
#else
#define WITH_AVX2(call)
#endif

/* The number of channels is spelled out so that the loops over them unroll. */
void resample_across(const Filter *filter, const uint8_t *first, const uint8_t *second, size_t channels, uint8_t *out) {
    if (channels == 3) {
        WITH_AVX2(across_avx2(filter, first, second, 3, out))
        across_portable(filter, first, 3, out);
        across_portable(filter, second, 3, out + 3 * padded_count(filter));
    } else {
        WITH_AVX2(across_avx2(filter, first, second, 1, out))
        across_portable(filter, first, 1, out);
        across_portable(filter, second, 1, out + padded_count(filter));
    }
}

void resample_down(const Filter *filter, const uint8_t *rows, size_t stride, size_t width, uint8_t *out) {
    WITH_AVX2(down_avx2(filter, rows, stride, width, out))
    down_portable(filter, rows, stride, width, out);
}
