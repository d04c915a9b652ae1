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


def share_of(total: int, seat: Seat, remainder: str, grain: int = 1) -> Share:
    """Divide records among ranks, and a rank's among its workers in whole batches of `grain`.

    A rank's part does not depend on its workers. Its one short batch and its padding go to the worker whose
    turn comes last.
    """
    each, extra = divmod(total, seat.world_size)
    if remainder == "drop":
        total, extra = total - extra, 0
    real = each + (seat.rank < extra)
    quota = real if remainder == "keep" else each + (extra > 0)
    batches = -(-quota // grain)
    quotas = [len(range(worker, batches, seat.workers)) * grain for worker in range(seat.workers)]
    last = (batches - 1) % seat.workers
    quotas[last] -= batches * grain - quota
    reals = quotas.copy()
    reals[last] -= quota - real
    start = seat.rank * each + min(seat.rank, extra) + sum(reals[: seat.worker])
    return Share(total, start, reals[seat.worker], quotas[seat.worker])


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
        yield Span(deal, start, stop, stop - start)
    take = share.real - (whole_high - whole_low)
    if take:
        start, stop = (edge * records // rest for edge in (low - whole_low, high - whole_high))
        yield Span(passes, start, stop, take, lap * take % (stop - start))


def endless_spans(seat: Seat, records: int) -> Iterator[Span]:
    """Spans without end. Readers move on one seat each pass, so each in time sees every record."""
    for number in itertools.count() if records else ():
        reader = seat.moved(number).reader
        start, stop = (edge * records // seat.readers for edge in (reader, reader + 1))
        yield Span(number // seat.readers, start, stop, stop - start)
