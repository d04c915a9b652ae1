"""The first stage of a mix without weights: every item of every part once, evenly mixed.

It goes in short rounds, each of which draws from the parts in proportion to what they have left. Where that is not
known, as after a filter, it is estimated from how many items a part's records have given so far. A wrong estimate
only makes the mix less even.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.order.assignment import ASSIGNED
from torch_tfrecord.order.hashing import derive, permutation
from torch_tfrecord.order.shares import ReaderId
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import Context, NothingKept
from torch_tfrecord.stages.chunk import ChainState, Chunks, State, StateAfter
from torch_tfrecord.stages.mix import Mix

if TYPE_CHECKING:
    from torch_tfrecord.stages.pipeline import Pipeline

_SHORTEST_ROUND, _LONGEST_ROUND = 8, 1024
_GROWTH = 4  # a round adds this part to the items so far, on which the estimates rest
_Size: TypeAlias = tuple[float | None, float]  # the items in a reader's pass, or None and else its records


class _Progress(NamedTuple):
    """Of one part. A record counts once for each item that it is in."""

    items: int = 0
    records_given: int = 0
    records_held: int = 0  # in the items that its stages still hold
    buffer_state: int = 0

    def items_of(self, records: float, item_size: int) -> float:
        """How many items it can be expected to make of so many records."""
        if not self.items:
            return records / item_size
        made = self.items * (self.records_given + self.records_held)
        return made * records / (self.records_given * max(self.buffer_state, 1))


class _Round(NamedTuple):
    """The stage's state, but for that of the parts."""

    number: int
    counts: list[int]  # of the items that it takes from each part
    taken: int
    progress: list[_Progress]
    ended: list[int]
    cycle: int  # the pass of the whole mix, if it cycles
    attempt: int  # as in `Context`


