/* The parser of Examples. A run here is protobuf's: the packed numbers of one field, or one bytes value.

   It follows protobuf's rules, not TensorFlow's: repeated runs and lists are joined, the last kind and the last
   entry of a key win, and unknown fields are skipped. Features that nobody asked for are not looked into.

   Two fast paths take what they can and leave the rest to this file: key_order.c in the first pass, and joined_runs.c
   in the second. */
#include "example.h"

#include "avx2.h"
#include "found.h"
#include "joined_runs.h"
#include "key_order.h"

/* What a Feature holds. It may come in several parts, which protobuf merges. */
typedef struct {
    Kind kind;
    size_t count;
    const uint8_t *first; /* the first list after the last change of kind */
} Contents;

static inline bool is_list(Field field) { return (field.tag & 7) == DELIMITED && field.tag >> 3 <= INT64; }

static inline bool holds_values(Field field, Kind kind) {
    return field.tag == TAG(1, DELIMITED) || (kind == FLOAT && field.tag == TAG(1, FIXED32)) ||
           (kind == INT64 && field.tag == TAG(1, VARINT));
}

/* -1 if the run is malformed. */
static inline ptrdiff_t values_in(Bytes run, Kind kind) {
    if (kind == FLOAT) return size_of(run) % 4 ? -1 : (ptrdiff_t)(size_of(run) / 4);
    return kind == INT64 ? count_varints(run) : 1;
}

static inline bool scan_feature(Bytes feature, Contents *contents, int depth) {
    for (Field list, run; feature.at < feature.end;) {
        if (!read_field(&feature, &list, depth)) return false;
        if (!is_list(list)) continue;
        Kind kind = (Kind)(list.tag >> 3);
        if (kind != contents->kind) *contents = (Contents){.kind = kind, .first = list.body.at};
        while (list.body.at < list.body.end) {
            if (!read_field(&list.body, &run, depth + 1)) return false;
            if (!holds_values(run, kind)) continue;
            ptrdiff_t count = values_in(run.body, kind);
            if (count < 0) return false;
            contents->count += (size_t)count;
        }
    }
    return true;
}

static inline uint8_t *copy_run(Bytes run, Kind kind, Bytes data, uint8_t *out) {
    if (kind == INT64) return decode_varints(run, data.end, out);
    if (kind == BYTES) {
        Span span = {run.at - data.at, (int64_t)size_of(run)};
        memcpy(out, &span, sizeof span);
        return out + sizeof span;
    }
    if (size_of(run) == 4)
        memcpy(out, run.at, 4);
    else
        memcpy(out, run.at, size_of(run));
    return out + size_of(run);
}

static void copy_feature(Bytes feature, const Contents *contents, Bytes data, Output *output) {
    if (contents->kind == UNSET) return;
    for (Field list, run; feature.at < feature.end && read_field(&feature, &list, 0);) {
        if (!is_list(list) || list.body.at < contents->first) continue;
        while (list.body.at < list.body.end && read_field(&list.body, &run, 0))
            if (holds_values(run, contents->kind))
                output->values = copy_run(run.body, contents->kind, data, output->values);
    }
}

/* The next value of a map entry that find_entries accepted. */
static inline bool next_value(Bytes *entry, Bytes *value) {
    for (Field field; entry->at < entry->end && read_field(entry, &field, 0);)
        if (field.tag == TAG(2, DELIMITED)) {
            *value = field.body;
            return true;
        }
    return false;
}

static inline bool scan_entry(Bytes entry, Contents *contents) {
    for (Bytes value; next_value(&entry, &value);)
        if (!scan_feature(value, contents, 0)) return false;
    return true;
}

static inline Status count_run(uint8_t *form, Cell *cell, Kind kind, const uint8_t *readable) {
    ptrdiff_t count = kind == INT64 ? avx2_count_varints(bytes_of(cell), readable) : -1;
    if (count >= 0)
        *form = SHORT_RUN;
    else
        count = values_in(bytes_of(cell), kind);
    cell->count = (uint32_t)count;
    return count < 0 ? MALFORMED : FINE;
}

