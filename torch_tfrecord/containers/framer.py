"""What a format must do for a cursor: say where its records start and end."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch_tfrecord.dtypes import Array
from torch_tfrecord.native.codes import Syntax
from torch_tfrecord.storage.streams import Stream


class Framing(NamedTuple):
    """A framer as the C core's conveyor knows it."""

    kind: int  # see native/codes.py
    start: int
    footer: int
    limit: int  # of a record's length, or that length itself if it is fixed
    hop: int = 1
    csv: Syntax = Syntax()


class Framer(ABC):
    start: int  # the bytes before the first record

    @property
    def framing(self) -> Framing | None:
        """None if only `split` can find these records."""
        return None

    @abstractmethod
    def split(self, data: Array, table: Array, final: bool, check: bool) -> tuple[int, int]:
        """Fill rows of `table` with the whole records at the start of `data`; return the rows and bytes used.

        `final` says that the shard ends with `data`. Without `check` the records are only being passed over.
        Raises `Damage` only for the very first byte, so the records before a damage come first.
        """

    def without_footer(self, stream: Stream, offset: int) -> Stream:
        """A shard's bytes from `offset` on, less any at its end that `split` could not tell from records."""
        return stream

    def resync(self, data: Array) -> tuple[int, bool]:
        """How many bytes of `data` belong to a damage, and whether a record may start after them."""
        return len(data), False

    def where(self, offset: int) -> str:
        """What to put before the cause of an error at this offset."""
        return ""
