"""Records of one length, between an optional header and footer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_tfrecord.columns import Columns
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, quote, require_int
from torch_tfrecord.features import Raw, as_features
from torch_tfrecord.formats.base import BaseFormat, Request
from torch_tfrecord.native import codes
from torch_tfrecord.reading.cursor import Framer, Framing
from torch_tfrecord.records import LENGTH, OFFSET, START, Records
from torch_tfrecord.storage.damage import Damage, Garbled
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.storage.streams import Opener

_FIX = "Check record_bytes=, header_bytes= and footer_bytes=, or restore the file."
_PARTIAL = "the file is no whole number of records"


@dataclass
class FixedFramer(Framer):
    start: int
    record: int
    hop: int
    footer: int
    drop_partial: bool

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
            raise Garbled(self.partial_cause(body))
        return 0, 0

    def _is_partial(self, left: int) -> bool:
        """Overlapping windows always leave a tail, which is no record."""
        return left > 0 and self.hop >= self.record and not self.drop_partial

    def partial_cause(self, left: int) -> str:
        fix = "If only that record is at fault, as in a flat file of tokens, pass drop_partial=True."
        return f"{_PARTIAL}: the last is truncated to {left} of {self.record} bytes. {_FIX} {fix}"

    def measure(self, shard: Shard) -> None:
        """Count a plain file by its size. A partial record counts, so that some reader reports it."""
        body = shard.size - self.start - self.footer
        whole = max((body - self.record) // self.hop + 1, 0)
        if is_partial := self._is_partial(left := body - whole * self.hop):
            shard.garbled = self.partial_cause(left), whole, self.start + whole * self.hop
        shard.count = whole + (body < 0 or is_partial)
        shard.offsets = range(self.start, self.start + shard.count * self.hop, self.hop) if body >= 0 else range(1)


@dataclass
class _LeftOut(Framer):
    """Makes one damaged place of a whole file."""

    cause: str
    start: int = 0

    def split(self, data: Array, table: Array, final: bool, check: bool) -> tuple[int, int]:
        raise Damage(f"the whole file is left out, because {self.cause}")


class FixedLengthFormat(BaseFormat):
    def __init__(
        self,
        shards: list[Shard],
        features: Mapping[str, Any],
        record_bytes: int | None,
        header_bytes: int,
        footer_bytes: int,
        hop_bytes: int | None,
        limit: int,
        drop_partial: bool = False,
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
        if not isinstance(drop_partial, bool):
            raise TypeError(f"drop_partial must be True or False, not {drop_partial!r}.")
        if record_bytes > limit:
            raise ValueError(f"Records of {record_bytes} bytes are over max_record_bytes={limit}. Raise that limit.")
        self._framer = FixedFramer(header_bytes, record_bytes, hop_bytes or record_bytes, footer_bytes, drop_partial)
        self._left_out: dict[int, Framer] = {}

    def framer(self, shard: Shard) -> Framer:
        return self._left_out.get(shard.number, self._framer)

    def count(self, scan: bool | None) -> None:
        for shard in self.shards:
            if self.opener.can_enter(shard):
                self._framer.measure(shard)
        super().count(scan)

    def refuse_early(self, tolerant: bool) -> None:
        """With another record size, every record after the first is misaligned, so skipping keeps none."""
        super().refuse_early(tolerant)
        for shard in self.shards:
            if shard.garbled and shard.garbled[0].startswith(_PARTIAL):
                self._left_out[shard.number] = _LeftOut(shard.garbled[0])
                shard.count, shard.offsets = 1, None if shard.offsets is None else range(1)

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
