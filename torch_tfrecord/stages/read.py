"""The first stage: one reader's records, drawn through the shuffle buffer and decoded to columns.

Counting single shards of an uncounted dataset, for a reader that has to start in the middle of one.

Keeping account of what `on_error="skip"` skips, and knowing when to give up.
"""

from __future__ import annotations

import bisect
import itertools
import math
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from multiprocessing.sharedctypes import RawArray
from typing import Any, NamedTuple

import numpy as np

from torch_tfrecord.columns import nbytes
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError
from torch_tfrecord.formats.base import (
    ANY_SIZE,
    HOW_TO_COUNT,
    BaseFormat,
    Decoded,
    NoRoom,
    Request,
    Source,
    decode_records,
)
from torch_tfrecord.index.scan import walk
from torch_tfrecord.native import core
from torch_tfrecord.order.assignment import ASSIGNED, REPEATED, Assignment, Rules
from torch_tfrecord.order.hashing import DECODER, derive
from torch_tfrecord.order.plan import IN_ORDER, uncounted_interleaving
from torch_tfrecord.order.resizing import BufferState, with_remaining
from torch_tfrecord.order.shares import ReaderId
from torch_tfrecord.order.uncounted import Shards
from torch_tfrecord.padding import Padding
from torch_tfrecord.reading.buffer import ShuffleBuffer
from torch_tfrecord.reading.interleave import EMPTY_DATASET, CountedInterleave, Interleave, UncountedInterleave
from torch_tfrecord.reading.open_shards import OpenShards
from torch_tfrecord.records import DAMAGE, ONE_RECORD, PASS, SHORTFALL, Records
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import Context, without_empty
from torch_tfrecord.stages.chunk import ChainState, Chunk, Chunks, State
from torch_tfrecord.stages.fair_start import Search
from torch_tfrecord.tensors import internals
from torch_tfrecord.tensors.sample import SampleColumns


class LateCounts:
    """Each shard is counted once. The counts are in shared memory, so they outlive an epoch's workers."""

    def __init__(self, shards: int) -> None:
        self._counts = RawArray("q", shards)  # each plus 1, so that 0 is unknown

    def __reduce_ex__(self, protocol: Any) -> Any:
        return super().__reduce_ex__(protocol) if internals.is_spawning() else (LateCounts, (len(self._counts),))

    def of(self, format: BaseFormat, require_running: Callable[[], None], number: int) -> int:
        shard = format.shards[number]
        if shard.count is not None:
            return shard.count
        if not self._counts[number]:
            count = 0
            for records in walk(format, shard.uncounted(), tolerant=True, check=False):
                require_running()
                count += records.size
            self._counts[number] = count + 1
        return int(self._counts[number]) - 1

    def estimate(self, format: BaseFormat, require_running: Callable[[], None]) -> int:
        """Of all shards' records, from the one that holds the middle byte when they are ordered by size."""
        shards = sorted(format.shards, key=lambda shard: shard.size)
        ends = list(itertools.accumulate(shard.size for shard in shards))
        middling = shards[bisect.bisect_left(ends, ends[-1] / 2)]
        return self.of(format, require_running, middling.number) * ends[-1] // max(middling.size, 1)


MAX_WARNINGS = 10
# How many bad places it takes to give up before the end of an epoch: half the records, within these bounds.
FEWEST_TO_JUDGE = 1000
MOST_TO_JUDGE = 100_000
FEWEST_BYTES_TO_JUDGE = 4096


