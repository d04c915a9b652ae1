/* Building a batch. The format counts each column's values, the arrays get their shapes from that, and the format
   then puts the values in place. Those that need converting or stacking go through scratch memory first. */
#include "batch.h"

#include "avx2.h"

#define MOST_PADDED_BYTES ((size_t)1 << 31) /* tensors/conversion.py decides about a larger array */

static const Type INT64_TYPE = {SIGNED, 64};

static inline size_t count_at(const Column *column, size_t row) {
    return column->uneven ? (size_t)column->counts[row] : column->most;
}

/* The values of a row that are kept. */
static inline size_t kept_at(const Feature *feature, const Column *column, size_t row) {
    return least(count_at(column, row), feature->most_items * feature->group);
}

static inline bool is_missing(const Column *column, size_t row) {
    return column->missing ? column->missing[row] : !count_at(column, row);
}

static inline size_t item_bytes(const Feature *feature) {
    return feature->group * feature->value_size * feature->column_count;
}

static Array *new_array(Type type, size_t size, size_t first_axis) {
    Array *array = block_take(ARRAY_HEADER + size + COLUMN_SLACK);
    if (array) *array = (Array){.shape = {(int64_t)first_axis}, .axes = 1, .type = type, .size = size};
    return array;
}

/* An array of `rows` items or, if the feature is padded, of `rows` times `width`. */
static Array *new_items(const Feature *feature, size_t rows, size_t width) {
    if ((double)rows * (double)width * (double)item_bytes(feature) > (double)MOST_PADDED_BYTES) return NULL;
    Array *array = new_array(feature->type, rows * width * item_bytes(feature), rows);
    if (!array) return NULL;
    if (feature->layout == PADDED) array->shape[array->axes++] = (int64_t)width;
    memcpy(array->shape + array->axes, feature->shape, (size_t)feature->axes * sizeof(int64_t));
    array->axes += feature->axes;
    return array;
}

static inline size_t width_of(const Feature *feature, const Column *column) {
    return feature->width ? feature->width : least(column->most / feature->group, feature->most_items);
}

static bool is_zero(Bytes bytes) {
    while (bytes.at < bytes.end && !*bytes.at) bytes.at++;
    return bytes.at == bytes.end;
}

/* Between the format's passes */

/* If the format can write the feature's array by itself, makes it and points the column at it. */
static bool place_directly(const Building *building, const Feature *feature, Array **array) {
    Column *column = &building->columns[feature->columns[0]];
    if (!feature->is_direct || column->most > feature->most_items * feature->group) return true;
    if (feature->layout == SAME_COUNT) {
        if (column->uneven || column->most != feature->group) return true;
        *array = new_items(feature, building->count, 1);
    } else if (feature->layout == PADDED) {
        size_t width = width_of(feature, column);
        if (!is_zero(feature->fill) || column->most > width * feature->group) return true;
        *array = new_items(feature, building->count, width);
        column->row_bytes = width * item_bytes(feature);
    } else {
        if (column->total % feature->group) return false;
        *array = new_items(feature, column->total / feature->group, 1);
    }
    if (*array) column->values = values_of(*array);
    return *array;
}

static inline size_t whole_lines(size_t size) { return (size + COLUMN_SLACK + LINE - 1) / LINE * LINE; }

/* Gives the other columns, and all counts, their places in one block. */
static uint8_t *place_in_scratch(const Building *building) {
    const size_t counts_bytes = whole_lines(building->count * sizeof(int64_t));
    Column *const end = building->columns + building->plan->column_count;
    size_t size = 0;
    for (Column *column = building->columns; column < end; column++)
        size += (column->values ? 0 : whole_lines(column->total * column->value_bytes)) + column->uneven * counts_bytes;
    uint8_t *scratch = block_take(size), *at = scratch;
    for (Column *column = building->columns; scratch && column < end; column++) {
        if (column->uneven) column->counts = (int64_t *)at;
        at += column->uneven * counts_bytes;
        if (column->values) continue;
        column->values = at;
        at += whole_lines(column->total * column->value_bytes);
    }
    return scratch;
}

/* After the format's passes */

/* Returns a column's values as the feature wants them: in place, or in a block that `*converted` is set to. */
static const uint8_t *converted_values(const Building *building, const Feature *feature, const Column *column,
                                       uint8_t **converted) {
    *converted = NULL;
    if (feature->element == NUMBERS && same_type(feature->stored, feature->type)) return column->values;
    if ((double)column->total * (double)feature->value_size > (double)MOST_PADDED_BYTES) return NULL;
    *converted = block_take(column->total * feature->value_size);
    return *converted && convert(feature, building->data, column->values, column->total, *converted) ? *converted
                                                                                                     : NULL;
}

/* A copy of a constant size needs no call. */
static inline void copy_item(uint8_t *out, const uint8_t *item, size_t size) {
    if (size == 4)
        memcpy(out, item, 4);
    else if (size == 8)
        memcpy(out, item, 8);
    else
        memcpy(out, item, size);
}

