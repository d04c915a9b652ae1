/* Python's values as Examples, and payloads as frames. */
#include "binding.h"
#include "encoding.h"

#define MOST_EXAMPLE_BYTES 0x7fffffff /* protobuf's limit */
#define AT_ONCE 64

typedef struct {
    PyObject_HEAD
    Rule rule;
} RuleObject;

static void dealloc(PyObject *self) {
    free(((RuleObject *)self)->rule.key);
    free_instance(self);
}

static const Rule *rule_in(PyObject *object) {
    static PyTypeObject *known; /* only compared, and the module keeps it alive */
    if (!object) return NULL;
    if (Py_TYPE(object) != known && PyType_GetSlot(Py_TYPE(object), Py_tp_dealloc) != (void *)dealloc) return NULL;
    known = Py_TYPE(object);
    return &((RuleObject *)object)->rule;
}

static PyObject *new_rule(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    const char *key;
    Py_ssize_t key_size, size;
    int kind, letter, casts;
    PyObject *shape;
    if (!PyArg_ParseTuple(args, "y#iCnO!p", &key, &key_size, &kind, &letter, &size, &PyTuple_Type, &shape, &casts))
        return NULL;
    if (!require(PyTuple_Size(shape) <= MOST_AXES, "the shape has too many axes")) return NULL;
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    Rule *rule = &((RuleObject *)self)->rule;
    *rule = (Rule){(Kind)kind, {(char)letter, (size_t)size}, casts, (int)PyTuple_Size(shape)};
    rule->key_size = (size_t)key_size;
    for (int axis = 0; axis < rule->axes && !PyErr_Occurred(); axis++)
        rule->shape[axis] = PyLong_AsSsize_t(PyTuple_GetItem(shape, axis));
    if ((rule->key = malloc(rule->key_size + 1)))
        memcpy(rule->key, key, rule->key_size);
    else
        PyErr_NoMemory();
    if (PyErr_Occurred() || !require(rule_prepare(rule), "the kind, dtype and shape disagree")) Py_CLEAR(self);
    return self;
}

static PyType_Slot type_slots[] = {{Py_tp_new, new_rule}, {Py_tp_dealloc, dealloc}, {0, NULL}};
PyType_Spec rule_spec = {"torch_tfrecord.native._core.Rule", sizeof(RuleObject), 0, Py_TPFLAGS_DEFAULT, type_slots};

/* The letter is 0 for all but plain little-endian numbers. */
static Dtype dtype_in(const Py_buffer *view) {
    const char *format = view->format ? view->format : "B";
    char letter = 0;
    if (*format == '<' || *format == '=' || *format == '@') format++;
    if (*format == 'Z' && (format[1] == 'f' || format[1] == 'd') && !format[2]) letter = 'c';
    if (*format && !format[1]) switch (*format) {
        case '?': letter = 'b'; break;
        case 'b': case 'h': case 'i': case 'l': case 'q': letter = 'i'; break;
        case 'B': case 'H': case 'I': case 'L': case 'Q': letter = 'u'; break;
        case 'e': case 'f': case 'd': letter = 'f'; break;
    }
    return (Dtype){letter, (size_t)view->itemsize};
}

