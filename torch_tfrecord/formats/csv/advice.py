"""What to tell the user about a row of the wrong width, or a cell that its feature cannot take."""

from __future__ import annotations

import math
import re
from dataclasses import replace

from torch_tfrecord.decoders.csv.dialect import ENCODING_FIX, WHITESPACE, Dialect, is_utf8
from torch_tfrecord.decoders.csv.rows import BadCell, BadWidth
from torch_tfrecord.decoders.csv.spelling import is_nearly_number, may_be_ids, number, reads_two_ways, respell
from torch_tfrecord.dtypes import INTEGERS
from torch_tfrecord.errors import quote
from torch_tfrecord.formats.csv.header import fold

_FLOAT32_MAX = (2 - 2**-23) * 2**127


def width_fix(bad: BadWidth, row: bytes, dialect: Dialect) -> str:
    """The options under which the row would fit come first."""
    others = {"quote=None": replace(dialect, quote=None), 'escape="\\\\"': replace(dialect, escape="\\")}
    if dialect.delimiter == "\t":
        others[f'delimiter="{WHITESPACE}"'] = replace(dialect, delimiter=WHITESPACE)
    fixes = [f"It would fit with {name}." for name, other in others.items() if other.width(row) == bad.expected]
    if dialect.delimiter == " ":
        fixes.append(f'If runs of spaces align the columns, pass delimiter="{WHITESPACE}".')
    if dialect.quote and (lines := len(row.splitlines())) > 1:
        fixes.append(f"It runs over {lines} lines. If quotes are text in this file, pass quote=None.")
    if bad.found > bad.expected:
        fixes.append(f"Quote values that hold {quote(dialect.delimiter)}, or check delimiter=.")
        fixes.append("If rows differ in length, pass short_rows=True and names= for the longest.")
    else:
        fixes.append("If rows may lack their last cells, pass short_rows=True.")
        fixes.append("Otherwise the row is cut short, or is a note. Mend it.")
        fixes.append("If every file has such a footer, leave it out with skip_footer=.")
    return " ".join(fixes)


def describe(bad: BadCell, cell: str, name: str, dialect: Dialect, inferred: bool, is_first_row: bool) -> str:
    if bad.cause:
        return bad.cause
    if not is_utf8(cell):
        return f"it is not UTF-8 text. {ENCODING_FIX}"
    found = "an empty cell" if not cell else f"the missing value {quote(cell)}" if bad.missing else quote(cell[:80])
    fix, spec = _fix(bad, cell, name, dialect, is_first_row)
    if inferred and may_be_ids(cell) and dialect.delimiter not in ",;" and not bad.missing:
        fix, spec = _list_fix(cell, dialect), '"str"'
    if inferred:
        fix += f" Its type was inferred. To choose it, pass features={{{quote(name)}: {spec}, ...}}."
    return f"expected {bad.dtype}, found {found}. {fix}"


def _list_fix(cell: str, dialect: Dialect) -> str:
    fixes = ['If it is a list, declare "str".']
    if cell.count(",") == 1 and not dialect.is_decimal_sure:
        fixes.append('If it is a fraction, pass decimal=",".')
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", cell):
        fixes.append('If commas mark thousands, pass decimal=".".')
    return " ".join(fixes)


def _fix(bad: BadCell, cell: str, name: str, dialect: Dialect, is_first_row: bool) -> tuple[str, str]:
    """What to do, and a spec that would take the cell."""
    if bad.missing:
        return "Give the feature a default=.", 'tfr.Fixed("float32", default=float("nan"))'
    if bad.padded:
        return 'Its leading zeros would be lost. Declare it as "str" to keep them, or as a number.', '"str"'
    if reads_two_ways(cell) and not dialect.is_decimal_sure:
        mark, other = (",", ".") if "," in cell else (".", ",")
        fix = f'Pass decimal="{mark}" if its "{mark}" marks decimals, or decimal="{other}" if it marks thousands.'
        return fix, '"float32"'
    if (size := abs(number(cell) or 0)) > _FLOAT32_MAX and respell(cell, dialect, False, True):
        spec = '"str"' if math.isinf(size) or cell.lstrip("+-").isdigit() else '"float64"'
        return f"It does not fit. Declare it as {spec}, or add it to na_values=.", spec
    if bad.dtype in INTEGERS and respell(cell, dialect, False, True):
        spec = '"str"' if cell.lstrip("+-").isdigit() else '"float32"'
        return f"Declare it as {spec}.", spec
    if respell(cell, dialect, False, True):
        return "Its spaces may separate thousands, or several values.", '"float32"'
    if may_be_ids(cell) and dialect.delimiter not in ",;" and not dialect.is_decimal_sure:
        return _list_fix(cell, dialect), '"str"'
    if number(cell) is not None:
        return f'The decimal mark is taken to be "{dialect.decimal}". Check decimal=, or declare "str".', '"str"'
    if is_nearly_number(cell):
        return 'Save negative numbers with a minus sign in front, or declare "str".', '"str"'
    if fold(cell) == fold(name):
        bad.skippable = True
        return "It looks like a second header. Remove the line.", '"str"'
    units = " If the line holds units, pass over it with skip_rows= and give names=." * is_first_row
    return f'Correct it, add it to na_values=, or declare "str".{units}', '"str"'
