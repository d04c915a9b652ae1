"""Choosing a feature for each CSV column."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torch_tfrecord.decoders.csv.dialect import Dialect
from torch_tfrecord.decoders.csv.rows import FLOAT32_EXACT
from torch_tfrecord.decoders.csv.spelling import is_nearly_number, may_be_ids
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError
from torch_tfrecord.features import Fixed
from torch_tfrecord.native import codes

_STRAY_WORDS = 3
_FAILED_FORMULAS = frozenset(("#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!"))


@dataclass
class Tally:
    """What the cells of one column have looked like."""

    states: Array = field(default_factory=lambda: np.zeros(codes.CELL_BOOL + 1, np.int64))
    largest: float = 0.0
    is_padded: bool = False  # some whole number has leading zeros, as codes have
    has_lists: bool = False  # of ids, such as 3,4 where the comma is known to be no decimal mark
    words: dict[str, bool] = field(default_factory=dict)  # the first few, and whether each stands for a number
    first_word: DataError | None = None
    first_list: DataError | None = None  # for a cell such as 101,205, which was counted as a number
    shows_thousands: bool = False  # by a cell that is no list, such as 1,024 or 1,234.5

    def add(self, values: Array, states: Array) -> None:
        is_padded = states == codes.CELL_PADDED
        self.is_padded |= bool(is_padded.any())
        states = np.where(is_padded, codes.CELL_WHOLE, states)
        self.states += np.bincount(states, minlength=len(self.states))
        self.largest = max(
            self.largest, float(np.abs(values[np.isfinite(values) | (states == codes.CELL_HUGE)]).max(initial=0))
        )

    def wants_words(self) -> bool:
        return len(self.words) < 50

    def add_words(self, words: Sequence[str], dialect: Dialect) -> None:
        if dialect.delimiter not in ",;":
            has_points = dialect.is_decimal_sure and dialect.decimal == "."
            self.has_lists |= any(may_be_ids(word) and (has_points or word.count(",") > 1) for word in words)
        self.words |= {word: is_nearly_number(word) or word in _FAILED_FORMULAS for word in words}

    def is_spoiled(self) -> bool:
        """Whether it is numbers but for a stray word or their spelling. To call that text would be to misread."""
        if self.is_padded or (self.has_lists and not self.states[codes.CELL_FINE]):
            return False
        numbers, words = self.states[[codes.CELL_FINE, codes.CELL_WHOLE]].sum(), self.states[codes.CELL_BAD]
        stray = len(self.words) <= _STRAY_WORDS and numbers >= (3 if words <= _STRAY_WORDS else 10) * words
        return bool(self.words) and (stray or all(self.words.values()))

    def feature(self) -> Fixed:
        real, missing, text, _, whole, huge, bools = self.states.tolist()
        if text or self.is_padded or (huge and not real) or math.isinf(self.largest) or (bools and (real or whole)):
            return Fixed("str", default="")
        if bools:
            return Fixed("float32", default=math.nan) if missing else Fixed("bool")
        if whole and not (real or missing):
            return Fixed("int64")
        if not real and self.largest >= 2**53:
            return Fixed("str", default="")  # identifiers with gaps, which no float can hold
        return Fixed("float64" if self.largest >= FLOAT32_EXACT - 0.5 else "float32", default=math.nan)


def from_record_default(entry: Any) -> Fixed:
    """An entry of TensorFlow's `record_defaults`: a value, a list of one or none, or a dtype."""
    entry = getattr(entry, "as_numpy_dtype", entry)  # TensorFlow's dtypes and tensors
    entry = np.asarray(entry) if hasattr(entry, "__tf_tensor__") else entry
    if isinstance(entry, type | np.dtype) or type(entry).__name__ == "dtype":
        return Fixed("bytes" if entry in (object, np.object_) else entry)
    values = entry.tolist() if hasattr(entry, "tolist") else entry
    values = list(values) if isinstance(values, list | tuple) else [values]
    if len(values) > 1:
        raise ValueError(f"An entry of record_defaults holds one value or none, not {entry!r}.")
    default = values[0] if values else None
    if isinstance(default, str | bytes):
        return Fixed(type(default), default=default)
    if hasattr(entry, "dtype"):
        return Fixed("str" if getattr(entry.dtype, "kind", "") in ("U", "S", "O") else entry.dtype, default=default)
    # TensorFlow makes a Python int an int32. We keep to int64, which torch's losses and embeddings take.
    return Fixed("float32" if default is None else type(default), default=default)
