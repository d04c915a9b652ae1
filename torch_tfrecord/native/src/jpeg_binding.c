/* The JPEG functions for Python. */
#include "binding.h"
#include "jpeg.h"

static Bytes image_at(const Py_buffer *data, const Py_buffer *table, size_t row) {
    Span span = ((const Span *)table->buf)[row];
    const uint8_t *start = bytes_in(data).at + span.start;
    return (Bytes){start, start + span.length};
}

PyObject *py_link_libjpeg(PyObject *module, PyObject *args) {
    const char *path;
    return PyArg_ParseTuple(args, "y", &path) ? PyBool_FromLong(link_libjpeg(path)) : NULL;
}

PyObject *py_jpeg_sizes(PyObject *module, PyObject *args) {
    Py_buffer data, table, out;
    if (!PyArg_ParseTuple(args, "y*y*w*", &data, &table, &out)) return NULL;
    size_t count = COUNT(table, Span);
    Size *sizes = out.buf;
    bool fine = spans_fit(&data, &table, sizeof(Span)) && require(COUNT(out, Size) == count, "the sizes do not fit");
    if (fine)
        WITHOUT_GIL(count * 256, for (size_t i = 0; i < count; i++) sizes[i] = jpeg_size(image_at(&data, &table, i)));
    RELEASE(&data, &table, &out);
    return fine ? Py_NewRef(Py_None) : NULL;
}

/* Whether each window's planes fill `bytes` exactly. */
static bool windows_fill(const Window *windows, size_t count, int64_t channels, int64_t bytes) {
    bool fill = channels > 0 && bytes % channels == 0;
    for (size_t i = 0; fill && i < count; i++) {
        int64_t height = windows[i].down.kept, width = windows[i].across.kept, pixels = bytes / channels;
        fill = height > 0 && pixels % height == 0 && pixels / height == width;
    }
    return require(fill, "the images do not fit");
}

PyObject *py_decode_jpegs(PyObject *module, PyObject *args) {
    Py_buffer data, table, crops, out, flags;
    Py_ssize_t channels;
    if (!PyArg_ParseTuple(args, "y*y*y*nw*w*", &data, &table, &crops, &channels, &out, &flags)) return NULL;
    const Window *windows = crops.buf;
    uint8_t *planes = out.buf, *done = flags.buf;
    size_t count = COUNT(table, Span), bytes = count ? (size_t)out.len / count : 0;
    bool fine = spans_fit(&data, &table, sizeof(Span)) &&
                require(COUNT(crops, Window) == count && (size_t)flags.len == count, "the tables differ in length") &&
                windows_fill(windows, count, channels, (int64_t)bytes);
    if (fine) {
        Py_BEGIN_ALLOW_THREADS
        for (size_t i = 0; i < count; i++)
            done[i] = decode_jpeg(image_at(&data, &table, i), windows[i], (size_t)channels, planes + i * bytes);
        Py_END_ALLOW_THREADS
    }
    RELEASE(&data, &table, &crops, &out, &flags);
    return fine ? Py_NewRef(Py_None) : NULL;
}
