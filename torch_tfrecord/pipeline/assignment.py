"""What one reader is to deliver in one epoch, and the feeds that supply it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch_tfrecord.errors import DataError
from torch_tfrecord.order.hashing import BUFFER, DEAL, ORDER, derive
from torch_tfrecord.order.mixing import IN_ORDER, unknown_mixing
from torch_tfrecord.order.plan import Plan, Stripe, stripes
from torch_tfrecord.order.shares import Seat, Share, Span, endless_spans, finite_spans, share_of
from torch_tfrecord.pipeline.feeds import EMPTY_DATASET, CountedFeed, Feed, StripedFeed
from torch_tfrecord.pipeline.lanes import Lanes
from torch_tfrecord.pipeline.options import Options
from torch_tfrecord.pipeline.source import HOW_TO_COUNT, Source

# A reader delivers its own records first. If they leave it short of its quota, spare ones make up the rest.
OWN, SPARE = range(2)


class Epoch(NamedTuple):
    """`deal` decides which records a reader gets, and all readers must agree on it. `lap` decides only their
    order, so it may count a reader's own iterations."""

    deal: int = 0
    lap: int = 0


def epoch_records(source: Source, options: Options) -> int | None:
    """How many records an iteration deals out over all ranks. None if that is unknown or endless."""
    each = options.epoch_size or source.records
    return None if each is None or options.num_epochs is None else each * options.num_epochs


def refuse_uneven(source: Source, options: Options, world_size: int) -> None:
    """Ranks that take different numbers of steps hang in their next collective."""
    if world_size == 1 or options.epoch_size or options.num_epochs is None or options.remainder == "keep":
        return
    fix = 'pass epoch_size= (records per epoch over all ranks), or remainder="keep" if ranks need not stay in step.'
    if options.filter is not None:
        raise ValueError(f"With filter=, {world_size} ranks would take different numbers of steps. Either {fix}")
    if source.records is None:
        cause = f"The records are not counted, so {world_size} ranks would take different numbers of steps."
        raise ValueError(f"{cause} {HOW_TO_COUNT} Or {fix}")


@dataclass(frozen=True)
class Assignment:
    source: Source
    options: Options
    seat: Seat
    epoch: Epoch
    grain: int = 1  # the batch size, in whole multiples of which workers get their records
    head_start: int = 0  # records of an endless, counted stream that earlier epochs have had

    @cached_property
    def share(self) -> Share | None:
        total = epoch_records(self.source, self.options)
        return None if total is None else share_of(total, self.seat, self.options.remainder, self.grain)

    @property
    def quota(self) -> int | None:
        """How many samples must be delivered, whatever is filtered out or skipped."""
        in_step = self.seat.world_size > 1 and self.options.remainder != "keep"
        return self.share.quota if self.share and (self.options.epoch_size or in_step) else None

    def buffer_key(self, phase: int) -> int:
        return self._key(BUFFER, phase, self.epoch.lap)

    def _key(self, use: int, phase: int, lap: int) -> int:
        return derive(use, self.options.seed, lap, self.seat.rank, self.seat.worker, phase)

    def feed(self, phase: int, lanes: Lanes) -> Feed:
        source, options, seat = self.source, self.options, self.seat
        share, filtered = self.share, options.filter is not None
        endless = phase == SPARE or options.num_epochs is None
        if source.records == 0 and (endless or options.epoch_size):
            raise DataError(EMPTY_DATASET)
        if phase == SPARE and filtered:
            seat = seat.moved(1)
        if source.records is None:
            return self._striped(phase, seat, lanes, endless, None if filtered else share)
        records, size = source.records, None
        if share and not endless:
            if filtered:  # read all of it: nobody knows how much will pass
                share = share_of(records * (options.num_epochs or 1), seat, "keep", self.grain)
            size = share.real

        def spans() -> Iterator[Span]:
            if endless or not share:
                return endless_spans(seat, records)
            return finite_spans(share, records, self.epoch.lap if options.epoch_size else 0)

        deal, lap = self.epoch
        if share and not endless and options.epoch_size and share.total < records:
            # Short epochs move on through one order, and get another only once they have been through it.
            deal, lap = deal * share.total // records, lap * share.total // records
        deal_key = derive(DEAL, options.seed, deal, phase) if options.shuffle_files else None
        mixing = source.mixing(options, seat.world_size)
        plan = Plan(source.starts, source.stops, mixing, deal_key, self._key(ORDER, phase, lap))
        return CountedFeed(lambda skip: plan.runs(spans(), self.head_start + skip), size, records, lanes)

    def _striped(self, phase: int, seat: Seat, lanes: Lanes, endless: bool, share: Share | None) -> Feed:
        options = self.options
        cycling = endless or share is not None

        def part(number: int) -> list[Stripe]:
            deal, own = (number // seat.readers, seat.moved(number)) if cycling else (number, seat)
            deal_key = derive(DEAL, options.seed, self.epoch.deal, phase, deal) if options.shuffle_files else None
            order_key = derive(self._key(ORDER, phase, self.epoch.lap), number)
            return stripes(len(self.source.codec.shards), own, deal_key, order_key)

        passes = map(part, itertools.count() if cycling else range(options.num_epochs or 1))
        mixing = unknown_mixing(options.min_after_dequeue) if options.shuffle_files else IN_ORDER
        size = share.real if share and not endless else None
        return StripedFeed(passes, mixing, lanes, seat.readers if cycling else None, size)
