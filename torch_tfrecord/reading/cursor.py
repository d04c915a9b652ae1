"""Reads one shard's records from its stream, and notices whatever is not as it should be.

A `Cursor` does this for every format. All it needs from the format is a `Framer`, which finds where records start and
end. Scans use cursors, and so does reading wherever the C core's native reader cannot go on.
"""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, CorruptRecordError, DataError, printable
from torch_tfrecord.native.codes import Syntax
from torch_tfrecord.records import (
    DAMAGE,
    LENGTH,
    MISSING_RECORD,
    NUMBER,
    OFFSET,
    ONE_RECORD,
    SHARD,
    Records,
    new_table,
)
from torch_tfrecord.storage.damage import (
    LFS_POINTER,
    REST,
    Damage,
    Garbled,
    foreign_file,
    other_records,
    unframed_file,
    unmarked_compression,
    unread_format,
)
from torch_tfrecord.storage.stores import Shard
from torch_tfrecord.storage.streams import Opener, Stream

_READ_BYTES = 2**18  # so many fit in a CPU core's cache, where they are checksummed and copied on
_LARGE_BYTES = 2**25  # from this size on the byte buffer grows gently, since what it overshoots by matters
_MAX_ROWS = 4096  # records in one call
_HEAD_BYTES = 512  # enough to tell what kind of file a shard is
_SEARCHED_BYTES = 2**24  # how far to look for a record that shows a file with a bad start to be in our format
_NOTHING = np.empty(0, np.uint8)


class Framing(NamedTuple):
    """Describes a framer to the C core's native reader, which knows four ways to find records."""

    kind: int  # TFRECORDS, FIXED, LINES or CSV_ROWS, from native/codes.py
    start: int  # bytes before the first record
    footer: int  # bytes after the last record
    limit: int  # the greatest length of a record, or the length of all if it is fixed
    hop: int = 1  # bytes from the start of one fixed-length record to the start of the next
    csv: Syntax = Syntax()


class Framer(ABC):
    """Finds where the records of a format start and end. A subclass needs only `start` and `split`."""

    start: int  # bytes before the first record

    @property
    def framing(self) -> Framing | None:
        """How the native reader can find these records, or None if only `split` can."""
        return None

    @abstractmethod
    def split(self, data: Array, table: Array, final: bool, check: bool) -> tuple[int, int]:
        """Find the whole records at the start of `data`, and return how many there are and the bytes that they use.

        Each record gets a row of `table` (see records.py) with its START, LENGTH and OFFSET in `data`. `final` says
        that the shard ends with `data`. Without `check` the records are only being passed over, so their payloads
        need no checking.

        Raises `Damage` only if `data` starts with it. The records before a damaged place are thus returned first.
        """

    def without_footer(self, stream: Stream, offset: int) -> Stream:
        """Cut from a stream, which starts at `offset`, any closing bytes that `split` could not tell from records."""
        return stream

    def resync(self, data: Array) -> tuple[int, bool]:
        """After damage, return how many bytes of `data` to pass over, and whether a record may start after them."""
        return len(data), False

    def where(self, offset: int) -> str:
        """Return the words to put before the cause of an error at this offset, such as a line number."""
        return ""


