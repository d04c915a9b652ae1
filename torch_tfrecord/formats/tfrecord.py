"""The files that `TFRecordDataset` reads. `TFRecordFormat` gives their payloads, and `ExampleFormat` decodes those.

In a TFRecord file, each payload is framed by its length and two checksums:

    length (8 bytes) | CRC of the length (4) | payload | CRC of the payload (4)

An ArrayRecord file holds the same payloads in groups, each compressed and hashed as one, and ends with a table of the
groups. The `array-record` package reads it and checks the hashes. That finds records by number and gives no byte
offsets, so there a record's offset is its number, and a cursor does the work that a framer does in other formats.
"""

from __future__ import annotations

import copy
import functools
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from torch_tfrecord.columns import Columns
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, CorruptRecordError, DataError, FeatureError, printable, quote
from torch_tfrecord.features import Features, Fixed, as_features, pick, picked_names
from torch_tfrecord.features.images import refuse_shifted_masks
from torch_tfrecord.formats.base import BaseFormat, Request
from torch_tfrecord.formats.example import ExampleDecoder
from torch_tfrecord.formats.inference import ExampleStatistics, StoredSpecs, find_kinds, refuse_misspelt
from torch_tfrecord.formats.plan import Parsing
from torch_tfrecord.index.files import FRAME_BYTES
from torch_tfrecord.index.lookup import Indexes
from torch_tfrecord.index.shards import require_indexed_records, tfrecord_shards
from torch_tfrecord.native import codes, core
from torch_tfrecord.reading.cursor import Cursor, Framer, Framing
from torch_tfrecord.records import DAMAGE, MISSING_RECORD, NUMBER, OFFSET, ONE_RECORD, SHARD, Records
from torch_tfrecord.storage.damage import ARRAY_RECORD, Damage, too_large
from torch_tfrecord.storage.patterns import Files
from torch_tfrecord.storage.stores import LocalStore, Shard
from torch_tfrecord.storage.streams import Opener, compression_name

MAX_RECORD_BYTES = 2**30
HEADER_BYTES = 12  # the length and its CRC
_FIX = "Restore the file."

# Reading ahead uses the `array-record` package's pool of threads, which a forked worker does not inherit.
_NO_READAHEAD = "readahead_buffer_size:0,max_parallelism:0"
_READ_BYTES = 2**18
_MAX_ROWS = 4096
_MAX_IDLE = 16  # files that are kept open while no cursor uses them
_LARGE_GROUP = 2**22  # bytes


def starts_with_header(data: bytes) -> bool:
    """Whether `data` starts with a length and its checksum, as a TFRecord file does."""
    return len(data) >= HEADER_BYTES and codes.mask(core.crc32c(data[:8])) == int.from_bytes(data[8:12], "little")


class TFRecordFramer(Framer):
    """Finds TFRecord payloads of up to `limit` bytes, and checks their checksums."""

    def __init__(self, limit: int) -> None:
        self.start, self._limit = 0, limit

    @property
    def framing(self) -> Framing:
        return Framing(codes.TFRECORDS, 0, 0, self._limit)

    def split(self, data: Array, table: Array, final: bool, check: bool) -> tuple[int, int]:
        count, used, status = core.split_tfrecords(data, table, self._limit, check)
        if count or not len(data) or not (status or final):
            return count, used
        length = int.from_bytes(data[:8].tobytes(), "little")
        if status == codes.BAD_HEADER:
            raise Damage(f"the checksum of the record's length fails. {_FIX}", None, gap=True)
        if status == codes.BAD_PAYLOAD:
            raise Damage(f"the checksum of the record's {length} bytes fails. {_FIX}", length + FRAME_BYTES)
        if status == codes.TOO_LARGE:
            raise too_large(length, self._limit, length + FRAME_BYTES)
        whole = f"a header of {HEADER_BYTES}" if len(data) < HEADER_BYTES else f"a record of {length + FRAME_BYTES}"
        raise Damage(f"the file is truncated: it ends {len(data)} bytes into {whole}. {_FIX}")

    def resync(self, data: Array) -> tuple[int, bool]:
        """After damage, search for a length whose checksum holds. A header may straddle the end of `data`."""
        found = core.find_header(data)
        return (found, True) if found >= 0 else (max(len(data) - HEADER_BYTES + 1, 0), False)


