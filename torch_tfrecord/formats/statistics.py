"""Gathering statistics of a format's records, to infer their features or to describe them to the user.

`Statistics` reads the records, and counts those that are good, damaged or refused. A subclass adds what it can learn
about each feature. The first two keep that in an `Accumulator`, as `statistics()` does.

- `ColumnStatistics` looks at decoded columns, so it serves any format whose specs are known.
- `ExampleStatistics` looks at Examples whose features are not known yet.
- `CellStatistics`, in csv/columns.py, looks at CSV cells whose types are not known yet.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Self

import numpy as np

from torch_tfrecord.errors import BadRow, DataError, FeatureError, quote
from torch_tfrecord.features import Feature, Features, Fixed, Sequence, VarLen
from torch_tfrecord.features.values import Output, Parsed
from torch_tfrecord.formats.base import BaseFormat, Request, decode_records
from torch_tfrecord.formats.example import NotExample, as_parsed, describe, make_parser, not_example_cause, parse
from torch_tfrecord.native import codes, core
from torch_tfrecord.records import DAMAGE, LENGTH, Records
from torch_tfrecord.statistics.accumulator import WITHOUT_QUANTILES, Accumulator, Range

MAX_FEATURES = 10_000
_MAX_PARSED = 2**20  # records times features, in one call of the parser
_NO_VALUES = "no record holds a value: the payloads are empty, or are not Examples. Pass parse=False for their bytes."


class Statistics(ABC):
    """What the records read so far have in common. A subclass implements `add`, and callers use `read`."""

    def __init__(self) -> None:
        self.records = 0  # that `add` took in
        self.refused = 0  # records that are intact, but that `add` could not take in
        self.damaged = 0  # places in the files where no intact record was found
        self.record_bytes = Range()  # the sizes of the intact records
        self.first_damage: DataError | None = None
        self.first_refusal: DataError | None = None
        self.first_error: DataError | None = None  # whichever of those two was met first

    @abstractmethod
    def add(self, records: Records) -> Iterable[BadRow]:
        """Take in some intact records and count them in `self.records`. Give a `BadRow` for each that is refused."""

    def read(self, format: BaseFormat, runs: Iterable[Records] | None = None) -> Self:
        """Take in these `runs` of the format's records, or by default its `records_to_examine`. Returns `self`."""
        for run in format.records_to_examine() if runs is None else runs:
            records = self.without_damaged(format, run)
            if records.size:
                self.record_bytes.add(records.table[:, LENGTH])
                if not self._examine(format, records):
                    break
        return self

    def without_damaged(self, format: BaseFormat, records: Records) -> Records:
        """Count the damaged ones among `records`, and return the others."""
        damaged = records.damaged()
        self.damaged += len(damaged)
        if damaged and not self.first_damage:
            self.first_damage = format.locate(records, damaged[0])
            self.first_error = self.first_error or self.first_damage
        return records.take(records.table[:, DAMAGE] == 0)

    def _examine(self, format: BaseFormat, records: Records) -> bool:
        """Add intact records, and return whether it is worth reading more."""
        for bad in self.add(records):
            self._refuse(format, records, bad)
        return True

    def _refuse(self, format: BaseFormat, records: Records, bad: BadRow) -> None:
        self.refused += 1
        if not self.first_refusal:
            self.first_refusal = format.locate(records, bad)
            self.first_error = self.first_error or self.first_refusal


class ColumnStatistics(Statistics):
    """Statistics of the columns that a format decodes. A record that it cannot decode is refused.

    Values are gathered only for the features in `measured`.
    """

    def __init__(self, format: BaseFormat, measured: Features) -> None:
        super().__init__()
        self.features = {name: Accumulator(WITHOUT_QUANTILES, spec) for name, spec in measured.items()}
        self._format = format

    def add(self, records: Records) -> list[BadRow]:
        decoded = decode_records(records, self._format, skip_errors=True, with_keys=False)
        self.records += len(decoded.rows)
        for name in self.features.keys() & decoded.columns.keys():
            self.features[name].add(decoded.columns[name])
        return decoded.bad


class Conflict(BadRow):
    """An Example that cannot be read with the same specs as those before it."""


class StoredFeature(Accumulator):
    """How Examples store one feature. Its `lengths` count a record's values or, for a feature list, its steps."""

    def __init__(self) -> None:
        super().__init__(WITHOUT_QUANTILES)
        self.kind = codes.UNSET  # bytes, float or int64, as soon as some record says which

    def add_output(self, output: Output, records: int) -> None:
        """Take in the lengths that the parser found for this feature in that many `records`."""
        _, counts, step_counts = output
        if isinstance(counts, int):
            self.add_lengths(np.array([counts]), times=records)
        else:
            self.add_lengths(np.frombuffer(counts, np.int64))
        if step_counts:
            self.add_step_lengths(np.frombuffer(step_counts, np.int64))


