/* FarmHash's Fingerprint64, which TensorFlow buckets strings by. The function is frozen: every constant and
   rotation below is part of its definition, and trained embeddings depend on each. */
#include "words.h"

static const uint64_t K0 = 0xc3a5c85c97cb3127u, K1 = 0xb492b66fbe98f273u, K2 = 0x9ae16a3b2f90404fu;

typedef struct {
    uint64_t low, high;
} Pair;

static inline uint64_t right(uint64_t word, int bits) { return word >> bits | word << (64 - bits); }
static inline uint64_t folded(uint64_t word) { return word ^ word >> 47; }

static inline uint64_t merged(uint64_t u, uint64_t v, uint64_t factor) {
    return folded((v ^ folded((u ^ v) * factor)) * factor) * factor;
}

static inline uint64_t up_to_16(const uint8_t *at, size_t size) {
    const uint64_t factor = K2 + 2 * (uint64_t)size;
    if (size >= 8) {
        uint64_t first = load64(at) + K2, last = load64(at + size - 8);
        return merged(right(last, 37) * factor + first, (right(first, 25) + last) * factor, factor);
    }
    if (size >= 4) return merged(size + ((uint64_t)load32(at) << 3), load32(at + size - 4), factor);
    if (!size) return K2;
    uint64_t front = at[0] + ((uint64_t)at[size / 2] << 8), back = size + ((uint64_t)at[size - 1] << 2);
    return folded(front * K2 ^ back * K0) * K2;
}

static inline uint64_t up_to_64(const uint8_t *at, size_t size) {
    const uint8_t *end = at + size;
    const uint64_t factor = K2 + 2 * (uint64_t)size;
    uint64_t a = load64(at) * (size <= 32 ? K1 : K2), b = load64(at + 8), c = load64(end - 8) * factor;
    uint64_t y = right(a + b, 43) + right(c, 30) + load64(end - 16) * K2;
    uint64_t z = merged(y, a + right(b + K2, 18) + c, factor);
    if (size <= 32) return z;
    uint64_t e = load64(at + 16) * factor, f = load64(at + 24);
    uint64_t g = (y + load64(end - 32)) * factor, h = (z + load64(end - 24)) * factor;
    return merged(right(e + f, 43) + right(g, 30) + h, e + right(f + a, 18) + g, factor);
}

static inline Pair stirred(const uint8_t *at, uint64_t a, uint64_t b) {
    uint64_t last = load64(at + 24), start = a + load64(at), sum = start + load64(at + 8) + load64(at + 16);
    return (Pair){sum + last, right(b + start + last, 21) + right(sum, 44) + start};
}

typedef struct {
    uint64_t x, y, z;
    Pair v, w;
} State;

static inline State after_block(State s, const uint8_t *at, uint64_t factor, uint64_t weight) {
    uint64_t x = right(s.x + s.y + s.v.low + load64(at + 8), 37) * factor ^ s.w.high * weight;
    uint64_t y = right(s.y + s.v.high + load64(at + 48), 42) * factor + s.v.low * weight + load64(at + 40);
    uint64_t z = right(s.z + s.w.low, 33) * factor;
    return (State){z, y, x, stirred(at, s.v.high * factor, x + s.w.low),
                   stirred(at + 32, z + s.w.high, y + load64(at + 16))};
}

uint64_t fingerprint64(const uint8_t *at, size_t size) {
    if (size <= 16) return up_to_16(at, size);
    if (size <= 64) return up_to_64(at, size);
    const uint64_t seed = 81, y = seed * K1 + 113;
    State s = {seed * K2 + load64(at), y, folded(y * K2 + 113) * K2, {0, 0}, {0, 0}};
    for (size_t done = 0; done + 64 < size; done += 64) s = after_block(s, at + done, K1, 1);
    /* The last 64 bytes overlap the block before them. */
    const uint64_t factor = K1 + ((s.z & 0xff) << 1);
    s.w.low += (size - 1) & 63;
    s.v.low += s.w.low;
    s.w.low += s.v.low;
    s = after_block(s, at + size - 64, factor, 9);
    return merged(merged(s.v.low, s.w.low, factor) + folded(s.y) * K0 + s.z, merged(s.v.high, s.w.high, factor) + s.x,
                  factor);
}
