/* The two passes of batch.h for Examples. They make the checks that formats/example.py makes around the parser. */
#include "batch_example.h"

#include "example.h"

typedef struct {
    Found found;
    Output outputs[];
} Notes;

static Notes *count_with(const Schema *schema, const Building *building) {
    Notes *notes = calloc(1, sizeof(Notes) + schema->count * sizeof(Output));
    if (!notes) return NULL;
    if (found_make(&notes->found, building->count, schema->count) &&
        count_examples(schema, building->data, building->rows, building->count, notes->found, notes->outputs).status ==
            FINE)
        return notes;
    found_free(&notes->found);
    free(notes);
    return NULL;
}

static void free_notes(Notes *notes) {
    found_free(&notes->found);
    free(notes);
}

static bool count(Building *building) {
    const ExamplePlan *plan = building->plan->format;
    Notes *notes = building->notes = count_with(plan->schema, building);
    if (!notes) return false;
    bool any_empty = false;
    for (size_t i = 0; i < plan->schema->count; i++) {
        const Output *output = &notes->outputs[i];
        building->columns[i] =
            (Column){value_bytes(plan->schema->wanted[i].kind), output->total, output->most, output->uneven};
        any_empty |= !output->total;
    }
    if (!any_empty || !plan->as_lists->count) return true;
    Notes *as_lists = count_with(plan->as_lists, building);
    if (as_lists) free_notes(as_lists);
    return as_lists;
}

static bool has_values(const Building *building, size_t row) {
    for (const Column *column = building->columns; column < building->columns + building->plan->column_count; column++)
        if (column->uneven ? column->counts[row] : column->most > 0) return true;
    return false;
}

static bool fill(Building *building) {
    const Schema *schema = ((const ExamplePlan *)building->plan->format)->schema;
    Notes *notes = building->notes;
    for (size_t i = 0; i < schema->count; i++) {
        const Column *column = &building->columns[i];
        Output *output = &notes->outputs[i];
        size_t size = column->row_bytes ? building->count * column->row_bytes : column->total * column->value_bytes;
        output->values = column->values;
        output->end = column->values + size + COLUMN_SLACK;
        output->counts = column->counts;
        output->row_bytes = column->row_bytes;
    }
    copy_examples(schema, building->data, building->count, notes->found, notes->outputs);
    /* Almost any protobuf message parses as an empty Example. */
    for (size_t row = 0; row < building->count; row++)
        if (!has_values(building, row) && is_foreign(record_of(building->data.at, &building->rows[row]))) return false;
    return true;
}

static void forget(Building *building) { free_notes(building->notes); }

const Passes example_passes = {count, fill, forget};
