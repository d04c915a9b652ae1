"""Statistics of one feature's values, gathered column by column in bounded memory.

Inference, `inspect`, `statistics()` and `vocabulary()` all fill an `Accumulator`, and `FeatureStatistics` is its
result. It keeps ranges, means and a sample in `Numbers`, and the commonest values in `NumberCounts` or `WordCounts`.

Every rank must get the same result to the last bit, though chunks end at other places on other machines. So values are
first gathered into blocks of a fixed size, and all arithmetic is done on those.
"""

from __future__ import annotations

import heapq
import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from torch_tfrecord.columns import Column, RaggedColumn, SplitArray
from torch_tfrecord.dtypes import FLOAT32_EXACT, Array, widen
from torch_tfrecord.errors import printable, quote
from torch_tfrecord.features import Feature

_TOP = 100
_TOP_SHOWN, _CHANNELS_SHOWN, _CHARACTERS_SHOWN = 3, 4, 20

MOST_DISTINCT = 2**16
_LONGEST_WORD = 256  # a longer text is a document or a file, and counting those would take their memory
_MOST_COLOURS = 4

_BLOCK_VALUES = 2**16
_MOST_SAMPLED = 1_000_000
_LEAST_SAMPLED = 128  # of each channel, however many there are

_BLOCK_WORDS = 2**16


class FeatureStatistics:
    """Figures about one feature. Those that do not apply, such as the mean of text, are None.

    A scalar, or a list of any length, has one number for each figure. A vector has a tensor, with an entry for each
    place along its last axis, and an image has one for each channel. NaN is left out of them all.

    Attributes:
        type: The values' dtype, or "bytes" or "str".
        count: How many samples have a value.
        missing: How many have none: it is absent or empty, or holds a NaN.
        min: The least value.
        max: The greatest.
        mean: Their mean.
        std: Their standard deviation, as NumPy's `std` gives it.
        top: Up to 100 of the commonest whole numbers or words, as pairs of a value and its count.
        distinct: How many different ones there are. It is None beyond 65,536, and a count may then be too low by
            two for every 65,536 values.
    """

    def __init__(self, values: Accumulator, samples: int, wrap: Callable[[Array], Any] = np.ndarray.tolist) -> None:
        """`wrap` makes the figure of a feature that has channels."""
        self.type, self.count, self.missing = values.type, values.count, samples - values.count
        self.top, self.distinct = values.commonest(_TOP)
        self.min: Any = None
        self.max: Any = None
        self.mean: Any = None
        self.std: Any = None
        self._sample: Array | None = None
        numbers = values.numbers
        if not (numbers and (moments := numbers.moments) and moments.values.any()):
            return
        self._wrap, self._has_channels = wrap, numbers.has_channels
        # A tensor of float64 would turn the features that it normalises into float64 too.
        is_large = np.abs([moments.least, moments.most], dtype=np.float64).max() >= FLOAT32_EXACT
        is_wide = moments.least.dtype == np.float64 or (moments.least.dtype.kind != "f" and is_large)
        self._dtype = np.float64 if is_wide or not numbers.has_channels else np.float32
        count = np.where(moments.values, moments.values, np.nan)
        self.min, self.max = self._figure(moments.least), self._figure(moments.most)
        self.mean = self._figure(np.where(moments.values, moments.mean, np.nan).astype(self._dtype))
        self.std = self._figure(np.sqrt(moments.squares / count).astype(self._dtype))
        self._sample = numbers.sample()

    def quantile(self, q: float | Sequence[float]) -> Any:
        """Return the value below which the fraction `q` of all lie, as NumPy's `quantile` does, or a list of several.

        It is exact up to a million values, and beyond that comes from a uniform sample of at least half a million.
        """
        if self._sample is None:
            raise TypeError("This feature has no numbers, so it has no quantiles.")
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a channel may have only NaN
            found = np.nanquantile(self._sample.astype(np.float64), q, axis=1).astype(self._dtype)
        return list(map(self._figure, found)) if np.ndim(q) else self._figure(found)

    def _figure(self, by_channel: Array) -> Any:
        return self._wrap(by_channel) if self._has_channels else by_channel.item()

    def _cells(self) -> dict[str, str]:
        figures = {name: figure_text(getattr(self, name)) for name in ("min", "max", "mean", "std")}
        counts = {"type": self.type, "count": f"{self.count:,}", "missing": f"{self.missing:,}"}
        return counts | figures | {"top": top_text(self.top)}

    def __repr__(self) -> str:
        return "\n".join(table_lines([(name, text) for name, text in self._cells().items() if text]))


