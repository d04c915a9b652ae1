"""The heads that give every item of several parts once: `EvenMix`, for a mix without weights, and `Concatenation`.

An even mix goes in short rounds, each of which takes from the parts in proportion to what they have left. Where that is
not known, as after a filter, it is estimated from how many items a part's records have given so far. A wrong estimate
only makes the mix less even.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.order.hashing import derive, permutation
from torch_tfrecord.order.resizing import BufferState
from torch_tfrecord.order.shares import ASSIGNED, ReaderId
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import Context, NothingKept
from torch_tfrecord.stages.chunk import ChainState, Chunks, State, StateAfter
from torch_tfrecord.stages.mix import Mix
from torch_tfrecord.stages.pipeline import Pipeline, require_chosen_remainder

# A round has 8 items and a quarter of all that came before, on which the estimates rest, but at most 1,024.
_SHORTEST_ROUND, _ROUND_DIVISOR, _LONGEST_ROUND = 8, 4, 1024


class _PartSize(NamedTuple):
    """How much one reader gets of a part in one pass."""

    items: float | None  # None if that is not known
    records: float = 0  # from which the items are then estimated


class _PartCounts(NamedTuple):
    """How much one part has given so far. `records_given` and `records_held` count a record once for each item."""

    items: int = 0
    records_given: int = 0  # in those items
    records_held: int = 0  # in the items that the part's stages still hold
    records_read: int = 0  # that have left the part's shuffle buffers

    def expected_items(self, size: _PartSize, item_size: int) -> float:
        """Return how many items the part will give in a pass, if it goes on as it has begun."""
        if size.items is not None:
            return size.items
        if not self.items:
            return size.records / item_size
        made = self.items * (self.records_given + self.records_held)
        return made * size.records / (self.records_given * max(self.records_read, 1))


class _Round(NamedTuple):
    """The mix's state, without those of its parts. It is stored under "round", as a list in this order."""

    number: int
    planned: list[int]  # how many items this round takes from each part
    taken: int  # how many of all those it has taken
    counts: list[_PartCounts]
    ended: list[int]  # the parts that have no more items
    mix_pass: int  # the pass of the whole mix, if it cycles
    attempt: int  # the place to start at that `FairStart` settled on

    def choices(self, key: int) -> Array:
        """Return the parts from which the rest of the round's items come."""
        choices = np.repeat(np.arange(len(self.planned)), np.array(self.planned, np.int64))
        return choices[permutation(derive(key, self.number), len(choices))][self.taken :]

    def stored(self) -> list[Any]:
        return [*self[:3], [list(part) for part in self.counts], *self[4:]]