class TFRecordFormat(BaseFormat):
    """Gives each payload as `{"record": bytes}`. The first shard shows whether all are TFRecord or ArrayRecord."""

    def __init__(self, shards: list[Shard], limit: int = MAX_RECORD_BYTES) -> None:
        super().__init__(shards, Opener(starts_with_header))
        self.features = {"record": Fixed("bytes")}
        self._framer: Framer = TFRecordFramer(limit)
        first = next((shard for shard in shards if shard.size), None)
        # If an index gave the shard's compression, the shard is TFRecord and need not be opened.
        if first and not (first.counted_by and first.compression) and _is_array_record(first):
            self._framer, self.counts_itself = ArrayRecordFiles(first.path, limit), True

    def framer(self, shard: Shard) -> Framer:
        return self._framer

    def cursor(self, shard: Shard, opener: Opener, skip_errors: bool = False) -> Cursor:
        if isinstance(self._framer, ArrayRecordFiles):
            return ArrayRecordCursor(shard, self._framer, opener, skip_errors)
        return super().cursor(shard, opener, skip_errors)

    def count(self, scan: bool | None) -> None:
        if isinstance(self._framer, ArrayRecordFiles):
            self._framer.count(self.shards)
        else:
            super().count(scan)

    def decode(self, records: Records, request: Request) -> Columns:
        return {"record": core.slices(records.data, records.spans)}


class ExampleFormat(TFRecordFormat):
    """Decodes each payload as an Example or SequenceExample.

    If `features` is None or a list of names, the specs come from our index or TFDS's metadata, which `indexes` has
    found, or else are inferred from the records.
    """

    def __init__(
        self,
        shards: list[Shard],
        features: Mapping[str, Any] | Sequence[str] | None,
        indexes: Indexes,
        limit: int = MAX_RECORD_BYTES,
        skip_errors: bool = False,
    ) -> None:
        super().__init__(shards, limit)
        payloads, names = TFRecordFormat(shards, limit), picked_names(features)
        self._inferred_from: ExampleStatistics | None = None
        if features is not None and names is None:
            # The records are read only if a spec leaves open whether its feature is a feature list.
            keys = functools.cache(lambda: ExampleStatistics().read(payloads).stored)
            found = as_features(features, lambda name: (name, True) in keys() and (name, False) not in keys())
            refuse_shifted_masks(found)
            refuse_misspelt(found, indexes, payloads)
        else:
            stored = StoredSpecs(payloads, indexes)
            stored.refuse_differences(names)
            found = stored.features() or self._infer(payloads, names, skip_errors)
            if names:
                found = pick(found, names)
            else:
                stored.refuse_undecoded(found)
        self._kinds = find_kinds(found, indexes, payloads)
        # If all features were inferred, a record with another one is an error, or that would be lost silently.
        self._decode_as(found, strict=self._inferred_from is not None and not names)

    def _decode_as(self, features: Features, strict: bool) -> None:
        self.features, self._decoder = features, ExampleDecoder(features, strict, self._kinds)
        self.slow = any(spec.storage.element.slow for spec in features.values())

    def _infer(self, payloads: TFRecordFormat, names: list[str] | None, skip_errors: bool) -> Features:
        """Infer the specs of `names`, or of all features.

        Other features are ignored, so their conflicts do no harm. But if one of `names` is missing, all features are
        inferred, for the error to list them.
        """
        self._inferred_from = ExampleStatistics(names, skip_errors).read(payloads)
        if names is None:
            return self._inferred_from.checked_specs()
        found = self._inferred_from.specs()
        return found if found.keys() >= set(names) else self._infer(payloads, None, skip_errors=True)

    def decode(self, records: Records, request: Request) -> Columns:
        return self._decoder.decode(records, request)

    def only(self, names: Collection[str]) -> BaseFormat:
        narrow = copy.copy(self)
        narrow._decode_as({name: spec for name, spec in self.features.items() if name in names}, strict=False)
        return narrow

    def parsing(self) -> Parsing | None:
        return self._decoder.parsing()

    def explain(self, payload: bytes, bad: BadRow, shard: Shard, offset: int) -> str:
        """If the specs were inferred, add the `features=` that would read this record too."""
        cause = self._decoder.explain(payload, bad)
        if self._inferred_from is None or bad.kind is not FeatureError:
            return cause
        changed = self._inferred_from.specs_changed_by(payload)
        changes = ", ".join(f"{quote(name)}: {spec.code()}" for name, spec in changed.items())
        fix = f"features={{**dataset.features, {changes}}}" if changes else "features= without that feature"
        return f"{cause} The features were inferred from {self._inferred_from.records} other records. Pass {fix}."


