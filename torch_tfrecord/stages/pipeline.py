"""What a chain is made of: a dataset or a mix at the head, some stages, the quota, and more stages."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch_tfrecord.formats.source import Source
from torch_tfrecord.order.hashing import STAGE, derive
from torch_tfrecord.order.shares import Seat, Share, share_of
from torch_tfrecord.stages.background import Background
from torch_tfrecord.stages.batch import Batch
from torch_tfrecord.stages.bucket import Bucket
from torch_tfrecord.stages.chunk import Chunks, State
from torch_tfrecord.stages.job import Job
from torch_tfrecord.stages.map import Map
from torch_tfrecord.stages.mix import Mix
from torch_tfrecord.stages.quota import CYCLE, Quota
from torch_tfrecord.stages.read import Read
from torch_tfrecord.stages.stage import Stage

_SIZE_IT = "Set the epoch's size, by with_epoch_size() at the end or by epoch_size="


def _size_after(label: str) -> str:
    """The option counts what gets past `filter=`, but nothing that a chain's methods add after it."""
    return _SIZE_IT if label == "filter=" else "Set the epoch's size, by with_epoch_size() after it"


@dataclass(frozen=True)
class Pipeline:
    """The head knows the epoch's size. Stages stand `before` the quota only if that size counts their items."""

    head: Read | Mix
    before: tuple[Stage, ...] = ()
    after: tuple[Stage, ...] = ()

    @property
    def stages(self) -> tuple[Stage, ...]:
        return tuple(stage for stage in self.before + self.after if not isinstance(stage, Quota))

    def then(self, stage: Stage) -> Pipeline:
        return replace(self, after=(*self.after, stage))

    def sized(self, size: int) -> Pipeline:
        stages = self.stages
        if all(stage.keeps_count and not stage.makes_batches for stage in stages):
            return Pipeline(self.head.sized(size, False), (), stages)
        if self._remainder == "mask" and self.batched:
            raise ValueError('remainder="mask" marks samples, so call with_epoch_size() before making batches.')
        # Repeats must not overtake a reader's own items, so they join after the last stage that changes the order.
        place = max((at + 1 for at, stage in enumerate(stages) if stage.reorders), default=0)
        if isinstance(self.head, Read) and any(stage.ends_short for stage in stages[place:]):
            stages = (*stages[:place], CYCLE, *stages[place:])
        return Pipeline(self._moving_on().sized(size, True), stages, ())

    def cycled(self, seed: int) -> Pipeline:
        return Pipeline(self._moving_on().cycled(seed), (), self.stages)

    def _moving_on(self) -> Read | Mix:
        """The head, for epochs that may stop early."""
        if isinstance(self.head, Mix) or all(stage.one_for_each_record for stage in self.stages):
            return self.head
        return self.head.rotating()

    @property
    def batched(self) -> bool:
        deciding = [stage.makes_batches for stage in self.stages if stage.makes_batches or stage.ends_batches]
        return deciding[-1] if deciding else self.head.batched

    @property
    def batch_size(self) -> int:
        """How many of the items that the quota counts make one that is delivered."""
        return math.prod(stage.group for stage in self.after)

    @property
    def item_size(self) -> int:
        """How many samples a delivered item holds, where that is a set number."""
        return self._item_size_after(self.stages)

    @property
    def counted_size(self) -> int:
        """The same for an item that the quota counts."""
        return self._item_size_after(self.before)

    def _item_size_after(self, stages: tuple[Stage, ...]) -> int:
        size = self.head.item_size
        for stage in stages:
            size = 1 if stage.ends_batches else size * stage.group
        return size

    @property
    def samples(self) -> int | None:
        """How many an epoch has over all ranks, if no filter takes any away."""
        if self.head.total is None or not all(stage.one_for_each_record for stage in self.after):
            return None
        return self.head.total * self.counted_size

    @property
    def has_length(self) -> bool:
        return self.head.total is not None and not self._uneven_stage()

    @property
    def sources(self) -> tuple[Source, ...]:
        return tuple(read.source for read in self.head.reads)

    @property
    def varies_by_epoch(self) -> bool:
        if isinstance(self.head, Mix) or any(stage.random for stage in self.stages):
            return True
        return bool(self.head.rules.shuffle_files or self.head.rules.min_after_dequeue or self.head.rules.epoch_size)

    @property
    def keeps_columns(self) -> bool:
        return self.head.keeps_columns and all(stage.keeps_columns for stage in self.stages)

    @property
    def ends_with_stacking(self) -> bool:
        """Whether the items are batches of our own making, which nobody has touched since."""
        last = self.stages[-1] if self.stages else None
        return isinstance(last, Bucket) or (isinstance(last, Batch) and not last.collate)

    def deferring(self) -> Pipeline:
        """The same, for a worker that only sends the batches on."""
        if self.after and isinstance(last := self.after[-1], Batch):
            return replace(self, after=(*self.after[:-1], replace(last, deferred=True)))
        return self

    @property
    def seeds_globals(self) -> bool:
        own = any(isinstance(stage, Map) and stage.function.seed_globals for stage in self.stages)
        return own or (isinstance(self.head, Mix) and any(part.seeds_globals for part in self.head.parts))

    @property
    def in_step(self) -> bool:
        """Whether one rank's state says where all ranks stand."""
        return self.head.in_step and not self.before and all(stage.keeps_count for stage in self.after)

    @property
    def _remainder(self) -> str:
        return self.head.rules.remainder if isinstance(self.head, Read) else "pad"

    def _uneven_stage(self) -> str | None:
        return next((stage.label for stage in self.after if not stage.keeps_count), None)

    def length(self, seat: Seat) -> int:
        if self.head.endless:
            raise TypeError(f"An endless dataset (num_epochs=None) has no length. {_SIZE_IT} instead.")
        if name := self._uneven_stage():
            raise TypeError(
                f"With {name}, the number of items is not known, so there is no length. {_size_after(name)}."
            )
        if self.head.total is None:
            raise TypeError(f"There is no length. {self.head.how_to_count} Or: {_SIZE_IT}.")
        count = share_of(self.head.total, Seat(seat.rank, seat.world_size), self._remainder).quota
        for stage in self.after:
            count = stage.length(count)
        return count

    def check(self, world_size: int) -> None:
        """Ranks that take different numbers of steps hang in their next collective."""
        if isinstance(self.head, Mix):
            self.head.warn_of_shared_draws(world_size)
            if not self.head.endless and self.head.total is None:
                raise ValueError(f"{self.head.how_to_count} {_SIZE_IT}, or pass num_epochs=None to its datasets.")
        if world_size == 1 or self.head.endless or all(read.rules.remainder == "keep" for read in self.head.reads):
            return
        fix = 'or pass remainder="keep" if ranks need not stay in step.'
        if name := self._uneven_stage():
            raise ValueError(
                f"With {name}, {world_size} ranks would take different numbers of steps. {_size_after(name)}, {fix}"
            )
        if self.head.total is None:
            cause = f"{world_size} ranks would take different numbers of steps. {self.head.how_to_count}"
            raise ValueError(f"{cause} Or: {_SIZE_IT}, {fix}")

    def setting(self) -> dict[str, Any]:
        """What must stay the same for a state to fit."""
        setting, seen = self.head.setting(), Counter[str]()
        for stage in self.stages:
            for name, value in stage.setting().items():
                seen[name] += 1
                setting[name if seen[name] == 1 else f"{name} {seen[name]}"] = value
        before, after = ([stage.name for stage in part if stage.setting()] for part in (self.before, self.after))
        return setting | {"stages": [*before, Quota.name, *after] if self.before else after}

    def total(self, job: Job) -> int | None:
        """How many items the quotas of all readers come to, before any padding."""
        if not job.past or self.head.total is None:
            return self.head.total
        if isinstance(self.head, Mix) or self.before:
            return job.past.items_left
        (deal,) = self.head.deals(job)
        return deal.debt.size if deal.debt else None

    def _quota(self, job: Job) -> Quota:
        total, remainder = self.total(job), self._remainder
        sized = isinstance(self.head, Mix) or bool(self.head.rules.epoch_size)
        share: Share | None = None
        if total is not None and (sized or (job.seat.world_size > 1 and remainder != "keep")):
            share = share_of(total, job.seat, remainder, job.batch_size, job.preceding)
        return Quota(share, remainder == "mask", sized, isinstance(self.head, Mix) or bool(self.before))

    def _records_are_only_stacked(self, job: Job) -> bool:
        return isinstance(self.stages[0], Batch) if self.stages else job.collated

    def open(self, job: Job, state: State) -> Chunks:
        background = Background(self.head.threads)
        job.running.backgrounds.append(background)
        collated, sources = self._records_are_only_stacked(job), self.sources
        job = replace(job, background=background, collated=collated, own_sources=sources)
        return self._open((*self.before, self._quota(job), *self.after), job, state)

    def _open(self, stages: tuple[Stage, ...], job: Job, state: State) -> Chunks:
        if stages:
            *earlier, stage = stages
            key = derive(STAGE, self.head.seed, job.epoch.lap, sum(other.random for other in earlier))
            chunks = stage.open(replace(job, key=key), partial(self._open, tuple(earlier)), state)
        else:
            chunks = self.head.open(job, state)
        job.running.stages.append(chunks)
        return chunks
