"""Finding out which features the data holds, from its records and from its metadata.

`Statistics` reads records, and counts those that are good, damaged or refused. A subclass adds what it can learn about
each feature: `ColumnStatistics` and `ExampleStatistics` here, and `CellStatistics` in csv/columns.py.

With no `features=`, `ExampleFormat` asks `StoredSpecs` for the specs in our indexes or in TFDS's features.json, and
only if there are none does it infer them from the records. With `features=`, it calls `refuse_misspelt` and
`find_kinds`.
"""

from __future__ import annotations

import copy
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from typing import Self

import numpy as np

from torch_tfrecord.errors import BadRow, DataError, FeatureError, printable, quote, quote_some
from torch_tfrecord.features import (
    Feature,
    Features,
    Fixed,
    Sequence,
    VarLen,
    can_be_inferred,
    optional_keys,
    second_kind,
    stored_names,
)
from torch_tfrecord.features.base import Key, Output, Parsed
from torch_tfrecord.features.stored import merge_features
from torch_tfrecord.formats.base import BaseFormat, Request, decode_records
from torch_tfrecord.formats.example import NotExample, as_parsed, describe, make_parser, not_example_cause, parse
from torch_tfrecord.index import tfds
from torch_tfrecord.index.lookup import Indexes
from torch_tfrecord.index.tfds import tfds_features
from torch_tfrecord.native import codes, core
from torch_tfrecord.records import DAMAGE, LENGTH, Records
from torch_tfrecord.statistics import WITHOUT_QUANTILES, Accumulator, Range
from torch_tfrecord.storage.stores import Shard

MAX_FEATURES = 10_000
_MAX_PARSED = 2**20  # records times features, in one call of the parser
_NO_VALUES = "no record holds a value: the payloads are empty, or are not Examples. Pass parse=False for their bytes."

# The parts of a feature's name: a number, a word of camelCase, a word in capitals, or a sign that is no separator.
_WORD = re.compile(r"\d+|[A-Z]?[^\W\d_A-Z]+|[A-Z]+(?![a-z])|[^\w\s./:-]")
_TFDS_SUFFIXES = ("/ragged_flat_values", "/value")  # that TFDS's records add to a name in its features.json
_MOST_SPARSE_NAMES = 100
_FIRST_RECORDS = 256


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


