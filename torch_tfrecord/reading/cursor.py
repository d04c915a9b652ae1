"""Reading one shard's records in order, and noticing whatever is not as it should be.

What a format must do for a cursor: say where its records start and end.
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
    NUMBER,
    OFFSET,
    ONE_RECORD,
    SHARD,
    SHORTFALL,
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
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.storage.streams import Opener, Stream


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


_CHUNK = 2**18  # fits in a core's own cache, where it is checksummed and copied on
_LARGE = 2**25  # from which the buffer grows gently, since what it overshoots by matters
_MAX_ROWS = 4096
_SEARCHED = 2**24  # bytes, for a record that would show a file with a bad start to be in our format
_NOTHING = np.empty(0, np.uint8)


class Cursor:
    """Call `seek`, then `read`. Damage is raised or, if `tolerant`, comes as a hole.

    A damaged place takes one record number. If it hid more records, further holes make up the count before
    the next known offset, so all readers number a shard alike wherever they enter it.
    """

    def __init__(self, shard: Shard, framer: Framer, opener: Opener, tolerant: bool = False) -> None:
        self.shard, self._framer, self._opener, self._tolerant = shard, framer, opener, tolerant
        self._stream: Stream | None = None
        self._buffer = _NOTHING
        self._data = _NOTHING  # the unread part of the buffer
        self.number = 0  # of the next record
        self.offset = 0  # of `_data` in the shard
        self._likely_stop: int | None = None
        self._to_pass = 0  # bytes before the first record
        self._final = False  # nothing follows `_data`
        self._abandoned = False  # the rest of the shard went with a damage
        self._damage: tuple[str, int] | None = None  # the last cause and offset, until numbers are sure again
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
        """Go to a record. `likely_stop` is the record at which reading will probably end."""
        self.approach(number, likely_stop)
        while self.number < number and self._next(number - self.number, check=False, tolerant=True):
            pass

    def approach(self, number: int, likely_stop: int | None) -> None:
        """As much of `seek` as takes no reading."""
        if self._stream and number == self.number:
            return
        entrance = self.shard.entrance(number)
        if likely_stop is not None and entrance:
            self._likely_stop = self.shard.offset_from(likely_stop)
        if not self._stream or number < self.number or (entrance and entrance[0] > self.number):
            self.enter(*entrance or (0, 0))

    def read(self, limit: int) -> Records | None:
        """From one to `limit` records, valid until the next call. None at the end of the shard."""
        return self._next(limit, True, self._tolerant)

    def chunks(self, check: bool = True) -> Iterator[Records]:
        """All records from the start."""
        self.seek(0)
        while records := self._next(_MAX_ROWS, check, self._tolerant):
            yield records

    def wrong_format(self) -> DataError | None:
        """The error that reading would start with, if the shard is another kind of file. Damage is left to reading."""
        assert self._opener.recognises
        with self, suppress(Damage, OSError):
            try:
                if not self._opener.recognises(self._opener.read_head(self.shard, 512)[0]):
                    self.seek(0)
                    self.read(1)
            except DataError as error:
                return error if self._is_foreign else None
        return None

    def confirm(self) -> None:
        """At the end of a piece, hold the shard to what its count and offsets promised."""
        shard = self.shard
        if self.number == shard.count:
            extra = self._next(1, True, self._tolerant)
            if extra and not extra.table[0, DAMAGE]:
                raise self._mismatch(f"it holds more than {shard.count} records", extra.table[0, OFFSET])
            if extra:
                error = self._error(extra.payload(0).decode(), extra.table[0, OFFSET])
                warnings.warn(f"Skipped: {error.finding}", stacklevel=2)
        elif shard.counted_by and not self._damage:
            number, offset = shard.entrance(self.number) or (None, None)
            if number == self.number and offset != self.offset:
                self._next(1, False, True)  # which checks where it starts, since blank lines may come first

    def _hold_to_index(self, table: Array) -> None:
        """Other readers enter at the index's offsets, so a record that has moved would be lost or come twice."""
        if not self.shard.counted_by or self._damage or not isinstance(self.shard.offsets, np.ndarray):
            return
        number, offset = self.shard.entrance(self.number + len(table) - 1) or (-1, 0)
        if number >= self.number and (found := table[number - self.number, OFFSET]) != offset:
            self.number = number
            raise self._mismatch(f"this record should start at byte {offset}", found)

    def enter(self, number: int, offset: int) -> None:
        """Go to a record whose offset is known."""
        self.close()
        if self.shard.garbled and not self._tolerant:
            cause, self.number, offset = self.shard.garbled
            raise self._error(cause, offset)
        self.number, self.offset = number, offset
        self._data, self._final, self._abandoned, self._damage = _NOTHING, False, False, None
        self._to_pass = 0 if offset else self._framer.start
        self._stream = self._framer.without_footer(self._opener.open(self.shard, offset, self._likely_stop), offset)

    def _next(self, limit: int, check: bool, tolerant: bool) -> Records | None:
        if self._damage and self.shard.offsets is not None:
            limit, entrance = 1, self.shard.entrance(self.number)
            if entrance and entrance[0] == self.number:
                self.enter(*entrance)
            elif self.offset >= self.shard.offset_from(self.number):
                return self._shortfall(1, tolerant)
        try:
            return self._split(min(limit, _MAX_ROWS), check) or self._shortfall(limit, tolerant)
        except Damage as damage:
            offset, at_start = self.offset, self.number == 0 and not damage.fatal
            unread = self._unread_format() if at_start else None
            foreign = unread or (self._foreign_file() if at_start else None)
            other = self._other_records() if at_start and not foreign else None
            self._is_foreign = bool(foreign or other)
            if (healthy := unread or other) and not tolerant:
                raise DataError(healthy, path=self.shard.path) from None
            cause = f"there are no records. {foreign}" if foreign else other or self._explain(damage)
            is_garbled = isinstance(damage, Garbled) and self.number and not self._opener.has_checksums
            if is_garbled:
                cause += " These records have no checksums of their own, so those before this one may be wrong."
                self.shard.garbled = cause, self.number, offset
            if damage.fatal or not tolerant:
                raise self._error(cause, offset, skippable=not (damage.fatal or foreign or is_garbled)) from None
            self._recover(Damage(cause) if unread else damage)  # what looks like a record in there is not one
            self._damage = cause, offset
            return self._holes(1, cause, offset, max((self.offset - offset) * damage.gap, ONE_RECORD))

    def _split(self, limit: int, check: bool) -> Records | None:
        if self._to_pass:
            header, self._to_pass = self._to_pass, 0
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
                    self._hold_to_index(table)
                    return self._numbered(data, table)
                if used:
                    continue
                if self._final:
                    break
            self._fill()
        return None

    def _numbered(self, data: Array, table: Array) -> Records:
        table[:, SHARD] = self.shard.number
        table[:, NUMBER] = np.arange(self.number, self.number + len(table))
        self.number += len(table)
        return Records(data, table)

    def _advance(self, count: int) -> None:
        self._data = self._data[count:]
        self.offset += count

    def _fill(self) -> None:
        """Read more. The buffer grows with the bytes that really arrive, never with a length field."""
        assert self._stream is not None
        held = len(self._data)
        if lent := self._stream.lend(held):
            self._data = np.frombuffer(lent, np.uint8)
            return
        expected = REST if self._likely_stop is None else self._likely_stop - self.offset - held
        growth = 3 * held if held < _LARGE else held // 2
        wanted = min(max(_CHUNK, growth), expected if expected > 0 else REST)
        if len(self._buffer) < held + min(wanted, _CHUNK // 2):
            self._buffer = np.empty(held + wanted, np.uint8)
        if held and self._data.ctypes.data != self._buffer.ctypes.data:
            self._buffer.data[:held] = self._data.data
        self._data = self._buffer[:held]
        count = self._stream.readinto(self._buffer.data[held : held + wanted])
        self._data, self._final = self._buffer[: held + count], not count
        if self.offset == 0 and self._data[: len(LFS_POINTER)].tobytes() == LFS_POINTER:
            raise Damage("there are no records.")

    def _pass_over(self, count: int) -> bool:
        while count > len(self._data):
            count -= len(self._data)
            self._advance(len(self._data))
            if self._final:
                return False
            self._fill()
        self._advance(count)
        return True

    def _recover(self, damage: Damage) -> None:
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

    def _shortfall(self, limit: int, tolerant: bool) -> Records | None:
        """The records that a count promised, and that are not there."""
        missing = 0 if self.shard.count is None else min(self.shard.count - self.number, limit, _MAX_ROWS)
        if missing <= 0:
            return None
        if self._damage:
            cause, offset = (
                f"it was lost to the damage at byte {self._damage[1]}: {self._damage[0]}",
                self._damage[1],
            )
        else:
            cause, offset = (
                f"the shard ends here, before its {self.shard.count} records. {self._advice()}",
                self.offset,
            )
        if not tolerant:
            raise self._error(cause, offset, skippable=True)
        return self._holes(missing, cause, offset, SHORTFALL)

    def _holes(self, count: int, cause: str, offset: int, damage: int) -> Records:
        text, table = cause.encode(), new_table(count)
        table[:, LENGTH], table[:, OFFSET], table[:, DAMAGE] = len(text), offset, damage
        return self._numbered(np.frombuffer(text, np.uint8), table)

    def _explain(self, damage: Damage) -> str:
        shard, guess = self.shard, None
        if damage.fatal:
            return damage.cause
        if not shard.store.remote and (now := shard.store.entry(shard.entry.name)) and now.size != shard.size:
            guess = f"The file had {shard.size} bytes when the dataset was made, and has {now.size} now."
        elif self.number == 0:
            if (found := self._opener.detect(shard)) != shard.compression:
                guess = f'The content suggests compression="{found}", not "{shard.compression}". Leave that out.'
        elif shard.counted_by and damage.skip is None and shard.entrance(self.number) == (self.number, self.offset):
            guess = self._advice()
        return f"{damage.cause} {guess}" if guess else damage.cause

    def _start(self) -> bytes:
        return self._data[:512].tobytes() if self.offset == 0 else b""

    def _unread_format(self) -> str | None:
        head = self.shard.head(512)
        if found := unread_format(head) or unread_format(self._start()):
            return found
        is_plain = self.shard.compression == "none" and self._opener.recognises and not self._opener.recognises(head)
        return unmarked_compression(head, self.shard.entry.base) if is_plain else None

    def _foreign_file(self) -> str | None:
        if found := foreign_file(self.shard.head(512)) or foreign_file(self._start()):
            return found
        return unframed_file(self._start()) if self._expects_frames() else None

    def _expects_frames(self) -> bool:
        return self._opener.has_checksums and self._opener.detect(self.shard) == self.shard.compression

    def _other_records(self) -> str | None:
        if self._expects_frames():
            with suppress(Damage):
                for size in 512, _SEARCHED:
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
    """The part of a format that reading and counting need. `formats.base.BaseFormat` has it all."""

    shards: list[Shard]
    opener: Opener

    def cursor(self, shard: Shard, opener: Opener, tolerant: bool) -> Cursor: ...

    def layout(self, shard: Shard) -> dict[str, Any]: ...

    def locate(self, records: Records, bad: BadRow) -> DataError: ...

    def framer(self, shard: Shard) -> Framer: ...
