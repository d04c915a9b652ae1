"""`BaseFormat`, the class that every format extends, and the engine's two ways to use one.

The package's docstring, in __init__.py, says how to add a format. `decode_records` is how the engine decodes records,
and `Source` is a format together with the records of it that belong to one dataset.
"""

from __future__ import annotations

import hashlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from torch_tfrecord.columns import Columns, join_all
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, CorruptRecordError, DataError
from torch_tfrecord.features import Features
from torch_tfrecord.formats.plan import Parsing
from torch_tfrecord.index.files import TextOptions
from torch_tfrecord.index.scan import count_records, walk
from torch_tfrecord.order.hashing import fold
from torch_tfrecord.order.plan import Interleaving, choose_interleaving
from torch_tfrecord.reading.cursor import Cursor, Framer
from torch_tfrecord.records import DAMAGE, NUMBER, OFFSET, PASS, SHARD, Records
from torch_tfrecord.storage.damage import NO_TFRECORD, ONLY_ZEROS, OTHER_DATASETS, REST
from torch_tfrecord.storage.stores import Shard
from torch_tfrecord.storage.streams import Fetcher, Opener

ANY_SIZE = 2**62
HOW_TO_COUNT = (
    "Pass scan=True to count them or, for TFRecord, CSV and text, run `torch-tfrecord index` on the shards once."
)

# Features are inferred from every record of local data up to this size.
INFER_ALL_BYTES = 32 * 2**20
# Of other data, a few shards are examined, each from its start until it has given this many records or bytes.
_SHARDS_EXAMINED = 8
_RECORDS_EXAMINED = 1000
_BYTES_EXAMINED = 16 * 2**20

_NAME_OF_OTHER_FORMAT = re.compile(r"(\.(csv|tsv|txt|jsonl|data?|bin|raw|idx\d?)|ubyte)(\.\w+)?$", re.IGNORECASE)


class NoRoom(Exception):
    """The records would be too large once decoded. The engine then asks the format to decode fewer."""


@dataclass
class Request:
    """What the engine tells `BaseFormat.decode` besides the records. A simple format can ignore it."""

    key: int = 0  # made from the seed and the epoch
    room: int = ANY_SIZE  # the bytes that the decoded columns may still take
    batch_size: int = 0  # if not 0, the rows will only be cut into such batches, so a column may be a `SplitArray`

    def keys(self, records: Records) -> Array:
        """A random uint64 for each record. A spec that makes random choices, such as a crop, must use only these."""
        return fold(self.key, *records.table[:, [PASS, SHARD, NUMBER]].T)

    def spend(self, size: int) -> None:
        """Take `size` bytes from `room`, or raise `NoRoom`. Call it before allocating far more than the records."""
        self.room -= size
        if self.room < 0:
            raise NoRoom


