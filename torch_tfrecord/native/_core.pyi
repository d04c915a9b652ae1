"""The interface of the C core.

`reference/` has the same, except for what Python does another way: all that opens files or builds batches by a
`Plan`, the JPEG functions, `cpu_path` and `crc32c_portable`. All byte buffers are C-contiguous. A `table` has the
columns that records.py lists, and `spans` are int64 (start, length) pairs.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeAlias

from numpy.typing import NDArray

from torch_tfrecord.native.codes import Cutting, Syntax, Turns

_Array: TypeAlias = NDArray[Any]
_Data: TypeAlias = bytes | bytearray | memoryview | _Array

def cpu_path() -> str:
    """Name the instruction sets in use: "portable", "sse4", "avx2" or "avx512". `TORCH_TFRECORD_CPU` is a ceiling."""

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

def best_fit(needs: _Array, sizes: _Array, rows: _Array, /) -> None:
    """Place each item in the row that it leaves the least room in. Item i takes `needs[i]` of a row's `sizes`."""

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

class Plan:
    """How to build batches: see formats/plan.py. It never changes, so threads and pipelines may share it.

    `arguments` are two `Parser`s for Examples (src/batch_example.h), the last five arguments of `parse_csv` for CSV, or
    the size of each part of a fixed-length record. `keys` name the batch's arrays.
    """

    def __init__(
        self, framing: int, arguments: tuple[Any, ...], features: tuple[Any, ...], keys: tuple[Any, ...], /
    ) -> None: ...

class BuiltBatch:
    """A batch that a pipeline has built. Calling it, which can be done once, gives its dict."""

    def __call__(self) -> dict[Any, Any]: ...
    def __len__(self) -> int:
        """The number of its samples."""

class Pipeline:
    """Reads one reader's runs through a shuffle buffer of `capacity` slots, and cuts what leaves it into batches.

    Up to `threads` native threads work ahead, and the caller works while it waits. With a `plan` the batches are built,
    and `from_dlpack` makes each tensor. A call while another thread is inside one raises `RuntimeError`, and so does
    one in a forked child.

    With `turns` it has several lanes, each with its own runs and buffer. The reference back end has no lanes.
    """

    def __init__(
        self,
        shards: int,
        capacity: int,
        threads: int,
        cutting: Cutting,
        plan: Plan | None,
        from_dlpack: Callable[[Any], Any] | None,
        turns: Turns = ...,
        /,
    ) -> None: ...
    def lane(self, number: int, /) -> Pipeline:
        """Return the same pipeline, but with this lane for all that concerns the input. That is otherwise lane 0."""

    def turn(self) -> int:
        """Return the lane whose turn it is. What `wait` has asked for is that lane's need."""

    def begin(self, key: int, draw: int, places: _Array, discarded: int, checked: int, /) -> None:
        """Set the key and the number of the first draw, before any run is added.

        The first records fill the slots `places`, if there are any. The first `discarded` records to leave are dropped,
        and `status` gives the checksum of the one at `checked` among them.
        """

    def add_shard(
        self,
        shard: int,
        path: bytes,
        size: int,
        inode: int,
        modified_ns: int,
        compression: int,
        framing: tuple[int, int, int, int, int, Syntax],
        count: int,
        offsets: _Array,
        stride: int,
        check_offsets: bool,
        /,
    ) -> None:
        """Describe a local shard for the native reader, once: see `File` in src/files.h. `count` is -1 if unknown."""

    def add_runs(self, runs: _Array, residue: int, step: int, /) -> None:
        """Queue a table of runs. Of their records, only those whose number is `residue` modulo `step` arrive."""

    def end_shard(self, handle: int, /) -> None:
        """Drop all runs, and close a handle's shard. The other handles keep the records that they have read ahead."""

    def awaited(self) -> tuple[int, int, int]:
        """At NEEDS_RECORDS: the record that is needed, and a record and offset that the native reader came to."""

    def put(self, data: _Data, table: _Array, /) -> None:
        """At NEEDS_RECORDS: copy in the needed record and any that follow it. They arrive from the next `wait` on."""

    def stop_at(self, arrivals: int, /) -> None:
        """Let no more than so many records arrive in all."""

    def drain(self, order: _Array, key: int, /) -> None:
        """Empty the slots in this order. Later records fill them again, and draws then start afresh with `key`."""

    def stop_shuffling(self) -> None:
        """Let all later records go straight through the buffer, which must be empty or draining."""

    def finish(self) -> None:
        """End the input, after the first run if records were just `put`. Whatever has left the buffer still comes."""

    def insert_rows(self, rows: int, /) -> None:
        """Cut one batch of only so many rows, to make up for rows that an earlier batch has lost."""

    def drop_plan(self, cutting: Cutting, /) -> None:
        """Build no more batches."""

    def wait(self) -> int:
        """Work or wait until there is something for the caller to do, but not for long. See `codes.WORKING`."""

    def status(self) -> tuple[int, int, int, int, int, int]:
        """The fields of `codes.Status`."""

    def take(self) -> tuple[Any, bytearray, int, int] | None:
        """Take the chunk that is READY. Returns its contents, a table, the first record's checksum, and their bytes.

        Built batches come as a list of `BuiltBatch`, with all their records' passes, then shards, then numbers. Any
        other comes as the `data` and `table` of `Records`.
        """

    def close(self) -> None:
        """Free the slots and close the files. The last pipeline with threads waits until they have ended."""

class Items:
    """The base of an iterator. `next` gives the items of `_unread`, and after those the result of `_refill()`."""

    _unread: Iterator[Any]
    def __iter__(self) -> Self: ...
    def __next__(self) -> Any: ...

def link_isal(path: bytes, /) -> bool:
    """Find ISA-L's inflater in a library that is loaded, and test it. Returns whether the native reader can use it."""

def pooled_bytes() -> tuple[int, int]:
    """The bytes of records and batches in the C core's memory: now, and at most since the last call."""

def serial_seconds() -> float:
    """The time that this process has spent in the shuffle buffers' draws, which only one thread can do at once."""
