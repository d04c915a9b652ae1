"""`Pipeline`: the head and the stages behind a chain, all that follows from them, and the code that opens them.

The functions at the end refuse a chain that cannot keep its promises, before its first item.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from torch_tfrecord.errors import quote, quote_some
from torch_tfrecord.features import Features
from torch_tfrecord.formats.base import Source
from torch_tfrecord.order.assignment import Assignment, Demand
from torch_tfrecord.order.hashing import STAGE, derive
from torch_tfrecord.order.shares import Epoch, ReaderId, Share, share_of
from torch_tfrecord.padding import Padding
from torch_tfrecord.stages.base import Context, Head, Stacking, Stage, Upstream
from torch_tfrecord.stages.batch import Batch, Bucket
from torch_tfrecord.stages.chunk import Chunks, State
from torch_tfrecord.stages.decoding import DecodeRest
from torch_tfrecord.stages.epoch_size import ENDLESS_REPEATS, EpochSize, FairStart, RestoreMask
from torch_tfrecord.stages.functions import FunctionStage
from torch_tfrecord.stages.map import Map, keeping_blanks
from torch_tfrecord.stages.read import Read
from torch_tfrecord.stages.shuffle import Shuffle
from torch_tfrecord.threads import ThreadPool

_SET_A_SIZE = "set the epoch's size by epoch_size=, or by with_epoch_size() at the end"
_LET_RANKS_AGREE = "Use tfr.DataLoader after init_process_group(), and the ranks end each epoch together."


@dataclass(frozen=True)
class Pipeline:
    """A head and its stages, which run in this order: `head`, `before`, an `EpochSize`, `after`.

    The head knows the epoch's size. Stages are in `before` only if that size counts their items:

        dataset.filter(f).batch(8)                         before: none      after: filter, batch
        dataset.filter(f).with_epoch_size(96).batch(8)     before: filter    after: batch
    """

    head: Head
    before: tuple[Stage, ...] = ()
    after: tuple[Stage, ...] = ()

    @property
    def stages(self) -> tuple[Stage, ...]:
        """The stages that the user asked for."""
        return tuple(stage for stage in self.before + self.after if not isinstance(stage, EpochSize))

    @property
    def sources(self) -> tuple[Source, ...]:
        """The datasets that it reads, in the order of their numbers."""
        return tuple(read.source for read in self.head.reads)

    @property
    def unchanged_reads(self) -> tuple[Read, ...]:
        """The datasets whose samples leave the pipeline one by one, as their specs describe them."""
        changes = any(stage.makes_batches or stage.makes_items or isinstance(stage, Map) for stage in self.stages)
        return () if changes else self.head.unchanged_reads

    # Opening it

    def open(self, context: Context, state: State) -> Chunks:
        """Return the last stage's chunks, from `state` on. `context.running` closes all that this starts."""
        pool, is_stacked = ThreadPool((self.head.threads or 0) // context.streams_in_process), context.collated
        context.running.thread_pools.append(pool)
        # A row that is packed of assigned and repeated samples would be neither valid nor invalid.
        context = replace(context, no_repeats=context.no_repeats or (self.masks and self.uneven_stage is not None))
        stages, first = keeping_blanks(self._stages_to_run(context), is_stacked), self._first_selections
        context = replace(
            self._with_demand(context),
            fills_to=0,
            threads=pool,
            pipeline_sources=self.sources,
            collated=isinstance(self.stages[0], Batch) if self.stages else context.collated,
            stacking=self._stacking(context),
            first_keys=tuple(key for stage in first for key in stage.selects_by or ()) if first else None,
        )
        return self._open(self.head.open, stages, context, state)

    def open_stages(self, start: int, stop: int, context: Context, first: Upstream) -> Chunks:
        """Run only `stages[start:stop]`, which have no state. `first` gives what the earlier stages have made."""
        context = replace(context, threads=ThreadPool(self.head.threads or 0))
        context.running.thread_pools.append(context.threads)
        if not start and stop:
            context = replace(context, collated=isinstance(self.stages[0], Batch), stacking=self._stacking(context))
        stages = (*self.stages[:start], *keeping_blanks(list(self.stages[start:stop]), False))
        return self._open(first, stages, context, None, start)

    def _stacking(self, context: Context) -> Stacking | None:
        if not self.stages:
            return Stacking(context.batch_size) if context.collated else None
        first = self.stages[0]
        if not isinstance(first, Batch) or first.collate or first.deferred:
            return None
        return Stacking(first.group, first.pad)

    def _open(
        self, first: Upstream, stages: tuple[Stage, ...], context: Context, state: State, start: int = 0
    ) -> Chunks:
        """Open the last of `stages[start:]`, whose `upstream` is this function for the others, or `first`."""
        if len(stages) > start:
            stage = stages[-1]
            if isinstance(stage, FunctionStage):
                so_far = Pipeline(self.head, after=stages)
                context = replace(context, padding=None if so_far.batched else so_far.padding)
                context = context.with_hints(try_joining=None)  # the function may turn the items into anything
            upstream = partial(self._open, first, stages[:-1], start=start)
            chunks = stage.open(self._keyed(context, stages[:-1]), upstream, state)
        else:
            chunks = first(context, state)
        context.running.stages.append(chunks)
        return chunks

    def _keyed(self, context: Context, earlier: tuple[Stage, ...]) -> Context:
        """Return the context of the stage that follows `earlier`."""
        random_stages = sum(stage.random for stage in earlier)
        return replace(context, key=derive(STAGE, self.head.seed, context.epoch.iteration, random_stages))

    def _stages_to_run(self, context: Context) -> list[Stage]:
        """Return the user's stages, with the pipeline's own between them."""
        after = self._for_short_epochs(self.after) if self.head.endless and not self.before else self.after
        stages: list[Stage] = []
        for stage in (*self._for_short_epochs(self.before), self._epoch_size_stage(context), *after):
            stages += [stage, RestoreMask()] if stage.makes_items and self.masks else [stage]
        if isinstance(self.head, Read) and (first := self._first_selections):
            places = [at for at, stage in enumerate(stages) if stage.selects_by is not None]
            stages.insert(places[len(first) - 1] + 1, DecodeRest(self.head))
        return stages

    @property
    def _first_selections(self) -> list[Stage]:
        """The stages straight after a dataset that drop records by a look at a few keys."""
        stages = (self.before or self.after) if self.head.gives_records else ()
        return list(itertools.takewhile(lambda stage: stage.selects_by is not None, stages))

    def _for_short_epochs(self, stages: tuple[Stage, ...]) -> tuple[Stage, ...]:
        """Adapt stages whose items an epoch may not use up, so that over many epochs every record gets its turn."""
        stages = tuple(stage.for_short_epochs() for stage in stages)
        place = max((at + 1 for at, stage in enumerate(stages) if stage.drops_inputs), default=0)
        return (*stages[:place], FairStart(self.head.start_search), *stages[place:]) if place else stages

    def _epoch_size_stage(self, context: Context) -> EpochSize:
        total, remainder = self.total(context), "keep" if context.no_repeats else self.head.remainder
        stops_early = not self.head.gives_records or bool(self.before)
        evens_ranks = context.reader_id.world_size > 1 and remainder != "keep"
        adds_repeats = not context.no_repeats and (self.head.epoch_size or evens_ranks)
        share: Share | None = None
        if total is not None and (stops_early or adds_repeats or context.fills_to):
            share = share_of(total, context.reader_id, remainder, context.batch_size, context.preceding)
            share = share._replace(epoch_size=context.fills_to or share.epoch_size)
        return EpochSize(share, self.head.remainder == "mask", stops_early)

    def assignments(self, context: Context) -> list[Assignment]:
        return self.head.assignments(self._with_demand(context))

    def _with_demand(self, context: Context) -> Context:
        head = self.head
        if not (head.epoch_size and head.total):  # then only a mix around this pipeline can know the demand
            return context
        demand = Demand(head.total, context.batch_size, _least_inputs(self.before), exact=not self.before)
        return replace(context, demand=demand)

    # Changed copies

    def then(self, stage: Stage) -> Pipeline:
        head = self.head.shuffled() if _is_shuffle(stage) else self.head
        return replace(self, head=head, after=(*self.after, stage))

    def sized(self, size: int) -> Pipeline:
        """Return a copy whose last stage gives `size` items in an epoch, over all ranks."""
        stages = self.stages
        if all(stage.keeps_count and not stage.makes_batches for stage in stages):
            return Pipeline(self.head.sized(size, uneven=False), (), stages)
        head = self.head.sized(size, uneven=True)
        # Repeats must not overtake assigned items, so they come in after the last stage that changes the order.
        place = max((at + 1 for at, stage in enumerate(stages) if stage.reorders), default=0)
        if not head.cycles and any(stage.joins_items for stage in stages[place:]):
            stages = (*stages[:place], ENDLESS_REPEATS, *stages[place:])
        return Pipeline(head, stages, ())

    def cycled(self, seed: int) -> Pipeline:
        """Return an endless copy with another seed, as a mix needs for its parts."""
        return Pipeline(self.head.cycled(seed, self._reorders), (), self.stages)

    def repeats(self) -> Pipeline:
        """Return an endless copy with another order, for a rank that has run out of items before the others."""
        return self.cycled(derive(STAGE, self.head.seed) >> 1)

    def for_streams(self, streams: int) -> Pipeline:
        before, after = (tuple(stage.for_streams(streams) for stage in part) for part in (self.before, self.after))
        return Pipeline(self.head.for_streams(streams), before, after)

    def with_last_batch(self, deferred: bool = False, lazy: bool = False) -> Pipeline:
        """Return a copy in which a final `batch` leaves making the tensors to its reader. `Batch` explains the ways."""
        if self.after and isinstance(last := self.after[-1], Batch):
            return replace(self, after=(*self.after[:-1], replace(last, deferred=deferred, lazy=lazy)))
        return self

    # What its items are

    @property
    def batched(self) -> bool:
        deciding = [stage.makes_batches for stage in self.stages if stage.makes_batches or stage.ends_batches]
        return deciding[-1] if deciding else self.head.batched

    @property
    def ends_with_stacking(self) -> bool:
        """Whether the items are batches that this package stacked, and no user's function has touched since."""
        last = self.stages[-1] if self.stages else None
        return isinstance(last, Bucket) or (isinstance(last, Batch) and not last.collate)

    @property
    def only_reads(self) -> bool:
        return self.head.gives_records and not self.stages and not self.sources[0].format.calls_user

    @property
    def all_stages(self) -> tuple[Stage, ...]:
        """Its `stages`, after those in the parts of a mix."""
        return (*self.head.inner_stages, *self.stages)

    @property
    def masks(self) -> bool:
        """Whether the items get "_valid", because a dataset has `remainder="mask"`."""
        return any(read.rules.remainder == "mask" for read in self.head.reads)

    @property
    def padding(self) -> Padding:
        """How each key is padded according to the specs and each `pad=`, whatever functions have done to the keys."""
        padding = self.head.padding
        for stage in self.stages:
            padding = stage.padding_after(padding)
        return padding

    @property
    def features(self) -> Features:
        """The specs that are known to describe its samples. After a user's function there are none."""
        features = self.head.features
        for stage in self.stages:
            features = stage.features_after(features)
        return features

    def require_keys(self, keys: Iterable[str], asker: str) -> None:
        """Refuse a key that the samples are known to lack. Where they are not known, reading finds that out."""
        if isinstance(self.head, Read) and self.unchanged_reads and (known := list(self.features)):
            known += ["_key"] * self.head.with_keys + ["_valid"] * self.masks
            if absent := [key for key in keys if key not in known]:
                raise ValueError(f"{asker} names {quote(absent[0])}, but the samples have: {quote_some(known)}.")

    @property
    def batch_size(self) -> int:
        """How many of the items that the epoch's size counts go into one delivered item."""
        return math.prod(stage.group for stage in self.after)

    @property
    def item_size(self) -> int:
        """How many samples a delivered item holds, where that is a set number."""
        return self._item_size_after(self.stages)

    @property
    def counted_size(self) -> int:
        """How many samples an item holds where the epoch's size counts it."""
        return self._item_size_after(self.before)

    def _item_size_after(self, stages: tuple[Stage, ...]) -> int:
        size = self.head.item_size
        for stage in stages:
            size = 1 if stage.ends_batches else size * stage.group
        return size

    # Their order

    @property
    def shuffles(self) -> bool:
        """Whether the items of every dataset are shuffled, by an option or by a stage."""
        return any(map(_is_shuffle, self.stages)) or self.head.shuffles

    @property
    def varies_by_epoch(self) -> bool:
        return self.head.varies_by_epoch or any(stage.random for stage in self.stages)

    @property
    def seeds_globals(self) -> bool:
        return any(isinstance(stage, Map) and stage.function.seed_globals for stage in self.all_stages)

    @property
    def _reorders(self) -> bool:
        return any(stage.reorders for stage in self.stages)

    # Their number

    @property
    def keeps_count(self) -> bool:
        """Whether the number of its items follows from the number of the head's."""
        return all(stage.keeps_count for stage in self.stages)

    @property
    def least_inputs(self) -> int:
        """At least how many of the head's items go into one delivered item. 0 if that is not known."""
        return _least_inputs(self.stages)

    @property
    def uneven_stage(self) -> str | None:
        """The label of the first stage that leaves the number of items in an epoch unknown."""
        labels = (stage.label for stage in self.after if not stage.keeps_count)
        return self.head.uneven_stage or next(labels, None)

    @property
    def has_length(self) -> bool:
        return self.head.total is not None and not self.uneven_stage

    @property
    def items(self) -> int | None:
        """How many items an epoch has over all ranks, before any repeats. None if that is not known."""
        return self._length_after(self.head.total or 0) if self.has_length else None

    @property
    def samples(self) -> int | None:
        """How many samples an epoch has over all ranks, if no filter takes any away. None if that is not known."""
        if self.head.total is None or not all(stage.at_most_one_per_input for stage in self.after):
            return None
        return self.head.total * self.counted_size

    def total(self, context: Context) -> int | None:
        """Return how many items the `EpochSize` stages of all readers divide among them, before any repeats.

        After a change of layout, that is what remains of the epoch. None means that they just pass on what they get.
        """
        if self.head.gives_whole_parts:
            return None
        if not context.earlier_layouts or self.head.total is None:
            return self.head.total
        if self.head.cycles or self.before:
            return context.earlier_layouts.items_left
        (assignment,) = self.assignments(context)
        return assignment.remaining.size if assignment.remaining else None

    def length(self, reader_id: ReaderId) -> int:
        """Return how many items this reader's whole rank delivers. Raises `TypeError` if that is not known."""
        if self.head.endless:
            raise TypeError(f"An endless dataset (num_epochs=None) has no length. For one, {_SET_A_SIZE}.")
        if label := self.uneven_stage:
            cause = f"With {label}, the number of items is not known, so there is no length."
            raise TypeError(f"{cause} If you need one, {_set_a_size_after(label)}.")
        if self.head.total is None:
            raise TypeError(f"There is no length. {self.head.how_to_count} Or {_SET_A_SIZE}.")
        return self.reader_length(Context(ReaderId(reader_id.rank, reader_id.world_size), Epoch()))

    def reader_length(self, context: Context) -> int:
        """Return how many items one reader delivers, if the pipeline `has_length`."""
        count = self.head.reader_length(context)
        if count is None:
            total = self.total(context) or 0
            share = share_of(total, context.reader_id, self.head.remainder, context.batch_size, context.preceding)
            count = share.epoch_size
        return self._length_after(count)

    def _length_after(self, count: int) -> int:
        for stage in self.after:
            count = stage.length(count)
        return count

    def ranks_may_differ(self, world_size: int) -> bool:
        """Whether ranks that are meant to take equal steps may have different numbers of items."""
        need_not_agree = all(read.rules.remainder == "keep" for read in self.head.reads)
        return world_size > 1 and not (need_not_agree or self.head.endless or self.has_length)

    # Its states

    @cached_property  # torchdata asks for a state, which holds this, after every batch
    def in_step(self) -> bool:
        """Whether one rank's state says where all ranks stand."""
        return self.head.in_step(self._reorders) and not self.before and self.keeps_count

    @cached_property
    def is_seekable(self) -> bool:
        """Whether each record is one item, and the state after any number of them is a matter of arithmetic."""
        return all(stage.seekable for stage in self.stages) and self.head.is_seekable(self._reorders)

    def state_at(self, context: Context, count: int) -> State:
        """Work out one reader's state after `count` items, if the pipeline `is_seekable`."""
        all_stages, inputs = self._stages_to_run(context), self.reader_length(context) if self.has_length else None
        if (share := self._epoch_size_stage(context).share) is not None:
            inputs = share.epoch_size
        context = replace(self._with_demand(context), fills_to=0)

        def after(stages: tuple[Stage, ...], count: int) -> State:
            if not count:
                return None
            if not stages:
                return self.head.state_at(context, count)
            return stages[-1].state_at(self._keyed(context, stages[:-1]), count, inputs, partial(after, stages[:-1]))

        return after(tuple(all_stages), count)

    def setting(self) -> dict[str, Any]:
        """Return what must stay the same for a stored state to fit. A name that comes again gets a number."""
        setting, seen = self.head.setting(), Counter[str]()
        for stage in self.stages:
            for name, value in stage.setting().items():
                seen[name] += 1
                setting[name if seen[name] == 1 else f"{name} {seen[name]}"] = value
        before = [stage.name for stage in self.before if stage.setting()]
        after = [stage.name for stage in self.after if stage.setting()]
        return setting | {"stages": [*before, EpochSize.name, *after] if self.before else after}

    def last_batching(self) -> set[str]:
        """Return the names in `setting` that belong to a final `batch`, or to one that only maps follow.

        The order of the samples does not depend on them if a rank has a single reader, so a resume may change them.
        """
        after = list(self.after)
        while after and isinstance(after[-1], Map):
            after.pop()
        if not after or not isinstance(after[-1], Batch):
            return set()
        return self.setting().keys() - replace(self, after=tuple(after[:-1])).setting().keys()


def require_true_mask(pipeline: Pipeline) -> None:
    """Refuse `remainder="mask"` where "_valid" would not be true exactly once for each item."""
    if pipeline.masks and (words := pipeline.head.repeat_cause()):
        cause, fix = words
        raise ValueError(
            f'remainder="mask" marks each item as valid once, but {cause} may repeat items or leave some out. {fix}: '
            'under tfr.DataLoader, ranks need none to stay in step. Or, for training, leave out remainder="mask".'
        )


def require_equal_steps(pipeline: Pipeline, world_size: int, can_agree: bool = False) -> None:
    """Refuse a chain whose ranks would take different numbers of steps, and so hang in their next collective.

    `can_agree` says that the loader can make the ranks end each epoch together.
    """
    head = pipeline.head
    if head.cycles and not head.endless and head.total is None:
        raise ValueError(f"{head.how_to_count} Pass num_epochs=None to its datasets, or {_SET_A_SIZE}.")
    if not pipeline.ranks_may_differ(world_size):
        require_chosen_remainder(pipeline, world_size)
        return
    drops = any(read.rules.remainder == "drop" for read in head.reads)
    if can_agree and not drops:
        return
    steps, fix = f"{world_size} ranks would take different numbers of steps.", _LET_RANKS_AGREE
    if drops:
        fix = f'Leave out remainder="drop", which cannot even that out. {fix}'
    keep = 'If ranks need not stay in step, pass remainder="keep".'
    if label := pipeline.uneven_stage:
        raise ValueError(f"With {label}, {steps} {fix} Or {_set_a_size_after(label)}. {keep}")
    raise ValueError(f"{steps} {fix} {head.how_to_count} Or {_SET_A_SIZE}. {keep}")


def require_chosen_remainder(pipeline: Pipeline, world_size: int) -> None:
    """Refuse to repeat unshuffled records unasked. They are read for evaluation, whose result a repeat would spoil."""
    if not pipeline.shuffles and pipeline.has_length:
        pipeline.head.require_chosen_remainder(world_size)


def _set_a_size_after(label: str) -> str:
    """Return the advice for an error. `epoch_size=` counts what gets past `filter=`, but not past a later stage."""
    return _SET_A_SIZE if label == "filter=" else "set the epoch's size by calling with_epoch_size() after that stage"


def _is_shuffle(stage: Stage) -> bool:
    return isinstance(stage, Shuffle) and stage.slots > 0


def _least_inputs(stages: tuple[Stage, ...]) -> int:
    return math.prod(stage.group if stage.at_most_one_per_input else 0 for stage in stages)
