"""Fetching records by their place in the files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from torch_tfrecord.catalog.scan import Readable
from torch_tfrecord.containers.cursor import Cursor
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError
from torch_tfrecord.records import OFFSET, Records
from torch_tfrecord.storage.shard import Shard


class _Source(Protocol):
    @property
    def codec(self) -> Readable: ...

    @property
    def starts(self) -> Array: ...

    @property
    def stops(self) -> Array: ...


class Places:
    """Learns the offsets between an index's sparse ones as it needs them, at 8 bytes a record."""

    def __init__(self, source: _Source) -> None:
        self._codec, self._starts = source.codec, source.starts
        self._edges = np.concatenate([[0], np.cumsum(source.stops - source.starts)])
        self._dense: dict[int, Shard] = {}
        for shard in self._codec.shards:
            if shard.count and shard.offsets is None and not self._codec.opener.can_enter(shard):
                cause = "indexed() seeks to each record, which a compressed or recoded shard does not allow."
                raise DataError(f"{cause} Store it plain, or iterate over the dataset.", path=shard.path)

    def fetch(self, places: Sequence[int]) -> Records:
        parts = []
        for place, number in zip(places, np.searchsorted(self._edges, places, "right") - 1, strict=True):
            record = int(self._starts[number] + place - self._edges[number])
            with self._cursor(self._with_offset(self._codec.shards[number], record)) as cursor:
                cursor.seek(record, record + 1)
                found = cursor.read(1)
                assert found is not None
                parts.append(found)
        return Records.join(parts)

    def _cursor(self, shard: Shard, tolerant: bool = False) -> Cursor:
        return self._codec.cursor(shard, self._codec.opener.for_pass(), tolerant)

    def _with_offset(self, shard: Shard, record: int) -> Shard:
        if shard.offsets is not None and shard.stride == 1:
            return shard
        count = shard.count or 0
        if shard.number not in self._dense:
            self._dense[shard.number] = replace(shard, offsets=np.full(count, -1, np.int64), stride=1)
        dense = self._dense[shard.number]
        assert isinstance(dense.offsets, np.ndarray)
        if dense.offsets[record] < 0:
            stride = count if shard.offsets is None else shard.stride
            start = record - record % stride
            stop = min(start + stride, count)
            with self._cursor(shard, tolerant=True) as cursor:
                cursor.seek(start, stop)
                while cursor.number < stop and (records := cursor.read(stop - cursor.number)):
                    dense.offsets[cursor.number - records.size : cursor.number] = records.table[:, OFFSET]
                cursor.confirm()
            dense.offsets[stop : stop + 1] = shard.offset_from(stop)  # where the last record's read can stop
        return dense
