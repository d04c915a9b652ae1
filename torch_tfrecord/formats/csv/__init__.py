"""`CsvFormat`, which reads CSV as people save it, with any delimiter, titles, footers and decimal commas.

The dialect, header and footer are found for each file separately, so the columns' order may differ between files.
Where a file could be read in two ways, an error names the option that decides. A *field* is a place in a row, counted
from 0, and a *cell* is the text in one field of one row.

    dialect.py     the user's options, and how a file spells its cells and numbers
    header.py      reading the first rows of a file, and finding its delimiter and its header
    columns.py     naming the columns, matching features to them, and inferring their types
    framing.py     finding rows in a file's bytes, and leaving out its footer
    decoding.py    turning rows into columns, and explaining bad cells
"""

from __future__ import annotations

import copy
import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from torch_tfrecord.columns import Columns, join_all, take_all
from torch_tfrecord.errors import BadRow, DataError, FeatureError, quote, quote_some
from torch_tfrecord.features import Features, Fixed, as_features, picked_names
from torch_tfrecord.formats.base import BaseFormat, Request, spread
from torch_tfrecord.formats.csv.columns import (
    CellStatistics,
    FileStructure,
    column_names,
    find_structure,
    from_record_default,
    match_columns,
    renamed_like,
)
from torch_tfrecord.formats.csv.decoding import (
    BadCell,
    BadWidth,
    ColumnMapping,
    RowDecoder,
    explain_cell,
    takes_missing,
    width_fix,
)
from torch_tfrecord.formats.csv.dialect import CsvOptions
from torch_tfrecord.formats.csv.framing import DataEnd, FooterFinder, RowFramer, count_lines
from torch_tfrecord.formats.csv.header import FileHead, fold, read_file_head
from torch_tfrecord.formats.plan import Parsing
from torch_tfrecord.formats.text import MAX_LINE_BYTES, source_encoding, text_opener
from torch_tfrecord.index.scan import walk
from torch_tfrecord.reading.cursor import Framer
from torch_tfrecord.records import SHARD, Records
from torch_tfrecord.storage.damage import Damage
from torch_tfrecord.storage.stores import Shard
from torch_tfrecord.threads import map_in_threads

_FILES_OPENED = 64  # when a dataset is made, to find errors early even if the files are not counted