/* Puts one column's values into each row, at `out`, or else leaves them for `fill_defaults`. */
static bool spread(const Building *building, const Feature *feature, const Column *column, uint8_t *out) {
    uint8_t *converted;
    const uint8_t *values = converted_values(building, feature, column, &converted);
    const size_t size = feature->group * feature->value_size, row_bytes = item_bytes(feature);
    for (size_t row = 0; values && row < building->count; row++) {
        if (!count_at(column, row)) continue;
        copy_item(out + row * row_bytes, values, size);
        values += size;
    }
    block_give_back(converted);
    return values;
}

/* False if a row has a wrong number of values, or lacks those that the feature requires. In CSV, a word that is
   missing and has no default is the empty word. */
static bool has_fitting_counts(const Building *building, const Feature *feature, const Column *column) {
    bool is_word = feature->element == HASHED_WORDS || feature->element == LISTED_WORDS;
    if (column->missing) return feature->fill.at || is_word;
    if (!column->uneven && column->most == feature->group) return true;
    for (size_t row = 0; row < building->count; row++)
        if (count_at(column, row) != feature->group && (count_at(column, row) || !feature->fill.at)) return false;
    return true;
}

static void fill_defaults(const Building *building, const Feature *feature, size_t side, uint8_t *out) {
    const Column *column = &building->columns[feature->columns[side]];
    const size_t size = feature->group * feature->value_size, row_bytes = item_bytes(feature);
    if (!feature->fill.at || !(column->missing || column->uneven || !column->most)) return;
    for (size_t row = 0; row < building->count; row++)
        if (is_missing(column, row))
            copy_item(out + row * row_bytes + side * size, feature->fill.at + side * size, size);
}

/* Whether float32 holds each value for sure, even if it was written as a whole number. */
static bool is_surely_exact(const Column *column) {
    const float *values = (const float *)column->values;
    bool large = false;
    for (size_t i = 0; i < column->total; i++) large |= (values[i] >= 1 << 24) | (values[i] <= -(1 << 24));
    return !large;
}

static bool finish_same_count(const Building *building, const Feature *feature, Array **array) {
    bool is_placed = *array;
    for (size_t side = 0; side < feature->column_count; side++) {
        const Column *column = &building->columns[feature->columns[side]];
        if (!has_fitting_counts(building, feature, column) || (feature->is_exact && !is_surely_exact(column)))
            return false;
        if (!*array && !(*array = new_items(feature, building->count, 1))) return false;
        uint8_t *out = values_of(*array);
        if (!is_placed && feature->column_count == 1 && column->total == building->count * feature->group) {
            if (!convert(feature, building->data, column->values, column->total, out)) return false;
        } else if (!is_placed &&
                   !spread(building, feature, column, out + side * feature->group * feature->value_size)) {
            return false;
        }
        fill_defaults(building, feature, side, out);
    }
    return true;
}

static inline Bytes text_at(const Building *building, const Feature *feature, const Column *column, size_t row,
                            const Span **next) {
    const Span *span = count_at(column, row) ? (*next)++ : NULL;
    if (is_missing(column, row)) return feature->fill;
    return (Bytes){building->data.at + span->start, building->data.at + span->start + span->length};
}

static bool finish_text(const Building *building, const Feature *feature, Array **array) {
    const Column *column = &building->columns[feature->columns[0]];
    if (!has_fitting_counts(building, feature, column)) return false;
    size_t size = building->count * sizeof(int64_t);
    const Span *next = (const Span *)column->values;
    for (size_t row = 0; row < building->count; row++) size += size_of(text_at(building, feature, column, row, &next));
    if (!(*array = new_array(INT64_TYPE, size, building->count))) return false;
    (*array)->element = feature->element;
    int64_t *lengths = (int64_t *)values_of(*array);
    uint8_t *out = (uint8_t *)(lengths + building->count);
    next = (const Span *)column->values;
    for (size_t row = 0; row < building->count; out += lengths[row++]) {
        Bytes text = text_at(building, feature, column, row, &next);
        if (feature->element == STRINGS && !is_utf8(text)) return false;
        memcpy(out, text.at, size_of(text));
        lengths[row] = (int64_t)size_of(text);
    }
    return true;
}

static void fill_pads(uint8_t *out, const uint8_t *end, Bytes pad) {
    if (is_zero(pad)) {
        memset(out, 0, (size_t)(end - out));
    } else if (out < end) {
        memcpy(out, pad.at, size_of(pad));
        for (size_t done = size_of(pad); out + done < end; done *= 2)
            memcpy(out + done, out, least(done, (size_t)(end - out) - done));
    }
}

