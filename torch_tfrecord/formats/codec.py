"""What the engine needs from a format."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing

from torch_tfrecord.columns import Columns
from torch_tfrecord.containers.cursor import Cursor
from torch_tfrecord.containers.framer import Framer
from torch_tfrecord.decoders.request import Request
from torch_tfrecord.errors import BadRow, CorruptRecordError, DataError
from torch_tfrecord.features import Features
from torch_tfrecord.index.files import Layout
from torch_tfrecord.index.scan import count_records, walk
from torch_tfrecord.records import DAMAGE, LENGTH, NUMBER, OFFSET, SHARD, Records
from torch_tfrecord.storage.damage import NO_TFRECORD, ONLY_ZEROS, OTHER_DATASETS, REST
from torch_tfrecord.storage.fetching import Fetcher
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.storage.streams import Opener

# Features are inferred from every record of small, local data, and from a sample of the rest.
INFER_ALL_BYTES = 32 * 2**20
SAMPLE_SHARDS = 8
SAMPLE_RECORDS = 1000  # from the start of each sampled shard
SAMPLE_BYTES = 16 * 2**20
_OTHER_NAME = re.compile(r"(\.(csv|tsv|txt|jsonl|data?|bin|raw|idx\d?)|ubyte)(\.\w+)?$", re.IGNORECASE)


def spread(shards: list[Shard], count: int) -> list[Shard]:
    """Up to `count` shards, evenly spaced from the first to the last."""
    return shards if len(shards) <= count else [shards[i * (len(shards) - 1) // (count - 1)] for i in range(count)]


class Codec(ABC):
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

    def variants(self) -> list[Codec]:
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