/* Opens an array that the rule takes, if its axes from `skip` on are the rule's from `axis` on. */
static bool open_array(const Rule *rule, PyObject *array, int skip, int axis, Py_buffer *view) {
    if (is_text(rule) || !PyObject_CheckBuffer(array)) return false;
    if (PyBytes_Check(array) || PyByteArray_CheckExact(array) || PyMemoryView_Check(array)) return false;
    /* A masked array's buffer does not show its gaps. NumPy's plain arrays are of a static type. */
    if (PyType_GetFlags(Py_TYPE(array)) & Py_TPFLAGS_HEAPTYPE && PyObject_HasAttrString(array, "mask")) return false;
    if (PyObject_GetBuffer(array, view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0) {
        PyErr_Clear();
        return false;
    }
    Dtype dtype = dtype_in(view);
    bool fine = dtype.letter && (has_dtype(rule, dtype) || rule->casts) && view->ndim - skip == rule->axes - axis;
    for (int i = skip; fine && i < view->ndim; i++, axis++)
        fine = rule->shape[axis] < 0 || rule->shape[axis] == view->shape[i];
    if (!fine) PyBuffer_Release(view);
    return fine;
}

/* A Python number counts as a bool, an int64 or a float32, though it comes with more bits. */
static inline bool put_number(Output *out, const Rule *rule, char letter, size_t counts_as, const void *number) {
    Dtype dtype = {letter == 'f' ? 'f' : 'i', 8};
    return (has_dtype(rule, (Dtype){letter, counts_as}) || rule->casts) && put_numbers(out, rule, dtype, number, 1);
}

static bool put_string(Output *out, PyObject *value) {
    Py_ssize_t size;
    const char *text = PyUnicode_AsUTF8AndSize(value, &size);
    if (text)
        put_text(out, text, (size_t)size);
    else
        PyErr_Clear();
    return text;
}

/* False, with no exception, for any value that is not plainly what the rule describes. */
static bool put_value(Output *out, const Rule *rule, PyObject *value, int axis) {
    bool innermost = axis == rule->axes, is_list = PyList_CheckExact(value);
    if (PyFloat_CheckExact(value)) {
        double real = PyFloat_AsDouble(value);
        return innermost && put_number(out, rule, 'f', 4, &real);
    }
    if (PyLong_CheckExact(value) || PyBool_Check(value)) {
        int overflow;
        int64_t whole = PyLong_AsLongLongAndOverflow(value, &overflow);
        if (!innermost || overflow) return false;
        return PyBool_Check(value) ? put_number(out, rule, 'b', 1, &whole) : put_number(out, rule, 'i', 8, &whole);
    }
    if (PyUnicode_CheckExact(value)) return innermost && rule->dtype.letter == 'U' && put_string(out, value);
    if (PyBytes_CheckExact(value)) {
        bool taken = innermost && rule->dtype.letter == 'S';
        if (taken) put_text(out, PyBytes_AsString(value), (size_t)PyBytes_Size(value));
        return taken;
    }
    if (is_list || PyTuple_CheckExact(value)) {
        Py_ssize_t size = is_list ? PyList_Size(value) : PyTuple_Size(value);
        bool taken = !innermost && (rule->shape[axis] < 0 || rule->shape[axis] == size);
        for (Py_ssize_t i = 0; taken && i < size; i++) {
            PyObject *item = Py_XNewRef(is_list ? PyList_GetItem(value, i) : PyTuple_GetItem(value, i));
            if (!item) PyErr_Clear();
            taken = item && put_value(out, rule, item, axis + 1);
            Py_XDECREF(item);
        }
        return taken;
    }
    Py_buffer view;
    if (!open_array(rule, value, 0, axis, &view)) return false;
    bool taken = put_numbers(out, rule, dtype_in(&view), view.buf, (size_t)(view.len / view.itemsize));
    RELEASE(&view);
    return taken;
}

static bool put_entries(Output *out, PyObject *example) {
    char *data;
    Py_ssize_t size;
    Bytes entries;
    if (PyBytes_AsStringAndSize(example, &data, &size) < 0) return false;
    Bytes bytes = {(uint8_t *)data, (uint8_t *)data + size};
    if (!require(entries_of(bytes, &entries), "the bytes are not an Example")) return false;
    output_append(out, entries.at, size_of(entries));
    return true;
}

/* The commonest values, which need no check beyond these. */
static inline bool put_scalar(Output *out, const Rule *rule, PyObject *value) {
    if (!rule->scalar || !output_reserve(out, SCALAR_ROOM)) return false;
    uint8_t *at = out->data + out->size;
    if (rule->scalar == INT64 && PyLong_CheckExact(value)) {
        int overflow;
        int64_t whole = PyLong_AsLongLongAndOverflow(value, &overflow);
        if (overflow) return false;
        at = put_int64_entry(at, rule, (uint64_t)whole);
    } else if (rule->scalar == FLOAT && PyFloat_CheckExact(value)) {
        double real = PyFloat_AsDouble(value);
        if (real > 0x1p24 || real < -0x1p24) return false;
        float single = (float)real;
        at = put_float_entry(at, rule, &single);
    } else {
        return false;
    }
    out->size = (size_t)(at - out->data);
    return true;
}

/* Samples mostly have the same names in the same order, so the next rule is tried before a look-up. */
static inline PyObject *find_rule(PyObject *rules, Py_ssize_t *place, PyObject *name) {
    PyObject *key, *rule;
    return PyDict_Next(rules, place, &key, &rule) && key == name ? rule : PyDict_GetItemWithError(rules, name);
}

static bool put_feature(Output *out, PyObject *name, PyObject *value, PyObject *found, PyObject *other) {
    const Rule *rule = rule_in(found);
    if (rule && put_scalar(out, rule, value)) return true;
    Py_XINCREF(found);
    size_t start = rule ? begin_entry(out, rule) : out->size;
    bool taken = rule && put_value(out, rule, value, 0);
    if (taken) end_entry(out, rule, start);
    Py_XDECREF(found);
    if (taken || out->failed) return true;
    if (PyErr_Occurred()) return false;
    out->size = start;
    PyObject *example = PyObject_CallFunctionObjArgs(other, name, value, NULL);
    bool fine = example && put_entries(out, example);
    Py_XDECREF(example);
    return fine;
}

static PyObject *finish_example(Output *out) {
    if (out->failed) return PyErr_NoMemory();
    Bytes example = end_example(out);
    if (size_of(example) > MOST_EXAMPLE_BYTES) return PyErr_Format(PyExc_OverflowError, "an Example is 2 GiB or more");
    return PyBytes_FromStringAndSize((const char *)example.at, (Py_ssize_t)size_of(example));
}

PyObject *py_encode_example(PyObject *module, PyObject *args) {
    PyObject *sample, *rules, *other, *begun;
    if (!PyArg_ParseTuple(args, "O!O!OO", &PyDict_Type, &sample, &PyDict_Type, &rules, &other, &begun)) return NULL;
    Output out = {0};
    begin_example(&out);
    bool fine = put_entries(&out, begun);
    /* Taking hold of many values at once lets their cache misses overlap. And `other` may change the dict. */
    Py_ssize_t place = 0, rule_place = 0;
    for (size_t count = AT_ONCE; fine && count == AT_ONCE;) {
        PyObject *names[AT_ONCE], *values[AT_ONCE];
        for (count = 0; count < AT_ONCE && PyDict_Next(sample, &place, &names[count], &values[count]); count++)
            PREFETCH((char *)values[count] + sizeof(PyObject) + 8); /* a number's digits may be on the next line */
        for (size_t i = 0; i < count; i++) {
            Py_INCREF(names[i]);
            Py_INCREF(values[i]);
        }
        for (size_t i = 0; i < count; i++) {
            fine = fine && put_feature(&out, names[i], values[i], find_rule(rules, &rule_place, names[i]), other);
            Py_DECREF(names[i]);
            Py_DECREF(values[i]);
        }
    }
    PyObject *example = fine ? finish_example(&out) : NULL;
    free(out.data);
    return example;
}

static PyObject *encode_rows(const DenseColumn *columns, size_t count, Py_ssize_t rows) {
    PyObject *examples = PyList_New(rows);
    Output out = {0};
    for (Py_ssize_t row = 0; examples && row < rows; row++) {
        begin_example(&out);
        size_t taken = put_row(&out, columns, count, (size_t)row);
        if (taken < count && !out.failed) {
            Py_DECREF(examples);
            examples = PyLong_FromSize_t(taken);
            break;
        }
        PyObject *example = finish_example(&out);
        if (example)
            PyList_SetItem(examples, row, example);
        else
            Py_CLEAR(examples);
    }
    free(out.data);
    return examples;
}

PyObject *py_encode_columns(PyObject *module, PyObject *args) {
    PyObject *arrays, *rules, *result = NULL;
    Py_ssize_t rows;
    if (!PyArg_ParseTuple(args, "O!O!n", &PyTuple_Type, &arrays, &PyTuple_Type, &rules, &rows)) return NULL;
    if (!require(PyTuple_Size(arrays) == PyTuple_Size(rules) && rows > 0, "a rule an array, and rows")) return NULL;
    size_t count = (size_t)PyTuple_Size(arrays), opened = 0;
    Py_buffer *views = calloc(count + 1, sizeof *views);
    DenseColumn *columns = calloc(count + 1, sizeof *columns);
    bool fine = views && columns;
    if (!fine) PyErr_NoMemory();
    while (fine && opened < count) {
        const Rule *rule = rule_in(PyTuple_GetItem(rules, (Py_ssize_t)opened));
        Py_buffer *view = &views[opened];
        if (!rule || !open_array(rule, PyTuple_GetItem(arrays, (Py_ssize_t)opened), 1, 0, view)) break;
        Dtype dtype = dtype_in(view);
        size_t width = (size_t)(view->len / view->itemsize / rows);
        columns[opened++] = (DenseColumn){rule, dtype, view->buf, width, has_dtype(rule, dtype) ? rule->scalar : UNSET};
        fine = require(view->shape[0] == rows, "an array has another number of rows");
    }
    if (fine) result = opened < count ? PyLong_FromSize_t(opened) : encode_rows(columns, count, rows);
    while (opened) PyBuffer_Release(&views[--opened]);
    free(views);
    free(columns);
    return result;
}

static bool append_frame(PyObject *frames, size_t *used, PyObject *payload) {
    char *data;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(payload, &data, &size) < 0) return false;
    Py_ssize_t end = (Py_ssize_t)*used + size + 16;
    if (end > PyByteArray_Size(frames) && PyByteArray_Resize(frames, end) < 0) return false;
    uint8_t *at = (uint8_t *)PyByteArray_AsString(frames) + *used;
    WITHOUT_GIL(size / 16, put_frame(at, (uint8_t *)data, (size_t)size));
    *used = (size_t)end;
    return true;
}

