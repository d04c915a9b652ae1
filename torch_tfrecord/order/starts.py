"""Where a reader starts, in an epoch that may stop before the end of a pass.

If every epoch began at the head of the reader's order, the records at its tail would never come. A shuffled order is
no cure where shards are read from front to back. So each epoch starts at another place, reads to the end, and then
reads what lies before that place. Epoch 0 starts at the head.
"""

from __future__ import annotations

from typing import NamedTuple

from torch_tfrecord.order.shares import ReaderId, Span, share_of


def golden_step(step: int, size: int) -> int:
    """A place among `size`. Steps of the golden ratio spread any number of epochs evenly."""
    return step * 0x9E3779B97F4A7C15 % 2**64 * size >> 64


class Rotation(NamedTuple):
    step: int = 0  # of the golden ratio
    passes: range = range(0)  # each of these starts at that step's place
    skip: int = 0  # or else, an endless stream leaves out so many records
    turns: int = 0  # how far a rank's workers have passed their records on to each other

    def shifted(self, span: Span) -> Span:
        return span._replace(shift=golden_step(self.step, span.take)) if span.number in self.passes else span


NO_ROTATION = Rotation()


class Demand(NamedTuple):
    """How much an epoch of a set size takes from a dataset."""

    items: int = 0  # over all ranks. 0 if the epoch has no size.
    batch_size: int = 1  # workers get the items in whole multiples of it
    records_each: float = 0  # at least, on average
    exact: bool = False  # a mix can tell from its size how many records that is

    def through(self, factor: float, exact: bool = True) -> Demand:
        """The demand on something of which each record stands for `factor`."""
        return self._replace(records_each=self.records_each * factor, exact=self.exact and exact)

    def records(self, reader_id: ReaderId) -> float:
        """How many a reader takes at least."""
        return share_of(self.items, reader_id, "pad", self.batch_size).epoch_size * self.records_each
