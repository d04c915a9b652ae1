"""What one reader is dealt in one epoch: the input of its shuffle buffer."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

from torch_tfrecord.dtypes import Array
from torch_tfrecord.order.hashing import ASSIGNMENT, BUFFER, ORDER, derive
from torch_tfrecord.order.plan import Interleaving, Plan
from torch_tfrecord.order.shares import (
    ReaderId,
    Share,
    Span,
    endless_before,
    endless_pass,
    endless_spans,
    finite_spans,
    share_of,
)
from torch_tfrecord.order.starts import NO_ROTATION, Demand, Rotation, golden_step
from torch_tfrecord.order.uncounted import Shards, Stripe, by_number, by_size, rotated, shuffled

# A reader delivers its own records first. If they leave it short of its quota, spare ones make up the rest.
ASSIGNED, REPEATED = range(2)
# An epoch that stops in a later pass than these has given every record this often, and none more than once more.
_ROTATED_PASSES = 4
# So many iterations that are left early may pass for peeks. More are taken for epochs, or data would never move on.
MOST_PEEKS = 3
_NEGLIGIBLE = 1 / 256  # of a pass
_HANDFUL = 8
_MOST_STARTS = 24
_FAIR_BATCHES = 4  # with as many for each worker, none takes more than a quarter more than another


class Epoch(NamedTuple):
    """`assignment` decides which records a rank gets, and all ranks must agree on it. `iteration` decides only their
    order and where reading starts, so it may count a rank's own iterations."""

    assignment: int = 0
    iteration: int = 0
    finished: int = 0  # how many of the earlier laps ran to their end

    @property
    def agreed_iteration(self) -> int:
        """A count of laps that is the same on all ranks, also if one of them has peeked at the data a few times."""
        return max(self.finished, self.iteration - MOST_PEEKS)

    def next(self, was_set: bool) -> Epoch:
        """After this one has run to its end."""
        return Epoch(self.assignment + was_set, self.iteration + 1, self.finished + 1)


class Rules(NamedTuple):
    """The options that decide a dataset's order, and then what the rest of its chain adds to them."""

    seed: int
    min_after_dequeue: int
    shuffle_files: bool
    num_epochs: int | None
    epoch_size: int | None
    remainder: str
    uneven: bool = False  # `epoch_size` counts items that are not one for each record, so all records are dealt
    in_mix: bool = False  # it cycles for as long as a mix draws from it
    reordered: bool = False  # by a later stage, before that mix

    def total(self, records: int | None) -> int | None:
        """How many items an iteration has over all ranks, if each record is one. None if unknown or endless."""
        each = self.epoch_size or records
        return None if each is None or self.num_epochs is None else each * self.num_epochs

    def may_repeat(self, records: int | None) -> bool:
        """Whether meeting the epoch's size may take more than one pass."""
        return self.uneven or (self.epoch_size or 0) > (records or 0)


class Remaining(Protocol):
    """The records that an epoch still owed when its layout changed: see owed.py."""

    @property
    def size(self) -> int: ...

    @property
    def next_pass(self) -> int:
        """The first of an endless stream that none of them belongs to."""

    @property
    def changes(self) -> int:
        """Of layout in this epoch."""

    def runs(self, first: int, last: int) -> Iterator[Array]: ...