def read_records(
    path: Files,
    *,
    compression: str | None = None,
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: dict[str, Any] | None = None,
) -> Iterator[bytes]:
    """Yield the payloads of one TFRecord file, or of several, in order and with both checksums checked.

    Nothing is decoded, shuffled or split between ranks, and torch is not imported. A damaged record raises
    `CorruptRecordError` when the iteration comes to it.

    Args:
        path: A path, glob, folder, `name@N` or fsspec URL, or a list of them.
        compression: `"gzip"`, `"zlib"`, `"bzip2"`, `"xz"`, `"zstd"` or `"none"`. By default, each file's content
            decides.
        max_record_bytes: A longer record is an error.
        storage_options: Passed to fsspec, for credentials and endpoints.

    Example:
        >>> from torch_tfrecord.proto import Example
        >>> payloads = list(tfr.read_records("data/train-*"))
        >>> len(payloads)
        100
        >>> Example.FromString(payloads[1]).features.feature["word"].bytes_list.value[0]
        b'dog'
    """
    shards = tfrecord_shards(path, None, storage_options, compression_name(compression), complete=False)
    require_indexed_records(shards, storage_options)
    runs = TFRecordFormat(shards, max_record_bytes).walk()
    return (payload for records in runs for payload in core.slices(records.data, records.spans))


def _is_array_record(shard: Shard) -> bool:
    """Whether a shard is a local ArrayRecord file. The package reads by path, so it cannot read a remote one."""
    try:
        return isinstance(shard.store, LocalStore) and shard.head(len(ARRAY_RECORD)) == ARRAY_RECORD
    except OSError:
        return False  # reading will report it


