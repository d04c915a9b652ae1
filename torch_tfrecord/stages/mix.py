"""The first stage of a mix: each item comes from one of several endless chains, by weight.

The parts of a mix share batches, so they must agree in the dtype and the pad of each key.

The open parts of a mix, from which items are taken in a chosen order.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import quote
from torch_tfrecord.order.assignment import Assignment
from torch_tfrecord.order.hashing import MIX, derive, hashes
from torch_tfrecord.order.resizing import BufferState
from torch_tfrecord.padding import ZEROS, Padding, common_rule, with_pads
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import Context, NothingKept
from torch_tfrecord.stages.chunk import ChainState, Chunk, Chunks, Recutter, State, StateAfter, joined
from torch_tfrecord.stages.fair_start import Search
from torch_tfrecord.stages.read import Read
from torch_tfrecord.tensors.sample import padding_of

# Python's numbers have no width, so they agree with any of these.
_WIDTHS = {"int": ("int", "uint"), "float": ("float", "bfloat")}


def require_same_dtypes(parts: Iterable[Mapping[str, str]]) -> None:
    seen: dict[str, set[str]] = {}
    for dtypes in parts:
        for name, dtype in dtypes.items():
            for other in seen.setdefault(name, set()):
                if not _agree(dtype, other) and not _agree(other, dtype):
                    cause = f"The mixed datasets give {quote(name)} as {other} and as {dtype}, but a batch has one."
                    raise ValueError(f"{cause} Declare one dtype, or convert it in map() before mixing.")
            seen[name].add(dtype)


def _agree(dtype: str, other: str) -> bool:
    return dtype == other or other.startswith(_WIDTHS.get(dtype, ()))


def require_same_pads(parts: Iterable[Mapping[str, Any]]) -> None:
    """Each part has a rule, or None, for each of its keys."""
    seen: dict[str, Any] = {}
    for rules in parts:
        for name, rule in rules.items():
            if seen.setdefault(name, (rule or ZEROS).effect) != (rule or ZEROS).effect:
                cause = f"The mixed datasets pad {quote(str(name))} differently, and a batch can have only one pad."
                raise ValueError(f"{cause} Give them all the same spec and pad= for it.")


def require_alike_items(context: Context, firsts: Sequence[Chunk]) -> None:
    """`firsts` has one item of each part. They show what functions make, which nobody knows when the mix is made."""
    items = [item for chunk in firsts for item in chunk.as_list()]
    require_same_dtypes(dict(_dtypes(item, "")) for item in items)
    dicts = [item for item in items if isinstance(item, Mapping)]
    paddings = [with_pads(padding_of([item]), context.pad) for item in dicts]
    require_same_pads({name: rules.get(name) for name in item} for item, rules in zip(dicts, paddings, strict=True))
    if context.try_joining:
        context.try_joining(list(firsts))


def _dtypes(value: Any, name: str) -> Iterator[tuple[str, str]]:
    """The name and dtype of each tensor, number and text in an item. What is empty may have any dtype by chance."""
    if isinstance(value, Mapping | tuple):
        for key in value if isinstance(value, Mapping) else range(len(value)):
            yield from _dtypes(value[key], f"{name}/{key}" if name else str(key))
    elif isinstance(value, list):
        yield from _dtypes(value[0], name) if value else ()
    elif isinstance(value, bool | int | float | bytes | str) and not isinstance(value, np.number):
        yield name or "the item", type(value).__name__.rstrip("_")
    elif isinstance(value, torch.Tensor) and value.numel():
        yield name or "the item", str(value.dtype).removeprefix("torch.")
    elif isinstance(value, np.ndarray | np.generic) and value.size and value.dtype.kind in "biufc":
        yield name or "the item", value.dtype.name


_ALL_GIVEN = BufferState(2**47)


class Parts:
    """`datasets` has the numbers of each part's datasets. Only the parts that are `drawn_from` count for sweeps."""

    def __init__(
        self, chunks: Sequence[Chunks], states: Sequence[State], datasets: Sequence[range], drawn_from: Sequence[bool]
    ) -> None:
        self._parts = list(map(Recutter, chunks))
        self._sweeps = [0.0 if used else np.inf for used in drawn_from]
        self._places: list[StateAfter] = []
        for part, state, numbers in zip(self._parts, states, datasets, strict=True):
            if state and part.available():  # what a part holds is known only once it is open
                self._places.append(part.rest().position)
            else:
                self._places.append(
                    partial(_fixed, ChainState(state, dict.fromkeys(numbers, _ALL_GIVEN) if state else {}))
                )

    def firsts(self, numbers: Sequence[int]) -> list[Chunk]:
        """The next item of each of these parts that has one, without taking it."""
        firsts = []
        for number in numbers:
            try:
                if self._parts[number].available():
                    firsts.append(self._parts[number].rest().cut(0, 1))
            except NothingKept as error:  # the mix may do without this part, so that comes in its turn
                self._parts[number] = Recutter(_failing(error))
        return firsts

    def take(self, choices: Array) -> Chunk | None:
        """An item of each of the first few chosen parts, or None if the very first has ended.

        The state of its positions is `{"parts": [...]}`.
        """
        chosen = choices[: self._count_in_hand(choices)]
        taken, before = {}, self._places.copy()
        for number, count in enumerate(np.bincount(chosen).tolist()):
            if chunk := self._parts[number].take(count):
                taken[number], self._sweeps[number] = chunk, chunk.sweeps
                self._places[number] = partial(_ended, chunk.position, chunk.size)
        if not taken:
            return None
        position = partial(_state_of_parts, chosen, before, {number: chunk.position for number, chunk in taken.items()})
        mixed = joined(list(taken.values()))._replace(position=position, sweeps=min(self._sweeps))
        return mixed.take(np.argsort(np.argsort(chosen, kind="stable")), position) if len(taken) > 1 else mixed

    def _count_in_hand(self, choices: Array) -> int:
        """How many choices can be met by drawing for the first alone, so that nothing is drawn before its time."""
        self._parts[choices[0]].available()
        left = [part.in_hand for part in self._parts]
        for count, number in enumerate(choices.data):
            if not left[number]:
                return count
            left[number] -= 1
        return len(choices)


