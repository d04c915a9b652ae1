"""`Mix`, the head of a mix with weights: each item comes from one of several endless pipelines, chosen at random.

Those pipelines are the mix's parts. `OpenParts` takes items from them in a given order, for `EvenMix` too. Their items
share batches, so the functions at the end check that they agree in the dtype and the pad of each key.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import quote
from torch_tfrecord.features import Feature, Features
from torch_tfrecord.order.assignment import Assignment
from torch_tfrecord.order.hashing import MIX, as_fractions, derive, hashes
from torch_tfrecord.order.resizing import BufferState
from torch_tfrecord.padding import PAD_WITH_ZEROS, Padding, common_rule, with_pads
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import Context, Head, NothingKept, Stage, StartSearch
from torch_tfrecord.stages.chunk import ChainState, Chunk, Chunks, ItemQueue, State, StateAfter, joined
from torch_tfrecord.stages.pipeline import Pipeline
from torch_tfrecord.stages.read import Read
from torch_tfrecord.tensors.sample import padding_of

_CHOICES_AT_ONCE, _COUNTED_AT_ONCE = 1024, 2**16
_ALL_READ = BufferState(2**47)  # more steps than any dataset has
# Python's numbers have no width, so they agree with any dtype whose name starts like these.
_WIDTHS = {"int": ("int", "uint"), "float": ("float", "bfloat")}


class _MixPass(NamedTuple):
    """A pass of the whole mix, after which later buffers drain. It lasts until every part has begun another pass."""

    number: int
    behind: tuple[int, ...]  # the parts that have not yet begun one


@dataclass(frozen=True)
class Mix(Head):
    """Chooses a part for each item by a hash of its step. `Head` explains the members that have no docstring here.

    Its state has the states of the "parts", the "step", the "attempt" of `FairStart`, and a `_MixPass` as "cycle".
    """

    pipelines: tuple[Pipeline, ...]  # as the user gave them
    weights: tuple[float, ...]  # which add up to 1
    epoch_size: int | None  # in samples, even where the parts make batches of a set size
    endless: bool
    seed: int
    by_rank: bool | None  # as the user gave it

    gives_records = False
    how_to_count = "The number of items in the mix is not known."

    @cached_property
    def parts(self) -> list[Pipeline]:
        """The pipelines as they are read. If the mix cycles, each is made endless and gets a seed of its own."""
        if not self.cycles:
            return list(self.pipelines)
        return [
            pipeline.cycled(derive(MIX, self.seed, number, pipeline.head.seed) >> 1)
            for number, pipeline in enumerate(self.pipelines)
        ]

    @property
    def draws_by_rank(self) -> bool:
        """Whether each rank chooses its parts for itself.

        That is not the default for batches. They may have different features, which all ranks must have at one step.
        """
        return not self.batched if self.by_rank is None else self.by_rank

    def open(self, context: Context, state: State) -> Chunks:
        stored = state or {}
        step, attempt = stored.get("step", 0), stored.get("attempt", context.hints.attempt)
        context = context.with_hints(attempt=attempt)
        parts, key = self._open_parts(context, state), self._key(context)
        watched = tuple(np.flatnonzero(self.weights).tolist()) if self._separates_passes(context) else ()
        current = _MixPass(*stored.get("cycle", (0, watched)))
        while True:
            choices = self._choices(key, step)
            while len(choices):
                chunk = parts.take(choices)
                assert chunk  # the parts have no end
                chosen, choices = choices[: chunk.size], choices[chunk.size :]
                passes = _mix_passes(current, watched, chosen, chunk.origins[:, origins.DRAIN_PASS].tolist())
                yield chunk._replace(
                    origins=origins.with_drain_passes(chunk.origins, [later.number for later in passes[1:]]),
                    state_after=partial(_state_after, chunk.state_after, step, attempt, passes),
                )
                step, current = step + chunk.size, passes[-1]

    def is_seekable(self, reordered: bool) -> bool:
        return not (reordered and self.cycles) and all(part.is_seekable for part in self.parts)

    def state_at(self, context: Context, count: int) -> State:
        """The mix's pass is left out. Only a later stage that reorders would need it."""
        key, taken = self._key(context), np.zeros(len(self.parts), np.int64)
        for step in range(0, count, _COUNTED_AT_ONCE):
            taken += np.bincount(self._choices(key, step, min(_COUNTED_AT_ONCE, count - step)), minlength=len(taken))
        return {"parts": self._part_states_at(context, taken.tolist()), "step": count}

    def _part_states_at(self, context: Context, counts: list[int]) -> list[State]:
        pairs = zip(self._part_contexts(context), counts, strict=True)
        return [part.state_at(part_context, count) for (part, part_context), count in pairs]

    def _open_parts(self, context: Context, state: State) -> OpenParts:
        states = state["parts"] if state else [None] * len(self.pipelines)
        chunks = [
            part.open(part_context, part_state)
            for (part, part_context), part_state in zip(self._part_contexts(context), states, strict=True)
        ]
        in_use = [weight > 0 or not any(self.weights) for weight in self.weights]
        is_plain = [part.only_reads for part in self.parts]
        parts = OpenParts(chunks, states, self._dataset_numbers(context), in_use, is_plain)
        if not self.batched and sum(in_use) > 1:  # check at once, since a rare part's turn may be hours away
            _require_alike_items(context, parts.first_items(np.flatnonzero(in_use).tolist()))
        return parts

    def _choices(self, key: int, step: int, count: int = _CHOICES_AT_ONCE) -> Array:
        """Return the parts from which the items from `step` on come."""
        points = as_fractions(hashes(key, np.arange(step, step + count)))
        edges = np.cumsum(self.weights)
        return np.searchsorted(edges / edges[-1], points, "right")

    def _key(self, context: Context) -> int:
        key = derive(MIX, self.seed, self._epoch_of_draws(context), context.reader_id.worker)
        if self.draws_by_rank and context.reader_id.world_size > 1:
            key = derive(key, context.epoch.iteration, context.reader_id.rank)
        return derive(key, context.earlier_layouts.changes) if context.earlier_layouts else key

    def _epoch_of_draws(self, context: Context) -> int:
        """Return the epoch number that goes into the key. With several ranks, it is one that they all agree on."""
        if context.reader_id.world_size == 1:
            return context.epoch.iteration
        return context.epoch.assignment if self.draws_by_rank else context.epoch.agreed_iteration

    def _separates_passes(self, context: Context) -> bool:
        """Whether later buffers drain after each pass of the mix.

        They do not where ranks must choose alike: each rank's would drain at other steps, and the ranks would differ.
        """
        return self.cycles and (self.draws_by_rank or context.reader_id.world_size == 1)

    def _dataset_numbers(self, context: Context) -> list[range]:
        edges = itertools.accumulate((len(part.head.reads) for part in self.parts), initial=context.dataset)
        return list(itertools.starmap(range, itertools.pairwise(edges)))

    def _part_contexts(self, context: Context) -> list[tuple[Pipeline, Context]]:
        """Return each part with its context, which says how much of the part this and earlier epochs take."""
        pairs = []
        for part, weight, datasets in zip(self.parts, self.weights, self._dataset_numbers(context), strict=True):
            each_epoch = int((self.epoch_size or 0) * weight / context.reader_id.readers)
            part_context = replace(
                context,
                dataset=datasets.start,
                batch_size=part.batch_size,
                collated=False,
                already_read=context.epoch.iteration * each_epoch + int(context.already_read * weight),
                demand=context.demand.through(weight * part.least_inputs, part.keeps_count),
            )
            pairs.append((part, part_context))
        return pairs

    def setting(self) -> dict[str, Any]:
        setting = {"seed": self.seed, "epoch_size": self.epoch_size, "weights": list(self.weights)}
        return setting | {"by_rank": self.draws_by_rank, "datasets": [part.setting() for part in self.parts]}

    @property
    def reads(self) -> tuple[Read, ...]:
        return tuple(read for part in self.parts for read in part.head.reads)

    @property
    def unchanged_reads(self) -> tuple[Read, ...]:
        return tuple(read for pipeline in self.pipelines for read in pipeline.unchanged_reads)

    def assignments(self, context: Context) -> list[Assignment]:
        pairs = self._part_contexts(context)
        return [assignment for part, part_context in pairs for assignment in part.assignments(part_context)]

    def start_search(self, context: Context) -> StartSearch:
        """All parts move at once, so the limit is that of the part with the fewest places, of those that can move."""
        pairs = self._part_contexts(context) if self.cycles else []
        searches = [part.head.start_search(part_context) for part, part_context in pairs]
        return min((search for search in searches if search.attempts > 1), default=StartSearch())

    @property
    def threads(self) -> int:
        return max(pipeline.head.threads or 0 for pipeline in self.pipelines)

    @property
    def features(self) -> Features:
        first, *others = (pipeline.features for pipeline in self.pipelines)
        return {name: spec for name, spec in first.items() if all(_same(spec, other.get(name)) for other in others)}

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
    def inner_stages(self) -> tuple[Stage, ...]:
        return tuple(stage for pipeline in self.pipelines for stage in pipeline.all_stages)

    @property
    def shuffles(self) -> bool:
        return all(part.shuffles for part in self.parts)

    @property
    def varies_by_epoch(self) -> bool:
        return True

    def in_step(self, reordered: bool) -> bool:
        return not self.draws_by_rank and all(part.in_step for part in self.parts)

    @property
    def total(self) -> int | None:
        return None if self.epoch_size is None else -(-self.epoch_size // self.item_size)

    @property
    def cycles(self) -> bool:
        return True

    def repeat_cause(self) -> tuple[str, str] | None:
        return ("a mix with weights or a size", "Leave out the weights and the size") if self.cycles else None

    def require_chosen_remainder(self, world_size: int) -> None:
        """Nothing is refused, since whoever gives a mix weights or a size has asked for repeats."""

    def sized(self, size: int, uneven: bool) -> Mix:
        return replace(self, epoch_size=size * self.item_size, endless=False)

    def cycled(self, seed: int, reordered: bool) -> Mix:
        return replace(self, epoch_size=None, endless=True, seed=seed)

    def for_streams(self, streams: int) -> Mix:
        return replace(self, pipelines=tuple(pipeline.for_streams(streams) for pipeline in self.pipelines))

    def shuffled(self) -> Mix:
        pipelines = tuple(replace(pipeline, head=pipeline.head.shuffled()) for pipeline in self.pipelines)
        return replace(self, pipelines=pipelines)


def _same(spec: Feature, other: Feature | None) -> bool:
    """Specs with a default of NaN are never equal, but their code is."""
    return other is not None and spec.code() == other.code()


def _mix_passes(current: _MixPass, watched: tuple[int, ...], chosen: Array, part_passes: list[int]) -> list[_MixPass]:
    """Return the mix's pass before some items and after each. Item i is from pass `part_passes[i]` of `chosen[i]`."""
    if max(part_passes) <= current.number:
        return [current] * (len(chosen) + 1)
    passes = [current]
    for part, part_pass in zip(chosen.tolist(), part_passes, strict=True):
        if part_pass > current.number and part in current.behind:
            behind = tuple(other for other in current.behind if other != part)
            current = _MixPass(current.number, behind) if behind else _MixPass(part_pass, watched)
        passes.append(current)
    return passes


def _state_after(parts_after: StateAfter, step: int, attempt: int, passes: list[_MixPass], count: int) -> ChainState:
    return parts_after(count).with_state(step=step + count, attempt=attempt, cycle=list(passes[count]))


class OpenParts:
    """The open parts of a mix, from which items are taken in a given order.

    Each argument has an entry for each part: its chunks, the state that it was opened at, the numbers of its datasets,
    whether it will ever be chosen, and whether it is a dataset with no stages.
    """

    def __init__(
        self,
        chunks: Sequence[Chunks],
        states: Sequence[State],
        datasets: Sequence[range],
        in_use: Sequence[bool],
        is_plain: Sequence[bool],
    ) -> None:
        self._is_plain, self._begun = is_plain, set[int]()
        self._parts = [ItemQueue(part) for part in chunks]
        self._full_passes = [0.0 if used else np.inf for used in in_use]
        self._state_now: list[Callable[[], ChainState]] = []  # where each part stands before its next item
        for part, state, numbers in zip(self._parts, states, datasets, strict=True):
            if state and part.available():  # only a chunk can say which items the stages of a resumed part hold
                self._state_now.append(partial(part.rest().state_after, 0))
            else:  # the part is at its start, or was resumed at its end
                self._state_now.append(partial(ChainState, state, dict.fromkeys(numbers, _ALL_READ) if state else {}))

    def first_items(self, numbers: Sequence[int]) -> list[Chunk]:
        """Return the next item of each of these parts that has one, without taking it."""
        firsts = []
        for number in numbers:
            try:
                if self._parts[number].available():
                    firsts.append(self._parts[number].rest().cut(0, 1))
            except NothingKept as error:  # the mix may do without this part, so the error waits for the part's turn
                self._parts[number] = ItemQueue(_raising(error))
        return firsts

    def take(self, choices: Array) -> Chunk | None:
        """Take item i from part `choices[i]`, for as many choices as are at hand. None if the first's part has ended.

        The states of the chunk are `{"parts": [...]}`.
        """
        chosen = choices[: self._count_in_hand(choices)]
        taken, before = {}, self._state_now.copy()
        for number, count in enumerate(np.bincount(chosen).tolist()):
            if chunk := self._parts[number].take(count):
                self._begun.add(number)
                taken[number], self._full_passes[number] = chunk, chunk.full_passes
                self._state_now[number] = partial(chunk.state_after, chunk.size)
        if not taken:
            return None
        parts_after = {number: chunk.state_after for number, chunk in taken.items()}
        state_after = partial(_state_of_parts, chosen, before, parts_after)
        by_part = joined(list(taken.values()))._replace(state_after=state_after, full_passes=min(self._full_passes))
        if len(taken) == 1:
            return by_part
        return by_part.take(np.argsort(np.argsort(chosen, kind="stable")), state_after)

    def _count_in_hand(self, choices: Array) -> int:
        """Return how many choices can be met if only the first may fetch a chunk, so that no part runs too early.

        A plain dataset that has begun may fetch one more. Of many, one would otherwise run out every few items.
        """
        self._parts[choices[0]].available()
        left = [part.in_hand for part in self._parts]
        may_fetch = {number for number in self._begun if self._is_plain[number]}
        for count, number in enumerate(choices.data):
            if not left[number] and number in may_fetch:
                may_fetch.remove(number)
                left[number] = self._parts[number].look_ahead()
            if not left[number]:
                return count
            left[number] -= 1
        return len(choices)


def _raising(error: Exception) -> Chunks:
    yield from ()
    raise error


def _state_of_parts(
    chosen: Array, before: list[Callable[[], ChainState]], parts_after: dict[int, StateAfter], count: int
) -> ChainState:
    counts = np.bincount(chosen[:count], minlength=len(before)).tolist()
    parts = [parts_after[number](taken) if taken else before[number]() for number, taken in enumerate(counts)]
    buffer_state = {dataset: steps for part in parts for dataset, steps in part.buffer_state.items()}
    held = tuple(items for part in parts for items in part.held)
    return ChainState({"parts": [part.state for part in parts]}, buffer_state, held)


def require_same_dtypes(parts: Iterable[Mapping[str, str]]) -> None:
    """Refuse parts that give one key different dtypes. Each part comes as the name of a dtype for each of its keys."""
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
    """Refuse parts that pad one key differently. Each part comes as a `PadRule` or None for each of its keys."""
    seen: dict[str, Any] = {}
    for rules in parts:
        for name, rule in rules.items():
            if seen.setdefault(name, (rule or PAD_WITH_ZEROS).effect) != (rule or PAD_WITH_ZEROS).effect:
                cause = f"The mixed datasets pad {quote(str(name))} differently, and a batch can have only one pad."
                raise ValueError(f"{cause} Give them all the same spec and pad= for it.")


def _require_alike_items(context: Context, firsts: Sequence[Chunk]) -> None:
    """Check the first item of each part. What the parts' functions make cannot be known when the mix is made."""
    items = [item for chunk in firsts for item in chunk.as_list()]
    require_same_dtypes(dict(_dtypes(item, "")) for item in items)
    dicts = [item for item in items if isinstance(item, Mapping)]
    paddings = [with_pads(padding_of([item]), context.hints.pad) for item in dicts]
    require_same_pads({name: rules.get(name) for name in item} for item, rules in zip(dicts, paddings, strict=True))
    if context.hints.try_joining:
        context.hints.try_joining(list(firsts))


def _dtypes(value: Any, name: str) -> Iterator[tuple[str, str]]:
    """Yield the name and dtype of each tensor, number and text in an item. An empty array's dtype says nothing."""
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
