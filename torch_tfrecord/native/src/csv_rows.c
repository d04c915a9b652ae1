/* Finding where CSV rows end, and noticing quotes that may have joined several. */
#include "csv_syntax.h"

static inline const uint8_t *line_end(Bytes text) { return find_any(text.at, text.end, '\n', '\n', '\r', '\r'); }

/* The fields of a row's lines, as they would be if the quotes that run over line ends were text. */
typedef struct {
    int64_t fields, used; /* of this line: all, and those up to the last that is not empty */
    int64_t lines, rows;  /* so far: those that are not empty, and those that could be rows */
    bool is_first_a_row;
} LineCounts;

static inline void add_field(LineCounts *counts, bool is_filled) {
    counts->fields++;
    if (is_filled) counts->used = counts->fields;
}

/* Returns whether the line could be a row. */
static bool end_line(const Syntax *syntax, LineCounts *counts) {
    bool is_row =
        counts->used && counts->used <= syntax->width && (syntax->short_rows || counts->fields >= syntax->width);
    if (!counts->lines) counts->is_first_a_row = is_row;
    counts->lines += counts->used > 0;
    counts->rows += is_row;
    counts->fields = counts->used = 0;
    return is_row;
}

/* Adds the fields inside a cell that runs over line ends. Returns whether it holds a delimiter. With `is_prose`, one
   that a space follows is punctuation. */
static bool add_inner_fields(const Syntax *syntax, Bytes text, bool is_prose, LineCounts *counts) {
    bool is_filled = true, is_split = false; /* the opening quote fills the first field, and the closing one the last */
    for (const uint8_t *at = text.at; at < text.end; at++) {
        if (ends_line(*at)) {
            add_field(counts, is_filled);
            end_line(syntax, counts);
            is_filled = false;
        } else if (separates(syntax, *at) && !(is_prose && at[1] == ' ')) {
            if (is_filled || syntax->delimiter != NO_MARK) add_field(counts, is_filled);
            is_filled = false;
            is_split = true;
        } else {
            is_filled |= !is_blank(*at, NO_MARK);
        }
    }
    add_field(counts, true);
    return is_split;
}

static bool has_space_after_a_delimiter(const Syntax *syntax, Bytes row) {
    while (!next_cell(syntax, &row).last)
        if (row.at < row.end && *row.at == ' ') return true;
    return false;
}

/* Whether a well-formed row's first line, its last line and most of its lines have the fields of a row each. */
static bool may_be_joined(const Syntax *syntax, Bytes row) {
    bool is_punctuation = syntax->delimiter == ',' || syntax->delimiter == ';';
    bool is_prose = is_punctuation && !has_space_after_a_delimiter(syntax, row), is_split = false;
    LineCounts counts = {0};
    Cell cell;
    do {
        cell = next_cell(syntax, &row);
        if (cell.quoted && line_end(cell.text) < cell.text.end)
            is_split |= add_inner_fields(syntax, cell.text, is_prose, &counts);
        else
            add_field(&counts, size_of(cell.text) > 0);
    } while (!cell.last);
    return end_line(syntax, &counts) && is_split && counts.is_first_a_row && 2 * counts.rows > counts.lines;
}

/* Where the row ends: at a line end outside quotes, or at the end of the data. NULL if a quoted field is
   followed by anything but a delimiter, or if `final` and it is never closed. */
NEVER_INLINE const uint8_t *marked_row_end(const Syntax *syntax, Bytes rest, bool final) {
    Cell cell;
    do cell = next_cell(syntax, &rest);
    while (!cell.last);
    return (cell.open && final) || (rest.at < rest.end && !ends_line(*rest.at)) ? NULL : rest.at;
}

static inline bool is_empty(const Syntax *syntax, Bytes row) {
    for (; row.at < row.end; row.at++)
        if (!is_blank(*row.at, syntax->delimiter) && (*row.at != syntax->delimiter || syntax->keep_bare)) return false;
    return true;
}

Split split_csv(Bytes data, Row *rows, size_t room, size_t limit, bool final, const Syntax *syntax) {
    const uint8_t quote = mark_or(syntax->quote, '\n'), escape = mark_or(syntax->escape, '\n');
    size_t count = 0, used = 0;
    while (count < room && used < size_of(data)) {
        Bytes row = {data.at + used, find_any(data.at + used, data.end, '\n', '\r', quote, escape)};
        bool is_marked = row.end < data.end && !ends_line(*row.end);
        if (is_marked && !(row.end = marked_row_end(syntax, (Bytes){row.at, data.end}, final)))
            return (Split){count, used, BAD_QUOTE};
        if (size_of(row) > limit) return (Split){count, used, TOO_LARGE};
        if (row.end == data.end && !final) break;
        if (is_marked && syntax->width > 1 && line_end(row) < row.end && may_be_joined(syntax, row))
            return (Split){count, used, JOINED};
        if (!is_empty(syntax, row))
            rows[count++] = (Row){.start = (int64_t)used, .length = (int64_t)size_of(row), .offset = (int64_t)used};
        else if (syntax->strict && syntax->delimiter != NO_MARK && memchr(row.at, syntax->delimiter, size_of(row)))
            return (Split){count, used, BARE_ROW};
        used += size_of(row) + (row.end < data.end);
    }
    return (Split){count, used, FINE};
}
