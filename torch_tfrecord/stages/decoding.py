"""Runs the native pipeline for one open `Read`, and has the format decode whatever the pipeline does not build.

What the pipeline makes depends on the specs, and on what follows the `Read`:

- Finished batches, if it has a plan for the specs and the samples are only to be stacked.
- Columns, if it has a plan and other stages come first.
- Shuffled records otherwise, and wherever records do not fit the plan. Python's threads decode those.
"""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import torch.distributed as dist
from torch.utils.data import get_worker_info

from torch_tfrecord.columns import nbytes
from torch_tfrecord.cores import fair_cores
from torch_tfrecord.dtypes import Array
from torch_tfrecord.formats.base import ANY_SIZE, Decoded, NoRoom, Request, add_keys, decode_records
from torch_tfrecord.formats.plan import plan_for
from torch_tfrecord.native import core
from torch_tfrecord.native.codes import Cutting, Turns
from torch_tfrecord.padding import with_pads
from torch_tfrecord.reading.buffer import Built
from torch_tfrecord.reading.open_shards import NativeShards, OpenShards
from torch_tfrecord.records import NUMBER, PASS, SHARD, Records
from torch_tfrecord.stages.base import Context
from torch_tfrecord.tensors import internals
from torch_tfrecord.tensors.collation import BuiltBatches, as_columns
from torch_tfrecord.tensors.sample import SampleColumns

if TYPE_CHECKING:
    from torch_tfrecord.stages.read import Read

# The columns that hold records whose decoding is not finished: their `Records.data`, and their rows of its table.
RECORD_BYTES, RECORD_ROWS = "\0bytes", "\0rows"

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


class Taken(NamedTuple):
    """Some of what left the shuffle buffer, at any point of its decoding."""

    contents: Built | Records | Decoded
    checksum: int | None  # of its first record, if a chunk of the pipeline's starts with that


class Decoding:
    """One reader's pipeline, which is read inside a `with`. `later_passes` is added to each record's pass.

    With `turns`, it has a lane of so many `slots` for each of several streams: see lanes.py.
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
        executor = partial(context.threads.executor_of, share_of_threads(self._cores, self._cores, context))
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
                columns = columns | {RECORD_BYTES: [made.records.data] * len(table), RECORD_ROWS: table}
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
        self._python_threads = pool.size or pool.borrow(share_of_threads(wanted, self._cores, self._context))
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


def share_of_threads(threads: int, cores: int, context: Context) -> int:
    """Many streams, or the datasets of a large mix, each get few of the `threads` wanted. One core needs none."""
    readers = max(len(context.sources), 1) * context.streams_in_process
    return min(threads, -(-4 * threads // readers)) if cores > 1 else 0


def own_cores(context: Context) -> int:
    """Return how many cores this process can fairly take."""
    worker, world_size = get_worker_info(), context.stream.ranks if context.stream else context.reader_id.world_size
    if dist.is_available() and dist.is_initialized():  # several processes may share a data-parallel rank
        world_size = max(world_size, dist.get_world_size())
    return fair_cores(world_size, worker.num_workers if worker else 1)
