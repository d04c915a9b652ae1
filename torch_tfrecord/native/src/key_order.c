/* Learning an order of keys, and the portable search for each key. key_order.h explains the idea. */
#include "key_order.h"

#include "expected_key.h"

#define FEWEST_KEYS 3

/* The entries of a record's first field, if those are its features. Otherwise none. */
static inline Bytes map_of(Bytes record) {
    Bytes none = {record.at, record.at};
    Field field;
    if (size_of(record) > INT32_MAX) return none;
    return read_field(&record, &field, 0) && field.tag == TAG(1, DELIMITED) ? field.body : none;
}

typedef struct {
    Bytes body, name, feature;
} Entry;

/* Takes an entry of any size from `map`, if it is a key and then one value. */
static inline bool read_entry(Bytes *map, Entry *entry) {
    Field whole, key;
    if (!read_field(map, &whole, 1) || whole.tag != TAG(1, DELIMITED)) return false;
    Bytes rest = whole.body;
    if (!read_field(&rest, &key, 2) || key.tag != TAG(1, DELIMITED) || !unwrap(&rest, TAG(2, DELIMITED))) return false;
    *entry = (Entry){whole.body, key.body, rest};
    return true;
}

static inline bool same_name(Bytes one, Bytes other) {
    return size_of(one) == size_of(other) && memcmp(one.at, other.at, size_of(one)) == 0;
}

/* Whether two records have the same first few keys. If they do not, learning their order would not pay. */
static bool start_alike(Bytes one, Bytes other) {
    Entry first, second;
    for (int i = 0; i < 3 && read_entry(&one, &first); i++)
        if (!read_entry(&other, &second) || !same_name(first.name, second.name)) return false;
    return true;
}

static void expect(ExpectedKey *key, Bytes name, const Wanted *wanted, Kind kind) {
    const uint8_t size = (uint8_t)size_of(name);
    const uint8_t before[] = {TAG(1, DELIMITED), size + 8, TAG(1, DELIMITED), size};
    const uint8_t after[] = {TAG(2, DELIMITED), 4, TAG(kind, DELIMITED), 2, TAG(1, DELIMITED), 0};
    key->name = name;
    key->wanted = wanted;
    key->is_number = wanted && kind != BYTES;
    memset(key->base, 0, sizeof key->base);
    memcpy(key->base, before, 4);
    for (size_t i = 0; i < size; i += 8) memcpy(key->base + 4 + i, name.at + i, 8); /* whole words are quicker */
    memcpy(key->base + 4 + size, after, 6);
    memset(key->step, 0, sizeof key->step);
    key->step[1] = key->step[size + 5] = key->step[size + 7] = key->step[size + 9] = 1;
}

static bool make_room(KeyOrder *order) {
    if (order->count < order->room) return true;
    size_t room = 2 * order->room + 64;
    ExpectedKey *keys = realloc(order->keys, room * sizeof *keys);
    if (!keys) return false;
    order->keys = keys;
    order->room = room;
    return true;
}

/* Learns the keys of `map`, up to the first that only the general parser can deal with. */
static void learn(KeyOrder *order, const Schema *schema, Bytes map) {
    for (Entry entry; read_entry(&map, &entry) && size_of(entry.name) <= LONGEST_KEY && make_room(order);) {
        const Wanted *wanted = look_up(schema, entry.name, padded_ends(entry.name), false);
        if (wanted ? wanted->kind == UNSET : schema->strict) return;
        Kind stored = size_of(entry.feature) ? (Kind)(*entry.feature.at >> 3 & 3) : UNSET; /* only a guess */
        expect(&order->keys[order->count++], entry.name, wanted, wanted ? wanted->kind : stored);
    }
}

/* A prefix as words that fit in registers. The head and the tail cover a key of up to six bytes. */
typedef struct {
    const uint8_t *base;
    size_t size;
    uint64_t head, head_step, tail, tail_step;
} Prefix;

static inline Prefix prefix_of(const ExpectedKey *key) {
    const size_t size = prefix_size(key);
    return (Prefix){key->base, size, load64(key->base), load64(key->step), load64(key->base + size - 8),
                    load64(key->step + size - 8)};
}

/* Whether `map` starts with a short entry that has this prefix, and a run of `run` bytes. */
ALWAYS_INLINE bool starts_with(Bytes map, Prefix prefix, ptrdiff_t run, uint64_t tail_mask) {
    const uint64_t head = prefix.head + (uint64_t)run * prefix.head_step;
    const uint64_t tail = prefix.tail + (uint64_t)run * prefix.tail_step;
    if (UNLIKELY(map.end - map.at < (ptrdiff_t)prefix.size + run) || UNLIKELY(load64(map.at) != head)) return false;
    if (UNLIKELY((load64(map.at + prefix.size - 8) ^ tail) & tail_mask)) return false;
    if (prefix.size <= 16) return true;
    /* The rest of the key. Its last word ends where the key does, since the lengths after that vary. */
    for (size_t at = 8; at + 14 < prefix.size; at += 8)
        if (UNLIKELY(load64(map.at + at) != load64(prefix.base + at))) return false;
    return load64(map.at + prefix.size - 14) == load64(prefix.base + prefix.size - 14);
}

/* Takes the key's entry from one record, whatever its size and its value. */
static bool take_any(const ExpectedKey *key, Group *group, size_t row) {
    Bytes rest = group->maps[row];
    Entry entry;
    if (!read_entry(&rest, &entry) || !same_name(entry.name, key->name)) return false;
    if (key->wanted) note_entry(row_of(group->found, row, group->width), key->wanted, entry.body, entry.feature, 1);
    group->maps[row] = rest;
    return true;
}

