"""`Accumulator`, which gathers all that is known about one feature."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from torch_tfrecord.columns import Column, RaggedColumn, SplitArray
from torch_tfrecord.dtypes import Array, widen
from torch_tfrecord.features import Feature
from torch_tfrecord.statistics.counts import NumberCounts, WordCounts
from torch_tfrecord.statistics.numbers import Numbers

MOST_DISTINCT = 2**16
_LONGEST_WORD = 256  # a longer text is a document or a file, and counting those would take their memory
_MOST_COLOURS = 4


class Detail(NamedTuple):
    """What to gather of the values."""

    quantiles: bool = True
    bounded: bool = True  # False counts every distinct value exactly, whatever memory that takes


WITHOUT_QUANTILES = Detail(quantiles=False)


@dataclass
class Range:
    """The least and the most of the whole numbers that were added, and how many numbers there were."""

    least: int = 0
    most: int = 0
    count: int = 0

    @property
    def bounds(self) -> tuple[int, int] | None:
        return (self.least, self.most) if self.count else None

    def add(self, numbers: Array, times: int = 1) -> None:
        """Count each of `numbers` that many `times`."""
        if len(numbers):
            least, most = int(numbers.min()), int(numbers.max())
            self.least = min(self.least, least) if self.count else least
            self.most = max(self.most, most) if self.count else most
            self.count += len(numbers) * times


class Accumulator:
    """Inference needs only the feature's lengths, and so calls `add_lengths` alone. Others call `add` with columns.

    `spec` is the feature's, if it is known. It tells an image from another array, and a list from a vector.
    """

    def __init__(self, detail: Detail, spec: Feature | None = None) -> None:
        self._detail, self._spec = detail, spec
        self.count = 0  # the rows that had a value: one that is not empty, and holds no NaN
        self.lengths = Range()  # of the rows' lists that are not empty
        self.step_lengths = Range()  # of the lists inside those, likewise
        self.steps = 0  # how many such inner lists there were, empty ones included
        self.sizes = Range()  # of texts, in bytes or characters
        self.numbers: Numbers | None = None
        self.words: WordCounts | None = None
        self.type = ""  # of the values: a dtype's name, "bytes" or "str"

    def add_lengths(self, lengths: Array, times: int = 1) -> None:
        self.lengths.add(lengths[lengths > 0], times)

    def add_step_lengths(self, lengths: Array) -> None:
        self.step_lengths.add(lengths[lengths > 0])
        self.steps += len(lengths)

    def add(self, column: Column) -> None:
        self.count += int(np.count_nonzero(self.add_values(column)))

    def add_values(self, column: Column) -> Array:
        """Take in the values alone, and return which rows have any."""
        if isinstance(column, RaggedColumn):
            present, ends = np.concatenate([[0], np.cumsum(self.add_values(column.items))]), np.cumsum(column.lengths)
            return np.asarray(present[ends] > present[ends - column.lengths])
        if isinstance(column, SplitArray):
            return np.concatenate([self._add_numbers(array) for array in column.arrays])
        if not isinstance(column, list):
            return self._add_numbers(column)
        if set(map(type, column)) <= {str, bytes}:
            return self._add_words(column)
        return np.array(list(map(self._add_row, column)), bool)

    def commonest(self, most: int | None, least_count: int = 1) -> tuple[list[tuple[Any, int]], int | None]:
        """Return up to `most` values with their counts, and how many distinct ones there are, if that is known."""
        if self.numbers:
            self.numbers.flush()
        has_numbers = self.numbers and self.numbers.moments and self.numbers.moments.values.any()
        counts = self.words or (self.numbers.counts if self.numbers and has_numbers else None)
        if not counts:
            return [], None
        pairs, distinct = counts.commonest(most, least_count)
        if counts.is_exact:
            return pairs, distinct
        # A value whose count is within the error may well be rarer than one that was forgotten.
        return [pair for pair in pairs if pair[1] > 2 * counts.total // MOST_DISTINCT], None

    def _add_row(self, row: Any) -> bool:
        """Take in a value that has no like in its column, such as an image of its own size."""
        if isinstance(row, np.ndarray):
            return bool(self._add_numbers(row[None])[0])
        if isinstance(row, list | str | bytes):
            return bool(self.add_values(row if isinstance(row, list) else [row]).any())
        return row is not None

    def _add_words(self, words: list[Any]) -> Array:
        sizes = np.fromiter(map(len, words), np.int64, len(words))
        self.sizes.add(sizes)
        if words:
            self.type = type(words[0]).__name__
            self.words = self.words or WordCounts(MOST_DISTINCT if self._detail.bounded else None)
            is_too_long = (sizes > _LONGEST_WORD) & self._detail.bounded
            self.words.add(list(itertools.compress(words, ((sizes > 0) & ~is_too_long).tolist())))
            self.words.is_exact &= not is_too_long.any()
        return sizes > 0

    def _add_numbers(self, rows: Array) -> Array:
        if not rows.size:
            return np.zeros(len(rows), bool)
        self.type = self.type or (rows.dtype.names or [rows.dtype.name])[0]
        if rows.dtype.kind == "c":
            return np.ones(len(rows), bool)
        rows = widen(rows)
        if not self.numbers:
            is_counted = rows.ndim <= 3 or not self._detail.bounded  # but not an image's pixels
            counts = NumberCounts(MOST_DISTINCT if self._detail.bounded else None) if is_counted else None
            self.numbers = Numbers(counts, self._detail.quantiles)
        self.numbers.add(rows.view(np.uint8) if rows.dtype == bool else rows, self._channel_axis(rows))
        if rows.dtype.kind != "f":
            return np.ones(len(rows), bool)
        return np.asarray(~np.isnan(rows) if rows.ndim == 1 else ~np.isnan(rows).reshape(len(rows), -1).any(axis=1))

    def _channel_axis(self, rows: Array) -> int | None:
        """Return the axis along which values get figures of their own: an image's channels, or else the last."""
        shape = rows.shape[1:]
        if not shape:
            return None
        if self._spec:
            element = self._spec.storage.element
            if element.encoding == "image":
                return -3 if len(shape) >= 3 else None
            if (element.element_shape or ())[-1:] == (-1,):
                return None
        if len(shape) >= 3 and shape[-3] <= _MOST_COLOURS < shape[-1]:
            return -3
        is_grey_image = len(shape) == 2 and rows.dtype == np.uint8 and min(shape) > _MOST_COLOURS
        return None if is_grey_image else -1