class ExampleStatistics(Statistics):
    """Finds out which features Examples hold, and infers a spec for each.

    Records go through the fast parser, which is told the features found so far. Only a record with a new feature
    stops that parser, and is then taken apart in Python.

    With `only`, features of other names are ignored. Without `skip_errors`, `read` raises at a `Conflict`.
    """

    def __init__(self, only: Iterable[str] | None = None, skip_errors: bool = True) -> None:
        super().__init__()
        # By name, and by whether the feature is among a SequenceExample's feature lists.
        self.stored = {(name, in_lists): StoredFeature() for name in only or () for in_lists in (False, True)}
        self.on_parsed: Callable[[Parsed], None] | None = None  # is called with the values that the parser finds
        self._takes_all = only is None
        self._skip_errors = skip_errors
        self._parser: core.Parser | None = None
        self._lookahead = 0  # further records to take apart when the parser next stops
        self._no_values: DataError | None = None  # the error to raise if no record turns out to have a value

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_parser": None}

    def specs(self) -> Features:
        """A spec for each feature. One that is ever missing, or whose length varies, gets a `VarLen`."""
        specs: Features = {}
        for (name, in_lists), feature in sorted(self.stored.items()):
            if not self._takes_all and not feature.kind:
                continue
            if name in specs:
                cause = f"feature {quote(name)} is both a context feature and a feature list."
                raise FeatureError(f"{cause} Pass features= with one of them.")
            if in_lists:
                specs[name] = Sequence(_spec(feature.kind, feature.step_lengths, feature.steps))
            else:
                specs[name] = _spec(feature.kind, feature.lengths, self.records)
        return specs

    def checked_specs(self) -> Features:
        """Return `specs()`, but raise if the payloads seem not to be Examples."""
        if self.first_refusal and self.refused > self.records:
            raise self.first_refusal
        if self._no_values and not any(feature.kind for feature in self.stored.values()):
            raise self._no_values
        return self.specs()

    def specs_changed_by(self, payload: bytes) -> Features:
        """The specs that would be new or different if this record had been read too."""
        wider, before = copy.deepcopy(self), self.specs()
        if any(wider.add(Records.of([payload]))):
            return {}
        return {name: spec for name, spec in wider.specs().items() if spec != before.get(name)}

    def add(self, records: Records) -> Iterator[BadRow]:
        """Refuses the records that are not Examples, and those that conflict with earlier ones."""
        start, stop = 0, records.size
        while start < records.size:
            stop = min(stop, start + _MAX_PARSED // (len(self.stored) + 1))
            kinds = {key: feature.kind for key, feature in self.stored.items()}
            self._parser = self._parser or make_parser(kinds, strict=self._takes_all)
            part = records.take(slice(start, stop))
            try:
                outputs = parse(self._parser, part)
            except ValueError as error:
                if good_rows := error.args[1]:  # take these first, and come back to the record after them
                    stop = start + good_rows
                elif bad := self._learn(records.payload(start), start):
                    yield bad
                    start, stop = start + 1, records.size
                else:
                    self._learn_ahead(records, start + 1)
                    stop = records.size
                continue
            for feature, output in zip(self.stored.values(), outputs, strict=True):
                feature.add_output(output, part.size)
            if self.on_parsed:
                places = {key: (place, kind) for place, (key, kind) in enumerate(kinds.items()) if kind}
                self.on_parsed(as_parsed(part, outputs, places, Request()))
            self.records += part.size
            start, stop = stop, records.size

    def _examine(self, format: BaseFormat, records: Records) -> bool:
        self._no_values = self._no_values or format.locate(records, BadRow(0, _NO_VALUES))
        super()._examine(format, records)
        return self.refused <= max(self.records, 100)  # or else these are plainly not Examples

    def _refuse(self, format: BaseFormat, records: Records, bad: BadRow) -> None:
        if isinstance(bad, Conflict) and not self._skip_errors:
            raise format.locate(records, bad)
        super()._refuse(format, records, bad)

    def _learn(self, payload: bytes, row: int) -> BadRow | None:
        """Note the new features and kinds in one record, so that the next parser takes it. Or say why it is bad."""
        try:
            held = describe(payload)
        except NotExample:
            return BadRow(row, not_example_cause(payload))
        new_kinds = {}
        for key, steps in held.items():
            if not self._takes_all and key not in self.stored:
                continue
            known = self.stored[key].kind if key in self.stored else None
            kinds = {known or codes.UNSET, *steps} - {codes.UNSET}
            if len(kinds) > 1:
                names = " and ".join(codes.KIND_NAMES[kind] for kind in sorted(kinds))
                cause = f"feature {quote(key[0])}: it is stored as both {names}."
                return Conflict(row, f"{cause} Pass features= without it.")
            if (kind := max(kinds, default=codes.UNSET)) != known:
                new_kinds[key] = kind
        if not new_kinds:
            return BadRow(row, not_example_cause(payload))
        if len(self.stored) + sum(key not in self.stored for key in new_kinds) > MAX_FEATURES:
            cause = f"the records have over {MAX_FEATURES} distinct features, too many to infer."
            return Conflict(row, f"{cause} Pass features=, or parse=False if they are not Examples.")
        for key, kind in new_kinds.items():
            self.stored.setdefault(key, StoredFeature()).kind = kind
        self._parser = None
        return None

    def _learn_ahead(self, records: Records, start: int) -> None:
        """Learn from the next few records as well, and from one more each time.

        Where every record brings new features, making a parser for each record would take quadratic time.
        """
        for row in range(start, min(start + self._lookahead, records.size)):
            self._learn(records.payload(row), row)
        self._lookahead += 1


def _spec(kind: int, lengths: Range, rows: int) -> Feature:
    """`Fixed` if all of the `rows`, which are records or steps, have the same number of values. Otherwise `VarLen`."""
    dtype = codes.KIND_NAMES[kind or codes.BYTES]
    if not rows or lengths.count < rows or lengths.least < lengths.most:
        return VarLen(dtype)
    return Fixed(dtype, () if lengths.most == 1 else (lengths.most,))
