/* The module, and the bindings of the functions that keep no state. _core.pyi documents them. */
#include "avx2.h"
#include "binding.h"
#include "avx512.h"
#include "pipeline.h"
#include "cpu.h"

static PyObject *checksum(PyObject *args, uint32_t (*function)(const uint8_t *, size_t)) {
    Py_buffer data;
    uint32_t crc;
    if (!PyArg_ParseTuple(args, "y*", &data)) return NULL;
    WITHOUT_GIL(data.len / 16, crc = function(data.buf, (size_t)data.len));
    RELEASE(&data);
    return PyLong_FromUnsignedLong(crc);
}

static PyObject *py_crc32c(PyObject *module, PyObject *args) { return checksum(args, crc32c); }
static PyObject *py_crc32c_portable(PyObject *module, PyObject *args) { return checksum(args, crc32c_portable); }

static PyObject *finish_split(Split split, Py_buffer *data, Py_buffer *table) {
    RELEASE(data, table);
    return Py_BuildValue("nni", (Py_ssize_t)split.count, (Py_ssize_t)split.used, (int)split.status);
}

static PyObject *split_with(PyObject *args, Split (*function)(Bytes, Row *, size_t, size_t, bool)) {
    Py_buffer data, table;
    Py_ssize_t limit;
    int flag;
    Split split;
    if (!PyArg_ParseTuple(args, "y*w*np", &data, &table, &limit, &flag)) return NULL;
    WITHOUT_GIL(data.len, split = function(bytes_in(&data), table.buf, COUNT(table, Row), (size_t)limit, flag));
    return finish_split(split, &data, &table);
}

static PyObject *py_split_tfrecords(PyObject *module, PyObject *args) { return split_with(args, split_tfrecords); }
static PyObject *py_split_lines(PyObject *module, PyObject *args) { return split_with(args, split_lines); }

static PyObject *py_find_header(PyObject *module, PyObject *args) {
    Py_buffer data;
    ptrdiff_t found;
    if (!PyArg_ParseTuple(args, "y*", &data)) return NULL;
    WITHOUT_GIL(data.len, found = find_header(bytes_in(&data)));
    RELEASE(&data);
    return PyLong_FromSsize_t(found);
}

static PyObject *py_slices(PyObject *module, PyObject *args) {
    Py_buffer data, table;
    if (!PyArg_ParseTuple(args, "y*y*", &data, &table)) return NULL;
    const Span *spans = table.buf;
    PyObject *list = spans_fit(&data, &table, sizeof(Span)) ? PyList_New((Py_ssize_t)COUNT(table, Span)) : NULL;
    for (size_t i = 0; list && i < COUNT(table, Span); i++) {
        const uint8_t *start = bytes_in(&data).at + spans[i].start;
        PyObject *item = PyBytes_FromStringAndSize((const char *)start, spans[i].length);
        if (item)
            PyList_SetItem(list, (Py_ssize_t)i, item);
        else
            Py_CLEAR(list);
    }
    RELEASE(&data, &table);
    return list;
}

static PyObject *py_gather(PyObject *module, PyObject *args) {
    Py_buffer data, table, out;
    if (!PyArg_ParseTuple(args, "y*y*w*", &data, &table, &out)) return NULL;
    const Span *spans = table.buf;
    bool fine = spans_fit(&data, &table, sizeof(Span));
    int64_t left = out.len;
    for (size_t i = 0; fine && left >= 0 && i < COUNT(table, Span); i++) left -= spans[i].length;
    fine = fine && require(left == 0, "the spans do not fill the output");
    if (fine && out.len) WITHOUT_GIL(out.len / 16, gather(data.buf, spans, COUNT(table, Span), out.buf));
    RELEASE(&data, &table, &out);
    return fine ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_pad_rows(PyObject *module, PyObject *args) {
    Py_buffer items, table, out;
    Py_ssize_t item_bytes;
    if (!PyArg_ParseTuple(args, "y*y*nw*", &items, &table, &item_bytes, &out)) return NULL;
    const int64_t *lengths = table.buf;
    size_t count = COUNT(table, int64_t);
    int64_t row_bytes = count ? out.len / (int64_t)count : 0, left = items.len;
    bool fine = item_bytes > 0;
    for (size_t i = 0; fine && i < count; i++)
        fine = lengths[i] >= 0 && lengths[i] <= row_bytes / item_bytes && (left -= lengths[i] * item_bytes) >= 0;
    if (require(fine, "the rows do not fit"))
        WITHOUT_GIL(out.len / 16,
                    pad_rows(bytes_in(&items).at, lengths, count, (size_t)item_bytes, (size_t)row_bytes, out.buf));
    RELEASE(&items, &table, &out);
    return fine ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_to_planes(PyObject *module, PyObject *args) {
    Py_buffer pixels, out;
    Py_ssize_t channels;
    if (!PyArg_ParseTuple(args, "y*nw*", &pixels, &channels, &out)) return NULL;
    bool fine = require(channels > 0 && pixels.len == out.len, "the image does not fit");
    size_t count = fine ? (size_t)(out.len / channels) : 0;
    if (fine) WITHOUT_GIL(out.len / 16, to_planes(pixels.buf, count, (size_t)channels, out.buf, count));
    RELEASE(&pixels, &out);
    return fine ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_cpu_path(PyObject *module, PyObject *args) { return PyUnicode_FromString(cpu_path_name()); }

#define FUNCTION(name) {#name, py_##name, METH_VARARGS, NULL}
static PyMethodDef functions[] = {
    FUNCTION(crc32c),    FUNCTION(crc32c_portable), FUNCTION(split_tfrecords), FUNCTION(split_lines),
    FUNCTION(split_csv), FUNCTION(find_header),     FUNCTION(slices),          FUNCTION(gather),
    FUNCTION(pad_rows),  FUNCTION(to_planes),       FUNCTION(parse_csv),       FUNCTION(link_libjpeg),
    FUNCTION(jpeg_sizes), FUNCTION(decode_jpegs),
    FUNCTION(encode_example), FUNCTION(encode_columns), FUNCTION(frame),
    FUNCTION(hash_buckets), FUNCTION(first_foreign), FUNCTION(cpu_path),
    FUNCTION(best_fit), FUNCTION(number_segments),
    FUNCTION(link_isal), FUNCTION(serial_seconds), FUNCTION(pooled_bytes),
    {NULL, NULL, 0, NULL},
};

/* It does not declare Py_MOD_GIL_NOT_USED: the bindings count on the GIL, so a free-threaded Python turns it on. */
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_core", .m_size = -1, .m_methods = functions};

static bool add_type(PyObject *module, PyType_Spec *spec) {
    PyObject *type = PyType_FromSpec(spec);
    bool added = type && PyModule_AddType(module, (PyTypeObject *)type) == 0;
    Py_XDECREF(type);
    return added;
}

PyMODINIT_FUNC PyInit__core(void) {
    cpu_init();
    crc32c_init();
    avx2_init();
    avx512_init();
    if (!threads_init()) return PyErr_NoMemory();
    PyObject *module = PyModule_Create(&definition);
    PyType_Spec *specs[] = {&pipeline_spec, &plan_spec, &items_spec, &parser_spec, &rule_spec, &vocabulary_spec, NULL};
    for (PyType_Spec **spec = specs; module && *spec; spec++)
        if (!add_type(module, *spec)) Py_CLEAR(module);
    if (module && !add_chunk_types(module)) Py_CLEAR(module);
    return module;
}