@dataclass(frozen=True)
class EvenMix(Mix):
    """With a size, or as a part of a mix with weights, it cycles, and its parts keep pace with each other.

    Its `weights` are all 0, since nobody knows beforehand how much an epoch takes of each part.
    """

    def open(self, context: Context, state: State) -> Chunks:
        if state:
            now = _Round(*state["round"])
            now = now._replace(counts=[_PartCounts(*stored) for stored in now.counts])
        else:
            now = self._first_round(context)
        context = context.with_hints(attempt=now.attempt)
        parts, datasets, key = self._open_parts(context, state), self._dataset_numbers(context), self._key(context)
        separates_passes, sizes = self._separates_passes(context), self._sizes(context)
        while True:
            choices = now.choices(key)
            try:
                while len(choices) and (chunk := parts.take(choices)):
                    chosen, choices = choices[: chunk.size].tolist(), choices[chunk.size :]
                    records = origins.records_in(chunk.origins).tolist()
                    drain_pass = now.mix_pass if separates_passes else 0
                    yield chunk._replace(
                        origins=origins.with_drain_passes(chunk.origins, [drain_pass] * chunk.size),
                        state_after=partial(_state_after, chunk.state_after, now, datasets, chosen, records),
                    )
                    now = _round_after(now, datasets, chosen, records, chunk.state_after(chunk.size))
            except NothingKept:  # a part with no items at all has ended too, even if it cycles
                if len(now.ended) + 1 == len(sizes):
                    raise
            if len(now.ended) + bool(len(choices)) == len(sizes):
                return
            now = self._next_round(now, choices, sizes, key)

    def state_at(self, context: Context, count: int) -> State:
        """Goes through the rounds as `open` does. All sizes are known, so only the parts' items need counting."""
        now, key, sizes = self._first_round(context), self._key(context), self._sizes(context)
        while True:
            choices, given = now.choices(key), np.array([part.items for part in now.counts])
            taken = min(count, len(choices))
            for part, planned in enumerate(() if self.cycles else now.planned):
                if planned > (left := int(sizes[part].items or 0) - given[part]):
                    taken = min(taken, int(np.flatnonzero(choices == part)[left]))
            given += np.bincount(choices[:taken], minlength=len(given))
            now, count = now._replace(taken=taken, counts=list(map(_PartCounts, given.tolist()))), count - taken
            if not count:
                return {"parts": self._part_states_at(context, given.tolist()), "round": now.stored()}
            now = self._next_round(now, choices[taken:], sizes, key)

    def _first_round(self, context: Context) -> _Round:
        return _Round(0, [], 0, [_PartCounts()] * len(self.parts), [], 0, context.hints.attempt)

    def _next_round(self, now: _Round, left_over: Array, sizes: list[_PartSize], key: int) -> _Round:
        ended = [*now.ended, *left_over[:1].tolist()]  # a choice is left over only if its part has ended
        left, mix_pass = self._items_left(sizes, now.counts, ended)
        planned = _plan_round(left, now.counts, derive(key, now.number, 1))
        return _Round(now.number + 1, planned, 0, now.counts, ended, max(mix_pass, now.mix_pass), now.attempt)

    def _sizes(self, context: Context) -> list[_PartSize]:
        pairs = zip(self.pipelines, self._part_contexts(context), strict=True)
        return [self._size(given, part, part_context) for given, (part, part_context) in pairs]

    def _size(self, given: Pipeline, part: Pipeline, context: Context) -> _PartSize:
        """Return the size of a part. `given` is the pipeline as the user gave it, and `part` as it is read."""
        readers = context.reader_id.readers
        if given.items is not None:
            return _PartSize(given.items / readers if self.cycles else part.reader_length(context))
        records = 0.0
        for read, assignment in zip(part.head.reads, part.assignments(context), strict=True):
            size = assignment.size(ASSIGNED)
            records += (
                read.estimated_records(context) * (read.rules.num_epochs or 1) / readers if size is None else size
            )
        return _PartSize(None, records)

    def _items_left(self, sizes: list[_PartSize], counts: list[_PartCounts], ended: list[int]) -> tuple[Array, int]:
        """Return how many items each part has yet to give, in this pass if they cycle, and which pass that is."""
        totals = np.array([part.expected_items(size, self.item_size) for size, part in zip(sizes, counts, strict=True)])
        given = np.array([part.items for part in counts])
        is_open = ~np.isin(np.arange(len(sizes)), ended)
        if not self.cycles:
            return np.maximum(totals - given, 1) * is_open, 0
        totals = totals * is_open
        if not totals.any():
            return is_open * 1.0, 0  # ask them for an item anyway, so that reading raises the right error
        passes = math.floor((given[totals > 0] / totals[totals > 0]).min()) + 1
        while (left := np.maximum(passes * totals - given, 0)).sum() < 1:
            passes += 1
        return left, passes - 1

    def _part_contexts(self, context: Context) -> list[tuple[Pipeline, Context]]:
        if self.cycles:
            return super()._part_contexts(context)
        # Workers go on with their turns where the part before left them, so a rank has only one short batch.
        pairs, preceding = [], context.preceding
        rank = ReaderId(context.reader_id.rank, context.reader_id.world_size)
        for part, datasets in zip(self.parts, self._dataset_numbers(context), strict=True):
            part_context = replace(context, dataset=datasets.start, collated=False, preceding=preceding)
            if self.batched:
                part_context = replace(part_context, batch_size=part.batch_size, preceding=0)
            pairs.append((part, part_context))
            preceding += part.length(rank) if part.has_length else 0
        return pairs

    def setting(self) -> dict[str, Any]:
        return super().setting() | {"even": True}

    @property
    def cycles(self) -> bool:
        return self.endless or self.epoch_size is not None

    @property
    def gives_whole_parts(self) -> bool:
        return not self.cycles

    @property
    def _whole_parts(self) -> list[Pipeline]:
        return [] if self.cycles else self.parts

    @property
    def total(self) -> int | None:
        if self.cycles:
            return super().total
        lengths = [part.items for part in self.parts]
        return None if None in lengths else sum(length or 0 for length in lengths)

    @property
    def uneven_stage(self) -> str | None:
        return next(filter(None, (part.uneven_stage for part in self._whole_parts)), None)

    @property
    def has_sized_part(self) -> bool:
        return any(part.before or part.head.cycles or part.head.has_sized_part for part in self._whole_parts)

    def reader_length(self, context: Context) -> int | None:
        if self.cycles:
            return None
        return sum(part.reader_length(part_context) for part, part_context in self._part_contexts(context))

    def require_chosen_remainder(self, world_size: int) -> None:
        for part in self._whole_parts:
            require_chosen_remainder(part, world_size)


