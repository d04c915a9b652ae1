/* What `Pipeline.take` gives to Python: built batches, which become dicts of tensors, or else records. */
#include "binding.h"
#include "pipeline.h"

/* DLPack's `DLManagedTensor`, which every version of torch takes. Its owner calls `deleter`, from any thread. */
typedef struct Exchange {
    void *data;
    int32_t device_type, device_id, axes;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
    void *context;
    void (*deleter)(struct Exchange *);
} Exchange;

_Static_assert(sizeof(Exchange) <= sizeof(((Array *)0)->exchange), "an array's header must hold its description");
enum { ON_CPU = 1 };

static void delete_array(Exchange *exchange) { block_give_back(exchange); }

static PyObject *as_tensor(Array *array, PyObject *from_dlpack) {
    Exchange exchange = {values_of(array),       ON_CPU,           0, array->axes,
                         array->type.code,       array->type.bits, 1, array->shape,
                         .deleter = delete_array};
    memcpy(array->exchange, &exchange, sizeof exchange);
    PyObject *capsule = PyCapsule_New(array, "dltensor", NULL);
    PyObject *tensor = capsule ? PyObject_CallFunctionObjArgs(from_dlpack, capsule, NULL) : NULL;
    if (!tensor && (!capsule || PyCapsule_IsValid(capsule, "dltensor")))
        block_give_back(array); /* a taker renames it */
    Py_XDECREF(capsule);
    return tensor;
}

static PyObject *as_texts(Array *array) {
    const int64_t *lengths = (const int64_t *)values_of(array);
    const char *text = (const char *)(lengths + array->shape[0]);
    PyObject *list = PyList_New(array->shape[0]);
    for (Py_ssize_t row = 0; list && row < array->shape[0]; text += lengths[row++]) {
        PyObject *item =
            (array->element == STRINGS ? PyUnicode_FromStringAndSize : PyBytes_FromStringAndSize)(text, lengths[row]);
        if (item)
            PyList_SetItem(list, row, item);
        else
            Py_CLEAR(list);
    }
    block_give_back(array);
    return list;
}

/* It becomes tensors only when it is called. Those are then made, used and freed while they are in the cache. */
typedef struct {
    PyObject_HEAD PyObject *keys, *from_dlpack;
    Array **arrays; /* one for each key, until it is called */
    size_t rows;
} BuiltBatch;

static void free_arrays(Array **arrays, Py_ssize_t from, Py_ssize_t count) {
    for (Py_ssize_t i = from; arrays && i < count; i++) block_give_back(arrays[i]);
    free(arrays);
}

static PyObject *as_dict(PyObject *object, PyObject *args, PyObject *keywords) {
    BuiltBatch *self = (BuiltBatch *)object;
    Array **arrays = self->arrays;
    if (!require(arrays, "the batch has been taken")) return NULL;
    self->arrays = NULL;
    const Py_ssize_t count = PyDict_Size(self->keys);
    for (Py_ssize_t i = 0; i < count; i++) prefetch_bytes((uint8_t *)arrays[i] - LINE, LINE + ARRAY_HEADER, 4 * LINE);
    PyObject *dict = PyDict_Copy(self->keys), *key;
    Py_ssize_t done = 0;
    for (Py_ssize_t place = 0; dict && PyDict_Next(self->keys, &place, &key, NULL);) {
        Array *array = arrays[done++];
        PyObject *value = array->element >= BYTE_STRINGS ? as_texts(array) : as_tensor(array, self->from_dlpack);
        if (!value || PyDict_SetItem(dict, key, value) < 0) Py_CLEAR(dict);
        Py_XDECREF(value);
    }
    free_arrays(arrays, done, count);
    return dict;
}

static void dealloc_batch(PyObject *object) {
    BuiltBatch *self = (BuiltBatch *)object;
    free_arrays(self->arrays, 0, PyDict_Size(self->keys));
    Py_DECREF(self->keys);
    Py_DECREF(self->from_dlpack);
    free_instance(object);
}

static Py_ssize_t length(PyObject *self) { return (Py_ssize_t)((BuiltBatch *)self)->rows; }

static PyType_Slot batch_slots[] = {
    {Py_tp_call, as_dict}, {Py_sq_length, length}, {Py_tp_dealloc, dealloc_batch}, {0, NULL}};
static PyType_Spec batch_spec = {"torch_tfrecord.native._core.BuiltBatch", sizeof(BuiltBatch), 0,
                                 Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, batch_slots};
static PyTypeObject *batch_type, *block_type;

static PyObject *built_chunk(Batch *first, PyObject *keys, PyObject *from_dlpack) {
    size_t rows = 0, bytes = 0, done = 0;
    int64_t *places = NULL;
    for (const Batch *batch = first; batch; batch = batch->next) {
        rows += batch->count;
        bytes += batch->bytes;
    }
    PyObject *table = new_buffer(3 * rows * sizeof(int64_t), &places), *list = table ? PyList_New(0) : NULL;
    for (Batch *batch = first; list && batch; done += batch->count, batch = batch->next) {
        for (size_t field = 0; field < 3; field++)
            memcpy(places + field * rows + done, batch->places + field * batch->count, batch->count * sizeof(int64_t));
        BuiltBatch *built = (BuiltBatch *)PyType_GenericAlloc(batch_type, 0);
        if (built) {
            built->keys = Py_NewRef(keys);
            built->from_dlpack = Py_NewRef(from_dlpack);
            built->rows = batch->count;
            built->arrays = batch->arrays;
            batch->arrays = NULL;
        }
        if (!built || PyList_Append(list, (PyObject *)built) < 0) Py_CLEAR(list);
        Py_XDECREF((PyObject *)built);
    }
    if (list) return Py_BuildValue("NNkn", list, table, (unsigned long)first->checksum, (Py_ssize_t)bytes);
    Py_XDECREF(table);
    return NULL;
}

/* A block of pool.h as a read-only byte buffer. */
typedef struct {
    PyObject_HEAD uint8_t *block;
    size_t size;
} BlockObject;

static int view_block(PyObject *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, self, ((BlockObject *)self)->block, (Py_ssize_t)((BlockObject *)self)->size, 1,
                             flags);
}

static void dealloc_block(PyObject *self) {
    block_give_back(((BlockObject *)self)->block);
    free_instance(self);
}

static PyType_Slot block_slots[] = {{Py_bf_getbuffer, view_block}, {Py_tp_dealloc, dealloc_block}, {0, NULL}};
static PyType_Spec block_spec = {"torch_tfrecord.native._core.Block", sizeof(BlockObject), 0,
                                 Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, block_slots};

static PyObject *packed_chunk(Batch *batch) {
    BlockObject *data = (BlockObject *)PyType_GenericAlloc(block_type, 0);
    if (!data) return NULL;
    data->block = batch->data;
    data->size = batch->bytes;
    batch->data = NULL;
    PyObject *table = PyByteArray_FromStringAndSize((char *)batch->table, (Py_ssize_t)(batch->count * sizeof(Row)));
    return Py_BuildValue("NNkn", data, table, (unsigned long)batch->checksum, (Py_ssize_t)batch->bytes);
}

PyObject *as_chunk(Batch *batches, PyObject *plan, PyObject *from_dlpack) {
    return batches->stage == BUILT ? built_chunk(batches, keys_of(plan), from_dlpack) : packed_chunk(batches);
}

bool add_chunk_types(PyObject *module) {
    return (block_type = (PyTypeObject *)PyType_FromSpec(&block_spec)) &&
           (batch_type = (PyTypeObject *)PyType_FromSpec(&batch_spec)) && PyModule_AddType(module, batch_type) == 0;
}
