/* What the Python bindings share. They check every size and span, then release the GIL for the loop. */
#ifndef TORCH_TFRECORD_BINDING_H
#define TORCH_TFRECORD_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "core.h"

/* Letting go of the GIL costs more than a short loop when another thread wants it. */
#define WITHOUT_GIL(bytes, statement)                                     \
    do {                                                                  \
        PyThreadState *saved = (bytes) > 8192 ? PyEval_SaveThread() : NULL; \
        statement;                                                        \
        if (saved) PyEval_RestoreThread(saved);                           \
    } while (0)

#define RELEASE(...)                                                                   \
    do {                                                                               \
        Py_buffer *views[] = {__VA_ARGS__};                                            \
        for (size_t v = 0; v < sizeof views / sizeof *views; v++) PyBuffer_Release(views[v]); \
    } while (0)

#define COUNT(view, type) ((size_t)(view).len / sizeof(type))

static inline Bytes bytes_in(const Py_buffer *view) {
    const uint8_t *at = view->buf ? view->buf : (const void *)"";
    return (Bytes){at, at + view->len};
}

static inline bool require(bool condition, const char *what) {
    if (!condition) PyErr_SetString(PyExc_IndexError, what);
    return condition;
}

/* An object that is worked on without the GIL is marked as busy, which keeps a second thread out. */
static inline bool is_idle(bool busy) {
    if (busy) PyErr_SetString(PyExc_RuntimeError, "Two threads are reading from one iterator. Give each its own.");
    return !busy;
}

/* Whether each item of `stride` bytes in `table` starts with a Span that lies inside `data`. */
static inline bool spans_fit(const Py_buffer *data, const Py_buffer *table, size_t stride) {
    bool fit = (size_t)table->len % stride == 0;
    for (size_t at = 0; fit && at < (size_t)table->len; at += stride) {
        const Span *span = (const Span *)((const char *)table->buf + at);
        fit = span->start >= 0 && span->length >= 0 && span->start <= data->len - span->length;
    }
    return require(fit, "a span lies outside the data");
}

static inline PyObject *new_buffer(size_t size, void *address) {
    PyObject *buffer = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)size);
    if (buffer) {
        char *start = PyByteArray_AsString(buffer);
        memcpy(address, &start, sizeof start);
    }
    return buffer;
}

/* Raises ValueError(status, row, detail). */
static inline void refuse(Status status, size_t row, size_t detail) {
    PyObject *arguments = Py_BuildValue("inn", (int)status, (Py_ssize_t)row, (Py_ssize_t)detail);
    if (arguments) PyErr_SetObject(PyExc_ValueError, arguments);
    Py_XDECREF(arguments);
}

static inline void free_instance(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF((PyObject *)type);
}

static inline bool is_size(int64_t value, int64_t lowest) { return value >= lowest && value < (int64_t)1 << 61; }

/* Our types have no subclasses, so the function that frees an object tells its type. */
static inline bool is_instance(PyObject *object, destructor dealloc) {
    return require(PyType_GetSlot(Py_TYPE(object), Py_tp_dealloc) == (void *)dealloc, "an argument has another type");
}

extern PyType_Spec pipeline_spec, plan_spec, items_spec, parser_spec, rule_spec, vocabulary_spec;

/* What lies inside each of those, or NULL with an error. */
const struct Plan *as_plan(PyObject *object);
const struct Schema *as_schema(PyObject *object);
const struct Vocabulary *as_vocabulary(PyObject *object);

/* A Dialect from malloc, which points into the tuple of `parse_csv`'s last arguments. Sets `fields` to its width. */
void *new_dialect(PyObject *tuple, size_t *fields);
size_t cell_type_at(const void *dialect, size_t field);

/* What `Pipeline.take` returns for a list of batches. It takes over their arrays or their data. */
struct Batch;
PyObject *as_chunk(struct Batch *batches, PyObject *plan, PyObject *from_dlpack);
PyObject *keys_of(PyObject *plan); /* a dict with the keys of its batches */
bool add_chunk_types(PyObject *module);

PyObject *py_link_isal(PyObject *module, PyObject *args);
PyObject *py_serial_seconds(PyObject *module, PyObject *args);
PyObject *py_pooled_bytes(PyObject *module, PyObject *args);
PyObject *py_split_csv(PyObject *module, PyObject *args);
PyObject *py_parse_csv(PyObject *module, PyObject *args);
int as_syntax(PyObject *tuple, void *address); /* fills a Syntax, for "O&" */
PyObject *py_link_libjpeg(PyObject *module, PyObject *args);
PyObject *py_jpeg_sizes(PyObject *module, PyObject *args);
PyObject *py_decode_jpegs(PyObject *module, PyObject *args);
PyObject *py_encode_example(PyObject *module, PyObject *args);
PyObject *py_encode_columns(PyObject *module, PyObject *args);
PyObject *py_hash_buckets(PyObject *module, PyObject *args);
PyObject *py_first_foreign(PyObject *module, PyObject *args);
PyObject *py_best_fit(PyObject *module, PyObject *args);
PyObject *py_number_segments(PyObject *module, PyObject *args);
PyObject *py_frame(PyObject *module, PyObject *args);

#endif
