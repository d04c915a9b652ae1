/* Follows protobuf's rules, not TensorFlow's: repeated runs and lists are joined, the last kind and the last
   entry of a key win, and unknown fields are skipped. Features that nobody asked for are not looked into. */
#include "example.h"

#include "wire.h"

static inline size_t hash_name(Bytes name) {
    uint64_t hash = size_of(name), word = 0;
    if (size_of(name) >= 8) {
        for (; size_of(name) > 8; name.at += 8) hash = (hash ^ hash >> 32 ^ load64(name.at)) * 0x9e3779b97f4a7c15u;
        word = load64(name.end - 8);
    } else {
        while (name.at < name.end) word = word << 8 | *name.at++;
    }
    hash = (hash ^ word) * 0x9e3779b97f4a7c15u;
    return (size_t)((hash ^ hash >> 32) * 0x9e3779b97f4a7c15u >> 32);
}

bool schema_index(Schema *schema) {
    size_t size = 8;
    while (size < 8 * schema->count) size *= 2;
    schema->mask = size - 1;
    schema->buckets = calloc(size, sizeof(uint32_t));
    if (!schema->buckets) return false;
    schema->reads_lists = schema->strict;
    for (size_t i = 0; i < schema->count; i++) {
        size_t bucket = hash_name(schema->wanted[i].name) & schema->mask;
        while (schema->buckets[bucket]) bucket = (bucket + 1) & schema->mask;
        schema->buckets[bucket] = (uint32_t)i + 1;
        schema->reads_lists |= schema->wanted[i].in_lists;
    }
    return true;
}

static inline ptrdiff_t look_up(const Schema *schema, Bytes name, bool in_lists) {
    for (size_t bucket = hash_name(name);; bucket++) {
        uint32_t entry = schema->buckets[bucket & schema->mask];
        if (!entry) return -1;
        const Wanted *wanted = &schema->wanted[entry - 1];
        if (wanted->in_lists == in_lists && size_of(wanted->name) == size_of(name) &&
            memcmp(wanted->name.at, name.at, size_of(name)) == 0)
            return entry - 1;
    }
}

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

static inline Bytes bytes_of(const Cell *cell) { return (Bytes){cell->at, cell->at + cell->size}; }

static inline Status count_context(Cell *cell, Kind kind, Output *output) {
    Tally tally = {0};
    if (!tally_entry(bytes_of(cell), &tally)) return MALFORMED;
    if (tally.kind != UNSET && tally.kind != kind) return WRONG_KIND;
    if (tally.runs == 1) *cell = (Cell){.at = tally.last.body.at, .size = (uint32_t)size_of(tally.last.body), .direct = 1};
    cell->count = (uint32_t)tally.count;
    output->total += tally.count;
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

static inline bool find_entries(const Schema *schema, Bytes map, bool in_lists, Cell *cells, bool *unknown_key) {
    for (Field entry, field; map.at < map.end;) {
        if (!read_field(&map, &entry, 1)) return false;
        if (entry.tag != TAG(1, DELIMITED)) continue;
        Bytes rest = entry.body, key = {rest.at, rest.at};
        while (rest.at < rest.end) {
            if (!read_field(&rest, &field, 2)) return false;
            if (field.tag == TAG(1, DELIMITED)) key = field.body;
        }
        ptrdiff_t column = look_up(schema, key, in_lists);
        if (column >= 0)
            cells[column] = (Cell){.at = entry.body.at, .size = (uint32_t)size_of(entry.body)};
        else
            *unknown_key = true;
    }
    return true;
}

static Status find_cells(const Schema *schema, Bytes record, Cell *cells) {
    bool is_example = record.at == record.end, unknown_key = false;
    if (size_of(record) > INT32_MAX) return MALFORMED;
    for (Field field; record.at < record.end;) {
        if (!read_field(&record, &field, 0)) return MALFORMED;
        bool in_lists = field.tag == TAG(2, DELIMITED);
        if (!in_lists && field.tag != TAG(1, DELIMITED)) continue;
        is_example = true;
        if (in_lists && !schema->reads_lists) continue;
        if (!find_entries(schema, field.body, in_lists, cells, &unknown_key)) return MALFORMED;
    }
    return !is_example ? FOREIGN : unknown_key && schema->strict ? UNKNOWN_KEY : FINE;
}

Outcome count_examples(const Schema *schema, Bytes data, const Row *rows, size_t count, Cell *cells, Output *outputs) {
    for (size_t row = 0; row < count; row++) {
        Cell *own = cells + row * schema->count;
        memset(own, 0, schema->count * sizeof(Cell));
        Status status = find_cells(schema, record_of(data.at, &rows[row]), own);
        if (status != FINE) return (Outcome){status, row, 0};
        for (size_t column = 0; column < schema->count; column++) {
            const Wanted *wanted = &schema->wanted[column];
            Output *output = &outputs[column];
            if (own[column].at)
                status = wanted->in_lists ? walk_steps(&own[column], wanted->kind, output, NULL)
                                          : count_context(&own[column], wanted->kind, output);
            if (status != FINE) return (Outcome){status, row, column};
            output->uneven |= own[column].count != cells[column].count;
        }
    }
    return (Outcome){FINE, 0, 0};
}

void copy_examples(const Schema *schema, Bytes data, size_t count, const Cell *cells, Output *outputs) {
    for (size_t row = 0; row < count; row++)
        for (size_t column = 0; column < schema->count; column++) {
            Cell cell = *cells++;
            Kind kind = schema->wanted[column].kind;
            Output *output = &outputs[column];
            if (output->counts) output->counts[row] = cell.count;
            if (!cell.count) continue;
            if (cell.direct) {
                output->values = copy_run(bytes_of(&cell), kind, data, output->values);
            } else if (schema->wanted[column].in_lists) {
                walk_steps(&cell, kind, output, &data);
            } else {
                Tally tally = {0};
                Bytes entry = bytes_of(&cell), value;
                tally_entry(entry, &tally);
                while (next_value(&entry, &value)) copy_feature(value, &tally, data, output);
            }
        }
}
