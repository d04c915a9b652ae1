"""Learns about records by reading them, where no index says enough.

A *scan* reads whole shards for their counts and offsets, when a dataset is made. `RandomAccess`, which serves
`dataset.indexed()`, reads the stretch around a record for its offset.
"""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Protocol, TypeVar

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError, printable
from torch_tfrecord.reading.cursor import Cursor, Readable
from torch_tfrecord.records import DAMAGE, LENGTH, OFFSET, ONE_RECORD, Records
from torch_tfrecord.storage.stores import Shard, SparseOffsets
from torch_tfrecord.storage.streams import Fetcher, Opener
from torch_tfrecord.threads import OrderedMap

T = TypeVar("T")

# How many bytes are scanned unasked: in all, and of compressed or recoded shards.
# Counts decide the order, so changing these changes users' orders and refuses their checkpoints.
PLAIN_LIMIT = 2 * 2**30
COMPRESSED_LIMIT = 128 * 2**20
_QUIET_DOWNLOAD = 64 * 2**20
_MOST_THREADS = 16


def walk(
    format: Readable, shard: Shard, skip_errors: bool, fetcher: Fetcher | None = None, check: bool = True
) -> Iterator[Records]:
    """Yield all of a shard's records, a run at a time.

    With `skip_errors`, its index is disregarded, and damage yields records that are marked as damaged.
    """
    opener = replace(format.opener.for_pass(), fetcher=fetcher)
    with format.cursor(shard.uncounted() if skip_errors else shard, opener, skip_errors) as cursor:
        yield from cursor.read_all(check)
    shard.garbled = cursor.shard.garbled


def count_records(format: Readable, scan: bool | None, as_if_local: bool = False) -> None:
    """Scan the shards that lack a count or offsets. `scan` is the user's option: None means "if they are small".

    Remote shards are never small, unless they are to be counted `as_if_local`. Damage is not raised here, but when the
    dataset is read.
    """
    opener, chosen = format.opener, _shards_to_scan(format, scan, as_if_local)
    if as_if_local and (size := sum(shard.size for shard in chosen)) > _QUIET_DOWNLOAD:
        cause = f"global_batch_size= reads {size // 2**20} MiB of remote shards to count them, as a disk's would be"
        warnings.warn(f"{cause}. Run `torch-tfrecord index` on them once. The batches stay the same.", stacklevel=2)
    claims = {shard: (shard.counted_by, shard.count or 0) for shard in chosen if shard.counted_by}

    def count(shard: Shard, runs: Iterator[Records]) -> None:
        offsets, any_intact, gap_bytes, end = SparseOffsets(), False, 0, 0
        for records in runs:
            offsets.add(records.table[:, OFFSET])
            # The last record tells all, since a damaged one comes in a run of its own.
            start, length, damage = records.table[-1, [OFFSET, LENGTH, DAMAGE]].tolist()
            gap = damage if damage > ONE_RECORD else 0
            any_intact = any_intact or not damage
            gap_bytes += gap
            end = start + (gap if damage else length)
        is_hopeless = offsets.count and not any_intact and shard.compression != "none"
        shard.unreadable = shard.size if is_hopeless else shard.size * gap_bytes // max(end, 1)
        shard.count, shard.counted_by = offsets.count, None
        if opener.can_seek(shard):
            shard.offsets, shard.stride = offsets.offsets(), offsets.stride

    read_in_parallel(format, chosen, count, "Counting records", check=False)
    _warn_of_wrong_counts(claims)


def _shards_to_scan(format: Readable, scan: bool | None, as_if_local: bool) -> list[Shard]:
    """The choice rests on the files alone, so that all ranks make the same one."""
    if scan is False:
        return []

    def lacks_offsets(shard: Shard) -> bool:
        return shard.offsets is None and shard.compression in (None, "none")

    chosen = [shard for shard in format.shards if shard.count is None or lacks_offsets(shard)]
    if scan is None and not _is_small(chosen, format.opener, as_if_local):
        uncounted = [shard for shard in chosen if shard.count is None]
        chosen = uncounted if _is_small(uncounted, format.opener, as_if_local) else []
    # Reading checks every other count, but never opens a shard that is said to be empty.
    said_empty = [shard for shard in format.shards if shard.count == 0 and shard.size]
    return list(dict.fromkeys(chosen + said_empty))


def _warn_of_wrong_counts(claims: dict[Shard, tuple[str, int]]) -> None:
    """`claims` holds the file that had counted each scanned shard, and its count.

    Records may have moved between shards. If there are fewer in all, the shards that lack some are marked as damaged.
    """
    has_lost = sum((shard.count or 0) - claimed for shard, (_, claimed) in claims.items()) < 0
    for shard, (path, claimed) in claims.items():
        if (count := shard.count or 0) == claimed:
            continue
        claim = f"{printable(path)} gives {printable(shard.path)} {claimed} records, but it holds {count}."
        if has_lost and count < claimed:
            fix = "Restore the shard, or run `torch-tfrecord index` on the shards if they are as they should be."
            shard.garbled = f"{claim} {fix}", count, shard.size
        warnings.warn(f"{claim} That count is ignored.", stacklevel=2)


