"""The errors that say where the data is wrong, and helpers that quote a user's text in a message."""

from __future__ import annotations

import json
from collections.abc import Iterable


class DataError(ValueError):
    """The data cannot be read as asked. This is the base of `CorruptRecordError` and `FeatureError`.

    It is also raised itself: for an index that proves wrong, a file in a format that is not supported, a missing shard
    (then it is a `FileNotFoundError` too) or a store that fails (then it is an `OSError` too).

    The first four arguments are also attributes. An error from a DataLoader worker keeps only its class and its
    message, so there `path`, `record` and `offset` are None, and the message still gives the place.

    Args:
        cause: What is wrong, and what to do about it.
        path: The shard, or None if it is not known.
        record: The record's number in its shard, from 0, or None if it is not known.
        offset: Where the record starts in the uncompressed shard, in bytes, or None if it is not known.
        skippable: Whether the message should suggest `on_error="skip"`.

    Examples:
        >>> try:
        ...     list(tfr.TFRecordDataset("data/train-*", {"tokens": "int64"}))
        ... except tfr.DataError as error:
        ...     print(error.path, error.record)
        data/train-00000-of-00004... 1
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
        """The place and the cause: the message without its suggestion of `on_error="skip"`."""
        if self.path is None:
            return self.cause
        place = printable(self.path)
        if self.record is not None:
            place += f", record {self.record}"
        if self.offset is not None:
            place += f" (byte {self.offset})"
        return f"{place}: {self.cause}"


class CorruptRecordError(DataError):
    """The bytes are damaged: a checksum fails, a record is cut or too large, or a payload is malformed.

    It takes the arguments of `DataError`: `cause`, `path`, `record`, `offset` and `skippable`. A dataset with
    `on_error="skip"` leaves damaged records out instead of raising it.

    Examples:
        >>> with tfr.TFRecordWriter("cut.tfrecord") as writer:
        ...     for number in range(10):
        ...         writer.write({"id": number})  # 31 bytes each
        >>> with open("cut.tfrecord", "r+b") as file:
        ...     _ = file.truncate(100)
        >>> try:
        ...     list(tfr.read_records("cut.tfrecord"))
        ... except tfr.CorruptRecordError as error:
        ...     print(error.record, error.offset)
        3 93
    """


class FeatureError(DataError):
    """A record is intact but does not hold what the specs declare, or a value cannot be written.

    It takes the arguments of `DataError`: `cause`, `path`, `record`, `offset` and `skippable`.

    Examples:
        >>> try:
        ...     list(tfr.TFRecordDataset("data/train-*", {"tokens": "int64"}))
        ... except tfr.FeatureError as error:
        ...     print(error.cause)
        feature "tokens": expected 1 int64, found 2. Declare it as VarLen("int64"), or Fixed("int64", (2,)).
    """


class MissingShardError(DataError, FileNotFoundError):
    """A pattern matches nothing, or a shard that must exist does not."""


class BadRow(Exception):
    """One of the records that are being decoded together is wrong. Users never see this error.

    A decoder knows the `cause` and the record's `row` among those that it was given, but not the file. Its caller
    looks the place up, and then either skips the record or raises a `DataError` of the class `kind`.
    """

    def __init__(self, row: int, cause: str, kind: type[DataError] = FeatureError, *, skippable: bool = False) -> None:
        super().__init__(row, cause)
        self.row, self.cause, self.kind = int(row), cause, kind
        self.skippable = skippable  # whether on_error="skip" is worth suggesting


def printable(text: str) -> str:
    """Escape the characters that a terminal would act on, such as newlines and colour codes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quote(text: str) -> str:
    """Write `text` as a Python string in double quotes, which is safe to print."""
    return printable(json.dumps(text, ensure_ascii=False))


def quote_some(names: Iterable[str], limit: int = 20) -> str:
    """Quote the first `limit` names, as in `"a", "b" and 3 more`."""
    names = list(names)
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(map(quote, names[:limit])) + more if names else "none"


def require_int(name: str, value: object, least: int) -> None:
    """Refuse an argument that is not a whole number from `least` up."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if value.__index__() < least:
        raise ValueError(f"{name} must be {least} or more, not {value!r}.")
