"""Words as int64 ids, for embeddings."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_tfrecord.columns import Column
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, require_int
from torch_tfrecord.features.base import Item, hashable, spell
from torch_tfrecord.features.fixed import Plain
from torch_tfrecord.features.values import Values
from torch_tfrecord.native import core
from torch_tfrecord.records import Records

_WORDS_SHOWN = 20


@dataclass(frozen=True, repr=False)
class Category(Item):
    encoding = "text"

    @property
    def item_dtype(self) -> str:
        return "int64"

    @property
    def item_shape(self) -> tuple[int, ...]:
        return ()

    def ids(self, data: Array, spans: Array) -> Array:
        """The id of each span of `data`. A `BadRow` counts in spans."""
        raise NotImplementedError

    def ids_of(self, words: list[bytes]) -> Array:
        joined = Records.of(words)
        return self.ids(joined.data, joined.spans)

    def decode_items(self, values: Values) -> Column:
        return self.ids(values.data, values.flat)

    def defaults(self, default: Any, shape: tuple[int, ...]) -> Array:
        """A default is a word, or else the id itself."""
        if np.array(default).dtype.kind not in "SU":
            return Plain("int64").defaults(default, shape)
        try:
            return self.ids_of(Plain("bytes").defaults(default, shape).tolist())
        except BadRow:
            raise ValueError("it is not in the vocabulary") from None


@dataclass(frozen=True, repr=False)
class Hashed(Category):
    """Text or bytes as an int64 below `buckets`, equal to `tf.strings.to_hash_bucket_fast`.

    It stands alone, or in place of a dtype: `Ragged(Hashed(1_000_000))`.
    """

    buckets: int

    def __post_init__(self) -> None:
        require_int("buckets", self.buckets, 1)
        self._set(buckets=_int64("buckets", self.buckets))

    def ids(self, data: Array, spans: Array) -> Array:
        ids = np.empty(len(spans), np.int64)
        core.hash_buckets(data, spans, self.buckets, ids)
        return ids


@dataclass(frozen=True, repr=False)
class Lookup(Category):
    """Text or bytes as their int64 place in `vocabulary`. Other values give `unknown`, or without it an error.

    It stands alone, or in place of a dtype: `VarLen(Lookup(["cat", "dog"], unknown=-1))`.
    """

    vocabulary: Any
    unknown: int | None = None

    def __post_init__(self) -> None:
        listed = isinstance(self.vocabulary, Iterable) and not isinstance(self.vocabulary, str | bytes | Set | Mapping)
        words = hashable(list(self.vocabulary)) if listed else ()
        if not words or not all(isinstance(word, str | bytes) for word in words):
            found = f"{self.vocabulary!r:.80}"
            raise ValueError(f"vocabulary must be a list of str or bytes in the order of their ids, not {found}.")
        encoded = [word.encode() if isinstance(word, str) else word for word in words]
        if len(set(encoded)) < len(encoded):
            raise ValueError(f"vocabulary has {Counter(encoded).most_common(1)[0][0]!r:.80} twice. Remove one.")
        if self.unknown is not None:
            require_int("unknown", self.unknown, -(2**63))
            self._set(unknown=_int64("unknown", self.unknown))
        self._set(vocabulary=words, _table=core.Vocabulary(encoded))

    def __reduce__(self) -> tuple[Any, ...]:
        return Lookup, (self.vocabulary, self.unknown)

    def code(self, prefix: str = "tfr.") -> str:
        """A repr, which has no prefix, goes into messages and so leaves out a long vocabulary."""
        if prefix or len(self.vocabulary) <= _WORDS_SHOWN:
            return super().code(prefix)
        return f"Lookup(<{len(self.vocabulary)} words from {spell(self.vocabulary[0])}>, unknown={self.unknown})"

    def ids(self, data: Array, spans: Array) -> Array:
        ids = np.empty(len(spans), np.int64)
        stranger = vars(self)["_table"].find(data, spans, self.unknown or 0, ids)
        if stranger >= 0 and self.unknown is None:
            (word,) = core.slices(data, spans[stranger : stranger + 1])
            raise BadRow(stranger, f"{word[:80]!r} is not in the vocabulary. Add it, or give the Lookup an unknown=.")
        return ids


def _int64(name: str, value: int) -> int:
    if value >= 2**63:
        raise ValueError(f"{name} must fit in an int64, and {value} does not.")
    return operator.index(value)
