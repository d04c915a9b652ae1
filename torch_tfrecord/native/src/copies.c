/* Copies that NumPy would make an element at a time. */
#include "core.h"

void pad_rows(const uint8_t *items, const int64_t *lengths, size_t count, size_t item_bytes, size_t row_bytes,
              uint8_t *out) {
    for (size_t i = 0; i < count; i++) {
        size_t size = (size_t)lengths[i] * item_bytes;
        if (size) memcpy(out + i * row_bytes, items, size);
        if (size < row_bytes) memset(out + i * row_bytes + size, 0, row_bytes - size);
        items += size;
    }
}

/* The compiler vectorises this loop only where it may use a byte shuffle, which base x86-64 lacks. */
#define SPLIT_RGB(pixels, count, out)             \
    for (size_t i = 0; i < count; i++) {          \
        out[i] = pixels[3 * i];                   \
        out[count + i] = pixels[3 * i + 1];       \
        out[2 * count + i] = pixels[3 * i + 2];   \
    }

#if defined(__GNUC__) && defined(__x86_64__)
__attribute__((target("ssse3"))) static void split_rgb_ssse3(const uint8_t *pixels, size_t count, uint8_t *out) {
    SPLIT_RGB(pixels, count, out)
}
#endif

/* Height, width, channel to channel, height, width. */
void to_planes(const uint8_t *pixels, size_t count, size_t channels, uint8_t *out) {
    if (channels == 3) {
#if defined(__GNUC__) && defined(__x86_64__)
        if (__builtin_cpu_supports("ssse3")) {
            split_rgb_ssse3(pixels, count, out);
            return;
        }
#endif
        SPLIT_RGB(pixels, count, out)
        return;
    }
    for (size_t channel = 0; channel < channels; channel++)
        for (size_t i = 0; i < count; i++) out[channel * count + i] = pixels[i * channels + channel];
}
