"""What a chain is made of: a dataset or a mix at the head, some stages, the quota, and more stages.

Chains that cannot keep their promises are refused before their first item, with what to do instead.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from torch_tfrecord.formats.base import Source
from torch_tfrecord.order.assignment import Assignment, Epoch
from torch_tfrecord.order.hashing import STAGE, derive
from torch_tfrecord.order.shares import ReaderId, Share, share_of
from torch_tfrecord.order.starts import Demand
from torch_tfrecord.padding import Padding
from torch_tfrecord.stages.base import Context, Stage
from torch_tfrecord.stages.batch import Batch
from torch_tfrecord.stages.bucket import Bucket
from torch_tfrecord.stages.chunk import Chunks, State
from torch_tfrecord.stages.epoch_size import CYCLE, EpochSize, Remask
from torch_tfrecord.stages.even_mix import EvenMix
from torch_tfrecord.stages.fair_start import FairStart
from torch_tfrecord.stages.functions import FunctionStage
from torch_tfrecord.stages.map import Map
from torch_tfrecord.stages.mix import Mix
from torch_tfrecord.stages.read import Read
from torch_tfrecord.stages.shuffle import Shuffle
from torch_tfrecord.threads import Background

_ANY_CONTEXT = Context(ReaderId(), Epoch())
SIZE_IT = "Set the epoch's size, by with_epoch_size() at the end or by epoch_size="


def size_after(label: str) -> str:
    """The option counts what gets past `filter=`, but nothing that a chain's methods add after it."""
    return SIZE_IT if label == "filter=" else "Set the epoch's size, by with_epoch_size() after it"


def _is_shuffle(stage: Stage) -> bool:
    return isinstance(stage, Shuffle) and stage.slots > 0


def _least_inputs(stages: tuple[Stage, ...]) -> int:
    return math.prod(stage.group if stage.one_for_each_record else 0 for stage in stages)


