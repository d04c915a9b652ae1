"""Where a reader starts, in an epoch that may stop before the end of a pass.

Such an epoch has a size, or is part of a mix, or is an endless dataset that is opened anew. If each began at the head
of the reader's order, the records at its tail would never come. Shuffling is no cure where shards are read from front
to back. So each epoch starts at another place, reads to the end, and then reads what lies before that place. With 100
records, epochs 0 to 3 start at records 0, 61, 23 and 85.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from torch_tfrecord.order.hashing import derive
from torch_tfrecord.order.plan import Interleaving
from torch_tfrecord.order.shares import ASSIGNED, REPEATED, Epoch, ReaderId, Rules, Span, share_of

# Only the first passes are rotated. An epoch that stops in a later one has given every record at least this often,
# and no record more than once more than another.
_ROTATED_PASSES = 4
_NEGLIGIBLE = 1 / 256  # of a pass
_MOST_STARTS = 24  # that a reader tries in one epoch
_FAIR_BATCHES = 4  # with this many batches for each worker, none takes over a quarter more than another


def golden_step(step: int, size: int) -> int:
    """Return a place in `range(size)`. Each step moves on by the golden ratio, which spreads any number evenly."""
    return step * 0x9E3779B97F4A7C15 % 2**64 * size >> 64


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

    def through(self, factor: float, exact: bool = True) -> Demand:
        """Return the demand further up the chain, beyond a step that takes `factor` inputs for each item."""
        return self._replace(records_each=self.records_each * factor, exact=self.exact and exact)

    def records(self, reader_id: ReaderId) -> float:
        """Return how many records a reader takes at least."""
        return share_of(self.items, reader_id, "pad", self.batch_size).epoch_size * self.records_each


@dataclass(frozen=True)
class StartPolicy:
    """Chooses where one reader starts in one epoch. `Assignment` explains the fields and `kind`."""

    rules: Rules
    records: int | None
    interleaving: Interleaving
    reader_id: ReaderId
    epoch: Epoch
    batch_size: int
    preceding: int
    already_read: int
    demand: Demand
    attempt: int
    resized: bool  # the epoch began with another layout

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
        if self._can_skip_ahead and self.resized:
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
        if not rotation.step or self.resized or not (self._can_skip_ahead or 0 in rotation.passes):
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

    def shifted_span(self, span: Span, total: int) -> Span:
        """Move the start of a span, if epochs of `total` records divide the dataset about evenly.

        Epochs of 250 out of 1,000 records would begin at the same four places for ever. A loop that leaves out the
        end of each epoch, or every second epoch, would then always miss the same records. So each time through the
        dataset starts elsewhere.
        """
        assert self.records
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
        if self.resized:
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