@dataclass(frozen=True)
class EvenMix(Mix):
    """With a size, or as a part of a mix with weights, it cycles, and its parts keep pace with each other.

    Its `weights` are all 0, since nobody knows beforehand how much an epoch takes of each part.
    """

    @property
    def cycles(self) -> bool:
        return self.endless or self.epoch_size is not None

    @cached_property
    def parts(self) -> list[Pipeline]:
        return self._cycled_parts() if self.cycles else list(self.pipelines)

    @property
    def total(self) -> int | None:
        if self.cycles:
            return super().total
        lengths = [part.items for part in self.parts]
        return None if None in lengths else sum(length or 0 for length in lengths)

    def setting(self) -> dict[str, Any]:
        return super().setting() | {"even": True}

    def length(self, context: Context) -> int:
        """How many items one reader gets, if it does not cycle."""
        return sum(part.reader_length(own) for part, own in self._contexts(context))

    def _contexts(self, context: Context) -> list[tuple[Pipeline, Context]]:
        if self.cycles:
            return super()._contexts(context)
        # Workers go on with their turns where the part before left them, so a rank has only one short batch.
        contexts, preceding, rank = (
            [],
            context.preceding,
            ReaderId(context.reader_id.rank, context.reader_id.world_size),
        )
        for part, datasets in zip(self.parts, self._datasets(context), strict=True):
            own = replace(context, dataset=datasets.start, collated=False, preceding=preceding)
            contexts.append((part, replace(own, batch_size=part.batch_size, preceding=0) if self.batched else own))
            preceding += part.length(rank) if part.has_length else 0
        return contexts

    def open(self, context: Context, state: State) -> Chunks:
        now = (
            _Round(*state["round"])
            if state
            else _Round(0, [], 0, [_Progress()] * len(self.parts), [], 0, context.attempt)
        )
        now = now._replace(progress=list(itertools.starmap(_Progress, now.progress)))
        context = replace(context, attempt=now.attempt)
        parts, datasets, key = self._open_parts(context, state), self._datasets(context), self._key(context)
        separates = self._separates_passes(context)
        sizes = [self._size(given, *one) for given, one in zip(self.pipelines, self._contexts(context), strict=True)]
        while True:
            choices = np.repeat(np.arange(len(now.counts)), np.array(now.counts, np.int64))
            choices = choices[permutation(derive(key, now.number), len(choices))][now.taken :]
            try:
                while len(choices) and (chunk := parts.take(choices)):
                    chosen, choices = choices[: chunk.size].tolist(), choices[chunk.size :]
                    records = origins.records_in(chunk.origins).tolist()
                    position = partial(_after, chunk.position, now, datasets, chosen, records)
                    table = origins.in_cycles(chunk.origins, [now.cycle * separates] * chunk.size)
                    yield chunk._replace(origins=table, position=position)
                    now = _moved_on(now, datasets, chosen, records, chunk.position(chunk.size))
            except NothingKept:  # a part with no items at all has ended too, even if it cycles
                if len(now.ended) + 1 == len(sizes):
                    raise
            ended = [*now.ended, *choices[:1].tolist()]  # a part that has ended cuts its round short
            if len(ended) == len(sizes):
                return
            left, cycle = self._left(sizes, now.progress, ended)
            counts = _counts(left, now.progress, derive(key, now.number, 1))
            now = _Round(now.number + 1, counts, 0, now.progress, ended, max(cycle, now.cycle), now.attempt)

    def _size(self, given: Pipeline, part: Pipeline, context: Context) -> _Size:
        """`part` is what the mix has made of the pipeline that it was `given`."""
        if given.items is not None:
            return given.items / context.reader_id.readers if self.cycles else part.reader_length(context), 0
        records = 0.0
        for read, assignment in zip(part.head.reads, part.assignments(context), strict=True):
            size = assignment.size(ASSIGNED)
            records += (
                read.estimated_records(context) * (read.rules.num_epochs or 1) / context.reader_id.readers
                if size is None
                else size
            )
        return None, records

    def _left(self, sizes: list[_Size], progress: list[_Progress], ended: list[int]) -> tuple[Array, int]:
        """How many items each part has yet to give, in this pass if they cycle, and which pass that is."""
        pairs = zip(sizes, progress, strict=True)
        totals = np.array([one.items_of(records, self.item_size) if n is None else n for (n, records), one in pairs])
        given = np.array([one.items for one in progress])
        is_open = ~np.isin(np.arange(len(sizes)), ended)
        if not self.cycles:
            return np.maximum(totals - given, 1) * is_open, 0
        totals = totals * is_open
        if not totals.any():
            return is_open * 1.0, 0  # so that reading says what is wrong
        passes = math.floor((given[totals > 0] / totals[totals > 0]).min()) + 1
        while (left := np.maximum(passes * totals - given, 0)).sum() < 1:
            passes += 1
        return left, passes - 1


def _counts(left: Array, progress: list[_Progress], key: int) -> list[int]:
    """A round's items for each part. Fractions are rounded at random, so that a small part gets its turn."""
    edges = np.cumsum(left)
    size = min(_SHORTEST_ROUND + sum(one.items for one in progress) // _GROWTH, _LONGEST_ROUND, int(edges[-1]))
    edges = np.floor(edges * size / edges[-1] + (key % 2**20 + 0.5) / 2**20).astype(np.int64)
    return list(np.diff(edges, prepend=0).tolist())


def _moved_on(
    now: _Round, datasets: list[range], chosen: list[int], records: list[int], position: ChainState
) -> _Round:
    """After items of the `chosen` parts, which hold so many `records`."""
    progress, given = now.progress.copy(), defaultdict(list)
    for part, count in zip(chosen, records, strict=True):
        given[part].append(count)
    for part, counts in given.items():
        held = sum(one.records_of(dataset) for one in position.held for dataset in datasets[part])
        buffer_state = sum(
            position.buffer_state[dataset].steps for dataset in datasets[part] if dataset in position.buffer_state
        )
        progress[part] = _Progress(
            progress[part].items + len(counts), progress[part].records_given + sum(counts), held, buffer_state
        )
    return now._replace(taken=now.taken + len(chosen), progress=progress)


def _after(
    positions: StateAfter, now: _Round, datasets: list[range], chosen: list[int], records: list[int], count: int
) -> ChainState:
    position = positions(count)
    now = _moved_on(now, datasets, chosen[:count], records[:count], position)
    return position.with_state(round=[*now[:3], list(map(list, now.progress)), *now[4:]])
