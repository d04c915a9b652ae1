/* CSV rows with no quotes or escapes, on CPUs with AVX2. The delimiters of several rows are found first, and then
   each column is read four cells at a time, so that no cell waits for the one before it. */
#include "cpu.h"
#include "csv.h"

#if defined(__x86_64__) && !defined(_WIN32) && defined(__GNUC__)
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2,bmi,popcnt"))) static

#define GROUP_ROWS 16
#define MOST_FIELDS 1024
#define STEP 64 /* bytes that are searched at once, and so may be read past a row's end */
_Static_assert(STEP <= OVERREAD, "a step may start at a row's last byte");

typedef struct {
    size_t first, count;
    const uint8_t *rows[GROUP_ROWS];
    /* The cells of a field lie between its edge and the next field's. `find_edges` writes up to 8 too many. */
    int32_t edges[MOST_FIELDS + 9][GROUP_ROWS];
} RowGroup;

AVX2 inline __m256i equal_to(__m256i bytes, uint8_t byte) {
    return _mm256_cmpeq_epi8(bytes, _mm256_set1_epi8((char)byte));
}

AVX2 inline uint64_t bits_of(__m256i low, __m256i high) {
    return (uint32_t)_mm256_movemask_epi8(low) | (uint64_t)(uint32_t)_mm256_movemask_epi8(high) << 32;
}

AVX2 inline __m256i marks_in(__m256i bytes, uint8_t quote, uint8_t escape) {
    return equal_to(bytes, quote) | equal_to(bytes, escape) | equal_to(bytes, '\n') | equal_to(bytes, '\r');
}

/* Adds a row to the group, unless it has a quote, an escape or another number of fields. */
AVX2 inline bool find_edges(const Syntax syntax, Bytes row, size_t width, RowGroup *group) {
    const uint8_t delimiter = (uint8_t)syntax.delimiter;
    const uint8_t quote = mark_or(syntax.quote, '\n'), escape = mark_or(syntax.escape, '\n');
    const size_t place = group->count, size = size_of(row);
    size_t fields = 1;
    for (size_t done = 0; done < size; done += STEP) {
        __m256i low = _mm256_loadu_si256((const __m256i *)(row.at + done));
        __m256i high = _mm256_loadu_si256((const __m256i *)(row.at + done + 32));
        uint64_t inside = size - done < STEP ? (1ull << (size - done)) - 1 : UINT64_MAX;
        uint64_t found = bits_of(equal_to(low, delimiter), equal_to(high, delimiter)) & inside;
        size_t field = fields;
        fields += (size_t)__builtin_popcountll(found);
        uint64_t marks = bits_of(marks_in(low, quote, escape), marks_in(high, quote, escape)) & inside;
        if (fields > width || marks) return false;
        do /* a loop that stopped at the last delimiter would be mispredicted in most rows */
            for (int i = 0; i < 6; i++, found = _blsr_u64(found))
                group->edges[field++][place] = (int32_t)(done + _tzcnt_u64(found));
        while (found);
    }
    group->edges[0][place] = -1;
    group->edges[width][place] = (int32_t)size;
    group->rows[place] = row.at;
    return fields == width;
}

static inline Bytes text_at(const RowGroup *group, size_t field, size_t place) {
    const uint8_t *row = group->rows[place];
    return (Bytes){row + (group->edges[field][place] + 1), row + group->edges[field + 1][place]};
}

static void parse_one(const Parse *parse, const RowGroup *group, size_t field, size_t place) {
    Cell cell = {.text = trimmed(text_at(group, field, place), parse->dialect->syntax.delimiter)};
    store_cell(parse, &cell, field, group->first + place);
}

/* Four cells of up to eight bytes each: perhaps a minus, then digits and perhaps a decimal mark. */
typedef struct {
    __m256i digits, decimals; /* the number without its mark, and how many of its digits follow the mark */
    __m256i is_negative, has_mark, is_valid;
} Numbers;