class StoredSpecs:
    """The specs that our indexes and TFDS's metadata give for the shards of `payloads`, merged over all shards."""

    def __init__(self, payloads: BaseFormat, indexes: Indexes) -> None:
        self._payloads = payloads
        self._parts: list[tuple[Shard, Features]] = []  # each different set of specs, with the first shard that has it
        self._without: list[Shard] = []  # shards with no stored specs
        self._undecoded: list[str] = []  # the features whose TFDS types have no spec in this package
        filled = [shard for shard in payloads.shards if shard.size and shard.count != 0]
        known: set[int | str] = set()  # many shards share one index or one features.json
        for shard in filled or payloads.shards:
            indexed, file = indexes.features.get(shard.number), indexes.tfds_features.get(shard.number)
            if indexed and id(indexed) not in known:
                known.add(id(indexed))
                self._parts.append((shard, indexed))
            elif file and not indexed and file[1].name not in known:
                known.add(file[1].name)
                features, others = tfds_features(tfds.load_json(*file))
                self._parts.append((shard, features))
                self._undecoded += others
            elif filled and not (indexed or file):
                self._without.append(shard)
        # `_clashing` names the features that no one spec reads in all shards.
        self._merged, self._clashing = merge_features([features for _, features in self._parts])

    def names(self) -> set[str]:
        """The stored names of all features that any shard's specs read."""
        return {name for _, features in self._parts for name in stored_names(features)}

    def kinds(self) -> dict[Key, int]:
        """The kind of each stored feature that the merged specs read."""
        return dict(wanted for name, spec in self._merged.items() for wanted in spec.wanted(name))

    def features(self) -> Features | None:
        """The merged specs, or None if some shard has no stored specs, so that they must be inferred.

        A feature on which the shards disagree, or whose TFDS type is unknown, is inferred and comes as it is stored.
        """
        if self._without or not self._parts:
            return None
        features = dict(self._merged)
        if self._undecoded:
            inferred = ExampleStatistics().read(self._payloads).checked_specs()
            features |= {name: spec for name, spec in inferred.items() if name not in features}
        elif self._clashing:
            features |= ExampleStatistics(self._clashing).read(self._payloads).specs()
        return features or None

    def refuse_differences(self, names: Collection[str] | None = None) -> None:
        """Raise if a feature (of `names`, if given) would lose its dtype or shape because the shards disagree."""
        for name in self._clashing:
            if names is None or name in names:
                raise self._clash(name)
        if not self._without:
            return
        for name, spec in self._merged.items():
            if (names is None or name in names) and not can_be_inferred(spec):
                other = next(shard for shard, features in self._parts if name in features)
                cause = f"it has no stored specs, while {printable(other.path)} stores {quote(name)} as {spec!r}."
                fix = "Read it apart or, if it holds the same, pass the other shards' dataset.features as features=."
                raise FeatureError(f"{cause} {fix}", path=self._without[0].path)

    def refuse_undecoded(self, found: Features) -> None:
        """Raise if `found` has a numeric feature whose TFDS type only that dataset's Python code can decode.

        The stored numbers would be mistaken for decoded ones. Nobody makes that mistake with bytes, so they pass.
        """
        for name, spec in found.items():
            if self._undecoded and name not in self._merged and spec.storage.kind != codes.BYTES:
                cause = f"feature {quote(name)} has a TFDS type that cannot be decoded here."
                fix = f"List the features that you want, and it comes as it is stored: features=[{quote_some(found)}]."
                raise FeatureError(f"{cause} {fix}", path=self._parts[0][0].path)

    def _clash(self, name: str) -> FeatureError:
        specs = [(shard, features.get(name)) for shard, features in self._parts]
        first, spec = next(pair for pair in specs if pair[1])
        shard, other = next(pair for pair in specs if pair[1] != spec)
        here = f"it is stored as {other!r} here" if other else "it is absent here"
        cause = f"feature {quote(name)}: {here}, and is {spec!r} in {printable(first.path)}. No one spec reads both."
        return FeatureError(f"{cause} Read them as separate datasets, or pass features=.", path=shard.path)


def refuse_misspelt(declared: Features, indexes: Indexes, payloads: BaseFormat) -> None:
    """Raise if the data lacks a feature that may be absent, and has an undeclared one of nearly the same name.

    Otherwise a misspelt name, such as "lable", would silently read as its default or as empty rows.
    """
    optional = {name for name, _ in optional_keys(declared)}
    held: set[str] = set()
    if optional:
        with suppress(DataError):  # declared features need no metadata
            held |= StoredSpecs(payloads, indexes).names()
    if optional <= held:
        return
    in_first: set[str] = set()  # the names in the first record
    for records in payloads.records_to_examine():
        if not in_first and optional <= held | _with_values(declared, records.take(slice(_FIRST_RECORDS))):
            return  # as is usual, so protobuf need not be imported
        in_first = in_first or _names_in(records.take(slice(1)))
        held |= _names_in(records)
        if optional <= held:
            return
    others = held - set(stored_names(declared))
    # Very many names that come and go are a vocabulary, in which "word_cart" and "word_card" are both spelt right.
    sparse = {name for name in held - in_first if not _numbers(name)}
    if len(sparse) > _MOST_SPARSE_NAMES:
        others -= sparse
    if pair := _near_pair(optional - held, others):
        name, other = map(quote, pair)
        cause = f"feature {name}: no record that was sampled has it, but the data has {other}."
        fix = f"Correct the name. If it is right, declare {other} too."
        raise FeatureError(f"{cause} {fix}", path=payloads.shards[0].path)


