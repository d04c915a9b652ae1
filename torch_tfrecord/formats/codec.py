"""What the engine needs from a format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing

from torch_tfrecord.columns import Columns
from torch_tfrecord.errors import BadRow, DataError
from torch_tfrecord.features import Features, Raw, Sequence, Shaped, VarLen
from torch_tfrecord.records import DAMAGE, LENGTH, NUMBER, OFFSET, SHARD, Records
from torch_tfrecord.storage.cursor import Cursor
from torch_tfrecord.storage.framer import Framer
from torch_tfrecord.storage.scan import count_records
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.storage.streams import Opener

# Features are inferred from every record of small, local data, and from a sample of the rest.
INFER_ALL_BYTES = 32 * 2**20
SAMPLE_SHARDS = 8
SAMPLE_RECORDS = 1000  # from the start of each sampled shard
SAMPLE_BYTES = 16 * 2**20
ANY_SIZE = 2**62


class Codec(ABC):
    """One format, bound to a dataset's shards. `decode` may run in several threads at once."""

    features: Features
    slow = False  # decoding a record takes long or makes it much larger, so few are decoded ahead
    row_bytes = 0  # that decoding may take for even the smallest record

    def __init__(self, shards: list[Shard], opener: Opener) -> None:
        self.shards, self.opener = shards, opener

    @property
    def swells(self) -> bool:
        """Whether a record may be several times larger once decoded, as token ids and widened arrays are."""
        return any(
            isinstance(spec, VarLen | Sequence | Shaped) or (isinstance(spec, Raw) and spec.to and spec.shape)
            for spec in self.features.values()
        )

    @abstractmethod
    def framer(self, shard: Shard) -> Framer: ...

    @abstractmethod
    def decode(self, records: Records) -> Columns:
        """Raises `BadRow` for any one record that cannot be decoded."""

    def count(self, scan: bool | None) -> None:
        """Give the shards their counts and offsets, where that is possible."""
        count_records(self.shards, self.framer, self.opener, scan)

    def locate(self, records: Records, bad: BadRow) -> DataError:
        shard, number, offset = records.table[bad.row, [SHARD, NUMBER, OFFSET]].tolist()
        cause = self.explain(records.payload(bad.row), bad, self.shards[shard], offset)
        return bad.kind(cause, path=self.shards[shard].path, record=number, offset=offset)

    def explain(self, payload: bytes, bad: BadRow, shard: Shard, offset: int) -> str:
        """The cause in full. It may take its time: most skipped records are never explained."""
        return bad.cause

    def sample(self) -> Iterator[Records]:
        """The intact records that features are inferred from."""
        shards = [shard for shard in self.shards if shard.size and shard.count != 0]
        whole = sum(shard.size for shard in shards) <= INFER_ALL_BYTES and not any(s.store.remote for s in shards)
        if not whole and len(shards) > SAMPLE_SHARDS:
            shards = [shards[i * (len(shards) - 1) // (SAMPLE_SHARDS - 1)] for i in range(SAMPLE_SHARDS)]
        for shard in shards:
            size = 0
            with closing(Cursor(shard, self.framer(shard), self.opener.for_pass(), tolerant=True)) as cursor:
                for records in cursor.chunks():
                    yield records.take(records.table[:, DAMAGE] == 0)
                    size += int(records.table[:, LENGTH].sum())
                    if not whole and (cursor.number >= SAMPLE_RECORDS or size >= SAMPLE_BYTES):
                        break
