"""CSV for the engine. Each file has a layout of its own, so columns may move from file to file.

What to tell the user about a row of the wrong width, or a cell that its feature cannot take.
"""

from __future__ import annotations

import copy
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from torch_tfrecord.columns import Columns, join_all, take_all
from torch_tfrecord.dtypes import INTEGERS, Array
from torch_tfrecord.errors import BadRow, DataError, FeatureError, quote, quote_some
from torch_tfrecord.features import Features, Fixed, as_features, picked_names
from torch_tfrecord.formats.base import BaseFormat, Request, spread
from torch_tfrecord.formats.csv.cells import count_lines, is_nearly_number, may_be_ids, number, reads_two_ways, respell
from torch_tfrecord.formats.csv.columns import (
    Table,
    Tally,
    column_names,
    find_table,
    from_record_default,
    match_columns,
    renamed_like,
)
from torch_tfrecord.formats.csv.decoding import BadCell, BadWidth, Layout, RowDecoder, parse, takes_gaps
from torch_tfrecord.formats.csv.dialect import ENCODING_FIX, WHITESPACE, CsvOptions, Dialect, is_utf8
from torch_tfrecord.formats.csv.framing import End, Footer, RowFramer
from torch_tfrecord.formats.csv.header import fold
from torch_tfrecord.formats.csv.sniffing import Top, read_top
from torch_tfrecord.formats.text import MAX_LINE_BYTES, recoding, text_opener
from torch_tfrecord.index.scan import walk
from torch_tfrecord.native import codes
from torch_tfrecord.reading.cursor import Framer
from torch_tfrecord.records import SHARD, Records
from torch_tfrecord.storage.damage import Damage
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.threads import side_by_side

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


_ENOUGH_BAD_ROWS = 20  # in one chunk, for inference to pass over the rest of it
_FILES_OPENED = 64  # to find an error early, where no count opens them all


