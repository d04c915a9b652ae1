"""Turns the records of one open `Read` into columns or batches, and counts the bad ones that are skipped.

`Decoding` runs the native pipeline, and has the format decode whatever that does not build. What the pipeline makes
depends on the specs, and on what follows the `Read`:

- Finished batches, if it has a plan for the specs and the samples are only to be stacked.
- Columns, if it has a plan and other stages come first.
- Shuffled records otherwise, and wherever records do not fit the plan. Python's threads decode those.

Before a filter with `keys=`, only those are decoded, and the stage `DecodeRest` decodes the rest of what passes.
"""

from __future__ import annotations

import bisect
import sys
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import torch.distributed as dist
from torch.utils.data import get_worker_info

from torch_tfrecord.columns import nbytes
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError
from torch_tfrecord.formats.base import ANY_SIZE, BaseFormat, Decoded, NoRoom, Request, add_keys, decode_records
from torch_tfrecord.formats.plan import plan_for
from torch_tfrecord.native import core
from torch_tfrecord.native.codes import Cutting, Turns
from torch_tfrecord.order.shares import ReaderId
from torch_tfrecord.padding import with_pads
from torch_tfrecord.reading.buffer import Built
from torch_tfrecord.reading.open_shards import NativeShards, OpenShards
from torch_tfrecord.records import DAMAGE, MISSING_RECORD, NUMBER, ONE_RECORD, PASS, SHARD, Records
from torch_tfrecord.stages.base import Context, Stage, Upstream, without_empty
from torch_tfrecord.stages.chunk import ChainState, Chunk, Chunks, State, StateAfter
from torch_tfrecord.tensors import internals
from torch_tfrecord.tensors.collation import BuiltBatches, as_columns
from torch_tfrecord.tensors.sample import SampleColumns
from torch_tfrecord.threads import fair_cores

if TYPE_CHECKING:
    from torch_tfrecord.stages.read import Read

# The columns that hold records whose decoding is not finished: their `Records.data`, and their rows of its table.
_RECORD_BYTES, _RECORD_ROWS = "\0bytes", "\0rows"

MOST_ROWS = 4096  # in a chunk, unless one batch has more
_MOST_SLOW_ROWS = 16  # for a format that is slow to decode
_MOST_NATIVE_THREADS = 16  # by default. More would only wait for the serial steps.
_MOST_QUICK_THREADS = 4  # of Python's, by default, where decoding is quick and the GIL is held for much of it
# A batch that does not fit the plan costs what the plan saves on so many. If such are more common, it is given up.
_FITS_FOR_A_MISFIT = 32
_FEW_MISFITS = 16  # which may well come together

# These decide how many records the format decodes at once.
_CHUNK_BYTES = 2**22  # Python's work for a chunk takes as long as copying 1 MB, since copies push it out of the cache
_AHEAD_BYTES = 12 * 2**20  # with threads, for all chunks under way together. Waking a thread is then the greater cost.
_MOST_BYTES = 2**24  # records that would decode to more, being far larger than those before, are decoded apart
_LARGE_BATCH_BYTES = 2**20  # such a batch gets a chunk of its own, or it might be copied out of the columns
_MOST_GROWTH = 16  # a chunk has at most so many times the rows of the last, since the first records may not be typical


_Chunks: TypeAlias = Generator[tuple[Built | Records, int], None, None]  # as `take_from` gives them

_SLOW_ROWS, _QUICK_ROWS = 8, 1024  # that `DecodeRest` decodes at once

_MAX_WARNINGS = 10
# How many bad places it takes to give up before the end of an epoch: half the records, within these bounds.
_FEWEST_TO_JUDGE = 1000
_MOST_TO_JUDGE = 100_000
_FEWEST_BYTES_TO_JUDGE = 4096


class Taken(NamedTuple):
    """Some of what left the shuffle buffer, at any point of its decoding."""

    contents: Built | Records | Decoded
    checksum: int | None  # of its first record, if a chunk of the pipeline's starts with that


