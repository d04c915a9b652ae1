/* parse_csv for Python. */
#include "binding.h"
#include "csv.h"

/* A zeroed buffer for each field, then one for the states. */
static PyObject *allocate(Bytes types, size_t count, uint8_t **buffers) {
    size_t width = size_of(types);
    PyObject *list = PyList_New((Py_ssize_t)width + 1);
    for (size_t i = 0; list && i <= width; i++) {
        size_t size = count * (i < width ? cell_bytes((CellType)types.at[i]) : width);
        PyObject *buffer = new_buffer(size, &buffers[i]);
        if (buffer) {
            memset(buffers[i], 0, size);
            PyList_SetItem(list, (Py_ssize_t)i, buffer);
        } else {
            Py_CLEAR(list);
        }
    }
    return list;
}

PyObject *py_parse_csv(PyObject *module, PyObject *args) {
    Py_buffer data, table, types, always, usual;
    unsigned char delimiter, decimal;
    PyObject *result = NULL;
    if (!PyArg_ParseTuple(args, "y*y*y*bby*y*", &data, &table, &types, &delimiter, &decimal, &always, &usual))
        return NULL;
    Dialect dialect = {delimiter, decimal, bytes_in(&types), bytes_in(&always), bytes_in(&usual)};
    size_t count = COUNT(table, Row);
    uint8_t **buffers = calloc((size_t)types.len + 1, sizeof(uint8_t *));
    if (!buffers) {
        PyErr_NoMemory();
    } else if (spans_fit(&data, &table, sizeof(Row)) && (result = allocate(dialect.types, count, buffers))) {
        RowOutcome outcome;
        WITHOUT_GIL(data.len,
                    outcome = parse_rows(&dialect, bytes_in(&data), table.buf, count, buffers, buffers[types.len]));
        if (outcome.status != FINE) {
            Py_CLEAR(result);
            refuse(outcome.status, outcome.row, outcome.fields);
        }
    }
    free(buffers);
    RELEASE(&data, &table, &types, &always, &usual);
    return result;
}
