"""What `statistics()` returns: a `FeatureStatistics` for each feature, in a dict that prints as a table."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torch_tfrecord.dtypes import FLOAT32_EXACT, Array
from torch_tfrecord.errors import printable, quote
from torch_tfrecord.statistics.accumulator import Accumulator

_TOP = 100
_TOP_SHOWN, _CHANNELS_SHOWN, _CHARACTERS_SHOWN = 3, 4, 20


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
