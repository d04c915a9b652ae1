/* Plan for Python. It never changes once made, so threads may share it. */
#include "binding.h"

#include "batch_example.h"
#include "files.h"

typedef struct {
    PyObject_HEAD Plan plan;
    ExamplePlan examples;
    void *format;        /* what `plan.format` points to for the other formats */
    PyObject *arguments; /* tuples that keep alive all that the plan points into */
    PyObject *template;  /* a dict with a key for each array */
} PlanObject;

static void dealloc(PyObject *object) {
    PlanObject *self = (PlanObject *)object;
    for (size_t i = 0; i < self->plan.feature_count; i++) free(self->plan.features[i].columns);
    free(self->plan.features);
    free(self->format);
    Py_XDECREF(self->arguments);
    Py_XDECREF(self->template);
    free_instance(object);
}

const Plan *as_plan(PyObject *object) { return is_instance(object, dealloc) ? &((PlanObject *)object)->plan : NULL; }

PyObject *keys_of(PyObject *plan) { return ((PlanObject *)plan)->template; }

/* What each column holds: the dtype of its numbers, or these for spans and for nothing. */
static const Type SPANS = {0xff, 128}, NOTHING = {0xff, 0};
static const Type INT64S = {SIGNED, 64}, FLOATS = {FLOATING, 32}, DOUBLES = {FLOATING, 64};

static bool read_examples(PlanObject *self, PyObject *format) {
    PyObject *parser, *as_lists;
    if (!PyArg_ParseTuple(format, "OO", &parser, &as_lists)) return false;
    if (!(self->examples.schema = as_schema(parser)) || !(self->examples.as_lists = as_schema(as_lists))) return false;
    self->plan = (Plan){&example_passes, &self->examples, self->examples.schema->count};
    for (size_t i = 0; i < self->plan.column_count; i++)
        if (!require(!self->examples.schema->wanted[i].in_lists, "a plan reads no feature list")) return false;
    return true;
}

static bool read_parts(PlanObject *self, PyObject *format) {
    size_t count = (size_t)PyTuple_Size(format);
    Span *parts = self->format = calloc(count + 1, sizeof(Span));
    if (!parts) return PyErr_NoMemory();
    for (size_t i = 0; i < count; i++) {
        parts[i] = (Span){i ? parts[i - 1].start + parts[i - 1].length : 0,
                          PyLong_AsLongLong(PyTuple_GetItem(format, (Py_ssize_t)i))};
        if (!require(is_size(parts[i].length, 0) && is_size(parts[i].start, 0), "no such size")) return false;
    }
    self->plan = (Plan){&fixed_length_passes, parts, count};
    return true;
}

static bool read_format(PlanObject *self, int framing, PyObject *format) {
    if (framing == TFRECORDS) return read_examples(self, format);
    if (framing == FIXED_LENGTH) return read_parts(self, format);
    self->plan.passes = &csv_passes;
    return (self->plan.format = self->format = new_dialect(format, &self->plan.column_count));
}

static Type column_type(const PlanObject *self, size_t column) {
    if (self->plan.passes == &fixed_length_passes) return SPANS;
    if (self->plan.passes == &csv_passes) {
        const Type by_cell_type[] = {NOTHING, INT64S, FLOATS, DOUBLES, SPANS, INT64S};
        size_t type = cell_type_at(self->format, column);
        return type < sizeof by_cell_type / sizeof(Type) ? by_cell_type[type] : NOTHING;
    }
    return (const Type[]){NOTHING, SPANS, FLOATS, INT64S}[self->examples.schema->wanted[column].kind];
}

static bool read_columns(const PlanObject *self, Feature *feature, PyObject *columns) {
    feature->column_count = (size_t)PyTuple_Size(columns);
    if (!(feature->columns = calloc(feature->column_count + 1, sizeof(size_t)))) return PyErr_NoMemory();
    for (size_t i = 0; i < feature->column_count; i++) {
        size_t column = feature->columns[i] = PyLong_AsSize_t(PyTuple_GetItem(columns, (Py_ssize_t)i));
        Type wanted = feature->element == NUMBERS ? feature->stored : SPANS;
        if (!require(column < self->plan.column_count && same_type(column_type(self, column), wanted),
                     "no such column"))
            return false;
    }
    return require(feature->column_count == 1 || (feature->column_count && feature->layout == SAME_COUNT),
                   "too many columns");
}

/* An item of `shape` is one raw array, one value from each of several columns, or else many values of one column. */
static bool read_shape(Feature *feature, PyObject *shape) {
    size_t size = 1;
    feature->axes = (int)PyTuple_Size(shape);
    for (int axis = 0; axis < feature->axes; axis++) {
        int64_t length = PyLong_AsLongLong(PyTuple_GetItem(shape, axis));
        if (!require(axis < MOST_AXES && length > 0 && (uint64_t)length <= ((uint64_t)1 << 40) / size, "no such shape"))
            return false;
        size *= (size_t)(feature->shape[axis] = length);
    }
    bool is_array = feature->element == RAW_ARRAYS;
    feature->group = is_array || feature->column_count > 1 ? 1 : size;
    feature->value_size = feature->type.bits / 8u * (is_array ? size : 1);
    if (!feature->most_items || feature->most_items > INT32_MAX) feature->most_items = INT32_MAX;
    if (feature->most_items > SIZE_MAX / feature->group) feature->most_items = SIZE_MAX / feature->group;
    return require(feature->column_count == 1 || (!is_array && size == feature->column_count),
                   "the columns do not fit the shape");
}