/* Copies the kept values of each row, which are `items` in all, and pads them or puts them end to end. */
static bool copy_lists(const Building *building, const Feature *feature, size_t items, Array **array) {
    const Column *column = &building->columns[feature->columns[0]];
    const bool pads = feature->layout == PADDED;
    const size_t width = pads ? width_of(feature, column) : 1;
    if (!(*array = new_items(feature, pads ? building->count : items, width))) return false;
    uint8_t *out = values_of(*array), *converted;
    if (!pads && items * feature->group == column->total)
        return convert(feature, building->data, column->values, column->total, out);
    const uint8_t *values = converted_values(building, feature, column, &converted);
    for (size_t row = 0; values && row < building->count; row++) {
        size_t size = kept_at(feature, column, row) * feature->value_size;
        size_t row_bytes = pads ? width * item_bytes(feature) : size;
        copy_record(out, values, size, values + size);
        if (pads) fill_pads(out + size, out + row_bytes, feature->fill);
        out += row_bytes;
        values += count_at(column, row) * feature->value_size;
    }
    block_give_back(converted);
    return values;
}

/* `arrays` are the feature's values, and then their lengths or offsets. */
static bool finish_lists(const Building *building, const Feature *feature, Array **arrays) {
    const Column *column = &building->columns[feature->columns[0]];
    const size_t offsets = feature->layout == WITH_OFFSETS, group = feature->group;
    if (feature->width && least(column->most / group, feature->most_items) > feature->width) return false;
    if (!(arrays[1] = new_array(INT64_TYPE, (building->count + offsets) * 8, building->count + offsets))) return false;
    int64_t *out = (int64_t *)values_of(arrays[1]);
    size_t items = 0;
    if (offsets) *out++ = 0;
    for (size_t row = 0; row < building->count; row++) {
        size_t length = count_at(column, row);
        if (group > 1 && length % group) return false;
        length = least(group > 1 ? length / group : length, feature->most_items);
        items += length;
        out[row] = (int64_t)(offsets ? items : length);
    }
    return arrays[0] || copy_lists(building, feature, items, arrays);
}

static bool finish(const Building *building, const Feature *feature, Array **arrays) {
    if (feature->element >= BYTE_STRINGS) return finish_text(building, feature, arrays);
    return (feature->layout == SAME_COUNT ? finish_same_count : finish_lists)(building, feature, arrays);
}

static bool for_each_feature(const Building *building, bool (*work)(const Building *, const Feature *, Array **),
                             Array **arrays) {
    const Plan *plan = building->plan;
    for (const Feature *feature = plan->features; feature < plan->features + plan->feature_count; feature++) {
        if (!work(building, feature, arrays)) return false;
        arrays += 1 + (feature->layout != SAME_COUNT);
    }
    return true;
}

/* The parsers take records as spans of one stretch of bytes. This one runs from the lowest slot to the highest. */
static Bytes as_rows(const Record *records, size_t count, Row *rows) {
    uintptr_t low = UINTPTR_MAX, high = 0;
    for (size_t i = 0; i < count; i++) {
        uintptr_t start = (uintptr_t)records[i].at, end = start + records[i].length;
        low = start < low ? start : low;
        high = end > high ? end : high;
    }
    for (size_t i = 0; i < count; i++) {
        rows[i].start = (int64_t)((uintptr_t)records[i].at - low);
        rows[i].length = (int64_t)records[i].length;
    }
    return (Bytes){(const uint8_t *)low, (const uint8_t *)(high + LINE)};
}

bool build_batch(const Plan *plan, const Record *records, size_t count, Array **arrays) {
    Row *rows = block_take(count * sizeof(Row));
    Building building = {plan, .rows = rows, .count = count, .columns = calloc(plan->column_count, sizeof(Column))};
    uint8_t *scratch = NULL;
    memset(arrays, 0, plan->array_count * sizeof(Array *));
    bool built = rows && building.columns;
    if (built) building.data = as_rows(records, count, rows);
    built = built && plan->passes->count(&building) && for_each_feature(&building, place_directly, arrays) &&
            (scratch = place_in_scratch(&building)) && plan->passes->fill(&building) &&
            for_each_feature(&building, finish, arrays);
    if (building.notes) plan->passes->forget(&building);
    free(building.columns);
    block_give_back(scratch);
    block_give_back(rows);
    for (size_t i = 0; !built && i < plan->array_count; i++) block_give_back(arrays[i]);
    return built;
}

/* Fixed-length records: each column is one span of every record. */

static bool count_parts(Building *building) {
    const Span *parts = building->plan->format, *last = &parts[building->plan->column_count - 1];
    for (size_t row = 0; row < building->count; row++)
        if (building->rows[row].length < last->start + last->length) return false;
    for (size_t i = 0; i < building->plan->column_count; i++)
        building->columns[i] = (Column){.value_bytes = sizeof(Span), .total = building->count, .most = 1};
    return true;
}

static bool fill_parts(Building *building) {
    const Span *parts = building->plan->format;
    for (size_t i = 0; i < building->plan->column_count; i++)
        for (size_t row = 0; row < building->count; row++)
            ((Span *)building->columns[i].values)[row] =
                (Span){building->rows[row].start + parts[i].start, parts[i].length};
    return true;
}

const Passes fixed_length_passes = {count_parts, fill_parts, NULL};