class Decoding:
    """One reader's pipeline, which is read inside a `with`. `later_passes` is added to each record's pass.

    With `turns`, it has a lane of so many `slots` for each of several streams: see streams.py.
    """

    def __init__(self, read: Read, context: Context, slots: int, later_passes: int, turns: Turns | None = None) -> None:
        # Once glibc has freed an allocation this large, it keeps the memory of freed batches for the next ones. It
        # would otherwise return it to the system each time, and page faults can cost more than the decoding.
        np.empty(2**24, np.uint8)
        self._read, self._context, self._format, self._later_passes = read, context, read.source.format, later_passes
        partly = None if context.first_keys is None else self._format.only(context.first_keys)
        self._decoder = partly or self._format  # of what is left to Python
        self._key = read.decoder_key(context.epoch.iteration)
        # A batch is decoded whole, however large its records are.
        self._least_rows = self._next_rows = min(context.batch_size if context.collated else 1, 2**60)
        self._cores = own_cores(context) if read.threads is None else 0
        self._python_threads = self._misfits = self._fits = 0
        self.threads = min(self._cores - 1, _MOST_NATIVE_THREADS) if read.threads is None else read.threads

        stacking = None if read.with_keys or read.remainder == "mask" else context.stacking
        self.plan = stacking and plan_for(self._format, with_pads(read.padding, stacking.pad))
        self.stacking = stacking if self.plan else None  # how it builds batches, if it does
        self.plan = self.plan or plan_for(self._format)
        self._builds = self.plan is not None
        cutting = self._cutting()
        if self.plan:
            cutting = cutting._replace(swell=self.plan.swell, row_bytes=self.plan.row_bytes)
        if self.stacking:
            size = min(self.stacking.size, 2**60)
            cutting = cutting._replace(least_rows=size, most_rows=size, is_exact=True)
        self.pipeline = core.Pipeline(
            len(self._format.shards),
            min(slots, sys.maxsize),
            self.threads,
            cutting,
            self.plan and self.plan.native,
            internals.from_capsule,
            *[turns] if turns else [],
        )
        self._native = NativeShards(self.pipeline, self._format)
        executor = partial(context.threads.executor_of, _share_of_threads(self._cores, self._cores, context))
        lanes = list(map(self.pipeline.lane, range(len(turns.kept)))) if turns else [self.pipeline]
        readers = len(lanes) * context.streams_in_process
        self.lanes = [
            OpenShards(lane, self._native, read.skip_errors, read.source.remote, executor, readers) for lane in lanes
        ]

    def __enter__(self) -> None:
        self._native.on_shard = self._check_shard

    def __exit__(self, *_: object) -> None:
        for shards in self.lanes:
            shards.close()

    def decoded(self, chunks: _Chunks) -> Generator[Taken, None, None]:
        """Yield the buffer's `chunks` in order, each built or decoded."""
        with closing(self._decoded_ahead(self._in_parts(chunks))) as results:
            for result in results:
                for taken in self._decode_apart(result) if isinstance(result.contents, Records) else [result]:
                    if isinstance(taken.contents, Decoded):
                        self._size_next_chunk(taken.contents)
                    yield taken

    def samples(self, made: Built | Decoded) -> tuple[SampleColumns, Array]:
        """Return what was made as samples, and three rows with their records' passes, shards and numbers."""
        padding = self._read.padding
        if isinstance(made, Decoded):
            table = made.records.table[made.rows] if made.bad else made.records.table
            columns = made.columns
            if self._decoder is not self._format:
                columns = columns | {_RECORD_BYTES: [made.records.data] * len(table), _RECORD_ROWS: table}
            return SampleColumns(columns, padding), table.T[[PASS, SHARD, NUMBER]]
        assert self.plan
        if self.stacking:
            size = made.size // len(made.batches)
            return BuiltBatches(made.batches, size, self.stacking.pad, self.plan.lists, padding), made.places
        columns = as_columns(made.batches[0](), self.plan.lists)
        if self._read.with_keys:
            add_keys(columns, self._format, made.places[1:].T)
        return SampleColumns(columns, padding), made.places

    def _cutting(self) -> Cutting:
        least, most = self._least_rows, _MOST_SLOW_ROWS if self._decoder.slow else MOST_ROWS
        return Cutting(least, max(most - most % least, least))

    def _check_shard(self, shard: int) -> None:
        if self._builds and not self._format.follows_parsing(shard):
            self._drop_plan()

    def _drop_plan(self) -> None:
        self._builds = False
        self.pipeline.drop_plan(self._cutting())

    def _in_parts(self, chunks: _Chunks) -> Generator[Taken, None, None]:
        """Records come in parts of the size that the format is to decode at once."""
        with closing(chunks):
            for contents, checksum in chunks:
                if isinstance(contents, Built):
                    if self._later_passes:
                        contents.places[0] += self._later_passes
                    self._fits += len(contents.batches)
                    yield Taken(contents, checksum)
                    continue
                contents.table[:, PASS] += self._later_passes
                self._misfits += 1
                worth = _FITS_FOR_A_MISFIT if self.stacking else 1  # a chunk of columns is as large as Python's
                if self._builds and self._misfits > _FEW_MISFITS + self._fits // worth:
                    self._drop_plan()
                stop = 0
                while (start := stop) < contents.size:
                    stop += self._next_rows
                    yield Taken(contents.take(slice(start, stop)), None if start else checksum)

    def _decoded_ahead(self, items: Generator[Taken, None, None]) -> Generator[Taken, None, None]:
        """The caller does all that is left to Python, until it turns out that Python must read or decode everything."""
        pool = self._context.threads
        if self._format.calls_user:
            self._python_threads = pool.size
            yield from pool.map(self._decode, items)
            return
        try:
            yield from self._while_all_is_native(items)
        except BaseException:
            items.close()  # which is the threads' to do once they have started
            raise
        if not self._needs_python:
            return
        wanted = self._cores if self._decoder.slow else min(self._cores - 1, 1 if self._builds else _MOST_QUICK_THREADS)
        self._python_threads = pool.size or pool.borrow(_share_of_threads(wanted, self._cores, self._context))
        yield from pool.share(self._decode, items, self._python_threads, self._chunks_ahead)

    @property
    def _needs_python(self) -> bool:
        return self._native.reads_in_python or not self._builds

    def _while_all_is_native(self, items: Iterator[Taken]) -> Iterator[Taken]:
        while not self._needs_python and (item := next(items, None)):
            self._context.threads.require_running()
            result = self._decode(item)
            if self.stacking and self._builds and isinstance(result.contents, Decoded):
                self.pipeline.insert_rows(len(result.contents.bad))  # so that later batches are whole again
            yield result

    def _chunks_ahead(self) -> int:
        """One for each thread and the caller, and one more unless the chunks are so large that they cannot shrink."""
        return self._python_threads + (2 if self._next_rows > self._least_rows else 1)

    def _decode(self, taken: Taken) -> Taken:
        """Decode records, or return them as they are if the result would be too large."""
        records, context = taken.contents, self._context
        if not isinstance(records, Records):
            return taken
        room = _MOST_BYTES if records.size > self._least_rows else ANY_SIZE
        request = Request(self._key, room, context.batch_size if context.collated else 0)
        try:
            decoded = decode_records(records, self._decoder, self._read.skip_errors, self._read.with_keys, request)
        except NoRoom:
            return taken
        return Taken(decoded, taken.checksum)

    def _decode_apart(self, taken: Taken) -> Iterator[Taken]:
        """Decode as few records at a time as is allowed, and each only when it is needed."""
        records = taken.contents
        assert isinstance(records, Records)
        for start in range(0, records.size, self._least_rows):
            part = records.take(slice(start, start + self._least_rows))
            yield self._decode(Taken(part, None if start else taken.checksum))

    def _size_next_chunk(self, decoded: Decoded) -> None:
        """Choose how many records to decode next, by the size of these. Many small ones spread the cost of a call."""
        rows, threads, batch_size = decoded.records.size, self._python_threads, self._context.batch_size
        room = _AHEAD_BYTES // (threads + 2) if threads else _CHUNK_BYTES
        room = min(room, _MOST_BYTES // self._context.streams_in_process)
        size = max(nbytes(decoded.columns), decoded.records.payload_bytes, 1)
        count = min(room * rows // size, MOST_ROWS, _MOST_GROWTH * max(rows, self._next_rows))
        if self._context.collated and size * batch_size >= _LARGE_BATCH_BYTES * rows:
            count = batch_size
        self._next_rows = max(count - count % batch_size if count > batch_size else count, self._least_rows)


def _share_of_threads(threads: int, cores: int, context: Context) -> int:
    """Many streams, or the datasets of a large mix, each get few of the `threads` wanted. One core needs none."""
    readers = max(len(context.sources), 1) * context.streams_in_process
    return min(threads, -(-4 * threads // readers)) if cores > 1 else 0


def own_cores(context: Context) -> int:
    worker, world_size = get_worker_info(), context.stream.ranks if context.stream else context.reader_id.world_size
    if dist.is_available() and dist.is_initialized():  # several processes may share a data-parallel rank
        world_size = max(world_size, dist.get_world_size())
    return fair_cores(world_size, worker.num_workers if worker else 1)


@dataclass(frozen=True, repr=False)
class DecodeRest(Stage):
    """Decodes a record's other features once it has passed a `split`, or a `filter` with `keys`.

    Where such stages follow a dataset, the pipeline tells its `Read` their keys, as `Context.first_keys`. What Python
    would have to decode then comes with only those features, and with its records in two more columns. Chunks that
    native threads have built are whole, since building them costs less than a second step would.

    Where errors are skipped, it adds to upstream's state how many records it has seen and lost, as "late".
    """

    read: Read

    name = "decode"

    def open(self, context: Context, upstream: Upstream, state: State) -> Chunks:
        seen, lost = (state or {}).get("late", (0, 0))
        return without_empty(self._decoded(context, upstream(context, state), seen, lost), 'on_error="skip"')

    def _decoded(self, context: Context, chunks: Chunks, seen: int, lost: int) -> Chunks:
        read, format = self.read, self.read.source.format
        # `Read` reports under the dataset's number, and this count must not replace that one.
        publish = partial(context.report_skipped, context.dataset - len(context.sources))
        skipped = SkippedRecords(format, seen, lost, publish) if read.skip_errors and context.reads_assigned else None
        for chunk, decoded in self._in_threads(context, chunks):
            if skipped:
                bad_rows = [bad.row for bad in decoded.bad] if decoded else []
                chunk = chunk._replace(
                    state_after=partial(_state_after, chunk.state_after, seen, skipped.lost, bad_rows)
                )
                seen += chunk.size
                if decoded:
                    skipped.add(decoded)
                else:
                    skipped.add_good(chunk.size, 0)
            yield _finished(chunk, decoded) if decoded else chunk
            if decoded and decoded.bad and not read.skip_errors:
                raise format.locate(decoded.records, decoded.bad[0])
        if skipped:
            skipped.finish(context.reader_id, None, is_selection=True)

    def _in_threads(self, context: Context, chunks: Chunks) -> Iterator[tuple[Chunk, Decoded | None]]:
        """Yield parts of the chunks, each with what its records decode to, unless it is whole already."""
        read, format = self.read, self.read.source.format
        cores = own_cores(context) if read.threads is None else 0
        threads = (context.threads.size or _share_of_threads(cores, cores, context)) if format.slow else 0
        size, key = _SLOW_ROWS if format.slow else _QUICK_ROWS, read.decoder_key(context.epoch.iteration)
        parts = (part for chunk in chunks for part in (chunk.slices(size) if _is_undecoded(chunk) else [chunk]))

        def decode(part: Chunk) -> tuple[Chunk, Decoded | None]:
            if not _is_undecoded(part):
                return part, None
            assert isinstance(part.items, SampleColumns)
            columns: Any = part.items.columns
            records = Records(columns[_RECORD_BYTES][0], np.ascontiguousarray(columns[_RECORD_ROWS]))
            return part, decode_records(records, format, read.skip_errors, False, Request(key))

        return context.threads.map_ahead(decode, parts, threads)


def _finished(chunk: Chunk, decoded: Decoded) -> Chunk:
    """Return the items that were decoded, with all their features and with any keys that options have added."""
    kept = chunk.kept(np.isin(np.arange(chunk.size), decoded.rows)) if decoded.bad else chunk
    assert isinstance(kept.items, SampleColumns)
    left_out = {_RECORD_BYTES, _RECORD_ROWS, *decoded.columns}
    added = {name: column for name, column in kept.items.columns.items() if name not in left_out}
    return kept._replace(items=SampleColumns(decoded.columns | added, kept.items.padding))


def _state_after(upstream_after: StateAfter, seen: int, lost: int, bad_rows: list[int], count: int) -> ChainState:
    return upstream_after(count).with_state(late=[seen + count, lost + bisect.bisect_left(bad_rows, count)])


def _is_undecoded(chunk: Chunk) -> bool:
    return isinstance(chunk.items, SampleColumns) and _RECORD_ROWS in chunk.items.columns


# Records that on_error="skip" leaves out: counting them, warning of them, and giving up if most of the data is bad


class SkippedRecords:
    """One reader's count of the records that it has skipped in one dataset.

    `seen` and `lost` are how many records it had read and skipped before a resume. `publish` takes this reader's count
    of skipped records, and returns that of its whole rank.
    """

    def __init__(self, format: BaseFormat, seen: int, lost: int, publish: Callable[[int], int]) -> None:
        self._format, self._publish = format, publish
        self._from_start, self._seen, self.lost = not seen, seen, lost
        self._bad_places = 0  # as `lost`, without the records that are only missing from the end of a short shard
        self._gap_bytes = 0  # in stretches of a shard that could not be split into records
        self._bytes = 0
        self._first_error: DataError | None = None
        publish(lost)

    def add_good(self, count: int, size: int) -> None:
        self._seen += count
        self._bytes += size

    def add(self, decoded: Decoded) -> None:
        """Count some decoded records. Raises `DataError` as soon as it is clear that most of the data is bad."""
        records = decoded.records
        self.add_good(records.size, records.payload_bytes)
        for bad in decoded.bad:
            damage = int(records.table[bad.row, DAMAGE])
            self.lost += 1
            self._bad_places += damage != MISSING_RECORD
            self._gap_bytes += damage if damage > ONE_RECORD else 0
            if self._first_error is None or (damage != MISSING_RECORD and self._bad_places <= _MAX_WARNINGS):
                error = self._format.locate(records, bad)
                self._first_error = self._first_error or error
                warnings.warn(f"Skipped: {error.finding}", stacklevel=2)
        if decoded.bad:
            self._publish(self.lost)
            count, size, unreadable = self._totals
            enough = min(max(count // 2, _FEWEST_TO_JUDGE), _MOST_TO_JUDGE)
            if self._bad_places >= enough and 2 * self._bad_places > self._seen:
                raise self._give_up(f"{self.lost} of the first {self._seen} records")
            # A gap counts as one record however many it hides, so only its bytes tell.
            if unreadable > max(size // 2, _FEWEST_BYTES_TO_JUDGE):
                raise self._give_up(f"{unreadable} of {size} bytes")

    def finish(self, reader_id: ReaderId, rank_records: int | None, is_selection: bool = False) -> None:
        """At the end of an epoch, raise `DataError` if most of it was bad, or else warn of what was skipped.

        The whole rank is judged where `rank_records` says how many records it had, and otherwise this reader. Either
        may be only a part of the data, as a filter's selection is, and is then not condemned for fewer than 10 records.
        """
        if self._first_error is None:
            return
        lost, seen = (self._publish(self.lost), rank_records) if rank_records else (self.lost, self._seen)
        sees_all = not is_selection and (reader_id.world_size if rank_records else reader_id.readers) == 1
        if 2 * lost > seen and (sees_all or lost >= 10):
            raise self._give_up(f"{lost} of {seen} records")
        read_all_uncounted = not rank_records and reader_id.readers == 1 and self._from_start
        if read_all_uncounted and self._gap_bytes > max(self._bytes, _FEWEST_BYTES_TO_JUDGE):
            raise self._give_up(f"{self._gap_bytes} of {self._gap_bytes + self._bytes} bytes")
        if self.lost > min(self._bad_places, _MAX_WARNINGS):
            warnings.warn(f"This reader skipped {self.lost} records in all. See dataset.skipped.", stacklevel=2)

    @cached_property
    def _totals(self) -> tuple[int, int, int]:
        """The counted records of all shards, their bytes, and the bytes that counting found unreadable."""
        shards = self._format.shards
        count = sum(shard.count or 0 for shard in shards)
        return count, sum(shard.size for shard in shards), sum(shard.unreadable for shard in shards)

    def _give_up(self, amount: str) -> DataError:
        assert self._first_error
        cause = f'Most of the data is bad ({amount}), so on_error="skip" gives up.'
        return type(self._first_error)(f"{cause} The first was: {self._first_error.finding}")
