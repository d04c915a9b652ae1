"""What one reader is dealt in one epoch: the input of its shuffle buffer."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

from torch_tfrecord.dtypes import Array
from torch_tfrecord.order.hashing import BUFFER, DEAL, ORDER, derive
from torch_tfrecord.order.mixing import Mixing
from torch_tfrecord.order.plan import Plan, Stripe, stripes
from torch_tfrecord.order.shares import (
    Seat,
    Share,
    endless_before,
    endless_pass,
    endless_spans,
    finite_spans,
    share_of,
)

# A reader delivers its own records first. If they leave it short of its quota, spare ones make up the rest.
OWN, SPARE = range(2)


class Epoch(NamedTuple):
    """`deal` decides which records a reader gets, and all readers must agree on it. `lap` decides only their
    order, so it may count a reader's own iterations."""

    deal: int = 0
    lap: int = 0


class Rules(NamedTuple):
    """The options that decide a dataset's order."""

    seed: int
    min_after_dequeue: int
    shuffle_files: bool
    num_epochs: int | None
    epoch_size: int | None
    remainder: str
    uneven: bool = False  # `epoch_size` counts items that are not one for each record, so all records are dealt
    rotates: bool = False  # nobody knows how many records an epoch takes, so each starts somewhere else in file order

    def total(self, records: int | None) -> int | None:
        """How many items an iteration has over all ranks, if each record is one. None if unknown or endless."""
        each = self.epoch_size or records
        return None if each is None or self.num_epochs is None else each * self.num_epochs


def rotation(lap: int, size: int) -> int:
    """Steps of the golden ratio spread any number of laps evenly."""
    return lap * 0x9E3779B97F4A7C15 % 2**64 * size >> 64


class Debt(Protocol):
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
class Deal:
    """Shard i gives records `starts[i]:stops[i]`. Both are empty where counts are unknown."""

    rules: Rules
    starts: Array
    stops: Array
    records: int | None
    mixing: Mixing
    seat: Seat
    epoch: Epoch
    batch_size: int = 1  # workers get their records in whole multiples of it
    preceding: int = 0  # items that this rank has had from other datasets
    head_start: int = 0  # records of an endless, counted stream that earlier epochs have had
    debt: Debt | None = None

    @cached_property
    def share(self) -> Share | None:
        """Of the records to read. None if they are not counted, or have no end."""
        rules = self.rules._replace(epoch_size=None, remainder="keep") if self.rules.uneven else self.rules
        total = rules.total(self.records)
        if total is None:
            return None
        total = self.debt.size if self.debt else total
        return share_of(total, self.seat, rules.remainder, self.batch_size, self.preceding)

    def is_endless(self, phase: int) -> bool:
        return phase == SPARE or self.rules.num_epochs is None

    def size(self, phase: int) -> int | None:
        return self.share.real if self.share and phase == OWN else None

    def slots(self, phase: int) -> int:
        """Padding is a record or two. Spare records that stand in for filtered ones are worth shuffling."""
        return self.rules.min_after_dequeue if phase == OWN or self.rules.uneven else 0

    def buffer_key(self, phase: int) -> int:
        key = self._key(BUFFER, phase, self.epoch.lap)
        return derive(key, self.debt.changes) if self.debt else key

    def _key(self, use: int, phase: int, lap: int) -> int:
        return derive(use, self.rules.seed, lap, self.seat.rank, self.seat.worker, phase)

    def _seat_in(self, phase: int) -> Seat:
        return self.seat.moved(1) if phase == SPARE and self.rules.uneven else self.seat

    @property
    def inherited(self) -> Share:
        """This reader's part of the debt, which it reads before anything else."""
        return self.share or share_of(self.debt.size if self.debt else 0, self.seat, "keep")

    @property
    def endless_start(self) -> int:
        """Where this reader's own endless spans begin."""
        return self.head_start + endless_before(self.seat, self.records or 0, self.debt.next_pass if self.debt else 0)

    def runs(self, phase: int, skip: int) -> Iterator[Array]:
        """Tables of the runs of counted records, from record `skip` on."""
        if self.debt and phase == OWN:
            _, start, size, _ = self.inherited
            yield from self.debt.runs(start + skip, start + size)
            skip = max(skip - size, 0)
        if self.is_endless(phase):
            yield from self._endless_runs(phase, skip + (self.endless_start if phase == OWN else 0))
        elif not self.debt:
            yield from self._finite_runs(skip)

    def _plan(self, phase: int, epoch: Epoch) -> Plan:
        deal_key = derive(DEAL, self.rules.seed, epoch.deal, phase) if self.rules.shuffle_files else None
        return Plan(self.starts, self.stops, self.mixing, deal_key, self._key(ORDER, phase, epoch.lap))

    def _endless_runs(self, phase: int, skip: int) -> Iterator[Array]:
        assert self.records
        seat = self._seat_in(phase)
        first = endless_pass(seat, self.records, skip)
        spans = endless_spans(seat, self.records, first)
        return self._plan(phase, self.epoch).runs(spans, skip - endless_before(seat, self.records, first))

    def _finite_runs(self, skip: int) -> Iterator[Array]:
        assert self.share and self.records is not None
        epoch, total = self.epoch, self.share.total
        if self.rules.epoch_size and total < self.records:
            # Short epochs move on through one order, and get another only once they have been through it.
            epoch = Epoch(epoch.deal * total // self.records, epoch.lap * total // self.records)
        spans = finite_spans(self.share, self.records, self.epoch.lap if self.rules.epoch_size else 0)
        if self.rules.rotates:
            spans = (span._replace(shift=rotation(self.epoch.lap, span.take)) for span in spans)
        return self._plan(OWN, epoch).runs(spans, skip)

    def cycles(self, phase: int) -> bool:
        """Whether uncounted shards are read round and round, up to `size` if there is one."""
        return self.is_endless(phase) or self.share is not None

    def stripes(self, phase: int, shards: int) -> Iterator[list[Stripe]]:
        """This reader's part of each pass over uncounted shards."""
        rules, seat, cycles = self.rules, self._seat_in(phase), self.cycles(phase)
        for number in itertools.count() if cycles else range(rules.num_epochs or 1):
            deal, own = (number // seat.readers, seat.moved(number)) if cycles else (number, seat)
            deal_key = derive(DEAL, rules.seed, self.epoch.deal, phase, deal) if rules.shuffle_files else None
            yield stripes(shards, own, deal_key, derive(self._key(ORDER, phase, self.epoch.lap), number))