@dataclass(frozen=True)
class Pipeline:
    """The head knows the epoch's size. Stages stand `before` the quota only if that size counts their items."""

    head: Read | Mix
    before: tuple[Stage, ...] = ()
    after: tuple[Stage, ...] = ()

    @property
    def stages(self) -> tuple[Stage, ...]:
        return tuple(stage for stage in self.before + self.after if not isinstance(stage, EpochSize))

    def then(self, stage: Stage) -> Pipeline:
        head = self.head.shuffled() if _is_shuffle(stage) else self.head
        return replace(self, head=head, after=(*self.after, stage))

    def sized(self, size: int) -> Pipeline:
        stages = self.stages
        if all(stage.keeps_count and not stage.makes_batches for stage in stages):
            return Pipeline(self.head.sized(size, False), (), stages)
        # Repeats must not overtake a reader's own items, so they join after the last stage that changes the order.
        place = max((at + 1 for at, stage in enumerate(stages) if stage.reorders), default=0)
        if isinstance(self.head, Read) and any(stage.ends_short for stage in stages[place:]):
            stages = (*stages[:place], CYCLE, *stages[place:])
        return Pipeline(self.head.sized(size, True), stages, ())

    def cycled(self, seed: int) -> Pipeline:
        return Pipeline(self.head.cycled(seed, self._reorders), (), self.stages)

    def repeats(self) -> Pipeline:
        """An endless stream of the same items in another order, for a rank that has run out of its own."""
        return self.cycled(derive(STAGE, self.head.seed) >> 1)

    @property
    def _reorders(self) -> bool:
        return any(stage.reorders for stage in self.stages)

    @property
    def shuffles(self) -> bool:
        if any(map(_is_shuffle, self.stages)):
            return True
        if isinstance(self.head, Mix):
            return all(part.shuffles for part in self.head.parts)
        return self.head.rules.shuffle_files or self.head.rules.min_after_dequeue > 0

    @property
    def masks(self) -> bool:
        return any(read.rules.remainder == "mask" for read in self.head.reads)

    @property
    def keeps_count(self) -> bool:
        return all(stage.keeps_count for stage in self.stages)

    @property
    def least_inputs(self) -> int:
        """How many of the head's items one of its own takes at least. 0 if that is not known."""
        return _least_inputs(self.stages)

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
        return self.head.total is not None and not self.uneven_stage

    @property
    def items(self) -> int | None:
        """How many an epoch has over all ranks, before any padding."""
        return self._length_after(self.head.total or 0) if self.has_length else None

    @property
    def sources(self) -> tuple[Source, ...]:
        return tuple(read.source for read in self.head.reads)

    @property
    def varies_by_epoch(self) -> bool:
        if isinstance(self.head, Mix) or any(stage.random for stage in self.stages):
            return True
        return bool(self.head.rules.shuffle_files or self.head.rules.min_after_dequeue or self.head.rules.epoch_size)

    @property
    def padding(self) -> Padding:
        """What the specs and each `pad=` say, whatever functions have done to the keys."""
        padding = self.head.padding
        for stage in self.stages:
            padding = stage.padding_after(padding)
        return padding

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

    @cached_property  # torchdata asks for a state, which holds it, after every batch
    def in_step(self) -> bool:
        """Whether one rank's state says where all ranks stand."""
        if self._reorders and isinstance(self.head, Read) and self.head.fresh_assignment(_ANY_CONTEXT).separates_passes:
            return False  # passes end at other steps on other ranks
        return self.head.in_step and not self.before and self.keeps_count

    @property
    def _remainder(self) -> str:
        return self.head.rules.remainder if isinstance(self.head, Read) else "pad"

    @property
    def whole_parts(self) -> list[Pipeline]:
        """The parts of a mix that gives each of them once, and does not cycle. Any other head has none."""
        return self.head.parts if isinstance(self.head, Mix) and not self.head.cycles else []

    @property
    def uneven_stage(self) -> str | None:
        """The first that leaves the number of items unknown."""
        parts = self.whole_parts
        own = (stage.label for stage in self.after if not stage.keeps_count)
        return next(filter(None, [*(part.uneven_stage for part in parts), *own]), None)

    def ranks_may_differ(self, world_size: int) -> bool:
        """Whether ranks that are meant to stay in step may have different numbers of items."""
        keeps = all(read.rules.remainder == "keep" for read in self.head.reads)
        return world_size > 1 and not (keeps or self.head.endless or self.has_length)

    def length(self, reader_id: ReaderId) -> int:
        if self.head.endless:
            raise TypeError(f"An endless dataset (num_epochs=None) has no length. {SIZE_IT} instead.")
        if name := self.uneven_stage:
            raise TypeError(
                f"With {name}, the number of items is not known, so there is no length. {size_after(name)}."
            )
        if self.head.total is None:
            raise TypeError(f"There is no length. {self.head.how_to_count} Or: {SIZE_IT}.")
        return self.reader_length(Context(ReaderId(reader_id.rank, reader_id.world_size), Epoch()))

    def reader_length(self, context: Context) -> int:
        if isinstance(self.head, EvenMix) and not self.head.cycles:
            return self._length_after(self.head.length(context))
        share = share_of(
            self.total(context) or 0, context.reader_id, self._remainder, context.batch_size, context.preceding
        )
        return self._length_after(share.epoch_size)

    def _length_after(self, count: int) -> int:
        for stage in self.after:
            count = stage.length(count)
        return count

    def last_batching(self) -> set[str]:
        """The names in `setting` of a final `batch`, on which the order of a sole reader's samples does not depend."""
        after = list(self.after)
        while after and isinstance(after[-1], Map):
            after.pop()
        if not after or not isinstance(after[-1], Batch):
            return set()
        return self.setting().keys() - replace(self, after=tuple(after[:-1])).setting().keys()

    def setting(self) -> dict[str, Any]:
        """What must stay the same for a state to fit."""
        setting, seen = self.head.setting(), Counter[str]()
        for stage in self.stages:
            for name, value in stage.setting().items():
                seen[name] += 1
                setting[name if seen[name] == 1 else f"{name} {seen[name]}"] = value
        before, after = ([stage.name for stage in part if stage.setting()] for part in (self.before, self.after))
        return setting | {"stages": [*before, EpochSize.name, *after] if self.before else after}

    @property
    def has_sized_part(self) -> bool:
        """Whether a part of its mix without weights counts items of its own, up to a size."""
        parts = self.whole_parts
        return any(one.before or (isinstance(one.head, Mix) and one.head.cycles) or one.has_sized_part for one in parts)

    def assignments(self, context: Context) -> list[Assignment]:
        return self.head.assignments(self._with_demand(context))

    def _with_demand(self, context: Context) -> Context:
        head = self.head
        if not (head.epoch_size and head.total):  # then only a mix around it can know
            return context
        demand = Demand(head.total, context.batch_size, _least_inputs(self.before), exact=not self.before)
        return replace(context, demand=demand)

    def total(self, context: Context) -> int | None:
        """How many items the quotas of all readers come to, before any padding."""
        if self.whole_parts:  # they have the quotas
            return None
        if not context.earlier_layouts or self.head.total is None:
            return self.head.total
        if isinstance(self.head, Mix) or self.before:
            return context.earlier_layouts.items_left
        (assignment,) = self.assignments(context)
        return assignment.remaining.size if assignment.remaining else None

    def _quota(self, context: Context) -> EpochSize:
        total, remainder = self.total(context), "keep" if context.unpadded else self._remainder
        stops_early = isinstance(self.head, Mix) or bool(self.before)
        makes_up = not context.unpadded and (
            self.head.epoch_size or (context.reader_id.world_size > 1 and remainder != "keep")
        )
        share: Share | None = None
        if total is not None and (stops_early or makes_up):
            share = share_of(total, context.reader_id, remainder, context.batch_size, context.preceding)
        return EpochSize(share, self._remainder == "mask", stops_early)

    def _all_stages(self, context: Context) -> tuple[Stage, ...]:
        """The user's, and those of our own that go between them."""
        after = self._for_short_epochs(self.after) if self.head.endless and not self.before else self.after
        stages: list[Stage] = []
        for stage in (*self._for_short_epochs(self.before), self._quota(context), *after):
            stages += [stage, Remask()] if stage.makes_items and self.masks else [stage]
        return tuple(stages)

    def _for_short_epochs(self, stages: tuple[Stage, ...]) -> tuple[Stage, ...]:
        stages = tuple(stage.for_short_epochs() for stage in stages)
        place = max((at + 1 for at, stage in enumerate(stages) if stage.drops_inputs), default=0)
        return (*stages[:place], FairStart(self.head.search), *stages[place:]) if place else stages

    def _records_are_only_stacked(self, context: Context) -> bool:
        return isinstance(self.stages[0], Batch) if self.stages else context.collated

    def open(self, context: Context, state: State) -> Chunks:
        background = Background(self.head.threads)
        context.running.backgrounds.append(background)
        collated, sources = self._records_are_only_stacked(context), self.sources
        context = replace(self._with_demand(context), background=background, collated=collated, own_sources=sources)
        # A row that is packed of a reader's own samples and of repeats would be neither valid nor not.
        context = replace(context, unpadded=context.unpadded or (self.masks and self.uneven_stage is not None))
        return self._open(self._all_stages(context), context, state)

    def _open(self, stages: tuple[Stage, ...], context: Context, state: State) -> Chunks:
        if stages:
            *earlier, stage = stages
            key = derive(STAGE, self.head.seed, context.epoch.iteration, sum(other.random for other in earlier))
            if isinstance(stage, FunctionStage):
                so_far = Pipeline(self.head, after=stages)
                context = replace(context, padding=None if so_far.batched else so_far.padding, try_joining=None)
            chunks = stage.open(replace(context, key=key), partial(self._open, tuple(earlier)), state)
        else:
            chunks = self.head.open(context, state)
        context.running.stages.append(chunks)
        return chunks


