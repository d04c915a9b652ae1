"""The first stage of a mix: each item comes from one of several endless chains, by weight."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.order.assignment import Deal
from torch_tfrecord.order.hashing import MIX, derive, hashes
from torch_tfrecord.padding import Padding, common_rule
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.alike import require_alike_items
from torch_tfrecord.stages.chunk import Chunks, Position, Positions, State
from torch_tfrecord.stages.job import Job
from torch_tfrecord.stages.parts import Parts
from torch_tfrecord.stages.read import Read
from torch_tfrecord.stages.start import Search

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

    def deals(self, job: Job) -> list[Deal]:
        return [deal for part, own in self._jobs(job) for deal in part.deals(own)]

    def search(self, job: Job) -> Search:
        """As far as the part allows that has the fewest places to start at, among those that have any."""
        searches = [part.head.search(own) for part, own in self._jobs(job) if self.cycles]
        return min((search for search in searches if search.attempts > 1), default=Search())

    def _separates_passes(self, job: Job) -> bool:
        """Ranks that draw alike would no longer be alike after a buffer that drains at other steps on each."""
        return self.cycles and (self.draws_by_rank or job.seat.world_size == 1)

    def _datasets(self, job: Job) -> list[range]:
        """The numbers of each part's datasets."""
        edges = itertools.accumulate((len(part.head.reads) for part in self.parts), initial=job.dataset)
        return list(itertools.starmap(range, itertools.pairwise(edges)))

    def _jobs(self, job: Job) -> list[tuple[Pipeline, Job]]:
        jobs = []
        for part, weight, datasets in zip(self.parts, self.weights, self._datasets(job), strict=True):
            each_epoch = int((self.epoch_size or 0) * weight / job.seat.readers)
            head_start = job.epoch.lap * each_epoch + int(job.head_start * weight)
            own = replace(job, dataset=datasets.start, batch_size=part.batch_size, collated=False)
            demand = job.demand.through(weight * part.least_inputs, part.keeps_count)
            jobs.append((part, replace(own, head_start=head_start, demand=demand)))
        return jobs

    def _epoch_of_draws(self, job: Job) -> int:
        if job.seat.world_size == 1:
            return job.epoch.lap
        return job.epoch.deal if self.draws_by_rank else job.epoch.agreed_lap

    def _key(self, job: Job) -> int:
        key = derive(MIX, self.seed, self._epoch_of_draws(job), job.seat.worker)
        if self.draws_by_rank and job.seat.world_size > 1:
            key = derive(key, job.epoch.lap, job.seat.rank)
        return derive(key, job.past.changes) if job.past else key

    def _open_parts(self, job: Job, state: State) -> Parts:
        states = state["parts"] if state else [None] * len(self.pipelines)
        chunks = [part.open(own, inner) for (part, own), inner in zip(self._jobs(job), states, strict=True)]
        drawn_from = [weight > 0 or not any(self.weights) for weight in self.weights]
        parts = Parts(chunks, states, self._datasets(job), drawn_from)
        if not self.batched and sum(drawn_from) > 1:  # now, since a rare part's turn may be hours away
            require_alike_items(job, parts.firsts(np.flatnonzero(drawn_from).tolist()))
        return parts

    def _choices(self, key: int, step: int) -> Array:
        points = (hashes(key, np.arange(step, step + _STEPS_AT_ONCE)) >> np.uint64(11)) / 2**53
        edges = np.cumsum(self.weights)
        return np.searchsorted(edges / edges[-1], points, "right")

    def open(self, job: Job, state: State) -> Chunks:
        stored = state or {}
        job, step = replace(job, attempt=stored.get("attempt", job.attempt)), stored.get("step", 0)
        parts, key = self._open_parts(job, state), self._key(job)
        drawn_from = tuple(np.flatnonzero(self.weights).tolist()) if self._separates_passes(job) else ()
        cycle = _Cycle(*stored.get("cycle", (0, drawn_from)))
        while True:
            choices = self._choices(key, step)
            while len(choices):
                chunk = parts.take(choices)
                assert chunk  # the parts have no end
                cycles = _cycles(cycle, drawn_from, choices[: chunk.size], chunk.origins[:, origins.CYCLE].tolist())
                table = origins.in_cycles(chunk.origins, [one.number for one in cycles[1:]])
                yield chunk._replace(origins=table, position=partial(_after, chunk.position, step, job.attempt, cycles))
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


def _after(position: Positions, step: int, attempt: int, cycles: list[_Cycle], count: int) -> Position:
    return position(count).with_state(step=step + count, attempt=attempt, cycle=list(cycles[count]))
