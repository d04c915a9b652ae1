/* Slots for Python. One thread at a time may use an instance. */
#include "binding.h"

static void dealloc(PyObject *self) {
    slots_free(&((SlotsObject *)self)->slots);
    free_instance(self);
}

bool is_slots(PyObject *object) { return PyType_GetSlot(Py_TYPE(object), Py_tp_dealloc) == (void *)dealloc; }

static bool store_all(Slots *slots, const uint8_t *data, const Row *rows, const int64_t *places, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!slots_store(slots, (size_t)places[i], data, &rows[i])) return false;
    return true;
}

static PyObject *store(PyObject *self, PyObject *args) {
    Slots *slots = &((SlotsObject *)self)->slots;
    Py_buffer data, table, places;
    if (!PyArg_ParseTuple(args, "y*y*y*", &data, &table, &places)) return NULL;
    size_t count = COUNT(table, Row);
    bool fine = spans_fit(&data, &table, sizeof(Row)) && require(COUNT(places, int64_t) == count, "one place a row");
    if (fine) {
        WITHOUT_GIL(data.len, fine = store_all(slots, bytes_in(&data).at, table.buf, places.buf, count));
        if (!fine) PyErr_NoMemory();
    }
    RELEASE(&data, &table, &places);
    return fine ? Py_NewRef(Py_None) : NULL;
}

static PyObject *exchange(PyObject *self, PyObject *args) {
    Slots *slots = &((SlotsObject *)self)->slots;
    Py_buffer data, table, picks, out, out_table;
    Py_ssize_t used;
    PyObject *result = NULL;
    if (!PyArg_ParseTuple(args, "y*y*y*w*w*n", &data, &table, &picks, &out, &out_table, &used)) return NULL;
    size_t count = COUNT(picks, int64_t);
    const Row *rows = table.len ? table.buf : NULL;
    bool fine = used >= 0 && used <= out.len && COUNT(out_table, Row) >= count && (!rows || COUNT(table, Row) == count);
    for (size_t i = 0; fine && !rows && i < count; i++) fine = ((const uint64_t *)picks.buf)[i] < slots->count;
    if (require(fine, "the picks do not suit the slots or the tray") && spans_fit(&data, &table, sizeof(Row))) {
        Tray tray = {out.buf, (size_t)used, (size_t)out.len, out_table.buf};
        Picks chosen = {picks.buf, count};
        ptrdiff_t done;
        WITHOUT_GIL(out.len / 4, done = slots_exchange(slots, bytes_in(&data).at, rows, count, chosen, &tray));
        result = done < 0 ? PyErr_NoMemory() : Py_BuildValue("nn", (Py_ssize_t)done, (Py_ssize_t)tray.used);
    }
    RELEASE(&data, &table, &picks, &out, &out_table);
    return result;
}

static PyObject *held_bytes(PyObject *self, PyObject *unused) {
    return PyLong_FromSize_t(((SlotsObject *)self)->slots.bytes);
}

static PyMethodDef methods[] = {
    {"store", store, METH_VARARGS, NULL},
    {"exchange", exchange, METH_VARARGS, NULL},
    {"held_bytes", held_bytes, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot type_slots[] = {
    {Py_tp_new, PyType_GenericNew}, {Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {0, NULL}};

PyType_Spec slots_spec = {"torch_tfrecord.native._core.Slots", sizeof(SlotsObject), 0, Py_TPFLAGS_DEFAULT, type_slots};
