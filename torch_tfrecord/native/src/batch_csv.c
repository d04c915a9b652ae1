/* The two passes of batch.h for CSV. Its columns are the file's fields, and each has one value in every row. */
#include "batch.h"
#include "csv.h"

static bool count(Building *building) {
    const Dialect *dialect = building->plan->format;
    for (size_t field = 0; field < building->plan->column_count; field++)
        building->columns[field] = (Column){cell_bytes((CellType)dialect->types.at[field]), building->count, 1};
    return true;
}

/* False if a cell is anything but fine or missing. The parser leaves no value for a missing one. */
static bool note_missing(Column *column, const uint8_t *states, size_t rows) {
    uint8_t any = CELL_FINE;
    for (size_t row = 0; row < rows; row++) any |= states[row];
    if (any != CELL_MISSING) return any == CELL_FINE;
    column->missing = states;
    for (size_t row = 0; row < rows; row++)
        if (states[row]) memset(column->values + row * column->value_bytes, 0, column->value_bytes);
    return true;
}

static bool fill(Building *building) {
    const size_t width = building->plan->column_count, rows = building->count;
    uint8_t **values = building->notes = calloc(width, sizeof(uint8_t *) + rows);
    if (!values) return false;
    uint8_t *states = (uint8_t *)(values + width);
    for (size_t field = 0; field < width; field++) values[field] = building->columns[field].values;
    Parse parse = {building->plan->format, building->data, building->rows, rows, values, states};
    if (parse_rows(&parse).status != FINE) return false;
    for (size_t field = 0; field < width; field++)
        if (!note_missing(&building->columns[field], states + field * rows, rows)) return false;
    return true;
}

static void forget(Building *building) { free(building->notes); }

const Passes csv_passes = {count, fill, forget};
