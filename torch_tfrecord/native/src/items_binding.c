/* Items: the base of an iterator whose `next` runs no Python until its list is used up.

   Torch's DataLoader calls `next` for every sample of a batch, and a call of Python's would cost more than the sample.
 */
#include "binding.h"

#include <structmember.h>

typedef struct {
    PyObject_HEAD PyObject *unread;
} Items;

static PyObject *next(PyObject *object) {
    PyObject *unread = ((Items *)object)->unread;
    if (unread && PyIter_Check(unread)) {
        Py_INCREF(unread);
        PyObject *item = PyIter_Next(unread);
        Py_DECREF(unread);
        if (item || PyErr_Occurred()) return item;
    }
    return PyObject_CallMethod(object, "_refill", NULL);
}

static int traverse(PyObject *object, visitproc visit, void *arg) {
    Py_VISIT(((Items *)object)->unread);
    Py_VISIT(Py_TYPE(object));
    return 0;
}

static int clear(PyObject *object) {
    Py_CLEAR(((Items *)object)->unread);
    return 0;
}

static void dealloc(PyObject *object) {
    PyTypeObject *type = Py_TYPE(object);
    PyObject_GC_UnTrack(object);
    clear(object);
    PyObject_GC_Del(object);
    Py_DECREF((PyObject *)type);
}

static PyMemberDef members[] = {{"_unread", T_OBJECT_EX, offsetof(Items, unread), 0, NULL}, {NULL, 0, 0, 0, NULL}};

static PyType_Slot type_slots[] = {
    {Py_tp_iter, PyObject_SelfIter},
    {Py_tp_iternext, next},
    {Py_tp_traverse, traverse},
    {Py_tp_clear, clear},
    {Py_tp_dealloc, dealloc},
    {Py_tp_members, members},
    {0, NULL},
};

PyType_Spec items_spec = {"torch_tfrecord.native._core.Items", sizeof(Items), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, type_slots};
