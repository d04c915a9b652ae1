/* Parsing CSV cells into typed columns, one row at a time. csv_avx2.c does the same faster for simple rows. */
#include "csv.h"

#include <math.h>

static bool is_listed(Bytes text, Bytes list) {
    for (const uint8_t *end; (end = memchr(list.at, 0, size_of(list))); list.at = end + 1)
        if ((size_t)(end - list.at) == size_of(text) && memcmp(list.at, text.at, size_of(text)) == 0) return true;
    return false;
}

/* Whether the cell is a finite number that equals a listed one. Doubles cannot tell large integers apart. */
static bool equals_listed(Bytes text, Bytes list, uint8_t decimal) {
    double value, listed;
    int64_t whole, listed_whole;
    if (!parse_float(text, decimal, false, &value) || !isfinite(value)) return false;
    for (const uint8_t *end; (end = memchr(list.at, 0, size_of(list))); list.at = end + 1) {
        Bytes entry = {list.at, end};
        if (!parse_float(entry, decimal, false, &listed) || listed != value) continue;
        if (!parse_int64(text, &whole) || !parse_int64(entry, &listed_whole) || whole == listed_whole) return true;
    }
    return false;
}

static bool is_digits(Bytes text) {
    if (*text.at == '+' || *text.at == '-') text.at++;
    while (text.at < text.end && *text.at >= '0' && *text.at <= '9') text.at++;
    return text.at == text.end;
}

static inline CellState parse_number(Bytes text, CellType type, uint8_t decimal, uint8_t *out) {
    int64_t whole;
    double real;
    if (type == AS_INT64 || type == AS_BOOL) {
        if (!parse_int64(text, &whole)) {
            whole = is_word(text, "true");
            if (type != AS_BOOL || !(whole || is_word(text, "false"))) return CELL_BAD;
        }
        memcpy(out, &whole, 8);
        return CELL_FINE;
    }
    if (!parse_float(text, decimal, type == AS_FLOAT32, &real)) {
        real = is_word(text, "true");
        if (!real && !is_word(text, "false")) return CELL_BAD;
        if (type == AS_PROBE) return CELL_BOOL;
    }
    /* An infinity that is not spelled out is an overflow. */
    if (isinf(real) && (text.end[-1] | 0x20) != 'f' && (text.end[-1] | 0x20) != 'y' &&
        !(type == AS_PROBE && is_digits(text)))
        return CELL_BAD;
    if (type == AS_FLOAT32) {
        float single = (float)real;
        memcpy(out, &single, 4);
        return CELL_FINE;
    }
    memcpy(out, &real, 8);
    if (type != AS_PROBE || !is_digits(text)) return CELL_FINE;
    if (!parse_int64(text, &whole)) return CELL_HUGE;
    return CELL_WHOLE;
}

static inline bool is_padded(Bytes text) {
    int64_t whole;
    return *text.at == '0' && size_of(text) > 1 && parse_int64(text, &whole);
}

static inline CellState parse_cell(const Parse *parse, const Cell *cell, CellType type, uint8_t *out) {
    const Dialect *dialect = parse->dialect;
    Bytes text = cell->quoted && type != AS_TEXT ? trimmed(cell->text, NO_MARK) : cell->text;
    if (text.at == text.end || (size_of(dialect->always) && is_listed(text, dialect->always))) return CELL_MISSING;
    if (type == AS_TEXT) {
        Span span = {text.at - parse->data.at, (int64_t)size_of(text)};
        memcpy(out, &span, sizeof span);
        return !cell->escaped ? CELL_FINE : cell->quoted ? CELL_ESCAPED : CELL_ESCAPED_BARE;
    }
    if (parse->lists_numbers && equals_listed(text, dialect->always, dialect->decimal)) return CELL_MISSING;
    CellState state = parse_number(text, type, dialect->decimal, out);
    if (state != CELL_BAD && (type == AS_PROBE || dialect->syntax.strict) && is_padded(text)) return CELL_PADDED;
    return state == CELL_BAD && is_listed(text, dialect->usual) ? CELL_MISSING : state;
}

void store_cell(const Parse *parse, const Cell *cell, size_t field, size_t row) {
    CellType type = (CellType)parse->dialect->types.at[field];
    if (type == AS_NOTHING) return;
    uint8_t *out = parse->columns[field] + row * cell_bytes(type);
    parse->states[field * parse->count + row] = (uint8_t)parse_cell(parse, cell, type, out);
}

/* Reads a cell of up to seven digits and marks, after perhaps a minus, without a branch on any digit.
   Returns its size, or 0 for any other cell. Nine bytes may be looked at. */