class BaseFormat(ABC):
    """How one kind of file is split into records and decoded, bound to the shards of one dataset.

    A subclass sets `features` and implements `framer` and `decode`. The other methods have defaults that suit a simple
    format. An instance must be picklable, because it is sent to workers that are spawned.

    `opener` opens a shard's stream and decompresses it. A plain `Opener()` tells the compression by the first bytes,
    so a file that merely starts like a compressed one needs `compression="none"` from the user.
    """

    features: Features  # the spec of each column that `decode` returns
    slow = False  # decoding a record takes long or makes it much larger, so the engine decodes few ahead
    calls_user = False  # `decode` runs the user's code, so with `threads=` it never runs in the caller's thread
    counts_itself = False  # each shard stores its count, and gives records by number and not by byte offset

    def __init__(self, shards: list[Shard], opener: Opener) -> None:
        self.shards, self.opener = shards, opener
        self.class_names: dict[str, list[str]] = {}  # by feature, where the metadata names its classes

    # What a format must implement.

    @abstractmethod
    def framer(self, shard: Shard) -> Framer:
        """The framer that finds where this shard's records start and end. All shards may share one."""

    @abstractmethod
    def decode(self, records: Records, request: Request) -> Columns:
        """Return a column for each feature: a NumPy array or a list, with one entry for each record.

        `core.slices(records.data, records.spans)` gives the records as a list of bytes. They may come from several
        shards, in any order, and none is damaged. Their memory is used again, so a column must not be a view of it.

        If a record cannot be decoded, raise `BadRow(row, cause)`. The engine adds the file and the record's number to
        the error, or skips the record. This method may run in several threads at once.
        """

    # What a format may override.

    def explain(self, payload: bytes, bad: BadRow, shard: Shard, offset: int) -> str:
        """The full cause of a `BadRow`, for its error. This may be slow: most skipped records are never explained."""
        return bad.cause

    def only(self, names: Collection[str]) -> BaseFormat | None:
        """A copy that decodes only those features that are among `names`, or None if the format cannot do that."""
        return None

    def parsing(self) -> Parsing | None:
        """How the C core finds the values of the features, if it knows the format. It can then build whole batches."""
        return None

    def follows_parsing(self, shard: int) -> bool:
        """Whether `parsing` holds for the shard of this number."""
        return True

    def text_options(self, shard: Shard) -> TextOptions:
        """The options and guesses that decide where this shard's records start and end, as plain data.

        An index stores them, and is used only by a format that gives the same.
        """
        return {}

    def variants(self) -> list[BaseFormat]:
        """This format, and copies of it that split the shards as a dataset with other `features` would.

        `torch-tfrecord index` does not know the features, so it counts the records for each variant.
        """
        return [self]

    def cursor(self, shard: Shard, opener: Opener, skip_errors: bool = False) -> Cursor:
        """A cursor that reads one shard. Override this only if a framer cannot find the records in a stream."""
        return Cursor(shard, self.framer(shard), opener, skip_errors)

    def count(self, scan: bool | None) -> None:
        """Give the shards their counts and offsets, where that is possible. `scan` is the dataset's option."""
        count_records(self, scan)

    def refuse_early(self, skip_errors: bool) -> None:
        """Raise the errors that are known after `count`, which would otherwise wait until a reader came to them."""
        for shard in self.shards:
            if shard.garbled and not skip_errors:
                cause, record, offset = shard.garbled
                raise CorruptRecordError(cause, path=shard.path, record=record, offset=offset)
        if self.opener.recognises and not self.counts_itself:
            self._refuse_other_formats(skip_errors)

    # What every format offers.

    def locate(self, records: Records, bad: BadRow) -> DataError:
        """Turn a `BadRow` among `records` into the error for the user, with its file, record number and offset."""
        shard, number, offset = records.table[bad.row, [SHARD, NUMBER, OFFSET]].tolist()
        cause = self.explain(records.payload(bad.row), bad, self.shards[shard], offset)
        offset = None if self.counts_itself else offset
        return bad.kind(cause, path=self.shards[shard].path, record=number, offset=offset, skippable=bad.skippable)

    def decode_or_raise(self, records: Records) -> Columns:
        """Decode the records, or raise the user's error for one that is refused."""
        try:
            return self.decode(records, Request())
        except BadRow as bad:
            raise self.locate(records, bad) from None

    def walk(self, skip_errors: bool = False, ahead: bool = True) -> Iterator[Records]:
        """Yield all records in the order of the files, a run at a time. Each run is valid until the next is read.

        A caller that wants only the first few passes `ahead=False`, so that remote bytes are not fetched ahead.
        """
        with closing(Fetcher()) as fetcher:
            for shard in self.shards:
                start, stop = shard.part or (0, REST)
                for records in walk(self, shard, skip_errors, fetcher if ahead else None):
                    first = int(records.table[0, NUMBER])
                    if max(first, start) < min(first + records.size, stop):
                        yield records.take(slice(max(start - first, 0), stop - first))
                    if first + records.size >= stop:
                        break

    def records_to_examine(self) -> Iterator[Records]:
        """Yield the intact records that features are inferred from: all if the data is small and local, else some."""
        shards = [shard for shard in self.shards if shard.size and shard.count != 0]
        read_all = is_small_and_local(shards)
        for shard in shards if read_all else spread(shards, _SHARDS_EXAMINED):
            size = 0
            for records in walk(self, shard, skip_errors=True):
                yield records.take(records.table[:, DAMAGE] == 0)
                size += records.payload_bytes
                if not read_all and (records.table[-1, NUMBER] + 1 >= _RECORDS_EXAMINED or size >= _BYTES_EXAMINED):
                    break

    def _refuse_other_formats(self, skip_errors: bool) -> None:
        """Raise if a shard is another kind of file, such as CSV that was given to `TFRecordDataset`.

        A scan counts such a file as one damaged record, so the shards with a count of 1 are opened. So are a few of
        those that were not counted. A remote one costs a request, and is opened only if its name is suspicious or if
        no feature was found.
        """
        filled = [shard for shard in self.shards if shard.size]
        unseen = [
            shard
            for shard in filled
            if shard.count is None
            and not (shard.store.remote and self.features and not _NAME_OF_OTHER_FORMAT.search(shard.entry.base))
        ]
        suspects = [shard for shard in filled if shard.count == 1 and not shard.counted_by]
        suspects += spread(unseen, _SHARDS_EXAMINED)
        cursors = (self.cursor(shard.uncounted(), self.opener.for_pass()) for shard in suspects)
        errors = [error for cursor in cursors if (error := cursor.wrong_format())]
        # Skipping leaves out a stray file, but there must be something else to read.
        if errors and (not skip_errors or len(errors) == len(filled)):
            if errors[0].cause != ONLY_ZEROS:
                raise errors[0]
            if len(errors) < len(filled):
                raise CorruptRecordError(ONLY_ZEROS, path=errors[0].path, record=0, offset=0)
            zeros = "It holds only zeros. Restore it, unless that is its data."
            raise DataError(f"{NO_TFRECORD} {zeros} {OTHER_DATASETS}", path=errors[0].path)


