"""The interface of the C core.

`reference/` has the same, except for what Python does another way: `NativeReader`, the JPEG functions and
`crc32c_portable`. All byte buffers are C-contiguous. A `table` has the columns that records.py lists, and `spans` are
int64 (start, length) pairs.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

from torch_tfrecord.native.codes import Syntax

_Array: TypeAlias = NDArray[Any]
_Data: TypeAlias = bytes | bytearray | memoryview | _Array

def crc32c(data: _Data, /) -> int: ...
def crc32c_portable(data: _Data, /) -> int:
    """Compute the CRC from tables, as `crc32c` does on a CPU with no CRC instruction."""

def split_tfrecords(data: _Data, table: _Array, limit: int, check: bool, /) -> tuple[int, int, int]:
    """Fill `table` with whole records of at most `limit` bytes. Returns rows filled, bytes used and a status.

    Without `check`, only the lengths' CRCs are checked.
    """

def split_lines(data: _Data, table: _Array, limit: int, final: bool, /) -> tuple[int, int, int]:
    """Split lines, as `split_tfrecords` splits frames. `final` says that no data follows."""

def split_csv(data: _Data, table: _Array, limit: int, final: bool, syntax: Syntax, /) -> tuple[int, int, int]:
    """Split CSV rows likewise. Passes over blank lines and, without `keep_bare`, rows of nothing but delimiters."""

def find_header(data: _Data, /) -> int:
    """Return where the first valid TFRecord header is, or -1."""

def parse_csv(
    data: _Data, table: _Array, types: bytes, syntax: Syntax, decimal: int, always: bytes, usual: bytes, /
) -> list[bytearray]:
    """Parse CSV rows. Returns a buffer of values for each field, and then one of all cells' states, field by field.

    `types` has an AS_ code for each field. `always` and `usual` list spellings of "missing", each followed by a zero
    byte; `usual` applies only to cells that are not numbers. Raises `ValueError(status, row, fields found)`.
    """

def slices(data: _Data, spans: _Array, /) -> list[bytes]:
    """Return a copy of each span."""

def gather(data: _Data, spans: _Array, out: _Array, /) -> None:
    """Copy the spans into `out`, end to end."""

def pad_rows(items: _Array, lengths: _Array, item_bytes: int, out: _Array, /) -> None:
    """Copy the next `lengths[i]` items to the start of row i of `out`, and fill the rest with zeros."""

def best_fit(lengths: _Array, row_length: int, rows: _Array, /) -> None:
    """Fill `rows` with each item's row: the fullest that has room for it when its turn comes, or else a new one."""

def number_segments(sizes: _Array, counts: _Array, ids: _Array, positions: _Array, /) -> None:
    """Fill the segment ids and positions of packed rows. Row i holds the next `counts[i]` segments.

    Segments of sizes 2 and 1 in a row of 4 give the ids 1 1 2 0 and the positions 0 1 0 0.
    """

def to_planes(pixels: _Array, channels: int, out: _Array, /) -> None:
    """Copy an image from height, width, channel order into channel, height, width order."""

def link_libjpeg(library: bytes, /) -> bool:
    """Find libjpeg-turbo through a library that is loaded. Until then the next two functions take no image."""

def jpeg_sizes(data: _Array, spans: _Array, out: _Array, /) -> None:
    """Write each image's height and width, or zeros where it is not a JPEG that `decode_jpegs` may take."""

def decode_jpegs(data: _Array, spans: _Array, windows: _Array, channels: int, out: _Array, done: _Array, /) -> None:
    """Decode each image's window (see resample.h) into its row of `out`. `done` tells which were taken.

    The images that are not taken are decoded in Python, which gives the same pixels.
    """

class Rule:
    def __init__(self, key: bytes, kind: int, letter: str, size: int, shape: tuple[int, ...], casts: bool, /) -> None:
        """Say how the writer stores the feature `key`, which has a dtype and shape, in a list of `kind`.

        `letter` and `size` are NumPy's, with "S" for bytes and "U" for str. The first size of `shape` may be -1.
        With `casts`, numbers of other dtypes are taken where they fit. Numbers of kind BYTES are stored as their bytes.
        """

