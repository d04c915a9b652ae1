/* Conveyor for Python. */
#include "binding.h"
#include "conveyor.h"

#define MOST_BYTES (8 << 20) /* in one call */

typedef struct {
    File file;
    PyObject *arguments; /* keeps the path alive */
    Py_buffer offsets;
} Admitted;

typedef struct {
    PyObject_HEAD
    Lane lanes[LANES];
    Admitted **shards;
    size_t count;
    bool busy;
} Conveyor;

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Py_ssize_t count;
    if (!PyArg_ParseTuple(args, "n", &count) || !require(count >= 0, "no such count")) return NULL;
    Conveyor *self = (Conveyor *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    if (!(self->shards = calloc((size_t)count + 1, sizeof(Admitted *)))) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    self->count = (size_t)count;
    return (PyObject *)self;
}

static void dealloc(PyObject *object) {
    Conveyor *self = (Conveyor *)object;
    for (Lane *lane = self->lanes; lane < self->lanes + LANES; lane++) {
        lane_close(lane);
        free(lane->buffer);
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

static PyObject *admit(PyObject *object, PyObject *args) {
    Conveyor *self = (Conveyor *)object;
    File file;
    Py_ssize_t shard;
    Py_buffer offsets;
    if (!PyArg_ParseTuple(args, "nyLKL(iLLLLO&)Ly*Lp", &shard, &file.path, &file.size, &file.inode, &file.modified_ns,
                          &file.framing, &file.start, &file.footer, &file.limit, &file.hop, as_syntax,
                          &file.csv, &file.count, &offsets, &file.stride, &file.doubted))
        return NULL;
    file.offsets = offsets.buf;
    file.entrances = offsets.len / 8;
    bool sizes_fit = is_size(file.size, 0) && is_size(file.start, 0) && is_size(file.footer, 0) && file.limit >= 0 &&
                     is_size(file.hop, 1) && is_size(file.stride, 1) && file.entrances <= INT64_MAX / 4 / file.stride;
    bool fine = require((size_t)shard < self->count && !self->shards[shard] && sizes_fit, "no such shard") &&
                is_idle(self->busy);
    if (!fine || !(self->shards[shard] = malloc(sizeof(Admitted)))) {
        RELEASE(&offsets);
        return fine ? PyErr_NoMemory() : NULL;
    }
    *self->shards[shard] = (Admitted){file, Py_NewRef(args), offsets};
    Py_RETURN_NONE;
}

static Stop convey_runs(Conveyor *self, Run **next, const Run *end, unsigned taken, Outlet *outlet) {
    for (; *next < end; ++*next) {
        Run *run = *next;
        if ((uint64_t)run->lane >= LANES || taken >> run->lane & 1 || (uint64_t)run->shard >= self->count) return DOUBT;
        if (run->start < 0 || run->start > run->stop || run->piece_stop < run->stop || run->stop == INT64_MAX)
            return DOUBT;
        if (!self->shards[run->shard]) return DOUBT;
        Stop stop = convey(&self->lanes[run->lane], &self->shards[run->shard]->file, run, outlet);
        if (stop != POURED || run->start < run->stop) return stop;
    }
    return POURED;
}

static PyObject *pour(PyObject *object, PyObject *args) {
    Conveyor *self = (Conveyor *)object;
    Py_buffer runs, picks;
    unsigned taken;
    SlotsObject *buffer;
    PyObject *result = NULL;
    if (!PyArg_ParseTuple(args, "w*IOy*", &runs, &taken, &buffer, &picks)) return NULL;
    if (require(is_slots((PyObject *)buffer), "these are not slots") && is_idle(self->busy || buffer->busy)) {
        size_t count = COUNT(picks, int64_t);
        Outlet outlet = {&buffer->slots, {picks.buf, count}, MOST_BYTES};
        Loan *loans = returned_loans(buffer);
        Run *first = runs.buf, *next = first;
        Stop stop;
        self->busy = buffer->busy = true;
        Py_BEGIN_ALLOW_THREADS
        slots_take_back(&buffer->slots, loans);
        stop = convey_runs(self, &next, first + COUNT(runs, Run), taken, &outlet);
        Py_END_ALLOW_THREADS
        self->busy = buffer->busy = false;
        Py_ssize_t finished = next - first, moved = (Py_ssize_t)(count - outlet.picks.count);
        result = stop == NO_MEMORY ? PyErr_NoMemory() : Py_BuildValue("nn", finished, moved);
    }
    RELEASE(&runs, &picks);
    return result;
}

static PyObject *leave(PyObject *self, PyObject *args) {
    Py_ssize_t number;
    if (!PyArg_ParseTuple(args, "n", &number) || !require((size_t)number < LANES, "no such lane")) return NULL;
    if (!is_idle(((Conveyor *)self)->busy)) return NULL;
    Lane *lane = &((Conveyor *)self)->lanes[number];
    if (!lane->file) Py_RETURN_NONE;
    lane_close(lane);
    return Py_BuildValue("LLL", (long long)lane->shard, (long long)lane->number, (long long)lane->offset);
}

static PyMethodDef methods[] = {
    {"admit", admit, METH_VARARGS, NULL},
    {"pour", pour, METH_VARARGS, NULL},
    {"leave", leave, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot type_slots[] = {{Py_tp_new, create}, {Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {0, NULL}};

PyType_Spec conveyor_spec = {
    "torch_tfrecord.native._core.Conveyor", sizeof(Conveyor), 0, Py_TPFLAGS_DEFAULT, type_slots};
