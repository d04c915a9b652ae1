"""The TFRecord format: frames, and where the features of their payloads come from."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from torch_tfrecord.columns import Columns
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, DataError, FeatureError, quote, quote_some
from torch_tfrecord.features import Features, Fixed, as_code, as_features
from torch_tfrecord.formats.codec import Codec
from torch_tfrecord.formats.example import ExampleDecoder, has_images, row_bytes
from torch_tfrecord.formats.survey import Conflict, Survey
from torch_tfrecord.formats.tfds_features import tfds_features
from torch_tfrecord.native import codes, core
from torch_tfrecord.records import Records
from torch_tfrecord.storage import tfds
from torch_tfrecord.storage.compression import compression_name
from torch_tfrecord.storage.cursor import Cursor
from torch_tfrecord.storage.framer import Damage, Framer, Framing, too_large
from torch_tfrecord.storage.patterns import (
    INDEX_SUFFIX,
    OFFSET_LIST_SUFFIXES,
    Files,
    as_paths,
    find_shards,
    is_tfrecord_sidecar,
)
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.storage.sidecars import Sidecars
from torch_tfrecord.storage.streams import Opener

MAX_RECORD_BYTES = 2**30
HEADER_BYTES = 12  # the length and its CRC
FRAME_BYTES = 16  # the header, and the payload's CRC
_FIX = 'Restore the file, or pass on_error="skip" to read the rest.'
_NO_VALUES = "no record holds a value: the payloads are empty, or are not Examples. Pass parse=False for their bytes."


def starts_with_header(data: bytes) -> bool:
    return len(data) >= HEADER_BYTES and codes.mask(core.crc32c(data[:8])) == int.from_bytes(data[8:12], "little")


def tfrecord_shards(
    files: Files,
    split: str | None = None,
    storage_options: dict[str, Any] | None = None,
    compression: str | None = None,
) -> list[Shard]:
    files = as_paths(files)  # it may be an iterator
    found = tfds.split_shards(files, split, storage_options, compression)
    shards = found or find_shards(files, storage_options, is_tfrecord_sidecar, compression)
    first = shards[0]
    if first.path.endswith((INDEX_SUFFIX, *OFFSET_LIST_SUFFIXES)) and re.match(rb'{\s*"|0 \d', first.head(16)):
        raise DataError("it is an index, not data. Pass the shards as files, and this as index=.", path=first.path)
    return shards


class TFRecordFramer(Framer):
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
        found = core.find_header(data)
        return (found, True) if found >= 0 else (max(len(data) - HEADER_BYTES + 1, 0), False)


class PayloadCodec(Codec):
    """Gives each payload as it is."""

    def __init__(self, shards: list[Shard], limit: int = MAX_RECORD_BYTES) -> None:
        super().__init__(shards, Opener(starts_with_header))
        self.features = {"record": Fixed("bytes")}
        self._framer = TFRecordFramer(limit)

    def framer(self, shard: Shard) -> Framer:
        return self._framer

    def decode(self, records: Records) -> Columns:
        return {"record": core.slices(records.data, records.spans)}

    def survey(self, tolerant: bool = False) -> Survey:
        """What the sampled payloads hold. Raises if they are not Examples."""
        survey, failures, first_failure, first_record = Survey(), 0, None, None
        for records in self.sample():
            if first_record is None and records.size:
                first_record = self.locate(records, BadRow(0, _NO_VALUES))
            for bad in survey.add(records):
                if isinstance(bad, Conflict) and not tolerant:
                    raise self.locate(records, bad)
                failures, first_failure = failures + 1, first_failure or self.locate(records, bad)
            if failures > max(survey.records, 100):
                break
        if first_failure and failures > survey.records:
            raise first_failure
        # Other protobuf messages can pass for Examples, but only for ones that hold nothing.
        if first_record and not any(seen.kind for seen in survey.seen.values()):
            raise first_record
        return survey


def read_records(
    path: Files,
    *,
    compression: str | None = None,
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: dict[str, Any] | None = None,
) -> Iterator[bytes]:
    """Yield the payloads of one TFRecord file, or of several, in order and with both checksums checked."""
    shards = tfrecord_shards(path, None, storage_options, compression_name(compression))
    return _payloads(PayloadCodec(shards, max_record_bytes))


def _payloads(codec: PayloadCodec) -> Iterator[bytes]:
    for shard in codec.shards:
        with Cursor(shard, codec.framer(shard), codec.opener) as cursor:
            for records in cursor.chunks():
                yield from core.slices(records.data, records.spans)


class ExampleCodec(PayloadCodec):
    """With no `features`, takes them from our index, from TFDS's metadata, or from the records."""

    def __init__(
        self,
        shards: list[Shard],
        features: Mapping[str, Any] | None,
        sidecars: Sidecars,
        limit: int = MAX_RECORD_BYTES,
        tolerant: bool = False,
    ) -> None:
        super().__init__(shards, limit)
        payloads = PayloadCodec(shards, limit)
        self._inferred_from: Survey | None = None
        found = (
            as_features(features)
            if features is not None
            else self._indexed(sidecars) or self._from_tfds(sidecars, payloads)
        )
        if found is None:
            self._inferred_from = payloads.survey(tolerant)
            found = self._inferred_from.features()
        self.features, self.slow, self.row_bytes = found, has_images(found), row_bytes(found)
        self._decoder = ExampleDecoder(found, strict=self._inferred_from is not None)

    def decode(self, records: Records) -> Columns:
        return self._decoder.decode(records)

    def explain(self, payload: bytes, bad: BadRow, shard: Shard, offset: int) -> str:
        cause = self._decoder.explain(payload, bad)
        if self._inferred_from is None or bad.kind is not FeatureError:
            return cause
        changes = ", ".join(
            f"{quote(name)}: {as_code(spec)}" for name, spec in self._inferred_from.changes(payload).items()
        )
        fix = f"features={{**dataset.features, {changes}}}" if changes else "features= without that feature"
        return f"{cause} The features were inferred from {self._inferred_from.records} other records. Pass {fix}."

    def _indexed(self, sidecars: Sidecars) -> Features | None:
        found = [sidecars.features.get(shard.number) for shard in self.shards if shard.size and shard.count != 0]
        if any(found) and any(features != found[0] for features in found):
            cause = "The shards' indexes do not all give the same features, so they are inferred from the records."
            warnings.warn(f"{cause} Arrays may come flat or as bytes: pass features=.", stacklevel=2)
            return None
        return found[0] if found else None

    def _from_tfds(self, sidecars: Sidecars, payloads: PayloadCodec) -> Features | None:
        if len(sidecars.tfds_features) < len(self.shards):
            return None
        files = {entry.name: (store, entry) for store, entry in sidecars.tfds_features.values()}
        first, *rest = (tfds.load_json(*file) for file in files.values())
        if any(other != first for other in rest):
            return None
        features, others = tfds_features(first)
        if others:
            warnings.warn(
                f"TFDS features of unsupported types come as they are stored: {quote_some(others)}.",
                stacklevel=2,
            )
            stored = payloads.survey(tolerant=True).features()
            features |= {name: spec for name, spec in stored.items() if name not in features}
        return features or None
