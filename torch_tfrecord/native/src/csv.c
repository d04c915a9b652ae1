#include "csv.h"

static inline Bytes trimmed(Bytes text, uint8_t delimiter) {
    text.at = skip_blanks(text.at, text.end, delimiter);
    while (text.end > text.at && is_blank(text.end[-1], delimiter)) text.end--;
    return text;
}

static bool is_listed(Bytes text, Bytes list) {
    for (const uint8_t *end; (end = memchr(list.at, 0, size_of(list))); list.at = end + 1)
        if ((size_t)(end - list.at) == size_of(text) && memcmp(list.at, text.at, size_of(text)) == 0) return true;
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
    if (!parse_float(text, decimal, type == AS_FLOAT32, &real))
        return type == AS_PROBE && (is_word(text, "true") || is_word(text, "false")) ? CELL_BOOL : CELL_BAD;
    if (type == AS_FLOAT32) {
        float single = (float)real;
        memcpy(out, &single, 4);
        return CELL_FINE;
    }
    memcpy(out, &real, 8);
    if (type == AS_PROBE && is_digits(text)) return parse_int64(text, &whole) ? CELL_WHOLE : CELL_HUGE;
    return CELL_FINE;
}

static inline CellState parse_cell(const Dialect *dialect, Bytes text, bool quoted, CellType type, Bytes data,
                                   uint8_t *out) {
    if (quoted && type != AS_TEXT) text = trimmed(text, 0);
    if (text.at == text.end || (size_of(dialect->always) && is_listed(text, dialect->always))) return CELL_MISSING;
    if (type == AS_TEXT) {
        Span span = {text.at - data.at, (int64_t)size_of(text)};
        memcpy(out, &span, sizeof span);
        return quoted && memchr(text.at, '"', size_of(text)) ? CELL_ESCAPED : CELL_FINE;
    }
    CellState state = parse_number(text, type, dialect->decimal, out);
    return state == CELL_BAD && is_listed(text, dialect->usual) ? CELL_MISSING : state;
}

/* `columns` has a zeroed buffer for each field, and `states` has `count` zeroed bytes for each field. Empty
   fields past the last one are allowed: some programs end every row with a delimiter. */
RowOutcome parse_rows(const Dialect *dialect, Bytes data, const Row *rows, size_t count, uint8_t **columns,
                      uint8_t *states) {
    const uint8_t delimiter = dialect->delimiter;
    const size_t width = size_of(dialect->types);
    for (size_t row = 0; row < count; row++) {
        Bytes rest = record_of(data.at, &rows[row]);
        size_t field = 0;
        bool too_many = false;
        for (;; rest.at++) {
            Bytes text = {skip_blanks(rest.at, rest.end, delimiter), NULL};
            bool quoted = text.at < rest.end && *text.at == '"';
            if (quoted) {
                text.end = closing_quote(++text.at, rest.end);
                if (!text.end) return (RowOutcome){BAD_QUOTE, row, 0};
                rest.at = skip_blanks(text.end + 1, rest.end, delimiter);
                if (rest.at < rest.end && *rest.at != delimiter) return (RowOutcome){BAD_QUOTE, row, 0};
            } else {
                while (rest.at < rest.end && *rest.at != delimiter) rest.at++;
                text.end = rest.at;
                text = trimmed(text, delimiter);
            }
            if (field >= width) {
                too_many |= text.at < text.end;
            } else if (dialect->types.at[field] != AS_NOTHING) {
                CellType type = (CellType)dialect->types.at[field];
                uint8_t *out = columns[field] + row * cell_bytes(type);
                states[field * count + row] = (uint8_t)parse_cell(dialect, text, quoted, type, data, out);
            }
            field++;
            if (rest.at == rest.end) break;
        }
        if (field < width || too_many) return (RowOutcome){FIELD_COUNT, row, field};
    }
    return (RowOutcome){FINE, 0, 0};
}