class ArrayRecordFiles(Framer):
    """Opens the ArrayRecord shards of one dataset, as instances of the package's `ArrayRecordReader`.

    Opening a file parses its whole table of groups, so a few are kept open between uses. This class is a `Framer` only
    so that a format can hold it in a framer's place. `path` is the shard that showed the dataset to be ArrayRecord.
    """

    def __init__(self, path: str, limit: int) -> None:
        try:
            from array_record.python.array_record_module import ArrayRecordReader
        except ImportError as error:
            cause = 'it is an ArrayRecord file. To read those, run `pip install "torch_tfrecord[array-record]"`.'
            raise DataError(cause, path=path) from error
        self._path, self.limit, self._open = path, limit, ArrayRecordReader
        # By process id and path. A forked worker must not use its parent's files, whose offsets it shares.
        self._idle: dict[tuple[int, str], Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayRecordFiles, (self._path, self.limit)

    def split(self, data: Array, table: Array, final: bool, check: bool) -> tuple[int, int]:
        raise NotImplementedError("only the package finds these records, so `ArrayRecordCursor` reads them")

    def take(self, shard: Shard) -> Any:
        """Return an open file for the caller's sole use. A damaged one raises `RuntimeError`, as the package does."""
        now = shard.store.entry(shard.entry.name)
        if not now or (now.size, now.modified) != (shard.size, shard.entry.modified):
            raise DataError("the file changed or went while in use. Make the dataset again.", path=shard.path)
        if (idle := self._idle.pop((os.getpid(), shard.path), None)) is not None:
            return idle
        if not (isinstance(shard.store, LocalStore) and shard.head(len(ARRAY_RECORD)) == ARRAY_RECORD):
            cause = f"it is not a local ArrayRecord file, and {printable(self._path)} is."
            raise DataError(f"{cause} Narrow the pattern, or restore the file.", path=shard.path)
        path = os.fsencode(shard.store.locate(shard.entry.name))
        file = self._open(path, _NO_READAHEAD, file_reader_buffer_size=_READ_BYTES // 4)
        if not file.ok():
            file.close()  # which raises the cause
        return file

    def give_back(self, shard: Shard, file: Any) -> None:
        """Keep a file from `take` for the next caller, unless its groups are large: it holds the last one in memory."""
        if not _has_large_groups(file, shard):
            self._idle[os.getpid(), shard.path] = file
        for key in list(self._idle)[:-_MAX_IDLE]:
            self._idle.pop(key, None)

    def count(self, shards: list[Shard]) -> None:
        """Give the shards their counts. Each file stores its count, so no records are read."""
        self._idle.clear()  # no file stays open until iterating begins
        for shard in shards:
            in_order = False
            if not shard.size:
                shard.count = shard.count or 0
            elif not shard.count:
                try:
                    file = self.take(shard)
                    shard.count, in_order = file.num_records(), _has_large_groups(file, shard)
                except RuntimeError:  # count it as one damaged record, which reading will report
                    shard.count, shard.unreadable = 1, shard.size
            # A group is decompressed whole, so a shard of large groups is read in order, as a gzip shard is.
            shard.offsets = None if in_order else range(shard.count or 0)


def _group_size(file: Any) -> int:
    """The number of records in each of the file's groups."""
    found = re.search(r"group_size:(\d+)", file.writer_options_string() or "")
    return max(int(found[1]), 1) if found else 1


def _has_large_groups(file: Any, shard: Shard) -> bool:
    group = min(_group_size(file), file.num_records())
    return bool(group > 1 and group * shard.size > _LARGE_GROUP * file.num_records())


class ArrayRecordCursor(Cursor):
    """Reads one ArrayRecord shard.

    Damage loses the group of records that it lies in, or all records if it lies in the file's table of groups.
    """

    def __init__(self, shard: Shard, files: ArrayRecordFiles, opener: Opener, skip_errors: bool) -> None:
        super().__init__(shard, files, opener, skip_errors)
        self._files = files
        self._file: Any = None
        self._lost_numbers, self._cause = range(0), ""  # of the last damage that was found

    def close(self) -> None:
        if self._file is not None:
            self._files.give_back(self.shard, self._file)
        self._file = None

    def approach(self, number: int, likely_stop: int | None) -> None:
        self.number = number

    def confirm(self) -> None:
        """Do nothing, because the count was checked when the shard was opened."""

    def read_all(self, check: bool = True) -> Iterator[Records]:
        self.seek(0)
        while records := self.read(_MAX_ROWS):
            yield records

    def read(self, limit: int) -> Records | None:
        payloads = self._read_payloads(min(limit, _MAX_ROWS)) if self.number not in self._lost_numbers else []
        if payloads:
            return self._with_numbers(Records.of(payloads))
        if self.number not in self._lost_numbers:
            return None
        if not self._skip_errors:
            raise CorruptRecordError(self._cause, path=self.shard.path, record=self.number, skippable=True)
        count = min(limit, self._lost_numbers.stop - self.number, _MAX_ROWS)
        damaged = Records.of([self._cause.encode()] * count)
        damaged.table[:, DAMAGE] = MISSING_RECORD
        if self.number == self._lost_numbers.start:
            damaged.table[0, DAMAGE] = ONE_RECORD
        return self._with_numbers(damaged)

    def _read_payloads(self, limit: int) -> list[bytes]:
        """Read up to `limit` records. At damage, note it and return the records before it."""
        payloads: list[bytes] = []
        if not self._open():
            return payloads
        size, file = 0, self._file
        group, count = _group_size(file), file.num_records()
        try:
            if file.record_index() != self.number:
                file.seek(self.number)
            for number in range(self.number, min(self.number + limit, count)):
                payload = file.read()
                if len(payload) > self._files.limit:
                    self._note_damage(number, 1, too_large(len(payload), self._files.limit, None).cause)
                    break
                payloads.append(payload)
                size += len(payload)
                if size >= _READ_BYTES:
                    break
        except RuntimeError as error:
            self._file = None  # after an error, all its methods fail
            start = (self.number + len(payloads)) // group * group
            self._note_damage(start, min(group, count - start), f"the data is damaged ({error}). Restore the file.")
        return payloads

    def _open(self) -> bool:
        """Open the shard if need be, and return whether there is a file to read from."""
        shard = self.shard
        if self._file is None and (shard.size or shard.count):
            try:
                file = self._files.take(shard)
            except RuntimeError as error:
                cause = f"the ArrayRecord file is cut short or damaged, or is plain Riegeli ({error}). Restore it."
                self._note_damage(0, shard.count or 1, cause)
                return False
            if shard.count not in (None, count := file.num_records()):
                cause = f"it holds {count} records, and {printable(shard.counted_by or '')} gives {shard.count}."
                raise DataError(f"{cause} Restore the one that changed.", path=shard.path)
            self._file = file
        return self._file is not None

    def _note_damage(self, start: int, count: int, cause: str) -> None:
        self._lost_numbers, self._cause = range(start, start + count), printable(cause)

    def _with_numbers(self, records: Records) -> Records:
        """Fill in the records' shard and numbers, and move past them."""
        records.table[:, SHARD] = self.shard.number
        records.table[:, NUMBER] = records.table[:, OFFSET] = np.arange(self.number, self.number + records.size)
        self.number += records.size
        return records
