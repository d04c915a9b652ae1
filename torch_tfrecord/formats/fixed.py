"""Records of one length, between an optional header and footer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_tfrecord.columns import Columns
from torch_tfrecord.containers.framer import Framer, Framing
from torch_tfrecord.decoders.request import Request
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, quote, require_int
from torch_tfrecord.features import Raw, as_features
from torch_tfrecord.formats.codec import Codec
from torch_tfrecord.native import codes
from torch_tfrecord.records import LENGTH, OFFSET, START, Records
from torch_tfrecord.storage.damage import Damage
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.storage.streams import Opener

_FIX = "Check record_bytes=, header_bytes= and footer_bytes=, or restore the file."


@dataclass
class FixedFramer(Framer):
    start: int
    record: int
    hop: int
    footer: int

    @property
    def framing(self) -> Framing:
        return Framing(codes.FIXED, self.start, self.footer, self.record, self.hop)

    def split(self, data: Array, table: Array, final: bool, check: bool) -> tuple[int, int]:
        body = len(data) - self.footer
        # Until the end is in sight, a record is taken only together with the gap after it.
        count = min(len(table), (body - (self.record if final else max(self.record, self.hop))) // self.hop + 1)
        if count > 0:
            table[:count, START] = table[:count, OFFSET] = np.arange(0, count * self.hop, self.hop)
            table[:count, LENGTH] = self.record
            return count, min(count * self.hop, body)
        if final and body < 0:
            raise Damage(f"the file is shorter than its header and footer. {_FIX}")
        if final and self._is_partial(body):
            raise Damage(f"the last record is truncated: it has {body} of {self.record} bytes. {_FIX}")
        return 0, 0

    def _is_partial(self, left: int) -> bool:
        """Overlapping windows always leave a tail, which is no record."""
        return left > 0 and self.hop >= self.record

    def count(self, size: int) -> int:
        """Of a plain file. A partial record counts, so that some reader reports it."""
        body = size - self.start - self.footer
        whole = max((body - self.record) // self.hop + 1, 0)
        return whole + (body < 0 or self._is_partial(body - whole * self.hop))


class FixedCodec(Codec):
    def __init__(
        self,
        shards: list[Shard],
        features: Mapping[str, Any],
        record_bytes: int | None,
        header_bytes: int,
        footer_bytes: int,
        hop_bytes: int | None,
        limit: int,
    ) -> None:
        super().__init__(shards, Opener())
        self.features = as_features(features)
        self._fields: list[tuple[str, Raw, int, int]] = []
        used = 0
        for name, spec in self.features.items():
            if not isinstance(spec, Raw) or (size := spec.nbytes) is None:
                rule = 'fixed-length records take Raw features of known shapes, such as Raw("uint8", (3, 32, 32))'
                raise ValueError(f"feature {quote(name)}: {rule}, not {spec!r}.")
            self._fields.append((name, spec, used, size))
            used += size
        record_bytes = used if record_bytes is None else record_bytes
        require_int("record_bytes (the features' size, or more)", record_bytes, used)
        for name, value in (
            ("header_bytes", header_bytes),
            ("footer_bytes", footer_bytes),
            ("hop_bytes", hop_bytes or 0),
        ):
            require_int(name, value, 0)
        if record_bytes > limit:
            raise ValueError(f"Records of {record_bytes} bytes are over max_record_bytes={limit}. Raise that limit.")
        self._framer = FixedFramer(header_bytes, record_bytes, hop_bytes or record_bytes, footer_bytes)

    def framer(self, shard: Shard) -> Framer:
        return self._framer

    def count(self, scan: bool | None) -> None:
        framer = self._framer
        for shard in self.shards:
            if self.opener.can_enter(shard):
                shard.count = framer.count(shard.size)
                whole = shard.size >= framer.start + framer.footer
                shard.offsets = (
                    range(framer.start, framer.start + shard.count * framer.hop, framer.hop) if whole else range(1)
                )
        super().count(scan)

    def decode(self, records: Records, request: Request) -> Columns:
        columns = {}
        for name, spec, start, size in self._fields:
            spans = np.empty((records.size, 2), np.int64)
            spans[:, 0], spans[:, 1] = records.table[:, START] + start, size
            try:
                columns[name] = spec.arrays(records.data, spans, {}, request.batch_size)
            except BadRow as bad:
                raise BadRow(bad.row, f"feature {quote(name)}: {bad.cause}") from None
        return columns
