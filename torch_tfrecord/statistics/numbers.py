"""`Numbers`: the range, mean and deviation of a feature's numbers, a sample of them, and counts of whole ones.

Numbers come in channels, each with figures of its own: an image's colours, or the places along a vector. Scalars have
one channel. NaN stands for a missing value, and is left out of everything.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from torch_tfrecord.dtypes import Array
from torch_tfrecord.statistics.counts import NumberCounts

_BLOCK_VALUES = 2**16
_MOST_SAMPLED = 1_000_000
_LEAST_SAMPLED = 128  # of each channel, however many there are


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
    """`counts` is None where whole numbers are not to be counted. Without `samples`, there will be no quantiles."""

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