def _plan_round(left: Array, counts: list[_PartCounts], key: int) -> list[int]:
    """Return how many items to take from each part. Fractions are rounded at random, so a small part gets its turn."""
    edges = np.cumsum(left)
    so_far = sum(part.items for part in counts)
    size = min(_SHORTEST_ROUND + so_far // _ROUND_DIVISOR, _LONGEST_ROUND, int(edges[-1]))
    edges = np.floor(edges * size / edges[-1] + (key % 2**20 + 0.5) / 2**20).astype(np.int64)
    return list(np.diff(edges, prepend=0).tolist())


def _round_after(
    now: _Round, datasets: list[range], chosen: list[int], records: list[int], parts: ChainState
) -> _Round:
    """Return the round after some more items, of which the i-th is from part `chosen[i]` and holds `records[i]`.

    `parts` is where the parts stand after those items, and `datasets` has the numbers of each part's datasets.
    """
    counts, records_by_part = now.counts.copy(), defaultdict(list)
    for part, count in zip(chosen, records, strict=True):
        records_by_part[part].append(count)
    for part, given in records_by_part.items():
        held = sum(items.records_of(dataset) for items in parts.held for dataset in datasets[part])
        read = sum(parts.buffer_state[dataset].steps for dataset in datasets[part] if dataset in parts.buffer_state)
        counts[part] = _PartCounts(counts[part].items + len(given), counts[part].records_given + sum(given), held, read)
    return now._replace(taken=now.taken + len(chosen), counts=counts)


def _state_after(
    parts_after: StateAfter, now: _Round, datasets: list[range], chosen: list[int], records: list[int], count: int
) -> ChainState:
    parts = parts_after(count)
    now = _round_after(now, datasets, chosen[:count], records[:count], parts)
    return parts.with_state(round=now.stored())


@dataclass(frozen=True)
class Concatenation(EvenMix):
    """The head of `a + b`: it gives all items of one part, and then all of the next.

    With a size, or in a mix with weights, an epoch may stop early, and would never come to the later parts. So there it
    cycles as an `EvenMix`. Otherwise its state has the current "part", that part's state as "upstream", and how far
    each dataset has been "read".
    """

    @staticmethod
    def of(parts: tuple[Pipeline, ...], seed: int) -> Concatenation:
        return Concatenation(parts, (0.0,) * len(parts), epoch_size=None, endless=False, seed=seed, by_rank=None)

    def open(self, context: Context, state: State) -> Chunks:
        return super().open(context, state) if self.cycles else self._one_after_another(context, state)

    def _one_after_another(self, context: Context, state: State) -> Chunks:
        first, part_state = (state["part"], state["upstream"]) if state else (0, None)
        read = {dataset: BufferState(*buffer) for dataset, *buffer in (state["read"] if state else ())}
        for number, (part, part_context) in list(enumerate(self._part_contexts(context)))[first:]:
            last_state: Callable[[], ChainState] | None = None
            # A part's random numbers are those that it has alone.
            shift = context.dataset_shift + part_context.dataset - context.dataset
            with closing(context.running.branch()) as running:
                for chunk in part.open(replace(part_context, running=running, dataset_shift=shift), part_state):
                    last_state = partial(chunk.state_after, chunk.size)
                    yield chunk._replace(state_after=partial(_state_in_part, chunk.state_after, number, read))
            read, part_state = read | (last_state().buffer_state if last_state else {}), None

    def state_at(self, context: Context, count: int) -> State:
        if self.cycles:
            return super().state_at(context, count)
        for number, (part, part_context) in enumerate(self._part_contexts(context)):
            if count <= (length := part.reader_length(part_context)):
                return {"part": number, "upstream": part.state_at(part_context, count), "read": []}
            count -= length
        return {"part": len(self.parts), "upstream": None, "read": []}

    def setting(self) -> dict[str, Any]:
        return super().setting() | {"concatenated": True}

    @property
    def varies_by_epoch(self) -> bool:
        return self.cycles or any(part.varies_by_epoch for part in self.parts)

    def in_step(self, reordered: bool) -> bool:
        return super().in_step(reordered) if self.cycles else all(part.in_step for part in self.parts)


def _state_in_part(part_after: StateAfter, number: int, earlier: dict[int, BufferState], count: int) -> ChainState:
    part = part_after(count)
    read = earlier | part.buffer_state
    stored = [[dataset, *buffer] for dataset, buffer in read.items()]
    return ChainState({"part": number, "upstream": part.state, "read": stored}, read, part.held)
