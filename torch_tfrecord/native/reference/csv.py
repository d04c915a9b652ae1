"""CSV rows and cells on regular expressions."""

from __future__ import annotations

import functools
import math
import re
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.native import codes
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
    field: re.Pattern[bytes]  # groups: quoted text, the closing quote, bare text


@functools.cache
def _grammar(delimiter: int) -> _Grammar:
    blanks = bytes(byte for byte in b" \t" if byte != delimiter)
    pattern = rb'[%b]*+(?:"((?:[^"]++|"")*+)("[%b]*+)?|([^\x%02x\r\n]*+))' % (blanks, blanks, delimiter)
    return _Grammar(blanks, re.compile(pattern))


def _fields(view: memoryview, start: int, stop: int, delimiter: int) -> list[re.Match[bytes]]:
    fields = []
    while True:
        field = _grammar(delimiter).field.match(view, start, stop)
        assert field is not None  # the pattern matches the empty string
        fields.append(field)
        if field.end() == stop or view[field.end()] != delimiter:
            return fields
        start = field.end() + 1


def _is_unclosed(field: re.Match[bytes]) -> bool:
    return field.start(1) >= 0 > field.start(2)


def split_csv(
    data: Any, table: Array, limit: int, final: bool, delimiter: int, keep_bare: bool
) -> tuple[int, int, int]:
    view, count, used = memoryview(data), 0, 0
    empty = _grammar(delimiter).blanks + (b"" if keep_bare else bytes([delimiter]))
    while count < len(table) and used < len(view):
        last = _fields(view, used, len(view), delimiter)[-1]
        stop, ended = last.end(), last.end() < len(view)
        if (final and _is_unclosed(last)) or (ended and view[stop] not in b"\r\n"):
            return count, used, codes.BAD_QUOTE
        if stop - used > limit:
            return count, used, codes.TOO_LARGE
        if not ended and not final:
            break
        if bytes(view[used:stop]).strip(empty):
            table[count] = used, stop - used, used, 0, 0, 0
            count += 1
        used = stop + ended
    return count, used, codes.FINE


def parse_csv(
    data: Any, table: Array, types: bytes, delimiter: int, decimal: int, always: bytes, usual: bytes
) -> list[bytearray]:
    view, blanks = memoryview(data), _grammar(delimiter).blanks
    missing, usually_missing = {b"", *always.split(b"\0")[:-1]}, set(usual.split(b"\0")[:-1])
    numbers = [text for text in missing if _spelled(text, decimal)]
    states = np.zeros((len(types), len(table)), np.uint8)
    widths = {codes.AS_NOTHING: 0, codes.AS_TEXT: 2}
    columns = [np.zeros((len(table), widths.get(kind, 1)), _DTYPES.get(kind, np.int64)) for kind in types]
    for row, (start, length) in enumerate(table[:, : LENGTH + 1].tolist()):
        fields = _fields(view, start, start + length, delimiter)
        if _is_unclosed(fields[-1]) or fields[-1].end() < start + length:
            raise ValueError(codes.BAD_QUOTE, row, 0)
        texts = [field[1] if field[3] is None else field[3].rstrip(blanks) for field in fields]
        if len(fields) < len(types) or any(texts[len(types) :]):
            raise ValueError(codes.FIELD_COUNT, row, len(fields))
        for i, (kind, field, text) in enumerate(zip(types, fields, texts, strict=False)):
            if kind == codes.AS_NOTHING:
                continue
            quoted = field[3] is None
            text = text if kind == codes.AS_TEXT else text.strip(b" \t")
            if text in missing:
                states[i, row] = codes.CELL_MISSING
            elif kind == codes.AS_TEXT:
                columns[i][row] = field.start(1 if quoted else 3), len(text)
                states[i, row] = codes.CELL_ESCAPED if quoted and b'"' in text else codes.CELL_FINE
            elif any(_is_same_number(text, listed, decimal) for listed in numbers):
                states[i, row] = codes.CELL_MISSING
            else:
                state, columns[i][row] = _number(text, kind, decimal)
                states[i, row] = codes.CELL_MISSING if state == codes.CELL_BAD and text in usually_missing else state
    return [bytearray(array.tobytes()) for array in (*columns, states)]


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
    """A number in digits, as `float` takes it."""
    real = rb"[+-]?(\d++(\x%02x\d*+)?|\x%02x\d++)([eE][+-]?\d++)?" % (decimal, decimal)
    return text.replace(bytes([decimal]), b".").decode() if re.fullmatch(real, text) else None


def _is_same_number(text: bytes, listed: bytes, decimal: int) -> bool:
    if None not in (wholes := (_int64(text), _int64(listed))):
        return wholes[0] == wholes[1]
    value, other = (float(_spelled(one, decimal) or "nan") for one in (text, listed))
    return math.isfinite(value) and value == other


def _float32(text: str) -> float:
    """Round once: a double that lands midway between two floats must not decide between them."""
    value = float(text)
    if math.isfinite(value):
        half_steps = math.ldexp(value, 25 - max(math.frexp(value)[1], -125))
        if half_steps % 2 == 1 and Decimal(text) != Decimal(value):
            value = math.nextafter(value, math.inf if Decimal(text) > Decimal(value) else -math.inf)
    with np.errstate(over="ignore"):
        return float(np.float32(value))
