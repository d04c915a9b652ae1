"""The first stage of a mix: each item comes from one of several endless chains, by weight."""

from __future__ import annotations

import itertools
import warnings
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.order.deal import Deal
from torch_tfrecord.order.hashing import MIX, derive, hashes
from torch_tfrecord.stages.chunk import Chunks, Position, Positions, Recutter, State, joined
from torch_tfrecord.stages.job import Job
from torch_tfrecord.stages.read import Read

if TYPE_CHECKING:
    from torch_tfrecord.stages.pipeline import Pipeline

_STEPS_AT_ONCE = 1024


@dataclass(frozen=True)
class Mix:
    pipelines: tuple[Pipeline, ...]  # as they were given
    weights: tuple[float, ...]
    epoch_size: int | None  # in samples, where the chains make batches of a set size
    endless: bool
    seed: int
    by_rank: bool | None

    keeps_columns = False
    how_to_count = "The number of items in the mix is not known."

    @cached_property
    def parts(self) -> list[Pipeline]:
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
    def total(self) -> int | None:
        return None if self.epoch_size is None else -(-self.epoch_size // self.item_size)

    @property
    def in_step(self) -> bool:
        return not self.by_rank and all(part.in_step for part in self.parts)

    def warn_of_shared_draws(self, world_size: int) -> None:
        if self.by_rank is None and world_size > 1 and not self.batched and np.count_nonzero(self.weights) > 1:
            cause = "All ranks of this mix draw from the same dataset at each step, so a global batch is ill mixed."
            warnings.warn(f"{cause} Pass by_rank=True, or by_rank=False if that is meant.", stacklevel=2)

    def setting(self) -> dict[str, Any]:
        own = {"seed": self.seed, "epoch_size": self.epoch_size, "weights": list(self.weights)}
        return own | {"by_rank": bool(self.by_rank), "datasets": [part.setting() for part in self.parts]}

    def sized(self, size: int, uneven: bool) -> Mix:
        return replace(self, epoch_size=size * self.item_size, endless=False)

    def cycled(self, seed: int) -> Mix:
        return replace(self, epoch_size=None, endless=True, seed=seed)

    def deals(self, job: Job) -> list[Deal]:
        return [deal for part, own in self._jobs(job) for deal in part.head.deals(own)]

    def _jobs(self, job: Job) -> list[tuple[Pipeline, Job]]:
        jobs, dataset = [], job.dataset
        for part, weight in zip(self.parts, self.weights, strict=True):
            each_epoch = int((self.epoch_size or 0) * weight / job.seat.readers)
            head_start = job.epoch.lap * each_epoch + int(job.head_start * weight)
            own = replace(job, dataset=dataset, head_start=head_start, batch_size=part.batch_size, collated=False)
            jobs.append((part, own))
            dataset += len(part.head.reads)
        return jobs

    def _choices(self, job: Job, step: int) -> Array:
        seat = job.seat
        # Ranks may have counted different laps, but they agree on the deal.
        key = derive(MIX, self.seed, job.epoch.lap if seat.world_size == 1 else job.epoch.deal, seat.worker)
        if self.by_rank and seat.world_size > 1:
            key = derive(key, job.epoch.lap, seat.rank)
        if job.past:
            key = derive(key, job.past.changes)
        points = (hashes(key, np.arange(step, step + _STEPS_AT_ONCE)) >> np.uint64(11)) / 2**53
        edges = np.cumsum(self.weights)
        return np.searchsorted(edges / edges[-1], points, "right")

    def open(self, job: Job, state: State) -> Chunks:
        step, states = (state["step"], state["parts"]) if state else (0, [None] * len(self.pipelines))
        parts = [Recutter(part.open(own, inner)) for (part, own), inner in zip(self._jobs(job), states, strict=True)]
        # What a part holds is known only once it is open.
        places: list[Positions] = [_not_begun] * len(parts)
        for number in (number for number, inner in enumerate(states) if inner):
            parts[number].available()
            places[number] = parts[number].rest().position
        sweeps = [0.0 if weight else np.inf for weight in self.weights]
        for first in itertools.count(step, _STEPS_AT_ONCE):
            choices = self._choices(job, first)
            while len(choices):
                chosen, choices = np.split(choices, [_count_in_hand(parts, choices)])
                taken = {}
                for number, count in enumerate(np.bincount(chosen).tolist()):
                    if chunk := parts[number].take(count):
                        taken[number], places[number], sweeps[number] = chunk, chunk.position, chunk.sweeps
                position = partial(_after, step, chosen, places.copy())
                mixed = joined(list(taken.values()))._replace(position=position, sweeps=min(sweeps))
                yield mixed.take(np.argsort(np.argsort(chosen, kind="stable")), position) if len(taken) > 1 else mixed
                step += len(chosen)
                for number, chunk in taken.items():
                    places[number] = partial(_ended, chunk.position, chunk.size)


def _count_in_hand(parts: list[Recutter], choices: Array) -> int:
    """How many of the choices can be met by drawing for the first alone, so that nothing is drawn before its time."""
    parts[choices[0]].available()
    left = [part.in_hand for part in parts]
    for count, number in enumerate(choices.data):
        if not left[number]:
            return count
        left[number] -= 1
    return len(choices)


def _not_begun(count: int) -> Position:
    return Position(None, {})


def _ended(position: Positions, size: int, count: int) -> Position:
    return position(size)


def _after(step: int, chosen: Array, places: list[Positions], count: int) -> Position:
    counts = np.bincount(chosen[:count], minlength=len(places)).tolist()
    parts = [place(taken) for place, taken in zip(places, counts, strict=True)]
    drawn = {dataset: steps for part in parts for dataset, steps in part.drawn.items()}
    held = tuple(table for part in parts for table in part.held)
    return Position({"step": step + count, "parts": [part.state for part in parts]}, drawn, held)