static bool is_consistent(const Feature *feature) {
    if (feature->element >= BYTE_STRINGS)
        return feature->element <= STRINGS && feature->layout == SAME_COUNT && !feature->axes &&
               feature->column_count == 1;
    size_t number = feature->type.bits / 8u, fill = size_of(feature->fill);
    bool fill_fits = feature->layout == PADDED
                         ? fill == number
                         : !feature->fill.at || fill == feature->group * feature->value_size * feature->column_count;
    bool is_word = feature->element == HASHED_WORDS || feature->element == LISTED_WORDS;
    return feature->element >= NUMBERS && feature->layout >= SAME_COUNT && feature->layout <= WITH_LENGTHS && number &&
           feature->stored.bits >= 8 && fill_fits && (!is_word || same_type(feature->type, INT64S)) &&
           (feature->element != HASHED_WORDS || feature->number > 0) &&
           (feature->element != LISTED_WORDS || feature->vocabulary) &&
           (!feature->is_exact || (feature->element == NUMBERS && same_type(feature->stored, FLOATS))) &&
           (!feature->width || feature->layout == PADDED) && feature->width <= INT32_MAX;
}

/* `tuple` is a `FeaturePlan` of formats/plan.py. */
static bool read_feature(const PlanObject *self, Feature *feature, PyObject *tuple) {
    PyObject *columns, *shape, *fill, *vocabulary;
    if (!PyArg_Parse(tuple, "(O!i(bb)(bb)O!iOnnLpOp)", &PyTuple_Type, &columns, &feature->element,
                     &feature->stored.code, &feature->stored.bits, &feature->type.code, &feature->type.bits,
                     &PyTuple_Type, &shape, &feature->layout, &fill, &feature->most_items, &feature->width,
                     &feature->number, &feature->has_unknown, &vocabulary, &feature->is_exact))
        return false;
    if (vocabulary != Py_None && !(feature->vocabulary = as_vocabulary(vocabulary))) return false;
    if (fill != Py_None) {
        char *start;
        Py_ssize_t size;
        if (PyBytes_AsStringAndSize(fill, &start, &size) < 0) return false;
        feature->fill = (Bytes){(uint8_t *)start, (uint8_t *)start + size};
    }
    return read_columns(self, feature, columns) && read_shape(feature, shape) &&
           require(is_consistent(feature), "no such feature");
}

static bool mark_direct(Plan *plan) {
    size_t *readers = calloc(plan->column_count, sizeof(size_t));
    if (!readers) return PyErr_NoMemory();
    Feature *const end = plan->features + plan->feature_count;
    for (Feature *feature = plan->features; feature < end; feature++)
        for (size_t i = 0; i < feature->column_count; i++) readers[feature->columns[i]]++;
    for (Feature *feature = plan->features; feature < end; feature++) {
        feature->is_direct = feature->element == NUMBERS && same_type(feature->stored, feature->type) &&
                             feature->column_count == 1 && readers[feature->columns[0]] == 1 &&
                             (feature->layout == SAME_COUNT || plan->passes == &example_passes);
        plan->array_count += 1 + (feature->layout != SAME_COUNT);
    }
    free(readers);
    return true;
}

static bool read_plan(PlanObject *self, PyObject *args) {
    int framing;
    PyObject *format, *features, *keys;
    if (!PyArg_ParseTuple(args, "iO!O!O!", &framing, &PyTuple_Type, &format, &PyTuple_Type, &features, &PyTuple_Type,
                          &keys))
        return false;
    self->arguments = Py_NewRef(args);
    if (!read_format(self, framing, format) || !require(self->plan.column_count, "there are no columns")) return false;
    Plan *plan = &self->plan;
    if (!(plan->features = calloc((size_t)PyTuple_Size(features) + 1, sizeof(Feature)))) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < PyTuple_Size(features); i++) {
        PyObject *item = PyTuple_GetItem(features, i);
        if (!require(PyTuple_Check(item), "a feature is a tuple") ||
            !read_feature(self, &plan->features[plan->feature_count++], item))
            return false;
    }
    if (!mark_direct(plan) || !(self->template = PyDict_New())) return false;
    for (Py_ssize_t i = 0; i < PyTuple_Size(keys); i++)
        if (PyDict_SetItem(self->template, PyTuple_GetItem(keys, i), Py_None) < 0) return false;
    return require(plan->array_count && (size_t)PyDict_Size(self->template) == plan->array_count,
                   "each array needs a key");
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self && !read_plan((PlanObject *)self, args)) Py_CLEAR(self);
    return self;
}

static PyType_Slot type_slots[] = {{Py_tp_new, create}, {Py_tp_dealloc, dealloc}, {0, NULL}};

PyType_Spec plan_spec = {"torch_tfrecord.native._core.Plan", sizeof(PlanObject), 0, Py_TPFLAGS_DEFAULT, type_slots};
