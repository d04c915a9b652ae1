/* Slots for Python, and the views through which taken records are read. */
#include "binding.h"

#include <structmember.h>

/* The arena as a read-only byte buffer. The memory blocks of `view` are not filled again while this object lives. */
typedef struct {
    PyObject_HEAD
    SlotsObject *owner;
    View *view;
} ViewObject;

static PyTypeObject *view_type;

static int view_buffer(PyObject *self, Py_buffer *buffer, int flags) {
    const Pool *pool = &((ViewObject *)self)->owner->slots.pool;
    return PyBuffer_FillInfo(buffer, self, pool->arena.start, (Py_ssize_t)pool->arena.size, 1, flags);
}

/* Any thread may drop a view while another works on the slots, so it only joins a list that the GIL guards. */
static void view_dealloc(PyObject *object) {
    ViewObject *self = (ViewObject *)object;
    if (self->view) {
        self->view->next = self->owner->dropped;
        self->owner->dropped = self->view;
    }
    Py_DECREF(self->owner);
    free_instance(object);
}

static PyType_Slot view_slots[] = {{Py_bf_getbuffer, view_buffer}, {Py_tp_dealloc, view_dealloc}, {0, NULL}};
static PyType_Spec view_spec = {"torch_tfrecord.native._core.View", sizeof(ViewObject), 0,
                                Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, view_slots};

/* One arena is kept for the next epoch's buffer, as the system would take a tenth of a short epoch to clear new pages.
   The GIL guards it. */
#define MOST_KEPT (64 << 20)
static Arena kept;

/* A forked child would have to copy each page that it writes to, which is dearer than a new one. */
static void forget_after_fork(void) {
#ifdef HAVE_FORK
    static pid_t process;
    if (process == getpid()) return;
    process = getpid();
    free(kept.start);
    kept = (Arena){0};
#endif
}

static void keep(Arena arena) {
    bool worth_it = arena.start && arena.touched <= MOST_KEPT;
    free(worth_it ? kept.start : arena.start);
    if (worth_it) kept = arena;
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Py_ssize_t capacity;
    if (!PyArg_ParseTuple(args, "n", &capacity) || !require(capacity >= 0, "no such capacity")) return NULL;
    if (!view_type && !(view_type = (PyTypeObject *)PyType_FromSpec(&view_spec))) return NULL;
    SlotsObject *self = (SlotsObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->slots.capacity = self->slots.pool.expected = (size_t)capacity;
    forget_after_fork();
    self->slots.pool.arena = kept;
    kept = (Arena){0};
    return (PyObject *)self;
}

static void dealloc(PyObject *object) {
    SlotsObject *self = (SlotsObject *)object;
    if (!self->busy) { /* it is busy only in a forked child, where the work was left half done */
        slots_release(&self->slots, self->dropped);
        keep(slots_free(&self->slots));
    }
    free_instance(object);
}

bool is_slots(PyObject *object) { return PyType_GetSlot(Py_TYPE(object), Py_tp_dealloc) == (void *)dealloc; }

static bool occupy(SlotsObject *self) { return is_idle(self->busy) && (self->busy = true); }

static PyObject *finish(SlotsObject *self, bool enough_memory) {
    self->busy = false;
    return enough_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *put(PyObject *object, PyObject *args) {
    SlotsObject *self = (SlotsObject *)object;
    Py_buffer data, table, picks;
    PyObject *result = NULL;
    if (!PyArg_ParseTuple(args, "y*y*y*", &data, &table, &picks)) return NULL;
    size_t count = COUNT(table, Row);
    if (spans_fit(&data, &table, sizeof(Row)) && require(COUNT(picks, int64_t) >= count, "too few picks") &&
        occupy(self)) {
        View *dropped = pop_dropped(self);
        Picks chosen = {picks.buf, COUNT(picks, int64_t)};
        bool fine;
        WITHOUT_GIL(data.len, slots_release(&self->slots, dropped);
                    fine = slots_put(&self->slots, bytes_in(&data).at, table.buf, count, chosen));
        result = finish(self, fine);
    }
    RELEASE(&data, &table, &picks);
    return result;
}

static PyObject *drain(PyObject *object, PyObject *args) {
    SlotsObject *self = (SlotsObject *)object;
    Py_buffer picks;
    PyObject *result = NULL;
    if (!PyArg_ParseTuple(args, "y*", &picks)) return NULL;
    if (occupy(self)) result = finish(self, slots_drain(&self->slots, (Picks){picks.buf, COUNT(picks, int64_t)}));
    RELEASE(&picks);
    return result;
}

static PyObject *new_view(SlotsObject *self, size_t count, Row *rows) {
    ViewObject *object = (ViewObject *)PyType_GenericAlloc(view_type, 0);
    if (!object) return NULL;
    object->owner = (SlotsObject *)Py_NewRef((PyObject *)self);
    if ((object->view = slots_view(&self->slots, count, rows))) return (PyObject *)object;
    Py_DECREF(object);
    return PyErr_NoMemory();
}

static PyObject *pack(SlotsObject *self, size_t count, size_t bytes, Row *rows) {
    PyObject *data = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)bytes);
    if (!data) return NULL;
    uint8_t *out = (uint8_t *)PyBytes_AsString(data);
    prefer_huge_pages(out, bytes);
    WITHOUT_GIL(bytes / 16, slots_pack(&self->slots, count, rows, out));
    return data;
}

static PyObject *take_records(SlotsObject *self, size_t most, size_t least, size_t room) {
    const SlotArray *waiting = &self->slots.waiting;
    size_t count = 0, bytes = 0, in_arena = 0;
    for (; count < most && count < waiting->count && (count < least || bytes < room); count++) {
        bytes += (size_t)waiting->at[count].row.length;
        in_arena += pool_holds(&self->slots.pool, waiting->at[count].data);
    }
    Row *rows;
    PyObject *table = new_buffer(count * sizeof(Row), &rows);
    if (!table) return NULL;
    PyObject *data = count && in_arena == count ? new_view(self, count, rows) : pack(self, count, bytes, rows);
    return Py_BuildValue("NNn", data, table, (Py_ssize_t)bytes); /* which passes on a failure */
}

static PyObject *take(PyObject *object, PyObject *args) {
    SlotsObject *self = (SlotsObject *)object;
    Py_ssize_t most, least, room;
    if (!PyArg_ParseTuple(args, "nnn", &most, &least, &room) || !require((most | least | room) >= 0, "no such size") ||
        !occupy(self))
        return NULL;
    PyObject *result = take_records(self, (size_t)most, (size_t)least, (size_t)room);
    self->busy = false;
    return result;
}

static PyMethodDef methods[] = {
    {"put", put, METH_VARARGS, NULL},
    {"drain", drain, METH_VARARGS, NULL},
    {"take", take, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

#define SIZE(name, field) {name, T_PYSSIZET, offsetof(SlotsObject, slots.field), READONLY, NULL}
static PyMemberDef members[] = {
    SIZE("resting", resting.count), SIZE("resting_bytes", resting.bytes),
    SIZE("waiting", waiting.count), SIZE("waiting_bytes", waiting.bytes),
    {NULL, 0, 0, 0, NULL},
};

static PyType_Slot type_slots[] = {
    {Py_tp_new, create}, {Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {Py_tp_members, members}, {0, NULL}};

PyType_Spec slots_spec = {"torch_tfrecord.native._core.Slots", sizeof(SlotsObject), 0, Py_TPFLAGS_DEFAULT, type_slots};