@dataclass(frozen=True)
class Assignment:
    """Shard i gives records `starts[i]:stops[i]`. Both are empty where counts are unknown."""

    rules: Rules
    starts: Array
    stops: Array
    records: int | None
    interleaving: Interleaving
    reader_id: ReaderId
    epoch: Epoch
    batch_size: int = 1  # workers get their records in whole multiples of it
    preceding: int = 0  # items that this rank has had from other datasets
    head_start: int = 0  # records of an endless, counted stream that earlier epochs have had, where that is known
    demand: Demand = Demand()  # noqa: RUF009 (a tuple)
    attempt: int = 0  # how many places to start at were tried in vain: see stages/start.py
    remaining: Remaining | None = None

    @cached_property
    def share(self) -> Share | None:
        """Of the records to read. None if they are not counted, or have no end."""
        rules = self.rules._replace(epoch_size=None, remainder="keep") if self.rules.uneven else self.rules
        total = rules.total(self.records)
        if total is None:
            return None
        total, reader_id = (
            self.remaining.size if self.remaining else total,
            self.reader_id_in(ASSIGNED) if rules.uneven else self.reader_id,
        )
        return share_of(total, reader_id, rules.remainder, self.batch_size, self.preceding)

    def is_endless(self, phase: int) -> bool:
        return phase == REPEATED or self.rules.num_epochs is None

    def size(self, phase: int) -> int | None:
        return self.share.real if self.share and phase == ASSIGNED else None

    def slots(self, phase: int) -> int:
        """Padding is a record or two. Spare records that stand in for filtered ones are worth shuffling."""
        rules = self.rules
        is_tiny = 0 < (self.records or 0) < min(_HANDFUL, rules.min_after_dequeue) * self.reader_id.readers
        if is_tiny and rules.in_mix and rules.shuffle_files and self.separates_passes:
            return 0  # to fill and drain a buffer for each handful of records would cost far more than it mixes
        return rules.min_after_dequeue if phase == ASSIGNED or rules.uneven else 0

    def buffer_key(self, phase: int) -> int:
        key = self._key(BUFFER, phase, self.epoch.iteration)
        return derive(key, self.remaining.changes) if self.remaining else key

    def _key(self, use: int, phase: int, iteration: int) -> int:
        return derive(use, self.rules.seed, iteration, self.reader_id.rank, self.reader_id.worker, phase)

    @property
    def separates_passes(self) -> bool:
        """Whether it cycles to fill a mix or a size. Buffers and windows then give all of a pass before the next."""
        rules = self.rules
        return rules.in_mix if rules.num_epochs is None else rules.may_repeat(self.records)

    def passes(self, phase: int, step: int) -> Iterator[tuple[int, int | None]]:
        """The start and size of each stretch of the input after which the buffer drains, from that of `step` on."""
        if not (self.separates_passes and self.slots(phase) and self.records) or (self.remaining and self.size(phase)):
            yield 0, self.size(phase)
        elif not self.is_endless(phase):
            sizes = (span.take for span in self._finite_spans() if span.take)
            edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
            yield from ((start, stop - start) for start, stop in edges if stop > step)
        else:
            inherited = self.inherited.real if phase == ASSIGNED else 0
            if step < inherited:
                yield 0, inherited
            reader_id, origin = self.reader_id_in(phase), (self.endless_start if phase == ASSIGNED else 0) - inherited
            place = origin + max(step, inherited)
            while True:
                number = endless_pass(reader_id, self.records, place)
                start, place = (endless_before(reader_id, self.records, edge) for edge in (number, number + 1))
                yield start - origin, place - start

    def rotation(self, phase: int) -> Rotation:
        """Where this epoch starts, if nobody knows where it will stop. There are three ways:

        - An unshuffled part of a mix goes on where the last epoch should have left it, or else starts anywhere.
        - Any other unshuffled, endless stream starts within its own first span, so that ranks never overlap.
        - All others rotate each pass that they may stop in, unless shuffling has already made all places alike.
        """
        rules, (assignment, iteration, _), reader_id = self.rules, self.epoch, self.reader_id
        is_open_ended = rules.uneven or (
            phase == ASSIGNED and self.cycles(ASSIGNED) and not (self.share and self.records)
        )
        if not iteration or not is_open_ended:
            return NO_ROTATION
        step = derive(iteration, self.attempt, reader_id.reader) if self.attempt else iteration
        turns = (
            0 if self.remaining else iteration - assignment if rules.shuffle_files else iteration
        )  # a new deal moves everything anyway
        if self._goes_round and rules.in_mix:
            moved_on = self.head_start if self.demand.exact else 0
            return Rotation(step, skip=0 if self.remaining else moved_on or golden_step(step, self.records or 0))
        if self._goes_round:
            skip = 0 if self.remaining else golden_step(step, (self.records or 0) // reader_id.readers)
            return Rotation(step, skip=skip, turns=turns)
        return Rotation(step, self._passes_to_stop_in(phase) if self._place_matters else range(0), turns=turns)

    def starts_to_try(self, phase: int, shards: int, streamed: bool) -> int:
        """How many places an `attempt` may choose from. Each reads `streamed` shards from their heads, so there
        are only as many as make one more pass over the shards at most."""
        rotation = self.rotation(phase)
        if not rotation.step or self.remaining or not (self._goes_round or 0 in rotation.passes):
            return 1
        if not streamed:
            return _MOST_STARTS
        anywhere = not self.rules.shuffle_files and (phase == REPEATED or (self._goes_round and self.rules.in_mix))
        return max(
            min(shards // self.interleaving.lanes // (1 if anywhere else self.reader_id.readers), _MOST_STARTS), 1
        )

    @property
    def _goes_round(self) -> bool:
        """Whether it is an endless stream in the order of the files, which may simply start further on."""
        rules = self.rules
        drains = rules.in_mix and (rules.min_after_dequeue or rules.reordered)
        return self.records is not None and rules.num_epochs is None and not (rules.shuffle_files or drains)

    def _passes_to_stop_in(self, phase: int) -> range:
        """All but those that this reader will be through with, which then cost no more than in a whole epoch."""
        if phase == REPEATED or not self.records:
            return range(_ROTATED_PASSES)
        taken = self.demand.records(self.reader_id)
        if self.rules.num_epochs is None:
            whole, rest = divmod(taken * self.reader_id.readers / self.records, 1)
            ends_with_one = self.demand.exact and whole and rest < _NEGLIGIBLE
            return range(0) if ends_with_one else range(int(whole), _ROTATED_PASSES)
        own = share_of(self.records * self.rules.num_epochs, self.reader_id, "keep", self.batch_size, self.preceding)
        return range(0 if taken >= own.real and not self._workers_differ else _ROTATED_PASSES)

    @property
    def _workers_differ(self) -> bool:
        """Whether some workers may take much less of their records than others, or none."""
        items, batch_size, records_each, _ = self.demand
        own = (self.records or 0) * (self.rules.num_epochs or 0)
        if records_each == 1 and 0 < own <= items:
            return False  # the records and the items are divided alike
        return self.reader_id.workers > 1 and items < _FAIR_BATCHES * batch_size * self.reader_id.readers

    def reader_id_in(self, phase: int) -> ReaderId:
        """The seat whose records this reader starts with."""
        reader_id, rotation = self.reader_id, self.rotation(phase)
        if rotation.turns and self._workers_differ:
            reader_id = reader_id._replace(worker=(reader_id.worker + rotation.turns) % reader_id.workers)
        if phase == ASSIGNED or not self.rules.uneven:
            return reader_id
        return reader_id.moved(1 if self.rules.shuffle_files else 1 + rotation.step % max(reader_id.readers - 1, 1))

    @property
    def inherited(self) -> Share:
        """This reader's part of the debt, which it reads before anything else."""
        return self.share or share_of(self.remaining.size if self.remaining else 0, self.reader_id, "keep")

    @property
    def endless_start(self) -> int:
        """Where this reader's own endless spans begin."""
        paid = endless_before(self.reader_id, self.records or 0, self.remaining.next_pass if self.remaining else 0)
        return self.rotation(ASSIGNED).skip + paid

    def runs(self, phase: int, skip: int) -> Iterator[Array]:
        """Tables of the runs of counted records, from record `skip` on."""
        if self.remaining and phase == ASSIGNED:
            _, start, size, _ = self.inherited
            yield from self.remaining.runs(start + skip, start + size)
            skip = max(skip - size, 0)
        if self.is_endless(phase):
            yield from self._endless_runs(phase, skip + (self.endless_start if phase == ASSIGNED else 0))
        elif not self.remaining:
            yield from self._finite_runs(skip)

    def _runs(self, phase: int, epoch: Epoch, spans: Iterable[Span], skip: int) -> Iterator[Array]:
        assignment_key = (
            derive(ASSIGNMENT, self.rules.seed, epoch.assignment, phase) if self.rules.shuffle_files else None
        )
        plan = Plan(
            self.starts, self.stops, self.interleaving, assignment_key, self._key(ORDER, phase, epoch.iteration)
        )
        return plan.runs(map(self.rotation(phase).shifted, spans), skip)

    def _endless_runs(self, phase: int, skip: int) -> Iterator[Array]:
        assert self.records
        reader_id = self.reader_id_in(phase)
        first = endless_pass(reader_id, self.records, skip)
        spans = endless_spans(reader_id, self.records, first)
        return self._runs(phase, self.epoch, spans, skip - endless_before(reader_id, self.records, first))

    def _finite_spans(self) -> Iterator[Span]:
        assert self.share and self.records is not None
        return finite_spans(self.share, self.records, self.epoch.iteration if self.rules.epoch_size else 0)

    def _finite_runs(self, skip: int) -> Iterator[Array]:
        assert self.share and self.records is not None
        epoch, total = self.epoch, self.share.total
        if self.rules.epoch_size and total < self.records:
            # Short epochs move on through one order, and get another only once they have been through it.
            epoch = Epoch(epoch.assignment * total // self.records, epoch.iteration * total // self.records)
        return self._runs(ASSIGNED, epoch, map(self._out_of_rhythm, self._finite_spans()), skip)

    def _out_of_rhythm(self, span: Span) -> Span:
        """Epochs that divide the records would begin at the same few places for ever, and whatever leaves out the end
        of each, or every second one, would always hit the same records. So each time through starts elsewhere."""
        assert self.share and self.records
        total, records = self.share.total, self.records
        epochs = round(records / total)
        if (
            epochs < 2
            or 8 * abs(records - epochs * total) > total
            or not self.rules.epoch_size
            or not self._place_matters
        ):
            return span
        size = span.stop - span.start
        return span._replace(shift=(span.shift + golden_step(self.epoch.iteration * total // records, size)) % size)

    @property
    def _place_matters(self) -> bool:
        return not self.interleaving.hides_places(self.rules.min_after_dequeue)

    def cycles(self, phase: int) -> bool:
        """Whether uncounted shards are read round and round, up to `size` if there is one."""
        return self.is_endless(phase) or self.share is not None

    def stripes(self, phase: int, shards: Shards) -> Iterator[list[Stripe]]:
        """This reader's part of each pass over uncounted shards."""
        rules, reader_id, cycles, rotation = (
            self.rules,
            self.reader_id_in(phase),
            self.cycles(phase),
            self.rotation(phase),
        )
        divide = by_size if rotation.step and self.epoch.agreed_iteration else by_number
        for number in itertools.count() if cycles else range(rules.num_epochs or 1):
            assignment, own = (number // reader_id.readers, reader_id.moved(number)) if cycles else (number, reader_id)
            assignment_key = (
                derive(ASSIGNMENT, rules.seed, self.epoch.assignment, phase, assignment)
                if rules.shuffle_files
                else None
            )
            assigned = divide(shards, own, assignment_key)
            if rules.shuffle_files:
                assigned = shuffled(assigned, derive(self._key(ORDER, phase, self.epoch.iteration), number))
            yield rotated(assigned, rotation.step, self.interleaving, shards) if number in rotation.passes else assigned
