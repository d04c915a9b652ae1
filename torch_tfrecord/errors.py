"""Errors that say where the data is wrong, and how users' text is quoted in them."""

from __future__ import annotations

import json
from collections.abc import Iterable


class DataError(ValueError):
    """The data cannot be read as asked.

    `cause` is set, and `path`, `record` (from 0) and `offset` (in the uncompressed shard) where they are known. They
    are in the message too, which is all that survives the trip from a DataLoader worker.
    """

    def __init__(
        self,
        cause: str,
        *,
        path: str | None = None,
        record: int | None = None,
        offset: int | None = None,
        skippable: bool = False,
    ) -> None:
        self.cause, self.path, self.record, self.offset = cause, path, record, offset
        super().__init__(f'{self.finding} To read the rest, pass on_error="skip".' if skippable else self.finding)

    @property
    def finding(self) -> str:
        """The place and the cause, without the advice to skip."""
        if self.path is None:
            return self.cause
        place = printable(self.path)
        if self.record is not None:
            place += f", record {self.record}"
        if self.offset is not None:
            place += f" (byte {self.offset})"
        return f"{place}: {self.cause}"


class CorruptRecordError(DataError):
    """The bytes are damaged: a checksum fails, a record is cut, or a payload is malformed."""


class FeatureError(DataError):
    """A record is intact, but does not hold what the features declare."""


class MissingShardError(DataError, FileNotFoundError):
    """A pattern matches nothing, or a shard that must exist does not."""


class BadRow(Exception):
    """Raised by decoders, which know the cause and the row but not the file. The pipeline adds the place."""

    def __init__(self, row: int, cause: str, kind: type[DataError] = FeatureError, *, skippable: bool = False) -> None:
        super().__init__(row, cause)
        self.row, self.cause, self.kind = int(row), cause, kind
        self.skippable = skippable  # whether on_error="skip" is worth suggesting


def printable(text: str) -> str:
    """Escape what a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quote(text: str) -> str:
    """Spell `text` as a Python string in double quotes."""
    return printable(json.dumps(text, ensure_ascii=False))


def quote_some(names: Iterable[str], limit: int = 20) -> str:
    """List the first few names."""
    names = list(names)
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(map(quote, names[:limit])) + more if names else "none"


def require_int(name: str, value: object, least: int) -> None:
    """Refuse an argument that is not a whole number from `least` up."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if value.__index__() < least:
        raise ValueError(f"{name} must be {least} or more, not {value!r}.")
