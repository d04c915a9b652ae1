/* Follows protobuf's rules, not TensorFlow's: repeated runs and lists are joined, the last kind and the last
   entry of a key win, and unknown fields are skipped. Features that nobody asked for are not looked into. */
#include "example.h"

#include "wire.h"

/* What a Feature holds. It may come in several parts, which protobuf merges. */
typedef struct {
    Kind kind;
    size_t count, runs;
    const uint8_t *first; /* the first list after the last change of kind */
    Field last;           /* the last run of values */
} Tally;

static inline bool is_list(Field field) { return (field.tag & 7) == DELIMITED && field.tag >> 3 <= INT64; }

static inline bool holds_values(Field field, Kind kind) {
    return field.tag == TAG(1, DELIMITED) || (kind == FLOAT && field.tag == TAG(1, FIXED32)) ||
           (kind == INT64 && field.tag == TAG(1, VARINT));
}

static inline bool tally_feature(Bytes feature, Tally *tally, int depth) {
    for (Field list, run; feature.at < feature.end;) {
        if (!read_field(&feature, &list, depth)) return false;
        if (!is_list(list)) continue;
        Kind kind = (Kind)(list.tag >> 3);
        if (kind != tally->kind) *tally = (Tally){.kind = kind, .first = list.body.at};
        while (list.body.at < list.body.end) {
            if (!read_field(&list.body, &run, depth + 1)) return false;
            if (!holds_values(run, kind)) continue;
            ptrdiff_t count = 1;
            if (kind == FLOAT) count = size_of(run.body) % 4 ? -1 : (ptrdiff_t)(size_of(run.body) / 4);
            if (kind == INT64) count = count_varints(run.body);
            if (count < 0) return false;
            tally->count += (size_t)count;
            tally->runs++;
            tally->last = run;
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

static void copy_feature(Bytes feature, const Tally *tally, Bytes data, Output *output) {
    if (tally->kind == UNSET) return;
    for (Field list, run; feature.at < feature.end && read_field(&feature, &list, 0);) {
        if (!is_list(list) || list.body.at < tally->first) continue;
        while (list.body.at < list.body.end && read_field(&list.body, &run, 0))
            if (holds_values(run, tally->kind)) output->values = copy_run(run.body, tally->kind, data, output->values);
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

static inline bool tally_entry(Bytes entry, Tally *tally) {
    for (Bytes value; next_value(&entry, &value);)
        if (!tally_feature(value, tally, 0)) return false;
    return true;
}

static inline Cell cell_of(Form form, Bytes bytes, size_t count) {
    return (Cell){.at = bytes.at, .form = form, .size = size_of(bytes), .count = count};
}

static inline Bytes bytes_of(const Cell *cell) { return (Bytes){cell->at, cell->at + cell->size}; }

static inline Status count_context(Cell *cell, Kind kind) {
    Tally tally = {0};
    if (!tally_entry(bytes_of(cell), &tally)) return MALFORMED;
    if (tally.kind != UNSET && tally.kind != kind) return WRONG_KIND;
    *cell = tally.runs == 1 ? cell_of(RUN, tally.last.body, tally.count) : cell_of(ENTRY, bytes_of(cell), tally.count);
    return FINE;
}

/* Counts a feature list's steps. With `data`, copies them instead. */
static Status walk_steps(Cell *cell, Kind kind, Output *output, const Bytes *data) {
    Status status = FINE;
    Bytes entry = bytes_of(cell), steps;
    while (next_value(&entry, &steps))
        for (Field step; steps.at < steps.end;) {
            Tally tally = {0};
            if (!read_field(&steps, &step, 0)) return MALFORMED;
            if (step.tag != TAG(1, DELIMITED)) continue;
            if (!tally_feature(step.body, &tally, 1)) return MALFORMED;
            if (tally.kind != UNSET && tally.kind != kind) status = WRONG_KIND;
            if (data) {
                copy_feature(step.body, &tally, *data, output);
                *output->widths++ = (int64_t)tally.count;
            } else {
                cell->count++;
                output->steps++;
                output->total += tally.count;
            }
        }
    return status;
}

/* Wide tables consist of entries under 128 bytes that have a key and then one list of one number. This takes
   the short entries at the start of `map`, without a branch on a key's size or a number's kind or size, since
   keys come in any order. */
NEVER_INLINE const uint8_t *short_entries(const Schema *shared, Bytes map, const uint8_t *readable, Cell *cells,
                                          bool *unknown_key) {
    const Schema schema = *shared; /* a copy that writing a cell cannot change, so it stays in registers */
    for (const uint8_t *next; readable - map.at >= 130 + 8; map.at = next) {
        size_t size = map.at[1], key = map.at[3], run = size - key - 8;
        if ((load32(map.at) & 0x80ff80ffu) != 0x000a000au || size + 2 > size_of(map) || run > size) break;
        const uint8_t *value = map.at + 4 + key;
        uint64_t header = load64(value) - run * 0x010001000100u; /* three tags, and three lengths that agree */
        if ((header & 0xffffff00ffffu) != 0x000a02000412u) break;
        next = map.at + 2 + size;
        Bytes name = {map.at + 4, value};
        const Wanted *wanted = look_up(&schema, name, padded_ends(name), false);
        if (!wanted) {
            *unknown_key = true;
            continue;
        }
        uint64_t word = load64(value + 6), stops = stops_in(word), is_float = 0 - (uint64_t)(wanted->kind == FLOAT);
        uint64_t one_number = (4 & is_float) | ((uint64_t)(lowest_bit(stops | 1ull << 63) / 8 + 1) & ~is_float);
        uint64_t number = (word & is_float) | (squeezed(word & (stops ^ (stops - 1))) & ~is_float);
        if (value[2] == TAG(wanted->kind, DELIMITED) && wanted->kind >= FLOAT && run == one_number && run < 8)
            cells[wanted->column] = (Cell){.number = number, .form = NUMBER, .count = 1};
        else
            cells[wanted->column] = cell_of(ENTRY, (Bytes){map.at + 2, next}, 0);
    }
    return map.at;
}

static inline bool find_entries(const Schema *schema, Bytes map, bool in_lists, const uint8_t *readable, Cell *cells,
                                bool *unknown_key) {
    for (Field entry, field;;) {
        if (!in_lists) map.at = short_entries(schema, map, readable, cells, unknown_key);
        if (map.at == map.end) return true;
        if (!read_field(&map, &entry, 1)) return false;
        if (entry.tag != TAG(1, DELIMITED)) continue;
        Bytes rest = entry.body, key = {rest.at, rest.at};
        while (rest.at < rest.end) {
            if (!read_field(&rest, &field, 2)) return false;
            if (field.tag == TAG(1, DELIMITED)) key = field.body;
        }
        const Wanted *wanted = look_up(schema, key, ends_of(key, readable), in_lists);
        if (wanted)
            cells[wanted->column] = cell_of(ENTRY, entry.body, 0);
        else
            *unknown_key = true;
    }
}

static Status find_cells(const Schema *schema, Bytes record, const uint8_t *readable, Cell *cells) {
    bool is_example = record.at == record.end, unknown_key = false;
    if (size_of(record) > INT32_MAX) return MALFORMED;
    for (Field field; record.at < record.end;) {
        if (!read_field(&record, &field, 0)) return MALFORMED;
        bool in_lists = field.tag == TAG(2, DELIMITED);
        if (!in_lists && field.tag != TAG(1, DELIMITED)) continue;
        is_example = true;
        if (in_lists && !schema->reads_lists) continue;
        if (!find_entries(schema, field.body, in_lists, readable, cells, &unknown_key)) return MALFORMED;
    }
    return !is_example ? FOREIGN : unknown_key && schema->strict ? UNKNOWN_KEY : FINE;
}

Outcome count_examples(const Schema *schema, Bytes data, const Row *rows, size_t count, Cell *cells, Output *outputs) {
    const size_t width = schema->count;
    for (size_t row = 0; row < count; row++) {
        Cell *own = cells + row * width;
        memset(own, 0, width * sizeof(Cell));
        if (row + 4 < count) PREFETCH(data.at + rows[row + 4].start);
        Status status = find_cells(schema, record_of(data.at, &rows[row]), data.end, own);
        if (status != FINE) return (Outcome){status, row, 0};
        for (size_t column = 0; column < width; column++) {
            if (own[column].form == NUMBER) continue;
            const Wanted *wanted = &schema->wanted[column];
            Output *output = &outputs[column];
            if (own[column].form == ENTRY)
                status = wanted->in_lists ? walk_steps(&own[column], wanted->kind, output, NULL)
                                          : count_context(&own[column], wanted->kind);
            if (status != FINE) return (Outcome){status, row, column};
            output->total += wanted->in_lists ? 0 : own[column].count;
            output->uneven |= own[column].count != cells[column].count;
            output->others++;
        }
    }
    for (size_t column = 0; column < width; column++) {
        size_t numbers = count - outputs[column].others;
        outputs[column].total += numbers;
        outputs[column].uneven |= numbers && cells[column].count != 1;
    }
    return (Outcome){FINE, 0, 0};
}

static void copy_cell(Cell cell, const Wanted *wanted, Bytes data, Output *output) {
    if (cell.form == RUN) {
        output->values = copy_run(bytes_of(&cell), wanted->kind, data, output->values);
    } else if (cell.form == NUMBER) {
        memcpy(output->values, &cell.number, wanted->kind == FLOAT ? 4 : 8);
        output->values += value_bytes(wanted->kind);
    } else if (wanted->in_lists) {
        walk_steps(&cell, wanted->kind, output, &data);
    } else {
        Tally tally = {0};
        Bytes entry = bytes_of(&cell), value;
        tally_entry(entry, &tally);
        while (next_value(&entry, &value)) copy_feature(value, &tally, data, output);
    }
}

/* A few rows at a time, so that both the cells and the outputs are used a whole cache line at once. */
void copy_examples(const Schema *schema, Bytes data, size_t count, const Cell *cells, Output *outputs) {
    const size_t width = schema->count;
    for (size_t first = 0; first < count; first += 16)
        for (size_t column = 0, last = first + 16 < count ? first + 16 : count; column < width; column++) {
            const Wanted *wanted = &schema->wanted[column];
            Output *output = &outputs[column];
            uint8_t *values = output->values;
            if (!output->others && wanted->kind == FLOAT)
                for (size_t row = first; row < last; row++) memcpy(values + 4 * row, &cells[row * width + column], 4);
            else if (!output->others)
                for (size_t row = first; row < last; row++) memcpy(values + 8 * row, &cells[row * width + column], 8);
            else
                for (size_t row = first; row < last; row++) {
                    const Cell *cell = &cells[row * width + column];
                    if (output->counts) output->counts[row] = cell->count;
                    if (cell->count) copy_cell(*cell, wanted, data, output);
                }
        }
}