def is_small_and_local(shards: list[Shard]) -> bool:
    """Whether the shards are cheap enough to read whole just to look at them."""
    return sum(shard.size for shard in shards) <= INFER_ALL_BYTES and not any(shard.store.remote for shard in shards)


def spread(shards: list[Shard], count: int) -> list[Shard]:
    """Up to `count` shards, evenly spaced from the first to the last."""
    return shards if len(shards) <= count else [shards[i * (len(shards) - 1) // (count - 1)] for i in range(count)]


@dataclass
class Decoded:
    """What `decode_records` made of some records."""

    records: Records  # the records that it was given
    columns: Columns
    rows: Array | range  # for each row of the columns, which of the records it came from
    bad: list[BadRow]  # in order. Unless errors are skipped there is at most one, and `rows` stops before it.


def decode_records(
    records: Records, format: BaseFormat, skip_errors: bool, with_keys: bool, request: Request | None = None
) -> Decoded:
    """Decode the records that are good, and list those that are damaged or that the format cannot decode.

    With `skip_errors` every good record is decoded, and otherwise only those before the first bad one. `with_keys` adds
    the column "_key", of "path:number".
    """
    request = request or Request()
    if skip_errors and records.table[:, DAMAGE].any():
        decoded = _decode_around_bad(records, format, skip_errors, request)
    else:
        try:  # with a copy of the request, because decoding spends its room
            decoded = Decoded(records, format.decode(records, replace(request)), range(records.size), [])
        except BadRow:
            decoded = _decode_around_bad(records, format, skip_errors, request)
    if with_keys:
        add_keys(decoded.columns, format, records.table[decoded.rows][:, [SHARD, NUMBER]])
    return decoded


def add_keys(columns: Columns, format: BaseFormat, places: Array) -> None:
    """Add the column "_key". `places` has the shard and the number of each record."""
    if "_key" in columns:  # only from a user's `Format`, whose features the dataset could not check
        raise ValueError('with_keys=True adds "_key", and would overwrite the feature of that name. Rename that.')
    columns["_key"] = [f"{format.shards[shard].path}:{number}" for shard, number in places.tolist()]


def _decode_around_bad(records: Records, format: BaseFormat, skip_errors: bool, request: Request) -> Decoded:
    """Each time that the format refuses a record, try again with the records before it and those after it.

    Those after it are tried in two halves, so that many bad records do not take quadratic time.
    """
    bad = records.damaged()
    parts, good_rows = [], []
    waiting = [np.flatnonzero(records.table[:, DAMAGE] == 0)]  # a stack, with the earliest rows on top
    while waiting:
        rows = waiting.pop()
        if not len(rows):
            continue
        try:
            parts.append(format.decode(records.take(rows), replace(request)))
            good_rows.append(rows)
        except BadRow as failure:
            place = failure.row
            failure.row = int(rows[place])
            failure.__traceback__ = failure.__context__ = None  # which would keep the decoder's frames alive
            if skip_errors:
                bad.append(failure)
                waiting += reversed(np.array_split(rows[place + 1 :], 2))
            else:
                bad = [failure]
            waiting.append(rows[:place])
    bad.sort(key=lambda failure: failure.row)
    if not parts:
        return Decoded(records, {}, range(0), bad)
    return Decoded(records, join_all(parts), np.concatenate(good_rows), bad)


@dataclass(frozen=True)
class Source:
    """A format, and which of its records belong to a dataset. `split=` and `subset()` may take only some."""

    format: BaseFormat
    starts: Array  # shard i gives the records `starts[i]:stops[i]`. Both are empty if any shard's count is unknown.
    stops: Array
    size: int  # about how many bytes of the files those records take
    streamed: bool  # some shard has no known offsets, so it can only be read from its start
    remote: bool  # some shard is in a remote store
    shards_digest: bytes  # of the shards' names and sizes

    @staticmethod
    def of(format: BaseFormat) -> Source:
        """All the records of a format whose `count` has been called."""
        shards = format.shards
        counted = all(shard.count is not None for shard in shards)
        if not counted and (sliced := next((shard for shard in shards if shard.part), None)):
            cause = "split= takes a part of this shard, but the counts in dataset_info.json do not match the files."
            raise DataError(f"{cause} Restore them, or pass scan=True.", path=sliced.path)
        stops = np.array([shard.count for shard in shards if counted], np.int64)
        starts = np.zeros_like(stops)
        for place, shard in enumerate(shards):
            if shard.part:
                starts[place], stops[place] = np.minimum(shard.part, stops[place])
        return Source(
            format,
            starts,
            stops,
            size=sum(map(_size_of_part, shards)),
            streamed=any(shard.offsets is None and shard.count != 0 for shard in shards),
            remote=any(shard.store.remote for shard in shards),
            shards_digest=_digest_of(shards, [shard.entry.base for shard in shards]),
        )

    @cached_property
    def records(self) -> int | None:
        """The number of records, or None if it is unknown."""
        return int((self.stops - self.starts).sum()) if len(self.stops) else None

    @cached_property
    def identity(self) -> str:
        """A digest of which records these are. It is the same wherever the files are kept."""
        return self._digest(b"")

    @cached_property
    def fingerprint(self) -> str:
        """A digest of all that decides the records' order: which they are, and how the files can be read."""
        return self._digest(bytes([self.streamed, self.remote]))

    def signed_fingerprint(self) -> str:
        """The fingerprint as version 1 of a state stores it, with a URL's signature as part of a shard's name."""
        shards = self.format.shards
        bases = [os.path.basename(shard.store.signed(shard.entry.name)) for shard in shards]
        return replace(self, shards_digest=_digest_of(shards, bases)).fingerprint

    def _digest(self, more: bytes) -> str:
        bounds = self.starts.astype("<i8").tobytes() + self.stops.astype("<i8").tobytes()
        return hashlib.sha256(self.shards_digest + bounds + more).hexdigest()[:16]

    def part(self, first: int, last: int) -> Source:
        """A source of the records from `first` up to but not including `last`, in the order of the files."""
        counts = self.stops - self.starts
        before = np.cumsum(counts) - counts
        starts, stops = (self.starts + np.clip(edge - before, 0, counts) for edge in (first, last))
        return replace(self, starts=starts, stops=stops, size=self.size * (last - first) // (self.records or 1))

    def as_if_local(self, scan: bool | None, skip_errors: bool) -> Source:
        """This source after the scan that it would have had on a disk. Counts and offsets decide the order."""
        if not self.remote or self.format.counts_itself or (self.records is not None and not self.streamed):
            return self
        count_records(self.format, scan, as_if_local=True)
        self.format.refuse_early(skip_errors)
        counted = Source.of(self.format)
        return counted if self.records is None else replace(self, streamed=counted.streamed)

    def interleaving(self, min_after_dequeue: int, world_size: int) -> Interleaving:
        """How a reader should interleave these records on their way into a buffer of `min_after_dequeue`."""
        shards = int(np.count_nonzero(self.stops > self.starts))
        return choose_interleaving(
            self.records or 0, self.size, shards, min_after_dequeue, world_size, self.streamed, self.remote
        )


def _size_of_part(shard: Shard) -> int:
    """About how many of a shard's bytes belong to the dataset, if its records are of even size."""
    size = shard.entry.size
    return size * (shard.part[1] - shard.part[0]) // shard.count if shard.part and shard.count else size


def _digest_of(shards: list[Shard], bases: list[str]) -> bytes:
    """Hash the shards' sizes and base names. Folders are left out, since data may move before a state is loaded."""
    listing = "\0".join(f"{base}\0{shard.entry.size}" for base, shard in zip(bases, shards, strict=True))
    return hashlib.sha256(listing.encode(errors="surrogatepass")).digest()
