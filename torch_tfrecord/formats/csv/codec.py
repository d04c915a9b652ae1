"""CSV for the engine. Each file has a layout of its own, so columns may move from file to file."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

import numpy as np

from torch_tfrecord.columns import Columns, join_all, take_all
from torch_tfrecord.errors import BadRow, DataError, FeatureError, quote, quote_some
from torch_tfrecord.features import Features, Fixed, as_features
from torch_tfrecord.formats.codec import Codec
from torch_tfrecord.formats.csv.advice import describe
from torch_tfrecord.formats.csv.cells import RowFramer, unescaped
from torch_tfrecord.formats.csv.decoder import BadCell, Layout, RowDecoder, parse
from torch_tfrecord.formats.csv.footer import warn_of_bare_row
from torch_tfrecord.formats.csv.header import fold
from torch_tfrecord.formats.csv.inference import Tally, from_record_default
from torch_tfrecord.formats.csv.layouts import CsvOptions, Table, column_names, find_table, match_columns, renamed_like
from torch_tfrecord.formats.csv.sniffing import count_lines, read_top
from torch_tfrecord.formats.text import MAX_LINE_BYTES, text_opener
from torch_tfrecord.native import codes
from torch_tfrecord.records import SHARD, Records
from torch_tfrecord.storage.framer import Damage, Framer
from torch_tfrecord.storage.shard import Shard

_ENOUGH_BAD_ROWS = 20  # in one chunk, for inference to pass over the rest of it


class CsvCodec(Codec):
    def __init__(
        self,
        shards: list[Shard],
        features: Mapping[str, Any] | None,
        record_defaults: Sequence[Any] | None,
        options: CsvOptions,
        limit: int = MAX_LINE_BYTES,
        tolerant: bool = False,
    ) -> None:
        super().__init__(shards, text_opener(options.encoding))
        if features is not None and record_defaults is not None:
            raise ValueError("Pass features= or record_defaults=, not both.")
        self._options, self._limit = options, limit
        self._tables: dict[int, Table] = {}
        self._decoders: dict[Layout, RowDecoder] = {}
        self._decoder_of: dict[int, RowDecoder] = {}
        self._inferred = features is None and record_defaults is None
        self._in_order = record_defaults is not None
        self._takes_all = features is None
        self._first: Table | None = None
        self.features = {str(i): from_record_default(entry) for i, entry in enumerate(record_defaults or ())}
        if features is not None:
            self.features = as_features(features)
        # Spreadsheets save empty rows as bare delimiters. They are data only to someone who gave all defaults.
        specs: list[Any] = list(self.features.values())
        self._keep_bare = bool(specs) and all(getattr(spec, "default", None) is not None for spec in specs)
        self._warned_of_bare = False

        first = next((shard for shard in shards if self._table(shard).has_rows), None)
        if first is None:
            return
        self._first = table = self._table(first)
        if self._takes_all:
            if len(set(table.names)) < len(table.names):
                raise DataError(f"columns share a name: {quote_some(table.names)}. Pass names=.", path=first.path)
            if self._inferred:
                self.features = self._infer(table.names, tolerant)
            else:
                match_columns(table, self.features, True, first.path)
                self.features = dict(zip(table.names, self.features.values(), strict=True))
                self._in_order = False
        self._decoder(first.number)

    def _table(self, shard: Shard) -> Table:
        if shard.number not in self._tables:
            options, first = self._options, self._first
            names = options.names or ([] if self._in_order else list(itertools.chain(*column_names(self.features))))
            header = options.header
            if first and first.header and (options.names or self._takes_all):
                names = first.header
            elif first and header is None and self._inferred:
                header = False
            top = read_top(shard, self.opener, options.delimiter, options.skip_rows, self._limit, header is False)
            table = find_table(top, options, self.features, header, names)
            if not (self._keep_bare or self._warned_of_bare):
                self._warned_of_bare = warn_of_bare_row(top, table.start, table.footer)
            self._tables[shard.number] = renamed_like(table, first) if first and options.names else table
        return self._tables[shard.number]

    def framer(self, shard: Shard) -> Framer:
        table, line_at = self._table(shard), partial(self.line, shard)
        return RowFramer(table.start, table.dialect.delimiter, self._limit, self._keep_bare, line_at, table.footer)

    def _layout(self, shard: Shard, features: Features) -> Layout:
        table, first = self._table(shard), self._first
        if first and first.header and not table.header:
            raise DataError("the first file has a header, and this one has none. Read them apart.", path=shard.path)
        layout = match_columns(table, features, self._in_order, shard.path)
        if self._inferred and len(table.names) > len(features):
            extra = quote_some(name for name in table.names if fold(name) not in map(fold, features))
            raise FeatureError(f"it has columns that the first file lacks: {extra}. Pass features=.", path=shard.path)
        return layout

    def _decoder(self, number: int) -> RowDecoder:
        if number not in self._decoder_of:
            layout = self._layout(self.shards[number], self.features)
            if layout not in self._decoders:
                self._decoders[layout] = RowDecoder(layout, self.features)
            self._decoder_of[number] = self._decoders[layout]
        return self._decoder_of[number]

    def decode(self, records: Records) -> Columns:
        numbers = records.table[:, SHARD]
        members = defaultdict(list)
        for number in set(numbers.tolist()):
            members[self._decoder(number)].append(number)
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

    def _infer(self, names: tuple[str, ...], tolerant: bool) -> Features:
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
        for tally in tallies.values():
            if tally.is_spoiled():
                if not tolerant and tally.first_word:
                    raise tally.first_word
                tally.states[codes.CELL_BAD] = 0
        return {name: tally.feature() for name, tally in tallies.items()}

    def _tally(self, records: Records, layout: Layout, tallies: list[Tally]) -> None:
        width = len(layout.names)
        values, states = parse(layout.dialect, records, bytes([codes.AS_PROBE]) * width)
        spans = None
        for tally, (field,) in zip(tallies, layout.fields, strict=True):
            tally.add(values[field], states[field])
            rows = np.flatnonzero(states[field] == codes.CELL_BAD)[:200]
            if len(rows) and tally.wants_words():
                spans = spans or parse(layout.dialect, records, bytes([codes.AS_TEXT]) * width)[0]
                cells = unescaped(records.data, spans[field][rows], states[field][rows])
                tally.add_words([cell.decode(errors="replace") for cell in cells])
                tally.first_word = tally.first_word or self.locate(records, BadCell(rows[0], field, "float32", False))

    def explain(self, payload: bytes, bad: BadRow, shard: Shard, offset: int) -> str:
        line, table = self.line(shard, offset), self._table(shard)
        if not isinstance(bad, BadCell):
            return f"line {line}: {bad.cause}"
        cell, name = table.dialect.cells(payload)[bad.field], table.names[bad.field]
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