static Status count_entry(Cell *cell, Kind kind) {
    Contents contents = {0};
    if (!scan_entry(bytes_of(cell), &contents)) return MALFORMED;
    cell->count = (uint32_t)contents.count;
    return contents.kind == UNSET || contents.kind == kind ? FINE : WRONG_KIND;
}

/* Counts a feature list's steps. With `data`, copies them instead. */
static Status walk_steps(Cell *cell, Kind kind, Output *output, const Bytes *data) {
    Status status = FINE;
    Bytes entry = bytes_of(cell), steps;
    while (next_value(&entry, &steps))
        for (Field step; steps.at < steps.end;) {
            Contents contents = {0};
            if (!read_field(&steps, &step, 0)) return MALFORMED;
            if (step.tag != TAG(1, DELIMITED)) continue;
            if (!scan_feature(step.body, &contents, 1)) return MALFORMED;
            if (contents.kind != UNSET && contents.kind != kind) status = WRONG_KIND;
            if (data) {
                copy_feature(step.body, &contents, *data, output);
                *output->widths++ = (int64_t)contents.count;
            } else {
                cell->count++;
                output->steps++;
                output->total += contents.count;
            }
        }
    return status;
}

#define SHORT_REACH (4 + 127 + 6 + 8) /* bytes that short_entries may load from the start of an entry */

/* Out of line, so that the loop below keeps its variables in registers. */
NEVER_INLINE const Wanted *search(const Schema *schema, Bytes name) {
    return look_up(schema, name, padded_ends(name), false);
}

/* Wide tables consist of entries under 128 bytes that have a key and then one list of one run. This takes such
   entries from the start of `map`, without a branch on a key's size or a number's kind or size, since keys come in
   any order. */
NEVER_INLINE const uint8_t *short_entries(const Schema *schema, Bytes map, const uint8_t *readable, const Found *in_row,
                                          bool *unknown_key) {
    if (readable - map.at < SHORT_REACH) return map.at;
    const uint8_t *stop = readable - map.end < SHORT_REACH ? readable - SHORT_REACH : map.end;
    for (const uint8_t *next; map.at < stop; map.at = next) {
        size_t size = map.at[1], key = map.at[3], run = size - key - 8;
        next = map.at + 2 + size;
        if (UNLIKELY((load32(map.at) & 0x80ff80ffu) != 0x000a000au) || UNLIKELY(next > map.end) || UNLIKELY(run > size))
            break;
        Bytes name = {map.at + 4, map.at + 4 + key};
        uint64_t header = (load64(name.end) - run * 0x010001000100u) << 16 | key;
        Ends ends = padded_ends(name);
        const Wanted *wanted = schema->buckets[hash_of(ends) >> schema->shift];
        if (UNLIKELY(key > 16 || !wanted) ||
            UNLIKELY((wanted->ends.head ^ ends.head) | (wanted->ends.tail ^ ends.tail) | (wanted->header ^ header))) {
            if ((header & 0xffffff00ffff0000u) != SHORT_HEADER) break;
            if (key > 16 || wanted) wanted = search(schema, name);
            if (!wanted) {
                *unknown_key = true;
                continue;
            }
            if (header != wanted->header) break;
        }
        uint64_t word = load64(name.end + 6);
        if (UNLIKELY(run > 8) || UNLIKELY(!is_one_number(word, run, wanted->kind))) {
            note(*in_row, wanted->column, RUN, (Bytes){name.end + 6, next});
            continue;
        }
        in_row->numbers[wanted->column * in_row->stride] = word;
        in_row->forms[wanted->column] = NUMBER;
    }
    return map.at;
}

static inline bool find_entries(const Schema *schema, Bytes map, bool in_lists, const uint8_t *readable, Found in_row,
                                bool *unknown_key) {
    for (Field entry, field;;) {
        if (!in_lists) map.at = short_entries(schema, map, readable, &in_row, unknown_key);
        if (map.at == map.end) return true;
        if (!read_field(&map, &entry, 1)) return false;
        if (entry.tag != TAG(1, DELIMITED)) continue;
        Bytes rest = entry.body, key = {rest.at, rest.at}, feature = key;
        size_t parts = 0;
        while (rest.at < rest.end) {
            if (!read_field(&rest, &field, 2)) return false;
            if (field.tag == TAG(1, DELIMITED)) key = field.body;
            if (field.tag == TAG(2, DELIMITED)) {
                feature = field.body;
                parts++;
            }
        }
        const Wanted *wanted = look_up(schema, key, ends_of(key, readable), in_lists);
        if (wanted)
            note_entry(in_row, wanted, entry.body, feature, parts);
        else
            *unknown_key = true;
    }
}