AVX2 inline Numbers read_numbers(__m256i words, __m256i sizes, uint8_t decimal) {
    const __m256i zero = _mm256_setzero_si256(), lowest_byte = _mm256_set1_epi64x(0xff);
    Numbers numbers = {.is_negative = _mm256_cmpeq_epi64(words & lowest_byte, _mm256_set1_epi64x('-'))};
    /* Move each cell to the end of its word, so that zeros lead it. */
    __m256i values = (words ^ _mm256_set1_epi8('0')) & ~(numbers.is_negative & lowest_byte);
    values = _mm256_sllv_epi64(values, 64 - _mm256_slli_epi64(sizes, 3));
    numbers.is_negative &= sizes > 0;
    /* Close the gap that the first mark leaves. */
    __m256i marks = equal_to(values, decimal ^ '0');
    numbers.has_mark = marks != 0;
    __m256i below = _mm256_add_epi64(marks, _mm256_set1_epi64x(-1)) & ~marks;
    __m256i moving = (_mm256_slli_epi64(below, 8) | lowest_byte) & numbers.has_mark;
    values = _mm256_blendv_epi8(values, _mm256_slli_epi64(values, 8), moving);
    numbers.decimals = _mm256_sad_epu8(~moving & numbers.has_mark & _mm256_set1_epi8(1), zero);
    /* A comparison that holds gives -1, so this takes the minus and the mark from the size. */
    __m256i has_digits = sizes + numbers.is_negative + numbers.has_mark > 0;
    numbers.is_valid = has_digits & (sizes < 9) & (_mm256_subs_epu8(values, _mm256_set1_epi8(9)) == 0);
    __m256i pairs = _mm256_maddubs_epi16(values, _mm256_set1_epi16(1 << 8 | 10));
    __m256i fours = _mm256_madd_epi16(pairs, _mm256_set1_epi32(1 << 16 | 100));
    numbers.digits = _mm256_mul_epu32(fours, _mm256_set1_epi64x(10000)) + _mm256_srli_epi64(fours, 32);
    return numbers;
}

AVX2 inline __m128i narrowed(__m256i words) {
    return _mm256_castsi256_si128(_mm256_permutevar8x32_epi32(words, _mm256_setr_epi32(0, 2, 4, 6, 0, 0, 0, 0)));
}

/* Seven digits and their power of ten are exact even as floats, and eight have no mark: so each is rounded once. */
AVX2 inline void store_numbers(Numbers numbers, CellType type, uint8_t *out) {
    const __m256 powers = _mm256_setr_ps(1e0f, 1e1f, 1e2f, 1e3f, 1e4f, 1e5f, 1e6f, 1e7f);
    __m256i digits = numbers.digits & numbers.is_valid, is_negative = numbers.is_negative & numbers.is_valid;
    __m128 scale = (__m128)narrowed((__m256i)_mm256_permutevar8x32_ps(powers, numbers.decimals));
    if (type == AS_INT64) {
        _mm256_storeu_si256((__m256i *)out, (digits ^ is_negative) - is_negative);
    } else if (type == AS_FLOAT32) {
        __m128 values = _mm_cvtepi32_ps(narrowed(digits)) / scale;
        _mm_storeu_si128((__m128i *)out, (__m128i)values | _mm_slli_epi32(narrowed(is_negative), 31));
    } else {
        __m256d values = _mm256_cvtepi32_pd(narrowed(digits)) / _mm256_cvtps_pd(scale);
        _mm256_storeu_si256((__m256i *)out, (__m256i)values | _mm256_slli_epi64(is_negative, 63));
    }
}

