/* Parser and first_foreign for Python. A parser never changes once built, so threads may share it. */
#include "binding.h"
#include "example.h"

typedef struct {
    PyObject_HEAD
    Schema schema;
    PyObject *names; /* a tuple that keeps the names' bytes alive */
} Parser;

static void dealloc(PyObject *self) {
    Parser *parser = (Parser *)self;
    free(parser->schema.wanted);
    free(parser->schema.buckets);
    Py_XDECREF(parser->names);
    free_instance(self);
}

const Schema *as_schema(PyObject *object) { return is_instance(object, dealloc) ? &((Parser *)object)->schema : NULL; }

static bool build(Parser *parser, PyObject *wanted, bool strict) {
    Schema *schema = &parser->schema;
    parser->names = PySequence_Tuple(wanted);
    if (!parser->names) return false;
    schema->strict = strict;
    schema->count = (size_t)PyTuple_Size(parser->names);
    schema->wanted = calloc(schema->count + 1, sizeof(Wanted));
    if (!schema->wanted) return PyErr_NoMemory();
    for (size_t i = 0; i < schema->count; i++) {
        const uint8_t *name;
        Py_ssize_t size;
        int kind, in_lists;
        if (!PyArg_ParseTuple(PyTuple_GetItem(parser->names, (Py_ssize_t)i), "y#ip", &name, &size, &kind, &in_lists) ||
            !require(kind >= UNSET && kind <= INT64, "no such kind"))
            return false;
        schema->wanted[i] = (Wanted){.name = {name, name + size}, .kind = (Kind)kind, .in_lists = in_lists};
    }
    return schema_index(schema) || PyErr_NoMemory();
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *wanted;
    int strict;
    if (!PyArg_ParseTuple(args, "Op", &wanted, &strict)) return NULL;
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self && !build((Parser *)self, wanted, strict)) Py_CLEAR(self);
    return self;
}

/* Makes the (values, counts, widths) of each feature, and points `outputs` at them. */
static PyObject *allocate(const Schema *schema, size_t count, Output *outputs) {
    PyObject *list = PyList_New((Py_ssize_t)schema->count);
    for (size_t i = 0; list && i < schema->count; i++) {
        Output *output = &outputs[i];
        size_t size = output->total * value_bytes(schema->wanted[i].kind);
        PyObject *values = new_buffer(size, &output->values);
        if (values) output->end = output->values + size;
        PyObject *counts = output->uneven ? new_buffer(count * 8, &output->counts) : PyLong_FromSize_t(output->each);
        PyObject *widths =
            schema->wanted[i].in_lists ? new_buffer(output->steps * 8, &output->widths) : Py_NewRef(Py_None);
        PyObject *item = values && counts && widths ? PyTuple_Pack(3, values, counts, widths) : NULL;
        Py_XDECREF(values);
        Py_XDECREF(counts);
        Py_XDECREF(widths);
        if (item)
            PyList_SetItem(list, (Py_ssize_t)i, item);
        else
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *parse(PyObject *self, PyObject *args) {
    const Schema *schema = &((Parser *)self)->schema;
    Py_buffer data, table;
    PyObject *result = NULL;
    if (!PyArg_ParseTuple(args, "y*y*", &data, &table)) return NULL;
    size_t count = COUNT(table, Row);
    Found found;
    Output *outputs = calloc(schema->count + 1, sizeof(Output));
    if (!found_make(&found, count, schema->count) || !outputs) {
        PyErr_NoMemory();
    } else if (spans_fit(&data, &table, sizeof(Row))) {
        Outcome outcome;
        WITHOUT_GIL(data.len, outcome = count_examples(schema, bytes_in(&data), table.buf, count, found, outputs));
        if (outcome.status != FINE)
            refuse(outcome.status, outcome.row, outcome.column);
        else if ((result = allocate(schema, count, outputs)))
            WITHOUT_GIL(data.len, copy_examples(schema, bytes_in(&data), count, found, outputs));
    }
    found_free(&found);
    free(outputs);
    RELEASE(&data, &table);
    return result;
}

static PyMethodDef methods[] = {{"parse", parse, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};

static PyType_Slot type_slots[] = {{Py_tp_new, create}, {Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {0, NULL}};

PyType_Spec parser_spec = {"torch_tfrecord.native._core.Parser", sizeof(Parser), 0, Py_TPFLAGS_DEFAULT, type_slots};

static ptrdiff_t first_foreign(const uint8_t *data, const Row *rows, size_t count) {
    for (size_t row = 0; row < count; row++)
        if (is_foreign(record_of(data, &rows[row]))) return (ptrdiff_t)row;
    return -1;
}

PyObject *py_first_foreign(PyObject *module, PyObject *args) {
    Py_buffer data, table;
    ptrdiff_t found = -1;
    if (!PyArg_ParseTuple(args, "y*y*", &data, &table)) return NULL;
    bool fine = spans_fit(&data, &table, sizeof(Row));
    if (fine) WITHOUT_GIL(table.len, found = first_foreign(bytes_in(&data).at, table.buf, COUNT(table, Row)));
    RELEASE(&data, &table);
    return fine ? PyLong_FromSsize_t(found) : NULL;
}
