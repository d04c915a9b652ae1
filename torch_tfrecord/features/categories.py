"""`Hashed` and `Lookup`: the specs that turn words or whole numbers into int64 ids, for embeddings."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from torch_tfrecord.columns import Column
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, require_int
from torch_tfrecord.features.base import Element, Values, hashable, literal
from torch_tfrecord.features.fixed import Plain
from torch_tfrecord.native import codes, core
from torch_tfrecord.records import Records

_WORDS_SHOWN = 20  # a repr leaves out a longer vocabulary


@dataclass(frozen=True, repr=False)
class Category(Element):
    """The base of the specs that give each word or number an id. A subclass defines `ids`, which CSV calls too."""

    encoding = "text"

    @property
    def element_dtype(self) -> str:
        return "int64"

    @property
    def element_shape(self) -> tuple[int, ...]:
        return ()

    def ids(self, data: Array, spans: Array) -> Array:
        """The id of the word in each span of `data`. A `BadRow` gives the bad word's place in `spans`."""
        raise NotImplementedError

    def ids_of(self, words: list[bytes]) -> Array:
        joined = Records.of(words)
        return self.ids(joined.data, joined.spans)

    def ids_of_numbers(self, numbers: Array) -> Array:
        """The id of each whole number, which is that of its decimal digits, as in Keras's `Hashing`."""
        words = _digits_of_floats(numbers) if numbers.dtype.kind == "f" else numbers.astype("S20")
        spans = np.stack([np.arange(len(words)) * words.itemsize, np.char.str_len(words)], axis=1).astype(np.int64)
        return self.ids(words.view(np.uint8), spans)

    def decode_elements(self, values: Values) -> Column:
        return self.ids_of_numbers(values.flat) if values.flat.ndim == 1 else self.ids(values.data, values.flat)

    def defaults(self, default: Any, shape: tuple[int, ...]) -> Array:
        """A default may be a word, which stands for its id, or the id itself. A number is always an id."""
        if np.array(default).dtype.kind not in "SU":
            return Plain("int64").defaults(default, shape)
        try:
            return self.ids_of(Plain("bytes").defaults(default, shape).tolist())
        except BadRow:
            raise ValueError("it is not in the vocabulary") from None