PyObject *py_frame(PyObject *module, PyObject *args) {
    PyObject *payloads, *payload, *result = NULL;
    Py_ssize_t records, enough;
    if (!PyArg_ParseTuple(args, "Onn", &payloads, &records, &enough)) return NULL;
    if (!PyIter_Check(payloads)) return PyErr_Format(PyExc_TypeError, "the payloads must be an iterator");
    if (!require(enough >= 0 && enough < PY_SSIZE_T_MAX / 2, "the size is out of range")) return NULL;
    /* With room for the record that crosses the line, so that the frames seldom move. */
    PyObject *frames = PyByteArray_FromStringAndSize(NULL, enough + enough / 4);
    Output offsets = {0};
    size_t used = 0;
    bool fine = frames;
    for (; fine && records > 0 && used < (size_t)enough && (payload = PyIter_Next(payloads)); records--) {
        int64_t offset = (int64_t)used;
        output_append(&offsets, &offset, sizeof offset);
        fine = append_frame(frames, &used, payload);
        Py_DECREF(payload);
    }
    if (offsets.failed && !PyErr_Occurred()) PyErr_NoMemory();
    if (!PyErr_Occurred() && PyByteArray_Resize(frames, (Py_ssize_t)used) == 0)
        result = Py_BuildValue("Oy#", frames, offsets.data ? (char *)offsets.data : "", (Py_ssize_t)offsets.size);
    Py_XDECREF(frames);
    free(offsets.data);
    return result;
}
