/* The search for one key in a group of records, on CPUs with AVX2: one comparison checks a whole prefix. */
#include "avx2_vectors.h"
#include "cpu.h"
#include "expected_key.h"

#ifdef AVX2
_Static_assert(AVX2_BYTES + 8 <= OVERREAD, "a prefix and a number are loaded even at a record's end");

/* Ones in the first `count` bytes. */
AVX2 inline __m256i mask_of(size_t count) {
    const __m256i places = _mm256_setr_epi64x(0x0706050403020100, 0x0f0e0d0c0b0a0908, 0x1716151413121110,
                                              0x1f1e1d1c1b1a1918);
    return _mm256_cmpgt_epi8(_mm256_set1_epi8((char)count), places);
}

/* The lengths in a prefix all follow from the first one, which is the entry's second byte. */
typedef struct {
    __m256i lengths; /* ones in those bytes */
    __m256i rest;    /* the prefix, with the first length taken off each */
} Prefix;

AVX2 inline Prefix prefix_of(const ExpectedKey *key) {
    __m256i lengths = _mm256_cmpgt_epi8(load(key->step), _mm256_setzero_si256());
    return (Prefix){lengths, _mm256_sub_epi8(load(key->base), lengths & _mm256_set1_epi8((char)key->base[1]))};
}

AVX2 inline bool starts_with(const uint8_t *entry, Prefix prefix, __m256i mask) {
    __m256i expected = _mm256_add_epi8(prefix.rest, prefix.lengths & _mm256_set1_epi8((char)entry[1]));
    return _mm256_testz_si256(expected ^ load(entry), mask);
}

AVX2 inline RowSet take_numbers(const ExpectedKey *key, Group *group, Kind kind) {
    const size_t size = prefix_size(key), width = group->width;
    const Prefix prefix = prefix_of(key);
    const __m256i mask = mask_of(size);
    const __m256i of_float = _mm256_add_epi8(load(key->base), prefix.lengths & _mm256_set1_epi8(4));
    uint64_t *const numbers = group->found.numbers + key->wanted->column * group->found.stride;
    uint8_t *form = group->found.forms + key->wanted->column;
    RowSet left = 0;
    for (size_t row = 0; row < ORDER_ROWS; row++, form += width) {
        const uint8_t *at = group->maps[row].at;
        const uint64_t word = load64(at + size);
        const size_t run = kind == FLOAT ? 4 : at[1] + 2 - size;
        const bool fits = kind == FLOAT ? _mm256_testz_si256(of_float ^ load(at), mask)
                                        : run <= 8 && starts_with(at, prefix, mask) && is_one_number(word, run, kind);
        if (UNLIKELY(!fits) || UNLIKELY(at + size + run > group->maps[row].end)) {
            left |= 1u << row;
            continue;
        }
        numbers[row] = word;
        *form = NUMBER;
        group->maps[row].at = at + size + run;
    }
    return left;
}

/* Empty lists come at random, so there is no branch on them. A few varints are counted on the way. */
AVX2 inline RowSet take_runs(const ExpectedKey *key, Group *group) {
    const ptrdiff_t size = (ptrdiff_t)prefix_size(key), shortest = shortest_run(key);
    const Prefix prefix = prefix_of(key);
    const __m256i masks[] = {mask_of((size_t)size), mask_of((size_t)(size + EMPTY_LIST))};
    const Kind kind = key->wanted->kind;
    const size_t width = group->width, column = key->wanted->column;
    const Found found = group->found;
    RowSet left = 0;
    for (size_t row = 0; row < ORDER_ROWS; row++) {
        const Bytes map = group->maps[row];
        const ptrdiff_t whole = map.at[1] + 2, run = whole - size;
        if (UNLIKELY(map.at[1] >= 128) || UNLIKELY(run < shortest) || UNLIKELY(run == -1) ||
            UNLIKELY(whole > map.end - map.at) || UNLIKELY(!starts_with(map.at, prefix, masks[run < 0]))) {
            left |= 1u << row;
            continue;
        }
        const uint8_t *end = group->maps[row].at = map.at + whole;
        const Bytes values = {end - (run < 0 ? 0 : run), end};
        const ptrdiff_t count = kind == INT64 && size_of(values) < 64 ? count_few_varints(values) : -1;
        const Found in_row = row_of(found, row, width);
        note(in_row, column, count < 0 ? RUN : SHORT_RUN, values);
        in_row.cells[column].count = (uint32_t)count;
    }
    return left;
}

/* A feature that is not wanted is not looked into, so its prefix is compared only up to the kind's tag. */
AVX2 inline RowSet pass_over(const ExpectedKey *key, Group *group) {
    const ptrdiff_t size = (ptrdiff_t)prefix_size(key) - 4;
    const Prefix prefix = prefix_of(key);
    const __m256i mask = mask_of((size_t)size);
    RowSet left = 0;
    for (size_t row = 0; row < ORDER_ROWS; row++) {
        const Bytes map = group->maps[row];
        const ptrdiff_t whole = map.at[1] + 2;
        if (UNLIKELY(map.at[1] >= 128) || UNLIKELY(whole < size) || UNLIKELY(whole > map.end - map.at) ||
            UNLIKELY(!starts_with(map.at, prefix, mask)))
            left |= 1u << row;
        else
            group->maps[row].at = map.at + whole;
    }
    return left;
}

AVX2 RowSet take_key(const ExpectedKey *key, Group *group) {
    if (!key->wanted) return pass_over(key, group);
    if (!key->is_number) return take_runs(key, group);
    return key->wanted->kind == FLOAT ? take_numbers(key, group, FLOAT) : take_numbers(key, group, INT64);
}

bool avx2_take_key(const ExpectedKey *key, Group *group, RowSet *left) {
    if (!cpu_has(CPU_AVX2) || prefix_size(key) > AVX2_BYTES) return false;
    *left = take_key(key, group);
    return true;
}
#else
bool avx2_take_key(const ExpectedKey *key, Group *group, RowSet *left) { return false; }
#endif