/* The entries before `known` have been noted already. */
static Status find_cells(const Schema *schema, Bytes record, const uint8_t *known, const uint8_t *readable,
                         Found in_row) {
    bool is_example = record.at == record.end, unknown_key = false;
    if (size_of(record) > INT32_MAX) return MALFORMED;
    for (Field field; record.at < record.end;) {
        if (!read_field(&record, &field, 0)) return MALFORMED;
        bool in_lists = field.tag == TAG(2, DELIMITED);
        if (!in_lists && field.tag != TAG(1, DELIMITED)) continue;
        is_example = true;
        if (field.body.at < known) field.body.at = known;
        if (field.body.at == field.body.end || (in_lists && !schema->reads_lists)) continue;
        if (!find_entries(schema, field.body, in_lists, readable, in_row, &unknown_key)) return MALFORMED;
    }
    return !is_example ? FOREIGN : unknown_key && schema->strict ? UNKNOWN_KEY : FINE;
}

static inline Status count_cell(uint8_t *form, Cell *cell, const Wanted *wanted, const uint8_t *readable,
                                Output *output) {
    Status status = FINE;
    if (*form == RUN)
        status = count_run(form, cell, wanted->kind, readable);
    else if (*form == ABSENT)
        *cell = (Cell){0};
    else if (*form == ENTRY) /* a SHORT_RUN has its count already */
        status = wanted->in_lists ? walk_steps(cell, wanted->kind, output, NULL) : count_entry(cell, wanted->kind);
    if (!wanted->in_lists) output->total += cell->count;
    if (!output->others++) output->each = cell->count;
    output->uneven |= cell->count != output->each;
    if (cell->count > output->most) output->most = cell->count;
    return status;
}

static inline Outcome count_row(const Schema *schema, Found in_row, size_t row, const uint8_t *readable,
                                Output *outputs) {
    const size_t width = schema->count;
    size_t column = 0;
    while (column + 8 <= width && load64(in_row.forms + column) == NUMBER * EACH_BYTE) column += 8;
    for (; column < width; column++) {
        if (in_row.forms[column] == NUMBER) continue;
        Status status = count_cell(in_row.forms + column, in_row.cells + column, schema->wanted + column, readable,
                                   outputs + column);
        if (status != FINE) return (Outcome){status, row, column};
    }
    return (Outcome){FINE, 0, 0};
}

static Outcome count_rows(const Schema *schema, Bytes data, const Row *rows, size_t count, Found found,
                          Output *outputs) {
    Outcome outcome = {FINE, 0, 0};
    KeyOrder order = {0};
    const uint8_t *known[ORDER_ROWS];
    bool predicted = false;
    for (size_t row = 0; row < count && outcome.status == FINE; row++) {
        Found in_row = row_of(found, row, schema->count);
        if (row % ORDER_ROWS == 0)
            predicted = key_order_predict(&order, schema, data, rows + row, count - row, in_row, known);
        if (!predicted && row + 4 < count) prefetch_record(record_of(data.at, &rows[row + 4]));
        Bytes record = record_of(data.at, &rows[row]);
        Status status = find_cells(schema, record, predicted ? known[row % ORDER_ROWS] : record.at, data.end, in_row);
        outcome = status == FINE ? count_row(schema, in_row, row, data.end, outputs) : (Outcome){status, row, 0};
    }
    key_order_free(&order);
    return outcome;
}

Outcome count_examples(const Schema *schema, Bytes data, const Row *rows, size_t count, Found found, Output *outputs) {
    const size_t width = schema->count;
    Outcome outcome = count_rows(schema, data, rows, count, found, outputs);
    if (outcome.status != FINE) return outcome;
    for (Output *output = outputs; output < outputs + width; output++) {
        size_t numbers = count - output->others;
        if (numbers && !output->others) output->each = 1;
        if (numbers && !output->most) output->most = 1;
        output->total += numbers;
        output->uneven |= numbers && output->each != 1;
    }
    return (Outcome){FINE, 0, 0};
}