_LET_RANKS_AGREE = "Use tfr.DataLoader after init_process_group(), and the ranks end each epoch together."


def require_true_mask(pipeline: Pipeline) -> None:
    """`"_valid"` must be true once for each item."""
    head = pipeline.head
    if isinstance(head, Read):
        cycles = head.rules.may_repeat(head.source.records)
        what, fix = "this epoch size", "Leave out the size"
    else:
        cycles, what, fix = head.cycles, "a mix with weights or a size", "Leave out the weights and the size"
    if cycles and pipeline.masks:
        raise ValueError(
            f'remainder="mask" marks each item as valid once, but {what} may repeat items or leave some out. {fix}: '
            'under tfr.DataLoader, ranks need none to stay in step. Or, for training, leave out remainder="mask".'
        )


def require_equal_steps(pipeline: Pipeline, world_size: int, can_agree: bool = False) -> None:
    """Ranks that take different numbers of steps hang in their next collective."""
    head = pipeline.head
    if not isinstance(head, Read) and head.cycles and not head.endless and head.total is None:
        raise ValueError(f"{head.how_to_count} {SIZE_IT}, or pass num_epochs=None to its datasets.")
    if not pipeline.ranks_may_differ(world_size):
        require_chosen_remainder(pipeline, world_size)
        return
    drops = any(read.rules.remainder == "drop" for read in head.reads)
    if can_agree and not drops:
        return
    steps, fix = f"{world_size} ranks would take different numbers of steps.", _LET_RANKS_AGREE
    if drops:
        fix = f'Leave out remainder="drop", which cannot even that out. {fix}'
    keep = 'or pass remainder="keep" if ranks need not stay in step.'
    if name := pipeline.uneven_stage:
        raise ValueError(f"With {name}, {steps} {fix} Or: {size_after(name)}, {keep}")
    raise ValueError(f"{steps} {fix} Or: {head.how_to_count} Or: {SIZE_IT}, {keep}")


def require_chosen_remainder(pipeline: Pipeline, world_size: int) -> None:
    """Unshuffled records are read for evaluation, where a repeat that nobody knows of spoils the result."""
    head = pipeline.head
    if pipeline.shuffles or not pipeline.has_length:
        return
    if not isinstance(head, Read):
        for part in pipeline.whole_parts:
            require_chosen_remainder(part, world_size)
        return
    extra = (head.total or 0) % world_size
    if extra and not head.remainder_chosen and not head.rules.epoch_size:
        raise ValueError(
            f"{head.total} unshuffled records do not divide among {world_size} ranks. Say what to do, with remainder= "
            f'on the dataset: "mask" repeats {world_size - extra} and marks them false in "_valid", for exact metrics '
            'in equal steps; "keep" gives each record once, and some ranks may take a step more; "pad" repeats '
            f'{world_size - extra} unmarked; "drop" leaves out {extra}. For training, shuffle with min_after_dequeue=.'
        )
