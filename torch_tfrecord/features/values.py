"""What a spec decodes: the values that the parser found in some Examples.

The parser runs once over many records, and its result is a `Parsed`. Each spec takes its own feature's `Values` from
that, and turns them into a column. Bytes values are not copied: each is a span, a start and a length in the records'
byte buffer.
"""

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
Counts: TypeAlias = int | Array  # a count for each row, or one int if all rows have the same
Output: TypeAlias = tuple[bytearray, int | bytearray, bytearray | None]  # what `Parser.parse` gives for one feature

# The dtype of the parser's values for each kind: each of the three lists that an Example's feature can be.
STORED = {codes.BYTES: np.dtype((np.int64, 2)), codes.FLOAT: np.dtype(np.float32), codes.INT64: np.dtype(np.int64)}


class Absent(BadRow):
    """A required feature has no values."""


class NotText(BadRow):
    """A value that is declared as str is not UTF-8."""


class Parsed(NamedTuple):
    """The parser's result for some records, and what specs may ask about those records."""

    data: Array  # the records' byte buffer
    rows: int  # the number of records
    outputs: list[Output]
    places: Mapping[Key, tuple[int, int]]  # each stored feature's place in `outputs`, and its kind
    keys: Callable[[], Array]  # gives a random uint64 for each record, from the seed, the epoch and the pass
    spend: Callable[[int], None]  # see `Values.spend`
    batch_size: int  # if not 0, the rows will only be stacked in batches of this size, so a `SplitArray` will do

    def values(self, name: str, in_lists: bool = False, sized_by: tuple[str, ...] = ()) -> Values:
        """One stored feature's values. `in_lists` asks for a feature list, and `sized_by` for `Values.sizes`."""
        place, kind = self.places[name, in_lists]
        stored_values, stored_counts, stored_widths = self.outputs[place]
        flat = np.frombuffer(stored_values, STORED[kind])
        sizes = {size: self._size(size) for size in sized_by}
        counts = stored_counts if isinstance(stored_counts, int) else np.frombuffer(stored_counts, np.int64)
        if stored_widths is None:
            return Values(name, self, flat, counts, self.rows, sizes)
        widths = np.frombuffer(stored_widths, np.int64)
        return Values(name, self, flat, widths, len(widths), sizes, steps=_per_row(counts, self.rows))

    def _size(self, name: str) -> Array:
        """Read a feature that a shape names, which must be one int64 in each record."""
        values = self.values(name)
        with naming_feature(name):
            values.require(1, "int64")
        return values.flat


class Values(NamedTuple):
    """One stored feature's values in some records. A row is a record or, in a feature list, one step of a record.

    Two records that hold `[5, 6, 7]` and `[8]` give `flat=[5, 6, 7, 8]`, `counts=[3, 1]` and `rows=2`.
    """

    name: str
    parsed: Parsed
    flat: Array  # all rows' numbers, or their spans of `data`, end to end
    counts: Counts  # how many values each row has
    rows: int
    sizes: Mapping[str, Array]  # the features that the spec's shape names, with a number for each record
    steps: Array | None = None  # for a feature list, how many steps each record has

    @property
    def data(self) -> Array:
        """The byte buffer that the spans point into."""
        return self.parsed.data

    @property
    def lengths(self) -> Array:
        """`counts`, always as an array."""
        return _per_row(self.counts, self.rows)

    def record_rows(self) -> Array:
        """For each value, which of the parsed records it is from."""
        records = np.arange(self.parsed.rows)
        return np.repeat(records if self.steps is None else np.repeat(records, self.steps), self.counts)

    def keys(self) -> Array:
        """For each value, the random key of its record."""
        return np.asarray(self.parsed.keys()[self.record_rows()])

    def spend(self, size: int) -> None:
        """Announce an allocation of `size` bytes, which a spec must do before it takes much more than the records do.

        This raises if the result would pass the memory that the caller allows.
        """
        self.parsed.spend(size)

    def heads(self, most: int | None) -> Values:
        """Keep only the first `most` values of each row, or all of them for None."""
        if most is None or self.lengths.max(initial=0) <= most:
            return self
        starts, kept = np.cumsum(self.lengths) - self.lengths, np.minimum(self.lengths, most)
        return self._replace(flat=self.flat[ranges(starts, kept)], counts=kept)

    def require(self, expected: int, dtype: Any, optional: bool = False) -> None:
        """Raise `BadRow` unless each row has `expected` values or, if `optional`, none.

        `dtype` is a dtype's name or an `Element`. The message uses it to suggest a spec that would fit.
        """
        if isinstance(self.counts, int) and self.counts == expected:
            return
        lengths = self.lengths
        wrong = (lengths != expected) & ((lengths != 0) | (not optional))
        if not wrong.any():
            return
        row = int(wrong.argmax())
        found = lengths[row]
        noun = dtype if isinstance(dtype, str) else codes.KIND_NAMES[dtype.kind]
        code = quote(dtype) if isinstance(dtype, str) else repr(dtype)
        cause = f"expected {expected} {noun}, found {found or 'none'}. Declare it as VarLen({code})"
        if not isinstance(dtype, str) and not dtype.storage.tabular:  # `Fixed` would not take it
            raise (BadRow if found else Absent)(row, f"{cause}.")
        if found:
            raise BadRow(row, f"{cause}, or Fixed({code}, ({found},)).")
        raise Absent(row, f"{cause}, or as a Fixed with a default=.")


def _per_row(counts: Counts, rows: int) -> Array:
    return np.full(rows, counts, np.int64) if isinstance(counts, int) else counts


def row_of(place: int, lengths: Array) -> int:
    """The row that holds a value, by its place among all values: with `lengths=[3, 1]`, place 3 is in row 1."""
    return int(np.searchsorted(np.cumsum(lengths), place, "right"))


@contextmanager
def naming_feature(name: str) -> Iterator[None]:
    """Put the feature's name before the cause of any `BadRow` that is raised inside."""
    try:
        yield
    except BadRow as bad:
        bad.cause = f"feature {quote(name)}: {bad.cause}"
        raise


def decode_text(encoded: list[bytes], fix: str) -> list[str]:
    """Decode UTF-8, or raise `NotText` with the bad value's place in the list and the advice in `fix`."""
    try:
        return [value.decode() for value in encoded]
    except UnicodeDecodeError as error:
        found = error.object[max(error.start - 10, 0) : error.start + 10]
        raise NotText(encoded.index(error.object), f"expected UTF-8 text, found {found!r}. {fix}") from None


def group_into_rows(flat: Any, shape: tuple[int, ...]) -> Column:
    """Group flat elements into rows of `shape`. A list of bytes or str becomes nested lists."""
    if not isinstance(flat, list):
        array: Array = flat.reshape(-1, *shape)
        return array
    for size in reversed(shape):
        flat = [flat[start : start + size] for start in range(0, len(flat), size)]
    return list(flat)
