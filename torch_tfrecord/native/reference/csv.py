"""The reference for splitting CSV into rows and parsing its cells, with regular expressions."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.native import codes
from torch_tfrecord.native.codes import Syntax
from torch_tfrecord.records import LENGTH

_WHOLE = re.compile(rb"([+-]?)0*(\d+)")
_WORD = re.compile(rb"[+-]?(inf|infinity|nan)", re.IGNORECASE)
_DTYPES: dict[int, Any] = {
    codes.AS_FLOAT32: np.float32,
    codes.AS_FLOAT64: np.float64,
    codes.AS_PROBE: np.float64,
}


class _Grammar(NamedTuple):
    blanks: bytes
    separators: bytes
    field: re.Pattern[bytes]  # with the blanks around it. Groups: quoted text, the closing quote, bare text.
    escaped: re.Pattern[bytes]  # an escape and the mark that it makes text


def _one_of(marks: Iterable[int]) -> bytes:
    listed = b"".join(rb"\x%02x" % mark for mark in marks if mark != codes.NO_MARK)
    return b"[%b]" % listed if listed else b"(?!)"


@functools.cache
def _grammar(syntax: Syntax) -> _Grammar:
    blanks = bytes(byte for byte in b" \t" if byte != syntax.delimiter)
    separators = blanks if syntax.delimiter == codes.NO_MARK else bytes([syntax.delimiter])
    blank, quote, ends = _one_of(blanks), _one_of([syntax.quote]), _one_of(separators + b"\r\n")
    escaped = _one_of([syntax.escape]) + _one_of([syntax.quote, syntax.escape, *separators, *b"\r\n"])
    text = _one_of(set(range(256)) - {syntax.quote, syntax.escape, *separators, *b"\r\n"}) + b"++"  # for speed alone
    inside = _one_of(set(range(256)) - {syntax.quote, syntax.escape}) + b"++"
    quoted = b"%b((?:%b|%b|%b{2}|(?!%b).)*+)(%b)?" % (quote, inside, escaped, quote, quote, quote)
    field = b"%b*+(?:%b|((?:%b|%b|(?!%b).)*+))%b*+" % (blank, quoted, text, escaped, ends, blank)
    return _Grammar(blanks, separators, re.compile(field, re.DOTALL), re.compile(escaped))


def _fields(view: memoryview, start: int, stop: int, syntax: Syntax) -> list[re.Match[bytes]]:
    """Match the fields of the row that begins at `start`."""
    fields, pattern = [], _grammar(syntax).field
    while True:
        field = pattern.match(view, start, stop)
        assert field is not None  # the pattern matches the empty string
        fields.append(field)
        start = field.end()
        if start == stop or view[start] in b"\r\n":
            return fields
        if view[start] == syntax.delimiter:
            start += 1
        elif syntax.delimiter != codes.NO_MARK or start == field.end(2):
            return fields


def _text(field: re.Match[bytes], syntax: Syntax) -> bytes:
    if field[3] is None:
        return field[1]
    return field[3] if syntax.delimiter == codes.NO_MARK else field[3].rstrip(_grammar(syntax).blanks)


def _is_unclosed(field: re.Match[bytes]) -> bool:
    return field.start(1) >= 0 > field.start(2)


def _may_be_joined(fields: list[re.Match[bytes]], syntax: Syntax) -> bool:
    """Return whether stray quotes may have joined several rows into this one.

    That is so if its first line, its last line and most of its lines would be rows, were those quotes plain text.
    """
    is_prose = syntax.delimiter in tuple(b",;") and not any(field[0].startswith(b" ") for field in fields[1:])
    separator = _one_of(_grammar(syntax).separators) + (b"(?! )" if is_prose else b"")
    lines: list[list[bool]] = [[]]  # whether each field is filled
    is_split = False
    for field in fields:
        if not re.search(rb"[\r\n]", field[1] or b""):
            lines[-1].append(bool(_text(field, syntax)))
            continue
        is_split |= bool(re.search(separator, field[1]))
        for number, line in enumerate(re.split(rb"[\r\n]", b"x%bx" % field[1])):
            filled = [bool(piece.strip(b" \t")) for piece in re.split(separator, line)]
            lines += [[]] if number else []
            lines[-1] += filter(None, filled) if syntax.delimiter == codes.NO_MARK else filled
    least = 0 if syntax.short_rows else syntax.width
    rows = [len(line) >= least and not any(line[syntax.width :]) for line in lines if any(line)]
    return is_split and rows[0] and rows[-1] and 2 * sum(rows) > len(rows)


def split_csv(data: Any, table: Array, limit: int, final: bool, syntax: Syntax) -> tuple[int, int, int]:
    view, count, used = memoryview(data), 0, 0
    empty = _grammar(syntax).blanks + (b"" if syntax.keep_bare else _grammar(syntax).separators)
    while count < len(table) and used < len(view):
        fields = _fields(view, used, len(view), syntax)
        stop, ended = fields[-1].end(), fields[-1].end() < len(view)
        if (final and _is_unclosed(fields[-1])) or (ended and view[stop] not in b"\r\n"):
            return count, used, codes.BAD_QUOTE
        if stop - used > limit:
            return count, used, codes.TOO_LARGE
        if not ended and not final:
            break
        row = bytes(view[used:stop])
        if syntax.width > 1 and len(row.splitlines()) > 1 and _may_be_joined(fields, syntax):
            return count, used, codes.JOINED
        if row.strip(empty):
            table[count] = used, stop - used, used, 0, 0, 0, 0
            count += 1
        elif syntax.strict and row.strip(_grammar(syntax).blanks):
            return count, used, codes.BARE_ROW
        used = stop + ended
    return count, used, codes.FINE


def parse_csv(
    data: Any, table: Array, types: bytes, syntax: Syntax, decimal: int, always: bytes, usual: bytes
) -> list[bytearray]:
    view = memoryview(data)
    missing, usually_missing = {b"", *always.split(b"\0")[:-1]}, set(usual.split(b"\0")[:-1])
    numbers = [text for text in missing if _spelled(text, decimal)]
    states = np.zeros((len(types), len(table)), np.uint8)
    widths = {codes.AS_NOTHING: 0, codes.AS_TEXT: 2}
    columns = [np.zeros((len(table), widths.get(kind, 1)), _DTYPES.get(kind, np.int64)) for kind in types]
    for row, (start, length) in enumerate(table[:, : LENGTH + 1].tolist()):
        fields = _fields(view, start, start + length, syntax)
        if _is_unclosed(fields[-1]) or fields[-1].end() < start + length:
            raise ValueError(codes.BAD_QUOTE, row, 0)
        texts = [_text(field, syntax) for field in fields]
        if (len(fields) < len(types) and not syntax.short_rows) or any(texts[len(types) :]):
            raise ValueError(codes.FIELD_COUNT, row, len(fields))
        for i, (kind, text) in enumerate(zip(types, texts + [b""] * len(types), strict=False)):
            if kind == codes.AS_NOTHING:
                continue
            if kind != codes.AS_TEXT and text and fields[i][3] is None:
                text = text.strip(b" \t")
            if text in missing:
                states[i, row] = codes.CELL_MISSING
            elif kind == codes.AS_TEXT:
                columns[i][row] = max(fields[i].start(1), fields[i].start(3)), len(text)
                states[i, row] = _text_state(text, fields[i][3] is None, syntax)
            elif any(_is_same_number(text, listed, decimal) for listed in numbers):
                states[i, row] = codes.CELL_MISSING
            else:
                state, columns[i][row] = _number(text, kind, decimal)
                if (kind == codes.AS_PROBE or syntax.strict) and re.match(rb"0\d", text) and _int64(text) is not None:
                    state = codes.CELL_PADDED
                states[i, row] = codes.CELL_MISSING if state == codes.CELL_BAD and text in usually_missing else state
    return [bytearray(array.tobytes()) for array in (*columns, states)]


def _text_state(text: bytes, quoted: bool, syntax: Syntax) -> int:
    if _grammar(syntax).escaped.search(text) or (quoted and syntax.quote in text):
        return codes.CELL_ESCAPED if quoted else codes.CELL_ESCAPED_BARE
    return codes.CELL_FINE


def _int64(text: bytes) -> int | None:
    match = _WHOLE.fullmatch(text)
    value = int(match[1] + match[2]) if match and len(match[2]) < 20 else None
    return value if value is not None and -(2**63) <= value < 2**63 else None


def _number(text: bytes, kind: int, decimal: int) -> tuple[int, float]:
    is_bool = text.lower() in (b"true", b"false")
    if kind == codes.AS_BOOL and is_bool:
        return codes.CELL_FINE, text.lower() == b"true"
    if kind in (codes.AS_INT64, codes.AS_BOOL):
        whole = _int64(text)
        return (codes.CELL_BAD, 0) if whole is None else (codes.CELL_FINE, whole)
    if is_bool:
        return (codes.CELL_BOOL, 0) if kind == codes.AS_PROBE else (codes.CELL_FINE, text.lower() == b"true")
    if _WORD.fullmatch(text):
        return codes.CELL_FINE, float(text)
    if not (spelled := _spelled(text, decimal)):
        return codes.CELL_BAD, 0
    if kind == codes.AS_PROBE and _WHOLE.fullmatch(text):
        return (codes.CELL_HUGE if _int64(text) is None else codes.CELL_WHOLE), float(spelled)
    value = _float32(spelled) if kind == codes.AS_FLOAT32 else float(spelled)
    return (codes.CELL_BAD, 0) if math.isinf(value) else (codes.CELL_FINE, value)


def _spelled(text: bytes, decimal: int) -> str | None:
    """Return a number in digits in the form that `float` takes, or None for any other text."""
    real = rb"[+-]?(\d++(\x%02x\d*+)?|\x%02x\d++)([eE][+-]?\d++)?" % (decimal, decimal)
    return text.replace(bytes([decimal]), b".").decode() if re.fullmatch(real, text) else None


def _is_same_number(text: bytes, listed: bytes, decimal: int) -> bool:
    if None not in (wholes := (_int64(text), _int64(listed))):
        return wholes[0] == wholes[1]
    value, other = (float(_spelled(number, decimal) or "nan") for number in (text, listed))
    return math.isfinite(value) and value == other


def _float32(text: str) -> float:
    """Parse a float32 with one rounding. A double that lands midway between two floats must not decide between them."""
    value = float(text)
    if math.isfinite(value):
        half_steps = math.ldexp(value, 25 - max(math.frexp(value)[1], -125))
        if half_steps % 2 == 1 and Decimal(text) != Decimal(value):
            value = math.nextafter(value, math.inf if Decimal(text) > Decimal(value) else -math.inf)
    with np.errstate(over="ignore"):
        return float(np.float32(value))
