"""How many records each reader delivers, and which span of each pass they come from."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple


class Seat(NamedTuple):
    """One reader's place: a worker of a rank."""

    rank: int = 0
    world_size: int = 1
    worker: int = 0
    workers: int = 1

    @property
    def reader(self) -> int:
        return self.rank * self.workers + self.worker

    @property
    def readers(self) -> int:
        return self.world_size * self.workers

    def moved(self, places: int) -> Seat:
        rank, worker = divmod((self.reader + places) % self.readers, self.workers)
        return self._replace(rank=rank, worker=worker)


class Share(NamedTuple):
    """A reader's part of `total` records: `real` of them from `start` on, padded up to `quota`."""

    total: int
    start: int
    real: int
    quota: int


class Span(NamedTuple):
    """Places `start` to `stop` of one pass's order, of which `take` are read, from `shift` on and around."""

    deal: int  # spans with the same deal come from the same order
    start: int
    stop: int
    take: int
    shift: int = 0
    number: int = 0  # of the pass


def share_of(total: int, seat: Seat, remainder: str, batch_size: int = 1, preceding: int = 0) -> Share:
    """Divide records among ranks, and a rank's among its workers in whole batches.

    A rank's part does not depend on its workers. Its one short batch and its padding go to the worker whose
    turn comes last. The turns go on from where `preceding` items of another dataset have left them.
    """
    each, extra = divmod(total, seat.world_size)
    if remainder == "drop":
        total, extra = total - extra, 0
    real = each + (seat.rank < extra)
    quota = real if remainder == "keep" else each + (extra > 0)

    def among_first(count: int, workers: int) -> int:
        """How many of the rank's first `count` records go to its first `workers` workers."""
        rounds, rest = divmod(preceding + count, batch_size * seat.workers)
        return rounds * workers * batch_size + min(rest, workers * batch_size)

    def own(count: int, workers: int) -> int:
        return among_first(count, workers) - among_first(0, workers)

    before, through = seat.worker, seat.worker + 1
    start = seat.rank * each + min(seat.rank, extra) + own(real, before)
    return Share(total, start, own(real, through) - own(real, before), own(quota, through) - own(quota, before))


def finite_spans(share: Share, records: int, lap: int) -> Iterator[Span]:
    """Spans that hold `share.real` records. Over all readers, no record comes twice more often than another.

    The whole passes are dealt as if each record stood `passes` times in a row, so every pass is divided
    exactly. A last, partial pass takes some of a span; `lap` moves on to others in later epochs.
    """
    if not share.real:
        return
    passes, rest = divmod(share.total, records)
    low, high = share.start, share.start + share.real
    whole_low, whole_high = (edge * passes * records // share.total for edge in (low, high))
    for deal in range(passes):
        start, stop = (-((deal - edge) // passes) for edge in (whole_low, whole_high))
        yield Span(deal, start, stop, stop - start, 0, deal)
    take = share.real - (whole_high - whole_low)
    if take:
        start, stop = (edge * records // rest for edge in (low - whole_low, high - whole_high))
        yield Span(passes, start, stop, take, lap * take % (stop - start), passes)


def endless_spans(seat: Seat, records: int, first: int = 0) -> Iterator[Span]:
    """Spans from pass `first` on. Readers move on one seat each pass, so each in time sees every record."""
    for number in itertools.count(first) if records else ():
        reader = (seat.reader + number) % seat.readers
        start, stop = reader * records // seat.readers, (reader + 1) * records // seat.readers
        yield Span(number // seat.readers, start, stop, stop - start, 0, number)


def endless_before(seat: Seat, records: int, number: int) -> int:
    """How many records a reader's endless spans hold before pass `number`."""
    return (seat.reader + number) * records // seat.readers - seat.reader * records // seat.readers


def endless_pass(seat: Seat, records: int, place: int) -> int:
    """The pass in which a reader's endless spans come to their record number `place`."""
    through = place + 1 + seat.reader * records // seat.readers
    return -(-through * seat.readers // records) - 1 - seat.reader
