/* The hot loops, in plain C. Only the files that include binding.h know about Python. */
#ifndef TORCH_TFRECORD_CORE_H
#define TORCH_TFRECORD_CORE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The C core needs a little-endian machine. The reference back end runs anywhere."
#endif

#ifdef __GNUC__
#define NEVER_INLINE static __attribute__((noinline))
#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define PREFETCH(address) __builtin_prefetch(address)
static inline int lowest_bit(uint64_t word) { return __builtin_ctzll(word); }
#else
#define NEVER_INLINE static
#define ALWAYS_INLINE static inline
#define UNLIKELY(condition) (condition)
#define PREFETCH(address) ((void)0)
static inline int lowest_bit(uint64_t word) {
    int bit = 0;
    while (!(word >> bit & 1)) bit++;
    return bit;
}
#endif

/* Prefetches the first `size` bytes, but no more than `most`. The CPU follows a longer read by itself. */
static inline void prefetch_bytes(const uint8_t *start, int64_t size, int64_t most) {
    for (int64_t at = 0; at < size && at < most; at += 64) PREFETCH(start + at);
}

static inline uint32_t load32(const uint8_t *at) {
    uint32_t word;
    memcpy(&word, at, 4);
    return word;
}

static inline uint64_t load64(const uint8_t *at) {
    uint64_t word;
    memcpy(&word, at, 8);
    return word;
}

#define TOP_BITS 0x8080808080808080u
#define EACH_BYTE 0x0101010101010101u

/* The first `count` bytes of a word, for a count from 0 to 8. */
static inline uint64_t first_bytes(uint64_t word, size_t count) {
    static const uint64_t masks[] = {0,           0xff,          0xffff,          0xffffff,  0xffffffff,
                                     0xffffffffff, 0xffffffffffff, 0xffffffffffffff, UINT64_MAX};
    return word & masks[count];
}

typedef struct {
    const uint8_t *at, *end;
} Bytes;

static inline size_t size_of(Bytes bytes) { return (size_t)(bytes.end - bytes.at); }

/* The parsers of Examples and of CSV load whole words and vectors, so they may look past the end of a record. Even if
   it is malformed, they load nothing before its start, past the end of their `data`, or more than this many bytes
   after its end. So `data` may span separate allocations, if each record is followed by this many readable bytes. */
#define OVERREAD 64

/* One row of a record table: see records.py. */
typedef struct {
    int64_t start, length, offset, shard, number, damage, pass;
} Row;

typedef struct {
    int64_t start, length;
} Span;

static inline Bytes record_of(const uint8_t *data, const Row *row) {
    return (Bytes){data + row->start, data + row->start + row->length};
}

/* Why a call stopped. native/codes.py holds the same numbers. */
typedef enum {
    FINE,
    BAD_HEADER,
    BAD_PAYLOAD,
    TOO_LARGE,
    BAD_QUOTE,
    MALFORMED,
    FOREIGN,
    WRONG_KIND,
    UNKNOWN_KEY,
    FIELD_COUNT,
    JOINED,
    BARE_ROW,
} Status;

/* crc32c.c */
#define CRC_ONE (1u << 31) /* the polynomial 1, with its bits in the CRC's order */
uint32_t crc_times_power(uint32_t crc, int exponent); /* multiplies by x to that power */
void crc32c_init(void);
uint32_t crc32c(const uint8_t *data, size_t size);
uint32_t crc32c_portable(const uint8_t *data, size_t size);

/* The form in which a TFRecord frame stores a CRC. */
static inline uint32_t masked_crc(const uint8_t *data, size_t size) {
    uint32_t crc = crc32c(data, size);
    return (crc >> 15 | crc << 17) + 0xa282ead8u;
}

/* framing.c: each fills up to `room` rows, and stops before the first record that is bad or incomplete. */
typedef struct {
    size_t count, used;
    Status status;
} Split;

Split split_tfrecords(Bytes data, Row *rows, size_t room, size_t limit, bool check);
Split split_lines(Bytes data, Row *rows, size_t room, size_t limit, bool final);
Split split_fixed(Bytes data, Row *rows, size_t room, size_t length, size_t hop);
ptrdiff_t find_header(Bytes data);

/* foreign.c: whether a payload that gave no value is some other message than an Example. */
bool is_foreign(Bytes payload);

/* copies.c */
void gather(const uint8_t *data, const Span *spans, size_t count, uint8_t *out);
void pad_rows(const uint8_t *items, const int64_t *lengths, size_t count, size_t item_bytes, size_t row_bytes,
              uint8_t *out);
void to_planes(const uint8_t *pixels, size_t count, size_t channels, uint8_t *out, size_t plane);

#endif
