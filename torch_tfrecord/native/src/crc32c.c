/* CRC-32C by the CPU's instruction where it has one, and by tables elsewhere. */
#include "avx2.h"
#include "avx512.h"
#include "cpu.h"

#if defined(__GNUC__) && defined(__x86_64__)
#include <nmmintrin.h>
#define HARDWARE __attribute__((target("sse4.2")))
#define STEP8(crc, word) _mm_crc32_u64(crc, word)
#define STEP1(crc, byte) _mm_crc32_u8((uint32_t)(crc), byte)
#elif defined(__GNUC__) && defined(__aarch64__) && (defined(__linux__) || defined(__APPLE__))
#ifdef __clang__
#define HARDWARE __attribute__((target("crc")))
#define STEP8(crc, word) __builtin_arm_crc32cd((uint32_t)(crc), word)
#define STEP1(crc, byte) __builtin_arm_crc32cb((uint32_t)(crc), byte)
#else
#include <arm_acle.h>
#define HARDWARE __attribute__((target("+crc")))
#define STEP8(crc, word) __crc32cd((uint32_t)(crc), word)
#define STEP1(crc, byte) __crc32cb((uint32_t)(crc), byte)
#endif
#endif

uint32_t crc_times_power(uint32_t crc, int exponent) {
    while (exponent--) crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78u : 0);
    return crc;
}

/* by_byte[k][b] is the CRC register after byte b and k zero bytes. */
static uint32_t by_byte[8][256];

static inline uint32_t table_step(uint32_t crc, uint8_t byte) { return by_byte[0][(crc ^ byte) & 0xff] ^ crc >> 8; }

uint32_t crc32c_portable(const uint8_t *data, size_t size) {
    uint32_t crc = ~0u;
    for (; size >= 8; data += 8, size -= 8) {
        uint64_t word = load64(data) ^ crc;
        crc = 0;
        for (int k = 0; k < 8; k++) crc ^= by_byte[7 - k][word >> 8 * k & 0xff];
    }
    while (size--) crc = table_step(crc, *data++);
    return ~crc;
}

#ifdef HARDWARE
/* The instruction takes three cycles but can start every cycle, so three segments of the data run side by side. A CRC
   is linear: a segment's joins the next by being advanced over SEGMENT zero bytes, which is four table look-ups. */
#define SEGMENT 256
static uint32_t over_segment[4][256];
static bool use_hardware;

static inline uint32_t advance(uint64_t crc) {
    return over_segment[0][crc & 0xff] ^ over_segment[1][crc >> 8 & 0xff] ^ over_segment[2][crc >> 16 & 0xff] ^
           over_segment[3][crc >> 24 & 0xff];
}

HARDWARE static uint32_t hardware_steps(uint64_t crc, const uint8_t *data, size_t size) {
    for (; size >= 3 * SEGMENT; data += 3 * SEGMENT, size -= 3 * SEGMENT) {
        uint64_t first = 0, second = 0, third = 0;
        for (int i = 0; i < SEGMENT; i += 8) {
            first = STEP8(first, load64(data + i));
            second = STEP8(second, load64(data + SEGMENT + i));
            third = STEP8(third, load64(data + 2 * SEGMENT + i));
        }
        crc = advance(advance(advance(crc) ^ first) ^ second) ^ third;
    }
    for (; size >= 8; data += 8, size -= 8) crc = STEP8(crc, load64(data));
    while (size--) crc = STEP1(crc, *data++);
    return (uint32_t)crc;
}

HARDWARE static uint32_t crc32c_hardware(const uint8_t *data, size_t size) {
    if (size == 8) return ~(uint32_t)STEP8(~0u, load64(data)); /* a frame's length */
    Bytes rest = {data, data + size};
    uint8_t folded[AVX512_BYTES];
    bool is_folded = size >= SHORTEST_FOLD && avx512_fold_crc(&rest, folded);
    uint32_t crc = is_folded ? hardware_steps(0, folded, AVX512_BYTES) : ~0u;
    crc = avx2_crc(crc, &rest);
    return ~hardware_steps(crc, rest.at, size_of(rest));
}
#endif

uint32_t crc32c(const uint8_t *data, size_t size) {
#ifdef HARDWARE
    if (use_hardware) return crc32c_hardware(data, size);
#endif
    return crc32c_portable(data, size);
}

void crc32c_init(void) {
    for (uint32_t byte = 0; byte < 256; byte++) by_byte[0][byte] = crc_times_power(byte, 8);
    for (int k = 1; k < 8; k++)
        for (int byte = 0; byte < 256; byte++) by_byte[k][byte] = table_step(by_byte[k - 1][byte], 0);
#ifdef HARDWARE
    for (int k = 0; k < 4; k++)
        for (uint32_t byte = 0; byte < 256; byte++) {
            uint32_t crc = byte << 8 * k;
            for (int i = 0; i < SEGMENT; i++) crc = table_step(crc, 0);
            over_segment[k][byte] = crc;
        }
    use_hardware = cpu_has(CPU_SSE4);
#endif
}