def _failing(error: Exception) -> Chunks:
    yield from ()
    raise error


def _fixed(position: ChainState, count: int) -> ChainState:
    return position


def _ended(position: StateAfter, size: int, count: int) -> ChainState:
    return position(size)


def _state_of_parts(chosen: Array, before: list[StateAfter], taken: dict[int, StateAfter], count: int) -> ChainState:
    counts = np.bincount(chosen[:count], minlength=len(before)).tolist()
    parts = [taken[number](own) if own else before[number](0) for number, own in enumerate(counts)]
    buffer_state = {dataset: steps for part in parts for dataset, steps in part.buffer_state.items()}
    held = tuple(one for part in parts for one in part.held)
    return ChainState({"parts": [part.state for part in parts]}, buffer_state, held)


if TYPE_CHECKING:
    from torch_tfrecord.stages.pipeline import Pipeline

_STEPS_AT_ONCE = 1024


class _Cycle(NamedTuple):
    """A pass of the whole mix, for the buffers that follow it. It lasts until every part has begun another pass."""

    number: int
    behind: tuple[int, ...]  # the parts that have not


@dataclass(frozen=True)
class Mix:
    pipelines: tuple[Pipeline, ...]  # as they were given
    weights: tuple[float, ...]
    epoch_size: int | None  # in samples, where the chains make batches of a set size
    endless: bool
    seed: int
    by_rank: bool | None  # as it was given

    keeps_columns = False
    how_to_count = "The number of items in the mix is not known."

    @cached_property
    def parts(self) -> list[Pipeline]:
        return self._cycled_parts()

    def _cycled_parts(self) -> list[Pipeline]:
        seeds = (derive(MIX, self.seed, number, one.head.seed) >> 1 for number, one in enumerate(self.pipelines))
        return [one.cycled(seed) for one, seed in zip(self.pipelines, seeds, strict=True)]

    @property
    def reads(self) -> tuple[Read, ...]:
        return tuple(read for part in self.parts for read in part.head.reads)

    @property
    def threads(self) -> int:
        return max(one.head.threads for one in self.pipelines)

    @property
    def batched(self) -> bool:
        return self.pipelines[0].batched

    @property
    def item_size(self) -> int:
        return self.pipelines[0].item_size

    @property
    def padding(self) -> Padding:
        paddings = [pipeline.padding for pipeline in self.pipelines]
        names = dict.fromkeys(name for padding in paddings for name in padding)
        return {name: common_rule([padding[name] for padding in paddings if name in padding]) for name in names}

    @property
    def total(self) -> int | None:
        return None if self.epoch_size is None else -(-self.epoch_size // self.item_size)

    @property
    def cycles(self) -> bool:
        """Whether its parts have no end."""
        return True

    @property
    def draws_by_rank(self) -> bool:
        """Batches may have different features, which all ranks must then have at the same step."""
        return not self.batched if self.by_rank is None else self.by_rank

    @property
    def in_step(self) -> bool:
        return not self.draws_by_rank and all(part.in_step for part in self.parts)

    def setting(self) -> dict[str, Any]:
        own = {"seed": self.seed, "epoch_size": self.epoch_size, "weights": list(self.weights)}
        return own | {"by_rank": self.draws_by_rank, "datasets": [part.setting() for part in self.parts]}

    def sized(self, size: int, uneven: bool) -> Mix:
        return replace(self, epoch_size=size * self.item_size, endless=False)

    def cycled(self, seed: int, reordered: bool) -> Mix:
        return replace(self, epoch_size=None, endless=True, seed=seed)

    def shuffled(self) -> Mix:
        return replace(self, pipelines=tuple(replace(one, head=one.head.shuffled()) for one in self.pipelines))

    def assignments(self, context: Context) -> list[Assignment]:
        return [assignment for part, own in self._contexts(context) for assignment in part.assignments(own)]

    def search(self, context: Context) -> Search:
        """As far as the part allows that has the fewest places to start at, among those that have any."""
        searches = [part.head.search(own) for part, own in self._contexts(context) if self.cycles]
        return min((search for search in searches if search.attempts > 1), default=Search())

    def _separates_passes(self, context: Context) -> bool:
        """Ranks that draw alike would no longer be alike after a buffer that drains at other steps on each."""
        return self.cycles and (self.draws_by_rank or context.reader_id.world_size == 1)

    def _datasets(self, context: Context) -> list[range]:
        """The numbers of each part's datasets."""
        edges = itertools.accumulate((len(part.head.reads) for part in self.parts), initial=context.dataset)
        return list(itertools.starmap(range, itertools.pairwise(edges)))

    def _contexts(self, context: Context) -> list[tuple[Pipeline, Context]]:
        contexts = []
        for part, weight, datasets in zip(self.parts, self.weights, self._datasets(context), strict=True):
            each_epoch = int((self.epoch_size or 0) * weight / context.reader_id.readers)
            head_start = context.epoch.iteration * each_epoch + int(context.head_start * weight)
            own = replace(context, dataset=datasets.start, batch_size=part.batch_size, collated=False)
            demand = context.demand.through(weight * part.least_inputs, part.keeps_count)
            contexts.append((part, replace(own, head_start=head_start, demand=demand)))
        return contexts

    def _epoch_of_draws(self, context: Context) -> int:
        if context.reader_id.world_size == 1:
            return context.epoch.iteration
        return context.epoch.assignment if self.draws_by_rank else context.epoch.agreed_iteration

    def _key(self, context: Context) -> int:
        key = derive(MIX, self.seed, self._epoch_of_draws(context), context.reader_id.worker)
        if self.draws_by_rank and context.reader_id.world_size > 1:
            key = derive(key, context.epoch.iteration, context.reader_id.rank)
        return derive(key, context.earlier_layouts.changes) if context.earlier_layouts else key

    def _open_parts(self, context: Context, state: State) -> Parts:
        states = state["parts"] if state else [None] * len(self.pipelines)
        chunks = [part.open(own, inner) for (part, own), inner in zip(self._contexts(context), states, strict=True)]
        drawn_from = [weight > 0 or not any(self.weights) for weight in self.weights]
        parts = Parts(chunks, states, self._datasets(context), drawn_from)
        if not self.batched and sum(drawn_from) > 1:  # now, since a rare part's turn may be hours away
            require_alike_items(context, parts.firsts(np.flatnonzero(drawn_from).tolist()))
        return parts

    def _choices(self, key: int, step: int) -> Array:
        points = (hashes(key, np.arange(step, step + _STEPS_AT_ONCE)) >> np.uint64(11)) / 2**53
        edges = np.cumsum(self.weights)
        return np.searchsorted(edges / edges[-1], points, "right")

    def open(self, context: Context, state: State) -> Chunks:
        stored = state or {}
        context, step = replace(context, attempt=stored.get("attempt", context.attempt)), stored.get("step", 0)
        parts, key = self._open_parts(context, state), self._key(context)
        drawn_from = tuple(np.flatnonzero(self.weights).tolist()) if self._separates_passes(context) else ()
        cycle = _Cycle(*stored.get("cycle", (0, drawn_from)))
        while True:
            choices = self._choices(key, step)
            while len(choices):
                chunk = parts.take(choices)
                assert chunk  # the parts have no end
                cycles = _cycles(cycle, drawn_from, choices[: chunk.size], chunk.origins[:, origins.CYCLE].tolist())
                table = origins.in_cycles(chunk.origins, [one.number for one in cycles[1:]])
                yield chunk._replace(
                    origins=table, position=partial(_after, chunk.position, step, context.attempt, cycles)
                )
                step, choices, cycle = step + chunk.size, choices[chunk.size :], cycles[-1]


def _cycles(cycle: _Cycle, parts: tuple[int, ...], chosen: Array, passes: list[int]) -> list[_Cycle]:
    """The cycle before some items of the `chosen` parts, and after each."""
    if max(passes) <= cycle.number:
        return [cycle] * (len(chosen) + 1)
    cycles = [cycle]
    for part, own in zip(chosen.tolist(), passes, strict=True):
        if own > cycle.number and part in cycle.behind:
            behind = tuple(other for other in cycle.behind if other != part)
            cycle = _Cycle(cycle.number, behind) if behind else _Cycle(own, parts)
        cycles.append(cycle)
    return cycles


def _after(position: StateAfter, step: int, attempt: int, cycles: list[_Cycle], count: int) -> ChainState:
    return position(count).with_state(step=step + count, attempt=attempt, cycle=list(cycles[count]))