/* The compiler makes vector loops of these two. */
static inline void copy_numbers(const uint64_t *restrict numbers, size_t count, Kind kind, uint8_t *restrict out) {
    if (kind == FLOAT) {
        for (size_t i = 0; i < count; i++) memcpy(out + 4 * i, &(uint32_t){(uint32_t)numbers[i]}, 4);
    } else {
        for (size_t i = count < 4 ? 0 : avx2_decode_numbers(numbers, count, out); i < count; i++) {
            uint64_t value = squeezed(numbers[i] & (stops_in(numbers[i]) - 1));
            memcpy(out + 8 * i, &value, 8);
        }
    }
}

static inline void copy_cell(Form form, Cell cell, const Wanted *wanted, Bytes data, Output *output) {
    Bytes bytes = bytes_of(&cell);
    if (form == SHORT_RUN) {
        decode_short_run(bytes, cell.count, data.end, output);
    } else if (form != ENTRY) {
        output->values = copy_run(bytes, wanted->kind, data, output->values);
    } else if (wanted->in_lists) {
        walk_steps(&cell, wanted->kind, output, &data);
    } else {
        Contents contents = {0};
        scan_entry(bytes, &contents);
        for (Bytes value; next_value(&bytes, &value);) copy_feature(value, &contents, data, output);
    }
}

static void copy_tile(const Schema *schema, Bytes data, Found found, size_t first, size_t rows, size_t column,
                      Output *output) {
    const Wanted *wanted = &schema->wanted[column];
    const size_t stop = first + TILE_ROWS < rows ? first + TILE_ROWS : rows;
    const bool may_join = wanted->kind == INT64 && !output->row_bytes;
    for (size_t row = first; row < stop; row++) {
        if (may_join) row = copy_joined_runs(found, schema->count, column, row, stop, rows, data.end, output);
        if (row == stop) break;
        if (row + TILE_ROWS < rows && wanted->kind != BYTES)
            prefetch_cell(row_of(found, row + TILE_ROWS, schema->count), column);
        Found in_row = row_of(found, row, schema->count);
        size_t count = in_row.forms[column] == NUMBER ? 1 : in_row.cells[column].count;
        if (output->counts) output->counts[row] = (int64_t)count;
        uint8_t *start = output->values;
        if (in_row.forms[column] == NUMBER) {
            copy_numbers(in_row.numbers + column * in_row.stride, 1, wanted->kind, output->values);
            output->values += value_bytes(wanted->kind);
        } else if (count) {
            copy_cell(in_row.forms[column], in_row.cells[column], wanted, data, output);
        }
        if (output->row_bytes) {
            memset(output->values, 0, output->row_bytes - count * value_bytes(wanted->kind));
            output->values = start + output->row_bytes;
        }
    }
}

static inline bool is_all_numbers(const Output *output, Kind kind) {
    return !output->others && !output->counts && output->row_bytes <= value_bytes(kind);
}

void copy_examples(const Schema *schema, Bytes data, size_t count, Found found, Output *outputs) {
    const size_t width = schema->count;
    for (size_t column = 0; column < width; column++)
        if (is_all_numbers(&outputs[column], schema->wanted[column].kind))
            copy_numbers(found.numbers + column * found.stride, count, schema->wanted[column].kind,
                         outputs[column].values);
    /* A few rows at a time, so that the records stay in the cache from their first column to their last. */
    for (size_t first = 0; first < count; first += TILE_ROWS)
        for (size_t column = 0; column < width; column++)
            if (!is_all_numbers(&outputs[column], schema->wanted[column].kind))
                copy_tile(schema, data, found, first, count, column, &outputs[column]);
}

bool found_make(Found *found, size_t count, size_t width) {
    size_t stride = (count | 15) + 9; /* an odd number of cache lines, so that the columns fall in different sets */
    *found = (Found){calloc(count * width + 1, 1), malloc((count * width + 1) * sizeof(Cell)),
                     malloc((stride * width + 1) * 8), stride};
    return found->forms && found->cells && found->numbers;
}

void found_free(Found *found) {
    free(found->forms);
    free(found->cells);
    free(found->numbers);
}
