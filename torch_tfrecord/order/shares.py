"""How many records each reader delivers, and which span of each pass they come from."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple


class ReaderId(NamedTuple):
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

    def moved(self, places: int) -> ReaderId:
        rank, worker = divmod((self.reader + places) % self.readers, self.workers)
        return self._replace(rank=rank, worker=worker)


class Share(NamedTuple):
    """A reader's part of `total` records: `real` of them from `start` on, padded up to `epoch_size`."""

    total: int
    start: int
    real: int
    epoch_size: int


class Span(NamedTuple):
    """Places `start` to `stop` of one pass's order, of which `take` are read, from `shift` on and around."""

    assignment: int  # spans with the same deal come from the same order
    start: int
    stop: int
    take: int
    shift: int = 0
    number: int = 0  # of the pass


def share_of(total: int, reader_id: ReaderId, remainder: str, batch_size: int = 1, preceding: int = 0) -> Share:
    """Divide records among ranks, and a rank's among its workers in whole batches.

    A rank's part does not depend on its workers. Its one short batch and its padding go to the worker whose
    turn comes last. The turns go on from where `preceding` items of another dataset have left them.
    """
    each, extra = divmod(total, reader_id.world_size)
    if remainder == "drop":
        total, extra = total - extra, 0
    real = each + (reader_id.rank < extra)
    epoch_size = real if remainder == "keep" else each + (extra > 0)

    def among_first(count: int, workers: int) -> int:
        """How many of the rank's first `count` records go to its first `workers` workers."""
        rounds, rest = divmod(preceding + count, batch_size * reader_id.workers)
        return rounds * workers * batch_size + min(rest, workers * batch_size)

    def own(count: int, workers: int) -> int:
        return among_first(count, workers) - among_first(0, workers)

    before, through = reader_id.worker, reader_id.worker + 1
    start = reader_id.rank * each + min(reader_id.rank, extra) + own(real, before)
    return Share(
        total, start, own(real, through) - own(real, before), own(epoch_size, through) - own(epoch_size, before)
    )


def finite_spans(share: Share, records: int, iteration: int) -> Iterator[Span]:
    """Spans that hold `share.real` records. Over all readers, no record comes twice more often than another.

    The whole passes are dealt as if each record stood `passes` times in a row, so every pass is divided
    exactly. A last, partial pass takes some of a span; `iteration` moves on to others in later epochs.
    """
    if not share.real:
        return
    passes, rest = divmod(share.total, records)
    low, high = share.start, share.start + share.real
    whole_low, whole_high = (edge * passes * records // share.total for edge in (low, high))
    for assignment in range(passes):
        start, stop = (-((assignment - edge) // passes) for edge in (whole_low, whole_high))
        yield Span(assignment, start, stop, stop - start, 0, assignment)
    take = share.real - (whole_high - whole_low)
    if take:
        start, stop = (edge * records // rest for edge in (low - whole_low, high - whole_high))
        yield Span(passes, start, stop, take, iteration * take % (stop - start), passes)


def endless_spans(reader_id: ReaderId, records: int, first: int = 0) -> Iterator[Span]:
    """Spans from pass `first` on. Readers move on one seat each pass, so each in time sees every record."""
    for number in itertools.count(first) if records else ():
        reader = (reader_id.reader + number) % reader_id.readers
        start, stop = reader * records // reader_id.readers, (reader + 1) * records // reader_id.readers
        yield Span(number // reader_id.readers, start, stop, stop - start, 0, number)


def endless_before(reader_id: ReaderId, records: int, number: int) -> int:
    """How many records a reader's endless spans hold before pass `number`."""
    return (reader_id.reader + number) * records // reader_id.readers - reader_id.reader * records // reader_id.readers


def endless_pass(reader_id: ReaderId, records: int, place: int) -> int:
    """The pass in which a reader's endless spans come to their record number `place`."""
    through = place + 1 + reader_id.reader * records // reader_id.readers
    return -(-through * reader_id.readers // records) - 1 - reader_id.reader
