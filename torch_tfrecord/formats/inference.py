"""The specs of Examples as their metadata gives them, and a check of the specs that a user declares.

`ExampleFormat` uses this file when a dataset is made. With no `features=`, it asks `StoredSpecs` for the specs in our
indexes or in TFDS's features.json, and only if there are none does it infer them from the records (statistics.py).
With `features=`, it calls `refuse_misspelt` and `stored_as_whole_numbers`.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress

from torch_tfrecord.errors import DataError, FeatureError, printable, quote, quote_some
from torch_tfrecord.features import Features, can_be_inferred, optional_keys, stored_names, takes_whole_numbers
from torch_tfrecord.features.stored import merge_features
from torch_tfrecord.features.values import Key
from torch_tfrecord.formats.base import BaseFormat
from torch_tfrecord.formats.example import make_parser
from torch_tfrecord.formats.statistics import ExampleStatistics
from torch_tfrecord.index import tfds
from torch_tfrecord.index.lookup import Indexes
from torch_tfrecord.index.tfds import tfds_features
from torch_tfrecord.native import codes, core
from torch_tfrecord.records import Records
from torch_tfrecord.storage.shard import Shard

# The parts of a feature's name: a number, a word of camelCase, a word in capitals, or a sign that is no separator.
_WORD = re.compile(r"\d+|[A-Z]?[^\W\d_A-Z]+|[A-Z]+(?![a-z])|[^\w\s./:-]")
_TFDS_SUFFIXES = ("/ragged_flat_values", "/value")  # that TFDS's records add to a name in its features.json
_MOST_SPARSE_NAMES = 100
_FIRST_RECORDS = 256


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


def stored_features(payloads: BaseFormat, indexes: Indexes) -> Features | None:
    """The stored specs that hold for all the shards, if there are any. Raises where the shards' specs disagree."""
    stored = StoredSpecs(payloads, indexes)
    stored.refuse_differences()
    return stored.features()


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


def stored_as_whole_numbers(features: Features, indexes: Indexes, payloads: BaseFormat) -> set[Key]:
    """The stored features that hold int64, of those that a spec can read as either that or its own kind.

    Stored specs tell, or else the first records that have a value.
    """
    unknown = {key for name, spec in features.items() if takes_whole_numbers(spec) for key, _ in spec.wanted(name)}
    if not unknown:
        return set()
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
    return {key for key in unknown if kinds.get(key) == codes.INT64}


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
