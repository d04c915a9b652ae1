"""Telling a misspelt name from a feature that is simply absent. Both would read as a default, or as empty rows."""

from __future__ import annotations

import re
from collections import defaultdict
from contextlib import suppress

from google.protobuf.message import DecodeError

from torch_tfrecord import proto
from torch_tfrecord.errors import DataError, FeatureError, quote
from torch_tfrecord.features import Features, optional_keys, stored_names
from torch_tfrecord.formats.codec import Codec
from torch_tfrecord.formats.discovery import StoredSpecs
from torch_tfrecord.index.lookup import Sidecars
from torch_tfrecord.native import core
from torch_tfrecord.records import Records

# A number, a word of camelCase, a word in capitals, or a sign that does more than separate words.
_WORD = re.compile(r"\d+|[A-Z]?[^\W\d_A-Z]+|[A-Z]+(?![a-z])|[^\w\s./:-]")
_TFDS_SUFFIXES = ("/ragged_flat_values", "/value")  # what its records add to a name in features.json
_MOST_SPARSE_NAMES = 100


def refuse_misspelt(declared: Features, sidecars: Sidecars, payloads: Codec) -> None:
    """Raise if the data lacks a feature that may be absent, and has an undeclared one of nearly the same name."""
    optional = {name for name, _ in optional_keys(declared)}
    held: set[str] = set()
    if optional:
        with suppress(DataError):  # declared features need no metadata
            held |= StoredSpecs(payloads, sidecars).names()
    if optional <= held:
        return
    in_first: set[str] = set()
    for records in payloads.sample():
        in_first = in_first or _names_in(records.take(slice(1)))
        held |= _names_in(records)
        if optional <= held:  # usually in the first records
            return
    others = held - set(stored_names(declared))
    # So many names that come and go are a vocabulary, in which "word_cart" and "word_card" are both spelt right.
    sparse = {name for name in held - in_first if not _numbers(name)}
    if len(sparse) > _MOST_SPARSE_NAMES:
        others -= sparse
    if pair := _near_pair(optional - held, others):
        name, other = map(quote, pair)
        cause = f"feature {name}: no record that was sampled has it, but the data has {other}."
        fix = f"Correct the name. If it is right, declare {other} too."
        raise FeatureError(f"{cause} {fix}", path=payloads.shards[0].path)


def _names_in(records: Records) -> set[str]:
    """Merging takes time by the byte, where a survey takes it for every name in every record."""
    merged = proto.SequenceExample()
    for payload in core.slices(records.data, records.spans):
        with suppress(DecodeError, UnicodeDecodeError):  # reading reports it
            merged.MergeFromString(payload)
    return {*merged.context.feature, *merged.feature_lists.feature_list}


def _near_pair(names: set[str], others: set[str]) -> tuple[str, str] | None:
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
    """Names with different numbers are siblings, as "f_12" and "f_13" are."""
    return tuple(re.findall(r"\d+", name))


def _nearly_same(one: list[str], other: list[str]) -> bool:
    """Whether two names differ only in case, separators, plurals, and one slip of the hand in a word."""
    if _singulars("".join(one)) & _singulars("".join(other)):
        return True
    return len(one) == len(other) and all(
        any(a == b or _is_slip(a, b) for a in _singulars(word) for b in _singulars(other_word))
        for word, other_word in zip(one, other, strict=True)
    )


def _singulars(word: str) -> set[str]:
    """The word, and what it may be the plural of."""
    if len(word) < 3 or not word.endswith("s"):
        return {word}
    return {word, word[:-1], re.sub(r"(?<=[sxh])es$", "", word), re.sub(r"ies$", "y", word)}


def _is_slip(one: str, other: str) -> bool:
    """One letter swapped with the next, left out or replaced. The shorter a word, the more real ones are that near."""
    short, long = sorted((one, other), key=len)
    at = next((place for place, letter in enumerate(short) if letter != long[place]), len(short))
    if len(short) < len(long):
        return short[at:] == long[at + 1 :] and len(long) >= (4 if at else 5)  # not "min" and "xmin"
    if short[at : at + 2] == long[at : at + 2][::-1] and short[at + 2 :] == long[at + 2 :]:
        return len(long) >= 3
    # Not "mask" and "mark", "weight" and "height", or "gyrox" and "gyroy".
    return short[at + 1 :] == long[at + 1 :] and len(long) >= 5 and at > 0 and not {short[at], long[at]} <= set("xyz")
