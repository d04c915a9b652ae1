/* Copies that NumPy would make an element at a time. */
#include "avx2.h"
#include "cpu.h"

void gather(const uint8_t *data, const Span *spans, size_t count, uint8_t *out) {
    for (size_t i = 0; i < count; out += spans[i++].length) {
        if (i + 8 < count) prefetch_bytes(data + spans[i + 8].start, spans[i + 8].length, 128);
        copy_record(out, data + spans[i].start, (size_t)spans[i].length, data + spans[i + 1 < count ? i + 1 : i].start);
    }
}

void pad_rows(const uint8_t *items, const int64_t *lengths, size_t count, size_t item_bytes, size_t row_bytes,
              uint8_t *out) {
    for (size_t i = 0; i < count; i++) {
        size_t size = (size_t)lengths[i] * item_bytes;
        copy_record(out + i * row_bytes, items, size, items + size);
        if (size < row_bytes) memset(out + i * row_bytes + size, 0, row_bytes - size);
        items += size;
    }
}

static inline void split_rgb(const uint8_t *restrict pixels, size_t count, uint8_t *restrict red,
                             uint8_t *restrict green, uint8_t *restrict blue) {
    for (size_t i = 0; i < count; i++) {
        red[i] = pixels[3 * i];
        green[i] = pixels[3 * i + 1];
        blue[i] = pixels[3 * i + 2];
    }
}

/* The compiler vectorises that loop only where it may use a byte shuffle, which base x86-64 lacks. */
#if defined(__GNUC__) && defined(__x86_64__)
__attribute__((target("ssse3"))) static void split_rgb_ssse3(const uint8_t *pixels, size_t count, uint8_t *out,
                                                             size_t plane) {
    split_rgb(pixels, count, out, out + plane, out + 2 * plane);
}
#endif

/* Each channel of `count` pixels goes to a run of its own. The runs start `plane` bytes apart. */
void to_planes(const uint8_t *pixels, size_t count, size_t channels, uint8_t *out, size_t plane) {
    if (channels == 3) {
#if defined(__GNUC__) && defined(__x86_64__)
        if (cpu_has(CPU_SSE4)) {
            split_rgb_ssse3(pixels, count, out, plane);
            return;
        }
#endif
        split_rgb(pixels, count, out, out + plane, out + 2 * plane);
        return;
    }
    for (size_t channel = 0; channel < channels; channel++)
        for (size_t i = 0; i < count; i++) out[channel * plane + i] = pixels[i * channels + channel];
}
