"""What a format must do for a cursor: say where its records start and end."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch_tfrecord.dtypes import Array

REST = 2**62


class Damage(Exception):
    """The bytes at the cursor are not a record.

    `skip` is how many bytes that costs: `REST` for the rest of the shard, or None to ask the framer's
    `resync`. A `gap` may hide many records. A `fatal` damage is an error even under `on_error="skip"`.
    """

    def __init__(self, cause: str, skip: int | None = REST, *, gap: bool = False, fatal: bool = False) -> None:
        super().__init__(cause)
        self.cause, self.skip, self.gap, self.fatal = cause, skip, gap, fatal


class Garbled(Damage):
    """A compressed stream shows its damage late, so the bytes that it gave before may be wrong too."""


class Framing(NamedTuple):
    """A framer as the C core's conveyor knows it."""

    kind: int  # see native/codes.py
    start: int
    footer: int
    limit: int  # of a record's length, or that length itself if it is fixed
    hop: int = 1
    delimiter: int = 0
    keep_bare: bool = False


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

    def resync(self, data: Array) -> tuple[int, bool]:
        """How many bytes of `data` belong to a damage, and whether a record may start after them."""
        return len(data), False

    def where(self, offset: int) -> str:
        """What to put before the cause of an error at this offset."""
        return ""


def too_large(size: int | None, limit: int, skip: int | None, likely: str = "") -> Damage:
    found = "is longer" if size is None else f"has {size} bytes, more"
    return Damage(f"the record {found} than max_record_bytes={limit}. {likely}Raise that limit if it is real.", skip)