def encode_example(
    sample: dict[Any, Any], rules: dict[str, Rule | None], other: Callable[[Any, Any], bytes], begun: bytes, /
) -> bytes:
    """Return the serialized Example `begun`, with the sample's values added in order.

    A value that no rule takes goes to `other`, with its name, and the Example that comes back is added.
    """

def encode_columns(arrays: tuple[_Array, ...], rules: tuple[Rule | None, ...], rows: int, /) -> list[bytes] | int:
    """Return a serialized Example for each row, or else the number of an array that its rule does not take."""

def frame(payloads: Iterator[bytes], records: int, enough: int, /) -> tuple[bytearray, bytes]:
    """Return the next payloads as frames, and their int64 offsets. Stops after `records`, or at `enough` bytes."""

def first_foreign(data: _Data, table: _Array, /) -> int:
    """Return the first record that is another message than an Example, or -1. src/foreign.c gives the rule."""

def hash_buckets(data: _Data, spans: _Array, buckets: int, out: _Array, /) -> None:
    """Fill int64 `out` with each span's Fingerprint64 modulo `buckets`."""

class Vocabulary:
    def __init__(self, words: Sequence[bytes], /) -> None: ...
    def find(self, data: _Data, spans: _Array, unknown: int, out: _Array, /) -> int:
        """Fill int64 `out` with each span's place among the words. Returns the first that got `unknown`, or -1."""

class Parser:
    """Extracts the wanted features from many Examples or SequenceExamples at once. Threads may share it."""

    def __init__(self, wanted: Sequence[tuple[bytes, int, bool]], strict: bool, /) -> None:
        """`wanted` holds distinct (name, kind, is a feature list). With `strict`, other keys are errors."""

    def parse(self, data: _Data, table: _Array, /) -> list[tuple[bytearray, int | bytearray, bytearray | None]]:
        """Return, for each wanted feature: all its values, each record's count, and each step's width.

        Bytes values come as spans. Counts are one int where all are equal, and are of steps for a feature
        list. Raises `ValueError(status, row, column)`.
        """

class Slots:
    """The shuffle buffer's memory. Records rest in slots, and wait in a queue once they are picked.

    A call while another thread is inside one raises `RuntimeError`.
    """

    resting: int
    resting_bytes: int
    waiting: int
    waiting_bytes: int
    def __init__(self, capacity: int, /) -> None: ...
    def put(self, data: _Data, table: _Array, picks: _Array, /) -> None:
        """Copy each record into the slot of its pick. The record that rested there joins the queue.

        A pick past the last slot sends the record itself to the queue, and a negative one drops it.
        """

    def drain(self, picks: _Array, /) -> None:
        """Move the records that rest in the picked slots to the queue."""

    def take(self, most: int, least: int, room: int, /) -> tuple[bytes, bytearray, int]:
        """Take up to `most` records off the queue, and no more than `least` once they have `room` bytes.

        Returns a read-only byte buffer, the records' table and their size in bytes. The byte buffer may hold much
        else, which changes, but these records stay as they are for as long as it lives.
        """

class NativeReader:
    """Reads intact records of plain local files straight into `Slots`: see src/reader.h."""

    def __init__(self, shards: int, /) -> None: ...
    def add_shard(
        self,
        shard: int,
        path: bytes,
        size: int,
        inode: int,
        modified_ns: int,
        framing: tuple[int, int, int, int, int, Syntax],
        count: int,
        offsets: _Array,
        stride: int,
        check_offsets: bool,
        /,
    ) -> None:
        """Describe a plain local shard, once: see `File` in src/reader.h. `count` is -1 if unknown."""

    def read(self, runs: _Array, taken: int, slots: Slots, picks: _Array, /) -> tuple[int, int]:
        """Read up to 8 MiB of the runs into `Slots.put`. Returns the runs finished and the picks done.

        Stops before anything unusual, at a shard that was not added, and at a handle whose bit is set in `taken`.
        The start of an unfinished run is moved on in place.
        """

    def close_shard(self, handle: int, /) -> tuple[int, int, int] | None:
        """Close a handle's shard. Returns the shard, record and offset that it had come to, if one was open."""