AVX2 inline void parse_numbers(const Parse *parse, const RowGroup *group, size_t field, CellType type) {
    uint8_t *out = parse->columns[field] + group->first * cell_bytes(type);
    uint8_t *states = parse->states + field * parse->count + group->first;
    const uint8_t decimal = parse->dialect->decimal;
    const bool strict = parse->dialect->syntax.strict;
    uint32_t others = 0;
    for (size_t place = 0, count = group->count; place < count; place += 4) {
#define WORD(row) (long long)load64(text_at(group, field, place + row).at)
        __m256i words = _mm256_setr_epi64x(WORD(0), WORD(1), WORD(2), WORD(3));
#undef WORD
        __m128i spans = _mm_sub_epi32(_mm_loadu_si128((const __m128i *)&group->edges[field + 1][place]),
                                      _mm_loadu_si128((const __m128i *)&group->edges[field][place]));
        __m256i sizes = _mm256_cvtepi32_epi64(spans) - 1;
        Numbers numbers = read_numbers(words, sizes, decimal);
        if (type == AS_INT64) numbers.is_valid &= ~numbers.has_mark;
        if (strict) numbers.is_valid &= ~(((words & 0xff) == '0') & (sizes > 1) & ~numbers.has_mark);
        store_numbers(numbers, type, out + place * cell_bytes(type));
        uint32_t empty = (uint32_t)_mm256_movemask_pd((__m256d)(sizes == 0));
        uint32_t missing = (empty * 0x204081u & 0x01010101u) * CELL_MISSING; /* a byte for each bit */
        memcpy(states + place, &missing, 4);
        others |= (15 & ~(empty | (uint32_t)_mm256_movemask_pd((__m256d)numbers.is_valid))) << place;
    }
    for (; others; others &= others - 1) parse_one(parse, group, field, (size_t)lowest_bit(others));
}

AVX2 inline void parse_texts(const Parse *parse, const RowGroup *group, size_t field) {
    Span *out = (Span *)parse->columns[field] + group->first;
    uint8_t *states = parse->states + field * parse->count + group->first;
    const uint8_t *data = parse->data.at;
    for (size_t place = 0, count = group->count; place < count; place++) {
        Bytes text = text_at(group, field, place);
        int64_t size = (int64_t)size_of(text), is_filled = size > 0;
        if (is_filled & ((text.at[0] <= ' ') | (text.end[-is_filled] <= ' '))) {
            parse_one(parse, group, field, place); /* it may have blanks around it */
        } else {
            out[place] = (Span){(text.at - data) * is_filled, size};
            states[place] = (uint8_t)(!is_filled * CELL_MISSING);
        }
    }
}

AVX2 void parse_group(const Parse *parse, const RowGroup *group) {
    Bytes types = parse->dialect->types;
    for (size_t field = 0; field < size_of(types); field++) {
        CellType type = (CellType)types.at[field];
        if (type == AS_INT64)
            parse_numbers(parse, group, field, AS_INT64);
        else if (type == AS_FLOAT32)
            parse_numbers(parse, group, field, AS_FLOAT32);
        else if (type == AS_FLOAT64)
            parse_numbers(parse, group, field, AS_FLOAT64);
        else if (type == AS_TEXT && !size_of(parse->dialect->always))
            parse_texts(parse, group, field);
        else if (type != AS_NOTHING)
            for (size_t place = 0; place < group->count; place++) parse_one(parse, group, field, place);
    }
}

AVX2 size_t parse_groups(const Parse *parse, size_t first) {
    const size_t width = size_of(parse->dialect->types);
    RowGroup group;
    group.first = first;
    do {
        for (group.count = 0; group.count < GROUP_ROWS && group.first + group.count < parse->count; group.count++) {
            size_t number = group.first + group.count;
            prefetch_row(parse, number + GROUP_ROWS);
            Bytes row = record_of(parse->data.at, &parse->rows[number]);
            if (parse->data.end - row.end < STEP || size_of(row) > INT32_MAX / 2) break;
            if (!find_edges(parse->dialect->syntax, row, width, &group)) break;
        }
        group.count -= group.count % AVX2_ROWS;
        if (group.count) parse_group(parse, &group);
        group.first += group.count;
    } while (group.count == GROUP_ROWS);
    return group.first - first;
}

size_t avx2_parse_rows(const Parse *parse, size_t first) {
    return cpu_has(CPU_AVX2) && size_of(parse->dialect->types) <= MOST_FIELDS ? parse_groups(parse, first) : 0;
}
#else
size_t avx2_parse_rows(const Parse *parse, size_t first) { return 0; }
#endif