class CsvFormat(BaseFormat):
    def __init__(
        self,
        shards: list[Shard],
        features: Mapping[str, Any] | Sequence[str] | None,
        record_defaults: Sequence[Any] | None,
        options: CsvOptions,
        limit: int = MAX_LINE_BYTES,
        tolerant: bool = False,
        overruled: Features | None = None,
    ) -> None:
        """`overruled` has the features of some columns, to use in place of the inferred ones."""
        super().__init__(shards, text_opener(options.encoding))
        if features is not None and record_defaults is not None:
            raise ValueError("Pass features= or record_defaults=, not both.")
        self._options, self._limit, self._overruled = options, limit, overruled or {}
        self._tables: dict[int, Table] = {}
        self._decoders: dict[Layout, RowDecoder] = {}
        self._decoder_of: dict[int, RowDecoder] = {}
        self._picked = picked_names(features)
        self._inferred = bool(self._picked) or (features is None and record_defaults is None)
        self._in_order = record_defaults is not None
        self._takes_all = features is None
        self._first: Table | None = None
        self.features = {str(i): from_record_default(entry) for i, entry in enumerate(record_defaults or ())}
        if features is not None and not self._picked:
            self.features = as_features(features)
        # Spreadsheets save empty rows as bare delimiters. They are data only to someone who gave all defaults.
        self._keep_bare = bool(self.features) and all(map(takes_gaps, self.features.values()))
        self._refuses_bare = False
        self._joined: set[int] = set()  # the shards in which a quote has been seen to join rows
        self._ungrouped: set[str] = set()  # the inferred features in which nothing shows that commas mark thousands

        first = next((shard for shard in shards if self._table(shard).has_rows), None)
        if first is None:
            return
        self._first = table = self._table(first)
        if self._takes_all and len(set(table.names)) < len(table.names):
            raise DataError(f"columns share a name: {quote_some(table.names)}. Pass names=.", path=first.path)
        if self._inferred:
            self.features = self._infer(self._picked or table.names, tolerant)
            # Among rows of labels and whole numbers such a row is a spacer. Elsewhere it may be a sample.
            has_spacers = {"int64", "str"} <= {spec.storage.item.item_dtype for spec in self.features.values()}
            self._refuses_bare = not (tolerant or has_spacers) and all(map(takes_gaps, self._overruled.values()))
        elif self._takes_all:
            match_columns(table, self.features, True, first.path)
            self.features = dict(zip(table.names, self.features.values(), strict=True))
            self._in_order = False
        self._decoder(first.number)

    def _table(self, shard: Shard) -> Table:
        if shard.number not in self._tables:
            options, first = self._options, self._first
            declared = [] if self._in_order else list(itertools.chain(*column_names(self.features)))
            names = options.names or self._picked or declared
            header = options.header
            if first and first.header and (options.names or self._takes_all):
                names = first.header
            elif first and not first.header and header is None and self._inferred:
                header = False
            top = read_top(shard, self.opener, options, self._limit, header is False)
            doubts_commas = self._inferred and not (first and first.dialect.decimal == ",")
            table = find_table(top, options, self.features, header, names, doubts_commas)
            for row in (row for row in top.rows if row.start < table.start):
                top.refuse_damage(row.start, row.stop, self._framer(shard, table))
            table = table._replace(end=self._end(shard, table, top))
            self._tables[shard.number] = renamed_like(table, first) if first and options.names else table
        return self._tables[shard.number]

    def _footer(self, shard: Shard, table: Table) -> Footer:
        return Footer(shard.path, table.start, table.dialect, len(table.names), self._options.skip_footer, self._limit)

    def _end(self, shard: Shard, table: Table, top: Top) -> End | None:
        footer = self._footer(shard, table)
        if top.is_whole:
            return footer.end_in(top.data[table.start :], table.start) if footer.lines is None else End(len(top.data))
        if self.opener.can_enter(shard):
            return End(shard.size) if footer.lines == 0 else footer.end_of_plain(shard)
        return None

    def framer(self, shard: Shard) -> Framer:
        return self._framer(shard, self._table(shard))

    def _framer(self, shard: Shard, table: Table) -> RowFramer:
        width, lines = len(table.names) if self._options.doubts_quotes else 0, self._options.skip_footer
        line_at = partial(self.line, shard)
        framer = RowFramer(table.start, table.dialect, self._limit, self._keep_bare, width, line_at, self._refuses_bare)
        framer.labels, framer.on_joined = table.labels, partial(self._joined.add, shard.number)
        if table.end and (lines or table.end.notes):
            framer.stop, framer.size = table.end.stop, shard.size
        elif not table.end and lines != 0:
            framer.footer = self._footer(shard, table)
        return framer

    def refuse_early(self, tolerant: bool) -> None:
        super().refuse_early(tolerant)
        list(side_by_side(self._table, spread(self.shards, _FILES_OPENED)))
        if self._joined and not tolerant:  # a scan passes over damage, so read up to it again
            for _ in walk(self, self.shards[min(self._joined)], tolerant=False):
                pass

    def layout(self, shard: Shard) -> dict[str, Any]:
        table, lines = self._table(shard), self._options.skip_footer
        framer = self._framer(shard, table)
        marks = {name: getattr(framer.dialect, name) for name in ("delimiter", "quote", "escape", "short_rows")}
        # Until the end of a file has been seen, skip_footer=0 may give other rows than no skip_footer does.
        is_given = lines or (lines == 0 and not table.end)
        rows = {
            "start": framer.start,
            "keep_bare": self._keep_bare,
            "footer": f"skip_footer={lines}" if is_given else table.end.notes if table.end else 0,
            "width": framer.width,
        }
        return {"format": "csv", "encoding": recoding(self.opener)} | marks | rows

    def variants(self) -> list[BaseFormat]:
        other = copy.copy(self)
        other._keep_bare = not self._keep_bare
        return [self, other]

    def _layout(self, shard: Shard, features: Features) -> Layout:
        table, first = self._table(shard), self._first
        if first and first.header and not table.header:
            raise DataError("the first file has a header, and this one has none. Read them apart.", path=shard.path)
        table = table._replace(is_named=True) if self._picked else table  # if only as column_0, column_1
        layout = match_columns(table, features, self._in_order, shard.path)
        if self._inferred and not self._picked and len(table.names) > len(features):
            extra = quote_some(name for name in table.names if fold(name) not in map(fold, features))
            raise FeatureError(f"it has columns that the first file lacks: {extra}. Pass features=.", path=shard.path)
        return layout

    def _decoder(self, number: int) -> RowDecoder:
        if number not in self._decoder_of:
            layout = self._layout(self.shards[number], self.features)
            if layout not in self._decoders:
                inferred = self.features.keys() - self._overruled.keys() if self._inferred else ()
                ungrouped = self._ungrouped if self._doubts_lists(layout) else ()
                self._decoders[layout] = RowDecoder(layout, self.features, inferred, ungrouped)
            self._decoder_of[number] = self._decoders[layout]
        return self._decoder_of[number]

    def _doubts_lists(self, layout: Layout) -> bool:
        """Whether 101,205 may be two ids, though the file's decimal mark is a point."""
        return self._options.decimal is None and layout.dialect.delimiter not in ",;"

    def decode(self, records: Records, request: Request) -> Columns:
        if self._options.short_rows:  # a row of a few bytes may stand for many cells
            request.spend(8 * records.size * sum(map(len, column_names(self.features))))
        numbers = records.table[:, SHARD]
        members = defaultdict(list)
        for shard_number in np.flatnonzero(np.bincount(numbers)).tolist():
            members[self._decoder(shard_number)].append(shard_number)
        if len(members) == 1:
            return next(iter(members)).decode(records)
        parts, places = [], []
        for decoder, own in members.items():
            places.append(np.flatnonzero(np.isin(numbers, own)))
            try:
                parts.append(decoder.decode(records.take(places[-1])))
            except BadRow as bad:
                bad.row = int(places[-1][bad.row])
                raise
        return take_all(join_all(parts), np.argsort(np.concatenate(places)))

    def _infer(self, names: Sequence[str], tolerant: bool) -> Features:
        tallies = {name: Tally() for name in names}
        as_text: Features = dict.fromkeys(names, Fixed("str"))
        for records in self.sample():
            for _ in range(_ENOUGH_BAD_ROWS):
                if not records.size:
                    break
                layout = self._layout(self.shards[records.table[0, SHARD]], as_text)
                try:
                    self._tally(records, layout, list(tallies.values()))
                    break
                except BadRow as bad:  # reading will report it
                    self._tally(records.take(slice(bad.row)), layout, list(tallies.values()))
                    records = records.take(slice(bad.row + 1, None))
        for name, tally in tallies.items():
            if name not in self._overruled and tally.is_spoiled():
                if not tolerant and tally.first_word:
                    raise tally.first_word
                tally.states[codes.CELL_BAD] = 0
            if name not in self._overruled and not tally.shows_thousands:
                if tally.first_list and tally.feature().dtype != "str":
                    raise tally.first_list
                self._ungrouped.add(name)
        return {name: self._overruled.get(name) or tally.feature() for name, tally in tallies.items()}

    def _tally(self, records: Records, layout: Layout, tallies: list[Tally]) -> None:
        width = len(layout.names)
        is_wanted = np.isin(np.arange(width), layout.fields)
        types = (is_wanted * np.uint8(codes.AS_PROBE)).tobytes()
        values, states, _ = parse(layout.dialect, records, types)
        if self._doubts_lists(layout) and (records.data == ord(",")).any():
            is_respelled = (layout.dialect.parse(records, types)[1] == codes.CELL_BAD) & (states != codes.CELL_BAD)
            self._tally_commas(records, layout, tallies, is_respelled)
        spans = None
        for tally, (field,) in zip(tallies, layout.fields, strict=True):
            tally.add(values[field], states[field])
            rows = np.flatnonzero(states[field] == codes.CELL_BAD)[:200]
            if len(rows) and tally.wants_words():
                spans = spans or parse(layout.dialect, records, bytes([codes.AS_TEXT]) * width)[0]
                cells = layout.dialect.texts(records.data, spans[field][rows], states[field][rows])
                tally.add_words([cell.decode(errors="replace") for cell in cells], layout.dialect)
                tally.first_word = tally.first_word or self.locate(records, BadCell(rows[0], field, "float32", False))

    def _tally_commas(self, records: Records, layout: Layout, tallies: list[Tally], is_respelled: Array) -> None:
        if not is_respelled.any():
            return
        spans, states = layout.dialect.parse(records, bytes([codes.AS_TEXT]) * len(layout.names))
        for tally, (field,) in zip(tallies, layout.fields, strict=True):
            rows = np.flatnonzero(is_respelled[field])
            cells = layout.dialect.texts(records.data, spans[field][rows], states[field][rows])
            for row, cell in zip(rows.tolist(), cells, strict=True):
                if may_be_ids(cell.decode().strip()):
                    tally.first_list = tally.first_list or self.locate(records, BadCell(row, field, "int64", False))
                elif b"," in cell:
                    tally.shows_thousands = True

    def explain(self, payload: bytes, bad: BadRow, shard: Shard, offset: int) -> str:
        line, table = self.line(shard, offset), self._table(shard)
        if isinstance(bad, BadWidth):
            return f"line {line}: {bad.cause} {width_fix(bad, payload, table.dialect)}"
        if not isinstance(bad, BadCell):
            return f"line {line}: {bad.cause}"
        cells, name = table.dialect.cells(payload), table.names[bad.field]
        cell = cells[bad.field] if bad.field < len(cells) else ""
        is_first_row = bool(table.header) and offset - table.start <= len(b"\r\n")
        cause = describe(bad, cell, name, table.dialect, self._inferred, is_first_row)
        return f"line {line}, column {bad.field + 1} ({quote(name)}): {cause}"

    def line(self, shard: Shard, offset: int) -> int:
        """Lines are counted only for an error, by reading the file again."""
        line, last, buffer = 1, b"", memoryview(bytearray(2**20))
        with suppress(Damage), closing(self.opener.for_pass().open(shard, 0, offset)) as stream:
            while offset and (count := stream.readinto(buffer[:offset])):
                chunk = bytes(buffer[:count])
                line += count_lines(last + chunk) - count_lines(last)
                offset, last = offset - count, chunk[-1:]
        return line