def _is_small(shards: list[Shard], opener: Opener, as_if_local: bool) -> bool:
    size = sum(shard.size for shard in shards)
    if size > PLAIN_LIMIT or (not as_if_local and any(shard.store.remote for shard in shards)):
        return False
    if size <= COMPRESSED_LIMIT:  # then no shard need be opened to learn its compression
        return True
    return sum(shard.size for shard in shards if not opener.can_seek(shard)) <= COMPRESSED_LIMIT


def read_in_parallel(
    format: Readable,
    shards: list[Shard],
    consume: Callable[[Shard, Iterator[Records]], T],
    label: str,
    check: bool = True,
) -> list[T]:
    """Return `consume(shard, runs)` for each shard, where `runs` is its `walk` with `skip_errors`.

    The calls are made in threads, under a progress bar with this `label`.
    """
    if not shards:
        return []

    def runs(shard: Shard) -> Iterator[Records]:
        shown, is_plain = 0, format.opener.compression(shard) == "none"
        for records in walk(format, shard, True, fetcher, check):
            if mapping.stopped:  # by Ctrl-C or another shard's error, which must not wait for the end of this shard
                raise InterruptedError
            yield records
            reached = int(records.table[-1, OFFSET]) if is_plain else 0
            advance(reached - shown)
            shown = reached
        advance(shard.size - shown)

    threads = min(len(shards), _MOST_THREADS if shards[0].store.remote else os.cpu_count() or 1, _MOST_THREADS)
    items = (shard for shard in shards)
    mapping = OrderedMap(lambda shard: consume(shard, runs(shard)), items, threads, shards.__len__, caller_helps=False)
    size = sum(shard.size for shard in shards)
    with progress(size, label) as advance, closing(Fetcher()) as fetcher, mapping:
        return list(mapping.results())


@contextmanager
def progress(total: int | None, label: str, unit: str = "B", shown: bool = True) -> Iterator[Callable[[int], object]]:
    """Give a function that advances a progress bar. It shows on a terminal or in a notebook, after half a second."""
    if not (shown and sys.stderr and (sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel"))):
        yield lambda _: None
        return
    from tqdm import tqdm

    with tqdm(total=total, desc=label, unit=unit, unit_scale=True, delay=0.5, leave=False) as bar:
        yield bar.update


class _Source(Protocol):
    """A format, and for each of its shards the range of records that belongs to the dataset."""

    @property
    def format(self) -> Readable: ...

    @property
    def starts(self) -> Array: ...

    @property
    def stops(self) -> Array: ...


class RandomAccess:
    """Fetches a dataset's records by their place in it.

    An index has only every so-many-th offset. Those between are learned when first needed, and kept, at 8 bytes each.
    """

    def __init__(self, source: _Source) -> None:
        self._format, self._starts = source.format, source.starts
        self._edges = np.concatenate([[0], np.cumsum(source.stops - source.starts)])
        self._dense: dict[int, Shard] = {}  # copies of shards with an offset for each record, or -1 if not yet known
        for shard in self._format.shards:
            if shard.count and shard.offsets is None and not self._format.opener.can_seek(shard):
                cause = "indexed() seeks to each record, which a compressed or recoded shard does not allow."
                raise DataError(f"{cause} Store it plain, or iterate over the dataset.", path=shard.path)

    def fetch(self, places: Sequence[int]) -> Records:
        """Read the records at these places, where 0 is the dataset's first record."""
        parts = []
        for place, number in zip(places, np.searchsorted(self._edges, places, "right") - 1, strict=True):
            record = int(self._starts[number] + place - self._edges[number])
            with self._cursor(self._with_offset(self._format.shards[number], record)) as cursor:
                cursor.seek(record, record + 1)
                found = cursor.read(1)
                assert found is not None
                parts.append(found)
        return Records.join(parts)

    def _cursor(self, shard: Shard, skip_errors: bool = False) -> Cursor:
        return self._format.cursor(shard, self._format.opener.for_pass(), skip_errors)

    def _with_offset(self, shard: Shard, record: int) -> Shard:
        """Return the shard, or a copy of it, with the offset of this record known."""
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
            with self._cursor(shard, skip_errors=True) as cursor:
                cursor.seek(start, stop)
                while cursor.number < stop and (records := cursor.read(stop - cursor.number)):
                    dense.offsets[cursor.number - records.size : cursor.number] = records.table[:, OFFSET]
                cursor.confirm()
            dense.offsets[stop : stop + 1] = shard.offset_from(stop)  # where the last record's read can stop
        return dense
