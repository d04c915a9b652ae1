"""Binary files whose records all have one length, between an optional header and footer.

A plain file is counted from its size alone, and the offset of any record follows from its number.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_tfrecord.columns import Columns
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, quote, require_int
from torch_tfrecord.features import Raw, as_features
from torch_tfrecord.formats.base import BaseFormat, Request
from torch_tfrecord.formats.plan import Parsing
from torch_tfrecord.native import codes
from torch_tfrecord.reading.cursor import Framer, Framing
from torch_tfrecord.records import LENGTH, OFFSET, START, Records
from torch_tfrecord.storage.damage import Damage, Garbled
from torch_tfrecord.storage.stores import Shard
from torch_tfrecord.storage.streams import Opener

_FIX = "Check record_bytes=, header_bytes= and footer_bytes=, or restore the file."
_PARTIAL = "the file is no whole number of records"


@dataclass
class FixedFramer(Framer):
    """Finds records of one length, which start a fixed number of bytes apart."""

    start: int  # the bytes of the header
    record: int  # the bytes of a record
    hop: int  # from the start of one record to the start of the next
    footer: int  # the bytes of the footer
    drop_partial: bool  # whether a last record that is cut short is left out, and is no error

    @property
    def framing(self) -> Framing:
        return Framing(codes.FIXED, self.start, self.footer, self.record, self.hop)

    def split(self, data: Array, table: Array, final: bool, check: bool) -> tuple[int, int]:
        body = len(data) - self.footer
        # Unless the shard ends here, a record is taken only together with the gap after it.
        needed = self.record if final else max(self.record, self.hop)
        count = min(len(table), (body - needed) // self.hop + 1)
        if count > 0:
            table[:count, START] = table[:count, OFFSET] = np.arange(0, count * self.hop, self.hop)
            table[:count, LENGTH] = self.record
            return count, min(count * self.hop, body)
        if final and body < 0:
            raise Damage(f"the file is shorter than its header and footer. {_FIX}")
        if final and self._is_partial(body):
            raise Garbled(self._partial_cause(body))
        return 0, 0

    def _is_partial(self, left: int) -> bool:
        """Whether `left` bytes after the last whole record are an error. Records that overlap always leave some."""
        return left > 0 and self.hop >= self.record and not self.drop_partial

    def _partial_cause(self, left: int) -> str:
        fix = "If only that record is at fault, as in a flat file of tokens, pass drop_partial=True."
        return f"{_PARTIAL}: the last is truncated to {left} of {self.record} bytes. {_FIX} {fix}"

    def measure(self, shard: Shard) -> None:
        """Set the count and offsets of a plain shard from its size.

        A partial record is counted too, so that some reader comes to it and reports it.
        """
        body = shard.size - self.start - self.footer
        whole = max((body - self.record) // self.hop + 1, 0)
        left = body - whole * self.hop
        if is_partial := self._is_partial(left):
            shard.garbled = self._partial_cause(left), whole, self.start + whole * self.hop
        shard.count = whole + (body < 0 or is_partial)
        shard.offsets = range(self.start, self.start + shard.count * self.hop, self.hop) if body >= 0 else range(1)


@dataclass
class _RefusingFramer(Framer):
    """Treats a whole file as one damaged record, so that `on_error="skip"` leaves it out."""

    cause: str
    start: int = 0

    def split(self, data: Array, table: Array, final: bool, check: bool) -> tuple[int, int]:
        raise Damage(f"the whole file is left out, because {self.cause}")


class FixedLengthFormat(BaseFormat):
    """Reads each record as `Raw` features laid end to end. `FixedLengthDataset` explains the arguments."""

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
        self._fields: list[tuple[str, Raw, int, int]] = []  # each feature's name, spec, first byte and size
        used = 0
        for name, spec in self.features.items():
            if not isinstance(spec, Raw) or (size := spec.nbytes) is None:
                rule = 'fixed-length records take Raw features of known shapes, such as Raw("uint8", (3, 32, 32))'
                raise ValueError(f"feature {quote(name)}: {rule}, not {spec!r}.")
            self._fields.append((name, spec, used, size))
            used += size
        record_bytes = used if record_bytes is None else record_bytes
        require_int("record_bytes (the features' size, or more)", record_bytes, used)
        require_int("header_bytes", header_bytes, 0)
        require_int("footer_bytes", footer_bytes, 0)
        require_int("hop_bytes", hop_bytes or 0, 0)
        if not isinstance(drop_partial, bool):
            raise TypeError(f"drop_partial must be True or False, not {drop_partial!r}.")
        if record_bytes > limit:
            raise ValueError(f"Records of {record_bytes} bytes are over max_record_bytes={limit}. Raise that limit.")
        self._framer = FixedFramer(header_bytes, record_bytes, hop_bytes or record_bytes, footer_bytes, drop_partial)
        self._left_out: dict[int, Framer] = {}  # by shard; see `refuse_early`

    def framer(self, shard: Shard) -> Framer:
        return self._left_out.get(shard.number, self._framer)

    def count(self, scan: bool | None) -> None:
        for shard in self.shards:
            if self.opener.can_seek(shard):
                self._framer.measure(shard)
        super().count(scan)

    def refuse_early(self, skip_errors: bool) -> None:
        """If errors are skipped, leave out each file that is no whole number of records.

        Its records may have another size than was declared, and then all but the first would be misaligned.
        """
        super().refuse_early(skip_errors)
        for shard in self.shards:
            if shard.garbled and shard.garbled[0].startswith(_PARTIAL):
                self._left_out[shard.number] = _RefusingFramer(shard.garbled[0])
                shard.count, shard.offsets = 1, None if shard.offsets is None else range(1)

    def only(self, names: Collection[str]) -> BaseFormat:
        narrow = copy.copy(self)
        narrow.features = {name: spec for name, spec in self.features.items() if name in names}
        return narrow

    def parsing(self) -> Parsing:
        columns = {name: (place,) for place, name in enumerate(name for name, *_ in self._fields)}
        return Parsing(codes.FIXED, tuple(size for *_, size in self._fields), columns, {})

    def decode(self, records: Records, request: Request) -> Columns:
        columns = {}
        for name, spec, start, size in (field for field in self._fields if field[0] in self.features):
            spans = np.empty((records.size, 2), np.int64)
            spans[:, 0], spans[:, 1] = records.table[:, START] + start, size
            try:
                columns[name] = spec.arrays(records.data, spans, {}, request.batch_size)
            except BadRow as bad:
                raise BadRow(bad.row, f"feature {quote(name)}: {bad.cause}") from None
        return columns
