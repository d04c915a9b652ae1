"""Finding the lines below a table that are not data: notes, and a row of totals."""

from __future__ import annotations

import math
import re
import warnings

from torch_tfrecord.errors import printable, quote
from torch_tfrecord.formats.csv.sniffing import Row, Top
from torch_tfrecord.formats.csv.spelling import number

_TOTAL = re.compile(r"((grand )?totals?|sum):?", re.IGNORECASE)
_LAST_LINES = 10


def find_footer(top: Top, start: int, width: int) -> frozenset[bytes]:
    """The footer's rows, in a file that was read whole. Its data begins at `start`."""
    if not top.is_whole or width < 2 or not _may_have_footer(top, start):
        return frozenset()
    rows = top.all_rows(start)
    end = len(rows)
    while end > 1 and rows[end - 1].is_note:
        end -= 1
    # A row that was cut short is as narrow as a note, so a note must also be set apart.
    while end < len(rows) and not (rows[end].is_comment or top.has_gap(rows[end - 1], rows[end], rows)):
        end += 1
    if end > 2 and _is_total(top, rows[end - 1], rows[: end - 1]):
        end -= 1
    footer = frozenset(map(top.text, rows[end:]))
    if not footer or not footer.isdisjoint(map(top.text, rows[:end])):
        return frozenset()
    _warn(top, rows[end], "starts a footer of totals or notes, which is not read as data.")
    return footer


def _may_have_footer(top: Top, start: int) -> bool:
    """A glance at the last lines, which spares most files from being split here."""
    mark = top.delimiter.encode()
    lines = [line.strip(b'" \t' + mark) for line in top.data[max(start, len(top.data) - 2**12) :].splitlines()]
    lines = [line for line in lines if line][-_LAST_LINES:]
    labels = (line.partition(mark)[0].strip(b'" ').decode(errors="replace") for line in lines)
    return bool(lines) and (mark not in lines[-1] or any(map(_TOTAL.fullmatch, labels)))


def _is_total(top: Top, row: Row, above: list[Row]) -> bool:
    label = next(filter(None, row.cells), "")
    if not _TOTAL.fullmatch(label) or any(label in other.cells for other in above):
        return False
    for field, cell in enumerate(row.cells):
        column = (number(other.cells[field]) or 0 for other in above if field < len(other.cells))
        if (total := number(cell)) and math.isclose(total, sum(column), rel_tol=1e-3):
            return True
    _warn(top, row, "looks like a row of totals, but is not their sum, so it is read as data. Remove it if it is not.")
    return False


def _warn(top: Top, row: Row, cause: str) -> None:
    warnings.warn(f"{printable(top.path)}: line {top.line(row)} ({quote(top.shown(row))}) {cause}", stacklevel=2)