static inline size_t short_number(Bytes rest, CellType type, uint8_t delimiter, uint8_t decimal, uint8_t *out) {
    static const float powers[] = {1e0f, 1e1f, 1e2f, 1e3f, 1e4f, 1e5f, 1e6f, 1e7f};
    size_t negative = *rest.at == '-', left = size_of(rest) - negative;
    uint64_t word = load64(rest.at + negative), last = 1ull << 63;
    uint64_t delimiters = matches(word, delimiter);
    if (!delimiters && left > 7) return 0;
    size_t size = (size_t)lowest_bit(delimiters | last) / 8;
    size_t whole = (size_t)lowest_bit(matches(word, decimal) | last) / 8;
    size = size < left ? size : left;
    whole = whole < size ? whole : size;
    size_t count = size - (whole < size);
    if (!count || (type == AS_INT64 && whole < size)) return 0;
    uint64_t before = first_bytes(UINT64_MAX, whole);
    uint64_t digits = (((word & before) | (word >> 8 & ~before)) ^ '0' * EACH_BYTE) << 8 * (8 - count);
    if ((digits | (digits + 0x76 * EACH_BYTE)) & TOP_BITS) return 0;
    digits = (digits * 10 + (digits >> 8)) & 0x00ff00ff00ff00ffu;
    digits = (digits * 100 + (digits >> 16)) & 0x0000ffff0000ffffu;
    int32_t number = (int32_t)((digits * 10000 + (digits >> 32)) & 0xffffffu), sign = 1 - 2 * (int32_t)negative;
    /* Seven digits and their power of ten are exact even as floats, so the division rounds correctly. */
    if (type == AS_INT64) {
        int64_t value = sign * number;
        memcpy(out, &value, 8);
    } else if (type == AS_FLOAT32) {
        float value = (float)number / powers[count - whole] * (float)sign;
        memcpy(out, &value, 4);
    } else {
        double value = (double)number / powers[count - whole] * sign;
        memcpy(out, &value, 8);
    }
    return negative + size;
}

static bool lists_numbers(const Dialect *dialect) {
    Bytes list = dialect->always;
    double value;
    for (const uint8_t *end; (end = memchr(list.at, 0, size_of(list))); list.at = end + 1)
        if (parse_float((Bytes){list.at, end}, dialect->decimal, false, &value) && isfinite(value)) return true;
    return false;
}

static inline bool may_be_in_a_number(int mark, uint8_t decimal) {
    return mark == decimal || mark == '-' || (mark >= '0' && mark <= '9');
}

/* Whether the short cuts for numbers may be used: none spells "missing", and no mark could pass for part of one. */
static bool is_plain(const Parse *parse) {
    const Syntax *syntax = &parse->dialect->syntax;
    uint8_t decimal = parse->dialect->decimal;
    return !parse->lists_numbers && (decimal == '.' || decimal == ',') && syntax->delimiter != NO_MARK &&
           !may_be_in_a_number(syntax->delimiter, decimal) && !may_be_in_a_number(syntax->quote, decimal) &&
           !may_be_in_a_number(syntax->escape, decimal);
}

/* Empty fields past the last one are allowed: some programs end every row with a delimiter. */
static inline RowOutcome parse_row(const Parse *parse, size_t row, bool plain) {
    const Syntax syntax = parse->dialect->syntax;
    const uint8_t decimal = parse->dialect->decimal, *types = parse->dialect->types.at, *data_end = parse->data.end;
    const size_t width = size_of(parse->dialect->types);
    Bytes rest = record_of(parse->data.at, &parse->rows[row]);
    size_t field = 0;
    bool too_many = false;
    for (bool last = false; !last; field++) {
        CellType type = field < width ? (CellType)types[field] : AS_NOTHING;
        if (plain && type >= AS_INT64 && type <= AS_FLOAT64 && rest.at < rest.end && data_end - rest.at >= 9 &&
            !(syntax.strict && rest.at[0] == '0' && rest.at[1] >= '0' && rest.at[1] <= '9')) {
            uint8_t *out = parse->columns[field] + row * cell_bytes(type);
            size_t size = short_number(rest, type, (uint8_t)syntax.delimiter, decimal, out);
            if (size) {
                last = size == size_of(rest);
                rest.at += size + !last;
                continue;
            }
        }
        Cell cell = next_cell(&syntax, &rest);
        last = cell.last;
        if (cell.open || (last && rest.at < rest.end)) return (RowOutcome){BAD_QUOTE, row, 0};
        if (field < width)
            store_cell(parse, &cell, field, row);
        else
            too_many |= size_of(cell.text) > 0;
    }
    if (too_many || (field < width && !syntax.short_rows)) return (RowOutcome){FIELD_COUNT, row, field};
    for (; field < width; field++) store_cell(parse, &(Cell){.text = rest}, field, row);
    return (RowOutcome){FINE, 0, 0};
}

RowOutcome parse_rows(Parse *parse) {
    parse->lists_numbers = lists_numbers(parse->dialect);
    const bool plain = is_plain(parse);
    for (size_t row = 0; row < parse->count;) {
        if (plain) row += avx2_parse_rows(parse, row);
        for (size_t stop = row + AVX2_ROWS; row < stop && row < parse->count; row++) {
            prefetch_row(parse, row + AVX2_ROWS);
            RowOutcome outcome = parse_row(parse, row, plain);
            if (outcome.status != FINE) return outcome;
        }
    }
    return (RowOutcome){FINE, 0, 0};
}
