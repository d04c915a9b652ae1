/* NativeReader for Python. */
#include "binding.h"
#include "reader.h"

#define MOST_BYTES (8 << 20) /* in one call */

typedef struct {
    File file;
    PyObject *arguments; /* keeps the path alive */
    Py_buffer offsets;
} AddedShard;

typedef struct {
    PyObject_HEAD
    OpenShard open_shards[MAX_OPEN_SHARDS];
    AddedShard **shards;
    size_t count;
    bool busy;
} NativeReader;

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Py_ssize_t count;
    if (!PyArg_ParseTuple(args, "n", &count) || !require(count >= 0, "no such count")) return NULL;
    NativeReader *self = (NativeReader *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    if (!(self->shards = calloc((size_t)count + 1, sizeof(AddedShard *)))) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    self->count = (size_t)count;
    return (PyObject *)self;
}

static void dealloc(PyObject *object) {
    NativeReader *self = (NativeReader *)object;
    for (OpenShard *opened = self->open_shards; opened < self->open_shards + MAX_OPEN_SHARDS; opened++) {
        close_shard(opened);
        free(opened->buffer);
    }
    for (size_t i = 0; i < self->count; i++)
        if (self->shards[i]) {
            Py_DECREF(self->shards[i]->arguments);
            PyBuffer_Release(&self->shards[i]->offsets);
            free(self->shards[i]);
        }
    free(self->shards);
    free_instance(object);
}

static inline bool is_size(int64_t value, int64_t lowest) { return value >= lowest && value < (int64_t)1 << 61; }

static PyObject *add_shard(PyObject *object, PyObject *args) {
    NativeReader *self = (NativeReader *)object;
    File file;
    Py_ssize_t shard;
    Py_buffer offsets;
    if (!PyArg_ParseTuple(args, "nyLKL(iLLLLO&)Ly*Lp", &shard, &file.path, &file.size, &file.inode, &file.modified_ns,
                          &file.framing, &file.start, &file.footer, &file.limit, &file.hop, as_syntax,
                          &file.csv, &file.count, &offsets, &file.stride, &file.check_offsets))
        return NULL;
    file.offsets = offsets.buf;
    file.offset_count = offsets.len / 8;
    bool sizes_fit = is_size(file.size, 0) && is_size(file.start, 0) && is_size(file.footer, 0) && file.limit >= 0 &&
                     is_size(file.hop, 1) && is_size(file.stride, 1) &&
                     file.offset_count <= INT64_MAX / 4 / file.stride;
    bool fine = require((size_t)shard < self->count && !self->shards[shard] && sizes_fit, "no such shard") &&
                is_idle(self->busy);
    if (!fine || !(self->shards[shard] = malloc(sizeof(AddedShard)))) {
        RELEASE(&offsets);
        return fine ? PyErr_NoMemory() : NULL;
    }
    *self->shards[shard] = (AddedShard){file, Py_NewRef(args), offsets};
    Py_RETURN_NONE;
}

/* Reads runs from `*next` on, and leaves `*next` at the first that is not finished. */
static Stop read_each_run(NativeReader *self, Run **next, const Run *end, unsigned taken, Destination *to) {
    for (; *next < end; ++*next) {
        Run *run = *next;
        if ((uint64_t)run->handle >= MAX_OPEN_SHARDS || taken >> run->handle & 1) return NEEDS_CURSOR;
        if ((uint64_t)run->shard >= self->count) return NEEDS_CURSOR;
        if (run->start < 0 || run->start > run->stop || run->piece_stop < run->stop || run->stop == INT64_MAX)
            return NEEDS_CURSOR;
        if (!self->shards[run->shard]) return NEEDS_CURSOR;
        Stop stop = read_run(&self->open_shards[run->handle], &self->shards[run->shard]->file, run, to);
        if (stop != DONE || run->start < run->stop) return stop;
    }
    return DONE;
}

static PyObject *read_runs(PyObject *object, PyObject *args) {
    NativeReader *self = (NativeReader *)object;
    Py_buffer runs, picks;
    unsigned taken;
    SlotsObject *buffer;
    PyObject *result = NULL;
    if (!PyArg_ParseTuple(args, "w*IOy*", &runs, &taken, &buffer, &picks)) return NULL;
    if (require(is_slots((PyObject *)buffer), "these are not slots") && is_idle(self->busy || buffer->busy)) {
        size_t count = COUNT(picks, int64_t);
        Destination to = {&buffer->slots, {picks.buf, count}, MOST_BYTES};
        View *dropped = pop_dropped(buffer);
        Run *first = runs.buf, *next = first;
        Stop stop;
        self->busy = buffer->busy = true;
        Py_BEGIN_ALLOW_THREADS
        slots_release(&buffer->slots, dropped);
        stop = read_each_run(self, &next, first + COUNT(runs, Run), taken, &to);
        Py_END_ALLOW_THREADS
        self->busy = buffer->busy = false;
        Py_ssize_t finished = next - first, moved = (Py_ssize_t)(count - to.picks.count);
        result = stop == NO_MEMORY ? PyErr_NoMemory() : Py_BuildValue("nn", finished, moved);
    }
    RELEASE(&runs, &picks);
    return result;
}

static PyObject *close_handle(PyObject *self, PyObject *args) {
    Py_ssize_t number;
    if (!PyArg_ParseTuple(args, "n", &number) || !require((size_t)number < MAX_OPEN_SHARDS, "no such handle"))
        return NULL;
    if (!is_idle(((NativeReader *)self)->busy)) return NULL;
    OpenShard *opened = &((NativeReader *)self)->open_shards[number];
    if (!opened->file) Py_RETURN_NONE;
    close_shard(opened);
    return Py_BuildValue("LLL", (long long)opened->shard, (long long)opened->number, (long long)opened->offset);
}

static PyMethodDef methods[] = {
    {"add_shard", add_shard, METH_VARARGS, NULL},
    {"read", read_runs, METH_VARARGS, NULL},
    {"close_shard", close_handle, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot type_slots[] = {{Py_tp_new, create}, {Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {0, NULL}};

PyType_Spec reader_spec = {
    "torch_tfrecord.native._core.NativeReader", sizeof(NativeReader), 0, Py_TPFLAGS_DEFAULT, type_slots};
