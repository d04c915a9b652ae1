/* split_csv and parse_csv for Python. */
#include "binding.h"
#include "csv.h"

static inline bool is_mark(int mark) { return mark >= NO_MARK && mark <= UINT8_MAX && mark != '\n' && mark != '\r'; }

int as_syntax(PyObject *tuple, void *address) {
    Syntax *out = address;
    return PyArg_Parse(tuple, "(iiippip)", &out->delimiter, &out->quote, &out->escape, &out->short_rows,
                       &out->keep_bare, &out->width, &out->strict) &&
           require(is_mark(out->delimiter) && is_mark(out->quote) && is_mark(out->escape), "no such mark");
}

PyObject *py_split_csv(PyObject *module, PyObject *args) {
    Py_buffer data, table;
    Py_ssize_t limit;
    int final;
    Syntax syntax;
    Split split;
    if (!PyArg_ParseTuple(args, "y*w*npO&", &data, &table, &limit, &final, as_syntax, &syntax)) return NULL;
    WITHOUT_GIL(data.len,
                split = split_csv(bytes_in(&data), table.buf, COUNT(table, Row), (size_t)limit, final, &syntax));
    RELEASE(&data, &table);
    return Py_BuildValue("nni", (Py_ssize_t)split.count, (Py_ssize_t)split.used, (int)split.status);
}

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
    Syntax syntax;
    unsigned char decimal;
    PyObject *result = NULL;
    if (!PyArg_ParseTuple(args, "y*y*y*O&by*y*", &data, &table, &types, as_syntax, &syntax, &decimal, &always, &usual))
        return NULL;
    Dialect dialect = {syntax, decimal, bytes_in(&types), bytes_in(&always), bytes_in(&usual)};
    size_t count = COUNT(table, Row);
    uint8_t **buffers = calloc((size_t)types.len + 1, sizeof(uint8_t *));
    if (!buffers) {
        PyErr_NoMemory();
    } else if (spans_fit(&data, &table, sizeof(Row)) && (result = allocate(dialect.types, count, buffers))) {
        Parse parse = {&dialect, bytes_in(&data), table.buf, count, buffers, buffers[types.len]};
        RowOutcome outcome;
        WITHOUT_GIL(data.len, outcome = parse_rows(&parse));
        if (outcome.status != FINE) {
            Py_CLEAR(result);
            refuse(outcome.status, outcome.row, outcome.fields);
        }
    }
    free(buffers);
    RELEASE(&data, &table, &types, &always, &usual);
    return result;
}

void *new_dialect(PyObject *tuple, size_t *fields) {
    Dialect dialect;
    Py_ssize_t types, always, usual;
    if (!PyArg_ParseTuple(tuple, "y#O&by#y#", &dialect.types.at, &types, as_syntax, &dialect.syntax, &dialect.decimal,
                          &dialect.always.at, &always, &dialect.usual.at, &usual))
        return NULL;
    dialect.types.end = dialect.types.at + types;
    dialect.always.end = dialect.always.at + always;
    dialect.usual.end = dialect.usual.at + usual;
    *fields = (size_t)types;
    Dialect *copy = malloc(sizeof dialect);
    return copy ? memcpy(copy, &dialect, sizeof dialect) : (void *)PyErr_NoMemory();
}

size_t cell_type_at(const void *dialect, size_t field) { return ((const Dialect *)dialect)->types.at[field]; }
