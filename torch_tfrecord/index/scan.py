"""Walking shards, and counting their records that way.

Fetching records by their place in the files.
"""

from __future__ import annotations

import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Protocol, TypeVar

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError, printable
from torch_tfrecord.reading.cursor import Cursor, Readable
from torch_tfrecord.records import DAMAGE, LENGTH, OFFSET, ONE_RECORD, Records
from torch_tfrecord.storage.fetching import Fetcher
from torch_tfrecord.storage.shard import Shard, SparseOffsets
from torch_tfrecord.storage.streams import Opener

T = TypeVar("T")
# Counts decide the order, so changing these changes users' orders and refuses their checkpoints.
PLAIN_LIMIT = 2 * 2**30
COMPRESSED_LIMIT = 128 * 2**20


def walk(
    format: Readable, shard: Shard, tolerant: bool, fetcher: Fetcher | None = None, check: bool = True
) -> Iterator[Records]:
    """A whole shard's records. If `tolerant`, they are what it holds whatever its index says, with damage as holes."""
    opener = replace(format.opener.for_pass(), fetcher=fetcher)
    with format.cursor(shard.uncounted() if tolerant else shard, opener, tolerant) as cursor:
        yield from cursor.chunks(check)
    shard.garbled = cursor.shard.garbled


def count_records(format: Readable, scan: bool | None) -> None:
    """Scan the shards that lack a count or could have offsets: if `scan` says so, or if they are small.

    The choice rests on the files alone, so all ranks make the same one. Damage is left for reading to report.
    """
    shards, opener = format.shards, format.opener
    lacking = [shard for shard in shards if shard.count is None]
    unmapped = [s for s in shards if s.count is None or (s.offsets is None and s.compression in (None, "none"))]
    if scan is None:
        chosen = unmapped if _is_small(unmapped, opener) else lacking if _is_small(lacking, opener) else []
    else:
        chosen = unmapped if scan else []
    if scan is not False:  # reading checks every other count, but never opens a shard that is said to be empty
        chosen = list(dict.fromkeys([*chosen, *(shard for shard in shards if shard.count == 0 and shard.size)]))

    claims = {shard: (shard.counted_by, shard.count or 0) for shard in chosen if shard.counted_by}

    def count(shard: Shard, chunks: Iterator[Records]) -> None:
        offsets, intact, gaps, end = SparseOffsets(), False, 0, 0
        for records in chunks:
            offsets.add(records.table[:, OFFSET])
            start, length, damage = records.table[-1, [OFFSET, LENGTH, DAMAGE]].tolist()  # a hole comes alone
            gap = damage if damage > ONE_RECORD else 0
            intact, gaps, end = intact or not damage, gaps + gap, start + (gap if damage else length)
        hopeless = offsets.count and not intact and shard.compression != "none"
        shard.unreadable = shard.size if hopeless else shard.size * gaps // max(end, 1)
        shard.count, shard.counted_by = offsets.count, None
        if opener.can_enter(shard):
            shard.offsets, shard.stride = offsets.offsets(), offsets.stride

    read_in_parallel(format, chosen, count, "Counting records", check=False)
    _compare(claims)


def _compare(claims: dict[Shard, tuple[str, int]]) -> None:
    """Of scanned shards, with the file that had counted each and its count. Records may move, but must not go."""
    has_lost = sum((shard.count or 0) - claimed for shard, (_, claimed) in claims.items()) < 0
    for shard, (path, claimed) in claims.items():
        if (count := shard.count or 0) == claimed:
            continue
        claim = f"{printable(path)} gives {printable(shard.path)} {claimed} records, but it holds {count}."
        if has_lost and count < claimed:
            fix = "Restore the shard, or run `torch-tfrecord index` on the shards if they are as they should be."
            shard.garbled = f"{claim} {fix}", count, shard.size
        warnings.warn(f"{claim} That count is ignored.", stacklevel=2)


def _is_small(shards: list[Shard], opener: Opener) -> bool:
    size = sum(shard.size for shard in shards)
    if size > PLAIN_LIMIT or any(shard.store.remote for shard in shards):
        return False
    return size <= COMPRESSED_LIMIT or sum(s.size for s in shards if not opener.can_enter(s)) <= COMPRESSED_LIMIT


def read_in_parallel(
    format: Readable,
    shards: list[Shard],
    consume: Callable[[Shard, Iterator[Records]], T],
    label: str,
    check: bool = True,
) -> list[T]:
    """Call `consume` with each shard's tolerant walk, in threads."""
    stopping, fetcher = threading.Event(), Fetcher()

    def chunks(shard: Shard, advance: Callable[[int], object]) -> Iterator[Records]:
        shown, plain = 0, format.opener.compression(shard) == "none"
        for records in walk(format, shard, True, fetcher, check):
            if stopping.is_set():
                raise InterruptedError
            yield records
            reached = int(records.table[-1, OFFSET]) if plain else 0
            advance(reached - shown)
            shown = reached
        advance(shard.size - shown)

    if not shards:
        return []
    threads = min(len(shards), 16 if shards[0].store.remote else os.cpu_count() or 1, 16)
    size = sum(shard.size for shard in shards)
    with progress(size, label) as advance, closing(fetcher), ThreadPoolExecutor(threads) as pool:
        try:
            return list(pool.map(lambda shard: consume(shard, chunks(shard, advance)), shards))
        finally:
            stopping.set()


@contextmanager
def progress(total: int | None, label: str, unit: str = "B") -> Iterator[Callable[[int], object]]:
    """A bar that shows on a terminal once the job has taken half a second."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from tqdm import tqdm

    with tqdm(total=total, desc=label, unit=unit, unit_scale=True, delay=0.5, leave=False) as bar:
        yield bar.update


class _Source(Protocol):
    @property
    def format(self) -> Readable: ...

    @property
    def starts(self) -> Array: ...

    @property
    def stops(self) -> Array: ...


class Places:
    """Learns the offsets between an index's sparse ones as it needs them, at 8 bytes a record."""

    def __init__(self, source: _Source) -> None:
        self._format, self._starts = source.format, source.starts
        self._edges = np.concatenate([[0], np.cumsum(source.stops - source.starts)])
        self._dense: dict[int, Shard] = {}
        for shard in self._format.shards:
            if shard.count and shard.offsets is None and not self._format.opener.can_enter(shard):
                cause = "indexed() seeks to each record, which a compressed or recoded shard does not allow."
                raise DataError(f"{cause} Store it plain, or iterate over the dataset.", path=shard.path)

    def fetch(self, places: Sequence[int]) -> Records:
        parts = []
        for place, number in zip(places, np.searchsorted(self._edges, places, "right") - 1, strict=True):
            record = int(self._starts[number] + place - self._edges[number])
            with self._cursor(self._with_offset(self._format.shards[number], record)) as cursor:
                cursor.seek(record, record + 1)
                found = cursor.read(1)
                assert found is not None
                parts.append(found)
        return Records.join(parts)

    def _cursor(self, shard: Shard, tolerant: bool = False) -> Cursor:
        return self._format.cursor(shard, self._format.opener.for_pass(), tolerant)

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