class Cursor:
    """Reads one shard. Call `seek` to go to a record, and then `read` for the records from there on.

    Damage raises an error. With `skip_errors` it comes as a damaged record instead, whose data is the cause as text.

    A damaged place takes one record number. If it hid more records, further damaged records make up the count before
    the next known offset, so that all readers number a shard alike wherever they enter it. Say that an index has the
    offset of record 8, and that damage hides records 3 to 5. The next intact records are then numbered 4 and 5, and
    damaged records stand for 3, 6 and 7.
    """

    def __init__(self, shard: Shard, framer: Framer, opener: Opener, skip_errors: bool = False) -> None:
        self.shard, self._framer, self._opener, self._skip_errors = shard, framer, opener, skip_errors
        self._stream: Stream | None = None
        self._buffer = _NOTHING
        self._data = _NOTHING  # the unread part of the byte buffer
        self.number = 0  # of the next record
        self.offset = 0  # of `_data` in the shard
        self._likely_stop: int | None = None  # the offset at which reading will probably end
        self._header_bytes = 0  # the size of the shard's header, until it has been passed over
        self._final = False  # nothing follows `_data`
        self._abandoned = False  # the rest of the shard was lost to damage
        # The cause and offset of the latest damage, until a known offset makes the record numbers sure again.
        self._damage: tuple[str, int] | None = None
        self._is_foreign = False  # the shard has turned out to be another kind of file

    def __enter__(self) -> Cursor:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None

    def seek(self, number: int, likely_stop: int | None = None) -> None:
        """Go to record `number`. `likely_stop` is the record at which reading will probably end."""
        self.approach(number, likely_stop)
        while self.number < number and self._next(number - self.number, check=False, skip_errors=True):
            pass

    def approach(self, number: int, likely_stop: int | None) -> None:
        """Do the part of `seek` that needs no reading: open the shard at the last known offset up to `number`."""
        if self._stream and number == self.number:
            return
        seek_point = self.shard.seek_point(number)
        if likely_stop is not None and seek_point:
            self._likely_stop = self.shard.offset_from(likely_stop)
        if not self._stream or number < self.number or (seek_point and seek_point[0] > self.number):
            self.enter(*seek_point or (0, 0))

    def enter(self, number: int, offset: int) -> None:
        """Open the shard at record `number`, which is known to start at `offset`."""
        self.close()
        if self.shard.garbled and not self._skip_errors:
            cause, self.number, offset = self.shard.garbled
            raise self._error(cause, offset)
        self.number, self.offset = number, offset
        self._data, self._final, self._abandoned, self._damage = _NOTHING, False, False, None
        self._header_bytes = 0 if offset else self._framer.start
        self._stream = self._framer.without_footer(self._opener.open(self.shard, offset, self._likely_stop), offset)

    def read(self, limit: int) -> Records | None:
        """Return from one to `limit` records, which are valid until the next call, or None at the shard's end."""
        return self._next(limit, True, self._skip_errors)

    def read_all(self, check: bool = True) -> Iterator[Records]:
        """Yield all the shard's records, many at a time. Without `check`, their payloads are not checked."""
        self.seek(0)
        while records := self._next(_MAX_ROWS, check, self._skip_errors):
            yield records

    def wrong_format(self) -> DataError | None:
        """Return the error that reading would raise if the shard is another kind of file. Mere damage gives None."""
        assert self._opener.recognises
        with self, suppress(Damage, OSError):
            try:
                if not self._opener.recognises(self._opener.read_head(self.shard, _HEAD_BYTES)[0]):
                    self.seek(0)
                    self.read(1)
            except DataError as error:
                return error if self._is_foreign else None
        return None

    def confirm(self) -> None:
        """Check that the shard agrees with its count and index, at the record where a reader stops reading it."""
        shard = self.shard
        if self.number == shard.count:
            extra = self._next(1, check=True, skip_errors=self._skip_errors)
            if extra and not extra.table[0, DAMAGE]:
                raise self._mismatch(f"it holds more than {shard.count} records", extra.table[0, OFFSET])
            if extra:
                error = self._error(extra.payload(0).decode(), extra.table[0, OFFSET])
                warnings.warn(f"Skipped: {error.finding}", stacklevel=2)
        elif shard.counted_by and not self._damage:
            number, offset = shard.seek_point(self.number) or (None, None)
            if number == self.number and offset != self.offset:
                # Blank lines may come before the record. Reading it checks where it really starts.
                self._next(1, check=False, skip_errors=True)

    # Finding the next records.

    def _next(self, limit: int, check: bool, skip_errors: bool) -> Records | None:
        if self._damage and self.shard.offsets is not None:
            # Go one record at a time, so as to meet the next known offset with the number that belongs to it.
            limit, seek_point = 1, self.shard.seek_point(self.number)
            if seek_point and seek_point[0] == self.number:
                self.enter(*seek_point)
            elif self.offset >= self.shard.offset_from(self.number):
                return self._shortfall(1, skip_errors)
        try:
            return self._split(min(limit, _MAX_ROWS), check) or self._shortfall(limit, skip_errors)
        except Damage as damage:
            return self._raise_or_skip(damage, skip_errors)

    def _split(self, limit: int, check: bool) -> Records | None:
        """Read until the framer finds a record. Returns None at the end of the shard."""
        if self._header_bytes:
            header, self._header_bytes = self._header_bytes, 0
            if not self._pass_over(header):
                raise Damage(f"the file ends inside its header of {header} bytes. Check header_bytes=.")
        while not self._abandoned:
            data, offset = self._data, self.offset
            if len(data) or self._final:
                table = new_table(limit)
                count, used = self._framer.split(data, table, self._final, check)
                self._advance(used)
                if count:
                    table = table[:count]
                    table[:, OFFSET] += offset
                    self._check_against_index(table)
                    return self._numbered(data, table)
                if used:
                    continue
                if self._final:
                    break
            self._fill()
        return None

    def _check_against_index(self, table: Array) -> None:
        """Check that the last of these records that the index has an offset for starts at that offset.

        Other readers enter the shard at those offsets, so a record that has moved would be lost or come twice.
        """
        if not self.shard.counted_by or self._damage or not isinstance(self.shard.offsets, np.ndarray):
            return
        number, offset = self.shard.seek_point(self.number + len(table) - 1) or (-1, 0)
        if number >= self.number and (found := table[number - self.number, OFFSET]) != offset:
            self.number = number
            raise self._mismatch(f"this record should start at byte {offset}", found)

    def _numbered(self, data: Array, table: Array) -> Records:
        table[:, SHARD] = self.shard.number
        table[:, NUMBER] = np.arange(self.number, self.number + len(table))
        self.number += len(table)
        return Records(data, table)

    def _advance(self, count: int) -> None:
        self._data = self._data[count:]
        self.offset += count

    def _fill(self) -> None:
        """Add bytes to `_data`. The byte buffer grows with what really arrives, never with a record's stated length."""
        assert self._stream is not None
        held = len(self._data)
        if in_place := self._stream.read_view(held):
            self._data = np.frombuffer(in_place, np.uint8)
            return
        expected = REST if self._likely_stop is None else self._likely_stop - self.offset - held
        growth = 3 * held if held < _LARGE_BYTES else held // 2
        wanted = min(max(_READ_BYTES, growth), expected if expected > 0 else REST)
        if len(self._buffer) < held + min(wanted, _READ_BYTES // 2):
            self._buffer = np.empty(held + wanted, np.uint8)
        if held and self._data.ctypes.data != self._buffer.ctypes.data:
            self._buffer.data[:held] = self._data.data
        self._data = self._buffer[:held]
        count = self._stream.readinto(self._buffer.data[held : held + wanted])
        self._data, self._final = self._buffer[: held + count], not count
        if self.offset == 0 and self._data[: len(LFS_POINTER)].tobytes() == LFS_POINTER:
            raise Damage("there are no records.")

    def _pass_over(self, count: int) -> bool:
        """Pass over `count` bytes. Returns False if the shard ends first."""
        while count > len(self._data):
            count -= len(self._data)
            self._advance(len(self._data))
            if self._final:
                return False
            self._fill()
        self._advance(count)
        return True

    # Damage.

    def _raise_or_skip(self, damage: Damage, skip_errors: bool) -> Records:
        """Raise the error for some damage, or else move past it and return the damaged record that stands for it."""
        offset = self.offset
        unread = foreign = other = None
        if self.number == 0 and not damage.fatal:  # so the shard may be another kind of file
            unread = self._unread_format()
            foreign = unread or self._foreign_file()
            other = None if foreign else self._other_records()
        self._is_foreign = bool(foreign or other)
        healthy_file = unread or other  # says what the file is, if nothing is corrupt in it
        if healthy_file and not skip_errors:
            raise DataError(healthy_file, path=self.shard.path) from None
        cause = f"there are no records. {foreign}" if foreign else other or self._explain(damage)
        is_garbled = isinstance(damage, Garbled) and self.number and not self._opener.has_checksums
        if is_garbled:
            cause += " These records have no checksums of their own, so those before this one may be wrong."
            self.shard.garbled = cause, self.number, offset
        if damage.fatal or not skip_errors:
            raise self._error(cause, offset, skippable=not (damage.fatal or foreign or is_garbled)) from None
        # A file in another format is given up whole, since what looks like a record in it is not one.
        self._recover(Damage(cause) if unread else damage)
        self._damage = cause, offset
        return self._damaged_records(1, cause, offset, max((self.offset - offset) * damage.gap, ONE_RECORD))

    def _recover(self, damage: Damage) -> None:
        """Move to where a record may start after the damage. If there is no such place, give up the shard's rest."""
        try:
            if damage.skip is None:
                self._advance(1)
                while True:
                    used, found = self._framer.resync(self._data)
                    self._advance(used)
                    if found:
                        return
                    if self._final:
                        break
                    self._fill()
            elif damage.skip != REST and self._pass_over(damage.skip):
                return
        except Damage as second:
            if second.fatal:
                raise self._error(second.cause, self.offset) from None
        self._advance(len(self._data))
        self._final = self._abandoned = True

    def _shortfall(self, limit: int, skip_errors: bool) -> Records | None:
        """Raise for the records that the shard's count promised and that are not there, or return them as damaged."""
        missing = 0 if self.shard.count is None else min(self.shard.count - self.number, limit, _MAX_ROWS)
        if missing <= 0:
            return None
        if self._damage:
            first_cause, offset = self._damage
            cause = f"it was lost to the damage at byte {offset}: {first_cause}"
        else:
            offset = self.offset
            cause = f"the shard ends here, before its {self.shard.count} records. {self._advice()}"
        if not skip_errors:
            raise self._error(cause, offset, skippable=True)
        return self._damaged_records(missing, cause, offset, MISSING_RECORD)

    def _damaged_records(self, count: int, cause: str, offset: int, damage: int) -> Records:
        """Make `count` damaged records. `damage` is the value for their DAMAGE column."""
        text, table = cause.encode(), new_table(count)
        table[:, LENGTH], table[:, OFFSET], table[:, DAMAGE] = len(text), offset, damage
        return self._numbered(np.frombuffer(text, np.uint8), table)

    # The words of errors.

    def _explain(self, damage: Damage) -> str:
        """Return the damage's cause, followed by a guess at what led to it if there is one."""
        shard, guess = self.shard, None
        if damage.fatal:
            return damage.cause
        if not shard.store.remote and (now := shard.store.entry(shard.entry.name)) and now.size != shard.size:
            guess = f"The file had {shard.size} bytes when the dataset was made, and has {now.size} now."
        elif self.number == 0:
            if (found := self._opener.detect(shard)) != shard.compression:
                guess = f'The content suggests compression="{found}", not "{shard.compression}". Leave that out.'
        elif shard.counted_by and damage.skip is None and shard.seek_point(self.number) == (self.number, self.offset):
            guess = self._advice()
        return f"{damage.cause} {guess}" if guess else damage.cause

    def _stream_head(self) -> bytes:
        """Return the first bytes of the stream, after any inflating, if the cursor still has them."""
        return self._data[:_HEAD_BYTES].tobytes() if self.offset == 0 else b""

    def _unread_format(self) -> str | None:
        """Say what the shard is, if it has a format or compression that cannot be read here."""
        head = self.shard.head(_HEAD_BYTES)
        if found := unread_format(head) or unread_format(self._stream_head()):
            return found
        is_plain = self.shard.compression == "none" and self._opener.recognises and not self._opener.recognises(head)
        return unmarked_compression(head, self.shard.entry.base) if is_plain else None

    def _foreign_file(self) -> str | None:
        """Say what the shard is, if its first bytes show that it is no file of records."""
        if found := foreign_file(self.shard.head(_HEAD_BYTES)) or foreign_file(self._stream_head()):
            return found
        return unframed_file(self._stream_head()) if self._expects_frames() else None

    def _expects_frames(self) -> bool:
        """Return whether the stream should hold TFRecord frames, and is read with the compression that it has."""
        return self._opener.has_checksums and self._opener.detect(self.shard) == self.shard.compression

    def _other_records(self) -> str | None:
        """Say what the shard is, if it should hold TFRecords and shows no trace of one."""
        if self._expects_frames():
            with suppress(Damage):
                for size in _HEAD_BYTES, _SEARCHED_BYTES:
                    head, is_whole = self._opener.read_head(self.shard, size)
                    if not is_whole and len(head) < size:  # the compressed stream is damaged
                        return None
                    if is_whole or (self._opener.recognises and self._opener.recognises(head)):
                        break
                return other_records(head, is_whole)
        return None

    def _advice(self) -> str:
        if self.shard.counted_by:
            return f"If {printable(self.shard.counted_by)} is out of date, run `torch-tfrecord index` on the shards."
        return "The file changed after it was counted. Make the dataset again."

    def _error(self, cause: str, offset: int, skippable: bool = False) -> DataError:
        cause, path = self._framer.where(int(offset)) + cause, self.shard.path
        return CorruptRecordError(cause, path=path, record=self.number, offset=int(offset), skippable=skippable)

    def _mismatch(self, cause: str, offset: int) -> DataError:
        cause = f"the shard does not match its count or index: {cause}. {self._advice()}"
        return DataError(cause, path=self.shard.path, record=self.number, offset=int(offset))


class Readable(Protocol):
    """The part of a format that reading and counting need. `formats.base.BaseFormat` explains each member."""

    shards: list[Shard]
    opener: Opener

    def cursor(self, shard: Shard, opener: Opener, skip_errors: bool) -> Cursor: ...

    def text_options(self, shard: Shard) -> dict[str, Any]: ...

    def locate(self, records: Records, bad: BadRow) -> DataError: ...

    def framer(self, shard: Shard) -> Framer: ...