@dataclass(frozen=True, repr=False)
class Hashed(Category):
    """A word or a whole number, hashed to an int64 id.

    The ids are those of `tf.strings.to_hash_bucket_fast`, so trained embeddings carry over. A number is hashed as its
    digits, as in Keras's `Hashing`. Alone, the spec reads one value from each record or CSV row. It can also stand in
    place of a dtype: `Ragged(Hashed(1000))` reads any number of them, and `Fixed(Hashed(1000), default="")` one that
    may be missing.

    Args:
        buckets: The number of ids. They go from 0 to `buckets - 1`.

    Examples:
        >>> batch = next(iter(tfr.TFRecordDataset("data/train-*", {"word": tfr.Hashed(1000)}, batch_size=4)))
        >>> batch["word"].tolist()  # cat, dog, bird, cat
        [96, 112, 532, 96]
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
    """A word or a whole number, turned into its int64 place in a vocabulary.

    Alone, the spec reads one value from each record or CSV row. It can also stand in place of a dtype, as in
    `VarLen(Lookup(["cat", "dog"]))`. A vocabulary of numbers also reads floats such as 7.0, and CSV's true and false.

    Args:
        vocabulary: A list of str and bytes, or else of whole numbers, in the order of their ids, from 0. Nothing may
            be in it twice. `dataset.vocabulary(key)` makes one. If it has a number from 2**63 up and none below 0,
            a stored int64 is read as uint64, which is how TFDS stores those.
        unknown: The id of every other value. Without it, such a value is an error.

    Examples:
        >>> features = {"word": tfr.Lookup(["dog", "cat"], unknown=-1)}
        >>> batch = next(iter(tfr.TFRecordDataset("data/train-*", features, batch_size=3)))
        >>> batch["word"].tolist()  # cat, dog, bird
        [1, 0, -1]
    """

    vocabulary: Any
    unknown: int | None = None

    def __post_init__(self) -> None:
        listed = isinstance(self.vocabulary, Iterable) and not isinstance(self.vocabulary, str | bytes | Set | Mapping)
        words = hashable(list(self.vocabulary)) if listed else ()
        are_numbers = all(type(word) is int for word in words)
        if not words or not (are_numbers or all(isinstance(word, str | bytes) for word in words)):
            rule = "a list of str or bytes, or else of whole numbers, in the order of their ids"
            raise ValueError(f"vocabulary must be {rule}, not {self.vocabulary!r:.80}.")
        encoded = [word if isinstance(word, bytes) else str(word).encode() for word in words]
        if len(set(encoded)) < len(encoded):
            twice = Counter(words if are_numbers else encoded).most_common(1)[0][0]
            raise ValueError(f"vocabulary has {twice!r:.80} twice. Remove one.")
        if self.unknown is not None:
            require_int("unknown", self.unknown, -(2**63))
            self._set(unknown=_int64("unknown", self.unknown))
        is_unsigned = are_numbers and min(words) >= 0 and max(words) >= 2**63
        self._set(vocabulary=words, _table=core.Vocabulary(encoded), _is_unsigned=is_unsigned)

    @property
    def kind(self) -> int:
        return codes.INT64 if isinstance(self.vocabulary[0], int) else codes.BYTES

    def decode_elements(self, values: Values) -> Column:
        if vars(self)["_is_unsigned"] and values.flat.dtype == np.int64:  # TFDS stores a uint64 as the bits of an int64
            return self.ids_of_numbers(values.flat.view(np.uint64))
        if values.flat.dtype == np.float32 and (in_doubt := np.isin(values.flat, self._rounded)).any():
            cause = "it is stored as float32, which cannot tell a number of the vocabulary from its neighbours."
            raise BadRow(int(in_doubt.argmax()), f"{cause} Store it as int64.")
        return super().decode_elements(values)

    @cached_property
    def _rounded(self) -> Array:
        """What float32 makes of the numbers of the vocabulary that it cannot hold."""
        large = [number for number in self.vocabulary if 2**24 < abs(number) < 2**64]
        return np.array([number for number in large if int(np.float32(number)) != number], np.float32)

    def defaults(self, default: Any, shape: tuple[int, ...]) -> Array:
        ids = super().defaults(default, shape)
        for number in ids[ids > max(len(self.vocabulary) + 1, self.unknown or 0)].tolist():
            if number in self.vocabulary:
                raise ValueError(f'a number there is an id. For the id of the value {number}, write "{number}"')
        return ids

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the arguments, from which the C core's table is built again."""
        return Lookup, (self.vocabulary, self.unknown)

    def code(self, prefix: str = "tfr.") -> str:
        """With no prefix this is the repr, which goes into messages and so leaves out a long vocabulary."""
        if prefix or len(self.vocabulary) <= _WORDS_SHOWN:
            return super().code(prefix)
        return f"Lookup(<{len(self.vocabulary)} words from {literal(self.vocabulary[0])}>, unknown={self.unknown})"

    def ids(self, data: Array, spans: Array) -> Array:
        ids = np.empty(len(spans), np.int64)
        first_unknown = vars(self)["_table"].find(data, spans, self.unknown or 0, ids)
        if first_unknown >= 0 and self.unknown is None:
            (word,) = core.slices(data, spans[first_unknown : first_unknown + 1])
            cause = f"{word.decode() if self.kind == codes.INT64 else repr(word[:80])} is not in the vocabulary."
            raise BadRow(first_unknown, f"{cause} Add it, or give the Lookup an unknown=.")
        return ids


def _digits_of_floats(numbers: Array) -> Array:
    """Spell 7.0 as "7". Any other float keeps its point, exponent or "nan", and so is in no vocabulary of numbers."""
    is_whole = (numbers == np.floor(numbers)) & (np.abs(numbers) < 2**63)
    words = np.where(is_whole, numbers, 0).astype(np.int64).astype("S20")
    words[~is_whole] = numbers[~is_whole].astype("S20")
    return words


def _int64(name: str, value: int) -> int:
    if value >= 2**63:
        raise ValueError(f"{name} must fit in an int64, and {value} does not.")
    return operator.index(value)
