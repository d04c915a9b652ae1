"""Reads several streams of one counted dataset in a single native pipeline, each in a *lane* of its own.

It gives the items that streams.py gives for a dataset with no stages. But here the lanes take their turns in C, so
native threads build whole batches as they do without streams, and only the records that are kept are decoded.
"""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import partial

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError
from torch_tfrecord.formats.base import Decoded
from torch_tfrecord.native import codes
from torch_tfrecord.order.assignment import Assignment
from torch_tfrecord.order.shares import ASSIGNED, REPEATED
from torch_tfrecord.reading.buffer import EMPTY_DATASET, Built, CountedInterleave, ShuffleBuffer, take_from
from torch_tfrecord.records import Records
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import Context
from torch_tfrecord.stages.chunk import Chunk, Chunks, State
from torch_tfrecord.stages.decoding import Decoding
from torch_tfrecord.stages.read import Read
from torch_tfrecord.stages.streams import no_state


def in_lanes(
    read: Read, assignments: Sequence[Assignment], turns: codes.Turns, position: int, context: Context, _: State
) -> Chunks:
    """Yield the kept samples of the streams that have these assignments, from the item at `position` of each."""
    if not read.source.records:
        raise DataError(EMPTY_DATASET)
    decoding = Decoding(read, context, assignments[0].slots(ASSIGNED), 0, turns)

    def taken() -> Generator[tuple[Built | Records, int], None, None]:
        with decoding:
            stop = position + turns.steps * turns.part
            buffers = [_lane(decoding, number, one, position, stop) for number, one in enumerate(assignments)]
            yield from iter(partial(take_from, decoding.pipeline, buffers), None)

    with closing(decoding.decoded(taken())) as results:
        for made, _checksum in results:
            assert not isinstance(made, Records)
            samples, places = decoding.samples(made)
            if size := places.shape[1]:
                table = origins.deferred(size, partial(origins.of_records, places, 0, 0, range(size), False))
                yield Chunk(samples, table, no_state)
            if isinstance(made, Decoded) and made.bad:
                raise read.source.format.locate(made.records, made.bad[0])


def _lane(decoding: Decoding, number: int, assignment: Assignment, position: int, stop: int) -> ShuffleBuffer:
    """Start one lane. Where the assigned records end before `stop`, repeats follow unshuffled, as from `EpochSize`."""
    assert assignment.records
    assigned = assignment.size(ASSIGNED)
    repeats = 0 if assigned is None else max(stop - assigned, 0)

    def runs(skip: int) -> Iterator[Array]:
        yield from assignment.runs(ASSIGNED, skip)
        yield from assignment.runs(REPEATED, 0) if repeats else ()

    def passes(step: int) -> Iterator[tuple[int, int | None]]:
        return itertools.chain(assignment.passes(ASSIGNED, step), [(assigned or 0, repeats)] if repeats else [])

    shards = decoding.lanes[number]
    interleave = CountedInterleave(runs, assigned and assigned + repeats, assignment.records, shards, passes)
    key, slots = assignment.buffer_key(ASSIGNED), assignment.slots(ASSIGNED)
    buffer = ShuffleBuffer(shards.pipeline, interleave, key, slots, decoding.threads > 0, assigned if repeats else None)
    buffer.start(position, position)
    interleave.add_runs()  # so that all lanes load at once
    shards.ask_ahead()
    return buffer