class Statistics(dict[str, FeatureStatistics]):
    """The `FeatureStatistics` of each feature, by its name. It prints as a table."""

    def __repr__(self) -> str:
        rows = [{"feature": name} | feature._cells() for name, feature in self.items()]
        return "\n".join(table_lines([list(rows[0]), *(list(row.values()) for row in rows)])) if rows else "no features"


def table_lines(rows: Sequence[Sequence[str]]) -> list[str]:
    """Line up rows of cells. Control characters are escaped, since names and values come from the data."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells]


def figure_text(figure: Any) -> str:
    """Return a figure in a few digits, or those of its first channels. None gives ""."""
    figure = figure.tolist() if hasattr(figure, "tolist") else figure
    if isinstance(figure, list):
        more = ", ..." if len(figure) > _CHANNELS_SHOWN else ""
        return f"[{', '.join(map(figure_text, figure[:_CHANNELS_SHOWN]))}{more}]"
    if isinstance(figure, float):
        return f"{figure:.0f}" if 1e4 <= abs(figure) < 1e15 else f"{figure:.4g}"
    return "" if figure is None else str(figure)


def top_text(top: Sequence[Sequence[Any]]) -> str:
    """Return the first few values with their counts, such as `"cat" (34), "dog" (33)`."""
    return ", ".join(f"{_value_text(value)} ({count:,})" for value, count in top[:_TOP_SHOWN])


def _value_text(value: Any) -> str:
    if not isinstance(value, str | bytes):
        return str(value)
    start = value[:_CHARACTERS_SHOWN]
    return (quote(start) if isinstance(start, str) else repr(start)) + "..." * (len(value) > len(start))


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
    """Gathers all that is known about one feature. Inference calls `add_lengths` alone, and others `add` columns.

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


class Moments(NamedTuple):
    """Each field has an entry for each channel."""

    values: Array  # how many there were
    mean: Array
    squares: Array  # the sum of squared distances from the mean
    least: Array
    most: Array

    @staticmethod
    def of(block: Array) -> Moments:
        """`block` has a row for each channel."""
        wide, absent = block.astype(np.float64), np.isnan(block) if np.isnan(block.min()) else None
        values = np.full(len(block), block.shape[1]) - (0 if absent is None else absent.sum(axis=1))
        if absent is not None:
            wide[absent] = 0
        mean = wide.sum(axis=1) / np.maximum(values, 1)
        wide -= mean[:, None]
        if absent is not None:
            wide[absent] = 0
        squares = np.square(wide, out=wide).sum(axis=1)
        return Moments(values, mean, squares, np.fmin.reduce(block, axis=1), np.fmax.reduce(block, axis=1))

    def joined(self, other: Moments) -> Moments:
        """Chan's formula. A plain sum of squares would lose the deviation of large numbers, such as timestamps."""
        values, gap = self.values + other.values, other.mean - self.mean
        share = other.values / np.maximum(values, 1)
        mean = np.where(np.isfinite(gap), self.mean + gap * share, self.mean + other.mean)
        squares = self.squares + other.squares + gap * self.values * gap * share
        return Moments(values, mean, squares, np.fmin(self.least, other.least), np.fmax(self.most, other.most))

    def in_one_channel(self) -> Moments:
        values = self.values.sum(keepdims=True)
        mean = (self.mean * self.values).sum() / np.maximum(values, 1)
        squares = (self.squares + self.values * (self.mean - mean) ** 2).sum(keepdims=True)
        return Moments(values, mean, squares, np.fmin.reduce(self.least)[None], np.fmax.reduce(self.most)[None])


