"""Drives a reader's native pipeline, which reads records, shuffles them as `order/shuffle.py` says, and builds batches.

The pipeline does all that is done for each record. It stops for whatever is rare or needs Python: more runs, the end
of a pass or of an uncounted shard, and records that only a cursor can read. `take_from` sees to those.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError
from torch_tfrecord.native import codes, core
from torch_tfrecord.order.shuffle import Picks
from torch_tfrecord.reading.interleave import CountedInterleave, Interleave
from torch_tfrecord.records import WIDTH, Records

WARNING_BYTES = 2 * 2**30


class Built(NamedTuple):
    """Batches of one size that the pipeline has built by its plan."""

    batches: list[core.BuiltBatch]
    places: Array  # three rows: each record's pass, shard and number
    payload_bytes: int  # of those records

    @property
    def size(self) -> int:
        """The number of records."""
        return int(self.places.shape[1])


class Changed(Exception):
    """The record that a state has the checksum of is another one now."""


class ShuffleBuffer:
    """Shuffles the records of an `Interleave` through `min_after_dequeue` slots. `key` decides the random draws.

    With `looks_ahead`, the pipeline's threads are kept supplied while the caller is away. If `shuffled` is given, it
    is the end of a pass, and the records after so many are not shuffled.
    """

    def __init__(
        self,
        pipeline: core.Pipeline,
        interleave: Interleave,
        key: int,
        min_after_dequeue: int,
        looks_ahead: bool,
        shuffled: int | None = None,
    ) -> None:
        self._pipeline, self._interleave, self._capacity = pipeline, interleave, min_after_dequeue
        self._first_picks = self._picks = Picks(key, min_after_dequeue)
        self._looks_ahead, self._shuffled = looks_ahead, shuffled
        self._passed_over = 0  # records of the interleave that never arrive, since a resumed reader has given them
        self._checksum: int | None = None
        self.failure: DataError | None = None
        self._finished = self._warned = False

    def start(self, step: int = 0, checked_step: int = 0, checksum: int | None = None) -> None:
        """Begin where `step` records have left. The one that left at `checked_step` must have the `checksum`."""
        interleave, draw, places = self._interleave, 0, np.empty(0, np.int64)
        if checked_step and isinstance(interleave, CountedInterleave):
            start, size = interleave.enter(checked_step - 1)
            self._picks = self._first_picks.after(start)
            draw = checked_step - start if size is None else min(checked_step - start, max(size - self._capacity, 0))
            self._passed_over = start + draw
            if draw:  # only the records that rest in the slots are read again
                residents = self._picks.residents(draw) + start
                places = np.argsort(residents)
                interleave.start_at(self._passed_over + self._capacity, residents[places])
            else:
                interleave.start_at(start)
        self._checksum = checksum
        checked = -1 if checksum is None else checked_step - self._passed_over
        self._pipeline.begin(self._picks.key, draw, places, step - self._passed_over, checked)
        self._pipeline.stop_at(interleave.stop - self._passed_over)
        if self._shuffled == 0:
            self._pipeline.stop_shuffling()

    def attend(self, need: int) -> None:
        """Do what the pipeline's `wait` has asked for or, if nothing is needed yet, what soon will be."""
        status = codes.Status(*self._pipeline.status())
        if status.resting_bytes > WARNING_BYTES and not self._warned:
            self._warn(status.resting)
        has_checked = need == codes.READY or (need == codes.ENDED and not self.failure)
        if has_checked and self._checksum not in (None, status.checked):
            raise Changed
        if need not in (codes.READY, codes.WORKING, codes.ENDED):
            self._serve(need)
        elif self._looks_ahead and need != codes.ENDED and not self._finished and status.need != codes.NEEDS_RECORDS:
            self._serve(status.need, status.runs_left)

    def _serve(self, need: int, runs_left: int = 0) -> None:
        """Do what the pipeline's input needs. An error ends the input there."""
        interleave = self._interleave
        try:
            if need == codes.WORKING:
                interleave.plan_ahead(runs_left)
            elif need == codes.AT_LIMIT or (need == codes.NEEDS_RUNS and not interleave.add_runs()):
                self._end_pass()
            elif need == codes.SHARD_ENDED or (need == codes.NEEDS_RECORDS and not interleave.shards.read_by_cursor()):
                interleave.end_shard()
        except DataError as error:
            self.failure = error
            self._finish()

    def _end_pass(self) -> None:
        """Drain the slots. If another pass follows, it fills them again and has draws of its own."""
        status = codes.Status(*self._pipeline.status())
        order = self._picks.drain(status.resting)
        self._picks = self._first_picks.after(self._passed_over + status.arrived)
        self._pipeline.drain(order, self._picks.key)
        if self._passed_over + status.arrived == self._shuffled:
            self._pipeline.stop_shuffling()
        if self._interleave.next_pass():
            self._pipeline.stop_at(self._interleave.stop - self._passed_over)
        else:
            self._finish()

    def _finish(self) -> None:
        self._finished = True
        self._pipeline.finish()

    def _warn(self, resting: int) -> None:
        self._warned = True
        warnings.warn(
            f"The shuffle buffer has passed 2 GiB, with {resting} of min_after_dequeue={self._capacity} "
            "records in it. Every worker of every rank has such a buffer. Lower min_after_dequeue= if memory "
            "is short: shuffle_files mixes the records too.",
            stacklevel=2,
        )


def take_from(pipeline: core.Pipeline, buffers: Sequence[ShuffleBuffer]) -> tuple[Built | Records, int] | None:
    """Return the next chunk and the checksum of its first record, or None at the end. There is a buffer for each lane.

    The chunk is built if the pipeline has a plan that its records fit. If reading fails, the records that left the
    buffer before that come first, and a later call raises the error.
    """
    taken = None
    while not taken:
        need = pipeline.wait()
        turn = pipeline.turn() if len(buffers) > 1 else 0
        buffers[turn].attend(need)
        if need == codes.ENDED:
            for buffer in buffers[turn], *buffers:
                if buffer.failure:
                    raise buffer.failure
            return None
        taken = pipeline.take() if need == codes.READY else None
    made, table, checksum, size = taken
    if isinstance(made, list):
        return Built(made, np.frombuffer(table, np.int64).reshape(3, -1), size), checksum
    return Records(np.frombuffer(made, np.uint8), np.frombuffer(table, np.int64).reshape(-1, WIDTH)), checksum
