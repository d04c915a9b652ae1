"""TFRecord files, in which each payload is framed by its length and two checksums.

    length (8 bytes) | CRC of the length (4) | payload | CRC of the payload (4)

`TFRecordFormat` gives the payloads as bytes, and `ExampleFormat` decodes them as Examples. Both also read ArrayRecord
files, which hold the same payloads.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from torch_tfrecord.columns import Columns
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, FeatureError, quote
from torch_tfrecord.features import Features, Fixed, as_features, pick, picked_names
from torch_tfrecord.features.images import refuse_shifted_masks
from torch_tfrecord.formats.array_record import ArrayRecordCursor, ArrayRecordFiles, is_array_record
from torch_tfrecord.formats.base import BaseFormat, Request
from torch_tfrecord.formats.example import ExampleDecoder
from torch_tfrecord.formats.inference import ExampleStatistics, StoredSpecs, find_kinds, refuse_misspelt
from torch_tfrecord.formats.plan import Parsing
from torch_tfrecord.index.files import FRAME_BYTES
from torch_tfrecord.index.lookup import Indexes
from torch_tfrecord.index.shards import require_indexed_records, tfrecord_shards
from torch_tfrecord.native import codes, core
from torch_tfrecord.reading.cursor import Cursor, Framer, Framing
from torch_tfrecord.records import Records
from torch_tfrecord.storage.damage import Damage, too_large
from torch_tfrecord.storage.patterns import Files
from torch_tfrecord.storage.stores import Shard
from torch_tfrecord.storage.streams import Opener, compression_name

MAX_RECORD_BYTES = 2**30
HEADER_BYTES = 12  # the length and its CRC
_FIX = "Restore the file."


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
        if first and not (first.counted_by and first.compression) and is_array_record(first):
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

    Examples:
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
