"""How many records each reader delivers in an epoch (its share), and which stretch of each pass they come from.

The records of a pass stand in one order, which all readers agree on. Here they are only places in that order.
`plan.py` says which records of which shards those are.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

# The two kinds of records that a reader delivers. Those that are assigned to it come first. If they are too few for
# the size of its epoch, it makes up the rest with repeated records.
ASSIGNED, REPEATED = range(2)
# So many iterations that are left early may have been peeks, such as `next(iter(dataset))`. Any more count as
# epochs, or a loop that always leaves early would never move on to other data.
MOST_PEEKS = 3


class ReaderId(NamedTuple):
    """Says which reader this is: which worker of which rank, and how many of each there are."""

    rank: int = 0
    world_size: int = 1
    worker: int = 0
    workers: int = 1

    @property
    def reader(self) -> int:
        """The reader's number among the workers of all ranks."""
        return self.rank * self.workers + self.worker

    @property
    def readers(self) -> int:
        return self.world_size * self.workers

    def moved(self, places: int) -> ReaderId:
        """Return the reader whose number is `places` higher. The first reader follows the last."""
        rank, worker = divmod((self.reader + places) % self.readers, self.workers)
        return self._replace(rank=rank, worker=worker)


class Epoch(NamedTuple):
    """The numbers that make one epoch's order differ from another's.

    Without `set_epoch`, `assignment` stays the same. So an extra iteration on one rank changes the order of its
    records, but never makes them overlap with another rank's.
    """

    assignment: int = 0  # decides which records a rank gets, so all ranks must agree on it
    iteration: int = 0  # decides only their order and where reading starts, so ranks may differ in it
    finished: int = 0  # how many of the earlier iterations ran to their end

    @property
    def agreed_iteration(self) -> int:
        """A count of iterations that is the same on all ranks, even if one has peeked at the data a few times."""
        return max(self.finished, self.iteration - MOST_PEEKS)

    def next(self, was_set: bool) -> Epoch:
        """Return the epoch that follows once this one has run to its end. `was_set` says that `set_epoch` chose it."""
        return Epoch(self.assignment + was_set, self.iteration + 1, self.finished + 1)


class Rules(NamedTuple):
    """What decides a dataset's order: first its options, then the fields that the rest of its chain sets."""

    seed: int
    min_after_dequeue: int
    shuffle_files: bool
    num_epochs: int | None
    epoch_size: int | None
    remainder: str
    # `epoch_size` counts items that are not one for each record, as after a filter. Nobody knows how many records
    # that takes, so all of them are assigned.
    uneven: bool = False
    in_mix: bool = False  # the dataset is part of a mix, and cycles for as long as the mix takes from it
    reordered: bool = False  # a stage between the dataset and that mix changes the order

    def total(self, records: int | None) -> int | None:
        """Count an iteration's items over all ranks, if each record is one. Returns None if unknown or endless."""
        size = self.epoch_size or records
        return None if size is None or self.num_epochs is None else size * self.num_epochs

    def may_repeat(self, records: int | None) -> bool:
        """Return whether it may take more than one pass to reach the epoch's size."""
        return self.uneven or (self.epoch_size or 0) > (records or 0)


class Share(NamedTuple):
    """One reader's part of an epoch's records."""

    total: int  # the records of all readers together
    start: int  # where this reader's records start among those
    real: int  # how many of them it gets
    epoch_size: int  # how many it must deliver. It makes up what `real` lacks with repeats.


class Span(NamedTuple):
    """The stretch of one pass's order that belongs to one reader."""

    permutation: int  # spans that agree in this number are cut from the same order of the records
    start: int
    stop: int
    take: int  # how many of its records are read
    shift: int = 0  # reading begins so many records in, and wraps round to the span's start
    pass_number: int = 0


