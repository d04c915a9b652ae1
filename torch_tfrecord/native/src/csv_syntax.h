/* CSV's rules for delimiters, quotes and escapes: where a cell ends, and where a row does. */
#ifndef TORCH_TFRECORD_CSV_SYNTAX_H
#define TORCH_TFRECORD_CSV_SYNTAX_H

#include "core.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define NO_MARK (-1) /* equals no byte. As the delimiter, it lets any run of blanks separate cells. */

/* native/codes.py declares the same fields, with their meanings. */
typedef struct {
    int delimiter, quote, escape;
    int short_rows, keep_bare;
    int width, strict;
} Syntax;

/* csv_rows.c: splits rows, with the arguments and the result of the functions of framing.c. */
Split split_csv(Bytes data, Row *rows, size_t room, size_t limit, bool final, const Syntax *syntax);

static inline bool ends_line(uint8_t byte) { return byte == '\n' || byte == '\r'; }

static inline bool is_blank(uint8_t byte, int delimiter) { return (byte == ' ' || byte == '\t') && byte != delimiter; }

static inline const uint8_t *skip_blanks(const uint8_t *at, const uint8_t *end, int delimiter) {
    while (at < end && is_blank(*at, delimiter)) at++;
    return at;
}

static inline Bytes trimmed(Bytes text, int delimiter) {
    text.at = skip_blanks(text.at, text.end, delimiter);
    while (text.end > text.at && is_blank(text.end[-1], delimiter)) text.end--;
    return text;
}

static inline bool separates(const Syntax *syntax, uint8_t byte) {
    return syntax->delimiter == NO_MARK ? is_blank(byte, NO_MARK) : byte == syntax->delimiter;
}

/* Sets the top bit of the lowest byte of `word` that equals `byte`, and of no lower one. */
static inline uint64_t matches(uint64_t word, uint8_t byte) {
    uint64_t zeroed = word ^ EACH_BYTE * byte;
    return (zeroed - EACH_BYTE) & ~zeroed & TOP_BITS;
}

/* A byte to search for. A mark that is not in use repeats another of the search. */
static inline uint8_t mark_or(int mark, int other) { return (uint8_t)(mark == NO_MARK ? other : mark); }

/* The first of any of four bytes, or `end`. */
static inline const uint8_t *find_any(const uint8_t *at, const uint8_t *end, uint8_t a, uint8_t b, uint8_t c,
                                      uint8_t d) {
#ifdef __SSE2__
    for (; end - at >= 16; at += 16) {
        __m128i block = _mm_loadu_si128((const __m128i *)at);
#define EQUAL(byte) _mm_cmpeq_epi8(block, _mm_set1_epi8((char)(byte)))
        int found = _mm_movemask_epi8(_mm_or_si128(_mm_or_si128(EQUAL(a), EQUAL(b)), _mm_or_si128(EQUAL(c), EQUAL(d))));
#undef EQUAL
        if (found) return at + lowest_bit((uint64_t)found);
    }
#endif
    for (; end - at >= 8; at += 8) {
        uint64_t word = load64(at), found = matches(word, a) | matches(word, b) | matches(word, c) | matches(word, d);
        if (found) return at + lowest_bit(found) / 8;
    }
    while (at < end && *at != a && *at != b && *at != c && *at != d) at++;
    return at;
}

typedef struct {
    Bytes text;   /* without its quotes, or else without the blanks around it */
    bool quoted;
    bool escaped; /* it holds a doubled quote or an escape, so it is not yet its value */
    bool open;    /* the data ends inside its quotes */
    bool last;    /* no delimiter follows it */
} Cell;

/* Passes over an escape, and over the next byte if that is a mark. Before any other byte it is text, as in \N. */
static inline const uint8_t *after_escape(const Syntax *syntax, const uint8_t *at, const uint8_t *end, Cell *cell) {
    if (++at == end) return at;
    bool is_mark = *at == syntax->quote || *at == syntax->escape || separates(syntax, *at) || ends_line(*at);
    cell->escaped |= is_mark;
    return at + is_mark;
}

static inline const uint8_t *closing_quote(const Syntax *syntax, const uint8_t *at, const uint8_t *end, Cell *cell) {
    const uint8_t quote = (uint8_t)syntax->quote, escape = mark_or(syntax->escape, quote);
    while ((at = find_any(at, end, quote, quote, escape, escape)) < end) {
        if (*at != quote) {
            at = after_escape(syntax, at, end, cell);
        } else if (end - at > 1 && at[1] == quote) {
            cell->escaped = true;
            at += 2;
        } else {
            break;
        }
    }
    return at;
}

static inline const uint8_t *bare_end(const Syntax *syntax, const uint8_t *at, const uint8_t *end, Cell *cell) {
    for (;; at = after_escape(syntax, at, end, cell)) {
        if (syntax->delimiter == NO_MARK)
            while (at < end && !is_blank(*at, NO_MARK) && !ends_line(*at) && *at != syntax->escape) at++;
        else
            at = find_any(at, end, (uint8_t)syntax->delimiter, '\n', '\r', mark_or(syntax->escape, '\n'));
        if (at == end || *at != syntax->escape) return at;
    }
}

/* Takes a cell and its delimiter from `rest`. After a row's last cell, `rest` is empty or starts with a line end,
   unless text follows a closing quote. A quote inside a bare cell is text. */
static inline Cell next_cell(const Syntax *syntax, Bytes *rest) {
    const uint8_t *at = skip_blanks(rest->at, rest->end, syntax->delimiter), *end = rest->end, *after;
    Cell cell = {.quoted = at < end && *at == syntax->quote};
    if (cell.quoted) {
        after = closing_quote(syntax, at + 1, end, &cell);
        cell.text = (Bytes){at + 1, after};
        cell.open = after == end;
        after += !cell.open;
    } else {
        after = bare_end(syntax, at, end, &cell);
        cell.text = syntax->delimiter == NO_MARK ? (Bytes){at, after} : trimmed((Bytes){at, after}, syntax->delimiter);
    }
    rest->at = skip_blanks(after, end, syntax->delimiter);
    if (syntax->delimiter == NO_MARK) {
        cell.last = rest->at == after || rest->at == end || ends_line(*rest->at);
    } else {
        cell.last = rest->at == end || *rest->at != syntax->delimiter;
        rest->at += !cell.last;
    }
    return cell;
}

#endif
