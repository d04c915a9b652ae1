"""What the engine needs from a format.

What the engine tells a decoder, beside the records.

Decoding a tray of records, around those that are bad.

A dataset's records: their format, and which of each shard's belong to it.
"""

from __future__ import annotations

import hashlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from torch_tfrecord.columns import Columns, join_all
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, CorruptRecordError, DataError
from torch_tfrecord.features import Features
from torch_tfrecord.index.files import Layout
from torch_tfrecord.index.scan import count_records, walk
from torch_tfrecord.order.hashing import fold
from torch_tfrecord.order.plan import Interleaving, choose_interleaving
from torch_tfrecord.reading.cursor import Cursor, Framer
from torch_tfrecord.records import DAMAGE, LENGTH, NUMBER, OFFSET, PASS, SHARD, Records
from torch_tfrecord.storage.damage import NO_TFRECORD, ONLY_ZEROS, OTHER_DATASETS, REST
from torch_tfrecord.storage.fetching import Fetcher
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.storage.streams import Opener

ANY_SIZE = 2**62


class NoRoom(Exception):
    """The records are too large once decoded. The engine asks again for fewer."""


@dataclass
class Request:
    """`key` stands for the seed and the epoch. `room` is how many bytes the result may take."""

    key: int = 0
    room: int = ANY_SIZE
    batch_size: int = 0  # where the rows will only be stacked, so a column may come in `Pieces`

    def keys(self, records: Records) -> Array:
        """A uint64 for each record, which is all that a random spec may draw from."""
        return fold(self.key, *records.table[:, [PASS, SHARD, NUMBER]].T)

    def spend(self, size: int) -> None:
        """Call this before allocating much more than the records' own size."""
        self.room -= size
        if self.room < 0:
            raise NoRoom


# Features are inferred from every record of small, local data, and from a sample of the rest.
INFER_ALL_BYTES = 32 * 2**20
SAMPLE_SHARDS = 8
SAMPLE_RECORDS = 1000  # from the start of each sampled shard
SAMPLE_BYTES = 16 * 2**20
_OTHER_NAME = re.compile(r"(\.(csv|tsv|txt|jsonl|data?|bin|raw|idx\d?)|ubyte)(\.\w+)?$", re.IGNORECASE)


