"""What the engine tells a decoder, beside the records."""

from __future__ import annotations

from dataclasses import dataclass

from torch_tfrecord.dtypes import Array
from torch_tfrecord.order.hashing import fold
from torch_tfrecord.records import NUMBER, PASS, SHARD, Records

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
