/* Decoding one JPEG's window: cropping alone, or cropping and resizing row by row. */
#include "jpeg.h"

/* Colour is smoothed from its neighbours, so the library's crop differs from the whole image at its very edges. */
#define MARGIN 4
#define MOST_RESIZED (1 << 24)

typedef struct {
    Window window;
    size_t channels;
    uint8_t *out;
    /* Held here and freed by the caller, since an error jumps out of the work. */
    Filter down, across;
    uint8_t *rows[2], *narrowed;
} Decoding;

/* A crop stops reading early, so a cut image is told by its last marker, wherever the crop falls. */
static bool looks_whole(Bytes image) {
    return size_of(image) > 4 && !memcmp(image.at, "\xff\xd8\xff", 3) && !memcmp(image.end - 2, "\xff\xd9", 2);
}

static bool is_common(const Jpeg *jpeg) { return jpeg->components == 1 || jpeg->components == 3; }

static bool measure(Jpeg *jpeg, void *size) {
    if (is_common(jpeg)) *(Size *)size = (Size){jpeg->height, jpeg->width};
    return true;
}

Size jpeg_size(Bytes image) {
    Size size = {0, 0};
    if (libjpeg_linked() && looks_whole(image)) with_jpeg(image, measure, &size);
    return size;
}

static bool is_inside(int64_t start, int64_t length, int64_t whole) {
    return start >= 0 && length > 0 && whole >= length && start <= whole - length;
}

static bool fits(Axis axis, int64_t side) {
    return is_inside(axis.start, axis.length, side) && is_inside(axis.offset, axis.kept, axis.resized) &&
           axis.resized <= MOST_RESIZED;
}

static bool only_cuts(Axis axis) { return axis.length == axis.resized && !axis.flip; }

/* Makes `top` the next row, and narrows the rows. Returns the place of column `left` in them. */
static size_t seek(Jpeg *jpeg, size_t top, size_t left, size_t right) {
    unsigned first = left > MARGIN ? (unsigned)left - MARGIN : 0;
    unsigned width = (right + MARGIN < jpeg->width ? (unsigned)right + MARGIN : jpeg->width) - first;
    libjpeg.start_decompress(jpeg);
    /* A progressive image that lacks its last scans is smoothed from blocks far outside the margin. */
    if (libjpeg.has_multiple_scans(jpeg))
        first = 0;
    else
        libjpeg.crop_scanline(jpeg, &first, &width);
    if (top) libjpeg.skip_scanlines(jpeg, (unsigned)top);
    return left - first;
}

/* A row that starts at an odd address. The library writes an aligned one past the cache, and we read it at once. */
static uint8_t *new_row(uint8_t **block, size_t size) { return (*block = calloc(size + 1, 1)) ? *block + 1 : NULL; }

static bool read_row(Jpeg *jpeg, uint8_t *row) { return libjpeg.read_scanlines(jpeg, &row, 1) == 1; }

static bool cut(Jpeg *jpeg, Decoding *decoding) {
    Axis down = decoding->window.down, across = decoding->window.across;
    size_t height = (size_t)down.kept, width = (size_t)across.kept, left = (size_t)(across.start + across.offset);
    uint8_t *row = new_row(&decoding->rows[0], jpeg->width * decoding->channels);
    if (!row) return false;
    size_t skipped = seek(jpeg, (size_t)(down.start + down.offset), left, left + width) * decoding->channels;
    for (size_t y = 0; y < height; y++) {
        if (!read_row(jpeg, row)) return false;
        to_planes(row + skipped, width, decoding->channels, decoding->out + y * width, height * width);
    }
    return true;
}

/* Rows are narrowed two at a time as they are decoded, while they are still in the cache. */
static bool resize(Jpeg *jpeg, Decoding *decoding) {
    Filter *down = &decoding->down, *across = &decoding->across;
    if (!make_filter(down, decoding->window.down) || !make_filter(across, decoding->window.across)) return false;
    size_t channels = decoding->channels, height = down->stop - down->start, stride = channels * padded_count(across);
    size_t row_bytes = jpeg->width * channels + row_slack(across, channels);
    uint8_t *first = new_row(&decoding->rows[0], row_bytes), *second = new_row(&decoding->rows[1], row_bytes);
    decoding->narrowed = malloc((height + 2 * down->pairs) * stride);
    if (!first || !second || !decoding->narrowed) return false;
    memset(decoding->narrowed + height * stride, 0, 2 * down->pairs * stride);

    size_t skipped = seek(jpeg, down->start, across->start, across->stop) * channels;
    for (size_t y = 0; y < height; y += 2) {
        if (!read_row(jpeg, first) || (y + 1 < height && !read_row(jpeg, second))) return false;
        resample_across(across, first + skipped, second + skipped, channels, decoding->narrowed + y * stride);
    }
    for (size_t c = 0; c < channels; c++)
        resample_down(down, decoding->narrowed + c * padded_count(across), stride, across->count,
                      decoding->out + c * down->count * across->count);
    return true;
}

static bool decode(Jpeg *jpeg, void *argument) {
    Decoding *decoding = argument;
    Axis down = decoding->window.down, across = decoding->window.across;
    if (!is_common(jpeg) || !fits(down, jpeg->height) || !fits(across, jpeg->width)) return false;
    jpeg->wanted_space = decoding->channels == 1 ? JPEG_GREY : JPEG_RGB;
    return only_cuts(down) && only_cuts(across) ? cut(jpeg, decoding) : resize(jpeg, decoding);
}

bool decode_jpeg(Bytes image, Window window, size_t channels, uint8_t *out) {
    if (!libjpeg_linked() || !looks_whole(image) || (channels != 1 && channels != 3)) return false;
    Decoding decoding = {.window = window, .channels = channels, .out = out};
    bool done = with_jpeg(image, decode, &decoding);
    free_filter(&decoding.down);
    free_filter(&decoding.across);
    free(decoding.rows[0]);
    free(decoding.rows[1]);
    free(decoding.narrowed);
    return done;
}
