/* The two loops of the `pack` stage that NumPy cannot run, with their bindings. */
#include "binding.h"

/* `room` has a place for each item, since each may need a row. */
static void best_fit(const int64_t *lengths, size_t count, int64_t row_length, int64_t *rows, int64_t *room) {
    size_t opened = 0;
    for (size_t i = 0; i < count; i++) {
        size_t best = opened;
        uint64_t least = (uint64_t)row_length + 1;
        for (size_t row = 0; row < opened; row++) {
            uint64_t left = (uint64_t)(room[row] - lengths[i]); /* huge where it does not fit */
            if (left < least) least = left, best = row;
        }
        if (best == opened) room[opened++] = row_length;
        room[best] -= lengths[i];
        rows[i] = (int64_t)best;
    }
}

PyObject *py_best_fit(PyObject *module, PyObject *args) {
    Py_buffer table, rows;
    long long row_length;
    if (!PyArg_ParseTuple(args, "y*Lw*", &table, &row_length, &rows)) return NULL;
    const int64_t *lengths = table.buf;
    size_t count = COUNT(table, int64_t);
    bool fine = COUNT(rows, int64_t) == count;
    for (size_t i = 0; fine && i < count; i++) fine = lengths[i] >= 0 && lengths[i] <= row_length;
    int64_t *room = require(fine, "the lengths do not fit") ? malloc((count + 1) * sizeof(int64_t)) : NULL;
    if (room)
        WITHOUT_GIL(table.len, best_fit(lengths, count, row_length, rows.buf, room));
    else if (fine)
        PyErr_NoMemory();
    PyObject *result = room ? Py_NewRef(Py_None) : NULL;
    free(room);
    RELEASE(&table, &rows);
    return result;
}

static bool number_segments(const int64_t *sizes, size_t segments, const int64_t *counts, size_t rows, size_t width,
                            int64_t *ids, int64_t *positions) {
    const int64_t *end = sizes + segments;
    for (size_t row = 0; row < rows; row++, ids += width, positions += width) {
        size_t used = 0;
        for (int64_t id = 1; id <= counts[row]; id++, sizes++) {
            if (sizes == end || (uint64_t)*sizes > width - used) return false;
            int64_t size = *sizes;
            for (int64_t i = 0; i < size; i++) ids[used + i] = id;
            for (int64_t i = 0; i < size; i++) positions[used + i] = i;
            used += (size_t)size;
        }
        for (; used < width; used++) ids[used] = positions[used] = 0;
    }
    return sizes == end;
}

PyObject *py_number_segments(PyObject *module, PyObject *args) {
    Py_buffer sizes, counts, ids, positions;
    if (!PyArg_ParseTuple(args, "y*y*w*w*", &sizes, &counts, &ids, &positions)) return NULL;
    size_t rows = COUNT(counts, int64_t), width = rows ? COUNT(ids, int64_t) / rows : 0;
    bool fine = ids.len == positions.len;
    if (fine)
        WITHOUT_GIL(ids.len / 16, fine = number_segments(sizes.buf, COUNT(sizes, int64_t), counts.buf, rows, width,
                                                         ids.buf, positions.buf));
    RELEASE(&sizes, &counts, &ids, &positions);
    return require(fine, "the segments do not fit") ? Py_NewRef(Py_None) : NULL;
}
