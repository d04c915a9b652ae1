"""What the parser found for a feature, as its spec receives it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from torch_tfrecord.columns import Column, ranges
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, quote
from torch_tfrecord.native import codes

Key: TypeAlias = tuple[str, bool]  # a stored feature's name, and whether it is a feature list
Counts: TypeAlias = int | Array  # one int where every row has the same count
Output: TypeAlias = tuple[bytearray, int | bytearray, bytearray | None]  # see `Parser.parse`

STORED = {codes.BYTES: np.dtype((np.int64, 2)), codes.FLOAT: np.dtype(np.float32), codes.INT64: np.dtype(np.int64)}


class Absent(BadRow):
    """A required feature has no values."""


class NotText(BadRow):
    """A value that is declared as str is not UTF-8."""


class Parsed(NamedTuple):
    """Some records after the parser."""

    data: Array
    rows: int
    outputs: list[Output]
    places: Mapping[Key, tuple[int, int]]  # in `outputs`, and the kind
    keys: Callable[[], Array]  # a random uint64 for each record
    spend: Callable[[int], None]
    batch_size: int  # see `Request`

    def values(self, name: str, in_lists: bool = False, sized_by: tuple[str, ...] = ()) -> Values:
        """With a row for each record, or for each step of a feature list."""
        place, kind = self.places[name, in_lists]
        buffer, stored_counts, widths = self.outputs[place]
        flat, sizes = np.frombuffer(buffer, STORED[kind]), {size: self._size(size) for size in sized_by}
        counts = stored_counts if isinstance(stored_counts, int) else np.frombuffer(stored_counts, np.int64)
        if widths is None:
            return Values(name, self, flat, counts, self.rows, sizes)
        per_step = np.frombuffer(widths, np.int64)
        return Values(name, self, flat, per_step, len(per_step), sizes, each(counts, self.rows))

    def _size(self, name: str) -> Array:
        values = self.values(name)
        with blaming(name):
            values.require(1, "int64")
        return values.flat


class Values(NamedTuple):
    name: str
    parsed: Parsed
    flat: Array  # numbers, or spans of `data`, end to end
    counts: Counts  # of them in each row
    rows: int
    sizes: Mapping[str, Array]  # for each record, the features that the spec's shape names
    steps: Array | None = None  # in each record, where rows are steps

    @property
    def data(self) -> Array:
        return self.parsed.data

    @property
    def lengths(self) -> Array:
        return each(self.counts, self.rows)

    def owners(self) -> Array:
        """The record that each value is from."""
        records = np.arange(self.parsed.rows)
        return np.repeat(records if self.steps is None else np.repeat(records, self.steps), self.counts)

    def keys(self) -> Array:
        """For each value, the random key of its record."""
        return np.asarray(self.parsed.keys()[self.owners()])

    def spend(self, size: int) -> None:
        """To be called before allocating much more than the records take."""
        self.parsed.spend(size)

    def heads(self, most: int | None) -> Values:
        """With only the first values of each row."""
        if most is None or self.lengths.max(initial=0) <= most:
            return self
        kept = np.minimum(self.lengths, most)
        return self._replace(flat=self.flat[ranges(np.cumsum(self.lengths) - self.lengths, kept)], counts=kept)

    def require(self, expected: int, dtype: Any, optional: bool = False) -> None:
        """Each row must have that many values or, if `optional`, none. `dtype` is a name, or an item's spec."""
        if isinstance(self.counts, int) and self.counts == expected:
            return
        found = self.lengths
        wrong = (found != expected) & ((found != 0) | (not optional))
        if wrong.any():
            row = int(wrong.argmax())
            noun = dtype if isinstance(dtype, str) else codes.KIND_NAMES[dtype.kind]
            spelled = quote(dtype) if isinstance(dtype, str) else repr(dtype)
            cause = f"expected {expected} {noun}, found {found[row] or 'none'}. Declare it as VarLen({spelled})"
            if not isinstance(dtype, str) and not dtype.storage.tabular:
                raise (BadRow if found[row] else Absent)(row, f"{cause}.")
            if found[row]:
                raise BadRow(row, f"{cause}, or Fixed({spelled}, ({found[row]},)).")
            raise Absent(row, f"{cause}, or as a Fixed with a default=.")


def each(counts: Counts, rows: int) -> Array:
    return np.full(rows, counts, np.int64) if isinstance(counts, int) else counts


def row_of(item: int, lengths: Array) -> int:
    return int(np.searchsorted(np.cumsum(lengths), item, "right"))


@contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except BadRow as bad:
        bad.cause = f"feature {quote(name)}: {bad.cause}"
        raise


def decode_text(items: list[bytes], fix: str) -> list[str]:
    try:
        return [item.decode() for item in items]
    except UnicodeDecodeError as error:
        found = error.object[max(error.start - 10, 0) : error.start + 10]
        raise NotText(items.index(error.object), f"expected UTF-8 text, found {found!r}. {fix}") from None


def shaped(items: Any, shape: tuple[int, ...]) -> Column:
    """Flat items as rows of `shape`. Bytes and str become nested lists."""
    if not isinstance(items, list):
        array: Array = items.reshape(-1, *shape)
        return array
    for size in reversed(shape):
        items = [items[start : start + size] for start in range(0, len(items), size)]
    return list(items)
