"""The C core. `reference` has the same interface, but for `Conveyor`, which is only a short cut.

Buffers are C-contiguous. A `table` has the layout in records.py, and `spans` are int64 (start, length) pairs.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]
_Data: TypeAlias = bytes | bytearray | memoryview | _Array

def crc32c(data: _Data, /) -> int: ...
def crc32c_portable(data: _Data, /) -> int:
    """The table version, which `crc32c` uses on a CPU with no CRC instruction."""

def split_tfrecords(data: _Data, table: _Array, limit: int, check: bool, /) -> tuple[int, int, int]:
    """Fill `table` with whole records of at most `limit` bytes. Returns rows filled, bytes used and a status.

    Without `check`, only the lengths' CRCs are checked.
    """

def split_lines(data: _Data, table: _Array, limit: int, final: bool, /) -> tuple[int, int, int]:
    """The same for lines. `final` says that no data follows."""

def split_csv(
    data: _Data, table: _Array, limit: int, final: bool, delimiter: int, keep_bare: bool, /
) -> tuple[int, int, int]:
    """The same for CSV rows. Passes over blank lines and, without `keep_bare`, rows of bare delimiters."""

def find_header(data: _Data, /) -> int:
    """Where the first valid TFRecord header is, or -1."""

def parse_csv(
    data: _Data, table: _Array, types: bytes, delimiter: int, decimal: int, always: bytes, usual: bytes, /
) -> list[bytearray]:
    """The values of each field, then the cells' states, field by field.

    `always` and `usual` list spellings of "missing", each followed by a zero byte; `usual` applies only to
    cells that are not numbers. Raises `ValueError(status, row, fields found)`.
    """

def slices(data: _Data, spans: _Array, /) -> list[bytes]: ...
def gather(data: _Data, spans: _Array, out: _Array, /) -> None:
    """Copy the spans into `out`, end to end."""

def pad_rows(items: _Array, lengths: _Array, item_bytes: int, out: _Array, /) -> None:
    """Copy the next `lengths[i]` items to the start of row i of `out`, and fill the rest with zeros."""

def to_planes(pixels: _Array, channels: int, out: _Array, /) -> None:
    """Copy an image from height, width, channel order into channel, height, width order."""

class Parser:
    def __init__(self, wanted: Sequence[tuple[bytes, int, bool]], strict: bool, /) -> None:
        """`wanted` holds distinct (name, kind, is a feature list). With `strict`, other keys are errors."""

    def parse(self, data: _Data, table: _Array, /) -> list[tuple[bytearray, int | bytearray, bytearray | None]]:
        """For each wanted feature: all values, each record's count, and each step's width.

        Bytes values come as spans. Counts are one int where all are equal, and are of steps for a feature
        list. Raises `ValueError(status, row, column)`.
        """

class Slots:
    def store(self, data: _Data, table: _Array, places: _Array, /) -> None:
        """Copy each record into the slot at its place."""

    def exchange(
        self, data: _Data, table: _Array, picks: _Array, out: _Array, out_table: _Array, used: int, /
    ) -> tuple[int, int]:
        """Append the picked slots to `out[used:]`, and refill them from `table` unless it is empty.

        A pick past the last slot sends the arriving record itself. Stops when `out` is full, and returns the
        picks done and the new `used`.
        """

    def held_bytes(self) -> int: ...

class Conveyor:
    def __init__(self, shards: int, /) -> None: ...
    def admit(
        self,
        shard: int,
        path: bytes,
        size: int,
        inode: int,
        modified_ns: int,
        framing: tuple[int, ...],
        count: int,
        offsets: _Array,
        stride: int,
        doubted: bool,
        /,
    ) -> None:
        """Describe a plain local shard, once: see `File` in src/conveyor.h. `count` is -1 if unknown."""

    def pour(
        self,
        runs: _Array,
        taken: int,
        slots: Slots,
        picks: _Array,
        out: _Array = ...,
        out_table: _Array = ...,
        used: int = 0,
        /,
    ) -> tuple[int, int, int, int]:
        """Read the runs into `Slots.exchange` or, with no `out`, into `Slots.store`.

        Stops at a lane whose bit is set in `taken`. Returns why it stopped, the runs finished, the picks done and
        the new `used`. The start of an unfinished run is moved on in place.
        """

    def leave(self, lane: int, /) -> tuple[int, int, int] | None:
        """Close a lane. Returns the shard, record and offset that it had come to."""
