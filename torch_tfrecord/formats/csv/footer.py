"""Finding the lines that are not data: notes and totals below a table, and empty rows in it."""

from __future__ import annotations

import bisect
import functools
import math
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from torch_tfrecord.decoders.csv.dialect import WHITESPACE
from torch_tfrecord.decoders.csv.spelling import number
from torch_tfrecord.errors import printable, quote
from torch_tfrecord.formats.csv.framer import RowFramer
from torch_tfrecord.formats.csv.sniffing import Row, Top, count_lines
from torch_tfrecord.records import LENGTH, START, new_table
from torch_tfrecord.storage.damage import Damage

_TOTAL = re.compile(r"((grand )?totals?|sum):?", re.IGNORECASE)
_LAST_LINES = 10


def find_footer(top: Top, start: int, width: int) -> frozenset[bytes]:
    """The footer's rows, in a file that was read whole. Its data begins at `start`."""
    if not top.is_whole or width < 2 or not _may_have_footer(top, start):
        return frozenset()
    spans = np.concatenate(list(top.spans(start, 2**12)))
    row = functools.cache(lambda place: top.row(*spans[place].tolist()))  # few rows need splitting into cells
    end = len(spans)
    while end > 1 and row(end - 1).is_note:
        end -= 1
    # A row that was cut short is as narrow as a note, so a note must also be set apart.
    while end < len(spans) and not (row(end).is_comment or top.has_gap(row(end - 1), row(end), [row(0), row(1)])):
        end += 1
    if end > 2 and _is_total(top, row(end - 1), map(row, range(end - 1))):
        end -= 1
    footer = frozenset(top.text(row(place)) for place in range(end, len(spans)))
    if not footer or not footer.isdisjoint(top.data[first:stop] for first, stop in spans[:end].tolist()):
        return frozenset()
    _warn(top, row(end), "starts a footer of totals or notes, which is not read as data.")
    return footer


def warn_of_bare_row(top: Top, start: int, footer: frozenset[bytes]) -> bool:
    """Warn if a row of bare delimiters lies between data rows in the file's head. Returns whether one does."""
    data, mark = top.data[start:], re.escape(top.dialect.separators)
    found = [match.span(1) for match in re.finditer(rb"[\r\n]( *+%b[ %b]*+)(?=[\r\n])" % (mark, mark), data)]
    if not found or top.dialect.delimiter == WHITESPACE:
        return False
    count, table = 0, new_table(count_lines(data) + 1)
    with suppress(Damage):  # reading will report it
        framer = RowFramer(0, top.dialect, top.limit, footer=footer)
        count, _ = framer.split(np.frombuffer(data, np.uint8), table, top.is_whole, False)
    starts = table[:count, START].tolist()
    for first, stop in found:
        below = bisect.bisect(starts, first)
        if 0 < below < count and starts[below - 1] + table[below - 1, LENGTH] <= first:
            cause = "holds only delimiters. Such rows are left out, unless features= gives each feature a default."
            _warn(top, Row(start + first, start + stop, []), cause)
            return True
    return False


def _may_have_footer(top: Top, start: int) -> bool:
    """A glance at the last lines, which spares most files from being split here."""
    mark, tail = top.dialect.separators[:1], top.data[max(start, len(top.data) - 2**12) :]
    lines = [line.strip(b'" \t' + mark) for line in tail.splitlines()]
    lines = [line for line in lines if line][-_LAST_LINES:]
    labels = (line.partition(mark)[0].strip(b'" ').decode(errors="replace") for line in lines)
    return bool(lines) and (mark not in lines[-1] or any(map(_TOTAL.fullmatch, labels)))


def _is_total(top: Top, row: Row, rows: Iterable[Row]) -> bool:
    label = next(filter(None, row.cells), "")
    above = list(rows) if _TOTAL.fullmatch(label) else []
    if not above or any(label in other.cells for other in above):
        return False
    for field, cell in enumerate(row.cells):
        column = (number(other.cells[field]) or 0 for other in above if field < len(other.cells))
        if (total := number(cell)) and math.isclose(total, sum(column), rel_tol=1e-3):
            return True
    _warn(top, row, "looks like a row of totals, but is not their sum, so it is read as data. Remove it if it is not.")
    return False


def _warn(top: Top, row: Row, cause: str) -> None:
    warnings.warn(f"{printable(top.path)}: line {top.line(row)} ({quote(top.shown(row))}) {cause}", stacklevel=2)
