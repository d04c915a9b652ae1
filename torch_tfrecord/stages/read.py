"""`Read`, the head of a single dataset. It reads a reader's records through the shuffle buffer and decodes them.

This is where the lower layers meet: order/ says which records to read, reading/ reads and shuffles them, and
decoding.py turns them into columns or batches. Those are a pipeline's first chunks.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.sharedctypes import RawArray
from typing import Any, NamedTuple

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError
from torch_tfrecord.formats.base import HOW_TO_COUNT, BaseFormat, Decoded, Source
from torch_tfrecord.index.scan import walk
from torch_tfrecord.order.assignment import Assignment
from torch_tfrecord.order.hashing import DECODER, derive
from torch_tfrecord.order.plan import IN_ORDER, stream_interleaving, uncounted_interleaving
from torch_tfrecord.order.resizing import BufferState, with_remaining
from torch_tfrecord.order.shares import ASSIGNED, REPEATED, Epoch, ReaderId, Rules
from torch_tfrecord.order.uncounted import Shards
from torch_tfrecord.padding import Padding
from torch_tfrecord.reading.buffer import (
    EMPTY_DATASET,
    Built,
    Changed,
    CountedInterleave,
    Interleave,
    ShuffleBuffer,
    UncountedInterleave,
    take_from,
)
from torch_tfrecord.reading.open_shards import OpenShards
from torch_tfrecord.records import Records
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import Context, Head, StartSearch, without_empty
from torch_tfrecord.stages.chunk import ChainState, Chunk, Chunks, State
from torch_tfrecord.stages.decoding import MOST_ROWS, Decoding, SkippedRecords
from torch_tfrecord.tensors import internals
from torch_tfrecord.tensors.collation import BuiltBatches
from torch_tfrecord.tensors.sample import SampleColumns

AFRESH = "Resume with what it was taken with, or leave the loader's state out to start the epoch afresh."
_CHANGED = "The data has changed since the state was taken: the records are not those that were read then."

# `FairStart` gives up a place after 1/128 of a reader's records were dropped, but not before 32 were.
_PATIENCE_DIVISOR, _LEAST_PATIENCE = 128, 32
_PAST_ALL_STEPS = 2**46


class ReadState(NamedTuple):
    """The state of a `Read`. The field names are the keys of stored states."""

    step: int = 0  # how many records have left the buffer
    lost: int = 0  # how many of them were skipped
    checked_step: int = 0  # the step of a recent record, whose `checksum` shows on a resume that the data is the same
    checksum: int | None = None
    attempt: int = 0  # the place to start at that `FairStart` settled on


def read_state_at(step: int) -> State:
    """Return the state of any counted `Read` that has given so many records, and skipped none."""
    return ReadState(step=step, checked_step=step)._asdict()


@dataclass(frozen=True)
class Read(Head):
    """A dataset with its options. `Head` explains the members that have no docstring here."""

    source: Source
    rules: Rules  # the options that decide the order
    padding: Padding
    skip_errors: bool = False  # on_error="skip"
    with_keys: bool = False
    threads: int | None = None
    shuffle_chosen: bool = False  # whether the user gave shuffle_files=
    remainder_chosen: bool = False  # whether the user gave remainder=
    scan: bool | None = None
    late_counts: LateCounts | None = None  # only where the records are not counted
    assignment_class: type[Assignment] = Assignment  # another one finishes the epoch of an old state

    gives_records = True
    how_to_count = f"The records are not counted. {HOW_TO_COUNT}"

    def open(self, context: Context, state: State) -> Chunks:
        own = {name: value for name, value in (state or {}).items() if name != "late"}  # see `DecodeRest`
        start = ReadState(**own) if state else ReadState(attempt=context.hints.attempt)
        opened = _OpenRead(self, context.with_hints(attempt=start.attempt), start)
        return without_empty(opened.chunks(), 'on_error="skip"')

    def setting(self) -> dict[str, Any]:
        options = {name: value for name, value in self.rules._asdict().items() if name not in Rules._field_defaults}
        return {"data": self.source.fingerprint} | options

    def is_seekable(self, reordered: bool) -> bool:
        return self.source.records is not None and not self.skip_errors and not (reordered and self._separates_passes)

    def state_at(self, context: Context, count: int) -> State:
        return read_state_at(count)

    @property
    def _separates_passes(self) -> bool:
        return self._fresh_assignment(Context(ReaderId(), Epoch())).separates_passes

    @property
    def reads(self) -> tuple[Read, ...]:
        return (self,)

    @property
    def seed(self) -> int:
        return self.rules.seed

    @property
    def endless(self) -> bool:
        return self.rules.num_epochs is None

    @property
    def epoch_size(self) -> int | None:
        return self.rules.epoch_size

    @property
    def total(self) -> int | None:
        return self.rules.total(self.source.records)

    @property
    def remainder(self) -> str:
        return self.rules.remainder

    @property
    def shuffles(self) -> bool:
        return self.rules.shuffle_files or self.rules.min_after_dequeue > 0

    @property
    def varies_by_epoch(self) -> bool:
        return bool(self.shuffles or self.rules.epoch_size)

    def in_step(self, reordered: bool) -> bool:
        if reordered and self._separates_passes:
            return False  # the later stage drains after each pass, and passes end at other steps on other ranks
        # Otherwise all ranks have read equally many records after equally many items, unless they skip or keep some.
        return not self.skip_errors and self.remainder != "keep"

    def repeat_cause(self) -> tuple[str, str] | None:
        return ("this epoch size", "Leave out the size") if self.rules.may_repeat(self.source.records) else None

    def require_chosen_remainder(self, world_size: int) -> None:
        extra = (self.total or 0) % world_size
        if extra and not self.remainder_chosen and not self.epoch_size:
            raise ValueError(
                f"{self.total} unshuffled records do not divide among {world_size} ranks. Say what to do, with "
                f'remainder= on the dataset: "mask" repeats {world_size - extra} and marks them false in "_valid", for '
                'exact metrics in equal steps; "keep" gives each record once, and some ranks may take a step more; '
                f'"pad" repeats {world_size - extra} unmarked; "drop" leaves out {extra}. For training, shuffle with '
                "min_after_dequeue=."
            )

    def sized(self, size: int, uneven: bool) -> Read:
        remainder = "mask" if self.remainder == "mask" else "pad"
        rules = self.rules._replace(num_epochs=1, epoch_size=size, remainder=remainder, uneven=uneven)
        return replace(self, rules=rules)

    def cycled(self, seed: int, reordered: bool) -> Read:
        endless = self.rules._replace(seed=seed, num_epochs=None, epoch_size=None, uneven=False)
        return replace(self, rules=endless._replace(in_mix=True, reordered=reordered))

    def for_streams(self, streams: int) -> Read:
        source = self.source.as_if_local(self.scan, self.skip_errors)
        rules = self.rules._replace(min_after_dequeue=-(-self.rules.min_after_dequeue // streams))
        return replace(
            self, source=source, rules=rules, late_counts=self.late_counts if source.records is None else None
        )

    def shuffled(self) -> Read:
        return self if self.shuffle_chosen else replace(self, rules=self.rules._replace(shuffle_files=True))

    def assignments(self, context: Context) -> list[Assignment]:
        assignment = self._fresh_assignment(context)
        if context.earlier_layouts:
            assignment = with_remaining(assignment, context.earlier_layouts.layouts[context.dataset])
        return [assignment]

    def _fresh_assignment(self, context: Context) -> Assignment:
        """Return the reader's assignment as if the epoch had had no other layout."""
        source, rules = self.source, self.rules
        if not rules.shuffle_files:
            interleaving = IN_ORDER
        elif context.stream:
            sizes = source.records, source.size, rules.min_after_dequeue, context.reader_id.world_size
            interleaving = stream_interleaving(*sizes, source.streamed)
        elif source.records is None:
            interleaving = uncounted_interleaving(rules.min_after_dequeue)
        else:
            interleaving = source.interleaving(rules.min_after_dequeue, context.reader_id.world_size)
        # An unshuffled dataset goes on about where the last epoch left it, or its end would never be seen.
        already_read = 0 if rules.shuffle_files or context.earlier_layouts else context.already_read
        data = source.starts, source.stops, source.records, interleaving
        reader = context.reader_id, context.epoch, context.batch_size, context.preceding
        start = already_read, context.demand, context.hints.attempt
        orders = context.stream.orders[context.dataset] if context.stream else None
        return self.assignment_class(rules, *data, *reader, *start, of_streams=orders)

    def start_search(self, context: Context) -> StartSearch:
        if context.earlier_layouts:
            return StartSearch()
        shards, streamed = len(self.source.format.shards), self.source.streamed or self.source.records is None
        attempts = self._fresh_assignment(context).starts_to_try(context.hints.record_kind, shards, streamed)
        if attempts == 1:
            return StartSearch()
        records = self.estimated_records(context) // context.reader_id.readers
        return StartSearch(attempts, max(records // _PATIENCE_DIVISOR, _LEAST_PATIENCE))

    def estimated_records(self, context: Context) -> int:
        """Return how many records the dataset has. If they are not counted, this reads one shard to estimate that."""
        if self.late_counts:
            return self.late_counts.estimate(self.source.format, context.threads.require_running)
        return self.source.records or 0

    def decoder_key(self, iteration: int) -> int:
        """Return the key from which random specs, such as crops, make their random numbers."""
        return derive(DECODER, self.seed, iteration)


class _OpenRead:
    """An open `Read`. Its records flow through an `Interleave`, a `ShuffleBuffer` and a `Decoding` into `chunks`."""

    def __init__(self, read: Read, context: Context, start: ReadState) -> None:
        self._read, self._context, self._start, self._format = read, context, start, read.source.format
        (self._assignment,) = read.assignments(context)
        self._kind = context.hints.record_kind
        self._full_pass_steps = math.inf  # after so many steps, an endless dataset has surely given every record

    def chunks(self) -> Chunks:
        context, assignment, at = self._context, self._assignment, self._start
        # A bad record is counted only by the reader that it is assigned to, and not where it comes as a repeat.
        is_assigned = context.reads_assigned
        counts_skipped = self._read.skip_errors and is_assigned
        publish = partial(context.report_skipped, context.dataset) if is_assigned else lambda count: count
        skipped = SkippedRecords(self._format, at.step, at.lost, publish)
        # In origins and in a `BufferState`, the steps of repeated records go on from those of the assigned ones.
        # Where those are uncounted, the steps start again, except in a stream, whose records are traced by them.
        offset = (assignment.size(ASSIGNED) or (_PAST_ALL_STEPS if context.stream else 0)) * (self._kind == REPEATED)
        passes_apart = assignment.separates_passes
        with closing(self._decoded()) as results:
            for items, places, made, checksum in results:
                if checksum is not None:
                    at = ReadState(at.step, at.lost, at.step, checksum, at.attempt)
                rows: Array | range
                if isinstance(made, Built):
                    size, rows, bad = made.size, range(made.size), []
                    skipped.add_good(size, made.payload_bytes)
                else:
                    size, rows, bad = made.records.size, made.rows, made.bad
                    if counts_skipped:
                        skipped.add(made)
                make = partial(origins.of_records, places, context.dataset, offset + at.step, rows, passes_apart)
                table = origins.deferred(size, make) if isinstance(items, BuiltBatches) else make()
                if context.stream and context.stream.trace:
                    context.stream.trace(np.asarray(table))
                bad_rows = [row.row for row in bad if counts_skipped]
                state_after = partial(_state_after, at, rows, bad_rows, context.dataset, offset)
                at = ReadState(at.step + size, skipped.lost, *at[2:])
                yield Chunk(items, table, state_after, at.step / self._full_pass_steps)
                if bad and isinstance(made, Decoded) and not self._read.skip_errors:
                    raise self._format.locate(made.records, bad[0])
        if is_assigned and not context.earlier_layouts:  # what is left of an epoch may by chance be mostly bad
            whole_rank = replace(assignment, reader_id=assignment.reader_id._replace(worker=0, workers=1))
            # In a mix, the rank's count of skipped records is that of all datasets, and says nothing about this one.
            judged = whole_rank.size(ASSIGNED) if len(context.sources) == 1 else None
            if context.stream:  # one bad shard may be most of a stream, so the process's streams must be mostly bad too
                judged = at.step * context.stream.in_process if 2 * skipped.lost > at.step else None
            skipped.finish(context.reader_id, judged)

    def _decoded(self) -> Generator[tuple[SampleColumns, Array, Built | Decoded, int | None], None, None]:
        """Yield the samples from the start state on, with their places, what they were made as, and any checksum."""
        assignment, kind, start = self._assignment, self._kind, self._start
        if assignment.records == 0 and (assignment.is_endless(kind) or assignment.rules.epoch_size):
            raise DataError(EMPTY_DATASET)
        # Repeats count as later passes, so that they get random numbers of their own.
        later_passes = (assignment.rules.num_epochs or 0) if kind == REPEATED and assignment.rules.uneven else 0
        slots, size = assignment.slots(kind), assignment.size(kind)
        decoding = Decoding(self._read, self._context, slots if size is None else min(slots, size), later_passes)

        def taken() -> Generator[tuple[Built | Records, int], None, None]:
            """Whichever thread reads the buffer last also closes it."""
            with decoding:
                interleave = self._interleave(decoding.lanes[0])
                key, looks_ahead = assignment.buffer_key(kind), decoding.threads > 0
                buffer = ShuffleBuffer(decoding.pipeline, interleave, key, slots, looks_ahead)
                buffer.start(start.step, start.checked_step, start.checksum)
                for found in iter(partial(take_from, decoding.pipeline, [buffer]), None):
                    if interleave.size is None and interleave.cycle:
                        # Only one record in 500 million stays in the buffer for 20 steps for each of its slots.
                        self._full_pass_steps = 2 * interleave.cycle + 20 * slots + MOST_ROWS
                    yield found
                    del found

        try:
            with closing(decoding.decoded(taken())) as results:
                for made, checksum in results:
                    assert not isinstance(made, Records)
                    yield *decoding.samples(made), made, checksum
        except Changed:
            raise ValueError(f"{_CHANGED} {AFRESH}") from None

    def _interleave(self, shards: OpenShards) -> Interleave:
        """Return the buffer's input: the reader's records, read in turns from several open shards."""
        assignment, kind, format, pool = self._assignment, self._kind, self._format, self._context.threads
        if assignment.records is not None:
            runs, passes = partial(assignment.runs, kind), partial(assignment.passes, kind)
            return CountedInterleave(runs, assignment.size(kind), assignment.records, shards, passes)
        assert self._read.late_counts
        count = partial(self._read.late_counts.of, format, pool.require_running)
        to_read = assignment.shard_parts(kind, Shards([shard.size for shard in format.shards], count))
        period = assignment.reader_id.readers if assignment.cycles(kind) else None
        return UncountedInterleave(
            to_read, assignment.interleaving, shards, period, assignment.size(kind), assignment.separates_passes
        )


class LateCounts:
    """Counts single shards of an uncounted dataset, when a reader has to start in the middle of one.

    Each shard is counted once. The counts are in shared memory, so they outlive an epoch's workers.
    """

    def __init__(self, shards: int) -> None:
        self._counts = RawArray("q", shards)  # each plus 1, so that 0 means unknown

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Shared memory can be pickled only for a process that is being started. Any other copy starts with no counts.
        return super().__reduce_ex__(protocol) if internals.is_spawning() else (LateCounts, (len(self._counts),))

    def of(self, format: BaseFormat, require_running: Callable[[], None], number: int) -> int:
        """Return how many records shard `number` has. `require_running` raises if the reader is closed meanwhile."""
        shard = format.shards[number]
        if shard.count is not None:
            return shard.count
        if not self._counts[number]:
            count = 0
            for records in walk(format, shard.uncounted(), skip_errors=True, check=False):
                require_running()
                count += records.size
            self._counts[number] = count + 1
        return int(self._counts[number]) - 1

    def estimate(self, format: BaseFormat, require_running: Callable[[], None]) -> int:
        """Estimate the records of all shards from one: that which holds the middle byte if they are sorted by size."""
        shards = sorted(format.shards, key=lambda shard: shard.size)
        ends = list(itertools.accumulate(shard.size for shard in shards))
        typical = shards[bisect.bisect_left(ends, ends[-1] / 2)]
        return self.of(format, require_running, typical.number) * ends[-1] // max(typical.size, 1)


def _state_after(
    start: ReadState, rows: Array | range, bad_rows: list[int], dataset: int, offset: int, count: int
) -> ChainState:
    """`rows` and `bad_rows` are the places of the chunk's samples and of its skipped records, counted from `start`."""
    steps = int(rows[count - 1]) + 1 if count else 0
    lost = start.lost + bisect.bisect_left(bad_rows, steps)
    step = start.step + steps
    checksum = start.checksum if step > start.checked_step else None
    state = ReadState(step, lost, start.checked_step, checksum, start.attempt)
    return ChainState(state._asdict(), {dataset: BufferState(offset + state.step, "", start.attempt)})
