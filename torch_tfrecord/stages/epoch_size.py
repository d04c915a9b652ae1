"""The stages that a pipeline adds so that an epoch has a set number of items, and all ranks take equal steps.

Every pipeline has an `EpochSize`. It gives the items of the reader's assigned records first. If they are too many it
stops early, and if they are too few it goes on with repeated records, which `remainder="mask"` marks in "_valid".
Where it may stop early, `FairStart` finds a place to start at.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from torch_tfrecord.order.shares import ASSIGNED, REPEATED, Share
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import Context, Stage, StartSearch, StateAt, Upstream
from torch_tfrecord.stages.chunk import ChainState, Chunk, Chunks, State, StateAfter
from torch_tfrecord.stages.read import read_state_at
from torch_tfrecord.tensors.conversion import to_tensor
from torch_tfrecord.tensors.sample import SampleColumns

_ENDLESS = 2**62


@dataclass(frozen=True, repr=False)
class EpochSize(Stage):
    """Delivers `share.epoch_size` items. With no `share`, it delivers the assigned ones, however many they are.

    Its state has how many items were "delivered", and under "phase" whether upstream gives ASSIGNED or REPEATED ones.
    """

    share: Share | None
    mask: bool = False
    # Whether the assigned items may be more than the share. If not, they are read to their end, where checks are made.
    stops_early: bool = False

    name = "with_epoch_size"
    seekable = True

    def open(self, context: Context, upstream: Upstream, state: State) -> Chunks:
        epoch_size = self.share.epoch_size if self.share else _ENDLESS
        if context.from_other_rank and state and not self.stops_early:
            # Both ranks have delivered equally many items, but may have been assigned different numbers.
            state = self.state_at(context, state["delivered"], None, read_state_at)
        state = state or {"delivered": 0, "phase": ASSIGNED, "upstream": None}
        delivered, first_kind = state["delivered"], state["phase"]
        last_kind = REPEATED if self.share else ASSIGNED
        for kind in range(first_kind, last_kind + 1):
            if delivered >= epoch_size:
                return
            asking = context.with_hints(record_kind=REPEATED, attempt=0) if kind == REPEATED else context
            for chunk in upstream(asking, state["upstream"] if kind == first_kind else None):
                if delivered < epoch_size:
                    chunk = chunk.cut(0, epoch_size - delivered)
                    if self.stops_early:  # only then may the items be batches
                        chunk = chunk._replace(origins=origins.counted_singly(chunk.origins))
                    if self.mask:
                        chunk = _masked(chunk, kind == ASSIGNED and not context.repeating)
                    yield chunk._replace(state_after=partial(_state_after, chunk.state_after, delivered, kind))
                    delivered += chunk.size
                if delivered == epoch_size and (kind == REPEATED or self.stops_early):
                    return

    def state_at(self, context: Context, count: int, inputs: int | None, upstream_at: StateAt) -> State:
        """With 7 records on 2 ranks, the fourth item is an assigned record on rank 0 and a repeated one on rank 1."""
        repeated = count - self.share.real if self.share and not self.stops_early else 0
        kind, step = (REPEATED, repeated) if repeated > 0 else (ASSIGNED, count)
        return {"delivered": count, "phase": kind, "upstream": upstream_at(step)}


# Gives the assigned items and then repeats without end. It stands before a stage that joins items, such as `batch`,
# which would otherwise give a short item where the assigned ones run out, in the middle of an epoch.
ENDLESS_REPEATS = EpochSize(Share(_ENDLESS, 0, _ENDLESS, _ENDLESS))


class RestoreMask(Stage):
    """Adds "_valid" again after a stage that `makes_items`, if the new items lack it.

    A pipeline with such a stage adds no repeats itself, so the items of one iteration are all valid or all repeats.
    """

    name = "mask"

    def open(self, context: Context, upstream: Upstream, state: State) -> Chunks:
        for chunk in upstream(context, state):
            items = chunk.items
            if isinstance(items, SampleColumns) or all(
                isinstance(item, dict) and "_valid" not in item for item in items
            ):
                yield _masked(chunk, not context.repeating)
            else:
                yield chunk


def _state_after(upstream_after: StateAfter, delivered: int, kind: int, count: int) -> ChainState:
    upstream, buffer_state, held, _ = upstream_after(count)
    delivered += count
    return ChainState({"delivered": delivered, "phase": kind, "upstream": upstream}, buffer_state, held, delivered)


def _masked(chunk: Chunk, is_valid: bool) -> Chunk:
    valid = np.full(chunk.size, is_valid)
    if isinstance(chunk.items, SampleColumns):
        return chunk._replace(items=SampleColumns(chunk.items.columns | {"_valid": valid}, chunk.items.padding))
    if not all(isinstance(item, dict) for item in chunk.items):
        raise TypeError('remainder="mask" adds "_valid" to dicts. Call with_epoch_size() while the items are dicts.')
    flags = to_tensor(valid).unbind()
    return chunk._replace(items=[item | {"_valid": flag} for item, flag in zip(chunk.items, flags, strict=True)])


@dataclass(frozen=True, repr=False)
class FairStart(Stage):
    """Opens its upstream again, at another place, whenever a `DropCounter` in it gives up.

    An epoch that stops early starts at another place each time, so that every record gets its turn. But suppose that
    the data is stored sorted by class, and a filter keeps only the last class. Nearly every epoch would start among
    dropped records, run on to the head of that class, and deliver the same records. So a reader that finds nothing at
    its start gives that place up and tries another. The attempt that it settles on is part of the head's state.

    The pipeline puts it after the last stage that `drops_inputs`, where an epoch may stop early.
    """

    search: Callable[[Context], StartSearch]

    name = "start"

    def open(self, context: Context, upstream: Upstream, state: State) -> Chunks:
        if state:
            yield from upstream(context, state)
            return
        attempts, patience = self.search(context)
        first = context.hints.attempt * attempts  # a mix around this pipeline may be searching too
        last = first + attempts - 1
        for attempt in range(first, last):
            running = context.running.branch()
            try:
                yield from upstream(
                    replace(context, running=running).with_hints(attempt=attempt, patience=patience), None
                )
                return
            except _NothingHere:  # which only ever comes before the first item
                running.close()
        yield from upstream(context.with_hints(attempt=last, patience=0), None)


class DropCounter:
    """Counts the inputs that a stage drops before it keeps one, and tells `FairStart` when they are too many."""

    def __init__(self, context: Context) -> None:
        self.left = context.hints.patience  # 0 if no search is going on, or once an input has been kept

    def add(self, dropped: int, then_kept: bool) -> None:
        """Count `dropped` inputs in a row. `then_kept` says that the input after them was kept."""
        if 0 < self.left <= dropped:
            raise _NothingHere
        self.left = 0 if then_kept else max(self.left - dropped, 0)


class _NothingHere(Exception):
    """Travels from a `DropCounter` to the `FairStart` after it."""
