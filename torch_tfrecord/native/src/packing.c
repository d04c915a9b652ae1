/* The two loops of the `pack` stage that NumPy cannot run, with their bindings. */
#include "binding.h"

/* An item needs `kinds` amounts, such as an encoder's and a decoder's tokens, and a row has `sizes` of them. The item
 * goes to the row that it leaves the least room in. `room` has a row for each item, since each may need one. */
static inline void best_fit(const int64_t *needs, size_t count, const int64_t *sizes, size_t kinds, int64_t *rows,
                            int64_t *room) {
    size_t opened = 0;
    for (size_t i = 0; i < count; i++, needs += kinds) {
        size_t best = opened;
        uint64_t least = INT64_MAX;
        for (size_t row = 0; row < opened; row++) {
            uint64_t left = 0, signs = 0;
            for (size_t kind = 0; kind < kinds; kind++) {
                uint64_t after = (uint64_t)(room[row * kinds + kind] - needs[kind]); /* huge where it does not fit */
                left += after, signs |= after;
            }
            if (left < least && signs <= INT64_MAX) least = left, best = row;
        }
        if (best == opened) memcpy(room + opened++ * kinds, sizes, kinds * sizeof(int64_t));
        for (size_t kind = 0; kind < kinds; kind++) room[best * kinds + kind] -= needs[kind];
        rows[i] = (int64_t)best;
    }
}

PyObject *py_best_fit(PyObject *module, PyObject *args) {
    Py_buffer table, limits, rows;
    if (!PyArg_ParseTuple(args, "y*y*w*", &table, &limits, &rows)) return NULL;
    const int64_t *needs = table.buf, *sizes = limits.buf;
    size_t count = COUNT(rows, int64_t), kinds = COUNT(limits, int64_t), amounts = COUNT(table, int64_t);
    bool fine = kinds && amounts % kinds == 0 && amounts / kinds == count;
    for (size_t i = 0; fine && i < amounts; i++) fine = needs[i] >= 0 && needs[i] <= sizes[i % kinds];
    int64_t *room = require(fine, "the lengths do not fit") ? malloc((amounts + 1) * sizeof(int64_t)) : NULL;
    if (room && kinds == 1) /* the usual case gets a copy of the code with no inner loops */
        WITHOUT_GIL(table.len, best_fit(needs, count, sizes, 1, rows.buf, room));
    else if (room)
        WITHOUT_GIL(table.len, best_fit(needs, count, sizes, kinds, rows.buf, room));
    else if (fine)
        PyErr_NoMemory();
    PyObject *result = room ? Py_NewRef(Py_None) : NULL;
    free(room);
    RELEASE(&table, &limits, &rows);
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
