"""Which records one reader reads in one epoch, and in what order they enter its shuffle buffer.

`stages/read.py` makes an `Assignment`, and hands its runs to `reading/`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from torch_tfrecord.dtypes import Array
from torch_tfrecord.order import uncounted
from torch_tfrecord.order.hashing import ASSIGNMENT, BUFFER, ORDER, derive
from torch_tfrecord.order.plan import Interleaving, Plan, SharedOrder
from torch_tfrecord.order.shares import (
    ASSIGNED,
    REPEATED,
    Epoch,
    ReaderId,
    Rules,
    Share,
    Span,
    endless_before,
    endless_pass,
    endless_spans,
    finite_spans,
    share_of,
)
from torch_tfrecord.order.starts import Demand, Rotation, StartPolicy

_HANDFUL = 8  # of records for each reader in a pass


class Remaining(Protocol):
    """The list of records that an epoch had yet to deliver when its layout changed. `resizing.py` works it out."""

    @property
    def size(self) -> int:
        """How many records the list has."""

    @property
    def next_pass(self) -> int:
        """The pass with which an endless dataset goes on after the list."""

    @property
    def changes(self) -> int:
        """How often the layout has changed in this epoch."""

    def runs(self, first: int, last: int) -> Iterator[Array]:
        """Yield tables of runs for places `first` to `last` of the list."""


@dataclass(frozen=True)
class Assignment:
    """The input of one reader's shuffle buffer in one epoch.

    `runs` gives that input where the records are counted, and `shard_parts` where they are not. Most methods take a
    `kind`, which is `ASSIGNED` for the reader's share of the epoch, or `REPEATED` for the endless supply of records
    that follows if that share is too small for the epoch's size.
    """

    rules: Rules
    starts: Array  # the dataset has records `starts[i]:stops[i]` of shard i. Both are empty if it is uncounted.
    stops: Array
    records: int | None  # in one pass over the dataset, or None if it is uncounted
    interleaving: Interleaving
    reader_id: ReaderId
    epoch: Epoch
    batch_size: int = 1  # workers get their records in whole multiples of it
    preceding: int = 0  # items that this rank has had from other datasets
    already_read: int = 0  # records of an endless, counted dataset that earlier epochs have read, where that is known
    demand: Demand = Demand()  # noqa: RUF009 (a tuple)
    attempt: int = 0  # how many starts the reader has tried and given up: see stages/fair_start.py
    remaining: Remaining | None = None  # what the readers divide, if the epoch began with another layout
    of_streams: SharedOrder | None = None  # only if the reader is a stream

    # How many records the reader gets.

    @cached_property
    def share(self) -> Share | None:
        """The reader's share of the records to read. None if their number is unknown or endless."""
        rules = self.rules._replace(epoch_size=None, remainder="keep") if self.rules.uneven else self.rules
        total = rules.total(self.records)
        if total is None:
            return None
        if self.remaining:
            total = self.remaining.size
        reader_id = self.reader_id_in(ASSIGNED) if rules.uneven else self.reader_id
        return share_of(total, reader_id, rules.remainder, self.batch_size, self.preceding)

    @property
    def share_of_remaining(self) -> Share:
        """The reader's share of `remaining`, which it reads before anything else."""
        return self.share or share_of(self.remaining.size if self.remaining else 0, self.reader_id, "keep")

    def size(self, kind: int) -> int | None:
        """Return how many records the input has, or None if that is unknown or endless."""
        return self.share.real if self.share and kind == ASSIGNED else None

    def is_endless(self, kind: int) -> bool:
        return kind == REPEATED or self.rules.num_epochs is None

    def cycles(self, kind: int) -> bool:
        """Return whether uncounted shards are read round and round, up to `size` if there is one."""
        return self.is_endless(kind) or self.share is not None

    # Its shuffle buffer.

    def slots(self, kind: int) -> int:
        """Return how many records rest in the buffer."""
        rules = self.rules
        is_tiny = 0 < (self.records or 0) < min(_HANDFUL, rules.min_after_dequeue) * self.reader_id.readers
        if is_tiny and rules.in_mix and rules.shuffle_files and self.separates_passes:
            return 0  # to fill and drain a buffer for each handful of records would cost far more than it mixes
        # Padding is only a record or two, but repeated records that make up for filtered ones are worth shuffling.
        return rules.min_after_dequeue if kind == ASSIGNED or rules.uneven else 0

    def buffer_key(self, kind: int) -> int:
        """Return the key of the buffer's random draws."""
        key = self._reader_key(BUFFER, kind, self.epoch.iteration)
        return derive(key, self.remaining.changes) if self.remaining else key

    @property
    def separates_passes(self) -> bool:
        """Whether buffers and windows give all of one pass before any of the next.

        They do so where the dataset cycles to fill a mix or an epoch's size.
        """
        rules = self.rules
        return rules.in_mix if rules.num_epochs is None else rules.may_repeat(self.records)

    def passes(self, kind: int, step: int) -> Iterator[tuple[int, int | None]]:
        """Yield the start and size of each stretch of the input after which the buffer drains.

        The first is the stretch that holds input `step`. Where passes are not separated, the whole input is one.
        """
        drains_between_passes = self.separates_passes and self.slots(kind) and self.records
        if not drains_between_passes or (self.remaining and self.size(kind)):
            yield 0, self.size(kind)
        elif self.is_endless(kind):
            yield from self._endless_passes(kind, step)
        else:
            sizes = (span.take for span in self._finite_spans() if span.take)
            edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
            yield from ((start, stop - start) for start, stop in edges if stop > step)

    def _endless_passes(self, kind: int, step: int) -> Iterator[tuple[int, int]]:
        assert self.records
        remaining = self.share_of_remaining.real if kind == ASSIGNED else 0
        if step < remaining:
            yield 0, remaining
        reader_id = self.reader_id_in(kind)
        origin = (self.endless_start if kind == ASSIGNED else 0) - remaining  # from an input to its place in the spans
        place = origin + max(step, remaining)
        while True:
            number = endless_pass(reader_id, self.records, place)
            start, place = (endless_before(reader_id, self.records, edge) for edge in (number, number + 1))
            yield start - origin, place - start

    # Where it starts. `StartPolicy` explains these four methods, and pytorch/old_states.py overrides them.

    def rotation(self, kind: int) -> Rotation:
        return self._start_policy.rotation(kind)

    def starts_to_try(self, kind: int, shards: int, streamed: bool) -> int:
        return self._start_policy.starts_to_try(kind, shards, streamed)

    def reader_id_in(self, kind: int) -> ReaderId:
        return self._start_policy.reader_id_in(kind)

    def _shifted_span(self, span: Span) -> Span:
        assert self.share
        return self._start_policy.shifted_span(span, self.share.total)

    @cached_property
    def _start_policy(self) -> StartPolicy:
        return StartPolicy(
            rules=self.rules,
            records=self.records,
            interleaving=self.interleaving,
            reader_id=self.reader_id,
            epoch=self.epoch,
            batch_size=self.batch_size,
            preceding=self.preceding,
            already_read=self.already_read,
            demand=self.demand,
            attempt=self.attempt,
            resized=self.remaining is not None,
        )

    @property
    def endless_start(self) -> int:
        """How many records of its endless spans the reader leaves out, for its rotation or an earlier layout."""
        first_pass = self.remaining.next_pass if self.remaining else 0
        return self.rotation(ASSIGNED).skip + endless_before(self.reader_id, self.records or 0, first_pass)

    # Which records it reads.

    def runs(self, kind: int, skip: int) -> Iterator[Array]:
        """Yield the input of a counted dataset as tables of runs (see `plan.Run`), less its first `skip` records."""
        if self.remaining and kind == ASSIGNED:
            _, start, size, _ = self.share_of_remaining
            yield from self.remaining.runs(start + skip, start + size)
            skip = max(skip - size, 0)
        if self.of_streams and kind == REPEATED and self.share and not self.rules.uneven:
            # All streams fill their last parts at once. Their own first records are the cheapest to find in gzip.
            yield from self._finite_runs(skip)
            skip = max(skip - self.share.real, 0)
        if self.is_endless(kind):
            yield from self._endless_runs(kind, skip + (self.endless_start if kind == ASSIGNED else 0))
        elif not self.remaining:
            yield from self._finite_runs(skip)

    def shard_parts(self, kind: int, shards: uncounted.Shards) -> Iterator[list[uncounted.ShardPart]]:
        """Yield the input of an uncounted dataset: for each pass, the parts of shards that the reader reads."""
        reader_id, rotation, cycles = self.reader_id_in(kind), self.rotation(kind), self.cycles(kind)
        divide = uncounted.by_size if rotation.step and self.epoch.agreed_iteration else uncounted.by_number
        for number in itertools.count() if cycles else range(self.rules.num_epochs or 1):
            # As in `endless_spans`, a reader that cycles takes the next reader's part in each pass.
            permutation = number // reader_id.readers if cycles else number
            key = self._assignment_key(self.epoch.assignment, kind, permutation)
            parts = divide(shards, reader_id.moved(number) if cycles else reader_id, key)
            if self.rules.shuffle_files:
                parts = uncounted.shuffled(parts, derive(self._reader_key(ORDER, kind, self.epoch.iteration), number))
            if number in rotation.passes:
                parts = uncounted.rotated(parts, rotation.step, self.interleaving, shards)
            yield parts

    def _endless_runs(self, kind: int, skip: int) -> Iterator[Array]:
        assert self.records
        reader_id = self.reader_id_in(kind)
        first = endless_pass(reader_id, self.records, skip)
        spans = endless_spans(reader_id, self.records, first)
        return self._runs_of(spans, kind, self.epoch, skip - endless_before(reader_id, self.records, first))

    def _finite_runs(self, skip: int) -> Iterator[Array]:
        assert self.share and self.records is not None
        epoch, total = self.epoch, self.share.total
        if self.rules.epoch_size and total < self.records:
            # Short epochs move on through one order, and get another only once they have been through it.
            epoch = Epoch(epoch.assignment * total // self.records, epoch.iteration * total // self.records)
        return self._runs_of(map(self._shifted_span, self._finite_spans()), ASSIGNED, epoch, skip)

    def _finite_spans(self) -> Iterator[Span]:
        assert self.share and self.records is not None
        return finite_spans(self.share, self.records, self.epoch.iteration if self.rules.epoch_size else 0)

    def _runs_of(self, spans: Iterable[Span], kind: int, epoch: Epoch, skip: int) -> Iterator[Array]:
        assignment_key = self._assignment_key(epoch.assignment, kind)
        order_key = self._reader_key(ORDER, kind, epoch.iteration)
        plan = Plan(self.starts, self.stops, self.interleaving, assignment_key, order_key, self.of_streams)
        return plan.runs(map(self.rotation(kind).shifted, spans), skip)

    def _assignment_key(self, *numbers: int) -> int | None:
        """Return a key that all readers share, or None if the records keep their order in the files."""
        return derive(ASSIGNMENT, self.rules.seed, *numbers) if self.rules.shuffle_files else None

    def _reader_key(self, use: int, kind: int, iteration: int) -> int:
        """Return a key that differs from reader to reader."""
        return derive(use, self.rules.seed, iteration, self.reader_id.rank, self.reader_id.worker, kind)