def find_kinds(features: Features, indexes: Indexes, payloads: BaseFormat) -> dict[Key, int]:
    """The kinds of the stored features whose specs can read either their own kind or a `second_kind`.

    Stored specs tell, or else the first records that have a value.
    """
    unknown = {key for name, spec in features.items() if second_kind(spec) for key, _ in spec.wanted(name)}
    if not unknown:
        return {}
    kinds: dict[Key, int] = {}
    with suppress(DataError):  # declared features need no metadata
        kinds = StoredSpecs(payloads, indexes).kinds()
    if not_stored := unknown - kinds.keys():
        statistics = ExampleStatistics(name for name, _ in not_stored)
        for records in payloads.records_to_examine():
            list(statistics.add(records))  # reading reports the records that it refuses
            kinds = {key: feature.kind for key, feature in statistics.stored.items() if feature.kind} | kinds
            if unknown <= kinds.keys():
                break
    return {key: kinds[key] for key in unknown & kinds.keys()}


def _with_values(declared: Features, records: Records) -> set[str]:
    """The stored names of the declared features that have a value in these Examples."""
    kinds = dict(wanted for name, spec in declared.items() for wanted in spec.wanted(name))
    with suppress(ValueError):  # reading reports it
        outputs = make_parser(kinds, False).parse(records.data, records.table)
        return {name for (name, _), (_, counts, _) in zip(kinds, outputs, strict=True) if counts != 0}
    return set()


def _names_in(records: Records) -> set[str]:
    """The names of all features in these Examples.

    Merging them takes time in proportion to their bytes. `ExampleStatistics` would take it for every name in every
    record.
    """
    from google.protobuf.message import DecodeError

    from torch_tfrecord import proto

    merged = proto.SequenceExample()
    for payload in core.slices(records.data, records.spans):
        with suppress(DecodeError, UnicodeDecodeError):  # reading reports it
            merged.MergeFromString(payload)
    return {*merged.context.feature, *merged.feature_lists.feature_list}


def _near_pair(names: set[str], others: set[str]) -> tuple[str, str] | None:
    """The first of `names` that is nearly the same as one of `others`, and that other name."""
    by_numbers = defaultdict(list)
    for other in sorted(others):
        by_numbers[_numbers(other)].append((other, _words(other)))
    for name in sorted(names):
        words, suffixed = _words(name), [name + suffix for suffix in _TFDS_SUFFIXES]
        for other, other_words in by_numbers[_numbers(name)]:
            if other in suffixed or _nearly_same(words, other_words):
                return name, other
    return None


def _words(name: str) -> list[str]:
    return [word.casefold() for word in _WORD.findall(name)]


def _numbers(name: str) -> tuple[str, ...]:
    """The numbers in a name. Names whose numbers differ, such as "f_12" and "f_13", are never taken for a typo."""
    return tuple(re.findall(r"\d+", name))


def _nearly_same(words: list[str], other_words: list[str]) -> bool:
    """Whether two names, given as their words, differ only in case, separators, plurals and one typo to a word."""
    if _singulars("".join(words)) & _singulars("".join(other_words)):
        return True
    return len(words) == len(other_words) and all(
        any(a == b or _is_typo(a, b) for a in _singulars(word) for b in _singulars(other_word))
        for word, other_word in zip(words, other_words, strict=True)
    )


def _singulars(word: str) -> set[str]:
    """The word, and what it may be the plural of."""
    if len(word) < 3 or not word.endswith("s"):
        return {word}
    return {word, word[:-1], re.sub(r"(?<=[sxh])es$", "", word), re.sub(r"ies$", "y", word)}


def _is_typo(word: str, other: str) -> bool:
    """Whether two words differ by one letter that is swapped with the next, left out or replaced.

    Short words do not count, because the shorter a word is, the more real words are that near to it.
    """
    short, long = sorted((word, other), key=len)
    at = next((place for place, letter in enumerate(short) if letter != long[place]), len(short))
    if len(short) < len(long):
        return short[at:] == long[at + 1 :] and len(long) >= (4 if at else 5)  # not "min" and "xmin"
    if short[at : at + 2] == long[at : at + 2][::-1] and short[at + 2 :] == long[at + 2 :]:
        return len(long) >= 3
    # Not "mask" and "mark", "weight" and "height", or "gyrox" and "gyroy".
    return short[at + 1 :] == long[at + 1 :] and len(long) >= 5 and at > 0 and not {short[at], long[at]} <= set("xyz")
