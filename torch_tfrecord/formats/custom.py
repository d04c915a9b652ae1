"""A user's own format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_tfrecord.columns import Column, Columns, stack_if_alike
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, CorruptRecordError, quote
from torch_tfrecord.formats.base import BaseFormat, Request
from torch_tfrecord.native import core
from torch_tfrecord.reading.cursor import Framer
from torch_tfrecord.records import Records
from torch_tfrecord.storage.damage import REST, Damage, too_large
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.storage.streams import Opener


class Format(ABC):
    """How to split a file into records and decode them. `RecordDataset` does the rest.

    Both methods raise `ValueError` for bad data. They may run in several threads at once.
    """

    header_bytes = 0  # passed over at the start of each file

    @abstractmethod
    def split(self, data: memoryview, final: bool) -> Iterable[tuple[int, int, int]]:
        """Yield `(start, stop, end)` for each whole record at the front of `data`.

        The record is `data[start:stop]`, and the next one's framing begins at `end`. What is left comes again
        with more bytes after it, unless `final` says that the file ends here.
        """

    @abstractmethod
    def decode(self, records: list[bytes]) -> Mapping[str, Any]:
        """For each feature, an array, tensor or list with one entry for each record."""


@dataclass
class _CustomFramer(Framer):
    format: Format
    start: int
    limit: int

    def split(self, data: Array, table: Array, final: bool, check: bool) -> tuple[int, int]:
        rows: list[tuple[int, int, int]] = []
        used = 0
        try:
            for edges in self.format.split(data.data.toreadonly(), final) if len(data) else ():
                if len(edges) != 3:  # unpacking would raise a ValueError, which means bad data
                    raise TypeError(f"split yielded {edges!r}, not (start, stop, end).")
                start, stop, end = edges
                if not used <= start <= stop <= end <= len(data) or end == used:
                    raise IndexError(f"split yielded {(start, stop, end)} after {used}, in {len(data)} bytes.")
                if stop - start > self.limit:
                    raise too_large(stop - start, self.limit, end)
                rows.append((start, stop - start, used))
                used = end
                if len(rows) == len(table):
                    break
        except (ValueError, Damage) as error:
            if not rows:
                raise error if isinstance(error, Damage) else Damage(str(error)) from None
        if rows:
            table[: len(rows), :3] = rows
        elif len(data) > self.limit + 2**16:  # room for any framing
            raise too_large(None, self.limit, REST)
        elif final and len(data):
            raise Damage(f"the file is truncated: its last {len(data)} bytes are not a whole record. Restore it.")
        return len(rows), used


class CustomFormat(BaseFormat):
    calls_user = True

    def __init__(self, shards: list[Shard], format: Format, limit: int) -> None:
        if not isinstance(format, Format):
            raise TypeError(f"format must be an instance of a subclass of tfr.Format, not {format!r}.")
        super().__init__(shards, Opener())
        self.features = {}
        self._format, self._framer = format, _CustomFramer(format, format.header_bytes, limit)

    def framer(self, shard: Shard) -> Framer:
        return self._framer

    def decode(self, records: Records, request: Request) -> Columns:
        payloads = core.slices(records.data, records.spans)
        try:
            decoded = self._format.decode(payloads)
        except ValueError:
            for row, payload in enumerate(payloads):
                try:
                    self._format.decode([payload])
                except ValueError as error:
                    raise BadRow(row, str(error), CorruptRecordError) from error
            raise
        if not isinstance(decoded, Mapping):
            raise TypeError(
                f"decode must return a dict with a column for each feature, not a {type(decoded).__name__}."
            )
        for name, values in decoded.items():
            if len(values) != len(payloads):
                raise ValueError(f"decode gave {len(values)} values of {quote(name)} for {len(payloads)} records.")
        return {name: _column(name, values) for name, values in decoded.items()}


def _column(name: str, values: Any) -> Column:
    if hasattr(values, "__array__"):
        array = np.asarray(values)
        # Tensors need writable, contiguous numbers in the machine's byte order.
        return (
            np.require(array, array.dtype.newbyteorder("="), ("C", "W"))
            if array.dtype.kind in "biufc"
            else array.tolist()
        )
    if all(isinstance(value, int | float) and not isinstance(value, np.generic) for value in values):
        numbers = np.array(values)
        return _narrowed(name, numbers) if numbers.dtype.kind == "f" else _column(name, numbers)
    if all(hasattr(value, "__array__") and not isinstance(value, str | bytes) for value in values):
        return stack_if_alike([np.asarray(_column(name, value)) for value in values])
    return list(values)


def _narrowed(name: str, numbers: Array) -> Array:
    """Past 2**24, float32 changes a number's whole part, so ids and times that differ would become equal."""
    with np.errstate(over="ignore"):
        narrow = numbers.astype(np.float32)
    for value in numbers[(abs(numbers) > 2**24) & (narrow != numbers)][:1].tolist():
        cause = f"decode gave {value} for {quote(name)}, and Python floats become float32, which would change it."
        raise ValueError(f"{cause} Return a NumPy array of the dtype that you want.")
    return narrow
