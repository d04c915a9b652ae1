"""Which records one reader reads in one epoch, and in what order they enter its shuffle buffer.

`stages/read.py` makes an `Assignment`, and hands its runs to `reading/`.

An epoch may stop before the end of a pass: if it has a size, or is part of a mix, or is an endless dataset that is
opened anew. If each such epoch began at the head of the reader's order, the records at its tail would never come.
Shuffling is no cure where shards are read from front to back. So each epoch starts at another place, reads to the end,
and then reads what lies before that place. With 100 records, epochs 0 to 3 start at records 0, 61, 23 and 85.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from torch_tfrecord.dtypes import Array
from torch_tfrecord.order import uncounted
from torch_tfrecord.order.hashing import ASSIGNMENT, BUFFER, ORDER, derive, golden_step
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

if TYPE_CHECKING:
    from torch_tfrecord.order.resizing import Remaining

# Only the first passes are rotated. An epoch that stops in a later one has given every record at least this often,
# and no record more than once more than another.
_ROTATED_PASSES = 4
_NEGLIGIBLE = 1 / 256  # of a pass
_MOST_STARTS = 24  # that a reader tries in one epoch
_FAIR_BATCHES = 4  # with this many batches for each worker, none takes over a quarter more than another
_HANDFUL = 8  # of records for each reader in a pass


class Rotation(NamedTuple):
    """Says where a reader starts in one epoch. The defaults start it at the head of its order."""

    step: int = 0  # for `golden_step`
    passes: range = range(0)  # the passes that start at that step's place, and wrap round
    skip: int = 0  # the records that an endless dataset leaves out at its start, if no pass is rotated
    worker_shift: int = 0  # a worker reads the records of the worker so many places after it in its rank

    def shifted(self, span: Span) -> Span:
        """Return the span with its start moved, if its pass is one of those that are rotated."""
        return span._replace(shift=golden_step(self.step, span.take)) if span.pass_number in self.passes else span


NO_ROTATION = Rotation()


class Demand(NamedTuple):
    """How much an epoch of a set size takes from one dataset. It tells in which pass the epoch may stop.

    An epoch of 1,000 items from a mix takes 0.25 records for each item from a dataset whose weight is 0.25.
    """

    items: int = 0  # the epoch's size over all ranks, or 0 if it has none
    batch_size: int = 1  # workers get the items in whole multiples of it
    records_each: float = 0  # an item takes at least so many of the dataset's records, on average
    exact: bool = False  # it takes no more than that, so a mix can tell from its size how many records it takes

    def through(self, factor: float, exact: bool) -> Demand:
        """Return the demand further up the chain, beyond a step that takes `factor` inputs for each item."""
        return self._replace(records_each=self.records_each * factor, exact=self.exact and exact)

    def records(self, reader_id: ReaderId) -> float:
        """Return how many records a reader takes at least."""
        return share_of(self.items, reader_id, "pad", self.batch_size).epoch_size * self.records_each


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
    attempt: int = 0  # how many starts the reader has tried and given up: see stages/epoch_size.py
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

    # Where it starts. pytorch/old_states.py overrides the first four of these methods.

    def rotation(self, kind: int) -> Rotation:
        """Choose the start, if nobody knows at which record the epoch will stop. There are three cases:

        - An unshuffled part of a mix goes on where the last epoch should have left it, or else starts anywhere.
        - Any other unshuffled, endless dataset starts within the reader's first span, so that ranks never overlap.
        - All others rotate each pass that they may stop in, unless shuffling has already made all places alike.
        """
        rules, iteration, records = self.rules, self.epoch.iteration, self.records or 0
        if not iteration or not self._may_stop_anywhere(kind):
            return NO_ROTATION
        step = derive(iteration, self.attempt, self.reader_id.reader) if self.attempt else iteration
        if self._can_skip_ahead and self.remaining:
            return Rotation(step)
        if self._can_skip_ahead and rules.in_mix:
            already_read = self.already_read if self.demand.exact else 0
            return Rotation(step, skip=already_read or golden_step(step, records))
        if self._can_skip_ahead:
            skip = golden_step(step, records // self.reader_id.readers)
            return Rotation(step, skip=skip, worker_shift=self._worker_shift)
        passes = self._passes_to_stop_in(kind) if self._place_matters else range(0)
        return Rotation(step, passes, worker_shift=self._worker_shift)

    def starts_to_try(self, kind: int, shards: int, streamed: bool) -> int:
        """Return how many starts a reader may try, if a filter drops all that it finds at the first.

        Shards that are `streamed` must be read from their heads up to each start. So there are only as many tries
        as make one more pass over the shards at most.
        """
        rotation = self.rotation(kind)
        if not rotation.step or self.remaining or not (self._can_skip_ahead or 0 in rotation.passes):
            return 1
        if not streamed:
            return _MOST_STARTS
        rules = self.rules
        in_any_shard = not rules.shuffle_files and (kind == REPEATED or (self._can_skip_ahead and rules.in_mix))
        tries = shards // self.interleaving.open_shards // (1 if in_any_shard else self.reader_id.readers)
        return max(min(tries, _MOST_STARTS), 1)

    def reader_id_in(self, kind: int) -> ReaderId:
        """Return the reader whose records this one starts with, which is most often itself.

        Workers that take unequal amounts pass their records on to each other from epoch to epoch. Repeated records
        that make up for filtered ones start with another reader's.
        """
        reader_id, rotation = self.reader_id, self.rotation(kind)
        if rotation.worker_shift and self._workers_differ:
            reader_id = reader_id._replace(worker=(reader_id.worker + rotation.worker_shift) % reader_id.workers)
        if kind == ASSIGNED or not self.rules.uneven:
            return reader_id
        return reader_id.moved(1 if self.rules.shuffle_files else 1 + rotation.step % max(reader_id.readers - 1, 1))

    def _shifted_span(self, span: Span) -> Span:
        """Move the start of a span, if short epochs divide the dataset about evenly.

        Epochs of 250 out of 1,000 records would begin at the same four places for ever. A loop that leaves out the
        end of each epoch, or every second epoch, would then always miss the same records. So each time through the
        dataset starts elsewhere.
        """
        assert self.records and self.share
        total = self.share.total
        epochs = round(self.records / total)
        divides_evenly = epochs >= 2 and 8 * abs(self.records - epochs * total) <= total
        if not (divides_evenly and self.rules.epoch_size and self._place_matters):
            return span
        size, times_through = span.stop - span.start, self.epoch.iteration * total // self.records
        return span._replace(shift=(span.shift + golden_step(times_through, size)) % size)

    def _may_stop_anywhere(self, kind: int) -> bool:
        """Return whether the record at which the epoch stops is unknown in advance."""
        rules = self.rules
        is_sized_but_uncounted = rules.total(self.records) is not None and not self.records
        return rules.uneven or (kind == ASSIGNED and (rules.num_epochs is None or is_sized_but_uncounted))

    @property
    def _can_skip_ahead(self) -> bool:
        """Whether the dataset is endless and in the order of the files, so that it may simply start further on."""
        rules = self.rules
        drains_after_each_pass = rules.in_mix and (rules.min_after_dequeue or rules.reordered)
        is_in_order = not (rules.shuffle_files or drains_after_each_pass)
        return self.records is not None and rules.num_epochs is None and is_in_order

    @property
    def _place_matters(self) -> bool:
        return not self.interleaving.hides_places(self.rules.min_after_dequeue)

    @property
    def _worker_shift(self) -> int:
        if self.remaining:
            return 0
        # A new assignment of shuffled records moves them all anyway, so only the other iterations count.
        return self.epoch.iteration - (self.epoch.assignment if self.rules.shuffle_files else 0)

    def _passes_to_stop_in(self, kind: int) -> range:
        """Return the passes to rotate. One that this reader will surely finish is left out, which spares the cost."""
        if kind == REPEATED or not self.records:
            return range(_ROTATED_PASSES)
        taken = self.demand.records(self.reader_id)
        if self.rules.num_epochs is None:
            whole, rest = divmod(taken * self.reader_id.readers / self.records, 1)
            ends_with_a_pass = self.demand.exact and whole and rest < _NEGLIGIBLE
            return range(0) if ends_with_a_pass else range(int(whole), _ROTATED_PASSES)
        share = share_of(self.records * self.rules.num_epochs, self.reader_id, "keep", self.batch_size, self.preceding)
        return range(0 if taken >= share.real and not self._workers_differ else _ROTATED_PASSES)

    @property
    def _workers_differ(self) -> bool:
        """Whether some workers may take much less of their records than others, or none."""
        items, batch_size, records_each, _ = self.demand
        all_records = (self.records or 0) * (self.rules.num_epochs or 0)
        if records_each == 1 and 0 < all_records <= items:
            return False  # the records and the items are divided alike
        return self.reader_id.workers > 1 and items < _FAIR_BATCHES * batch_size * self.reader_id.readers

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