class Numbers:
    """The range, mean and deviation of a feature's numbers, a sample of them, and counts of whole ones.

    Numbers come in channels, each with figures of its own: an image's colours, or the places along a vector. Scalars
    have one channel. NaN stands for a missing value, and is left out of everything.

    `counts` is None where whole numbers are not to be counted. Without `samples`, there will be no quantiles.
    """

    def __init__(self, counts: NumberCounts | None, samples: bool) -> None:
        self.counts = counts
        # Without a sample, numpy.random is never imported, which would slow the command's start.
        self._random = np.random.default_rng(0) if samples else None
        self.moments: Moments | None = None
        self.has_channels = True  # until two values differ in their number, or one has none
        self._block: Array = np.empty((0, 0))
        self._filled = 0
        # One of every `_stride` neighbours is in the sample, chosen at random. So all values have the same chance.
        self._sample: list[Array] = []
        self._stride, self._sampled = 1, 0

    def add(self, values: Array, axis: int | None) -> None:
        """Take in an array, whose channels lie along `axis`, if it has any."""
        if self.has_channels and (axis is None or len(self._block) not in (0, values.shape[axis])):
            self._join_channels()
        if self.has_channels and axis is not None:
            values = np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
        else:
            values = values.reshape(1, -1)
        if len(self._block) != len(values) or not np.can_cast(values.dtype, self._block.dtype):
            self.flush()
            dtype = np.result_type(self._block, values) if len(self._block) else values.dtype
            self._block = np.empty((len(values), max(_BLOCK_VALUES // len(values), 1)), dtype)
        while count := min(values.shape[1], self._block.shape[1] - self._filled):
            self._block[:, self._filled : self._filled + count] = values[:, :count]
            values, self._filled = values[:, count:], self._filled + count
            if self._filled == self._block.shape[1]:
                self.flush()

    def flush(self) -> None:
        """Take in the values that wait for their block to fill."""
        if not self._filled:
            return
        block, self._filled = self._block[:, : self._filled], 0
        with np.errstate(all="ignore"):  # infinities are values too
            moments = Moments.of(block)
            self.moments = self.moments.joined(moments) if self.moments else moments
        present = block.ravel() if moments.values.sum() == block.size else block[~np.isnan(block)]
        if self.counts and len(present):
            self._count(present, self.counts)
        if self._random:
            self._add_to_sample((block if self.has_channels else present[None]).astype(_narrowest(moments)))

    def sample(self) -> Array:
        """Return the sample, with a row for each channel. It has all values, up to `_MOST_SAMPLED` of them."""
        if len(self._sample) != 1:
            self._sample = [np.concatenate(self._sample or [self._block[:, :0]], axis=1)]
        return self._sample[0]

    def _count(self, numbers: Array, counts: NumberCounts) -> None:
        """Floats count while they are all whole, since a column of whole numbers with gaps is read as floats."""
        if numbers.dtype.kind != "f":
            counts.add(numbers if numbers.dtype == np.uint64 else numbers.astype(np.int64, copy=False))
        elif (numbers == np.floor(numbers)).all() and float(np.abs(numbers).max()) <= 2**53:
            counts.add(numbers.astype(np.int64))
        else:
            self.counts = None

    def _add_to_sample(self, block: Array) -> None:
        if (chosen := self._one_of_every(self._stride, block)).size:
            self._sample.append(chosen)
            self._sampled += chosen.shape[1]
        while self._sampled > max(_MOST_SAMPLED // len(block), _LEAST_SAMPLED):
            self._sample, self._stride = [self._one_of_every(2, part) for part in self._sample], 2 * self._stride
            self._sampled = self.sample().shape[1]

    def _one_of_every(self, stride: int, values: Array) -> Array:
        if stride == 1:
            return values
        assert self._random
        places = np.arange(0, values.shape[1], stride)
        places += self._random.integers(stride, size=len(places), dtype=np.min_scalar_type(-stride))
        return np.asarray(values.take(places[: np.searchsorted(places, values.shape[1])], axis=1))

    def _join_channels(self) -> None:
        self.flush()
        with np.errstate(all="ignore"):
            self.has_channels, self.moments = False, self.moments and self.moments.in_one_channel()
        self._sample = [part.T.reshape(1, -1) for part in self._sample]
        self._sampled = sum(part.size for part in self._sample)


def _narrowest(moments: Moments) -> DTypeLike:
    """Return the smallest dtype that holds a block. The sample is most of the memory, and most int64 are small."""
    if moments.least.dtype.kind != "i":
        return moments.least.dtype
    return np.min_scalar_type(min(int(moments.least.min()), ~int(moments.most.max()), -1))


class NumberCounts:
    """How often each whole number has come. Counts are exact up to `limit` distinct values.

    Beyond that, rare values are forgotten as Misra and Gries proposed: each value has a weight that rises with its
    count, all weights are lowered until few enough are left above 0, and the others go. From then on, a number that
    comes only once in its block is forgotten at once. Each of the two can make a count too low by the number of all
    values divided by `limit`, but a value that is common throughout loses nothing.
    """

    def __init__(self, limit: int | None) -> None:
        self._limit, self.is_exact, self.total = limit, True, 0
        # Sorted distinct numbers, with their counts and weights. The first entry is the total, and the rest wait.
        self._parts: list[tuple[Array, Array, Array]] = []

    def add(self, block: Array) -> None:
        """Count some int64 or uint64."""
        low, self.total = block.min(), self.total + len(block)
        span, offsets = int(block.max()) - int(low), (block - low).view(np.uint64)
        if span < 2 * len(block):
            counts = np.bincount(offsets.view(np.int64))
            found = np.flatnonzero(counts > (0 if self.is_exact else 1))
            counts = counts[found]
        else:
            found, counts = _runs(np.sort(offsets.astype(np.uint32 if span < 2**32 else np.uint64)), not self.is_exact)
        numbers = found.astype(block.dtype) + low
        self._parts.append((numbers, counts, counts))
        # Waiting makes merging take linear time.
        if sum(len(part[0]) + 1 for part in self._parts) >= 2 * len(self._parts[0][0]):
            self._merge()

    def _merge(self) -> None:
        numbers, counts, weights = map(np.concatenate, zip(*self._parts, strict=True))
        order = np.argsort(numbers, kind="stable")
        numbers = numbers[order]
        lasts = _lasts(numbers)
        numbers = numbers[lasts]
        counts, weights = (np.diff(np.cumsum(one[order])[lasts], prepend=0) for one in (counts, weights))
        if self._limit and len(numbers) > self._limit:
            weights, self.is_exact = weights - _lowering(weights, self._limit), False
            kept = np.flatnonzero(weights > 0)
            numbers, counts, weights = numbers[kept], counts[kept], weights[kept]
        self._parts = [(numbers, counts, weights)]

    def commonest(self, most: int | None, least_count: int = 1) -> tuple[list[tuple[Any, int]], int]:
        """Return up to `most` values with their counts, commonest first and ties by value, and how many are known."""
        if len(self._parts) > 1:
            self._merge()
        numbers, counts, _ = self._parts[0]
        order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts >= least_count)][:most]
        return list(zip(numbers[order].tolist(), counts[order].tolist(), strict=True)), len(numbers)


class WordCounts:
    """Like `NumberCounts`, for str and bytes."""

    def __init__(self, limit: int | None) -> None:
        self._limit, self.is_exact, self.total = limit, True, 0
        self._counts, self._weights = Counter[Any](), Counter[Any]()
        self._waiting: list[Any] = []

    def add(self, words: list[Any]) -> None:
        """Count some str or bytes."""
        self._waiting += words
        self.total += len(words)
        whole = len(self._waiting) - len(self._waiting) % _BLOCK_WORDS
        for start in range(0, whole, _BLOCK_WORDS):
            self._add_block(self._waiting[start : start + _BLOCK_WORDS])
        del self._waiting[:whole]

    def _add_block(self, words: list[Any]) -> None:
        self._counts.update(words)
        if not self._limit:
            return
        self._weights.update(words)
        if len(self._weights) > self._limit:
            lowering, self.is_exact = _lowering(np.fromiter(self._weights.values(), np.int64), self._limit), False
            self._weights = Counter(
                {word: weight - lowering for word, weight in self._weights.items() if weight > lowering}
            )
            self._counts = Counter({word: self._counts[word] for word in self._weights})

    def commonest(self, most: int | None, least_count: int = 1) -> tuple[list[tuple[Any, int]], int]:
        """Do what `NumberCounts.commonest` does."""
        self._add_block(self._waiting)
        self._waiting = []
        pairs = [pair for pair in self._counts.items() if pair[1] >= least_count]
        ordered = heapq.nsmallest(most or len(pairs), pairs, lambda pair: (-pair[1], type(pair[0]) is str, pair[0]))
        return ordered, len(self._counts)


def _runs(ordered: Array, only_repeated: bool) -> tuple[Array, Array]:
    """Return the distinct values of a sorted array, or only those that it repeats, and how often each comes."""
    if only_repeated:
        ordered = ordered[np.flatnonzero(ordered[1:] == ordered[:-1])]
    lasts = _lasts(ordered)
    return ordered[lasts], np.diff(lasts, prepend=-1) + only_repeated


def _lasts(ordered: Array) -> Array:
    """Return where each run of equal values ends in a sorted array."""
    return np.flatnonzero(np.append(ordered[1:] != ordered[:-1], len(ordered) > 0))


def _lowering(weights: Array, limit: int) -> int:
    """Return the least amount that leaves at most `limit` of the weights above 0."""
    return int(np.sort(weights)[-limit - 1])