/* This and the next are the portable `avx2_take_key`. */
ALWAYS_INLINE RowSet take_numbers(const ExpectedKey *key, Group *group, Kind kind) {
    const Prefix prefix = prefix_of(key);
    const size_t size = prefix.size, width = group->width;
    uint64_t *const numbers = group->found.numbers + key->wanted->column * group->found.stride;
    uint8_t *form = group->found.forms + key->wanted->column;
    RowSet left = 0;
    for (size_t row = 0; row < ORDER_ROWS; row++, form += width) {
        const Bytes map = group->maps[row];
        const size_t run = kind == FLOAT ? 4 : map.at[1] + 2 - size;
        if (UNLIKELY(run > 8) || !starts_with(map, prefix, (ptrdiff_t)run, UINT64_MAX) ||
            UNLIKELY(!is_one_number(load64(map.at + size), run, kind))) {
            left |= 1u << row;
            continue;
        }
        numbers[row] = load64(map.at + size);
        *form = NUMBER;
        group->maps[row].at = map.at + size + run;
    }
    return left;
}

/* Empty lists come at random, so there is no branch on them. */
static RowSet take_runs(const ExpectedKey *key, Group *group) {
    const Prefix prefix = prefix_of(key);
    const ptrdiff_t size = (ptrdiff_t)prefix.size, shortest = shortest_run(key);
    RowSet left = 0;
    for (size_t row = 0; row < ORDER_ROWS; row++) {
        const Bytes map = group->maps[row];
        const ptrdiff_t run = map.at[1] + 2 - size;
        const uint64_t if_filled = (uint64_t)(run < 0) - 1;
        if (UNLIKELY(map.at[1] >= 128) || UNLIKELY(run < shortest) || UNLIKELY(run == -1) ||
            !starts_with(map, prefix, run, UINT64_MAX >> 16 | if_filled)) {
            left |= 1u << row;
            continue;
        }
        const uint8_t *end = group->maps[row].at = map.at + size + run;
        if (key->wanted)
            note(row_of(group->found, row, group->width), key->wanted->column, RUN,
                 (Bytes){end - ((uint64_t)run & if_filled), end});
    }
    return left;
}

NEVER_INLINE RowSet take_portably(const ExpectedKey *key, Group *group) {
    if (!key->is_number) return take_runs(key, group);
    return key->wanted->kind == FLOAT ? take_numbers(key, group, FLOAT) : take_numbers(key, group, INT64);
}

/* Returns how many records lack the key. */
static size_t take_key(ExpectedKey *key, Group *group) {
    RowSet left;
    if (!avx2_take_key(key, group, &left)) left = take_portably(key, group);
    size_t unusual = 0, missed = 0;
    for (; left; left &= left - 1) {
        if (take_any(key, group, (size_t)lowest_bit(left)))
            unusual++;
        else
            missed++;
    }
    if (unusual >= ORDER_ROWS / 2) key->is_number = false;
    return missed;
}

/* Takes each key in turn, unless most records lack them. Prefetches the `later` records a few at a time, so that they
   arrive while it works. */
static void take_keys(KeyOrder *order, Group *group, const uint8_t *data, const Row *later, size_t later_count) {
    size_t missed = 0, fetched = 0;
    for (size_t done = 0; done < order->count && missed <= (done + 2) * ORDER_ROWS / 2; done++) {
        for (; fetched * order->count < later_count * (done + 1); fetched++)
            prefetch_record(record_of(data, &later[fetched]));
        missed += take_key(&order->keys[done], group);
    }
}

/* It learns again from another record, after a pause that grows with each failure in a row. */
static void give_up_for_now(KeyOrder *order) {
    order->count = 0;
    order->pause = order->last_pause = 4 * order->last_pause + 3;
}

bool key_order_predict(KeyOrder *order, const Schema *schema, Bytes data, const Row *rows, size_t count, Found found,
                       const uint8_t *known[ORDER_ROWS]) {
    if (count < ORDER_ROWS) return false;
    if (order->pause) {
        order->pause--;
        return false;
    }
    if (!order->count && !start_alike(map_of(record_of(data.at, rows)), map_of(record_of(data.at, rows + 1))))
        return false;
    Group group = {.found = found, .width = schema->count};
    for (size_t row = 0; row < ORDER_ROWS; row++) {
        Bytes record = record_of(data.at, &rows[row]);
        if (data.end - record.end < OVERREAD) return false;
        if (!order->count) prefetch_record(record);
        group.maps[row] = map_of(record);
    }
    if (!order->count) learn(order, schema, group.maps[0]);
    if (order->count < FEWEST_KEYS) { /* the general parser prefetches more evenly, which then matters more */
        give_up_for_now(order);
        return false;
    }
    take_keys(order, &group, data.at, rows + ORDER_ROWS, count < 2 * ORDER_ROWS ? count - ORDER_ROWS : ORDER_ROWS);
    size_t finished = 0;
    for (size_t row = 0; row < ORDER_ROWS; row++) {
        known[row] = group.maps[row].at;
        finished += group.maps[row].at == group.maps[row].end;
    }
    if (finished >= ORDER_ROWS / 2) {
        order->last_pause = 0;
    } else {
        give_up_for_now(order);
    }
    return true;
}

void key_order_free(KeyOrder *order) { free(order->keys); }