class CsvFormat(BaseFormat):
    """Reads the rows of CSV files as features. `CSVDataset` explains `features` and `record_defaults`.

    `overruled` gives the specs of some columns, to use in place of those that would be inferred.
    """

    def __init__(
        self,
        shards: list[Shard],
        features: Mapping[str, Any] | Sequence[str] | None,
        record_defaults: Sequence[Any] | None,
        options: CsvOptions,
        limit: int = MAX_LINE_BYTES,
        skip_errors: bool = False,
        overruled: Features | None = None,
    ) -> None:
        super().__init__(shards, text_opener(options.encoding))
        if features is not None and record_defaults is not None:
            raise ValueError("Pass features= or record_defaults=, not both.")
        self._options, self._limit, self._overruled = options, limit, overruled or {}
        self._structures: dict[int, FileStructure] = {}  # by shard, as each is first needed
        self._decoders: dict[ColumnMapping, RowDecoder] = {}
        self._decoder_of: dict[int, RowDecoder] = {}  # by shard
        self._wider: CsvFormat | None = None  # for a copy from `only`: the format whose features tell the columns
        self._picked = picked_names(features)
        self._inferred = bool(self._picked) or (features is None and record_defaults is None)
        self._in_order = record_defaults is not None  # whether features take columns in order, even if those have names
        self._takes_all = features is None  # whether every column is a feature
        self._first: FileStructure | None = None  # of the first file that has rows, which sets the rule for the others
        self.features = {str(i): from_record_default(entry) for i, entry in enumerate(record_defaults or ())}
        if features is not None and not self._picked:
            self.features = as_features(features)
        # Spreadsheets save an empty row as bare delimiters. It is a sample only if every feature has a default.
        self._keep_bare = bool(self.features) and all(map(takes_missing, self.features.values()))
        self._refuses_bare = False
        self._joined: set[int] = set()  # the shards in which a quote has been seen to join rows
        self._no_thousands: set[str] = set()  # the inferred features in which nothing shows that commas mark thousands

        first = next((shard for shard in shards if self._structure(shard).has_rows), None)
        if first is None:
            return
        self._first = structure = self._structure(first)
        if self._takes_all and len(set(structure.names)) < len(structure.names):
            raise DataError(f"columns share a name: {quote_some(structure.names)}. Pass names=.", path=first.path)
        if self._inferred:
            self.features = self._infer(self._picked or structure.names, skip_errors)
            # Among rows of text and whole numbers, a bare row is a spacer. Elsewhere it may be a sample, so it raises.
            has_spacers = {"int64", "str"} <= {spec.storage.element.element_dtype for spec in self.features.values()}
            self._refuses_bare = not (skip_errors or has_spacers) and all(map(takes_missing, self._overruled.values()))
        elif self._takes_all:  # `record_defaults`, whose features get the first file's names
            match_columns(structure, self.features, in_order=True, path=first.path)
            self.features = dict(zip(structure.names, self.features.values(), strict=True))
            self._in_order = False
        self._decoder(first.number)  # which raises if the features do not match the columns

    def _structure(self, shard: Shard) -> FileStructure:
        if shard.number not in self._structures:
            self._structures[shard.number] = (self._wider or self)._read_structure(shard)
        return self._structures[shard.number]

    def _read_structure(self, shard: Shard) -> FileStructure:
        """Look at a file's first and last rows. A later file is expected to have a header if the first one has."""
        options, first = self._options, self._first
        declared = [] if self._in_order else list(itertools.chain(*column_names(self.features)))
        names = options.names or self._picked or declared
        header = options.header
        if first and first.header and (options.names or self._takes_all):
            names = first.header
        elif first and not first.header and header is None and self._inferred:
            header = False
        head = read_file_head(shard, self.opener, options, self._limit, has_no_header=header is False)
        doubts_commas = self._inferred and not (first and first.dialect.decimal == ",")
        structure = find_structure(head, options, self.features, header, names, doubts_commas)
        for row in head.rows:
            if row.start < structure.start:
                head.refuse_damage(row.start, row.stop, self._framer(shard, structure))
        structure = structure._replace(end=self._end(shard, structure, head))
        return renamed_like(structure, first) if first and options.names else structure

    def _footer(self, shard: Shard, structure: FileStructure) -> FooterFinder:
        return FooterFinder(
            shard.path, structure.start, structure.dialect, len(structure.names), self._options.skip_footer, self._limit
        )

    def _end(self, shard: Shard, structure: FileStructure, head: FileHead) -> DataEnd | None:
        """Where a file's data ends. None for a large file that can only be read from its start."""
        footer = self._footer(shard, structure)
        if head.is_whole and footer.lines is None:
            return footer.end_in(head.data[structure.start :], structure.start)
        if head.is_whole:
            return DataEnd(len(head.data))  # `read_file_head` has cut off the lines of `skip_footer`
        if self.opener.can_seek(shard):
            return DataEnd(shard.size) if footer.lines == 0 else footer.end_of_plain(shard)
        return None

    def framer(self, shard: Shard) -> Framer:
        return self._framer(shard, self._structure(shard))

    def _framer(self, shard: Shard, structure: FileStructure) -> RowFramer:
        framer = RowFramer(
            structure.start,
            structure.dialect,
            self._limit,
            keep_bare=self._keep_bare,
            width=len(structure.names) if self._options.doubts_quotes else 0,
            line_at=partial(self._line_at, shard),
            refuses_bare=self._refuses_bare,
            labels=structure.labels,
            on_joined=partial(self._joined.add, shard.number),
        )
        lines = self._options.skip_footer
        if structure.end and (lines or structure.end.notes):
            framer.stop, framer.size = structure.end.stop, shard.size
        elif not structure.end and lines != 0:
            framer.footer = self._footer(shard, structure)
        return framer

    def refuse_early(self, skip_errors: bool) -> None:
        super().refuse_early(skip_errors)
        list(map_in_threads(self._structure, spread(self.shards, _FILES_OPENED)))
        if self._joined and not skip_errors:  # the scan passed over a stray quote, so read up to it to raise
            for _ in walk(self, self.shards[min(self._joined)], skip_errors=False):
                pass

    def text_options(self, shard: Shard) -> dict[str, Any]:
        structure, lines = self._structure(shard), self._options.skip_footer
        framer = self._framer(shard, structure)
        marks = {name: getattr(framer.dialect, name) for name in ("delimiter", "quote", "escape", "short_rows")}
        # Until the end of a file has been seen, skip_footer=0 may give other rows than no skip_footer does.
        is_given = lines or (lines == 0 and not structure.end)
        rows = {
            "start": framer.start,
            "keep_bare": self._keep_bare,
            "footer": f"skip_footer={lines}" if is_given else structure.end.notes if structure.end else 0,
            "width": framer.width,
        }
        return {"format": "csv", "encoding": source_encoding(self.opener)} | marks | rows

    def variants(self) -> list[BaseFormat]:
        """Whether bare rows are records depends on the features, so an index counts the rows both ways."""
        other = copy.copy(self)
        other._keep_bare = not self._keep_bare
        return [self, other]

    def only(self, names: Collection[str]) -> BaseFormat:
        narrow = copy.copy(self)
        narrow.features = {name: spec for name, spec in self.features.items() if name in names}
        narrow._wider, narrow._decoders, narrow._decoder_of = self._wider or self, {}, {}
        if self._decoder_of:  # `parsing` goes by the first file's
            narrow._decoder(next(iter(self._decoder_of)))
        return narrow

    def _mapping(self, number: int, features: Features) -> ColumnMapping:
        """Match `features` to the columns of shard `number`. Raises if that does not go with the first file."""
        shard = self.shards[number]
        structure, first = self._structure(shard), self._first
        if first and first.header and not structure.header:
            raise DataError("the first file has a header, and this one has none. Read them apart.", path=shard.path)
        if self._picked:  # in a file with no header, the names to pick from are column_0, column_1...
            structure = structure._replace(is_named=True)
        mapping = match_columns(structure, features, self._in_order, shard.path)
        if self._inferred and not self._picked and len(structure.names) > len(features):
            extra = quote_some(name for name in structure.names if fold(name) not in map(fold, features))
            raise FeatureError(f"it has columns that the first file lacks: {extra}. Pass features=.", path=shard.path)
        return mapping

    def _decoder(self, number: int) -> RowDecoder:
        if number not in self._decoder_of:
            every = (self._wider or self).features
            mapping = self._mapping(number, every)
            fields = dict(zip(every, mapping.fields, strict=True))
            mapping = replace(mapping, fields=tuple(fields[name] for name in self.features))
            if mapping not in self._decoders:
                inferred = self.features.keys() - self._overruled.keys() if self._inferred else ()
                no_thousands = self._no_thousands if self._options.doubts_lists(mapping.dialect) else ()
                self._decoders[mapping] = RowDecoder(mapping, self.features, inferred, no_thousands)
            self._decoder_of[number] = self._decoders[mapping]
        return self._decoder_of[number]

    def parsing(self) -> Parsing | None:
        return next((decoder.parsing() for decoder in self._decoders.values()), None)  # the first file's

    def follows_parsing(self, shard: int) -> bool:
        with suppress(DataError):  # decoding raises it again, at the shard's first row
            if not self._structure(self.shards[shard]).has_rows:
                return True
            return self._decoder(shard) is next(iter(self._decoders.values()))
        return False

    def decode(self, records: Records, request: Request) -> Columns:
        if self._options.short_rows:  # a row of a few bytes may stand for many cells
            request.spend(8 * records.size * sum(map(len, column_names(self.features))))
        numbers = records.table[:, SHARD]
        shards_of = defaultdict(list)  # the shards among these records, by their decoder
        for shard_number in np.flatnonzero(np.bincount(numbers)).tolist():
            shards_of[self._decoder(shard_number)].append(shard_number)
        if len(shards_of) == 1:
            return next(iter(shards_of)).decode(records)
        parts, places = [], []
        for decoder, its_shards in shards_of.items():
            places.append(np.flatnonzero(np.isin(numbers, its_shards)))
            try:
                parts.append(decoder.decode(records.take(places[-1])))
            except BadRow as bad:
                bad.row = int(places[-1][bad.row])
                raise
        return take_all(join_all(parts), np.argsort(np.concatenate(places)))

    def _infer(self, names: Sequence[str], skip_errors: bool) -> Features:
        as_text: Features = dict.fromkeys(names, Fixed("str"))
        statistics = CellStatistics(self, self._options, names, partial(self._mapping, features=as_text)).read(self)
        self._no_thousands = statistics.without_thousands() - self._overruled.keys()
        return statistics.specs(self._overruled, skip_errors)

    def explain(self, payload: bytes, bad: BadRow, shard: Shard, offset: int) -> str:
        line, structure = self._line_at(shard, offset), self._structure(shard)
        if isinstance(bad, BadWidth):
            return f"line {line}: {bad.cause} {width_fix(bad, payload, structure.dialect)}"
        if not isinstance(bad, BadCell):
            return f"line {line}: {bad.cause}"
        cells, name = structure.dialect.cells(payload), structure.names[bad.field]
        cell = cells[bad.field] if bad.field < len(cells) else ""
        is_first_row = bool(structure.header) and offset - structure.start <= len(b"\r\n")
        cause = explain_cell(bad, cell, name, structure.dialect, self._inferred, is_first_row)
        return f"line {line}, column {bad.field + 1} ({quote(name)}): {cause}"

    def _line_at(self, shard: Shard, offset: int) -> int:
        """The number of the line at an offset. Only errors need it, so it is found by reading the file again."""
        line, last, buffer = 1, b"", memoryview(bytearray(2**20))
        with suppress(Damage), closing(self.opener.for_pass().open(shard, 0, offset)) as stream:
            while offset and (count := stream.readinto(buffer[:offset])):
                text = bytes(buffer[:count])
                line += count_lines(last + text) - count_lines(last)
                offset, last = offset - count, text[-1:]
        return line