def share_of(total: int, reader_id: ReaderId, remainder: str, batch_size: int = 1, preceding: int = 0) -> Share:
    """Divide `total` records among the ranks, then a rank's records among its workers, and return one reader's share.

    Three ranks get 4, 3 and 3 of 10 records. With `remainder="keep"` that is all; "pad" and "mask" pad each to 4, and
    "drop" cuts each to 3. A rank's part does not depend on its workers.

    Workers get whole batches in turn, as a loader asks for them. So a rank has only one short batch, which goes with
    the padding to the worker whose turn comes last: with batches of 4, two workers get 4 + 2 and 4 of 10 records.
    If the rank has had `preceding` items from other datasets, the turns go on from where those left them.
    """
    per_rank, extra = divmod(total, reader_id.world_size)
    if remainder == "drop":
        total, extra = total - extra, 0
    rank_start = reader_id.rank * per_rank + min(reader_id.rank, extra)
    rank_real = per_rank + (reader_id.rank < extra)
    rank_padded = rank_real if remainder == "keep" else per_rank + (extra > 0)

    def for_first_workers(items: int, workers: int) -> int:
        """Count how many of the rank's first `items` items, of any dataset, go to its first `workers` workers."""
        rounds, rest = divmod(items, batch_size * reader_id.workers)
        return rounds * workers * batch_size + min(rest, workers * batch_size)

    def start_of(worker: int, records: int) -> int:
        """Find where a worker's records start, among the rank's `records` of this dataset."""
        return for_first_workers(preceding + records, worker) - for_first_workers(preceding, worker)

    def size_of(worker: int, records: int) -> int:
        return start_of(worker + 1, records) - start_of(worker, records)

    worker = reader_id.worker
    start = rank_start + start_of(worker, rank_real)
    return Share(total, start, size_of(worker, rank_real), size_of(worker, rank_padded))


def finite_spans(share: Share, records: int, iteration: int) -> Iterator[Span]:
    """Yield a reader's span of each pass. Over all readers, no record comes more than once more than any other.

    The whole passes are divided as if each record stood once for each pass in a row, so that every pass is divided
    exactly. With two passes that list is 0 0 1 1 2 2 3 3..., and a reader whose share is its first 7 entries gets
    places `0:4` of the first pass and `0:3` of the second.

    A last, partial pass takes only some of a span's records. `iteration` moves on to others in later epochs.
    """
    if not share.real:
        return
    passes, rest = divmod(share.total, records)
    low, high = share.start, share.start + share.real
    whole_low, whole_high = (edge * passes * records // share.total for edge in (low, high))
    for number in range(passes):
        start, stop = (-((number - edge) // passes) for edge in (whole_low, whole_high))
        yield Span(number, start, stop, take=stop - start, pass_number=number)
    take = share.real - (whole_high - whole_low)
    if take:
        start, stop = (edge * records // rest for edge in (low - whole_low, high - whole_high))
        yield Span(passes, start, stop, take, shift=iteration * take % (stop - start), pass_number=passes)


def endless_spans(reader_id: ReaderId, records: int, first: int) -> Iterator[Span]:
    """Yield a reader's span of each pass of an endless dataset, from pass `first` on.

    In each pass a reader moves on to the next reader's span, so in time it sees every record. With 10 records and
    three readers, reader 1 gets places 3 to 6, then 6 to 10, then 0 to 3. The next three passes have a new order.
    """
    for number in itertools.count(first) if records else ():
        reader = (reader_id.reader + number) % reader_id.readers
        start, stop = reader * records // reader_id.readers, (reader + 1) * records // reader_id.readers
        yield Span(number // reader_id.readers, start, stop, take=stop - start, pass_number=number)


def endless_before(reader_id: ReaderId, records: int, number: int) -> int:
    """Count the records in a reader's endless spans before pass `number`."""
    return (reader_id.reader + number) * records // reader_id.readers - reader_id.reader * records // reader_id.readers


def endless_pass(reader_id: ReaderId, records: int, place: int) -> int:
    """Find the pass that a reader of endless spans is in when it has read `place` records and takes the next."""
    through = place + 1 + reader_id.reader * records // reader_id.readers
    return -(-through * reader_id.readers // records) - 1 - reader_id.reader