class Losses:
    """`publish` takes this reader's count of skipped records, and returns that of its whole rank."""

    def __init__(self, format: BaseFormat, seen: int, lost: int, publish: Callable[[int], int]) -> None:
        self._format, self._publish = format, publish
        self._from_start, self._seen, self.lost = not seen, seen, lost
        self._places = self._gap_bytes = self._bytes = 0
        self._first: DataError | None = None
        publish(lost)

    def add(self, decoded: Decoded) -> None:
        tray = decoded.tray
        self._seen += tray.size
        self._bytes += tray.payload_bytes
        for bad in decoded.bad:
            damage = int(tray.table[bad.row, DAMAGE])
            self.lost += 1
            self._places += damage != SHORTFALL
            self._gap_bytes += damage if damage > ONE_RECORD else 0
            if self._first is None or (damage != SHORTFALL and self._places <= MAX_WARNINGS):
                error = self._format.locate(tray, bad)
                self._first = self._first or error
                warnings.warn(f"Skipped: {error.finding}", stacklevel=2)
        if decoded.bad:
            self._publish(self.lost)
            records, size, unreadable = self._totals
            enough = min(max(records // 2, FEWEST_TO_JUDGE), MOST_TO_JUDGE)
            if self._places >= enough and 2 * self._places > self._seen:
                raise self._give_up(f"{self.lost} of the first {self._seen} records")
            # A gap counts as one record however many it hides, so only its bytes tell.
            if unreadable > max(size // 2, FEWEST_BYTES_TO_JUDGE):
                raise self._give_up(f"{unreadable} of {size} bytes")

    @cached_property
    def _totals(self) -> tuple[int, int, int]:
        shards = self._format.shards
        return sum(s.count or 0 for s in shards), sum(s.size for s in shards), sum(s.unreadable for s in shards)

    def finish(self, reader_id: ReaderId, rank_records: int | None) -> None:
        """Judge by the whole rank where its records are counted. A few records are too few to judge a part by."""
        if self._first is None:
            return
        lost, seen = (self._publish(self.lost), rank_records) if rank_records else (self.lost, self._seen)
        sees_all = reader_id.world_size == 1 if rank_records else reader_id.readers == 1
        if 2 * lost > seen and (sees_all or lost >= 10):
            raise self._give_up(f"{lost} of {seen} records")
        unscanned = not rank_records and reader_id.readers == 1 and self._from_start
        if unscanned and self._gap_bytes > max(self._bytes, FEWEST_BYTES_TO_JUDGE):
            raise self._give_up(f"{self._gap_bytes} of {self._gap_bytes + self._bytes} bytes")
        if self.lost > min(self._places, MAX_WARNINGS):
            warnings.warn(f"This reader skipped {self.lost} records in all. See dataset.skipped.", stacklevel=2)

    def _give_up(self, amount: str) -> DataError:
        assert self._first
        cause = f'Most of the data is bad ({amount}), so on_error="skip" gives up.'
        return type(self._first)(f"{cause} The first was: {self._first.finding}")


AFRESH = "Resume with what it was taken with, or leave the loader's state out to start the epoch afresh."
_CHANGED = "The data has changed since the state was taken: the records are not those that were read then."
_TRAY_BYTES = 2**22  # Python's work for a tray is as long as copying 1 MB, since copies push it out of the cache
_AHEAD_BYTES = 12 * 2**20  # for all the trays under way in threads, where waking a thread is the greater cost
_MOST_BYTES = 2**24  # that a tray of several records may decode to, where they are far larger than those before
_LARGE_BATCH_BYTES = 2**20  # such a batch gets a tray of its own, or it might be copied out of the columns
_MOST_ROWS = 4096
_MOST_SLOW_ROWS = 16
_GAPS, _SHORTEST_GAP = 128, 32  # a start is given up after this part of a reader's records, or so many, were dropped
_GROWTH = 16  # from one tray to the next, since the first records may not be typical


class ReadState(NamedTuple):
    """The stage's state."""

    step: int = 0  # records that have left the buffer
    lost: int = 0
    checked_step: int = 0  # a record not long before `step`, whose checksum shows that the data is the same
    checksum: int | None = None
    attempt: int = 0  # as in its `Assignment`


@dataclass(frozen=True)
class Read:
    source: Source
    rules: Rules
    padding: Padding
    tolerant: bool = False
    with_keys: bool = False
    threads: int = 0
    shuffle_chosen: bool = False  # whether the user gave shuffle_files=
    remainder_chosen: bool = False
    late_counts: LateCounts | None = None  # if the records are not counted
    assignment_class: type[Assignment] = Assignment

    batched = False
    keeps_columns = True
    item_size = 1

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
    def how_to_count(self) -> str:
        return f"The records are not counted. {HOW_TO_COUNT}"

    @property
    def in_step(self) -> bool:
        """Whether all ranks have drawn equally many records after equally many items."""
        return not self.tolerant and self.rules.remainder != "keep"

    def setting(self) -> dict[str, Any]:
        rules = {name: value for name, value in self.rules._asdict().items() if name not in Rules._field_defaults}
        return {"data": self.source.fingerprint} | rules

    def sized(self, size: int, uneven: bool) -> Read:
        remainder = "mask" if self.rules.remainder == "mask" else "pad"
        rules = self.rules._replace(num_epochs=1, epoch_size=size, remainder=remainder, uneven=uneven)
        return replace(self, rules=rules)

    def cycled(self, seed: int, reordered: bool) -> Read:
        endless = self.rules._replace(seed=seed, num_epochs=None, epoch_size=None, uneven=False)
        return replace(self, rules=endless._replace(in_mix=True, reordered=reordered))

    def shuffled(self) -> Read:
        return self if self.shuffle_chosen else replace(self, rules=self.rules._replace(shuffle_files=True))

    def decoder_key(self, iteration: int) -> int:
        return derive(DECODER, self.seed, iteration)

    def assignments(self, context: Context) -> list[Assignment]:
        assignment = self.fresh_assignment(context)
        return [
            with_remaining(assignment, context.earlier_layouts.layouts[context.dataset])
            if context.earlier_layouts
            else assignment
        ]

    def fresh_assignment(self, context: Context) -> Assignment:
        """As if the epoch had had no other layout."""
        source, rules = self.source, self.rules
        if not rules.shuffle_files:
            interleaving = IN_ORDER
        elif source.records is None:
            interleaving = uncounted_interleaving(rules.min_after_dequeue)
        else:
            interleaving = source.interleaving(rules.min_after_dequeue, context.reader_id.world_size)
        # An unshuffled dataset goes on about where the last epoch left it, or its end would never be seen.
        head_start = 0 if rules.shuffle_files or context.earlier_layouts else context.head_start
        data = source.starts, source.stops, source.records, interleaving
        reader = context.reader_id, context.epoch, context.batch_size, context.preceding
        return self.assignment_class(rules, *data, *reader, head_start, context.demand, context.attempt)

    def estimated_records(self, context: Context) -> int:
        if self.late_counts:
            return self.late_counts.estimate(self.source.format, context.background.require_running)
        return self.source.records or 0

    def search(self, context: Context) -> Search:
        streamed = self.source.streamed or self.source.records is None
        attempts = (
            1
            if context.earlier_layouts
            else self.fresh_assignment(context).starts_to_try(context.phase, len(self.source.format.shards), streamed)
        )
        if attempts == 1:
            return Search()
        return Search(
            attempts, max(self.estimated_records(context) // context.reader_id.readers // _GAPS, _SHORTEST_GAP)
        )

    def open(self, context: Context, state: State) -> Chunks:
        start = ReadState(**state) if state else ReadState(attempt=context.attempt)
        return without_empty(_Reader(self, replace(context, attempt=start.attempt), start).chunks(), 'on_error="skip"')


class _Reader:
    def __init__(self, read: Read, context: Context, start: ReadState) -> None:
        self._read, self._context, self._start, self._format = read, context, start, read.source.format
        (self._assignment,) = read.assignments(context)
        self._key = read.decoder_key(context.epoch.iteration)
        self._least = (
            context.batch_size if context.collated else 1
        )  # a batch is decoded whole, however large its records are
        self._count = self._least  # of the next tray
        self._sweep = math.inf  # records after which an endless feed has surely given all

    def chunks(self) -> Chunks:
        # Once glibc has freed a block this large, it keeps the memory of freed batches for the next ones. It
        # would otherwise return it to the system each time, and page faults can cost more than the decoding.
        np.empty(2**24, np.uint8)
        context, assignment, (step, lost, *_) = self._context, self._assignment, self._start
        is_own = context.phase == ASSIGNED and not context.repeating
        counts_losses = self._read.tolerant and is_own  # other records are counted by their owners
        publish = partial(context.report_skipped, context.dataset) if is_own else lambda count: count
        losses = Losses(self._format, step, lost, publish)
        earlier = assignment.size(ASSIGNED) or 0 if context.phase == REPEATED else 0
        with closing(self._decoded()) as stage:
            for decoded in stage:
                tray, rows = decoded.tray, decoded.rows
                before = ReadState(step, losses.lost, step, _checksum(tray), context.attempt)
                if counts_losses:
                    losses.add(decoded)
                bad = [bad.row for bad in decoded.bad if counts_losses]
                table, steps = (tray.table[rows], rows) if decoded.bad else (tray.table, np.arange(tray.size))
                made = origins.of_records(
                    table, context.dataset, np.asarray(steps) + (earlier + step), assignment.separates_passes
                )
                step += tray.size
                position = partial(_after, before, rows, bad, context.dataset, earlier)
                yield Chunk(SampleColumns(decoded.columns, self._read.padding), made, position, step / self._sweep)
                if decoded.bad and not self._read.tolerant:
                    raise self._format.locate(tray, decoded.bad[0])
        if is_own and not context.earlier_layouts:  # what is left of an epoch may by chance be mostly bad
            rank = replace(assignment, reader_id=assignment.reader_id._replace(worker=0, workers=1))
            # The rank's count of skipped records is that of all datasets in a mix.
            losses.finish(context.reader_id, rank.size(ASSIGNED) if len(context.sources) == 1 else None)

    def _decoded(self) -> Generator[Decoded, None, None]:
        background = self._context.background
        run = background.map if self._format.calls_user else partial(background.share, ahead=self._ahead)
        with closing(run(self._decode, self._trays())) as results:
            for result in results:
                for decoded in self._one_by_one(result) if isinstance(result, Records) else [result]:
                    self._size_next_tray(decoded)
                    yield decoded

    def _ahead(self) -> int:
        """A tray for each thread and the caller, and one more unless the least that it can hold fills it."""
        return self._read.threads + (2 if self._count > self._least else 1)

    def _decode(self, tray: Records) -> Decoded | Records:
        """The tray itself if it is too large to decode at once."""
        room = _MOST_BYTES if tray.size > self._least else ANY_SIZE
        request = Request(self._key, room, self._context.batch_size if self._context.collated else 0)
        try:
            return decode_records(tray, self._format, self._read.tolerant, self._read.with_keys, request)
        except NoRoom:
            return tray

    def _one_by_one(self, tray: Records) -> Iterator[Decoded]:
        for start in range(0, tray.size, self._least):
            decoded = self._decode(tray.take(slice(start, start + self._least)))
            assert isinstance(decoded, Decoded)
            yield decoded

    def _size_next_tray(self, decoded: Decoded) -> None:
        """Small records are decoded many at once, which spreads the cost of a call."""
        rows, threads, batch_size = decoded.tray.size, self._read.threads, self._context.batch_size
        room = _AHEAD_BYTES // (threads + 2) if threads else _TRAY_BYTES
        size = max(nbytes(decoded.columns), decoded.tray.payload_bytes, 1)
        count = min(room * rows // size, _MOST_SLOW_ROWS if self._format.slow else _MOST_ROWS, _GROWTH * rows)
        if self._context.collated and size * batch_size >= _LARGE_BATCH_BYTES * rows:
            count = batch_size
        self._count = max(count - count % batch_size if count > batch_size else count, self._least)

    def _trays(self) -> Generator[Records, None, None]:
        assignment, phase, start = self._assignment, self._context.phase, self._start
        with closing(self._feed()) as feed:
            buffer = ShuffleBuffer(feed, assignment.buffer_key(phase), assignment.slots(phase))
            buffer.seek(start.checked_step)
            if start.checksum is not None:
                tray = buffer.take(start.step - start.checked_step, start.step - start.checked_step)
                if tray is None or _checksum(tray) != start.checksum:
                    raise ValueError(f"{_CHANGED} {AFRESH}")
            while tray := buffer.take(self._count, self._least):
                if feed.size is None and feed.cycle:
                    # A record stays in the buffer for 20 times its size once in 500 million times.
                    self._sweep = 2 * feed.cycle + 20 * assignment.slots(phase) + _MOST_ROWS
                if phase == REPEATED and assignment.rules.uneven:
                    tray.table[:, PASS] += (
                        assignment.rules.num_epochs or 0
                    )  # so that repeats get random numbers of their own
                yield tray

    def _feed(self) -> Interleave:
        assignment, phase, format = self._assignment, self._context.phase, self._format
        if assignment.records == 0 and (assignment.is_endless(phase) or assignment.rules.epoch_size):
            raise DataError(EMPTY_DATASET)
        lanes = OpenShards(format, format.opener.for_pass(self._context.background.inflaters), self._read.tolerant)
        if assignment.records is not None:
            runs, passes = partial(assignment.runs, phase), partial(assignment.passes, phase)
            return CountedInterleave(runs, assignment.size(phase), assignment.records, lanes, passes)
        assert self._read.late_counts
        count = partial(self._read.late_counts.of, format, self._context.background.require_running)
        stripes = assignment.stripes(phase, Shards([shard.size for shard in format.shards], count))
        period = assignment.reader_id.readers if assignment.cycles(phase) else None
        return UncountedInterleave(
            stripes, assignment.interleaving, lanes, period, assignment.size(phase), assignment.separates_passes
        )


def _checksum(tray: Records) -> int:
    if tray.table[0, DAMAGE]:  # a hole holds a message, with paths in it
        return 0
    return core.crc32c(tray.payload(0)[: 2**16])


def _after(start: ReadState, rows: Array | range, bad: list[int], dataset: int, earlier: int, count: int) -> ChainState:
    """`rows` and `bad` count from the tray's first record."""
    steps = int(rows[count - 1]) + 1 if count else 0
    lost = start.lost + bisect.bisect_left(bad, steps)
    progress = ReadState(start.step + steps, lost, start.step, start.checksum if steps else None, start.attempt)
    return ChainState(progress._asdict(), {dataset: BufferState(earlier + progress.step, "", start.attempt)})
