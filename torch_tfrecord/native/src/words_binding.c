/* hash_buckets and Vocabulary for Python. */
#include "binding.h"
#include "words.h"

static bool ids_fit(const Py_buffer *data, const Py_buffer *spans, const Py_buffer *out) {
    return spans_fit(data, spans, sizeof(Span)) && require(out->len * 2 == spans->len, "the ids do not fit");
}

PyObject *py_hash_buckets(PyObject *module, PyObject *args) {
    Py_buffer data, spans, out;
    long long buckets;
    if (!PyArg_ParseTuple(args, "y*y*Lw*", &data, &spans, &buckets, &out)) return NULL;
    bool fine = ids_fit(&data, &spans, &out) && require(buckets > 0, "there are no buckets");
    if (fine)
        WITHOUT_GIL(spans.len / 4,
                    hash_buckets(bytes_in(&data).at, spans.buf, COUNT(spans, Span), (uint64_t)buckets, out.buf));
    RELEASE(&data, &spans, &out);
    return fine ? Py_NewRef(Py_None) : NULL;
}

typedef struct {
    PyObject_HEAD
    Vocabulary vocabulary;
    PyObject *words; /* a tuple that keeps the words' bytes alive */
} VocabularyObject;

static void dealloc(PyObject *self) {
    free(((VocabularyObject *)self)->vocabulary.buckets);
    Py_XDECREF(((VocabularyObject *)self)->words);
    free_instance(self);
}

const Vocabulary *as_vocabulary(PyObject *object) {
    return is_instance(object, dealloc) ? &((VocabularyObject *)object)->vocabulary : NULL;
}

static bool fill(VocabularyObject *self, PyObject *words) {
    if (!(self->words = PySequence_Tuple(words))) return false;
    Py_ssize_t count = PyTuple_Size(self->words), size;
    if (!vocabulary_reserve(&self->vocabulary, (size_t)count)) return PyErr_NoMemory();
    for (Py_ssize_t id = 0; id < count; id++) {
        char *word;
        if (PyBytes_AsStringAndSize(PyTuple_GetItem(self->words, id), &word, &size) < 0) return false;
        vocabulary_add(&self->vocabulary, (Bytes){(uint8_t *)word, (uint8_t *)word + size}, id);
    }
    return true;
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *words;
    if (!PyArg_ParseTuple(args, "O", &words)) return NULL;
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self && !fill((VocabularyObject *)self, words)) Py_CLEAR(self);
    return self;
}

static PyObject *find(PyObject *self, PyObject *args) {
    const Vocabulary *vocabulary = &((VocabularyObject *)self)->vocabulary;
    Py_buffer data, spans, out;
    long long unknown;
    ptrdiff_t first_unknown = -1;
    if (!PyArg_ParseTuple(args, "y*y*Lw*", &data, &spans, &unknown, &out)) return NULL;
    bool fine = ids_fit(&data, &spans, &out);
    if (fine)
        WITHOUT_GIL(spans.len / 4, first_unknown = vocabulary_find(vocabulary, bytes_in(&data).at, spans.buf,
                                                              COUNT(spans, Span), unknown, out.buf));
    RELEASE(&data, &spans, &out);
    return fine ? PyLong_FromSsize_t(first_unknown) : NULL;
}

static PyMethodDef methods[] = {{"find", find, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};

static PyType_Slot type_slots[] = {{Py_tp_new, create}, {Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {0, NULL}};

PyType_Spec vocabulary_spec = {"torch_tfrecord.native._core.Vocabulary", sizeof(VocabularyObject), 0,
                               Py_TPFLAGS_DEFAULT, type_slots};
