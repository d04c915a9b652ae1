"""Bytes that are not what they should be, before anyone knows which record they cost."""

from __future__ import annotations

REST = 2**62
CHANGED = "the file changed while in use. Make the dataset again once it is written."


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


def too_large(size: int | None, limit: int, skip: int | None, likely: str = "") -> Damage:
    found = "is longer" if size is None else f"has {size} bytes, more"
    return Damage(f"the record {found} than max_record_bytes={limit}. {likely}Raise that limit if it is real.", skip)
