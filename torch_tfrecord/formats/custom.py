"""`tfr.Format`, with which users read a format of theirs, and the adapter that makes a `BaseFormat` of it.

A `Format` works on plain bytes and lists. The adapter checks whatever it returns, since a mistake there would otherwise
lose or mix up records silently.
"""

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
from torch_tfrecord.records import LENGTH, OFFSET, START, Records
from torch_tfrecord.storage.damage import REST, Damage, too_large
from torch_tfrecord.storage.stores import Shard
from torch_tfrecord.storage.streams import Opener


class Format(ABC):
    """Says how to split a kind of file into records, and how to decode them. Subclass it for a format of yours.

    Pass an instance to `RecordDataset`, which does the rest: decompressing, shuffling, splitting between ranks and
    workers, batching and resuming.

    Both methods raise `ValueError` for bad data, which is then reported with the path, record and offset. With
    `on_error="skip"`, an error from `decode` loses one record, and one from `split` loses the rest of the file. Other
    exceptions pass through.

    Neither method may keep any state, since they see records in any order and may run in several threads at once. For
    spawned workers, define the class at the top level of a module.

    Attributes:
        header_bytes: How many bytes to pass over at the start of each file. 0 by default.

    Examples:
        Words that each follow one byte with their length:

        >>> class Words(tfr.Format):
        ...     def split(self, data, final):
        ...         at = 0
        ...         while at < len(data) and (stop := at + 1 + data[at]) <= len(data):
        ...             yield at + 1, stop, stop
        ...             at = stop
        ...
        ...     def decode(self, records):
        ...         return {"word": [record.decode() for record in records]}
        >>> with open("words.bin", "wb") as file:
        ...     _ = file.write(bytes([3]) + b"cat" + bytes([4]) + b"bird")
        >>> [sample["word"] for sample in tfr.RecordDataset("words.bin", Words())]
        ['cat', 'bird']
    """

    header_bytes = 0

    @abstractmethod
    def split(self, data: memoryview, final: bool) -> Iterable[tuple[int, int, int]]:
        """Find the whole records at the front of some bytes of a file.

        Stop at a record that is not whole. It comes again, with more bytes after it.

        Args:
            data: Bytes of the decompressed file, which start where a record's framing does.
            final: Whether the file ends with `data`. Bytes that are left over then are an error.

        Yields:
            `(start, stop, end)` for each record. The record is `data[start:stop]`, and the next one's framing begins
            at `end`.
        """

    @abstractmethod
    def decode(self, records: list[bytes]) -> Mapping[str, Any]:
        """Decode many records at once.

        Args:
            records: The bytes of each record that `split` found.

        Returns:
            For each feature, an array, tensor or list with one entry for each record. Python ints become int64. Python
            floats become float32, and one over 2**24 that this would change is an error. A list's type depends on the
            records that are decoded together, so return arrays for stable dtypes.
        """


@dataclass
class _CustomFramer(Framer):
    """Calls the user's `Format.split`, and checks what it yields."""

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
            if not rows:  # otherwise the good records come first, and the next call meets the error again
                raise error if isinstance(error, Damage) else Damage(str(error)) from None
        if rows:
            table[: len(rows), [START, LENGTH, OFFSET]] = rows
        elif len(data) > self.limit + 2**16:  # room for any framing
            raise too_large(None, self.limit, REST)
        elif final and len(data):
            raise Damage(f"the file is truncated: its last {len(data)} bytes are not a whole record. Restore it.")
        return len(rows), used


class CustomFormat(BaseFormat):
    """The user's `Format` as a `BaseFormat`. Its `features` are unknown, so they are empty."""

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
            for row, payload in enumerate(payloads):  # find the record that is at fault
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
    """Turn what the user's `decode` gave for one feature into a column."""
    if hasattr(values, "__array__"):
        array = np.asarray(values)
        if array.dtype.kind not in "biufc":
            items: list[Any] = array.tolist()
            return items
        # Tensors need writable, contiguous numbers in the machine's byte order.
        return np.require(array, array.dtype.newbyteorder("="), ("C", "W"))
    if all(isinstance(value, int | float) and not isinstance(value, np.generic) for value in values):
        numbers = np.array(values)
        return _as_float32(name, numbers) if numbers.dtype.kind == "f" else _column(name, numbers)
    if all(hasattr(value, "__array__") and not isinstance(value, str | bytes) for value in values):
        return stack_if_alike([np.asarray(_column(name, value)) for value in values])
    return list(values)


def _as_float32(name: str, numbers: Array) -> Array:
    """Convert Python's floats to float32, or raise if that would change a number's whole part.

    That happens above 2**24, where ids and times that differ would become equal.
    """
    with np.errstate(over="ignore"):
        narrow = numbers.astype(np.float32)
    for value in numbers[(abs(numbers) > 2**24) & (narrow != numbers)][:1].tolist():
        cause = f"decode gave {value} for {quote(name)}, and Python floats become float32, which would change it."
        raise ValueError(f"{cause} Return a NumPy array of the dtype that you want.")
    return narrow
