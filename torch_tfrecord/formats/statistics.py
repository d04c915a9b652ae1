"""Finding out which features Examples hold."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from torch_tfrecord.errors import BadRow, FeatureError, quote
from torch_tfrecord.features import Feature, Features, Fixed, Sequence, VarLen
from torch_tfrecord.features.values import Parsed
from torch_tfrecord.formats.base import Request
from torch_tfrecord.formats.example import NotExample, as_parsed, describe, make_parser, not_example, parse
from torch_tfrecord.native import codes, core
from torch_tfrecord.records import Records

MAX_FEATURES = 10_000
_CELLS = 2**20  # records times features in one call of the parser


@dataclass
class Extent:
    """The fewest and most of something, where there was any."""

    least: int = 0
    most: int = 0
    filled: int = 0  # places that had any
    places: int = 0

    def add(self, counts: int | bytearray, places: int) -> None:
        values = np.array([counts]) if isinstance(counts, int) else np.frombuffer(counts, np.int64)
        filled = values[values > 0]
        if len(filled):
            self.least = min(self.least or int(filled.min()), int(filled.min()))
            self.most = max(self.most, int(filled.max()))
            self.filled += places if isinstance(counts, int) else len(filled)
        self.places += places


@dataclass
class Seen:
    kind: int = codes.UNSET
    lengths: Extent = field(default_factory=Extent)  # values in a record, or steps for a feature list
    widths: Extent = field(default_factory=Extent)  # values in a step


class Survey:
    """The features of the records seen so far, or `only` those named.

    Only a record with something new leaves the fast parser. `watch` is shown all that the parser finds.
    """

    def __init__(self, only: Iterable[str] | None = None) -> None:
        self.seen = {(name, in_lists): Seen() for name in only or () for in_lists in (False, True)}
        self.records = 0
        self.watch: Callable[[Parsed], None] | None = None
        self._strict = only is None
        self._parser: core.Parser | None = None
        self._stride = 1  # how many records to learn from at the next surprise

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_parser": None}

    def add(self, records: Records) -> Iterator[BadRow]:
        """Take in the records, and yield those that are not Examples or that conflict with the others."""
        start, stop = 0, records.size
        while start < records.size:
            stop = min(stop, start + _CELLS // (len(self.seen) + 1))
            kinds = {key: seen.kind for key, seen in self.seen.items()}
            self._parser = self._parser or make_parser(kinds, self._strict)
            chunk = records.take(slice(start, stop))
            try:
                outputs = parse(self._parser, chunk)
            except ValueError as error:
                if error.args[1]:
                    stop = start + error.args[1]
                elif bad := self._learn(records.payload(start), start):
                    yield bad
                    start, stop = start + 1, records.size
                else:
                    self._learn_ahead(records, start + 1)
                    stop = records.size
                continue
            for seen, (_, counts, widths) in zip(self.seen.values(), outputs, strict=True):
                seen.lengths.add(counts, stop - start)
                if widths:
                    seen.widths.add(widths, len(widths) // 8)
            if self.watch:
                places = {key: (place, kind) for place, (key, kind) in enumerate(kinds.items()) if kind}
                self.watch(as_parsed(chunk, outputs, places, Request()))
            self.records += stop - start
            start, stop = stop, records.size

    def _learn_ahead(self, records: Records, start: int) -> None:
        """Where every record brings new keys, a new parser for each would take quadratic time."""
        for row in range(start, min(start + self._stride - 1, records.size)):
            self._learn(records.payload(row), row)
        self._stride += 1

    def _learn(self, payload: bytes, row: int) -> BadRow | None:
        try:
            held = describe(payload)
        except NotExample:
            return BadRow(row, not_example(payload))
        news = {}
        for key, steps in held.items():
            if not self._strict and key not in self.seen:
                continue
            known = self.seen[key].kind if key in self.seen else None
            kinds = {known or codes.UNSET, *(kind for kind, _ in steps)} - {codes.UNSET}
            if len(kinds) > 1:
                names = " and ".join(codes.KIND_NAMES[kind] for kind in sorted(kinds))
                return Conflict(
                    row, f"feature {quote(key[0])}: it is stored as both {names}. Pass features= without it."
                )
            if (kind := max(kinds, default=codes.UNSET)) != known:
                news[key] = kind
        if not news:
            return BadRow(row, not_example(payload))
        if len(self.seen) + sum(key not in self.seen for key in news) > MAX_FEATURES:
            cause = f"the records have over {MAX_FEATURES} distinct features, too many to infer."
            return Conflict(row, f"{cause} Pass features=, or parse=False if they are not Examples.")
        for key, kind in news.items():
            self.seen.setdefault(key, Seen()).kind = kind
        self._parser = None
        return None

    def features(self) -> Features:
        """A feature that is ever missing, or whose length varies, is a `VarLen`."""
        features: Features = {}
        for (name, in_lists), seen in sorted(self.seen.items()):
            if not self._strict and not seen.kind:
                continue
            if name in features:
                cause = f"feature {quote(name)} is both a context feature and a feature list."
                raise FeatureError(f"{cause} Pass features= with one of them.")
            spec = _spec(seen.kind, seen.widths, seen.widths.places) if in_lists else None
            features[name] = Sequence(spec) if spec else _spec(seen.kind, seen.lengths, self.records)
        return features

    def changes(self, payload: bytes) -> Features:
        """The specs that would differ had this record been seen too."""
        wider, before = copy.deepcopy(self), self.features()
        if any(wider.add(Records.of([payload]))):
            return {}
        return {name: spec for name, spec in wider.features().items() if spec != before.get(name)}


class Conflict(BadRow):
    """An Example that cannot be read alongside those before it."""


def _spec(kind: int, extent: Extent, places: int) -> Feature:
    dtype = codes.KIND_NAMES[kind or codes.BYTES]
    if not places or extent.filled < places or extent.least < extent.most:
        return VarLen(dtype)
    return Fixed(dtype, () if extent.most == 1 else (extent.most,))