def spread(shards: list[Shard], count: int) -> list[Shard]:
    """Up to `count` shards, evenly spaced from the first to the last."""
    return shards if len(shards) <= count else [shards[i * (len(shards) - 1) // (count - 1)] for i in range(count)]


class BaseFormat(ABC):
    """One format, bound to a dataset's shards. `decode` may run in several threads at once."""

    features: Features
    slow = False  # decoding a record takes long or makes it much larger, so few are decoded ahead
    calls_user = False  # `decode` runs a user's code
    counts_itself = False  # shards hold their counts, and give records by number and not by byte

    def __init__(self, shards: list[Shard], opener: Opener) -> None:
        self.shards, self.opener = shards, opener
        self.class_names: dict[str, list[str]] = {}

    @abstractmethod
    def framer(self, shard: Shard) -> Framer: ...

    @abstractmethod
    def decode(self, records: Records, request: Request) -> Columns:
        """Raises `BadRow` for any one record that cannot be decoded."""

    def cursor(self, shard: Shard, opener: Opener, tolerant: bool = False) -> Cursor:
        return Cursor(shard, self.framer(shard), opener, tolerant)

    def walk(self, tolerant: bool = False, ahead: bool = True) -> Iterator[Records]:
        """All records in order, each chunk valid until the next. Whoever wants only a few does not fetch `ahead`."""
        with closing(Fetcher()) as fetcher:
            for shard in self.shards:
                start, stop = shard.part or (0, REST)
                for records in walk(self, shard, tolerant, fetcher if ahead else None):
                    first = int(records.table[0, NUMBER])
                    if max(first, start) < min(first + records.size, stop):
                        yield records.take(slice(max(start - first, 0), stop - first))
                    if first + records.size >= stop:
                        break

    def count(self, scan: bool | None) -> None:
        """Give the shards their counts and offsets, where that is possible."""
        count_records(self, scan)

    def refuse_early(self, tolerant: bool) -> None:
        """After `count`, raise what would otherwise wait until a reader came to that shard."""
        for shard in () if tolerant else self.shards:
            if shard.garbled:
                cause, record, offset = shard.garbled
                raise CorruptRecordError(cause, path=shard.path, record=record, offset=offset)
        if self.opener.recognises and not self.counts_itself:
            self._refuse_other_formats(tolerant)

    def _refuse_other_formats(self, tolerant: bool) -> None:
        """To a scan, a file of another format is one damaged place. Of the shards that none has seen, a few are opened.

        A remote one costs a request, so it takes a reason: its name, or that no feature was found.
        """
        filled = [shard for shard in self.shards if shard.size]
        unseen = [
            shard
            for shard in filled
            if shard.count is None
            and not (shard.store.remote and self.features and not _OTHER_NAME.search(shard.entry.base))
        ]
        suspects = [shard for shard in filled if shard.count == 1 and not shard.counted_by]
        suspects += spread(unseen, SAMPLE_SHARDS)
        cursors = (self.cursor(shard.uncounted(), self.opener.for_pass()) for shard in suspects)
        errors = [error for cursor in cursors if (error := cursor.wrong_format())]
        # Skipping leaves out a stray file, but there must be something else to read.
        if errors and (not tolerant or len(errors) == len(filled)):
            if errors[0].cause != ONLY_ZEROS:
                raise errors[0]
            if len(errors) < len(filled):
                raise CorruptRecordError(ONLY_ZEROS, path=errors[0].path, record=0, offset=0)
            zeros = "It holds only zeros. Restore it, unless that is its data."
            raise DataError(f"{NO_TFRECORD} {zeros} {OTHER_DATASETS}", path=errors[0].path)

    def layout(self, shard: Shard) -> Layout:
        """Whatever options and guesses decide about a shard's records. An index holds only for the same."""
        return {}

    def variants(self) -> list[BaseFormat]:
        """This codec, and those whose layouts differ from it by what only a dataset's features say."""
        return [self]

    def locate(self, records: Records, bad: BadRow) -> DataError:
        shard, number, offset = records.table[bad.row, [SHARD, NUMBER, OFFSET]].tolist()
        cause = self.explain(records.payload(bad.row), bad, self.shards[shard], offset)
        offset = None if self.counts_itself else offset
        return bad.kind(cause, path=self.shards[shard].path, record=number, offset=offset, skippable=bad.skippable)

    def explain(self, payload: bytes, bad: BadRow, shard: Shard, offset: int) -> str:
        """The cause in full. It may take its time: most skipped records are never explained."""
        return bad.cause

    def sample(self) -> Iterator[Records]:
        """The intact records that features are inferred from."""
        shards = [shard for shard in self.shards if shard.size and shard.count != 0]
        whole = sum(shard.size for shard in shards) <= INFER_ALL_BYTES and not any(s.store.remote for s in shards)
        for shard in shards if whole else spread(shards, SAMPLE_SHARDS):
            size = 0
            for records in walk(self, shard, tolerant=True):
                yield records.take(records.table[:, DAMAGE] == 0)
                size += int(records.table[:, LENGTH].sum())
                if not whole and (records.table[-1, NUMBER] + 1 >= SAMPLE_RECORDS or size >= SAMPLE_BYTES):
                    break


@dataclass
class Decoded:
    tray: Records
    columns: Columns
    rows: Array | range  # of the tray, one for each row of the columns
    bad: list[BadRow]  # by row. Unless errors are skipped there is at most one, and `rows` stops before it.


def decode_records(
    tray: Records, format: BaseFormat, tolerant: bool, with_keys: bool, request: Request | None = None
) -> Decoded:
    request = request or Request()
    if tolerant and tray.table[:, DAMAGE].any():
        decoded = _sift(tray, format, tolerant, request)
    else:
        try:
            decoded = Decoded(tray, format.decode(tray, replace(request)), range(tray.size), [])
        except BadRow:
            decoded = _sift(tray, format, tolerant, request)
    if with_keys:
        if "_key" in decoded.columns:  # of a format of the user's, whose features no constructor can know
            raise ValueError('with_keys=True adds "_key", and would overwrite the feature of that name. Rename that.')
        places = tray.table[decoded.rows][:, [SHARD, NUMBER]].tolist()
        decoded.columns["_key"] = [f"{format.shards[shard].path}:{number}" for shard, number in places]
    return decoded


def _sift(tray: Records, format: BaseFormat, tolerant: bool, request: Request) -> Decoded:
    """Halve what follows each bad row, so that many bad rows do not take quadratic time."""
    damage = tray.table[:, DAMAGE]
    bad = [BadRow(row, tray.payload(row).decode(), CorruptRecordError) for row in np.flatnonzero(damage).tolist()]
    parts, good, waiting = [], [], [np.flatnonzero(damage == 0)]
    while waiting:
        rows = waiting.pop()
        if not len(rows):
            continue
        try:
            parts.append(format.decode(tray.take(rows), replace(request)))
            good.append(rows)
        except BadRow as failure:
            place, failure.row = failure.row, int(rows[failure.row])
            failure.__traceback__ = failure.__context__ = None
            bad = [*bad, failure] if tolerant else [failure]
            waiting += np.array_split(rows[place + 1 :], 2)[::-1] if tolerant else []
            waiting.append(rows[:place])
    bad.sort(key=lambda failure: failure.row)
    return Decoded(tray, join_all(parts), np.concatenate(good), bad) if parts else Decoded(tray, {}, range(0), bad)


HOW_TO_COUNT = (
    "Pass scan=True to count them or, for TFRecord, CSV and text, run `torch-tfrecord index` on the shards once."
)


def _size_of_part(shard: Shard) -> int:
    return shard.size * (shard.part[1] - shard.part[0]) // shard.count if shard.part and shard.count else shard.size


def _digest_of(shards: list[Shard], bases: list[str]) -> bytes:
    """Base names only: data may move between a checkpoint and its resume."""
    listing = "\0".join(f"{base}\0{shard.size}" for base, shard in zip(bases, shards, strict=True))
    return hashlib.sha256(listing.encode(errors="surrogatepass")).digest()


@dataclass(frozen=True)
class Source:
    """Shard i gives records `starts[i]:stops[i]`. Both are empty where counts are unknown."""

    format: BaseFormat
    starts: Array
    stops: Array
    size: int
    streamed: bool
    remote: bool
    shards_digest: bytes

    @staticmethod
    def of(format: BaseFormat) -> Source:
        shards = format.shards
        counted = all(shard.count is not None for shard in shards)
        if not counted and (sliced := next((shard for shard in shards if shard.part), None)):
            cause = "split= takes a part of this shard, but the counts in dataset_info.json do not match the files."
            raise DataError(f"{cause} Restore them, or pass scan=True.", path=sliced.path)
        parts = [np.minimum(s.part, s.count or 0) if s.part else (0, s.count) for s in shards] if counted else []
        starts, stops = np.array(parts, np.int64).reshape(-1, 2).T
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
        return int((self.stops - self.starts).sum()) if len(self.stops) else None

    @cached_property
    def identity(self) -> str:
        """Of the records, wherever they are kept."""
        return self._digest(b"")

    @cached_property
    def fingerprint(self) -> str:
        """Of all that decides their order."""
        return self._digest(bytes([self.streamed, self.remote]))

    def signed_fingerprint(self) -> str:
        """As version 1 of a state has it, for which a URL's signature was part of a shard's name."""
        shards = self.format.shards
        bases = [os.path.basename(shard.store.signed(shard.entry.name)) for shard in shards]
        return replace(self, shards_digest=_digest_of(shards, bases)).fingerprint

    def _digest(self, more: bytes) -> str:
        bounds = self.starts.astype("<i8").tobytes() + self.stops.astype("<i8").tobytes()
        return hashlib.sha256(self.shards_digest + bounds + more).hexdigest()[:16]

    def part(self, first: int, last: int) -> Source:
        """Records `first` to `last`, in the order of the files."""
        counts = self.stops - self.starts
        before = np.cumsum(counts) - counts
        starts, stops = (self.starts + np.clip(edge - before, 0, counts) for edge in (first, last))
        return replace(self, starts=starts, stops=stops, size=self.size * (last - first) // (self.records or 1))

    def interleaving(self, min_after_dequeue: int, world_size: int) -> Interleaving:
        shards = int(np.count_nonzero(self.stops > self.starts))
        return choose_interleaving(
            self.records or 0,
            self.size,
            shards,
            min_after_dequeue,
            world_size,
            self.streamed,
            self.remote,
        )
